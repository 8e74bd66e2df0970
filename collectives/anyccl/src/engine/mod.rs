//! Runs checked calls.
//!
//! A call becomes a [`Task`], which takes a ticket on a [`Track`](track::Track) and runs when its
//! turn comes. Tasks never block. A blocking call polls its own; [`Progress`] polls the rest.

mod batch;
mod blame;
mod core;
pub mod gate;
mod programs;
mod progress;
mod station;
mod task;
mod track;
mod wait;

pub use batch::Batch;
pub use progress::Progress;
pub use task::Task;
pub use wait::block_on;

pub use self::core::Core;
