//! Splits that share their connections: what they cost, and that each still ends by itself.

use std::fs;
use std::time::{Duration, Instant};

use anyccl::{Call, Communicator, Error, Group, ReduceOp, Rendezvous};

use crate::confinement::limit;
use crate::process::{Process, linger, role, say};
use crate::{assert_works, config};

/// Runs `body` in a process for each rank, under the usual limit on descriptors. Only the test gets them.
fn on_processes<const N: usize>(
    body: impl FnOnce(Communicator),
) -> Option<([Process; N], tempfile::TempDir)> {
    let Some(role) = role() else {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("meet");
        let start = |rank| Process::start(&format!("{rank} {}", path.display()));
        return Some((std::array::from_fn(start), folder));
    };
    limit(libc::RLIMIT_NOFILE, 1024);
    let (rank, path) = role.split_once(' ').unwrap();
    let config = config().rank(rank.parse().unwrap(), N);
    body(config.rendezvous(Rendezvous::File(path.into())).connect().unwrap());
    None
}

fn split(parent: &Communicator) -> Communicator {
    let comm = parent.split(Some(0), 0).unwrap().unwrap();
    comm.barrier().unwrap();
    assert_works(&comm);
    comm
}

fn descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

fn status_of_process(field: &str) -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}

fn eventually(mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(Instant::now() < deadline);
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn a_thousand_communicators_fit_the_usual_limits_and_all_learn_of_a_death() {
    const VICTIM: usize = 3;
    let ranks = on_processes::<8>(|world| {
        let threads = status_of_process("Threads:");
        let comms: Vec<_> = (0..1000).map(|_| split(&world)).collect();
        // All but the code, of which the kernel maps more or less as it happens to have cached it.
        let resident = status_of_process("RssAnon:") + status_of_process("RssShmem:");
        let open = descriptors();
        assert!(open <= 80, "{open} descriptors");
        assert!(resident <= 64 << 10, "{resident} KiB");
        assert_eq!(status_of_process("Threads:"), threads);
        world.barrier().unwrap();
        say("ready");
        for comm in &comms {
            eventually(|| comm.status().is_err());
            assert_eq!(comm.guilty_ranks(), [VICTIM]);
        }
        say("told");
        linger();
    });
    let Some((mut ranks, _folder)) = ranks else { return };
    ranks.iter_mut().for_each(|rank| assert_eq!(rank.hear(), "ready"));
    ranks[VICTIM].signal(libc::SIGKILL);
    for (_, rank) in ranks.iter_mut().enumerate().filter(|&(rank, _)| rank != VICTIM) {
        assert_eq!(rank.hear(), "told");
    }
}

#[test]
fn asynchronous_calls_on_many_communicators_share_threads_that_end_with_them() {
    let ranks = on_processes::<2>(|world| {
        let (threads, mut comms) = (status_of_process("Threads:"), Vec::new());
        comms.extend((0..200).map(|_| split(&world)));
        // In opposite orders, so that no call may wait for another on its thread.
        if world.rank() == 1 {
            comms.reverse();
        }
        let start = |comm: &Communicator| comm.start(Call::all_reduce(vec![1u32], ReduceOp::Sum));
        for _before_and_after_half_have_gone in 0..2 {
            let calls: Vec<_> = comms.iter().map(start).collect();
            calls.into_iter().for_each(|call| assert_eq!(call.wait().unwrap(), [2]));
            assert!(status_of_process("Threads:") <= threads + 16);
            assert!(descriptors() <= 64, "{} descriptors", descriptors());
            let half = comms.len() / 2;
            comms.drain(if world.rank() == 1 { half..2 * half } else { 0..half });
        }
        drop(comms);
        eventually(|| status_of_process("Threads:") == threads);
        say("passed");
    });
    ranks.into_iter().for_each(|(ranks, _folder)| all_pass(ranks));
}

#[test]
fn the_pools_of_many_communicators_keep_few_descriptors() {
    let ranks = on_processes::<2>(|world| {
        let comms: Vec<_> = (0..300).map(|_| split(&world)).collect();
        for (number, comm) in (0..).zip(&comms).cycle().take(2 * comms.len()) {
            let mut data = [number; 100];
            comm.all_reduce(&mut data, ReduceOp::Sum).unwrap();
            assert_eq!(data, [2 * number; 100]);
        }
        assert!(descriptors() <= 160, "{} descriptors", descriptors());
        say("passed");
    });
    ranks.into_iter().for_each(|(ranks, _folder)| all_pass(ranks));
}

#[test]
fn first_calls_on_many_splits_keep_few_descriptors_while_the_peer_is_stopped() {
    let ranks = on_processes::<2>(|world| {
        let comms: Vec<_> = (0..1100).map(|_| world.split(Some(0), 0).unwrap().unwrap()).collect();
        world.barrier().unwrap();
        let before = descriptors();
        say("ready");
        linger();
        let counting = std::thread::spawn(move || {
            // Time for the offers to pile up, if they can.
            std::thread::sleep(Duration::from_millis(500));
            say(descriptors().saturating_sub(before));
        });
        let (mut sums, mut group) = (vec![[1u32]; comms.len()], Group::new());
        for (comm, sum) in comms.iter().zip(&mut sums) {
            group.add(comm, Call::all_reduce(sum, ReduceOp::Sum)).unwrap();
        }
        group.run().unwrap();
        assert!(sums.iter().all(|sum| *sum == [2]));
        counting.join().unwrap();
        world.barrier().unwrap();
        say("passed");
    });
    let Some(([mut calls, mut slow], _folder)) = ranks else { return };
    assert_eq!([calls.hear(), slow.hear()], ["ready"; 2]);
    slow.signal(libc::SIGSTOP);
    calls.release();
    let added: usize = calls.hear().parse().unwrap();
    assert!(added <= 16, "{added} more descriptors");
    slow.signal(libc::SIGCONT);
    slow.release();
    slow.hear();
    all_pass([calls, slow]);
}

fn all_pass(ranks: impl IntoIterator<Item = Process>) {
    let mut ranks: Vec<_> = ranks.into_iter().collect();
    ranks.iter_mut().for_each(|rank| assert_eq!(rank.hear(), "passed"));
}

#[test]
fn a_split_ends_without_its_siblings_and_outlives_its_parent() {
    let ranks = on_processes::<3>(|world| {
        let sibling = split(&world);
        // With links that are open, and with none.
        let unused = || world.split(Some(0), 0).unwrap().unwrap();
        for (comm, aborts) in
            [(split(&world), true), (split(&world), false), (unused(), true), (unused(), false)]
        {
            match world.rank() {
                1 if aborts => comm.abort(),
                1 => drop(comm),
                _ => {
                    let error = comm.barrier().unwrap_err();
                    assert!(matches!(error, Error::Remote(_)), "{error:?}");
                    assert_eq!(comm.guilty_ranks(), [1], "{error}");
                    drop(comm);
                }
            }
            assert_works(&world);
            assert_works(&sibling);
        }
        drop(world);
        let grandchild = sibling.split(Some(0), -(sibling.rank() as i32)).unwrap().unwrap();
        let rank = sibling.rank();
        drop(sibling);
        let mut ranks = [2 - grandchild.rank(); 3].map(|it| it as u32);
        grandchild.all_gather(&mut ranks).unwrap();
        assert_eq!((ranks, grandchild.rank()), ([2, 1, 0], 2 - rank));
        if rank != 0 {
            assert_works(&grandchild.shrink(&[2]).unwrap());
        }
        say("passed");
    });
    ranks.into_iter().for_each(|(ranks, _folder)| all_pass(ranks));
}

/// Its goodbyes are more than the socket takes while the reader is stopped.
#[test]
fn a_rank_that_leaves_many_communicators_has_died_in_none() {
    let ranks = on_processes::<2>(|world| {
        let comms: Vec<_> = (0..600).map(|_| world.split(Some(0), 0).unwrap().unwrap()).collect();
        world.barrier().unwrap();
        say("ready");
        linger();
        if world.rank() == 1 {
            drop((comms, world));
            say("left");
            return std::thread::sleep(Duration::MAX);
        }
        // A death would be announced within a second, and told after another 0.3.
        std::thread::sleep(Duration::from_secs(2));
        comms.iter().for_each(|comm| comm.status().unwrap());
        say("passed");
    });
    let Some(([mut stays, mut leaves], _folder)) = ranks else { return };
    assert_eq!([stays.hear(), leaves.hear()], ["ready"; 2]);
    stays.signal(libc::SIGSTOP);
    leaves.release();
    assert_eq!(leaves.hear(), "left");
    drop(leaves);
    stays.signal(libc::SIGCONT);
    stays.release();
    assert_eq!(stays.hear(), "passed");
}
