//! Sharing a machine's NICs among its ranks. Each rank decides by itself, before it knows the others.

use super::nics::{Distance, Nic};
use crate::pci::PciDevice;

/// What a NIC that does not say its speed is taken to have: 10 Gb/s.
const USUAL_BYTES_PER_SECOND: u64 = 1_250_000_000;

/// What a rank knows of where it runs.
#[derive(Clone, Copy)]
pub struct RankSite<'a> {
    /// The PCI address of its device. Without one that the machine shows, it goes by its CPUs.
    pub device: Option<&'a str>,
    /// The CPUs on which it may run.
    pub affinity: &'a [usize],
    /// Its number among the ranks of its host.
    pub local_rank: usize,
    /// Whether the user's settings allow a NIC. The others come last.
    pub is_wanted: &'a dyn Fn(&Nic) -> bool,
}

/// Where a rank's threads and buffers belong, and which NICs it takes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    /// The NUMA node of its device, or else the only one on which it may run.
    pub node: Option<u32>,
    /// All of the machine's NICs, best first: by speed in steps of a factor of two, and then by distance.
    /// Among equals, those of this rank's share come first.
    pub nics: Vec<Nic>,
    /// How many of the first are its share. Where ranks outnumber NICs, it has one in common with others.
    pub own_nics: usize,
    /// How far those are.
    pub distance: Option<Distance>,
}

/// NICs with equal keys are equally good for a rank, and the least key is the best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    is_unwanted: bool,
    halvings_of_speed: u32,
    distance: Distance,
    lacks_rdma: bool,
}

type Ranking<'a> = Vec<(Key, &'a Nic)>;

impl Placement {
    /// Devices of one kind that are equally near to some NICs share them out, in the order of their
    /// addresses. That holds even where a rank's driver shows it only its own device.
    pub(super) fn of_device(
        device: &PciDevice,
        all: &[PciDevice],
        nics: &[Nic],
        is_wanted: &dyn Fn(&Nic) -> bool,
    ) -> Self {
        let ranking = |device| ranking(nics, is_wanted, |nic| nic.distance_to(device));
        let alike = all.iter().filter(|it| it.kind == device.kind);
        let alike: Vec<_> = alike.map(|it| (it, ranking(it))).collect();
        Self::new(device.node, &ranking(device), |group| {
            let has_group = |ranking: &Ranking<'_>| groups(ranking).any(|it| it == group);
            let sharers: Vec<_> = alike.iter().filter(|(_, it)| has_group(it)).collect();
            let nth = sharers.iter().position(|(it, _)| *it == device).unwrap_or(0);
            let start = |nth: usize| nth * group.len() / sharers.len().max(1);
            (start(nth), start(nth + 1) - start(nth))
        })
    }

    /// The ranks of a node take its NICs in turn.
    pub(super) fn of_cpu(
        node: Option<u32>,
        nodes: usize,
        nics: &[Nic],
        site: &RankSite<'_>,
    ) -> Self {
        let ranking = ranking(nics, site.is_wanted, |nic| nic.distance_to_node(node));
        Self::new(node, &ranking, |group| {
            // Launchers fill the nodes one by one, or deal ranks to them in turn. A further step
            // whenever both have come round keeps the NICs even either way.
            let mut multiples = (1..=nodes).map(|times| times * group.len());
            let period = multiples.find(|it| it.is_multiple_of(nodes));
            let period = period.filter(|_| node.is_some() && nodes > 1);
            let steps = period.map_or(0, |period| site.local_rank / period);
            (site.local_rank.wrapping_add(steps), 1)
        })
    }

    /// `share` gives where in a group of equal NICs the rank's share starts, and how many it has.
    fn new(
        node: Option<u32>,
        ranking: &Ranking<'_>,
        share: impl Fn(&[(Key, &Nic)]) -> (usize, usize),
    ) -> Self {
        let distance = ranking.first().map(|(key, _)| key.distance);
        let mut placement = Self { node, distance, ..Self::default() };
        for group in groups(ranking) {
            let (start, count) = share(group);
            if placement.nics.is_empty() {
                placement.own_nics = count.max(1);
            }
            let (before, after) = group.split_at(start % group.len());
            placement.nics.extend(after.iter().chain(before).map(|&(_, nic)| nic.clone()));
        }
        placement
    }

    /// The rank's share of the NICs.
    pub fn own(&self) -> &[Nic] {
        &self.nics[..self.own_nics]
    }

    /// Of the machine's NICs that `serve`, how many are about as fast as the fastest, and the least
    /// bytes per second among those. `None` if none says its speed.
    pub fn capacity(&self, serve: impl Fn(&Nic) -> bool) -> Option<(usize, u64)> {
        let speeds = self.nics.iter().filter(|it| serve(it)).filter_map(|it| it.bytes_per_second);
        let fastest = speeds.clone().max()?;
        let fast = speeds.filter(|&speed| halvings(fastest, speed) == 0);
        Some((fast.clone().count(), fast.min()?))
    }
}

/// Speed comes before distance, since the nearest NIC is often the slow one for management.
fn ranking<'a>(
    nics: &'a [Nic],
    is_wanted: &dyn Fn(&Nic) -> bool,
    distance: impl Fn(&Nic) -> Distance,
) -> Ranking<'a> {
    let speed = |nic: &Nic| nic.bytes_per_second.unwrap_or(USUAL_BYTES_PER_SECOND);
    let fastest = nics.iter().filter(|nic| is_wanted(nic)).map(speed).max().unwrap_or(0);
    let key = |nic| Key {
        is_unwanted: !is_wanted(nic),
        halvings_of_speed: halvings(fastest, speed(nic)),
        distance: distance(nic),
        lacks_rdma: nic.rdma_device.is_none(),
    };
    let mut ranking: Vec<_> = nics.iter().map(|nic| (key(nic), nic)).collect();
    ranking.sort_by_key(|&(key, _)| key);
    ranking
}

fn groups<'a, 'b>(ranking: &'a Ranking<'b>) -> impl Iterator<Item = &'a [(Key, &'b Nic)]> {
    ranking.chunk_by(|one, other| one.0 == other.0)
}

fn halvings(fastest: u64, speed: u64) -> u32 {
    (fastest / speed).max(1).ilog2()
}
