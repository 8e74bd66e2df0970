//! Traces of a job's communication: PyTorch's execution traces, and PARAM's basic ones.
//!
//! A [`Trace`] is one rank's file. A [`Job`] is every rank's, with their groups and calls matched up.
//!
//! This crate is internal to anyccl, and may change in any release.

#![forbid(unsafe_code)]

mod call;
mod files;
mod job;
mod matching;
mod read;
mod script;
mod trace;

pub use call::Call;
pub use files::Files;
pub use job::Job;
pub use matching::Meeting;
pub use script::Script;
pub use trace::{Ending, Form, Step, Trace};

/// Why a trace cannot be used, in words that name the cause.
pub type Result<T> = std::result::Result<T, String>;
