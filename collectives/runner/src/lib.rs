//! Runs Programs: the [`Runner`] on the CPU, [`commands`] on any other device, and [`tapes`] on one
//! that has the runner kernel.
//!
//! A runner knows no algorithm, and polling it never blocks: whoever does that decides how to wait.
//!
//! This crate is internal to anyccl, and may change in any release.

pub mod commands;
mod job;
mod lending;
mod relaying;
mod runner;
mod step;
mod stores;
pub mod tapes;
mod trials;

pub use job::{Direction, Fault, Job, Status};
pub use lending::LEND_BYTES;
pub use runner::{Links, Loaded, Runner};
pub use trials::Trials;
