//! Calls that are under way. The library's threads never take the interpreter's lock.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyccl::Observer;
use anyccl::hal::guest::Origin;
use anyccl::hal::lock;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::error::raise;
use crate::signals::BETWEEN_SIGNALS;

/// A value whose changes can be waited for.
#[derive(Default)]
struct Watched<T> {
    value: Mutex<T>,
    changed: Condvar,
}

impl<T> Watched<T> {
    fn change<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let outcome = change(&mut lock(&self.value));
        self.changed.notify_all();
        outcome
    }

    fn wait<R>(&self, limit: Duration, mut take: impl FnMut(&mut T) -> Option<R>) -> Option<R> {
        let mut taken = None;
        let is_missing = |value: &mut T| {
            taken = take(value);
            taken.is_none()
        };
        let waited = self.changed.wait_timeout_while(lock(&self.value), limit, is_missing);
        drop(waited.unwrap_or_else(PoisonError::into_inner));
        taken
    }
}

#[derive(Default)]
struct State {
    outcome: Option<anyccl::Result<()>>,
    listeners: Vec<(Completions, u64)>,
}

#[pyclass(frozen, module = "anyccl._native")]
#[derive(Clone)]
pub struct Work {
    state: Arc<Watched<State>>,
    origin: Origin,
    observer: Observer,
}

impl Default for Work {
    fn default() -> Self {
        Self { state: Arc::default(), origin: Origin::here(), observer: Observer::default() }
    }
}

impl Work {
    pub fn observed_by(self, observer: Observer) -> Self {
        Self { observer, ..self }
    }

    pub fn end(&self, outcome: anyccl::Result<()>) {
        self.state.change(|state| {
            state.outcome = Some(outcome);
            state.listeners.drain(..).for_each(|(queue, token)| queue.put(token));
        });
    }

    fn state(&self) -> PyResult<&Watched<State>> {
        match self.origin.is_inherited() {
            true => Err(PyValueError::new_err("this work belongs to the parent process")),
            false => Ok(&self.state),
        }
    }
}

#[pymethods]
impl Work {
    fn is_done(&self) -> PyResult<bool> {
        Ok(lock(&self.state()?.value).outcome.is_some() || self.observer.is_blocked())
    }

    /// Whether a work that is done has an error to raise. Unlike a wait, it lets no held stream go on.
    fn has_failed(&self) -> PyResult<bool> {
        let has_failed = matches!(lock(&self.state()?.value).outcome, Some(Err(_)));
        Ok(has_failed || self.observer.error().is_err())
    }

    /// Says whether the calls have ended within `seconds`, and raises their error.
    fn wait(&self, py: Python<'_>, seconds: Option<f64>) -> PyResult<bool> {
        let limit = seconds.and_then(|it| Duration::try_from_secs_f64(it.max(0.0)).ok());
        let (state, start) = (self.state()?, Instant::now());
        let listening = lock(&state.value).outcome.is_none().then(|| self.observer.listen());
        loop {
            let left = limit.unwrap_or(Duration::MAX).saturating_sub(start.elapsed());
            match py.detach(|| state.wait(left.min(BETWEEN_SIGNALS), |it| it.outcome.clone())) {
                Some(outcome) => {
                    return self.observer.conclude(outcome).map(|()| true).map_err(raise);
                }
                None if left <= BETWEEN_SIGNALS => {
                    drop(listening);
                    return self.observer.error().map(|()| false).map_err(raise);
                }
                None => py.check_signals()?,
            }
        }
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
