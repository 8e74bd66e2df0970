//! What the library needs of Linux, while it lives in a process that may fork or take signals at any
//! time.
//!
//! This crate is internal to anyccl, and may change in any release.

mod backoff;
pub mod descriptor;
mod files;
mod fork;
mod mutex;
pub mod numa;
mod pages;
mod pci;
mod prefetch;
mod random;
mod readable;
pub mod seccomp;
mod signals;
mod sparse_mutex;
mod thread;
mod topology;

pub use backoff::{Backoff, Pause};
pub use fork::{
    ForkStage, GlobalGuard, Local, Origin, identity_of, lock_global, on_fork, withhold,
};
pub use mutex::lock;
pub use pages::Pages;
pub use pci::PciDevices;
pub use prefetch::{prefetch_for_reading, prefetch_for_writing};
pub use random::random;
pub use readable::cpu_can_read;
pub use signals::{keeping_signal_handlers, with_signals_blocked, without_sigpipe};
pub use sparse_mutex::{MaybeEmpty, SparseGuard, SparseMutex};
pub use thread::{Worker, is_thread_named, spawn, spawn_on};
pub use topology::{CpuQuota, Distance, HostTopology, Nic, NumaNode, Placement, RankSite};
