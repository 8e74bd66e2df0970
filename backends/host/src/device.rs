//! The CPU as a [`Device`].

use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::sync::{Arc, LazyLock};

use anyccl_hal::{
    Backend, Device, DeviceInfo, Error, EventHandle, ExportedMemory, HostKernels, Location,
    MemoryKind, Reduction, Result, Sink, StreamHandle,
};
use anyccl_os::{HostTopology, SparseMutex};

use crate::stream::{Point, Stream, StreamCommand};
use crate::{kernels, machine, memory};

const NAME: &str = "host";

/// The backend whose one device is the CPU. It starts on any machine.
#[derive(Clone, Copy, Debug, Default)]
pub struct HostBackend;

impl Backend for HostBackend {
    fn name(&self) -> &str {
        NAME
    }

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        Ok(vec![CPU.clone()])
    }

    fn open(&self, index: usize) -> Result<Arc<dyn Device>> {
        match index {
            0 => Ok(Arc::new(HostDevice)),
            _ => Err(Error::NotFound(format!("backend {NAME} has no device {index}; expected 0"))),
        }
    }
}

/// Read once: that is slow, and callers tell devices apart by it, though memory may be hot-plugged.
static CPU: LazyLock<DeviceInfo> = LazyLock::new(|| {
    DeviceInfo::new(NAME, 0, machine::cpu_model(), machine::uuid(), machine::memory_bytes())
});

/// A stream's handle is an `Arc<Stream>`, and an event's a `Box<Event>`, as addresses.
struct HostDevice;

/// Where it was last recorded, unless the stream had got there already.
type Event = SparseMutex<Option<Point>>;

/// # Safety
///
/// The handle is live for as long as the reference is used.
unsafe fn stream_at<'a>(handle: StreamHandle) -> &'a Stream {
    // SAFETY: a live handle owns a count of its stream.
    unsafe { &*ptr::with_exposed_provenance(handle.0) }
}

/// # Safety
///
/// The handle is live for as long as the reference is used.
unsafe fn event_at<'a>(handle: EventHandle) -> &'a Event {
    // SAFETY: a live handle owns its event.
    unsafe { &*ptr::with_exposed_provenance(handle.0) }
}

/// # Safety
///
/// The handle is live.
unsafe fn recorded_point(event: EventHandle) -> Option<Point> {
    // SAFETY: the contracts are the same.
    unsafe { event_at(event) }.get()
}

fn sink(ptr: *mut u8, bytes: usize) -> Sink {
    Sink { ptr, bypass_cache: bytes >= HostTopology::get().last_level_cache_bytes() }
}

// SAFETY: all of its memory is the CPU's, and one thread runs each stream's work in order.
unsafe impl Device for HostDevice {
    fn info(&self) -> &DeviceInfo {
        &CPU
    }

    fn host_kernels(&self) -> Option<&dyn HostKernels> {
        Some(kernels())
    }

    fn allocate(&self, bytes: usize, _kind: MemoryKind) -> Result<NonNull<u8>> {
        memory::allocate(bytes)
    }

    unsafe fn free(&self, ptr: NonNull<u8>, _kind: MemoryKind) -> Result<()> {
        // SAFETY: nothing uses it any more.
        unsafe { memory::free(ptr) }
    }

    fn locate(&self, _ptr: *const u8) -> Result<Location> {
        Ok(Location::Shared)
    }

    unsafe fn map_host(&self, ptr: NonNull<u8>, _bytes: usize) -> Result<NonNull<u8>> {
        Ok(ptr)
    }

    unsafe fn unmap_host(&self, _ptr: NonNull<u8>) -> Result<()> {
        Ok(())
    }

    fn can_access_peer(&self, peer: &DeviceInfo) -> Result<bool> {
        Ok(peer.backend == NAME && peer.uuid == CPU.uuid)
    }

    unsafe fn export(&self, ptr: NonNull<u8>) -> Result<ExportedMemory> {
        memory::export(ptr)
    }

    unsafe fn import(&self, exported: &ExportedMemory) -> Result<NonNull<u8>> {
        memory::import(exported)
    }

    unsafe fn release_import(&self, ptr: NonNull<u8>) -> Result<()> {
        // SAFETY: nothing uses it any more.
        unsafe { memory::release_import(ptr) }
    }

    fn create_stream(&self) -> Result<StreamHandle> {
        Ok(StreamHandle(Arc::into_raw(Arc::new(Stream::start()?)).expose_provenance()))
    }

    unsafe fn borrow_stream(&self, native: *mut c_void) -> Result<StreamHandle> {
        if native.is_null() {
            return Err(Error::Unsupported("the host backend has no default stream".into()));
        }
        // SAFETY: it is the word in a live handle.
        unsafe {
            Arc::increment_strong_count(ptr::with_exposed_provenance::<Stream>(native.addr()));
        }
        Ok(StreamHandle(native.addr()))
    }

    unsafe fn destroy_stream(&self, stream: StreamHandle) -> Result<()> {
        // SAFETY: the handle is live, and gives up its count.
        unsafe { Arc::decrement_strong_count(ptr::with_exposed_provenance::<Stream>(stream.0)) };
        Ok(())
    }

    unsafe fn query_stream(&self, stream: StreamHandle) -> Result<bool> {
        // SAFETY: the handle is live.
        unsafe { stream_at(stream) }.query()
    }

    unsafe fn synchronize_stream(&self, stream: StreamHandle) -> Result<()> {
        // SAFETY: the handle is live.
        unsafe { stream_at(stream) }.synchronize()
    }

    unsafe fn abort_stream(&self, stream: StreamHandle) -> Result<()> {
        // SAFETY: the handle is live.
        unsafe { stream_at(stream) }.abort();
        Ok(())
    }

    fn create_event(&self) -> Result<EventHandle> {
        Ok(EventHandle(Box::into_raw(Box::<Event>::default()).expose_provenance()))
    }

    unsafe fn destroy_event(&self, event: EventHandle) -> Result<()> {
        // SAFETY: the handle is live, and gives up its event.
        drop(unsafe { Box::from_raw(ptr::with_exposed_provenance_mut::<Event>(event.0)) });
        Ok(())
    }

    unsafe fn record_event(&self, event: EventHandle, stream: StreamHandle) -> Result<()> {
        // SAFETY: the handles are live.
        unsafe { event_at(event).set(stream_at(stream).end()) };
        Ok(())
    }

    unsafe fn wait_event(&self, event: EventHandle, stream: StreamHandle) -> Result<()> {
        // SAFETY: the handles are live, and the command has no addresses.
        unsafe {
            if let Some(point) = recorded_point(event) {
                stream_at(stream).submit(StreamCommand::WaitFor(point));
            }
        }
        Ok(())
    }

    unsafe fn query_event(&self, event: EventHandle) -> Result<bool> {
        // SAFETY: the handle is live.
        Ok(unsafe { recorded_point(event) }.is_none_or(|point| point.is_reached()))
    }

    unsafe fn synchronize_event(&self, event: EventHandle) -> Result<()> {
        // SAFETY: the handle is live.
        if let Some(point) = unsafe { recorded_point(event) } {
            point.wait();
        }
        Ok(())
    }

    unsafe fn copy(
        &self,
        destination: *mut u8,
        source: *const u8,
        bytes: usize,
        stream: StreamHandle,
    ) -> Result<()> {
        let command = StreamCommand::Copy { source, destination, bytes };
        // SAFETY: the handle is live, and the caller keeps the addresses valid.
        unsafe { stream_at(stream).submit(command) };
        Ok(())
    }

    fn can_average(&self) -> bool {
        true
    }

    unsafe fn reduce(
        &self,
        reduction: &Reduction,
        sources: &[*const u8],
        destinations: &[*mut u8],
        count: usize,
        stream: StreamHandle,
    ) -> Result<()> {
        let bytes = count * reduction.data_type.size();
        let sinks = destinations.iter().map(|&ptr| sink(ptr, bytes)).collect();
        let command =
            StreamCommand::Reduce { reduction: *reduction, sources: sources.into(), sinks, count };
        // SAFETY: the handle is live, and the caller keeps the addresses valid.
        unsafe { stream_at(stream).submit(command) };
        Ok(())
    }

    unsafe fn signal(&self, counter: *mut u32, value: u32, stream: StreamHandle) -> Result<()> {
        // SAFETY: the handle is live, and the caller keeps the counter valid.
        unsafe {
            stream_at(stream).submit(StreamCommand::Signal { counter: counter.cast(), value })
        };
        Ok(())
    }

    unsafe fn wait(&self, counter: *const u32, value: u32, stream: StreamHandle) -> Result<()> {
        // SAFETY: the handle is live, and the caller keeps the counter valid.
        unsafe { stream_at(stream).submit(StreamCommand::Wait { counter: counter.cast(), value }) };
        Ok(())
    }
}
