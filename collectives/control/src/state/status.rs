//! Whether a communicator has failed. A suspicion stops its calls, and the root cause stands for
//! good.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use anyccl_os::lock;
use tokio::sync::Notify;

use crate::Failure;
use crate::diagnosis::Suspicion;
use crate::export::WindowService;

/// How long a failed rank tries to tell its peers, some of which may be stopped or cut off.
pub const ANNOUNCE_FOR: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Status {
    pub window_service: OnceLock<Arc<dyn WindowService>>,
    failed: AtomicBool,
    /// Whether a new call has more to do than to begin.
    needs_attention: AtomicBool,
    state: Mutex<State>,
    changed: Condvar,
    settled: Notify,
}

#[derive(Debug, Default)]
struct State {
    suspicion: Option<Suspicion>,
    suspected_at: Option<Instant>,
    root_cause: Option<Failure>,
    /// Until when the peers may still be being told.
    announcing_until: Option<Instant>,
}

impl Status {
    #[inline]
    pub fn has_failed(&self) -> bool {
        self.failed.load(Ordering::Acquire)
    }

    #[inline]
    pub fn needs_attention(&self) -> bool {
        self.needs_attention.load(Ordering::Acquire)
    }

    pub fn ask_for_attention(&self) {
        self.needs_attention.store(true, Ordering::SeqCst);
    }

    /// Drops the request, unless it `is_needed` after that. Whoever asks has first made it so.
    pub fn review_attention(&self, is_needed: impl FnOnce() -> bool) {
        self.needs_attention.swap(false, Ordering::SeqCst);
        if self.has_failed() || is_needed() {
            self.ask_for_attention();
        }
    }

    fn raise(&self) {
        self.failed.store(true, Ordering::Release);
        self.ask_for_attention();
        self.window_service.get().inspect(|window_service| window_service.hear_of_failure());
    }

    /// Records a suspicion, and says whether it is the first sign of failure.
    pub fn suspect(&self, suspicion: Suspicion) -> bool {
        let mut state = lock(&self.state);
        let is_first = state.suspicion.is_none() && state.root_cause.is_none();
        if is_first {
            (state.suspicion, state.suspected_at) = (Some(suspicion), Some(Instant::now()));
        }
        self.raise();
        is_first
    }

    /// Records a root cause, and says whether it is the first.
    pub fn set(&self, failure: Failure) -> bool {
        let mut state = lock(&self.state);
        let is_first = state.root_cause.is_none();
        if is_first {
            state.root_cause = Some(failure);
            state.announcing_until = Some(Instant::now() + ANNOUNCE_FOR);
        }
        self.raise();
        self.changed.notify_all();
        self.settled.notify_waiters();
        is_first
    }

    /// Waits until there is a root cause.
    pub async fn until_settled(&self) {
        let settled = self.settled.notified();
        if self.failure().is_none() {
            settled.await;
        }
    }

    pub fn suspicion(&self) -> Option<Suspicion> {
        lock(&self.state).suspicion.clone()
    }

    /// The root cause.
    pub fn failure(&self) -> Option<Failure> {
        lock(&self.state).root_cause.clone()
    }

    pub fn mark_announced(&self) {
        lock(&self.state).announcing_until = None;
        self.changed.notify_all();
    }

    /// Whether the root cause is being announced, or has been sought for less than `time_limit`.
    pub fn is_settling(&self, time_limit: Duration) -> bool {
        let state = lock(&self.state);
        match state.root_cause {
            Some(_) => state.announcing_until.is_some_and(|until| Instant::now() < until),
            None => state.suspected_at.is_some_and(|since| since.elapsed() < time_limit),
        }
    }

    /// Says whether there is a root cause, or no need of one, within `time_limit`.
    pub fn await_root_cause(&self, time_limit: Duration) -> bool {
        let is_open = |state: &mut State| state.suspicion.is_some() && state.root_cause.is_none();
        let waited = self.changed.wait_timeout_while(lock(&self.state), time_limit, is_open);
        !waited.unwrap_or_else(PoisonError::into_inner).1.timed_out()
    }

    /// The root cause, once the peers have been told or the time for that has passed.
    pub fn announced_failure(&self) -> Option<Failure> {
        let state = lock(&self.state);
        let left =
            state.announcing_until.map(|until| until.saturating_duration_since(Instant::now()));
        let is_announcing = |state: &mut State| state.announcing_until.is_some();
        let waited =
            self.changed.wait_timeout_while(state, left.unwrap_or_default(), is_announcing);
        waited.unwrap_or_else(PoisonError::into_inner).0.root_cause.clone()
    }
}
