//! A call's turn at its queue's links and Programs.

use std::cell::UnsafeCell;
use std::task::Poll;

use anyccl_transport::{Fingerprint, Watch};

use super::queue::HostQueue;
use crate::call::{Call, Extents};
use crate::queued_call::QueuedCall;
use crate::{Error, Fault, OpQueue, RankContext, Result};

/// # Safety
///
/// The queue is idle, and nothing else takes a ticket there or probes it meanwhile.
pub(crate) unsafe fn probe(
    context: &RankContext,
    queue: &OpQueue,
    peer: usize,
    watch: &mut Watch,
) -> std::result::Result<Option<Fingerprint>, Fault> {
    // SAFETY: the caller's promise.
    unsafe { &mut *queue.state::<InTurn>().0.get() }.probe(context, peer as u32, watch)
}

#[derive(Default)]
struct InTurn(UnsafeCell<HostQueue>);

// SAFETY: only the call whose turn it is reaches the contents, which any thread may have.
unsafe impl Sync for InTurn {}

/// One call, from its ticket to its end.
pub struct Running {
    queued: QueuedCall,
    extents: Extents,
    has_started: bool,
    /// What it has found wrong, and has yet to report.
    fault: Option<Box<Fault>>,
}

impl Running {
    #[inline(always)]
    pub fn new(context: &RankContext, call: &Call<'_>, extents: Extents) -> Self {
        Self { queued: QueuedCall::new(context, call), extents, has_started: false, fault: None }
    }

    /// Moves the call out, and leaves one that has ended.
    pub fn take(&mut self) -> Self {
        Self { queued: self.queued.take(), fault: self.fault.take(), ..*self }
    }

    #[inline(always)]
    pub fn queue_address(&self, context: &RankContext) -> Option<usize> {
        Some(self.queued.queue(context).address())
    }

    /// Does what it can. After a fault it waits until the ranks have found the root cause.
    ///
    /// # Safety
    ///
    /// As for [`submit`](crate::submit()). The arguments are those that it was made with.
    #[inline(always)]
    pub unsafe fn poll(
        &mut self,
        context: &RankContext,
        call: &Call<'_>,
        watch: &mut Watch,
    ) -> Poll<Result<()>> {
        // SAFETY: the caller's promise.
        if unsafe { self.poll_eagerly(context, call, watch) }.is_ready() {
            return Poll::Ready(Ok(()));
        }
        if let Some(fault) = self.fault.take() {
            return Poll::Ready(Err(self.queued.fail(context, &fault)));
        }
        context.status()?;
        Poll::Pending
    }

    /// The same, for a thread that has other communicators' calls to poll meanwhile.
    ///
    /// # Safety
    ///
    /// As for [`poll`](Self::poll).
    pub unsafe fn poll_without_blocking(
        &mut self,
        context: &RankContext,
        call: &Call<'_>,
        watch: &mut Watch,
    ) -> Poll<Result<()>> {
        // SAFETY: the caller's promise.
        if unsafe { self.poll_eagerly(context, call, watch) }.is_ready() {
            return Poll::Ready(Ok(()));
        }
        Error::check_not_forked(context.origin)?;
        if let Some(fault) = self.fault.take() {
            context.endpoint.raise(self.queued.id.suspicion(context, &fault));
        }
        if context.endpoint.has_failed() {
            watch.poll_on_timer();
            if !context.endpoint.is_diagnosing() {
                context.status()?;
            }
        }
        Poll::Pending
    }

    /// The same, for a thread that must not wait at all. A failure is left for [`poll`](Self::poll).
    ///
    /// # Safety
    ///
    /// As for that.
    #[inline(always)]
    pub unsafe fn poll_eagerly(
        &mut self,
        context: &RankContext,
        call: &Call<'_>,
        watch: &mut Watch,
    ) -> Poll<()> {
        if self.fault.is_some() || context.origin.is_inherited() || context.endpoint.has_failed() {
            return Poll::Pending;
        }
        let (queue, number) = (self.queued.queue(context), self.queued.id.number);
        if !self.queued.has_turn(queue) {
            watch.poll_on_timer();
            return Poll::Pending;
        }
        // SAFETY: it is this call's turn.
        let state = unsafe { &mut *queue.state::<InTurn>().0.get() };
        if !std::mem::replace(&mut self.has_started, true) {
            // Or else all that this reads of the call is hoisted out of the waiting loop, and spilled.
            let call = std::hint::black_box(call);
            let fingerprint = state.start(context, call, self.extents, number);
            queue.log_start(number, &fingerprint, call.collective);
        }
        let before = watch.progress();
        // SAFETY: the call has been started, and the caller vouches for the buffers.
        match unsafe { state.poll(context, watch) } {
            Ok(status) if self.queued.record_poll(queue, status, None, (watch, before)) => {
                return Poll::Ready(());
            }
            Ok(_) => {}
            Err(fault) => self.fault = Some(Box::new(fault)),
        }
        Poll::Pending
    }

    /// Lets the caller of a call that has not ended have its buffers back, though peers may be reading.
    #[inline(always)]
    pub fn abort(&mut self, context: &RankContext) {
        if !self.queued.has_ended() {
            self.revoke(context);
        }
    }

    #[cold]
    fn revoke(&mut self, context: &RankContext) {
        self.queued.cut_short(context);
        let queue = self.queued.queue(context);
        if self.queued.has_turn(queue) {
            // SAFETY: it is this call's turn.
            unsafe { &mut *queue.state::<InTurn>().0.get() }.revoke_zero_copy();
        }
    }
}
