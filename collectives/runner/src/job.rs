//! What every runner is given for a call, and what it answers.

use anyccl_hal::{DataType, Finish, Operator, Reduction, Scalar};
use anyccl_plan::{Action, Geometry, Move};
use anyccl_transport::{Fingerprint, LinkError, Message};

/// What a call adds to its Program and [`Geometry`].
#[derive(Clone, Copy, Debug)]
pub struct Job {
    /// The input buffer.
    pub input: *const u8,
    /// The output buffer.
    pub output: *mut u8,
    /// What every message, in either direction, must carry.
    pub fingerprint: Fingerprint,
    /// Whether a message's fingerprint counts the elements of its own part instead.
    pub private_sizes: bool,
    /// The final fold. The others are the same without its finish, except in an average, where each
    /// has [its own](Move::average).
    pub reduction: Reduction,
    /// What [`Action::Scale`] multiplies by.
    pub factor: Scalar,
    /// Whether the output is too large to be worth caching.
    pub bypass_cache: bool,
}

// SAFETY: it only holds the pointers; whoever runs it vouches for them.
unsafe impl Send for Job {}

impl Default for Job {
    /// A job with no buffers, which moves bytes.
    fn default() -> Self {
        Self {
            input: std::ptr::null(),
            output: std::ptr::null_mut(),
            fingerprint: Fingerprint::default(),
            private_sizes: false,
            reduction: Reduction {
                data_type: DataType::U8,
                operator: Operator::Sum,
                finish: Finish::Keep,
            },
            factor: Scalar(0),
            bypass_cache: false,
        }
    }
}

impl Job {
    /// What the messages of a move carry.
    #[inline(always)]
    pub(crate) fn fingerprint_of(&self, instruction: &Move, geometry: &Geometry) -> Fingerprint {
        if !self.private_sizes {
            return self.fingerprint;
        }
        let count = self.elements(geometry.chunk_bytes(instruction, 0)) as u64;
        Fingerprint { count, ..self.fingerprint }
    }

    /// `None` for a copy.
    #[inline(always)]
    pub(crate) fn reduction_for(&self, instruction: &Move) -> Option<Reduction> {
        let finish = match (instruction.action, self.reduction.finish) {
            (Action::Copy, _) => return None,
            (Action::Scale, _) => Finish::Multiply(self.factor),
            (_, Finish::Average(_)) => Finish::Average(instruction.average),
            (Action::Fold, _) => Finish::Keep,
            (Action::FinalFold, finish) => finish,
        };
        Some(Reduction { finish, ..self.reduction })
    }

    #[inline(always)]
    pub(crate) fn elements(&self, bytes: usize) -> usize {
        bytes >> self.reduction.data_type.size().trailing_zeros()
    }
}

/// Which way a link is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    /// To the peer.
    Send,
    /// From the peer.
    Receive,
}

/// How a poll ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// Every move has run.
    Done,
    /// There is more to do, and no link is in the way.
    Working,
    /// A lane waits for this link, to have room or a message.
    Blocked(u32, Direction),
}

/// Why a Program cannot go on.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    /// The link has ended.
    #[error("the peer on link {0} {1}")]
    Link(u32, LinkError),
    /// A message belongs to a different call. None of its data has been used.
    #[error("link {link} carries {theirs:?} in place of {ours:?}")]
    Mismatch {
        /// The link.
        link: u32,
        /// The fingerprint and the length expected.
        ours: (Fingerprint, usize),
        /// Those that arrived.
        theirs: (Fingerprint, usize),
    },
}

impl Fault {
    /// Checks a message before any of its data is used.
    #[inline(always)]
    pub(crate) fn unless_expected(
        link: u32,
        message: &Message,
        len: usize,
        fingerprint: &Fingerprint,
    ) -> Result<(), Self> {
        if message.len == len && message.fingerprint.matches(fingerprint) {
            return Ok(());
        }
        let theirs = (message.fingerprint, message.len);
        Err(Self::Mismatch { link, ours: (*fingerprint, len), theirs })
    }
}
