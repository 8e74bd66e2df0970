//! What can be wrong with Programs, and the words to say where.

use std::fmt::{self, Display, Formatter};

use super::symbols::{Contents, Joined, Length};
use crate::{Chunk, Program, Shape};

/// Why Programs do not perform their collective.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what the fields are")]
pub enum Violation {
    /// The shape is not a collective's, or there is not one Program for each rank.
    #[error(
        "{programs} programs cannot perform {} on {} ranks with root {}",
        shape.collective, shape.ranks, shape.root
    )]
    BadShape { shape: Shape, programs: usize },
    /// Ranks differ in `split` or `widest`.
    #[error("rank {rank} has {field} {value}, but rank 0 has {on_rank_0}")]
    Disagreement { rank: u32, field: &'static str, value: u32, on_rank_0: u32 },
    /// A Program's tables or sizes make no sense.
    #[error("rank {rank}: {problem}")]
    MalformedProgram { rank: u32, problem: &'static str },
    /// A move makes no sense, or names a link or a dependency that does not exist.
    #[error("{at}: {problem}")]
    MalformedMove { at: Site, problem: &'static str },
    /// A move covers more than `widest` chunks.
    #[error("{at}: covers {chunks} chunks, but messages have room for {widest}")]
    TooWide { at: Site, chunks: u32, widest: u32 },
    /// A move reaches past a buffer's end, or into a buffer that the rank does not have.
    #[error("{at}: uses {chunk}, but that buffer has {available} chunks")]
    OutOfRange { at: Site, chunk: Chunk, available: u32 },
    /// A destination is in the input.
    #[error("{at}: writes {chunk}, which is read-only")]
    WritesInput { at: Site, chunk: Chunk },
    /// A destination shares some, but not all, of its memory with another end.
    #[error("{at}: the ends that start at {written} and at {other} partly overlap")]
    PartialOverlap { at: Site, written: Chunk, other: Chunk },
    /// A move's `sized_by` does not give the length of a chunk that it reads or writes.
    #[error("{at}: moves {moved}, but {chunk} has {actual}")]
    WrongLength { at: Site, chunk: Chunk, moved: Length, actual: Length },
    /// Two lanes send on one link, or receive on one, so that its messages have no fixed order.
    #[error("{at}: lane {other_lane} uses the link with rank {peer} in the same direction")]
    SharedLink { at: Site, other_lane: u32, peer: u32 },
    /// A message would be left for the next call.
    #[error("{at}: rank {peer} never receives this message")]
    NeverReceived { at: Site, peer: u32 },
    /// A message would be taken from the next call.
    #[error("{at}: waits for a message that rank {peer} never sends")]
    NeverSent { at: Site, peer: u32 },
    /// The two ends of a message disagree on how many chunks it holds.
    #[error("{sender} sends {sent} chunks, but {receiver} expects {expected}")]
    MessageChunks { sender: Site, receiver: Site, sent: u32, expected: u32 },
    /// The two ends of a message disagree on the length of one of its chunks.
    #[error("{sender} sends {sent}, but {receiver} expects {expected}")]
    MessageLength { sender: Site, receiver: Site, sent: Length, expected: Length },
    /// Each move waits for the lane of the next, and the last for that of the first.
    #[error("deadlock: {}", Joined(cycle, "; "))]
    Deadlock { cycle: Vec<Blocked> },
    /// Two lanes use a chunk in no fixed order, and one of them writes it.
    #[error("{at}: nothing orders its use of {chunk} with that by {other}")]
    Race { at: Site, other: Site, chunk: Chunk },
    /// Lanes share scratch, and one could start the next pass while another still uses it.
    #[error("{at}: shares {chunk} with lane {other_lane}, but the lanes are not in lockstep")]
    NeedsLockstep { at: Site, other_lane: u32, chunk: Chunk },
    /// A move reads output or scratch that nothing has written.
    #[error("{at}: reads {chunk}, which is unwritten")]
    ReadsUnwritten { at: Site, chunk: Chunk },
    /// In place, a move reads input that has been overwritten through the output.
    #[error("{at}: reads {chunk}, which by then holds {holds}")]
    ReadsOverwrittenInput { at: Site, chunk: Chunk, holds: Contents },
    /// A rank's factor is applied to something other than its own unscaled input.
    #[error("{at}: scales {holds}, which is not this rank's plain input")]
    BadScale { at: Site, holds: Contents },
    /// A final fold's result is folded again.
    #[error("{at}: folds {holds}, which has already been through a final fold")]
    FoldsAfterFinal { at: Site, holds: Contents },
    /// An output chunk ends up wrong.
    #[error("rank {rank}: {chunk} holds {holds}, but should hold {expected}{}", Writer(written_by))]
    WrongResult {
        rank: u32,
        chunk: Chunk,
        holds: Contents,
        expected: Contents,
        written_by: Option<Site>,
    },
    /// An output chunk has the right sum, but an average would not have been divided.
    #[error("rank {rank}: {chunk} has not been through a final fold{}", Writer(written_by))]
    NoFinalFold { rank: u32, chunk: Chunk, written_by: Option<Site> },
    /// Two uses of a chunk are ordered, if at all, by chains too long to follow.
    #[error(
        "{at}: too many chains of waits are too long to check for races; name dependencies directly"
    )]
    TooIntricate { at: Site },
    /// A barrier lets a rank through early.
    #[error("rank {rank} can finish before rank {absent} has started")]
    LeavesEarly { rank: u32, absent: u32 },
}

/// Names a move.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Site {
    /// The rank.
    pub rank: u32,
    /// The lane.
    pub lane: u32,
    /// The position in it.
    pub index: u32,
    /// Where a user wrote it.
    pub line: Option<u32>,
}

impl Site {
    /// `program` is that of `rank`.
    pub(super) fn of(program: &Program, rank: u32, lane: usize, index: u32) -> Self {
        let line = program.lines.get((program.lanes[lane].start + index) as usize).copied();
        Self { rank, lane: lane as u32, index, line }
    }
}

impl Display for Site {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.line {
            Some(line) => write!(f, "rank {} at line {line}", self.rank),
            None => write!(f, "rank {} lane {} move {}", self.rank, self.lane, self.index),
        }
    }
}

/// Why one move cannot run before another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// The other comes before it in its lane.
    Turn,
    /// The other is among its dependencies.
    Dependency,
    /// The other sends a message that it reads.
    Message,
    /// The other frees a slot on a link that it writes.
    Room,
}

/// One wait in a deadlock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Blocked {
    /// The move at which a lane is stuck.
    pub at: Site,
    /// What it lacks.
    pub wait: Wait,
    /// The move that would provide it.
    pub on: Site,
}

impl Display for Blocked {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let what = match self.wait {
            Wait::Turn | Wait::Dependency => "the end of",
            Wait::Message => "a message from",
            Wait::Room => "room from",
        };
        write!(f, "{} waits for {what} {}", self.at, self.on)
    }
}

struct Writer<'a>(&'a Option<Site>);

impl Display for Writer<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.0 {
            Some(Site { line: Some(line), .. }) => write!(f, " (written at line {line})"),
            Some(site) => write!(f, " (written by lane {} move {})", site.lane, site.index),
            None => write!(f, " (no move writes it)"),
        }
    }
}
