//! How bytes get from one rank to another, and how the ranks find each other.
//!
//! The *data path* is links: a [`Sender`] and a [`Receiver`] that never block, allocate or use
//! tokio. The *control plane* runs on tokio, on one thread of the library's own. It brings
//! [`Candidate`]s together into [`Endpoint`]s, opens links when they are first needed, and spreads
//! the news of a [`Failure`].

mod control;
mod endpoint;
mod failure;
mod link;
mod rendezvous;

pub use control::address::LOOPBACK;
pub use endpoint::{Candidate, Card, Endpoint, LinkKey, Profile, Transport};
pub use failure::{Failure, FailureKind};
pub use link::{
    Bell, COUNTER_START, Fingerprint, LinkError, Message, RING_DEPTH, Receiver, SLOT_BYTES, Sender,
    Watch, local_link,
};
pub use rendezvous::{Invitation, Meeting, Store, StoreError, Venue};

/// Locks a mutex whose data no panic can leave half changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
