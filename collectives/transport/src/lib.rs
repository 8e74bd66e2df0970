//! How bytes get from one rank to another.
//!
//! A [`Link`] joins two ranks with a ring of slots in each direction. Its [`Sender`] and its
//! [`Receiver`] never block. A [`Transport`] moves the slots between the two ranks, and
//! [`payload`] decides where each message's bytes travel.
//!
//! This crate is internal to anyccl, and may change in any release.

mod arena;
mod connection;
mod encryption;
mod error;
mod link;
pub mod payload;
mod ring;
mod socket;
mod transport;
pub mod transports;
mod watch;

pub use arena::{Arena, ArenaPlace, ArenaRings};
pub use connection::{Connection, Direction};
pub use encryption::{
    Cipher, Decryptor, Encryption, Encryptor, KeyExchange, RECORD_BYTES, Tampered, cipher_pair,
    encrypted_len,
};
pub use error::LinkError;
pub use link::{Link, Message, Receiver, Sender, local_link};
pub use ring::{
    COUNTER_START, Consumer, Fingerprint, Producer, RING_DEPTH, Ring, RingMemory, Segment, SlotSize,
};
pub use socket::LinkSocket;
pub use transport::{
    Destination, Directions, Inbound, Outbound, Path, Transport, TransportKind, Wakeup, Wiring,
};
pub use watch::{Doorbell, Watch};

// `tests/loom.rs` gives loom's in their place.
use std::sync::atomic;
