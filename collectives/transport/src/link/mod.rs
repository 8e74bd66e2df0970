//! Links: in each direction, a one-writer, one-reader ring of message slots.
//!
//! Both ends see only a ring. Between two ranks of one host it is the same ring, in shared memory;
//! between hosts, each end has its own and TCP or libfabric carries one to the other.

mod carrier;
mod commons;
mod connection;
mod cursor;
mod ends;
mod foreign;
mod header;
mod ofi;
mod receiver;
mod reference;
mod ring;
mod sender;
mod spares;
mod tcp;
#[cfg(test)]
mod tests;
mod watch;

pub(crate) use commons::Commons;
pub use commons::Parcel;
pub(crate) use connection::Connection;
pub use cursor::COUNTER_START;
pub(crate) use ends::Ends;
pub use ends::local_link;
pub use foreign::SINGLE_COPY_BYTES;
pub use header::{Fingerprint, SlotSize};
pub(crate) use ofi::{Fabric, FabricAddress};
pub use receiver::{Message, Receiver};
pub use reference::{Home, Reference};
pub(crate) use ring::Segment;
pub use ring::{RING_DEPTH, Ring, Slots};
pub use sender::Sender;
pub use watch::{Bell, Watch};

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
    /// The connection could not be made, or broke.
    #[error("cannot be reached: {0}")]
    Unreachable(String),
}

impl LinkError {
    /// This rank cannot map a file that the peer has passed.
    fn unmappable(why: impl std::fmt::Display) -> Self {
        Self::Unreachable(format!("its peer lacks the means to map its memory: {why}"))
    }
}
