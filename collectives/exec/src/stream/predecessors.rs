//! Passing a call's failure on to what is queued behind it.
//!
//! A later call may send the failed one's output to its peers, who would take that for a result. So
//! its communicator fails too, before the stream goes on, unless the program knew of the failure when
//! it made the call. A wait for an event gives the error likewise.

use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use anyccl_control::{Failure, FailureKind};
use anyccl_hal::Device;
use anyccl_os::{SparseMutex, lock, lock_global};

use super::Acknowledgement;
use crate::{Error, RankContext, Result};

/// Each of the vendor's streams has one list, however many wrappers it has.
static LISTS: Mutex<Vec<(StreamKey, Arc<Predecessors>)>> = Mutex::new(Vec::new());

type StreamKey = ([u8; 16], usize);

/// One communicator's calls in a group on a stream. Whoever runs them keeps it until they have ended.
#[derive(Debug)]
pub struct Predecessor(Arc<Calls>);

#[derive(Debug)]
struct Calls {
    /// Their communicator's, which also tells it from others.
    acknowledgement: Arc<Acknowledgement>,
    /// The address of their stream's list.
    stream: usize,
    /// The graph that they are captured into, or 0.
    capture: u64,
    made: Instant,
    state: Mutex<State>,
}

#[derive(Debug)]
enum State {
    /// With the communicators that have calls behind them.
    Unfinished(Vec<Weak<RankContext>>),
    Failed(Box<Failed>),
    /// They have ended well, or a wait has given their error.
    Settled,
}

#[derive(Debug)]
struct Failed {
    error: Error,
    cause: Failure,
    acknowledgement: Arc<Acknowledgement>,
}

impl Predecessor {
    /// Puts a call of `context` behind those on `stream`. An error if one of those has failed.
    #[inline]
    pub fn follow(context: &Arc<RankContext>, stream: &Predecessors, capture: u64) -> Result<()> {
        let Some(mut earlier) = stream.0.lock_if_filled() else { return Ok(()) };
        earlier.retain(|calls| calls.matters());
        let mut earlier = earlier.iter().filter(|calls| calls.capture == capture);
        earlier.try_for_each(|calls| calls.add_successor(context))
    }

    /// Takes in a call of `context` that has [followed](Self::follow) those before it.
    pub fn new(context: &Arc<RankContext>, stream: &Predecessors, capture: u64) -> Self {
        let calls = Arc::new(Calls {
            acknowledgement: context.acknowledgement.clone(),
            stream: std::ptr::from_ref(stream).addr(),
            capture,
            made: Instant::now(),
            state: Mutex::new(State::Unfinished(Vec::new())),
        });
        add(&mut stream.0.lock(), calls.clone());
        Self(calls)
    }

    pub(crate) fn is_of(&self, context: &RankContext) -> bool {
        Arc::ptr_eq(&self.0.acknowledgement, &context.acknowledgement)
    }

    /// Fails the communicators behind it. The stream must not go on until this has returned.
    #[cold]
    pub(crate) fn fail(
        &self,
        context: &RankContext,
        error: &Error,
        acknowledgement: &Arc<Acknowledgement>,
    ) {
        let mut state = lock(&self.0.state);
        let State::Unfinished(successors) = &*state else { return };
        // A window's call can fail by itself.
        let own = || FailureKind::System.because(format!("a call on a stream failed: {error}"));
        let cause = context.endpoint.cause().unwrap_or_else(own);
        let successors = Vec::from_iter(successors.iter().filter_map(Weak::upgrade));
        // All tell their peers at once, and only then is each waited for.
        successors.iter().for_each(|successor| successor.inherit(&cause));
        successors.iter().for_each(|successor| drop(successor.status_between_calls()));
        let (error, acknowledgement) = (error.clone(), acknowledgement.clone());
        *state = State::Failed(Box::new(Failed { error, cause, acknowledgement }));
    }
}

impl Drop for Predecessor {
    fn drop(&mut self) {
        let mut state = lock(&self.0.state);
        if let State::Unfinished(_) = *state {
            *state = State::Settled;
        }
    }
}

impl Calls {
    fn add_successor(&self, successor: &Arc<RankContext>) -> Result<()> {
        let mut state = lock(&self.state);
        match &mut *state {
            State::Unfinished(successors) => {
                let is_told = self.acknowledgement.is_given();
                let successor = Arc::downgrade(successor);
                if !is_told && !successors.iter().any(|known| known.ptr_eq(&successor)) {
                    successors.push(successor);
                }
                Ok(())
            }
            State::Failed(failed) if !failed.acknowledgement.is_given() => {
                successor.inherit(&failed.cause);
                // The refusal tells the program.
                failed.acknowledgement.give();
                drop(state);
                successor.status_for_program()
            }
            _ => Ok(()),
        }
    }

    fn matters(&self) -> bool {
        match &*lock(&self.state) {
            State::Unfinished(_) => true,
            State::Failed(failed) => !failed.acknowledgement.is_given(),
            State::Settled => false,
        }
    }
}

/// The calls that a stream or an event stands behind, for as long as their failure would matter.
#[derive(Debug, Default)]
pub struct Predecessors(SparseMutex<Vec<Arc<Calls>>>);

impl Predecessors {
    /// The list of one of the vendor's streams. One that `is_new` may have a destroyed one's address.
    pub(crate) fn of_stream(device: &dyn Device, native: usize, is_new: bool) -> Arc<Self> {
        let (key, mut lists) = ((device.info().uuid, native), lock_global(&LISTS));
        // A list that is locked is in use, or else is a parent process's.
        let is_spent = |list: &Arc<Self>| {
            let is_idle = |calls: &Arc<Calls>| Arc::strong_count(calls) == 1 && !calls.matters();
            Arc::strong_count(list) == 1
                && list.0.try_lock().is_some_and(|it| it.iter().all(is_idle))
        };
        lists.retain(|(known, list)| !(is_spent(list) || is_new && *known == key));
        if let Some((_, list)) = lists.iter().find(|(known, _)| *known == key) {
            return list.clone();
        }
        let list = Arc::default();
        lists.push((key, Arc::clone(&list)));
        list
    }

    /// Takes in that it now stands behind those too.
    pub fn add_all(&self, other: &Self) {
        other.0.get().into_iter().for_each(|calls| add(&mut self.0.lock(), calls));
    }

    /// Takes in that it now stands behind only those.
    #[inline]
    pub fn replace(&self, other: &Self) {
        self.0.set(other.0.get());
    }

    /// Gives the error of a call that has failed without the program's knowledge.
    #[inline]
    pub fn report(&self) -> Result<()> {
        self.0.lock_if_filled().map_or(Ok(()), |mut list| report(&mut list))
    }

    /// As [`report`](Self::report), after `outcome`. An error stands for all the failures so far.
    #[inline]
    pub fn conclude<T>(&self, outcome: impl FnOnce() -> Result<T>) -> Result<T> {
        let Some(mut list) = self.0.lock_if_filled() else { return outcome() };
        let outcome = outcome().and_then(|value| report(&mut list).map(|()| value));
        outcome.inspect_err(|_| settle_failures(&list))
    }
}

/// A communicator's calls fail if its earlier ones on that stream do, and so stand for those.
fn add(list: &mut Vec<Arc<Calls>>, calls: Arc<Calls>) {
    let series = |it: &Calls| (Arc::as_ptr(&it.acknowledgement), it.stream, it.capture == 0);
    list.retain(|known| known.matters());
    match list.iter_mut().find(|known| series(known) == series(&calls)) {
        Some(known) if known.made > calls.made => {}
        Some(known) => *known = calls,
        None => list.push(calls),
    }
}

fn queued(list: &[Arc<Calls>]) -> impl Iterator<Item = &Arc<Calls>> {
    list.iter().filter(|calls| calls.capture == 0)
}

fn report(list: &mut Vec<Arc<Calls>>) -> Result<()> {
    list.retain(|known| known.matters());
    queued(list).try_for_each(|calls| match &*lock(&calls.state) {
        State::Failed(failed) if !failed.acknowledgement.is_given() => {
            failed.acknowledgement.give();
            Err(failed.error.clone())
        }
        _ => Ok(()),
    })
}

fn settle_failures(list: &[Arc<Calls>]) {
    for mut state in queued(list).map(|calls| lock(&calls.state)) {
        if let State::Failed(_) = *state {
            *state = State::Settled;
        }
    }
}
