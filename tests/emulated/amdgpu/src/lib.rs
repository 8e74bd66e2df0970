//! A strict interpreter of gfx942 code objects, for the emulated HIP runtime.
//!
//! It knows the instructions that anyccl's kernels use, and refuses any other when a [`Module`] is
//! loaded. Their rules are those of AMD's CDNA 3 manual, and the file's are those of LLVM's
//! `AMDGPUUsage`. Each instruction is decoded once, and runs for a wave of 64 threads at a time.
//! [`emulated_simt`] runs the kernels.

mod access;
mod decode;
mod decoder;
mod descriptor;
mod division;
mod execute;
mod in_flight;
mod instruction;
mod metadata;
mod module;
mod operand;
mod scalar;
mod transfers;
mod vector;
mod vector_formats;
mod vector_rules;
mod wave;

pub use module::{CHIP, LoadError, Module};
