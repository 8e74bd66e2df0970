//! The hardware abstraction layer: what a backend implements so that anyccl runs on its devices.
//!
//! # Design
//!
//! - **Backends translate and nothing more.** Arguments are checked once, above this layer, so
//!   most of [`Device`] is `unsafe` and each method says what its caller owes.
//! - **There is no current device.** Every call goes through a [`Device`], from any thread.
//! - **There are no host callbacks.** Streams and hosts meet through 32-bit counters
//!   ([`Device::signal`] and [`Device::wait`]), and an abort releases every wait.
//! - **Handles are plain words**, so that the trait maps one to one onto a table of C functions.
//!
//! [`Reduction`] states the arithmetic that every backend must reproduce bit for bit.

mod arithmetic;
mod device;
mod error;
mod kernels;
mod keyword;
mod peer_link;
pub mod plugin;
mod quantization;
mod rdma;
mod rounds;
mod select;

pub use arithmetic::{Average, DataType, Finish, Operator, Reduction, Scalar};
#[doc(hidden)]
pub use device::Vendor;
pub use device::{
    Backend, Device, DeviceInfo, EventHandle, ExportedMemory, KernelPlans, Location, MemoryKind,
    RunHandle, StreamHandle, counter_reached,
};
pub use error::{Error, Result};
#[doc(hidden)]
pub use kernels::{HostKernels, SharedFile, Sink};
pub use keyword::{Keyword, UnknownKeyword};
#[doc(hidden)]
pub use peer_link::{Interconnect, PeerLink};
pub use quantization::Compression;
#[doc(hidden)]
pub use quantization::{Quantization, QuantizedCopy};
#[doc(hidden)]
pub use rdma::{MemoryApi, RdmaDevice};
#[doc(hidden)]
pub use rounds::{RoundLaunch, RoundStep};
#[doc(hidden)]
pub use select::{Selected, select};

/// What a caught panic said.
#[doc(hidden)]
pub fn panic_text(payload: &(dyn std::any::Any + Send)) -> &str {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message")
}

/// A driver may pack smaller allocations together, and export them all as one.
#[doc(hidden)]
pub const LEAST_EXPORT_BYTES: usize = 2 << 20;
