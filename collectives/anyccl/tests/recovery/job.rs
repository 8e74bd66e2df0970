//! Jobs whose ranks are copies of the running test.

use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyccl::Communicator;
use fastrand::Rng;
use rustix::process::{Signal, getpid, kill_process};
use tempfile::TempDir;

const SEED: &str = "RECOVERY_TEST_SEED";
const ANSWER: &str = "RECOVERY_TEST_ANSWER";

/// Ends the process when dropped.
struct Rank(Child);

impl Drop for Rank {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Runs a job for each seed, on shared memory and TCP in turn. All ranks but those that `victims`
/// draws must give an answer, and the same one, which goes to `check` with the victims.
pub fn run_jobs(
    (seeds, size): (u64, usize),
    victims: fn(&mut Rng) -> Vec<usize>,
    body: fn(Communicator, &[usize], &mut Rng) -> String,
    check: impl Fn(&str, &[usize]),
) {
    if let Ok(seed) = env::var(SEED) {
        let mut rng = Rng::with_seed(seed.parse().unwrap());
        let answer = body(Communicator::from_env().unwrap(), &victims(&mut rng), &mut rng);
        return fs::write(env::var(ANSWER).unwrap(), answer).unwrap();
    }
    for seed in 0..seeds {
        let folder = TempDir::new().unwrap();
        let answer_of = |rank: usize| folder.path().join(rank.to_string());
        let start = |rank: usize| {
            let mut command = Command::new(env::current_exe().unwrap());
            command
                .args(["--exact", "--nocapture", thread::current().name().unwrap()])
                .envs([(SEED, seed.to_string()), ("RANK", rank.to_string())])
                .env(ANSWER, answer_of(rank))
                .env("WORLD_SIZE", size.to_string())
                .env("ANYCCL_RENDEZVOUS", format!("file://{}/meet", folder.path().display()))
                .env("ANYCCL_TRANSPORT", ["shm", "tcp"][seed as usize % 2])
                .envs([("ANYCCL_IFNAME", "lo"), ("ANYCCL_BACKEND", "host")])
                .envs([("ANYCCL_TIMEOUT", "60"), ("ANYCCL_LOG", "off")]);
            Rank(command.stdout(Stdio::null()).spawn().unwrap())
        };
        let mut ranks: Vec<_> = (0..size).map(start).collect();
        let victims = victims(&mut Rng::with_seed(seed));
        let deadline = Instant::now() + Duration::from_secs(120);
        let mut answers = Vec::new();
        for rank in (0..size).filter(|rank| !victims.contains(rank)) {
            while ranks[rank].0.try_wait().unwrap().is_none() {
                assert!(Instant::now() < deadline, "seed {seed}: rank {rank} hangs");
                thread::sleep(Duration::from_millis(5));
            }
            answers.push(fs::read_to_string(answer_of(rank)).ok());
        }
        assert!(answers.iter().all(|it| *it == answers[0]), "seed {seed}: {answers:?}");
        check(answers[0].as_ref().unwrap_or_else(|| panic!("seed {seed}: all failed")), &victims);
    }
}

pub fn kill_after(microseconds: u64) {
    thread::spawn(move || {
        thread::sleep(Duration::from_micros(microseconds));
        kill_process(getpid(), Signal::KILL).unwrap();
    });
}

/// A signal to the process would let this thread run on for a moment.
pub fn stop() {
    // SAFETY: the signal has no handler.
    unsafe { libc::raise(libc::SIGSTOP) };
}

pub fn wait_to_be_killed() -> ! {
    loop {
        thread::park();
    }
}
