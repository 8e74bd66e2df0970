//! Putting copies on streams. A kernel makes those in which the driver would wait for something else.

use std::sync::Arc;

use anyccl_hal::{DataType, Finish, Location, Operator, Reduction, Result};

use crate::driver::{Address, Driver, Residence};
use crate::queue::Queue;
use crate::resources::Resources;

/// Pageable memory is staged in slices of so many bytes.
const SLICE_BYTES: usize = 1 << 20;

/// One end of a copy, with the address for a kernel if one may have to use it.
enum End {
    Pageable,
    /// Pinned or managed memory.
    Mapped(Address),
    /// Another device's memory, which this one reaches.
    Peer(Address),
    /// This device's memory, or some that only the driver reaches.
    Other,
}

impl<D: Driver> Resources<D> {
    /// # Safety
    ///
    /// As for [`anyccl_hal::Device::copy`].
    pub unsafe fn copy(
        &'static self,
        to: Address,
        from: Address,
        bytes: usize,
        queue: &Arc<Queue<D>>,
    ) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: as promised, and a kernel is given only addresses that the device reaches.
        unsafe {
            // The driver's copy from host to host blocks the caller, even between pinned buffers.
            if let Residence::Pinned { device: to, .. } = self.context.residence(to)?
                && let Residence::Pinned { device: from, .. } = self.context.residence(from)?
            {
                return self.copy_in_kernel(to, from, bytes, queue);
            }
            // The peer's default stream may be waiting for this very copy.
            if D::COPIES_ON_PEERS_STREAM {
                match (self.end(to)?, self.end(from)?) {
                    (End::Peer(to), End::Peer(from) | End::Mapped(from))
                    | (End::Mapped(to), End::Peer(from)) => {
                        return self.copy_in_kernel(to, from, bytes, queue);
                    }
                    (End::Peer(_), End::Pageable) => {
                        return self.stage(to, from, bytes, true, queue);
                    }
                    (End::Pageable, End::Peer(_)) => {
                        return self.stage(to, from, bytes, false, queue);
                    }
                    _ => {}
                }
            }
            Ok(self.context.within(|it| it.copy(to, from, bytes, queue.native))?)
        }
    }

    fn end(&self, address: Address) -> Result<End> {
        let context = self.context;
        Ok(match context.residence(address)? {
            Residence::Pageable => End::Pageable,
            Residence::Pinned { device, .. } => End::Mapped(device),
            Residence::Managed => End::Mapped(address),
            Residence::Device => {
                let memory = context.within(|driver| driver.device_memory(address, false))?;
                let is_peers = memory.is_some_and(|it| it.device != context.gpu.info.index)
                    && context.locate(address)? == Location::Device;
                if is_peers { End::Peer(address) } else { End::Other }
            }
        })
    }

    /// # Safety
    ///
    /// As for [`copy`](Self::copy), and the device reaches both ends.
    unsafe fn copy_in_kernel(
        &'static self,
        to: Address,
        from: Address,
        bytes: usize,
        queue: &Arc<Queue<D>>,
    ) -> Result<()> {
        let is_in_words = (to | from | bytes as u64).is_multiple_of(4);
        let data_type = if is_in_words { DataType::U32 } else { DataType::U8 };
        let identity = Reduction { data_type, operator: Operator::Or, finish: Finish::Keep };
        // SAFETY: as promised.
        unsafe { self.reduce(&identity, &[from as _], &[to as _], bytes / data_type.size(), queue) }
    }

    /// Copies through pinned memory. It ends before it returns, as the driver's copy would.
    ///
    /// # Safety
    ///
    /// As for [`copy`](Self::copy). One end is pageable, and the device reaches the other.
    unsafe fn stage(
        &'static self,
        to: Address,
        from: Address,
        bytes: usize,
        is_from_host: bool,
        queue: &Arc<Queue<D>>,
    ) -> Result<()> {
        let buffer = self.pinned.take(bytes.min(SLICE_BYTES))?;
        let (staged, on_device) = (buffer.address as *mut u8, buffer.on_device as Address);
        // SAFETY: as promised.
        let drain = || self.context.within(|it| unsafe { it.synchronize_stream(queue.native) });
        // The source is read in the stream's order.
        drain()?;
        for start in (0..bytes).step_by(SLICE_BYTES) {
            let (to, from) = (to + start as Address, from + start as Address);
            let bytes = SLICE_BYTES.min(bytes - start);
            // SAFETY: as promised, and the buffer holds a slice, and is kept until the kernel has run.
            unsafe {
                if is_from_host {
                    staged.copy_from_nonoverlapping(from as _, bytes);
                    self.copy_in_kernel(to, on_device, bytes, queue)?;
                } else {
                    self.copy_in_kernel(on_device, from, bytes, queue)?;
                }
                if let Err(failure) = drain() {
                    // The kernel may yet run.
                    std::mem::forget(buffer);
                    return Err(failure.into());
                }
                if !is_from_host {
                    staged.copy_to_nonoverlapping(to as _, bytes);
                }
            }
        }
        Ok(())
    }
}
