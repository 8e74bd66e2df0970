//! `anyccl info`.

mod topology;

use std::fmt;
use std::path::PathBuf;

use anyccl::hal::{self, DeviceInfo};
use anyccl::{Config, Device, Keyword, Transport};
use anyccl_host::Isa;
use anyccl_os::{HostTopology, numa};
use serde::Serialize;

use crate::failure::Result;
use crate::{devices, output};
use topology::{PlacedDevice, Topology};

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn main(args: &Args) -> Result<()> {
    let selected = Device::open(&Config::new());
    let backends: Vec<_> = anyccl::backends().iter().map(|it| Backend::probe(&**it)).collect();
    let placed = backends.iter().flat_map(Backend::placed_devices).collect();
    let report = Report {
        version: anyccl::VERSION,
        selected: selected.as_ref().ok().map(|device| Selected {
            backend: device.info().backend.clone(),
            device: device.info().index,
        }),
        backends,
        plugins: Plugin::probe_all(),
        transports: (Transport::ALL.iter())
            .filter(|&&transport| transport != Transport::Auto)
            .map(|transport| {
                Availability::new(transport.name(), anyccl::probe_transport(*transport).err())
            })
            .collect(),
        topology: Topology::new(HostTopology::get(), numa::affinity(), placed),
        host_isa: Isa::best().name(),
    };
    let printed =
        if args.json { output::print_json(&report) } else { output::print(&report.to_string()) };
    // The report comes first, since it is what explains a setting that cannot be met.
    selected?;
    printed
}

#[derive(Serialize)]
struct Report {
    version: &'static str,
    selected: Option<Selected>,
    backends: Vec<Backend>,
    plugins: Vec<Plugin>,
    transports: Vec<Availability>,
    topology: Topology,
    host_isa: &'static str,
}

/// What a rank would use, with the environment as it is.
#[derive(Serialize)]
struct Selected {
    backend: String,
    device: usize,
}

#[derive(Serialize)]
struct Availability {
    name: String,
    available: bool,
    reason: Option<String>,
}

impl Availability {
    fn new(name: &str, reason: Option<String>) -> Self {
        Self { name: name.into(), available: reason.is_none(), reason }
    }
}

#[derive(Serialize)]
struct Backend {
    #[serde(flatten)]
    availability: Availability,
    devices: Vec<DeviceReport>,
}

impl Backend {
    fn unavailable(name: &str, error: &hal::Error) -> Self {
        Self { availability: Availability::new(name, Some(error.to_string())), devices: Vec::new() }
    }

    /// Opening the selected device reports a bad setting.
    fn placed_devices(&self) -> impl Iterator<Item = PlacedDevice> {
        self.devices.iter().filter_map(|DeviceReport { index, pci_address, .. }| {
            let address = pci_address.as_deref();
            let placement = Config::new().placement(address, *index).ok()?;
            Some(PlacedDevice::new(&self.availability.name, *index, address, &placement))
        })
    }

    fn probe(backend: &dyn hal::Backend) -> Self {
        let (devices, reason) = match backend.devices() {
            Ok(devices) if devices.is_empty() => (devices, Some("it has no device".into())),
            Ok(devices) => (devices, None),
            Err(error) => (Vec::new(), Some(error.to_string())),
        };
        Self {
            availability: Availability::new(backend.name(), reason),
            devices: devices
                .iter()
                .map(|own| DeviceReport::probe(backend, own, &devices))
                .collect(),
        }
    }
}

#[derive(Serialize)]
struct Plugin {
    path: String,
    #[serde(flatten)]
    backend: Backend,
}

impl Plugin {
    fn probe_all() -> Vec<Self> {
        // Opening the selected device reports a bad search path.
        let search = Config::new().plugin_search().unwrap_or_default();
        let probe = |(name, path): (String, PathBuf)| {
            let backend = match search.load(&name) {
                Ok(plugin) => Backend::probe(&plugin),
                Err(error) => Backend::unavailable(&name, &error),
            };
            Self { path: path.display().to_string(), backend }
        };
        let unreadable = |(folder, error): (PathBuf, hal::Error)| Self {
            path: folder.display().to_string(),
            backend: Backend::unavailable("*", &error),
        };
        let found = search.list().into_iter().map(probe);
        found.chain(search.unreadable().into_iter().map(unreadable)).collect()
    }
}

#[derive(Serialize)]
struct DeviceReport {
    index: usize,
    name: String,
    uuid: String,
    memory_bytes: u64,
    #[serde(skip)]
    pci_address: Option<String>,
    /// The backend's devices whose memory this one can map.
    peer_access: Vec<usize>,
    /// What joins it to those others, where the backend says.
    links: Vec<LinkReport>,
    /// Why the device could not be opened or asked.
    error: Option<String>,
}

#[derive(Serialize)]
struct LinkReport {
    name: &'static str,
    interconnect: &'static str,
    bytes_per_second: u64,
    /// The indices of the peers that have such a link.
    devices: Vec<usize>,
}

impl LinkReport {
    fn group(mut links: Vec<(hal::PeerLink, usize)>) -> Vec<Self> {
        links.sort_by_key(|(link, _)| (std::cmp::Reverse(link.bytes_per_second), link.name));
        let report = |same: &[(hal::PeerLink, usize)]| Self {
            name: same[0].0.name,
            interconnect: same[0].0.interconnect.name(),
            bytes_per_second: same[0].0.bytes_per_second,
            devices: same.iter().map(|&(_, index)| index).collect(),
        };
        links.chunk_by(|one, other| one.0 == other.0).map(report).collect()
    }
}

impl DeviceReport {
    fn probe(backend: &dyn hal::Backend, own: &DeviceInfo, all: &[DeviceInfo]) -> Self {
        let (mut peer_access, mut links, mut pci_address) = (Vec::new(), Vec::new(), None);
        let asked = backend.open(own.index).and_then(|device| {
            pci_address = device.pci_address().map(String::from);
            for peer in all {
                if device.can_access_peer(peer)? {
                    peer_access.push(peer.index);
                    let link = device.peer_link(Some(peer)).filter(|_| peer != own);
                    links.extend(link.map(|link| (link, peer.index)));
                }
            }
            Ok(())
        });
        Self {
            index: own.index,
            name: own.name.clone(),
            uuid: devices::uuid(own),
            memory_bytes: own.memory_bytes,
            pci_address,
            peer_access,
            links: LinkReport::group(links),
            error: asked.err().map(|error| error.to_string()),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "anyccl {}\n\nBackends", self.version)?;
        for backend in &self.backends {
            writeln!(f, "  {}", backend.availability)?;
            backend.devices.iter().try_for_each(|device| writeln!(f, "    {device}"))?;
        }
        if !self.plugins.is_empty() {
            writeln!(f, "\nPlug-ins")?;
        }
        for Plugin { path, backend } in &self.plugins {
            writeln!(f, "  {}\n    {path}", backend.availability)?;
            backend.devices.iter().try_for_each(|device| writeln!(f, "    {device}"))?;
        }
        writeln!(f, "\nTransports")?;
        self.transports.iter().try_for_each(|transport| writeln!(f, "  {transport}"))?;
        write!(f, "\nTopology\n{}", self.topology)?;
        writeln!(f, "\nHost kernels: {}", self.host_isa)?;
        match &self.selected {
            Some(Selected { backend, device }) => {
                writeln!(f, "Selected: {backend} device {device}")
            }
            None => Ok(()),
        }
    }
}

impl fmt::Display for Availability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.reason {
            None => write!(f, "{}: available", self.name),
            Some(reason) => write!(f, "{}: unavailable: {}", self.name, indented(reason)),
        }
    }
}

impl fmt::Display for DeviceReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let memory = output::bytes(self.memory_bytes.into());
        write!(f, "device {}: {}, {memory}; ", self.index, self.name)?;
        match &self.error {
            Some(error) => write!(f, "unusable: {}", indented(error)),
            None if self.peer_access.is_empty() => write!(f, "no peer access"),
            None => write!(f, "peer access to device {}", listed(&self.peer_access)),
        }?;
        self.links.iter().try_for_each(|LinkReport { name, bytes_per_second, devices, .. }| {
            let speed = *bytes_per_second as f64 / 1e9;
            write!(f, "\n      {name}, {speed} GB/s, to device {}", listed(devices))
        })
    }
}

fn listed(indices: &[usize]) -> String {
    indices.iter().map(usize::to_string).collect::<Vec<_>>().join(", ")
}

/// A driver's build log has many lines, which must not read as further entries.
fn indented(reason: &str) -> String {
    reason.trim_end().replace('\n', "\n      ")
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    struct Driverless;

    impl hal::Backend for Driverless {
        fn name(&self) -> &str {
            "cuda"
        }

        fn devices(&self) -> hal::Result<Vec<DeviceInfo>> {
            Err(hal::Error::Unavailable("no driver".into()))
        }

        fn open(&self, _: usize) -> hal::Result<Arc<dyn hal::Device>> {
            Err(hal::Error::Unavailable("no driver".into()))
        }
    }

    #[test]
    fn a_missing_backend_says_why() {
        let backend = Backend::probe(&Driverless);
        assert_eq!(backend.availability.to_string(), "cuda: unavailable: no driver");
        assert_eq!(
            serde_json::to_string(&backend).unwrap(),
            r#"{"name":"cuda","available":false,"reason":"no driver","devices":[]}"#
        );
    }
}
