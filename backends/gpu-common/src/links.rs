//! The links that every vendor's devices have.

use anyccl_hal::{Interconnect, PeerLink};
use anyccl_os::PciDevices;

/// The unit of a link's nominal speed.
pub const GB: u64 = 1_000_000_000;
/// Sixteen lanes of PCIe 4.
const USUAL_PCIE: u64 = 32 * GB;

/// What joins a device to itself.
pub const OWN_MEMORY: PeerLink = PeerLink {
    name: "own memory",
    interconnect: Interconnect::Switch,
    bytes_per_second: 1000 * GB,
};

/// PCIe between the devices at these addresses, which is as fast as the slowest link on the way.
pub fn pcie_link(pci: &PciDevices, addresses: [&str; 2]) -> PeerLink {
    let [from, to] = addresses.map(|it| pci.bytes_per_second(it).unwrap_or(USUAL_PCIE));
    PeerLink { name: "PCIe", interconnect: Interconnect::Bus, bytes_per_second: from.min(to) }
}
