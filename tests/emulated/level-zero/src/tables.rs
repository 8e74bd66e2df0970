//! What the library exports: the tables of `ze_ddi.h`, `zet_ddi.h` and `zes_ddi.h`.

use std::ffi::c_char;

use emulated_machine::violation;
use level_zero_sys::*;

use crate::call::require;
use crate::driver::{self, call};
use crate::{event, extensions, kernel, list, memory, module, properties, sharing, sycl};

/// Each call is given with its place in its table. The loader refuses those that are left null.
/// A place that came with a minor version is in no older loader's table.
macro_rules! tables {
    ($($table:ident { $($slot:literal $module:ident::$call:ident $(($minor:literal))?)* })*) => {
        /// The names that `EMULATED_FAIL` may have.
        pub const CALLS: &[&str] = &[
            $($(stringify!($call),)*)*
            "zexCommandListAppendWaitOnMemory",
            "zexCommandListAppendWriteToMemory",
            "zexDriverImportExternalPointer",
            "zexDriverReleaseImportedPointer",
        ];

        $(
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $table(_version: ze_api_version_t, table: *mut *const ()) -> ze_result_t {
                if table.is_null() {
                    return ZE_RESULT_ERROR_INVALID_NULL_POINTER;
                }
                $(if true $(&& _version & 0xffff >= $minor)? {
                    // SAFETY: this version of the table has the place.
                    unsafe { table.add($slot).write($module::$call as *const ()) };
                })*
                ZE_RESULT_SUCCESS
            }
        )*
    };
}

tables! {
    zeGetGlobalProcAddrTable {
        0 self::zeInit
        1 self::zeInitDrivers (10)
    }
    zeGetDriverProcAddrTable {
        0 driver::zeDriverGet
        1 driver::zeDriverGetApiVersion
        2 sycl::zeDriverGetProperties
        4 driver::zeDriverGetExtensionProperties
        5 extensions::zeDriverGetExtensionFunctionAddress
        8 driver::zeDriverGetDefaultContext (14)
    }
    zeGetDeviceProcAddrTable {
        0 properties::zeDeviceGet
        1 properties::zeDeviceGetSubDevices
        2 properties::zeDeviceGetProperties
        4 properties::zeDeviceGetModuleProperties
        5 properties::zeDeviceGetCommandQueueGroupProperties
        6 properties::zeDeviceGetMemoryProperties
        7 sycl::zeDeviceGetMemoryAccessProperties
        10 properties::zeDeviceGetExternalMemoryProperties
        11 sycl::zeDeviceGetP2PProperties
        12 properties::zeDeviceCanAccessPeer
        13 properties::zeDeviceGetStatus
        17 properties::zeDevicePciGetPropertiesExt (3)
        18 sycl::zeDeviceGetRootDevice (7)
    }
    zeGetContextProcAddrTable {
        0 driver::zeContextCreate
        1 driver::zeContextDestroy
        4 memory::zeContextMakeMemoryResident
    }
    zeGetCommandListProcAddrTable {
        1 list::zeCommandListCreateImmediate
        2 list::zeCommandListDestroy
        6 list::zeCommandListAppendBarrier
        7 list::zeCommandListAppendMemoryRangesBarrier
        8 list::zeCommandListAppendMemoryCopy
        18 sycl::zeCommandListAppendSignalEvent
        19 sycl::zeCommandListAppendWaitOnEvents
        22 list::zeCommandListAppendLaunchKernel
        28 list::zeCommandListHostSynchronize (6)
        29 list::zeCommandListGetDeviceHandle (9)
        30 list::zeCommandListGetContextHandle (9)
        33 list::zeCommandListIsImmediate (9)
    }
    zeGetEventPoolProcAddrTable {
        0 event::zeEventPoolCreate
        1 event::zeEventPoolDestroy
    }
    zeGetEventProcAddrTable {
        0 event::zeEventCreate
        1 event::zeEventDestroy
        2 event::zeEventHostSignal
        3 event::zeEventHostSynchronize
        4 event::zeEventQueryStatus
        5 event::zeEventHostReset
    }
    zeGetModuleProcAddrTable {
        0 module::zeModuleCreate
        1 module::zeModuleDestroy
    }
    zeGetModuleBuildLogProcAddrTable {
        0 module::zeModuleBuildLogDestroy
        1 module::zeModuleBuildLogGetString
    }
    zeGetKernelProcAddrTable {
        0 kernel::zeKernelCreate
        1 kernel::zeKernelDestroy
        3 kernel::zeKernelSetGroupSize
        6 kernel::zeKernelSetArgumentValue
        7 kernel::zeKernelSetIndirectAccess
    }
    zeGetMemProcAddrTable {
        0 sycl::zeMemAllocShared
        1 memory::zeMemAllocDevice
        2 memory::zeMemAllocHost
        3 memory::zeMemFree
        4 memory::zeMemGetAllocProperties
        5 sycl::zeMemGetAddressRange
        6 sharing::zeMemGetIpcHandle
        7 sharing::zeMemOpenIpcHandle
        8 sharing::zeMemCloseIpcHandle
        9 sycl::zeMemFreeExt (3)
    }

    // Debian's loader passes over a driver that lacks any table.
    zeGetDeviceExpProcAddrTable {} zeGetCommandQueueProcAddrTable {} zeGetImageProcAddrTable {}
    zeGetImageExpProcAddrTable {} zeGetFenceProcAddrTable {} zeGetEventExpProcAddrTable {}
    zeGetKernelExpProcAddrTable {} zeGetSamplerProcAddrTable {} zeGetPhysicalMemProcAddrTable {}
    zeGetVirtualMemProcAddrTable {} zeGetFabricVertexExpProcAddrTable {}
    zeGetFabricEdgeExpProcAddrTable {} zetGetDeviceProcAddrTable {} zetGetContextProcAddrTable {}
    zetGetCommandListProcAddrTable {} zetGetModuleProcAddrTable {} zetGetKernelProcAddrTable {}
    zetGetMetricGroupProcAddrTable {} zetGetMetricGroupExpProcAddrTable {}
    zetGetMetricProcAddrTable {} zetGetMetricStreamerProcAddrTable {}
    zetGetMetricQueryPoolProcAddrTable {} zetGetMetricQueryProcAddrTable {}
    zetGetTracerExpProcAddrTable {} zetGetDebugProcAddrTable {} zesGetDriverProcAddrTable {}
    zesGetDeviceProcAddrTable {} zesGetSchedulerProcAddrTable {}
    zesGetPerformanceFactorProcAddrTable {} zesGetPowerProcAddrTable {}
    zesGetFrequencyProcAddrTable {} zesGetEngineProcAddrTable {} zesGetStandbyProcAddrTable {}
    zesGetFirmwareProcAddrTable {} zesGetMemoryProcAddrTable {} zesGetFabricPortProcAddrTable {}
    zesGetTemperatureProcAddrTable {} zesGetPsuProcAddrTable {} zesGetFanProcAddrTable {}
    zesGetLedProcAddrTable {} zesGetRasProcAddrTable {} zesGetDiagnosticsProcAddrTable {}
}

#[unsafe(no_mangle)]
unsafe extern "C" fn emulated_counter(name: *const c_char) -> u64 {
    let driver = driver::start(CALLS).unwrap_or_else(|cause| violation(cause));
    // SAFETY: the caller passes a string.
    unsafe { driver.machine.ledger.exported_counter(name) }
}

#[unsafe(no_mangle)]
extern "C" fn emulated_dma_address(device: usize, address: usize, bytes: usize) -> *mut u8 {
    let driver = driver::start(CALLS).unwrap_or_else(|cause| violation(cause));
    driver.machine.memory.dma_address(device, address, bytes)
}

const INIT_FLAG_VPU_ONLY: ze_init_flags_t = 1 << 1;

extern "C" fn zeInit(flags: ze_init_flags_t) -> ze_result_t {
    if let Err(cause) = driver::start(CALLS) {
        eprintln!("emulated xpu: {cause}");
    }
    call("zeInit", |driver| {
        let has_wanted = flags != INIT_FLAG_VPU_ONLY && !driver.devices.is_empty();
        require(has_wanted, ZE_RESULT_ERROR_UNINITIALIZED)
    })
}

unsafe extern "C" fn zeInitDrivers(
    count: Option<&mut u32>,
    drivers: *mut ze_driver_handle_t,
    types: Option<&ze_init_driver_type_desc_t>,
) -> ze_result_t {
    let Some(types) = types.filter(|it| it.stype == ZE_STRUCTURE_TYPE_INIT_DRIVER_TYPE_DESC) else {
        return ZE_RESULT_ERROR_INVALID_ARGUMENT;
    };
    let wants_gpus = types.flags & ZE_INIT_DRIVER_TYPE_FLAG_GPU != 0;
    match zeInit(if wants_gpus { ZE_INIT_FLAG_GPU_ONLY } else { INIT_FLAG_VPU_ONLY }) {
        // SAFETY: the caller gives room for `count`.
        ZE_RESULT_SUCCESS => unsafe { driver::zeDriverGet(count, drivers) },
        refusal => refusal,
    }
}
