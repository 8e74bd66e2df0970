use std::sync::Barrier;
use std::time::Duration;

use anyccl::{Communicator, Config, Error, Result};

use crate::{about, assert_works, config, in_parallel, on_ranks, transports};

/// The members of a new communicator, once it has been seen to work.
fn members(shrunk: Result<Communicator>) -> Result<Vec<usize>> {
    shrunk.inspect(assert_works).map(|child| child.parent_ranks().to_vec())
}

#[test]
fn ranks_that_have_left_are_left_out_and_the_rest_keep_their_order_and_settings() {
    for transport in transports() {
        let mut comms = config().transport(transport).deterministic(true).connect_all(6).unwrap();
        comms.retain(|comm| ![0, 3].contains(&comm.rank()));
        in_parallel(comms, |comm| {
            comm.barrier().unwrap_err();
            let child = comm.shrink(&[]).unwrap();
            assert_eq!(child.parent_ranks(), [1, 2, 4, 5]);
            assert_eq!(child.parent_ranks()[child.rank()], comm.rank());
            assert!(comm.status().is_err());
            drop(comm);
            assert_works(&child);
            assert!(child.is_deterministic());
            assert_eq!(child.transport_to(0), Some(transport));
        });
    }
}

#[test]
fn an_aborted_parent_shrinks_and_so_does_its_child() {
    on_ranks(&config(), 4, |mut comm| {
        while comm.rank() > 0 {
            comm.abort();
            let size = comm.size();
            comm = comm.shrink(&[0]).unwrap();
            assert_eq!(comm.parent_ranks(), (1..size).collect::<Vec<_>>());
            assert_works(&comm);
        }
    });
}

#[test]
fn a_sound_parent_shrinks_again_with_a_rank_that_sat_out() {
    for transport in transports() {
        on_ranks(&config().transport(transport), 4, |comm| {
            for excluded in [0, 0, 3, 1] {
                if comm.rank() != excluded {
                    let rest = (0..4).filter(|&rank| rank != excluded).collect();
                    assert_eq!(members(comm.shrink(&[excluded])), Ok(rest));
                }
                assert_works(&comm);
            }
            assert_eq!(members(comm.shrink(&[])), Ok(vec![0, 1, 2, 3]));
            assert_eq!(members(comm.shrink(&[])), Ok(vec![0, 1, 2, 3]));
        });
    }
}

#[test]
fn lists_that_differ_are_joined_and_the_excluded_are_told_why() {
    let lists: [&[usize]; 5] = [&[], &[], &[0, 0], &[3], &[]];
    let results = on_ranks(&config(), 5, |comm| members(comm.shrink(lists[comm.rank()])));
    let rest = Ok(vec![1, 2, 4]);
    let by_peer = Error::Remote("rank 0 was excluded from the shrink by a peer".into());
    let by_itself =
        Error::InvalidArgument("rank 3 is excluded from the shrink by its own list".into());
    assert_eq!(results, [Err(by_peer), rest.clone(), rest.clone(), Err(by_itself), rest]);
}

#[test]
fn an_excluded_rank_that_calls_after_the_rest_have_gone_gets_an_error() {
    let mut comms = config().connect_all(3).unwrap();
    let late = comms.remove(0);
    in_parallel(comms, |comm| assert_eq!(members(comm.shrink(&[0])), Ok(vec![1, 2])));
    let error = late.shrink(&[]).unwrap_err();
    assert_eq!(error, Error::Remote("rank 0 was excluded from the shrink by a peer".into()));
}

#[test]
fn an_excluded_rank_whose_parent_then_fails_does_not_go_on_alone() {
    let mut comms = config().connect_all(3).unwrap();
    let late = comms.remove(0);
    in_parallel(comms, |comm| assert_eq!(members(comm.shrink(&[0])), Ok(vec![1, 2])));
    late.barrier().unwrap_err();
    for _ in 0..2 {
        let error = late.shrink(&[]).unwrap_err();
        assert_eq!(error, Error::Remote("rank 0 was excluded from the shrink by a peer".into()));
    }
}

#[test]
fn an_excluded_rank_that_has_aborted_is_told_so_and_starts_no_other_shrink() {
    let mut comms = config().connect_all(3).unwrap();
    let late = comms.remove(0);
    let kept = in_parallel(comms, |comm| {
        assert_eq!(members(comm.shrink(&[0])), Ok(vec![1, 2]));
        comm
    });
    late.abort();
    let error = late.shrink(&[]).unwrap_err();
    assert_eq!(error, Error::Remote("rank 0 was excluded from the shrink by a peer".into()));
    in_parallel(kept, |comm| assert_eq!(members(comm.shrink(&[0])), Ok(vec![1, 2])));
}

#[test]
fn the_ranks_that_were_left_out_go_on_together_or_not_at_all() {
    for has_failed in [false, true] {
        let results = on_ranks(&config(), 4, |comm| {
            let first = members(comm.shrink(if comm.rank() < 2 { &[2, 3] } else { &[] }));
            comm.barrier().unwrap();
            if has_failed && comm.rank() == 2 {
                comm.abort();
            }
            first.or_else(|_| members(comm.shrink(&[0, 1]))).ok()
        });
        let second = (!has_failed).then(|| vec![2, 3]);
        assert_eq!(results[2..], [second.clone(), second]);
    }
}

#[test]
fn a_live_rank_that_never_calls_is_named_and_can_then_be_excluded() {
    let hasty = Config::new().timeout(Duration::from_secs(1));
    for idle in [0, 2] {
        let mut comms = config().connect_all(4).unwrap();
        let _idle = comms.remove(idle);
        let ready = Barrier::new(3);
        in_parallel(comms, |comm| {
            ready.wait();
            let problem = about(&[idle], &format!("rank {idle} did not join the shrink for 1s"));
            assert_eq!(comm.shrink_with(&[], &hasty).unwrap_err(), Error::Timeout(problem));
            assert_eq!(members(comm.shrink(&[idle])).unwrap().len(), 3);
        });
    }
}

#[test]
fn a_bad_list_is_refused_and_a_rank_that_cannot_get_ready_is_left_out() {
    on_ranks(&config(), 3, |comm| {
        let refusal = Error::InvalidArgument("cannot exclude rank 3: there are 3 ranks".into());
        assert_eq!(comm.shrink(&[3]).unwrap_err(), refusal);
        if comm.rank() == 1 {
            let error = comm.shrink_with(&[], &Config::new().interfaces("nowhere")).unwrap_err();
            assert!(error.to_string().contains("nowhere"), "{error}");
        } else {
            assert_eq!(members(comm.shrink(&[])), Ok(vec![0, 2]));
        }
        assert_works(&comm);
    });
}
