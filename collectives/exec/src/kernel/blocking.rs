//! Blocking collectives on the kernel, which runs them on a stream of the library's.

use std::sync::Arc;
use std::time::Duration;

use anyccl_control::{Awaited, CallLog, FailureKind, QueueId};
use anyccl_os::{Backoff, Pause, lock};
use anyccl_plan::Collective;
use anyccl_transport::Fingerprint;

use super::launches::KernelLaunches;
use crate::context::USUAL_HARDWARE_QUEUES;
use crate::device_queue::{DeviceQueue, Monitor};
use crate::executor::{Executor, Locks, Submission};
use crate::stream::OrderedStream;
use crate::{RankContext, Request, Result};

/// A call wakes its caller this late at most.
const LONGEST_SLEEP: Duration = Duration::from_micros(200);

/// Runs a call that has no stream to its end, and gives its outcome. `None` if it is not the kernel's.
///
/// # Safety
///
/// As for [`submit`](crate::submit()).
pub unsafe fn run(
    kernel: &dyn Executor,
    request: &Request<'_>,
    meanwhile: impl FnMut(),
) -> Result<Option<Result<()>>> {
    let Some((launches, stream)) = own_stream(request)? else { return Ok(None) };
    let requests = [Request { call: request.call.clone(), stream: Some(stream), ..*request }];
    let mut caller = Caller::new(request.context, launches);
    let mut submission = Submission::new(&requests, Locks::new(&requests, false), None);
    // SAFETY: the caller's promise.
    let started = unsafe { submission.offer(&[kernel]) };
    if !submission.remaining().is_empty() {
        return started.map(|()| None);
    }
    drop(submission);
    Ok(Some(started.and(caller.finish(stream, meanwhile))))
}

/// The stream for a call whose waiting there would hold up nothing.
///
/// Another rank of the process might free memory before it joins the call, and a free waits for kernels.
/// An earlier call with no stream, or a send or a receive on another thread, might share a hardware queue.
/// Where those are few, so might one more stream. A caller that is blocked in the launch could not be told of a failure.
fn own_stream<'a>(
    request: &Request<'a>,
) -> Result<Option<(&'a KernelLaunches, &'a OrderedStream)>> {
    let context = request.context;
    let suits = |launches: &&KernelLaunches| launches.is_preferred && !launches.shares_process;
    let Some(launches) = KernelLaunches::of(context).filter(suits) else { return Ok(None) };
    if request.call.collective.is_point_to_point()
        || context.device.hardware_queues().is_some_and(|queues| queues < USUAL_HARDWARE_QUEUES)
        || context.device.launches_block()
        || request.progress.engine()?.has_calls()
    {
        return Ok(None);
    }
    if launches.blocking_stream.get().is_none() {
        // Its peers may already be in the call.
        let fail = |error| context.fail(FailureKind::System.because(error));
        let handle = context.resources.another_stream().map_err(fail)?;
        launches
            .blocking_stream
            .get_or_init(|| OrderedStream::new(&context.device, handle, handle.0, true));
    }
    Ok(launches.blocking_stream.get().map(|stream| (launches, stream)))
}

/// A thread in such a call. It notices a lost device, so meanwhile the proxy need not look.
struct Caller<'a> {
    context: &'a RankContext,
    launches: &'a KernelLaunches,
    /// The queue's own log has only calls that have begun. Until then, the watchdog finds the call in
    /// this one, under this number.
    launch_log: Option<(Arc<CallLog>, u64)>,
}

impl<'a> Caller<'a> {
    fn new(context: &'a RankContext, launches: &'a KernelLaunches) -> Self {
        lock(&launches.state).blocked_callers += 1;
        Self { context, launches, launch_log: None }
    }

    /// Waits until the device is done with the call, and gives its outcome.
    fn finish(&mut self, stream: &OrderedStream, mut meanwhile: impl FnMut()) -> Result<()> {
        let context = self.context;
        let mut backoff = Backoff::new(if context.endpoint.is_crowded() { 0 } else { 64 });
        // SAFETY: the rank's resources keep the stream.
        let is_idle = || unsafe { context.device.query_stream(stream.handle) };
        while !is_idle().map_err(|error| context.lose_device("a call", &error))? {
            // The program is about to be told, and only then does the kernel end.
            context.acknowledge_if_failed();
            if let Pause::Sleep(duration) = backoff.pause() {
                std::thread::sleep(duration.min(LONGEST_SLEEP));
                meanwhile();
                if is_next_to_begin(context) { self.log_wait() } else { self.end_wait() }
            }
        }
        context.status()
    }

    fn log_wait(&mut self) {
        let (log, _) = self.launch_log.get_or_insert_with(|| {
            let spare = lock(&self.launches.state).spare_launch_log.take();
            let (log, last) =
                spare.unwrap_or_else(|| (self.context.endpoint.log(QueueId::Launch), 0));
            log.begin(last + 1, &Fingerprint::default());
            (log, last + 1)
        });
        log.wait(Awaited::Device);
    }

    fn end_wait(&mut self) {
        if let Some((log, number)) = self.launch_log.take() {
            log.end(number);
            lock(&self.launches.state).spare_launch_log = Some((log, number));
        }
    }
}

impl Drop for Caller<'_> {
    fn drop(&mut self) {
        self.end_wait();
        lock(&self.launches.state).blocked_callers -= 1;
    }
}

/// Whether the kernel is in no collective, and any that is left is its to begin.
fn is_next_to_begin(context: &RankContext) -> bool {
    let queue = context.queue(Collective::Barrier, 0);
    let monitor = queue.state::<DeviceQueue>().monitor.get();
    queue.tickets.issued() <= queue.tickets.served() + 1
        && !monitor.is_some_and(Monitor::has_unfinished_call)
}
