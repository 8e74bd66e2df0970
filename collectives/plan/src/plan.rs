//! One rank's part in an algorithm: steps over symbolic chunks.

use std::fmt;
use std::sync::Arc;

use anyccl_hal::{Average, Quantization};

/// One of a rank's three buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Buffer {
    /// What the rank contributes. It is never written under this name.
    Input,
    /// Where its result goes. In place, it shares memory with the input.
    Output,
    /// Working memory, which keeps nothing from one pass to the next.
    Scratch,
}

/// A piece of a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Chunk {
    /// The buffer.
    pub buffer: Buffer,
    /// The position in it.
    pub index: u32,
}

impl Chunk {
    /// The chunk `nth` places after this one.
    #[inline]
    pub(crate) fn plus(self, nth: u32) -> Self {
        Self { index: self.index + nth, ..self }
    }
}

impl fmt::Display for Chunk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let buffer = match self.buffer {
            Buffer::Input => "input",
            Buffer::Output => "output",
            Buffer::Scratch => "scratch",
        };
        write!(f, "{buffer} {}", self.index)
    }
}

/// A first-in, first-out connection with another rank, in each direction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LinkId {
    /// The other rank.
    pub peer: u32,
    /// Tells apart independent connections with the same peer.
    pub channel: u16,
}

/// Where a step reads or writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// Consecutive chunks, starting with this one.
    Chunk(Chunk),
    /// One message, which holds all of the step's chunks.
    Link(LinkId),
}

/// What a step does with its sources.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Copies the only source.
    Copy,
    /// Folds the sources in order, giving a partial result. An average scales it down.
    Fold,
    /// Folds the sources in order, giving the whole result. An average divides here.
    FinalFold,
    /// Multiplies the only source by this rank's own factor. Only lowering adds it.
    Scale,
    /// Copies the only source's quantized values. Its messages have the quantized form, and its chunks
    /// are plain, apart, and first among the destinations. Only lowering adds it.
    Quantize(Quantization),
}

impl Action {
    /// What a fold of sources with these [weights](Step::weights) does in an average, if it can be part of one.
    pub(crate) fn average(self, weights: impl IntoIterator<Item = u32>) -> Option<Average> {
        Average::new(weights, self != Self::FinalFold)
    }
}

/// Names a step by its lane and its position there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StepId {
    /// The lane.
    pub lane: u32,
    /// The position in it.
    pub index: u32,
}

/// Waits for a message from every source link and for room on every destination link, then
/// applies its action and writes the result to every destination. A link appears at most once
/// among the sources and once among the destinations.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    /// What it reads, in fold order.
    pub sources: Vec<End>,
    /// For a fold, how many ranks' inputs each source holds, from which an average knows its scale.
    pub weights: Vec<u32>,
    /// What it writes.
    pub destinations: Vec<End>,
    /// What it does.
    pub action: Action,
    /// How many consecutive chunks each end covers.
    pub chunks: u32,
    /// The input or output chunks, starting with this one, whose lengths the step's chunks have.
    /// `None` is for collectives whose chunks all have one length.
    pub sized_by: Option<Chunk>,
    /// Steps of other lanes that must have finished first.
    pub after: Vec<StepId>,
}

/// Numbers a buffer's parts in another order than the ranks', so that one message can hold parts
/// that lie apart.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PartOrder {
    /// The buffer that has a part for each rank.
    pub buffer: Buffer,
    /// The rank whose part each of its chunks is.
    pub ranks: Arc<[u32]>,
}

/// One rank's steps. Lanes advance independently, and each runs its steps in order.
///
/// A large call runs the Plan once for each slice of its chunks; each run is a *pass*.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    /// The steps, by lane.
    pub lanes: Vec<Vec<Step>>,
    /// How many chunks broadcast, reduce and all-reduce cut their buffer into. For the other
    /// operations, how many each rank's part has: in a built-in, 1. The same on every rank.
    pub split: u32,
    /// No message of any rank holds more chunks than this. The same on every rank, since it sets the
    /// size of a slice.
    pub widest: u32,
    /// `None` if the nth chunk is the part of rank n. The same on every rank.
    pub order: Option<PartOrder>,
}
