//! The kernels of one context.

use std::collections::HashMap;
use std::ffi::{CStr, c_void};
use std::num::NonZeroU32;

use anyccl_hal::{DataType, Keyword, StreamHandle};
use anyccl_kernels::{ExecutorLaunch, GROUP_SIZE, Launch, QUANTIZE_ENTRY, entry};

use crate::context::Context;
use crate::driver::{Address, Driver, FunctionHandle, Module};
use crate::failure::Outcome;

/// Several times what one holds at once, so that the last, partial wave matters little.
const BLOCKS_PER_MULTIPROCESSOR: u32 = 32;

pub struct Kernels {
    pub reductions: HashMap<DataType, FunctionHandle>,
    pub quantize: FunctionHandle,
    executor: FunctionHandle,
    /// Calls work without it, so its failure waits until it is needed.
    pub trap: Outcome<FunctionHandle>,
    wait: Option<FunctionHandle>,
    pub max_groups: NonZeroU32,
}

impl Kernels {
    /// Loads every kernel now, because loading one at its first launch may wait for other streams.
    pub fn load<D: Driver>(context: &Context<D>) -> Outcome<Self> {
        let executor = load(context, Module::Executor, [c"run_kernel_plans"])?[0];
        let names = DataType::ALL.iter().map(|&it| entry(it)).chain([QUANTIZE_ENTRY]);
        let reductions = load(context, Module::Reductions, names)?;
        let wait = D::WAITS_IN_KERNEL.then(|| load(context, Module::Wait, [c"wait_for_counter"]));
        let groups = context.multiprocessors.saturating_mul(BLOCKS_PER_MULTIPROCESSOR);
        Ok(Self {
            quantize: reductions[DataType::ALL.len()],
            reductions: DataType::ALL.iter().copied().zip(reductions).collect(),
            executor,
            trap: load(context, Module::Trap, [c"fail_context"]).map(|functions| functions[0]),
            wait: wait.transpose()?.map(|functions| functions[0]),
            max_groups: NonZeroU32::new(groups).unwrap_or(NonZeroU32::MIN),
        })
    }

    /// # Safety
    ///
    /// Their context is current, `stream` is one of its own, and the launch is valid for `function`.
    pub unsafe fn launch(
        &self,
        driver: &impl Driver,
        function: FunctionHandle,
        Launch { arguments, groups }: Launch,
        stream: StreamHandle,
    ) -> Outcome {
        // SAFETY: as promised.
        unsafe { launch(driver, function, groups, arguments, stream) }
    }

    /// # Safety
    ///
    /// The same, for the parameter of `run_kernel_plans`.
    pub unsafe fn launch_executor(
        &self,
        driver: &impl Driver,
        blocks: u32,
        parameter: ExecutorLaunch,
        stream: StreamHandle,
    ) -> Outcome {
        // SAFETY: as promised.
        unsafe { launch(driver, self.executor, blocks, [parameter], stream) }
    }

    /// # Safety
    ///
    /// Their context is current, and the rest is as for [`Driver::wait_value`].
    pub unsafe fn wait(
        &self,
        driver: &impl Driver,
        mut counter: Address,
        mut value: u32,
        stream: StreamHandle,
    ) -> Outcome {
        let mut arguments = [(&raw mut counter).cast(), (&raw mut value).cast()];
        // SAFETY: as promised, and those are the kernel's parameters.
        unsafe {
            match self.wait {
                Some(kernel) => driver.launch(kernel, 1, 1, &mut arguments, stream),
                None => driver.wait_value(counter, value, stream),
            }
        }
    }

    /// # Safety
    ///
    /// Their context is current, and `stream` is one of its own.
    pub unsafe fn launch_trap(&self, driver: &impl Driver, stream: StreamHandle) -> Outcome {
        // SAFETY: as promised, and it has no parameters.
        unsafe { launch(driver, self.trap?, 1, [0u64; 0], stream) }
    }
}

fn load<'a>(
    context: &Context<impl Driver>,
    module: Module,
    names: impl IntoIterator<Item = &'a CStr>,
) -> Outcome<Vec<FunctionHandle>> {
    // SAFETY: the context is current, and nothing uses a module that is unloaded.
    context.within(|driver| unsafe {
        let module = driver.load_module(module)?;
        let functions = names.into_iter().map(|name| driver.function(module, name));
        functions.collect::<Outcome<_>>().inspect_err(|_| _ = driver.unload_module(module))
    })
}

/// # Safety
///
/// The context is current, and the function takes these arguments.
unsafe fn launch<T, const N: usize>(
    driver: &impl Driver,
    function: FunctionHandle,
    blocks: u32,
    mut arguments: [T; N],
    stream: StreamHandle,
) -> Outcome {
    let mut pointers = arguments.each_mut().map(|it| (it as *mut T).cast::<c_void>());
    // SAFETY: the caller's promise, and the driver copies the arguments before it returns.
    unsafe { driver.launch(function, blocks, GROUP_SIZE, &mut pointers, stream) }
}
