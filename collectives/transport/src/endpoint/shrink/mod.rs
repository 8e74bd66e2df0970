//! Agreeing on who survives, over the control plane alone.

mod agreement;
mod clerk;
mod message;
#[cfg(test)]
mod simulation;

use std::sync::mpsc::{Receiver, sync_channel};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use super::switchboard::Switchboard;
use super::{Candidate, Card, Endpoint};
use crate::control::handshake::HandshakeError;
use crate::control::socket::Socket;
use crate::{Failure, FailureKind};
use clerk::{Call, Clerk, Event};
use message::Outcome;

/// The way to an endpoint's clerk, which starts when it is first needed.
#[derive(Default)]
pub struct Shrinks(OnceLock<UnboundedSender<Event>>);

/// Opens a connection on which one rank sends its messages about one shrink.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Request {
    round: u64,
    from: u32,
}

type Work = std::pin::Pin<Box<dyn Future<Output = ()> + Send>>;

impl Switchboard {
    pub async fn answer_shrink(
        self: Arc<Self>,
        request: Request,
        socket: Socket,
    ) -> Result<(), HandshakeError> {
        if request.from as usize >= self.roster.cards.len() || request.from == self.rank {
            return Err(HandshakeError::Foreign);
        }
        self.tell_clerk(Event::Connected(request, socket), |work| drop(tokio::spawn(work)));
        Ok(())
    }

    pub fn hear_left_out(self: &Arc<Self>, round: u64) {
        self.tell_clerk(Event::LeftOut { round }, |work| drop(tokio::spawn(work)));
    }

    fn tell_clerk(self: &Arc<Self>, event: Event, spawn: impl FnOnce(Work)) {
        let clerk = self.shrinks.0.get_or_init(|| {
            let (clerk, events) = unbounded_channel();
            spawn(Box::pin(Clerk::new(self.clone(), clerk.clone()).run(events)));
            clerk
        });
        let _ = clerk.send(event);
    }
}

impl Endpoint {
    /// Joins a communicator of the ranks that live and that no rank excludes, and gives their
    /// ranks in this one. `calls` is how many collective calls this rank has made.
    pub fn shrink(
        &self,
        candidate: Candidate,
        exclude: Vec<u32>,
        calls: u64,
    ) -> Result<(Self, Vec<u32>), Failure> {
        let (card, timeout) = (candidate.card().clone(), candidate.profile.timeout);
        let Outcome { members, absent, .. } = (self.enter(Some(card), exclude, calls, timeout))
            .recv()
            .map_err(|_| FailureKind::System.because("the control thread has stopped"))?;
        if !absent.is_empty() {
            let problem = format!(
                "{} did not join the shrink for {timeout:?}",
                crate::agreement::names(&absent)
            );
            return Err(FailureKind::Timeout.because(problem).blaming(absent));
        }
        if !members.contains_key(&self.rank()) {
            let problem = format!("rank {} was excluded from the shrink by a peer", self.rank());
            return Err(FailureKind::Remote.because(problem));
        }
        let (ranks, cards) = members.into_iter().unzip();
        Ok((self.offshoot(candidate, cards)?, ranks))
    }

    /// Tells the ranks that [`shrink`](Self::shrink) not to wait for this one, nor for `exclude`.
    pub fn stay_out_of_shrink(&self, exclude: Vec<u32>, calls: u64) {
        self.enter(None, exclude, calls, Duration::ZERO);
    }

    fn enter(
        &self,
        card: Option<Card>,
        mut exclude: Vec<u32>,
        calls: u64,
        timeout: Duration,
    ) -> Receiver<Outcome<Card>> {
        exclude.retain(|&rank| rank < self.size());
        // Ranks may have got unequally far before a failure, and get no further after it.
        let (made, calls) = (calls, if self.has_failed() { u64::MAX } else { calls });
        let failure = self.switchboard.status.failure();
        let has_aborted = failure.is_some_and(|failure| failure.kind == FailureKind::Aborted);
        let progress = if has_aborted { made } else { calls };
        let (reply, outcome) = sync_channel(1);
        let call = Box::new(Call { card, calls, progress, exclude, timeout, reply });
        self.switchboard.tell_clerk(Event::Called(call), |work| drop(self._thread.spawn(work)));
        outcome
    }
}
