//! The machine's NICs, and how far each is from a device.

use std::path::Path;

use crate::files::{names, read};
use crate::pci::PciDevice;

/// One port of a network card. It has an interface, an RDMA device, or both.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Nic {
    /// As in `eth0` or `ib0`. For a member of a bond or a bridge it is that one's, which has the address.
    pub interface: Option<String>,
    /// As in `mlx5_0`, `rdmap16s27` or `cxi0`.
    pub rdma_device: Option<String>,
    /// Its speed in each direction, which a virtual one may not say.
    pub bytes_per_second: Option<u64>,
    pci: PciDevice,
    /// Counted from 0.
    port: u32,
}

/// What lies between a device and a NIC, from near to far.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Distance {
    /// Only PCIe switches. The number is how many bridges the way passes.
    Switch(usize),
    /// One host bridge.
    HostBridge,
    /// Two host bridges of one NUMA node.
    Node,
    /// The link between nodes, or something unknown.
    System,
}

impl Nic {
    /// As in `0000:3b:00.0`.
    pub fn pci_address(&self) -> &str {
        self.pci.address()
    }

    /// Its NUMA node, where the firmware says.
    pub fn node(&self) -> Option<u32> {
        self.pci.node
    }

    /// Whether `name` is its interface, or a VLAN or a partition on that.
    pub fn carries(&self, name: &str) -> bool {
        let rest = self.interface.as_deref().and_then(|own| name.strip_prefix(own));
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', ':']))
    }

    pub(super) fn distance_to(&self, device: &PciDevice) -> Distance {
        let (ours, theirs) = (&self.pci.path, &device.path);
        match ours.iter().zip(theirs).take_while(|(a, b)| a == b).count() {
            0 => self.distance_to_node(device.node),
            // A virtual machine may put the devices of several nodes on one bus.
            1 if self.node() != device.node => Distance::System,
            1 => Distance::HostBridge,
            common => Distance::Switch((ours.len() + theirs.len()).saturating_sub(2 * common + 1)),
        }
    }

    pub(super) fn distance_to_node(&self, node: Option<u32>) -> Distance {
        if node.is_some() && node == self.node() { Distance::Node } else { Distance::System }
    }
}

/// Loopback, bridges and a container's `veth` are on no PCI device, and so are left out.
pub fn read_all(root: &Path) -> Vec<Nic> {
    let class = root.join("sys/class");
    let mut nics = Vec::<Nic>::new();
    let mut add =
        |new: Nic| match nics.iter_mut().find(|it| (&it.pci, it.port) == (&new.pci, new.port)) {
            Some(known) => {
                known.interface = known.interface.take().or(new.interface);
                known.bytes_per_second = known.bytes_per_second.or(new.bytes_per_second);
            }
            None => nics.push(new),
        };
    for name in names(&class.join("infiniband")) {
        let device = class.join("infiniband").join(&name);
        let ports = names(&device.join("ports"));
        ports.iter().filter_map(|port| rdma_port(&device, &name, port)).for_each(&mut add);
    }
    let folder = class.join("net");
    names(&folder).iter().filter_map(|name| interface(&folder.join(name), name)).for_each(add);
    // Slingshot's devices have a class of their own.
    for name in names(&class.join("cxi")) {
        let pci = PciDevice::at(&class.join("cxi").join(&name));
        if let Some(nic) = nics.iter_mut().find(|it| Some(&it.pci) == pci.as_ref()) {
            nic.rdma_device.get_or_insert(name);
        }
    }
    nics.sort_by(|a, b| (a.pci_address(), a.port).cmp(&(b.pci_address(), b.port)));
    nics
}

fn rdma_port(device: &Path, name: &str, number: &str) -> Option<Nic> {
    let port = device.join("ports").join(number);
    // As in "4: ACTIVE" and "400 Gb/sec (4X NDR)".
    read(&port, "state").filter(|state| state.ends_with(" ACTIVE"))?;
    let gigabits = read(&port, "rate").and_then(|it| it.split(' ').next()?.parse::<f64>().ok());
    Some(Nic {
        interface: None,
        rdma_device: Some(name.into()),
        bytes_per_second: gigabits.and_then(|it| speed(it * 1e3)),
        pci: PciDevice::at(device)?,
        port: number.parse::<u32>().ok()?.checked_sub(1)?,
    })
}

fn interface(folder: &Path, name: &str) -> Option<Nic> {
    let pci = PciDevice::at(folder)?;
    // A driver that does not track its link says "unknown".
    read(folder, "operstate").filter(|state| matches!(&**state, "up" | "unknown"))?;
    let master = folder.join("master").read_link().ok();
    let master = master.as_deref().and_then(Path::file_name).and_then(|it| it.to_str());
    Some(Nic {
        interface: Some(master.unwrap_or(name).into()),
        rdma_device: None,
        bytes_per_second: read(folder, "speed").and_then(|it| speed(it.parse().ok()?)),
        pci,
        port: read(folder, "dev_port").and_then(|it| it.parse().ok()).unwrap_or(0),
    })
}

/// An unknown speed shows as -1, or as that number without a sign.
fn speed(megabits: f64) -> Option<u64> {
    (1.0..1e8).contains(&megabits).then_some((megabits * 125e3) as u64)
}
