//! Watching over calls that wait, or that have ended without hearing from every rank.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::inquest::ANSWER_WITHIN;
use super::switchboard::Switchboard;
use crate::diagnosis::{Patience, Witness, silent_among};
use crate::{Awaited, FailureKind, Spokesman, TrackId};

const TICK: Duration = Duration::from_millis(100);
/// How long a rank has to answer before it is blamed for that.
const SILENCE: Duration = Duration::from_secs(1);

/// How often this rank tries to find out whom it waits for, before it takes the blame itself.
const MOST_ATTEMPTS: u32 = 20;

/// A wait that was there at the last tick.
#[derive(Clone, Copy)]
struct Stall {
    pulse: u64,
    /// Set once it has lasted a whole tick.
    deadline: Option<Instant>,
    /// How many times the rank at its end could not be asked.
    unanswered: u32,
    has_warned: bool,
    has_asked_all: bool,
}

impl Switchboard {
    pub async fn keep_vigil(self: Arc<Self>, spokesman: Spokesman) {
        let alarm = &self.journal.alarm;
        while !self.status.has_failed() {
            alarm.bell.notified().await;
            alarm.is_awake.store(true, Relaxed);
            let mut stalls = HashMap::new();
            loop {
                sleep(TICK.min(self.timeout)).await;
                if self.status.has_failed() || !self.tick(&mut stalls, &spokesman).await {
                    break;
                }
            }
            alarm.is_awake.store(false, Relaxed);
        }
    }

    /// Says whether any call is waiting.
    async fn tick(
        self: &Arc<Self>,
        stalls: &mut HashMap<TrackId, Stall>,
        spokesman: &Spokesman,
    ) -> bool {
        let now = Instant::now();
        let mut in_doubt = self.journal.alarm.in_doubt.swap(false, Acquire);
        let (mut earlier, mut peers) = (std::mem::take(stalls), BTreeSet::new());
        for (track, awaited, pulse) in self.journal.stalls() {
            let mut stall = Stall {
                pulse,
                deadline: None,
                unanswered: 0,
                has_warned: false,
                has_asked_all: false,
            };
            if let Some(known) = earlier.remove(&track).filter(|known| known.pulse == pulse) {
                stall = Stall { deadline: known.deadline.or(Some(now + self.timeout)), ..known };
                if known.deadline.is_none() {
                    in_doubt |= track == TrackId::Collectives;
                    // Being asked starts the clock by which it later says how long it has been idle.
                    if let Awaited::Peer(peer) = awaited {
                        peers.insert(peer);
                    }
                }
                // Asking everyone costs too much for a wait that will most likely end.
                let is_long = |deadline| deadline <= now + self.timeout / 8 * 7;
                if awaited == Awaited::Anyone
                    && stall.deadline.is_some_and(is_long)
                    && !std::mem::replace(&mut stall.has_asked_all, true)
                {
                    peers.extend(self.ranks());
                }
            }
            stalls.insert(track, stall);
        }
        // If any two ranks disagree then two neighbours do, and the later of those sees it.
        if in_doubt {
            let ranks = self.ranks().end;
            peers.extend([(self.rank + 1) % ranks, (self.rank + ranks - 1) % ranks]);
        }
        if !peers.is_empty() {
            let witnesses = self.gather(peers, None, ANSWER_WITHIN).await;
            if in_doubt && witnesses.contains(&Witness::Silent) {
                self.journal.alarm.in_doubt.store(true, Relaxed);
                self.journal.alarm.bell.notify_one();
            }
            if let Some(found) = self.case(&witnesses, spokesman).disagreement() {
                self.suspect(found.failure.into(), Vec::new());
            }
        }
        self.judge_overdue(stalls, now, spokesman).await;
        !stalls.is_empty()
    }

    async fn judge_overdue(
        self: &Arc<Self>,
        stalls: &mut HashMap<TrackId, Stall>,
        now: Instant,
        spokesman: &Spokesman,
    ) {
        let is_overdue = |stall: &Stall| stall.deadline.is_some_and(|deadline| deadline <= now);
        if self.status.has_failed() || !stalls.values().any(is_overdue) {
            return;
        }
        let witnesses = self.gather(self.ranks(), None, SILENCE).await;
        let still = self.journal.stalls();
        for (&track, stall) in stalls.iter_mut().filter(|(_, stall)| is_overdue(stall)) {
            if !still.iter().any(|&(same, _, pulse)| (same, pulse) == (track, stall.pulse)) {
                continue;
            }
            let case = self.case(&witnesses, spokesman);
            match case.overdue(track, self.timeout) {
                Ok(Patience::Moved(patience)) => {
                    stall.deadline = Some(Instant::now() + patience);
                    // An extension of a tick or two only lets the ranks' clocks catch up.
                    if patience <= SILENCE.min(self.timeout / 2)
                        || std::mem::replace(&mut stall.has_warned, true)
                    {
                        continue;
                    }
                    (spokesman.warn)(&format!(
                        "a call of peer {} has waited for {:?}, and goes on waiting while others move\n{}",
                        self.rank,
                        self.timeout,
                        case.table().trim_end()
                    ));
                }
                Ok(Patience::Unknown) if stall.unanswered < MOST_ATTEMPTS => stall.unanswered += 1,
                Ok(Patience::Unknown) => {
                    let problem = format!(
                        "a call has waited for {:?}, and its peers cannot be asked why; too many open files?",
                        self.timeout
                    );
                    return self.fail(FailureKind::System.because(problem));
                }
                Err(failure) => return self.suspect(failure.into(), silent_among(&witnesses)),
            }
        }
    }
}
