//! What is known of peer access before a communicator probes it: what the drivers claim, and what
//! earlier probes have found.

use std::sync::{Arc, Mutex};

use anyccl_hal::{Interconnect, Keyword, PeerLink};
use anyccl_os::lock_global;
use anyccl_transport::transports::DeviceMemory;
use serde::{Deserialize, Serialize};

use crate::export::Exporter;
use crate::net::id::{Id, id_of};
use crate::prober::Prober;

/// A rank tells of this many claims. The probe decides for any other device.
const MOST_CLAIMS: usize = 64;
/// A rank tells of its latest findings. One end's word is enough.
const MOST_FINDINGS_TOLD: usize = 32;
const MOST_FINDINGS_KEPT: usize = 4096;

/// This process's findings, oldest first: its own [`Reach::id`], a peer's, and whether access works.
static FINDINGS: Mutex<Vec<(Id, Id, bool)>> = Mutex::new(Vec::new());

/// A device that can hold the payloads of links in its own memory.
#[derive(Clone, Debug)]
pub struct PeerAccess {
    /// Its uuid.
    pub device: [u8; 16],
    /// The uuid of each device that the driver shows, and whether it claims that this one can import
    /// that one's memory. A device that does not claim its own shares none.
    pub claims: Vec<([u8; 16], bool)>,
    /// What joins it to those devices, where the backend says.
    pub links: Vec<([u8; 16], PeerLink)>,
    /// What joins it to any other.
    pub link_to_hidden: Option<PeerLink>,
    /// What exports its memory.
    pub exporter: Arc<dyn Exporter>,
    /// What tests its access to others.
    pub prober: Arc<dyn Prober>,
    /// What gives a network card its memory, unless that is forbidden.
    pub memory: Option<Arc<dyn DeviceMemory>>,
}

/// What a rank tells the others about its device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reach {
    pub device: Id,
    /// Stands for the device and the process together, since a driver may share memory with one
    /// process and not with another.
    id: Id,
    findings: Vec<(Id, bool)>,
    claims: Vec<(Id, bool)>,
    /// For each claim.
    speeds: Vec<Option<Speed>>,
    speed_to_hidden: Option<Speed>,
}

/// A [`PeerLink`] in a few bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Speed {
    interconnect: u8,
    megabytes_per_second: u32,
}

impl Speed {
    const MEGABYTE: u64 = 1_000_000;

    fn of(link: PeerLink) -> Self {
        let megabytes = (link.bytes_per_second / Self::MEGABYTE).try_into().unwrap_or(u32::MAX);
        Self { interconnect: link.interconnect as u8, megabytes_per_second: megabytes }
    }
}

impl Reach {
    pub fn new(access: &PeerAccess, backend: &str, process: Id) -> Self {
        let id = |uuid: &[u8; 16]| id_of(&[backend.as_bytes(), uuid]);
        let claims = access.claims.iter().take(MOST_CLAIMS).map(|(uuid, claim)| (id(uuid), *claim));
        let speed = |(uuid, _): &(_, _)| look_up(&access.links, *uuid).map(Speed::of);
        Self {
            speeds: access.claims.iter().take(MOST_CLAIMS).map(speed).collect(),
            speed_to_hidden: access.link_to_hidden.map(Speed::of),
            ..Self::of_ids(id(&access.device), process, claims.collect())
        }
    }

    pub fn of_ids(device: Id, process: Id, claims: Vec<(Id, bool)>) -> Self {
        let (id, known) = (id_of(&[&device, &process]), lock_global(&FINDINGS));
        let own = known.iter().rev().filter(|(own, ..)| *own == id).take(MOST_FINDINGS_TOLD);
        let findings = own.map(|&(_, peer, works)| (peer, works)).collect();
        Self { device, id, findings, claims, speeds: Vec::new(), speed_to_hidden: None }
    }

    /// What joins the two devices, and its bytes per second, if this one's backend has said.
    pub fn link_to(&self, other: &Self) -> Option<(Interconnect, u64)> {
        let speed = match self.claims.iter().position(|(device, _)| *device == other.device) {
            Some(position) => (*self.speeds.get(position)?)?,
            None => self.speed_to_hidden?,
        };
        let interconnect = *Interconnect::ALL.get(usize::from(speed.interconnect))?;
        Some((interconnect, u64::from(speed.megabytes_per_second) * Speed::MEGABYTE))
    }

    /// `None` for a device that the driver hides from this rank.
    pub fn claim_to(&self, other: &Self) -> Option<bool> {
        let claim = |device| look_up(&self.claims, device);
        claim(other.device).or_else(|| (claim(self.device) != Some(true)).then_some(false))
    }

    /// Whether two devices of one host and backend reach each other, or `None` if only a probe can tell.
    pub fn access_with(&self, other: &Self) -> Option<bool> {
        if [self.claim_to(other), other.claim_to(self)].contains(&Some(false)) {
            return Some(false);
        }
        if self.device == other.device {
            return Some(true);
        }
        let findings = [look_up(&self.findings, other.id), look_up(&other.findings, self.id)];
        findings.into_iter().flatten().min()
    }

    /// Keeps what a probe has found in both directions, for this process's later communicators.
    pub fn remember(&self, other: &Self, works: bool) {
        let mut known = lock_global(&FINDINGS);
        known.retain(|&(own, peer, _)| (own, peer) != (self.id, other.id));
        if known.len() == MOST_FINDINGS_KEPT {
            known.remove(0);
        }
        known.push((self.id, other.id, works));
    }
}

fn look_up<K: Eq, T: Copy>(list: &[(K, T)], wanted: K) -> Option<T> {
    list.iter().find(|(id, _)| *id == wanted).map(|&(_, value)| value)
}
