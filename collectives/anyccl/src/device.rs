//! The rank's device, and memory on it.

use std::fmt;
use std::sync::Arc;

use anyccl_control::{PeerAccess, has_use_for_nic};
use anyccl_exec::stream::Observer;
use anyccl_exec::{Allocation, DeviceProber, Resources};
use anyccl_hal::{self as hal, Backend, DeviceInfo, MemoryKind};
use anyccl_os::{HostTopology, Placement, RankSite, numa};

use crate::config::Settings;
use crate::{Config, Result};

/// The backends that are built in, in the order that `auto` tries them.
pub fn backends() -> Vec<Arc<dyn Backend>> {
    vec![
        Arc::new(anyccl_cuda::CudaBackend),
        Arc::new(anyccl_rocm::RocmBackend),
        Arc::new(anyccl_xpu::XpuBackend::new()),
        Arc::new(anyccl_host::HostBackend),
    ]
}

fn select(settings: &Settings) -> Result<hal::Selected> {
    let linked = [settings.extra_backends.clone(), backends()].concat();
    Ok(hal::plugin::select(&linked, &settings.backend, &settings.plugin_search)?)
}

fn place(device: Option<&str>, local_rank: usize, interfaces: Option<&str>) -> Placement {
    let (affinity, is_wanted) = (&numa::affinity(), &|nic: &_| has_use_for_nic(interfaces, nic));
    HostTopology::get().place(&RankSite { device, affinity, local_rank, is_wanted })
}

impl Config {
    /// The node and the NICs that a rank would have, with the device at a PCI address or with none.
    #[doc(hidden)]
    pub fn placement(&self, device: Option<&str>, local_rank: usize) -> Result<Placement> {
        Ok(place(device, local_rank, self.resolve()?.interfaces.as_deref()))
    }
}

/// An open device. Clones refer to the same one.
#[derive(Clone)]
pub struct Device {
    hal: Arc<dyn hal::Device>,
    /// As [`PeerAccess::claims`].
    claims: Arc<[([u8; 16], bool)]>,
    /// As [`PeerAccess::links`].
    links: Arc<[([u8; 16], hal::PeerLink)]>,
    /// That of the rank for which it was opened.
    local_rank: usize,
    /// Its NUMA node, if it is on the PCI bus of a machine with several.
    pub(crate) node: Option<u32>,
}

impl Device {
    /// Refuses `theirs` unless it is this device. The words say what is on each.
    pub(crate) fn require_same(&self, what: &str, theirs: &Self, their_what: &str) -> Result<()> {
        let (ours, theirs) = (self.info(), theirs.info());
        if std::ptr::eq(ours, theirs) || ours == theirs {
            return Ok(());
        }
        Err(crate::Error::InvalidArgument(format!(
            "the {what} is on {} device {}, but the {their_what} is on {} device {}",
            ours.backend, ours.index, theirs.backend, theirs.index
        )))
    }

    /// Opens the device that `config` and the environment choose.
    pub fn open(config: &Config) -> Result<Self> {
        Self::for_rank(&config.resolve()?, 0)
    }

    /// `rank` stands in for the local rank where no launcher gives one.
    pub(crate) fn for_rank(settings: &Settings, rank: usize) -> Result<Self> {
        Self::of(&select(settings)?, settings.device, settings.local_rank.unwrap_or(rank))
    }

    /// Devices for ranks that one thread creates, whose current device says nothing about them.
    pub(crate) fn for_all(settings: &Settings, ranks: usize) -> Result<Vec<Self>> {
        let selected = select(settings)?;
        let index = |rank| settings.device.unwrap_or(rank % selected.device_count());
        (0..ranks).map(|rank| Self::of(&selected, Some(index(rank)), rank)).collect()
    }

    fn of(selected: &hal::Selected, index: Option<usize>, local_rank: usize) -> Result<Self> {
        let hal = selected.open(index, local_rank)?;
        let claim = |peer: &DeviceInfo| Ok((peer.uuid, hal.can_access_peer(peer)?));
        let claims = selected.devices().iter().map(claim).collect::<Result<_>>()?;
        let link = |peer: &DeviceInfo| Some((peer.uuid, hal.peer_link(Some(peer))?));
        let links = selected.devices().iter().filter_map(link).collect();
        let node = hal.pci_address().and_then(|address| HostTopology::get().node_of(address));
        Ok(Self { hal, claims, links, local_rank, node })
    }

    /// The node and the NICs of a rank that this thread starts on it, with that `ANYCCL_IFNAME`.
    pub(crate) fn placement(&self, interfaces: Option<&str>) -> Placement {
        place(self.hal.pci_address(), self.local_rank, interfaces)
    }

    /// Describes the device.
    pub fn info(&self) -> &DeviceInfo {
        self.hal.info()
    }

    /// The backend's own interface to it.
    #[inline]
    pub fn hal(&self) -> &Arc<dyn hal::Device> {
        &self.hal
    }

    /// Allocates device memory, with any contents.
    pub fn allocate(&self, bytes: usize) -> Result<Memory> {
        self.allocate_kind(bytes, MemoryKind::Device)
    }

    pub(crate) fn allocate_kind(&self, bytes: usize, kind: MemoryKind) -> Result<Memory> {
        let allocation = Allocation::new(&self.hal, bytes, kind)?;
        Ok(Memory { device: self.clone(), allocation, bytes })
    }

    /// Waits for the stream that the vendor's API uses when none is named, or gives the error of a
    /// failed call that holds it.
    #[doc(hidden)]
    pub fn await_default_stream(&self) -> Result<()> {
        Observer::await_default_stream(&*self.hal)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.info().fmt(f)
    }
}

/// A device, and what one communicator holds on it.
pub(crate) struct Equipment {
    pub device: Device,
    pub resources: Arc<Resources>,
}

impl Equipment {
    pub fn new(device: Device) -> Self {
        device.node.into_iter().for_each(numa::add_device);
        Self { resources: Arc::new(Resources::new(device.hal.clone())), device }
    }

    /// `None` for a CPU, whose links have no use for device memory.
    pub fn reach(&self, settings: &Settings) -> Option<PeerAccess> {
        self.device.hal.host_kernels().is_none().then(|| PeerAccess {
            device: self.device.info().uuid,
            claims: if settings.peer_access { self.device.claims.to_vec() } else { Vec::new() },
            links: self.device.links.to_vec(),
            link_to_hidden: self.device.hal.peer_link(None),
            exporter: self.resources.clone(),
            prober: Arc::new(DeviceProber::new(self.device.hal.clone())),
            memory: settings.peer_access.then(|| self.resources.clone() as _),
        })
    }
}

/// Device memory for [raw](crate::raw) calls, which is freed on drop.
#[derive(Debug)]
pub struct Memory {
    device: Device,
    allocation: Allocation,
    bytes: usize,
}

impl Memory {
    /// The device's address for the first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        self.allocation.as_ptr()
    }

    /// Its device.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The size that was asked for.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

// The allocation frees itself, but the trait is part of this type's public interface.
impl Drop for Memory {
    fn drop(&mut self) {}
}
