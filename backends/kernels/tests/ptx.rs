//! The committed PTX, run by the interpreter, gives the same bits as the host's kernels.

mod comparison;
mod interpreted;

use std::sync::LazyLock;

use anyccl_kernels::PTX;
use emulated_ptx::Module;
use interpreted::{Kernel, shared_memory};

static MODULE: LazyLock<Module> = LazyLock::new(|| Module::parse(PTX.to_str().unwrap()).unwrap());

fn find_kernel(name: &str) -> Option<emulated_simt::Kernel> {
    MODULE.kernel(name)
}
