use crate::Tampered;

/// Why a link can move nothing more. Each message follows the words "rank N".
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LinkError {
    /// The peer's end is closed.
    #[error("is gone: it exited, was killed or closed its communicator")]
    Closed,
    /// The peer raised the abort word.
    #[error("aborted the communicator")]
    Aborted,
    /// The peer broke the protocol.
    #[error("sent something that is not a message")]
    Garbled,
    /// Encrypted data failed authentication.
    #[error("sent data that was changed on the network, and failed authentication")]
    Tampered,
    /// The connection could not be made, or broke.
    #[error("cannot be reached: {0}")]
    Unreachable(String),
}

impl From<Tampered> for LinkError {
    fn from(_: Tampered) -> Self {
        Self::Tampered
    }
}

impl LinkError {
    /// This rank cannot map a file that the peer has passed.
    pub(crate) fn unmappable(why: impl std::fmt::Display) -> Self {
        Self::Unreachable(format!("its peer lacks the means to map its memory: {why}"))
    }
}
