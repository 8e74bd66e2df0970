//! Endpoints of one process: what they know of each other, what a diagnosis costs, and when a wait ends.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyccl_hal::ExportedMemory;
use anyccl_transport::{Encryption, Fingerprint, LinkError, SlotSize, TransportKind};

use super::Endpoint;
use super::pending::PendingEndpoint;
use crate::Failure;
use crate::connections::link::open_link;
use crate::connections::request::encrypts;
use crate::connections::stripes::{MOST_STRIPES, accept_stripe};
use crate::diagnosis::{Awaited, QueueId, Reporter};
use crate::export::{Export, Exporter, Import};
use crate::link_key::LinkKey;
use crate::net::socket::pair;
use crate::peers::{PeerAccess, Profile};
use crate::prober::{Pattern, ProbeFault, Prober};

const RANKS: u32 = 128;
const REPORTER: Reporter = Reporter {
    fields: |_| Vec::new(),
    needs_every_rank: |_| true,
    window_call: |_| String::new(),
    show: |_| {},
    warn: |_| {},
};

fn job() -> Vec<Endpoint> {
    let profile =
        Profile { timeout: Duration::from_secs(2), ..Profile::for_tests(TransportKind::Shm) };
    let pending = (0..RANKS).map(|_| PendingEndpoint::new(profile.clone()).unwrap());
    let ranks = Endpoint::all_local(pending.collect()).unwrap();
    ranks.iter().for_each(|rank| rank.watch(REPORTER));
    ranks
}

/// Waits until all have failed, and gives the requests that each has had on average.
fn requests_until_all_blame(guilty: u32, ranks: &[Endpoint]) -> usize {
    let deadline = Instant::now() + Duration::from_secs(60);
    for rank in ranks {
        while !rank.has_failed() {
            assert!(Instant::now() < deadline);
            sleep(Duration::from_millis(10));
        }
        assert_eq!(rank.failure().unwrap().guilty, [guilty]);
    }
    ranks.iter().map(|rank| rank.comm.requests.load(Relaxed)).sum::<usize>() / ranks.len()
}

#[test]
fn a_timeout_takes_a_few_requests_for_each_rank() {
    let ranks = job();
    for rank in ranks.iter().filter(|rank| rank.rank() != 77) {
        let log = rank.log(QueueId::Collectives);
        log.begin(1, &Fingerprint::default());
        log.wait(Awaited::Peer((rank.rank() + 1) % RANKS));
    }
    let requests = requests_until_all_blame(77, &ranks);
    assert!(requests <= 32, "{requests}");
}

#[test]
fn so_does_a_loss_that_every_rank_finds_at_once() {
    let mut ranks = job();
    drop(ranks.remove(0));
    for rank in &ranks {
        let loss = Failure::of_loss(0, LinkError::Closed, "a call");
        rank.comm.suspect(loss.into(), Vec::new());
    }
    let requests = requests_until_all_blame(0, &ranks);
    assert!(requests <= 8, "{requests}");
}

fn over_tcp(host_ids: [&str; 2]) -> Vec<Endpoint> {
    let listen = |host_id: &str| {
        let (host_id, interfaces) = (host_id.into(), Some(crate::LOOPBACK.into()));
        let profile = Profile { host_id, interfaces, ..Profile::for_tests(TransportKind::Tcp) };
        PendingEndpoint::new(profile).unwrap()
    };
    Endpoint::all_local(host_ids.map(listen).into()).unwrap()
}

#[test]
fn only_ranks_that_have_proved_to_share_a_host_are_spared_encryption() {
    let ranks = over_tcp(["a", "a"]);
    let mut infos = ranks[0].comm.peers.infos.clone();
    for unix in [[true; 2], [true, false], [false, true], [false; 2]] {
        [infos[0].address.unix, infos[1].address.unix] = unix;
        assert_eq!(encrypts(Encryption::Auto, &infos[0], &infos[1]), unix != [true; 2]);
    }
}

#[tokio::test]
async fn a_rank_accepts_no_more_stripes_than_it_may_have() {
    let (ranks, link) = (over_tcp(["a", "b"]), LinkKey { peer: 1, channel: 0 });
    let (comm, deadline) = (&ranks[0].comm, Instant::now() + Duration::from_secs(60));
    open_link(comm, link);
    while comm.links.with_open(link, |_| ()).unwrap().is_none() {
        assert!(Instant::now() < deadline);
        sleep(Duration::from_millis(1));
    }
    comm.stripes.store(MOST_STRIPES - 2, Relaxed);
    for expected in [true, true, false] {
        let (ours, mut theirs) = pair();
        accept_stripe(comm, link, ours).unwrap();
        assert_eq!(theirs.receive::<bool>(1).await.unwrap(), expected);
    }
}

#[test]
fn threads_with_different_host_ids_share_their_process() {
    for rank in over_tcp(["a", "b"]) {
        assert!(rank.shares_process() && rank.comm.app.shares_process);
        assert_eq!(rank.device_sharers(), 2);
    }
}

/// A device whose driver never returns from an export or an import.
#[derive(Debug, Default)]
struct BlockedDevice {
    is_exporting: AtomicBool,
}

impl Exporter for BlockedDevice {
    fn export(&self, _: LinkKey, _: SlotSize, _kept: Export) -> Result<ExportedMemory, Failure> {
        self.is_exporting.store(true, Relaxed);
        loop {
            std::thread::park();
        }
    }

    fn map(
        self: Arc<Self>,
        _: &ExportedMemory,
        _: Option<std::num::NonZeroU64>,
        _kept: Arc<OwnedFd>,
    ) -> Option<(u64, Box<dyn Send>)> {
        loop {
            std::thread::park();
        }
    }
}

/// Ranks that share a device are not probed.
impl Prober for BlockedDevice {
    fn export(&self, _: u32, _: Export) -> Result<ExportedMemory, ProbeFault> {
        unreachable!()
    }

    fn write(&self, _: Import, _: &Pattern) -> Result<(), ProbeFault> {
        unreachable!()
    }

    fn check(&self, _: &Pattern) -> Result<(), ProbeFault> {
        unreachable!()
    }
}

/// Two ranks that share the device.
fn pair_on(device: &Arc<BlockedDevice>) -> [Endpoint; 2] {
    let reach = Some(PeerAccess {
        device: [1; 16],
        claims: vec![([1; 16], true)],
        links: Vec::new(),
        link_to_hidden: None,
        exporter: device.clone(),
        prober: device.clone(),
        memory: None,
    });
    let timeout = Duration::from_secs(600);
    let profile = Profile { reach, timeout, ..Profile::for_tests(TransportKind::Shm) };
    let pending = [(); 2].map(|()| PendingEndpoint::new(profile.clone()).unwrap());
    Endpoint::all_local(pending.into()).unwrap().try_into().ok().unwrap()
}

#[track_caller]
fn wait_until(mut is_so: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(20);
    while !is_so() {
        assert!(Instant::now() < deadline);
        sleep(Duration::from_millis(10));
    }
}

/// Gives the rank back unless it `leaves`.
fn abort_or_leave(rank: Endpoint, leaves: bool) -> Option<Endpoint> {
    (!leaves).then_some(rank).inspect(Endpoint::abort)
}

#[test]
fn a_wait_for_memory_ends_when_its_owner_aborts_or_leaves() {
    for leaves in [false, true] {
        let (device, link) = (Arc::default(), LinkKey::point_to_point(0));
        let [owner, importer] = pair_on(&device);
        assert!(importer.take_import(link).unwrap().is_none());
        wait_until(|| device.is_exporting.load(Relaxed));
        let _owner = abort_or_leave(owner, leaves);
        wait_until(|| importer.take_import(link).is_err());
    }
}

#[test]
fn registering_goes_on_without_a_peer_that_is_blocked_but_its_memory_is_kept() {
    let [owner, _importer] = pair_on(&Arc::default());
    let (mut offers, piece) = (owner.offer(), ExportedMemory { bytes: vec![1], descriptor: None });
    assert!(!crate::Offer::extend(&mut offers, 0, &piece, None));
    offers[0].withdraw();
    sleep(Duration::from_millis(100));
    assert!(!offers[0].has_ended());
}

#[test]
fn a_wait_for_a_link_ends_when_a_peer_that_was_dialing_too_aborts_or_leaves() {
    for leaves in [false, true] {
        let ([lower, higher], link) = (pair_on(&Arc::default()), LinkKey::point_to_point(0));
        // Its own call has yet to be made.
        assert!(lower.comm.links.claim(LinkKey::point_to_point(1)));
        assert!(higher.take_sender(link).unwrap().is_none());
        sleep(Duration::from_millis(300));
        let _lower = abort_or_leave(lower, leaves);
        wait_until(|| higher.take_sender(link).is_err());
    }
}
