//! Algorithms that users write.
//!
//! A [`Schedule`] comes from a [`Draft`] in the chunk language, from an MSCCL file, or from a built-in
//! algorithm. Only one that has been [proved](Schedule::prove) can run.
//!
//! ```
//! use anyccl_plan::custom::{Draft, input};
//! use anyccl_plan::{Collective, Placement};
//!
//! let n = 4;
//! let mut plan = Draft::new("my_ring", Collective::AllReduce, n, n, Placement::InPlace);
//! for chunk in 0..n {
//!     let mut sum = input(chunk, chunk);
//!     for hop in 1..n {
//!         sum = plan.reduce(sum, input((chunk + hop) % n, chunk));
//!     }
//!     for hop in 0..n - 1 {
//!         sum = plan.copy(sum, input((chunk + hop) % n, chunk));
//!     }
//! }
//! assert!(plan.finish()?.prove()?.report().ranks_fold_alike);
//! # Ok::<(), anyccl_plan::custom::Rejection>(())
//! ```

mod adapt;
mod draft;
mod emit;
mod export;
mod limits;
mod prove;
mod xml;

use std::fmt;
use std::ops::RangeInclusive;

pub use draft::{Chunks, Draft, input, output, scratch};
pub use limits::MOST_FILE_BYTES;
pub use prove::{Event, Proved};

use crate::goal::Goal;
pub use crate::goal::Postcondition;
use crate::{Action, Chunk, Collective, End, LinkId, Placement, Step, StepId};

/// Every rank's steps for one collective on a fixed number of ranks, which have yet to be proved right.
#[derive(Clone, Debug)]
pub struct Schedule {
    name: String,
    goal: Goal,
    /// Those that it claims to be right in. It runs as in the first.
    placements: Vec<Placement>,
    sizes: RangeInclusive<u64>,
    ranks: Vec<Rank>,
}

#[derive(Clone, Debug, Default)]
struct Rank {
    workers: Vec<Worker>,
    /// Where a file begins to describe it.
    line: Option<u32>,
}

/// Steps that run in order, with at most one link in each direction.
#[derive(Clone, Debug)]
struct Worker {
    send: Option<u32>,
    recv: Option<u32>,
    channel: u16,
    operations: Vec<Operation>,
}

/// One of MSCCL's steps, with the waits that lead up to it.
#[derive(Clone, Debug)]
struct Operation {
    kind: Kind,
    /// Either means nothing unless the kind uses it.
    source: Chunk,
    destination: Chunk,
    count: u32,
    after: Vec<StepId>,
    line: u32,
}

anyccl_hal::keywords! {
    enum Kind ("step type") {
        Send = "s",
        Receive = "r",
        ReceiveCopySend = "rcs",
        ReceiveReduceCopy = "rrc",
        ReceiveReduceSend = "rrs",
        ReceiveReduceCopySend = "rrcs",
        Copy = "cpy",
        Reduce = "re",
    }
}

impl Kind {
    fn receives(self) -> bool {
        !matches!(self, Self::Send | Self::Copy | Self::Reduce)
    }

    fn reads(self) -> bool {
        !matches!(self, Self::Receive | Self::ReceiveCopySend)
    }

    fn writes(self) -> bool {
        !matches!(self, Self::Send | Self::ReceiveReduceSend)
    }

    fn sends(self) -> bool {
        use Kind::*;
        matches!(self, Send | ReceiveCopySend | ReceiveReduceSend | ReceiveReduceCopySend)
    }
}

impl Operation {
    /// The first chunk of each operand that it uses.
    fn operands(&self) -> impl Iterator<Item = Chunk> + use<> {
        let source = self.kind.reads().then_some(self.source);
        source.into_iter().chain(self.kind.writes().then_some(self.destination))
    }

    fn as_step(&self, worker: &Worker) -> Step {
        let link = |peer| End::Link(LinkId { peer, channel: worker.channel });
        let (kind, source, destination) =
            (self.kind, End::Chunk(self.source), End::Chunk(self.destination));
        let sources = [
            worker.recv.filter(|_| kind.receives()).map(link),
            (kind == Kind::Reduce).then_some(destination),
            kind.reads().then_some(source),
        ];
        let sources: Vec<_> = sources.into_iter().flatten().collect();
        let destinations =
            [kind.writes().then_some(destination), worker.send.filter(|_| kind.sends()).map(link)];
        Step {
            action: if sources.len() > 1 { Action::Fold } else { Action::Copy },
            sources,
            weights: Vec::new(),
            destinations: destinations.into_iter().flatten().collect(),
            chunks: self.count,
            sized_by: None,
            after: self.after.clone(),
        }
    }
}

impl Rank {
    fn operations(&self) -> impl Iterator<Item = (&Worker, &Operation)> {
        self.workers.iter().flat_map(|worker| worker.operations.iter().map(move |it| (worker, it)))
    }

    /// How many chunks of a buffer its steps reach.
    fn extent(&self, buffer: crate::Buffer) -> u32 {
        let ends = self.operations().flat_map(|(_, operation)| {
            let within = operation.operands().filter(|first| first.buffer == buffer);
            within.map(|first| first.index.saturating_add(operation.count))
        });
        ends.max().unwrap_or(0)
    }
}

impl Schedule {
    /// What logs call it, and what `ANYCCL_ALGO` forces it by.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// `None` for a collective of the user's own.
    pub fn collective(&self) -> Option<Collective> {
        self.goal.standard().map(|(collective, _)| collective)
    }

    /// The root of a collective that has one.
    pub fn root(&self) -> Option<u32> {
        self.goal.standard().filter(|(collective, _)| collective.has_root()).map(|(_, root)| root)
    }

    /// The number of ranks.
    pub fn ranks(&self) -> u32 {
        self.ranks.len() as u32
    }

    /// How many chunks the larger of a rank's buffers has.
    pub fn chunks(&self) -> u32 {
        let (inputs, outputs) = self.goal.sizes(self.ranks());
        inputs.max(outputs)
    }

    /// The placements that it is written for.
    pub fn placements(&self) -> &[Placement] {
        &self.placements
    }

    /// The sizes in bytes, of the larger buffer, that it is meant for.
    pub fn sizes(&self) -> RangeInclusive<u64> {
        self.sizes.clone()
    }

    /// How many steps all ranks have together, not counting those that only wait.
    pub fn steps(&self) -> usize {
        self.ranks.iter().map(|rank| rank.operations().count()).sum()
    }
}

/// Why a schedule cannot be read or made, or is wrong.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rejection {
    /// The line of the file, or of the program that drafted it, unless the problem names its own.
    pub line: Option<u32>,
    /// What is wrong.
    pub problem: String,
}

impl Rejection {
    fn at(line: impl Into<Option<u32>>, problem: impl ToString) -> Self {
        Self { line: line.into(), problem: problem.to_string() }
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.line.map_or(Ok(()), |line| write!(f, "line {line}: "))?;
        f.write_str(&self.problem)
    }
}

impl std::error::Error for Rejection {}
