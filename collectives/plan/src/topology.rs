//! Where the ranks run: on hosts, and within a host in islands of one vendor.

use std::collections::HashMap;
use std::hash::Hash;
use std::ops::Range;
use std::sync::Arc;

anyccl_hal::keywords! {
    /// What carries a message between two ranks.
    pub enum LinkClass ("link class") {
        /// From device to device, within an island.
        Device = "device",
        /// Shared host memory.
        Memory = "memory",
        /// The network.
        Network = "network",
    }
}

/// Where one rank runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Seat<L> {
    /// Equal for ranks that share memory.
    pub host: u32,
    /// Ranks of one host with equal labels make an island.
    pub island: L,
    /// Whether its data is on a device other than the CPU.
    pub on_device: bool,
}

/// What the ranks agree on about where they run. It depends only on which labels are equal.
///
/// A rank's *position* is its place when the ranks are sorted by host and then by island, each in
/// the order of its lowest rank. So hosts and islands are ranges, however the ranks are numbered.
///
/// ```
/// use anyccl_plan::{LinkClass, Seat, Topology};
///
/// let seats = [(0, "cuda"), (1, "cuda"), (0, "xpu"), (0, "cuda")];
/// let topology = Topology::new(seats.map(|(host, island)| Seat { host, island, on_device: true }));
/// assert_eq!(topology.hosts().collect::<Vec<_>>(), [&[0, 3, 2][..], &[1]]);
/// assert_eq!(topology.class_between(0, 3), LinkClass::Device);
/// assert_eq!(topology.class_between(0, 2), LinkClass::Memory);
/// assert_eq!(topology.class_between(0, 1), LinkClass::Network);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    /// Whether ranks outnumber cores on any host.
    pub oversubscribed: bool,
    /// The rank at each position.
    pub(crate) order: Arc<[u32]>,
    pub(crate) positions: Vec<u32>,
    pub(crate) hosts: Vec<Host>,
    pub(crate) islands: Vec<Island>,
    /// The island of each position.
    island_numbers: Vec<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Host {
    pub positions: Range<u32>,
    pub islands: Range<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Island {
    pub positions: Range<u32>,
    pub host: u32,
    pub on_device: bool,
}

impl Topology {
    /// Takes each rank's seat in turn.
    pub fn new<L: Eq + Hash>(seats: impl IntoIterator<Item = Seat<L>>) -> Self {
        let (mut hosts, mut islands) = (HashMap::new(), HashMap::new());
        let mut sorted: Vec<_> = (0..)
            .zip(seats)
            .map(|(rank, Seat { host, island, on_device })| {
                let first_of_host = *hosts.entry(host).or_insert(rank);
                let first_of_island = *islands.entry((host, island, on_device)).or_insert(rank);
                (first_of_host, first_of_island, rank, on_device)
            })
            .collect();
        sorted.sort_unstable();
        let mut topology = Self {
            oversubscribed: false,
            order: sorted.iter().map(|&(_, _, rank, _)| rank).collect(),
            positions: vec![0; sorted.len()],
            hosts: Vec::new(),
            islands: Vec::new(),
            island_numbers: Vec::new(),
        };
        for (position, (first_of_host, first_of_island, rank, on_device)) in (0..).zip(sorted) {
            let Self { hosts, islands, .. } = &mut topology;
            if rank == first_of_host {
                hosts.push(Host { positions: position..position, islands: islands.len()..0 });
            }
            let host = hosts.len() - 1;
            if rank == first_of_island {
                islands.push(Island {
                    positions: position..position,
                    host: host as u32,
                    on_device,
                });
            }
            let island = islands.len() - 1;
            islands[island].positions.end += 1;
            hosts[host].positions.end += 1;
            hosts[host].islands.end = islands.len();
            topology.island_numbers.push(island as u32);
            topology.positions[rank as usize] = position;
        }
        topology
    }

    /// One host, with one island of CPU ranks.
    pub fn single(ranks: u32) -> Self {
        Self::new((0..ranks).map(|_| Seat { host: 0, island: (), on_device: false }))
    }

    /// The number of ranks.
    pub fn ranks(&self) -> u32 {
        self.order.len() as u32
    }

    /// Each host's ranks.
    pub fn hosts(&self) -> impl ExactSizeIterator<Item = &[u32]> {
        self.hosts.iter().map(|host| self.ranks_at(&host.positions))
    }

    /// Each island's ranks.
    pub fn islands(&self) -> impl ExactSizeIterator<Item = &[u32]> {
        self.islands.iter().map(|island| self.ranks_at(&island.positions))
    }

    /// What carries messages between two ranks.
    ///
    /// # Panics
    ///
    /// If either does not exist.
    pub fn class_between(&self, rank: u32, other: u32) -> LinkClass {
        let (ours, theirs) = (self.island_of(rank), self.island_of(other));
        if ours.host != theirs.host {
            LinkClass::Network
        } else if ours == theirs && ours.on_device {
            LinkClass::Device
        } else {
            LinkClass::Memory
        }
    }

    /// Whether any rank's data is on a device.
    pub fn has_devices(&self) -> bool {
        self.islands.iter().any(|island| island.on_device)
    }

    pub(crate) fn has_only_devices(&self) -> bool {
        self.islands.iter().all(|island| island.on_device)
    }

    pub(crate) fn island_of(&self, rank: u32) -> &Island {
        self.island_at(self.positions[rank as usize])
    }

    pub(crate) fn island_at(&self, position: u32) -> &Island {
        &self.islands[self.island_numbers[position as usize] as usize]
    }

    /// The fewest ranks on a host, and the most.
    pub(crate) fn host_sizes(&self) -> (u32, u32) {
        let sizes = || self.hosts.iter().map(|host| host.positions.len() as u32);
        (sizes().min().unwrap_or(1), sizes().max().unwrap_or(1))
    }

    /// The most ranks in either half of the hosts.
    pub(crate) fn larger_half(&self) -> u32 {
        let lower = self.hosts[(self.hosts.len() - 1) / 2].positions.end;
        lower.max(self.ranks() - lower)
    }

    fn ranks_at(&self, positions: &Range<u32>) -> &[u32] {
        &self.order[positions.start as usize..positions.end as usize]
    }
}
