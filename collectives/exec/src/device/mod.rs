//! What the library holds on a device, and how it gives that back.

mod address;
mod allocation;
mod arena;
pub(crate) mod blocking;
pub(crate) mod blocks;
mod counters;
mod health;
mod mapped;
mod prober;
mod rdma;
mod reaper;
pub(crate) mod registered;
mod resources;

pub(crate) use address::{Address, copy_as_fold};
pub use allocation::{Allocation, is_abandoned};
pub(crate) use arena::Arena;
pub(crate) use counters::LaneCounters;
pub(crate) use mapped::{Mapped, required};
pub use prober::DeviceProber;
pub(crate) use reaper::FreeGuard;
pub use reaper::{discard, discard_before_exit, discard_promptly};
pub use resources::{PeerPiece, Resources};
