//! Appending work to lists.
//!
//! A list may run its commands in any order, and the application may append to it between our
//! calls. So every command of ours has a barrier on either side, and the second signals an event. A
//! call's rounds are one such command: within it, only a launch needs a barrier.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::thread::Thread;
use std::{mem, ptr};

use anyccl_hal::{Result, StreamHandle};
use anyccl_os::lock;
use level_zero_sys::{ZEX_WAIT_ON_MEMORY_FLAG_EQUAL, ze_command_list_handle_t};

use super::count::Count;
use super::list::{List, barrier, stall};
use super::state::{Gate, Kept, StreamState};
use super::states::StreamTable;
use super::work::{Step, Work};
use crate::call::Outcome;
use crate::context::Context;
use crate::event::{Events, SharedEvent};
use crate::intel::MemoryCommands;
use crate::pool::Pool;
use crate::table::Table;

/// The streams of a context, and what they borrow from. It is destroyed in this order.
pub struct Submitter {
    states: Mutex<StreamTable>,
    pub lists: Pool<List>,
    events: Events,
    pub tables: Pool<Table>,
    pub context: Arc<Context>,
    pub relay: OnceLock<Thread>,
}

fn list_of(stream: StreamHandle) -> ze_command_list_handle_t {
    ze_command_list_handle_t(ptr::with_exposed_provenance_mut(stream.0))
}

impl Submitter {
    pub fn new(context: &Arc<Context>) -> Self {
        let (states, lists, tables, relay) = Default::default();
        let events = Events::new(context.driver.api, context.handle);
        Self { states, lists, events, tables, context: context.clone(), relay }
    }

    pub fn states(&self) -> MutexGuard<'_, StreamTable> {
        lock(&self.states)
    }

    pub fn wake_relay(&self) {
        self.relay.get().inspect(|thread| thread.unpark());
    }

    fn take_event(&self) -> Result<SharedEvent> {
        Ok(self.events.take(|| _ = self.states().relay())?)
    }

    /// Appends `work`, or defers it. Returns the event that is signalled when the stream has passed it.
    pub fn submit(&self, stream: StreamHandle, work: Work) -> Result<SharedEvent> {
        let (appending, defers) = match (self.states().get(stream)?, &work) {
            (StreamState { appending, defers, failure: None, .. }, _)
            | (StreamState { appending, defers, .. }, Work::Mark) => (appending.clone(), *defers),
            (StreamState { failure: Some(failure), .. }, _) => return Err(failure.clone()),
        };
        let done = self.take_event()?;
        let mut kept = lock(&appending);
        let work = match defers {
            true => self.update(stream, |state, _| state.defer(work, &done)).flatten(),
            false => Some(work),
        };
        match work {
            Some(Work::Wait(..)) if defers => self.append(stream, Work::Mark, &done, &mut kept),
            Some(work) => self.append(stream, work, &done, &mut kept),
            None => Ok(()),
        }?;
        Ok(done)
    }

    /// Appends the deferred work whose time has come.
    pub fn append_deferred(&self) {
        let states = self.states();
        let behind = states.all.iter().filter(|(_, state)| state.has_backlog());
        let behind: Vec<_> =
            behind.map(|(&stream, state)| (stream, state.appending.clone())).collect();
        drop(states);
        for (stream, appending) in behind {
            let mut kept = lock(&appending);
            let next = || self.states().all.get_mut(&stream)?.undefer();
            while let Some((work, done)) = next() {
                let Err(error) = self.append(stream, work, &done, &mut kept) else { continue };
                // Its caller has gone, and others may wait for its event.
                self.update(stream, |state, _| state.fail(error));
                if let Err(error) = self.append(stream, Work::Mark, &done, &mut kept) {
                    self.update(stream, |state, _| state.lose(error));
                }
            }
        }
    }

    /// `kept` is the stream's lock.
    fn append(
        &self,
        stream: StreamHandle,
        work: Work,
        done: &SharedEvent,
        kept: &mut Kept,
    ) -> Result<()> {
        let (api, list) = (self.context.driver.api, list_of(stream));
        let (mut awaited, mut store, is_mark) = (None, None, matches!(work, Work::Mark));
        match work {
            Work::Command(append) => {
                // SAFETY: the stream's state keeps the list, and we hold its lock.
                unsafe { barrier(api, list, None, None) }?;
                append(list)?;
                kept.push(Box::new(append));
            }
            Work::Signal(count) => store = Some(count),
            // SAFETY: as above, and the count is valid until the stream has passed it.
            Work::Write(count, commands) => unsafe {
                self.stall_if_shared(stream, count.address())?;
                commands.write(list, count.address().cast(), count.value.into())?;
            },
            Work::Wait(count, Some(commands))
                if self.wait_on_device(stream, count, commands)? => {}
            Work::Wait(count, _) => {
                let event = awaited.insert(self.take_event()?).clone();
                // Appending may last until the gate opens, as it does on a synchronous list.
                self.update(stream, |state, _| state.push_gate(Gate { event, count }));
            }
            Work::WaitEvent(event) => awaited = Some(event),
            Work::Rounds(steps, word, commands) => {
                let appended = self.append_rounds(stream, &steps, word, commands);
                kept.push(Box::new(steps));
                appended?;
            }
            Work::Mark => {}
        }
        // SAFETY: as above, and the submission keeps both events.
        let appended = unsafe { barrier(api, list, awaited.as_ref().map(|it| &***it), Some(done)) };
        if let Err(failure) = appended {
            if let Some(event) = &awaited {
                self.update(stream, |state, _| state.withdraw_gate(event));
            }
            // The stream can go on if a command that was appended still comes before later ones.
            // No event follows this barrier, so it must not be the last before the list is given back.
            // SAFETY: as above.
            if !is_mark && unsafe { barrier(api, list, None, None) }.is_err() {
                self.update(stream, |state, _| state.fail(failure.into()));
            }
            return Err(failure.into());
        }
        kept.extend(awaited.map(|event| Box::new(event) as Box<dyn Send>));
        self.update(stream, |state, order| state.push(done.clone(), order, mem::take(kept), store));
        Ok(())
    }

    /// The caller holds the stream's lock. On a list of our own, the last submission ended in a barrier.
    fn append_rounds(
        &self,
        stream: StreamHandle,
        steps: &[Step],
        word: u64,
        commands: MemoryCommands,
    ) -> Outcome {
        let (api, list, word) = (self.context.driver.api, list_of(stream), word as *const u32);
        let may_be_in_order = self.states().all.get(&stream).is_some_and(|it| it.list.is_none());
        self.stall_if_shared(stream, word)?;
        // SAFETY: as in `append`, and the words are valid until the stream has passed them.
        steps.iter().try_for_each(|step| unsafe {
            match *step {
                Step::Launch(ref append) => {
                    append(list)?;
                    // A write to memory does not flush the kernel's stores, as this does.
                    barrier(api, list, None, None)?;
                    if may_be_in_order { stall(api, list, word) } else { Ok(()) }
                }
                Step::Write(word, value) => commands.write(list, word as *mut u64, value),
                Step::Wait(word, value) => {
                    commands.wait(list, word as *mut u32, (ZEX_WAIT_ON_MEMORY_FLAG_EQUAL, value))
                }
            }
        })
    }

    /// Keeps a wait on memory, or a write, from overtaking the application's commands. The driver never
    /// sets ours aside on a list of our own. The caller holds the stream's lock.
    fn stall_if_shared(&self, stream: StreamHandle, word: *const u32) -> Outcome {
        if !self.states().all.get(&stream).is_some_and(StreamState::is_shared) {
            return Ok(());
        }
        // SAFETY: as in `append`.
        unsafe { stall(self.context.driver.api, list_of(stream), word) }
    }

    /// Says whether the device could be given the wait. The caller holds the stream's lock.
    fn wait_on_device(
        &self,
        stream: StreamHandle,
        count: Count,
        commands: MemoryCommands,
    ) -> Result<bool> {
        // The wait builds on those before it, so one that is over must not count: its counter may have
        // been set back since.
        self.states().relay();
        let comparisons = self.update(stream, |state, order| state.push_wait(count, order));
        let Some(comparisons) = comparisons.flatten() else { return Ok(false) };
        for (nth, comparison) in comparisons.into_iter().enumerate() {
            let stalled =
                if nth == 0 { self.stall_if_shared(stream, count.address()) } else { Ok(()) };
            // SAFETY: as in `append`.
            let wait = |()| unsafe { commands.wait(list_of(stream), count.address(), comparison) };
            stalled.and_then(wait).inspect_err(|&failure| {
                self.update(stream, |state, _| match nth {
                    0 => state.withdraw_wait(),
                    _ => state.fail(failure.into()),
                });
            })?;
        }
        Ok(true)
    }

    /// Changes a stream, given the change's place among all, and tells the relay if it has work.
    /// `None` if the stream has gone.
    pub fn update<T>(
        &self,
        stream: StreamHandle,
        change: impl FnOnce(&mut StreamState, u64) -> T,
    ) -> Option<T> {
        let mut states = self.states();
        states.changes += 1;
        let order = states.changes;
        let state = states.all.get_mut(&stream)?;
        let changed = change(state, order);
        let needs_relay = state.needs_relay();
        drop(states);
        if needs_relay {
            self.wake_relay();
        }
        Some(changed)
    }
}
