//! Runs checked calls.
//!
//! [`submit`] is the way in. It offers a group of calls to each `Executor` in
//! turn: the kernel executor, the command executor and the [host] executor. An executor takes a
//! ticket on each call's [`OpQueue`], gets its Program from the [`Selector`], and gives back a
//! [`Task`]. Tasks never block. Whichever thread waits for them polls them, and [`Progress`] has a
//! thread for those that nobody waits for.
//!
//! This crate is internal to anyccl, and may change in any release.

mod blame;
pub mod call;
mod commands;
mod context;
mod device;
mod device_queue;
mod error;
mod executor;
mod fault;
pub mod host;
mod kernel;
pub mod log;
mod progress;
mod queue;
mod queued_call;
mod refusals;
pub mod select;
mod setup;
pub mod stream;
mod submit;
mod wait;
mod zero_copy;

pub use blame::{CallId, reporter};
pub use context::{Options, RankContext, Recorder, Recording};
pub use device::{
    Allocation, DeviceProber, PeerPiece, Resources, discard, discard_before_exit, discard_promptly,
    is_abandoned,
};
pub use error::{Error, Result};
pub use executor::Request;
pub use fault::{Fault, Status};
pub use kernel::Registration;
pub use progress::{Batch, Engine, OnEnd, Progress, SharedEnd, Task, Urgency};
pub use queue::OpQueue;
pub use refusals::require_independent_streams;
pub use select::Selector;
pub use submit::{Waiter, open, prepare, probe, submit};
pub use wait::{Spin, block_on, drive};

// `tests/loom.rs` gives loom's in their place.
use std::sync::atomic;
