//! The handles and structs.

use std::ffi::{c_char, c_int, c_void};

use crate::constants::*;
use crate::integers::*;

handles! { handles:
    ze_driver_handle_t,
    ze_context_handle_t,
    ze_device_handle_t,
    ze_command_list_handle_t,
    ze_event_handle_t,
    ze_kernel_handle_t,
    ze_event_pool_handle_t,
    ze_module_handle_t,
    ze_module_build_log_handle_t,
}

structs! { structs:
    ze_driver_extension_properties_t {
        name: [c_char; ZE_MAX_EXTENSION_NAME],
        version: u32,
    }
    ze_context_desc_t = ZE_STRUCTURE_TYPE_CONTEXT_DESC {
        stype: ze_structure_type_t,
        pNext: *const c_void,
        flags: ze_context_flags_t,
    }
    ze_device_uuid_t {
        id: [u8; ZE_MAX_DEVICE_UUID_SIZE],
    }
    ze_device_properties_t = ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES {
        stype: ze_structure_type_t,
        pNext: *mut c_void,
        r#type: ze_device_type_t,
        vendorId: u32,
        deviceId: u32,
        flags: ze_device_property_flags_t,
        subdeviceId: u32,
        coreClockRate: u32,
        maxMemAllocSize: u64,
        maxHardwareContexts: u32,
        maxCommandQueuePriority: u32,
        numThreadsPerEU: u32,
        physicalEUSimdWidth: u32,
        numEUsPerSubslice: u32,
        numSubslicesPerSlice: u32,
        numSlices: u32,
        timerResolution: u64,
        timestampValidBits: u32,
        kernelTimestampValidBits: u32,
        uuid: ze_device_uuid_t,
        name: [c_char; ZE_MAX_DEVICE_NAME],
    }
    ze_device_memory_properties_t = ZE_STRUCTURE_TYPE_DEVICE_MEMORY_PROPERTIES {
        stype: ze_structure_type_t,
        pNext: *mut c_void,
        flags: ze_device_memory_property_flags_t,
        maxClockRate: u32,
        maxBusWidth: u32,
        totalSize: u64,
        name: [c_char; ZE_MAX_DEVICE_NAME],
    }
    ze_pci_address_ext_t {
        domain: u32,
        bus: u32,
        device: u32,
        function: u32,
    }
    ze_pci_speed_ext_t {
        genVersion: i32,
        width: i32,
        maxBandwidth: i64,
    }
    ze_pci_ext_properties_t = ZE_STRUCTURE_TYPE_PCI_EXT_PROPERTIES {
        stype: ze_structure_type_t,
        pNext: *mut c_void,
        address: ze_pci_address_ext_t,
        maxSpeed: ze_pci_speed_ext_t,
    }
    ze_native_kernel_uuid_t {
        id: [u8; ZE_MAX_NATIVE_KERNEL_UUID_SIZE],
    }
    ze_device_module_properties_t = ZE_STRUCTURE_TYPE_DEVICE_MODULE_PROPERTIES {
        stype: ze_structure_type_t,
        pNext: *mut c_void,
        spirvVersionSupported: u32,
        flags: ze_device_module_flags_t,
        fp16flags: ze_device_fp_flags_t,
        fp32flags: ze_device_fp_flags_t,
        fp64flags: ze_device_fp_flags_t,
        maxArgumentsSize: u32,
        printfBufferSize: u32,
        nativeKernelSupported: ze_native_kernel_uuid_t,
    }
    ze_device_external_memory_properties_t = ZE_STRUCTURE_TYPE_DEVICE_EXTERNAL_MEMORY_PROPERTIES {
        stype: ze_structure_type_t,
        pNext: *mut c_void,
        memoryAllocationImportTypes: ze_external_memory_type_flags_t,
        memoryAllocationExportTypes: ze_external_memory_type_flags_t,
        imageImportTypes: ze_external_memory_type_flags_t,
        imageExportTypes: ze_external_memory_type_flags_t,
    }
    ze_command_queue_group_properties_t = ZE_STRUCTURE_TYPE_COMMAND_QUEUE_GROUP_PROPERTIES {
        stype: ze_structure_type_t,
        pNext: *mut c_void,
        flags: ze_command_queue_group_property_flags_t,
        maxMemoryFillPatternSize: usize,
        numQueues: u32,
    }
    ze_command_queue_desc_t = ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC {
        stype: ze_structure_type_t,
        pNext: *const c_void,
        ordinal: u32,
        index: u32,
        flags: ze_command_queue_flags_t,
        mode: ze_command_queue_mode_t,
        priority: ze_command_queue_priority_t,
    }
    ze_device_mem_alloc_desc_t = ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC {
        stype: ze_structure_type_t,
        pNext: *const c_void,
        flags: ze_device_mem_alloc_flags_t,
        ordinal: u32,
    }
    ze_host_mem_alloc_desc_t = ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC {
        stype: ze_structure_type_t,
        pNext: *const c_void,
        flags: ze_host_mem_alloc_flags_t,
    }
    ze_relaxed_allocation_limits_exp_desc_t = ZE_STRUCTURE_TYPE_RELAXED_ALLOCATION_LIMITS_EXP_DESC {
        stype: ze_structure_type_t,
        pNext: *const c_void,
        flags: ze_relaxed_allocation_limits_exp_flags_t,
    }
    ze_memory_allocation_properties_t = ZE_STRUCTURE_TYPE_MEMORY_ALLOCATION_PROPERTIES {
        stype: ze_structure_type_t,
        pNext: *mut c_void,
        r#type: ze_memory_type_t,
        id: u64,
        pageSize: u64,
    }
    ze_external_memory_export_desc_t = ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_DESC {
        stype: ze_structure_type_t,
        pNext: *const c_void,
        flags: ze_external_memory_type_flags_t,
    }
    ze_external_memory_export_fd_t = ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_FD {
        stype: ze_structure_type_t,
        pNext: *const c_void,
        flags: ze_external_memory_type_flags_t,
        fd: c_int,
    }
    ze_external_memory_import_fd_t = ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_IMPORT_FD {
        stype: ze_structure_type_t,
        pNext: *const c_void,
        flags: ze_external_memory_type_flags_t,
        fd: c_int,
    }
    ze_event_pool_desc_t = ZE_STRUCTURE_TYPE_EVENT_POOL_DESC {
        stype: ze_structure_type_t,
        pNext: *const c_void,
        flags: ze_event_pool_flags_t,
        count: u32,
    }
    ze_event_desc_t = ZE_STRUCTURE_TYPE_EVENT_DESC {
        stype: ze_structure_type_t,
        pNext: *const c_void,
        index: u32,
        signal: ze_event_scope_flags_t,
        wait: ze_event_scope_flags_t,
    }
    ze_module_constants_t {
        numConstants: u32,
        pConstantIds: *const u32,
        pConstantValues: *mut *const c_void,
    }
    ze_module_desc_t = ZE_STRUCTURE_TYPE_MODULE_DESC {
        stype: ze_structure_type_t,
        pNext: *const c_void,
        format: ze_module_format_t,
        inputSize: usize,
        pInputModule: *const u8,
        pBuildFlags: *const c_char,
        pConstants: *const ze_module_constants_t,
    }
    ze_kernel_desc_t = ZE_STRUCTURE_TYPE_KERNEL_DESC {
        stype: ze_structure_type_t,
        pNext: *const c_void,
        flags: ze_kernel_flags_t,
        pKernelName: *const c_char,
    }
    ze_group_count_t {
        groupCountX: u32,
        groupCountY: u32,
        groupCountZ: u32,
    }
}

structs! { newer_structs:
    ze_init_driver_type_desc_t = ZE_STRUCTURE_TYPE_INIT_DRIVER_TYPE_DESC {
        stype: ze_structure_type_t,
        pNext: *const c_void,
        flags: u32,
    }
    ze_external_memmap_sysmem_ext_desc_t = ZE_STRUCTURE_TYPE_EXTERNAL_MEMMAP_SYSMEM_EXT_DESC {
        stype: ze_structure_type_t,
        pNext: *const c_void,
        pSystemMemory: *mut c_void,
        size: u64,
    }
}
