//! Putting work that the CPU does into a stream's order, with no host callback.
//!
//! The stream signals one counter when it reaches the work, then waits on another, which the CPU
//! raises when the work is done.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use anyccl_hal::{self as hal, MemoryKind, StreamHandle, counter_reached};
use anyccl_transport::COUNTER_START;

use crate::{Device, Error, Memory, Result, lock};

/// The two counters have different writers, so they lie a pair of cache lines apart.
const SPACING: usize = 128;

/// One stream's counters.
#[derive(Debug)]
pub struct Counters {
    memory: Memory,
    issued: Mutex<u32>,
    error: Mutex<Option<Error>>,
}

impl Counters {
    pub fn new(device: &Device) -> Result<Arc<Self>> {
        let memory = device.allocate_kind(2 * SPACING, MemoryKind::Pinned)?;
        // SAFETY: the CPU can address pinned memory, and this is all of it.
        unsafe { memory.as_ptr().write_bytes(0, memory.bytes()) };
        let counters = Self { memory, issued: Mutex::new(COUNTER_START), error: Mutex::new(None) };
        counters.reached().store(COUNTER_START, Ordering::Release);
        counters.released().store(COUNTER_START, Ordering::Release);
        Ok(Arc::new(counters))
    }

    fn reached(&self) -> &AtomicU32 {
        self.counter(0)
    }

    fn released(&self) -> &AtomicU32 {
        self.counter(SPACING)
    }

    fn counter(&self, offset: usize) -> &AtomicU32 {
        // SAFETY: it is aligned, initialised, within the memory, and only accessed atomically.
        unsafe { AtomicU32::from_ptr(self.memory.as_ptr().add(offset).cast()) }
    }

    /// The first error of a call on the stream since this was last asked.
    pub fn take_error(&self) -> Result<()> {
        lock(&self.error).take().map_or(Ok(()), Err)
    }
}

/// A place where a stream stands still.
#[derive(Debug)]
pub struct Gate {
    counters: Arc<Counters>,
    value: u32,
}

impl Gate {
    /// # Safety
    ///
    /// `stream` is alive and `device`'s. The counters are its own, and outlive its work.
    pub unsafe fn enqueue(
        counters: &Arc<Counters>,
        device: &dyn hal::Device,
        stream: StreamHandle,
    ) -> Result<Self> {
        let mut issued = lock(&counters.issued);
        *issued = issued.wrapping_add(1);
        // SAFETY: the caller's promise.
        unsafe {
            device.signal(counters.reached().as_ptr(), *issued, stream)?;
            device.wait(counters.released().as_ptr(), *issued, stream)?;
        }
        Ok(Self { counters: counters.clone(), value: *issued })
    }

    /// Equal for the gates of one stream.
    pub fn stream_id(&self) -> usize {
        Arc::as_ptr(&self.counters).addr()
    }

    pub fn is_reached(&self) -> bool {
        counter_reached(self.counters.reached().load(Ordering::Acquire), self.value)
    }

    /// Lets the stream go on. The gate must have been reached, or this releases earlier ones too.
    pub fn release(self, outcome: &Result<()>) {
        if let Err(error) = outcome {
            lock(&self.counters.error).get_or_insert_with(|| error.clone());
        }
        self.counters.released().store(self.value, Ordering::Release);
    }
}
