//! Where payloads travel, as the drivers count it.

use anyccl::{Algorithm, Collective, Runner};
use emulated_scenario::passes_with;

use crate::support::*;

const RUNNERS: [(&str, Runner); 3] =
    [("cuda", Runner::Commands), ("cuda", Runner::Kernel), ("xpu", Runner::Commands)];

/// Whether `host` bytes are just the payloads that cross the host. The executor kernel and the kernels for
/// rounds also read their plans and the messages' heads there, which are under a hundredth of all that it `moved`.
fn are_only(payloads: u64, host: u64, moved: u64, way: (&str, Runner)) -> bool {
    let steering = if way == ("cuda", Runner::Commands) { 0 } else { moved / 100 };
    (payloads..=payloads + steering).contains(&host)
}

/// How much each of `names` rises on `backend` while all ranks run what `prepare` gives.
fn measure<const N: usize>(
    backends: &[&str],
    (backend, runner): (&str, Runner),
    names: [&str; N],
    prepare: impl Fn(&mut Rank<'_>) -> Box<dyn Fn(&Rank<'_>)> + Sync,
) -> [u64; N] {
    on_ranks(&config().runner(runner), backends, |rank| {
        let calls = prepare(rank);
        let read = || {
            rank.meet();
            let values = names.map(|name| counter(backend, name));
            rank.meet();
            values
        };
        let before = read();
        calls(rank);
        let after = read();
        std::array::from_fn(|index| after[index] - before[index])
    })[0]
}

/// Every even operation, blocking and on a stream, from one element to many slices.
fn every_operation(rank: &mut Rank<'_>) -> Box<dyn Fn(&Rank<'_>)> {
    use Collective::*;
    let ranks = rank.comm.size();
    let [send, recv] = [(); 2].map(|()| rank.upload(&pattern(0, ranks * MANY)));
    Box::new(move |rank| {
        for (count, on_stream) in [(1, false), (1, true), (1000, false), (MANY, true)] {
            for collective in
                [Broadcast, Reduce, AllReduce, AllGather, ReduceScatter, Gather, Scatter, AllToAll]
            {
                rank.run(&call(collective, send, recv, count), on_stream).unwrap();
            }
            for distance in [0, 1] {
                let to = (rank.number() + distance) % ranks;
                let from = (rank.number() + ranks - distance) % ranks;
                let calls = [message(Send, send, count, to), message(Recv, recv, count, from)];
                rank.enqueue(&calls).and_then(|()| rank.stream.synchronize()).unwrap();
            }
        }
    })
}

/// Two of the three ranks share a device.
#[test]
fn payloads_between_ranks_of_one_vendor_never_cross_the_host() {
    for backend in RUNNERS {
        passes_with(&[MANY_QUEUES], || {
            let names = ["host_bytes", "device_bytes", "kernels"];
            let [host, device, kernels] = measure(&[backend.0; 3], backend, names, every_operation);
            assert!(are_only(0, host, device, backend), "{host} bytes");
            assert!(device > 4 * MANY as u64 && kernels > 0, "{device} bytes, {kernels} kernels");
        });
    }
}

#[test]
fn without_peer_access_they_do() {
    for backend in RUNNERS {
        passes_with(&[("EMULATED_PEER_ACCESS", "0"), MANY_QUEUES], || {
            let [host] = measure(&[backend.0; 3], backend, ["host_bytes"], |rank| {
                let direct = [0, 1, 2].map(|peer| rank.comm.is_direct_to(peer));
                assert_eq!(direct, [0, 1, 2].map(|peer| peer % 2 == rank.number() % 2));
                every_operation(rank)
            });
            assert!(host > 4 * MANY as u64, "{host} bytes");
        });
    }
}

/// An island writes its sums to the host once and reads the other's once, whatever its size.
#[test]
fn a_mixed_all_reduce_takes_only_each_islands_sums_through_the_host() {
    const COUNT: usize = 1 << 18;
    let backends = ["cuda", "xpu", "cuda", "xpu", "xpu", "cuda", "xpu", "xpu"];
    for backend in RUNNERS {
        passes_with(&[MANY_QUEUES], || {
            let traffic = |on_stream| {
                measure(&backends, backend, ["host_bytes", "device_bytes"], |rank| {
                    let chosen = rank.comm.algorithm_for(Collective::AllReduce, 4 * COUNT, None);
                    assert_eq!(chosen, Algorithm::Hierarchical);
                    let buffer = rank.upload(&pattern(rank.number(), COUNT));
                    Box::new(move |rank| rank.run(&sum(buffer, COUNT), on_stream).unwrap())
                })
            };
            let (payloads, [host, device]) = (2 * 4 * COUNT as u64, traffic(true));
            // Each of Intel's five ranks reads a table for each round. With no stream there are none.
            let has_rounds = backend.0 == "xpu";
            let moved = if has_rounds { device } else { payloads };
            assert!(are_only(payloads, host, moved, backend), "{host} bytes");
            assert!(!has_rounds || traffic(false)[0] == payloads);
        });
    }
}
