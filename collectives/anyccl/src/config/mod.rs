//! Settings, from code and from the environment.
//!
//! A [`Config`] only holds what the program has set. `detect` and `settings` fill in the rest, and
//! `join` acts on the result.

mod detect;
mod environment;
mod files;
mod launcher;
pub(crate) mod plans;
mod rendezvous;
mod settings;
mod tuning;
pub(crate) mod vendor;
mod world;

use std::ffi::OsString;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyccl_hal::plugin::SearchPath;
use anyccl_hal::{Backend, Compression};

pub(crate) use environment::Environment;
pub(crate) use launcher::Launcher;
use plans::Wish;
pub use rendezvous::{Rendezvous, UniqueId};
pub(crate) use settings::{Settings, checked_timeout};
pub use world::World;

use crate::plan::Schedule;
use crate::{Algorithm, Encryption, Result, Transport};

anyccl_hal::keywords! {
    /// What runs the stream-ordered calls of a rank whose device has the executor kernel.
    #[non_exhaustive]
    pub enum Runner ("runner") {
        /// The kernel, unless a rank in another process shares the device.
        Auto = "auto",
        /// The kernel even then.
        Kernel = "kernel",
        /// The driver's copies and waits, paced by the CPU. No call can be captured into a graph.
        Commands = "commands",
    }
}

/// How to create a [`Communicator`](crate::Communicator).
///
/// What is set here beats the environment variable that each method names.
///
/// ```
/// use std::time::Duration;
/// use anyccl::{Config, Transport};
///
/// let config = Config::new().transport(Transport::Tcp).timeout(Duration::from_secs(30));
/// let ranks = config.connect_all(2)?;
/// assert_eq!(ranks[1].transport_to(0), Some(Transport::Tcp));
/// # Ok::<(), anyccl::Error>(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Config {
    pub(crate) world: Option<World>,
    pub(crate) rendezvous: Option<Rendezvous>,
    backend: Option<String>,
    extra_backends: Vec<Arc<dyn Backend>>,
    plugin_path: Option<OsString>,
    device: Option<usize>,
    local_rank: Option<usize>,
    transport: Option<Transport>,
    extra_transports: Vec<Arc<dyn anyccl_transport::Transport>>,
    rdma: Option<bool>,
    encryption: Option<Encryption>,
    interfaces: Option<String>,
    host_id: Option<String>,
    secret: Option<Vec<u8>>,
    timeout: Option<Duration>,
    deterministic: Option<bool>,
    compress: Option<Compression>,
    algorithm: Option<Wish>,
    plans: Vec<Schedule>,
    algorithm_path: Option<OsString>,
    tuning: Option<OsString>,
    slice_bytes: Option<usize>,
    single_copy: Option<bool>,
    peer_access: Option<bool>,
    runner: Option<Runner>,
    release_on_failure: Option<bool>,
    vendor_library: Option<OsString>,
    trace: Option<PathBuf>,
    job_rank: Option<usize>,
    is_subgroup: bool,
    pub(crate) shrink_minority: bool,
}

impl Config {
    /// A configuration that takes everything from the environment.
    pub fn new() -> Self {
        Self::default()
    }

    /// This rank's number and the number of ranks (see [`World::from_env`]).
    pub fn rank(self, rank: usize, size: usize) -> Self {
        Self { world: Some(World { rank, size }), ..self }
    }

    /// Where the ranks meet (`ANYCCL_RENDEZVOUS`).
    pub fn rendezvous(self, rendezvous: impl Into<Rendezvous>) -> Self {
        Self { rendezvous: Some(rendezvous.into()), ..self }
    }

    /// The backend's name, a plug-in's name or path, or `auto` (`ANYCCL_BACKEND`).
    pub fn backend(self, name: impl Into<String>) -> Self {
        Self { backend: Some(name.into()), ..self }
    }

    /// Offers a backend of the application's own, ahead of those that are built in.
    pub fn add_backend(mut self, backend: Arc<dyn Backend>) -> Self {
        self.extra_backends.push(backend);
        self
    }

    /// Absolute folders to search for plug-ins, separated by colons (`ANYCCL_PLUGIN_PATH`).
    pub fn plugin_path(self, folders: impl Into<OsString>) -> Self {
        Self { plugin_path: Some(folders.into()), ..self }
    }

    /// Where a plug-in's name is looked up, with the environment as it is.
    #[doc(hidden)]
    pub fn plugin_search(&self) -> Result<SearchPath> {
        self.plugin_search_in(&Environment::of_process())
    }

    /// The device's index in its backend (`ANYCCL_DEVICE`).
    pub fn device(self, index: usize) -> Self {
        Self { device: Some(index), ..self }
    }

    /// This rank's number among those on its host, by which devices are dealt (`LOCAL_RANK`).
    pub fn local_rank(self, rank: usize) -> Self {
        Self { local_rank: Some(rank), ..self }
    }

    /// What carries data between ranks (`ANYCCL_TRANSPORT`). All ranks must agree.
    pub fn transport(self, transport: Transport) -> Self {
        Self { transport: Some(transport), ..self }
    }

    /// A transport that links try before the built-in ones. All ranks must add the same.
    #[doc(hidden)]
    pub fn add_transport(mut self, transport: Arc<dyn anyccl_transport::Transport>) -> Self {
        self.extra_transports.push(transport);
        self
    }

    /// Whether [`Transport::Auto`] may use libfabric between hosts (`ANYCCL_RDMA`). If any rank says
    /// no, all use TCP there.
    pub fn rdma(self, rdma: bool) -> Self {
        Self { rdma: Some(rdma), ..self }
    }

    /// Which TCP connections are encrypted (`ANYCCL_ENCRYPT`). All ranks must agree.
    pub fn encrypt(self, encryption: Encryption) -> Self {
        Self { encryption: Some(encryption), ..self }
    }

    /// How the names of the network interfaces to use start, separated by commas, best first
    /// (`ANYCCL_IFNAME`). A `^` before the list excludes them, and an `=` makes them whole names.
    pub fn interfaces(self, names: impl Into<String>) -> Self {
        Self { interfaces: Some(names.into()), ..self }
    }

    /// Ranks with different labels count as being on different hosts (`ANYCCL_HOST_ID`).
    pub fn host_id(self, label: impl Into<String>) -> Self {
        Self { host_id: Some(label.into()), ..self }
    }

    /// What a rank must know in order to join by address, file or store (`ANYCCL_SECRET`). With
    /// none, ranks that meet by address use the key in `~/.anyccl_secret`, which is made on first use.
    pub fn secret(self, secret: impl Into<Vec<u8>>) -> Self {
        Self { secret: Some(secret.into()), ..self }
    }

    /// How long start-up or a call may go without progress (`ANYCCL_TIMEOUT`).
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Whether each element is one fold in rank order, so that its bits depend on nothing but the
    /// inputs (`ANYCCL_DETERMINISTIC`). All ranks must agree.
    pub fn deterministic(self, deterministic: bool) -> Self {
        Self { deterministic: Some(deterministic), ..self }
    }

    /// How large sums and averages of floats cross between hosts, and between vendors
    /// (`ANYCCL_COMPRESS`). All ranks must agree, and it is refused in deterministic mode.
    pub fn compress(self, compression: Compression) -> Self {
        Self { compress: Some(compression), ..self }
    }

    /// An algorithm for every operation that it serves, or `None` to choose by size
    /// (`ANYCCL_ALGO`). All ranks must agree.
    pub fn algorithm(self, algorithm: impl Into<Option<Algorithm>>) -> Self {
        Self { algorithm: Some(algorithm.into().map_or(Wish::Auto, Wish::BuiltIn)), ..self }
    }

    /// The same by name, which may also be `auto` or a plan's. A plan that is forced serves every size,
    /// and serves floats however its ranks fold.
    pub fn algorithm_named(self, name: impl Into<String>) -> Self {
        Self { algorithm: Some(Wish::Named(name.into())), ..self }
    }

    /// Offers an algorithm of your own, ahead of those in files. It is proved before the ranks meet, and
    /// chosen for the calls that it fits. All ranks must agree.
    pub fn add_plan(mut self, plan: Schedule) -> Self {
        self.plans.push(plan);
        self
    }

    /// MSCCL files, and folders of them, separated by colons (`ANYCCL_ALGO_PATH`). Each is a plan, as
    /// for [`add_plan`](Self::add_plan).
    pub fn algorithm_path(self, files: impl Into<OsString>) -> Self {
        Self { algorithm_path: Some(files.into()), ..self }
    }

    /// Loads and proves the plans, and looks the algorithm's name up, without joining anything.
    pub fn check_plans(&self) -> Result<()> {
        self.algorithms_in(&Environment::of_process()).map(drop)
    }

    /// Tables from `anyccl tune`, separated by colons (`ANYCCL_TUNING`). A communicator takes the first
    /// for its number of ranks, hosts and transport. If none is, joining fails, unless it is a
    /// [subgroup](Self::subgroup). All ranks must agree.
    pub fn tuning(self, files: impl Into<OsString>) -> Self {
        Self { tuning: Some(files.into()), ..self }
    }

    /// The most that one message carries: a power of two from 128 KiB to 8 MiB
    /// (`ANYCCL_SLICE_BYTES`). All ranks must agree.
    pub fn slice_bytes(self, bytes: usize) -> Self {
        Self { slice_bytes: Some(bytes), ..self }
    }

    /// Whether the CPU ranks of a host read large all-gathers and all-to-alls straight from each other's
    /// buffers, where the kernel allows it (`ANYCCL_SINGLE_COPY`). Unset, timings decide. Ranks may differ.
    pub fn single_copy(self, single_copy: bool) -> Self {
        Self { single_copy: Some(single_copy), ..self }
    }

    /// Whether payloads may go straight between this rank's device and other ranks' devices
    /// (`ANYCCL_PEER_ACCESS`). If not, they go through host memory. Ranks may differ.
    pub fn peer_access(self, peer_access: bool) -> Self {
        Self { peer_access: Some(peer_access), ..self }
    }

    /// What runs stream-ordered calls on a CUDA device (`ANYCCL_RUNNER`). Ranks may differ.
    pub fn runner(self, runner: Runner) -> Self {
        Self { runner: Some(runner), ..self }
    }

    /// Declares that the program asks for the [status](crate::Communicator::status) after each wait
    /// through its GPU vendor's API, so that a stream goes on at once behind a failed call
    /// (`ANYCCL_RELEASE_ON_FAILURE`). Ranks may differ.
    ///
    /// Otherwise the stream stays there until the program has had the error. If that takes ten
    /// seconds, the device is failed, or where that cannot be done, the process is ended.
    pub fn release_on_failure(self, release: bool) -> Self {
        Self { release_on_failure: Some(release), ..self }
    }

    /// `off`, `auto`, or the path of a library such as NCCL, which then runs its vendor's part of some
    /// calls, with its own rounding (`ANYCCL_VENDOR_LIBRARY`). All ranks must agree, but not on the path.
    pub fn vendor_library(self, library: impl Into<OsString>) -> Self {
        Self { vendor_library: Some(library.into()), ..self }
    }

    /// A folder to record this rank's calls into (`ANYCCL_TRACE`).
    pub fn trace(self, folder: impl Into<PathBuf>) -> Self {
        Self { trace: Some(folder.into()), ..self }
    }

    /// What errors and traces call this rank, in a communicator that has only some of a job's. A split's ranks keep
    /// their numbers, and others have their launcher's.
    pub fn job_rank(self, rank: usize) -> Self {
        Self { job_rank: Some(rank), ..self }
    }

    /// Says that the communicator has only some of a job's ranks, so that the job's
    /// [tuning table](Self::tuning) need not fit it. That is known anyway of a split, of a shrunk
    /// communicator, and of one with fewer ranks than the launcher started.
    pub fn subgroup(self, is_subgroup: bool) -> Self {
        Self { is_subgroup, ..self }
    }

    /// Lets a [shrink](crate::Communicator::shrink_with) go on without a majority, if all its members
    /// say so. Both sides of a broken network may then go on. It holds for that one shrink.
    pub fn shrink_minority(self, shrink_minority: bool) -> Self {
        Self { shrink_minority, ..self }
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The secret stays out of logs.
        f.debug_struct("Config")
            .field("world", &self.world)
            .field("rendezvous", &self.rendezvous)
            .field("backend", &self.backend)
            .field("plugin_path", &self.plugin_path)
            .field("device", &self.device)
            .field("local_rank", &self.local_rank)
            .field("transport", &self.transport)
            .field("rdma", &self.rdma)
            .field("encryption", &self.encryption)
            .field("interfaces", &self.interfaces)
            .field("host_id", &self.host_id)
            .field("timeout", &self.timeout)
            .field("deterministic", &self.deterministic)
            .field("compress", &self.compress)
            .field("algorithm", &self.algorithm)
            .field("algorithm_path", &self.algorithm_path)
            .field("tuning", &self.tuning)
            .field("trace", &self.trace)
            .field("runner", &self.runner)
            .field("release_on_failure", &self.release_on_failure)
            .field("vendor_library", &self.vendor_library)
            .field("slice_bytes", &self.slice_bytes)
            .field("single_copy", &self.single_copy)
            .field("peer_access", &self.peer_access)
            .finish_non_exhaustive()
    }
}
