//! What the interpreters of PTX and of AMD's machine code share.
//!
//! Each of them turns a module into [`Kernel`]s. [`Kernel::run`] runs blocks one after another. A
//! [`Scheduler`] runs them side by side, reports races, and can count what lies along their critical
//! path. A driver needs only what is at this level, and an interpreter builds on [`interpreter`].

mod access;
mod fault;
mod kernel;
mod memory;
mod path;
mod races;
mod schedule;
mod shared;
mod strong;
mod threads;

pub use fault::Fault;
pub use kernel::{Kernel, MOST_BLOCKS, MOST_THREADS};
pub use memory::{Memory, Place, Region, Traffic};
pub use path::{Costs, Measurement};
pub use schedule::{Progress, Run, Scheduler};

/// What an instruction set's interpreter implements, and what it accesses memory through.
pub mod interpreter {
    pub use crate::access::{Port, Refusal, Request, Units};
    pub use crate::kernel::{Block, Group, Pause, Program, Signature};
    pub use crate::path::{Register, Role, Usage};
    pub use crate::races::Scope;
    pub use crate::shared::Shared;
    pub use crate::threads::{LANES, Lanes, first_run, vectorised};
}
