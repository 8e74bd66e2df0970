//! The functions. Those that are `required` return a `ze_result_t`.

use std::ffi::{c_char, c_void};

use crate::integers::*;
use crate::types::*;

functions! {
    required {
        fn zeInit(ze_init_flags_t);
        fn zeDriverGet(*mut u32, *mut ze_driver_handle_t);
        fn zeDriverGetApiVersion(ze_driver_handle_t, *mut ze_api_version_t);
        fn zeDriverGetExtensionProperties(
            ze_driver_handle_t, *mut u32, *mut ze_driver_extension_properties_t,
        );
        fn zeDriverGetExtensionFunctionAddress(ze_driver_handle_t, *const c_char, *mut *mut c_void);
        fn zeContextCreate(ze_driver_handle_t, *const ze_context_desc_t, *mut ze_context_handle_t);

        fn zeDeviceGet(ze_driver_handle_t, *mut u32, *mut ze_device_handle_t);
        fn zeDeviceGetSubDevices(ze_device_handle_t, *mut u32, *mut ze_device_handle_t);
        fn zeDeviceGetProperties(ze_device_handle_t, *mut ze_device_properties_t);
        fn zeDeviceGetMemoryProperties(
            ze_device_handle_t, *mut u32, *mut ze_device_memory_properties_t,
        );
        fn zeDeviceGetModuleProperties(ze_device_handle_t, *mut ze_device_module_properties_t);
        fn zeDeviceGetExternalMemoryProperties(
            ze_device_handle_t, *mut ze_device_external_memory_properties_t,
        );
        fn zeDeviceGetCommandQueueGroupProperties(
            ze_device_handle_t, *mut u32, *mut ze_command_queue_group_properties_t,
        );
        fn zeDeviceCanAccessPeer(ze_device_handle_t, ze_device_handle_t, *mut ze_bool_t);
        fn zeDeviceGetStatus(ze_device_handle_t);

        fn zeMemAllocDevice(
            ze_context_handle_t, *const ze_device_mem_alloc_desc_t, usize, usize,
            ze_device_handle_t, *mut *mut c_void,
        );
        fn zeMemAllocHost(
            ze_context_handle_t, *const ze_host_mem_alloc_desc_t, usize, usize, *mut *mut c_void,
        );
        fn zeMemFree(ze_context_handle_t, *mut c_void);
        fn zeMemGetAllocProperties(
            ze_context_handle_t, *const c_void, *mut ze_memory_allocation_properties_t,
            *mut ze_device_handle_t,
        );
        fn zeContextMakeMemoryResident(ze_context_handle_t, ze_device_handle_t, *mut c_void, usize);

        fn zeCommandListCreateImmediate(
            ze_context_handle_t, ze_device_handle_t, *const ze_command_queue_desc_t,
            *mut ze_command_list_handle_t,
        );
        fn zeCommandListDestroy(ze_command_list_handle_t);
        fn zeCommandListAppendBarrier(
            ze_command_list_handle_t, ze_event_handle_t, u32, *mut ze_event_handle_t,
        );
        fn zeCommandListAppendMemoryRangesBarrier(
            ze_command_list_handle_t, u32, *const usize, *mut *const c_void, ze_event_handle_t, u32,
            *mut ze_event_handle_t,
        );
        fn zeCommandListAppendMemoryCopy(
            ze_command_list_handle_t, *mut c_void, *const c_void, usize, ze_event_handle_t, u32,
            *mut ze_event_handle_t,
        );
        fn zeCommandListAppendLaunchKernel(
            ze_command_list_handle_t, ze_kernel_handle_t, *const ze_group_count_t,
            ze_event_handle_t, u32, *mut ze_event_handle_t,
        );

        fn zeEventPoolCreate(
            ze_context_handle_t, *const ze_event_pool_desc_t, u32, *mut ze_device_handle_t,
            *mut ze_event_pool_handle_t,
        );
        fn zeEventPoolDestroy(ze_event_pool_handle_t);
        fn zeEventCreate(ze_event_pool_handle_t, *const ze_event_desc_t, *mut ze_event_handle_t);
        fn zeEventDestroy(ze_event_handle_t);
        fn zeEventHostSignal(ze_event_handle_t);
        fn zeEventHostReset(ze_event_handle_t);
        fn zeEventHostSynchronize(ze_event_handle_t, u64);
        fn zeEventQueryStatus(ze_event_handle_t);

        fn zeModuleCreate(
            ze_context_handle_t, ze_device_handle_t, *const ze_module_desc_t,
            *mut ze_module_handle_t, *mut ze_module_build_log_handle_t,
        );
        fn zeModuleDestroy(ze_module_handle_t);
        fn zeModuleBuildLogGetString(ze_module_build_log_handle_t, *mut usize, *mut c_char);
        fn zeModuleBuildLogDestroy(ze_module_build_log_handle_t);
        fn zeKernelCreate(ze_module_handle_t, *const ze_kernel_desc_t, *mut ze_kernel_handle_t);
        fn zeKernelDestroy(ze_kernel_handle_t);
        fn zeKernelSetGroupSize(ze_kernel_handle_t, u32, u32, u32);
        fn zeKernelSetIndirectAccess(ze_kernel_handle_t, ze_kernel_indirect_access_flags_t);
        fn zeKernelSetArgumentValue(ze_kernel_handle_t, u32, usize, *const c_void);
    }
    newer {
        fn zelLoaderTranslateHandle(
            zel_handle_type_t, *mut c_void, *mut *mut c_void,
        ) -> ze_result_t;
        fn zeInitDrivers(
            *mut u32, *mut ze_driver_handle_t, *mut ze_init_driver_type_desc_t,
        ) -> ze_result_t;
        fn zeDevicePciGetPropertiesExt(
            ze_device_handle_t, *mut ze_pci_ext_properties_t,
        ) -> ze_result_t;
        fn zeDriverGetDefaultContext(ze_driver_handle_t) -> ze_context_handle_t;
        fn zeCommandListIsImmediate(ze_command_list_handle_t, *mut ze_bool_t) -> ze_result_t;
        fn zeCommandListGetDeviceHandle(
            ze_command_list_handle_t, *mut ze_device_handle_t,
        ) -> ze_result_t;
        fn zeCommandListGetContextHandle(
            ze_command_list_handle_t, *mut ze_context_handle_t,
        ) -> ze_result_t;
    }
}
