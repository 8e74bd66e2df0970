//! The HAL's device, in terms of the other modules.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::NonNull;

use anyccl_hal::{
    Device, DeviceInfo, EventHandle, ExportedMemory, KernelPlans, Location, MemoryKind, PeerLink,
    QuantizedCopy, Reduction, Result, RunHandle, StreamHandle,
};
use anyccl_kernels::KERNEL_PLAN_FORMAT;

use crate::context::Context;
use crate::driver::{Address, Driver};
use crate::failure::{FailureKind, Outcome, unless};
use crate::queue::let_releases_end;
use crate::resources::Resources;
use crate::{current, peers, runs, sharing};

pub struct GpuDevice<D: Driver> {
    resources: &'static Resources<D>,
    context: &'static Context<D>,
}

impl<D: Driver> GpuDevice<D> {
    pub fn open(resources: &'static Resources<D>) -> Result<Self> {
        resources.join().map(|()| Self { resources, context: resources.context })
    }

    fn call(&self, call: impl FnOnce(&D) -> Outcome) -> Result<()> {
        Ok(self.context.within(call)?)
    }

    fn is_ready(&self, query: impl FnOnce(&D) -> Outcome) -> Result<bool> {
        Ok(unless(FailureKind::NotReady, self.context.within(query))?.is_some())
    }
}

impl<D: Driver> Drop for GpuDevice<D> {
    fn drop(&mut self) {
        self.resources.leave();
    }
}

// SAFETY: each promise rests on those of `Driver`.
unsafe impl<D: Driver> Device for GpuDevice<D> {
    fn info(&self) -> &DeviceInfo {
        &self.context.gpu.info
    }

    fn allocate(&self, bytes: usize, kind: MemoryKind) -> Result<NonNull<u8>> {
        self.context.allocate(bytes, kind)
    }

    unsafe fn free(&self, ptr: NonNull<u8>, kind: MemoryKind) -> Result<()> {
        let_releases_end();
        // SAFETY: as promised.
        Ok(unsafe { self.context.free(ptr.as_ptr(), kind) }?)
    }

    fn locate(&self, ptr: *const u8) -> Result<Location> {
        Ok(self.context.locate(ptr as Address)?)
    }

    fn locate_range(&self, ptr: *const u8) -> Result<(Location, usize)> {
        Ok(self.context.locate_range(ptr as Address)?)
    }

    fn session(&self, work: &mut dyn FnMut()) {
        current::session(work);
    }

    fn delay_frees(&self) -> Box<dyn std::any::Any> {
        Box::new(self.context.catalog.frees.delay(self.context.id))
    }

    fn when_safe_to_free(&self, frees: &mut dyn FnMut()) {
        self.context.catalog.frees.when_none_waits(frees);
    }

    unsafe fn map_host(&self, ptr: NonNull<u8>, bytes: usize) -> Result<NonNull<u8>> {
        // SAFETY: as promised.
        unsafe { self.context.map_host(ptr.as_ptr(), bytes) }
    }

    unsafe fn unmap_host(&self, ptr: NonNull<u8>) -> Result<()> {
        // SAFETY: as promised.
        let unmapped = unsafe { self.context.unmap_host(ptr.as_ptr()) };
        let_releases_end();
        Ok(unmapped?)
    }

    fn can_access_peer(&self, peer: &DeviceInfo) -> Result<bool> {
        peers::can_access(self.context, peer)
    }

    fn peer_link(&self, peer: Option<&DeviceInfo>) -> Option<PeerLink> {
        peers::link(self.context, peer)
    }

    fn rdma_device(&self) -> Option<anyccl_hal::RdmaDevice> {
        let gpu = self.context.gpu;
        let index = gpu.handle.try_into().ok().filter(|_| gpu.is_coherent_with_peers)?;
        Some(anyccl_hal::RdmaDevice { api: D::MEMORY_API, index })
    }

    fn while_current(&self, work: &mut dyn FnMut()) -> Result<()> {
        self.call(|_| {
            work();
            Ok(())
        })
    }

    fn pci_address(&self) -> Option<&str> {
        Some(&self.context.gpu.pci_address)
    }

    unsafe fn export(&self, ptr: NonNull<u8>) -> Result<ExportedMemory> {
        // SAFETY: as promised.
        Ok(unsafe { sharing::export(self.context, ptr.as_ptr() as Address) }?)
    }

    unsafe fn export_containing(&self, ptr: NonNull<u8>) -> Result<(Range<usize>, ExportedMemory)> {
        // SAFETY: as promised.
        current::session(|| unsafe {
            sharing::export_containing(self.context, ptr.as_ptr() as Address)
        })
    }

    unsafe fn import(&self, memory: &ExportedMemory) -> Result<NonNull<u8>> {
        // SAFETY: as promised.
        unsafe { self.resources.imports.open(self.context, memory) }
    }

    unsafe fn release_import(&self, ptr: NonNull<u8>) -> Result<()> {
        // SAFETY: as promised.
        Ok(unsafe { self.resources.imports.release(self.context, ptr.as_ptr() as Address) }?)
    }

    fn create_stream(&self) -> Result<StreamHandle> {
        self.resources.streams.create()
    }

    unsafe fn borrow_stream(&self, native: *mut c_void) -> Result<StreamHandle> {
        // SAFETY: as promised.
        unsafe { self.resources.streams.borrow(StreamHandle(native as usize)) }
    }

    unsafe fn destroy_stream(&self, stream: StreamHandle) -> Result<()> {
        self.resources.streams.destroy(stream)
    }

    unsafe fn query_stream(&self, stream: StreamHandle) -> Result<bool> {
        let queue = self.resources.open_queue(stream)?;
        // SAFETY: as promised.
        let is_idle = self.is_ready(|driver| unsafe { driver.query_stream(queue.native) })?;
        // It may be idle only because of an abort since the check above.
        queue.check_not_aborted().map(|()| is_idle)
    }

    unsafe fn synchronize_stream(&self, stream: StreamHandle) -> Result<()> {
        let queue = self.resources.streams.queue(stream)?;
        self.resources.refuse_capture(&queue)?;
        // SAFETY: as promised.
        unsafe { queue.synchronize() }
    }

    fn synchronize_default_stream(&self) -> Result<()> {
        // SAFETY: every context has this stream.
        self.call(|driver| unsafe {
            // Both fail while a stream that it waits for is being captured, but only the wait would
            // invalidate that capture.
            driver.is_capturing(D::DEFAULT_STREAM)?;
            driver.synchronize_stream(D::DEFAULT_STREAM)
        })
    }

    fn trap(&self) -> Result<()> {
        self.resources.trap()
    }

    unsafe fn abort_stream(&self, stream: StreamHandle) -> Result<()> {
        self.resources.streams.abort(stream)
    }

    fn create_event(&self) -> Result<EventHandle> {
        // SAFETY: the context is current.
        Ok(self.context.within(|driver| unsafe { driver.create_event() })?)
    }

    unsafe fn destroy_event(&self, event: EventHandle) -> Result<()> {
        // SAFETY: as promised.
        self.call(|driver| unsafe {
            self.resources.order.forget(driver, event).and(driver.destroy_event(event))
        })
    }

    unsafe fn record_event(&self, event: EventHandle, stream: StreamHandle) -> Result<()> {
        let queue = self.resources.streams.queue(stream)?;
        self.resources.refuse_capture(&queue)?;
        // SAFETY: as promised.
        self.call(|it| unsafe { it.record_event(event, queue.native) })
    }

    unsafe fn wait_event(&self, event: EventHandle, stream: StreamHandle) -> Result<()> {
        let stream = self.resources.open_queue(stream)?.native;
        // SAFETY: as promised.
        self.call(|driver| unsafe { driver.wait_event(event, stream) })
    }

    unsafe fn query_event(&self, event: EventHandle) -> Result<bool> {
        // SAFETY: as promised.
        self.is_ready(|driver| unsafe { driver.query_event(event) })
    }

    unsafe fn synchronize_event(&self, event: EventHandle) -> Result<()> {
        // SAFETY: as promised.
        self.call(|driver| unsafe { driver.synchronize_event(event) })
    }

    unsafe fn copy(
        &self,
        destination: *mut u8,
        source: *const u8,
        bytes: usize,
        stream: StreamHandle,
    ) -> Result<()> {
        let queue = self.resources.open_queue(stream)?;
        // SAFETY: as promised.
        unsafe { self.resources.copy(destination as Address, source as Address, bytes, &queue) }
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
        let queue = self.resources.streams.queue(stream)?;
        queue.check_not_aborted()?;
        // SAFETY: as promised.
        unsafe { self.resources.reduce(reduction, sources, destinations, count, &queue) }
    }

    fn can_quantize(&self) -> bool {
        true
    }

    unsafe fn quantize(
        &self,
        copy: &QuantizedCopy,
        source: *const u8,
        destinations: &[*mut u8],
        count: usize,
        stream: StreamHandle,
    ) -> Result<()> {
        let queue = self.resources.streams.queue(stream)?;
        queue.check_not_aborted()?;
        // SAFETY: as promised.
        unsafe { self.resources.quantize(copy, source, destinations, count, &queue) }
    }

    unsafe fn signal(&self, counter: *mut u32, value: u32, stream: StreamHandle) -> Result<()> {
        let (stream, counter) = (self.resources.open_queue(stream)?.native, counter as Address);
        // SAFETY: as promised.
        self.call(|driver| unsafe { driver.write_value(counter, value, stream) })
    }

    unsafe fn wait(&self, counter: *const u32, value: u32, stream: StreamHandle) -> Result<()> {
        let queue = self.resources.open_queue(stream)?;
        // SAFETY: as promised.
        unsafe { self.resources.wait(counter as Address, value, &queue) }
    }

    fn hardware_queues(&self) -> Option<usize> {
        Some(self.context.gpu.hardware_queues)
    }

    fn kernel_blocks(&self, format: u32) -> u32 {
        // This also makes the first slab, before any kernel waits.
        let can_run = format == KERNEL_PLAN_FORMAT && self.resources.mapped.take(1).is_ok();
        // The kernel's launch bounds promise one for each.
        if can_run { self.context.multiprocessors } else { 0 }
    }

    fn launches_block(&self) -> bool {
        self.context.gpu.launches_block
    }

    unsafe fn capture_of(&self, stream: StreamHandle) -> Result<u64> {
        let stream = self.resources.streams.queue(stream)?.native;
        // SAFETY: as promised.
        let capture = unsafe { self.context.capture(stream) }?;
        // The driver does not promise that an id is not zero.
        Ok(capture.map_or(0, |capture| capture.id.wrapping_add(1)))
    }

    unsafe fn graph_bytes(&self, ptr: *const u8, stream: StreamHandle) -> Result<usize> {
        let stream = self.resources.streams.queue(stream)?.native;
        // SAFETY: as promised.
        Ok(unsafe { self.context.graph_bytes(ptr as Address, stream) }?)
    }

    unsafe fn run_kernel_plans(&self, plans: &KernelPlans<'_>) -> Result<RunHandle> {
        // SAFETY: as promised.
        unsafe { self.resources.run(plans) }
    }

    unsafe fn retire_run(&self, run: RunHandle) -> bool {
        // SAFETY: as promised.
        unsafe { runs::retire::<D>(run) }
    }
}
