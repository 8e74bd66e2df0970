//! Ranks as threads of this process.

use std::cell::Cell;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::time::{Duration, Instant};
use std::{iter, thread};

use anyccl::{Config, UniqueId, World};

use super::{Placement, cores};
use crate::failure::{BAD_INPUT, Failure, Result};

/// How long the other ranks have to end by themselves after one has failed. A thread cannot be
/// ended, so any that is left runs until the process exits.
const SETTLE: Duration = Duration::from_secs(2);

/// This process's share of a job.
pub struct Process {
    ranks: Range<usize>,
    /// The ranks of the whole job.
    size: usize,
    /// How many ranks of this host come before these.
    first_local_rank: usize,
    /// One for each communicator so far, made by the first rank to get there.
    ids: Mutex<Vec<UniqueId>>,
}

impl Process {
    pub fn alone(ranks: usize) -> Self {
        Self { ranks: 0..ranks, size: ranks, first_local_rank: 0, ids: Mutex::default() }
    }

    /// Meets the launcher's other processes, which have `ranks` ranks each too. Their ranks can join
    /// one communicator.
    pub fn join(ranks: usize) -> Result<Self> {
        if World::from_env()?.size == 1 {
            return Ok(Self::alone(ranks));
        }
        let config = Config::new().backend("host").device(0);
        let processes = config.clone().algorithm(None).algorithm_path("").tuning("").connect()?;
        let (own, count) = (processes.rank(), processes.size());

        let mut hasher = DefaultHasher::new();
        rustix::system::uname().nodename().hash(&mut hasher);
        let (entry, mut entries) = ([hasher.finish(), ranks as u64], vec![0; 2 * count]);
        processes.all_gather((&entry[..], &mut entries[..]))?;
        let entries = entries.as_chunks::<2>().0;
        if entries.iter().any(|&[_, theirs]| theirs != ranks as u64) {
            return Err(Failure::bad_input("-t and -g must give every process as many ranks"));
        }
        let before = entries[..own].iter().filter(|&&other| other == entry).count();

        let made = (own == 0).then(|| config.unique_id()).transpose()?;
        let mut id = made.as_ref().map_or([0; UniqueId::BYTES], UniqueId::to_bytes);
        processes.broadcast(&mut id, 0)?;
        Ok(Self {
            ranks: own * ranks..(own + 1) * ranks,
            size: count * ranks,
            first_local_rank: before * ranks,
            ids: vec![made.map_or_else(|| UniqueId::from_bytes(&id), Ok)?].into(),
        })
    }

    pub fn is_alone(&self) -> bool {
        self.ranks.len() == self.size
    }
}

/// What tells a thread which rank it is, and where the ranks meet.
pub struct Seat {
    pub rank: usize,
    process: Arc<Process>,
    joined: Cell<usize>,
}

impl Seat {
    /// Aims `config` at the next communicator. All ranks join the same ones in the same order.
    pub fn next_rendezvous(&self, config: Config) -> anyccl::Result<Config> {
        let Process { ranks, size, first_local_rank, ids } = &*self.process;
        let local_rank = first_local_rank + self.rank - ranks.start;
        let config = config.rank(self.rank, *size).local_rank(local_rank);
        let config = if self.process.is_alone() { config.interfaces("lo") } else { config };
        let mut ids = ids.lock().unwrap_or_else(PoisonError::into_inner);
        let nth = self.joined.get();
        if nth == ids.len() {
            ids.push(config.unique_id()?);
        }
        self.joined.set(nth + 1);
        Ok(config.rendezvous(ids[nth].clone()))
    }
}

/// Runs `rank_main` on a thread for each rank, and ends as a launch of as many processes would.
pub fn launch(
    process: Process,
    placement: &Placement,
    rank_main: impl Fn(Seat) -> Result<()> + Send + Sync + 'static,
) -> Result<()> {
    let (rank_main, process) = (Arc::new(rank_main), Arc::new(process));
    let shares = placement.shares(process.ranks.len());
    let (report, statuses) = mpsc::channel();
    for (nth, rank) in process.ranks.clone().enumerate() {
        let seat = Seat { rank, process: process.clone(), joined: Cell::new(0) };
        let cpus = shares.as_ref().map(|shares| shares[nth]);
        let (rank_main, report) = (rank_main.clone(), report.clone());
        let run = move || {
            cpus.iter().for_each(cores::bind);
            let outcome = panic::catch_unwind(AssertUnwindSafe(|| rank_main(seat)))
                .unwrap_or_else(|_| Err(Failure::failed(format!("rank {rank} panicked"))));
            let _ = report.send((rank, outcome.map_or_else(Failure::report, |()| 0)));
        };
        (thread::Builder::new().name(format!("rank {rank}")).spawn(run))
            .map_err(|error| Failure::failed(format!("cannot start rank {rank}: {error}")))?;
    }
    drop(report);

    let Some((first, status)) = statuses.iter().find(|&(_, status)| status != 0) else {
        return Ok(());
    };
    let deadline = Instant::now() + SETTLE;
    let time_left = || deadline.saturating_duration_since(Instant::now());
    let later = iter::from_fn(|| statuses.recv_timeout(time_left()).ok());
    if later.map(|(_, status)| status).fold(status, u8::max) == BAD_INPUT {
        // The input is at fault and not the rank, which has already said what is wrong.
        return Err(Failure::silent(BAD_INPUT));
    }
    Err(Failure::failed(format!("rank {first} failed")))
}

#[cfg(test)]
mod tests {
    use super::super::Bind;
    use super::*;

    /// Rank 1 ends as `ending` does, while rank 0 never ends.
    fn beside_a_stuck_rank(ending: fn() -> Result<()>) -> Result<()> {
        let placement = Placement { bind: Bind::None, backends: vec![], device: None };
        launch(Process::alone(2), &placement, move |seat| match seat.rank {
            1 => ending(),
            _ => loop {
                thread::park();
            },
        })
    }

    #[test]
    fn a_rank_that_panics_is_named_and_a_stuck_one_is_left_behind() {
        assert_eq!(beside_a_stuck_rank(|| panic!()), Err(Failure::failed("rank 1 failed")));
    }

    #[test]
    fn bad_input_keeps_its_status() {
        let outcome = beside_a_stuck_rank(|| Err(Failure::silent(BAD_INPUT)));
        assert_eq!(outcome, Err(Failure::silent(BAD_INPUT)));
    }
}
