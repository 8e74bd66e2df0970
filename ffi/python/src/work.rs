//! Calls that are under way. The library's threads never take the interpreter's lock.

use std::collections::VecDeque;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use anyccl::{Attention, Communicator, Observer, Receive};
use anyccl_os::{Origin, lock};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::error::raise;
use crate::signals::{BETWEEN_SIGNALS, SUSPENDED};

/// A value whose changes can be waited for.
#[derive(Default)]
struct Watched<T> {
    value: Mutex<T>,
    changed: Condvar,
    /// A notification is a system call even with none. It changes only under the lock.
    waiters: AtomicUsize,
}

impl<T> Watched<T> {
    fn change<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let mut value = lock(&self.value);
        let (outcome, waiters) = (change(&mut value), self.waiters.load(Relaxed));
        drop(value);
        if waiters > 0 {
            self.changed.notify_all();
        }
        outcome
    }

    fn wait<R>(&self, limit: Duration, mut take: impl FnMut(&mut T) -> Option<R>) -> Option<R> {
        let mut taken = None;
        let is_missing = |value: &mut T| {
            taken = take(value);
            taken.is_none()
        };
        let value = lock(&self.value);
        self.waiters.fetch_add(1, Relaxed);
        let waited = self.changed.wait_timeout_while(value, limit, is_missing);
        self.waiters.fetch_sub(1, Relaxed);
        drop(waited.unwrap_or_else(PoisonError::into_inner));
        taken
    }
}

#[derive(Default)]
struct State {
    outcome: Option<anyccl::Result<()>>,
    /// The first error, while other parts go on.
    error: Option<anyccl::Error>,
    /// The sender of the last message that was received.
    source: Option<usize>,
    listeners: Vec<(Completions, u64)>,
    observer: Observer,
    receives: Vec<Receive>,
    /// Whose calls a wait polls. A work does not keep a closed communicator open.
    comm: Weak<Communicator>,
}

/// What one wait polls, and keeps while signals' handlers run.
struct Polled {
    receives: Vec<Attention>,
    comm: Weak<Communicator>,
}

#[pyclass(frozen, module = "anyccl._native")]
#[derive(Clone)]
pub struct Work {
    state: Arc<Watched<State>>,
    origin: Origin,
}

impl Default for Work {
    fn default() -> Self {
        Self { state: Arc::default(), origin: Origin::here() }
    }
}

/// Keeps a work's arrays, and ends the work when its last part lets go.
pub struct Ending {
    work: Work,
    owners: Option<Py<PyAny>>,
}

impl Ending {
    /// Takes in a part's outcome, with the sender if it is a receive.
    pub fn note(&self, outcome: anyccl::Result<Option<usize>>) {
        let mut state = lock(&self.work.state.value);
        match outcome {
            Ok(source) => state.source = source.or(state.source),
            Err(error) => drop(state.error.get_or_insert(error)),
        }
    }
}

impl Drop for Ending {
    fn drop(&mut self) {
        // The interpreter lets go of them when it next calls this module.
        self.owners = None;
        self.work.state.change(|state| {
            state.outcome = Some(state.error.take().map_or(Ok(()), Err));
            state.listeners.drain(..).for_each(|(queue, token)| queue.put(token));
        });
    }
}

impl Work {
    pub fn ending(&self, owners: Py<PyAny>) -> Ending {
        Ending { work: self.clone(), owners: Some(owners) }
    }

    pub fn note_start(&self, comm: &Arc<Communicator>, observer: Observer) {
        let mut state = lock(&self.state.value);
        (state.comm, state.observer) = (Arc::downgrade(comm), observer);
    }

    pub fn add_receive(&self, receive: Receive) {
        lock(&self.state.value).receives.push(receive);
    }

    pub fn has_ended_well(&self) -> bool {
        matches!(lock(&self.state.value).outcome, Some(Ok(())))
    }

    fn state(&self) -> PyResult<&Watched<State>> {
        match self.origin.is_inherited() {
            true => Err(PyValueError::new_err("this work belongs to the parent process")),
            false => Ok(&self.state),
        }
    }

    /// The outcome, if there is one, and what a wait for it needs.
    fn look(&self) -> PyResult<(Option<anyccl::Result<()>>, Observer)> {
        let state = lock(&self.state()?.value);
        Ok((state.outcome.clone(), state.observer.clone()))
    }

    /// The matcher ends works under its lock, so this one's must not be held meanwhile.
    fn receives(&self) -> Vec<Receive> {
        lock(&self.state.value).receives.clone()
    }

    fn begin_wait(&self) -> Polled {
        let receives = self.receives().iter().map(Receive::attend).collect();
        Polled { receives, comm: lock(&self.state.value).comm.clone() }
    }

    /// Polls its calls on this thread for as long as they move, and then sleeps.
    fn wait_for(&self, limit: Duration, polled: &mut Polled) -> Option<anyccl::Result<()>> {
        let start = Instant::now();
        let left = || limit.saturating_sub(start.elapsed());
        while polled.receives.pop_if(|receive| receive.drive(left())).is_some() {}
        // A signal's handler may have interrupted this thread in one of the communicator's calls.
        if let Some(comm) = polled.comm.upgrade().filter(|it| Arc::as_ptr(it) != SUSPENDED.get()) {
            comm.help_until(|| left().is_zero() || lock(&self.state.value).outcome.is_some());
        }
        if !left().is_zero() {
            // The calls have ended or stand still, so a long wait costs no more polling.
            polled.comm = Weak::new();
        }
        self.state.wait(left(), |state| state.outcome.clone())
    }
}

#[pymethods]
impl Work {
    /// One whose calls are yet to be made.
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// Ends one whose calls could not be made.
    fn cancel(&self) {
        Ending { work: self.clone(), owners: None }.note(Err(anyccl::Error::Aborted));
    }

    fn is_done(&self) -> PyResult<bool> {
        self.look().map(|(outcome, observer)| outcome.is_some() || observer.is_blocked())
    }

    /// Whether a work that is done has an error to raise. Unlike a wait, it lets no held stream go on.
    fn has_failed(&self) -> PyResult<bool> {
        let (outcome, observer) = self.look()?;
        Ok(matches!(outcome, Some(Err(_))) || observer.error().is_err())
    }

    fn has_timed_out(&self) -> PyResult<bool> {
        Ok(matches!(self.look()?.0, Some(Err(anyccl::Error::Timeout(_)))))
    }

    /// The sender of the message that it has received.
    fn source(&self) -> PyResult<Option<usize>> {
        Ok(lock(&self.state()?.value).source)
    }

    /// Gives its receives a deadline, as a wait would.
    fn attend(&self, py: Python<'_>) -> PyResult<()> {
        self.state()?;
        py.detach(|| self.receives().iter().for_each(Receive::attend_for_good));
        Ok(())
    }

    /// Says whether the calls have ended within `seconds`, and raises their error.
    fn wait(&self, py: Python<'_>, seconds: Option<f64>) -> PyResult<bool> {
        let limit = seconds.and_then(|it| Duration::try_from_secs_f64(it.max(0.0)).ok());
        let ((mut outcome, observer), start) = (self.look()?, Instant::now());
        let listening = outcome.is_none().then(|| observer.listen());
        let mut polled = None;
        while outcome.is_none() {
            let left = limit.unwrap_or(Duration::MAX).saturating_sub(start.elapsed());
            outcome = py.detach(|| {
                let polled = polled.get_or_insert_with(|| self.begin_wait());
                self.wait_for(left.min(BETWEEN_SIGNALS), polled)
            });
            match outcome {
                Some(_) => {}
                None if left <= BETWEEN_SIGNALS => break,
                None => py.check_signals()?,
            }
        }
        drop(listening);
        match outcome {
            Some(outcome) => observer.conclude(outcome).map(|()| true),
            None => observer.error().map(|()| false),
        }
        .map_err(raise)
    }

    /// Puts `token` in `queue` once the calls have ended.
    fn notify(&self, queue: &Completions, token: u64) -> PyResult<()> {
        self.state()?.change(|state| match state.outcome {
            Some(_) => queue.put(token),
            None => state.listeners.push((queue.clone(), token)),
        });
        Ok(())
    }
}

/// The tokens of works, in the order in which those ended.
#[pyclass(frozen, module = "anyccl._native")]
#[derive(Clone, Default)]
pub struct Completions(Arc<Watched<VecDeque<u64>>>);

#[pymethods]
impl Completions {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn put(&self, token: u64) {
        self.0.change(|tokens| tokens.push_back(token));
    }

    fn get(&self, py: Python<'_>) -> Option<u64> {
        py.detach(|| self.0.wait(Duration::MAX, VecDeque::pop_front))
    }
}
