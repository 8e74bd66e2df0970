//! A wait through the vendor's API never succeeds behind a failed call that the program does not know of.

use std::time::Duration;

use anyccl::Collective::{Recv, Send};
use anyccl::raw::Access;
use anyccl::{Call, Communicator, Config, Error, Event, Runner, Stream, Transport};
use emulated_graph::Graph;
use emulated_scenario::{Variables, aborts_with, ends, passes, passes_with, side_by_side};

use crate::support::*;

const COUNT: usize = 100;

/// The backend's own wait is the vendor's, and nothing more.
fn vendor_wait(stream: &Stream) -> anyccl::hal::Result<()> {
    // SAFETY: the stream is alive.
    unsafe { stream.device().hal().synchronize_stream(stream.handle()) }
}

/// What rank 0 has on its stream when it fails.
#[derive(Clone, Copy, PartialEq)]
enum Work {
    Kernel,
    Commands,
    Group,
    Replay,
    Window,
}

#[derive(Clone, Copy, PartialEq)]
enum Cause {
    PeerAborts,
    Mismatch,
    Timeout,
    /// The driver fails a call.
    Driver,
}

/// Runs `then` on rank 0, whose stream is behind work that fails. Rank 1 is a CPU.
fn after_failure(
    config: Config,
    (backend, work, cause): (&str, Work, Cause),
    then: impl Fn(&mut Rank<'_>, *mut u8) + Sync,
) {
    let config =
        config.runner(if work == Work::Commands { Runner::Commands } else { Runner::Auto });
    let config = config.timeout(Duration::from_secs(if cause == Cause::Timeout { 4 } else { 60 }));
    on_ranks(&config, &[backend, "host"], |rank| {
        let [buffer, other] = [0, 1].map(|nth| rank.upload(&pattern(nth, COUNT)));
        let window = (work == Work::Window).then(|| rank.comm.create_window(4).unwrap());
        let calls = match work {
            Work::Group => vec![message(Send, other, COUNT, 1), message(Recv, buffer, COUNT, 1)],
            _ => vec![sum(buffer, COUNT)],
        };
        if rank.number() == 1 {
            rank.meet();
            match cause {
                Cause::PeerAborts => rank.comm.abort(),
                Cause::Mismatch => assert!(rank.run(&sum(buffer, COUNT - 1), false).is_err()),
                Cause::Timeout | Cause::Driver => {}
            }
            return rank.meet();
        }
        let capture = || Graph::capture(&rank.stream, || rank.enqueue(&calls)).unwrap();
        match &window {
            Some(window) => window.enqueue_wait(0, 1, &rank.stream).unwrap(),
            None if work == Work::Replay => capture().launch(&rank.stream),
            None => rank.enqueue(&calls).unwrap(),
        }
        rank.meet();
        then(rank, buffer);
        rank.meet();
    });
}

fn loses_its_context(variables: Variables, says: &str, scenario: impl FnOnce()) {
    ends(variables, |status| status.success(), says, scenario);
}

fn assert_trapped(stream: &Stream) {
    let message = vendor_wait(stream).unwrap_err().to_string();
    assert!(message.contains("LAUNCH_FAILED"), "{message}");
}

fn never_asks(variables: Variables, work: Work, cause: Cause, says: &str) {
    loses_its_context(variables, &format!("why a call on its stream failed: {says}"), || {
        after_failure(config(), ("cuda", work, cause), |rank, _| assert_trapped(&rank.stream));
    });
}

fn ends_the_process(variables: Variables, backend: &str, work: Work) {
    aborts_with(variables, "ending the process, since the program has not asked", || {
        let failure = (backend, work, Cause::PeerAborts);
        after_failure(config(), failure, |rank, _| drop(vendor_wait(&rank.stream)));
    });
}

/// Rank 0 of two, with a call that will fail on its stream. Its buffer is never freed.
fn alone_in_a_call(config: &Config) -> (Communicator, Stream) {
    let [comm, peer] = connect(config, &["cuda", "host"]).try_into().unwrap();
    let stream = Stream::new(comm.device()).unwrap();
    let buffer = Box::leak(Box::new(comm.device().allocate(4).unwrap())).as_ptr();
    // SAFETY: the buffer lasts for good.
    unsafe { comm.submit(&sum(buffer, 1), Some(&stream)) }.unwrap();
    peer.abort();
    (comm, stream)
}

fn drops_its_communicator(runner: Runner) {
    loses_its_context(&[], "failing cuda device 0", || {
        let (comm, stream) = alone_in_a_call(&config().runner(runner));
        drop(comm);
        assert_trapped(&stream);
    });
}

/// The failure holds no stream until there is a replay.
fn is_idle_with_a_graph(then_replays: bool) {
    passes(|| {
        let config = config().timeout(Duration::from_secs(4));
        on_ranks(&config, &["cuda", "host"], |rank| {
            let call = [sum(rank.upload(&[1u32]), 1)];
            let capture = || Graph::capture(&rank.stream, || rank.enqueue(&call)).unwrap();
            let graph = (rank.number() == 0).then(capture);
            rank.meet();
            if graph.is_none() {
                assert!(matches!(rank.run(&call[0], false), Err(Error::Timeout(_))));
            }
            rank.meet();
            let Some(graph) = graph else { return };
            if then_replays {
                // The first has the peer's message, and so ends well.
                (0..2).for_each(|_| graph.launch(&rank.stream));
                return assert_trapped(&rank.stream);
            }
            std::thread::sleep(Duration::from_secs(11));
            assert_eq!(rank.download::<u32>(call[0].recv, 1), [1]);
            assert!(rank.comm.status().is_err());
        });
    });
}

/// Only an event ties the stream that the program waits for to the held one.
fn waits_for_a_follower() {
    passes(|| {
        let (comm, stream) = alone_in_a_call(&config());
        let (follower, event) = (Stream::new(comm.device()), Event::new(comm.device()).unwrap());
        let follower = follower.unwrap();
        stream.record(&event).and_then(|()| follower.wait(&event)).unwrap();
        assert!(matches!(follower.synchronize(), Err(Error::Remote(_))));
        vendor_wait(&stream).unwrap();
    });
}

fn uses_only_another_communicator() {
    loses_its_context(&[], "failing cuda device 0", || {
        let healthy = connect(&config(), &["cuda"]).remove(0);
        let other = Stream::new(healthy.device()).unwrap();
        let (_comm, stream) = alone_in_a_call(&config());
        for _ in 0..20 {
            healthy.status().and_then(|()| other.synchronize()).unwrap();
            std::thread::sleep(Duration::from_millis(100));
        }
        assert_trapped(&stream);
    });
}

/// To hear that a call is done is not to hear that it has failed.
fn only_asks_whether_a_call_is_done() {
    loses_its_context(&[], "failing cuda device 0", || {
        let [comm, peer] = connect(&config(), &["cuda", "host"]).try_into().unwrap();
        let stream = Stream::new(comm.device()).unwrap();
        let pending = comm.enqueue(Call::barrier(), &stream);
        peer.abort();
        assert!(eventually(|| pending.is_done()));
        assert_trapped(&stream);
    });
}

/// These take ten seconds each.
#[test]
fn a_program_that_does_not_ask_gets_no_success() {
    use {Cause::*, Work::*};
    const LAUNCH_FAILS: Variables = &[("EMULATED_FAIL", "cuLaunchKernel:1:701")];
    let cases: &[fn()] = &[
        || never_asks(&[], Kernel, PeerAborts, "rank 1"),
        || never_asks(&[], Kernel, Mismatch, ""),
        || never_asks(&[], Commands, Timeout, "rank 1"),
        || never_asks(LAUNCH_FAILS, Commands, Driver, "the device failed"),
        || never_asks(&[], Group, PeerAborts, "rank 1"),
        || never_asks(&[], Replay, PeerAborts, "rank 1"),
        || never_asks(&[], Window, PeerAborts, "rank 1"),
        || ends_the_process(&[], "xpu", Commands),
        || ends_the_process(&[("ANYCCL_LOG", "off")], "xpu", Window),
        || ends_the_process(&[], "rocm", Kernel),
        // The trap is stuck behind the held stream.
        || ends_the_process(&[("EMULATED_QUEUES", "1")], "cuda", Kernel),
        || drops_its_communicator(Runner::Kernel),
        || drops_its_communicator(Runner::Commands),
        || is_idle_with_a_graph(true),
        || is_idle_with_a_graph(false),
        waits_for_a_follower,
        uses_only_another_communicator,
        only_asks_whether_a_call_is_done,
    ];
    side_by_side(cases, |case| case());
}

const FAILURES: [(&str, Work, Cause); 7] = [
    ("cuda", Work::Kernel, Cause::PeerAborts),
    ("cuda", Work::Commands, Cause::Mismatch),
    ("cuda", Work::Replay, Cause::PeerAborts),
    ("cuda", Work::Window, Cause::PeerAborts),
    ("rocm", Work::Replay, Cause::PeerAborts),
    ("rocm", Work::Commands, Cause::Mismatch),
    ("xpu", Work::Group, Cause::PeerAborts),
];

fn goes_on(rank: &Rank<'_>, buffer: *mut u8) {
    vendor_wait(&rank.stream).unwrap();
    let alone = rank.comm.shrink(&[1]).unwrap();
    // SAFETY: the buffer outlives the rank.
    unsafe { alone.submit(&sum(buffer, COUNT), Some(&rank.stream)) }.unwrap();
    vendor_wait(&rank.stream).unwrap();
    alone.synchronize().unwrap();
}

#[test]
fn a_program_that_is_told_keeps_its_device() {
    fn behind(stream: &Stream) -> anyccl::Result<Event> {
        let event = Event::new(stream.device())?;
        stream.record(&event).map(|()| event)
    }
    fn alias(stream: &Stream) -> Stream {
        let native = std::ptr::with_exposed_provenance_mut(stream.handle().0);
        // SAFETY: the stream outlives each use of the alias.
        unsafe { Stream::from_native(stream.device(), native) }.unwrap()
    }
    let ways: [fn(&Rank<'_>, *mut u8) -> bool; 9] = [
        |rank, _| eventually(|| rank.comm.status().is_err()),
        |rank, _| eventually(|| !rank.comm.guilty_ranks().is_empty()),
        |rank, _| {
            rank.comm.abort();
            true
        },
        |rank, _| rank.stream.synchronize().is_err(),
        |rank, _| alias(&rank.stream).synchronize().is_err(),
        |rank, _| eventually(|| rank.stream.is_idle().is_err()),
        |rank, _| behind(&rank.stream).and_then(|event| event.synchronize()).is_err(),
        |rank, _| rank.comm.enqueue(Call::barrier(), &rank.stream).wait().is_err(),
        |rank, buffer| {
            let mut values = [0u32; COUNT];
            // SAFETY: the buffer has as many, and the copy has run before they are dropped.
            let copied = unsafe { rank.stream.copy(values.as_mut_ptr().cast(), buffer, 4 * COUNT) };
            copied.and(rank.stream.synchronize()).is_err()
        },
    ];
    for (nth, is_told) in ways.into_iter().enumerate() {
        side_by_side(&FAILURES, |&failure| {
            passes(|| {
                after_failure(config(), failure, |rank, buffer| {
                    assert!(is_told(rank, buffer), "way {nth}");
                    goes_on(rank, buffer);
                });
            });
        });
    }
}

#[test]
fn so_does_one_that_says_that_it_will_ask() {
    let will_ask = |rank: &mut Rank<'_>, buffer| {
        vendor_wait(&rank.stream).unwrap();
        assert!(rank.comm.status().is_err());
        goes_on(rank, buffer);
    };
    side_by_side(&FAILURES, |&failure| {
        passes(|| after_failure(config().release_on_failure(true), failure, will_ask));
    });
    passes_with(&[("ANYCCL_RELEASE_ON_FAILURE", "1")], || {
        after_failure(config(), FAILURES[0], will_ask);
    });
}

/// One thread drives two ranks, whose streams go on together.
#[test]
fn a_wait_for_one_stream_of_a_failed_group_frees_them_all() {
    passes(|| {
        let comms = connect(&config(), &["cuda", "xpu", "host"]);
        let streams = [0, 1].map(|rank| Stream::new(comms[rank].device()).unwrap());
        let mut group = anyccl::raw::Group::new();
        for (comm, stream) in comms.iter().zip(&streams) {
            let buffer = Box::leak(Box::new(comm.device().allocate(4).unwrap())).as_ptr();
            group.add(comm, sum(buffer, 1), Some(stream)).unwrap();
        }
        // SAFETY: the buffers last for good.
        unsafe { group.submit() }.unwrap();
        comms[2].abort();
        assert!(matches!(streams[0].synchronize(), Err(Error::Remote(_))));
        vendor_wait(&streams[1]).unwrap();
    });
}

/// Only the peer's server knows that its region is gone.
#[test]
fn the_status_gives_a_window_call_that_is_refused_on_the_stream() {
    passes(|| {
        on_ranks(&config().transport(Transport::Tcp), &["cuda", "host"], |rank| {
            let (buffer, window) = (rank.upload(&[0u32]), rank.comm.create_window(4).unwrap());
            let window = (rank.number() == 0).then_some(window);
            rank.meet();
            if let Some(window) = window {
                let get = Access::Get { destination: buffer, bytes: 4, peer: 1, offset: 0 };
                // SAFETY: the buffer outlives the rank.
                unsafe { window.submit(get, Some(&rank.stream)) }.unwrap();
                assert!(eventually(|| rank.comm.status().is_err()));
                vendor_wait(&rank.stream).unwrap();
                assert!(matches!(rank.stream.synchronize(), Err(Error::InvalidArgument(_))));
            }
            rank.meet();
        });
    });
}

#[test]
fn a_call_that_a_full_queue_blocks_gives_the_error() {
    for work in [Work::Kernel, Work::Commands] {
        passes_with(&[("EMULATED_QUEUE_DEPTH", "32")], || {
            after_failure(config(), ("cuda", work, Cause::Timeout), |rank, buffer| {
                let error = std::iter::repeat_with(|| rank.enqueue(&[sum(buffer, COUNT)]).err());
                assert!(matches!(error.flatten().next(), Some(Error::Timeout(_))));
                vendor_wait(&rank.stream).unwrap();
            });
        });
    }
}

/// A barrier of one rank has no other wait.
#[test]
fn a_call_whose_stream_cannot_be_held_gives_the_error_at_once() {
    passes_with(&[("EMULATED_FAIL", "cuStreamWaitValue32:1:999")], || {
        on_ranks(&config().runner(Runner::Commands), &["cuda"], |rank| {
            let barrier =
                anyccl::raw::Call::new(anyccl::Collective::Barrier, anyccl::DataType::U8, 0);
            let message = rank.enqueue(&[barrier]).unwrap_err().to_string();
            assert!(message.contains("cannot hold a stream"), "{message}");
        });
    });
}
