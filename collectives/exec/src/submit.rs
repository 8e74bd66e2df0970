//! The one way from a group of checked calls to its executors, whoever then waits.

use std::sync::Arc;
use std::time::Duration;

use anyccl_control::{Endpoint, FailureKind};
use anyccl_transport::{Fingerprint, Watch};

use crate::commands::CommandExecutor;
use crate::executor::{Executor, Locks, Submission};
use crate::host::HostExecutor;
use crate::kernel::{KernelExecutor, blocking};
use crate::stream::{Observer, Predecessor, StreamlessCall};
use crate::{
    Batch, Engine, Fault, OnEnd, Options, RankContext, Request, Resources, Result, Selector, Spin,
    Task, device_queue, host, refusals,
};

/// Each is offered the calls that those before it have left.
const EXECUTORS: &[&dyn Executor] = &[&KernelExecutor, &CommandExecutor, &HostExecutor];

/// A CPU's calls of up to this size may take less than waking another thread. So their caller polls
/// them first, for this long.
const EAGER_BYTES: usize = 1 << 20;
const EAGER_FOR: Duration = Duration::from_micros(100);

/// Who waits for a group's calls.
pub enum Waiter<'a> {
    /// The caller, since no call has a stream. It is asked now and then whether to keep waiting, and if
    /// not, the calls' communicators are aborted.
    Caller(&'a mut dyn FnMut() -> bool),
    /// The calls' streams, and a callback if there is one. That never runs after an outer error.
    Others(Option<OnEnd>),
}

/// Makes a rank that can run calls.
pub fn open(
    endpoint: Endpoint,
    resources: Arc<Resources>,
    selector: Selector,
    options: Options,
) -> Arc<RankContext> {
    let mut context = RankContext::new(endpoint, resources, selector, options);
    context.launches = EXECUTORS.iter().filter_map(|executor| executor.open(&context)).collect();
    Arc::new(context)
}

/// Makes a group's calls, of which there is at least one. After an outer error none has been made, or
/// their communicators have failed.
///
/// The inner result must go to the program. For a caller that waits, it is the calls' outcome. For any
/// other, an error says that they will fail, and that no stream waits for the program to learn of it.
///
/// # Safety
///
/// Each call has passed its rank's checks. Its buffers are valid and free of other access from when
/// it may start until it has ended, and in a graph, at every replay.
#[inline]
pub unsafe fn submit(requests: &[Request<'_>], waiter: Waiter<'_>) -> Result<Result<()>> {
    // SAFETY: the caller's promise.
    unsafe {
        match waiter {
            Waiter::Caller(keep_waiting) => run(requests, keep_waiting),
            Waiter::Others(on_end) => {
                refusals::check_group(requests)?;
                let streams = requests.iter().filter_map(|request| request.stream?.id());
                if streams.clone().next().is_none() {
                    return start(requests, on_end);
                }
                let observer = Observer::of_queueing(streams);
                let listening = observer.listen();
                await_streamless_calls(requests);
                let held = start(requests, on_end)?;
                drop(listening);
                Ok(observer.conclude(held))
            }
        }
    }
}

/// See [`StreamlessCall`].
fn await_streamless_calls(requests: &[Request<'_>]) {
    for request in requests {
        if let Some(stream) = request.stream.filter(|stream| stream.id().is_some()) {
            StreamlessCall::await_all(request.context, stream.device(), Some(request.queue()));
        }
    }
}

/// Makes calls that have no streams, for the caller to poll to their end.
///
/// # Safety
///
/// As for [`submit`].
pub unsafe fn prepare(requests: &[Request<'_>]) -> Result<Batch> {
    let mut submission = Submission::new(requests, Locks::new(requests, true), None);
    // SAFETY: the caller's promise.
    unsafe { submission.offer(EXECUTORS) }?;
    Ok(submission.batch)
}

/// # Safety
///
/// As for [`submit`].
unsafe fn run(
    requests: &[Request<'_>],
    keep_waiting: &mut dyn FnMut() -> bool,
) -> Result<Result<()>> {
    let mut is_patient = true;
    let mut meanwhile = || {
        if is_patient && !keep_waiting() {
            is_patient = false;
            requests.iter().for_each(|request| request.context.abort());
        }
    };
    if requests.iter().all(|request| request.context.is_cpu) {
        // SAFETY: the caller's promise.
        return Ok(unsafe { host::run_all(requests, meanwhile) });
    }
    if let [request] = requests
        // SAFETY: the caller's promise.
        && let Some(outcome) = unsafe { blocking::run(&KernelExecutor, request, &mut meanwhile) }?
    {
        return Ok(outcome);
    }
    requests.iter().for_each(|request| request.progress.catch_up(request.context));
    // SAFETY: the caller's promise.
    let mut batch = unsafe { prepare(requests) }?;
    batch.finish(meanwhile);
    Ok(batch.release())
}

/// # Safety
///
/// As for [`submit`].
unsafe fn start(requests: &[Request<'_>], on_end: Option<OnEnd>) -> Result<Result<()>> {
    // A thread that cannot start is better found out before any call is made.
    // A CPU rank's thread may be shared, and so must not wait for a driver.
    let owner = requests.iter().find(|request| !request.context.is_cpu).unwrap_or(&requests[0]);
    let engine = owner.progress.engine()?;
    let locks = Locks::new(requests, false);
    let bytes = requests.iter().map(|it| it.extents.send_bytes.max(it.extents.recv_bytes));
    let is_eager = requests.iter().all(Request::is_on_cpu)
        && bytes.fold(0, usize::saturating_add) <= EAGER_BYTES
        && on_end.as_ref().is_none_or(|it| !it.needs_library_thread)
        && locks.are_streams_idle();
    let mut begun = Vec::new();
    if is_eager {
        for &Request { context, stream, .. } in requests {
            stream.map_or(Ok(()), |it| Predecessor::follow(context, &it.predecessors, 0))?;
        }
        let may_spin =
            !engine.has_calls() && requests.iter().all(|it| it.context.spin != Spin::Never);
        // SAFETY: the caller's promise, and nothing is ahead of the calls on their streams.
        begun =
            unsafe { host::run_for(requests, if may_spin { EAGER_FOR } else { Duration::ZERO }) };
        if begun.is_empty() {
            drop(locks);
            on_end.into_iter().for_each(|on_end| on_end.run(Ok(())));
            return Ok(Ok(()));
        }
    }
    // SAFETY: the caller's promise.
    unsafe { hand_over(Submission::new(requests, locks, on_end), begun, engine) }
}

/// Leaves a group to its executors and the engine. If any of its calls has `begun`, the others have ended.
///
/// # Safety
///
/// As for [`submit`].
#[inline(never)]
unsafe fn hand_over(
    mut submission: Submission<'_>,
    begun: Vec<impl Task + 'static>,
    engine: &Arc<Engine>,
) -> Result<Result<()>> {
    let requests = submission.all();
    if begun.is_empty() {
        // SAFETY: the caller's promise.
        unsafe { submission.offer(EXECUTORS) }?;
    } else if let Err(error) = submission.order_on_streams() {
        let failure =
            FailureKind::System.because(format!("cannot hold a stream for a call: {error}"));
        requests.iter().for_each(|request| drop(request.context.fail(failure.clone())));
        return Err(error);
    }
    begun.into_iter().for_each(|task| submission.add(task));
    // The kernel executor's calls have no task, and are under way already.
    if submission.batch.is_empty() {
        return Ok(Ok(()));
    }
    let on_end = submission.on_end.take();
    engine.start(std::mem::take(&mut submission.batch), on_end, submission.urgency);
    submission.deferred.drain(..).for_each(|work| work(&mut submission.claims));
    let mut held = Ok(());
    for failure in submission.claims.iter().filter_map(|claim| claim.hold(engine).err()) {
        for request in requests {
            held = held.and(Err(request.context.fail(failure.clone())));
        }
    }
    Ok(held)
}

/// The call of the next message from `peer`, if that has come and no receive is ahead of it.
///
/// # Safety
///
/// No receive from `peer` is made meanwhile.
pub unsafe fn probe(
    context: &RankContext,
    peer: usize,
    watch: &mut Watch,
) -> std::result::Result<Option<Fingerprint>, Fault> {
    let queue = context.queue(anyccl_plan::Collective::Recv, peer);
    if !queue.tickets.is_idle() {
        watch.poll_on_timer();
        return Ok(None);
    }
    match context.is_cpu {
        // SAFETY: the caller's promise, and the queue is idle.
        true => unsafe { host::probe(context, queue, peer, watch) },
        false => device_queue::probe(context, queue, peer, watch),
    }
}
