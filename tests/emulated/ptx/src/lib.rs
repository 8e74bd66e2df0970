//! A strict PTX interpreter, for the emulated CUDA driver.
//!
//! It knows the instructions that anyccl's kernels use, and refuses any other when a [`Module`] is
//! parsed. Operands are type-checked, and every access is checked for bounds and alignment.
//!
//! Each instruction is decoded once, into a loop over neighbouring threads. [`emulated_simt`] runs
//! the kernels.

mod access;
mod arithmetic;
mod decode;
mod execute;
mod kernel;
mod operands;
mod parse;
mod registers;
mod spaces;
mod strong;
mod tokens;
mod transfers;
mod types;

pub use parse::{Module, ParseError};
