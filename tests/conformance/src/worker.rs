//! Runs cases on a thread of their own, so that one which hangs or panics only fails.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use anyccl::Communicator;

use crate::cases::Body;
use crate::ledger::Verdict;
use crate::problem::{Attempt, Kind, Problem};
use crate::rig::Rig;
use crate::seed::Seed;

/// After a verdict that [leaves wreckage](Kind::leaves_wreckage), it runs no more cases.
pub struct Worker {
    comm: Arc<Communicator>,
    jobs: Sender<(Seed, Body)>,
    verdicts: Receiver<Verdict>,
    deadline: Duration,
}

impl Worker {
    pub fn start(comm: Arc<Communicator>, deadline: Duration) -> Attempt<Self> {
        let ((jobs, queued), (report, verdicts)) = (mpsc::channel(), mpsc::channel());
        let served = comm.clone();
        thread::Builder::new()
            .name("anyccl-conformance".into())
            .spawn(move || serve(served, &queued, &report))
            .map_err(|error| {
                Problem::new(Kind::Broken, format!("cannot start a thread: {error}"))
            })?;
        Ok(Self { comm, jobs, verdicts, deadline })
    }

    pub fn comm(&self) -> &Communicator {
        &self.comm
    }

    pub fn run(&self, seed: Seed, body: Body) -> Verdict {
        // If the thread has gone, receiving says so.
        let _ = self.jobs.send((seed, body));
        self.verdicts.recv_timeout(self.deadline).unwrap_or_else(|error| match error {
            RecvTimeoutError::Timeout => {
                Err(Problem::new(Kind::Hung, format!("did not end within {:?}", self.deadline)))
            }
            RecvTimeoutError::Disconnected => Err(Problem::new(Kind::Broken, "its thread died")),
        })
    }

    /// Waits until the thread has freed its memory and streams, or until the deadline.
    pub fn stop(self) {
        drop(self.jobs);
        let _ = self.verdicts.recv_timeout(self.deadline);
    }
}

fn serve(comm: Arc<Communicator>, jobs: &Receiver<(Seed, Body)>, verdicts: &Sender<Verdict>) {
    let mut rig = match Rig::new(comm.device(), comm.rank()) {
        Ok(rig) => rig,
        Err(problem) => return drop(verdicts.send(Err(problem))),
    };
    for (seed, body) in jobs {
        let run = AssertUnwindSafe(|| rig.run(seed, |rig| body(rig, &comm)));
        let verdict = panic::catch_unwind(run).unwrap_or_else(|payload| {
            Err(Problem::new(
                Kind::Broken,
                format!("panicked: {}", anyccl::hal::panic_text(&*payload)),
            ))
        });
        let is_wrecked = verdict.as_ref().is_err_and(|problem| problem.kind.leaves_wreckage());
        let _ = verdicts.send(verdict);
        if is_wrecked {
            return rig.abandon();
        }
    }
}
