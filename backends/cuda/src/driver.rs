//! The calls that the shared code makes, as CUDA's.

use std::ffi::{CStr, c_int, c_void};
use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::null_mut;

use anyccl_gpu_common::{
    Address, Allocation, Capture, ContextHandle, DeviceMemory, Driver, Failure, FunctionHandle,
    Gpu, GraphHandle, IpcHandle, Module, ModuleHandle, NodeHandle, ObjectHandle, Outcome,
    Residence, Sharing, output,
};
use anyccl_hal::{EventHandle, MemoryKind, StreamHandle};
use anyccl_kernels::{PTX, RUNNER_PTX};
use cudarc::driver::sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_POINTER;
use cudarc::driver::sys::{
    CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTALLOC_PORTABLE, CU_MEMHOSTREGISTER_DEVICEMAP,
    CU_MEMHOSTREGISTER_PORTABLE, CUevent_flags, CUevent_record_flags, CUevent_wait_flags,
    CUipcMem_flags, CUipcMemHandle, CUresult, CUstream_flags, CUstreamWaitValue_flags,
    CUuserObject_flags, CUuserObjectRetain_flags,
};

use crate::api::{Api, failure};
use crate::{graphs, mappings, pointers};

const CONTEXT_IS_DESTROYED: u32 = CUresult::CUDA_ERROR_CONTEXT_IS_DESTROYED as u32;

const TRAP_PTX: &CStr = c"
.version 6.3
.target sm_70
.address_size 64
.visible .entry fail_context()
{
    trap;
}
";

// SAFETY: each promise rests on the driver's documented behaviour, as `docs/reference/cuda.md` sets out.
unsafe impl Driver for Api {
    const NAME: &'static str = "cuda";
    const API: &'static str = "CUDA";
    /// `CU_STREAM_LEGACY`.
    const DEFAULT_STREAM: StreamHandle = StreamHandle(1);
    /// `CU_STREAM_PER_THREAD`.
    const PER_THREAD_STREAM: StreamHandle = StreamHandle(2);
    const COLLECTIVE_LIBRARY: &'static str = "libnccl.so.2";
    const MEMORY_API: anyccl_hal::MemoryApi = anyccl_hal::MemoryApi::Cuda;
    const QUEUES_VARIABLE: &'static str = "CUDA_DEVICE_MAX_CONNECTIONS";
    const MOST_HARDWARE_QUEUES: usize = 32;
    const WAS_RESET: Failure = failure("cuCtxGetId", CONTEXT_IS_DESTROYED);
    const LACKS: Failure = failure("cuModuleLoadData", CUresult::CUDA_ERROR_NOT_SUPPORTED as u32);

    fn exchange_capture_mode(&self, mode: &mut u32) -> Outcome {
        // SAFETY: it only swaps the number.
        unsafe { self.cuThreadExchangeStreamCaptureMode(mode) }
    }

    fn current_context(&self) -> Outcome<Option<(ContextHandle, c_int)>> {
        // SAFETY: each only writes its answer.
        unsafe {
            let context = output(|context| self.cuCtxGetCurrent(context))?;
            if context.is_null() {
                return Ok(None);
            }
            let device = output(|id| self.cuCtxGetId(context, id))
                .and_then(|_| output(|device| self.cuCtxGetDevice(device)));
            match device {
                // A reset leaves a dead one current.
                Err(failure) if failure.code == CONTEXT_IS_DESTROYED => Ok(None),
                device => Ok(Some((ContextHandle(context as usize), device?))),
            }
        }
    }

    fn primary_context(&self, gpu: &Gpu) -> Outcome<ContextHandle> {
        // SAFETY: it only writes the context, and refuses a device that is not the driver's.
        let context = output(|it| unsafe { self.cuDevicePrimaryCtxRetain(it, gpu.handle) })?;
        Ok(ContextHandle(context as usize))
    }

    unsafe fn context_id(&self, context: ContextHandle) -> Outcome<u64> {
        // SAFETY: as promised.
        output(|it| unsafe { self.cuCtxGetId(context.0 as _, it) })
    }

    unsafe fn multiprocessors(&self, context: ContextHandle) -> Option<u32> {
        // SAFETY: as promised.
        unsafe { self.count_multiprocessors(context.0 as _) }
    }

    fn current_handle(&self) -> Outcome<Option<ContextHandle>> {
        // SAFETY: it only writes its answer.
        let context = output(|context| unsafe { self.cuCtxGetCurrent(context) })?;
        Ok((!context.is_null()).then_some(ContextHandle(context as usize)))
    }

    fn current_context_id(&self) -> Outcome<u64> {
        // SAFETY: null means the current one.
        output(|it| unsafe { self.cuCtxGetId(null_mut(), it) })
    }

    unsafe fn push_context(&self, context: ContextHandle) -> Outcome {
        // SAFETY: as promised.
        unsafe { self.cuCtxPushCurrent_v2(context.0 as _) }
    }

    unsafe fn pop_context(&self) -> Outcome {
        // SAFETY: as promised.
        unsafe { self.cuCtxPopCurrent_v2(&mut null_mut()) }
    }

    fn device_memory(&self, address: Address, asks_reach: bool) -> Outcome<Option<DeviceMemory>> {
        pointers::device_memory(self, address, asks_reach)
    }

    unsafe fn can_access_peer(&self, gpu: &Gpu, peer: &Gpu) -> Outcome<bool> {
        // SAFETY: as promised.
        Ok(output(|it| unsafe { self.cuDeviceCanAccessPeer(it, gpu.handle, peer.handle) })? != 0)
    }

    unsafe fn enable_peer_access(&self, peer: ContextHandle) -> Outcome {
        self.apart_from_captures(|| {
            // SAFETY: as promised.
            unsafe { self.cuCtxEnablePeerAccess(peer.0 as _, 0) }
        })
    }

    unsafe fn export(&self, address: Address) -> Outcome<IpcHandle> {
        self.apart_from_captures(|| {
            let mut handle = CUipcMemHandle { reserved: [0; _] };
            // SAFETY: as promised.
            unsafe { self.cuIpcGetMemHandle(&mut handle, address) }?;
            Ok(bytemuck::cast(handle.reserved))
        })
    }

    unsafe fn import(&self, handle: IpcHandle) -> Outcome<Address> {
        self.apart_from_captures(|| {
            let handle = CUipcMemHandle { reserved: bytemuck::cast(handle) };
            let flags = CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
            // SAFETY: as promised.
            output(|it| unsafe { self.cuIpcOpenMemHandle_v2(it, handle, flags) })
        })
    }

    unsafe fn release_import(&self, address: Address) -> Outcome {
        self.apart_from_captures(|| {
            // SAFETY: as promised.
            unsafe { self.cuIpcCloseMemHandle(address) }
        })
    }

    unsafe fn sharing(&self, address: Address) -> Outcome<Sharing> {
        pointers::sharing(self, address)
    }

    unsafe fn address_range(&self, address: Address) -> Outcome<Range<Address>> {
        let mut bytes = 0;
        // SAFETY: it only writes its answers.
        let start = output(|it| unsafe { self.cuMemGetAddressRange_v2(it, &mut bytes, address) })?;
        Ok(start..start + bytes as Address)
    }

    unsafe fn export_mapping(&self, address: Address) -> Outcome<OwnedFd> {
        // SAFETY: as promised.
        self.apart_from_captures(|| unsafe { mappings::export(self, address) })
    }

    unsafe fn import_mapping(
        &self,
        memory: BorrowedFd,
        bytes: usize,
        gpu: &Gpu,
    ) -> Outcome<Address> {
        // SAFETY: as promised.
        self.apart_from_captures(|| unsafe { mappings::import(self, memory, bytes, gpu.handle) })
    }

    unsafe fn release_mapping(&self, address: Address, bytes: usize) -> Outcome {
        // SAFETY: as promised.
        self.apart_from_captures(|| unsafe { mappings::release(self, address, bytes) })
    }

    unsafe fn allocate(&self, bytes: usize, kind: MemoryKind) -> Outcome<Address> {
        self.apart_from_captures(|| {
            let flags = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
            // SAFETY: each only writes an address, and addresses have 64 bits.
            output(|address| unsafe {
                match kind {
                    MemoryKind::Device => self.cuMemAlloc_v2(address, bytes),
                    MemoryKind::Pinned => self.cuMemHostAlloc(address.cast(), bytes, flags),
                    _ => unreachable!("every kind of this release is listed"),
                }
            })
        })
    }

    unsafe fn free(&self, address: Address, kind: MemoryKind) -> Outcome {
        self.apart_from_captures(|| {
            // SAFETY: as promised.
            unsafe {
                match kind {
                    MemoryKind::Device => self.cuMemFree_v2(address),
                    MemoryKind::Pinned => self.cuMemFreeHost(address as _),
                    _ => unreachable!("every kind of this release is listed"),
                }
            }
        })
    }

    unsafe fn register_host(&self, host: *mut u8, bytes: usize) -> Outcome<Address> {
        self.apart_from_captures(|| {
            let flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
            // SAFETY: as promised.
            unsafe {
                self.cuMemHostRegister_v2(host.cast(), bytes, flags)?;
                output(|address| self.cuMemHostGetDevicePointer_v2(address, host.cast(), 0))
                    .inspect_err(|_| _ = self.unregister_host(host))
            }
        })
    }

    unsafe fn unregister_host(&self, host: *mut u8) -> Outcome {
        self.apart_from_captures(|| {
            // SAFETY: as promised.
            unsafe { self.cuMemHostUnregister(host.cast()) }
        })
    }

    unsafe fn residence(&self, address: Address) -> Outcome<Residence> {
        pointers::residence(self, address)
    }

    unsafe fn device_address(&self, address: Address) -> Outcome<Address> {
        // Only the query for one attribute is documented to fail for want of access.
        // SAFETY: the attribute is an address.
        output(|it: *mut Address| unsafe {
            self.cuPointerGetAttribute(it.cast(), CU_POINTER_ATTRIBUTE_DEVICE_POINTER, address)
        })
    }

    unsafe fn create_stream(&self) -> Outcome<StreamHandle> {
        self.apart_from_captures(|| {
            let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
            // SAFETY: as promised.
            output(|it| unsafe { self.cuStreamCreate(it, flags) }).map(|it| StreamHandle(it as _))
        })
    }

    unsafe fn destroy_stream(&self, stream: StreamHandle) -> Outcome {
        self.apart_from_captures(|| {
            // SAFETY: as promised.
            unsafe { self.cuStreamDestroy_v2(stream.0 as _) }
        })
    }

    unsafe fn stream_context(&self, stream: StreamHandle) -> Outcome<ContextHandle> {
        // SAFETY: as promised.
        Ok(ContextHandle(output(|it| unsafe { self.cuStreamGetCtx(stream.0 as _, it) })? as _))
    }

    unsafe fn is_capturing(&self, stream: StreamHandle) -> Outcome<bool> {
        // SAFETY: as promised.
        Ok(output(|it| unsafe { self.cuStreamIsCapturing(stream.0 as _, it) })? != 0)
    }

    unsafe fn capture(&self, stream: StreamHandle) -> Outcome<Option<Capture>> {
        let (stream, mut id, mut graph) = (stream.0 as _, 0, null_mut());
        // SAFETY: as promised, and the dependencies are optional.
        let status = output(|it| unsafe {
            self.cuStreamGetCaptureInfo_v2(stream, it, &mut id, &mut graph, null_mut(), null_mut())
        })?;
        Ok(Capture::of_status(status, id, GraphHandle(graph as usize)))
    }

    unsafe fn query_stream(&self, stream: StreamHandle) -> Outcome {
        self.apart_from_captures(|| {
            // SAFETY: as promised.
            unsafe { self.cuStreamQuery(stream.0 as _) }
        })
    }

    unsafe fn synchronize_stream(&self, stream: StreamHandle) -> Outcome {
        self.apart_from_captures(|| {
            // SAFETY: as promised.
            unsafe { self.cuStreamSynchronize(stream.0 as _) }
        })
    }

    unsafe fn copy(
        &self,
        to: Address,
        from: Address,
        bytes: usize,
        stream: StreamHandle,
    ) -> Outcome {
        // SAFETY: as promised.
        unsafe { self.cuMemcpyAsync(to, from, bytes, stream.0 as _) }
    }

    unsafe fn write_value(&self, counter: Address, value: u32, stream: StreamHandle) -> Outcome {
        // SAFETY: as promised. With no flags, a fence comes before the write.
        unsafe { self.cuStreamWriteValue32_v2(stream.0 as _, counter, value, 0) }
    }

    unsafe fn wait_value(&self, counter: Address, value: u32, stream: StreamHandle) -> Outcome {
        let flags = CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ as u32;
        // SAFETY: as promised.
        unsafe { self.cuStreamWaitValue32_v2(stream.0 as _, counter, value, flags) }
    }

    unsafe fn create_event(&self) -> Outcome<EventHandle> {
        let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: as promised.
        output(|it| unsafe { self.cuEventCreate(it, flags) }).map(|it| EventHandle(it as _))
    }

    unsafe fn destroy_event(&self, event: EventHandle) -> Outcome {
        // SAFETY: as promised.
        unsafe { self.cuEventDestroy_v2(event.0 as _) }
    }

    unsafe fn record_event(&self, event: EventHandle, stream: StreamHandle) -> Outcome {
        // SAFETY: as promised.
        unsafe { self.cuEventRecord(event.0 as _, stream.0 as _) }
    }

    unsafe fn wait_event(&self, event: EventHandle, stream: StreamHandle) -> Outcome {
        // SAFETY: as promised.
        unsafe { self.cuStreamWaitEvent(stream.0 as _, event.0 as _, 0) }
    }

    unsafe fn add_record_node(&self, event: EventHandle, stream: StreamHandle) -> Outcome {
        let flags = CUevent_record_flags::CU_EVENT_RECORD_EXTERNAL as u32;
        // SAFETY: as promised.
        unsafe { self.cuEventRecordWithFlags(event.0 as _, stream.0 as _, flags) }
    }

    unsafe fn add_wait_node(&self, event: EventHandle, stream: StreamHandle) -> Outcome {
        let flags = CUevent_wait_flags::CU_EVENT_WAIT_EXTERNAL as u32;
        // SAFETY: as promised.
        unsafe { self.cuStreamWaitEvent(stream.0 as _, event.0 as _, flags) }
    }

    unsafe fn query_event(&self, event: EventHandle) -> Outcome {
        self.apart_from_captures(|| {
            // SAFETY: as promised.
            unsafe { self.cuEventQuery(event.0 as _) }
        })
    }

    unsafe fn synchronize_event(&self, event: EventHandle) -> Outcome {
        self.apart_from_captures(|| {
            // SAFETY: as promised.
            unsafe { self.cuEventSynchronize(event.0 as _) }
        })
    }

    unsafe fn graph_nodes(
        &self,
        graph: GraphHandle,
        nodes: *mut NodeHandle,
        count: &mut usize,
    ) -> Outcome {
        // SAFETY: as promised.
        unsafe { self.cuGraphGetNodes(graph.0 as _, nodes.cast(), count) }
    }

    unsafe fn node_allocation(&self, node: NodeHandle) -> Outcome<Option<Allocation>> {
        // SAFETY: as promised.
        unsafe { graphs::allocation(self, node.cast()) }
    }

    unsafe fn create_object(
        &self,
        data: *mut c_void,
        release: unsafe extern "C" fn(*mut c_void),
    ) -> Outcome<ObjectHandle> {
        let no_sync = CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
        // SAFETY: as promised.
        output(|it| unsafe { self.cuUserObjectCreate(it, data, Some(release), 1, no_sync) })
            .map(|it| ObjectHandle(it as _))
    }

    unsafe fn release_object(&self, object: ObjectHandle) -> Outcome {
        // SAFETY: as promised.
        unsafe { self.cuUserObjectRelease(object.0 as _, 1) }
    }

    unsafe fn move_object(&self, object: ObjectHandle, graph: GraphHandle) -> Outcome {
        let hand_over = CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as u32;
        // SAFETY: as promised.
        unsafe { self.cuGraphRetainUserObject(graph.0 as _, object.0 as _, 1, hand_over) }
    }

    unsafe fn load_module(&self, module: Module) -> Outcome<ModuleHandle> {
        self.apart_from_captures(|| {
            let ptx = match module {
                Module::Executor => RUNNER_PTX,
                Module::Reductions => PTX,
                Module::Trap => TRAP_PTX,
                Module::Wait => return Err(Self::LACKS),
            };
            // SAFETY: as promised, and the text ends in a NUL.
            let module = output(|it| unsafe { self.cuModuleLoadData(it, ptx.as_ptr().cast()) })?;
            Ok(ModuleHandle(module as usize))
        })
    }

    unsafe fn unload_module(&self, module: ModuleHandle) -> Outcome {
        self.apart_from_captures(|| {
            // SAFETY: as promised.
            unsafe { self.cuModuleUnload(module.0 as _) }
        })
    }

    unsafe fn function(&self, module: ModuleHandle, name: &CStr) -> Outcome<FunctionHandle> {
        self.apart_from_captures(|| {
            // SAFETY: as promised.
            let found =
                output(|it| unsafe { self.cuModuleGetFunction(it, module.0 as _, name.as_ptr()) })?;
            Ok(FunctionHandle(found as usize))
        })
    }

    unsafe fn launch(
        &self,
        function: FunctionHandle,
        blocks: u32,
        threads: u32,
        arguments: &mut [*mut c_void],
        stream: StreamHandle,
    ) -> Outcome {
        let (kernel, stream, values) = (function.0 as _, stream.0 as _, arguments.as_mut_ptr());
        // SAFETY: as promised.
        unsafe {
            self.cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, stream, values, null_mut())
        }
    }
}
