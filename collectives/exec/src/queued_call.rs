//! A call's turn in its queue, which every task keeps in the same way.

use anyccl_control::Awaited;
use anyccl_transport::Watch;

use crate::call::Call;
use crate::queue::Ticket;
use crate::{CallId, Error, Fault, OpQueue, RankContext, Recording, Status};

pub struct QueuedCall {
    pub id: CallId,
    peer: usize,
    /// Given back when the call has run.
    ticket: Option<Ticket>,
    recording: Option<Recording>,
}

impl QueuedCall {
    /// Fixes the call's place in its queue.
    #[inline(always)]
    pub fn new(context: &RankContext, call: &Call<'_>) -> Self {
        let (collective, peer) = (call.collective, call.root);
        let ticket = context.queue(collective, peer).tickets.take();
        let id = CallId { collective, number: ticket.number() };
        Self { id, peer, ticket: Some(ticket), recording: context.record(call) }
    }

    #[inline(always)]
    pub fn queue<'a>(&self, context: &'a RankContext) -> &'a OpQueue {
        context.queue(self.id.collective, self.peer)
    }

    /// Moves the call out, and leaves one that has ended.
    pub fn take(&mut self) -> Self {
        Self { ticket: self.ticket.take(), recording: self.recording.take(), ..*self }
    }

    #[inline(always)]
    pub fn has_ended(&self) -> bool {
        self.ticket.is_none()
    }

    /// Whether it has the queue's links. Until then, the call ahead has the deadline.
    #[inline(always)]
    pub fn has_turn(&self, queue: &OpQueue) -> bool {
        self.ticket.as_ref().is_some_and(|ticket| queue.tickets.is_next(ticket))
    }

    /// Takes in a poll in its turn that began at the progress `before`, and says whether that ended it.
    /// `working` is what it waits for if no link is in the way.
    #[inline(always)]
    pub fn record_poll(
        &mut self,
        queue: &OpQueue,
        status: Status,
        working: Option<Awaited>,
        (watch, before): (&Watch, u64),
    ) -> bool {
        match status {
            Status::Blocked(peer) => queue.log_poll(watch, before, Some(Awaited::Peer(peer))),
            Status::Working => queue.log_poll(watch, before, working),
            Status::Done => {
                queue.log.end(self.id.number);
                self.recording = None;
                self.ticket.take().into_iter().for_each(|ticket| queue.tickets.give_back(ticket));
            }
        }
        status == Status::Done
    }

    /// For a task that is dropped before its end, as in a panic.
    #[cold]
    pub fn cut_short(&self, context: &RankContext) {
        if !context.endpoint.has_failed() {
            context.cut_short(self.id.collective);
        }
    }

    pub fn fail(&self, context: &RankContext, fault: &Fault) -> Error {
        self.id.fail(context, fault)
    }
}
