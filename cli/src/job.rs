//! What the subcommands that run as ranks share: starting them, joining them, and failing as one.

use std::env;
use std::ffi::OsString;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyccl::{Communicator, Config, Error, Keyword, MAX_RANKS, ReduceOp, Transport, World};

use crate::failure::{BAD_INPUT, Failure, Result};
use crate::launch::threads::{self, Process, Seat};
use crate::launch::{self, Placement};

/// Ranks that are threads on one card deadlock if their streams share a hardware queue. There are 8 by default.
const QUEUES_FOR_THREADS: &str = "32";
const TRACE: &str = "ANYCCL_TRACE";

#[derive(clap::Args)]
#[command(next_help_heading = "Ranks")]
pub struct Job {
    /// Start this many local ranks [default: be one rank under an outside launcher]
    #[arg(short = 'n', long, value_name = "N", value_parser = launch::parse_ranks)]
    pub ranks: Option<usize>,
    /// Run those ranks as threads of this process
    #[arg(long, requires = "ranks")]
    pub threads: bool,
    #[command(flatten)]
    placement: Placement,
    /// What carries data between ranks: auto, shm, tcp or ofi [default: ANYCCL_TRANSPORT]
    #[arg(long, value_parser = Transport::parse)]
    pub transport: Option<Transport>,
    /// Marks one of the ranks that `-n` started.
    #[arg(long, hide = true)]
    as_rank: bool,
    /// Each of the ranks above stands for this many threads.
    #[arg(skip = 1usize)]
    pub ranks_per_process: usize,
    #[arg(skip)]
    has_started: AtomicBool,
}

impl Job {
    /// The number of ranks in the whole job.
    pub fn size(&self) -> Result<usize> {
        let processes = self.ranks.map_or_else(|| World::from_env().map(|world| world.size), Ok)?;
        match processes * self.ranks_per_process {
            size @ ..=MAX_RANKS => Ok(size),
            size => Err(Failure::bad_input(format!(
                "-t and -g make {size} ranks in all; expected at most {MAX_RANKS}"
            ))),
        }
    }

    /// Whether ranks share a process.
    pub fn has_threads(&self) -> bool {
        self.threads || self.ranks_per_process > 1
    }

    /// How many ranks are known to share this host.
    pub fn local_ranks(&self) -> usize {
        self.ranks.unwrap_or(1) * self.ranks_per_process
    }

    /// Runs `rank_main` on each rank: with `-n` in new threads or in new copies of this process, or
    /// else in this one. It lives for ever, since a thread that is stuck is left behind.
    pub fn run(
        &'static self,
        mut config: Config,
        rank_main: impl Fn(&Member, &Communicator) -> Result<()> + Send + Sync + 'static,
    ) -> Result<()> {
        self.has_started.store(true, Relaxed);
        if let Some(transport) = self.transport {
            config = config.transport(transport);
        }
        for backend in anyccl::backends().iter().filter(|_| self.has_threads()) {
            if let Some(name) =
                backend.hardware_queues_variable().filter(|it| env::var_os(it).is_none())
            {
                // SAFETY: no other thread has started, and no driver has been loaded.
                unsafe { env::set_var(name, QUEUES_FOR_THREADS) };
            }
        }
        let to_start = self.ranks.filter(|_| !self.as_rank);
        if to_start.is_some() {
            launch::check_not_launched()?;
        }
        let process = match to_start {
            Some(ranks) if self.threads => Some(Process::alone(ranks * self.ranks_per_process)),
            None if self.ranks_per_process > 1 => {
                // The meeting of the processes must not be recorded as a job of its own.
                if let Some(folder) = env::var_os(TRACE).filter(|it| !it.is_empty()) {
                    config = config.trace(folder);
                    // SAFETY: no other thread has started.
                    unsafe { env::remove_var(TRACE) };
                }
                Some(Process::join(self.ranks_per_process)?)
            }
            _ => None,
        };
        if to_start.is_some() || process.as_ref().is_some_and(Process::is_alone) {
            self.placement.check(&config)?;
        }
        let run_rank = move |seat| {
            let member = Member { placement: &self.placement, seat };
            rank_main(&member, &member.connect(config.clone())?)
        };
        match (process, to_start) {
            (Some(process), _) => {
                threads::launch(process, &self.placement, move |seat| run_rank(Some(seat)))
            }
            (None, Some(ranks)) => self.launch(ranks),
            (None, None) => run_rank(None),
        }
    }

    /// Tells the other ranks of an outside launcher if this one has failed before it could join them.
    pub fn tell_peers(&self, reason: &str) {
        if self.ranks.is_none() && !self.has_started.load(Relaxed) {
            let _ = Config::new().report_failure(Error::Config(reason.into())).wait();
        }
    }

    fn launch(&self, ranks: usize) -> Result<()> {
        let program = env::current_exe()
            .map_err(|error| Failure::failed(format!("cannot find this program: {error}")))?;
        let mut given = env::args_os().skip(1);
        let subcommand = given.next();
        let arguments: Vec<OsString> =
            subcommand.into_iter().chain(["--as-rank".into()]).chain(given).collect();
        let program = program.as_os_str();
        match launch::launch(
            ranks,
            &self.placement,
            program,
            &arguments,
            launch::OnFailure::EndAll,
        )? {
            // The input is at fault and not the rank, which has already said what is wrong.
            Some(failed) if failed.status.code() == Some(BAD_INPUT.into()) => {
                Err(Failure::silent(BAD_INPUT))
            }
            Some(failed) => Err(failed.into()),
            None => Ok(()),
        }
    }
}

/// One rank's means of joining the others.
pub struct Member {
    placement: &'static Placement,
    /// A process has the environment instead.
    seat: Option<Seat>,
}

impl Member {
    /// Joins the other ranks, on the backend that this one is dealt.
    pub fn connect(&self, config: Config) -> anyccl::Result<Communicator> {
        let (rank, config) = match &self.seat {
            Some(seat) => (seat.rank, seat.next_rendezvous(config)?),
            None => (World::from_env()?.rank, config),
        };
        self.placement.apply(config, rank).connect()
    }
}

/// Fails on every rank if `outcome` is a failure on any. Only the first such rank says why, and it
/// does so before the others can exit and make a launcher end it.
pub fn agree<T>(comm: &Communicator, outcome: Result<T>) -> Result<T> {
    const NONE: u64 = u64::MAX;
    let own = match &outcome {
        Ok(_) => NONE,
        Err(failure) => (comm.rank() as u64) << u8::BITS | u64::from(failure.status),
    };
    let mut first = [own];
    if let Err(error) = comm.all_reduce(&mut first, ReduceOp::Min) {
        return outcome.and(Err(error.into()));
    }
    if first == [NONE] {
        return outcome;
    }
    if let Err(failure) = outcome
        && first == [own]
    {
        failure.report();
    }
    comm.barrier()?;
    Err(Failure::silent(first[0] as u8))
}
