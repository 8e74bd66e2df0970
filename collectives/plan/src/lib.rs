//! Collective algorithms as pure functions: no I/O, no addresses and no vendor.
//!
//! An [`Algorithm`] turns a [`Shape`] into one rank's [`Plan`], which is steps over symbolic
//! chunks. [`lower`] flattens a Plan into a [`Program`]. Neither depends on a call's size or on
//! whether it is in place: a [`Geometry`] supplies each chunk's bytes when the call runs, and
//! [`unroll`] gives the ops that result.
//!
//! A [`DecisionTable`] picks the algorithm for a call, [`verify`] proves Programs right, and a
//! [`Simulation`] predicts their time. [`custom`] is for algorithms that users write.
//!
//! This crate is internal to anyccl, and may change in any release.

#![forbid(unsafe_code)]

mod algorithms;
mod buffers;
pub mod by_name;
mod collective;
mod compress;
pub mod custom;
mod geometry;
mod goal;
mod lower;
mod model;
mod plan;
mod program;
mod simulate;
mod table;
mod topology;
mod unroll;
mod verify;

pub use buffers::Placement;
pub use collective::{Algorithm, Collective, MAX_RANKS, Shape};
pub use compress::Compressor;
pub use geometry::{Geometry, Layout, Region};
pub use lower::{Inputs, lower, lower_with};
pub use model::{LinkModel, Model};
pub use plan::{Action, Buffer, Chunk, End, LinkId, PartOrder, Plan, Step, StepId};
pub use program::{Move, Operand, Program, RING_DEPTH};
pub use simulate::{Prediction, Simulation, SimulationError};
pub use table::{DecisionTable, JobShape, Policy, TunedRule, Tuning, TuningError};
pub use topology::{LinkClass, Seat, Topology};
pub use unroll::{Op, Piece, Place, unroll};
pub use verify::{
    Blocked, Contents, Length, Report, Site, Term, VerifyOptions, Violation, Wait, verify,
};
