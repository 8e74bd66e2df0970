//! A rank's endpoint, and the thread that drives it while no call does.

use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard, Once, OnceLock};

use anyccl_fabric::{Card, Endpoint, Idle, Peer, Region, Wish, low_memory_limit};
use anyccl_os::{Worker, lock, spawn};
use rustix::event;
use rustix::event::{PollFd, PollFlags, Timespec};
use serde::{Deserialize, Serialize};

use super::memory::DeviceMemory;
use super::shared_endpoint::SharedEndpoint;
use crate::{Doorbell, RING_DEPTH, SlotSize};

/// How long after the last call the thread takes over, and how often it looks where a provider
/// cannot wake it.
const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };
/// Some providers' descriptors are always ready. After this many wake-ups for nothing, the thread ticks.
const MOST_FALSE_ALARMS: u32 = 64;

/// What a rank tells the others about its endpoint.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FabricAddress {
    /// The provider's name.
    pub provider: String,
    /// The address, in the provider's form.
    pub bytes: Vec<u8>,
    /// Whether it may come to keep payloads in device memory.
    pub may_use_device_memory: bool,
}

/// What a rank wants of libfabric.
pub struct FabricOptions<'a> {
    /// Whether the user has named it. A software provider will then do, and TCP will not.
    pub is_required: bool,
    /// How early an RDMA card comes in the order of preference, or why it may not be used.
    pub place_of: &'a dyn Fn(&Card) -> Result<usize, String>,
    /// A software provider gets the first of these that it can use.
    pub addresses: &'a [IpAddr],
    /// Where payloads should lie, if the provider can reach that.
    pub device: Option<Arc<dyn DeviceMemory>>,
    /// Is told when something is done without.
    pub warn: fn(&str),
}

impl FabricOptions<'_> {
    /// For any provider that runs on loopback.
    pub const ON_LOOPBACK: Self = Self {
        is_required: true,
        place_of: &|_| Ok(0),
        addresses: &[IpAddr::V4(std::net::Ipv4Addr::LOCALHOST)],
        device: None,
        warn: |_| {},
    };
}

struct Shared {
    state: Mutex<State>,
    doorbell: Doorbell,
}

pub(super) struct State {
    pub endpoint: SharedEndpoint,
    /// Whether a call has come since the thread last looked.
    is_in_use: bool,
    thread_sleeps: bool,
}

/// A rank's libfabric endpoint.
pub struct Fabric {
    shared: Arc<Shared>,
    thread: Option<Worker>,
    /// Where peers reach it.
    pub address: FabricAddress,
    pub(super) interface: String,
    pub(super) is_required: bool,
    pub(super) warn: fn(&str),
    /// The device whose memory the provider claims to reach.
    pub(super) candidate: Option<Arc<dyn DeviceMemory>>,
    /// Whether a pattern has crossed that memory, once that is known.
    pub(super) reaches_device: OnceLock<bool>,
}

impl Fabric {
    /// Opens one on the best card that there is.
    pub fn open(options: FabricOptions<'_>) -> Result<Self, String> {
        let FabricOptions { is_required, place_of, addresses, device, warn } = options;
        let endpoint = Endpoint::open(&Wish {
            rdma_only: !is_required,
            place_of,
            addresses,
            message_bytes: 2 * SlotSize::LARGEST.bytes(),
            device: device.as_ref().and_then(|it| it.rdma_device()),
        })?;
        let candidate = device.filter(|_| endpoint.device().is_some());
        let interface = endpoint.interface().into();
        let address = FabricAddress {
            provider: endpoint.provider().into(),
            bytes: endpoint.address().into(),
            may_use_device_memory: candidate.is_some(),
        };
        let mut endpoint = SharedEndpoint::new(endpoint);
        endpoint.keep(candidate.clone());
        let state = State { endpoint, is_in_use: false, thread_sleeps: false };
        let start = || {
            let shared = Arc::new(Shared { state: Mutex::new(state), doorbell: Doorbell::new()? });
            let (theirs, reaches_device) = (shared.clone(), OnceLock::new());
            let thread = Some(spawn("anyccl-fabric", move || theirs.drive_while_idle())?);
            Ok(Self {
                shared,
                thread,
                address,
                interface,
                is_required,
                warn,
                candidate,
                reaches_device,
            })
        };
        start().map_err(|error: std::io::Error| format!("cannot start libfabric's thread: {error}"))
    }

    /// Says why not, if it cannot register the rings of a rank's two neighbours. Only trying tells, since
    /// a privileged process may exceed its limit.
    pub fn check_memory_limit(&self, size: SlotSize) -> Result<(), String> {
        let bytes = 4 * RING_DEPTH * size.bytes();
        low_memory_limit().map_or(Ok(()), |_| self.enter().endpoint.try_to_pin(bytes))
    }

    /// Gives the provider's memory back. No link can use it from now on.
    pub fn close(&self) {
        self.enter().endpoint.close();
    }

    pub(super) fn enter(&self) -> MutexGuard<'_, State> {
        let mut state = lock(&self.shared.state);
        state.is_in_use = true;
        if std::mem::take(&mut state.thread_sleeps) {
            self.shared.doorbell.ring();
        }
        state
    }

    pub(super) fn peer(&self, address: &[u8]) -> Result<Peer, String> {
        self.enter().endpoint.peer(address)
    }

    /// Registered memory of its [`candidate`](Self::candidate). It may block.
    pub(super) fn allocate_on_device(
        &self,
        device: &dyn DeviceMemory,
        bytes: usize,
    ) -> Result<(NonNull<[u8]>, Region), String> {
        let register = |memory| {
            // The lock is not held while the driver is called, since every poller needs it.
            let registrar = self.enter().endpoint.device_registrar()?;
            // SAFETY: `self` keeps the endpoint, which keeps the device, which keeps the memory.
            unsafe {
                let registration = registrar.register(memory)?;
                Ok((memory, self.enter().endpoint.adopt(registration)?))
            }
        };
        let mut outcome = Err("nothing was allocated".into());
        device.allocate(bytes, &mut |memory| outcome = register(memory))?;
        outcome
    }

    pub(super) fn warn_of_host_memory(&self, why: &str) {
        static WARNED: Once = Once::new();
        let warning = format!("using host memory in place of device memory on {self:?}: {why}");
        WARNED.call_once(|| (self.warn)(&warning));
    }
}

impl std::fmt::Debug for Fabric {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} ({})", self.interface, self.address.provider)
    }
}

impl Drop for Fabric {
    fn drop(&mut self) {
        self.close();
        self.thread.take().into_iter().for_each(Worker::join);
    }
}

impl Shared {
    /// Drives the endpoint while no call does.
    fn drive_while_idle(&self) {
        let mut false_alarms = 0;
        loop {
            let mut state = lock(&self.state);
            let (idle, alarms) = match std::mem::take(&mut state.is_in_use) {
                true => (Some(Idle::Blind), 0),
                false if state.endpoint.turn() => (Some(Idle::Busy), 0),
                false if false_alarms < MOST_FALSE_ALARMS => {
                    (state.endpoint.idle(), false_alarms + 1)
                }
                false => (state.endpoint.idle().and(Some(Idle::Blind)), false_alarms),
            };
            false_alarms = alarms;
            state.thread_sleeps = matches!(idle, Some(Idle::Until(_)));
            drop(state);
            let doorbell = PollFd::from_borrowed_fd(self.doorbell.as_fd(), PollFlags::IN);
            let _ = match idle {
                None => return,
                Some(Idle::Busy) => {
                    std::thread::yield_now();
                    continue;
                }
                Some(Idle::Blind) => event::poll(&mut [doorbell], Some(&TICK)),
                Some(Idle::Until(fd)) => {
                    // SAFETY: it lives as long as the endpoint.
                    let queue = unsafe { BorrowedFd::borrow_raw(fd) };
                    event::poll(
                        &mut [doorbell, PollFd::from_borrowed_fd(queue, PollFlags::IN)],
                        None,
                    )
                }
            };
            self.doorbell.silence();
        }
    }
}
