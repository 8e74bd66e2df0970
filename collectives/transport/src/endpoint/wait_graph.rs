//! Finding calls that wait for each other across communicators, by edge chasing.
//!
//! Where a chain of waits ends at a rank that waits in another communicator, the leader sends it a
//! probe. That rank adds itself and hands the probe to the other communicator's leader. A probe
//! that comes back to a rank has gone round a deadlock.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::clock::within;
use super::identity::Identity;
use super::leader::Report;
use super::switchboard::{Request, Switchboard};
use crate::FailureKind;
use crate::agreement::MOST_NAMED;
use crate::failure::{Failure, Origin};

/// Bounds a probe.
const MOST_HOPS: usize = 256;

/// A rank on a probe's path, and the call in which it waits.
#[derive(Clone, Serialize, Deserialize)]
pub struct Hop {
    who: Identity,
    communicator: u64,
    call: String,
}

impl Switchboard {
    pub fn send_probe(self: &Arc<Self>, rank: u32, path: Vec<Hop>) {
        let this = self.clone();
        tokio::spawn(async move {
            if rank == this.rank {
                return this.take_probe(&path);
            }
            within(this.recheck_every(), this.request::<()>(rank, &Request::Probe(path))).await;
        });
    }

    pub fn take_probe(&self, path: &[Hop]) {
        for other in self.owner.endpoints().into_iter().filter(|it| it.id() != self.id()) {
            let Some(hop) = other.overdue_call() else { continue };
            let is_again = |known: &Hop| (&known.who, known.communicator) == (&hop.who, other.id());
            if let Some(start) = path.iter().position(is_again) {
                other.suspect(other.deadlock(&path[start..]).into(), Vec::new());
            } else if path.len() < MOST_HOPS {
                let report = Report::Follow([path, &[hop]].concat());
                tokio::spawn(async move { other.report(report, &[]).await });
            }
        }
    }

    fn overdue_call(&self) -> Option<Hop> {
        let overdue = self.watchdog.overdue();
        let record = self.journal.records().into_iter().find(|it| overdue.contains(&it.track))?;
        let call = self.spokesman.get()?.last_call(&record);
        Some(Hop { who: self.identity_of(self.rank)?, communicator: self.id(), call })
    }

    fn deadlock(&self, cycle: &[Hop]) -> Failure {
        let mut cycle = cycle.to_vec();
        cycle.sort_by_key(|hop| hop.who.job_rank);
        let describe = |hop: &Hop| format!("rank {} waits in {}", hop.who.job_rank, hop.call);
        let waits: Vec<_> = cycle.iter().take(MOST_NAMED).map(describe).collect();
        let failure = FailureKind::Timeout.because(format!(
            "calls on different communicators have waited for each other for {:?}: {}",
            self.timeout,
            waits.join("; ")
        ));
        let culprits = cycle.into_iter().map(|hop| hop.who).collect();
        let origin = Some(Origin { communicator: None, culprits }.into());
        self.import(Failure { origin, ..failure })
    }
}
