//! What the calls of one rank of a communicator share.

use std::any::Any;
use std::fmt::Display;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use anyccl_control::{Endpoint, Failure, FailureKind, QueueId, Suspicion};
use anyccl_hal::{Device, HostKernels};
use anyccl_os::{Backoff, Origin, numa};
use anyccl_plan::Collective;
use anyccl_transport::Watch;

use crate::call::Call;
use crate::device::registered::RegisteredBuffers;
use crate::stream::Acknowledgement;
use crate::{Error, OpQueue, PeerPiece, Resources, Result, Selector, Spin};

/// It is the process's, since a split sees only some of the ranks that share its CPUs.
static LACKS_SPARE_CPU: AtomicBool = AtomicBool::new(false);

/// The settings that concern executors.
pub struct Options {
    /// Whether peers read ordinary buffers where they can. Unset, timings decide.
    pub single_copy: Option<bool>,
    /// Whether the kernel executor takes every call that it can, or none. Unset, it decides.
    pub prefers_kernel: Option<bool>,
    /// Whether streams go on behind failed calls before the program knows.
    pub release_on_failure: bool,
    /// What writes the trace, if there is one.
    pub recorder: Option<Box<dyn Recorder>>,
}

/// Writes a trace of a rank's calls.
pub trait Recorder: Send + Sync {
    /// The call is in the trace until the result is dropped.
    fn begin(&self, call: &Call<'_>) -> Recording;
}

/// A call that is under way, for a [`Recorder`].
pub type Recording = Box<dyn Send>;

/// An executor's work on one rank that the device runs with no leave from a task. It must be told of
/// what a task would find out when it is polled. The defaults are for work that has a task beside it.
pub trait Launches: Any + Send + Sync {
    /// Begins no more calls, whose input may be wrong, until they are aborted.
    fn pause(&self);
    /// Fails the calls under way, and any later ones.
    fn abort(&self, context: &RankContext, error: &Error);
    /// Lets the streams of aborted calls go on, if they now may.
    fn release_streams(&self, _context: &RankContext) {}
    /// Gives a test of whether the calls so far have ended, apart from replays.
    fn have_ended(&self) -> Box<dyn Fn() -> bool> {
        Box::new(|| true)
    }
    /// Whether any call has yet to end, or may be replayed.
    fn may_run(&self) -> bool {
        false
    }
    /// Whether a stream is past a call whose task has yet to see that.
    fn has_unretired_call(&self) -> bool {
        false
    }
}

/// For a device that does not say.
pub const USUAL_HARDWARE_QUEUES: usize = 8;

/// With fewer for each rank, the library's two streams are likely to share one with the program's.
pub(crate) const ENOUGH_HARDWARE_QUEUES: usize = 4;

type PeerQueues = Box<[OnceLock<Box<OpQueue>>]>;

/// One rank of a communicator. Its calls keep it alive.
pub struct RankContext {
    /// Dropped first, so that peers hear of a failure before the queues' links close.
    pub endpoint: Endpoint,
    /// The rank's device.
    pub device: Arc<dyn Device>,
    /// Whether that is the CPU.
    pub is_cpu: bool,
    /// Whether every rank's is.
    pub(crate) are_all_cpus: bool,
    /// The rank's number.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// The process that made it.
    pub origin: Origin,
    /// How a blocking call begins to wait.
    pub spin: Spin,
    /// What chooses each call's algorithm.
    pub selector: Selector,
    /// Whether the program knows that the communicator has failed.
    pub acknowledgement: Arc<Acknowledgement>,
    pub(crate) options: Options,
    /// How much of a call's buffers stays in the last-level cache: this rank's share of it, less a
    /// quarter for rings and whatever else runs.
    pub(crate) cache_bytes: usize,
    /// How many ranks of this process are on its device, itself included. Counting them takes a pass over all.
    pub(crate) device_sharers: usize,
    /// How many streams a group may use for this rank. The ranks of a process on one device deadlock if
    /// they share a hardware queue, and each also has a stream for its blocking calls.
    pub(crate) most_streams: usize,
    /// Whether those ranks are known to be too many for a stream of the program's and one of ours each.
    pub(crate) lacks_queues: bool,
    /// Whether the library's streams cannot count on hardware queues of their own.
    pub has_few_queues: bool,
    /// They may borrow from `device`.
    kernels: &'static dyn HostKernels,
    pub(crate) resources: Arc<Resources>,
    pub(crate) registered: Arc<RegisteredBuffers>,
    pub(crate) launches: Vec<Box<dyn Launches>>,
    collectives: OpQueue,
    sends: PeerQueues,
    receives: PeerQueues,
}

impl RankContext {
    pub(crate) fn new(
        endpoint: Endpoint,
        resources: Arc<Resources>,
        selector: Selector,
        options: Options,
    ) -> Self {
        let (device, ranks) = (resources.device().clone(), endpoint.size());
        let (queues, sharers) = (device.hardware_queues(), endpoint.device_sharers());
        endpoint.is_crowded().then(Backoff::note_crowding);
        if endpoint.cpu_quota_per_rank().is_some_and(|cpus| cpus < 2) || numa::affinity().len() == 1
        {
            LACKS_SPARE_CPU.store(true, Relaxed);
        }
        let peer_queues = || (0..ranks).map(|_| OnceLock::new()).collect();
        // SAFETY: the device is shared, and so stays put for as long as it is kept here.
        let kernels = unsafe { &*Arc::as_ptr(&device) }.host_kernels();
        Self {
            is_cpu: kernels.is_some(),
            are_all_cpus: !(0..ranks).any(|rank| endpoint.has_device(rank)),
            rank: endpoint.rank() as usize,
            size: ranks as usize,
            origin: Origin::here(),
            spin: if endpoint.is_crowded() { Spin::Never } else { Spin::OnOne },
            selector,
            acknowledgement: Arc::default(),
            options,
            cache_bytes: anyccl_os::HostTopology::get().cache_share(endpoint.neighbours()) * 3 / 4,
            device_sharers: sharers,
            most_streams: (queues.unwrap_or(USUAL_HARDWARE_QUEUES) / sharers).max(2) - 1,
            lacks_queues: queues.is_some_and(|queues| sharers > (queues / 2).max(1)),
            has_few_queues: queues.is_some_and(|queues| queues / sharers < ENOUGH_HARDWARE_QUEUES),
            kernels: kernels.unwrap_or_else(anyccl_host::kernels),
            resources,
            registered: Arc::default(),
            launches: Vec::new(),
            collectives: OpQueue::new(&endpoint, QueueId::Collectives),
            sends: peer_queues(),
            receives: peer_queues(),
            endpoint,
            device,
        }
    }

    #[inline]
    pub(crate) fn kernels(&self) -> &dyn HostKernels {
        self.kernels
    }

    /// The queue of a checked call.
    #[inline]
    pub fn queue(&self, collective: Collective, peer: usize) -> &OpQueue {
        let (queues, id): (_, fn(u32) -> QueueId) = match collective {
            Collective::Send => (&self.sends, QueueId::Sends),
            Collective::Recv => (&self.receives, QueueId::Receives),
            _ => return &self.collectives,
        };
        queues[peer].get_or_init(|| Box::new(OpQueue::new(&self.endpoint, id(peer as u32))))
    }

    /// Puts a call in the trace, if there is one.
    #[inline(always)]
    pub fn record(&self, call: &Call<'_>) -> Option<Recording> {
        let recorder = self.options.recorder.as_ref()?;
        call.stands_for.is_none().then(|| recorder.begin(call))
    }

    /// How many collective calls have been made.
    pub fn collective_calls(&self) -> u64 {
        self.collectives.tickets.issued().max(self.collectives.tickets.served())
    }

    /// Gives a test of whether the calls that have been made so far have ended, apart from replays.
    pub fn have_calls_ended(&self) -> impl Fn() -> bool {
        let others = self.sends.iter().chain(&self.receives).filter_map(|queue| queue.get());
        let all = others.map(|queue| &queue.tickets).chain([&self.collectives.tickets]);
        let marks: Vec<_> = all.map(|tickets| (tickets, tickets.issued())).collect();
        let launches: Vec<_> = self.launches.iter().map(|it| it.have_ended()).collect();
        move || {
            marks.iter().all(|(tickets, issued)| tickets.served() >= *issued)
                && launches.iter().all(|have_ended| have_ended())
        }
    }

    /// Whether one of the library's threads can keep a CPU busy, beside the rank's own.
    pub(crate) fn has_spare_cpu(&self) -> bool {
        !LACKS_SPARE_CPU.load(Relaxed)
    }

    /// Whether the device may yet run a call by itself.
    pub fn may_run_launches(&self) -> bool {
        self.launches.iter().any(|launches| launches.may_run())
    }

    /// Takes in that the program makes a call, and refuses it after a failure.
    #[inline(always)]
    pub fn admit(&self, sends_to: impl Fn(usize) -> bool, call: impl Display) -> Result<()> {
        Error::check_not_forked(self.origin)?;
        if !self.endpoint.needs_attention() {
            return Ok(());
        }
        let admitted = self.endpoint.admit(|peer| sends_to(peer as usize), call);
        admitted.map_err(Error::from_failure).inspect_err(|_| self.acknowledge())
    }

    /// The failure with which calls end.
    #[inline]
    pub fn status(&self) -> Result<()> {
        Error::check_not_forked(self.origin)?;
        if self.endpoint.has_failed() { self.failure() } else { Ok(()) }
    }

    #[cold]
    fn failure(&self) -> Result<()> {
        self.endpoint.failure_of_call().map(Error::from_failure).map_or(Ok(()), Err)
    }

    /// The status, for a caller that passes an error on to the program.
    #[inline]
    pub fn status_for_program(&self) -> Result<()> {
        self.status().inspect_err(|_| self.acknowledge())
    }

    pub(crate) fn status_between_calls(&self) -> Result<()> {
        let failure = self.endpoint.has_failed().then(|| self.endpoint.failure()).flatten();
        failure.map(Error::from_failure).map_or(Ok(()), Err)
    }

    /// Fails the communicator, and gives the first cause.
    #[cold]
    pub fn fail(&self, suspicion: impl Into<Suspicion>) -> Error {
        Error::from_failure(self.endpoint.fail(suspicion.into()))
    }

    /// Fails the communicator, since its device has in this call.
    #[cold]
    pub fn lose_device(&self, call: impl Display, error: &anyccl_hal::Error) -> Error {
        self.fail(device_failure(call, error))
    }

    /// Fails the communicator, since its later calls would wait for this one for good.
    #[cold]
    pub fn cut_short(&self, call: impl Display) -> Error {
        self.fail(FailureKind::System.because(format!("a call ({call}) was cut short by a panic")))
    }

    /// Fails the communicator on this rank, at the program's wish.
    pub fn abort(&self) {
        if !self.origin.is_inherited() {
            self.endpoint.abort();
            self.acknowledge();
        }
    }

    /// Fails the communicator with another's cause. From its return on, no call begins.
    pub fn inherit(&self, cause: &Failure) {
        self.endpoint.inherit(cause.clone());
        self.launches.iter().for_each(|launches| launches.pause());
    }

    #[cold]
    pub(crate) fn abort_launches(&self, error: &Error) {
        self.launches.iter().for_each(|launches| launches.abort(self, error));
    }

    pub(crate) fn release_launches(&self) {
        self.launches.iter().for_each(|launches| launches.release_streams(self));
    }

    /// The program has been told of a failure, so streams go on behind failed calls from now on.
    #[cold]
    pub fn acknowledge(&self) {
        if !self.origin.is_inherited() {
            self.acknowledgement.give();
            self.release_launches();
        }
    }

    /// For where the program gets an error that may be a mere refusal.
    #[cold]
    pub fn acknowledge_if_failed(&self) {
        if !self.origin.is_inherited() && self.endpoint.has_failed() {
            self.acknowledge();
        }
    }

    /// Whether streams go on behind its failed calls.
    pub fn releases_streams(&self) -> bool {
        self.options.release_on_failure || self.acknowledgement.is_given()
    }

    /// Why the device will run nothing more, if that is known. It is for rounds that wait for it.
    pub fn device_loss(&self, watch: &Watch) -> Option<anyccl_hal::Error> {
        (watch.is_armed() && !self.is_cpu).then(|| self.resources.loss()).flatten()
    }

    /// This rank's mapping of what a peer has registered under `id`, if it has one.
    pub fn registered_piece(&self, id: std::num::NonZeroU64) -> Option<Arc<PeerPiece>> {
        self.resources.peer_piece(id)
    }
}

pub(crate) fn device_failure(call: impl Display, error: &anyccl_hal::Error) -> Failure {
    FailureKind::System.because(format!("the device failed in {call}: {error}"))
}
