//! What the library keeps for a stream on which calls are made.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use anyccl_control::{Failure, FailureKind};
use anyccl_hal::{self as hal, Device, DeviceInfo, StreamHandle};
use anyccl_os::{SparseMutex, lock};
use anyccl_transport::COUNTER_START;

use super::{Counters, Gate, Predecessors, StreamId};
use crate::{Engine, Result, Spin};

/// Its owner keeps the stream alive, and destroys it.
pub struct OrderedStream {
    /// Its name in the HAL.
    pub handle: StreamHandle,
    /// The same for two wrappers of one stream.
    native: usize,
    /// What its gates use.
    pub counters: Arc<Counters>,
    /// The calls that it stands behind.
    pub predecessors: Arc<Predecessors>,
    order: Mutex<Order>,
    /// What polls the last call that holds it.
    engine: SparseMutex<Option<Weak<Engine>>>,
}

/// What the groups on one stream use in turn while they are made.
struct Order {
    issued: u32,
    /// Streams for lanes that must advance apart. Only counters tie them to this one.
    side_streams: Vec<StreamHandle>,
}

impl OrderedStream {
    /// One that `is_new` may have the address of a stream that has been destroyed.
    pub fn new(
        device: &Arc<dyn Device>,
        handle: StreamHandle,
        native: usize,
        is_new: bool,
    ) -> Self {
        Self {
            handle,
            native,
            counters: Counters::new(device, native),
            predecessors: Predecessors::of_stream(&**device, native, is_new),
            order: Mutex::new(Order { issued: COUNTER_START, side_streams: Vec::new() }),
            engine: SparseMutex::default(),
        }
    }

    /// Makes it a new wrapper of a stream with the same name, which keeps its memory and side streams.
    pub fn renew(&mut self, handle: StreamHandle) {
        self.handle = handle;
        self.predecessors = Predecessors::of_stream(self.device(), self.native, false);
        self.counters.forget_error();
    }

    /// It changes whenever the stream is given work that uses its counters.
    pub fn gates(&self) -> u32 {
        lock(&self.order).issued
    }

    /// Its device.
    pub fn device(&self) -> &dyn Device {
        &**self.counters.device()
    }

    /// `None` on the CPU.
    pub fn id(&self) -> Option<StreamId> {
        self.counters.id
    }

    /// Equal for two wrappers of one stream.
    pub(crate) fn identity(&self) -> (usize, &DeviceInfo) {
        (self.native, self.device().info())
    }

    /// Whether the two wrap one stream.
    pub fn is_same_as(&self, other: &Self) -> bool {
        std::ptr::eq(self, other) || self.identity() == other.identity()
    }

    /// Locks its order, for a group of calls to be made on it.
    #[inline]
    pub fn claim(&self) -> Claim<'_> {
        Claim { stream: self, order: lock(&self.order), is_held: false }
    }

    /// Polls the calls on a CPU's stream for as long as they move, for a caller that is about to wait
    /// for it.
    pub fn help(&self) {
        let Some(engine) = self.engine.take().and_then(|it| it.upgrade()) else { return };
        // The stream's own thread may need this core.
        engine.help_until(Spin::Never, || self.is_idle() != Ok(false));
    }

    #[inline]
    pub(crate) fn is_idle(&self) -> hal::Result<bool> {
        // SAFETY: the stream is alive.
        unsafe { self.device().query_stream(self.handle) }
    }

    /// Its owner calls this before it destroys the stream, and destroys the side streams that it gives too.
    pub fn close(&self) -> Vec<StreamHandle> {
        *lock(&self.counters.on_cpu) = None;
        std::mem::take(&mut lock(&self.order).side_streams)
    }
}

impl fmt::Debug for OrderedStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.handle.fmt(f)
    }
}

/// A stream on which one group is being made.
pub struct Claim<'a> {
    /// The stream.
    pub stream: &'a OrderedStream,
    order: MutexGuard<'a, Order>,
    /// Whether the stream has been given its wait for the last gate.
    is_held: bool,
}

impl Claim<'_> {
    /// Makes the stream say that it has got here.
    pub fn announce(&mut self) -> Result<Gate> {
        let gate = self.next_gate()?;
        self.signal_reached()?;
        Ok(gate)
    }

    /// The same in two steps.
    pub(crate) fn next_gate(&mut self) -> Result<Gate> {
        self.stream.counters.allocate()?;
        (self.order.issued, self.is_held) = (self.order.issued.wrapping_add(1), false);
        Ok(Gate::new(&self.stream.counters, self.order.issued))
    }

    pub(crate) fn signal_reached(&self) -> hal::Result<()> {
        let OrderedStream { counters, handle, .. } = self.stream;
        let (counter, value) = (counters.reached().as_ptr(), self.order.issued);
        // SAFETY: the stream is alive, and keeps its counters for as long as it needs them.
        unsafe { self.stream.device().signal_padded(counter, value, *handle) }
    }

    /// Takes in that the caller has made the stream wait at that gate.
    pub(crate) fn note_hold(&mut self) {
        self.is_held = true;
    }

    /// The stream itself, and then its side streams.
    pub(crate) fn nth_stream(&mut self, nth: usize) -> hal::Result<StreamHandle> {
        let Some(side) = nth.checked_sub(1) else { return Ok(self.stream.handle) };
        while self.order.side_streams.len() <= side {
            self.order.side_streams.push(self.stream.device().create_stream()?);
        }
        Ok(self.order.side_streams[side])
    }

    /// Makes the stream wait until `engine` releases the gate that it last announced. If it cannot, the
    /// calls are out of its order, and the failure must end them and go straight to the program.
    pub fn hold(&self, engine: &Arc<Engine>) -> std::result::Result<(), Failure> {
        let OrderedStream { counters, handle, .. } = self.stream;
        if self.is_held {
            return Ok(());
        }
        if counters.id.is_none() {
            self.stream.engine.set(Some(Arc::downgrade(engine)));
            *lock(&counters.on_cpu) = Some(*handle);
        }
        let (counter, value) = (counters.released().as_ptr(), self.order.issued);
        // SAFETY: as in `announce`.
        unsafe { self.stream.device().wait(counter, value, *handle) }.map_err(|error| {
            let problem = format!("cannot hold a stream for a call: {error}");
            counters.note_error(&error.into(), &Arc::default());
            FailureKind::System.because(problem)
        })
    }
}
