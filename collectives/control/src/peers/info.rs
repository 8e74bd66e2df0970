//! How a rank wants to take part, and what it tells the others about itself.

use std::sync::Arc;
use std::time::Duration;

use anyccl_os::{HostTopology, Nic, Placement, numa};
use anyccl_transport::transports::FabricAddress;
use anyccl_transport::{SlotSize, Transport, TransportKind};
use serde::{Deserialize, Serialize};

use super::probe::why_unshared;
use super::reach::{PeerAccess, Reach};
use crate::net::address::Address;
use crate::net::id::{Id, id_of, machine_id, place_id, process_id};
use crate::net::interfaces::{allows_nic, for_rdma};

/// How a rank wants to take part.
#[derive(Clone, Debug)]
pub struct Profile {
    /// Its number in the whole job, if that is known before it has one here.
    pub job_rank: Option<u32>,
    /// The name of its backend.
    pub backend: String,
    /// Its device, unless that is the CPU.
    pub reach: Option<PeerAccess>,
    /// The slots that it was told to use. Otherwise they depend on the communicator's ranks.
    pub slot_size: Option<SlotSize>,
    /// The transport that it was told to use. All ranks must agree.
    pub transport: TransportKind,
    /// Transports that its links try before the built-in ones. All ranks must have the same.
    pub extra_transports: Vec<Arc<dyn Transport>>,
    /// Whether it may use libfabric without being told to.
    pub rdma: bool,
    /// Which of its connections are encrypted. All ranks must agree.
    pub encryption: anyccl_transport::Encryption,
    /// The interfaces to listen on, separated by commas, or `None` for all.
    pub interfaces: Option<String>,
    /// Its NUMA node, and the machine's NICs with its own first.
    pub placement: Placement,
    /// Ranks with different labels count as being on different hosts.
    pub host_id: String,
    /// How long start-up may go without progress.
    pub timeout: Duration,
    /// Whether it already knows that it has to share its core.
    pub crowded: bool,
    /// Is told when one of its links does without something.
    pub warn: fn(&str),
    /// The names and values of settings on which all ranks must agree.
    pub agreed: Vec<(String, String)>,
}

/// What a rank's [`PeerInfo`] takes from its profile. A split that keeps it needs no new info.
#[derive(Debug, PartialEq, Eq)]
pub struct Terms {
    backend: String,
    has_device: bool,
    slot_size: Option<SlotSize>,
    transport: TransportKind,
    host_id: String,
    agreed: Vec<(String, String)>,
}

impl Terms {
    pub fn of(profile: &Profile) -> Self {
        Self {
            backend: profile.backend.clone(),
            has_device: profile.reach.is_some(),
            slot_size: profile.slot_size,
            transport: profile.transport,
            host_id: profile.host_id.clone(),
            agreed: profile.agreed.clone(),
        }
    }
}

#[cfg(any(test, feature = "fuzz"))]
impl Profile {
    pub(crate) fn for_tests(transport: TransportKind) -> Self {
        Self {
            job_rank: None,
            backend: "host".into(),
            reach: None,
            slot_size: None,
            transport,
            extra_transports: Vec::new(),
            rdma: true,
            encryption: anyccl_transport::Encryption::Auto,
            interfaces: None,
            placement: Placement::default(),
            host_id: String::new(),
            timeout: Duration::ZERO,
            crowded: false,
            warn: |_| {},
            agreed: Vec::new(),
        }
    }
}

/// A rank's addresses, host, device and settings. What neighbouring ranks tend to have in common
/// comes last, where a bootstrap need not repeat it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PeerInfo {
    pub(crate) job_rank: Option<u32>,
    pub(crate) address: Address,
    pub(crate) fabric: Option<FabricAddress>,
    pub(crate) process: Id,
    pub(crate) pid: u32,
    /// Its device, unless that is the CPU.
    pub(crate) reach: Option<Box<Reach>>,
    /// The cores that it may run on, as a bit mask.
    pub(super) cores: Vec<u64>,
    /// The cgroup whose CPU quota it shares, and how many whole CPUs that is.
    pub(super) quota: Option<(u64, u32)>,
    /// Its host's NICs for TCP, and for RDMA.
    pub(super) nics: [Option<Nics>; 2],
    pub(crate) backend: String,
    pub(super) slot_size: Option<SlotSize>,
    pub(super) hostname: String,
    pub(crate) machine: Id,
    /// Equal for ranks that can share memory, unless one of them says why it cannot.
    pub(crate) host: Id,
    /// Tells apart hosts that a probe has shown to be clones.
    pub(crate) clone_index: u32,
    /// Why it has no libfabric endpoint, if it has looked for one.
    pub(crate) no_fabric: Option<String>,
    /// Whether the communicator that it comes from has tested the fabric.
    pub(crate) has_tested_fabric: bool,
    pub(super) unshared: Option<String>,
    pub(super) crowded: bool,
    pub(super) agreed: Vec<(String, String)>,
}

/// How many NICs a host has, and the megabytes per second of each.
pub(super) type Nics = (u16, u32);

fn nics_of(profile: &Profile, names: Option<&str>, serve: fn(&Nic) -> bool) -> Option<Nics> {
    let is_usable = |nic: &Nic| serve(nic) && allows_nic(names, nic);
    let (count, bytes_per_second) = profile.placement.capacity(is_usable)?;
    Some((count.try_into().ok()?, (bytes_per_second / 1_000_000).try_into().ok()?))
}

impl PeerInfo {
    /// The longest encoding of a peer info.
    pub const MAX_BYTES: usize = 2048;

    pub(crate) fn new(profile: &Profile, address: Address) -> Self {
        let mut agreed = profile.agreed.clone();
        agreed.push(("ANYCCL_TRANSPORT".into(), profile.transport.to_string()));
        let usual_size = SlotSize::usual(profile.reach.is_some());
        Self {
            reach: (profile.reach.as_ref())
                .map(|it| Box::new(Reach::new(it, &profile.backend, process_id()))),
            job_rank: profile.job_rank,
            slot_size: profile.slot_size,
            fabric: None,
            no_fabric: None,
            has_tested_fabric: false,
            process: process_id(),
            pid: std::process::id(),
            hostname: rustix::system::uname().nodename().to_string_lossy().into_owned(),
            backend: profile.backend.clone(),
            machine: machine_id(),
            host: id_of(&[&place_id(), profile.host_id.as_bytes()]),
            clone_index: 0,
            unshared: matches!(profile.transport, TransportKind::Auto | TransportKind::Shm)
                .then(|| why_unshared(&address, profile.slot_size.unwrap_or(usual_size)))
                .flatten(),
            address,
            cores: allowed_cores(),
            quota: HostTopology::get().quota().map(|it| (it.group, it.whole_cpus() as u32)),
            nics: [
                nics_of(profile, profile.interfaces.as_deref(), |nic| nic.interface.is_some()),
                nics_of(profile, for_rdma(profile.interfaces.as_deref()), |nic| {
                    nic.rdma_device.is_some()
                }),
            ],
            crowded: profile.crowded,
            agreed,
        }
    }

    /// The same, on that one of the hosts which have its ids.
    pub(crate) fn on_clone(self, clone_index: u32) -> Self {
        let [machine, host] =
            [self.machine, self.host].map(|id| id_of(&[&id, &clone_index.to_le_bytes()]));
        Self { machine, host, clone_index, ..self }
    }

    /// Whether the two ranks are threads of one process. A host id does not part those, since they still
    /// have one driver and one fate. A process that was cloned with its machine keeps its id, but
    /// the machines differ.
    pub(crate) fn shares_process_with(&self, other: &Self) -> bool {
        (self.machine, self.process) == (other.machine, other.process)
    }

    /// Why the rank cannot use shared memory, if it was to.
    pub fn why_unshared(&self) -> Option<&str> {
        self.unshared.as_deref()
    }

    pub(super) fn setting(&self, name: &str) -> &str {
        self.agreed.iter().find(|(known, _)| known == name).map_or("unknown", |(_, value)| value)
    }

    /// Encodes the peer info.
    pub fn to_bytes(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("every field of a peer info has an encoding")
    }

    /// Decodes a peer info, if the bytes are one.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok()
    }
}

fn allowed_cores() -> Vec<u64> {
    let mut words = Vec::new();
    for core in numa::affinity() {
        words.resize(core / 64 + 1, 0);
        words[core / 64] |= 1 << (core % 64);
    }
    words
}
