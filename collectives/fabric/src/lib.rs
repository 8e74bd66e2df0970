//! Tagged messages over libfabric, which is loaded at run time.
//!
//! An [`Endpoint`] is a reliable, unconnected one with all that it needs. It meets the modes that
//! its provider asks for, and leaves two duties to its user: to try again what was not taken, and
//! to keep asking for [completions](Endpoint::complete), without which nothing moves. Messages may
//! overtake each other.
//!
//! This crate is internal to anyccl, and may change in any release.

mod card;
mod choice;
mod endpoint;
mod exit;
mod library;
mod locked_memory;
mod object;
mod options;
mod registration;
mod sys;

pub use card::{Card, TAG_BITS};
pub use choice::{Wish, may_have_rdma};
pub use endpoint::{Buffer, Completion, Context, Endpoint, Idle, Peer, Region};
pub use locked_memory::low_memory_limit;
pub use registration::{DeviceRegistrar, Registration};

/// Why libfabric cannot be used, or what it refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl From<Error> for String {
    fn from(error: Error) -> Self {
        error.0
    }
}

type Result<T> = std::result::Result<T, Error>;
