//! The types and constants of `hip_runtime_api.h` that the backend uses, under their names there.
//! HIP 6 and 7 agree on them, except that 6 lacks the flags for uncached host memory.

#![allow(non_camel_case_types, non_snake_case, non_upper_case_globals)]

use std::ffi::{c_int, c_uint, c_void};

pub type hipError_t = c_uint;
pub type hipDevice_t = c_int;
pub type hipDeviceptr_t = *mut c_void;
pub type hipStream_t = *mut c_void;
pub type hipEvent_t = *mut c_void;
pub type hipGraph_t = *mut c_void;
pub type hipGraphExec_t = *mut c_void;
pub type hipGraphNode_t = *mut c_void;
pub type hipUserObject_t = *mut c_void;
pub type hipModule_t = *mut c_void;
pub type hipFunction_t = *mut c_void;
pub type hipHostFn_t = unsafe extern "C" fn(*mut c_void);
pub type hipGraphNodeType = c_uint;
pub type hipMemcpyKind = c_uint;
pub type hipPointer_attribute = c_uint;
pub type hipStreamCaptureMode = c_uint;
pub type hipStreamCaptureStatus = c_uint;

pub const hipSuccess: hipError_t = 0;
pub const hipErrorInvalidValue: hipError_t = 1;
pub const hipErrorOutOfMemory: hipError_t = 2;
pub const hipErrorDeinitialized: hipError_t = 4;
pub const hipErrorNoDevice: hipError_t = 100;
pub const hipErrorInvalidDevice: hipError_t = 101;
pub const hipErrorECCNotCorrectable: hipError_t = 214;
pub const hipErrorOperatingSystem: hipError_t = 304;
pub const hipErrorNotFound: hipError_t = 500;
pub const hipErrorNotReady: hipError_t = 600;
pub const hipErrorIllegalAddress: hipError_t = 700;
pub const hipErrorLaunchTimeOut: hipError_t = 702;
pub const hipErrorPeerAccessAlreadyEnabled: hipError_t = 704;
pub const hipErrorContextIsDestroyed: hipError_t = 709;
pub const hipErrorAssert: hipError_t = 710;
pub const hipErrorLaunchFailure: hipError_t = 719;
pub const hipErrorNotSupported: hipError_t = 801;
pub const hipErrorStreamCaptureInvalidated: hipError_t = 901;

pub const hipDeviceMallocFinegrained: c_uint = 1;
pub const hipDeviceMallocUncached: c_uint = 3;
pub const hipHostMallocPortable: c_uint = 1;
pub const hipHostMallocMapped: c_uint = 2;
pub const hipHostMallocUncached: c_uint = 0x1000_0000;
pub const hipHostMallocCoherent: c_uint = 0x4000_0000;
pub const hipHostRegisterPortable: c_uint = 1;
pub const hipHostRegisterMapped: c_uint = 2;
pub const hipExtHostRegisterUncached: c_uint = 0x8000_0000;
pub const hipIpcMemLazyEnablePeerAccess: c_uint = 1;
pub const hipMemoryTypeHost: c_uint = 1;
pub const hipMemoryTypeDevice: c_uint = 2;
pub const hipMemLocationTypeDevice: c_uint = 1;
pub const hipMemcpyDefault: hipMemcpyKind = 4;

pub const HIP_POINTER_ATTRIBUTE_MEMORY_TYPE: hipPointer_attribute = 2;
pub const HIP_POINTER_ATTRIBUTE_DEVICE_POINTER: hipPointer_attribute = 3;
pub const HIP_POINTER_ATTRIBUTE_HOST_POINTER: hipPointer_attribute = 4;
pub const HIP_POINTER_ATTRIBUTE_BUFFER_ID: hipPointer_attribute = 7;
pub const HIP_POINTER_ATTRIBUTE_IS_MANAGED: hipPointer_attribute = 8;
pub const HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL: hipPointer_attribute = 9;
pub const HIP_POINTER_ATTRIBUTE_RANGE_START_ADDR: hipPointer_attribute = 11;
pub const HIP_POINTER_ATTRIBUTE_RANGE_SIZE: hipPointer_attribute = 12;
pub const HIP_POINTER_ATTRIBUTE_ACCESS_FLAGS: hipPointer_attribute = 16;

pub const hipStreamNonBlocking: c_uint = 1;
pub const hipStreamPerThread: usize = 2;
pub const hipEventDisableTiming: c_uint = 2;
pub const hipStreamAddCaptureDependencies: c_uint = 0;
pub const hipStreamSetCaptureDependencies: c_uint = 1;
pub const hipGraphNodeTypeMemAlloc: hipGraphNodeType = 10;
pub const hipUserObjectNoDestructorSync: c_uint = 1;
pub const hipGraphUserObjectMove: c_uint = 1;

/// From `hsa_ext_amd.h`, whose numbers `hipExtGetLinkTypeAndHopCount` gives.
pub const HSA_AMD_LINK_INFO_TYPE_XGMI: u32 = 4;

#[repr(C)]
pub struct hipIpcMemHandle_t {
    pub reserved: [u8; 64],
}

/// A name that starts with `_` stands for fields that the backend does not read.
#[repr(C)]
pub struct hipDeviceProp_tR0600 {
    pub name: [u8; 256],
    pub uuid: [u8; 16],
    _luid: [u8; 16],
    pub totalGlobalMem: usize,
    _limits: [u8; 92],
    pub multiProcessorCount: c_int,
    _features: [u8; 768],
    pub gcnArchName: [u8; 256],
    _amd: [u8; 56],
}

#[repr(C)]
pub struct hipMemLocation {
    pub r#type: c_uint,
    pub id: c_int,
}

#[repr(C)]
pub struct hipMemPoolProps {
    _types: [c_uint; 2],
    pub location: hipMemLocation,
    _rest: [u64; 9],
}

#[repr(C)]
pub struct hipMemAllocNodeParams {
    pub poolProps: hipMemPoolProps,
    _access: [usize; 2],
    pub bytesize: usize,
    pub dptr: *mut c_void,
}
