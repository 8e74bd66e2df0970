//! Streams: a queue of commands and the thread that runs them in order.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;
use std::thread::Thread;
use std::time::Duration;

use anyccl_hal::{Error, Reduction, Result, Sink, counter_reached};
use anyccl_os::{Backoff, Pause, Worker, spawn};
use smallvec::SmallVec;

use crate::{copy_relaxed, kernels, lock};

/// Few, because streams often outnumber cores.
const SPINS: u32 = 64;
/// Nothing wakes a stream when a counter is stored, so it must look this often.
const LONGEST_SLEEP: Duration = Duration::from_millis(1);

/// One piece of work. Its addresses stay valid until the stream has passed it.
pub enum StreamCommand {
    Copy {
        source: *const u8,
        destination: *mut u8,
        bytes: usize,
    },
    Reduce {
        reduction: Reduction,
        sources: SmallVec<[*const u8; 8]>,
        sinks: SmallVec<[Sink; 2]>,
        count: usize,
    },
    Signal {
        counter: *const AtomicU32,
        value: u32,
    },
    Wait {
        counter: *const AtomicU32,
        value: u32,
    },
    WaitFor(Point),
}

// SAFETY: whoever submits a command keeps its memory valid for the stream.
unsafe impl Send for StreamCommand {}

impl StreamCommand {
    /// Does the command if that takes no time, and says whether it did.
    ///
    /// # Safety
    ///
    /// As for [`Stream::submit`].
    unsafe fn try_at_once(&self) -> bool {
        match *self {
            Self::Copy { .. } | Self::Reduce { .. } => false,
            Self::Signal { counter, value } => {
                // SAFETY: the command's addresses are valid.
                unsafe { &*counter }.store(value, Release);
                true
            }
            Self::Wait { counter, value } => {
                // SAFETY: the command's addresses are valid.
                counter_reached(unsafe { &*counter }.load(Acquire), value)
            }
            Self::WaitFor(ref point) => point.is_reached(),
        }
    }

    /// # Safety
    ///
    /// As for [`Stream::submit`].
    unsafe fn run(&self, aborted: &AtomicBool) {
        // SAFETY: the command's addresses are valid.
        unsafe {
            match self {
                Self::Copy { source, destination, .. } if *source == destination.cast_const() => {}
                // Either side may be in a window.
                Self::Copy { source, destination, bytes } => {
                    copy_relaxed(*destination, *source, *bytes)
                }
                Self::Reduce { reduction, sources, sinks, count } => {
                    kernels().reduce(reduction, sources, sinks, *count);
                }
                Self::WaitFor(point) => point.queue.wait_for(point.commands, Some(aborted)),
                Self::Signal { .. } | Self::Wait { .. } => unreachable!("they are done at once"),
            }
        }
    }
}

/// A place in a stream: after so many commands.
#[derive(Clone)]
pub struct Point {
    queue: Arc<Queue>,
    commands: u64,
}

impl Point {
    pub fn is_reached(&self) -> bool {
        self.queue.has_passed(self.commands)
    }

    pub fn wait(&self) {
        self.queue.wait_for(self.commands, None);
    }
}

/// What a stream shares with its worker and its points.
#[derive(Default)]
struct Queue {
    state: Mutex<State>,
    /// Tells sleepers that `passed` has grown.
    progress: Condvar,
    /// The two counts change only under the lock, and are atomic so that waiters can poll them.
    submitted: AtomicU64,
    passed: AtomicU64,
    aborted: AtomicBool,
    closed: AtomicBool,
}

#[derive(Default)]
struct State {
    commands: VecDeque<StreamCommand>,
    /// The worker has taken a command out, and has yet to pass it.
    is_running: bool,
    /// Notifying is a system call, which is spared when nobody sleeps.
    sleepers: usize,
}

impl Queue {
    fn has_passed(&self, commands: u64) -> bool {
        self.passed.load(Acquire) >= commands
    }

    fn is_idle(&self) -> bool {
        self.has_passed(self.submitted.load(Acquire))
    }

    /// Waits until so many commands have passed, or until `give_up` is set.
    fn wait_for(&self, commands: u64, give_up: Option<&AtomicBool>) {
        let has_given_up = || give_up.is_some_and(|flag| flag.load(Relaxed));
        let mut backoff = Backoff::new(SPINS);
        loop {
            if self.help_pass(commands) || has_given_up() {
                return;
            }
            if backoff.pause() != Pause::Done {
                break;
            }
        }
        // Nothing notifies this queue of `give_up`.
        let patience = if give_up.is_some() { LONGEST_SLEEP } else { Duration::MAX };
        let mut state = lock(&self.state);
        state.sleepers += 1;
        while !(self.has_passed(commands) || has_given_up()) {
            let woken = self.progress.wait_timeout(state, patience);
            (state, _) = woken.unwrap_or_else(PoisonError::into_inner);
        }
        state.sleepers -= 1;
    }

    /// As [`has_passed`](Self::has_passed), for a thread that waits. It does what takes no time itself, since
    /// the worker may be asleep, or waiting for this very core.
    fn help_pass(&self, commands: u64) -> bool {
        if !self.has_passed(commands)
            && let Ok(mut state) = self.state.try_lock()
        {
            self.pass_at_once(&mut state);
        }
        self.has_passed(commands)
    }

    fn pass_at_once(&self, state: &mut State) {
        // After an abort even signals are skipped: they would announce data that is not there.
        // SAFETY: `Stream::submit` was promised that the command's addresses are valid.
        let is_done =
            |it: &StreamCommand| self.aborted.load(Relaxed) || unsafe { it.try_at_once() };
        while !state.is_running && state.commands.front().is_some_and(is_done) {
            state.commands.pop_front();
            self.pass(state);
        }
    }

    fn pass(&self, state: &State) {
        self.passed.fetch_add(1, Release);
        if state.sleepers > 0 {
            self.progress.notify_all();
        }
    }

    /// The worker's life: it ends when the stream is closed and empty.
    fn serve(&self) {
        let mut backoff = Backoff::new(SPINS);
        loop {
            let is_closed = self.closed.load(Acquire);
            let is_idle = self.is_idle();
            if is_idle && is_closed {
                return;
            }
            if !is_idle && self.run_next() {
                backoff.reset();
            } else if let Pause::Sleep(time) = backoff.pause() {
                if is_idle {
                    thread::park();
                    backoff.reset();
                } else {
                    thread::park_timeout(time.min(LONGEST_SLEEP));
                }
            }
        }
    }

    /// Says whether it passed any. A wait for a counter stays in the queue, for whichever thread sees it end.
    fn run_next(&self) -> bool {
        let mut state = lock(&self.state);
        let before = state.commands.len();
        self.pass_at_once(&mut state);
        if matches!(state.commands.front(), Some(StreamCommand::Wait { .. })) {
            return state.commands.len() < before;
        }
        let Some(command) = state.commands.pop_front() else { return before > 0 };
        state.is_running = true;
        drop(state);
        // SAFETY: `Stream::submit` was promised that the command's addresses are valid.
        unsafe { command.run(&self.aborted) };
        let mut state = lock(&self.state);
        state.is_running = false;
        self.pass(&state);
        true
    }
}

/// A queue and its worker. Dropping it lets the worker finish the queue and end.
pub struct Stream {
    queue: Arc<Queue>,
    worker: Thread,
    join_handle: Option<Worker>,
}

impl Stream {
    pub fn start() -> Result<Self> {
        let queue = Arc::<Queue>::default();
        let served = queue.clone();
        let join_handle = spawn("anyccl-stream", move || served.serve())
            .map_err(|error| Error::Driver(format!("cannot start a stream's thread: {error}")))?;
        Ok(Self { queue, worker: join_handle.thread().clone(), join_handle: Some(join_handle) })
    }

    /// # Safety
    ///
    /// The command's addresses are valid, and free of conflicting access, until the stream passes it.
    pub unsafe fn submit(&self, command: StreamCommand) {
        let mut state = lock(&self.queue.state);
        // Idleness is read first, so that a wait which an abort has released is seen as aborted.
        let is_idle = self.queue.is_idle();
        // SAFETY: the caller vouches for the command, and no earlier one is left to run.
        if self.queue.aborted.load(Relaxed) || (is_idle && unsafe { command.try_at_once() }) {
            return;
        }
        state.commands.push_back(command);
        self.queue.submitted.fetch_add(1, Release);
        drop(state);
        self.worker.unpark();
    }

    /// The point after the commands submitted so far, unless all have passed.
    pub fn end(&self) -> Option<Point> {
        let commands = self.queue.submitted.load(Acquire);
        (!self.queue.has_passed(commands)).then(|| Point { queue: self.queue.clone(), commands })
    }

    pub fn query(&self) -> Result<bool> {
        let is_idle = self.queue.help_pass(self.queue.submitted.load(Acquire));
        self.status().map(|()| is_idle)
    }

    pub fn synchronize(&self) -> Result<()> {
        self.queue.wait_for(self.queue.submitted.load(Acquire), None);
        self.status()
    }

    pub fn abort(&self) {
        self.queue.aborted.store(true, Relaxed);
        self.worker.unpark();
    }

    fn status(&self) -> Result<()> {
        if self.queue.aborted.load(Relaxed) { Err(Error::Aborted) } else { Ok(()) }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.queue.closed.store(true, Release);
        self.worker.unpark();
        // A busy worker may wait for ever, so it is left to end by itself.
        if let Some(join_handle) = self.join_handle.take().filter(|_| self.queue.is_idle()) {
            join_handle.join();
        }
    }
}
