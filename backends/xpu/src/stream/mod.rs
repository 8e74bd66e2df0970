//! The streams of one context.

mod count;
mod exit;
mod health;
mod list;
mod relay;
mod state;
mod states;
mod submit;
mod work;

use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use anyccl_hal::{Error, Result, StreamHandle};
use anyccl_os::{Backoff, lock};
use level_zero_sys::ze_command_list_handle_t;

pub use self::count::Count;
use self::health::HealthCheck;
use self::list::List;
pub use self::list::barrier;
use self::relay::Relay;
use self::state::StreamState;
use self::submit::Submitter;
pub use self::work::{Append, Step, Work};
use crate::context::Context;
use crate::event::{Event, SharedEvent};
use crate::gpu::Gpu;
use crate::pool::{Pool, Pooled};
use crate::table::Table;

pub struct Streams {
    submitter: Arc<Submitter>,
    _relay: Relay,
    /// Held from choosing an engine until its stream counts as load.
    creating: Mutex<()>,
    /// The events before and after each command that stores a counter, while it is outstanding.
    stores: Mutex<Vec<[Weak<Pooled<Event>>; 2]>>,
}

impl Streams {
    /// Those that the context's devices share, which last while any is open.
    pub fn of(context: &Arc<Context>) -> Result<Arc<Self>> {
        static LIVE: Mutex<Vec<(Weak<Context>, Weak<Streams>)>> = Mutex::new(Vec::new());
        let (key, mut live) = (Arc::downgrade(context), lock(&LIVE));
        live.retain(|(_, streams)| streams.strong_count() > 0);
        let mut own = live.iter().filter(|(known, _)| known.ptr_eq(&key));
        if let Some(streams) = own.find_map(|(_, streams)| streams.upgrade()) {
            return Ok(streams);
        }
        let streams = Arc::new(Self::new(context)?);
        live.push((key, Arc::downgrade(&streams)));
        Ok(streams)
    }

    fn new(context: &Arc<Context>) -> Result<Self> {
        let submitter = Arc::new(Submitter::new(context));
        let (creating, stores) = Default::default();
        Ok(Self { _relay: Relay::start(&submitter)?, submitter, creating, stores })
    }

    pub fn tables(&self) -> &Pool<Table> {
        &self.submitter.tables
    }

    /// Stores the signals that streams have passed.
    fn catch_up(&self) {
        self.submitter.states().relay();
    }

    /// Lets memory be freed. Whoever has seen a counter takes the command that stored it for finished.
    pub fn settle(&self) {
        self.catch_up();
        let stores = lock(&self.stores).clone();
        for [before, after] in stores {
            let has_begun = before.upgrade().is_none_or(|it| it.is_signalled().unwrap_or(false));
            if let Some(after) = after.upgrade().filter(|_| has_begun) {
                // Another stream's wait may have come between the two, and then nobody has seen it.
                let _ = self.wait_within(&after, Duration::from_secs(1));
            }
        }
    }

    /// Enqueues a command that stores a counter. The host sees all earlier writes first, even those of
    /// the application's commands.
    pub fn enqueue_store(&self, stream: StreamHandle, command: Work) -> Result<()> {
        let events = [self.enqueue(stream, Work::Mark)?, self.enqueue(stream, command)?];
        let mut stores = lock(&self.stores);
        stores.retain(|[_, after]| after.strong_count() > 0);
        stores.push(events.each_ref().map(Arc::downgrade));
        Ok(())
    }

    /// A wait holds up its whole engine, so the stream goes to the one with the fewest. Of those it
    /// takes the last, since applications use the first.
    pub fn create(&self, gpu: &Gpu) -> Result<StreamHandle> {
        let _creating = lock(&self.creating);
        let mut states = self.submitter.states();
        states.relay();
        let lists = || states.all.values().filter_map(|state| state.list.as_ref());
        let load = |engine| lists().filter(|list| list.engine == engine).count();
        let engine = gpu.engines.iter().rev().copied().min_by_key(|&engine| load(engine));
        let engine = engine.expect("a GPU has an engine");
        drop(states);
        let Submitter { lists, context, .. } = &*self.submitter;
        let list = lists.take_or(|list| list.engine == engine, || List::new(context, engine))?;
        let stream = StreamHandle(list.handle.0.expose_provenance());
        // The address may be that of a list that was borrowed, and has been destroyed since.
        self.open(gpu, stream, Some(list));
        Ok(stream)
    }

    fn open(&self, gpu: &Gpu, stream: StreamHandle, list: Option<Pooled<List>>) {
        let health = HealthCheck::new(self.submitter.context.driver.api, gpu.handle);
        let mut states = self.submitter.states();
        let state = states.all.entry(stream).or_default();
        state.open(list, health);
        state.defers = gpu.has_watchdog;
    }

    /// # Safety
    ///
    /// `list` is null, or outlives the handle.
    pub unsafe fn borrow(&self, gpu: &Gpu, list: ze_command_list_handle_t) -> Result<StreamHandle> {
        let stream = StreamHandle(list.0.expose_provenance());
        let device_of = |state: &StreamState| Some(state.list.as_ref()?.engine.device);
        let ours = self.submitter.states().all.get(&stream).and_then(device_of);
        match ours {
            Some(device) => list::check_device(gpu, device)?,
            // SAFETY: the caller vouches for the list.
            None => unsafe { list::check_borrowed(&self.submitter.context, gpu, list) }?,
        }
        self.open(gpu, stream, None);
        Ok(stream)
    }

    pub fn destroy(&self, stream: StreamHandle) -> Result<()> {
        let is_ours = self.submitter.states().get(stream)?.list.is_some();
        // The list must also outlast any commands that the application gave it.
        let marked = if is_ours { self.enqueue(stream, Work::Mark).map(drop) } else { Ok(()) };
        let mut states = self.submitter.states();
        states.get(stream)?.close();
        states.relay();
        let needs_relay = states.all.get(&stream).is_some_and(StreamState::needs_relay);
        drop(states);
        if needs_relay {
            self.submitter.wake_relay();
        }
        marked
    }

    pub fn is_sound(&self, stream: StreamHandle) -> bool {
        self.submitter.states().get(stream).is_ok_and(|state| state.failure.is_none())
    }

    pub fn query(&self, stream: StreamHandle) -> Result<bool> {
        let mut states = self.submitter.states();
        states.relay();
        let state = states.get(stream)?;
        state.failure.clone().map_or(Ok(state.is_idle()), Err)
    }

    pub fn synchronize(&self, stream: StreamHandle) -> Result<()> {
        self.synchronize_within(stream, Duration::MAX).map(drop)
    }

    /// Says whether the stream's work has run in time.
    pub fn synchronize_within(&self, stream: StreamHandle, limit: Duration) -> Result<bool> {
        let drain = || self.wait_within(&self.enqueue(stream, Work::Mark)?, limit);
        let is_drained = drain().or_else(|error| {
            // Even after an error no work may be left, unless the device is past asking.
            self.fail(stream, error).map(|()| drain().unwrap_or(true))
        })?;
        // An error would tell the caller that no work is left.
        if is_drained { self.query(stream).map(|_| true) } else { Ok(false) }
    }

    /// Whether a stream has passed `mark`. If so, the signals before it have been stored. It is an
    /// error if the stream is lost and may never reach it.
    pub fn has_passed(&self, mark: &SharedEvent) -> Result<bool> {
        let is_signalled = mark.is_signalled()?;
        // Only relaying checks the device's health, and the relay's own thread may be parked.
        let mut states = self.submitter.states();
        states.relay();
        let loss = || states.all.values().find_map(|state| state.loss_before(mark));
        let is_known = !states.all.values().any(|state| state.is_deferring(mark));
        if is_signalled { Ok(is_known) } else { loss().map_or(Ok(false), Err) }
    }

    pub fn wait_for(&self, mark: &SharedEvent) -> Result<()> {
        self.wait_within(mark, Duration::MAX).map(drop)
    }

    /// Says whether a stream has passed `mark` in time.
    pub fn wait_within(&self, mark: &SharedEvent, limit: Duration) -> Result<bool> {
        const TIMEOUT_NANOSECONDS: u64 = 100_000_000;
        let start = Instant::now();
        // Either answer must do: with no GPU, Intel's driver ends a wait but never satisfies a query.
        while !mark.wait_for(TIMEOUT_NANOSECONDS)? && !self.has_passed(mark)? {
            if start.elapsed() > limit {
                return Ok(false);
            }
        }
        // The relay may have appended it, and have yet to note that.
        while self.submitter.states().all.values().any(|state| state.is_deferring(mark)) {
            std::thread::yield_now();
        }
        self.catch_up();
        Ok(true)
    }

    fn fail(&self, stream: StreamHandle, error: Error) -> Result<()> {
        self.submitter.states().get(stream).map(|state| state.fail(error))
    }

    /// Fails `stream` for good, and releases its waits for counters.
    pub fn abort(&self, stream: StreamHandle) -> Result<()> {
        let mut states = self.submitter.states();
        // It writes to the counters of the waits that are left.
        states.relay();
        states.get(stream)?.abort();
        drop(states);
        self.submitter.wake_relay();
        Ok(())
    }

    /// Takes in that the application may append to the stream's list from now on.
    pub fn lend(&self, stream: StreamHandle) -> Result<()> {
        self.submitter.states().get(stream)?.is_lent = true;
        self.await_backlog(stream)
    }

    /// Returns the event that is signalled when the stream has passed `work`.
    pub fn enqueue(&self, stream: StreamHandle, work: Work) -> Result<SharedEvent> {
        let done = self.submitter.submit(stream, work)?;
        self.await_backlog(stream).map(|()| done)
    }

    /// Only holding the application's thread keeps its commands behind ours, while those are deferred.
    fn await_backlog(&self, stream: StreamHandle) -> Result<()> {
        let mut backoff = Backoff::new(0);
        let is_behind = |state: &mut StreamState| state.is_shared() && state.has_backlog();
        while self.submitter.states().get(stream).map(is_behind)? {
            relay::pause(&mut backoff);
            self.submitter.append_deferred();
        }
        Ok(())
    }
}
