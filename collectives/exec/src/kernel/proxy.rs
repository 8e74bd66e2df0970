//! The CPU's task beside a rank's launches, which does for them what a kernel cannot.

use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use anyccl_control::Awaited;
use anyccl_hal::Keyword;
use anyccl_os::lock;
use anyccl_plan::Collective;
use anyccl_transport::{Fingerprint, Watch};

use super::launches::KernelLaunches;
use crate::device::FreeGuard;
use crate::device_queue::{DeviceQueue, KernelProgress};
use crate::{CallId, RankContext, Result, Task};

/// For this long after a call over the network, a graph is taken to be in use and not idle.
const REPLAY_EXPECTED_FOR: Duration = Duration::from_secs(1);
/// A call that has stood still for this long is waiting for a late peer, and is not worth a core.
const STALLED_AFTER: Duration = Duration::from_secs(10);

/// It keeps its communicator's links and memory alive, and outlasts the launches by a moment.
pub struct Proxy {
    context: Arc<RankContext>,
    queues: Vec<(Collective, usize)>,
    free_guard: Option<FreeGuard>,
    last_transfer: Option<Instant>,
    /// In the present call over the network.
    last_moved: Option<Instant>,
}

/// What the kernel is at in one queue.
#[derive(Default)]
struct Activity {
    is_running: bool,
    /// Whether it has a launch of which it has yet to be heard to the end.
    is_launched: bool,
    uses_network: bool,
}

impl Proxy {
    pub fn new(context: &Arc<RankContext>) -> Self {
        let (queues, free_guard, last_transfer, last_moved) = Default::default();
        Self { context: context.clone(), queues, free_guard, last_transfer, last_moved }
    }

    fn follow(&self, kind: Collective, peer: usize, watch: &mut Watch) -> Result<Activity> {
        let queue = self.context.queue(kind, peer);
        let Some(monitor) = queue.state::<DeviceQueue>().monitor.get() else {
            return Ok(Activity::default());
        };
        let operation = |call: &Fingerprint| match kind.is_point_to_point() {
            true => kind,
            false => Collective::ALL.get(usize::from(call.operation)).copied().unwrap_or(kind),
        };
        let before = watch.progress();
        let log_start = |number, call: &_| queue.log_start(number, call, operation(call));
        let KernelProgress { ended, running, awaited, uses_network } =
            monitor.poll(&queue.log, watch, log_start);
        queue.tickets.serve_after(ended);
        monitor.serve(queue.tickets.served());
        let (number, call) = running.unwrap_or((ended, Fingerprint::default()));
        let id = CallId { collective: operation(&call), number };
        let awaited = awaited.map_err(|fault| id.fail(&self.context, &fault))?;
        if running.is_some() {
            queue.log_poll(watch, before, Some(awaited.map_or(Awaited::Device, Awaited::Peer)));
        }
        let is_launched = ended < monitor.last_launched();
        Ok(Activity { is_running: running.is_some(), is_launched, uses_network })
    }

    /// A kernel cannot wake a thread. So the proxy stays awake during a call over the network, and looks
    /// often while one may begin, which is whenever the work before it on the stream ends.
    fn pace(&mut self, queues: &[Activity], has_moved: bool, watch: &mut Watch) {
        let over_network = || queues.iter().filter(|queue| queue.uses_network);
        if over_network().any(|queue| queue.is_running) {
            let now = *self.last_transfer.insert(Instant::now());
            self.last_moved.take_if(|_| has_moved);
            let is_stalled = now - *self.last_moved.get_or_insert(now) >= STALLED_AFTER;
            if !is_stalled && self.context.has_spare_cpu() {
                watch.stay_awake();
            }
        } else {
            self.last_moved = None;
        }
        let is_recent = |last: Instant| last.elapsed() < REPLAY_EXPECTED_FOR;
        if over_network().any(|queue| queue.is_launched)
            || self.last_transfer.is_some_and(is_recent)
        {
            watch.nap();
        }
    }

    /// A lost device ends no launch.
    fn give_up_if_lost(&self, launches: &KernelLaunches, watch: &Watch) {
        let Some(error) = self.context.device_loss(watch) else { return };
        self.context.abort_launches(&self.context.lose_device("a call", &error));
        let mut state = lock(&launches.state);
        let lost = state.is_released.then(|| std::mem::take(&mut state.once));
        drop((state, lost));
    }
}

impl Task for Proxy {
    fn context(&self) -> &RankContext {
        &self.context
    }

    fn name(&self) -> &'static str {
        "on the device"
    }

    fn poll(&mut self, watch: &mut Watch) -> Poll<Result<()>> {
        let (context, before) = (&*self.context, watch.progress());
        let Some(launches) = KernelLaunches::of(context) else { return Poll::Ready(Ok(())) };
        // First, so that the monitors then see all that these launches did.
        let mut state = lock(&launches.state);
        let over = state.retire(watch.is_armed());
        let (mut is_busy, has_failed) = (!state.once.is_empty(), state.failure.is_some());
        let (has_graphs, is_attended) = (!state.graphs.is_empty(), state.blocked_callers > 0);
        let was_last = !is_busy && !has_graphs;
        self.queues.extend_from_slice(&state.queues[self.queues.len()..]);
        drop(state);
        drop(over);

        // A launch may be seen to end just before its last call is.
        let (mut is_in_call, mut activities) = (false, Vec::new());
        if !has_failed {
            let followed = self.queues.iter().map(|&(kind, peer)| self.follow(kind, peer, watch));
            let checked = followed.collect::<Result<Vec<_>>>().and_then(|followed| {
                is_in_call = followed.iter().any(|queue| queue.is_running || queue.is_launched);
                activities = followed;
                is_busy |= is_in_call;
                // An idle graph has lost no call, so the program's other communicators are not held up.
                if is_busy { context.status() } else { context.status_between_calls() }
            });
            checked.unwrap_or_else(|error| context.abort_launches(&error));
        }
        let mut state = lock(&launches.state);
        launches.settle(context, &mut state);
        let is_released = state.is_released;
        is_busy |= state.hold.is_some();
        drop(state);
        // A replay gives no warning, and a free would keep this process's other ranks from joining it.
        // The backend keeps frees from eager launches itself.
        let holds_frees = (is_busy && (has_graphs || has_failed))
            || (launches.shares_process && has_graphs && !has_failed);
        self.free_guard =
            holds_frees.then(|| self.free_guard.take().unwrap_or_else(FreeGuard::new));
        if is_busy && !is_attended && watch.progress() == before {
            self.give_up_if_lost(launches, watch);
        }
        if is_busy || !is_released {
            watch.poll_on_timer();
        }
        let mut state = lock(&launches.state);
        state.has_proxy =
            is_in_call || !(was_last && state.once.is_empty() && state.graphs.is_empty());
        if !state.has_proxy {
            return Poll::Ready(Ok(()));
        }
        drop(state);
        self.pace(&activities, watch.progress() != before, watch);
        Poll::Pending
    }
}
