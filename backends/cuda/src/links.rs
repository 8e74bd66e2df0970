//! Telling NVSwitch, NVLink and PCIe apart, and how fast each is.

use std::ffi::c_int;

use anyccl_gpu_common::{GB, OWN_MEMORY, pcie_link};
use anyccl_hal::{Interconnect, PeerLink};
use anyccl_os::PciDevices;

/// The major and the minor number.
pub type Capability = (c_int, c_int);

const NVIDIA: u32 = 0x10de;
/// The PCI class of a bridge of no standard kind, which an NVSwitch has.
const OTHER_BRIDGE: u32 = 0x06_8000;
/// Without a switch, at most four GPUs all have equal links to each other.
const MOST_IN_A_MESH: usize = 4;

/// What the driver says of one GPU.
pub struct Facts {
    pub capability: Capability,
    pub pci_address: String,
    /// For each visible GPU to which it has native atomics, which PCIe lacks, the link's performance rank.
    pub nvlink_ranks: Vec<Option<c_int>>,
}

/// The visible GPUs of one machine.
pub struct Wiring<'a> {
    pub gpus: &'a [Facts],
    pci: PciDevices,
    shows_nvswitch: bool,
}

impl<'a> Wiring<'a> {
    pub fn new(gpus: &'a [Facts], pci: PciDevices) -> Self {
        Self { gpus, shows_nvswitch: pci.has(NVIDIA, OTHER_BRIDGE), pci }
    }

    /// From one GPU to another, or to a hidden one, about which the driver cannot be asked.
    pub fn link(&self, from: usize, to: Option<usize>) -> PeerLink {
        let Facts { capability, nvlink_ranks, .. } = &self.gpus[from];
        let ranks: Vec<_> = nvlink_ranks.iter().flatten().collect();
        // A virtual machine may not show its switches.
        let has_switch = self.shows_nvswitch
            || self.gpus.len() > MOST_IN_A_MESH
                && ranks.len() + 1 == self.gpus.len()
                && ranks.iter().all(|rank| *rank == ranks[0]);
        let is_nvlink = to.map_or(has_switch, |to| nvlink_ranks[to].is_some());
        let total = nvlink_bytes_per_second(*capability);
        let (name, interconnect, bytes_per_second) = match (is_nvlink, has_switch) {
            _ if to == Some(from) => return OWN_MEMORY,
            (true, true) => ("NVSwitch", Interconnect::Switch, total),
            (true, false) => ("NVLink", Interconnect::Mesh, total / ranks.len() as u64),
            (false, _) => {
                let ends = [from, to.unwrap_or(from)].map(|it| &*self.gpus[it].pci_address);
                return pcie_link(&self.pci, ends);
            }
        };
        PeerLink { name, interconnect, bytes_per_second }
    }
}

/// All of a GPU's links together, in one direction, for the usual model of each generation.
fn nvlink_bytes_per_second(capability: Capability) -> u64 {
    GB * match capability {
        (7, 5) | (8, 1..) => 50,
        (..=7, _) => 150,
        (8, _) => 300,
        (9, _) => 450,
        _ => 900,
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    use super::*;

    /// Adds the last of `path` to the tree under `root`, behind the others.
    fn add(root: &Path, path: &str, files: &[(&str, &str)]) {
        let (folder, list) =
            (root.join("sys/devices").join(path), root.join("sys/bus/pci/devices"));
        [&folder, &list].map(fs::create_dir_all).into_iter().for_each(Result::unwrap);
        files
            .iter()
            .for_each(|(name, text)| fs::write(folder.join(name), format!("{text}\n")).unwrap());
        std::os::unix::fs::symlink(&folder, list.join(folder.file_name().unwrap())).unwrap();
    }

    /// The links from GPU 0 of `count` to the others and then to a hidden one, in GB/s.
    fn links(root: &Path, count: usize, rank: impl Fn(usize) -> Option<c_int>) -> Vec<(&str, u64)> {
        let facts = |own| Facts {
            capability: (9, 0),
            pci_address: format!("0000:{own:02x}:00.0"),
            nvlink_ranks: (0..count).map(|peer| rank(peer).filter(|_| peer != own)).collect(),
        };
        let gpus: Vec<_> = (0..count).map(facts).collect();
        let wiring = Wiring::new(&gpus, PciDevices::under(root));
        assert_eq!(wiring.link(0, Some(0)), OWN_MEMORY);
        let peers = (1..count).map(Some).chain([None]);
        peers.map(|to| wiring.link(0, to)).map(|it| (it.name, it.bytes_per_second / GB)).collect()
    }

    #[test]
    fn a_switch_shows_in_sysfs_or_in_equal_links_to_many() {
        let root = tempfile::tempdir().unwrap();
        let (root, switch, pcie) = (root.path(), ("NVSwitch", 450), ("PCIe", 32));
        add(root, "0000:a0:00.0", &[("vendor", "0x10b5"), ("class", "0x068000")]);
        add(root, "0000:a1:00.0", &[("vendor", "0x10de"), ("class", "0x030200")]);
        assert_eq!(links(root, 8, |_| Some(0)), [switch; 8]);
        assert_eq!(links(root, 1, |_| None), [pcie]);
        assert_eq!(links(root, 4, |_| Some(0))[2..], [("NVLink", 150), pcie]);
        assert_eq!(links(root, 6, |peer| Some(peer as c_int % 2))[0], ("NVLink", 90));
        assert_eq!(links(root, 8, |peer| (peer == 1).then_some(0))[..2], [("NVLink", 450), pcie]);

        add(root, "0000:a2:00.0", &[("vendor", "0x10de"), ("class", "0x068000")]);
        assert_eq!(links(root, 1, |_| None), [switch]);
        assert_eq!(links(root, 2, |_| Some(0)), [switch; 2]);
    }

    #[test]
    fn pcie_is_as_fast_as_the_slowest_link_on_the_way() {
        let root = tempfile::tempdir().unwrap();
        for (path, speed, width) in [
            ("0000:00:00.0", "32.0 GT/s PCIe", "16"),
            ("0000:80:01.0", "8.0 GT/s PCIe", "8"),
            ("0000:80:01.0/0000:01:00.0", "32.0 GT/s PCIe", "16"),
            ("0000:02:00.0", "5 GT/s", "4"),
            ("0000:03:00.0", "Unknown", "255"),
        ] {
            add(root.path(), path, &[("max_link_speed", speed), ("max_link_width", width)]);
        }
        assert_eq!(links(root.path(), 4, |_| None), [8, 2, 32, 64].map(|speed| ("PCIe", speed)));
    }
}
