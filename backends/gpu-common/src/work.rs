//! Putting reductions and waits on streams.

use std::hash::{BuildHasher, RandomState};
use std::ptr::null;
use std::sync::Arc;

use anyccl_hal::{Error, QuantizedCopy, Reduction, Result, StreamHandle};
use anyccl_kernels::{Launch, table_entries};

use crate::driver::{Address, Driver, FunctionHandle, Residence};
use crate::queue::{Pending, Queue};
use crate::resources::Resources;

impl<D: Driver> Resources<D> {
    /// A stream that may take more work.
    pub fn open_queue(&self, stream: StreamHandle) -> Result<Arc<Queue<D>>> {
        let queue = self.streams.queue(stream)?;
        queue.check_not_aborted()?;
        self.refuse_capture(&queue).map(|()| queue)
    }

    /// A graph would replay the work with its old values and tables, and until then not run it.
    pub fn refuse_capture(&self, queue: &Queue<D>) -> Result<()> {
        // SAFETY: the stream has a handle, so it is live.
        if self.context.within(|driver| unsafe { driver.is_capturing(queue.native) })? {
            let message = format!("the stream is being captured into a {} graph", D::API);
            return Err(Error::Unsupported(message));
        }
        Ok(())
    }

    /// # Safety
    ///
    /// As for [`anyccl_hal::Device::reduce`].
    pub unsafe fn reduce(
        &'static self,
        reduction: &Reduction,
        sources: &[*const u8],
        destinations: &[*mut u8],
        count: usize,
        queue: &Arc<Queue<D>>,
    ) -> Result<()> {
        if count == 0 {
            return Ok(());
        }
        let (function, groups) =
            (self.kernels.reductions[&reduction.data_type], self.kernels.max_groups);
        let with_table =
            |table| Launch::new(reduction, sources, destinations, count, table, groups);
        // SAFETY: as promised.
        unsafe { self.launch(function, with_table, table_entries(sources, destinations), queue) }
    }

    /// # Safety
    ///
    /// As for [`anyccl_hal::Device::quantize`].
    pub unsafe fn quantize(
        &'static self,
        copy: &QuantizedCopy,
        source: *const u8,
        destinations: &[*mut u8],
        count: usize,
        queue: &Arc<Queue<D>>,
    ) -> Result<()> {
        let (function, groups) = (self.kernels.quantize, self.kernels.max_groups);
        let with_table = |table| Launch::quantize(copy, source, destinations, count, table, groups);
        // SAFETY: as promised.
        unsafe { self.launch(function, with_table, table_entries(&[], destinations), queue) }
    }

    /// # Safety
    ///
    /// The launch is valid for `function`, given a table with these entries.
    unsafe fn launch(
        &'static self,
        function: FunctionHandle,
        with_table: impl Fn(*const u64) -> Launch,
        entries: impl Iterator<Item = u64>,
        queue: &Arc<Queue<D>>,
    ) -> Result<()> {
        let (Self { context, kernels, .. }, stream) = (self, queue.native);
        let entries: Vec<u64> = entries.collect();
        if entries.is_empty() {
            let launch = with_table(null());
            // SAFETY: as promised.
            return Ok(
                context.within(|it| unsafe { kernels.launch(it, function, launch, stream) })?
            );
        }

        // A graph has its own copy of a launch's arguments, but not of this.
        self.refuse_capture(queue)?;
        // Every thread reads the table, so it goes to the device first.
        let bytes = size_of_val(&*entries);
        let buffers = [self.pinned.take(bytes)?, self.on_device.take(bytes)?];
        let [staged, table] = buffers.each_ref().map(|buffer| buffer.address as *mut u64);
        // SAFETY: the buffer is pinned, aligned and large enough.
        unsafe { staged.copy_from_nonoverlapping(entries.as_ptr(), entries.len()) };
        // SAFETY: as promised, and the queue keeps the buffers.
        queue.submit(&self.pinned, Pending::Table { _buffers: buffers }, |driver| unsafe {
            driver.copy(table as Address, staged as Address, bytes, stream)?;
            kernels.launch(driver, function, with_table(table), stream)
        })
    }

    /// # Safety
    ///
    /// As for [`anyccl_hal::Device::wait`].
    pub unsafe fn wait(
        &'static self,
        counter: Address,
        value: u32,
        queue: &Arc<Queue<D>>,
    ) -> Result<()> {
        let Residence::Pinned { host: host @ 1.., device } = self.context.residence(counter)?
        else {
            return Err(Error::Unsupported(format!(
                "{} waits only for counters in pinned memory, where an abort can reach",
                D::API
            )));
        };
        let pending = Pending::Wait { counter: host as usize, value };
        let (epoch, next) = (self.epoch()?, RandomState::new().hash_one(()) as u32);
        // SAFETY: as promised, and the epoch lasts until no stream waits.
        unsafe {
            let wait = |driver: &D| self.kernels.wait(driver, device, value, queue.native);
            queue.submit(&self.pinned, pending, wait)?;
            Ok(self.context.within(|driver| driver.write_value(epoch, next, queue.native))?)
        }
    }
}
