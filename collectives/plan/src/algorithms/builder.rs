//! The vocabulary that the algorithms are written in.

use std::ops::Range;

use crate::{Action, Buffer, Chunk, End, LinkId, Plan, Step, StepId};

/// One end of a step, with what it says about the step's size.
#[derive(Clone, Copy)]
pub struct Place {
    end: End,
    chunks: u32,
    sized_by: Option<Chunk>,
    weight: u32,
}

impl Place {
    fn memory(buffer: Buffer, indices: Range<u32>) -> Self {
        let first = Chunk { buffer, index: indices.start };
        let sized_by = (buffer != Buffer::Scratch).then_some(first);
        Self { end: End::Chunk(first), chunks: indices.end - indices.start, sized_by, weight: 1 }
    }

    /// The same scratch chunks, holding data as long as `other`.
    pub fn sized_like(self, other: Self) -> Self {
        Self { sized_by: other.sized_by, ..self }
    }

    /// The same place, holding the sum of so many inputs. See [`Step::weights`].
    pub fn summing(self, weight: u32) -> Self {
        Self { weight, ..self }
    }
}

pub fn input(index: u32) -> Place {
    inputs(index..index + 1)
}

pub fn inputs(indices: Range<u32>) -> Place {
    Place::memory(Buffer::Input, indices)
}

pub fn output(index: u32) -> Place {
    outputs(index..index + 1)
}

pub fn outputs(indices: Range<u32>) -> Place {
    Place::memory(Buffer::Output, indices)
}

pub fn scratch(indices: Range<u32>) -> Place {
    Place::memory(Buffer::Scratch, indices)
}

/// A message from or to `peer`, as wide as the step's other ends.
pub fn link(peer: u32) -> Place {
    Place { end: End::Link(LinkId { peer, channel: 0 }), chunks: 1, sized_by: None, weight: 1 }
}

/// Collects one rank's steps.
pub struct Builder {
    pub rank: u32,
    pub ranks: u32,
    pub root: u32,
    /// See [`Plan::split`].
    pub split: u32,
    /// See [`Plan::widest`]. A rank cannot count it from its own steps, so algorithms state it.
    pub widest: u32,
    /// Where a rank stands for a host: for each, and for the end, how many inputs come before it.
    pub inputs_before: Option<Vec<u32>>,
    earlier_lanes: Vec<Vec<Step>>,
    lane: Vec<Step>,
}

impl Builder {
    pub fn new(rank: u32, ranks: u32, root: u32) -> Self {
        let (earlier_lanes, lane) = (Vec::new(), Vec::new());
        Self { rank, ranks, root, split: 1, widest: 1, inputs_before: None, earlier_lanes, lane }
    }

    /// How many inputs some ranks have. The range may go on round the ring.
    pub fn weight(&self, ranks: Range<u32>) -> u32 {
        let Some(before) = &self.inputs_before else { return ranks.end - ranks.start };
        let turn = before[self.ranks as usize];
        let up_to = |rank: u32| rank / self.ranks * turn + before[(rank % self.ranks) as usize];
        up_to(ranks.end) - up_to(ranks.start)
    }

    /// This rank's input chunk, as the source of a fold.
    pub fn own(&self, index: u32) -> Place {
        input(index).summing(self.weight(self.rank..self.rank + 1))
    }

    /// The rank `distance` places on, round the ring.
    pub fn ahead(&self, distance: u32) -> u32 {
        (self.rank + distance) % self.ranks
    }

    /// The rank `distance` places back, for a distance of at most one turn.
    pub fn behind(&self, distance: u32) -> u32 {
        self.ahead(self.ranks - distance)
    }

    /// The other ranks, starting with the next, so that no two ranks send to the same one at once.
    pub fn peers_ahead(&self) -> impl DoubleEndedIterator<Item = u32> + use<> {
        (self.rank + 1..self.ranks).chain(0..self.rank)
    }

    /// The other ranks, in the order in which [`peers_ahead`](Self::peers_ahead) brings them here.
    pub fn peers_behind(&self) -> impl Iterator<Item = u32> + use<> {
        self.peers_ahead().rev()
    }

    /// 1, 2, 4 and so on, below the number of ranks.
    pub fn doubling_distances(&self) -> impl Iterator<Item = u32> + use<> {
        (0..self.ranks.next_power_of_two().ilog2()).map(|round| 1 << round)
    }

    pub fn send(&mut self, from: Place, peers: impl IntoIterator<Item = u32>) {
        for peer in peers {
            self.copy(from, link(peer));
        }
    }

    pub fn recv(&mut self, peer: u32, to: Place) {
        self.copy(link(peer), to);
    }

    /// Joins the last step if that one has the data in hand, which saves reading it again.
    pub fn copy(&mut self, from: Place, to: Place) {
        match self.lane.last_mut() {
            Some(last) if yields(last, from) => last.destinations.push(to.end),
            _ => self.push(Action::Copy, [from], [to]),
        }
    }

    /// Folds some of the ranks' contributions.
    pub fn fold(&mut self, sources: impl IntoIterator<Item = Place>, to: Place) {
        self.push(Action::Fold, sources, [to]);
    }

    /// Folds the last of them.
    pub fn final_fold(&mut self, sources: impl IntoIterator<Item = Place>, to: Place) {
        self.push(Action::FinalFold, sources, [to]);
    }

    /// Waits for an empty message from each of `from`, then sends one to each of `to`.
    pub fn signal(
        &mut self,
        from: impl IntoIterator<Item = u32>,
        to: impl IntoIterator<Item = u32>,
    ) {
        self.push(Action::Copy, from.into_iter().map(link), to.into_iter().map(link));
    }

    /// Puts the steps that follow in a new lane.
    pub fn next_lane(&mut self) {
        self.earlier_lanes.push(std::mem::take(&mut self.lane));
    }

    pub fn last_step(&self) -> StepId {
        StepId { lane: self.earlier_lanes.len() as u32, index: self.lane.len() as u32 - 1 }
    }

    /// Makes the last step wait for one in another lane.
    pub fn only_after(&mut self, earlier: StepId) {
        self.lane.last_mut().expect("a step to hold back").after.push(earlier);
    }

    pub fn finish(mut self) -> Plan {
        self.next_lane();
        let mut lanes = self.earlier_lanes;
        // Peers are waiting, and local memory is not.
        for step in lanes.iter_mut().flatten() {
            step.destinations.sort_by_key(|end| matches!(end, End::Chunk(_)));
        }
        Plan { lanes, split: self.split, widest: self.widest, order: None }
    }

    pub fn push(
        &mut self,
        action: Action,
        sources: impl IntoIterator<Item = Place>,
        destinations: impl IntoIterator<Item = Place>,
    ) {
        let (mut chunks, mut sized_by) = (1, None);
        let mut measure = |place: Place| {
            chunks = place.chunks.max(chunks);
            sized_by = sized_by.or(place.sized_by);
            place.end
        };
        let mut weights = Vec::new();
        let weigh =
            |place: &Place| weights.extend((action != Action::Copy).then_some(place.weight));
        let sources = sources.into_iter().inspect(weigh).map(&mut measure).collect();
        let destinations = destinations.into_iter().map(&mut measure).collect();
        let after = Vec::new();
        self.lane.push(Step { sources, weights, destinations, action, chunks, sized_by, after });
    }
}

/// Whether what `step` writes is what `place` holds once it has run.
fn yields(step: &Step, place: Place) -> bool {
    let copies_it = step.action == Action::Copy && step.sources == [place.end];
    matches!(place.end, End::Chunk(_))
        && step.chunks == place.chunks
        && (copies_it || step.destinations.first() == Some(&place.end))
}
