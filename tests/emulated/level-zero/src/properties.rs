//! What the devices say of themselves.

use level_zero_sys::*;

use crate::call::{Out, c_name, enumerate, extensions, given, plain, require};
use crate::device::COMPUTE_GROUP;
use crate::driver::{self, call};
use crate::program::SPIRV_VERSION;

const INTEL: u32 = 0x8086;
/// No real device is there.
const PCI_DOMAIN: u32 = 0xe3e4;

/// It differs only in the unit of the timer's resolution.
const PROPERTIES_1_2: ze_structure_type_t = 0x2_0006;
const IP_VERSION: ze_structure_type_t = 0x1_000f;

/// `ze_device_ip_version_ext_t`.
#[repr(C)]
struct IpVersion {
    header: [usize; 2],
    version: u32,
}

const GROUP_FLAG_COPY: ze_command_queue_group_property_flags_t = 1 << 1;

pub unsafe extern "C" fn zeDeviceGet(
    handle: ze_driver_handle_t,
    count: Option<&mut u32>,
    devices: *mut ze_device_handle_t,
) -> ze_result_t {
    call("zeDeviceGet", |driver| {
        driver::check(handle)?;
        let fill = |index: usize, device: &mut ze_device_handle_t| {
            device.0 = driver.devices[index].handle as _;
            Ok(())
        };
        // SAFETY: the caller gives room for `count`.
        unsafe { enumerate(count, devices, driver.devices.len(), fill) }
    })
}

pub extern "C" fn zeDeviceGetSubDevices(
    device: ze_device_handle_t,
    count: Out<u32>,
    _: *mut ze_device_handle_t,
) -> ze_result_t {
    call("zeDeviceGetSubDevices", |driver| {
        driver.device(device)?;
        given(count)?.write(0);
        Ok(())
    })
}

pub unsafe extern "C" fn zeDeviceGetProperties(
    device: ze_device_handle_t,
    properties: Option<&mut ze_device_properties_t>,
) -> ze_result_t {
    call("zeDeviceGetProperties", |driver| {
        let (device, properties) = (driver.device(device)?, given(properties)?);
        let is_known =
            [ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES, PROPERTIES_1_2].contains(&properties.stype);
        require(is_known, ZE_RESULT_ERROR_INVALID_ARGUMENT)?;
        // SAFETY: the caller passes a chain in which each descriptor is what it says.
        unsafe {
            let [version] = extensions(properties.pNext, [IP_VERSION])?;
            if let Some(asked) = version.cast::<IpVersion>().as_mut() {
                asked.version = driver.profile.ip_version();
            }
        }
        *properties = ze_device_properties_t {
            stype: properties.stype,
            pNext: properties.pNext,
            r#type: ZE_DEVICE_TYPE_GPU,
            vendorId: INTEL,
            deviceId: driver.profile.device_id(),
            coreClockRate: 1000,
            maxMemAllocSize: driver.allocation_limit() as u64,
            maxHardwareContexts: 1 << 16,
            numThreadsPerEU: 8,
            physicalEUSimdWidth: 8,
            numEUsPerSubslice: 8,
            numSubslicesPerSlice: 2,
            numSlices: 1,
            uuid: ze_device_uuid_t { id: driver.machine.uuid(device.index) },
            name: c_name(b"emulated Level Zero GPU"),
            ..Default::default()
        };
        Ok(())
    })
}

pub extern "C" fn zeDeviceGetModuleProperties(
    device: ze_device_handle_t,
    properties: Option<&mut ze_device_module_properties_t>,
) -> ze_result_t {
    call("zeDeviceGetModuleProperties", |driver| {
        driver.device(device)?;
        let properties = given(properties)?;
        plain(properties.stype, properties.pNext, ZE_STRUCTURE_TYPE_DEVICE_MODULE_PROPERTIES)?;
        let flushing = ZE_DEVICE_FP_FLAG_INF_NAN | ZE_DEVICE_FP_FLAG_ROUND_TO_NEAREST;
        let ieee = flushing | ZE_DEVICE_FP_FLAG_DENORM;
        *properties = ze_device_module_properties_t {
            spirvVersionSupported: SPIRV_VERSION.0 << 16 | SPIRV_VERSION.1,
            flags: if driver.has_f64 { ZE_DEVICE_MODULE_FLAG_FP64 } else { 0 },
            fp32flags: if driver.has_subnormals { ieee } else { flushing },
            fp64flags: if driver.has_f64 { ieee } else { 0 },
            maxArgumentsSize: 2048,
            ..Default::default()
        };
        Ok(())
    })
}

pub unsafe extern "C" fn zeDeviceGetCommandQueueGroupProperties(
    device: ze_device_handle_t,
    count: Option<&mut u32>,
    groups: *mut ze_command_queue_group_properties_t,
) -> ze_result_t {
    call("zeDeviceGetCommandQueueGroupProperties", |driver| {
        let device = driver.device(device)?;
        let fill = |ordinal: usize, group: &mut ze_command_queue_group_properties_t| {
            plain(group.stype, group.pNext, ZE_STRUCTURE_TYPE_COMMAND_QUEUE_GROUP_PROPERTIES)?;
            group.flags = GROUP_FLAG_COPY;
            if ordinal as u32 == COMPUTE_GROUP {
                group.flags |= ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE;
            }
            group.maxMemoryFillPatternSize = 0;
            group.numQueues = device.groups[ordinal].len() as u32;
            Ok(())
        };
        // SAFETY: the caller gives room for `count`.
        unsafe { enumerate(count, groups, device.groups.len(), fill) }
    })
}

pub unsafe extern "C" fn zeDeviceGetMemoryProperties(
    device: ze_device_handle_t,
    count: Option<&mut u32>,
    memories: *mut ze_device_memory_properties_t,
) -> ze_result_t {
    call("zeDeviceGetMemoryProperties", |driver| {
        driver.device(device)?;
        let fill = |_, memory: &mut ze_device_memory_properties_t| {
            plain(memory.stype, memory.pNext, ZE_STRUCTURE_TYPE_DEVICE_MEMORY_PROPERTIES)?;
            *memory = ze_device_memory_properties_t {
                totalSize: driver.machine.settings.memory as u64,
                name: c_name(b"emulated memory"),
                ..Default::default()
            };
            Ok(())
        };
        // SAFETY: the caller gives room for `count`.
        unsafe { enumerate(count, memories, 1, fill) }
    })
}

pub extern "C" fn zeDeviceGetExternalMemoryProperties(
    device: ze_device_handle_t,
    properties: Option<&mut ze_device_external_memory_properties_t>,
) -> ze_result_t {
    call("zeDeviceGetExternalMemoryProperties", |driver| {
        driver.device(device)?;
        let properties = given(properties)?;
        let wanted = ZE_STRUCTURE_TYPE_DEVICE_EXTERNAL_MEMORY_PROPERTIES;
        plain(properties.stype, properties.pNext, wanted)?;
        *properties = ze_device_external_memory_properties_t {
            memoryAllocationImportTypes: ZE_EXTERNAL_MEMORY_TYPE_FLAG_DMA_BUF,
            memoryAllocationExportTypes: ZE_EXTERNAL_MEMORY_TYPE_FLAG_DMA_BUF,
            ..Default::default()
        };
        Ok(())
    })
}

pub extern "C" fn zeDevicePciGetPropertiesExt(
    device: ze_device_handle_t,
    properties: Option<&mut ze_pci_ext_properties_t>,
) -> ze_result_t {
    call("zeDevicePciGetPropertiesExt", |driver| {
        let bus = driver.device(device)?.index as u32 + 1;
        let properties = given(properties)?;
        plain(properties.stype, properties.pNext, ZE_STRUCTURE_TYPE_PCI_EXT_PROPERTIES)?;
        properties.address = ze_pci_address_ext_t { domain: PCI_DOMAIN, bus, ..Default::default() };
        properties.maxSpeed = ze_pci_speed_ext_t { genVersion: -1, width: -1, maxBandwidth: -1 };
        Ok(())
    })
}

pub extern "C" fn zeDeviceCanAccessPeer(
    device: ze_device_handle_t,
    peer: ze_device_handle_t,
    answer: Out<ze_bool_t>,
) -> ze_result_t {
    call("zeDeviceCanAccessPeer", |driver| {
        let (device, peer) = (driver.device(device)?.index, driver.device(peer)?.index);
        given(answer)?.write(driver.machine.settings.connected(device, peer).into());
        Ok(())
    })
}

pub extern "C" fn zeDeviceGetStatus(device: ze_device_handle_t) -> ze_result_t {
    call("zeDeviceGetStatus", |driver| {
        require(!driver.device(device)?.watchdog.has_fired(), ZE_RESULT_ERROR_DEVICE_LOST)
    })
}
