//! Runs checked calls.
//!
//! A call becomes a [`Task`], or a [`DeviceTask`](device_task::DeviceTask) if its rank's device is
//! not the CPU. That takes a ticket on a [`Track`](track::Track) and runs when its turn comes.
//! Tasks never block. A blocking call polls its own; [`Progress`] polls the rest. Calls that the
//! runner kernel takes are [`taped`] instead, and need no task.

mod attendant;
mod batch;
mod blame;
pub mod choice;
mod core;
mod desk;
mod device_task;
pub mod gate;
pub mod hold;
pub mod launch;
pub mod matching;
mod member;
pub mod predecessors;
mod programs;
mod progress;
mod recorder;
mod route;
mod setup;
mod single_copy;
mod station;
mod streams;
mod taped;
mod task;
mod track;
mod wait;

pub use batch::{AnyTask, Batch, SideTask};
pub use member::Member;
pub use progress::{OnEnd, Progress};
pub use recorder::recorded_runs;
pub use task::{Held, Task};
pub use wait::{Spin, block_on, drive};

pub use self::core::Core;
