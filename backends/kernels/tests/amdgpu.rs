//! The committed code for gfx942, run by the interpreter, gives the same bits as the host's kernels.

mod comparison;
mod interpreted;

use std::sync::LazyLock;

use anyccl_kernels::CodeObjects;
use emulated_amdgpu::Module;
use interpreted::{Kernel, shared_memory};

static MODULE: LazyLock<Module> =
    LazyLock::new(|| Module::load(CodeObjects::for_chip("gfx942").unwrap().reduce, None).unwrap());

fn find_kernel(name: &str) -> Option<emulated_simt::Kernel> {
    MODULE.kernel(name)
}
