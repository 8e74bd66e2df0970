use std::thread::sleep;
use std::time::Duration;

use anyccl::{Communicator, Config, Error};
use fastrand::Rng;

use crate::job::{kill_after, run_jobs, wait_to_be_killed};

/// Longer than a job's deadline, so that only the library's own pace can end a wait.
const NEVER: Duration = Duration::from_secs(600);

fn pids(comm: &Communicator) -> Vec<u32> {
    let mut pids = vec![0; comm.size()];
    comm.all_gather((&[std::process::id()], &mut pids)).unwrap();
    pids
}

#[test]
fn a_death_in_a_job_of_three_axes_is_named_on_every_survivor() {
    let body = |world: Communicator, victims: &[usize], rng: &mut Rng| {
        let (victim, pid) = (victims[0], pids(&world)[victims[0]]);
        let split = |axis: u32| {
            let colour = world.rank() as u32 & !(1 << axis);
            world.split_with(Some(colour), 0, &Config::new().timeout(NEVER)).unwrap().unwrap()
        };
        let axes = [0, 1, 2].map(split);
        if world.rank() == victim {
            (0..30).for_each(|call| axes[call % 3].barrier().unwrap());
            kill_after(0);
            wait_to_be_killed();
        }
        let (axis, error) =
            axes.iter().cycle().find_map(|axis| Some((axis, axis.barrier().err()?))).unwrap();
        let message = error.to_string();
        let number = axis.parent_ranks().iter().position(|&rank| rank == victim);
        let here = number.map(|number| format!(", and number {number} in this communicator"));
        let host = rustix::system::uname().nodename().to_str().unwrap().to_owned();
        let place = format!("(rank {victim} is pid {pid} on {host}{})", here.unwrap_or_default());
        assert!(matches!(error, Error::Remote(_)) && message.ends_with(&place), "{message}");
        assert_eq!(axis.guilty_ranks(), Vec::from_iter(number));
        // Those that leave at once must not be blamed for that, nor those that stay be waited for.
        if rng.bool() {
            world.shrink_with(&[], &Config::new().timeout(NEVER)).unwrap();
        }
        message.split(':').next().unwrap().to_owned()
    };
    run_jobs(
        (8, 8),
        |rng| vec![rng.usize(..8)],
        body,
        |answer, victims| {
            assert_eq!(answer, format!("rank {} is gone", victims[0]));
        },
    );
}

#[test]
fn what_a_rank_sent_arrives_however_it_then_ends() {
    let body = |comm: Communicator, _: &[usize], rng: &mut Rng| {
        let is_killed = rng.bool();
        let mut data = [comm.rank() as u32; 1000];
        if comm.rank() == 1 {
            comm.send(&data, 0).unwrap();
            comm.broadcast(&mut data, 1).unwrap();
            if is_killed {
                kill_after(0);
                wait_to_be_killed();
            }
            // SAFETY: it only ends the process.
            unsafe { libc::_exit(0) };
        }
        sleep(Duration::from_secs(1));
        // The harness waits for rank 0 first, so the process is a zombie with a status to read.
        while is_killed && comm.status().is_ok() {
            sleep(Duration::from_millis(5));
        }
        assert_eq!(comm.status().is_err(), is_killed);
        comm.recv(&mut data, 1).unwrap();
        assert_eq!(data, [1; 1000]);
        data.fill(0);
        comm.broadcast(&mut data, 1).unwrap();
        assert_eq!(data, [1; 1000]);
        // Even a send that would fit in the link.
        let error = if is_killed { comm.send(&data, 1) } else { comm.barrier() };
        error.unwrap_err().to_string()
    };
    let check =
        |answer: &str, _: &[usize]| assert!(answer.starts_with("rank 1 is gone"), "{answer}");
    run_jobs((6, 2), |_| vec![1], body, check);
}

#[test]
fn a_death_fails_a_collective_that_is_waiting_for_a_late_rank() {
    let body = |comm: Communicator, _: &[usize], _: &mut Rng| {
        let comm = comm.split_with(Some(0), 0, &Config::new().timeout(NEVER)).unwrap().unwrap();
        comm.barrier().unwrap();
        if comm.rank() == 2 {
            kill_after(200_000);
        }
        if comm.rank() > 0 {
            wait_to_be_killed();
        }
        let mut value = [0];
        let call = anyccl::Call::all_reduce(&mut value, anyccl::ReduceOp::Sum);
        comm.run(call.algorithm(anyccl::Algorithm::Ring)).unwrap_err().to_string()
    };
    let check =
        |answer: &str, _: &[usize]| assert!(answer.starts_with("rank 2 is gone"), "{answer}");
    run_jobs((2, 5), |_| vec![1, 2, 3, 4], body, check);
}

#[test]
fn idle_ranks_learn_of_a_death_whose_watcher_leaves_at_once_and_of_a_second() {
    let body = |comm: Communicator, _: &[usize], _: &mut Rng| {
        comm.barrier().unwrap();
        match comm.rank() {
            0 => {}
            1 => {
                sleep(Duration::from_millis(150));
                drop(comm);
                wait_to_be_killed();
            }
            rank => {
                kill_after(if rank == 2 { 0 } else { 1_000_000 });
                wait_to_be_killed();
            }
        }
        while comm.status().is_ok() {
            sleep(Duration::from_millis(5));
        }
        let first = comm.guilty_ranks();
        sleep(Duration::from_secs(3));
        format!("{first:?}, {}", comm.send(&[0], 3).unwrap_err())
    };
    run_jobs(
        (2, 4),
        |_| vec![1, 2, 3],
        body,
        |answer, _| {
            assert!(answer.starts_with("[2], rank 3 is gone"), "{answer}");
        },
    );
}
