//! An emulated HIP runtime, which stands in for `libamdhip64.so.7` under `ci/emulate`.
//!
//! `emulated-driver` does what HIP and CUDA have in common. This crate has the differences, each from
//! AMD's documents or from the source of ROCm's `clr`. `docs/internals/emulation.md` lists them.

mod code_object;
mod device;
mod errors;
mod exports;
mod graphs;
mod memory;
mod pointer;
mod settings;
mod streams;
