//! HIP's entry points.

#![allow(non_snake_case, non_upper_case_globals, clippy::too_many_arguments)]

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ops::Range;
use std::sync::OnceLock;

use anyccl_gpu_common::{Failure, FailureKind, Library, Outcome, explanation, output};
use anyccl_hal::{Error, Result};

use crate::sys::*;

const LIBRARIES: [&str; 4] = [
    "libamdhip64.so.7",
    "libamdhip64.so.6",
    // AMD's packages do not put this folder on the loader's path.
    "/opt/rocm/lib/libamdhip64.so.7",
    "/opt/rocm/lib/libamdhip64.so.6",
];
/// PyTorch's wheels load their own copy under this name.
const UNVERSIONED: &str = "libamdhip64.so";
/// As major and minor. Each major version may change the binary interface. 6.0 breaks captures: it
/// rejects edges that it has itself doubled, and ignores a thread's relaxed mode.
const VERSIONS: Range<(c_int, c_int)> = (6, 1)..(8, 0);

static API: OnceLock<Result<Api>> = OnceLock::new();

type Describe = unsafe extern "C" fn(hipError_t) -> *const c_char;
type GetLastError = unsafe extern "C" fn() -> hipError_t;
type GetVersion = unsafe extern "C" fn(*mut c_int) -> hipError_t;

anyccl_gpu_common::entry_points! {
    Api for "HIP" {
        version: (c_int, c_int), hipGetErrorName: Describe, hipGetErrorString: Describe,
        hipGetLastError: GetLastError
    }

    hipGetDeviceCount(count: *mut c_int);
    hipGetDevicePropertiesR0600(properties: *mut hipDeviceProp_tR0600, device: c_int);
    hipDeviceGetPCIBusId(address: *mut c_char, bytes: c_int, device: c_int);
    hipExtGetLinkTypeAndHopCount(device: c_int, peer: c_int, kind: *mut u32, hops: *mut u32);
    hipDeviceCanAccessPeer(can: *mut c_int, device: c_int, peer: c_int);
    hipDeviceEnablePeerAccess(peer: c_int, flags: c_uint);
    hipDevicePrimaryCtxGetState(device: hipDevice_t, flags: *mut c_uint, is_active: *mut c_int);
    hipGetDevice(device: *mut c_int);
    hipSetDevice(device: c_int);
    hipThreadExchangeStreamCaptureMode(mode: *mut hipStreamCaptureMode);

    hipExtMallocWithFlags(address: *mut *mut c_void, bytes: usize, flags: c_uint);
    hipFree(address: *mut c_void);
    hipHostMalloc(host: *mut *mut c_void, bytes: usize, flags: c_uint);
    hipHostFree(host: *mut c_void);
    hipHostRegister(host: *mut c_void, bytes: usize, flags: c_uint);
    hipHostUnregister(host: *mut c_void);
    hipHostGetDevicePointer(address: *mut *mut c_void, host: *mut c_void, flags: c_uint);
    hipDrvPointerGetAttributes(
        count: c_uint, attributes: *mut hipPointer_attribute, values: *mut *mut c_void,
        address: hipDeviceptr_t
    );
    hipMemGetAddressRange(start: *mut hipDeviceptr_t, bytes: *mut usize, address: hipDeviceptr_t);
    hipIpcGetMemHandle(handle: *mut hipIpcMemHandle_t, address: *mut c_void);
    hipIpcOpenMemHandle(address: *mut *mut c_void, handle: hipIpcMemHandle_t, flags: c_uint);
    hipIpcCloseMemHandle(address: *mut c_void);

    hipStreamCreateWithFlags(stream: *mut hipStream_t, flags: c_uint);
    hipStreamDestroy(stream: hipStream_t);
    hipStreamGetDevice(stream: hipStream_t, device: *mut hipDevice_t);
    hipStreamIsCapturing(stream: hipStream_t, status: *mut hipStreamCaptureStatus);
    hipStreamGetCaptureInfo_v2(
        stream: hipStream_t, status: *mut hipStreamCaptureStatus, id: *mut u64,
        graph: *mut hipGraph_t, dependencies: *mut *const hipGraphNode_t, count: *mut usize
    );
    hipStreamUpdateCaptureDependencies(
        stream: hipStream_t, dependencies: *mut hipGraphNode_t, count: usize, flags: c_uint
    );
    hipStreamQuery(stream: hipStream_t);
    hipStreamSynchronize(stream: hipStream_t);
    hipStreamWaitEvent(stream: hipStream_t, event: hipEvent_t, flags: c_uint);
    hipStreamWriteValue32(stream: hipStream_t, address: *mut c_void, value: u32, flags: c_uint);
    hipMemcpyAsync(
        to: *mut c_void, from: *const c_void, bytes: usize, kind: hipMemcpyKind, stream: hipStream_t
    );

    hipEventCreateWithFlags(event: *mut hipEvent_t, flags: c_uint);
    hipEventDestroy(event: hipEvent_t);
    hipEventRecord(event: hipEvent_t, stream: hipStream_t);
    hipEventQuery(event: hipEvent_t);
    hipEventSynchronize(event: hipEvent_t);

    hipGraphCreate(graph: *mut hipGraph_t, flags: c_uint);
    hipGraphDestroy(graph: hipGraph_t);
    hipGraphInstantiateWithFlags(executable: *mut hipGraphExec_t, graph: hipGraph_t, flags: u64);
    hipGraphLaunch(executable: hipGraphExec_t, stream: hipStream_t);
    hipGraphExecEventRecordNodeSetEvent(executable: hipGraphExec_t, node: hipGraphNode_t, event: hipEvent_t);
    hipGraphAddEventRecordNode(
        node: *mut hipGraphNode_t, graph: hipGraph_t, dependencies: *const hipGraphNode_t,
        count: usize, event: hipEvent_t
    );
    hipGraphAddEventWaitNode(
        node: *mut hipGraphNode_t, graph: hipGraph_t, dependencies: *const hipGraphNode_t,
        count: usize, event: hipEvent_t
    );
    hipGraphGetNodes(graph: hipGraph_t, nodes: *mut hipGraphNode_t, count: *mut usize);
    hipGraphNodeGetType(node: hipGraphNode_t, kind: *mut hipGraphNodeType);
    hipGraphMemAllocNodeGetParams(node: hipGraphNode_t, parameters: *mut hipMemAllocNodeParams);
    hipUserObjectCreate(
        object: *mut hipUserObject_t, data: *mut c_void, release: hipHostFn_t, references: c_uint,
        flags: c_uint
    );
    hipUserObjectRelease(object: hipUserObject_t, references: c_uint);
    hipGraphRetainUserObject(graph: hipGraph_t, object: hipUserObject_t, references: c_uint, flags: c_uint);

    hipModuleLoadData(module: *mut hipModule_t, image: *const c_void);
    hipModuleGetFunction(function: *mut hipFunction_t, module: hipModule_t, name: *const c_char);
    hipModuleLaunchKernel(
        function: hipFunction_t, blocks_x: c_uint, blocks_y: c_uint, blocks_z: c_uint,
        threads_x: c_uint, threads_y: c_uint, threads_z: c_uint, shared_bytes: c_uint,
        stream: hipStream_t, arguments: *mut *mut c_void, extra: *mut *mut c_void
    );
    hipModuleUnload(module: hipModule_t);
}

impl Api {
    /// Opens the library, once.
    pub fn get() -> Result<&'static Self> {
        API.get_or_init(Self::load).as_ref().map_err(Error::clone)
    }

    /// Major and minor.
    pub fn version(&self) -> (c_int, c_int) {
        self.version
    }

    fn load() -> Result<Self> {
        let library = open()?;
        // SAFETY: the signatures are those of `hip_runtime_api.h`.
        unsafe {
            let version =
                check_version(library.name, library.symbol("HIP", "hipRuntimeGetVersion")?)?;
            Self::find(
                library,
                version,
                library.symbol("HIP", "hipGetErrorName")?,
                library.symbol("HIP", "hipGetErrorString")?,
                library.symbol("HIP", "hipGetLastError")?,
            )
        }
    }

    fn check(&self, call: &'static str, code: hipError_t) -> Outcome {
        if code == hipSuccess {
            return Ok(());
        }
        // HIP 7 keeps an error for the thread, and the application would take ours for its own.
        if code != hipErrorNotReady {
            // SAFETY: it takes nothing.
            unsafe { (self.hipGetLastError)() };
        }
        Err(failure(call, code))
    }

    fn explain(code: hipError_t) -> Option<String> {
        let api = API.get()?.as_ref().ok()?;
        // SAFETY: both take any code, and give a string that the library keeps.
        unsafe { explanation([api.hipGetErrorName, api.hipGetErrorString].map(|it| it(code))) }
    }
}

/// A second copy of HIP would know nothing of the application's memory, so one that is loaded wins.
fn open() -> Result<Library> {
    // SAFETY: HIP's initialisers ask nothing of the process.
    let open = |flags| move |name| unsafe { Library::open(name, flags) };
    let loaded = LIBRARIES.into_iter().chain([UNVERSIONED]).map(open(libc::RTLD_NOLOAD));
    if let Some(library) = loaded.flatten().next() {
        return Ok(library);
    }
    let first = open(0)(LIBRARIES[0]);
    first.or_else(|cause| {
        let found = LIBRARIES[1..].iter().copied().flat_map(open(0)).next();
        found.ok_or(Error::Unavailable(format!("no HIP runtime could be loaded: {cause}")))
    })
}

fn check_version(library: &str, get: GetVersion) -> Result<(c_int, c_int)> {
    // SAFETY: it only writes its answer.
    let version = output(|it| match unsafe { get(it) } {
        hipSuccess => Ok(()),
        code => Err(failure("hipRuntimeGetVersion", code)),
    });
    let version: c_int = version.map_err(unavailable)?;
    let (major, minor) = (version / 10_000_000, version / 100_000 % 100);
    if VERSIONS.contains(&(major, minor)) {
        return Ok((major, minor));
    }
    Err(Error::Unavailable(format!("{library} is HIP {major}.{minor}, and 6.1 to 7.x is needed")))
}

pub const fn failure(call: &'static str, code: hipError_t) -> Failure {
    let kind = match code {
        hipErrorNotReady => FailureKind::NotReady,
        hipErrorOutOfMemory => FailureKind::OutOfMemory,
        hipErrorInvalidValue | hipErrorNotFound => FailureKind::InvalidValue,
        hipErrorNotSupported | hipErrorOperatingSystem => FailureKind::Refused,
        hipErrorPeerAccessAlreadyEnabled => FailureKind::AlreadyEnabled,
        // Unlike CUDA, HIP says that the context is destroyed of any stale stream.
        hipErrorDeinitialized
        | hipErrorECCNotCorrectable
        | hipErrorIllegalAddress
        | hipErrorLaunchTimeOut
        | hipErrorAssert
        | hipErrorLaunchFailure => FailureKind::Fatal,
        _ => FailureKind::Other,
    };
    Failure { call, code, kind, explain: Api::explain }
}

/// A failure while starting, as the reason that the backend cannot.
pub fn unavailable(failure: Failure) -> Error {
    Error::Unavailable(match failure.code {
        // HIP gives the second if it cannot reach the kernel's driver.
        hipErrorNoDevice | hipErrorInvalidDevice => {
            "HIP sees no device; check access to /dev/kfd, HIP_VISIBLE_DEVICES and \
             ROCR_VISIBLE_DEVICES"
                .into()
        }
        _ => failure.to_string(),
    })
}
