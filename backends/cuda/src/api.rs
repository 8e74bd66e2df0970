//! The driver's entry points.
//!
//! The types are cudarc's, but its functions are not called. They panic on a missing symbol, prefer
//! `libcuda.so`, which may be the toolkit's stub, and return an enum that a newer driver's codes
//! do not fit.

#![allow(non_snake_case, clippy::too_many_arguments)]

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use anyccl_gpu_common::{Failure, Library, Outcome, explanation, output};
use anyccl_hal::{Error, Result};
use cudarc::driver::sys::{
    CUDA_MEM_ALLOC_NODE_PARAMS, CUcontext, CUdevice, CUdevice_P2PAttribute, CUdevice_attribute,
    CUdeviceptr, CUevent, CUfunction, CUgraph, CUgraphNode, CUhostFn, CUipcMemHandle,
    CUmemAccessDesc, CUmemAllocationHandleType, CUmemGenericAllocationHandle, CUmodule,
    CUpointer_attribute, CUresult, CUstream, CUuserObject, CUuuid,
};

use crate::codes;

const LIBRARY: &str = "libcuda.so.1";
/// The first to take PTX 8.0, and to allow stream memory operations by default.
const OLDEST_VERSION: Version = 12_000;

static API: OnceLock<Result<Api>> = OnceLock::new();

macro_rules! entry_points {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        anyccl_gpu_common::entry_points! {
            Api for "CUDA" { get_resource: Option<GetResource> }
            $($name($($argument: $type),*);)*
        }

        /// Compiles only if cudarc agrees. What the driver may extend is an integer here.
        #[cfg(test)]
        const _: () = {
            use cudarc::driver::sys::{
                self, CUgraphNodeType as NodeType, CUstreamCaptureMode as CaptureMode, CUstreamCaptureStatus as CaptureStatus,
            };
            type Code = CUresult;
            let _: unsafe fn(*mut Version) -> CUresult = sys::cuDriverGetVersion;
            $(let _: unsafe fn($($type),*) -> CUresult = sys::$name;)*
        };
    };
}

type Code = c_uint;
type Version = c_int;
type CaptureMode = c_uint;
type CaptureStatus = c_uint;
type NodeType = c_uint;
/// `cuCtxGetDevResource`, which came with green contexts in CUDA 12.4.
type GetResource = unsafe extern "C" fn(CUcontext, *mut c_void, c_uint) -> Code;

entry_points! {
    cuInit(flags: c_uint);
    cuGetErrorName(code: Code, name: *mut *const c_char);
    cuGetErrorString(code: Code, text: *mut *const c_char);

    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGet(device: *mut CUdevice, ordinal: c_int);
    cuDeviceGetName(name: *mut c_char, bytes: c_int, device: CUdevice);
    cuDeviceGetUuid_v2(uuid: *mut CUuuid, device: CUdevice);
    cuDeviceTotalMem_v2(bytes: *mut usize, device: CUdevice);
    cuDeviceGetAttribute(value: *mut c_int, attribute: CUdevice_attribute, device: CUdevice);
    cuDeviceCanAccessPeer(can: *mut c_int, device: CUdevice, peer: CUdevice);
    cuDeviceGetP2PAttribute(
        value: *mut c_int,
        attribute: CUdevice_P2PAttribute,
        device: CUdevice,
        peer: CUdevice
    );

    cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    cuCtxGetCurrent(context: *mut CUcontext);
    cuCtxGetDevice(device: *mut CUdevice);
    cuCtxGetId(context: CUcontext, id: *mut u64);
    cuCtxPushCurrent_v2(context: CUcontext);
    cuCtxPopCurrent_v2(context: *mut CUcontext);
    cuCtxEnablePeerAccess(peer: CUcontext, flags: c_uint);
    cuThreadExchangeStreamCaptureMode(mode: *mut CaptureMode);

    cuMemAlloc_v2(address: *mut CUdeviceptr, bytes: usize);
    cuMemFree_v2(address: CUdeviceptr);
    cuMemHostAlloc(host: *mut *mut c_void, bytes: usize, flags: c_uint);
    cuMemFreeHost(host: *mut c_void);
    cuMemHostRegister_v2(host: *mut c_void, bytes: usize, flags: c_uint);
    cuMemHostUnregister(host: *mut c_void);
    cuMemHostGetDevicePointer_v2(address: *mut CUdeviceptr, host: *mut c_void, flags: c_uint);
    cuPointerGetAttribute(value: *mut c_void, attribute: CUpointer_attribute, address: CUdeviceptr);
    cuPointerGetAttributes(
        count: c_uint,
        attributes: *mut CUpointer_attribute,
        values: *mut *mut c_void,
        address: CUdeviceptr
    );
    cuMemGetAddressRange_v2(start: *mut CUdeviceptr, bytes: *mut usize, address: CUdeviceptr);
    cuIpcGetMemHandle(handle: *mut CUipcMemHandle, address: CUdeviceptr);
    cuIpcOpenMemHandle_v2(address: *mut CUdeviceptr, handle: CUipcMemHandle, flags: c_uint);
    cuIpcCloseMemHandle(address: CUdeviceptr);

    cuMemRetainAllocationHandle(handle: *mut CUmemGenericAllocationHandle, address: *mut c_void);
    cuMemRelease(handle: CUmemGenericAllocationHandle);
    cuMemExportToShareableHandle(
        shareable: *mut c_void,
        handle: CUmemGenericAllocationHandle,
        kind: CUmemAllocationHandleType,
        flags: u64
    );
    cuMemImportFromShareableHandle(
        handle: *mut CUmemGenericAllocationHandle,
        shareable: *mut c_void,
        kind: CUmemAllocationHandleType
    );
    cuMemAddressReserve(
        address: *mut CUdeviceptr,
        bytes: usize,
        alignment: usize,
        hint: CUdeviceptr,
        flags: u64
    );
    cuMemAddressFree(address: CUdeviceptr, bytes: usize);
    cuMemMap(
        address: CUdeviceptr,
        bytes: usize,
        offset: usize,
        handle: CUmemGenericAllocationHandle,
        flags: u64
    );
    cuMemUnmap(address: CUdeviceptr, bytes: usize);
    cuMemSetAccess(address: CUdeviceptr, bytes: usize, access: *const CUmemAccessDesc, count: usize);

    cuStreamCreate(stream: *mut CUstream, flags: c_uint);
    cuStreamDestroy_v2(stream: CUstream);
    cuStreamGetCtx(stream: CUstream, context: *mut CUcontext);
    cuStreamIsCapturing(stream: CUstream, status: *mut CaptureStatus);
    cuStreamGetCaptureInfo_v2(
        stream: CUstream,
        status: *mut CaptureStatus,
        id: *mut u64,
        graph: *mut CUgraph,
        dependencies: *mut *const CUgraphNode,
        dependency_count: *mut usize
    );
    cuStreamQuery(stream: CUstream);
    cuStreamSynchronize(stream: CUstream);
    cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint);
    cuStreamWaitValue32_v2(stream: CUstream, address: CUdeviceptr, value: u32, flags: c_uint);
    cuStreamWriteValue32_v2(stream: CUstream, address: CUdeviceptr, value: u32, flags: c_uint);
    cuMemcpyAsync(to: CUdeviceptr, from: CUdeviceptr, bytes: usize, stream: CUstream);

    cuEventCreate(event: *mut CUevent, flags: c_uint);
    cuEventDestroy_v2(event: CUevent);
    cuEventRecord(event: CUevent, stream: CUstream);
    cuEventRecordWithFlags(event: CUevent, stream: CUstream, flags: c_uint);
    cuEventQuery(event: CUevent);
    cuEventSynchronize(event: CUevent);

    cuGraphGetNodes(graph: CUgraph, nodes: *mut CUgraphNode, count: *mut usize);
    cuGraphNodeGetType(node: CUgraphNode, kind: *mut NodeType);
    cuGraphMemAllocNodeGetParams(node: CUgraphNode, parameters: *mut CUDA_MEM_ALLOC_NODE_PARAMS);
    cuUserObjectCreate(
        object: *mut CUuserObject,
        argument: *mut c_void,
        destroy: CUhostFn,
        references: c_uint,
        flags: c_uint
    );
    cuUserObjectRelease(object: CUuserObject, references: c_uint);
    cuGraphRetainUserObject(graph: CUgraph, object: CUuserObject, references: c_uint, flags: c_uint);

    cuModuleLoadData(module: *mut CUmodule, image: *const c_void);
    cuModuleUnload(module: CUmodule);
    cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    cuLaunchKernel(
        function: CUfunction,
        grid_x: c_uint, grid_y: c_uint, grid_z: c_uint,
        block_x: c_uint, block_y: c_uint, block_z: c_uint,
        shared_bytes: c_uint,
        stream: CUstream,
        parameters: *mut *mut c_void,
        extra: *mut *mut c_void
    );
}

impl Api {
    /// Opens the library, once.
    pub fn get() -> Result<&'static Self> {
        API.get_or_init(Self::load).as_ref().map_err(Error::clone)
    }

    fn load() -> Result<Self> {
        // SAFETY: the driver's initialisers ask nothing of the process.
        let library = unsafe { Library::open(LIBRARY, 0) }.map_err(|cause| {
            Error::Unavailable(format!("no NVIDIA driver could be loaded: {cause}"))
        })?;
        // First, because an old driver's age explains more than the symbols that it lacks.
        check_version(library)?;
        // SAFETY: the signature is that of `cuda.h`.
        Self::find(library, unsafe { library.symbol("CUDA", "cuCtxGetDevResource") }.ok())
    }

    fn check(&self, call: &'static str, code: Code) -> Outcome {
        check(call, code)
    }

    /// # Safety
    ///
    /// As for [`anyccl_gpu_common::Driver::multiprocessors`].
    pub unsafe fn count_multiprocessors(&self, context: CUcontext) -> Option<u32> {
        const MULTIPROCESSORS: c_uint = 1;
        // A `CUdevResource` has 144 bytes, and the count is 96 bytes in.
        let mut resource = [0_u64; 18];
        // SAFETY: as promised.
        let code =
            unsafe { self.get_resource?(context, resource.as_mut_ptr().cast(), MULTIPROCESSORS) };
        Some(resource[12] as u32).filter(|&count| code == 0 && count > 0)
    }

    /// The driver's name and words for a code, if it is loaded and knows them.
    fn explain(code: c_uint) -> Option<String> {
        let api = API.get()?.as_ref().ok()?;
        // SAFETY: both take any code, and give a string that the driver keeps.
        unsafe {
            explanation(
                [Self::cuGetErrorName, Self::cuGetErrorString]
                    .map(|describe| output(|text| describe(api, code, text)).unwrap_or_default()),
            )
        }
    }
}

pub const fn failure(call: &'static str, code: Code) -> Failure {
    Failure { call, code, kind: codes::kind(code), explain: Api::explain }
}

fn check(call: &'static str, code: Code) -> Outcome {
    if code == CUresult::CUDA_SUCCESS as Code {
        return Ok(());
    }
    let call = call.trim_end_matches("_v2");
    Err(Failure { kind: codes::kind_in(call, code), ..failure(call, code) })
}

fn check_version(library: Library) -> Result<()> {
    const NAME: &str = "cuDriverGetVersion";
    // SAFETY: the signature is that of `cuda.h`.
    let get =
        unsafe { library.symbol::<unsafe extern "C" fn(*mut Version) -> Code>("CUDA", NAME) }?;
    // SAFETY: it needs no `cuInit`.
    let version = output(|version| check(NAME, unsafe { get(version) }));
    let version = version.map_err(unavailable)?;
    if version < OLDEST_VERSION {
        let [found, needed] =
            [version, OLDEST_VERSION].map(|it| format!("{}.{}", it / 1000, it % 1000 / 10));
        return Err(Error::Unavailable(format!(
            "the NVIDIA driver is too old: it supports CUDA {found}, and {needed} is needed"
        )));
    }
    Ok(())
}

/// A failure while starting, as the reason that the backend cannot.
pub fn unavailable(failure: Failure) -> Error {
    Error::Unavailable(if failure.code == CUresult::CUDA_ERROR_STUB_LIBRARY as Code {
        format!("{LIBRARY} is the toolkit's stub, not the NVIDIA driver; check LD_LIBRARY_PATH")
    } else if failure.code == CUresult::CUDA_ERROR_NO_DEVICE as Code {
        "the NVIDIA driver sees no device; check CUDA_VISIBLE_DEVICES".into()
    } else {
        failure.to_string()
    })
}
