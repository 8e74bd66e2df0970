//! The kernels of one device.

use std::cell::Cell;
use std::collections::HashMap;
use std::ffi::{CStr, c_char};
use std::ptr;
use std::sync::Arc;

use anyccl_hal::{DataType, Error, Result};
use anyccl_kernels::{
    ARGUMENTS, GROUP_SIZE, Launch, POINTER_ARGUMENTS, QUANTIZE_ENTRY, ROUND_GROUP_SIZE,
    SpirvModule, entry, round_entry,
};
use level_zero_sys::*;

use crate::call::{Outcome, output, text};
use crate::gpu::Gpu;
use crate::pool::{Pool, Pooled};

/// Without it, the compiler may address a buffer with 32-bit offsets.
const BUILD_FLAGS: &CStr = c"-ze-opt-greater-than-4GB-buffer-required";
const ANY_MEMORY: ze_kernel_indirect_access_flags_t = ZE_KERNEL_INDIRECT_ACCESS_FLAG_HOST
    | ZE_KERNEL_INDIRECT_ACCESS_FLAG_DEVICE
    | ZE_KERNEL_INDIRECT_ACCESS_FLAG_SHARED;

pub struct Kernels {
    gpu: &'static Gpu,
    /// With whether each has the kernels for rounds.
    modules: HashMap<(SpirvModule, bool), Arc<Module>>,
    /// A kernel holds its arguments, so it serves one thread at a time. A lock instead would let a
    /// stream whose queue is full hold up the others.
    idle: Pool<Kernel>,
}

impl Kernels {
    pub fn build(
        api: &'static Api,
        context: ze_context_handle_t,
        gpu: &'static Gpu,
    ) -> Result<Self> {
        let f64 = gpu.lacks(DataType::F64).is_none().then_some(SpirvModule::F64);
        let modules = [SpirvModule::Common].into_iter().chain(f64);
        let modules = modules.flat_map(|types| [(types, false), (types, true)]);
        let build = |key @ (types, has_rounds): (SpirvModule, _)| {
            let source = if has_rounds { types.round_bytes() } else { types.bytes() };
            Ok((key, Arc::new(Module::build(api, context, gpu, source)?)))
        };
        Ok(Self { gpu, modules: modules.map(build).collect::<Result<_>>()?, idle: Pool::default() })
    }

    /// Refuses a type that the device would get wrong.
    pub fn check(&self, data_type: DataType) -> Result<()> {
        let refusal =
            |lack| format!("{} cannot reduce {data_type}: it has no {lack}", self.gpu.name);
        self.gpu.lacks(data_type).map_or(Ok(()), |lack| Err(Error::Unsupported(refusal(lack))))
    }

    /// For a type that has been [checked](Self::check). An `indirect` kernel may follow pointers in a
    /// table, which makes every launch dearer.
    pub fn take(&self, data_type: DataType, indirect: bool) -> Outcome<Pooled<Kernel>> {
        self.take_of_kind(data_type, Kind::Fold { indirect })
    }

    /// The same for a quantized copy.
    pub fn take_for_quantizing(&self, indirect: bool) -> Outcome<Pooled<Kernel>> {
        self.take_of_kind(DataType::F32, Kind::Quantize { indirect })
    }

    /// The same for a round.
    pub fn take_for_round(&self, data_type: DataType) -> Outcome<Pooled<Kernel>> {
        self.take_of_kind(data_type, Kind::Round)
    }

    fn take_of_kind(&self, data_type: DataType, kind: Kind) -> Outcome<Pooled<Kernel>> {
        let module = &self.modules[&(SpirvModule::of(data_type), kind == Kind::Round)];
        self.idle.take_or(
            |kernel| (kernel.data_type, kernel.kind) == (data_type, kind),
            || Kernel::new(module, data_type, kind),
        )
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Fold { indirect: bool },
    Quantize { indirect: bool },
    Round,
}

struct Module {
    api: &'static Api,
    handle: ze_module_handle_t,
}

impl Module {
    fn build(
        api: &'static Api,
        context: ze_context_handle_t,
        gpu: &Gpu,
        source: &'static [u8],
    ) -> Result<Self> {
        let description = ze_module_desc_t {
            format: ZE_MODULE_FORMAT_IL_SPIRV,
            inputSize: source.len(),
            pInputModule: source.as_ptr(),
            pBuildFlags: BUILD_FLAGS.as_ptr(),
            ..Default::default()
        };
        let mut log = ze_module_build_log_handle_t::default();
        // SAFETY: the handles are live, and the description points to static data.
        let built = output(|out| unsafe {
            call!(api, zeModuleCreate(context, gpu.handle, &description, out, &raw mut log))
        });
        let log = consume_log(api, log);
        built.map(|handle| Self { api, handle }).map_err(|failure| {
            let message = format!("cannot build the kernels for {}: {failure}\n{log}", gpu.name);
            Error::Driver(message.trim_end().into())
        })
    }
}

/// Its text, or none if that cannot be had.
fn consume_log(api: &Api, log: ze_module_build_log_handle_t) -> String {
    if log.0.is_null() {
        return String::new();
    }
    let mut bytes = 0;
    // SAFETY: the log is live until the last call, and the buffer has the size that is stated.
    unsafe {
        (api.zeModuleBuildLogGetString)(log, &raw mut bytes, ptr::null_mut());
        let mut buffer: Vec<c_char> = vec![0; bytes];
        if bytes > 0 {
            (api.zeModuleBuildLogGetString)(log, &raw mut bytes, buffer.as_mut_ptr());
        }
        (api.zeModuleBuildLogDestroy)(log);
        text(&buffer)
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: each of its kernels kept it until now.
        unsafe { (self.api.zeModuleDestroy)(self.handle) };
    }
}

pub struct Kernel {
    handle: ze_kernel_handle_t,
    data_type: DataType,
    kind: Kind,
    /// What it holds, if that is known.
    arguments: Cell<Option<[u64; ARGUMENTS]>>,
    module: Arc<Module>,
}

impl Kernel {
    fn new(module: &Arc<Module>, data_type: DataType, kind: Kind) -> Outcome<Self> {
        let api = module.api;
        let (name, indirect) = match kind {
            Kind::Fold { indirect } => (entry(data_type).into(), indirect),
            Kind::Quantize { indirect } => (QUANTIZE_ENTRY.into(), indirect),
            Kind::Round => (round_entry(data_type), true),
        };
        let description = ze_kernel_desc_t { pKernelName: name.as_ptr(), ..Default::default() };
        // SAFETY: the module is live, and no other thread knows the kernel yet.
        unsafe {
            let handle =
                output(|out| call!(api, zeKernelCreate(module.handle, &description, out)))?;
            let kernel = Self {
                handle,
                data_type,
                kind,
                arguments: Cell::new(None),
                module: module.clone(),
            };
            let size = if kind == Kind::Round { ROUND_GROUP_SIZE } else { GROUP_SIZE };
            call!(api, zeKernelSetGroupSize(handle, size, 1, 1))?;
            if indirect {
                call!(api, zeKernelSetIndirectAccess(handle, ANY_MEMORY))?;
            }
            Ok(kernel)
        }
    }

    /// Appends a launch, which takes a copy of the arguments.
    ///
    /// # Safety
    ///
    /// No other thread uses the kernel or the list, and the launch's addresses are valid.
    pub unsafe fn launch(&self, launch: &Launch, list: ze_command_list_handle_t) -> Outcome {
        let (api, kernel) = (self.module.api, self.handle);
        // After a failure, nothing is known.
        let (held, arguments) = (self.arguments.take(), launch.sparse_arguments());
        // SAFETY: the caller vouches for the rest, and each argument has 8 bytes.
        unsafe {
            for (index, argument) in arguments.iter().enumerate() {
                let (is_pointer, is_zero) = (index < POINTER_ARGUMENTS, *argument == 0);
                // The same address may be another allocation by now, which the driver must look up.
                if held.is_some_and(|held| held[index] == *argument) && (!is_pointer || is_zero) {
                    continue;
                }
                // Intel's driver takes a null pointer only in this form.
                let is_null = is_pointer && is_zero;
                let value = if is_null { ptr::null() } else { ptr::from_ref(argument).cast() };
                call!(
                    api,
                    zeKernelSetArgumentValue(kernel, index as u32, size_of::<u64>(), value)
                )?;
            }
            self.append([launch.groups, 1], list)?;
        }
        self.arguments.set(Some(arguments));
        Ok(())
    }

    /// The same for a round's kernel.
    ///
    /// # Safety
    ///
    /// As for [`launch`](Self::launch).
    pub unsafe fn launch_round(
        &self,
        table: *const u64,
        grid: [u32; 2],
        list: ze_command_list_handle_t,
    ) -> Outcome {
        let (api, value) = (self.module.api, ptr::from_ref(&table).cast());
        // SAFETY: the caller's promise, and that is its one argument.
        unsafe {
            call!(api, zeKernelSetArgumentValue(self.handle, 0, size_of::<u64>(), value))?;
            self.append(grid, list)
        }
    }

    /// # Safety
    ///
    /// As for [`launch`](Self::launch), and its arguments are set.
    unsafe fn append(&self, [x, y]: [u32; 2], list: ze_command_list_handle_t) -> Outcome {
        let (api, kernel) = (self.module.api, self.handle);
        let groups = ze_group_count_t { groupCountX: x, groupCountY: y, groupCountZ: 1 };
        let (no_signal, no_waits) = (ze_event_handle_t::default(), ptr::null_mut());
        // SAFETY: the caller's promise.
        unsafe {
            call!(
                api,
                zeCommandListAppendLaunchKernel(list, kernel, &groups, no_signal, 0, no_waits)
            )
        }
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        // SAFETY: it never ran, or goes with its context, which the relay keeps while work is left.
        if unsafe { call!(self.module.api, zeKernelDestroy(self.handle)) }.is_err() {
            // A module must outlive its kernels.
            std::mem::forget(self.module.clone());
        }
    }
}
