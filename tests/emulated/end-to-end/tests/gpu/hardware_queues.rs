//! Calls on a device with one or two hardware queues: each ends, or is refused at once.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use anyccl::Collective::{Barrier, Recv, Send};
use anyccl::raw::Access;
use anyccl::{Config, DataType, Error, Result, Runner, Stream, Transport, raw};
use emulated_scenario::passes_with;

use crate::support::*;

const ONE_QUEUE: (&str, &str) = ("EMULATED_QUEUES", "1");
const ONE_CUDA_QUEUE: (&str, &str) = ("CUDA_DEVICE_MAX_CONNECTIONS", "1");
const ONE_HIP_QUEUE: (&str, &str) = ("GPU_MAX_HW_QUEUES", "1");

/// Runs a scenario in which each rank has a device, with so many queues.
fn on_queues(queues: &str, scenario: impl FnOnce()) {
    let [ours, cudas, hips] =
        [ONE_QUEUE, ONE_CUDA_QUEUE, ONE_HIP_QUEUE].map(|(name, _)| (name, queues));
    passes_with(&[ours, cudas, hips, ("EMULATED_DEVICES", "3")], scenario);
}

#[track_caller]
fn assert_refused(outcome: Result<()>, says: &str) {
    assert!(matches!(&outcome, Err(Error::Unsupported(why)) if why.contains(says)), "{outcome:?}");
}

/// Rank 0 starts `first` with no stream, and then sums on its stream. Rank 1 comes late, and ends the
/// one before it makes the other.
fn follow_with_a_stream(backend: &str, first: fn(usize, *mut u8) -> raw::Call<'static>) {
    let firsts = on_ranks(&config(), &[backend; 2], |rank| {
        let [early, total] = [(); 2].map(|()| rank.upload(&pattern(rank.number(), MANY)));
        let (mut group, (ended, end)) = (raw::Group::new(), mpsc::channel());
        group.add(&rank.comm, first(rank.number(), early), None).unwrap();
        rank.meet();
        thread::sleep(Duration::from_millis(200 * rank.number() as u64));
        // SAFETY: the buffer outlives the rank.
        unsafe { group.start(move |outcome| ended.send(outcome).unwrap()) }.unwrap();
        let await_first = || end.recv().unwrap().unwrap();
        (rank.number() == 1).then(await_first);
        rank.run(&sum(total, MANY), true).unwrap();
        (rank.number() == 0).then(await_first);
        assert!(rank.download::<u32>(total, MANY) == sum_of_patterns(2, MANY));
        rank.download::<u32>(early, MANY)
    });
    assert!(firsts[0] == firsts[1]);
}

#[test]
fn a_call_on_a_stream_may_follow_any_that_has_none() {
    for backend in GPUS {
        let collective = |_, buffer| sum(buffer, MANY);
        let send = |rank, buffer| message([Send, Recv][rank], buffer, MANY, 1 - rank);
        on_queues("1", || follow_with_a_stream(backend, collective));
        on_queues("1", || follow_with_a_stream(backend, send));
    }
}

/// Only on one queue is a call sure to hold up those of other kinds.
#[test]
fn on_two_queues_a_call_on_a_stream_does_not_wait_for_an_unrelated_receive() {
    on_queues("2", || {
        on_ranks(&config(), &["cuda"; 2], |rank| {
            let (peer, (ended, end)) = (1 - rank.number(), mpsc::channel());
            let [sent, inbox] = [(); 2].map(|()| rank.upload(&pattern(1 - peer, 100)));
            let mut group = raw::Group::new();
            group.add(&rank.comm, message(Recv, inbox, 100, peer), None).unwrap();
            // SAFETY: the buffer outlives the rank.
            unsafe { group.start(move |outcome| ended.send(outcome).unwrap()) }.unwrap();
            rank.run(&message(Send, sent, 100, peer), true).unwrap();
            end.recv().unwrap().unwrap();
            assert_eq!(rank.download::<u32>(inbox, 100), pattern(peer, 100));
        });
    });
}

#[test]
fn ranks_that_have_two_of_a_devices_queues_each_do_not_wait_either() {
    passes_with(&[], || {
        on_ranks(&config().device(0), &["cuda"; 3], |rank| {
            let [first, second] = [(); 2].map(|()| rank.upload(&[1u32]));
            let (mut group, (done, outcome)) = (raw::Group::new(), mpsc::channel());
            group.add(&rank.comm, sum(first, 1), None).unwrap();
            rank.meet();
            if rank.number() > 0 {
                rank.meet();
            }
            // SAFETY: the buffer outlives the rank.
            unsafe { group.start(move |it| done.send(it).unwrap()) }.unwrap();
            rank.enqueue(&[sum(second, 1)]).unwrap();
            if rank.number() == 0 {
                rank.meet();
            }
            outcome.recv().unwrap().unwrap();
            assert_eq!([first, second].map(|it| rank.download::<u32>(it, 1)), [[3]; 2]);
        });
    });
}

/// Its thread is the one that would end the second call.
#[test]
fn a_callback_may_signal_on_a_stream_while_a_call_with_none_is_left() {
    on_queues("1", || {
        on_ranks(&config(), &["cuda"; 2], |rank| {
            let window = Arc::new(rank.comm.create_window(4).unwrap());
            let (own, (done, outcome)) = (rank.number(), mpsc::channel());
            let buffers = [(); 2].map(|()| rank.upload(&[1u32]));
            let mut streams = vec![Stream::new(rank.comm.device()).unwrap()];
            if own == 1 {
                rank.meet();
            }
            for buffer in buffers {
                let (window, stream, done) = (window.clone(), streams.pop(), done.clone());
                let on_end = move |ended: Result<()>| {
                    let signal = |stream| window.enqueue_signal(own, 0, &stream);
                    done.send(ended.and(stream.map_or(Ok(()), signal))).unwrap();
                };
                let mut group = raw::Group::new();
                group.add(&rank.comm, sum(buffer, 1), None).unwrap();
                // SAFETY: the buffer outlives the rank.
                unsafe { group.start(on_end) }.unwrap();
            }
            if own == 0 {
                rank.meet();
            }
            outcome.iter().take(2).for_each(Result::unwrap);
            window.wait(0, 1).unwrap();
            assert_eq!(buffers.map(|it| rank.download::<u32>(it, 1)), [[2]; 2]);
            rank.meet();
        });
    });
}

/// The owner's stream waits for the put, and then for a collective that follows a get.
fn serve_a_window_behind_a_waiting_stream(config: &Config, backends: [&str; 2]) {
    on_ranks(config, &backends, |rank| {
        let (window, total) = (rank.comm.create_window(8).unwrap(), rank.upload(&[1u32]));
        if rank.number() == 0 {
            window.enqueue_wait(0, 1, &rank.stream).unwrap();
            rank.enqueue(&[sum(total, 1)]).unwrap();
            rank.meet();
            assert_eq!(rank.download::<u32>(window.view(0).unwrap().as_ptr(), 2), [0, 7]);
        } else {
            rank.meet();
            let mut back = [1u32; 2];
            window.put_signal(&[7u32], 0, 4, 0).unwrap();
            window.get(&mut back, 0, 0).unwrap();
            assert_eq!(back, [0, 7]);
            rank.run(&sum(total, 1), true).unwrap();
        }
        assert_eq!(rank.download::<u32>(total, 1), [2]);
    });
}

#[test]
fn a_window_serves_its_peers_while_its_stream_waits_for_them() {
    for backend in GPUS {
        let tcp = config().transport(Transport::Tcp);
        on_queues("1", || serve_a_window_behind_a_waiting_stream(&config(), [backend, "host"]));
        on_queues("1", || serve_a_window_behind_a_waiting_stream(&tcp, [backend; 2]));
    }
    passes_with(&[ONE_QUEUE, ("EMULATED_HOST_MAPPING", "0")], || {
        serve_a_window_behind_a_waiting_stream(&config(), ["xpu", "host"]);
    });
}

#[test]
fn a_window_in_host_memory_keeps_its_peer_pointers_and_needs_no_queue_for_host_buffers() {
    for backend in GPUS {
        on_queues("1", || {
            on_ranks(&config(), &[backend, backend, "host"], |rank| {
                let (window, own) = (rank.comm.create_window(4).unwrap(), rank.number());
                let hold = Hold::new(&rank.stream);
                window.put(&[own as u32 + 1], own, 0).unwrap();
                window.barrier().unwrap();
                let mut first = [0u32];
                window.get(&mut first, 0, 0).unwrap();
                assert_eq!(first, [1]);
                hold.open();
                if own < 2 {
                    let twin = window.view(1 - own).unwrap();
                    assert_eq!(rank.download::<u32>(twin.as_ptr(), 1), [2 - own as u32]);
                }
                rank.meet();
            });
        });
    }
}

#[test]
fn a_window_that_every_rank_addresses_stays_in_device_memory() {
    on_queues("1", || {
        on_ranks(&config(), &["xpu"; 2], |rank| {
            let window = rank.comm.create_window(4).unwrap();
            let start = window.view(rank.number()).unwrap().as_ptr();
            assert_eq!(rank.comm.device().hal().locate(start), Ok(anyccl::hal::Location::Device));
            window.enqueue_barrier(&rank.stream).unwrap();
            rank.stream.synchronize().unwrap();
        });
    });
}

#[test]
fn a_stream_may_not_wait_for_peers_on_registered_memory_that_they_cannot_address() {
    on_queues("2", || {
        on_ranks(&config(), &GPUS[..2], |rank| {
            let (peer, destination) = (1 - rank.number(), rank.upload(&[0u32]));
            let memory = Arc::new(rank.comm.device().allocate(4).unwrap());
            let window = rank.comm.register_window(memory, 0..4).unwrap();
            let get = Access::Get { destination, bytes: 4, peer, offset: 0 };
            for access in [get, Access::Barrier, Access::Wait { slot: 0, at_least: 1 }] {
                // SAFETY: the buffer outlives the rank.
                let outcome = unsafe { window.submit(access, Some(&rank.stream)) };
                assert_refused(outcome, "too few hardware queues");
            }
            window.put(&[7u32], peer, 0).unwrap();
            window.enqueue_signal(peer, 0, &rank.stream).unwrap();
            window.wait(0, 1).unwrap();
            assert_eq!(rank.download::<u32>(window.view(1 - peer).unwrap().as_ptr(), 1), [7]);
            rank.meet();
        });
    });
}

/// One thread makes a barrier on the streams of two ranks.
fn barrier_in_one_group(config: &Config, backend: &str) -> Result<()> {
    let comms = connect(config, &[backend; 2]);
    let streams = Vec::from_iter(comms.iter().map(|it| Stream::new(it.device()).unwrap()));
    let mut group = raw::Group::new();
    for (comm, stream) in comms.iter().zip(&streams) {
        group.add(comm, raw::Call::new(Barrier, DataType::U8, 0), Some(stream)).unwrap();
    }
    // SAFETY: the calls have no buffers.
    unsafe { group.submit() }?;
    streams.iter().try_for_each(Stream::synchronize)
}

/// Two threads' calls on streams are refused, and leave their blocking calls working.
fn refuse_streams_on_one_device(backend: &str, says: &str) {
    on_ranks(&config(), &[backend; 2], |rank| {
        let (buffer, window) = (rank.upload(&[1u32]), rank.comm.create_window(4).unwrap());
        assert_refused(rank.enqueue(&[sum(buffer, 1)]), says);
        assert_refused(window.enqueue_barrier(&rank.stream), says);
        rank.run(&sum(buffer, 1), false).unwrap();
        assert_eq!(rank.download::<u32>(buffer, 1), [2]);
    });
}

#[test]
fn ranks_that_outnumber_their_devices_hardware_queues_are_refused_streams_at_once() {
    let says = "2 ranks of this process share a device, and for calls on streams they need 4";
    passes_with(&[("EMULATED_DEVICES", "1"), ONE_QUEUE, ONE_CUDA_QUEUE, ONE_HIP_QUEUE], || {
        GPUS.into_iter().for_each(|backend| refuse_streams_on_one_device(backend, says));
        // One group for all is one launch, but only on the kernel.
        barrier_in_one_group(&config(), "cuda").unwrap();
        assert_refused(barrier_in_one_group(&config().runner(Runner::Commands), "cuda"), says);
        assert_refused(barrier_in_one_group(&config(), "xpu"), says);
    });
    passes_with(&[("EMULATED_DEVICES", "1"), ("CUDA_DEVICE_MAX_CONNECTIONS", "2")], || {
        refuse_streams_on_one_device("cuda", says);
        barrier_in_one_group(&config().runner(Runner::Commands), "cuda").unwrap();
    });
}

#[test]
fn so_are_ranks_that_share_a_device_whose_launches_block() {
    let says = "turn off its driver's blocking launches";
    passes_with(&[("EMULATED_DEVICES", "1"), ("CUDA_LAUNCH_BLOCKING", "1")], || {
        refuse_streams_on_one_device("cuda", says);
        barrier_in_one_group(&config(), "cuda").unwrap();
    });
    passes_with(&[("CUDA_LAUNCH_BLOCKING", "1")], || {
        assert_refused(barrier_in_one_group(&config().runner(Runner::Commands), "cuda"), says);
    });
}
