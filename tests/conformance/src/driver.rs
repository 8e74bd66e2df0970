//! Connects the ranks, takes them through the cases in step, and recovers from failures.

use std::sync::Arc;
use std::time::Duration;

use anyccl::{Communicator, Config, Error, Result, Transport};

use crate::cases::{self, Check, Links, Scope};
use crate::ledger::{Ledger, RankResult, judge};
use crate::problem::{Attempt, Kind, Problem, ensure_eq};
use crate::seed::Seed;
use crate::worker::Worker;
use crate::{Case, Options, Outcome, Progress, Report};

const DEFAULT_DEADLINE: Duration = Duration::from_secs(60);
/// Each hang costs a deadline, and each wreck leaks its memory, so a scope ends after this many.
const MOST_HANGS: usize = 2;
const MOST_WRECKS: usize = 24;

/// Runs the suite. Every rank must call it, with the same options.
///
/// `connect` joins the same ranks afresh, adding the rank, the rendezvous and the backend to the
/// [`Config`] that it is given. It is called in the same order on every rank, first with no
/// transport set.
///
/// An error means that the ranks could not meet, or differ in their options. Whatever goes wrong
/// later is in the report. Should the library be too broken to carry results, ranks may differ in
/// which case they report as failed.
pub fn run(
    connect: &dyn Fn(Config) -> Result<Communicator>,
    options: &Options,
    progress: &mut dyn FnMut(Progress<'_>),
) -> Result<Report> {
    let control = Arc::new(connect(Config::new().algorithm(None))?);
    let ranks = control.size();
    let backends = (0..ranks).flat_map(|rank| control.backend_of(rank)).map(String::from).collect();
    let mut ledger = Ledger::new(&control);

    let choice = Seed::of(&format!("{:?}", (options.full, &options.filter, &options.transports)));
    if judge(&ledger.share(&Ok(choice.0))?) != Outcome::Passed {
        return Err(Error::Mismatch("the ranks differ in which cases they are to run".into()));
    }
    let links = choose_links(&control, &mut ledger, options)?;
    let scopes = cases::list(ranks, &links, options);

    let mut driver = Driver { connect, options, control: &control, ledger, ledger_is_lost: false };
    let total = scopes.iter().map(|(_, checks)| checks.len()).sum();
    let mut cases: Vec<Case> = Vec::with_capacity(total);
    for (scope, checks) in scopes {
        let mut session = Session { scope, worker: None, hangs: 0, wrecks: 0, ended: None };
        for check in checks {
            progress(Progress { done: cases.len(), total, case: &check.name });
            cases.push(Case { name: check.name.clone(), outcome: driver.run(&mut session, check) });
        }
        if let Some(worker) = session.worker {
            worker.stop();
        }
    }
    // Tells the other ranks if this one could not read the last results.
    if let Some(last) = cases.last_mut().filter(|_| !driver.ledger_is_lost)
        && let Err(failure) = driver.share(&Ok(0))
    {
        last.outcome = failure;
    }
    Ok(Report { backends, cases })
}

fn choose_links(
    control: &Communicator,
    ledger: &mut Ledger<'_>,
    options: &Options,
) -> Result<Vec<Links>> {
    let peers = (0..control.size()).filter(|&peer| peer != control.rank());
    let mut pairs_on = |transport| -> Result<u64> {
        let own = peers.clone().filter(|&peer| control.transport_to(peer) == Some(transport));
        Ok(ledger.share(&Ok(own.count() as u64))?.into_iter().flatten().sum())
    };
    let (near_pairs, tcp_pairs) = (pairs_on(Transport::Shm)?, pairs_on(Transport::Tcp)?);
    let all_pairs = (control.size() * (control.size() - 1)) as u64;
    let transports = match &options.transports[..] {
        [] if near_pairs == all_pairs => &[Transport::Shm, Transport::Tcp][..],
        [] if tcp_pairs == all_pairs => &[Transport::Tcp],
        [] => &[Transport::Auto, Transport::Tcp],
        named => named,
    };
    Ok(transports.iter().copied().map(Links).collect())
}

struct Driver<'a> {
    connect: &'a dyn Fn(Config) -> Result<Communicator>,
    options: &'a Options,
    control: &'a Arc<Communicator>,
    ledger: Ledger<'a>,
    ledger_is_lost: bool,
}

/// The state of one scope's cases. It changes only on shared results, so it is the same everywhere.
struct Session {
    scope: Scope,
    worker: Option<Worker>,
    hangs: usize,
    wrecks: usize,
    /// Why the remaining cases are skipped.
    ended: Option<String>,
}

impl Driver<'_> {
    fn run(&mut self, session: &mut Session, check: Check) -> Outcome {
        if self.ledger_is_lost {
            return Outcome::Skipped("the ranks can no longer share their results".into());
        }
        if let Some(reason) = &session.ended {
            return Outcome::Skipped(reason.clone());
        }
        self.try_run(session, check).unwrap_or_else(|outcome| outcome)
    }

    fn try_run(
        &mut self,
        session: &mut Session,
        check: Check,
    ) -> std::result::Result<Outcome, Outcome> {
        let worker = match session.worker.take() {
            Some(worker) => worker,
            None => self.open(session)?,
        };
        let result = worker.run(Seed::of(&check.name), check.body);
        let is_wreck =
            |result: &RankResult| result.as_ref().is_err_and(|p| p.kind.leaves_wreckage());
        if is_wreck(&result) && session.scope != Scope::Hal {
            // Peers may be waiting for this rank in a call that it will never make.
            worker.comm().abort();
        }
        let results = self.share(&result)?;
        let hung = results.iter().any(|v| v.as_ref().is_err_and(|p| p.kind == Kind::Hung));
        session.hangs += usize::from(hung);
        if results.iter().any(is_wreck) {
            session.wrecks += 1;
        } else {
            session.worker = Some(worker);
        }
        if session.hangs >= MOST_HANGS || session.wrecks >= MOST_WRECKS {
            session.ended =
                Some(format!("too many cases hung or broke down, the last {}", check.name));
        }
        Ok(judge(&results))
    }

    /// Gets every rank ready for a scope's cases, or ends the scope.
    fn open(&mut self, session: &mut Session) -> std::result::Result<Worker, Outcome> {
        let deadline = self.options.deadline.unwrap_or(DEFAULT_DEADLINE);
        let worker =
            self.join(session.scope, deadline).and_then(|comm| Worker::start(comm, deadline));
        let results = self.share(&worker.as_ref().map(|_| 0).map_err(Problem::clone))?;
        let outcome = judge(&results);
        if let Outcome::Failed(reason) | Outcome::Skipped(reason) = &outcome {
            session.ended = Some(format!("the ranks could not connect: {reason}"));
        }
        worker.ok().filter(|_| outcome == Outcome::Passed).ok_or(outcome)
    }

    fn join(&self, scope: Scope, deadline: Duration) -> Attempt<Arc<Communicator>> {
        let Scope::Calls { links: Links(transport), deterministic } = scope else {
            return Ok(self.control.clone());
        };
        let config =
            Config::new().transport(transport).deterministic(deterministic).algorithm(None);
        // The cases expect exact results.
        let config = config.compress(anyccl::Compression::Off);
        // The sizes of most cases are meant for these slices. The rest try the backends' own.
        let config = if deterministic { config } else { config.slice_bytes(cases::SLICE_BYTES) };
        // The worker's deadline comes first, since it also covers waits outside the library.
        let comm = match (self.connect)(config.timeout(deadline.saturating_mul(2))) {
            Err(Error::Config(reason)) if self.options.transports.is_empty() => {
                return Err(Problem::new(Kind::Skipped, reason));
            }
            joined => joined?,
        };
        ensure_eq!(comm.is_deterministic(), deterministic, "deterministic mode");
        if transport != Transport::Auto {
            for peer in (0..comm.size()).filter(|&peer| peer != comm.rank()) {
                ensure_eq!(comm.transport_to(peer), Some(transport), "the link to rank {peer}");
            }
        }
        Ok(Arc::new(comm))
    }

    /// Every rank's result, or else the failure to get them.
    fn share(&mut self, result: &RankResult) -> std::result::Result<Vec<RankResult>, Outcome> {
        self.ledger.share(result).map_err(|error| {
            self.ledger_is_lost = true;
            let own = result.as_ref().err().map(|problem| format!("{}; ", problem.message));
            let (rank, own) = (self.control.rank(), own.unwrap_or_default());
            Outcome::Failed(format!("rank {rank}: {own}cannot share results: {error}"))
        })
    }
}
