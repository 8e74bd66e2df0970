//! Large messages from registered buffers are read where they lie.

use std::sync::Arc;

use anyccl::Collective::{AllGather, AllReduce, AllToAll, Broadcast, Recv, ReduceScatter, Send};
use anyccl::{Collective, Config, Error};
use emulated_graph::{BACKENDS, Graph};
use emulated_scenario::{passes, passes_with};

use crate::driver_calls::{PIECE, segment};
use crate::support::*;

const RANKS: usize = 3;
/// Each rank's share of a buffer, in elements. It is the least that goes by reference.
const PART: usize = (256 << 10) / 4;
const THREE_GPUS: [(&str, &str); 1] = [("EMULATED_DEVICES", "3")];

/// How many shares the ranks' kernels read and write in all, for one group each.
fn shares_moved(rank: &Rank<'_>, start: impl Fn()) -> u64 {
    let moved = || loaded_counter(&rank.comm.device().info().backend, "device_bytes");
    rank.meet();
    let before = moved();
    rank.meet();
    start();
    rank.stream.synchronize().unwrap();
    rank.meet();
    let shares = (moved() - before) / (4 * PART as u64);
    rank.meet();
    shares
}

fn expected(collective: Collective, rank: usize) -> Vec<u32> {
    let part = |values: Vec<u32>, nth: usize| values[nth * PART..][..PART].to_vec();
    let from_each = |nth| (0..RANKS).flat_map(move |from| part(pattern(from, RANKS * PART), nth));
    match collective {
        AllReduce => sum_of_patterns(RANKS, RANKS * PART),
        ReduceScatter => part(sum_of_patterns(RANKS, RANKS * PART), rank),
        AllGather => from_each(0).collect(),
        _ => from_each(rank).collect(),
    }
}

/// No wait is ever so long that a kernel looks whether its peer is a CPU.
fn with_patient_kernels(scenario: impl FnOnce()) {
    passes_with(&[THREE_GPUS[0], ("EMULATED_CLOCK_DIVISOR", "1000000000")], scenario);
}

/// Each share that a fold takes is read once, and each result is written once.
#[test]
fn a_collective_stages_nothing() {
    for (collective, shares) in [(AllReduce, 8), (ReduceScatter, 4), (AllGather, 6), (AllToAll, 6)]
    {
        with_patient_kernels(|| {
            on_ranks(&config(), &["cuda"; RANKS], |rank| {
                let input = pattern(rank.number(), RANKS * PART);
                let count = if collective == AllReduce { RANKS * PART } else { PART };
                let [plain, registered] = [false, true].map(|is_registered| {
                    let [send, recv] = [(); 2].map(|()| rank.upload_as(&input, is_registered));
                    [call(collective, send, recv, count)]
                });
                let staged = shares_moved(rank, || rank.enqueue(&plain).unwrap());
                let eager = shares_moved(rank, || rank.enqueue(&registered).unwrap());
                let want = expected(collective, rank.number());
                assert!(rank.download::<u32>(registered[0].recv, want.len()) == want);
                let graph = Graph::capture(&rank.stream, || rank.enqueue(&registered)).unwrap();
                let replayed = shares_moved(rank, || graph.launch(&rank.stream));
                assert_eq!([eager, replayed], [RANKS as u64 * shares; 2], "{collective}");
                assert!(staged > eager);
            });
        });
    }
}

#[test]
fn nor_does_one_in_place_on_a_window() {
    for backend in BACKENDS {
        with_patient_kernels(|| {
            on_ranks(&config(), &[backend; RANKS], |rank| {
                let (count, input) =
                    (RANKS * PART, rank.upload(&pattern(rank.number(), RANKS * PART)));
                let window = rank.comm.create_window(4 * count).unwrap();
                let buffer = window.view(rank.number()).unwrap().as_ptr();
                // SAFETY: both have that size, and outlast the copy.
                unsafe { rank.stream.copy(buffer, input, 4 * count) }.unwrap();
                rank.stream.synchronize().unwrap();
                let shares = shares_moved(rank, || rank.enqueue(&[sum(buffer, count)]).unwrap());
                assert_eq!(shares, RANKS as u64 * 8);
                assert!(rank.download::<u32>(buffer, count) == expected(AllReduce, 0));
                rank.meet();
            });
        });
    }
}

/// The view has the registration's mapping, and must keep that.
#[test]
fn a_peers_view_outlasts_the_registration_of_a_window() {
    let ranks = |comm: anyccl::Communicator| {
        let (own, stream) = (comm.rank(), anyccl::Stream::new(comm.device()).unwrap());
        let window = comm.create_window(4 * PART).unwrap();
        let view = window.view(1 - own).unwrap();
        comm.barrier().unwrap();
        drop(window);
        comm.barrier().unwrap();
        assert!(download::<u32>(&stream, view.as_ptr(), PART) == vec![0; PART]);
        comm.barrier().unwrap();
    };
    passes(|| {
        in_two_processes(config().backend("cuda"), ranks, |comm, mut peer| {
            ranks(comm);
            assert!(peer.wait().unwrap().success());
        });
    });
}

/// Only the slice that lies in two pieces is staged. An ordinary allocation of the application's all is.
#[test]
fn nor_does_one_on_an_expandable_segment() {
    with_patient_kernels(|| {
        on_ranks(&config(), &["cuda"; 2], |rank| {
            make_current(rank.number());
            let (count, bytes) = (4 * PART, 16 * PART);
            let (input, recv) =
                (rank.upload(&pattern(rank.number(), count)), rank.upload(&vec![0u32; 2 * count]));
            let astride = segment(rank.number(), 2, true).wrapping_add(PIECE - SLICE_BYTES / 2);
            let fill = |(offset, len): (usize, usize)| {
                // SAFETY: both are that long, and are never freed.
                unsafe { rank.stream.copy(astride.add(offset), input.add(offset), len) }.unwrap()
            };
            [(0, SLICE_BYTES / 2), (SLICE_BYTES / 2, bytes - SLICE_BYTES / 2)]
                .into_iter()
                .for_each(fill);
            for (send, shares) in [(astride, 2 * 16 + 1), (input, 2 * 20)] {
                // SAFETY: the memory outlives the rank.
                let _registration = unsafe { rank.comm.register_raw(send, bytes) }.unwrap();
                let gather = [call(AllGather, send, recv, count)];
                assert_eq!(shares_moved(rank, || rank.enqueue(&gather).unwrap()), shares);
                assert!(
                    rank.download::<u32>(recv, 2 * count)
                        == [0, 1].map(|it| pattern(it, count)).concat()
                );
            }
        });
    });
}

/// Programs count on a send to end before its receive begins, if the link's slots hold it.
#[test]
fn a_send_is_staged_only_if_it_fits_the_slots() {
    with_patient_kernels(|| {
        on_ranks(&config(), &["cuda"; 2], |rank| {
            let (own, peer) = (rank.number(), 1 - rank.number());
            let [send, recv] = [(); 2].map(|()| rank.upload_as(&pattern(own, 5 * PART), true));
            let swap = |count| [message(Send, send, count, peer), message(Recv, recv, count, peer)];
            swap(4 * PART).iter().for_each(|call| rank.run(call, true).unwrap());
            assert_eq!(
                shares_moved(rank, || rank.enqueue(&swap(5 * PART)).unwrap()),
                2 * (2 * 5 + 1)
            );
            assert!(rank.download::<u32>(recv, 5 * PART) == pattern(peer, 5 * PART));
        });
    });
}

#[test]
fn a_receiver_on_the_command_executor_gets_a_copy() {
    passes(|| {
        on_ranks(&config(), &["cuda"; 2], |rank| {
            let buffer = rank.upload_as(&pattern(rank.number(), MANY), true);
            for collective in [Broadcast, [Send, Recv][rank.number()]] {
                let mut call = message(collective, buffer, MANY, 0);
                call.root = usize::from(collective == Send);
                let mut on_host = vec![0u32; MANY];
                if rank.number() == 1 {
                    (call.send, call.recv) = (on_host.as_ptr().cast(), on_host.as_mut_ptr().cast());
                }
                rank.run(&call, true).unwrap();
                assert!(rank.number() == 0 || on_host == pattern(0, MANY));
            }
        });
    });
}

/// Rank 0 has sent its whole share before it aborts, so rank 1 would need no more from it.
#[test]
fn what_an_aborted_rank_has_overwritten_is_not_taken_for_its_message() {
    passes(|| {
        let config = Config::new().interfaces("lo");
        on_ranks(&config, &["cuda"; 2], |rank| {
            let send = rank.upload_as(&vec![1u32; PART], rank.number() == 0);
            let [garbage, recv] = [(); 2].map(|()| rank.upload(&vec![0u32; 2 * PART]));
            let gather = call(AllGather, send, recv, PART);
            rank.run(&gather, true).unwrap();
            rank.meet();
            if rank.number() == 0 {
                rank.enqueue(std::slice::from_ref(&gather)).unwrap();
                // Long enough for the kernel to send.
                std::thread::sleep(std::time::Duration::from_millis(500));
                rank.comm.abort();
                rank.stream.synchronize().unwrap_err();
                let other = anyccl::Stream::new(rank.comm.device()).unwrap();
                // SAFETY: both outlive the rank.
                unsafe { other.copy(send, garbage, 4 * PART) }.unwrap();
                other.synchronize().unwrap();
                rank.end_registrations();
            }
            rank.meet();
            if rank.number() == 1 {
                let outcome = rank.run(&gather, true);
                assert!(matches!(outcome, Err(Error::Remote(_))), "{outcome:?}");
            }
            rank.meet();
        });
    });
}

#[test]
fn a_receive_from_any_rank_finds_a_send_by_reference() {
    passes(|| {
        on_ranks(&config(), &["cuda"; 2], |rank| {
            let buffer = rank.upload_as(&pattern(rank.number(), MANY), true);
            if rank.number() == 0 {
                return rank.run(&message(Send, buffer, MANY, 1), true).unwrap();
            }
            let (done, outcome) = std::sync::mpsc::channel();
            let (receive, on_end) =
                (message(Recv, buffer, MANY, 0), move |it| done.send(it).unwrap());
            // SAFETY: the buffer outlives the rank.
            unsafe { rank.comm.post_receive(receive, true, on_end) }.unwrap().attend_for_good();
            assert_eq!(outcome.recv().unwrap().unwrap(), 0);
            assert!(rank.download::<u32>(buffer, MANY) == pattern(0, MANY));
        });
    });
}

/// Such a peer has no mapping of its own, so a late read could find the memory gone.
#[test]
fn the_applications_memory_is_staged_for_a_rank_in_the_same_context() {
    with_patient_kernels(|| {
        on_ranks(&config().device(0), &["cuda"; 2], |rank| {
            make_current(0);
            let (send, recv) = (segment(0, 1, true), rank.upload(&vec![0u32; 2 * PART]));
            // SAFETY: the memory is never freed.
            let _registration = unsafe { rank.comm.register_raw(send, 4 * PART) }.unwrap();
            let gather = [call(AllGather, send, recv, PART)];
            assert_eq!(shares_moved(rank, || rank.enqueue(&gather).unwrap()), 2 * 5);
        });
    });
}

/// The progress thread ends the graph's hold on the memory, while a call needs it for the network.
#[test]
fn the_last_hold_on_memory_may_end_during_a_call() {
    passes(|| {
        on_ranks(&config().transport(anyccl::Transport::Tcp), &["cuda"; 2], |rank| {
            let other = rank.upload(&pattern(rank.number(), MANY));
            let memory = Arc::new(rank.comm.device().allocate(4 * PART).unwrap());
            let registration = rank.comm.register(&memory).unwrap();
            let graph =
                Graph::capture(&rank.stream, || rank.enqueue(&[sum(memory.as_ptr(), PART)]));
            drop((registration, memory));
            if rank.number() == 0 {
                rank.enqueue(&[sum(other, MANY)]).unwrap();
                drop(graph);
                std::thread::sleep(std::time::Duration::from_millis(100));
            }
            rank.meet();
            if rank.number() == 1 {
                rank.enqueue(&[sum(other, MANY)]).unwrap();
            }
            assert!(rank.download::<u32>(other, MANY) == sum_of_patterns(2, MANY));
        });
    });
}

#[test]
fn memory_is_freed_once_no_graph_refers_to_it() {
    passes(|| {
        on_ranks(&config(), &["cuda"; 2], |rank| {
            let recv = rank.upload(&vec![0u32; 2 * PART]);
            let memory = Arc::new(rank.comm.device().allocate(4 * PART).unwrap());
            let (alive, send) = (Arc::downgrade(&memory), memory.as_ptr());
            let values = pattern(rank.number(), PART);
            // SAFETY: both have that size, and outlast the copy.
            unsafe { rank.stream.copy(send, values.as_ptr().cast(), 4 * PART) }.unwrap();
            let registration = rank.comm.register(&memory).unwrap();
            let gather = [call(AllGather, send, recv, PART)];
            let graph = Graph::capture(&rank.stream, || rank.enqueue(&gather)).unwrap();
            drop((registration, memory));
            rank.meet();
            graph.launch(&rank.stream);
            assert!(
                rank.download::<u32>(recv, 2 * PART) == [0, 1].map(|it| pattern(it, PART)).concat()
            );
            assert_eq!(alive.strong_count(), 1);
            rank.meet();
            drop(graph);
            assert!(eventually(|| alive.strong_count() == 0));
            rank.meet();
        });
    });
}

#[test]
fn registering_leaves_descriptors_for_the_rest() {
    passes(|| {
        let limit = libc::rlimit { rlim_cur: 200, rlim_max: 200 };
        // SAFETY: it only lowers a limit of this scenario's process.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) }, 0);
        on_ranks(&config(), &["cuda"; 2], |rank| {
            let memory = Arc::new(rank.comm.device().allocate(8 * PART).unwrap());
            let _all = Vec::from_iter((0..200).map(|_| rank.comm.register(&memory).unwrap()));
            let buffer = rank.upload(&pattern(rank.number(), MANY));
            rank.meet();
            rank.run(&sum(buffer, MANY), true).unwrap();
            assert!(rank.download::<u32>(buffer, MANY) == sum_of_patterns(2, MANY));
            rank.meet();
        });
    });
}

#[test]
fn another_devices_memory_is_refused() {
    passes(|| {
        let ranks = connect(&config(), &["cuda"; 2]);
        let memory = Arc::new(ranks[1].device().allocate(4 * PART).unwrap());
        let problem = ranks[0].register(&memory).unwrap_err().to_string();
        assert!(problem.contains("the memory is on cuda device 1"), "{problem}");
    });
}
