//! The streams of one context that have a handle. A handle is the driver's own.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

use anyccl_hal::{Error, Result, StreamHandle};
use anyccl_os::lock;

use crate::context::Context;
use crate::current::session;
use crate::driver::Driver;
use crate::queue::Queue;

/// So many of the application's streams are remembered. PyTorch's pools have 32 for each priority.
const FAMILIAR: usize = 128;

pub struct Streams<D: Driver> {
    context: &'static Context<D>,
    live: Mutex<HashMap<StreamHandle, Stream<D>>>,
    /// Handles that were of this context when they were last borrowed, oldest first.
    familiar: Mutex<VecDeque<StreamHandle>>,
    /// Given up with work still to run, which will write to their buffers.
    draining: Mutex<Vec<Arc<Queue<D>>>>,
    /// Given up, but kept for reuse because [destroying them would wait](Driver::DESTROYING_WAITS).
    spare: Mutex<Vec<StreamHandle>>,
}

struct Stream<D: Driver> {
    handles: usize,
    is_ours: bool,
    /// Whether it is known to be of this context.
    is_checked: bool,
    queues: HashMap<Option<ThreadId>, Arc<Queue<D>>>,
}

impl<D: Driver> Default for Stream<D> {
    fn default() -> Self {
        Self { handles: 0, is_ours: false, is_checked: false, queues: HashMap::new() }
    }
}

impl<D: Driver> Streams<D> {
    pub fn new(context: &'static Context<D>) -> Self {
        let (live, familiar, draining, spare) = Default::default();
        Self { context, live, familiar, draining, spare }
    }

    fn canonical(stream: StreamHandle) -> StreamHandle {
        // 1 is the legacy stream in both APIs.
        if stream.0 <= 1 { D::DEFAULT_STREAM } else { stream }
    }

    fn unknown(StreamHandle(stream): StreamHandle) -> Error {
        let api = D::API;
        Error::Driver(format!("stream {stream:#x} was destroyed, or is of another {api} context"))
    }

    fn add_handle(&self, handle: StreamHandle, is_ours: bool, is_checked: bool) -> StreamHandle {
        let mut live = lock(&self.live);
        let stream = live.entry(Self::canonical(handle)).or_default();
        stream.handles += 1;
        stream.is_ours |= is_ours;
        stream.is_checked |= is_checked;
        handle
    }

    pub fn create(&self) -> Result<StreamHandle> {
        // SAFETY: the context is current.
        let native = self.context.within(|driver| unsafe {
            self.take_idle_spare(driver).map_or_else(|| driver.create_stream(), Ok)
        })?;
        Ok(self.add_handle(native, true, true))
    }

    /// # Safety
    ///
    /// The context is current.
    unsafe fn take_idle_spare(&self, driver: &D) -> Option<StreamHandle> {
        // A query may block on a full queue, so it holds no lock.
        let mut spare = std::mem::take(&mut *lock(&self.spare));
        // SAFETY: as promised, and they are live.
        let idle = spare.iter().position(|&it| unsafe { driver.query_stream(it) }.is_ok());
        let idle = idle.map(|index| spare.remove(index));
        lock(&self.spare).append(&mut spare);
        idle
    }

    /// Waits until no stream does.
    pub fn destroy_spares(&self) {
        let spare = std::mem::take(&mut *lock(&self.spare));
        for stream in spare {
            // SAFETY: it is live, and has no handle. A failure leaves nothing to do but leak.
            let _ = self.context.when_no_stream_waits(|it| unsafe { it.destroy_stream(stream) });
        }
    }

    /// A familiar handle may by now stand for another stream. That is checked when it is first used,
    /// where the check shares its driver calls, since a program may borrow a stream for each call.
    ///
    /// # Safety
    ///
    /// `native` is a stream that outlives the handle.
    pub unsafe fn borrow(&self, native: StreamHandle) -> Result<StreamHandle> {
        let stream = Self::canonical(native);
        // These mean a stream of whichever context is current.
        let mut is_checked = [D::DEFAULT_STREAM, D::PER_THREAD_STREAM].contains(&stream);
        if !lock(&self.familiar).contains(&stream) {
            // SAFETY: as promised.
            is_checked |= unsafe { self.check_context(stream) }?;
            let mut familiar = lock(&self.familiar);
            if familiar.len() == FAMILIAR {
                familiar.pop_front();
            }
            familiar.push_back(stream);
        }
        Ok(self.add_handle(native, false, is_checked))
    }

    /// Refuses another context's stream. It says no if it cannot tell.
    ///
    /// # Safety
    ///
    /// `native` is live.
    unsafe fn check_context(&self, native: StreamHandle) -> Result<bool> {
        let context = self.context;
        // SAFETY: as promised.
        let owner = session(|| unsafe {
            // Asking could spoil a capture. A launch on another context's stream fails anyway.
            match context.capture(native)? {
                None => context.within(|driver| driver.stream_context(native)).map(Some),
                Some(_) => Ok(None),
            }
        });
        let Some(owner) = owner? else { return Ok(false) };
        if owner != context.handle {
            return Err(Error::Driver(format!(
                "stream {:#x} is of another device or {} context than device {}",
                native.0,
                D::API,
                context.gpu.info.index
            )));
        }
        Ok(true)
    }

    pub fn destroy(&self, handle: StreamHandle) -> Result<()> {
        let (native, mut live) = (Self::canonical(handle), lock(&self.live));
        let stream = live.get_mut(&native).ok_or_else(|| Self::unknown(handle))?;
        stream.handles -= 1;
        if stream.handles > 0 {
            return Ok(());
        }
        let Stream { is_ours, queues, .. } = live.remove(&native).unwrap_or_default();
        drop(live);
        lock(&self.draining).extend(queues.into_values().filter(|queue| queue.has_buffers()));
        self.forget_drained();
        if is_ours && D::DESTROYING_WAITS {
            lock(&self.spare).push(handle);
        } else if is_ours {
            // SAFETY: `create` made it, and that was its last handle.
            self.context.within(|driver| unsafe { driver.destroy_stream(handle) })?;
        }
        Ok(())
    }

    pub fn forget_drained(&self) {
        let is_any_draining = !lock(&self.draining).is_empty();
        // A reset takes their progress words with it.
        if is_any_draining && self.context.check_live().is_ok() {
            lock(&self.draining).retain(|queue| !queue.try_close());
        }
    }

    /// What `handle` means on the calling thread.
    pub fn queue(&self, handle: StreamHandle) -> Result<Arc<Queue<D>>> {
        let (queue, is_checked) = self.find(handle)?;
        // SAFETY: it has a handle, so it is live.
        if !is_checked && unsafe { self.check_context(queue.native) }? {
            lock(&self.live).entry(queue.native).and_modify(|stream| stream.is_checked = true);
        }
        Ok(queue)
    }

    /// It makes no driver call.
    pub fn abort(&self, handle: StreamHandle) -> Result<()> {
        self.find(handle)?.0.abort()
    }

    fn find(&self, handle: StreamHandle) -> Result<(Arc<Queue<D>>, bool)> {
        let native = Self::canonical(handle);
        let thread = (native == D::PER_THREAD_STREAM).then(|| thread::current().id());
        let mut live = lock(&self.live);
        let stream = live.get_mut(&native).ok_or_else(|| Self::unknown(handle))?;
        let new_queue = || Arc::new(Queue::new(self.context, native));
        Ok((stream.queues.entry(thread).or_insert_with(new_queue).clone(), stream.is_checked))
    }
}
