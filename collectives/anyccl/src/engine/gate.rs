//! Putting a group of calls into a stream's order, with no host callback.
//!
//! The stream signals one counter when it reaches the calls. After their work on the device, if they
//! have any, it waits on another, which the CPU raises when they have ended.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use anyccl_hal::{self as hal, MemoryKind, StreamHandle, counter_reached};
use anyccl_runner::commands::Reprieve;
use anyccl_transport::{COUNTER_START, Failure, FailureKind};

use super::hold::{Acknowledgement, StreamId};
use crate::{Device, Error, Memory, Result, Stream, lock};

/// The two counters have different writers, so they lie a pair of cache lines apart.
const SPACING: usize = 128;
pub const STAGING_BYTES: usize = 4 << 20;

/// One stream's counters.
#[derive(Debug)]
pub struct Counters {
    device: Device,
    pub id: Option<StreamId>,
    /// From the first gate. A stream that only has launches of the runner kernel needs none.
    memory: OnceLock<Memory>,
    error: Mutex<Option<(Error, Arc<Acknowledgement>)>>,
    /// It lasts as long as they do, which is until the stream has run its last work.
    staging: OnceLock<Memory>,
}

impl Counters {
    pub fn new(device: &Device, native: usize) -> Arc<Self> {
        let (memory, error, staging) = Default::default();
        let id = StreamId::new(device, Some(native));
        Arc::new(Self { device: device.clone(), id, memory, error, staging })
    }

    /// Whether the stream has been given work that uses their memory.
    pub fn are_in_use(&self) -> bool {
        self.memory.get().or(self.staging.get()).is_some()
    }

    fn allocate(&self) -> Result<()> {
        if self.memory.get().is_none() {
            let memory = self.device.allocate_kind(2 * SPACING, MemoryKind::Pinned)?;
            for offset in [0, SPACING] {
                // SAFETY: the CPU can address pinned memory, and nothing else has this yet.
                unsafe { memory.as_ptr().add(offset).cast::<u32>().write(COUNTER_START) };
            }
            self.memory.get_or_init(|| memory);
        }
        Ok(())
    }

    fn reached(&self) -> &AtomicU32 {
        self.counter(0)
    }

    fn released(&self) -> &AtomicU32 {
        self.counter(SPACING)
    }

    fn counter(&self, offset: usize) -> &AtomicU32 {
        let memory = self.memory.get().expect("a gate has been announced");
        // SAFETY: it is aligned, initialised, within the memory, and only accessed atomically.
        unsafe { AtomicU32::from_ptr(memory.as_ptr().add(offset).cast()) }
    }

    pub fn note_error(&self, error: &Error, acknowledgement: &Arc<Acknowledgement>) {
        lock(&self.error).get_or_insert_with(|| (error.clone(), acknowledgement.clone()));
    }

    /// The first error of a call on the stream since the program last asked.
    pub fn take_error(&self) -> Result<()> {
        let Some((error, acknowledgement)) = lock(&self.error).take() else { return Ok(()) };
        acknowledgement.give();
        Err(error)
    }
}

/// What the groups on one stream use in turn while they are made.
#[derive(Debug)]
pub struct Order {
    issued: u32,
    /// Streams for lanes that must advance apart. Only counters tie them to this one.
    pub side_streams: Vec<StreamHandle>,
}

impl Default for Order {
    fn default() -> Self {
        Self { issued: COUNTER_START, side_streams: Vec::new() }
    }
}

/// A stream on which one group is being made.
pub struct Claim<'a> {
    pub stream: &'a Stream,
    pub counters: &'a Arc<Counters>,
    pub order: MutexGuard<'a, Order>,
}

impl Claim<'_> {
    fn device(&self) -> &dyn hal::Device {
        &**self.stream.device().hal()
    }

    /// Makes the stream say that it has got here.
    pub fn announce(&mut self) -> Result<Gate> {
        self.counters.allocate()?;
        self.order.issued = self.order.issued.wrapping_add(1);
        let (counter, value) = (self.counters.reached().as_ptr(), self.order.issued);
        // SAFETY: the stream is alive, and keeps its counters for as long as it needs them.
        unsafe { self.device().signal(counter, value, self.stream.handle()) }?;
        let reprieve = self.device().host_kernels().is_none().then(Reprieve::grant);
        Ok(Gate { counters: self.counters.clone(), value, holds: true, _reprieve: reprieve })
    }

    /// Pinned memory of [`STAGING_BYTES`] that the calls on this stream use in turn.
    pub fn staging(&mut self) -> Result<*mut u8> {
        if let Some(memory) = self.counters.staging.get() {
            return Ok(memory.as_ptr());
        }
        let memory = self.stream.device().allocate_kind(STAGING_BYTES, MemoryKind::Pinned)?;
        Ok(self.counters.staging.get_or_init(|| memory).as_ptr())
    }

    /// The stream itself, and then its side streams.
    pub fn nth_stream(&mut self, nth: usize) -> hal::Result<StreamHandle> {
        let Some(side) = nth.checked_sub(1) else { return Ok(self.stream.handle()) };
        while self.order.side_streams.len() <= side {
            let stream = self.device().create_stream()?;
            self.order.side_streams.push(stream);
        }
        Ok(self.order.side_streams[side])
    }

    /// Makes the stream wait until the gate that it last announced is released. If it cannot, the
    /// calls are out of its order, and the failure must end them and go straight to the program.
    pub fn hold(&self) -> std::result::Result<(), Failure> {
        let (counter, value) = (self.counters.released().as_ptr(), self.order.issued);
        // SAFETY: as in `announce`.
        unsafe { self.device().wait(counter, value, self.stream.handle()) }.map_err(|error| {
            let problem = format!("cannot hold a stream for a call: {error}");
            self.counters.note_error(&error.into(), &Arc::default());
            FailureKind::System.because(problem)
        })
    }
}

/// A place where a stream stands still.
#[derive(Debug)]
pub struct Gate {
    counters: Arc<Counters>,
    value: u32,
    holds: bool,
    _reprieve: Option<Reprieve>,
}

impl Gate {
    /// The same place, for a stream that is not to be held there.
    pub fn left_open(self) -> Self {
        Self { holds: false, ..self }
    }

    /// Equal for the gates of one stream.
    pub fn stream_id(&self) -> usize {
        Arc::as_ptr(&self.counters).addr()
    }

    pub fn device(&self) -> &Device {
        &self.counters.device
    }

    /// Its stream, if that is a GPU's and stands still here.
    pub fn held_stream(&self) -> Option<StreamId> {
        self.counters.id.filter(|_| self.holds)
    }

    pub fn is_reached(&self) -> bool {
        counter_reached(self.counters.reached().load(Ordering::Acquire), self.value)
    }

    /// Lets the stream go on. The gate must have been reached, or this releases earlier ones too.
    pub fn release(self, failure: Option<&(Error, Arc<Acknowledgement>)>) {
        if let Some((error, acknowledgement)) = failure {
            self.counters.note_error(error, acknowledgement);
        }
        // The stream may be past an open one, and waiting for a later value.
        if self.holds {
            self.counters.released().store(self.value, Ordering::Release);
        }
    }
}
