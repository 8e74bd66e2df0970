//! Calls that are captured into CUDA and HIP graphs.

use std::time::Duration;

use anyccl::Collective::{AllReduce, Broadcast, Recv, Send};
use anyccl::{Config, Error, ReduceOp, Runner, Stream, Transport};
use emulated_graph::{BACKENDS, Graph, allocate_on, hold_behind};
use emulated_scenario::{passes, passes_with};
use fastrand::Rng;

use crate::support::*;

const COUNT: usize = 300;

impl Rank<'_> {
    fn capture(&self, calls: &[anyccl::raw::Call<'_>]) -> Graph {
        Graph::capture(&self.stream, || self.enqueue(calls)).unwrap()
    }
}

/// Every rank makes the same calls, and each picks for itself how. They outnumber what a ledger
/// remembers, and take the rings' counters past their wrap.
fn mix_replays_with_other_calls(config: &Config, backends: &[&str]) {
    let ranks = backends.len();
    on_ranks(config, backends, |rank| {
        let (next, last) = ((rank.number() + 1) % ranks, (rank.number() + ranks - 1) % ranks);
        let [total, shared, inbox] = [(); 3].map(|()| rank.upload(&pattern(rank.number(), COUNT)));
        let mut broadcast = call(Broadcast, total, shared, COUNT);
        broadcast.root = 1;
        let shift = vec![message(Send, shared, COUNT, next), message(Recv, inbox, COUNT, last)];
        let groups = [vec![sum(total, COUNT)], vec![broadcast], shift];
        groups.iter().for_each(|calls| rank.enqueue(calls).unwrap());
        let can_capture = BACKENDS.contains(&backends[rank.number()]) && rank.number() != 2;
        let graphs = can_capture.then(|| groups.each_ref().map(|calls| rank.capture(calls)));

        let (rng, mut expected) =
            (&mut Rng::with_seed(rank.number() as u64), sum_of_patterns(ranks, COUNT));
        for round in 0..70 {
            for (nth, calls) in groups.iter().enumerate() {
                match (&graphs, rng.u8(..4)) {
                    (Some(graphs), 0..3) => graphs[nth].launch(&rank.stream),
                    _ => rank.enqueue(calls).unwrap(),
                }
            }
            expected.iter_mut().for_each(|it| *it = it.wrapping_mul(ranks as u32));
            if round % 10 == 9 {
                let mut ones = [1u32];
                rank.comm.all_reduce(&mut ones, ReduceOp::Sum).unwrap();
                assert_eq!(ones, [ranks as u32]);
                assert_eq!(rank.download::<u32>(inbox, COUNT), expected);
            }
        }
        rank.comm.status().unwrap();
    });
}

#[test]
fn replays_mix_with_eager_calls_on_all_or_some_ranks() {
    for transport in [Transport::Shm, Transport::Tcp] {
        for backends in [["cuda"; 3], ["rocm", "rocm", "cuda"], ["cuda", "xpu", "host"]] {
            passes(|| mix_replays_with_other_calls(&config().transport(transport), &backends));
        }
    }
}

#[test]
fn a_replay_reads_its_input_anew_and_wraps_the_rings() {
    passes(|| {
        on_ranks(&config(), &["cuda"; 3], |rank| {
            let buffer = rank.upload(&pattern(rank.number(), 3 * MANY));
            let graph = rank.capture(&[sum(buffer, 3 * MANY)]);
            assert!(rank.download::<u32>(buffer, 3 * MANY) == pattern(rank.number(), 3 * MANY));
            (0..2).for_each(|_| graph.launch(&rank.stream));
            let twice = sum_of_patterns(3, 3 * MANY).into_iter().map(|it| it.wrapping_mul(3));
            assert!(twice.eq(rank.download::<u32>(buffer, 3 * MANY)));
        });
    });
}

/// Captures `cudaMallocAsync`.
fn allocate_in_graph(stream: &Stream, count: usize) -> *mut u8 {
    allocate_on(stream, 4 * count)
}

#[test]
fn a_call_uses_memory_that_its_graph_allocates() {
    for backend in BACKENDS {
        passes(|| {
            on_ranks(&config(), &[backend; 2], |rank| {
                let [input, output] = [(); 2].map(|()| rank.upload(&pattern(rank.number(), COUNT)));
                let pinned = rank
                    .comm
                    .device()
                    .hal()
                    .allocate(4 * COUNT, anyccl::hal::MemoryKind::Pinned)
                    .unwrap();
                let graph = Graph::capture(&rank.stream, || {
                    let refusal = |buffer, count| rank.enqueue(&[sum(buffer, count)]).unwrap_err();
                    assert!(refusal(4096 as _, 1).to_string().contains("no memory at all"));
                    let [_, own] = [1, COUNT].map(|count| allocate_in_graph(&rank.stream, count));
                    assert!(
                        refusal(own.wrapping_add(4), COUNT).to_string().contains("past the end")
                    );
                    assert!(
                        refusal(own.wrapping_add(4 * COUNT), 1)
                            .to_string()
                            .contains("cannot reach")
                    );
                    rank.enqueue(&[call(AllReduce, input, own, COUNT)])?;
                    rank.enqueue(&[call(AllReduce, own, pinned.as_ptr(), COUNT)])?;
                    rank.enqueue(&[call(AllReduce, own, output, COUNT)])
                });
                graph.unwrap().launch(&rank.stream);
                let twice = sum_of_patterns(2, COUNT).into_iter().map(|it| it.wrapping_mul(2));
                assert!(twice.clone().eq(rank.download::<u32>(output, COUNT)));
                assert!(twice.eq(rank.download::<u32>(pinned.as_ptr(), COUNT)));
            });
        });
    }
}

#[test]
fn a_failed_look_at_a_graphs_memory_is_named() {
    for function in ["cuGraphGetNodes", "cuGraphNodeGetType", "cuGraphMemAllocNodeGetParams"] {
        passes_with(&[("EMULATED_FAIL", &format!("{function}:1:999"))], || {
            on_ranks(&config(), &["cuda"], |rank| {
                let body = || rank.enqueue(&[sum(allocate_in_graph(&rank.stream, 1), 1)]);
                let message = Graph::capture(&rank.stream, body).err().unwrap().to_string();
                assert!(message.contains(function), "{message}");
            });
        });
    }
}

/// The calls are alike, so only their results would show a swap.
#[test]
fn calls_keep_their_order_across_streams_graphs_and_branches() {
    for backend in BACKENDS {
        passes(|| {
            on_ranks(&config(), &[backend, "host"], |rank| {
                let buffers = [1u32, 10, 100, 1000].map(|value| rank.upload(&[value; COUNT]));
                let calls = buffers.map(|buffer| sum(buffer, COUNT));
                let other = Stream::new(rank.comm.device()).unwrap();
                // SAFETY: the buffers outlive the rank, and are read only once both streams are idle.
                let on_other = |nth: usize| unsafe { rank.comm.submit(&calls[nth], Some(&other)) };
                if rank.number() == 0 {
                    let hold = Hold::new(&rank.stream);
                    rank.enqueue(&calls[..1]).unwrap();
                    let graph = Graph::capture(&rank.stream, || {
                        hold_behind(&other, &rank.stream);
                        rank.enqueue(&calls[1..2]).and(on_other(2))?;
                        hold_behind(&rank.stream, &other);
                        Ok(())
                    });
                    let third = Stream::new(rank.comm.device()).unwrap();
                    graph.unwrap().launch(&third);
                    on_other(3).unwrap();
                    hold.open();
                } else {
                    (0..4).try_for_each(on_other).unwrap();
                }
                other.synchronize().unwrap();
                assert_eq!(buffers.map(|it| rank.download::<u32>(it, 1)[0]), [2, 20, 200, 2000]);
            });
        });
    }
}

/// PyTorch's stream for communication is such a fork. Each call is on the forks that are listed.
#[test]
fn calls_on_forked_streams_keep_their_order() {
    let cases: [&[&[usize]]; 3] = [&[&[0], &[0]], &[&[0], &[1], &[0]], &[&[0], &[1, 0], &[1]]];
    for (backend, groups) in BACKENDS.into_iter().flat_map(|it| cases.map(|groups| (it, groups))) {
        passes(|| {
            on_ranks(&config(), &[backend, "host"], |rank| {
                let buffers = [1u32, 10, 100, 1000].map(|value| rank.upload(&[value]));
                let forks = [(); 2].map(|()| Stream::new(rank.comm.device()).unwrap());
                let submit = |stream_of: &dyn Fn(usize) -> usize| {
                    let mut buffers = buffers.into_iter();
                    groups.iter().try_for_each(|on| {
                        let mut group = anyccl::raw::Group::new();
                        for (&fork, buffer) in on.iter().zip(&mut buffers) {
                            group.add(&rank.comm, sum(buffer, 1), Some(&forks[stream_of(fork)]))?;
                        }
                        // SAFETY: the buffers outlive the rank, and are read only after the calls.
                        unsafe { group.submit() }
                    })
                };
                if rank.number() == 0 {
                    let graph = Graph::capture(&rank.stream, || {
                        forks.iter().for_each(|fork| hold_behind(fork, &rank.stream));
                        submit(&|fork| fork)?;
                        forks.iter().for_each(|fork| hold_behind(&rank.stream, fork));
                        Ok(())
                    });
                    graph.unwrap().launch(&rank.stream);
                } else {
                    submit(&|_| 0).and_then(|()| forks[0].synchronize()).unwrap();
                }
                let (sums, calls) =
                    (buffers.map(|it| rank.download::<u32>(it, 1)[0]), groups.concat().len());
                assert_eq!(sums[..calls], [2, 20, 200, 2000][..calls]);
            });
        });
    }
}

#[test]
fn a_graph_keeps_its_communicator_and_then_lets_it_go() {
    for backend in BACKENDS {
        passes(|| {
            let comms = connect(&config(), &[backend; 2]);
            let streams = [0, 1].map(|rank| Stream::new(comms[rank].device()).unwrap());
            let buffers = [0, 1].map(|rank| comms[rank].device().allocate(4).unwrap());
            let graphs = [0, 1].map(|rank| {
                let (stream, buffer) = (&streams[rank], buffers[rank].as_ptr());
                // SAFETY: the buffer outlives the replays, and pageable memory is copied at once.
                unsafe {
                    stream.copy(buffer, [1u32].as_ptr().cast(), 4).unwrap();
                    Graph::capture(stream, || comms[rank].submit(&sum(buffer, 1), Some(stream)))
                        .unwrap()
                }
            });
            drop(comms);
            for (graph, stream) in graphs.into_iter().zip(&streams) {
                (0..5).for_each(|_| graph.launch(stream));
            }
            for (stream, buffer) in streams.iter().zip(&buffers) {
                assert_eq!(download::<u32>(stream, buffer.as_ptr(), 1), [32]);
            }
            drop((streams, buffers));
            assert!(eventually(|| counter(backend, "live_handles") == 0));
        });
    }
}

#[test]
fn what_cannot_be_captured_is_refused_and_spoils_nothing() {
    for (runner, cause) in [(Runner::Auto, "neither device memory"), (Runner::Commands, "captured")]
    {
        passes(|| {
            on_ranks(&config().runner(runner), &["cuda"], |rank| {
                let mut values = [1u32; 4];
                let call = sum(values.as_mut_ptr().cast(), 4);
                let refused =
                    Graph::capture(&rank.stream, || rank.enqueue(std::slice::from_ref(&call)));
                let Err(Error::Unsupported(message)) = refused else {
                    panic!("it was not refused")
                };
                assert!(message.contains(cause), "{message}");
                rank.run(&call, true).unwrap();
            });
        });
    }
}

#[test]
fn a_rank_that_stays_away_from_a_replay_is_named() {
    passes(|| {
        on_ranks(&config().timeout(Duration::from_secs(1)), &["cuda"; 2], |rank| {
            let buffer = rank.upload(&[0u32]);
            let graph = rank.capture(&[sum(buffer, 1)]);
            (0..201 - rank.number()).for_each(|_| graph.launch(&rank.stream));
            let waited = rank.stream.synchronize();
            assert!(rank.number() == 1 || waited == rank.comm.status(), "{waited:?}");
            rank.meet();
            let message = rank.comm.status().err().map(|error| error.to_string());
            let names_it = |it: String| it.contains("rank 1 has not begun call 201 (all_reduce)");
            assert!(message.clone().is_some_and(names_it), "{message:?}");
            // Later replays do nothing.
            graph.launch(&rank.stream);
            rank.stream.synchronize().unwrap();
        });
    });
}

#[test]
fn a_driver_call_that_fails_in_a_capture_is_named_and_leaves_nothing_to_wait() {
    for function in ["cuUserObjectCreate", "cuGraphRetainUserObject", "cuEventRecordWithFlags"] {
        passes_with(&[("EMULATED_FAIL", &format!("{function}:1:999"))], || {
            on_ranks(&config(), &["cuda", "host"], |rank| {
                let call = [sum(rank.upload(&[1u32]), 1)];
                let outcome = match rank.number() {
                    0 => {
                        let mut outcome = Ok(());
                        let graph = Graph::capture(&rank.stream, || {
                            outcome = rank.enqueue(&call);
                            Ok(())
                        });
                        graph.unwrap().launch(&rank.stream);
                        rank.stream.synchronize().and(outcome)
                    }
                    _ => rank.run(&call[0], false),
                };
                let message = outcome.unwrap_err().to_string();
                assert!(message.contains(function), "{message}");
                rank.meet();
            });
        });
    }
}

/// No call has failed, so nothing on the stream tells the kernel to look.
#[test]
fn a_replay_after_an_abort_sends_nothing() {
    passes(|| {
        on_ranks(&config(), &["cuda"; 2], |rank| {
            let buffer = rank.upload(&pattern(0, COUNT));
            let graph = rank.capture(&[sum(buffer, COUNT)]);
            (0..3).for_each(|_| graph.launch(&rank.stream));
            rank.stream.synchronize().unwrap();
            rank.meet();
            if rank.number() == 0 {
                let sent = cuda_counter("link_bytes_0_1");
                rank.comm.abort();
                graph.launch(&rank.stream);
                let _ = rank.stream.synchronize();
                assert_eq!(cuda_counter("link_bytes_0_1"), sent);
            }
            rank.meet();
        });
    });
}
