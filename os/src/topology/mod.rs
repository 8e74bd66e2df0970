//! What the system says about the machine, and about this process's share of it.

mod caches;
mod cgroup;
mod nics;
mod placement;

use std::path::Path;
use std::sync::OnceLock;

use crate::PciDevices;
use crate::files::{cpus_in, names};
use crate::pci::PciDevice;
use caches::Caches;
pub use cgroup::CpuQuota;
pub use nics::{Distance, Nic};
pub use placement::{Placement, RankSite};

/// On one CPU, a thread of the library's would take turns with a program that spins there.
const LEAST_NARROWED_CPUS: usize = 2;

/// The whole machine, whichever of its CPUs this process may use, and the limits of its container.
#[derive(Clone, Debug)]
pub struct HostTopology {
    caches: Caches,
    nodes: Vec<NumaNode>,
    nics: Vec<Nic>,
    cpuset: Option<Vec<usize>>,
    quota: Option<CpuQuota>,
    pci: PciDevices,
    /// There are hundreds, and only a rank with a device needs them.
    pci_devices: OnceLock<Vec<PciDevice>>,
}

/// CPUs with their nearest memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NumaNode {
    /// The system's number for it.
    pub id: u32,
    /// At least one.
    pub cpus: Vec<usize>,
}

impl HostTopology {
    /// This machine's, which is read once.
    #[inline]
    pub fn get() -> &'static Self {
        static TOPOLOGY: OnceLock<HostTopology> = OnceLock::new();
        once(&TOPOLOGY, || Self::read(Path::new("/")))
    }

    /// Reads the machine whose `sys` and `proc` folders are in `root`. What it does not say takes a default.
    pub fn read(root: &Path) -> Self {
        let folder = root.join("sys/devices/system/node");
        let node = |name: String| {
            let id = name.strip_prefix("node")?.parse().ok()?;
            Some(NumaNode { id, cpus: cpus_in(&folder.join(name), "cpulist")? })
        };
        let mut nodes: Vec<_> = names(&folder).into_iter().filter_map(node).collect();
        nodes.sort_by_key(|node| node.id);
        let (cpuset, quota) = cgroup::limits(root);
        Self {
            caches: Caches::read(root),
            nodes,
            nics: nics::read_all(root),
            cpuset,
            quota,
            pci: PciDevices::under(root),
            pci_devices: OnceLock::new(),
        }
    }

    /// How much of one last-level cache the machine can count on, or 32 MiB if the system is silent.
    #[inline]
    pub fn last_level_cache_bytes(&self) -> usize {
        self.caches.bytes
    }

    /// The bytes of last-level cache that each of so many ranks can count on, if they are spread
    /// evenly over the caches. That is never more than one cache.
    pub fn cache_share(&self, ranks_on_machine: usize) -> usize {
        self.caches.bytes / ranks_on_machine.div_ceil(self.caches.count).max(1)
    }

    /// The nodes that have CPUs.
    pub fn nodes(&self) -> &[NumaNode] {
        &self.nodes
    }

    /// The NICs whose links are up, by PCI address.
    pub fn nics(&self) -> &[Nic] {
        &self.nics
    }

    /// The CPUs to which this process's cgroup keeps it.
    pub fn cpuset(&self) -> Option<&[usize]> {
        self.cpuset.as_deref()
    }

    /// The tightest limit on its CPU time.
    pub fn quota(&self) -> Option<CpuQuota> {
        self.quota
    }

    /// How many threads each of `ranks` can keep busy, if they share the CPUs of `affinity` and the quota.
    /// It is at least one.
    pub fn threads_per_rank(&self, affinity: &[usize], ranks: usize) -> usize {
        let by_quota = self.quota.map_or(usize::MAX, CpuQuota::whole_cpus);
        (self.usable(affinity).count().min(by_quota) / ranks.max(1)).max(1)
    }

    /// Those CPUs of `affinity` to which the library's threads for `node` keep, or `None` for all.
    pub fn narrow(&self, affinity: &[usize], node: u32) -> Option<Vec<usize>> {
        let node = self.nodes.iter().find(|it| it.id == node)?;
        let cpus: Vec<_> = self.usable(affinity).filter(|cpu| node.cpus.contains(cpu)).collect();
        (LEAST_NARROWED_CPUS..self.usable(affinity).count()).contains(&cpus.len()).then_some(cpus)
    }

    /// The node of the device at a PCI address, unless the machine has only one.
    pub fn node_of(&self, address: &str) -> Option<u32> {
        self.pci.find(address)?.node.filter(|_| self.nodes.len() > 1)
    }

    /// Where a rank's threads and buffers belong, and which NICs it takes.
    pub fn place(&self, site: &RankSite<'_>) -> Placement {
        if let Some(device) = site.device.and_then(|address| self.pci.find(address)) {
            let all = once(&self.pci_devices, || self.pci.list());
            return Placement::of_device(&device, all, &self.nics, site.is_wanted);
        }
        let has_cpu = |it: &&NumaNode| self.usable(site.affinity).any(|cpu| it.cpus.contains(&cpu));
        let node = match self.nodes.iter().filter(has_cpu).collect::<Vec<_>>()[..] {
            [only] => Some(only.id),
            _ => None,
        };
        Placement::of_cpu(node, self.nodes.len(), &self.nics, site)
    }

    fn usable(&self, affinity: &[usize]) -> impl Iterator<Item = usize> {
        affinity.iter().copied().filter(|cpu| self.cpuset().is_none_or(|set| set.contains(cpu)))
    }
}

/// It reads outside the cell's lock, which a child that is forked meanwhile would find taken for good.
#[inline]
fn once<T>(cell: &OnceLock<T>, read: impl FnOnce() -> T) -> &T {
    cell.get().unwrap_or_else(|| {
        let value = read();
        cell.get_or_init(|| value)
    })
}
