//! The calls that the shared code makes, as HIP's. A context is a device.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ffi::{CStr, c_int, c_uint, c_void};
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::{Mutex, OnceLock};

use anyccl_gpu_common::{
    Address, Allocation, Capture, ContextHandle, DeviceMemory, Driver, Failure, FailureKind,
    FunctionHandle, Gpu, GraphHandle, IpcHandle, Module, ModuleHandle, NodeHandle, ObjectHandle,
    Outcome, Residence, Sharing, output,
};
use anyccl_hal::{EventHandle, MemoryKind, StreamHandle};
use anyccl_kernels::CodeObjects;
use anyccl_os::lock;

use crate::api::{Api, failure};
use crate::gpus::{self, Facts};
use crate::resets::Resets;
use crate::sys::*;
use crate::{graphs, pointers};

pub struct Hip {
    api: &'static Api,
    devices: Vec<Device>,
    recorders: graphs::Recorders,
    /// Whether the application had used device 0 before the backend did.
    was_first_in_use: OnceLock<bool>,
}

struct Device {
    code: Option<CodeObjects>,
    asks_for_uncached_host_memory: bool,
    resets: Resets,
    /// The devices to whose memory the backend has given it access. No call tells of the others.
    peers: Mutex<BTreeSet<usize>>,
}

thread_local! {
    /// The thread's device at the last look, and the one that a push has replaced.
    static SEEN: Cell<c_int> = const { Cell::new(0) };
    static REPLACED: Cell<c_int> = const { Cell::new(0) };
}

impl Hip {
    pub fn new(api: &'static Api, gpus: &[Facts]) -> Self {
        let device = |it: &Facts| Device {
            code: it.code().ok(),
            asks_for_uncached_host_memory: it.needs_uncached_host_memory()
                && api.version() >= (7, 0),
            resets: Resets::default(),
            peers: Mutex::default(),
        };
        let (recorders, was_first_in_use) = Default::default();
        Self { api, devices: gpus.iter().map(device).collect(), recorders, was_first_in_use }
    }

    fn current(&self) -> Outcome<usize> {
        // SAFETY: it only writes its answer.
        let device = output(|it| unsafe { self.api.hipGetDevice(it) })?;
        SEEN.set(device);
        Ok(device as usize)
    }

    fn current_device(&self) -> Outcome<&Device> {
        self.devices.get(self.current()?).ok_or(failure("hipGetDevice", hipErrorInvalidDevice))
    }

    /// Whether anything has been allocated or launched on device 0.
    fn is_first_in_use(&self) -> bool {
        // SAFETY: it only writes its answers.
        output(|it| unsafe { self.api.hipDevicePrimaryCtxGetState(0, &mut 0, it) })
            .is_ok_and(|it| it != 0)
    }

    /// Has `pin` make host memory with the flag `uncached` if the device needs that and HIP agrees,
    /// and otherwise with `fine_grained`. HIP does not take both.
    fn pin<T>(
        &self,
        uncached: c_uint,
        fine_grained: c_uint,
        pin: impl Fn(c_uint) -> Outcome<T>,
    ) -> Outcome<T> {
        if !self.current_device()?.asks_for_uncached_host_memory {
            return pin(fine_grained);
        }
        match pin(uncached) {
            Err(failure) if failure.kind != FailureKind::Fatal => pin(fine_grained),
            outcome => outcome,
        }
    }

    /// Any of it may be written by a peer, or by a copy engine, while a kernel reads it. `hipMalloc`'s
    /// memory is coherent only between kernels.
    fn allocate_coherent(&self, bytes: usize) -> Outcome<*mut c_void> {
        // SAFETY: it only writes the address.
        let allocate =
            |flags| output(|it| unsafe { self.api.hipExtMallocWithFlags(it, bytes, flags) });
        let address = match allocate(hipDeviceMallocUncached) {
            // That is also the answer of a device that has no such memory.
            Err(failure) if failure.kind == FailureKind::OutOfMemory => {
                allocate(hipDeviceMallocFinegrained)
            }
            address => address,
        }?;
        let watched = self.current_device().and_then(|it| it.resets.watch(self.api, address as _));
        // SAFETY: nothing else has the memory.
        watched.map(|()| address).inspect_err(|_| _ = unsafe { self.api.hipFree(address) })
    }
}

fn context_id(device: usize, resets: u32) -> u64 {
    u64::from(resets) << 32 | device as u64
}

// SAFETY: each promise rests on HIP's documents or source, as `docs/reference/rocm.md` sets out.
// Every `unsafe` block below passes on what its method is owed.
#[expect(clippy::undocumented_unsafe_blocks, reason = "they all have the one reason above")]
unsafe impl Driver for Hip {
    const NAME: &'static str = gpus::NAME;
    const API: &'static str = "HIP";
    /// Early releases of HIP 6 lack `hipStreamLegacy`.
    const DEFAULT_STREAM: StreamHandle = StreamHandle(0);
    const PER_THREAD_STREAM: StreamHandle = StreamHandle(hipStreamPerThread);
    const COLLECTIVE_LIBRARY: &'static str = "librccl.so.1";
    const MEMORY_API: anyccl_hal::MemoryApi = anyccl_hal::MemoryApi::Rocm;
    const QUEUES_VARIABLE: &'static str = gpus::QUEUES_VARIABLE;
    const MOST_HARDWARE_QUEUES: usize = gpus::MOST_HARDWARE_QUEUES;
    const WAS_RESET: Failure = Failure {
        kind: FailureKind::Fatal,
        ..failure("a call after hipDeviceReset", hipErrorContextIsDestroyed)
    };
    const LACKS: Failure = failure("the rocm backend", hipErrorNotSupported);
    /// `hipStreamWaitValue32` is a kernel too, but its comparison does not wrap around.
    const WAITS_IN_KERNEL: bool = true;
    const DESTROYING_WAITS: bool = true;
    /// A forked stream that waits for an event becomes a child of the event's stream, and
    /// `hipStreamEndCapture` recurses for good if that makes a cycle.
    const ADDS_EDGES_BY_HAND: bool = true;
    const COPIES_ON_PEERS_STREAM: bool = true;

    fn exchange_capture_mode(&self, mode: &mut u32) -> Outcome {
        unsafe { self.api.hipThreadExchangeStreamCaptureMode(mode) }
    }

    fn current_context(&self) -> Outcome<Option<(ContextHandle, c_int)>> {
        self.was_first_in_use.get_or_init(|| self.is_first_in_use());
        self.current().map(|device| Some((ContextHandle(device), device as c_int)))
    }

    /// A thread that has chosen nothing has device 0 too.
    fn chosen_device(&self) -> Option<c_int> {
        let was_in_use =
            || self.was_first_in_use.get().copied().unwrap_or_else(|| self.is_first_in_use());
        self.current().ok().filter(|&device| device != 0 || was_in_use()).map(|it| it as c_int)
    }

    fn primary_context(&self, gpu: &Gpu) -> Outcome<ContextHandle> {
        Ok(ContextHandle(gpu.info.index))
    }

    unsafe fn context_id(&self, ContextHandle(device): ContextHandle) -> Outcome<u64> {
        Ok(context_id(device, self.devices[device].resets.count(self.api)?))
    }

    unsafe fn multiprocessors(&self, _: ContextHandle) -> Option<u32> {
        None
    }

    fn current_handle(&self) -> Outcome<Option<ContextHandle>> {
        self.current().map(|device| Some(ContextHandle(device)))
    }

    fn current_context_id(&self) -> Outcome<u64> {
        let resets = self.current_device()?.resets.noticed();
        Ok(context_id(SEEN.get() as usize, resets))
    }

    unsafe fn push_context(&self, ContextHandle(device): ContextHandle) -> Outcome {
        REPLACED.set(SEEN.get());
        unsafe { self.api.hipSetDevice(device as c_int) }
    }

    unsafe fn pop_context(&self) -> Outcome {
        unsafe { self.api.hipSetDevice(REPLACED.get()) }
    }

    fn device_memory(&self, address: Address, _: bool) -> Outcome<Option<DeviceMemory>> {
        pointers::device_memory(self.api, address)
    }

    unsafe fn can_access_peer(&self, gpu: &Gpu, peer: &Gpu) -> Outcome<bool> {
        output(|can| unsafe { self.api.hipDeviceCanAccessPeer(can, gpu.handle, peer.handle) })
            .map(|can| can != 0)
    }

    unsafe fn enable_peer_access(&self, ContextHandle(peer): ContextHandle) -> Outcome {
        let outcome = self.apart_from_captures(|| unsafe {
            self.api.hipDeviceEnablePeerAccess(peer as c_int, 0)
        });
        if outcome.err().is_none_or(|it| it.kind == FailureKind::AlreadyEnabled) {
            lock(&self.current_device()?.peers).insert(peer);
        }
        outcome
    }

    unsafe fn export(&self, address: Address) -> Outcome<IpcHandle> {
        let mut handle = hipIpcMemHandle_t { reserved: [0; _] };
        self.apart_from_captures(|| unsafe {
            self.api.hipIpcGetMemHandle(&mut handle, address as _)
        })?;
        Ok(handle.reserved)
    }

    unsafe fn import(&self, reserved: IpcHandle) -> Outcome<Address> {
        let (handle, flags) = (hipIpcMemHandle_t { reserved }, hipIpcMemLazyEnablePeerAccess);
        let open = |it| unsafe { self.api.hipIpcOpenMemHandle(it, handle, flags) };
        Ok(self.apart_from_captures(|| output(open))? as Address)
    }

    unsafe fn release_import(&self, address: Address) -> Outcome {
        self.apart_from_captures(|| unsafe { self.api.hipIpcCloseMemHandle(address as _) })
    }

    unsafe fn sharing(&self, address: Address) -> Outcome<Sharing> {
        pointers::sharing(self.api, address)
    }

    unsafe fn address_range(&self, address: Address) -> Outcome<Range<Address>> {
        let (mut start, mut bytes) = (null_mut(), 0);
        unsafe { self.api.hipMemGetAddressRange(&mut start, &mut bytes, address as _) }?;
        Ok(start as Address..start as Address + bytes as Address)
    }

    unsafe fn allocate(&self, bytes: usize, kind: MemoryKind) -> Outcome<Address> {
        let flags = hipHostMallocPortable | hipHostMallocMapped;
        let address = self.apart_from_captures(|| match kind {
            MemoryKind::Device => self.allocate_coherent(bytes),
            MemoryKind::Pinned => self.pin(hipHostMallocUncached, hipHostMallocCoherent, |kind| {
                output(|it| unsafe { self.api.hipHostMalloc(it, bytes, flags | kind) })
            }),
            _ => Err(Self::LACKS),
        });
        Ok(address? as Address)
    }

    unsafe fn free(&self, address: Address, kind: MemoryKind) -> Outcome {
        self.current_device()?.resets.forget(address);
        let free = if kind == MemoryKind::Pinned { Api::hipHostFree } else { Api::hipFree };
        self.apart_from_captures(|| unsafe { free(self.api, address as _) })
    }

    unsafe fn register_host(&self, host: *mut u8, bytes: usize) -> Outcome<Address> {
        let (api, flags) = (self.api, hipHostRegisterPortable | hipHostRegisterMapped);
        self.apart_from_captures(|| unsafe {
            let register = |kind| api.hipHostRegister(host.cast(), bytes, flags | kind);
            self.pin(hipExtHostRegisterUncached, 0, register)?;
            let address = output(|it| api.hipHostGetDevicePointer(it, host.cast(), 0));
            Ok(address.inspect_err(|_| _ = api.hipHostUnregister(host.cast()))? as Address)
        })
    }

    unsafe fn unregister_host(&self, host: *mut u8) -> Outcome {
        self.apart_from_captures(|| unsafe { self.api.hipHostUnregister(host.cast()) })
    }

    unsafe fn residence(&self, address: Address) -> Outcome<Residence> {
        pointers::residence(self.api, address)
    }

    /// HIP's own answer is the address, whether or not the device has access.
    unsafe fn device_address(&self, address: Address) -> Outcome<Address> {
        const NO_ACCESS: Failure = failure("hipDrvPointerGetAttributes", hipErrorInvalidValue);
        let home = pointers::device_memory(self.api, address)?.ok_or(NO_ACCESS)?.device;
        let is_peer = lock(&self.current_device()?.peers).contains(&home);
        if is_peer || home == SEEN.get() as usize { Ok(address) } else { Err(NO_ACCESS) }
    }

    unsafe fn create_stream(&self) -> Outcome<StreamHandle> {
        let create = |it| unsafe { self.api.hipStreamCreateWithFlags(it, hipStreamNonBlocking) };
        Ok(StreamHandle(self.apart_from_captures(|| output(create))? as usize))
    }

    unsafe fn destroy_stream(&self, StreamHandle(stream): StreamHandle) -> Outcome {
        self.apart_from_captures(|| unsafe { self.api.hipStreamDestroy(stream as _) })
    }

    unsafe fn stream_context(&self, StreamHandle(stream): StreamHandle) -> Outcome<ContextHandle> {
        let device = output(|it| unsafe { self.api.hipStreamGetDevice(stream as _, it) })?;
        Ok(ContextHandle(device as usize))
    }

    unsafe fn is_capturing(&self, StreamHandle(stream): StreamHandle) -> Outcome<bool> {
        output(|it| unsafe { self.api.hipStreamIsCapturing(stream as _, it) }).map(|it| it != 0)
    }

    unsafe fn capture(&self, stream: StreamHandle) -> Outcome<Option<Capture>> {
        Ok(unsafe { graphs::capture(self.api, stream) }?.0)
    }

    unsafe fn query_stream(&self, StreamHandle(stream): StreamHandle) -> Outcome {
        self.apart_from_captures(|| unsafe { self.api.hipStreamQuery(stream as _) })
    }

    unsafe fn synchronize_stream(&self, StreamHandle(stream): StreamHandle) -> Outcome {
        self.apart_from_captures(|| unsafe { self.api.hipStreamSynchronize(stream as _) })
    }

    unsafe fn copy(&self, to: Address, from: Address, bytes: usize, on: StreamHandle) -> Outcome {
        unsafe { self.api.hipMemcpyAsync(to as _, from as _, bytes, hipMemcpyDefault, on.0 as _) }
    }

    unsafe fn write_value(&self, counter: Address, value: u32, on: StreamHandle) -> Outcome {
        unsafe { self.api.hipStreamWriteValue32(on.0 as _, counter as _, value, 0) }
    }

    unsafe fn create_event(&self) -> Outcome<EventHandle> {
        let event =
            output(|it| unsafe { self.api.hipEventCreateWithFlags(it, hipEventDisableTiming) })?;
        Ok(EventHandle(event as usize))
    }

    unsafe fn destroy_event(&self, event: EventHandle) -> Outcome {
        self.recorders.forget(event);
        unsafe { self.api.hipEventDestroy(event.0 as _) }
    }

    unsafe fn record_between_replays(&self, event: EventHandle, on: StreamHandle) -> Outcome {
        self.apart_from_captures(|| unsafe { self.recorders.record(self.api, event, on) })
    }

    unsafe fn record_event(&self, EventHandle(event): EventHandle, on: StreamHandle) -> Outcome {
        unsafe { self.api.hipEventRecord(event as _, on.0 as _) }
    }

    unsafe fn wait_event(&self, EventHandle(event): EventHandle, on: StreamHandle) -> Outcome {
        unsafe { self.api.hipStreamWaitEvent(on.0 as _, event as _, 0) }
    }

    unsafe fn add_record_node(&self, event: EventHandle, on: StreamHandle) -> Outcome {
        unsafe { graphs::append(self.api, Api::hipGraphAddEventRecordNode, event, on) }
    }

    unsafe fn add_wait_node(&self, event: EventHandle, on: StreamHandle) -> Outcome {
        unsafe { graphs::append(self.api, Api::hipGraphAddEventWaitNode, event, on) }
    }

    unsafe fn query_event(&self, EventHandle(event): EventHandle) -> Outcome {
        self.apart_from_captures(|| unsafe { self.api.hipEventQuery(event as _) })
    }

    unsafe fn synchronize_event(&self, EventHandle(event): EventHandle) -> Outcome {
        self.apart_from_captures(|| unsafe { self.api.hipEventSynchronize(event as _) })
    }

    unsafe fn last_nodes(&self, stream: StreamHandle) -> Outcome<Vec<NodeHandle>> {
        Ok(unsafe { graphs::frontier(self.api, stream) }?.1)
    }

    unsafe fn follow_nodes(&self, nodes: &[NodeHandle], stream: StreamHandle) -> Outcome {
        unsafe { graphs::follow(self.api, nodes, stream) }
    }

    unsafe fn graph_nodes(
        &self,
        of: GraphHandle,
        to: *mut NodeHandle,
        count: &mut usize,
    ) -> Outcome {
        unsafe { self.api.hipGraphGetNodes(of.0 as _, to, count) }
    }

    unsafe fn node_allocation(&self, node: NodeHandle) -> Outcome<Option<Allocation>> {
        unsafe { graphs::allocation(self.api, node) }
    }

    unsafe fn create_object(
        &self,
        data: *mut c_void,
        release: hipHostFn_t,
    ) -> Outcome<ObjectHandle> {
        let flags = hipUserObjectNoDestructorSync;
        let object =
            output(|it| unsafe { self.api.hipUserObjectCreate(it, data, release, 1, flags) })?;
        Ok(ObjectHandle(object as usize))
    }

    unsafe fn release_object(&self, ObjectHandle(object): ObjectHandle) -> Outcome {
        unsafe { self.api.hipUserObjectRelease(object as _, 1) }
    }

    unsafe fn move_object(&self, ObjectHandle(object): ObjectHandle, to: GraphHandle) -> Outcome {
        unsafe {
            self.api.hipGraphRetainUserObject(to.0 as _, object as _, 1, hipGraphUserObjectMove)
        }
    }

    unsafe fn load_module(&self, module: Module) -> Outcome<ModuleHandle> {
        let code = self.current_device()?.code.ok_or(Self::LACKS)?;
        let image = match module {
            Module::Executor => code.executor,
            Module::Reductions => code.reduce,
            Module::Wait => code.wait,
            // HIP would abort the process with no word of why, or else leave the other queues running.
            Module::Trap => return Err(Self::LACKS),
        };
        let load = |it| unsafe { self.api.hipModuleLoadData(it, image.as_ptr().cast()) };
        Ok(ModuleHandle(self.apart_from_captures(|| output(load))? as usize))
    }

    unsafe fn unload_module(&self, ModuleHandle(module): ModuleHandle) -> Outcome {
        self.apart_from_captures(|| unsafe { self.api.hipModuleUnload(module as _) })
    }

    unsafe fn function(
        &self,
        ModuleHandle(module): ModuleHandle,
        name: &CStr,
    ) -> Outcome<FunctionHandle> {
        let find = |it| unsafe { self.api.hipModuleGetFunction(it, module as _, name.as_ptr()) };
        Ok(FunctionHandle(self.apart_from_captures(|| output(find))? as usize))
    }

    unsafe fn launch(
        &self,
        FunctionHandle(kernel): FunctionHandle,
        x: u32,
        threads: u32,
        arguments: &mut [*mut c_void],
        StreamHandle(on): StreamHandle,
    ) -> Outcome {
        let (launch, values) = (Api::hipModuleLaunchKernel, arguments.as_mut_ptr());
        unsafe {
            launch(self.api, kernel as _, x, 1, 1, threads, 1, 1, 0, on as _, values, null_mut())
        }
    }
}
