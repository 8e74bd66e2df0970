//! A backend for any driver that is shaped like CUDA's.
//!
//! A vendor's crate loads its library, implements [`Driver`], lists its [`Gpu`]s, and keeps one
//! [`Runtime`] for the process. Streams, aborts, frees, graphs and peer memory are handled here.
//!
//! # Design
//!
//! - **A driver only translates.** Its methods make one call or a few.
//! - **A call makes the device's context current** if it is not, and then restores the thread's own.
//! - **A free may wait for every stream.** So it first waits, with no lock, until no stream is held,
//!   and the backend's own memory is pooled.
//!
//! This crate is internal to anyccl, and may change in any release.

mod catalog;
mod context;
mod copies;
mod current;
mod device;
mod driver;
mod failure;
mod frees;
mod kernels;
mod library;
mod links;
mod memory;
mod order;
mod peers;
mod pool;
mod queue;
mod resources;
mod runs;
mod runtime;
mod sharing;
mod streams;
mod trap;
mod work;

pub use driver::{
    Address, Allocation, Capture, ContextHandle, DeviceMemory, Driver, FunctionHandle, Gpu,
    GraphHandle, IpcHandle, Module, ModuleHandle, NodeHandle, ObjectHandle, Residence, Sharing,
};
pub use failure::{Failure, FailureKind, Outcome, output};
pub use library::{Library, explanation, hardware_queues, is_switched_on, text_in};
pub use links::{GB, OWN_MEMORY, pcie_link};
pub use runtime::Runtime;
