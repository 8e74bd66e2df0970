//! Asking every rank where it is, so that all report one first cause.
//!
//! Any rank that suspects something may hold an inquest. Asking makes it known, and a rank that
//! knows of a lower coroner waits for that one's verdict.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::switchboard::{Job, MESSAGE_LIMIT, Request, Switchboard};
use crate::control::handshake::HandshakeError;
use crate::diagnosis::{Case, Testimony, Witness, silent_among};
use crate::{Failure, FailureKind, Spokesman, Suspicion, lock};

/// How long a rank has to answer once the communicator has failed.
pub const ANSWER_WITHIN: Duration = Duration::from_millis(500);
/// How long ranks have to reach a call on which others disagree, and so to show who is odd.
const LATECOMERS_WITHIN: Duration = Duration::from_secs(2);
/// How long a lower coroner has, which may have died meanwhile.
const VERDICT_WITHIN: Duration = Duration::from_millis(1500);
const RETRY: Duration = Duration::from_millis(20);
/// Bounds the descriptors that asking takes.
pub const MOST_AT_ONCE: usize = 128;
pub const NO_CORONER: u32 = u32::MAX;

impl Switchboard {
    /// Stops this rank's calls, and has the cause looked into. `silent` need not be asked again.
    pub fn suspect(&self, suspicion: Suspicion, silent: Vec<u32>) {
        if self.status.suspect(suspicion) {
            let _ = self.jobs.send(Job::Inquest(silent));
        }
    }

    /// Makes this rank's suspicion the verdict, if there is none yet.
    pub fn close_inquest(&self) {
        if let Some(own) = self.status.suspicion() {
            self.fail_and_tell(own.failure, self.ranks(), Vec::new());
        }
    }

    /// The verdict, once the peers have been told. An inquest gets `patience` to reach it.
    pub fn announced_failure(&self, patience: Duration) -> Option<Failure> {
        if !self.status.await_verdict(patience) {
            self.close_inquest();
        }
        self.status.announced_failure()
    }

    /// `coroner` is the asking rank, if it will give a verdict.
    pub fn testify(&self, coroner: Option<u32>) -> Testimony {
        self.coroner.fetch_min(coroner.unwrap_or(NO_CORONER), Relaxed);
        let verdict = self.status.failure();
        let has_aborted = verdict.as_ref().is_some_and(|it| it.kind == FailureKind::Aborted);
        Testimony {
            records: self.journal.records(),
            idle_for: self.journal.idle_for(),
            suspicion: self.status.suspicion(),
            verdict: verdict.filter(|_| !has_aborted).map(|it| it.seen_by_peers_of(self.rank)),
            has_aborted,
            saw_die: *lock(&self.saw_die),
            coroner: Some(self.coroner.load(Relaxed)).filter(|&rank| rank != NO_CORONER),
        }
    }

    /// Gives a witness for every rank, of which `peers` are asked.
    pub async fn gather(
        self: &Arc<Self>,
        peers: impl IntoIterator<Item = u32>,
        coroner: Option<u32>,
        patience: Duration,
    ) -> Vec<Witness> {
        let mut witnesses = vec![Witness::Unasked; self.roster.cards.len()];
        let (mut peers, mut asking) =
            (peers.into_iter().filter(|&peer| peer != self.rank), JoinSet::new());
        loop {
            for peer in peers.by_ref().take(MOST_AT_ONCE - asking.len()) {
                let this = self.clone();
                asking.spawn(async move { (peer, this.question(peer, coroner, patience).await) });
            }
            match asking.join_next().await {
                Some(Ok((peer, witness))) => witnesses[peer as usize] = witness,
                Some(Err(_)) => {}
                None => break,
            }
        }
        witnesses[self.rank as usize] = Witness::Heard(self.testify(coroner).into());
        witnesses
    }

    async fn question(&self, peer: u32, coroner: Option<u32>, patience: Duration) -> Witness {
        let ask = async {
            let mut socket = self.call(peer).await?;
            socket.send(&Request::Question { coroner }, None).await?;
            Ok::<Testimony, HandshakeError>(socket.receive(MESSAGE_LIMIT).await?)
        };
        let start = Instant::now();
        match timeout(patience, ask).await {
            Ok(Ok(testimony)) => Witness::Heard(testimony.into()),
            Ok(Err(error)) if error.is_local_shortage() => Witness::Unasked,
            Ok(Err(HandshakeError::Io(error)))
                if error.kind() == std::io::ErrorKind::InvalidData =>
            {
                Witness::Unasked
            }
            Ok(Err(error)) if error.means_gone() => Witness::Gone,
            Ok(Err(_)) => Witness::Silent,
            // It was this process that stood still.
            Err(_) if start.elapsed() > patience + patience / 2 => Witness::Unasked,
            Err(_) => Witness::Silent,
        }
    }

    pub async fn hold_inquest(self: Arc<Self>, mut silent: Vec<u32>) {
        let (Some(own), Some(spokesman)) = (self.status.suspicion(), self.spokesman.get()) else {
            return;
        };
        if self.yields_to_a_lower_coroner().await {
            return;
        }
        self.coroner.store(self.rank, Relaxed);
        let start = Instant::now();
        let (verdict, is_news) = loop {
            let peers = self.ranks().filter(|rank| !silent.contains(rank)).collect::<Vec<_>>();
            let mut witnesses = self.gather(peers, Some(self.rank), ANSWER_WITHIN).await;
            silent.iter().for_each(|&rank| witnesses[rank as usize] = Witness::Silent);
            silent = silent_among(&witnesses);
            let known = witnesses.iter().filter_map(|witness| witness.testimony()?.coroner);
            let alive = |rank: &u32| {
                witnesses.get(*rank as usize).is_some_and(|it| it.testimony().is_some())
            };
            self.coroner.store(known.filter(alive).fold(self.rank, u32::min), Relaxed);
            let (verdict, is_tentative) = self.case(&witnesses, spokesman).verdict(&own.failure);
            if !is_tentative || start.elapsed() > LATECOMERS_WITHIN {
                let is_news =
                    witnesses.iter().all(|it| it.testimony().is_none_or(|it| it.verdict.is_none()));
                break (verdict, is_news);
            }
            sleep(RETRY).await;
        };
        if is_news && self.yields_to_a_lower_coroner().await {
            return;
        }
        let report = format!("{verdict}\n{}", verdict.table.trim_end());
        if !is_news {
            self.hear(verdict);
        } else if self.fail_and_tell(verdict, self.ranks(), silent) {
            (spokesman.show)(&report);
        }
    }

    /// Whether there is a verdict, after waiting for a lower coroner's if there is one.
    async fn yields_to_a_lower_coroner(&self) -> bool {
        let start = Instant::now();
        while self.status.failure().is_none() {
            if self.coroner.load(Relaxed) >= self.rank || start.elapsed() > VERDICT_WITHIN {
                return false;
            }
            sleep(RETRY).await;
        }
        true
    }

    pub fn ranks(&self) -> std::ops::Range<u32> {
        0..self.roster.cards.len() as u32
    }

    pub fn case<'a>(&self, witnesses: &'a [Witness], spokesman: &'a Spokesman) -> Case<'a> {
        Case { rank: self.rank, witnesses, spokesman }
    }
}
