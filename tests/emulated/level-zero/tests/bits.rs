//! The shipped SPIR-V, run by the driver, gives the same bits as the host's kernels.

#[path = "../../../../backends/kernels/tests/comparison/mod.rs"]
mod comparison;
#[expect(dead_code, unused_imports, reason = "most of it is for the rules")]
#[path = "rules/gpu.rs"]
mod gpu;

use std::ffi::CStr;
use std::sync::LazyLock;

use anyccl_kernels::{GROUP_SIZE, Launch, SpirvModule};
use level_zero_sys::*;

use gpu::*;

static GPU: LazyLock<Gpu> = LazyLock::new(Gpu::new);

fn shared_memory(bytes: usize) -> &'static mut [u8] {
    // SAFETY: it is that long, and is never freed.
    unsafe { std::slice::from_raw_parts_mut(GPU.pinned(&vec![0_u8; bytes]).cast(), bytes) }
}

struct Kernel(ze_kernel_handle_t, List);

impl Kernel {
    fn new(module: SpirvModule, name: &CStr) -> Self {
        let module = build(*GPU, module.bytes()).unwrap();
        let kernel = kernel(module, name);
        ok!(zeKernelSetGroupSize(kernel, GROUP_SIZE, 1, 1));
        ok!(zeKernelSetIndirectAccess(kernel, ZE_KERNEL_INDIRECT_ACCESS_FLAG_HOST));
        Self(kernel, GPU.list(0))
    }

    /// # Safety
    ///
    /// Nothing else is using the [`shared_memory`] that `job` names.
    unsafe fn run(&mut self, job: &Launch) {
        set_arguments(self.0, &job.arguments);
        launch(self.1, self.0, job.groups);
        GPU.finish(self.1);
    }
}
