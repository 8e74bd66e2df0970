//! What sysfs says about the machine's PCI devices.

use std::path::{Path, PathBuf};

use crate::files::{entries, read};

/// The PCI devices of a machine. What it does not say is `None`, or false.
#[derive(Clone, Debug)]
pub struct PciDevices(PathBuf);

impl PciDevices {
    /// Those of the machine whose `sys` folder is in `root`.
    pub fn under(root: &Path) -> Self {
        Self(root.join("sys/bus/pci/devices"))
    }

    /// Whether any has this vendor and this class code.
    pub fn has(&self, vendor: u32, class: u32) -> bool {
        entries(&self.0).any(|entry| kind_of(&entry.path()) == Some([vendor, class]))
    }

    pub(crate) fn find(&self, address: &str) -> Option<PciDevice> {
        PciDevice::at(&self.0.join(address.to_ascii_lowercase()))
    }

    /// All of them, by address.
    pub(crate) fn list(&self) -> Vec<PciDevice> {
        let mut all: Vec<_> = entries(&self.0).filter_map(|it| PciDevice::at(&it.path())).collect();
        all.sort_by(|one, other| one.address().cmp(other.address()));
        all
    }

    /// The speed in one direction of the slowest link between a device, such as `0000:3b:00.0`, and its
    /// root port. It goes by each link's best, because an idle link slows down.
    pub fn bytes_per_second(&self, address: &str) -> Option<u64> {
        let device = self.0.join(address).canonicalize().ok()?;
        device.ancestors().map_while(link_bytes_per_second).min()
    }
}

/// One function of a PCI device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct PciDevice {
    /// Its host bridge, such as `pci0000:00`, then the addresses of the bridges below that, and its own.
    pub path: Vec<String>,
    pub node: Option<u32>,
    /// Its vendor and its class code.
    pub kind: Option<[u32; 2]>,
}

impl PciDevice {
    /// The one that `link` leads to, or to something inside of, such as a network interface.
    pub fn at(link: &Path) -> Option<Self> {
        let name = |folder: &Path| Some(folder.file_name()?.to_str()?.to_owned());
        let has_address = |folder: &&Path| name(folder).is_some_and(|it| is_address(&it));
        let target = link.canonicalize().ok()?;
        let folder = target.ancestors().find(has_address)?;
        let depth = folder.ancestors().take_while(has_address).count();
        let mut path: Vec<_> = folder.ancestors().take(depth + 1).filter_map(name).collect();
        path.reverse();
        // It is -1 where the firmware does not say.
        let node = read(folder, "numa_node").and_then(|it| it.parse().ok());
        Some(Self { path, node, kind: kind_of(folder) })
    }

    pub fn address(&self) -> &str {
        self.path.last().map_or("", String::as_str)
    }
}

/// As in `0000:3b:00.0`.
fn is_address(name: &str) -> bool {
    let is_number = |part: &str| u32::from_str_radix(part, 16).is_ok();
    name.split([':', '.']).map(is_number).eq([true; 4])
}

fn kind_of(device: &Path) -> Option<[u32; 2]> {
    let number = |name| u32::from_str_radix(read(device, name)?.strip_prefix("0x")?, 16).ok();
    Some([number("vendor")?, number("class")?])
}

fn link_bytes_per_second(device: &Path) -> Option<u64> {
    // As in "16.0 GT/s PCIe".
    let rate: f64 = read(device, "max_link_speed")?.split_whitespace().next()?.parse().ok()?;
    let lanes: u8 = read(device, "max_link_width")?.parse().ok()?;
    // The first two generations send 10 bits for each byte. Later ones lose under 2%.
    let bits_per_byte = if rate <= 5.0 { 10.0 } else { 8.0 };
    let is_credible = (1.0..1000.0).contains(&rate) && (1..=32).contains(&lanes);
    is_credible.then(|| (rate * 1e9 / bits_per_byte) as u64 * u64::from(lanes))
}
