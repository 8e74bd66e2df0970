//! Runs Programs on the CPU.
//!
//! The [`Runner`] knows no algorithm and never blocks: whoever polls it decides how to wait. A
//! blocking call, the progress thread and the [simulator](simulate) all drive the same code.

mod runner;
mod simulator;
mod step;

pub use runner::{Direction, Fault, Job, Links, Loaded, Runner, Status};
pub use simulator::{SimulatedCall, SimulationError, simulate};
