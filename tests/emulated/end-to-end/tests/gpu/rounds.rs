//! Calls that an Intel GPU's stream runs by itself: what they cost, and that they fail safely.

use std::fs;
use std::sync::mpsc::{self, Sender};
use std::thread::sleep;
use std::time::Duration;

use anyccl::Collective::{
    AllGather, AllReduce, AllToAll, Barrier, Broadcast, Recv, ReduceScatter, Send,
};
use anyccl::{DataType, Error, raw};
use emulated_scenario::{passes, passes_with, side_by_side};

use crate::support::*;

const COUNT: usize = 1024;
const THREE: emulated_scenario::Variables = &[("EMULATED_DEVICES", "3")];
/// Long enough for a stream to run the work that nothing holds.
const PAUSE: Duration = Duration::from_millis(500);

/// Keeps the rank's progress thread in a callback, until the result is dropped. All ranks call it.
fn stop_progress(rank: &Rank<'_>) -> Sender<()> {
    let ((entered, has_entered), (resume, stopped)) = (mpsc::channel(), mpsc::channel());
    let mut group = raw::Group::new();
    group.add(&rank.comm, raw::Call::new(Barrier, DataType::U8, 0), None).unwrap();
    let callback = move |outcome| drop((entered.send(outcome), stopped.recv()));
    // SAFETY: the call has no buffers.
    unsafe { group.start(callback) }.unwrap();
    has_entered.recv().unwrap().unwrap();
    resume
}

fn field(path: &str, name: &str) -> u64 {
    let text = fs::read_to_string(path).unwrap();
    text.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim().parse().unwrap()
}

/// This thread's writes to descriptors, such as a doorbell, and the sleeps of the backend's relay thread.
fn wake_ups() -> u64 {
    let tasks = fs::read_dir("/proc/self/task").unwrap().map(|it| it.unwrap().path());
    let is_relay = |name: String| name.trim() == "anyccl-xpu";
    let mut relays = tasks.filter(|it| fs::read_to_string(it.join("comm")).is_ok_and(is_relay));
    let status = relays.next().unwrap().join("status");
    field(status.to_str().unwrap(), "voluntary_ctxt_switches:")
        + field("/proc/thread-self/io", "syscw:")
}

#[test]
fn a_small_all_reduce_on_eight_gpus_takes_two_launches_and_few_driver_calls_and_wakes_nobody() {
    const GPUS: usize = 8;
    passes_with(&[("EMULATED_DEVICES", "8")], || {
        on_ranks(&config(), &["xpu"; GPUS], |rank| {
            let [input, output] = [(); 2].map(|()| rank.upload(&pattern(rank.number(), COUNT)));
            let call = call(AllReduce, input, output, COUNT);
            let enqueue = || rank.enqueue(std::slice::from_ref(&call)).unwrap();
            // The first call opens links.
            rank.run(&call, true).unwrap();
            // Rank 0 goes first, since it would also ask about the other ranks' events.
            let once = |_| {
                rank.meet();
                let [calls, kernels] = ["own_driver_calls", "kernels"].map(xpu_counter);
                let woken = wake_ups();
                (rank.number() == 0).then(enqueue);
                let (made, woken) = (xpu_counter("own_driver_calls") - calls, wake_ups() - woken);
                rank.meet();
                (rank.number() != 0).then(enqueue);
                rank.stream.synchronize().unwrap();
                rank.meet();
                (woken, made, xpu_counter("kernels") - kernels)
            };
            // The second time the application has the list, and may append to it.
            for most in [28, 29] {
                // After a pause of 50 ms, as on a busy machine, the progress thread is woken once.
                let costs: Vec<_> = (0..8).map(once).collect();
                let (woken, calls, kernels) = *costs.iter().min().unwrap();
                if rank.number() == 0 {
                    assert!(woken == 0 && calls <= most, "{costs:?}");
                    assert_eq!(kernels, 2 * GPUS as u64);
                }
                rank.stream.native().unwrap();
            }
            assert_eq!(rank.download::<u32>(output, COUNT), sum_of_patterns(GPUS, COUNT));
        });
    });
}

/// They go round the rings, and past the wrap of their counters.
#[test]
fn calls_end_while_no_thread_of_the_library_runs() {
    const RANKS: usize = 3;
    side_by_side(&["one_shot", "direct"], |&algorithm| {
        passes_with(THREE, || {
            on_ranks(&config().algorithm_named(algorithm), &["xpu"; RANKS], |rank| {
                let (number, all) = (rank.number(), RANKS * COUNT);
                let [input, a, b, c, d] = [(); 5].map(|()| rank.upload(&pattern(number, all)));
                let _stopped = stop_progress(rank);
                for _ in 0..20 {
                    rank.enqueue(&[call(AllReduce, input, a, all)]).unwrap();
                    rank.enqueue(&[call(ReduceScatter, input, b, COUNT)]).unwrap();
                    rank.enqueue(&[call(AllGather, b, c, COUNT)]).unwrap();
                    rank.enqueue(&[call(AllToAll, input, d, COUNT)]).unwrap();
                }
                let part = |from| pattern(from, all)[number * COUNT..][..COUNT].to_vec();
                assert!(rank.download::<u32>(a, all) == sum_of_patterns(RANKS, all));
                assert!(rank.download::<u32>(c, all) == sum_of_patterns(RANKS, all));
                assert!(rank.download::<u32>(d, all) == Vec::from_iter((0..RANKS).flat_map(part)));
                rank.meet();
            });
        });
    });
}

#[test]
fn a_sender_that_is_far_ahead_overwrites_nothing() {
    passes(|| {
        on_ranks(&config(), &["xpu"; 2], |rank| {
            let number = rank.number();
            let buffers =
                Vec::from_iter((0..20).map(|nth| rank.upload(&pattern(nth + number, COUNT))));
            rank.run(&sum(buffers[0], 1), true).unwrap();
            (number == 1).then(|| sleep(PAUSE));
            for &buffer in &buffers[1..] {
                rank.enqueue(&[call(Broadcast, buffer, buffer, COUNT)]).unwrap();
            }
            for (nth, &buffer) in buffers.iter().enumerate().skip(1) {
                assert!(rank.download::<u32>(buffer, COUNT) == pattern(nth, COUNT), "{nth}");
            }
        });
    });
}

/// Only rank 1 gets the root's message, and its CPU is not there to stop its stream from sending that on.
#[test]
fn a_message_of_another_call_is_not_passed_on() {
    passes_with(THREE, || {
        on_ranks(&config().algorithm_named("ring"), &["xpu"; 3], |rank| {
            let buffer = rank.upload(&pattern(rank.number(), COUNT));
            let stopped = Some(stop_progress(rank)).filter(|_| rank.number() == 1);
            let mut call = call(Broadcast, buffer, buffer, COUNT);
            call.data_type = if rank.number() == 0 { DataType::I32 } else { DataType::U32 };
            rank.enqueue(&[call]).unwrap();
            if rank.number() == 2 {
                assert!(rank.stream.synchronize().is_err());
            }
            rank.meet();
            drop(stopped);
            assert!(rank.stream.synchronize().is_err() || rank.number() != 1);
            rank.meet();
        });
    });
}

#[test]
fn a_disagreement_is_named() {
    passes(|| {
        on_ranks(&config(), &["xpu"; 2], |rank| {
            let buffer = rank.upload(&pattern(0, COUNT));
            let outcome = rank.run(&sum(buffer, COUNT - rank.number()), true);
            let Err(Error::Mismatch(message)) = outcome else { panic!("{outcome:?}") };
            assert!(message.contains("the count is"), "{message}");
            rank.meet();
        });
    });
}

/// Rank 0's second send finds no room. Let go by the abort, it overwrites the first, which has arrived.
#[test]
fn what_an_aborted_stream_has_overwritten_is_not_received() {
    const FULL: usize = 8 * SLICE_BYTES / 4;
    passes(|| {
        on_ranks(&config(), &["xpu"; 2], |rank| {
            let [first, second] = [0, 1].map(|nth| rank.upload(&pattern(nth, FULL)));
            let stopped = Some(stop_progress(rank)).filter(|_| rank.number() == 1);
            let hold = (rank.number() == 1).then(|| Hold::new(&rank.stream));
            let own = message([Send, Recv][rank.number()], first, FULL, 1 - rank.number());
            rank.enqueue(&[own]).unwrap();
            rank.meet();
            if rank.number() == 0 {
                rank.stream.synchronize().unwrap();
                rank.enqueue(&[message(Send, second, FULL, 1)]).unwrap();
                rank.comm.abort();
                assert_eq!(rank.stream.synchronize(), Err(Error::Aborted));
            }
            rank.meet();
            if let Some(hold) = hold {
                hold.open();
                sleep(PAUSE);
                drop(stopped);
                let outcome = rank.stream.synchronize();
                assert!(matches!(outcome, Err(Error::Remote(_))), "{outcome:?}");
            }
            rank.meet();
        });
    });
}

/// Rank 0's first call waits for a peer that never comes. Its second would send that call's output on.
#[test]
fn a_call_behind_a_failed_one_reaches_no_peer() {
    side_by_side(&[false, true], |&is_same_communicator| {
        passes(|| {
            on_ranks(&config(), &["xpu"; 2], |rank| {
                let (number, buffer) = (rank.number(), rank.upload(&pattern(0, COUNT)));
                let other = rank.comm.split(Some(0), 0).unwrap().unwrap();
                let first = if is_same_communicator { &rank.comm } else { &other };
                let second = message([Send, Recv][number], buffer, COUNT, 1 - number);
                let stopped =
                    Some(stop_progress(rank)).filter(|_| number == 1 || !is_same_communicator);
                if number == 0 {
                    // SAFETY: the buffer outlives the wait.
                    unsafe { first.submit(&sum(buffer, COUNT), Some(&rank.stream)) }.unwrap();
                }
                rank.enqueue(&[second]).unwrap();
                rank.meet();
                (number == 0).then(|| first.abort());
                sleep(PAUSE);
                drop(stopped);
                assert!(rank.stream.synchronize().is_err(), "rank {number}");
                rank.meet();
            });
        });
    });
}

/// Each of the steps of rank 0's first call is refused in turn.
#[test]
fn a_step_that_the_driver_refuses_fails_the_call_with_its_name() {
    let functions =
        [("zexCommandListAppendWriteToMemory", 3), ("zexCommandListAppendWaitOnMemory", 2)];
    let faults =
        functions.into_iter().flat_map(|(name, calls)| (1..=calls).map(move |nth| (name, nth)));
    side_by_side(&Vec::from_iter(faults), |&(function, nth)| {
        passes_with(&[("EMULATED_FAIL", &format!("{function}:{nth}:0x7ffffffe"))], || {
            on_ranks(&config(), &["xpu", "host"], |rank| {
                let buffer = rank.upload(&pattern(rank.number(), COUNT));
                let outcome = rank.run(&sum(buffer, COUNT), true);
                if outcome.is_ok() {
                    assert!(rank.download::<u32>(buffer, COUNT) == sum_of_patterns(2, COUNT));
                }
                let message = outcome.and(rank.comm.barrier()).unwrap_err().to_string();
                assert!(message.contains(function), "{message}");
                rank.meet();
            });
        });
    });
}
