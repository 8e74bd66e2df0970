//! The host executor: the polling thread runs each op itself, with the CPU's kernels.

mod cma_trials;
mod interpreter;
mod links;
mod op;
mod queue;
mod running;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use anyccl_hal::Keyword;
use anyccl_transport::Watch;
pub use interpreter::{HostProgram, Interpreter};
pub use links::Links;
use running::Running;
pub(crate) use running::probe;

use crate::call::{Call, Extents};
use crate::executor::{Executor, Submission};
use crate::queue::Lines;
use crate::{RankContext, Request, Result, Spin, Task, drive};

/// A group's last call holds up no other, and so can linger on its links.
const LAST_CALLS_PATIENCE: u32 = 128;
/// Reading the clock in every round would show in a tiny call's time.
const ROUNDS_PER_READING: u32 = 16;

/// It takes the calls of ranks whose device is the CPU.
pub(crate) struct HostExecutor;

impl Executor for HostExecutor {
    unsafe fn submit(&self, submission: &mut Submission<'_>) -> Result<()> {
        for request in submission.take(|it| it.context.is_cpu) {
            submission.order_on_streams()?;
            submission.add(Borrowed::new(request).into_task());
        }
        Ok(())
    }
}

/// Makes one call of a CPU's, and polls it to its end on this thread, with no lock and no allocation.
///
/// # Safety
///
/// As for [`submit`](crate::submit()).
#[inline(always)]
pub unsafe fn run(context: &Arc<RankContext>, call: &Call<'_>, extents: Extents) -> Result<()> {
    let mut own = Borrowed { context, call, running: Running::new(context, call, extents) };
    let context = &**context;
    // SAFETY: the caller's promise.
    drive(context.spin, None, |watch| unsafe { own.running.poll(context, call, watch) })
}

/// The same for a group of such calls. It runs `meanwhile` whenever it is about to sleep, and gives the first
/// error once all have ended.
///
/// # Safety
///
/// As for [`submit`](crate::submit()).
pub(crate) unsafe fn run_all(requests: &[Request<'_>], mut meanwhile: impl FnMut()) -> Result<()> {
    let spin = requests.iter().map(|request| request.context.spin).fold(Spin::OnMany, Spin::min);
    let (mut calls, mut first_error) = (Calls::default(), None);
    calls.add(requests);
    drive(spin, None, |watch| {
        watch.is_armed().then(&mut meanwhile);
        calls.poll(spin != Spin::Never, watch, |Borrowed { context, call, running }, watch| {
            // SAFETY: the caller's promise.
            let outcome = unsafe { running.poll(context, call, watch) };
            outcome.map(|it| it.unwrap_or_else(|error| _ = first_error.get_or_insert(error)))
        })
    });
    first_error.map_or(Ok(()), Err)
}

/// Makes a group of such calls, and polls them at least once and for about `limit`, with no other wait.
/// It gives tasks for those that have not ended well by then.
///
/// # Safety
///
/// As for [`submit`](crate::submit()), and the calls may start now.
pub(crate) unsafe fn run_for(requests: &[Request<'_>], limit: Duration) -> Vec<impl Task + use<>> {
    let step = |Borrowed { context, call, running }: &mut Borrowed<'_>, watch: &mut Watch| {
        // SAFETY: the caller's promise.
        let poll = || unsafe { running.poll_eagerly(context, call, watch) };
        // As in a batch, a panic is only the call's failure.
        catch_unwind(AssertUnwindSafe(poll)).unwrap_or_else(|_| {
            context.cut_short(call.collective);
            Poll::Pending
        })
    };
    let (mut calls, mut watch) = (Calls::default(), Watch::default());
    calls.add(requests);
    let (mut start, mut rounds) = (None, 0u32);
    while calls.poll(!limit.is_zero(), &mut watch, step).is_pending() {
        rounds += 1;
        if limit.is_zero()
            || (rounds.is_multiple_of(ROUNDS_PER_READING)
                && start.get_or_insert_with(Instant::now).elapsed() >= limit)
        {
            return calls.lines.drain().map(Borrowed::into_task).collect();
        }
    }
    Vec::new()
}

/// A group that its caller polls.
#[derive(Default)]
struct Calls<'a> {
    lines: Lines<Borrowed<'a>>,
    left: usize,
}

impl<'a> Calls<'a> {
    #[inline(always)]
    fn add(&mut self, requests: &'a [Request<'a>]) {
        for request in requests {
            self.lines.push(Borrowed::new(request));
        }
        self.left += requests.len();
    }

    #[inline(always)]
    fn poll(
        &mut self,
        may_spin: bool,
        watch: &mut Watch,
        mut step: impl FnMut(&mut Borrowed<'a>, &mut Watch) -> Poll<()>,
    ) -> Poll<()> {
        let is_running = self.lines.poll(Borrowed::queue_address, |entry| {
            watch.set_patience(if may_spin && self.left == 1 { LAST_CALLS_PATIENCE } else { 0 });
            if entry.as_mut().is_some_and(|call| step(call, watch).is_ready()) {
                (*entry, self.left) = (None, self.left - 1);
                watch.note_progress();
            }
        });
        if is_running { Poll::Pending } else { Poll::Ready(()) }
    }
}

/// A call that its caller polls, and that can therefore borrow what a task must own.
struct Borrowed<'a> {
    context: &'a Arc<RankContext>,
    call: &'a Call<'a>,
    running: Running,
}

impl<'a> Borrowed<'a> {
    #[inline(always)]
    fn new(Request { context, call, extents, .. }: &'a Request<'a>) -> Self {
        Self { context, call, running: Running::new(context, call, *extents) }
    }

    fn queue_address(&self) -> Option<usize> {
        self.running.queue_address(self.context)
    }

    fn into_task(mut self) -> HostTask {
        let (context, call) = (self.context.clone(), self.call.detached());
        HostTask { context, call, running: self.running.take() }
    }
}

impl Drop for Borrowed<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.running.abort(self.context);
    }
}

struct HostTask {
    context: Arc<RankContext>,
    call: Call<'static>,
    running: Running,
}

impl Task for HostTask {
    fn context(&self) -> &RankContext {
        &self.context
    }

    fn name(&self) -> &'static str {
        self.call.collective.name()
    }

    fn queue_address(&self) -> Option<usize> {
        self.running.queue_address(&self.context)
    }

    fn poll(&mut self, watch: &mut Watch) -> Poll<Result<()>> {
        // SAFETY: whoever submitted the call vouched for it.
        unsafe { self.running.poll_without_blocking(&self.context, &self.call, watch) }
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
