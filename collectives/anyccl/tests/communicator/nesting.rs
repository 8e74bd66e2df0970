//! A rank that waits in one communicator is not guilty in another.

use std::sync::Barrier;
use std::thread::sleep;
use std::time::Duration;

use anyccl::{Communicator, Config, Error};

use crate::{config, on_ranks};

const TIMEOUT: Duration = Duration::from_secs(1);

/// The communicator of `members`, on those.
fn among(world: &Communicator, members: &[usize], timeout: Duration) -> Option<Communicator> {
    let colour = members.contains(&world.rank()).then_some(0);
    world.split_with(colour, 0, &Config::new().timeout(timeout)).unwrap()
}

#[test]
fn a_wait_is_followed_through_communicators_with_longer_timeouts() {
    let all_know = Barrier::new(4);
    let ends = on_ranks(&config(), 4, |world| {
        let pairs = [0, 1, 2].map(|low| among(&world, &[low, low + 1], TIMEOUT * (low as u32 + 1)));
        let end = pairs.get(world.rank()).and_then(Option::as_ref).map(|pair| {
            let error = pair.barrier().unwrap_err();
            assert!(matches!(error, Error::Timeout(_)), "{error}");
            (error.to_string(), pair.guilty_ranks())
        });
        all_know.wait();
        end
    });
    for (rank, (message, guilty)) in ends.into_iter().flatten().enumerate() {
        assert!(message.starts_with("rank 3 has not begun call 1 (barrier) after 3s"), "{message}");
        assert_eq!(message.matches("rank ").count(), message.matches("rank 3").count());
        assert_eq!(message.contains("number 1 in this communicator"), rank == 2, "{message}");
        assert_eq!(guilty, Vec::from_iter((rank == 2).then_some(1)));
    }
}

#[test]
fn time_spent_waiting_in_another_communicator_does_not_count() {
    on_ranks(&config(), 3, |world| {
        let hasty = among(&world, &[0, 1], TIMEOUT);
        if let Some(patient) = among(&world, &[1, 2], TIMEOUT * 60) {
            sleep(TIMEOUT * 3 * patient.rank() as u32);
            patient.barrier().unwrap();
        }
        hasty.inspect(|hasty| hasty.barrier().unwrap());
    });
}

#[test]
fn calls_that_wait_for_each_other_across_communicators_end() {
    let all_know = Barrier::new(3);
    let errors = on_ranks(&config(), 3, |world| {
        let pairs = [0, 1, 2].map(|low| among(&world, &[low, (low + 1) % 3], TIMEOUT));
        let error = pairs[world.rank()].as_ref().unwrap().barrier().unwrap_err();
        all_know.wait();
        error.to_string()
    });
    let waits = [0, 1, 2].map(|rank| format!("rank {rank} waits in call 1 (barrier)")).join("; ");
    let expected =
        format!("calls on different communicators have waited for each other for 1s: {waits}");
    assert!(errors.iter().all(|error| error.starts_with(&expected)), "{errors:?}");
}

#[test]
fn in_a_cycle_only_the_call_whose_timeout_has_passed_fails() {
    for waiting in [1, 4] {
        on_ranks(&config(), 5, |world| {
            let hasty = among(&world, &[0, 1, 2, 3, 4], TIMEOUT).unwrap();
            if world.rank() < waiting {
                let error = hasty.barrier().unwrap_err().to_string();
                assert!(error.contains("have waited for each other for 1s"), "{error}");
            }
            world.barrier().unwrap();
        });
    }
}

#[test]
fn a_rank_that_leaves_over_a_failure_passes_on_its_cause() {
    let errors = on_ranks(&config(), 4, |world| {
        let pairs = [0, 1, 2].map(|low| among(&world, &[low, low + 1], TIMEOUT * 600));
        Some(pairs.get(world.rank())?.as_ref()?.barrier().unwrap_err().to_string())
    });
    assert!(errors[..3].iter().flatten().all(|it| it.starts_with("rank 3 is gone")), "{errors:?}");
}

/// By giving the failed communicator up, or by making a call on another.
#[test]
fn a_rank_that_has_dealt_with_a_failure_holds_nobody_to_it() {
    for gives_up in [true, false] {
        on_ranks(&config(), 3, |world| {
            let [sound, alone] = [&[0, 1][..], &[1]].map(|it| among(&world, it, TIMEOUT * 60));
            let mut doomed = among(&world, &[1, 2], TIMEOUT * 60).filter(|_| world.rank() == 1);
            if let Some(alone) = alone {
                doomed.as_ref().unwrap().barrier().unwrap_err();
                match gives_up {
                    true => drop(doomed.take()),
                    false => alone.barrier().unwrap(),
                }
                sleep(TIMEOUT);
            }
            sound.inspect(|sound| sound.barrier().unwrap());
        });
    }
}

#[test]
fn absence_from_before_a_call_does_not_count() {
    on_ranks(&config(), 3, |world| {
        let hasty = among(&world, &[0, 1], TIMEOUT);
        let patient = among(&world, &[1, 2], TIMEOUT * 60);
        // The ranks ask each other after a rooted call.
        hasty.iter().for_each(|hasty| hasty.broadcast(&mut [0], 0).unwrap());
        sleep(TIMEOUT * 2);
        if let Some(patient) = patient {
            sleep(TIMEOUT * 2 * patient.rank() as u32);
            patient.barrier().unwrap();
            sleep(TIMEOUT * 2 / 5);
        }
        hasty.inspect(|hasty| hasty.barrier().unwrap());
    });
}
