//! The budgets of steady calls among 8 GPUs of one vendor, in what the emulator can count.

use anyccl::Collective::{self, AllGather, AllReduce, AllToAll, Recv, ReduceScatter, Send};
use anyccl::{Config, DataType, raw};
use emulated_graph::{Graph, vendor_call};
use emulated_scenario::passes_with;

use crate::support::*;

const RANKS: usize = 8;
const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// A rank's cost of one group. The last four are along the critical path.
#[derive(Clone, Copy, Debug)]
struct Cost {
    launches: u64,
    other_driver_calls: u64,
    most_bytes_sent: u64,
    hops: u64,
    host_reads: u64,
    system_fences: u64,
    bytes_in_flight: u64,
}

fn bytes_sent(counter: impl Fn(&str) -> u64) -> [u64; RANKS] {
    let to_peers = |from| (0..RANKS).filter(move |&to| to != from).map(move |to| (from, to));
    let sent = |(from, to)| counter(&format!("link_bytes_{from}_{to}"));
    std::array::from_fn(|from| to_peers(from).map(sent).sum())
}

fn measure(rank: &Rank<'_>, backend: &str, start: impl Fn()) -> Cost {
    let counter = |name: &str| loaded_counter(backend, name);
    rank.stream.synchronize().unwrap();
    rank.meet();
    let ([kernels, driver_calls], sent) =
        (["kernels", "own_driver_calls"].map(counter), bytes_sent(counter));
    counter("reset_path");
    rank.meet();
    start();
    let driver_calls = counter("own_driver_calls") - driver_calls;
    rank.stream.synchronize().unwrap();
    rank.meet();
    let [hops, host_reads, system_fences, bytes_in_flight] =
        ["path_hops", "path_host_reads", "path_system_fences", "bytes_in_flight"].map(counter);
    let launches = (counter("kernels") - kernels).div_ceil(RANKS as u64);
    let most_bytes_sent = bytes_sent(counter)
        .iter()
        .zip(sent)
        .map(|(after, before)| after - before)
        .fold(0, u64::max);
    let other_driver_calls = driver_calls - 1;
    Cost {
        launches,
        other_driver_calls,
        most_bytes_sent,
        hops,
        host_reads,
        system_fences,
        bytes_in_flight,
    }
}

/// A call of `f32` whose larger buffer has `bytes`. For a send, it is a group with every peer.
fn group(
    rank: usize,
    collective: Collective,
    bytes: usize,
    [send, recv]: [*mut u8; 2],
) -> Vec<raw::Call<'static>> {
    let part = if collective == AllReduce { bytes } else { bytes / RANKS };
    let swap = |peer: usize| {
        [(Send, send), (Recv, recv)]
            .map(|(way, buffer)| message(way, buffer.wrapping_add(peer * part), part / 4, peer))
    };
    let mut calls = match collective {
        Send => (0..RANKS).filter(|&peer| peer != rank).flat_map(swap).collect(),
        _ => vec![call(collective, send, recv, part / 4)],
    };
    calls.iter_mut().for_each(|call| call.data_type = DataType::F32);
    calls
}

/// Gives `check` the cost of each size, eager and from a graph, after so many calls to warm up.
fn with_costs(
    collective: Collective,
    sizes: &[usize],
    warm_ups: usize,
    check: impl Fn(usize, Cost),
) {
    // No wait is ever so long that a kernel looks whether its peer is a CPU.
    let variables = [("EMULATED_DEVICES", "8"), ("EMULATED_CLOCK_DIVISOR", "1000000000")];
    let on_cuda = sizes.iter().flat_map(|&size| [("cuda", size, false), ("cuda", size, true)]);
    // The kernel's source is the same, so half as many cases do: the last size eager, others replayed.
    let on_rocm = sizes.iter().map(|size| ("rocm", *size, Some(size) != sizes.last()));
    for (backend, bytes, is_replayed) in on_cuda.chain(on_rocm) {
        passes_with(&variables, || {
            let costs = on_ranks(&Config::new().interfaces("lo"), &[backend; RANKS], |rank| {
                if backend == "cuda" {
                    make_current(rank.number());
                } else {
                    // SAFETY: it takes a device's index.
                    let code = unsafe { vendor_call(backend, "hipSetDevice", &[rank.number()]) };
                    assert_eq!(code, 0);
                }
                let buffers = [(); 2].map(|()| rank.upload(&vec![0u8; bytes]));
                let [calls, warm_up] =
                    [bytes, bytes.min(MIB)].map(|it| group(rank.number(), collective, it, buffers));
                let graph = is_replayed
                    .then(|| Graph::capture(&rank.stream, || rank.enqueue(&calls)).unwrap());
                (0..warm_ups).for_each(|_| rank.enqueue(&warm_up).unwrap());
                measure(rank, backend, || match &graph {
                    Some(graph) => graph.launch(&rank.stream),
                    None => rank.enqueue(&calls).unwrap(),
                })
            });
            eprintln!(
                "{backend}: {collective} of {bytes}, replayed: {is_replayed}: {:?}",
                costs[0]
            );
            for cost in costs {
                assert_eq!((cost.launches, cost.host_reads), (1, 0));
                assert!(cost.other_driver_calls <= 6);
                check(bytes, cost);
            }
        });
    }
}

/// Each of a link's slots must be used once before it takes packets.
const SLOTS: usize = 8;

#[test]
fn a_collective_to_32_kib_is_one_hop_and_no_system_fence() {
    for collective in [AllReduce, AllGather, ReduceScatter, AllToAll] {
        with_costs(collective, &[KIB, 32 * KIB], SLOTS, |_, cost| {
            assert_eq!((cost.hops, cost.system_fences), (1, 0));
        });
    }
}

#[test]
fn to_4_mib_an_all_reduce_is_two_hops_and_the_others_are_one() {
    for (collective, hops) in [(AllReduce, 2), (AllGather, 1), (ReduceScatter, 1), (AllToAll, 1)] {
        with_costs(collective, &[MIB, 4 * MIB], 1, |_, cost| assert_eq!(cost.hops, hops));
    }
}

/// A receiver may be a CPU that looks for its next message, so sends are always published to it too.
#[test]
fn a_group_of_sends_and_receives_is_one_hop() {
    with_costs(Send, &[KIB, 4 * MIB], 1, |_, cost| assert_eq!(cost.hops, 1));
}

fn sends_the_least(collective: Collective, bytes: usize, rounds: usize) {
    with_costs(collective, &[bytes], 1, |bytes, cost| {
        let least = (rounds * bytes / RANKS * (RANKS - 1)) as u64;
        assert!((least..=least + least / 50).contains(&cost.most_bytes_sent));
        assert!(cost.bytes_in_flight >= 128);
    });
}

#[test]
fn an_all_reduce_of_64_mib_sends_the_least_and_keeps_128_bytes_in_flight() {
    sends_the_least(AllReduce, 64 * MIB, 2);
}

#[test]
fn so_do_the_others_beyond_one_slice() {
    for collective in [AllGather, ReduceScatter, AllToAll, Send] {
        sends_the_least(collective, 20 * MIB, 1);
    }
}
