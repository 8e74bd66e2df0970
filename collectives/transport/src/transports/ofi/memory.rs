//! Payloads that lie in device memory, where the card reads and writes them.

use std::fmt::Debug;
use std::ptr::NonNull;
use std::sync::Arc;

use anyccl_hal::RdmaDevice;

use crate::ring::INLINE_BYTES;
use crate::{RING_DEPTH, Ring};

/// A rank's device, as its libfabric endpoint uses it. Each method but the first may block.
pub trait DeviceMemory: Debug + Send + Sync {
    /// What libfabric calls it, if a card may use its memory.
    fn rdma_device(&self) -> Option<RdmaDevice>;

    /// Memory that lasts as long as `self`. `register` gets it with the device current.
    fn allocate(&self, bytes: usize, register: &mut dyn FnMut(NonNull<[u8]>))
    -> Result<(), String>;

    /// Has a kernel copy `bytes` at `start` to just behind them, and waits for that.
    ///
    /// # Safety
    ///
    /// An allocation starts there, which has twice as many and is otherwise idle.
    unsafe fn duplicate(self: Arc<Self>, start: NonNull<u8>, bytes: usize) -> Result<(), String>;
}

/// The payloads of one ring, in device memory. They lie as far apart as the ring's headers.
#[derive(Clone, Copy, Debug)]
pub struct DeviceSlots {
    start: NonNull<u8>,
    stride: usize,
}

// SAFETY: any thread may use a device's addresses.
unsafe impl Send for DeviceSlots {}

impl DeviceSlots {
    pub(super) fn bytes_for(ring: &Ring) -> usize {
        RING_DEPTH * (ring.header_offset(1) - ring.header_offset(0))
    }

    /// Those of the `nth` of the rings that `memory` has [space](Self::bytes_for) for.
    pub(super) fn within(memory: NonNull<[u8]>, nth: usize, ring: &Ring) -> Self {
        let bytes = Self::bytes_for(ring);
        let start = memory.cast().map_addr(|start| start.saturating_add(nth * bytes));
        Self { start, stride: bytes / RING_DEPTH }
    }

    /// Where a slot holds a payload of `len` bytes, unless that is in its header.
    pub fn payload(&self, slot: usize, len: usize) -> Option<NonNull<u8>> {
        (len > INLINE_BYTES)
            .then(|| self.start.map_addr(|it| it.saturating_add(slot * self.stride)))
    }
}
