//! A strict PTX interpreter, for the emulated CUDA driver.
//!
//! It knows the instructions that anyccl's kernels use, and refuses any other when a [`Module`] is
//! parsed. Operands are type-checked, and every access is checked for bounds and alignment.
//!
//! Each instruction is decoded once, into a loop over neighbouring threads. [`Kernel::run`] runs
//! blocks one after another. A [`Scheduler`] runs them side by side, and reports races.

mod arithmetic;
mod decode;
mod execute;
mod memory;
mod operands;
mod parse;
mod races;
mod registers;
mod schedule;
mod tokens;
mod types;

use std::collections::HashMap;

pub use execute::{Fault, Kernel, MOST_BLOCKS, MOST_THREADS};
pub use memory::{Memory, Place, Region, Traffic};
pub use schedule::{Progress, Run, Scheduler};

/// Why a module was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line} of the PTX: {problem}")]
pub struct ParseError {
    /// Counted from 1.
    pub line: u32,
    /// What is wrong there.
    pub problem: String,
}

/// A parsed module.
#[derive(Clone, Debug)]
pub struct Module {
    /// The major and minor version of its instruction set.
    pub version: (u32, u32),
    /// The least compute capability that runs it: 70 for `sm_70`.
    pub target: u32,
    kernels: HashMap<String, Kernel>,
}

impl Module {
    /// Parses and checks the whole of `text`.
    pub fn parse(text: &str) -> Result<Self, ParseError> {
        parse::module(text)
    }

    /// The entry called `name`.
    pub fn kernel(&self, name: &str) -> Option<Kernel> {
        self.kernels.get(name).cloned()
    }
}
