//! How the data is shared among strands, and the strands among each host's ranks.

use std::collections::BTreeSet;
use std::ops::Range;

use crate::program::RING_DEPTH;
use crate::{Algorithm, Collective, MAX_RANKS, Plan, Step, Topology};

/// The most strands that a rank carries at a time. Each needs room for two messages on a link.
pub const MOST_PER_RANK: u32 = RING_DEPTH as u32 / 2;
/// With this many messages under way, a host's network link stays busy while some are folded.
const ENOUGH_FOR_A_HOST: u32 = 8;
/// Each is a link on every rank of its host, which a small call should not open by the hundred.
const MOST_FOR_SMALL_CALLS: u32 = 16;

/// How many strands advance side by side.
pub fn wave(algorithm: Algorithm, collective: Collective, topology: &Topology, root: u32) -> u32 {
    use {Algorithm::*, Collective::*};
    let (hosts, (mut fewest, most)) = (topology.hosts.len() as u32, topology.host_sizes());
    if collective.has_root() {
        fewest = fewest.min(topology.island_at(root).positions.len() as u32);
    }
    match (algorithm, collective) {
        // A device sends to all of its peers at once, so more agents cost it nothing, and bring their NICs.
        (HierarchicalDoubling, AllReduce) if hosts > 1 && topology.has_only_devices() => {
            fewest.min(MOST_FOR_SMALL_CALLS)
        }
        (HierarchicalDoubling | HierarchicalTree, _) | (_, Gather | Scatter) => 1,
        _ if hosts == 1 => most.min(MOST_PER_RANK * fewest),
        (HierarchicalHalving, AllReduce) => fewest,
        (HierarchicalHalving, _) => 1,
        _ => {
            let limit = (MOST_PER_RANK * fewest).min(MAX_RANKS as u32 / hosts);
            let enough = most.max(ENOUGH_FOR_A_HOST).min(limit);
            if collective.splits() { most_even(topology, enough, limit) } else { enough }
        }
    }
}

/// The number of strands, from `least` to `most`, that the ranks of every host can share most evenly.
/// A host's busiest rank keeps its other NICs waiting.
fn most_even(topology: &Topology, least: u32, most: u32) -> u32 {
    let sizes: BTreeSet<_> = topology.hosts.iter().map(|it| it.positions.len() as u32).collect();
    // In thousandths of the mean, for each size of host, the smallest first: that has the most to do.
    let busiest = |strands: u32| {
        sizes.iter().map(move |&size| 1000 * strands.next_multiple_of(size) / strands)
    };
    (least..=most).min_by_key(|&it| (busiest(it).next(), busiest(it).max())).unwrap_or(least)
}

/// What a strand is.
#[derive(Clone, Copy)]
enum Share {
    /// This many consecutive chunks of a split buffer.
    Chunks(u32),
    /// The part of every host's nth rank.
    NthParts,
    /// All the parts, so that a message can hold those of many hosts.
    AllParts,
}

pub struct Strands<'a> {
    pub topology: &'a Topology,
    pub collective: Collective,
    pub count: u32,
    /// See [`wave`].
    pub wave: u32,
    /// See [`Plan::split`].
    pub split: u32,
    /// See [`Plan::widest`].
    pub widest: u32,
    root: u32,
    share: Share,
}

impl<'a> Strands<'a> {
    /// `hosts` is any host's flat plan.
    pub fn new(
        algorithm: Algorithm,
        collective: Collective,
        topology: &'a Topology,
        root: u32,
        hosts: &Plan,
    ) -> Self {
        let wave = wave(algorithm, collective, topology, root);
        let (share, count, split, widest) = match collective.parts_buffer() {
            None => (Share::Chunks(hosts.split), wave, wave * hosts.split, hosts.widest),
            Some(_) if algorithm == Algorithm::HierarchicalHalving && topology.hosts.len() > 1 => {
                (Share::AllParts, 1, 1, topology.larger_half())
            }
            Some(_) => (Share::NthParts, topology.host_sizes().1, 1, 1),
        };
        Self { topology, collective, count, wave, split, widest, root, share }
    }

    /// The ranks that a host takes its agents from. The root's data stays in its island.
    pub fn crew(&self, host: u32) -> Range<u32> {
        match self.topology.island_at(self.root) {
            island if self.collective.has_root() && island.host == host => island.positions.clone(),
            _ => self.topology.hosts[host as usize].positions.clone(),
        }
    }

    /// A crew takes the strands of a wave in turn, starting with the root if that is among them.
    pub fn agent(&self, host: u32, strand: u32) -> u32 {
        let crew = self.crew(host);
        let first = if crew.contains(&self.root) { self.root - crew.start } else { 0 };
        crew.start + (first + strand % self.wave) % crew.len() as u32
    }

    /// The chunks of a strand that `step` of `host` is about. A small host lacks some parts.
    pub fn chunks(&self, step: &Step, host: u32, strand: u32) -> Option<Range<u32>> {
        let first = match (step.sized_by?, self.collective.parts_buffer()) {
            (own, Some(parts)) if own.buffer != parts => host,
            (chunk, _) => chunk.index,
        };
        let positions = |host: u32| &self.topology.hosts[host as usize].positions;
        match self.share {
            Share::Chunks(each) => Some(strand * each + first..strand * each + first + step.chunks),
            Share::NthParts => positions(first).clone().nth(strand as usize).map(|it| it..it + 1),
            Share::AllParts => Some(positions(first).start..positions(first + step.chunks - 1).end),
        }
    }

    /// Where the parts of `step` lie in scratch, if its hosts' parts lie at `index` in the flat plan.
    pub fn scratch_start(&self, step: &Step, index: u32) -> u32 {
        let first = step.sized_by.map_or(index, |chunk| chunk.index);
        let start = |host: u32| self.topology.hosts[host as usize].positions.start;
        start(first) - start(first - index)
    }
}
