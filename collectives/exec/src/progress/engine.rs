//! The batches that their callers have left to run.
//!
//! A thread that waits for one of them polls them all for as long as they move, which spares it the
//! wake-ups. The rest of the time the engine's own thread does.

use std::cell::Cell;
use std::collections::VecDeque;
use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock, TryLockError};
use std::task::Poll;
use std::time::{Duration, Instant};

use anyccl_os::{Worker, lock, numa, spawn_on};
use anyccl_transport::{Doorbell, Watch};

use super::{Batch, OnEnd};
use crate::{Error, RankContext, Result, Spin, drive};

/// After [lazy](Urgency::Lazy) work the thread looks this often and this many times, and needs no
/// wake-up for more.
const TICK: Duration = Duration::from_micros(500);
const TICKS: u32 = 100;
/// Only an armed round notices a dead peer, or gives a wait its deadline. Threads that take turns at
/// polling may never come to one, so there is one at least this often.
const PATROL_PERIOD: Duration = Duration::from_millis(20);

thread_local! {
    /// Whether this thread is polling an engine, and so may be in a callback under its lock.
    static IS_POLLING: Cell<bool> = const { Cell::new(false) };
}

/// What a batch asks of the engine's thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgency {
    /// To start at once.
    Prompt,
    /// Only to start soon, since its caller is likely to wait for it first, or nothing waits for it.
    Lazy,
    /// As for `Prompt`, but it has no calls of its own, and does not hold up a close. It may run the
    /// program's callbacks, so only the engine's thread polls it.
    Background,
}

struct Work {
    batch: Batch,
    on_end: Option<OnEnd>,
    has_calls: bool,
}

/// What the threads that poll a communicator's batches share.
pub struct Engine {
    inbox: Mutex<Inbox>,
    /// Spares a busy poller the lock while the inbox has nothing new.
    has_news: AtomicBool,
    lines: Mutex<Lines>,
    /// The batches of calls that have not ended.
    unfinished: AtomicUsize,
    /// The program's threads that are polling. It changes only under the inbox's lock.
    helpers: AtomicUsize,
    doorbell: Doorbell,
}

#[derive(Default)]
struct Lines {
    /// Batches of which only the first in each line can move, so that a long queue costs nothing to poll.
    all: Vec<(Option<usize>, VecDeque<Work>)>,
    last_patrol: Option<Instant>,
}

#[derive(Default)]
struct Inbox {
    work: Vec<Work>,
    may_be_asleep: bool,
    is_ticking: bool,
    ticks_left: u32,
    is_closed: bool,
}

/// An engine and its thread, which start with the first call that needs them.
#[derive(Default)]
pub struct Progress {
    engine: OnceLock<Arc<Engine>>,
    thread: Mutex<Option<Worker>>,
    node: Option<u32>,
}

impl Progress {
    /// One whose thread keeps to the NUMA node of its rank's device, in a process that may have several.
    pub fn on_node(node: Option<u32>) -> Self {
        Self { engine: OnceLock::new(), thread: Mutex::default(), node }
    }

    /// Starts the engine if need be.
    #[inline]
    pub fn engine(&self) -> Result<&Arc<Engine>> {
        self.engine.get().map_or_else(|| self.start(), Ok)
    }

    /// The engine, if a call has needed it.
    pub fn started(&self) -> Option<&Arc<Engine>> {
        self.engine.get()
    }

    #[cold]
    fn start(&self) -> Result<&Arc<Engine>> {
        let mut thread = lock(&self.thread);
        if let Some(engine) = self.engine.get() {
            return Ok(engine);
        }
        let problem = |error| Error::System(format!("cannot start the progress thread: {error}"));
        let engine = Arc::new(Engine::new().map_err(problem)?);
        let theirs = engine.clone();
        let node = self.node.or_else(numa::of_process);
        *thread = Some(spawn_on(node, "anyccl-progress", move || theirs.run()).map_err(problem)?);
        Ok(self.engine.get_or_init(|| engine))
    }

    /// Ends the tasks of a rank's calls that the device has run by itself, for a caller that needs them gone.
    pub fn catch_up(&self, context: &RankContext) {
        let is_done = || !context.launches.iter().any(|it| it.has_unretired_call());
        self.engine.get().inspect(|engine| engine.help_until(Spin::Never, is_done));
    }

    /// Has the thread end when its work has. Unless that may take long, it also waits, lest the process
    /// exit while the thread gives things back to a driver.
    pub fn close(&self, launches_may_run: bool) {
        let Some((thread, engine)) = lock(&self.thread).take().zip(self.engine.get()) else {
            return;
        };
        engine.post(|inbox| inbox.is_closed = true, Urgency::Prompt);
        // A helper may be this very thread, in a callback.
        if !launches_may_run && !engine.has_calls() && engine.helpers.load(Relaxed) == 0 {
            thread.join();
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.close(false);
    }
}

impl Engine {
    fn new() -> io::Result<Self> {
        let (inbox, has_news, lines, unfinished, helpers) = Default::default();
        Ok(Self { inbox, has_news, lines, unfinished, helpers, doorbell: Doorbell::new()? })
    }

    /// Whether any call that was left here has yet to end.
    #[inline]
    pub fn has_calls(&self) -> bool {
        self.unfinished.load(Relaxed) > 0
    }

    /// Whether this thread is polling any engine, as it is in a callback.
    pub fn is_polled_by_this_thread() -> bool {
        IS_POLLING.get()
    }

    /// Takes a batch, which will be polled to its end.
    pub fn start(&self, batch: Batch, on_end: Option<OnEnd>, urgency: Urgency) {
        let has_calls = urgency != Urgency::Background;
        self.unfinished.fetch_add(has_calls.into(), Relaxed);
        self.post(|inbox| inbox.work.push(Work { batch, on_end, has_calls }), urgency);
    }

    /// Says that a task which may be asleep has something new to look at.
    pub fn notify(&self, urgency: Urgency) {
        self.post(|_| (), urgency);
    }

    fn post(&self, change: impl FnOnce(&mut Inbox), urgency: Urgency) {
        let mut inbox = lock(&self.inbox);
        change(&mut inbox);
        self.has_news.store(true, Relaxed);
        if urgency == Urgency::Lazy {
            inbox.ticks_left = TICKS;
        }
        let is_soon_enough = urgency == Urgency::Lazy && inbox.is_ticking;
        let must_ring = !is_soon_enough && std::mem::take(&mut inbox.may_be_asleep);
        drop(inbox);
        if must_ring {
            self.doorbell.ring();
        }
    }

    /// Polls the batches on this thread until `is_done`. It gives up when they stand still, when they
    /// need the engine's thread, and after many rounds. The caller must then wait in some other way.
    pub fn help_until(&self, spin: Spin, mut is_done: impl FnMut() -> bool) {
        if !self.has_calls() || IS_POLLING.get() || is_done() {
            return;
        }
        let inbox = lock(&self.inbox);
        self.helpers.fetch_add(1, Relaxed);
        drop(inbox);
        let _leaving = Helper(self);
        drive(spin, None, |watch| {
            let goes_on = !watch.is_armed() && self.poll(watch, false) && !is_done();
            if goes_on { Poll::Pending } else { Poll::Ready(()) }
        });
    }

    /// Says whether this thread has more to poll.
    fn poll(&self, watch: &mut Watch, is_own_thread: bool) -> bool {
        let mut lines = lock(&self.lines);
        let _polling = Polling::begin();
        let (Lines { all, last_patrol }, now) = (&mut *lines, Instant::now());
        if watch.is_armed() {
            *last_patrol = Some(now);
        } else if now - *last_patrol.get_or_insert(now) >= PATROL_PERIOD {
            let mut patrol = Watch::default();
            patrol.arm();
            if self.poll_lines(all, &mut patrol, is_own_thread) {
                *last_patrol = Some(now);
            }
            patrol.sleep(Duration::ZERO, None);
        }
        let has_more = self.poll_lines(all, watch, is_own_thread);
        last_patrol.take_if(|_| all.is_empty());
        has_more
    }

    fn poll_lines(
        &self,
        lines: &mut Vec<(Option<usize>, VecDeque<Work>)>,
        watch: &mut Watch,
        is_own_thread: bool,
    ) -> bool {
        if self.has_news.load(Relaxed) {
            let mut inbox = lock(&self.inbox);
            self.has_news.store(false, Relaxed);
            for work in inbox.work.drain(..) {
                let line = work.batch.line();
                match lines.iter_mut().find(|(known, _)| line.is_some() && *known == line) {
                    Some((_, works)) => works.push_back(work),
                    None => lines.push((line, VecDeque::from([work]))),
                }
                watch.note_progress();
            }
        }
        let mut may_go_on = true;
        lines.retain_mut(|(_, line)| {
            while let Some(Work { batch, on_end, has_calls }) = line.front_mut() {
                may_go_on &= is_own_thread
                    || *has_calls && on_end.as_ref().is_none_or(|it| !it.needs_library_thread);
                if !may_go_on || batch.poll(watch).is_pending() {
                    break;
                }
                watch.note_progress();
                // First, so that whoever sees the end and drops the communicator joins the thread.
                self.unfinished.fetch_sub((*has_calls).into(), Relaxed);
                let outcome = batch.release();
                if let Some(on_end) = line.pop_front().and_then(|work| work.on_end) {
                    on_end.run(outcome);
                }
            }
            !line.is_empty()
        });
        may_go_on && !lines.is_empty()
    }

    fn run(&self) {
        loop {
            // It shares its cores with the caller.
            drive(Spin::Never, Some(&self.doorbell), |watch| {
                if self.helpers.load(Relaxed) > 0 {
                    return Poll::Ready(());
                }
                let mut is_idle_for_good = false;
                if watch.is_armed() || self.has_news.load(Relaxed) {
                    let mut inbox = lock(&self.inbox);
                    (inbox.may_be_asleep, inbox.is_ticking) = (watch.is_armed(), false);
                    is_idle_for_good = watch.is_armed() || inbox.is_closed || inbox.ticks_left > 0;
                }
                let is_idle = !self.poll(watch, true);
                if watch.is_on_timer() {
                    lock(&self.inbox).is_ticking = true;
                }
                if is_idle && is_idle_for_good { Poll::Ready(()) } else { Poll::Pending }
            });
            if !self.sleep() {
                return;
            }
        }
    }

    /// Sleeps while the thread is not needed, and says whether it may ever be again.
    fn sleep(&self) -> bool {
        loop {
            // While a helper is at work, the lines are its own.
            let lines = self.lines.try_lock().or_else(|error| match error {
                TryLockError::Poisoned(poisoned) => Ok(poisoned.into_inner()),
                TryLockError::WouldBlock => Err(()),
            });
            let mut inbox = lock(&self.inbox);
            if self.helpers.load(Relaxed) == 0 {
                if !(inbox.work.is_empty() && lines.as_ref().is_ok_and(|it| it.all.is_empty())) {
                    return true;
                }
                if inbox.is_closed {
                    return false;
                }
            }
            inbox.ticks_left = inbox.ticks_left.saturating_sub(1);
            (inbox.may_be_asleep, inbox.is_ticking) = (true, inbox.ticks_left > 0);
            let limit = inbox.is_ticking.then_some(TICK);
            drop((inbox, lines));
            self.doorbell.wait(limit);
        }
    }
}

struct Polling;

impl Polling {
    fn begin() -> Self {
        IS_POLLING.set(true);
        Self
    }
}

impl Drop for Polling {
    fn drop(&mut self) {
        IS_POLLING.set(false);
    }
}

/// Hands what is left back to the engine's thread, even in a panic.
struct Helper<'a>(&'a Engine);

impl Drop for Helper<'_> {
    fn drop(&mut self) {
        let Self(engine) = *self;
        let lines = lock(&engine.lines);
        let mut inbox = lock(&engine.inbox);
        engine.helpers.fetch_sub(1, Relaxed);
        let is_needed = !(lines.all.is_empty() && inbox.work.is_empty()) || inbox.is_closed;
        if is_needed && std::mem::take(&mut inbox.may_be_asleep) {
            drop((inbox, lines));
            engine.doorbell.ring();
        }
    }
}
