//! Stream-ordered calls: they return at once, and they end whatever the hardware queues are like.

use anyccl::Collective::{Recv, Send};
use anyccl::{Error, Stream, raw};
use emulated_scenario::{passes, passes_with};

use crate::support::*;

const GROUPS: [&[&str]; 3] = [&["cuda", "cuda"], &["xpu", "xpu"], &["cuda", "xpu", "host"]];

#[test]
fn a_call_returns_while_its_stream_is_blocked() {
    for backends in GROUPS {
        passes_with(&[MANY_QUEUES], || {
            on_ranks(&config(), backends, |rank| {
                let buffer = rank.upload(&pattern(rank.number(), MANY));
                let hold = Hold::new(&rank.stream);
                // It is the first call, so it also opens links and allocates.
                rank.enqueue(&[sum(buffer, MANY)]).unwrap();
                rank.meet();
                assert_eq!(rank.stream.is_idle(), Ok(false));
                let beside = Stream::new(rank.comm.device()).unwrap();
                assert!(download::<u32>(&beside, buffer, MANY) == pattern(rank.number(), MANY));
                rank.meet();
                hold.open();
                assert!(
                    rank.download::<u32>(buffer, MANY) == sum_of_patterns(backends.len(), MANY)
                );
            });
        });
    }
}

#[test]
fn a_call_returns_before_its_peers_have_made_theirs() {
    for backends in GROUPS {
        passes(|| {
            on_ranks(&config(), backends, |rank| {
                let buffer = rank.upload(&pattern(rank.number(), MANY));
                for turn in 0..backends.len() {
                    if turn == rank.number() {
                        (0..3).for_each(|_| rank.enqueue(&[sum(buffer, MANY)]).unwrap());
                        assert!(turn > 0 || rank.stream.is_idle() == Ok(false));
                    }
                    rank.meet();
                }
                let ranks = backends.len();
                let thrice = |once: &u32| once.wrapping_mul((ranks * ranks) as u32);
                let expected: Vec<_> = sum_of_patterns(ranks, MANY).iter().map(thrice).collect();
                assert!(rank.download::<u32>(buffer, MANY) == expected);
            });
        });
    }
}

/// Each rank has a device, and so a queue, of its own.
#[test]
fn a_group_ends_on_one_shallow_hardware_queue() {
    for backend in GPUS {
        let queues =
            [("EMULATED_DEVICES", "3"), ("EMULATED_QUEUES", "1"), ("EMULATED_QUEUE_DEPTH", "64")];
        passes_with(&queues, || {
            on_ranks(&config(), &[backend; 3], |rank| {
                let own = pattern(rank.number(), MANY);
                let [total, sent, inboxes @ ..] = [(); 5].map(|()| rank.upload(&own));
                let mut calls = vec![sum(total, MANY)];
                for (peer, &inbox) in inboxes.iter().enumerate() {
                    calls.extend([
                        message(Recv, inbox, MANY, peer),
                        message(Send, sent, MANY, peer),
                    ]);
                }
                fastrand::Rng::with_seed(rank.number() as u64).shuffle(&mut calls);
                rank.enqueue(&calls).unwrap();
                assert!(rank.download::<u32>(total, MANY) == sum_of_patterns(3, MANY));
                for (peer, &inbox) in inboxes.iter().enumerate() {
                    assert!(rank.download::<u32>(inbox, MANY) == pattern(peer, MANY));
                }
            });
        });
    }
}

/// As in pipeline parallelism. Taking the group's two calls in step would deadlock.
#[test]
fn a_group_serves_a_peer_that_makes_its_calls_one_by_one() {
    // Each call goes at its own pace, even on one hardware queue.
    for (backend, queues) in [("cuda", "1"), ("xpu", "1"), ("xpu", "8")] {
        passes_with(
            &[
                ("EMULATED_QUEUES", queues),
                ("CUDA_DEVICE_MAX_CONNECTIONS", queues),
                ("GPU_MAX_HW_QUEUES", queues),
            ],
            || {
                on_ranks(&config(), &[backend; 2], |rank| {
                    let peer = 1 - rank.number();
                    let [sent, inbox] = [(); 2].map(|()| rank.upload(&pattern(1 - peer, MANY)));
                    let calls = [message(Recv, inbox, MANY, peer), message(Send, sent, MANY, peer)];
                    let size = if rank.number() == 0 { 2 } else { 1 };
                    calls.chunks(size).for_each(|group| rank.enqueue(group).unwrap());
                    assert!(rank.download::<u32>(inbox, MANY) == pattern(peer, MANY));
                });
            },
        );
    }
}

/// The stream's launches serve both calls. One communicator's fails, and the other's must still end.
#[test]
fn a_failed_message_leaves_the_others_of_its_group_their_turns() {
    const LONG: usize = 70 * SLICE_BYTES / 4;
    passes(|| {
        on_ranks(&config(), &["xpu"; 2], |rank| {
            let [sent, inbox] = [(); 2].map(|()| rank.upload(&pattern(rank.number(), LONG)));
            let other = rank.comm.split(Some(0), 0).unwrap().unwrap();
            if rank.number() == 0 {
                let mut group = raw::Group::new();
                group.add(&other, message(Recv, inbox, LONG, 1), Some(&rank.stream)).unwrap();
                group.add(&rank.comm, message(Send, sent, LONG, 1), Some(&rank.stream)).unwrap();
                // SAFETY: the buffers outlive the wait.
                unsafe { group.submit() }.unwrap();
                other.abort();
                assert_eq!(rank.stream.synchronize(), Err(Error::Aborted));
                assert!(rank.download::<u32>(inbox, LONG) == pattern(0, LONG));
            } else {
                rank.run(&message(Recv, inbox, LONG, 0), true).unwrap();
                assert!(rank.download::<u32>(inbox, LONG) == pattern(0, LONG));
            }
            rank.meet();
        });
    });
}

/// It could have been either call's.
#[test]
fn a_launch_that_is_refused_fails_every_message_that_shares_its_stream() {
    passes_with(&[("EMULATED_FAIL", "zeCommandListAppendLaunchKernel:4:0x7ffffffe")], || {
        on_ranks(&config(), &["xpu", "host"], |rank| {
            let peer = 1 - rank.number();
            let [sent, inbox] = [(); 2].map(|()| rank.upload(&pattern(0, MANY)));
            let calls = [message(Recv, inbox, MANY, peer), message(Send, sent, MANY, peer)];
            let outcome = rank.enqueue(&calls).and_then(|()| rank.stream.synchronize());
            let message = outcome.unwrap_err().to_string();
            assert!(message.contains("zeCommandListAppendLaunchKernel"), "{message}");
            rank.meet();
        });
    });
}

#[test]
fn a_collective_in_a_group_does_not_wait_for_its_messages() {
    let scenario = |backends: &[&str]| {
        on_ranks(&config(), backends, |rank| {
            let [total, sent, inboxes @ ..] =
                [(); 5].map(|()| rank.upload(&pattern(rank.number(), 100)));
            let swap = |peer: usize| {
                [message(Recv, inboxes[peer], 100, peer), message(Send, sent, 100, peer)]
            };
            if rank.number() == 0 {
                rank.enqueue(&[&swap(1)[..], &swap(2), &[sum(total, 100)]].concat()).unwrap();
                assert_eq!(rank.download::<u32>(inboxes[2], 100), pattern(2, 100));
            } else {
                let calls = [sum(total, 100)].into_iter().chain(swap(0));
                calls.for_each(|call| rank.enqueue(&[call]).unwrap());
            }
            assert_eq!(rank.download::<u32>(total, 100), sum_of_patterns(3, 100));
        });
    };
    passes(|| scenario(&["cuda", "xpu", "host"]));
    passes_with(&[("EMULATED_QUEUES", "1")], || scenario(&["xpu", "cuda", "host"]));
}

#[test]
fn a_group_with_and_without_streams_ends_on_one_hardware_queue() {
    passes_with(&[("EMULATED_QUEUES", "1")], || {
        on_ranks(&config(), &GPUS[..2], |rank| {
            let buffers = [(); 2].map(|()| rank.upload(&pattern(rank.number(), 100)));
            let mut group = raw::Group::new();
            for (buffer, stream) in buffers.into_iter().zip([None, Some(&rank.stream)]) {
                group.add(&rank.comm, sum(buffer, 100), stream).unwrap();
            }
            // SAFETY: the group blocks.
            unsafe { group.submit() }.unwrap();
            for buffer in buffers {
                assert_eq!(rank.download::<u32>(buffer, 100), sum_of_patterns(2, 100));
            }
        });
    });
}

#[test]
fn one_thread_drives_every_rank_through_full_queues() {
    passes_with(&[("EMULATED_QUEUE_DEPTH", "64")], || {
        let comms = connect(&config(), &["cuda", "cuda", "xpu", "xpu", "host"]);
        let count = 5 * MANY;
        let streams: Vec<_> =
            comms.iter().map(|comm| Stream::new(comm.device()).unwrap()).collect();
        let buffers: Vec<_> =
            comms.iter().map(|comm| comm.device().allocate(4 * count).unwrap()).collect();
        let mut group = raw::Group::new();
        for (rank, (stream, buffer)) in streams.iter().zip(&buffers).enumerate() {
            let values = pattern(rank, count);
            // SAFETY: both last until the copy has run.
            unsafe { stream.copy(buffer.as_ptr(), values.as_ptr().cast(), 4 * count) }.unwrap();
            stream.synchronize().unwrap();
            // One call has no stream, so the group blocks.
            let stream = Some(stream).filter(|_| rank != 1);
            group.add(&comms[rank], sum(buffer.as_ptr(), count), stream).unwrap();
        }
        // SAFETY: the buffers are read only afterwards, in their streams' order.
        unsafe { group.submit() }.unwrap();
        for (stream, buffer) in streams.iter().zip(&buffers) {
            assert!(download::<u32>(stream, buffer.as_ptr(), count) == sum_of_patterns(5, count));
        }
    });
}

#[test]
fn calls_on_two_streams_keep_the_order_in_which_they_were_made() {
    for backend in GPUS {
        passes(|| {
            on_ranks(&config(), &[backend; 2], |rank| {
                let [first, second] =
                    [MANY, 7].map(|count| rank.upload(&pattern(rank.number(), count)));
                let other = Stream::new(rank.comm.device()).unwrap();
                let hold = Hold::new(&rank.stream);
                rank.enqueue(&[sum(first, MANY)]).unwrap();
                // SAFETY: the buffer is read only in this stream's order.
                unsafe { rank.comm.submit(&sum(second, 7), Some(&other)) }.unwrap();
                assert_eq!(other.is_idle(), Ok(false));
                hold.open();
                assert_eq!(download::<u32>(&other, second, 7), sum_of_patterns(2, 7));
                assert!(rank.download::<u32>(first, MANY) == sum_of_patterns(2, MANY));
            });
        });
    }
}

/// Each rank makes its receive first, and its send on another stream or with none.
#[test]
fn calls_that_depend_on_each_other_outside_a_group_end_on_separate_queues() {
    passes(|| {
        on_ranks(&config(), &["cuda"; 2], |rank| {
            let (peer, other) = (1 - rank.number(), Stream::new(rank.comm.device()).unwrap());
            let [sent, inbox] = [(); 2].map(|()| rank.upload(&pattern(1 - peer, MANY)));
            for stream in [Some(&other), None] {
                rank.enqueue(&[message(Recv, inbox, MANY, peer)]).unwrap();
                // SAFETY: the buffer outlives the rank.
                unsafe { rank.comm.submit(&message(Send, sent, MANY, peer), stream) }.unwrap();
                assert!(rank.download::<u32>(inbox, MANY) == pattern(peer, MANY));
                other.synchronize().unwrap();
            }
        });
    });
}

/// The peer is late by three of the watchdog's periods, as 60 s is of i915's.
#[test]
fn a_late_peer_outlasts_the_watchdog_of_an_intel_gpu() {
    let watched = [("EMULATED_INTEL_GPU", "arc-a"), ("EMULATED_WATCHDOG_MS", "200")];
    passes_with(&watched, || {
        on_ranks(&config(), &["xpu", "xpu"], |rank| {
            // The first call opens the links, and so waits on the host.
            for on_stream in [false, true, false] {
                let buffer = rank.upload(&pattern(rank.number(), MANY));
                if rank.number() == 1 {
                    std::thread::sleep(std::time::Duration::from_millis(600));
                }
                rank.run(&sum(buffer, MANY), on_stream).unwrap();
                assert!(rank.download::<u32>(buffer, MANY) == sum_of_patterns(2, MANY));
            }
        });
    });
}
