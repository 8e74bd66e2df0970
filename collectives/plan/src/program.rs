//! A Plan as flat data, which an executor interprets.

use std::ops::Range;

use anyccl_hal::Average;

use crate::{Action, Chunk, LinkId, PartOrder, StepId};

/// How many messages a real link holds in each direction.
pub const RING_DEPTH: usize = 8;

/// Where a move reads or writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operand {
    /// Consecutive chunks, starting with this one.
    Chunk(Chunk),
    /// A message on the link at this position in [`Program::links`].
    Link(u32),
}

/// The only instruction: a [`Step`](crate::Step) whose lists are ranges of the Program's tables.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Move {
    /// What it reads, in fold order: a range of [`Program::operands`].
    pub sources: Range<u32>,
    /// What it writes: a range of [`Program::operands`].
    pub destinations: Range<u32>,
    /// What it waits for, in the same pass: a range of [`Program::dependencies`].
    pub after: Range<u32>,
    /// What it does.
    pub action: Action,
    /// For a fold, what it does in an average.
    pub average: Average,
    /// How many consecutive chunks each operand covers.
    pub chunks: u32,
    /// See [`Step::sized_by`](crate::Step::sized_by).
    pub sized_by: Option<Chunk>,
}

impl Move {
    /// Whether each of its messages is one slice of one chunk, byte for byte.
    #[inline]
    pub fn is_verbatim(&self) -> bool {
        self.chunks == 1 && !matches!(self.action, Action::Quantize(_))
    }

    /// How much of a message a slice of so many bytes takes.
    #[inline]
    pub fn bytes_in_message(&self, bytes: usize) -> usize {
        match self.action {
            Action::Quantize(quantization) => quantization.quantized_bytes(bytes),
            _ => bytes,
        }
    }
}

/// One rank's instructions, with no addresses and no sizes.
///
/// Each lane repeats its moves once for each pass. After the first pass, a move whose chunks have
/// all ended is left out, at both ends of its links. In the first it is an empty message, so that
/// every link carries the call's fingerprint.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Program {
    /// Each lane's range of [`moves`](Self::moves). None is empty.
    pub lanes: Vec<Range<u32>>,
    /// The instructions.
    pub moves: Vec<Move>,
    /// The sources and destinations of the moves.
    pub operands: Vec<Operand>,
    /// The dependencies of the moves.
    pub dependencies: Vec<StepId>,
    /// The links that it uses, each once.
    pub links: Vec<LinkId>,
    /// How many scratch chunks it uses, each one slice long.
    pub scratch_chunks: u32,
    /// Whether lanes share scratch, so that none may start a pass before all have ended the last.
    pub lockstep: bool,
    /// See [`Plan::split`](crate::Plan::split).
    pub split: u32,
    /// See [`Plan::widest`](crate::Plan::widest).
    pub widest: u32,
    /// The most that a message may hold, if its links have smaller slots than the communicator's others.
    pub message_limit: Option<usize>,
    /// See [`Plan::order`](crate::Plan::order).
    pub order: Option<PartOrder>,
    /// The line on which a user wrote each move, if one did.
    pub lines: Vec<u32>,
}

impl Program {
    /// What `instruction` reads.
    #[inline]
    pub fn sources(&self, instruction: &Move) -> &[Operand] {
        within(&self.operands, &instruction.sources)
    }

    /// What `instruction` writes.
    #[inline]
    pub fn destinations(&self, instruction: &Move) -> &[Operand] {
        within(&self.operands, &instruction.destinations)
    }

    /// What `instruction` waits for.
    #[inline]
    pub fn after(&self, instruction: &Move) -> &[StepId] {
        within(&self.dependencies, &instruction.after)
    }

    /// The moves of one lane.
    #[inline]
    pub fn lane(&self, lane: usize) -> &[Move] {
        within(&self.moves, &self.lanes[lane])
    }
}

#[inline]
fn within<'a, T>(table: &'a [T], range: &Range<u32>) -> &'a [T] {
    &table[range.start as usize..range.end as usize]
}

/// The position in [`Program::links`] of each of `ends` that is a link.
pub(crate) fn links(ends: &[Operand]) -> impl Iterator<Item = usize> {
    ends.iter().filter_map(|end| match *end {
        Operand::Chunk(_) => None,
        Operand::Link(link) => Some(link as usize),
    })
}
