//! How a launch can fail.

/// Why a launch was refused or stopped.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    /// The launch does not suit the kernel, and nothing ran.
    #[error("{0}")]
    Launch(String),
    /// Some of an access is outside the memory that the kernel may use.
    #[error("{0} is out of bounds")]
    OutOfBounds(String),
    /// An access is not aligned to its size.
    #[error("{0} is misaligned")]
    Misaligned(String),
    /// Threads disagree at a `bra.uni`, or wait at different barriers.
    #[error("{0} diverges")]
    Divergent(String),
    /// Two threads access the same bytes, one of them writes, and nothing orders them.
    #[error("{0}: a data race")]
    Race(String),
    /// An instruction needs a load, or a write-back of the cache, for which nothing has waited.
    #[error("{0} comes before the wait for a load or a write-back")]
    Unawaited(String),
    /// A thread ran `trap`.
    #[error("{0}: a trap")]
    Trap(String),
}
