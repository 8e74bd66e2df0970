//! Tagged messages over libfabric, which is loaded at run time.
//!
//! An [`Endpoint`] is a reliable, unconnected one with all that it needs. It meets the modes that
//! its provider asks for, and leaves two duties to its user: to try again what was not taken, and
//! to keep asking for [completions](Endpoint::complete), without which nothing moves. Messages may
//! overtake each other.
//!
//! This crate is internal to anyccl, and may change in any release.

mod choice;
mod endpoint;
mod exit;
mod library;
mod object;
mod sys;

pub use choice::{TAG_BITS, Wish, may_have_rdma};
pub use endpoint::{Buffer, Completion, Context, Endpoint, Idle, Peer, Region};

/// Why libfabric cannot be used, or what it refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

type Result<T> = std::result::Result<T, Error>;
