//! Device memory on the wire. `ci/check-fabric` runs these one at a time, on the strict provider.

use anyccl::{Collective, Config, Runner, Transport};

use crate::support::*;

const RUNNERS: [(&str, Runner); 5] = [
    ("cuda", Runner::Kernel),
    ("cuda", Runner::Commands),
    ("rocm", Runner::Kernel),
    ("rocm", Runner::Commands),
    ("xpu", Runner::Commands),
];
/// What each rank sends, and what it receives.
const PAYLOAD_BYTES: u64 = 4 * MANY as u64;

/// How many bytes of host memory the devices touch while two ranks swap a buffer.
fn host_bytes(config: &Config, backend: &str, prepare: fn(&mut Rank<'_>)) -> u64 {
    on_ranks(&config.clone().transport(Transport::Ofi), &[backend; 2], |rank| {
        prepare(rank);
        let (own, peer) = (rank.number(), 1 - rank.number());
        let [send, recv] = [own, 2].map(|mark| rank.upload(&pattern(mark, MANY)));
        let read = || {
            rank.meet();
            (counter(backend, "host_bytes"), rank.meet()).0
        };
        let before = read();
        let calls = [(Collective::Send, send), (Collective::Recv, recv)];
        rank.enqueue(&calls.map(|(way, buffer)| message(way, buffer, MANY, peer))).unwrap();
        rank.stream.synchronize().unwrap();
        let touched = read() - before;
        assert!(rank.download::<u32>(recv, MANY) == pattern(peer, MANY));
        touched
    })[0]
}

#[test]
#[ignore = "needs the strict provider: ci/check-fabric runs it"]
fn no_payload_is_copied_through_the_host() {
    for (backend, runner) in RUNNERS {
        // Kernels read their plans and the messages' headers there.
        let touched = host_bytes(&config().runner(runner), backend, |_| {});
        assert!(touched < SLICE_BYTES as u64 / 2, "{touched} bytes on {backend}, {runner:?}");
    }
}

#[test]
#[ignore = "needs the strict provider: ci/check-fabric runs it"]
fn a_shrink_keeps_device_memory_with_no_probe() {
    let touched = host_bytes(&config(), "cuda", |rank| {
        let kernels = |rank: &Rank<'_>| {
            rank.meet();
            (counter("cuda", "kernels"), rank.meet()).0
        };
        let child = rank.comm.split(Some(0), 0).unwrap().unwrap();
        let before = kernels(rank);
        let grandchild = child.shrink(&[]).unwrap();
        assert_eq!(kernels(rank), before);
        rank.comm = grandchild;
    });
    assert!(touched < SLICE_BYTES as u64 / 2, "{touched} bytes");
}

#[test]
#[ignore = "needs the strict provider: ci/check-fabric runs it"]
fn without_peer_access_each_payload_is_at_both_ends() {
    let touched = host_bytes(&config().peer_access(false), "cuda", |_| {});
    assert!(touched >= 4 * PAYLOAD_BYTES, "{touched} bytes");
}
