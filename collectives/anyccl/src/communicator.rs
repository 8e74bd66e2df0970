use std::fmt;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::Duration;

use anyccl_control::{Endpoint, Failure};
use anyccl_exec::log::Level;
use anyccl_exec::select::{Choice, Facts};
use anyccl_exec::stream::{Observer, StreamId};
use anyccl_exec::{Options, Progress, RankContext, Spin, drive, log, reporter};
use anyccl_os::Local;

use crate::config::{Settings, checked_timeout};
use crate::device::Equipment;
use crate::matching::Matcher;
use crate::recorder::TraceRecorder;
use crate::selector::selector_for;
use crate::vendor::VendorRuntime;
use crate::window::WindowRuntime;
use crate::{
    Algorithm, Collective, Config, DataType, Device, Error, ReduceOp, Result, Runner, Transport,
};

/// One rank's membership of a set of ranks that communicate.
///
/// Any thread may use it. Dropping it is local and returns at once; calls that have been
/// [started](Self::start) or [enqueued](Self::enqueue) still run to their end.
///
/// ```
/// use anyccl::{Config, ReduceOp};
///
/// // Four ranks as threads of one process.
/// std::thread::scope(|threads| {
///     for comm in Config::new().connect_all(4).unwrap() {
///         threads.spawn(move || {
///             let mut total = [comm.rank() as i32];
///             comm.all_reduce(&mut total, ReduceOp::Sum).unwrap();
///             assert_eq!(total, [6]);
///         });
///     }
/// });
/// ```
pub struct Communicator {
    pub(crate) progress: Local<Progress>,
    pub(crate) matcher: Local<Matcher>,
    /// Made with the first window.
    pub(crate) windows: Local<Mutex<Option<Arc<WindowRuntime>>>>,
    /// How many windows the ranks have set out to create.
    pub(crate) window_count: AtomicU32,
    /// Only if calls are handed to a vendor's library.
    pub(crate) vendor: Local<Option<Box<VendorRuntime>>>,
    pub(crate) context: Arc<RankContext>,
    device: Device,
    pub(crate) settings: Box<Settings>,
    parent_ranks: Vec<usize>,
}

impl Communicator {
    /// Joins the ranks that the launcher started, with every setting from the environment.
    /// [`Config`] has the other ways.
    pub fn from_env() -> Result<Self> {
        Config::new().connect()
    }

    pub(crate) fn new(endpoint: Endpoint, equipment: Equipment, settings: &Settings) -> Self {
        let (Equipment { device, resources }, selector) =
            (equipment, selector_for(&endpoint, settings));
        let recorder = |folder| Box::new(TraceRecorder::new(folder, &endpoint, settings)) as _;
        let options = Options {
            single_copy: settings.single_copy,
            prefers_kernel: (settings.runner != Runner::Auto)
                .then_some(settings.runner == Runner::Kernel),
            release_on_failure: settings.release_on_failure,
            recorder: settings.trace.as_deref().map(recorder),
        };
        endpoint.take_warnings().iter().for_each(|it| log::emit(Level::Warn, format_args!("{it}")));
        endpoint.watch(reporter(crate::window::describe));
        let context = anyccl_exec::open(endpoint, resources, selector, options);
        let job_rank = Some(context.endpoint.job_ranks()[context.rank]);
        let settings = Box::new(Settings { job_rank, ..settings.clone() });
        let parent_ranks = (0..context.size).collect();
        let progress = Local::new(Progress::on_node(device.node));
        let windows = Local::new(Mutex::default());
        let (matcher, window_count) = (Local::new(Matcher::default()), AtomicU32::new(0));
        let comm = Self {
            progress,
            matcher,
            windows,
            window_count,
            vendor: Local::new(None),
            context,
            device,
            settings,
            parent_ranks,
        };
        log::emit(Level::Info, format_args!("joined: {comm:?}"));
        comm
    }

    pub(crate) fn made_of(mut self, parent: &Self, parent_ranks: Vec<usize>) -> Self {
        if self.context.is_cpu && parent.context.is_cpu {
            self.progress = Local::new(Progress::sharing_with(&parent.progress));
        }
        self.parent_ranks = parent_ranks;
        self
    }

    /// This rank's number, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.context.rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.context.size
    }

    /// What each rank's number was in the communicator that this one was [shrunk](Self::shrink) or
    /// [split](Self::split) from. With no parent, each rank has its own number.
    pub fn parent_ranks(&self) -> &[usize] {
        &self.parent_ranks
    }

    /// This rank's device.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The name of the backend that `rank` uses, or `None` if there is no such rank.
    pub fn backend_of(&self, rank: usize) -> Option<&str> {
        (rank < self.size()).then(|| self.context.endpoint.backend_of(rank as u32))
    }

    /// What carries data to `peer`, or `None` if there is no such rank.
    pub fn transport_to(&self, peer: usize) -> Option<Transport> {
        (peer < self.size()).then(|| self.context.endpoint.transport_to(peer as u32))
    }

    /// Whether data goes between this rank's device memory and `peer`'s without crossing the host.
    pub fn is_direct_to(&self, peer: usize) -> bool {
        peer < self.size() && self.context.endpoint.is_direct_to(peer as u32)
    }

    /// Whether every reduction is one fold in rank order.
    pub fn is_deterministic(&self) -> bool {
        self.settings.deterministic
    }

    /// What a [tuning table](Config::tuning) must have been made for, to serve this communicator.
    #[doc(hidden)]
    pub fn job_shape(&self) -> &anyccl_plan::JobShape {
        &self.context.selector.job
    }

    /// The built-in algorithm for a call whose larger buffer has `bytes` bytes, and that
    /// [asks for](crate::Call::algorithm) `requested`, unless [a plan](Self::plan_for) fits it.
    /// An average of integers keeps to those that [take one fold](Algorithm::folds_in_rank_order), and a
    /// [compressed](Config::compress) call may run another.
    pub fn algorithm_for(
        &self,
        collective: Collective,
        bytes: usize,
        requested: Option<Algorithm>,
    ) -> Algorithm {
        self.context.selector.table.choose(collective, bytes, requested)
    }

    /// The name of the [plan](crate::plan) that such a call runs, if it asks for no algorithm and one fits.
    /// No plan serves an average of integers, and one of floats needs [`can_average`](crate::plan::Report::can_average).
    pub fn plan_for(
        &self,
        collective: Collective,
        bytes: usize,
        data_type: DataType,
        root: usize,
    ) -> Option<&str> {
        let (selector, root) = (&self.context.selector, root.try_into().ok()?);
        let op = ReduceOp::Sum;
        match selector.choose(Facts { collective, data_type, op, bytes, root, asked: None }) {
            Choice::Plan(position) => Some(&selector.plan(position).label),
            Choice::BuiltIn(_) => None,
        }
    }

    /// The name of the plan or the built-in that such a call runs with this operator.
    #[doc(hidden)]
    pub fn choice_for(
        &self,
        collective: Collective,
        bytes: usize,
        (data_type, op): (DataType, ReduceOp),
        root: u32,
    ) -> &str {
        let selector = &self.context.selector;
        match selector.choose(Facts { collective, data_type, op, bytes, root, asked: None }) {
            Choice::Plan(position) => &selector.plan(position).label,
            Choice::BuiltIn(algorithm) => crate::Keyword::name(algorithm),
        }
    }

    /// The most that [compression](crate::Config::compress) adds to the error of such a call, as a share of the
    /// sum of each rank's largest nearby input. It is 0 for a call that is not compressed.
    #[doc(hidden)]
    pub fn compression_error(
        &self,
        collective: Collective,
        bytes: usize,
        (data_type, op): (DataType, ReduceOp),
        root: u32,
    ) -> f64 {
        let selector = &self.context.selector;
        let facts = Facts { collective, data_type, op, bytes, root, asked: None };
        let is_built_in = matches!(selector.choose(facts), Choice::BuiltIn(_));
        let each = selector
            .quantization(facts)
            .filter(|_| is_built_in)
            .map_or(0.0, |it| it.relative_error());
        (1.0 + each).powi(selector.topology.most_quantizations() as i32) - 1.0
    }

    /// The error that has failed the communicator, if one has. Just after a failure it waits
    /// while the ranks are asked where they were and are told the cause.
    ///
    /// A rank with no call in progress also learns here that a peer has died. That alone fails
    /// nothing: calls that need no more from that peer still succeed.
    ///
    /// A GPU's stream stays behind a failed call until the program has had the error, from here or
    /// from any call or wait. See [`Config::release_on_failure`].
    pub fn status(&self) -> Result<()> {
        Error::check_not_forked(self.context.origin)?;
        self.failure().map(Error::from_failure).map_or(Ok(()), Err)
    }

    /// Waits until the calls that have been made so far have ended, on whatever streams, or until the
    /// communicator has failed. It does not wait for the replays of a graph.
    pub fn synchronize(&self) -> Result<()> {
        self.context.status_for_program()?;
        self.await_calls(|_| self.context.status_for_program())
    }

    /// The same wait, for a program that is about to give the communicator up. A failure is an error
    /// only if a call has failed and the program has yet to be told.
    pub fn drain(&self) -> Result<()> {
        if self.context.origin.is_inherited() {
            return Ok(());
        }
        let acknowledgement = &self.context.acknowledgement;
        self.await_calls(|have_ended| {
            let is_news = !acknowledgement.is_given() && (acknowledgement.is_due() || !have_ended);
            if is_news { self.context.status_for_program() } else { Ok(()) }
        })
    }

    /// Polls the calls that were left to the library, for a caller that is about to wait for some of them.
    /// It returns when `is_done`, or when they stand still.
    #[doc(hidden)]
    pub fn help_until(&self, is_done: impl FnMut() -> bool) {
        if let Some(engine) =
            self.progress.started().filter(|_| !self.context.origin.is_inherited())
        {
            engine.help_until(Spin::Never, is_done);
        }
    }

    /// `conclude` learns whether they have all ended.
    fn await_calls(&self, conclude: impl FnOnce(bool) -> Result<()>) -> Result<()> {
        let have_ended = self.context.have_calls_ended();
        let is_over = || have_ended() || self.context.endpoint.has_failed();
        Observer::new([&self.context], StreamId::new(&*self.context.device, None)).wait(|| {
            self.progress.catch_up(&self.context);
            self.help_until(is_over);
            drive(Spin::Never, None, |watch| {
                watch.poll_on_timer();
                if is_over() { Poll::Ready(()) } else { Poll::Pending }
            });
            conclude(have_ended())
        })
    }

    /// The ranks that [the error](Self::status) blames, in order. There are none if there is no
    /// error, or if it is this rank's own.
    pub fn guilty_ranks(&self) -> Vec<usize> {
        if self.context.origin.is_inherited() {
            return Vec::new();
        }
        let guilty = self.failure().map(|failure| failure.guilty);
        guilty.into_iter().flatten().map(|rank| rank as usize).collect()
    }

    fn failure(&self) -> Option<Failure> {
        // A call that is still to begin on a stream may need nothing more from a dead peer.
        let (context, endpoint) = (&self.context, &self.context.endpoint);
        let may_tell =
            endpoint.has_failed() || (endpoint.needs_attention() && context.have_calls_ended()());
        may_tell.then(|| endpoint.status()).flatten().inspect(|_| context.acknowledge())
    }

    /// The flight recorder, for people to read: after a failure, a table of where every rank was;
    /// and at any time, this rank's last calls.
    pub fn report(&self) -> String {
        if let Err(error) = Error::check_not_forked(self.context.origin) {
            return error.to_string();
        }
        let table = self.failure().map(|failure| failure.table).unwrap_or_default();
        let (rank, history) = (self.rank(), self.context.endpoint.history());
        format!("{table}the last calls here, at {rank} of {}:\n{history}", self.size())
    }

    /// How long a call may wait with nothing moving.
    pub fn timeout(&self) -> Duration {
        self.context.endpoint.timeout()
    }

    /// Changes that, for calls that are waiting too. A shorter one holds once every rank has set it.
    /// Splits and shrinks keep the one of the [`Config`].
    pub fn set_timeout(&self, timeout: Duration) -> Result<()> {
        Error::check_not_forked(self.context.origin)?;
        checked_timeout(timeout).map(|timeout| self.context.endpoint.set_timeout(timeout))
    }

    /// Whether a failed call holds a GPU's stream. Unlike the status, it lets no stream go on.
    #[doc(hidden)]
    pub fn held_failure(&self) -> Option<Error> {
        let is_held = self.context.acknowledgement.is_due() && !self.context.releases_streams();
        is_held.then(|| self.context.status().err()).flatten()
    }

    /// Fails the communicator on this rank. Calls in progress, on any thread, end with
    /// [`Error::Aborted`], and peers that wait for this rank get an error.
    pub fn abort(&self) {
        self.context.abort();
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if self.context.origin.is_inherited() {
            // Whatever it holds is the parent's.
            std::mem::forget(self.context.clone());
        } else {
            self.progress.catch_up(&self.context);
            self.progress.close(self.context.may_run_launches());
        }
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Communicator")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .field("backend", &self.device().info().backend)
            .field("device", &self.device().info().index)
            .finish_non_exhaustive()
    }
}
