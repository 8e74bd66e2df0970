//! What each collective means: its buffers, their lengths and aliasing, and its postcondition.

use super::{Contents, Length, Term};
use crate::Collective::*;
use crate::buffers::{Buffers, Placement};
use crate::goal::Goal;
use crate::{Buffer, Chunk, Move, Program, Shape};

/// What a proof may assume.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Terms<'a> {
    /// Nothing: a split buffer's later chunks may be short.
    Any,
    /// All chunks have one length.
    Even,
    /// A part's later chunks may be short, but are moved at full length while they are in scratch.
    Padded,
    /// The rules of a user's schedule. All chunks have one length, every rank has both buffers, either
    /// name serves in place, and no fold is marked as final.
    AsWritten(&'a Goal),
}

/// All that the verifier knows about a collective.
pub struct Contract<'a> {
    pub terms: Terms<'a>,
    pub shape: Shape,
    pub split: u32,
    pub placement: Placement,
    /// The rank whose part each chunk is.
    owners: Vec<u32>,
    /// The chunk that each rank's part is.
    parts: Vec<u32>,
}

impl<'a> Contract<'a> {
    /// `program` has the split and the order that all ranks agree on.
    pub fn new(shape: Shape, program: &Program, placement: Placement) -> Self {
        let owners: Vec<_> = match &program.order {
            Some(order) => order.ranks.to_vec(),
            None => (0..shape.ranks).collect(),
        };
        let mut parts = vec![0; owners.len()];
        (0..).zip(&owners).for_each(|(index, &owner)| parts[owner as usize] = index);
        Self { terms: Terms::Any, shape, split: program.split, placement, owners, parts }
    }

    pub fn on(self, terms: Terms<'a>) -> Self {
        Self { terms, ..self }
    }

    pub fn is_as_written(&self) -> bool {
        matches!(self.terms, Terms::AsWritten(_))
    }

    pub fn may_write_input(&self) -> bool {
        self.is_as_written() && self.placement == Placement::InPlace
    }

    /// The buffers of `rank`.
    pub fn buffers(&self, rank: u32, program: &Program) -> Buffers {
        let (sizes, own_part) = match self.terms {
            Terms::AsWritten(goal) => (goal.sizes(self.shape.ranks), goal.own_part(rank)),
            _ => (self.shape.sizes(rank, self.split), self.parts[rank as usize] * self.split),
        };
        Buffers::new(sizes, own_part, self.placement, program.scratch_chunks)
    }

    /// Whether the input of `rank` holds anything at the start.
    pub fn has_input(&self, rank: u32) -> bool {
        self.shape.sizes(rank, self.split).0 > 0
    }

    /// What output chunk `index` of `rank` must end up with, if that is laid down.
    pub fn expected(&self, rank: u32, index: u32, scaled: bool) -> Option<Contents> {
        if let Terms::AsWritten(Goal::Own(goal)) = self.terms {
            let mut inputs = goal.expected.get(&(rank, index))?.clone();
            inputs.sort_unstable();
            let counted = inputs.chunk_by(|a, b| a == b);
            return Some(Contents::of(
                counted.map(|same| (same[0].1, scaled, same[0].0, same.len() as u64)).collect(),
            ));
        }
        let Shape { collective, ranks, root } = self.shape;
        let (part, nth) = (index / self.split, index % self.split);
        let in_own_part = self.parts[rank as usize] * self.split + nth;
        let only = |rank| rank..rank + 1;
        let (ranks, index) = match collective {
            _ if self.shape.sizes(rank, self.split).1 == 0 => return None,
            Broadcast => (only(root), index),
            Reduce | AllReduce => (0..ranks, index),
            AllGather | AllGatherV | Gather | GatherV => (only(self.owners[part as usize]), nth),
            ReduceScatter | ReduceScatterV => (0..ranks, in_own_part),
            Scatter | ScatterV => (only(root), in_own_part),
            AllToAll | AllToAllV => (only(part), in_own_part),
            Barrier | Send | Recv => return None,
        };
        Some(Contents(vec![Term { ranks, index, scaled, times: 1 }]))
    }

    /// Whether chunks may differ in length, so that every move must say which it has.
    pub fn is_uneven(&self) -> bool {
        self.terms == Terms::Any
            && self.length(0, Chunk { buffer: Buffer::Input, index: 0 }) != Length::Common
    }

    /// The length of an input or output chunk of `rank`.
    pub fn length(&self, rank: u32, Chunk { buffer, index }: Chunk) -> Length {
        let is_input = buffer == Buffer::Input;
        let owner = || self.owners.get(index as usize).copied().unwrap_or(index);
        match self.shape.collective {
            _ if self.terms == Terms::Even || self.is_as_written() => Length::Common,
            _ if self.split > 1 => Length::Split(index % self.split),
            AllGatherV | GatherV => Length::Part(if is_input { rank } else { owner() }),
            ReduceScatterV | ScatterV => Length::Part(if is_input { owner() } else { rank }),
            // Even in place, since placement is each rank's own affair.
            AllToAllV if is_input => Length::Pair(rank, index),
            AllToAllV => Length::Pair(index, rank),
            _ => Length::Common,
        }
    }

    /// The length that a move of `rank` gives its `nth` chunk.
    pub fn moved_length(&self, rank: u32, instruction: &Move, nth: u32) -> Length {
        instruction.sized_by.map_or(Length::Common, |first| self.length(rank, first.plus(nth)))
    }
}
