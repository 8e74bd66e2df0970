//! The simulator's answer in closed form, from the same [`Model`], without building any plan.
//!
//! It follows the busiest host through the rounds of one pass. A flat algorithm is the case in which
//! each rank counts as a host.

use crate::algorithms::wave;
use crate::geometry::slice_bytes;
use crate::model::Picos;
use crate::{Algorithm, Collective, LinkClass, Model, Topology};

pub struct Estimator<'a> {
    model: &'a Model,
    topology: &'a Topology,
    algorithm: Algorithm,
    collective: Collective,
    on_device: bool,
    ranks: u32,
    /// How many take part in the algorithm's rounds, and what joins them.
    groups: u32,
    between: LinkClass,
    /// The most ranks in one of those, and what joins them.
    members: u32,
    within: LinkClass,
    /// The fewest ranks in one, who have the most strands each.
    fewest: u32,
    /// How many strands advance side by side, and how many such waves there are.
    strands: u32,
    waves: u32,
    /// The fewest ranks on a host, and the most.
    host_sizes: [u32; 2],
    /// How many messages of a round leave one host.
    sharers: u32,
    /// The ranks in the larger half of the groups.
    larger_half: u32,
}

impl<'a> Estimator<'a> {
    pub fn new(
        algorithm: Algorithm,
        collective: Collective,
        topology: &'a Topology,
        model: &'a Model,
    ) -> Self {
        use Algorithm::*;
        let (ranks, hosts) = (topology.ranks(), topology.hosts.len() as u32);
        let (on_device, (fewest, most)) = (topology.has_devices(), topology.host_sizes());
        let is_unmixed = topology.islands.len() == topology.hosts.len();
        let within = if on_device && is_unmixed { LinkClass::Device } else { LinkClass::Memory };
        let flat = Self {
            model,
            topology,
            algorithm,
            collective,
            on_device,
            ranks,
            groups: ranks,
            between: if hosts > 1 { LinkClass::Network } else { within },
            members: 1,
            within,
            fewest: 1,
            strands: 1,
            waves: 1,
            host_sizes: [fewest, most],
            sharers: most,
            larger_half: ranks.div_ceil(2),
        };
        let algorithm = match algorithm {
            Hierarchical => Ring,
            HierarchicalHalving => HalvingDoubling,
            HierarchicalDoubling => RecursiveDoubling,
            HierarchicalTree => Tree,
            _ => return flat,
        };
        let (mut strands, mut waves) = (wave(flat.algorithm, collective, topology, 0), 1);
        if !collective.splits() && algorithm == Ring {
            (strands, waves) = (strands.min(most), most.div_ceil(strands));
        }
        let (groups, members, larger_half) = (hosts, most, topology.larger_half());
        Self {
            algorithm,
            groups,
            members,
            fewest,
            strands,
            waves,
            sharers: strands,
            larger_half,
            ..flat
        }
    }

    /// The time of a call whose larger buffer has `bytes`, and its share of what its links cost.
    pub fn cost(&self, bytes: usize) -> Picos {
        self.time(bytes) + self.model.links(self.on_device, self.links())
    }

    /// The links that a typical rank has, besides a logarithmic few.
    fn links(&self) -> u32 {
        match (self.collective, self.algorithm) {
            (Collective::AllToAll, Algorithm::Bruck) => 0,
            (Collective::AllToAll, _) => self.ranks - 1,
            // Each strand's agent has one to every rank of its host.
            _ => self.strands.min(self.members - 1),
        }
    }

    fn time(&self, bytes: usize) -> Picos {
        use {Algorithm::*, Collective::*};
        let Self { ranks, groups, strands, larger_half, .. } = *self;
        let cut = |chunks: u32| bytes.div_ceil(chunks as usize);
        let (part, half) = (cut(ranks), groups.div_ceil(2));
        match (self.collective, self.algorithm) {
            (AllReduce, RecursiveDoubling) => self.in_turn(cut(strands), 1, |it| self.doubling(it)),
            (AllReduce, HalvingDoubling) => {
                2 * self.in_turn(cut(strands * groups), half, |it| self.halving(it, groups))
            }
            (AllReduce, _) => 2 * self.in_turn(cut(strands * groups), 1, |it| self.ring(it)),
            (Broadcast | Reduce, Tree) => self.pipelined(bytes, 1, |it| self.tree(it)),
            (Broadcast | Reduce, _) => self.pipelined(cut(strands), 1, |it| self.chain(it)),
            (Gather | Scatter, Tree) => self.pipelined(part, half, |it| self.gather_tree(it)),
            (Gather | Scatter, _) => self.pipelined(part, 1, |it| self.gather_direct(it)),
            (AllToAll, Bruck) => self.in_turn(part, ranks / 2, |it| self.bruck(it)),
            (AllToAll, _) => self.in_turn(part, 1, |it| self.all_pairs(it)),
            (_, Ring) => times(self.waves, self.in_turn(part, 1, |it| self.ring(it))),
            _ => self.in_turn(part, larger_half, |it| self.halving(it, ranks)),
        }
    }

    /// Each pass starts when the last has ended.
    fn in_turn(&self, chunk: usize, widest: u32, pass: impl Fn(usize) -> Picos) -> Picos {
        self.pipelined(chunk, widest, |slice| [pass(slice); 2])
    }

    /// `pass` gives the time of the first pass, and what each further one adds.
    fn pipelined(&self, chunk: usize, widest: u32, pass: impl Fn(usize) -> [Picos; 2]) -> Picos {
        let slice = slice_bytes(widest, self.model.slot_bytes).min(chunk).max(1);
        let [first, further] = pass(slice);
        first + further * chunk.saturating_sub(slice) as Picos / slice as Picos
    }

    fn doubling(&self, slice: usize) -> Picos {
        let rounds: Picos = self.cuts().map(|(_, fan)| self.round(slice, 1, fan, false)).sum();
        rounds + 2 * self.collecting(slice, 1)
    }

    /// One way: halving, or doubling.
    fn halving(&self, slice: usize, chunks: u32) -> Picos {
        let rounds = self.cuts().map(|(half, fan)| {
            let chunks = (half * chunks).div_ceil(self.groups);
            let fan = if self.algorithm == Algorithm::Bruck { 1 } else { fan };
            self.round(slice * chunks as usize, chunks, fan, false)
        });
        rounds.sum::<Picos>() + self.collecting(slice * chunks as usize, chunks)
    }

    /// One way round.
    fn ring(&self, slice: usize) -> Picos {
        // Strands hide each other's waits, except in the last round.
        let last = self.hop(slice, 1, 1) + self.wires(self.sharers, slice) - self.wire(slice);
        let round = self.round(slice, 1, 1, true);
        times(self.groups - 2, round) + round.max(last) + self.collecting(slice, 1)
    }

    fn tree(&self, slice: usize) -> [Picos; 2] {
        let depth = self.cuts().count() as u32;
        let first: Picos =
            (1..=depth).map(|fan| self.hop(slice, 1, 1) + self.ends(fan - 1, slice)).sum();
        [first + self.collecting(slice, 1), self.busiest(slice, 1, depth, true)]
    }

    fn chain(&self, slice: usize) -> [Picos; 2] {
        let hop = self.hop(slice, 1, 1) + times(self.members - 1, self.near(slice));
        let pace = self.busiest(slice, 1, 1, true);
        let behind_the_first = pace - pace / Picos::from(self.strands);
        [times(self.groups - 1, hop) + behind_the_first + self.collecting(slice, 1), pace]
    }

    fn gather_tree(&self, slice: usize) -> [Picos; 2] {
        let bytes = |parts| slice * parts as usize;
        // The longest way leads from the last rank, through the first of each upper half.
        let (mut leader, mut first) = (0, 0);
        while leader + 1 < self.ranks {
            let child = (leader + self.ranks).div_ceil(2);
            let step = Self { between: self.topology.class_between(leader, child), ..*self };
            first += step.hop(bytes(self.ranks - child), self.ranks - child, 1);
            leader = child;
        }
        [first, self.wire(bytes(self.ranks)).max(self.ends(1, bytes(self.ranks)))]
    }

    fn gather_direct(&self, slice: usize) -> [Picos; 2] {
        let each = self.wire(slice).max(self.ends(1, slice) + self.chunks(1));
        let pace = times(self.ranks - self.members, each);
        [self.hop(slice, 1, 1) + pace, pace]
    }

    fn bruck(&self, slice: usize) -> Picos {
        let (rounds, half) = (self.cuts().count() as u32, self.ranks / 2);
        let bytes = slice * half as usize;
        let packing = 2 * (self.near(bytes) + self.chunks(half));
        times(rounds, self.round(bytes, half, 1, false) + packing) + 2 * packing
    }

    fn all_pairs(&self, slice: usize) -> Picos {
        let waits = if self.algorithm == Algorithm::Pairwise { self.ranks - 1 } else { 1 };
        let work = times(self.ranks - 1, self.ends(2, slice) + self.chunks(2));
        let wire = times(self.ranks - self.sharers, self.wires(self.sharers, slice));
        times(waits, self.model.latency(self.between)) + work.max(wire)
    }

    /// For each round of a bisection: the groups in a half, and the most partners that one serves.
    fn cuts(&self) -> impl Iterator<Item = (u32, u32)> {
        let sizes = std::iter::successors(Some(self.groups), |size| Some(size.div_ceil(2)));
        sizes.take_while(|&size| size > 1).map(|size| (size.div_ceil(2), 1 + size % 2))
    }

    /// Every strand sends to `fan` groups. `is_local` if it also collects or spreads the data.
    fn round(&self, bytes: usize, chunks: u32, fan: u32, is_local: bool) -> Picos {
        let local = if is_local { times(self.members - 1, self.near(bytes)) } else { 0 };
        (self.hop(bytes, chunks, fan) + local).max(self.busiest(bytes, chunks, fan, is_local))
    }

    /// The way of one strand's message.
    fn hop(&self, bytes: usize, chunks: u32, fan: u32) -> Picos {
        let flight = self.model.latency(self.between) + times(fan, self.wire(bytes));
        flight + self.ends(1 + fan, bytes) + self.chunks(chunks)
    }

    /// How long a round takes up the network link, or a rank if that is longer.
    fn busiest(&self, bytes: usize, chunks: u32, fan: u32, is_local: bool) -> Picos {
        let own = self.strands.div_ceil(self.members);
        let mut work = times(own, self.ends(1 + fan, bytes) + self.chunks(chunks));
        if is_local {
            work += times(own * (self.members - 1), self.near(bytes))
                + times(self.strands - own, self.near(bytes) + self.chunks(chunks));
        }
        let smallest = times(self.strands.div_ceil(self.fewest), self.ends(1 + fan, bytes));
        work.max(smallest).max(times(fan, self.wires(self.sharers, bytes)))
    }

    /// A host's agents collect a message's worth from its ranks, or spread it.
    fn collecting(&self, bytes: usize, chunks: u32) -> Picos {
        if self.members == 1 {
            return 0;
        }
        let sends = (self.strands.min(self.members) - 1).max(1);
        self.model.latency(self.within)
            + times(self.members - 1 + sends, self.near(bytes))
            + self.chunks(sends * chunks)
    }

    fn ends(&self, count: u32, bytes: usize) -> Picos {
        times(count, self.model.handling(self.between, bytes))
    }

    fn near(&self, bytes: usize) -> Picos {
        self.model.handling(self.within, bytes)
    }

    fn wire(&self, bytes: usize) -> Picos {
        self.wires(1, bytes)
    }

    /// How long the slowest host's NICs take for so many messages, which its ranks send in turn.
    fn wires(&self, count: u32, bytes: usize) -> Picos {
        let [on_smallest, on_largest] = self.host_sizes.map(|ranks| {
            let each = self.model.on_wire(self.between, bytes, ranks);
            times(count.div_ceil(self.model.wires(ranks)), each)
        });
        on_smallest.max(on_largest)
    }

    fn chunks(&self, count: u32) -> Picos {
        self.model.chunks(self.on_device, count)
    }
}

fn times(count: u32, each: Picos) -> Picos {
    Picos::from(count) * each
}
