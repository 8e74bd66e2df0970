//! What all ranks conclude from each other's peer infos.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use anyccl_hal::Interconnect;
use anyccl_transport::payload::NodePool;
use anyccl_transport::{SlotSize, TransportKind};

use super::fabric::{agree_on_network, partner_of, why_not_fabric};
use super::info::PeerInfo;
use crate::link_key::LinkKey;
use crate::net::address::Address;
use crate::net::id::Id;
use crate::{Failure, FailureKind, agreement};

/// The channel of all-pairs algorithms, where their links have smaller slots. No plan's is this high.
pub const ALL_PAIRS_CHANNEL: u16 = 1024;

/// Every rank's peer info, checked for agreement.
#[derive(Debug)]
pub struct PeerTable {
    pub infos: Vec<PeerInfo>,
    /// Each rank's number in the whole job. Unless all know different ones, it is their number
    /// here.
    pub job_ranks: Vec<u32>,
    pub slot_size: SlotSize,
    /// For the links that a rank may have to every other, where their slots are in host memory.
    pub all_pairs_slot_size: SlotSize,
    pub transport: TransportKind,
    /// What carries data where memory is not shared, unless it is libfabric and fails its test.
    network: TransportKind,
    has_fabric_failed: AtomicBool,
    /// For each machine, how many ranks it has, and whether they outnumber their cores.
    machines: HashMap<Id, (usize, bool)>,
    /// Whether ranks outnumber cores on any machine, whatever its quotas.
    pub lacks_cores: bool,
    /// The pairs that have failed the probe, lower rank first, once all ranks know them.
    failed_probes: OnceLock<HashSet<[u32; 2]>>,
}

impl PeerTable {
    /// `infos` has at least one.
    pub fn new(mut infos: Vec<PeerInfo>, transport: TransportKind) -> Result<Self, Failure> {
        // The longest list has every setting that a rank knows of, and the version comes first.
        let longest = infos.iter().map(|info| &info.agreed).max_by_key(|agreed| agreed.len());
        for (name, _) in longest.into_iter().flatten() {
            agreement::require(name, (0..).zip(infos.iter().map(|info| info.setting(name))))?;
        }
        infos.iter_mut().for_each(|info| info.agreed = Vec::new());
        if transport == TransportKind::Shm {
            require_shared_memory(&infos)?;
        }
        let network = agree_on_network(&infos, transport)?;
        let mut by_machine = HashMap::<Id, Vec<&PeerInfo>>::new();
        infos.iter().for_each(|info| by_machine.entry(info.machine).or_default().push(info));
        let lacks_cores = by_machine.values().any(|infos| lack_cores(infos));
        let machines = by_machine
            .into_iter()
            .map(|(id, infos)| (id, (infos.len(), lack_cores(&infos) || exceed_quota(&infos))));
        let has_devices = infos.iter().any(|info| info.reach.is_some());
        let chosen = infos.iter().filter_map(|info| info.slot_size).max();
        let slot_size = chosen.unwrap_or(SlotSize::usual(has_devices));
        let all_pairs_slot_size = match has_devices && chosen.is_none() {
            true => slot_size.for_all_pairs(infos.len()),
            false => slot_size,
        };
        let known: Vec<_> = infos.iter().filter_map(|info| info.job_rank).collect();
        let differ = HashSet::<&u32>::from_iter(&known).len() == infos.len();
        let job_ranks = if differ { known } else { (0..infos.len() as u32).collect() };
        let (machines, failed_probes) = (machines.collect(), OnceLock::new());
        Ok(Self {
            machines,
            lacks_cores,
            failed_probes,
            infos,
            job_ranks,
            slot_size,
            all_pairs_slot_size,
            transport,
            network,
            has_fabric_failed: false.into(),
        })
    }

    /// The number of ranks.
    pub fn size(&self) -> u32 {
        self.infos.len() as u32
    }

    /// The same on every rank, and different for any other communicator.
    pub fn communicator_id(&self) -> u64 {
        u64::from_le_bytes(self.infos[0].address.name)
    }

    pub fn transport_between(&self, a: u32, b: u32) -> TransportKind {
        let [a, b] = [a, b].map(|rank| &self.infos[rank as usize]);
        let can_share = a.host == b.host && a.unshared.is_none() && b.unshared.is_none();
        let may_share = matches!(self.transport, TransportKind::Auto | TransportKind::Shm);
        if can_share && may_share { TransportKind::Shm } else { self.network() }
    }

    /// What carries data where memory is not shared.
    pub fn network(&self) -> TransportKind {
        if self.has_fabric_failed.load(Ordering::Acquire) {
            TransportKind::Tcp
        } else {
            self.network
        }
    }

    /// Takes in that the fabric has failed its test, before any link is open.
    pub fn give_up_fabric(&self) {
        self.has_fabric_failed.store(true, Ordering::Release);
    }

    /// The rank with which `rank` tests the fabric. Either every rank has one, or none has.
    pub fn partner_on_fabric(&self, rank: u32) -> Option<u32> {
        let is_due = self.network == TransportKind::Ofi
            && !self.infos.iter().all(|info| info.has_tested_fabric);
        is_due.then(|| partner_of(rank, &Vec::from_iter(self.hosts())))?
    }

    /// Why ranks that are on several hosts have not agreed on libfabric, if any had looked for it.
    pub fn why_not_fabric(&self) -> Option<String> {
        why_not_fabric(&self.infos).filter(|_| self.hosts().any(|host| host != 0))
    }

    /// Whether a link's payloads may lie in device memory at either end, for a network card.
    pub fn may_use_device_memory(&self, rank: u32, LinkKey { peer, channel }: LinkKey) -> bool {
        let fabric = |rank: u32| self.infos[rank as usize].fabric.as_ref();
        [rank, peer].into_iter().filter_map(fabric).any(|it| it.may_use_device_memory)
            && !LinkKey::WINDOW_CHANNELS.contains(&channel)
    }

    /// Whether the two are CPUs that share memory.
    pub fn are_local_cpus(&self, a: u32, b: u32) -> bool {
        !self.has_device(a)
            && !self.has_device(b)
            && self.transport_between(a, b) == TransportKind::Shm
    }

    /// The info of `rank` in a split of [such](Self::are_local_cpus) ranks, in which it has this name.
    pub fn info_in_split(&self, rank: u32, name: Id) -> PeerInfo {
        let info = &self.infos[rank as usize];
        PeerInfo {
            job_rank: Some(self.job_ranks[rank as usize]),
            address: Address { name, tcp: Vec::new(), ..info.address },
            fabric: None,
            no_fabric: None,
            // The ranks that a split leaves out still compete for the same cores.
            crowded: self.machine_of(rank).1,
            ..info.clone()
        }
    }

    /// Whether the two have one loopback interface.
    pub fn are_near(&self, a: u32, b: u32) -> bool {
        let [a, b] = [a, b].map(|rank| &self.infos[rank as usize]);
        (a.address.network, a.clone_index) == (b.address.network, b.clone_index)
    }

    /// Whether the rank's data is on a device other than the CPU.
    pub fn has_device(&self, rank: u32) -> bool {
        self.infos[rank as usize].reach.is_some()
    }

    /// For each rank in turn, the lowest rank with which it shares memory, or else itself.
    pub fn hosts(&self) -> impl Iterator<Item = u32> {
        let mut lowest = HashMap::new();
        (0..).zip(&self.infos).map(move |(rank, info)| match self.transport_between(rank, rank) {
            TransportKind::Shm => *lowest.entry(info.host).or_insert(rank),
            _ => rank,
        })
    }

    /// Whether payloads between the two go from one device's memory straight to the other's.
    pub fn is_direct(&self, a: u32, b: u32) -> bool {
        self.known_access(a, b).unwrap_or_else(|| {
            self.failed_probes.get().is_some_and(|failed| !failed.contains(&[a.min(b), a.max(b)]))
        })
    }

    /// The same, or `None` if it is for this communicator's probe to say.
    pub fn known_access(&self, a: u32, b: u32) -> Option<bool> {
        let [one, other] = [a, b].map(|rank| &self.infos[rank as usize]);
        match (&one.reach, &other.reach) {
            (Some(_), _) if a == b => Some(true),
            (Some(ones), Some(others))
                if self.transport_between(a, b) == TransportKind::Shm
                    && one.backend == other.backend =>
            {
                ones.access_with(others)
            }
            _ => Some(false),
        }
    }

    /// The pairs of ranks that have devices of one backend on one host, lower rank first.
    pub fn device_pairs(&self) -> impl Iterator<Item = [u32; 2]> {
        let mut islands = HashMap::<_, Vec<u32>>::new();
        let ranks = (0..).zip(self.hosts()).filter(|&(rank, _)| self.has_device(rank));
        ranks.flat_map(move |(rank, host)| {
            let island = islands.entry((host, &self.infos[rank as usize].backend)).or_default();
            let lower = island.clone();
            island.push(rank);
            lower.into_iter().map(move |lower| [lower, rank])
        })
    }

    /// The worst wiring and the least bytes per second among those pairs. `None` if there is no pair, or
    /// one is not direct, or a backend has not said.
    pub fn worst_peer_link(&self) -> Option<(Interconnect, u64)> {
        let reach = |rank: u32| self.infos[rank as usize].reach.as_ref();
        let link = |[a, b]: [u32; 2]| reach(a)?.link_to(reach(b)?).filter(|_| self.is_direct(a, b));
        let links = self.device_pairs().flat_map(|[a, b]| [[a, b], [b, a]]).map(link);
        links.reduce(|one, other| {
            let (one, other) = one.zip(other)?;
            Some((one.0.min(other.0), one.1.min(other.1)))
        })?
    }

    /// How many NICs the host with the least bandwidth has, and the bytes per second of each. `None` if a
    /// host does not say.
    pub fn worst_nics(&self) -> Option<(u32, u64)> {
        let nics = |info: &PeerInfo| info.nics[usize::from(self.network == TransportKind::Ofi)];
        let total = |(count, each): (u16, u32)| (u64::from(count) * u64::from(each), count);
        let (count, each) = self.infos.iter().map(nics).min_by_key(|it| it.map(total))??;
        (count > 0 && each > 0).then(|| (count.into(), u64::from(each) * 1_000_000))
    }

    /// Takes the probe's outcome. Only the first counts.
    pub fn set_failed_probes(&self, pairs: impl Iterator<Item = [u32; 2]>) {
        let _ = self.failed_probes.set(pairs.collect());
    }

    /// Whether a link's payloads go straight between two devices. Those of windows never do.
    pub fn has_peer_access(&self, rank: u32, LinkKey { peer, channel }: LinkKey) -> bool {
        self.is_direct(rank, peer) && !LinkKey::WINDOW_CHANNELS.contains(&channel)
    }

    /// The size of a link's slots, which is the same from both ends.
    pub fn slot_size_of(&self, rank: u32, link: LinkKey) -> SlotSize {
        let may_be_many =
            matches!(link.channel, ALL_PAIRS_CHANNEL | LinkKey::POINT_TO_POINT_CHANNEL);
        match may_be_many && !self.has_peer_access(rank, link) {
            true => self.all_pairs_slot_size,
            false => self.slot_size,
        }
    }

    /// The CPUs with which `rank` has a pool, itself included.
    fn pool_ranks_of(&self, rank: u32) -> Vec<u32> {
        let can_join = |&other: &u32| self.are_local_cpus(rank, other);
        let ranks: Vec<_> = (0..self.size()).filter(can_join).collect();
        if can_join(&rank) && ranks.len() > 1 { ranks } else { Vec::new() }
    }

    /// The share of `rank` in its host's pool.
    pub fn pool_of(&self, rank: u32) -> Option<Arc<NodePool>> {
        let ranks = self.pool_ranks_of(rank);
        let position = ranks.binary_search(&rank).ok()?;
        Some(NodePool::new(self.slot_size, position as u32, ranks.len() as u32))
    }

    /// Whether the two are threads of one process, whatever their host ids.
    pub fn share_a_process(&self, a: u32, b: u32) -> bool {
        self.infos[a as usize].shares_process_with(&self.infos[b as usize])
    }

    /// Whether another rank is in the process of `rank`.
    pub fn shares_process(&self, rank: u32) -> bool {
        (0..self.size()).any(|other| other != rank && self.share_a_process(rank, other))
    }

    /// How many ranks are in the process of `rank` and on its device, itself included.
    pub fn sharers_of(&self, rank: u32) -> usize {
        self.on_device_of(rank).filter(|&other| self.share_a_process(rank, other)).count()
    }

    /// Whether a rank in another process is on the device of `rank`.
    pub fn takes_turns(&self, rank: u32) -> bool {
        self.on_device_of(rank).any(|other| !self.share_a_process(rank, other))
    }

    /// The ranks on the device of `rank`, itself included.
    fn on_device_of(&self, rank: u32) -> impl Iterator<Item = u32> {
        let device = |rank: u32| {
            let info = &self.infos[rank as usize];
            (info.machine, info.reach.as_ref().map(|reach| reach.device))
        };
        (0..self.size()).filter(move |&other| device(other) == device(rank))
    }

    /// How many ranks are on the machine of `rank`, and whether they outnumber their cores.
    pub fn machine_of(&self, rank: u32) -> (usize, bool) {
        self.machines[&self.infos[rank as usize].machine]
    }

    /// The whole CPUs of the quota of `rank`, if it has one, for each rank that shares it.
    pub fn cpu_quota_per_rank(&self, rank: u32) -> Option<u32> {
        let own = &self.infos[rank as usize];
        let (_, cpus) = own.quota?;
        let shares = |it: &&PeerInfo| (it.machine, it.quota) == (own.machine, own.quota);
        Some(cpus / self.infos.iter().filter(shares).count() as u32)
    }

    pub fn is_crowded_anywhere(&self) -> bool {
        self.machines.values().any(|&(_, crowded)| crowded)
    }
}

fn require_shared_memory(infos: &[PeerInfo]) -> Result<(), Failure> {
    if let Some((rank, why)) =
        (0..).zip(infos).find_map(|(rank, info)| Some((rank, info.why_unshared()?)))
    {
        let problem = format!("the transport is shm, but rank {rank} cannot share memory: {why}");
        return Err(FailureKind::Config.because(problem));
    }
    let usual = agreement::majority(infos.iter().map(|info| info.host));
    let Some(rank) = infos.iter().position(|info| info.host != usual.unwrap_or(infos[0].host))
    else {
        return Ok(());
    };
    let others = if usual.is_some() { "the others" } else { "rank 0" };
    Err(FailureKind::Config.because(format!(
        "the transport is shm, but rank {rank} is not on the same host as {others}, or not the same user"
    )))
}

fn lack_cores(infos: &[&PeerInfo]) -> bool {
    let words = infos.iter().map(|info| info.cores.len()).max().unwrap_or(0);
    let union =
        |word| infos.iter().filter_map(|info| info.cores.get(word)).fold(0u64, |a, b| a | b);
    let cores: u32 = (0..words).map(|word| union(word).count_ones()).sum();
    infos.len() > cores as usize || infos.iter().any(|info| info.crowded)
}

fn exceed_quota(infos: &[&PeerInfo]) -> bool {
    let mut sharers = HashMap::new();
    infos.iter().filter_map(|info| info.quota).any(|(group, cpus)| {
        *sharers.entry(group).and_modify(|ranks| *ranks += 1).or_insert(1) > cpus
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::peers::reach::Reach;

    fn info(machine: u8, cores: u64) -> PeerInfo {
        PeerInfo {
            job_rank: None,
            address: Address { network: [machine; 8], name: [0; 8], unix: true, tcp: Vec::new() },
            fabric: None,
            no_fabric: None,
            has_tested_fabric: false,
            process: [1; 8],
            pid: 1,
            hostname: String::new(),
            backend: "host".into(),
            reach: None,
            slot_size: None,
            machine: [machine; 8],
            host: [machine; 8],
            clone_index: 0,
            unshared: None,
            cores: vec![cores],
            quota: None,
            nics: [None; 2],
            crowded: false,
            agreed: Vec::new(),
        }
    }

    #[test]
    fn a_machine_is_crowded_when_ranks_outnumber_the_cores_that_they_may_use() {
        let infos = vec![info(0, 0b01), info(0, 0b10), info(1, 0b100), info(1, 0b100)];
        let peers = PeerTable::new(infos, TransportKind::Auto).unwrap();
        assert_eq!([peers.machine_of(0), peers.machine_of(3)], [(2, false), (2, true)]);
        assert!(peers.is_crowded_anywhere());
    }

    #[test]
    fn or_the_cpus_of_a_quota_that_they_share() {
        let table = |quotas: [(u64, u32); 3]| {
            let infos = quotas.map(|quota| PeerInfo { quota: Some(quota), ..info(0, u64::MAX) });
            PeerTable::new(infos.into(), TransportKind::Auto).unwrap()
        };
        let shares = [0, 1].map(|rank| table([(7, 5), (8, 3), (7, 5)]).cpu_quota_per_rank(rank));
        assert_eq!(shares, [Some(2), Some(3)]);
        assert!(!table([(7, 2); 3]).lacks_cores);
        let is_crowded = |quotas| table(quotas).is_crowded_anywhere();
        assert!(is_crowded([(7, 2); 3]) && is_crowded([(7, 4), (8, 0), (7, 4)]));
        assert!(!is_crowded([(7, 3); 3]) && !is_crowded([(7, 2), (8, 1), (7, 2)]));
    }

    #[test]
    fn the_host_with_the_least_bandwidth_gives_the_nics() {
        let worst = |hosts: [_; 2]| {
            let infos = hosts.map(|it| PeerInfo { nics: [it, Some((1, 1))], ..info(0, 1) });
            PeerTable::new(infos.into(), TransportKind::Tcp).unwrap().worst_nics()
        };
        assert_eq!(worst([Some((1, 50_000)), Some((2, 12_500))]), Some((2, 12_500_000_000)));
        assert_eq!([worst([Some((8, 50_000)), None]), worst([Some((0, 9)); 2])], [None; 2]);
    }

    #[test]
    fn clones_share_neither_memory_nor_cores_nor_loopback() {
        let infos = [0, 0, 1].map(|clone_index| info(0, 0b11).on_clone(clone_index));
        let peers = PeerTable::new(infos.into(), TransportKind::Auto).unwrap();
        let with = |peer| (peers.transport_between(0, peer), peers.are_near(0, peer));
        assert_eq!([with(1), with(2)], [(TransportKind::Shm, true), (TransportKind::Tcp, false)]);
        assert!(!peers.is_crowded_anywhere());
    }

    /// What a table says of the process of rank 0, which has the same device uuid as rank 1.
    fn sharing(infos: [PeerInfo; 2]) -> (bool, bool, usize, bool) {
        let on_gpu = |info| PeerInfo {
            reach: Some(Reach::of_ids([1; 8], [1; 8], Vec::new()).into()),
            ..info
        };
        let peers = PeerTable::new(infos.map(on_gpu).into(), TransportKind::Auto).unwrap();
        (
            peers.share_a_process(0, 1),
            peers.shares_process(0),
            peers.sharers_of(0),
            peers.takes_turns(0),
        )
    }

    #[test]
    fn host_ids_do_not_part_the_threads_of_a_process() {
        let infos = [1, 2].map(|label| PeerInfo { host: [label; 8], ..info(0, 1) }.on_clone(0));
        assert_eq!(sharing(infos), (true, true, 2, false));
    }

    #[test]
    fn equal_pids_on_clones_are_different_processes() {
        let infos = [0, 1].map(|clone_index| info(0, 1).on_clone(clone_index));
        assert_eq!(sharing(infos), (false, false, 1, false));
    }

    #[test]
    fn processes_on_one_device_take_turns() {
        let infos = [1, 2].map(|id| PeerInfo { process: [id; 8], ..info(0, 1) });
        assert_eq!(sharing(infos), (false, false, 1, true));
    }

    #[test]
    fn a_link_is_direct_only_on_one_host_where_each_device_reaches_the_other() {
        let gpu = |machine, device, peers: &[u8]| PeerInfo {
            reach: Some(
                Reach::of_ids(
                    [device; 8],
                    [1; 8],
                    (1..=3).map(|peer| ([peer; 8], peers.contains(&peer))).collect(),
                )
                .into(),
            ),
            ..info(machine, 1)
        };
        let infos = vec![
            info(0, 1),
            gpu(0, 1, &[1, 2, 3]),
            gpu(0, 2, &[1]),
            gpu(0, 3, &[]),
            gpu(1, 2, &[1]),
        ];
        let direct =
            |peers: &PeerTable, rank| [0, 1, 2, 3, 4].map(|peer| peers.is_direct(rank, peer));
        let peers = PeerTable::new(infos.clone(), TransportKind::Auto).unwrap();
        assert_eq!(peers.slot_size, SlotSize::FOR_DEVICES);
        assert_eq!(direct(&peers, 1), [false, true, false, false, false]);
        assert_eq!(peers.device_pairs().collect::<Vec<_>>(), [[1, 2], [1, 3], [2, 3]]);
        peers.set_failed_probes([].into_iter());
        assert_eq!(direct(&peers, 0), [false; 5]);
        assert_eq!(direct(&peers, 1), [false, true, true, false, false]);
        assert_eq!(direct(&peers, 3), [false, false, false, true, false]);
        let peers = PeerTable::new(infos, TransportKind::Tcp).unwrap();
        assert_eq!(direct(&peers, 1), [false, true, false, false, false]);
    }

    #[test]
    fn a_pool_has_the_cpus_that_share_memory() {
        let gpu = PeerInfo {
            reach: Some(Reach::of_ids([1; 8], [1; 8], Vec::new()).into()),
            ..info(0, 1)
        };
        let unshared = PeerInfo { unshared: Some("no memfd".into()), ..info(0, 1) };
        let infos =
            [vec![gpu, unshared], [0, 1, 0, 1, 0].map(|host| info(host, 1)).into()].concat();
        let peers = PeerTable::new(infos.clone(), TransportKind::Auto).unwrap();
        for rank in 0..7 {
            let pools: [&[u32]; 2] = [&[2, 4, 6], &[3, 5]];
            let expected = pools.into_iter().find(|it| it.contains(&rank)).unwrap_or_default();
            assert_eq!(peers.pool_ranks_of(rank), expected);
        }
        assert!(PeerTable::new(infos, TransportKind::Tcp).unwrap().pool_of(2).is_none());
    }

    #[test]
    fn ranks_have_one_host_exactly_where_they_share_memory() {
        let unshared = PeerInfo { unshared: Some("no memfd".into()), ..info(7, 1) };
        let infos = vec![unshared, info(3, 1), info(7, 1), info(3, 1), info(7, 1)];
        let hosts = |transport| PeerTable::new(infos.clone(), transport).unwrap().hosts().collect();
        let hosts: [Vec<_>; 2] = [TransportKind::Auto, TransportKind::Tcp].map(hosts);
        assert_eq!(hosts, [[0, 1, 2, 1, 2], [0, 1, 2, 3, 4]]);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn an_info_survives_encoding_and_a_cut_one_is_refused(machine: u8, cores: u64, cut: usize) {
            let bytes = info(machine, cores).to_bytes();
            prop_assert_eq!(PeerInfo::from_bytes(&bytes), Some(info(machine, cores)));
            prop_assert_eq!(PeerInfo::from_bytes(&bytes[..cut % bytes.len()]), None);
        }
    }
}
