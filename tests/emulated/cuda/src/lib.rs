//! An emulated CUDA driver, which stands in for `libcuda.so.1` under `ci/emulate`.
//!
//! It follows NVIDIA's documentation. Where that allows several behaviours it takes the least
//! convenient, and where that says "undefined" it aborts. `docs/internals/emulation.md` lists its rules.

mod errors;
mod exports;
mod pointer;
mod properties;
mod ptx;
mod settings;
