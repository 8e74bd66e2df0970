//! What all ranks conclude from each other's cards.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::{Card, LinkKey, Transport};
use crate::control::address::Id;
use crate::link::{Commons, Slots};
use crate::{Failure, FailureKind, SlotSize, agreement};

/// With more on a machine, spare rooms would take a rank's memory past what eight ranks' rings do.
const MOST_RANKS_WITH_SPARES: usize = 6;

/// Every rank's card, checked for agreement.
#[derive(Debug)]
pub struct Roster {
    pub cards: Vec<Card>,
    /// Each rank's number in the whole job. Unless all know different ones, it is their number here.
    pub job_ranks: Vec<u32>,
    pub slot_size: SlotSize,
    pub transport: Transport,
    /// What carries data where memory is not shared.
    pub network: Transport,
    /// For each machine, how many ranks it has, and whether they outnumber their cores.
    machines: HashMap<Id, (usize, bool)>,
}

impl Roster {
    /// `cards` has at least one.
    pub fn new(mut cards: Vec<Card>, transport: Transport) -> Result<Self, Failure> {
        // The longest list has every setting that a rank knows of, and the version comes first.
        let longest = cards.iter().map(|card| &card.agreed).max_by_key(|agreed| agreed.len());
        for (name, _) in longest.into_iter().flatten() {
            agreement::require(name, (0..).zip(cards.iter().map(|card| card.setting(name))))?;
        }
        cards.iter_mut().for_each(|card| card.agreed = Vec::new());
        if transport == Transport::Shm {
            require_shared_memory(&cards)?;
        }
        let network = super::network::agree_on(&cards, transport)?;
        let mut by_machine = HashMap::<Id, Vec<&Card>>::new();
        cards.iter().for_each(|card| by_machine.entry(card.machine).or_default().push(card));
        let machines =
            by_machine.into_iter().map(|(id, cards)| (id, (cards.len(), crowded(&cards))));
        let slot_size = cards.iter().map(|card| card.slot_size).fold(cards[0].slot_size, Ord::max);
        let known: Vec<_> = cards.iter().filter_map(|card| card.job_rank).collect();
        let differ = HashSet::<&u32>::from_iter(&known).len() == cards.len();
        let job_ranks = if differ { known } else { (0..cards.len() as u32).collect() };
        Ok(Self { machines: machines.collect(), cards, job_ranks, slot_size, transport, network })
    }

    pub fn transport_between(&self, a: u32, b: u32) -> Transport {
        let [a, b] = [a, b].map(|rank| &self.cards[rank as usize]);
        let can_share = a.host == b.host && a.unshared.is_none() && b.unshared.is_none();
        let may_share = matches!(self.transport, Transport::Auto | Transport::Shm);
        if can_share && may_share { Transport::Shm } else { self.network }
    }

    /// Whether the two have one loopback interface.
    pub fn are_near(&self, a: u32, b: u32) -> bool {
        let [a, b] = [a, b].map(|rank| &self.cards[rank as usize]);
        (a.address.network, a.twin) == (b.address.network, b.twin)
    }

    /// Whether the rank's data is on a device other than the CPU.
    pub fn has_device(&self, rank: u32) -> bool {
        self.cards[rank as usize].reach.is_some()
    }

    /// For each rank in turn, the lowest rank with which it shares memory, or else itself.
    pub fn hosts(&self) -> impl Iterator<Item = u32> {
        let mut lowest = HashMap::new();
        (0..).zip(&self.cards).map(move |(rank, card)| match self.transport_between(rank, rank) {
            Transport::Shm => *lowest.entry(card.host).or_insert(rank),
            _ => rank,
        })
    }

    /// Whether payloads between the two go from one device's memory straight to the other's.
    pub fn is_direct(&self, a: u32, b: u32) -> bool {
        match (&self.cards[a as usize].reach, &self.cards[b as usize].reach) {
            (Some(_), _) if a == b => true,
            (Some((one, ones_peers)), Some((other, others_peers))) => {
                self.transport_between(a, b) == Transport::Shm
                    && ones_peers.contains(other)
                    && others_peers.contains(one)
            }
            _ => false,
        }
    }

    /// The layout of a link of `rank`. Its peer comes to the same.
    pub fn slots_of(&self, rank: u32, LinkKey { peer, channel }: LinkKey) -> Slots {
        let is_for_windows = LinkKey::WINDOW_CHANNELS.contains(&channel);
        let takes_spares = rank != peer
            && !is_for_windows
            && !(self.has_device(rank) || self.has_device(peer))
            && self.transport_between(rank, peer) == Transport::Shm
            && self.machine_of(rank).0 <= MOST_RANKS_WITH_SPARES;
        if takes_spares {
            Slots::with_spares(self.slot_size)
        } else if self.is_direct(rank, peer) && !is_for_windows {
            Slots::heads_only(self.slot_size)
        } else {
            self.slot_size.into()
        }
    }

    /// The CPUs with which `rank` has a commons, itself included. Two have nobody to pass a payload on to.
    fn commoners_of(&self, rank: u32) -> Vec<u32> {
        let can_join = |&other: &u32| {
            !self.has_device(other) && self.transport_between(rank, other) == Transport::Shm
        };
        let ranks: Vec<_> = (0..self.cards.len() as u32).filter(can_join).collect();
        if can_join(&rank) && ranks.len() > 2 { ranks } else { Vec::new() }
    }

    /// The share of `rank` in a commons, which the lowest of its ranks founds.
    pub fn commons_of(&self, rank: u32) -> Option<Arc<Commons>> {
        let ranks = self.commoners_of(rank);
        Some(Commons::new(self.slot_size, ranks.len(), *ranks.first()? == rank))
    }

    pub fn share_a_process(&self, a: u32, b: u32) -> bool {
        let place = |rank: u32| (self.cards[rank as usize].host, self.cards[rank as usize].process);
        place(a) == place(b)
    }

    /// Whether another rank is in the process of `rank`.
    pub fn shares_process(&self, rank: u32) -> bool {
        let process = self.cards[rank as usize].process;
        self.cards.iter().filter(|card| card.process == process).count() > 1
    }

    /// How many ranks are in the process of `rank` and on its device, itself included.
    pub fn sharers_of(&self, rank: u32) -> usize {
        let place =
            |card: &Card| (card.host, card.process, card.reach.as_ref().map(|reach| reach.0));
        self.cards.iter().filter(|card| place(card) == place(&self.cards[rank as usize])).count()
    }

    /// Whether a rank in another process is on the device of `rank`.
    pub fn takes_turns(&self, rank: u32) -> bool {
        let device = |card: &Card| (card.machine, card.reach.as_ref().map(|reach| reach.0));
        let own = &self.cards[rank as usize];
        self.cards.iter().any(|card| device(card) == device(own) && card.process != own.process)
    }

    /// How many ranks are on the machine of `rank`, and whether they outnumber their cores.
    pub fn machine_of(&self, rank: u32) -> (usize, bool) {
        self.machines[&self.cards[rank as usize].machine]
    }

    pub fn is_crowded_anywhere(&self) -> bool {
        self.machines.values().any(|&(_, crowded)| crowded)
    }
}

fn require_shared_memory(cards: &[Card]) -> Result<(), Failure> {
    if let Some((rank, why)) =
        (0..).zip(cards).find_map(|(rank, card)| Some((rank, card.why_unshared()?)))
    {
        let problem = format!("the transport is shm, but rank {rank} cannot share memory: {why}");
        return Err(FailureKind::Config.because(problem));
    }
    let usual = agreement::majority(cards.iter().map(|card| card.host));
    let Some(rank) = cards.iter().position(|card| card.host != usual.unwrap_or(cards[0].host))
    else {
        return Ok(());
    };
    let others = if usual.is_some() { "the others" } else { "rank 0" };
    Err(FailureKind::Config.because(format!(
        "the transport is shm, but rank {rank} is not on the same host as {others}, or not the same user"
    )))
}

fn crowded(cards: &[&Card]) -> bool {
    let words = cards.iter().map(|card| card.cores.len()).max().unwrap_or(0);
    let union =
        |word| cards.iter().filter_map(|card| card.cores.get(word)).fold(0u64, |a, b| a | b);
    let cores: u32 = (0..words).map(|word| union(word).count_ones()).sum();
    cards.len() > cores as usize || cards.iter().any(|card| card.crowded)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::control::address::Address;

    fn card(machine: u8, cores: u64) -> Card {
        Card {
            job_rank: None,
            address: Address { network: [machine; 8], name: [0; 8], unix: true, tcp: Vec::new() },
            fabric: None,
            process: [1; 8],
            pid: 1,
            hostname: String::new(),
            backend: "host".into(),
            reach: None,
            slot_size: SlotSize::FOR_CPUS,
            machine: [machine; 8],
            host: [machine; 8],
            twin: 0,
            unshared: None,
            cores: vec![cores],
            crowded: false,
            agreed: Vec::new(),
        }
    }

    #[test]
    fn a_machine_is_crowded_when_ranks_outnumber_the_cores_that_they_may_use() {
        let cards = vec![card(0, 0b01), card(0, 0b10), card(1, 0b100), card(1, 0b100)];
        let roster = Roster::new(cards, Transport::Auto).unwrap();
        assert_eq!([roster.machine_of(0), roster.machine_of(3)], [(2, false), (2, true)]);
        assert!(roster.is_crowded_anywhere());
    }

    #[test]
    fn clones_share_neither_memory_nor_cores_nor_loopback() {
        let cards = [0, 0, 1].map(|twin| card(0, 0b11).on_twin(twin));
        let roster = Roster::new(cards.into(), Transport::Auto).unwrap();
        let with = |peer| (roster.transport_between(0, peer), roster.are_near(0, peer));
        assert_eq!([with(1), with(2)], [(Transport::Shm, true), (Transport::Tcp, false)]);
        assert!(!roster.is_crowded_anywhere());
    }

    #[test]
    fn a_link_is_direct_only_on_one_host_where_each_device_reaches_the_other() {
        let gpu = |machine, device, peers: &[u8]| Card {
            reach: Some(([device; 8], peers.iter().map(|&peer| [peer; 8]).collect())),
            slot_size: SlotSize::FOR_DEVICES,
            ..card(machine, 1)
        };
        let cards = vec![
            card(0, 1),
            gpu(0, 1, &[1, 2, 3]),
            gpu(0, 2, &[1]),
            gpu(0, 3, &[]),
            gpu(1, 2, &[1]),
        ];
        let direct =
            |roster: &Roster, rank| [0, 1, 2, 3, 4].map(|peer| roster.is_direct(rank, peer));
        let roster = Roster::new(cards.clone(), Transport::Auto).unwrap();
        assert_eq!(roster.slot_size, SlotSize::FOR_DEVICES);
        assert_eq!(direct(&roster, 0), [false; 5]);
        assert_eq!(direct(&roster, 1), [false, true, true, false, false]);
        assert_eq!(direct(&roster, 3), [false, false, false, true, false]);
        let roster = Roster::new(cards, Transport::Tcp).unwrap();
        assert_eq!(direct(&roster, 1), [false, true, false, false, false]);
    }

    #[test]
    fn only_a_few_cpus_that_share_memory_have_spare_rooms() {
        let gpu = Card { reach: Some(([1; 8], Vec::new())), ..card(0, 1) };
        let spares = |cpus| {
            let mut cards = vec![card(1, 1), gpu.clone()];
            cards.resize(2 + cpus, card(0, 1));
            let roster = Roster::new(cards, Transport::Auto).unwrap();
            let between =
                |rank, peer| roster.slots_of(rank, LinkKey { peer, channel: 0 }).has_spares;
            [0, 1, 2, 3].map(|peer| [between(2, peer), between(peer, 2)])
        };
        let most = MOST_RANKS_WITH_SPARES - 1;
        assert_eq!(spares(most), [[false; 2], [false; 2], [false; 2], [true; 2]]);
        assert_eq!(spares(most + 1), [[false; 2]; 4]);
    }

    #[test]
    fn a_commons_takes_three_cpus_that_share_memory() {
        let gpu = Card { reach: Some(([1; 8], Vec::new())), ..card(0, 1) };
        let unshared = Card { unshared: Some("no memfd".into()), ..card(0, 1) };
        let cards =
            [vec![gpu, unshared], [0, 1, 0, 1, 0].map(|host| card(host, 1)).into()].concat();
        let roster = Roster::new(cards.clone(), Transport::Auto).unwrap();
        for rank in 0..7 {
            let expected: &[u32] = if [2, 4, 6].contains(&rank) { &[2, 4, 6] } else { &[] };
            assert_eq!(roster.commoners_of(rank), expected);
        }
        assert!(Roster::new(cards, Transport::Tcp).unwrap().commons_of(2).is_none());
    }

    #[test]
    fn ranks_have_one_host_exactly_where_they_share_memory() {
        let unshared = Card { unshared: Some("no memfd".into()), ..card(7, 1) };
        let cards = vec![unshared, card(3, 1), card(7, 1), card(3, 1), card(7, 1)];
        let hosts = |transport| Roster::new(cards.clone(), transport).unwrap().hosts().collect();
        let hosts: [Vec<_>; 2] = [Transport::Auto, Transport::Tcp].map(hosts);
        assert_eq!(hosts, [[0, 1, 2, 1, 2], [0, 1, 2, 3, 4]]);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_card_survives_encoding_and_a_cut_one_is_refused(machine: u8, cores: u64, cut: usize) {
            let bytes = card(machine, cores).to_bytes();
            prop_assert_eq!(Card::from_bytes(&bytes), Some(card(machine, cores)));
            prop_assert_eq!(Card::from_bytes(&bytes[..cut % bytes.len()]), None);
        }
    }
}
