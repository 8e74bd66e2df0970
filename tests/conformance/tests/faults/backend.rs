//! The host backend, with one fault planted in its streams and its kernels.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use anyccl::hal::{
    Backend, Device, DeviceInfo, EventHandle, ExportedMemory, HostKernels, Location, MemoryKind,
    Operator, Reduction, Result, Sink, StreamHandle,
};
use anyccl_host::HostBackend;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Nothing, to show that the wrapper is not what fails.
    None,
    /// A copy or a fold of an odd length leaves out its last element.
    DroppedTail,
    /// Min in place of max.
    WrongOperator,
    /// A signal is stored when it is queued.
    EarlySignal,
    /// A fold also writes the byte after its first destination.
    WritePastTheEnd,
    /// The kernels copy nothing, so no result can travel either.
    NoCopies,
    /// An abort does nothing, so its waits never end.
    IgnoredAbort,
    /// Locating an address panics.
    Panic,
}

pub struct Faulty(pub Fault);

impl Backend for Faulty {
    fn name(&self) -> &str {
        "faulty"
    }

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        HostBackend.devices()
    }

    fn open(&self, index: usize) -> Result<Arc<dyn Device>> {
        let (host, allocations) = (HostBackend.open(index)?, Mutex::default());
        Ok(Arc::new(FaultyDevice { host, fault: self.0, allocations }))
    }
}

struct FaultyDevice {
    host: Arc<dyn Device>,
    fault: Fault,
    /// Each one's end, by its start.
    allocations: Mutex<BTreeMap<usize, usize>>,
}

static STRAY_BYTE: u8 = 0xa5;

impl FaultyDevice {
    fn length(&self, count: usize) -> usize {
        if self.fault == Fault::DroppedTail { count & !1 } else { count }
    }

    fn arithmetic(&self, reduction: &Reduction) -> Reduction {
        match (self.fault, reduction.operator) {
            (Fault::WrongOperator, Operator::Max) => {
                Reduction { operator: Operator::Min, ..*reduction }
            }
            _ => *reduction,
        }
    }

    /// Where to write one byte too many. It keeps to this device's memory, to spare the test's own.
    fn overrun(
        &self,
        reduction: &Reduction,
        destination: *mut u8,
        count: usize,
    ) -> Option<*mut u8> {
        let past = destination.wrapping_add(count * reduction.data_type.size());
        let allocations = self.allocations.lock().unwrap();
        let (_, &end) = allocations.range(..=destination.addr()).next_back()?;
        (self.fault == Fault::WritePastTheEnd && past.addr() < end).then_some(past)
    }
}

// SAFETY: it forwards to the host's kernels. Its faults stay within the suite's canaries.
unsafe impl HostKernels for FaultyDevice {
    unsafe fn copy(&self, source: *const u8, sinks: &[Sink], bytes: usize) {
        if self.fault != Fault::NoCopies {
            // SAFETY: the caller's promise, for no more bytes.
            unsafe { anyccl_host::kernels().copy(source, sinks, self.length(bytes)) }
        }
    }

    unsafe fn reduce(
        &self,
        reduction: &Reduction,
        sources: &[*const u8],
        sinks: &[Sink],
        count: usize,
    ) {
        // SAFETY: the caller's promise, and the stray byte is within an allocation.
        unsafe {
            anyccl_host::kernels().reduce(
                &self.arithmetic(reduction),
                sources,
                sinks,
                self.length(count),
            );
            if let Some(past) = self.overrun(reduction, sinks[0].ptr, count) {
                past.write(STRAY_BYTE);
            }
        }
    }

    unsafe fn quantize(
        &self,
        copy: &anyccl::hal::QuantizedCopy,
        source: *const u8,
        sinks: &[Sink],
        count: usize,
    ) {
        // SAFETY: the caller's promise.
        unsafe { anyccl_host::kernels().quantize(copy, source, sinks, count) }
    }
}

macro_rules! forward {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty;)+) => {$(
        fn $name(&self, $($argument: $type),*) -> $output {
            self.host.$name($($argument),*)
        }
    )+};
    ($(unsafe fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty;)+) => {$(
        unsafe fn $name(&self, $($argument: $type),*) -> Result<$output> {
            // SAFETY: the caller's promise.
            unsafe { self.host.$name($($argument),*) }
        }
    )+};
}

// SAFETY: it forwards to the host device, and only the suite, which expects faults, uses it.
unsafe impl Device for FaultyDevice {
    forward! {
        fn info() -> &DeviceInfo;
        fn create_event() -> Result<EventHandle>;
        fn can_access_peer(peer: &DeviceInfo) -> Result<bool>;
        fn create_stream() -> Result<StreamHandle>;
    }

    forward! {
        unsafe fn map_host(ptr: NonNull<u8>, bytes: usize) -> NonNull<u8>;
        unsafe fn unmap_host(ptr: NonNull<u8>) -> ();
        unsafe fn export(ptr: NonNull<u8>) -> ExportedMemory;
        unsafe fn import(memory: &ExportedMemory) -> NonNull<u8>;
        unsafe fn release_import(ptr: NonNull<u8>) -> ();
        unsafe fn borrow_stream(native: *mut c_void) -> StreamHandle;
        unsafe fn destroy_stream(stream: StreamHandle) -> ();
        unsafe fn query_stream(stream: StreamHandle) -> bool;
        unsafe fn synchronize_stream(stream: StreamHandle) -> ();
        unsafe fn destroy_event(event: EventHandle) -> ();
        unsafe fn record_event(event: EventHandle, stream: StreamHandle) -> ();
        unsafe fn wait_event(event: EventHandle, stream: StreamHandle) -> ();
        unsafe fn query_event(event: EventHandle) -> bool;
        unsafe fn synchronize_event(event: EventHandle) -> ();
        unsafe fn wait(counter: *const u32, value: u32, stream: StreamHandle) -> ();
    }

    fn host_kernels(&self) -> Option<&dyn HostKernels> {
        Some(self)
    }

    fn allocate(&self, bytes: usize, kind: MemoryKind) -> Result<NonNull<u8>> {
        let ptr = self.host.allocate(bytes, kind)?;
        self.allocations.lock().unwrap().insert(ptr.addr().get(), ptr.addr().get() + bytes);
        Ok(ptr)
    }

    unsafe fn free(&self, ptr: NonNull<u8>, kind: MemoryKind) -> Result<()> {
        self.allocations.lock().unwrap().remove(&ptr.addr().get());
        // SAFETY: the caller's promise.
        unsafe { self.host.free(ptr, kind) }
    }

    unsafe fn abort_stream(&self, stream: StreamHandle) -> Result<()> {
        if self.fault == Fault::IgnoredAbort {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { self.host.abort_stream(stream) }
    }

    fn locate(&self, ptr: *const u8) -> Result<Location> {
        assert_ne!(self.fault, Fault::Panic, "a planted panic");
        self.host.locate(ptr)
    }

    unsafe fn copy(
        &self,
        to: *mut u8,
        from: *const u8,
        bytes: usize,
        stream: StreamHandle,
    ) -> Result<()> {
        // SAFETY: the caller's promise, for no more bytes.
        unsafe { self.host.copy(to, from, self.length(bytes), stream) }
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
        let (arithmetic, length) = (self.arithmetic(reduction), self.length(count));
        // SAFETY: the caller's promise, and the stray byte is within an allocation.
        unsafe {
            self.host.reduce(&arithmetic, sources, destinations, length, stream)?;
            let past = self.overrun(reduction, destinations[0], count);
            past.map_or(Ok(()), |past| self.host.copy(past, &STRAY_BYTE, 1, stream))
        }
    }

    unsafe fn signal(&self, counter: *mut u32, value: u32, stream: StreamHandle) -> Result<()> {
        // SAFETY: the caller's promise, and the CPU reaches all of this backend's memory.
        unsafe {
            if self.fault == Fault::EarlySignal {
                AtomicU32::from_ptr(counter).store(value, Ordering::Release);
                return Ok(());
            }
            self.host.signal(counter, value, stream)
        }
    }
}
