//! The library's symbols, with the signatures that HIP 7's header gives them.

use std::ffi::{c_char, c_int, c_void};

use emulated_driver::context::{self, Context};
use emulated_driver::copy::fill;
use emulated_driver::device::{self as shared, MULTIPROCESSORS};
use emulated_driver::error::{Result, check_flags};
use emulated_driver::out::Out;
use emulated_driver::vendor::Vendor;
use emulated_driver::{
    capture, capture_state, dispatch, event, exports, graph, ipc, launch, memory as regions,
    module, pool, stream, value,
};

use crate::device::{self, activate};
use crate::memory::{self, IpcHandle};
use crate::{code_object, errors, graphs, pointer, settings, streams};

const WAVE: u32 = 64;

static HIP: Vendor = Vendor {
    name: "rocm",
    prefix: "hip",
    unsafe_calls: &[
        "hipMalloc",
        "hipExtMalloc",
        "hipFree",
        "hipHostMalloc",
        "hipHostFree",
        "hipHostRegister",
        "hipHostUnregister",
        "hipIpc",
        "hipStreamQuery",
        "hipStreamSynchronize",
        "hipEventQuery",
        "hipEventSynchronize",
    ],
    queues: ("GPU_MAX_HW_QUEUES", "4"),
    visible_devices: "HIP_VISIBLE_DEVICES",
    blocking_launches: "HIP_LAUNCH_BLOCKING",
    configure: settings::configure,
    resident_blocks: || MULTIPROCESSORS,
    exceptions_abort: true,
    incoherence: memory::incoherence,
    is_small: |threads| threads < WAVE,
};

fn call(name: &'static str, body: impl FnOnce() -> Result) -> Result {
    let admit = || if name == "hipRuntimeGetVersion" { Ok(()) } else { device::admit() };
    let outcome = dispatch::enter(&HIP, CALLS, name, admit).and_then(|()| body());
    errors::remember(outcome.inspect_err(|&error| device::note_failure(error)))
}

exports! {
    HIP, call;

    hipInit(flags: u32) => check_flags(flags, 0);
    hipRuntimeGetVersion(out: Out<u32>) => out.set(settings::version());
    hipGetDeviceCount(out: Out<c_int>) => shared::count(out);
    hipGetDevice(out: Out<c_int>) => context::get_device(out);
    hipSetDevice(ordinal: c_int) => device::set(ordinal);
    hipDeviceReset() => device::reset();
    hipDeviceSynchronize() => Context::current()?.synchronize();
    hipDevicePrimaryCtxGetState(of: c_int, flags: Out<u32>, active: Out<c_int>) => device::state(of, flags, active);
    hipGetDevicePropertiesR0600(out: Out<[u8; 1472]>, of: c_int) => device::properties(out, of);
    hipDeviceComputeCapability(major: Out<c_int>, minor: Out<c_int>, of: c_int)
        => device::capability(major, minor, of);
    hipDeviceGetPCIBusId(out: *mut u8, room: c_int, of: c_int) => device::pci_address(out, room, of);
    hipExtGetLinkTypeAndHopCount(from: c_int, to: c_int, kind: Out<u32>, hops: Out<u32>)
        => device::link(from, to, kind, hops);
    hipDeviceCanAccessPeer(out: Out<c_int>, from: c_int, to: c_int) => shared::can_access_peer(out, from, to);
    hipDeviceEnablePeerAccess(peer: c_int, flags: u32) => device::enable_peer_access(peer, flags);

    hipMalloc(out: Out<usize>, bytes: usize) => memory::allocate(out, bytes, 0);
    hipExtMallocWithFlags(out: Out<usize>, bytes: usize, flags: u32) => memory::allocate(out, bytes, flags);
    hipMallocManaged(out: Out<usize>, bytes: usize, _flags: u32) => regions::allocate_managed(out, bytes);
    hipMallocAsync(out: Out<usize>, bytes: usize, on: usize) => pool::allocate(out, bytes, on);
    hipFree(address: usize) => memory::free(address);
    hipHostMalloc(out: Out<usize>, bytes: usize, flags: u32) => memory::allocate_host(out, bytes, flags);
    hipHostFree(host: usize) => regions::free_host(host);
    hipHostRegister(host: usize, bytes: usize, flags: u32) => memory::register(host, bytes, flags);
    hipHostUnregister(host: usize) => regions::unregister(host);
    hipHostGetDevicePointer(out: Out<usize>, host: usize, flags: u32) => regions::device_pointer(out, host, flags);
    hipMemGetAddressRange(start: Out<usize>, bytes: Out<usize>, of: usize) => regions::address_range(start, bytes, of);
    hipMemGetInfo(free: Out<usize>, total: Out<usize>) => regions::info(free, total);
    hipDrvPointerGetAttributes(count: u32, which: *const u32, data: *const *mut u8, of: usize)
        => pointer::attributes(count, which, data, of);
    hipIpcGetMemHandle(out: Out<IpcHandle>, of: usize) => memory::export(out, of);
    hipIpcOpenMemHandle(out: Out<usize>, handle: IpcHandle, flags: u32) => memory::import(out, handle, flags);
    hipIpcCloseMemHandle(import: usize) => ipc::close(import);

    hipMemcpy(to: usize, from: usize, bytes: usize, kind: u32) => memory::copy(to, from, bytes, kind, None);
    hipMemcpyAsync(to: usize, from: usize, bytes: usize, kind: u32, on: usize)
        => memory::copy(to, from, bytes, kind, Some(on));
    hipMemset(to: usize, byte: c_int, count: usize) => fill(to, byte as u8, count, None);
    hipMemsetAsync(to: usize, byte: c_int, count: usize, on: usize) => fill(to, byte as u8, count, Some(on));
    hipMemsetD32Async(to: usize, word: c_int, count: usize, on: usize) => fill(to, word, count, Some(on));

    hipStreamCreate(out: Out<usize>) => activate(|| stream::create(out, 0));
    hipStreamCreateWithFlags(out: Out<usize>, flags: u32) => activate(|| stream::create(out, flags));
    hipStreamDestroy(it: usize) => streams::destroy(it);
    hipStreamQuery(it: usize) => stream::query(it);
    hipStreamSynchronize(it: usize) => stream::synchronize(it);
    hipStreamGetDevice(it: usize, out: Out<c_int>) => streams::device(it, out);
    hipStreamWaitEvent(on: usize, it: usize, flags: u32) => streams::wait(on, it, flags);
    hipStreamWriteValue32(on: usize, to: usize, word: u32, _flags: u32) => value::write(on, to, word, 0);
    hipStreamWaitValue32(on: usize, at: usize, word: u32, flags: u32, mask: u32)
        => value::wait(on, at, (word, mask), flags, |found, word| found >= word);

    hipEventCreate(out: Out<usize>) => event::create(out, 0);
    hipEventCreateWithFlags(out: Out<usize>, flags: u32) => event::create(out, flags);
    hipEventDestroy(it: usize) => streams::destroy_event(it);
    hipEventRecord(it: usize, on: usize) => streams::record(it, on);
    hipEventQuery(it: usize) => streams::ask(it, event::query);
    hipEventSynchronize(it: usize) => streams::ask(it, event::synchronize);
    hipEventElapsedTime(out: Out<f32>, from: usize, to: usize) => event::elapsed_time(out, from, to);

    hipThreadExchangeStreamCaptureMode(mode: Option<&mut u32>) => capture_state::exchange_mode(mode);
    hipStreamBeginCapture(on: usize, mode: u32) => capture::begin(on, mode);
    hipStreamEndCapture(on: usize, out: Out<usize>) => capture::end(on, out);
    hipStreamIsCapturing(it: usize, out: Out<u32>) => capture::status(it, out, Out::NONE, Out::NONE);
    hipStreamGetCaptureInfo_v2(
        it: usize, status: Out<u32>, id: Out<u64>, into: Out<usize>, last: Out<*const usize>, count: Out<usize>
    ) => graphs::capture_info(it, (status, id, into), (last, count));
    hipStreamUpdateCaptureDependencies(it: usize, last: *const usize, count: usize, flags: u32)
        => graphs::update(it, last, count, flags);

    hipGraphCreate(out: Out<usize>, flags: u32) => graphs::create(out, flags);
    hipGraphAddEventRecordNode(out: Out<usize>, to: usize, after: *const usize, count: usize, it: usize)
        => graphs::add_event_node(out, to, (after, count), it, event::record_on);
    hipGraphAddEventWaitNode(out: Out<usize>, to: usize, after: *const usize, count: usize, it: usize)
        => graphs::add_event_node(out, to, (after, count), it, event::wait_on);
    hipGraphGetNodes(of: usize, out: *mut usize, count: Option<&mut usize>) => graph::nodes(of, out, count);
    hipGraphNodeGetType(of: usize, out: Out<u32>) => graph::node_type(of, out);
    hipGraphMemAllocNodeGetParams(of: usize, out: Out<pool::NodeParameters>) => pool::node_parameters(out, of);
    hipGraphInstantiateWithFlags(out: Out<usize>, of: usize, flags: u64) => graph::instantiate(out, of, flags);
    hipGraphLaunch(it: usize, on: usize) => graph::launch(it, on);
    hipGraphExecEventRecordNodeSetEvent(of: usize, node: usize, it: usize)
        => graph::replace_node(of, node, move |stream| event::record_on(it, stream));
    hipGraphExecDestroy(it: usize) => graph::destroy_executable(it);
    hipGraphDestroy(it: usize) => graph::destroy(it);
    hipUserObjectCreate(
        out: Out<usize>, data: usize, release: Option<unsafe extern "C" fn(*mut c_void)>, count: u32, flags: u32
    ) => graph::create_object(out, data, release, (count, flags));
    hipUserObjectRelease(it: usize, count: u32) => graph::release_object(it, count);
    hipGraphRetainUserObject(to: usize, it: usize, count: u32, flags: u32) => graph::retain_object(to, it, count, flags);

    hipModuleLoadData(out: Out<usize>, image: *const u8) => module::load(out, code_object::read(image)?);
    hipModuleGetFunction(out: Out<usize>, of: usize, name: *const c_char) => module::get_function(out, of, name);
    hipModuleUnload(it: usize) => module::unload(it);
    hipModuleLaunchKernel(
        it: usize, x: u32, y: u32, z: u32, tx: u32, ty: u32, tz: u32, lds: u32, on: usize,
        arguments: *const *const u8, extra: *const c_void
    ) => launch::launch(it, [x, y, z], [tx, ty, tz], lds, on, arguments, extra);
}
