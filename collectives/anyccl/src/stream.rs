//! Streams and events.

use std::ffi::c_void;
use std::sync::Arc;

use anyccl_exec::stream::{Observer, OrderedStream, Predecessors, StreamId};
use anyccl_exec::{discard, is_abandoned};
use anyccl_hal::{EventHandle, StreamHandle};
use anyccl_os::Origin;

use crate::{Device, Error, Result};

/// A queue of work on a device that runs in order, while the caller goes on.
///
/// Dropping it does not wait, and the work on it still runs.
#[derive(Debug)]
pub struct Stream {
    device: Device,
    pub(crate) ordered: OrderedStream,
    observer: Observer,
    pub(crate) origin: Origin,
    /// An event behind the last use of its counters, with how many gates there had been by then.
    end: Option<(Event, u32)>,
    /// Whether that event is known to have passed.
    has_ended: bool,
    is_spare: bool,
}

impl Stream {
    /// Creates a stream on `device`.
    pub fn new(device: &Device) -> Result<Self> {
        let handle = device.hal().create_stream()?;
        Ok(Self::wrap(device, handle, handle.0, true))
    }

    fn wrap(device: &Device, handle: StreamHandle, native: usize, is_new: bool) -> Self {
        let ordered = OrderedStream::new(device.hal(), handle, native, is_new);
        let observer = Observer::new([], ordered.id());
        Self {
            device: device.clone(),
            ordered,
            observer,
            origin: Origin::here(),
            end: None,
            has_ended: false,
            is_spare: false,
        }
    }

    /// Wraps a stream of the application's, which dropping this leaves alive.
    ///
    /// # Safety
    ///
    /// `native` is one of the vendor's streams on `device`, or the word in another stream's
    /// [`handle`](Self::handle), and outlives the result.
    pub unsafe fn from_native(device: &Device, native: *mut c_void) -> Result<Self> {
        // SAFETY: the caller's promise.
        let handle = unsafe { device.hal().borrow_stream(native) }?;
        Ok(Self::wrap(device, handle, native.addr(), false))
    }

    /// Its device.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Its name in the device's [own interface](Device::hal).
    pub fn handle(&self) -> StreamHandle {
        self.ordered.handle
    }

    /// The vendor's name for it, for a program that queues work of its own there.
    pub fn native(&self) -> Result<*mut c_void> {
        // SAFETY: the stream is alive.
        unsafe { self.device.hal().lend_stream(self.handle()) }?;
        Ok(std::ptr::with_exposed_provenance_mut(self.handle().0))
    }

    /// Waits for the work that is on the stream now. If a call on it has failed since this or
    /// [`is_idle`](Self::is_idle) last said so, gives the first such error. Errors behind an event that
    /// it has waited for are as for [`Event::synchronize`].
    pub fn synchronize(&self) -> Result<()> {
        Error::check_not_forked(self.origin)?;
        self.ordered.help();
        let waited = self.observer.wait(|| self.drain());
        self.conclude(waited)
    }

    /// Gives the first error of a call that the stream stands behind, or else the outcome.
    fn conclude<T>(&self, outcome: Result<T>) -> Result<T> {
        self.ordered.predecessors.conclude(|| self.ordered.counters.take_error().and(outcome))
    }

    /// The same wait, for the library's own work. It tells the program nothing.
    pub(crate) fn drain(&self) -> Result<()> {
        // SAFETY: the handle lives as long as `self`.
        Ok(unsafe { self.device.hal().synchronize_stream(self.ordered.handle) }?)
    }

    /// Whether all of its work has run. Errors are as for [`synchronize`](Self::synchronize).
    pub fn is_idle(&self) -> Result<bool> {
        Error::check_not_forked(self.origin)?;
        // SAFETY: the handle lives as long as `self`.
        let idle = unsafe { self.device.hal().query_stream(self.ordered.handle) }?;
        self.conclude(self.observer.query(idle))
    }

    /// Makes `event` stand for the work that is on the stream now.
    pub fn record(&self, event: &Event) -> Result<()> {
        Error::check_not_forked(self.origin)?;
        self.check_event(event)?;
        event.observer.follow(self.ordered.id());
        event.predecessors.replace(&self.ordered.predecessors);
        Observer::of_queueing(self.ordered.id()).wait(|| self.queue_record(event))
    }

    fn queue_record(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are alive, and the callers pass an event of this device.
        Ok(unsafe { self.device.hal().record_event(event.handle, self.ordered.handle) }?)
    }

    /// Holds later work until the work that `event` stands for now has run.
    pub fn wait(&self, event: &Event) -> Result<()> {
        Error::check_not_forked(self.origin)?;
        self.check_event(event)?;
        self.ordered.predecessors.add_all(&event.predecessors);
        // SAFETY: both handles are alive and of this device.
        let queue =
            || Ok(unsafe { self.device.hal().wait_event(event.handle, self.ordered.handle) }?);
        Observer::of_queueing(self.ordered.id()).wait(queue)
    }

    /// Takes in that the vendor's API has put its later work behind the work that is on `other` now.
    #[doc(hidden)]
    pub fn follow(&self, other: &Self) -> Result<()> {
        Error::check_not_forked(self.origin).and(Error::check_not_forked(other.origin))?;
        self.ordered.predecessors.add_all(&other.ordered.predecessors);
        Ok(())
    }

    /// Queues a copy between any two of host and device memory. A driver may make it wait for the
    /// stream, and it then gives the error of a failed call that holds that.
    ///
    /// # Safety
    ///
    /// The ranges do not overlap, and stay valid and free of conflicting access until it has run.
    pub unsafe fn copy(&self, destination: *mut u8, source: *const u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.queue_for_program(|| unsafe { self.queue_copy(destination, source, bytes) })
    }

    pub(crate) fn queue_for_program(&self, queue: impl FnOnce() -> Result<()>) -> Result<()> {
        Error::check_not_forked(self.origin)?;
        let observer = Observer::of_queueing(self.ordered.id());
        let listening = observer.listen();
        queue()?;
        drop(listening);
        // After an error the caller takes the ranges for its own again.
        observer.conclude(Ok(())).inspect_err(|_| drop(self.observer.wait(|| self.drain())))
    }

    /// The same copy, for the library's own work. It tells the program nothing.
    ///
    /// # Safety
    ///
    /// As for [`copy`](Self::copy).
    pub(crate) unsafe fn queue_copy(
        &self,
        to: *mut u8,
        from: *const u8,
        bytes: usize,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        Ok(unsafe { self.device.hal().copy(to, from, bytes, self.ordered.handle) }?)
    }

    /// Has [`end`](Self::end) stand behind all the work that uses its counters.
    fn mark_end(&mut self) -> Result<()> {
        let gates = self.ordered.gates();
        if self.ordered.counters.are_in_use() && self.end.as_ref().is_none_or(|it| it.1 != gates) {
            let end = self.end.take().map_or_else(|| Event::new(&self.device), |it| Ok(it.0))?;
            self.queue_record(&end)?;
            (self.end, self.has_ended) = (Some((end, gates)), false);
        }
        Ok(())
    }

    fn discard_counters(&mut self) {
        let counters = self.ordered.counters.clone();
        match self.mark_end().ok().and_then(|()| self.end.take()) {
            // The last wait must have read them, and the last gate must not be what frees them.
            Some((end, _)) => discard(&**self.device.hal(), move || {
                Arc::strong_count(&counters) == 1 && end.has_passed() == Ok(true)
            }),
            // With no way to tell when the stream is done with them, they must stay.
            None => std::mem::forget(counters),
        }
    }

    /// Gives up a GPU's stream that [was wrapped](Self::from_native), as dropping it does, but keeps what
    /// has been allocated for it.
    #[doc(hidden)]
    pub fn into_spare(mut self) -> Option<SpareStream> {
        if self.ordered.id().is_none() || Error::check_not_forked(self.origin).is_err() {
            return None;
        }
        self.mark_end().ok()?;
        // SAFETY: the handle is alive, and a spare does not use it.
        let _ = unsafe { self.device.hal().destroy_stream(self.ordered.handle) };
        self.is_spare = true;
        Some(SpareStream(self))
    }

    fn check_event(&self, event: &Event) -> Result<()> {
        Error::check_not_forked(event.origin)?;
        self.device.require_same("stream", &event.device, "event")
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if is_abandoned(self.device.hal(), self.origin) {
            return;
        }
        if self.ordered.counters.are_in_use() {
            self.discard_counters();
        }
        let own = (!self.is_spare).then_some(self.ordered.handle);
        for handle in self.ordered.close().into_iter().chain(own) {
            // SAFETY: the handle is alive, and this is its last use.
            let _ = unsafe { self.device.hal().destroy_stream(handle) };
        }
    }
}

/// What is left of a wrapper. It does not use the application's stream, which may be gone.
#[doc(hidden)]
#[derive(Debug)]
pub struct SpareStream(Stream);

impl SpareStream {
    /// Whether a new wrapper would have to allocate what this has.
    pub fn has_memory(&self) -> bool {
        self.0.ordered.counters.are_in_use()
    }

    /// As [`Stream::from_native`].
    ///
    /// # Safety
    ///
    /// As for that, and `native` has the value that it had then.
    pub unsafe fn wrap(self, native: *mut c_void) -> Result<Stream> {
        let Self(mut stream) = self;
        Error::check_not_forked(stream.origin)?;
        // SAFETY: the caller's promise.
        let handle = unsafe { stream.device.hal().borrow_stream(native) }?;
        stream.ordered.renew(handle);
        stream.is_spare = false;
        // The handle may have passed to a new stream, while the old one still uses the counters.
        let Some((end, _)) = &stream.end else { return Ok(stream) };
        stream.has_ended = stream.has_ended || end.has_passed()?;
        // SAFETY: both handles are alive and of this device.
        if stream.has_ended || unsafe { stream.device.hal().wait_event(end.handle, handle) }.is_ok()
        {
            return Ok(stream);
        }
        // It cannot wait while it is being captured.
        // SAFETY: the caller's promise.
        unsafe { Stream::from_native(&stream.device, native) }
    }
}

/// A point in a [`Stream`], which other streams and the host can wait for.
#[derive(Debug)]
pub struct Event {
    device: Device,
    handle: EventHandle,
    observer: Observer,
    predecessors: Predecessors,
    origin: Origin,
}

impl Event {
    /// Creates an event on `device`. It counts as complete until it is recorded.
    pub fn new(device: &Device) -> Result<Self> {
        Ok(Self {
            device: device.clone(),
            handle: device.hal().create_event()?,
            observer: Observer::new([], StreamId::new(&**device.hal(), None)),
            predecessors: Predecessors::default(),
            origin: Origin::here(),
        })
    }

    /// Waits for the work that the event stands for. If a call in that has failed, and the program has
    /// yet to learn of it, gives its error.
    pub fn synchronize(&self) -> Result<()> {
        // The stream may be held further on.
        if self.has_passed()? {
            self.observer.query(true)?;
        } else {
            self.observer.wait(|| self.await_passing())?;
        }
        self.predecessors.report()
    }

    /// The same wait, for the bindings' own use. It tells the program nothing.
    #[doc(hidden)]
    pub fn await_passing(&self) -> Result<()> {
        Error::check_not_forked(self.origin)?;
        // SAFETY: the handle lives as long as `self`.
        Ok(unsafe { self.device.hal().synchronize_event(self.handle) }?)
    }

    /// Whether that work has run. Errors are as for [`synchronize`](Self::synchronize).
    pub fn is_complete(&self) -> Result<bool> {
        let is_complete = self.observer.query(self.has_passed()?)?;
        if is_complete { self.predecessors.report().map(|()| true) } else { Ok(false) }
    }

    /// The same query, for the bindings' own use. It tells the program nothing.
    #[doc(hidden)]
    pub fn has_passed(&self) -> Result<bool> {
        Error::check_not_forked(self.origin)?;
        // SAFETY: the handle lives as long as `self`.
        Ok(unsafe { self.device.hal().query_event(self.handle) }?)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if is_abandoned(self.device.hal(), self.origin) {
            return;
        }
        // SAFETY: the handle is alive, and this is its last use.
        let _ = unsafe { self.device.hal().destroy_event(self.handle) };
    }
}
