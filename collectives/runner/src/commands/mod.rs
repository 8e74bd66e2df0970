//! The command runner: Programs as copies and reductions on a device's streams.
//!
//! The device moves the data and the CPU speaks the link protocol. A [`Composer`] works out a
//! call's every address in advance, which it can because messages take a ring's slots in turn. The
//! result is a [`Script`]. Polling it *admits* each move once its messages have arrived with the
//! right fingerprints and its slots are free, and *retires* it, by publishing and releasing those
//! slots, once the device has done it. Several moves are between the two at a time.
//!
//! A move reaches the device in one of two ways:
//!
//! - With no stream, it is queued when it is admitted, on a stream that never waits.
//! - On a stream, all moves are [queued ahead](queue_ahead) by the caller, each behind a wait that
//!   its admission ends. Queueing later could deadlock: the work might land behind the held stream
//!   in a hardware queue, or need a driver lock that is held until that stream ends.

mod ahead;
mod compose;
mod health;
mod mapped;
mod port;
mod reaper;
mod resources;
mod script;
mod slots;
mod stage;
mod work;

pub use ahead::{Ahead, Precedence, queue_ahead};
pub use compose::Composer;
pub(crate) use compose::{in_order, locate};
pub use mapped::{Mapped, Words};
pub(crate) use port::AnyPort;
pub use reaper::{Reprieve, discard, discard_promptly};
pub use resources::Resources;
pub use script::Script;
pub use slots::Opener;
pub(crate) use work::copy_as_fold;

use crate::Fault;

/// Why a call cannot go on. A link is numbered by the rank at its other end.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Trouble {
    /// A link has ended, or carries another call.
    #[error(transparent)]
    Link(#[from] Fault),
    /// This rank did not answer in time when a link to it was opened.
    #[error("rank {0} does not answer")]
    Unanswered(u32),
    /// The device or its driver failed.
    #[error(transparent)]
    Device(#[from] anyccl_hal::Error),
}
