//! Following a wait that has lasted too long to the rank at its end.

use std::time::Duration;

use super::Case;
use super::testimony::{Awaited, Record, Testimony, TrackId, Witness};
use super::words::verb;
use crate::agreement::names;
use crate::{Failure, FailureKind};

/// A rank, and its call that waits.
type Waiter<'a> = (u32, &'a Record);

/// Why a call that is past its deadline goes on waiting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Patience {
    /// A rank that it waits for, directly or not, has moved. It has this long to move again.
    Moved(Duration),
    /// Such a rank could not be asked.
    Unknown,
}

impl<'a> Case<'a> {
    /// Judges this rank's call on `track`.
    pub fn overdue(self, track: TrackId, timeout: Duration) -> Result<Patience, Failure> {
        let is_waiting =
            |own: &&Testimony| own.record(track).is_some_and(|it| it.awaited.is_some());
        let own = self.testimony_of(self.rank).filter(is_waiting);
        let Some(own) = own.and_then(|own| next_wait(own, track)) else {
            return Ok(Patience::Moved(timeout));
        };
        let mut chain = vec![(self.rank, own)];
        loop {
            let (waiter, record) = chain[chain.len() - 1];
            let call = self.spokesman.last_call(record);
            if record.awaited == Some(Awaited::Anyone) {
                return self.unsignalled((waiter, record), timeout);
            }
            let Some(Awaited::Peer(peer)) = record.awaited else {
                let problem =
                    format!("the device of rank {waiter} ran nothing for {timeout:?} in {call}");
                return Err(FailureKind::Timeout.because(problem).blaming([waiter]));
            };
            let testimony = match self.witnesses.get(peer as usize) {
                Some(Witness::Heard(testimony)) => testimony,
                Some(Witness::Gone) => {
                    return Err(Failure::of_loss(peer, crate::LinkError::Closed, call));
                }
                Some(Witness::Silent) => return Err(silence(&[peer], timeout, &call)),
                Some(Witness::Unasked) | None => return Ok(Patience::Unknown),
            };
            // Only a rank that waits for itself cannot be helped by its own other calls.
            if (peer != self.rank || chain.len() > 1) && testimony.idle_for < timeout {
                return Ok(Patience::Moved(timeout - testimony.idle_for));
            }
            let Some(next) = next_wait(testimony, record.track.counterpart(waiter)) else {
                return Err(self.absence(peer, (waiter, record), timeout));
            };
            if let Some(start) = chain.iter().position(|&known| known == (peer, next)) {
                return Err(self.deadlock(&chain[start..], timeout));
            }
            chain.push((peer, next));
        }
    }

    /// There is no telling whose signal is missing, so all that could have sent it are blamed.
    fn unsignalled(
        self,
        (waiter, record): Waiter<'_>,
        timeout: Duration,
    ) -> Result<Patience, Failure> {
        let (mut silent, mut idle, mut moved) = (Vec::new(), Vec::new(), Duration::ZERO);
        for (rank, witness) in (0..).zip(self.witnesses).filter(|&(rank, _)| rank != waiter) {
            match witness {
                Witness::Unasked => return Ok(Patience::Unknown),
                Witness::Silent => silent.push(rank),
                Witness::Gone => idle.push(rank),
                Witness::Heard(said) => {
                    moved = moved.max(timeout.saturating_sub(said.idle_for));
                    idle.extend(next_wait(said, record.track).is_none().then_some(rank));
                }
            }
        }
        let call = self.spokesman.last_call(record);
        if !silent.is_empty() {
            return Err(silence(&silent, timeout, &call));
        }
        if !moved.is_zero() {
            return Ok(Patience::Moved(moved));
        }
        if idle.is_empty() {
            let waits = self
                .heard()
                .filter_map(|(rank, said)| Some((rank, next_wait(said, record.track)?)));
            return Err(self.deadlock(&waits.collect::<Vec<_>>(), timeout));
        }
        let (who, has) = (names(&idle), verb(&idle, "has", "have"));
        let problem =
            format!("{who} {has} sent no signal for {timeout:?} to end {call} on peer {waiter}");
        Err(FailureKind::Timeout.because(problem).blaming(idle))
    }

    /// `peer` answers, and waits for nothing.
    fn absence(self, peer: u32, (waiter, record): Waiter<'_>, timeout: Duration) -> Failure {
        let call = self.spokesman.last_call(record);
        // It may be waiting for such a rank in another communicator.
        let silent = super::silent_among(self.witnesses);
        if !silent.is_empty() {
            return silence(&silent, timeout, &call);
        }
        let track = record.track.counterpart(waiter);
        let is_absent = |said: &Testimony| {
            said.record(track).is_none_or(|theirs| theirs.begun < record.begun && theirs.has_ended)
                && next_wait(said, track).is_none()
        };
        let mut guilty = vec![peer];
        let problem = match track {
            TrackId::Window(_) => {
                format!("rank {peer} has not done its part of {call} after {timeout:?}")
            }
            _ if !self.testimony_of(peer).is_some_and(is_absent) => {
                format!("rank {peer} is stuck: it has done nothing for {timeout:?} for {call}")
            }
            TrackId::Collectives => {
                let absent = self.heard().filter(|(_, said)| is_absent(said));
                guilty = absent.map(|(rank, _)| rank).collect();
                let has = verb(&guilty, "has", "have");
                format!("{} {has} not begun {call} after {timeout:?}", names(&guilty))
            }
            TrackId::Sends(_) | TrackId::Receives(_) => {
                let deed = if matches!(track, TrackId::Sends(_)) { "send" } else { "recv" };
                format!(
                    "rank {peer} has begun no {deed} after {timeout:?} to match {call} on peer {waiter}"
                )
            }
        };
        FailureKind::Timeout.because(problem).blaming(guilty)
    }

    /// Where some wait in a collective, those that wait in a message instead are out of step.
    fn deadlock(self, cycle: &[Waiter<'_>], timeout: Duration) -> Failure {
        const MOST_DESCRIBED: usize = 4;
        let in_message = |(_, record): &&Waiter<'_>| record.track != TrackId::Collectives;
        let mut blamed: Vec<_> = cycle.iter().filter(in_message).collect();
        if blamed.is_empty() {
            blamed.extend(cycle);
        }
        blamed.sort_by_key(|(rank, _)| *rank);
        let describe = |(rank, record): &&Waiter<'_>| {
            format!("rank {rank} waits in {}", self.spokesman.last_call(record))
        };
        let mut waits: Vec<_> = blamed.iter().take(MOST_DESCRIBED).map(describe).collect();
        if let Some((_, record)) = cycle.iter().find(|waiter| !blamed.contains(waiter)) {
            waits.push(format!("others wait in {}", self.spokesman.last_call(record)));
        }
        let mut guilty: Vec<_> = blamed.iter().map(|(rank, _)| *rank).collect();
        guilty.dedup();
        let problem =
            format!("calls have waited for each other for {timeout:?}: {}", waits.join("; "));
        FailureKind::Timeout.because(problem).blaming(guilty)
    }
}

/// The wait that holds up a rank's calls on `track`: that track's own, or else any other. Calls
/// that share a stream wait for the device while one of them waits for a peer.
fn next_wait(testimony: &Testimony, track: TrackId) -> Option<&Record> {
    let waits = testimony.records.iter().filter(|record| record.awaited.is_some());
    waits.min_by_key(|record| (record.awaited == Some(Awaited::Device), record.track != track))
}

fn silence(ranks: &[u32], timeout: Duration, call: &str) -> Failure {
    let problem = format!(
        "{} {} not answer: stopped, or cut off; {call} has waited for {timeout:?}",
        names(ranks),
        verb(ranks, "does", "do")
    );
    FailureKind::Timeout.because(problem).blaming(ranks.iter().copied())
}
