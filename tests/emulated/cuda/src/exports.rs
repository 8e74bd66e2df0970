//! The library's symbols, with the versions that CUDA 12.0's header gives them.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::{null, null_mut};

use emulated_driver::copy::Declared::{Any, Device, Host};
use emulated_driver::copy::{copy, fill};
use emulated_driver::error::Result;
use emulated_driver::out::Out;
use emulated_driver::reclaim::reclaim;
use emulated_driver::{
    capture, capture_state, context, device, dispatch, event, exports, graph, ipc, launch, memory,
    module, physical, pool, stream, value, virtual_memory,
};

use crate::settings::{self, CUDA};
use crate::{errors, pointer, properties, ptx};

fn call(name: &'static str, body: impl FnOnce() -> Result) -> Result {
    let entered = dispatch::enter(&CUDA, CALLS, name, || settings::check_initialised(name));
    // These must be able to explain why the driver did not start.
    if name.starts_with("cuGetError") { body() } else { entered.and_then(|()| body()) }
}

exports! {
    CUDA, call;

    cuInit(flags: u32) => settings::init(flags);
    cuDriverGetVersion(out: Out<c_int>) => settings::get_version(out);
    cuGetErrorName(code: u32, out: Out<*const c_char>) => errors::name(code, out);
    cuGetErrorString(code: u32, out: Out<*const c_char>) => errors::description(code, out);

    cuDeviceGetCount(out: Out<c_int>) => device::count(out);
    cuDeviceGet(out: Out<c_int>, ordinal: c_int) => device::get(out, ordinal);
    cuDeviceGetName(out: *mut u8, room: c_int, device: c_int) => properties::name(out, room, device);
    cuDeviceGetUuid(out: Out<[u8; 16]>, device: c_int) => device::uuid(out, device);
    cuDeviceGetUuid_v2(out: Out<[u8; 16]>, device: c_int) => device::uuid(out, device);
    cuDeviceTotalMem_v2(out: Out<usize>, device: c_int) => device::total_memory(out, device);
    cuDeviceGetAttribute(out: Out<u32>, which: u32, device: c_int)
        => properties::attribute(out, which, device);
    cuDeviceCanAccessPeer(out: Out<c_int>, device: c_int, peer: c_int)
        => device::can_access_peer(out, device, peer);
    cuDeviceGetP2PAttribute(out: Out<c_int>, which: u32, device: c_int, peer: c_int)
        => properties::peer_attribute(out, which, device, peer);

    cuDevicePrimaryCtxRetain(out: Out<usize>, device: c_int) => context::retain_primary(out, device);
    cuDevicePrimaryCtxRelease_v2(device: c_int) => context::release_primary(device, reclaim);
    cuDevicePrimaryCtxReset_v2(device: c_int) => context::reset_primary(device, reclaim);
    cuDevicePrimaryCtxGetState(device: c_int, flags: Out<u32>, active: Out<c_int>)
        => context::primary_state(device, flags, active);
    cuCtxCreate_v2(out: Out<usize>, flags: u32, device: c_int) => context::create(out, flags, device);
    cuCtxDestroy_v2(handle: usize) => context::destroy(handle, reclaim);
    cuCtxPushCurrent_v2(handle: usize) => context::push(handle);
    cuCtxPopCurrent_v2(out: Out<usize>) => context::pop(out);
    cuCtxSetCurrent(handle: usize) => context::set_current(handle);
    cuCtxGetCurrent(out: Out<usize>) => context::get_current(out);
    cuCtxGetDevice(out: Out<c_int>) => context::get_device(out);
    cuCtxGetId(handle: usize, out: Out<u64>) => context::get_id(handle, out);
    cuCtxGetDevResource(handle: usize, out: Out<[u32; 36]>, kind: u32)
        => properties::get_resource(handle, out, kind);
    cuCtxSynchronize() => context::synchronize();
    cuCtxEnablePeerAccess(peer: usize, flags: u32) => context::enable_peer_access(peer, flags);
    cuCtxDisablePeerAccess(peer: usize) => context::disable_peer_access(peer);
    cuCtxGetStreamPriorityRange(least: Out<i32>, most: Out<i32>) => stream::priority_range(least, most);

    cuMemAlloc_v2(out: Out<usize>, bytes: usize) => memory::allocate(out, bytes);
    cuMemAllocManaged(out: Out<usize>, bytes: usize, _flags: u32) => memory::allocate_managed(out, bytes);
    cuMemAllocAsync(out: Out<usize>, bytes: usize, stream: usize) => pool::allocate(out, bytes, stream);
    cuMemFree_v2(address: usize) => memory::free(address);
    cuMemAllocHost_v2(out: Out<usize>, bytes: usize) => memory::allocate_host(out, bytes, 0);
    cuMemHostAlloc(out: Out<usize>, bytes: usize, flags: u32)
        => memory::allocate_host(out, bytes, flags);
    cuMemFreeHost(address: usize) => memory::free_host(address);
    cuMemHostRegister_v2(address: usize, bytes: usize, flags: u32)
        => memory::register(address, bytes, flags);
    cuMemHostUnregister(address: usize) => memory::unregister(address);
    cuMemHostGetDevicePointer_v2(out: Out<usize>, host: usize, flags: u32)
        => memory::device_pointer(out, host, flags);
    cuMemGetAddressRange_v2(start: Out<usize>, bytes: Out<usize>, address: usize)
        => memory::address_range(start, bytes, address);
    cuMemGetInfo_v2(available: Out<usize>, total: Out<usize>) => memory::info(available, total);
    cuPointerGetAttribute(data: *mut c_void, which: u32, address: usize)
        => pointer::attribute(data, which, address);
    cuPointerGetAttributes(count: u32, which: *const u32, data: *const *mut c_void, address: usize)
        => pointer::attributes(count, which, data, address);

    cuMemGetAllocationGranularity(out: Out<usize>, how: Option<&physical::Properties>, _which: u32)
        => physical::granularity(out, how);
    cuMemCreate(out: Out<usize>, bytes: usize, how: Option<&physical::Properties>, _flags: u64)
        => physical::create(out, bytes, how);
    cuMemRelease(handle: usize) => physical::release(handle);
    cuMemExportToShareableHandle(out: Out<c_int>, handle: usize, kind: u32, flags: u64)
        => physical::export(out, handle, kind, flags);
    cuMemImportFromShareableHandle(out: Out<usize>, descriptor: usize, kind: u32)
        => physical::import(out, descriptor, kind);
    cuMemAddressReserve(out: Out<usize>, bytes: usize, alignment: usize, _hint: usize, _flags: u64)
        => virtual_memory::reserve(out, bytes, alignment);
    cuMemAddressFree(address: usize, bytes: usize) => virtual_memory::unreserve(address, bytes);
    cuMemRetainAllocationHandle(out: Out<usize>, address: usize)
        => virtual_memory::retain_handle(out, address);
    cuMemMap(address: usize, bytes: usize, offset: usize, handle: usize, _flags: u64)
        => virtual_memory::map(address, bytes, offset, handle);
    cuMemSetAccess(address: usize, bytes: usize, access: Option<&virtual_memory::Access>, count: usize)
        => virtual_memory::set_access(address, bytes, access, count);
    cuMemUnmap(address: usize, bytes: usize) => virtual_memory::unmap(address, bytes);

    cuIpcGetMemHandle(out: Out<ipc::Handle>, address: usize) => ipc::export(out, address);
    cuIpcOpenMemHandle_v2(out: Out<usize>, handle: ipc::Handle, flags: u32)
        => ipc::open(out, handle, flags);
    cuIpcCloseMemHandle(address: usize) => ipc::close(address);

    cuStreamCreate(out: Out<usize>, flags: u32) => stream::create(out, flags);
    // The devices have one priority, to which any other is clamped.
    cuStreamCreateWithPriority(out: Out<usize>, flags: u32, _priority: c_int)
        => stream::create(out, flags);
    cuStreamDestroy_v2(handle: usize) => stream::destroy(handle);
    cuStreamQuery(handle: usize) => stream::query(handle);
    cuStreamSynchronize(handle: usize) => stream::synchronize(handle);
    cuStreamGetCtx(handle: usize, out: Out<usize>) => stream::get_context(handle, out);
    cuStreamGetFlags(handle: usize, out: Out<u32>) => stream::get_flags(handle, out);
    cuStreamIsCapturing(handle: usize, out: Out<u32>) => capture::status(handle, out, Out::NONE, Out::NONE);
    // A capture's dependencies are not given.
    cuStreamGetCaptureInfo_v2(
        handle: usize, status: Out<u32>, id: Out<u64>, graph: Out<usize>, _nodes: usize, _count: usize
    ) => capture::status(handle, status, id, graph);
    cuStreamBeginCapture_v2(handle: usize, mode: u32) => capture::begin(handle, mode);
    cuStreamEndCapture(handle: usize, graph: Out<usize>) => capture::end(handle, graph);
    cuThreadExchangeStreamCaptureMode(mode: Option<&mut u32>) => capture_state::exchange_mode(mode);
    cuStreamWaitEvent(stream: usize, event: usize, flags: u32)
        => event::hold_stream(stream, event, flags);
    cuStreamWaitValue32_v2(stream: usize, address: usize, value: u32, flags: u32)
        => value::wait(stream, address, (value, !0), flags, value::is_cyclically_at_least);
    cuStreamWriteValue32_v2(stream: usize, address: usize, value: u32, flags: u32)
        => value::write(stream, address, value, flags);

    cuEventCreate(out: Out<usize>, flags: u32) => event::create(out, flags);
    cuEventDestroy_v2(handle: usize) => event::destroy(handle);
    cuEventRecord(handle: usize, stream: usize) => event::record(handle, stream, 0);
    cuEventRecordWithFlags(handle: usize, stream: usize, flags: u32)
        => event::record(handle, stream, flags);
    cuEventQuery(handle: usize) => event::query(handle);
    cuEventSynchronize(handle: usize) => event::synchronize(handle);
    cuEventElapsedTime(out: Out<f32>, start: usize, end: usize) => event::elapsed_time(out, start, end);

    cuGraphInstantiateWithFlags(out: Out<usize>, handle: usize, flags: u64)
        => graph::instantiate(out, handle, flags);
    cuGraphLaunch(executable: usize, stream: usize) => graph::launch(executable, stream);
    cuGraphExecDestroy(executable: usize) => graph::destroy_executable(executable);
    cuGraphDestroy(handle: usize) => graph::destroy(handle);
    cuGraphGetNodes(handle: usize, out: *mut usize, count: Option<&mut usize>)
        => graph::nodes(handle, out, count);
    cuGraphNodeGetType(node: usize, out: Out<u32>) => graph::node_type(node, out);
    cuGraphMemAllocNodeGetParams(node: usize, out: Out<pool::NodeParameters>)
        => pool::node_parameters(out, node);
    cuUserObjectCreate(
        out: Out<usize>, argument: usize, destroy: Option<unsafe extern "C" fn(*mut c_void)>,
        references: u32, flags: u32
    ) => graph::create_object(out, argument, destroy, (references, flags));
    cuUserObjectRelease(object: usize, references: u32) => graph::release_object(object, references);
    cuGraphRetainUserObject(handle: usize, object: usize, references: u32, flags: u32)
        => graph::retain_object(handle, object, references, flags);

    cuMemcpy(to: usize, from: usize, bytes: usize) => copy((to, Any), (from, Any), bytes, None);
    cuMemcpyHtoD_v2(to: usize, from: usize, bytes: usize)
        => copy((to, Device), (from, Host), bytes, None);
    cuMemcpyDtoH_v2(to: usize, from: usize, bytes: usize)
        => copy((to, Host), (from, Device), bytes, None);
    cuMemcpyDtoD_v2(to: usize, from: usize, bytes: usize)
        => copy((to, Device), (from, Device), bytes, None);
    cuMemcpyAsync(to: usize, from: usize, bytes: usize, stream: usize)
        => copy((to, Any), (from, Any), bytes, Some(stream));
    cuMemcpyHtoDAsync_v2(to: usize, from: usize, bytes: usize, stream: usize)
        => copy((to, Device), (from, Host), bytes, Some(stream));
    cuMemcpyDtoHAsync_v2(to: usize, from: usize, bytes: usize, stream: usize)
        => copy((to, Host), (from, Device), bytes, Some(stream));
    cuMemcpyDtoDAsync_v2(to: usize, from: usize, bytes: usize, stream: usize)
        => copy((to, Device), (from, Device), bytes, Some(stream));
    cuMemsetD8_v2(to: usize, value: u8, count: usize) => fill(to, value, count, None);
    cuMemsetD16_v2(to: usize, value: u16, count: usize) => fill(to, value, count, None);
    cuMemsetD32_v2(to: usize, value: u32, count: usize) => fill(to, value, count, None);
    cuMemsetD8Async(to: usize, value: u8, count: usize, stream: usize)
        => fill(to, value, count, Some(stream));
    cuMemsetD16Async(to: usize, value: u16, count: usize, stream: usize)
        => fill(to, value, count, Some(stream));
    cuMemsetD32Async(to: usize, value: u32, count: usize, stream: usize)
        => fill(to, value, count, Some(stream));

    cuModuleLoadData(out: Out<usize>, image: *const c_char)
        => ptx::load(out, image, 0, null(), null_mut());
    cuModuleLoadDataEx(
        out: Out<usize>, image: *const c_char, count: u32, options: *const u32, values: *mut usize
    ) => ptx::load(out, image, count, options, values);
    cuModuleGetFunction(out: Out<usize>, module: usize, name: *const c_char)
        => module::get_function(out, module, name);
    cuModuleUnload(module: usize) => module::unload(module);
    cuLaunchKernel(
        function: usize, gx: u32, gy: u32, gz: u32, bx: u32, by: u32, bz: u32, shared: u32,
        stream: usize, parameters: *const *const u8, extra: *const c_void
    ) => launch::launch(function, [gx, gy, gz], [bx, by, bz], shared, stream, parameters, extra);
}
