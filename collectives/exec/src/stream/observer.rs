//! The program's waits through anyccl. One that a hold blocks ends that hold, and gives its error.

use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use anyccl_hal::Device;
use anyccl_os::{lock, lock_global};

use super::StreamId;
use super::registry::{REGISTRY, Wait};
use crate::{RankContext, Result};

/// Queueing work on a held stream is a wait only if the driver blocks it, which this long shows.
const QUEUED_WITHIN: Duration = Duration::from_millis(500);

/// Stands for the program's waits for a stream, an event or some calls. Whoever has it
/// [listen](Self::listen) must give the program its error.
#[derive(Clone, Debug, Default)]
pub struct Observer(Option<Arc<Mutex<Wait>>>);

impl Observer {
    /// For waits for these ranks' calls, or for these streams.
    pub fn new<'a>(
        contexts: impl IntoIterator<Item = &'a Arc<RankContext>>,
        streams: impl IntoIterator<Item = StreamId>,
    ) -> Self {
        let contexts = Vec::from_iter(contexts.into_iter().map(Arc::downgrade));
        let streams = Vec::from_iter(streams);
        let is_needed = !(contexts.is_empty() && streams.is_empty());
        Self(is_needed.then(|| Arc::new(Mutex::new(Wait { contexts, streams, ..Wait::default() }))))
    }

    /// For putting work on streams, which blocks if a queue is full or a copy is of pageable memory.
    #[inline]
    pub fn of_queueing(streams: impl IntoIterator<Item = StreamId>) -> Self {
        let mut streams = streams.into_iter().peekable();
        if streams.peek().is_none() {
            return Self(None);
        }
        let observer = Self::new([], streams);
        observer.0.iter().for_each(|wait| lock(wait).grace = QUEUED_WITHIN);
        observer
    }

    /// The same, for calls that no hold can block.
    pub(crate) fn on_cpu(self) -> Self {
        self.0.iter().for_each(|wait| lock(wait).is_on_cpu = true);
        self
    }

    /// Waits for the stream that the vendor's API uses when none is named, or gives the error of a
    /// failed call that holds it.
    pub fn await_default_stream(device: &dyn Device) -> Result<()> {
        Self::new([], StreamId::new(device, Some(0)))
            .wait(|| Ok(device.synchronize_default_stream()?))
    }

    /// A call with no stream comes after the work on its device's default stream. The CPU has none.
    #[inline]
    pub fn before_streamless_call(context: &Arc<RankContext>) -> Result<()> {
        if context.is_cpu {
            return Ok(());
        }
        Self::new([context], None).wait(|| Self::await_default_stream(&*context.device))
    }

    /// From now on it waits for this stream alone.
    #[inline]
    pub fn follow(&self, stream: Option<StreamId>) {
        self.0.iter().for_each(|wait| lock(wait).streams = Vec::from_iter(stream));
    }

    /// Says that the program is waiting, until the result is dropped.
    pub fn listen(&self) -> Listening {
        let Some(wait) = self.blockable() else { return Listening(Self::default()) };
        lock(wait).since.get_or_insert_with(Instant::now);
        let mut registry = lock_global(&REGISTRY);
        registry.waits.push(wait.clone());
        registry.deliver();
        Listening(self.clone())
    }

    fn blockable(&self) -> Option<&Arc<Mutex<Wait>>> {
        self.0.as_ref().filter(|wait| !lock(wait).is_on_cpu)
    }

    /// Whether a hold blocks it, so that a wait would give an error. The hold stays, since this
    /// answer tells the program of no failure.
    pub fn is_blocked(&self) -> bool {
        let Some(wait) = self.blockable() else { return false };
        let (registry, mut wait) = (lock_global(&REGISTRY), lock(wait));
        wait.since.get_or_insert_with(Instant::now);
        if let Some(held) = registry.unacknowledged().find(|held| wait.is_behind(held)) {
            wait.error.get_or_insert_with(|| held.error.clone());
        }
        wait.error.is_some()
    }

    /// The error of the first hold that has blocked it.
    pub fn error(&self) -> Result<()> {
        self.0.as_ref().and_then(|wait| lock(wait).error.clone()).map_or(Ok(()), Err)
    }

    /// Gives the outcome of calls as the program must now get it.
    pub fn conclude(&self, outcome: Result<()>) -> Result<()> {
        outcome.and(self.error()).inspect_err(|_| {
            let contexts =
                self.0.as_ref().map(|wait| lock(wait).contexts.clone()).unwrap_or_default();
            contexts
                .iter()
                .filter_map(Weak::upgrade)
                .for_each(|context| context.acknowledge_if_failed());
        })
    }

    /// Runs a wait that blocks. It can then serve another.
    #[inline]
    pub fn wait(&self, wait: impl FnOnce() -> Result<()>) -> Result<()> {
        if self.0.is_none() {
            return wait();
        }
        let listening = self.listen();
        let outcome = wait();
        drop(listening);
        self.reset(true).and(outcome)
    }

    /// Passes on the answer to a query, unless a hold is why it is no. It can then serve another.
    #[inline]
    pub fn query(&self, is_done: bool) -> Result<bool> {
        if !is_done {
            drop(self.listen());
        }
        self.reset(is_done).map(|()| is_done)
    }

    #[inline]
    fn reset(&self, is_done: bool) -> Result<()> {
        let Some(mut wait) = self.0.as_ref().map(|wait| lock(wait)) else { return Ok(()) };
        wait.since.take_if(|_| is_done);
        wait.error.take().map_or(Ok(()), Err)
    }
}

/// While it lives, the program is waiting.
#[derive(Debug)]
pub struct Listening(Observer);

impl Drop for Listening {
    fn drop(&mut self) {
        let Observer(Some(ours)) = &self.0 else { return };
        let waits = &mut lock_global(&REGISTRY).waits;
        // Several threads may wait for one thing.
        if let Some(place) = waits.iter().position(|wait| Arc::ptr_eq(wait, ours)) {
            waits.swap_remove(place);
        }
    }
}
