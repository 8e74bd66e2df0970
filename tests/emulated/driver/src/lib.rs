//! What the emulated CUDA driver and the emulated HIP runtime share, in CUDA's terms and codes.
//!
//! Each library describes itself in a [`vendor::Vendor`], and [exports] its calls. Where HIP
//! differs, its own crate says so. `docs/internals/emulation.md` lists the rules.

#![expect(
    missing_docs,
    reason = "most functions are the bodies of calls that the vendors document"
)]

pub mod call_name;
pub mod capture;
pub mod capture_state;
pub mod context;
pub mod copy;
pub mod device;
pub mod dispatch;
pub mod driver;
pub mod error;
pub mod event;
pub mod graph;
pub mod ipc;
pub mod launch;
pub mod memory;
pub mod module;
pub mod out;
pub mod physical;
pub mod pool;
pub mod reclaim;
pub mod stream;
pub mod value;
pub mod vendor;
pub mod virtual_memory;
