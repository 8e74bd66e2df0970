//! Ordering calls on a SYCL queue, for bindings that have no C++ compiler to use `anyccl_sycl.hpp`.
//!
//! The calls go on one of the backend's lists, between two events. The queue's own list would not do:
//! the runtime may copy on another, and appends from any thread under a lock that we cannot take.

mod runtime;

use std::collections::VecDeque;
use std::ffi::c_void;
use std::sync::{Arc, Mutex};
use std::{mem, ptr};

use anyccl_hal::{Error, Result};
use anyccl_os::lock;
use level_zero_sys::{ze_command_list_handle_t, ze_event_handle_t};

use self::runtime::{COMPLETE, EXECUTING, LEVEL_ZERO, NOWHERE, Object, Runtime};
use crate::context::Context;
use crate::event::{Events, SharedEvent};
use crate::stream::Streams;

/// The Level Zero handles behind a queue.
pub struct Handles {
    pub driver: *mut c_void,
    pub context: *mut c_void,
    pub device: *mut c_void,
}

/// A `sycl::queue` of Level Zero.
pub struct Queue {
    runtime: Runtime,
    queue: Object,
    context: Object,
}

impl Queue {
    /// # Safety
    ///
    /// `queue` points to a `sycl::queue` of the runtime that the process has loaded.
    pub unsafe fn new(queue: *const c_void) -> Result<Self> {
        let runtime = Runtime::loaded()?;
        // SAFETY: the caller vouches for it.
        unsafe {
            let queue = queue.cast::<Object>().as_ref().cloned();
            let queue = queue.ok_or_else(|| Error::NotFound("the SYCL queue is null".into()))?;
            if (runtime.queue_backend)(&queue) != LEVEL_ZERO {
                return Err(Error::Unsupported("the SYCL queue is not one of Level Zero".into()));
            }
            let context = Object::returned(|out| (runtime.queue_context)(out, &queue));
            Ok(Self { runtime, queue, context })
        }
    }

    pub fn handles(&self) -> Handles {
        let runtime = &self.runtime;
        // SAFETY: each function gets an object of its class.
        unsafe {
            let device = Object::returned(|out| (runtime.queue_device)(out, &self.queue));
            let platform = Object::returned(|out| (runtime.device_platform)(out, &device));
            Handles {
                driver: (runtime.native_platform)(&platform),
                context: (runtime.native_context)(&self.context),
                device: (runtime.native_device)(&device),
            }
        }
    }

    /// An event behind the queue's work so far, with its handle unless that work has been waited for.
    fn mark(&self) -> Result<(Object, Option<ze_event_handle_t>)> {
        let Self { runtime, queue, .. } = self;
        // SAFETY: each function gets an object of its class.
        unsafe {
            if (runtime.queue_state)(queue) != EXECUTING {
                return Err(Error::Unsupported("a SYCL graph cannot record anyccl's calls".into()));
            }
            let start = Object::returned(|out| (runtime.barrier)(out, queue, NOWHERE));
            // The runtime keeps a barrier from Level Zero while a host task is ahead of it.
            if (runtime.event_references)(&start) == 0 {
                (runtime.event_wait)(&start);
                return Ok((start, None));
            }
            // A barrier that was left in a batch would reach the engine behind the wait for it.
            (runtime.queue_flush)(queue);
            let handle = ze_event_handle_t((runtime.native_event)(&start));
            Ok((start, Some(handle)))
        }
    }

    /// Holds the queue's later work until `signal`, and gives the event of that wait.
    fn wait_for(&self, signal: &SharedEvent) -> Object {
        let Self { runtime, queue, context } = self;
        let stays_ours = true;
        // SAFETY: each function gets an object of its class, and the vector is only read.
        unsafe {
            let events = [Object::returned(|out| {
                (runtime.make_event)(out, signal.handle.0, context, stays_ours, LEVEL_ZERO);
            })];
            let range = events.as_ptr_range();
            let vector = [range.start, range.end, range.end];
            Object::returned(|out| (runtime.barrier_after)(out, queue, &vector, NOWHERE))
        }
    }

    fn is_complete(&self, event: &Object) -> bool {
        // SAFETY: it is an event.
        unsafe { (self.runtime.event_status)(event) == COMPLETE }
    }
}

/// The events of one [`SyclQueue::order`], which are kept until the queue has passed `end`.
struct Submission {
    _start: Object,
    signal: SharedEvent,
    end: Object,
}

/// What the queues of a context share. It lasts for the process, so that dropping a queue never waits.
struct Shared {
    context: Arc<Context>,
    events: Events,
    submissions: Mutex<VecDeque<Submission>>,
    _sycl_context: Object,
    /// A look at an event may write to the list that signalled it.
    _lists: Arc<Streams>,
}

impl Shared {
    fn of(context: Arc<Context>, queue: &Queue) -> Result<&'static Self> {
        static ALL: Mutex<Vec<&Shared>> = Mutex::new(Vec::new());
        let mut all = lock(&ALL);
        if let Some(known) = all.iter().find(|it| Arc::ptr_eq(&it.context, &context)) {
            return Ok(known);
        }
        let shared = Box::leak(Box::new(Self {
            events: Events::new(context.driver.api, context.handle),
            submissions: Mutex::default(),
            _sycl_context: queue.context.clone(),
            _lists: Streams::of(&context)?,
            context,
        }));
        all.push(shared);
        Ok(shared)
    }
}

/// An application's queue, whose context the process has adopted.
#[doc(hidden)]
pub struct SyclQueue {
    queue: Queue,
    shared: &'static Shared,
    /// Its device's index in [`XpuBackend::new`](crate::XpuBackend::new).
    pub device: usize,
    /// Whether a call blocks its thread while it waits for a peer, as it must under a watchdog.
    pub blocks: bool,
    appending: Mutex<()>,
}

impl SyclQueue {
    pub(crate) fn adopted(
        queue: Queue,
        context: Arc<Context>,
        device: usize,
        blocks: bool,
    ) -> Result<Self> {
        let shared = Shared::of(context, &queue)?;
        Ok(Self { queue, shared, device, blocks, appending: Mutex::default() })
    }

    /// Has what `calls` puts on `list` come after the queue's earlier work, and before its later work.
    /// The host waits only if a host task is pending on the queue.
    ///
    /// # Safety
    ///
    /// `list` is the native handle of a live stream that the backend has created on that device. Only
    /// such calls of this object append to it.
    pub unsafe fn order<T>(&self, list: *mut c_void, calls: impl FnOnce() -> T) -> Result<T> {
        let (api, list) = (self.shared.context.driver.api, ze_command_list_handle_t(list));
        let _appending = lock(&self.appending);
        self.retire();
        let signal = self.shared.events.take(|| ())?;
        let (start, handle) = self.queue.mark()?;
        if let Some(mut handle) = handle {
            let no_signal = ze_event_handle_t::default();
            // SAFETY: the caller vouches for the list, and the submission keeps the event.
            unsafe { call!(api, zeCommandListAppendBarrier(list, no_signal, 1, &raw mut handle)) }?;
        }
        let outcome = calls();
        // SAFETY: as above.
        let appended = unsafe {
            call!(api, zeCommandListAppendBarrier(list, signal.handle, 0, ptr::null_mut()))
        };
        if let Err(failure) = appended {
            // Nothing will say when the list has passed its wait.
            mem::forget(start);
            return Err(failure.into());
        }
        let end = self.queue.wait_for(&signal);
        lock(&self.shared.submissions).push_back(Submission { _start: start, signal, end });
        Ok(outcome)
    }

    fn retire(&self) {
        // Level Zero is asked first, since the runtime would answer for a lost device with an exception.
        let is_over = |it: &Submission| {
            it.signal.is_signalled().unwrap_or(false) && self.queue.is_complete(&it.end)
        };
        let mut submissions = lock(&self.shared.submissions);
        while submissions.front().is_some_and(is_over) {
            submissions.pop_front();
        }
    }
}
