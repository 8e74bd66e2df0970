//! Putting a group of calls into a stream's order, with no host callback.
//!
//! The stream signals one counter when it reaches the calls. After their work on the device, if they
//! have any, it waits on another, which the CPU raises when they have ended. A device that runs a call by
//! itself raises that one instead if all went well, and either way a third that says that it is done.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use anyccl_hal::{Device, MemoryKind, StreamHandle, counter_reached};
use anyccl_os::{SparseMutex, lock};
use anyccl_transport::COUNTER_START;

use super::{Acknowledgement, StreamId};
use crate::device::FreeGuard;
use crate::{Allocation, Error, Result};

/// The counters have different writers, so they lie a pair of cache lines apart.
const SPACING: usize = 128;
/// The size of a stream's [staging memory](Counters::staging).
pub const STAGING_BYTES: usize = 4 << 20;

/// One stream's counters.
pub struct Counters {
    device: Arc<dyn Device>,
    pub(crate) id: Option<StreamId>,
    /// From the first gate. A stream that only has launches of the executor kernel needs none.
    memory: OnceLock<Allocation>,
    error: SparseMutex<Option<(Error, Arc<Acknowledgement>)>>,
    /// It lasts as long as they do, which is until the stream has run its last work.
    staging: OnceLock<Allocation>,
    /// A CPU's stream, from its first hold for as long as its handle is alive.
    pub(super) on_cpu: Mutex<Option<StreamHandle>>,
}

impl Counters {
    pub(super) fn new(device: &Arc<dyn Device>, native: usize) -> Arc<Self> {
        let (memory, error, staging, on_cpu) = Default::default();
        let id = StreamId::new(&**device, Some(native));
        Arc::new(Self { device: device.clone(), id, memory, error, staging, on_cpu })
    }

    /// Whether the stream has been given work that uses their memory.
    pub fn are_in_use(&self) -> bool {
        self.memory.get().or(self.staging.get()).is_some()
    }

    pub(super) fn device(&self) -> &Arc<dyn Device> {
        &self.device
    }

    /// Pinned memory that the calls on this stream use in turn. The caller has claimed the stream.
    pub fn staging(&self) -> Result<*mut u8> {
        if let Some(memory) = self.staging.get() {
            return Ok(memory.as_ptr());
        }
        let memory = Allocation::new(&self.device, STAGING_BYTES, MemoryKind::Pinned)?;
        Ok(self.staging.get_or_init(|| memory).as_ptr())
    }

    pub(super) fn allocate(&self) -> Result<()> {
        if self.memory.get().is_none() {
            let memory = Allocation::new(&self.device, 3 * SPACING, MemoryKind::Pinned)?;
            for offset in [0, SPACING, 2 * SPACING] {
                // SAFETY: the CPU can address pinned memory, and nothing else has this yet.
                unsafe { memory.as_ptr().add(offset).cast::<u32>().write(COUNTER_START) };
            }
            self.memory.get_or_init(|| memory);
        }
        Ok(())
    }

    pub(super) fn reached(&self) -> &AtomicU32 {
        self.counter(0)
    }

    pub(super) fn released(&self) -> &AtomicU32 {
        self.counter(SPACING)
    }

    fn ended(&self) -> &AtomicU32 {
        self.counter(2 * SPACING)
    }

    fn counter(&self, offset: usize) -> &AtomicU32 {
        let memory = self.memory.get().expect("a gate has been announced");
        // SAFETY: it is aligned, initialised, within the memory, and only accessed atomically.
        unsafe { AtomicU32::from_ptr(memory.as_ptr().add(offset).cast()) }
    }

    /// A query takes a CPU's stream on to its next gate, which spares the wait for its own thread.
    fn advance(&self) {
        let on_cpu = lock(&self.on_cpu);
        if let Some(handle) = *on_cpu {
            // SAFETY: the handle is alive while it is there, and the lock keeps it there.
            let _ = unsafe { self.device.query_stream(handle) };
        }
    }

    pub(crate) fn note_error(&self, error: &Error, acknowledgement: &Arc<Acknowledgement>) {
        self.error.lock().get_or_insert_with(|| (error.clone(), acknowledgement.clone()));
    }

    pub(super) fn forget_error(&self) {
        self.error.take();
    }

    /// The first error of a call on the stream since the program last asked.
    #[inline]
    pub fn take_error(&self) -> Result<()> {
        let Some((error, acknowledgement)) = self.error.take() else { return Ok(()) };
        acknowledgement.give();
        Err(error)
    }
}

/// A place where a stream stands still.
pub struct Gate {
    counters: Arc<Counters>,
    value: u32,
    holds: bool,
    words: Option<Arc<GateWords>>,
    _free_guard: Option<FreeGuard>,
}

impl Gate {
    pub(super) fn new(counters: &Arc<Counters>, value: u32) -> Self {
        let _free_guard = counters.id.map(|_| FreeGuard::new());
        Self { counters: counters.clone(), value, holds: true, words: None, _free_guard }
    }

    /// The same place, for a stream that is not to be held there.
    pub fn left_open(self) -> Self {
        Self { holds: false, ..self }
    }

    /// It keeps them until its release.
    pub(crate) fn share(&mut self) -> Arc<GateWords> {
        let words = GateWords { counters: self.counters.clone(), value: self.value };
        self.words.insert(Arc::new(words)).clone()
    }

    /// Equal for the gates of one stream.
    pub(crate) fn stream_address(&self) -> usize {
        Arc::as_ptr(&self.counters).addr()
    }

    pub(crate) fn device(&self) -> &Arc<dyn Device> {
        &self.counters.device
    }

    /// Its stream, if that is a GPU's and stands still here.
    pub(crate) fn held_stream(&self) -> Option<StreamId> {
        self.counters.id.filter(|_| self.holds)
    }

    pub(crate) fn is_reached(&self) -> bool {
        counter_reached(self.counters.reached().load(Ordering::Acquire), self.value)
    }

    /// Lets the stream go on. The gate must have been reached, or this releases earlier ones too.
    pub(crate) fn release(self, failure: Option<&(Error, Arc<Acknowledgement>)>) {
        if let Some((error, acknowledgement)) = failure {
            self.counters.note_error(error, acknowledgement);
        }
        // The stream may be past one that is open, and waiting for a later value.
        let released = self.counters.released();
        if self.holds && !counter_reached(released.load(Ordering::Acquire), self.value) {
            // It must not fall half its range behind.
            self.counters.ended().store(self.value, Ordering::Relaxed);
            released.store(self.value, Ordering::Release);
            self.counters.advance();
        }
    }
}

/// A gate, for a device that opens it by itself. Each counter starts an aligned 8 bytes of pinned memory.
pub struct GateWords {
    counters: Arc<Counters>,
    /// What each counter is raised to.
    pub value: u32,
}

impl GateWords {
    /// Says that the stream has come to the call.
    pub fn reached(&self) -> *mut u32 {
        self.counters.reached().as_ptr()
    }

    /// Says that it needs the call's memory no more.
    pub fn ended(&self) -> *mut u32 {
        self.counters.ended().as_ptr()
    }

    /// Lets it go on.
    pub fn released(&self) -> *mut u32 {
        self.counters.released().as_ptr()
    }

    /// For a stream that has run all its work, and could not be made to say so.
    pub fn end_from_cpu(&self) {
        self.counters.ended().store(self.value, Ordering::Release);
        self.counters.reached().store(self.value, Ordering::Release);
    }

    /// Once this is so, the device will not open it.
    pub fn has_ended(&self) -> bool {
        counter_reached(self.counters.ended().load(Ordering::Acquire), self.value)
    }

    /// Whether the stream may go on.
    pub fn is_open(&self) -> bool {
        counter_reached(self.counters.released().load(Ordering::Acquire), self.value)
    }
}
