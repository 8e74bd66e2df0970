//! What a device is and can do.

use std::num::NonZeroU32;
use std::path::Path;

use anyccl_hal::{DataType, DeviceInfo};
use level_zero_sys::*;

use crate::call::{Outcome, check, list, output, text};
use crate::watchdog;

/// The backend's.
pub const NAME: &str = "xpu";

/// What the kernels need of a floating-point type to give the same bits as the host.
const EXACT: ze_device_fp_flags_t =
    ZE_DEVICE_FP_FLAG_DENORM | ZE_DEVICE_FP_FLAG_INF_NAN | ZE_DEVICE_FP_FLAG_ROUND_TO_NEAREST;
/// At 16 lanes a group is 16 hardware threads, so this fills the device four times over.
const THREADS_PER_GROUP: u32 = 4;

/// A hardware queue that runs both kernels and copies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Engine {
    pub device: ze_device_handle_t,
    pub ordinal: u32,
    pub index: u32,
}

pub struct Gpu {
    pub handle: ze_device_handle_t,
    pub name: String,
    pub uuid: [u8; 16],
    pub memory_bytes: u64,
    /// It only steers the choice of NICs, so a driver that will not say is no error.
    pub pci_address: Option<String>,
    /// Larger allocations need an extension.
    pub allocation_limit: u64,
    pub engines: Vec<Engine>,
    pub max_groups: NonZeroU32,
    /// Whether its allocations can be exported and imported as one dma-buf each.
    pub shares_memory: bool,
    /// Whether a wait on the device may last only seconds.
    pub has_watchdog: bool,
    pub tiles: Vec<ze_device_handle_t>,
    /// `None` if it has no `f64`.
    f64: Option<ze_device_fp_flags_t>,
    f32: ze_device_fp_flags_t,
}

impl Gpu {
    /// `None` for another kind of device, or one that runs no kernels.
    pub fn describe(api: &Api, handle: ze_device_handle_t) -> Outcome<Option<Self>> {
        // SAFETY: the driver gave this handle, and each output has its type and the stated size.
        unsafe {
            let properties = output(|out| call!(api, zeDeviceGetProperties(handle, out)))?;
            if properties.r#type != ZE_DEVICE_TYPE_GPU {
                return Ok(None);
            }
            let groups =
                list(|n, out| call!(api, zeDeviceGetCommandQueueGroupProperties(handle, n, out)))?;
            let memories = list(|n, out| call!(api, zeDeviceGetMemoryProperties(handle, n, out)))?;
            let tiles = list(|n, out| call!(api, zeDeviceGetSubDevices(handle, n, out)))?;
            let module = output(|out| call!(api, zeDeviceGetModuleProperties(handle, out)))?;
            let external =
                output(|out| call!(api, zeDeviceGetExternalMemoryProperties(handle, out)))?;
            let both_ways =
                external.memoryAllocationExportTypes & external.memoryAllocationImportTypes;
            let threads = (properties.numSlices.saturating_mul(properties.numSubslicesPerSlice))
                .saturating_mul(properties.numEUsPerSubslice)
                .saturating_mul(properties.numThreadsPerEU);
            let pci = api.zeDevicePciGetPropertiesExt.and_then(|ask| {
                output(|out| check("zeDevicePciGetPropertiesExt", ask(handle, out))).ok()
            });
            let gpu = Self {
                handle,
                name: text(&properties.name),
                uuid: properties.uuid.id,
                memory_bytes: memories.iter().map(|memory| memory.totalSize).sum(),
                pci_address: pci.map(|ze_pci_ext_properties_t { address: it, .. }| {
                    format!("{:04x}:{:02x}:{:02x}.{:x}", it.domain, it.bus, it.device, it.function)
                }),
                allocation_limit: properties.maxMemAllocSize,
                engines: compute_engines(handle, &groups),
                max_groups: NonZeroU32::new(threads / THREADS_PER_GROUP).unwrap_or(NonZeroU32::MIN),
                // An allocation that spans tiles has a dma-buf on each, and only one is exported.
                shares_memory: both_ways & ZE_EXTERNAL_MEMORY_TYPE_FLAG_DMA_BUF != 0
                    && tiles.len() < 2,
                has_watchdog: watchdog::watches(Path::new("/"), properties.deviceId),
                tiles,
                f64: (module.flags & ZE_DEVICE_MODULE_FLAG_FP64 != 0).then_some(module.fp64flags),
                f32: module.fp32flags,
            };
            Ok((!gpu.engines.is_empty()).then_some(gpu))
        }
    }

    pub fn info(&self, index: usize) -> DeviceInfo {
        DeviceInfo::new(NAME, index, &self.name, self.uuid, self.memory_bytes)
    }

    /// Whether `device` is this one, or one of its tiles.
    pub fn includes(&self, device: ze_device_handle_t) -> bool {
        device == self.handle || self.tiles.contains(&device)
    }

    /// What it lacks to reduce `data_type` exactly, if anything.
    pub fn lacks(&self, data_type: DataType) -> Option<&'static str> {
        match (data_type, self.f64) {
            (DataType::F64, None) => Some("f64"),
            (DataType::F64, Some(f64)) => {
                (f64 & EXACT != EXACT).then_some("IEEE f64 with subnormals")
            }
            // The narrower floats are computed in f32, and converted through its subnormals.
            _ => (data_type.is_float() && self.f32 & EXACT != EXACT)
                .then_some("IEEE f32 with subnormals"),
        }
    }
}

fn compute_engines(
    device: ze_device_handle_t,
    groups: &[ze_command_queue_group_properties_t],
) -> Vec<Engine> {
    (0..)
        .zip(groups)
        .filter(|(_, group)| group.flags & ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE != 0)
        .flat_map(|(ordinal, group)| {
            (0..group.numQueues).map(move |index| Engine { device, ordinal, index })
        })
        .collect()
}
