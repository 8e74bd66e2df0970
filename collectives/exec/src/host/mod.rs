//! The host executor: the polling thread runs each op itself, with the CPU's kernels.

mod cma_trials;
mod interpreter;
mod links;
mod op;
mod queue;

use std::cell::UnsafeCell;
use std::sync::Arc;
use std::task::{Poll, ready};

use anyccl_hal::Keyword;
use anyccl_transport::{Fingerprint, Watch};
pub use interpreter::{HostProgram, Interpreter};
pub use links::Links;
use queue::HostQueue;

use crate::call::{Call, Extents};
use crate::executor::{Executor, Submission};
use crate::queue::Lines;
use crate::queued_call::QueuedCall;
use crate::{Fault, OpQueue, RankContext, Request, Result, Spin, Task, drive};

/// It takes the calls of ranks whose device is the CPU.
pub(crate) struct HostExecutor;

impl Executor for HostExecutor {
    unsafe fn submit(&self, submission: &mut Submission<'_>) -> Result<()> {
        for &Request { context, ref call, extents, .. } in submission.take(|it| it.context.is_cpu) {
            submission.order_on_streams()?;
            let running = Running::new(context, call, extents);
            submission.add(HostTask {
                context: context.clone(),
                call: call.clone().into_owned(),
                running,
                fault: None,
            });
        }
        Ok(())
    }
}

/// Makes one call of a CPU's, and polls it to its end on this thread, with no lock and no allocation.
/// It runs `meanwhile` whenever it is about to sleep.
///
/// # Safety
///
/// As for [`submit`](crate::submit()).
#[inline(always)]
pub unsafe fn run(
    context: &RankContext,
    call: &Call<'_>,
    extents: Extents,
    mut meanwhile: impl FnMut(),
) -> Result<()> {
    let mut blocking = Blocking::new(context, call, extents);
    drive(context.spin, None, |watch| {
        watch.is_armed().then(&mut meanwhile);
        // SAFETY: the caller's promise.
        unsafe { blocking.poll(watch) }
    })
}

/// The same for a group of such calls. It gives the first error once all have ended.
///
/// # Safety
///
/// As for [`submit`](crate::submit()).
pub(crate) unsafe fn run_all(requests: &[Request<'_>], mut meanwhile: impl FnMut()) -> Result<()> {
    let mut calls = Lines::default();
    for request in requests {
        calls.push(Blocking::new(request.context, &request.call, request.extents));
    }
    let most = if calls.len() == 1 { Spin::OnOne } else { Spin::OnMany };
    let spin = requests.iter().map(|request| request.context.spin).fold(most, Spin::min);
    let queue_of = |it: &Blocking<'_>| Some(it.running.queued.queue(it.context).address());
    let mut first_error = None;
    drive(spin, None, |watch| {
        watch.is_armed().then(&mut meanwhile);
        let is_running = calls.poll(queue_of, |call| {
            // SAFETY: the caller's promise.
            if let Some(Poll::Ready(outcome)) = call.as_mut().map(|it| unsafe { it.poll(watch) }) {
                *call = None;
                outcome.unwrap_or_else(|error| _ = first_error.get_or_insert(error));
                watch.note_progress();
            }
        });
        if is_running { Poll::Pending } else { Poll::Ready(()) }
    });
    first_error.map_or(Ok(()), Err)
}

/// A call that its caller polls, and that can therefore borrow what a task must own.
struct Blocking<'a> {
    context: &'a RankContext,
    call: &'a Call<'a>,
    running: Running,
}

impl<'a> Blocking<'a> {
    #[inline(always)]
    fn new(context: &'a RankContext, call: &'a Call<'a>, extents: Extents) -> Self {
        Self { context, call, running: Running::new(context, call, extents) }
    }

    /// # Safety
    ///
    /// As for [`submit`](crate::submit()).
    #[inline(always)]
    unsafe fn poll(&mut self, watch: &mut Watch) -> Poll<Result<()>> {
        let Self { context, call, running } = self;
        context.status()?;
        // SAFETY: the caller's promise.
        unsafe { running.poll(context, call, watch) }
            .map_err(|it| running.queued.fail(context, &it))
    }
}

impl Drop for Blocking<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.running.abort(self.context);
    }
}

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
struct Running {
    queued: QueuedCall,
    extents: Extents,
    has_started: bool,
}

impl Running {
    #[inline(always)]
    fn new(context: &RankContext, call: &Call<'_>, extents: Extents) -> Self {
        Self { queued: QueuedCall::new(context, call), extents, has_started: false }
    }

    /// # Safety
    ///
    /// As for [`submit`](crate::submit()). The arguments are those that it was made with, and
    /// its communicator has not failed.
    #[inline(always)]
    unsafe fn poll(
        &mut self,
        context: &RankContext,
        call: &Call<'_>,
        watch: &mut Watch,
    ) -> Poll<std::result::Result<(), Fault>> {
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
                Poll::Ready(Ok(()))
            }
            Ok(_) => Poll::Pending,
            Err(fault) => Poll::Ready(Err(fault)),
        }
    }

    /// Lets the caller of a call that has not ended have its buffers back, though peers may be reading.
    #[inline(always)]
    fn abort(&mut self, context: &RankContext) {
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

struct HostTask {
    context: Arc<RankContext>,
    call: Call<'static>,
    running: Running,
    /// What it has found wrong, and has yet to report.
    fault: Option<Box<Fault>>,
}

impl Task for HostTask {
    fn context(&self) -> &RankContext {
        &self.context
    }

    fn name(&self) -> &'static str {
        self.call.collective.name()
    }

    fn queue_address(&self) -> Option<usize> {
        Some(self.running.queued.queue(&self.context).address())
    }

    fn poll(&mut self, watch: &mut Watch) -> Poll<Result<()>> {
        if self.poll_eagerly(watch).is_ready() {
            return Poll::Ready(Ok(()));
        }
        match self.fault.take() {
            Some(fault) => Poll::Ready(Err(self.running.queued.fail(&self.context, &fault))),
            None => self
                .context
                .status()
                .map_or_else(|error| Poll::Ready(Err(error)), |()| Poll::Pending),
        }
    }

    fn poll_eagerly(&mut self, watch: &mut Watch) -> Poll<()> {
        if self.fault.is_some() || self.context.endpoint.has_failed() {
            return Poll::Pending;
        }
        // SAFETY: whoever submitted the call vouched for it.
        let outcome = ready!(unsafe { self.running.poll(&self.context, &self.call, watch) });
        self.fault = outcome.err().map(Box::new);
        if self.fault.is_some() { Poll::Pending } else { Poll::Ready(()) }
    }

    fn abort(&mut self, _: &Watch) -> bool {
        self.running.abort(&self.context);
        true
    }
}

impl Drop for HostTask {
    fn drop(&mut self) {
        self.running.abort(&self.context);
    }
}
