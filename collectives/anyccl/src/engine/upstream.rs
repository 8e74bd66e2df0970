//! Passing a failed call's error on through events, on the CPU.
//!
//! A CPU's stream goes on behind a failed call. So an event, and a stream that has waited for one,
//! remembers which calls it stands behind. A wait for it gives their error if the program has yet to
//! learn of that.

use std::sync::{Arc, Mutex, Weak};

use anyccl_hal::counter_reached;

use super::gate::Counters;
use super::hold::Acknowledgement;
use crate::{Error, Result, lock};

/// One stream's failed calls, each with the number of its gate.
#[derive(Debug, Default)]
pub struct Failures(Mutex<Vec<(u32, Error, Arc<Acknowledgement>)>>);

impl Failures {
    pub fn note(&self, gate: u32, error: &Error, acknowledgement: &Arc<Acknowledgement>) {
        let mut all = lock(&self.0);
        all.retain(|(.., acknowledgement)| !acknowledgement.is_given());
        if all.iter().all(|(_, known, _)| known != error) {
            all.push((gate, error.clone(), acknowledgement.clone()));
        }
    }

    pub fn clear(&self) {
        lock(&self.0).clear();
    }

    fn report_up_to(&self, last_gate: u32) -> Result<()> {
        for (gate, error, acknowledgement) in lock(&self.0).iter() {
            if counter_reached(last_gate, *gate) && !acknowledgement.is_given() {
                acknowledgement.give();
                return Err(error.clone());
            }
        }
        Ok(())
    }
}

/// A stream's calls as far as a gate.
#[derive(Clone, Debug)]
struct Calls {
    stream: Weak<Counters>,
    failures: Arc<Failures>,
    last_gate: u32,
}

/// The calls that something stands behind, with one entry for each stream.
#[derive(Clone, Debug, Default)]
pub struct Upstream(Vec<Calls>);

impl Upstream {
    pub fn add_stream(&mut self, stream: &Arc<Counters>, last_gate: u32) {
        let failures = stream.failures.clone();
        self.add(Calls { stream: Arc::downgrade(stream), failures, last_gate });
    }

    pub fn add_all(&mut self, other: Self) {
        // A stream's counters outlive its calls, so one that is gone will note nothing more.
        self.0.retain(|it| it.stream.strong_count() > 0 || !lock(&it.failures.0).is_empty());
        other.0.into_iter().for_each(|calls| self.add(calls));
    }

    fn add(&mut self, calls: Calls) {
        match self.0.iter_mut().find(|known| known.stream.ptr_eq(&calls.stream)) {
            Some(known) if counter_reached(known.last_gate, calls.last_gate) => {}
            Some(known) => *known = calls,
            None => self.0.push(calls),
        }
    }

    /// Gives the error of a call that has failed without the program's knowledge.
    pub fn report(&self) -> Result<()> {
        self.0.iter().try_for_each(|calls| calls.failures.report_up_to(calls.last_gate))
    }
}
