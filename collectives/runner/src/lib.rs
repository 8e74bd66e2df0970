//! Runs Programs on the CPU.
//!
//! The [`Runner`] knows no algorithm and never blocks: whoever polls it decides how to wait. A
//! blocking call, the progress thread and the [simulator](simulate) all drive the same code.

mod mover;
mod runner;
mod simulator;

pub use runner::{Direction, Fault, Job, Links, Runner, Status};
pub use simulator::{SimulatedCall, SimulationError, simulate};
