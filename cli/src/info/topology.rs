//! The host's NUMA nodes, with their devices and NICs.

use std::fmt;

use anyccl_os::{Distance, HostTopology, Nic, Placement};
use serde::Serialize;

use crate::output::counted;

#[derive(Serialize)]
pub struct Topology {
    /// Those on which this process may run.
    cpus: Vec<usize>,
    cpu_quota: Option<f64>,
    /// How many it can keep busy.
    threads: usize,
    nodes: Vec<Node>,
    nics: Vec<NicReport>,
    devices: Vec<PlacedDevice>,
}

#[derive(Serialize)]
struct Node {
    id: u32,
    cpus: Vec<usize>,
}

#[derive(Serialize)]
struct NicReport {
    pci_address: String,
    interface: Option<String>,
    rdma_device: Option<String>,
    bytes_per_second: Option<u64>,
    node: Option<u32>,
}

/// A device, and what a rank on it takes.
#[derive(Serialize)]
pub struct PlacedDevice {
    backend: String,
    index: usize,
    pci_address: Option<String>,
    node: Option<u32>,
    nics: Vec<String>,
    distance: Option<&'static str>,
}

impl PlacedDevice {
    pub fn new(backend: &str, index: usize, address: Option<&str>, placement: &Placement) -> Self {
        let name = |nic: &Nic| nic.rdma_device.clone().or_else(|| nic.interface.clone());
        Self {
            backend: backend.into(),
            index,
            pci_address: address.map(Into::into),
            node: placement.node,
            nics: placement.own().iter().filter_map(name).collect(),
            distance: placement.distance.map(|distance| match distance {
                Distance::Switch(_) => "switch",
                Distance::HostBridge => "host bridge",
                Distance::Node => "node",
                Distance::System => "system",
            }),
        }
    }
}

impl Topology {
    pub fn new(host: &HostTopology, cpus: Vec<usize>, devices: Vec<PlacedDevice>) -> Self {
        let nic = |nic: &Nic| NicReport {
            pci_address: nic.pci_address().into(),
            interface: nic.interface.clone(),
            rdma_device: nic.rdma_device.clone(),
            bytes_per_second: nic.bytes_per_second,
            node: nic.node(),
        };
        Self {
            cpu_quota: host.quota().map(|quota| f64::from(quota.millicpus) / 1e3),
            threads: host.threads_per_rank(&cpus, 1),
            cpus,
            nodes: host
                .nodes()
                .iter()
                .map(|it| Node { id: it.id, cpus: it.cpus.clone() })
                .collect(),
            nics: host.nics().iter().map(nic).collect(),
            devices,
        }
    }

    /// The lines of what is on a node, or with `None` on none that has CPUs.
    fn branches(&self, node: Option<u32>) -> Vec<String> {
        let is_here =
            |at: Option<u32>| at.filter(|&at| self.nodes.iter().any(|it| it.id == at)) == node;
        let devices = self.devices.iter().filter(|it| is_here(it.node)).map(ToString::to_string);
        let nics = self.nics.iter().filter(|it| is_here(it.node)).map(ToString::to_string);
        devices.chain(nics).collect()
    }
}

impl fmt::Display for Topology {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let quota = self.cpu_quota.map(|it| format!(", with a quota of {it}")).unwrap_or_default();
        let threads = counted(self.threads, "thread");
        writeln!(f, "  This process: CPUs {}{quota}; room for {threads}", ranges(&self.cpus))?;
        let title = |node: &Node| format!("NUMA node {}: CPUs {}", node.id, ranges(&node.cpus));
        let nodes = self.nodes.iter().map(|node| (title(node), self.branches(Some(node.id))));
        let rest = Some(("On no known node".into(), self.branches(None)));
        for (title, branches) in nodes.chain(rest.filter(|(_, branches)| !branches.is_empty())) {
            writeln!(f, "  {title}")?;
            for (nth, branch) in (1..).zip(&branches) {
                writeln!(f, "  {}- {branch}", if nth == branches.len() { '`' } else { '|' })?;
            }
        }
        Ok(())
    }
}

impl fmt::Display for PlacedDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} device {}", self.backend, self.index)?;
        self.pci_address.iter().try_for_each(|address| write!(f, " at {address}"))?;
        let nics = self.nics.join(", ");
        self.distance.iter().try_for_each(|it| write!(f, " -> {nics} (same {it})"))
    }
}

impl fmt::Display for NicReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = [&self.rdma_device, &self.interface].into_iter().flatten();
        write!(f, "NIC {} at {}", Vec::from_iter(names.cloned()).join(", "), self.pci_address)?;
        self.bytes_per_second.iter().try_for_each(|&it| write!(f, ": {} Gb/s", it as f64 / 125e6))
    }
}

/// As Linux writes them: `0-7,12`.
fn ranges(cpus: &[usize]) -> String {
    let range = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    cpus.chunk_by(|one, next| one + 1 == *next).map(range).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use anyccl_os::RankSite;

    use super::*;

    #[test]
    fn each_node_has_its_devices_and_nics() {
        const GPU: &str = "0000:10:1c.0";
        let root = tempfile::tempdir().unwrap();
        let [nic, gpu] = ["0000:10:1b.0", GPU].map(|it| format!("devices/pci0000:10/{it}"));
        let (interface, sys) = (format!("{nic}/net/eth0"), root.path().join("sys"));
        for (folder, name, text) in [
            ("devices/system/node/node0", "cpulist", "0-1,4"),
            ("devices/system/node/node1", "cpulist", "2-3"),
            (&nic, "numa_node", "1"),
            (&gpu, "numa_node", "1"),
            (&interface, "operstate", "up"),
            (&interface, "speed", "2500"),
        ] {
            fs::create_dir_all(sys.join(folder)).unwrap();
            fs::write(sys.join(folder).join(name), text).unwrap();
        }
        for (list, name, target) in
            [("class/net", "eth0", interface), ("bus/pci/devices", GPU, gpu)]
        {
            fs::create_dir_all(sys.join(list)).unwrap();
            symlink(sys.join(target), sys.join(list).join(name)).unwrap();
        }
        let (host, affinity) = (HostTopology::read(root.path()), &[1, 2, 3]);
        let placed = |(backend, device)| {
            let site = RankSite { device, affinity, local_rank: 0, is_wanted: &|_| true };
            PlacedDevice::new(backend, 0, device, &host.place(&site))
        };
        let devices = [("cuda", Some(GPU)), ("host", None)].map(placed);
        let topology = Topology::new(&host, affinity.into(), devices.into());
        let expected = "  This process: CPUs 1-3; room for 3 threads
  NUMA node 0: CPUs 0-1,4
  NUMA node 1: CPUs 2-3
  |- cuda device 0 at 0000:10:1c.0 -> eth0 (same host bridge)
  `- NIC eth0 at 0000:10:1b.0: 2.5 Gb/s
  On no known node
  `- host device 0 -> eth0 (same system)
";
        assert_eq!(topology.to_string(), expected);
        let json = serde_json::to_value(&topology).unwrap();
        assert_eq!(json["devices"][0]["nics"], serde_json::json!(["eth0"]));
        assert_eq!(json["nics"][0]["bytes_per_second"], 312_500_000);
    }
}
