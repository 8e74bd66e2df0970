//! Everything that a communicator takes from a driver goes back.

use anyccl::Collective::{Recv, Send};
use anyccl::ReduceOp;
use anyccl::raw::Access;
use emulated_scenario::passes;

use crate::support::*;

/// Uses direct links, mapped rings, scratch, bounce buffers, side streams, the private stream and
/// a window.
fn use_everything(rank: &mut Rank<'_>) {
    let (own, ranks) = (rank.number(), rank.comm.size());
    let [buffer, inbox] = [(); 2].map(|()| rank.upload(&pattern(own, MANY)));
    let mut scaled = sum(buffer, MANY);
    scaled.op = ReduceOp::pre_mul_sum(3u32);
    [false, true].into_iter().for_each(|on_stream| rank.run(&scaled, on_stream).unwrap());
    rank.comm.all_reduce(pattern(own, MANY), ReduceOp::Sum).unwrap();
    let (next, previous) = ((own + 1) % ranks, (own + ranks - 1) % ranks);
    rank.enqueue(&[message(Send, buffer, MANY, next), message(Recv, inbox, MANY, previous)])
        .unwrap();
    let window = rank.comm.create_window(4 * MANY).unwrap();
    window.descriptor().unwrap();
    let put = Access::Put { source: buffer, bytes: 4 * MANY, peer: next, offset: 0, signal: None };
    // SAFETY: the buffer outlives the rank.
    unsafe { window.submit(put, Some(&rank.stream)) }.unwrap();
    window.enqueue_barrier(&rank.stream).unwrap();
    rank.stream.synchronize().unwrap();
    rank.meet();
}

fn live_handles() -> [u64; 3] {
    GPUS.map(|backend| counter(backend, "live_handles"))
}

fn leaves_nothing(ending: fn(&mut Rank<'_>)) {
    passes(|| {
        let before = live_handles();
        let during =
            on_ranks(&config(), &["cuda", "cuda", "rocm", "rocm", "xpu", "xpu", "host"], |rank| {
                use_everything(rank);
                let during = live_handles();
                rank.meet();
                ending(rank);
                during
            });
        assert!(during[0].iter().zip(before).all(|(&during, before)| during > before));
        assert!(eventually(|| live_handles() == before), "{:?} are not {before:?}", live_handles());
    });
}

#[test]
fn after_an_ordinary_end() {
    leaves_nothing(|_| {});
}

#[test]
fn after_an_end_with_calls_still_queued() {
    leaves_nothing(|rank| {
        let buffer = rank.upload(&pattern(0, MANY));
        (0..3).for_each(|_| rank.enqueue(&[sum(buffer, MANY)]).unwrap());
        // The buffers are freed next, and the host's free does not wait.
        if !matches!(rank.comm.backend_of(rank.number()), Some("cuda" | "rocm")) {
            rank.stream.synchronize().unwrap();
        }
    });
}

#[test]
fn after_an_abort() {
    leaves_nothing(|rank| {
        let buffer = rank.upload(&pattern(0, MANY));
        if rank.number() > 0 {
            rank.enqueue(&[sum(buffer, MANY)]).unwrap();
        }
        rank.meet();
        rank.comm.abort();
        assert_eq!(rank.stream.synchronize().is_err(), rank.number() > 0);
    });
}
