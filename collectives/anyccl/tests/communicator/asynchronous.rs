use std::pin::Pin;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, mpsc};
use std::task::{Context, Wake, Waker};
use std::time::{Duration, Instant};

use anyccl::{Call, Collective, DataType, Event, ReduceOp, Stream, raw};

use crate::{HUGE, config, in_parallel, on_ranks, transports};

/// Every rank shares one thread here, so a call that blocked it would hang.
#[tokio::test(flavor = "current_thread")]
async fn ranks_can_be_tasks_of_one_thread() {
    let id = config().unique_id().unwrap();
    let rank = |rank| {
        let joining = config().rank(rank, 3).rendezvous(id.clone()).connect_async();
        tokio::spawn(async move {
            let comm = joining.await?;
            let sums =
                comm.start(Call::all_reduce(vec![rank as f64; 100_000], ReduceOp::Sum)).await?;
            comm.start(Call::barrier()).await?;
            anyccl::Result::Ok(sums)
        })
    };
    for task in [0, 1, 2].map(rank) {
        assert_eq!(task.await.unwrap().unwrap(), [3.0; 100_000]);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn sends_and_receives_progress_together() {
    for transport in transports() {
        let comms = config().transport(transport).connect_all(2).unwrap();
        let sends =
            [0, 1].map(|rank| comms[rank].start(Call::send(vec![rank as u8; HUGE], 1 - rank)));
        let receives = [0, 1].map(|rank| comms[rank].start(Call::recv(vec![9u8; HUGE], 1 - rank)));
        for (rank, (send, receive)) in sends.into_iter().zip(receives).enumerate() {
            assert!(send.await.unwrap() == vec![rank as u8; HUGE]);
            assert!(receive.await.unwrap() == vec![1 - rank as u8; HUGE]);
        }
    }
}

#[test]
fn order_is_fixed_at_the_call_however_it_is_run() {
    on_ranks(&config(), 3, |comm| {
        let stream = Stream::new(comm.device()).unwrap();
        let mut pending = Vec::new();
        for round in 0..300u32 {
            let call = Call::all_reduce(vec![round; 1 + round as usize], ReduceOp::Sum);
            match (round as usize / 2 + comm.rank()) % 4 {
                0 => assert_eq!(comm.run(call).unwrap()[0], 3 * round),
                1 => pending.push((round, comm.start(call))),
                2 => pending.push((round, comm.enqueue(call, &stream))),
                _ => drop(comm.start(call)),
            }
        }
        for (round, call) in pending.into_iter().rev() {
            assert_eq!(call.wait().unwrap()[0], 3 * round);
        }
    });
}

#[test]
fn an_enqueued_call_waits_for_its_stream_and_holds_it() {
    static OPEN: AtomicU32 = AtomicU32::new(0);
    let comms = config().connect_all(2).unwrap();
    let device = comms[0].device();
    let (stream, after) = (Stream::new(device).unwrap(), Event::new(device).unwrap());
    // SAFETY: the stream is alive, and the counter is static.
    unsafe { device.hal().wait(OPEN.as_ptr(), 1, stream.handle()) }.unwrap();
    let sent = comms[0].enqueue(Call::send(vec![7u8], 1), &stream);
    let received = comms[1].start(Call::recv(vec![0u8], 0));
    let answer = comms[0].enqueue(Call::recv(vec![0u8], 1), &stream);
    stream.record(&after).unwrap();

    // Both progress threads get through other calls meanwhile.
    let barriers = || {
        for _ in 0..50 {
            let pending: Vec<_> = comms.iter().map(|comm| comm.start(Call::barrier())).collect();
            pending.into_iter().for_each(|barrier| barrier.wait().unwrap());
        }
    };
    barriers();
    assert!(!sent.is_done() && !received.is_done());
    OPEN.store(1, Ordering::Release);
    assert_eq!(received.wait().unwrap(), [7]);
    barriers();
    assert_eq!((after.is_complete(), stream.is_idle()), (Ok(false), Ok(false)));
    comms[1].send(&[8u8], 0).unwrap();
    stream.synchronize().unwrap();
    assert_eq!((answer.wait().unwrap(), after.is_complete()), (vec![8], Ok(true)));
}

#[test]
fn calls_outlive_their_communicator_and_stream() {
    let mut comms = config().connect_all(2).unwrap();
    let (late, early) = (comms.pop().unwrap(), comms.pop().unwrap());
    let stream = Stream::new(early.device()).unwrap();
    let pending = early.enqueue(Call::all_reduce(vec![1i64], ReduceOp::Sum), &stream);
    drop((early, stream));
    assert_eq!(late.run(Call::all_reduce(vec![2i64], ReduceOp::Sum)).unwrap(), [3]);
    assert_eq!(pending.wait().unwrap(), [3]);
}

#[test]
fn groups_from_two_threads_on_the_same_two_streams_do_not_cross() {
    let comms = [(); 2].map(|()| config().connect_all(1).unwrap().remove(0));
    let streams = [(); 2].map(|()| Stream::new(comms[0].device()).unwrap());
    in_parallel(comms.iter().enumerate(), |(first, comm)| {
        for _ in 0..5000 {
            let mut group = raw::Group::new();
            for stream in [&streams[first], &streams[1 - first]] {
                group
                    .add(comm, raw::Call::new(Collective::Barrier, DataType::U8, 0), Some(stream))
                    .unwrap();
            }
            // SAFETY: a barrier has no buffers.
            unsafe { group.submit() }.unwrap();
        }
    });
    let deadline = Instant::now() + Duration::from_secs(60);
    while !streams.iter().all(|stream| stream.is_idle().unwrap()) {
        assert!(Instant::now() < deadline, "the streams wait for each other");
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn a_waker_that_panics_strands_no_other_call() {
    struct Panicking;

    impl Wake for Panicking {
        fn wake(self: Arc<Self>) {
            panic!("a broken executor");
        }
    }

    let comm = config().connect_all(1).unwrap().remove(0);
    let mut first = comm.start(Call::recv(vec![0u8], 0));
    let second = comm.start(Call::recv(vec![0u8], 0));
    let waker = Waker::from(Arc::new(Panicking));
    assert!(Pin::new(&mut first).poll(&mut Context::from_waker(&waker)).is_pending());
    for value in [1u8, 2] {
        comm.send(&[value], 0).unwrap();
    }
    assert_eq!((second.wait().unwrap(), first.wait().unwrap()), (vec![2], vec![1]));
}

#[test]
fn a_failed_call_is_no_success_behind_an_event() {
    type Wait = fn(&[Stream; 3], &[Event; 2]) -> anyccl::Result<()>;
    fn poll(is_done: impl Fn() -> anyccl::Result<bool>) -> anyccl::Result<()> {
        while !is_done()? {
            std::thread::yield_now();
        }
        Ok(())
    }
    let waits: [Wait; 5] = [
        |_, events| events[0].synchronize(),
        |_, events| poll(|| events[0].is_complete()),
        |_, events| events[1].synchronize(),
        |streams, _| streams[2].synchronize(),
        |streams, _| poll(|| streams[2].is_idle()),
    ];
    for wait in waits {
        let mut comms = config().connect_all(2).unwrap();
        let (peer, comm) = (comms.pop().unwrap(), comms.pop().unwrap());
        let streams = [(); 3].map(|()| Stream::new(comm.device()).unwrap());
        let [before, events @ ..] = [(); 3].map(|()| Event::new(comm.device()).unwrap());
        let _good = comm.enqueue(Call::barrier(), &streams[0]);
        peer.barrier().unwrap();
        streams[0].record(&before).unwrap();
        before.synchronize().unwrap();
        let failed = comm.enqueue(Call::all_reduce(vec![1u8], ReduceOp::Sum), &streams[0]);
        for (pair, event) in streams.windows(2).zip(&events) {
            pair[0].record(event).and_then(|()| pair[1].wait(event)).unwrap();
        }
        drop(peer);
        events[1].await_passing().unwrap();
        before.synchronize().unwrap();
        let error = wait(&streams, &events).unwrap_err();
        assert_eq!(failed.wait().unwrap_err().error, error);
        // It has been told, but the call's own stream still reports it.
        assert_eq!((wait(&streams, &events), streams[0].synchronize()), (Ok(()), Err(error)));
    }
}

/// Both groups begin with a send to rank 1. The first also receives, and rank 1 sends that message
/// only when the second group has ended.
#[test]
fn a_started_group_does_not_wait_for_an_earlier_one_that_begins_on_its_queue() {
    const LIMIT: Duration = Duration::from_secs(30);
    use Collective::{Barrier, Recv, Send};

    for second in [&[Send][..], &[Send, Barrier]] {
        let comms = config().connect_all(2).unwrap();
        // Not freed by a panic, which would leave calls under way.
        let words = Box::into_raw(Box::new([[1u32, 0], [2, 0]]));
        let ends = [(0, &[Send, Recv][..]), (1, second)].map(|(nth, collectives)| {
            let (mut group, (ended, end)) = (raw::Group::new(), mpsc::channel());
            for (place, &collective) in collectives.iter().enumerate() {
                let mut call = raw::Call::new(collective, DataType::U32, 1);
                let word = words.cast::<u32>().wrapping_add(2 * nth + place).cast::<u8>();
                match collective {
                    Send => (call.send, call.root) = (word, 1),
                    Recv => (call.recv, call.root) = (word, 1),
                    _ => call.count = 0,
                }
                group.add(&comms[0], call, None).unwrap();
            }
            // SAFETY: each call has a word to itself, which stays until all have ended.
            unsafe { group.start(move |outcome| drop(ended.send(outcome))) }.unwrap();
            end
        });
        let barrier = second.contains(&Barrier).then(|| comms[1].start(Call::barrier()));
        let receives = [(); 2].map(|()| comms[1].start(Call::recv(vec![0u32], 0)));
        assert_eq!(ends[1].recv_timeout(LIMIT), Ok(Ok(())));
        assert_eq!(receives.map(|receive| receive.wait().unwrap()), [[1], [2]]);
        barrier.into_iter().for_each(|barrier| barrier.wait().unwrap());

        assert!(ends[0].try_recv().is_err());
        comms[1].send(&[3u32], 0).unwrap();
        assert_eq!(ends[0].recv_timeout(LIMIT), Ok(Ok(())));
        // SAFETY: the calls have ended.
        assert_eq!(*unsafe { Box::from_raw(words) }, [[1, 3], [2, 0]]);
    }
}

/// Each wait takes the polling over from the library's thread, and ends before it would sleep.
#[test]
fn short_waits_for_other_calls_do_not_keep_a_stuck_one_from_its_deadline() {
    let comms = config().timeout(Duration::from_secs(1)).connect_all(2).unwrap();
    let (_stuck, start) = (comms[0].start(Call::recv(vec![0u32], 1)), Instant::now());
    while comms[0].status().is_ok() {
        assert!(start.elapsed() < Duration::from_secs(30));
        let mut rounds = 0..50;
        comms[0].help_until(|| rounds.next().is_none());
    }
    assert!(matches!(comms[0].status(), Err(anyccl::Error::Timeout(_))));
}

#[test]
fn a_callback_may_drain_its_failed_communicator() {
    let [comm, peer] = config().connect_all(2).unwrap().try_into().unwrap();
    let (comm, (ended, end)) = (Arc::new(comm), mpsc::channel());
    for _ in 0..2 {
        let (mut group, comm_too, ended) = (raw::Group::new(), comm.clone(), ended.clone());
        group.add(&comm, raw::Call::new(Collective::Barrier, DataType::U8, 0), None).unwrap();
        let on_end = move |outcome: anyccl::Result<()>| {
            drop(comm_too.drain());
            ended.send(outcome.is_err()).unwrap();
        };
        // SAFETY: it has no buffers.
        unsafe { group.start(on_end) }.unwrap();
    }
    peer.abort();
    assert_eq!([(); 2].map(|()| end.recv_timeout(Duration::from_secs(30))), [Ok(true); 2]);
}

/// A disagreement is diagnosed only after a wait for the third rank, which never makes the call.
#[test]
fn splits_go_on_while_one_that_shares_their_thread_is_diagnosed() {
    let sum = |count| Call::all_reduce(vec![1u32; count], ReduceOp::Sum);
    let overtakes = || {
        let outcomes = on_ranks(&config(), 3, |world| {
            let color = (world.rank() < 2).then_some(0);
            let pairs: Vec<_> = (0..16).filter_map(|_| world.split(color, 0).unwrap()).collect();
            let all = world.split(Some(0), 0).unwrap().unwrap();
            let use_pairs =
                || pairs.iter().for_each(|it| drop(it.start(sum(1 << 19)).wait().unwrap()));
            use_pairs();
            let has_overtaken = color.is_none() || {
                let odd = all.start(sum(1 + world.rank()));
                std::thread::sleep(Duration::from_millis(100));
                use_pairs();
                let has_overtaken = !odd.is_done();
                assert!(odd.wait().is_err());
                has_overtaken
            };
            world.barrier().unwrap();
            has_overtaken
        });
        outcomes.into_iter().all(|has_overtaken| has_overtaken)
    };
    // On a busy machine the healthy calls may outlast the diagnosis.
    assert!((0..5).any(|_| overtakes()));
}
