//! Collective communication across hardware vendors.
//!
//! ```
//! use anyccl::{Communicator, ReduceOp};
//!
//! let comm = Communicator::from_env()?;
//! let mut gradients = vec![1.0f32; 1024];
//! comm.all_reduce(&mut gradients, ReduceOp::Sum)?;
//! assert_eq!(gradients[0], comm.size() as f32);
//! # Ok::<(), anyccl::Error>(())
//! ```
//!
//! Run that under `anyccl run -n 4 -- PROGRAM`. With no launcher it is a world of one.
//!
//! # Making a call
//!
//! Pass one buffer to work in place, or an `(input, output)` pair: see [`Buffers`]. Each operation
//! is a blocking method of [`Communicator`], and also a [`Call`] value, which can be run in these ways:
//!
//! | | |
//! | --- | --- |
//! | [`Communicator::run`] | blocks |
//! | [`Communicator::start`] | returns a future, for any executor, that hands the buffers back |
//! | [`Communicator::enqueue`] | the same, in the order of a [`Stream`] |
//! | [`Group`] | blocks until several calls, which progress together, have ended |
//!
//! Every rank makes a communicator's collective calls in the same order. The order is that of the
//! calls themselves, whichever way each is run. [`raw`] has the same calls on untyped pointers.
//!
//! A [`Window`] is memory that peers read and write with no call on its owner.
//!
//! # Errors
//!
//! A call that is visibly wrong is refused with [`Error::InvalidArgument`] before anything is sent,
//! and the communicator stays usable. A peer that disagrees, dies or stays away fails the
//! communicator for good.

mod check;
mod communicator;
mod config;
mod device;
mod dispatch;
mod join;
mod local_reduce;
mod matching;
pub mod raw;
mod recorder;
mod registration;
mod selector;
mod stream;
mod typed;
mod vendor;
mod window;

/// Algorithms of your own: a chunk language, MSCCL files, and their proof. A [`Draft`](plan::Draft)
/// gives a [`Schedule`](plan::Schedule), which [`Config::add_plan`] takes.
pub mod plan {
    pub use anyccl_plan::custom::{
        Chunks, Draft, Event, Postcondition, Proved, Rejection, Schedule, input, output, scratch,
    };
    pub use anyccl_plan::{Buffer, Chunk, Placement, Report};

    pub use crate::config::plans::read_file;
}

pub use anyccl_control::{Store, StoreError};
pub use anyccl_exec::call::{Element, F8E4M3, F8E5M2, Factor, Parts, ReduceOp};
pub use anyccl_exec::log::{Level as LogLevel, set_log_level};
pub use anyccl_exec::{Error, Result};
pub use anyccl_hal as hal;
pub use anyccl_hal::{Compression, DataType, Keyword};
pub use anyccl_plan::{Algorithm, Collective, MAX_RANKS};
pub use anyccl_transport::Encryption;
pub use anyccl_transport::TransportKind as Transport;
#[doc(hidden)]
pub use anyccl_xpu::XpuBackend;
pub use async_trait::async_trait;
pub use half::{bf16, f16};

pub use communicator::Communicator;
pub use config::{Config, Rendezvous, Runner, UniqueId, World};
pub use device::{Device, Memory, backends};
pub use join::Joining;
pub use registration::Registration;
#[doc(hidden)]
pub use stream::SpareStream;
pub use stream::{Event, Stream};
pub use typed::{Buffers, Call, Failed, Group, Pending, Readable, Writable};
pub use window::{Window, WindowView};

// For the project's own bindings.
#[doc(hidden)]
pub use {
    anyccl_control::{LOOPBACK, probe_transport},
    anyccl_exec::block_on,
    anyccl_exec::stream::Observer,
    matching::{Attention, Receive},
    recorder::recorded_runs,
};

/// The library's version.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
