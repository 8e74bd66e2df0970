//! What messages cost. The simulator and the decision table both count in these terms.
//!
//! Times are whole picoseconds, so that every CPU in any floating-point mode gets the same ones.

use std::time::Duration;

use anyccl_hal::Interconnect;

use crate::LinkClass;

pub(crate) type Picos = u128;

pub(crate) const PICOS_PER_SECOND: Picos = 1_000_000_000_000;
/// What a CPU spends on finding a chunk and starting to move it.
const CPU_CHUNK: Picos = 10_000;
/// The least that a device does: one load from its own memory.
const DEVICE_CHUNK: Picos = 200_000;
/// The executor kernel's time for one exchange, with any number of peers.
const KERNEL_EXCHANGE: Duration = Duration::from_micros(3);
const KERNEL_PACKET_BYTES: usize = 64 << 10;
/// A call's share of opening a link and of holding its rings. Opening one takes each end about 200 us.
const LINK_SHARE: Picos = 4_000_000;
/// So many links for each rank are soon open, and take little memory.
const FREE_LINKS: u32 = 32;

/// The speed of one class of links.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkModel {
    /// How fast one rank writes or reads such a link. For the network, it is how fast one NIC
    /// sends, and receives meanwhile.
    pub bytes_per_second: u64,
    /// How long a message is under way, whatever its size.
    pub latency: Duration,
    /// How long a rank is busy with each message that it sends or receives, whatever its size.
    pub overhead: Duration,
}

/// The speeds of a cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Model {
    /// Between the devices of an island. Its overhead is also what a device spends on each chunk.
    pub device: LinkModel,
    /// How those devices are wired.
    pub interconnect: Interconnect,
    /// A message between them of up to this size carries flags among its data, which double its length.
    pub packet_bytes: usize,
    /// Through shared host memory. A rank also feeds the network at this bandwidth.
    pub memory: LinkModel,
    /// Between hosts.
    pub network: LinkModel,
    /// How many NICs a host has. Its ranks share them out evenly.
    pub nics: u32,
    /// The most that a message holds: at least 8 bytes for each rank.
    pub slot_bytes: usize,
}

impl Default for Model {
    /// PCIe devices, and TCP on 10 Gbit/s Ethernet.
    fn default() -> Self {
        let link = |megabytes: u64, latency, overhead| LinkModel {
            bytes_per_second: megabytes * 1_000_000,
            latency: Duration::from_nanos(latency),
            overhead: Duration::from_nanos(overhead),
        };
        Self {
            device: link(25_000, 5_000, 2_000),
            interconnect: Interconnect::Bus,
            packet_bytes: 0,
            memory: link(10_000, 200, 50),
            network: link(1_250, 20_000, 4_000),
            nics: 1,
            slot_bytes: 128 << 10,
        }
    }
}

impl Model {
    /// The same, for devices that run the executor kernel over such links.
    #[must_use]
    pub fn with_peer_links(self, interconnect: Interconnect, bytes_per_second: u64) -> Self {
        let device =
            LinkModel { bytes_per_second, latency: KERNEL_EXCHANGE, overhead: Duration::ZERO };
        Self { device, interconnect, packet_bytes: KERNEL_PACKET_BYTES, ..self }
    }

    /// The same, for hosts with so many NICs of this speed.
    #[must_use]
    pub fn with_nics(self, nics: u32, bytes_per_second: u64) -> Self {
        Self { nics, network: LinkModel { bytes_per_second, ..self.network }, ..self }
    }

    /// The speed of a class.
    pub fn link(&self, class: LinkClass) -> &LinkModel {
        match class {
            LinkClass::Device => &self.device,
            LinkClass::Memory => &self.memory,
            LinkClass::Network => &self.network,
        }
    }

    /// How long a rank is busy writing a message, or reading it.
    pub(crate) fn handling(&self, class: LinkClass, bytes: usize) -> Picos {
        let copied_over = if class == LinkClass::Network { LinkClass::Memory } else { class };
        picos(self.link(class).overhead) + self.link(copied_over).transfer(bytes)
    }

    /// How long a rank is busy with the chunks of a move, whatever their size.
    pub(crate) fn chunks(&self, on_device: bool, count: u32) -> Picos {
        let each =
            if on_device { picos(self.device.overhead).max(DEVICE_CHUNK) } else { CPU_CHUNK };
        Picos::from(count) * each
    }

    /// What a call is charged for needing this many links on every rank. Devices keep to a budget of
    /// memory instead.
    pub(crate) fn links(&self, on_device: bool, count: u32) -> Picos {
        if on_device { 0 } else { Picos::from(count.saturating_sub(FREE_LINKS)) * LINK_SHARE }
    }

    /// How many network links a host of so many ranks has. A rank's NICs count as one.
    pub(crate) fn wires(&self, ranks: u32) -> u32 {
        self.nics.min(ranks).max(1)
    }

    /// How long a message takes up one of those.
    pub(crate) fn on_wire(&self, class: LinkClass, bytes: usize, ranks: u32) -> Picos {
        let time = if class == LinkClass::Network { self.network.transfer(bytes) } else { 0 };
        time * Picos::from(self.wires(ranks)) / Picos::from(self.nics.max(1))
    }

    pub(crate) fn latency(&self, class: LinkClass) -> Picos {
        picos(self.link(class).latency)
    }
}

impl LinkModel {
    pub(crate) fn transfer(&self, bytes: usize) -> Picos {
        bytes as Picos * PICOS_PER_SECOND / Picos::from(self.bytes_per_second.max(1))
    }
}

pub(crate) fn picos(time: Duration) -> Picos {
    time.as_nanos() * 1000
}
