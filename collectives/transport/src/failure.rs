use std::fmt::Display;

use serde::{Deserialize, Serialize};

/// What ended a communicator or its start-up, in a form that travels between ranks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    /// What sort of thing happened.
    pub kind: FailureKind,
    /// The whole story, which reads the same on every rank.
    pub message: String,
}

/// The sorts of [`Failure`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FailureKind {
    /// A setting is wrong.
    Config,
    /// Ranks disagree.
    Mismatch,
    /// A peer is gone or cannot be reached.
    Remote,
    /// Nothing moved for too long.
    Timeout,
    /// This rank aborted.
    Aborted,
    /// The operating system or a store refused something.
    System,
}

impl FailureKind {
    /// A failure of this kind.
    #[cold]
    pub fn because(self, message: impl Display) -> Failure {
        Failure { kind: self, message: message.to_string() }
    }
}

impl Failure {
    /// How this failure of `rank` looks to its peers.
    pub(crate) fn seen_by_peers_of(&self, rank: u32) -> Self {
        match self.kind {
            FailureKind::Aborted | FailureKind::Config | FailureKind::System => {
                FailureKind::Remote.because(format!("rank {rank} failed: {self}"))
            }
            FailureKind::Mismatch | FailureKind::Remote | FailureKind::Timeout => self.clone(),
        }
    }
}
