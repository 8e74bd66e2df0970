//! What is outstanding on one stream.

use std::collections::VecDeque;
use std::mem;
use std::sync::{Arc, Mutex};

use anyccl_hal::{Error, counter_reached};

use super::count::{Count, comparisons};
use super::health::HealthCheck;
use super::list::List;
use super::work::Work;
use crate::event::SharedEvent;
use crate::pool::Pooled;

/// Things to keep until a stream has passed the commands that name them.
pub type Kept = Vec<Box<dyn Send>>;

/// Commands that end in a barrier, which signals `done`.
struct Submission {
    done: SharedEvent,
    /// Its place among the submissions of all streams.
    order: u64,
    _kept: Kept,
}

/// An event that a stream waits for, to be signalled when the count is reached.
pub struct Gate {
    pub event: SharedEvent,
    pub count: Count,
}

/// Work that is behind a wait which the device must not see.
struct Deferred {
    /// `None` while it is being appended.
    work: Option<Work>,
    done: SharedEvent,
}

#[derive(Default)]
pub struct StreamState {
    /// `None` for an application's list.
    pub list: Option<Pooled<List>>,
    /// How many times it has been created or borrowed, and not destroyed.
    pub handles: usize,
    /// Held to append to the list, which may block. It has what the next submission must keep.
    pub appending: Arc<Mutex<Kept>>,
    pub failure: Option<Error>,
    /// Whether its device has a watchdog, so that its waits stay on the host.
    pub defers: bool,
    /// Whether the application has been given the backend's list.
    pub is_lent: bool,
    /// Whether the application may destroy its list as soon as the work ends. Intel's driver touches
    /// a list when one of its events is first seen signalled, so that must happen soon.
    is_returned: bool,
    is_lost: bool,
    is_aborted: bool,
    submissions: VecDeque<Submission>,
    /// Those that are still closed.
    gates: VecDeque<Gate>,
    /// Those that the device makes on memory. Each is over when a submission of a later order is done.
    waits: VecDeque<(u64, Count)>,
    backlog: VecDeque<Deferred>,
    /// Each is due when the submission of that order is done.
    stores: VecDeque<(u64, Count)>,
    /// Whether the last query of the oldest submission failed.
    unanswered: bool,
    health: Option<HealthCheck>,
}

impl StreamState {
    /// Counts a new handle. The first starts afresh, behind any work that earlier ones left.
    pub fn open(&mut self, list: Option<Pooled<List>>, health: HealthCheck) {
        let is_stuck = self.is_held() || (self.is_lost && !self.is_idle());
        if self.handles == 0 && !is_stuck {
            (self.failure, self.is_lost, self.is_aborted) = (None, false, false);
        }
        self.health = Some(health.following(self.health.take()));
        self.is_lent &= list.is_none();
        self.list = list.or(self.list.take());
        self.handles += 1;
        self.is_returned = false;
    }

    /// Counts a handle that has been destroyed.
    pub fn close(&mut self) {
        self.handles -= 1;
        self.is_returned = self.list.is_none();
    }

    pub fn push(&mut self, done: SharedEvent, order: u64, kept: Kept, store: Option<Count>) {
        if self.is_deferring(&done) {
            self.backlog.pop_front();
        }
        self.submissions.push_back(Submission { done, order, _kept: kept });
        self.stores.extend(store.filter(|_| self.failure.is_none()).map(|count| (order, count)));
    }

    /// Whether the device can take `work` without waiting for long.
    fn is_ready(&self, work: &Work) -> bool {
        match work {
            Work::Wait(count, _) => self.is_aborted || count.is_reached(),
            // If the event cannot be asked, the driver will refuse the wait too.
            Work::WaitEvent(event) => event.is_signalled().unwrap_or(true),
            _ => true,
        }
    }

    /// Gives `work` back if it may be appended now, and else keeps it for [later](Self::undefer).
    pub fn defer(&mut self, work: Work, done: &SharedEvent) -> Option<Work> {
        if !self.defers || (self.backlog.is_empty() && self.is_ready(&work)) {
            return Some(work);
        }
        self.backlog.push_back(Deferred { work: Some(work), done: done.clone() });
        None
    }

    /// The oldest deferred work, if its time has come. It counts as deferred until it is pushed.
    pub fn undefer(&mut self) -> Option<(Work, SharedEvent)> {
        self.is_ready(self.backlog.front()?.work.as_ref()?).then_some(())?;
        let Deferred { work, done } = self.backlog.front_mut()?;
        Some(match work.take()? {
            wait @ Work::WaitEvent(_) => (wait, done.clone()),
            Work::Wait(..) => (Work::Mark, done.clone()),
            _ if self.failure.is_some() => (Work::Mark, done.clone()),
            work => (work, done.clone()),
        })
    }

    /// Whether the work with this event is deferred. It may have run all the same, if it is being appended.
    pub fn is_deferring(&self, done: &SharedEvent) -> bool {
        self.backlog.front().is_some_and(|deferred| Arc::ptr_eq(&deferred.done, done))
    }

    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// Whether the application may append to the list.
    pub fn is_shared(&self) -> bool {
        self.is_lent || self.list.is_none()
    }

    /// Notes a wait that the device is to make, and gives its comparisons. `None` if it cannot.
    pub fn push_wait(&mut self, count: Count, order: u64) -> Option<Vec<(u32, u32)>> {
        let now = count.load();
        let earlier = self.waits.iter().rev().find(|(_, it)| it.address() == count.address());
        // The device comes to this wait only when that one is over.
        let is_between = |&it: &u32| counter_reached(it, now) && !counter_reached(it, count.value);
        let known = earlier.map(|(_, it)| it.value).filter(is_between).unwrap_or(now);
        let comparisons = comparisons(known, count.value)?;
        self.waits.extend((!comparisons.is_empty()).then_some((order, count)));
        Some(comparisons)
    }

    /// Takes back the last wait, of which nothing could be appended.
    pub fn withdraw_wait(&mut self) {
        self.waits.pop_back();
    }

    pub fn push_gate(&mut self, gate: Gate) {
        self.gates.push_back(gate);
        self.open_gates();
    }

    /// Takes back the gate of a wait that could not be appended, unless it has opened.
    pub fn withdraw_gate(&mut self, event: &SharedEvent) {
        self.gates.retain(|gate| !Arc::ptr_eq(&gate.event, event));
    }

    /// It stores nothing more, for what follows may be garbage. Its gates still keep to their
    /// counters: work that ran early could overwrite what a peer has yet to read.
    pub fn fail(&mut self, error: Error) {
        self.failure.get_or_insert(error);
        self.stores.clear();
    }

    /// A failure after which its work may never end.
    pub fn lose(&mut self, error: Error) {
        self.fail(error);
        self.is_lost = true;
        let dropped = |it: Deferred| Submission { done: it.done, order: 0, _kept: Kept::new() };
        self.submissions.extend(self.backlog.drain(..).map(dropped));
    }

    /// Why this stream may never reach `mark`, if that is one of its submissions.
    pub fn loss_before(&self, mark: &SharedEvent) -> Option<Error> {
        let is_ahead =
            || self.submissions.iter().any(|submission| Arc::ptr_eq(&submission.done, mark));
        self.failure.as_ref().filter(|_| self.is_lost && is_ahead()).cloned()
    }

    /// As a failure, but from now on its gates open at once.
    pub fn abort(&mut self) {
        self.fail(Error::Aborted);
        self.is_aborted = true;
        if self.is_lost {
            // Nothing will say when it has passed these, so this is the last use of their counters.
            self.waits.drain(..).for_each(|(_, count)| count.store());
        }
        self.open_gates();
    }

    pub fn is_idle(&self) -> bool {
        self.submissions.is_empty() && self.backlog.is_empty()
    }

    pub fn is_held(&self) -> bool {
        let is_deferring = |work: &Work| !self.is_ready(work);
        !self.gates.is_empty()
            || (!self.is_aborted && self.waits.iter().any(|(_, count)| !count.is_reached()))
            || self.backlog.iter().filter_map(|it| it.work.as_ref()).any(is_deferring)
    }

    pub fn needs_relay(&self) -> bool {
        let is_releasing = self.is_aborted && !self.waits.is_empty();
        let is_retiring = self.is_returned && !self.is_lost && !self.is_idle();
        !self.gates.is_empty()
            || !self.stores.is_empty()
            || self.has_backlog()
            || is_releasing
            || is_retiring
    }

    /// Forgets the submissions that have run, adds their stores to `due`, and says whether there
    /// were any such.
    pub fn retire(&mut self, due: &mut Vec<(u64, Count)>) -> bool {
        let before = self.submissions.len();
        while let Some(submission) = self.submissions.front() {
            let (order, answer) = (submission.order, submission.done.is_signalled());
            let is_over = match answer {
                Ok(is_signalled) => is_signalled,
                Err(failure) => {
                    self.fail(failure.into());
                    // Twice running means that the device is lost, and runs nothing.
                    self.unanswered
                }
            };
            self.unanswered = answer.is_err();
            if !is_over {
                break;
            }
            self.submissions.pop_front();
            self.waits.drain(..self.waits.partition_point(|&(at, _)| at < order));
            if self.stores.front().is_some_and(|&(at, _)| at == order) {
                due.extend(self.stores.pop_front());
            }
        }
        if self.is_idle() && mem::take(&mut self.unanswered) {
            // A lost device may refuse to open them.
            self.gates.clear();
        }
        let has_retired = self.submissions.len() < before;
        // The submissions stay: other engines may run on, and must not signal a reused event.
        if !self.is_idle()
            && let Some(Err(failure)) = self.health.as_mut().map(HealthCheck::check)
        {
            self.lose(failure.into());
        }
        has_retired
    }

    /// Opens gates in order, perhaps before the stream has come to them. Says whether any opened.
    pub fn open_gates(&mut self) -> bool {
        // Only its counter ends a wait on memory, and two waits may want different values there.
        if let Some((_, count)) =
            self.waits.front().filter(|it| self.is_aborted && !it.1.is_reached())
        {
            count.store();
        }
        let before = self.gates.len();
        while let Some(gate) = self.gates.front() {
            if !self.is_aborted && !gate.count.is_reached() {
                break;
            }
            if let Err(failure) = gate.event.signal() {
                self.lose(failure.into());
                break;
            }
            self.gates.pop_front();
        }
        self.gates.len() < before
    }
}
