//! Writes the part of sysfs and procfs that describes a machine.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyccl_os::{HostTopology, Nic, Placement, RankSite};
use tempfile::TempDir;

pub struct Tree(TempDir);

/// The folder of a PCI device.
pub struct Function<'a>(&'a Tree, PathBuf);

pub fn write(folder: &Path, files: &[(&str, &str)]) {
    fs::create_dir_all(folder).unwrap();
    files
        .iter()
        .for_each(|(name, text)| fs::write(folder.join(name), format!("{text}\n")).unwrap());
}

impl Tree {
    /// It takes each NUMA node's CPUs.
    pub fn new(nodes: &[&str]) -> Self {
        let tree = Self(TempDir::new().unwrap());
        for (id, cpus) in nodes.iter().enumerate() {
            tree.write(&format!("sys/devices/system/node/node{id}"), &[("cpulist", cpus)]);
        }
        tree.write("sys/devices/system/node", &[("online", "0")]);
        tree.virtual_interface("lo");
        tree
    }

    pub fn write(&self, folder: &str, files: &[(&str, &str)]) -> PathBuf {
        let folder = self.0.path().join(folder);
        write(&folder, files);
        folder
    }

    fn list(&self, list: &str, folder: &Path) {
        symlink(folder, self.write(list, &[]).join(folder.file_name().unwrap())).unwrap();
    }

    pub fn virtual_interface(&self, name: &str) {
        let files = [("operstate", "up"), ("speed", "10000")];
        self.list("sys/class/net", &self.write(&format!("sys/devices/virtual/net/{name}"), &files));
    }

    /// `path` has the root bus and then each device on the way, as in `00/00:01.0/01:00.0`.
    fn function(&self, path: &str, node: i32, [vendor, class]: [&str; 2]) -> Function<'_> {
        let files = [("numa_node", &*node.to_string()), ("vendor", vendor), ("class", class)];
        let folder = format!("sys/devices/pci0000:{}", path.replace('/', "/0000:"));
        let folder = self.write(&folder, &files);
        self.list("sys/bus/pci/devices", &folder);
        Function(self, folder)
    }

    /// Gives its address.
    pub fn gpu(&self, path: &str, node: i32) -> String {
        let Function(_, folder) = self.function(path, node, ["0x10de", "0x030200"]);
        folder.file_name().unwrap().to_str().unwrap().into()
    }

    pub fn nic(&self, path: &str, node: i32) -> Function<'_> {
        self.function(path, node, ["0x15b3", "0x020000"])
    }

    pub fn read(&self) -> HostTopology {
        HostTopology::read(self.0.path())
    }
}

impl Function<'_> {
    /// Something of its own that sysfs also lists by its class.
    pub fn class(&self, class: &str, name: &str, files: &[(&str, &str)]) -> PathBuf {
        let folder = self.1.join(class).join(name);
        write(&folder, files);
        self.0.list(&format!("sys/class/{class}"), &folder);
        folder
    }

    pub fn interface(&self, name: &str, state: &str, megabits: &str) -> PathBuf {
        self.class("net", name, &[("operstate", state), ("speed", megabits), ("dev_port", "0")])
    }

    pub fn rdma(&self, name: &str, state: &str, rate: &str) -> &Self {
        let device = self.class("infiniband", name, &[]);
        write(&device.join("ports/1"), &[("state", state), ("rate", rate)]);
        self
    }
}

pub fn cpus(ranges: &[std::ops::Range<usize>]) -> Vec<usize> {
    ranges.iter().cloned().flatten().collect()
}

pub fn place(host: &HostTopology, device: Option<&str>, cpus: &[usize], rank: usize) -> Placement {
    host.place(&RankSite { device, affinity: cpus, local_rank: rank, is_wanted: &|_| true })
}

/// Each by its RDMA device, or else its interface.
pub fn names(nics: &[Nic]) -> String {
    let name = |nic: &Nic| nic.rdma_device.clone().or(nic.interface.clone()).unwrap();
    nics.iter().map(name).collect::<Vec<_>>().join(" ")
}
