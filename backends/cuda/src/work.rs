//! Putting copies, reductions and waits on streams.

use std::ptr::null;
use std::sync::Arc;

use anyccl_hal::{DataType, Error, Finish, Operator, Reduction, Result, StreamHandle};
use anyccl_kernels::{Launch, table_entries};
use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ;

use crate::memory::Residence;
use crate::queue::{Pending, Queue};
use crate::shared::Shared;

impl Shared {
    /// A stream that may take more work.
    pub fn open_queue(&self, stream: StreamHandle) -> Result<Arc<Queue>> {
        let queue = self.streams.queue(stream)?;
        queue.check_not_aborted()?;
        self.refuse_capture(&queue).map(|()| queue)
    }

    /// A graph would replay the work with its old values and tables, and until then not run it.
    pub fn refuse_capture(&self, queue: &Queue) -> Result<()> {
        let stream = queue.native();
        // SAFETY: the stream has a handle, so it is live.
        match self.context.fetch(|driver, it| unsafe { driver.cuStreamIsCapturing(stream, it) })? {
            0 => Ok(()),
            _ => Err(Error::Unsupported("the stream is being captured into a CUDA graph".into())),
        }
    }

    /// # Safety
    ///
    /// As for [`anyccl_hal::Device::copy`].
    pub unsafe fn copy(
        &'static self,
        to: CUdeviceptr,
        from: CUdeviceptr,
        bytes: usize,
        queue: &Arc<Queue>,
    ) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        // The driver's copy from host to host blocks the caller, even between pinned buffers.
        if let Residence::Pinned { device: to, .. } = self.context.residence(to)?
            && let Residence::Pinned { device: from, .. } = self.context.residence(from)?
        {
            let is_in_words = (to | from | bytes as u64).is_multiple_of(4);
            let data_type = if is_in_words { DataType::U32 } else { DataType::U8 };
            let identity = Reduction { data_type, operator: Operator::Or, finish: Finish::Keep };
            let count = bytes / data_type.size();
            // SAFETY: as promised, and the device reaches both.
            return unsafe { self.reduce(&identity, &[from as _], &[to as _], count, queue) };
        }
        // SAFETY: as promised.
        Ok(self
            .context
            .within(|it| unsafe { it.cuMemcpyAsync(to, from, bytes, queue.native()) })?)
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
        queue: &Arc<Queue>,
    ) -> Result<()> {
        if count == 0 {
            return Ok(());
        }
        let Self { context, kernels, .. } = self;
        let (data_type, stream) = (reduction.data_type, queue.native());
        let with_table =
            |table| Launch::new(reduction, sources, destinations, count, table, kernels.max_groups);
        let entries: Vec<u64> = table_entries(sources, destinations).collect();
        if entries.is_empty() {
            let launch = with_table(null());
            // SAFETY: as promised.
            return Ok(
                context.within(|it| unsafe { kernels.launch(it, data_type, launch, stream) })?
            );
        }

        // Every thread reads the table, so it goes to the device first.
        let bytes = size_of_val(&*entries);
        let blocks = [self.pinned.take(context, bytes)?, self.on_device.take(context, bytes)?];
        let [staged, table] = blocks.each_ref().map(|block| block.address as *mut u64);
        // SAFETY: the block is pinned, aligned and large enough.
        unsafe { staged.copy_from_nonoverlapping(entries.as_ptr(), entries.len()) };
        // SAFETY: as promised, and the queue keeps the blocks.
        queue.track(context, &self.pinned, Pending::Table { _blocks: blocks }, |driver| unsafe {
            driver.cuMemcpyAsync(table as CUdeviceptr, staged as CUdeviceptr, bytes, stream)?;
            kernels.launch(driver, data_type, with_table(table), stream)
        })
    }

    /// # Safety
    ///
    /// As for [`anyccl_hal::Device::wait`].
    pub unsafe fn wait(
        &'static self,
        counter: CUdeviceptr,
        value: u32,
        queue: &Arc<Queue>,
    ) -> Result<()> {
        let Residence::Pinned { host: host @ 1.., device } = self.context.residence(counter)?
        else {
            return Err(Error::Unsupported(
                "CUDA waits only for counters in pinned memory, where an abort can reach".into(),
            ));
        };
        let pending = Pending::Wait { counter: host as usize, value };
        // SAFETY: as promised.
        queue.track(&self.context, &self.pinned, pending, |driver| unsafe {
            let flags = CU_STREAM_WAIT_VALUE_GEQ as u32;
            driver.cuStreamWaitValue32_v2(queue.native(), device, value, flags)
        })
    }
}
