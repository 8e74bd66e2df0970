use std::sync::Barrier;
use std::time::Duration;

use anyccl::{Algorithm, Call, Communicator, Error, ReduceOp, Stream};

use crate::{HUGE, about, assert_works, config, on_ranks, transports};

#[test]
fn a_disagreement_names_the_field_and_both_values() {
    type Odd = fn(&Communicator, bool) -> anyccl::Result<()>;
    let cases: [(Odd, &str, [&str; 2]); 8] = [
        (
            |comm, odd| comm.all_reduce(vec![0u8; 4 * usize::from(odd)], ReduceOp::Sum),
            "count",
            ["0", "4"],
        ),
        (
            |comm, odd| comm.all_reduce(vec![0u8; if odd { HUGE } else { 1 }], ReduceOp::Sum),
            "count",
            ["1", "8388608"],
        ),
        (
            |comm, odd| {
                comm.all_reduce(&mut [0u8], if odd { ReduceOp::Avg } else { ReduceOp::Sum })
            },
            "operator",
            ["sum", "avg"],
        ),
        (
            |comm, odd| {
                if odd { comm.all_gather(&mut [0f32; 2]) } else { comm.all_gather(&mut [0i32; 2]) }
            },
            "data type",
            ["i32", "f32"],
        ),
        (
            |comm, odd| if odd { comm.barrier() } else { comm.all_to_all(&mut [0u8; 2]) },
            "operation",
            ["all_to_all", "barrier"],
        ),
        // Both only send at first, so it is the next call that finds out.
        (
            |comm, odd| comm.broadcast(&mut [0u8], odd.into()).and_then(|()| comm.barrier()),
            "root",
            ["0", "1"],
        ),
        (
            |comm, odd| comm.all_gather_v(&mut [0u8; 3], if odd { &[2, 1] } else { &[1, 2] }),
            "digest of the uneven split",
            ["", ""],
        ),
        (
            |comm, odd| {
                let algorithm = if odd { Algorithm::Ring } else { Algorithm::Direct };
                comm.run(Call::all_gather(&mut [0u8; 2]).algorithm(algorithm)).map(drop)
            },
            "algorithm",
            ["direct", "ring"],
        ),
    ];
    for transport in transports() {
        for (call, field, [first, second]) in cases {
            on_ranks(&config().transport(transport), 2, |comm| {
                let error = call(&comm, comm.rank() == 1).unwrap_err();
                let Error::Mismatch(message) = &error else { panic!("{error:?}") };
                for words in [
                    format!("the {field} is"),
                    format!("{first} on rank 0"),
                    format!("{second} on rank 1"),
                ] {
                    assert!(message.contains(&words), "{message}");
                }
                assert_eq!((comm.status(), comm.barrier()), (Err(error.clone()), Err(error)));
            });
        }
    }
}

#[test]
fn a_private_size_is_checked_even_when_the_first_slices_agree() {
    on_ranks(&config(), 2, |comm| {
        let (part, counts) = (vec![1u8; [0, 2 * HUGE][comm.rank()]], [0, HUGE]);
        let mut all = vec![0u8; HUGE];
        let error = comm.gather_v((&part, &mut all), &counts, 0).unwrap_err().to_string();
        assert_eq!(
            error,
            about(
                &[0, 1],
                "rank 1 disagrees with rank 0 in call 1 (gather_v): \
             the count is 16777216 on rank 1, but 8388608 on rank 0"
            )
        );
        assert!(all.iter().all(|&byte| byte == 0), "data of the wrong call was used");
    });
}

#[test]
fn every_survivor_names_the_rank_that_left_and_not_its_neighbour() {
    for transport in transports() {
        for links_are_open in [false, true] {
            let ready = Barrier::new(5);
            on_ranks(&config().transport(transport).algorithm(Algorithm::Ring), 5, |comm| {
                if links_are_open {
                    assert_works(&comm);
                }
                ready.wait();
                if comm.rank() == 2 {
                    return;
                }
                let error = comm.all_gather(&mut [0u8; 5]).unwrap_err();
                assert!(
                    matches!(&error, Error::Remote(message) if message.starts_with("rank 2 ")),
                    "{error:?}"
                );
            });
        }
    }
}

#[test]
fn an_absent_peer_is_named_when_the_timeout_passes() {
    for transport in transports() {
        for (sends, missing, call) in [
            (false, "send", "recv of 8388608 u64 from peer 1"),
            (true, "recv", "send of 8388608 u64 to peer 1"),
        ] {
            let config = config().transport(transport).timeout(Duration::from_secs(1));
            let comms = config.connect_all(2).unwrap();
            let mut buffer = vec![0u64; HUGE];
            let outcome =
                if sends { comms[0].send(&buffer, 1) } else { comms[0].recv(&mut buffer, 1) };
            assert_eq!(
                outcome,
                Err(Error::Timeout(about(
                    &[1],
                    &format!(
                        "rank 1 has begun no {missing} after 1s to match call 1 ({call}) on peer 0"
                    )
                )))
            );
        }
    }
}

#[test]
fn an_abort_ends_every_kind_of_wait_and_tells_those_who_need_the_rank() {
    for transport in transports() {
        let opened = Barrier::new(2);
        on_ranks(&config().transport(transport), 2, |comm| {
            assert_works(&comm);
            opened.wait();
            if comm.rank() == 1 {
                let error = comm.barrier().unwrap_err();
                assert!(
                    matches!(&error, Error::Remote(message) if message.starts_with("rank 0 ")),
                    "{error:?}"
                );
                return;
            }
            let stream = Stream::new(comm.device()).unwrap();
            let started = comm.start(Call::recv(vec![0u8], 1));
            let enqueued = comm.enqueue(Call::recv(vec![0u8], 1), &stream);
            std::thread::scope(|scope| {
                let blocked = scope.spawn(|| comm.recv(&mut [0u8], 1));
                comm.abort();
                assert_eq!(blocked.join().unwrap(), Err(Error::Aborted));
            });
            assert_eq!(stream.synchronize(), Err(Error::Aborted));
            assert_eq!(stream.synchronize(), Ok(()));
            for pending in [started, enqueued] {
                assert_eq!(pending.wait().unwrap_err().error, Error::Aborted);
            }
        });
    }
}

#[test]
fn an_abort_after_the_last_call_does_not_fail_a_slower_peer() {
    for transport in transports() {
        let comms = config().transport(transport).connect_all(2).unwrap();
        comms[0].broadcast(&mut [5u8], 0).unwrap();
        comms[0].abort();
        assert_eq!(comms[1].run(Call::broadcast(vec![0u8], 0)).unwrap(), [5]);
    }
}

#[test]
fn a_call_that_dials_an_aborted_rank_names_it() {
    let comms = config().connect_all(2).unwrap();
    comms[0].abort();
    let expected = "rank 0 aborted the communicator; call 1 (barrier) needed it";
    assert_eq!(comms[1].barrier(), Err(Error::Remote(about(&[0], expected))));
}
