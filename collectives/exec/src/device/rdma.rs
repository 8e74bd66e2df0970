//! Device memory for a network card to read and write.

use std::ptr::NonNull;
use std::sync::Arc;

use anyccl_hal::{LEAST_EXPORT_BYTES, MemoryKind, RdmaDevice};
use anyccl_transport::transports::DeviceMemory;

use super::prober::Stream;
use super::{Resources, copy_as_fold, discard};

impl DeviceMemory for Resources {
    fn rdma_device(&self) -> Option<RdmaDevice> {
        self.device().rdma_device()
    }

    /// A provider may export the whole allocation as a dma-buf.
    fn allocate(
        &self,
        bytes: usize,
        register: &mut dyn FnMut(NonNull<[u8]>),
    ) -> Result<(), String> {
        let bytes = bytes.max(LEAST_EXPORT_BYTES);
        let start = Self::allocate(self, bytes, MemoryKind::Device).map_err(|it| it.to_string())?;
        let start = NonNull::new(start).ok_or("the address is null")?;
        let mut register = || register(NonNull::slice_from_raw_parts(start, bytes));
        self.device().while_current(&mut register).map_err(|error| error.to_string())
    }

    unsafe fn duplicate(self: Arc<Self>, start: NonNull<u8>, bytes: usize) -> Result<(), String> {
        let (device, source) = (self.device().clone(), start.as_ptr());
        let stream = Stream(device.clone(), device.create_stream().map_err(|it| it.to_string())?);
        let fold = copy_as_fold(bytes, [].into_iter());
        let (count, copy) = (bytes / fold.data_type.size(), source.wrapping_add(bytes));
        // SAFETY: the caller's promise, and the resources are kept until the stream has passed.
        let queued = unsafe { device.reduce(&fold, &[source], &[copy], count, stream.1) };
        if let Err(fault) = stream.wait() {
            discard(&*device, move || {
                let _owned = &self;
                stream.is_idle() != Ok(false)
            });
            return Err(fault.to_string());
        }
        queued.map_err(|error| error.to_string())
    }
}
