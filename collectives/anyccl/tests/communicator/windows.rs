//! How a call on a window fails. The conformance suite covers how it succeeds.

use std::sync::Barrier;
use std::time::Duration;

use anyccl::{Communicator, Config, Error, Result, Stream, Window};

use crate::{HUGE, assert_works, config, on_ranks, transports};

const TIMEOUT: Duration = Duration::from_secs(1);

/// Calls that cannot end without rank 1.
const WAITS: [fn(&Window) -> Result<()>; 3] = [
    |window| window.wait(2, 1),
    |window| window.barrier(),
    |window| {
        let stream = Stream::new(window.device())?;
        window.enqueue_wait(2, 1, &stream)?;
        stream.synchronize()
    },
];

/// The errors of the other ranks' waits, once rank 1 has done `fault`. What that gives back is kept.
fn errors_after<T>(
    config: &Config,
    ranks: usize,
    fault: impl Fn(&Communicator, Window) -> T + Sync,
) -> Vec<Error> {
    let mut errors = Vec::new();
    for (transport, wait) in transports().into_iter().flat_map(|it| WAITS.map(|wait| (it, wait))) {
        let all = Barrier::new(ranks);
        let ends = on_ranks(&config.clone().transport(transport), ranks, |comm| {
            let window = comm.create_window(8).unwrap();
            all.wait();
            if comm.rank() == 1 {
                let _kept = fault(&comm, window);
                all.wait();
                return None;
            }
            let outcome = wait(&window);
            all.wait();
            assert_eq!((&outcome, comm.guilty_ranks()), (&comm.status(), vec![1]));
            outcome.err()
        });
        errors.extend(ends.into_iter().flatten());
    }
    errors
}

#[test]
fn a_peers_abort_ends_a_wait() {
    for error in errors_after(&config(), 3, |comm, window| (comm.abort(), window)) {
        assert!(matches!(&error, Error::Remote(it) if it.contains("rank 1 aborted")), "{error}");
    }
}

#[test]
fn a_wait_ends_when_no_rank_is_left_to_signal() {
    for error in errors_after(&config(), 2, |_, window| drop(window)) {
        let is_it = matches!(&error, Error::Remote(it) if it.contains("rank 1 has destroyed"));
        assert!(is_it, "{error}");
    }
}

#[test]
fn the_idle_rank_is_named_and_not_those_that_wait() {
    for error in errors_after(&config().timeout(TIMEOUT), 3, |_, window| window) {
        let message = error.to_string();
        assert!(matches!(error, Error::Timeout(_)) && message.contains("window 1"), "{message}");
    }
}

#[test]
fn ranks_that_all_wait_for_a_signal_time_out() {
    for transport in transports() {
        let all = Barrier::new(2);
        on_ranks(&config().timeout(TIMEOUT).transport(transport), 2, |comm| {
            let window = comm.create_window(0).unwrap();
            let outcome = window.wait(4, 7);
            all.wait();
            let Err(Error::Timeout(message)) = outcome else { panic!("{outcome:?}") };
            assert!(message.contains("a wait for signal 7 in slot 4 of window 1"), "{message}");
        });
    }
}

#[test]
fn a_wait_outlasts_the_timeout_while_signals_come() {
    const SIGNALS: u32 = 30;
    on_ranks(&config().timeout(2 * TIMEOUT), 2, |comm| {
        let window = comm.create_window(0).unwrap();
        for _ in 0..SIGNALS * comm.rank() as u32 {
            std::thread::sleep(3 * TIMEOUT / SIGNALS);
            window.signal(0, 0).unwrap();
        }
        window.wait(0, (SIGNALS * (1 - comm.rank() as u32)).into()).unwrap();
        window.barrier().unwrap();
    });
}

#[test]
fn an_abort_from_another_thread_ends_a_wait() {
    on_ranks(&config(), 1, |comm| {
        let window = comm.create_window(0).unwrap();
        std::thread::scope(|scope| {
            let waiter = scope.spawn(|| window.wait(0, 1));
            comm.abort();
            assert_eq!(waiter.join().unwrap(), Err(Error::Aborted));
        });
        assert_eq!(window.signal(0, 0), Err(Error::Aborted));
    });
}

#[test]
fn what_was_put_arrives_though_its_sender_leaves_at_once() {
    for transport in transports() {
        on_ranks(&config().transport(transport), 2, |comm| {
            let (window, sent) = (comm.create_window(4 * HUGE).unwrap(), 0..HUGE as u32);
            let is_sender = comm.rank() == 0;
            drop(comm);
            if is_sender {
                window.put(&Vec::from_iter(sent), 1, 0).unwrap();
                return window.signal(1, 0).unwrap();
            }
            let mut got = vec![0u32; HUGE];
            window.wait(0, 1).unwrap();
            window.get(&mut got, 1, 0).unwrap();
            assert!(got.into_iter().eq(sent));
        });
    }
}

#[test]
fn threads_share_a_window_beside_collectives() {
    const THREADS: usize = 3;
    const ROUNDS: u64 = 100;
    for transport in transports() {
        on_ranks(&config().transport(transport), 2, |comm| {
            let (window, peer) = (&comm.create_window(8 * THREADS).unwrap(), 1 - comm.rank());
            std::thread::scope(|scope| {
                for slot in 0..THREADS {
                    scope.spawn(move || {
                        for round in 1..=ROUNDS {
                            let mut seen = [0u64];
                            window.put_signal(&[round], peer, 8 * slot, slot).unwrap();
                            window.wait(slot, round).unwrap();
                            window.get(&mut seen, 1 - peer, 8 * slot).unwrap();
                            assert!((round..=round + 1).contains(&seen[0]), "{seen:?} in {round}");
                        }
                    });
                }
                (0..20).for_each(|_| assert_works(&comm));
            });
            window.barrier().unwrap();
        });
    }
}

#[test]
fn a_signal_on_a_stream_ends_a_peers_wait() {
    on_ranks(&config(), 2, |comm| {
        let (window, stream) =
            (comm.create_window(8).unwrap(), Stream::new(comm.device()).unwrap());
        window.enqueue_signal(1 - comm.rank(), 3, &stream).unwrap();
        window.wait(3, 1).unwrap();
        stream.synchronize().unwrap();
        assert_eq!((window.signals(3), window.signals(2)), (Ok(1), Ok(0)));
        comm.barrier().unwrap();
    });
}
