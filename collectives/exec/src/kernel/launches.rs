//! A rank's launches of the executor kernel, for as long as any can run.
//!
//! The kernel never gives up by itself. It waits until the abort word is raised, which happens once the
//! communicator has failed and the streams have been told. A [`Hold`] puts that off.

use std::any::Any;
use std::collections::VecDeque;
use std::ops::Deref;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, Once, OnceLock, mpsc};
use std::time::Duration;

use anyccl_control::CallLog;
use anyccl_hal::{self as hal, Device, RunHandle};
use anyccl_kernels::{ABORTED, HALTED, KERNEL_PLAN_FORMAT, MOST_TEAM_BLOCKS};
use anyccl_os::lock;
use anyccl_plan::Collective;

use crate::context::Launches;
use crate::device::Mapped;
use crate::device::blocks::{Place, SHARES, Series};
use crate::device::registered::Registered;
use crate::device_queue::{DeviceQueue, Monitor};
use crate::progress::SharedEnd;
use crate::stream::{Counters, Hold, OrderedStream, Predecessor, StreamId};
use crate::{Error, RankContext, Recording, Resources};

/// A launch, which may be several ranks'.
pub struct Run {
    device: Arc<dyn Device>,
    /// It is set once the driver has answered, and is `None` once the launch has ended for good.
    handle: OnceLock<Mutex<Option<RunHandle>>>,
    series: OnceLock<Arc<Series>>,
    _registered: Vec<Arc<Registered>>,
}

impl Run {
    /// One that is about to be launched.
    pub fn new(device: Arc<dyn Device>, registered: Vec<Arc<Registered>>) -> Self {
        Self { device, handle: OnceLock::new(), series: OnceLock::new(), _registered: registered }
    }

    /// With no handle, it has failed to launch. Only the first call counts.
    pub fn set_launched(&self, handle: Option<RunHandle>) {
        self.handle.get_or_init(|| Mutex::new(handle));
    }

    fn has_ended(&self) -> bool {
        let Some(mut handle) = self.handle.get().map(lock) else { return false };
        // SAFETY: it is this device's, and is forgotten once it is spent.
        handle.take_if(|&mut run| unsafe { self.device.retire_run(run) });
        handle.is_none()
    }
}

/// A rank's part in a launch.
pub struct Part {
    pub run: Arc<Run>,
    pub predecessors: Vec<Predecessor>,
    pub kind: Kind,
}

pub enum Kind {
    Once {
        streams: Vec<Arc<Counters>>,
        end: Option<Arc<SharedEnd>>,
        _recordings: Vec<Recording>,
    },
    /// With the streams that it was captured from, on which it is most likely replayed.
    InGraph(Vec<StreamId>),
}

impl Part {
    fn is_over(&self) -> bool {
        self.run.has_ended()
    }

    fn streams(&self) -> Vec<StreamId> {
        match &self.kind {
            Kind::Once { streams, .. } => streams.iter().filter_map(|stream| stream.id).collect(),
            Kind::InGraph(streams) => streams.clone(),
        }
    }

    fn fail_successors(&self, context: &RankContext, error: &Error) {
        self.predecessors.iter().for_each(|it| it.fail(context, error, &context.acknowledgement));
    }

    fn report(&self, context: &RankContext, error: &Error) {
        if let Kind::Once { streams, end, .. } = &self.kind {
            self.fail_successors(context, error);
            end.iter().for_each(|end| end.fail(error));
            streams.iter().for_each(|stream| stream.note_error(error, &context.acknowledgement));
        }
    }
}

/// What a rank keeps for the kernel executor, if its device has the kernel.
pub struct KernelLaunches {
    /// How many blocks the device holds at once.
    resident: u32,
    /// How many a launch may have while no other can run beside it.
    most_blocks: u32,
    /// Whether calls go to the kernel that need not.
    pub is_preferred: bool,
    /// Whether another rank of the communicator is in this process.
    pub shares_process: bool,
    /// `None` if the device cannot map it.
    abort_word: OnceLock<Option<Mapped<AtomicU32>>>,
    /// From the first blocking call that the kernel takes.
    pub blocking_stream: OnceLock<OrderedStream>,
    replays_stopped: Once,
    pub state: Mutex<State>,
}

/// A rank's launches, with the blocks that are set aside for its next.
#[derive(Clone)]
pub struct Share<'a> {
    launches: &'a KernelLaunches,
    /// How many blocks the launch may have.
    pub blocks: u32,
    series: Arc<Series>,
}

impl<'a> Share<'a> {
    /// For a launch that has the calls of so many ranks, each of which needs a block.
    pub fn new(launches: &'a KernelLaunches, place: Place, ranks: u32) -> Self {
        let (series, blocks) = Series::join(place, launches.resident, ranks, launches.most_blocks);
        Self { launches, blocks, series }
    }

    /// The same blocks, for another rank in the launch.
    pub fn with(&self, launches: &'a KernelLaunches) -> Self {
        Self { launches, ..self.clone() }
    }

    /// Takes on the launch, and says whether the caller must start a proxy.
    pub fn add(&self, context: &RankContext, part: Part) -> bool {
        part.run.series.get_or_init(|| self.series.clone());
        self.take_on(context, part)
    }
}

impl Deref for Share<'_> {
    type Target = KernelLaunches;

    fn deref(&self) -> &KernelLaunches {
        self.launches
    }
}

#[derive(Default)]
pub struct State {
    /// The queues that have monitors, by an operation of theirs and its peer.
    pub queues: Vec<(Collective, usize)>,
    pub once: VecDeque<Part>,
    pub graphs: VecDeque<Part>,
    pub has_proxy: bool,
    pub failure: Option<Error>,
    /// While a launch or a replay may be waiting for the abort word.
    pub hold: Option<Hold>,
    /// Whether that word is raised.
    pub is_released: bool,
    /// The threads that are in blocking calls on the kernel.
    pub blocked_callers: usize,
    /// Where such a call waits to begin, and how many have.
    pub spare_launch_log: Option<(Arc<CallLog>, u64)>,
}

impl KernelLaunches {
    pub fn new(RankContext { device, endpoint, options, .. }: &RankContext) -> Option<Self> {
        let may_use = options.prefers_kernel != Some(false);
        let resident = if may_use { device.kernel_blocks(KERNEL_PLAN_FORMAT) } else { 0 };
        (resident > 0).then(|| Self {
            resident,
            most_blocks: (resident / SHARES / endpoint.device_sharers() as u32)
                .clamp(1, MOST_TEAM_BLOCKS),
            // Processes take turns on a device, and a kernel that waits would waste its turn.
            is_preferred: options.prefers_kernel == Some(true)
                || !endpoint.shares_device_with_another_process(),
            shares_process: endpoint.shares_process(),
            abort_word: OnceLock::new(),
            blocking_stream: OnceLock::new(),
            replays_stopped: Once::new(),
            state: Mutex::default(),
        })
    }

    #[inline]
    pub fn of(context: &RankContext) -> Option<&Self> {
        context.launches.iter().find_map(|launches| (&**launches as &dyn Any).downcast_ref())
    }

    pub fn is_usable(&self, resources: &Resources) -> hal::Result<bool> {
        if self.abort_word.get().is_none() {
            let word = match resources.share() {
                Err(hal::Error::Unsupported(_)) => None,
                word => Some(word?),
            };
            // Under the lock, so that a release either finds it or is found.
            let state = lock(&self.state);
            self.abort_word.get_or_init(|| word);
            if state.is_released {
                self.raise(ABORTED);
            }
        }
        Ok(self.abort_word.get().is_some_and(Option::is_some))
    }

    /// The device's address for it, once the kernel is known to be usable.
    pub fn abort_word(&self) -> u64 {
        self.abort_word.get().and_then(Option::as_ref).map_or(0, Mapped::on_device)
    }

    /// The queue of such a call now has a monitor.
    pub fn follow(&self, collective: Collective, peer: usize) {
        lock(&self.state).queues.push((collective, peer));
    }

    fn take_on(&self, context: &RankContext, part: Part) -> bool {
        let mut state = lock(&self.state);
        state.failure.iter().for_each(|error| part.report(context, error));
        match part.kind {
            Kind::Once { .. } => state.once.push_back(part),
            Kind::InGraph(_) => state.graphs.push_back(part),
        }
        !std::mem::replace(&mut state.has_proxy, true)
    }

    /// Holds the kernels of a communicator that has failed, or aborts them if it may.
    pub fn settle(&self, context: &RankContext, state: &mut State) {
        let Some(error) = state.failure.as_ref().filter(|_| !state.is_released) else { return };
        let is_in_call = |&(kind, peer): &(Collective, usize)| {
            let monitor = context.queue(kind, peer).state::<DeviceQueue>().monitor.get();
            monitor.is_some_and(Monitor::has_unfinished_call)
        };
        let may_be_replaying = state.queues.iter().any(is_in_call);
        let graphs = state.graphs.iter().filter(|_| may_be_replaying);
        let mut waiting = state.once.iter().chain(graphs).filter(|it| !it.is_over()).peekable();
        // An idle stream has no deadline, and one that had all its messages ends with the right output.
        if waiting.peek().is_none() {
            state.hold = None;
        } else if state.hold.is_none() {
            let waiting = waiting.inspect(|part| part.fail_successors(context, error));
            let streams = Vec::from_iter(waiting.flat_map(Part::streams));
            state.hold = Hold::new(context, &context.device, &streams, error);
        }
        if context.releases_streams() || state.hold.as_mut().is_some_and(|it| it.is_over(context)) {
            (state.is_released, state.hold) = (true, None);
            self.raise(ABORTED);
        }
    }

    /// A replay that follows no failed call would not look at the abort word.
    fn stop_replays(&self, context: &RankContext) {
        let outdate = |&(kind, peer): &(Collective, usize)| {
            let (monitor, event) = context.queue(kind, peer).state::<DeviceQueue>().replayed()?;
            Some(monitor.outdate(event, u64::MAX))
        };
        let queues = Vec::from_iter(lock(&self.state).queues.iter().filter_map(outdate));
        if queues.is_empty() {
            return;
        }
        self.raise(HALTED);
        // An abort must return even while another thread blocks the driver, which then takes no replay either.
        let (resources, (done, wait)) = (context.resources.clone(), mpsc::channel());
        let work = move || _ = done.send(queues.iter().try_for_each(|outdate| outdate(&resources)));
        if anyccl_os::spawn("anyccl-replays", work).is_ok() {
            let _ = wait.recv_timeout(Duration::from_secs(1));
        }
    }

    fn raise(&self, flag: u32) {
        if let Some(Some(word)) = self.abort_word.get() {
            word.fetch_or(flag, Ordering::Release);
        }
    }
}

impl Launches for KernelLaunches {
    fn pause(&self) {
        self.raise(HALTED);
    }

    fn abort(&self, context: &RankContext, error: &Error) {
        let mut state = lock(&self.state);
        if state.failure.is_none() {
            let unfinished = state.once.iter().filter(|part| !part.is_over());
            unfinished.for_each(|part| part.report(context, error));
            state.failure = Some(error.clone());
        }
        self.settle(context, &mut state);
    }

    fn release_streams(&self, context: &RankContext) {
        self.settle(context, &mut lock(&self.state));
        if context.status_between_calls().is_err() {
            self.replays_stopped.call_once(|| self.stop_replays(context));
        }
    }

    fn have_ended(&self) -> Box<dyn Fn() -> bool> {
        let runs: Vec<_> = lock(&self.state).once.iter().map(|it| it.run.clone()).collect();
        Box::new(move || runs.iter().all(|run| run.has_ended()))
    }

    fn may_run(&self) -> bool {
        let state = lock(&self.state);
        !state.once.iter().chain(&state.graphs).all(Part::is_over)
    }
}

impl State {
    /// Launches mostly end in order, so only a `thorough` round looks past the first.
    pub fn retire(&mut self, thorough: bool) -> Vec<Part> {
        let mut over = Vec::new();
        for parts in [&mut self.once, &mut self.graphs] {
            while parts.front().is_some_and(Part::is_over) {
                over.extend(parts.pop_front());
            }
        }
        if thorough {
            let (ended, rest): (Vec<_>, Vec<_>) = self.once.drain(..).partition(Part::is_over);
            over.extend(ended);
            self.once.extend(rest);
            // There may be thousands, which last for long.
            self.graphs.rotate_left(self.graphs.len().min(1));
        }
        over
    }
}
