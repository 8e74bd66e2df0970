//! Queueing the commands of stream-ordered calls before they are admitted.
//!
//! Streams share hardware queues, where work waits behind whatever was queued earlier. So the calls
//! of a group are interleaved in an order on which all ranks agree, and in which one rank's could run
//! one op at a time.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;

use anyccl_hal::{Error, StreamHandle};
use anyccl_transport::RING_DEPTH;

use super::dispatcher::Dispatcher;
use super::list::CommandList;
use super::work::Work;
use crate::Resources;
use crate::device::LaneCounters;
use crate::device_queue::Direction;

/// Where a call comes among the others of its group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precedence {
    /// These come last, as in NCCL: a message on every link at a time, with sends as far ahead of receives as
    /// the slots allow.
    Message {
        /// How many messages the group's earlier calls have on this link.
        earlier: usize,
        /// Which end this is.
        direction: Direction,
    },
    /// These come first, one after another. Ranks of one collective take turns by the pass.
    Collective {
        /// The same on each of its ranks.
        communicator: u64,
        /// The call's number.
        number: u64,
    },
}

impl Precedence {
    fn of_pass(self, pass: usize) -> (bool, (u64, u64), usize, bool) {
        match self {
            Self::Collective { communicator, number } => {
                (false, (communicator, number), pass, false)
            }
            Self::Message { earlier, direction: Direction::Send } => {
                (true, (0, 0), earlier + pass, false)
            }
            Self::Message { earlier, direction: Direction::Receive } => {
                (true, (0, 0), earlier + pass + RING_DEPTH - 1, true)
            }
        }
    }
}

/// The device's part in one call.
#[derive(Debug)]
pub struct DevicePart {
    resources: Arc<Resources>,
    precedence: Precedence,
    stream: StreamHandle,
    lanes: Vec<Option<LaneMarks>>,
    /// The pass, lane, mark and work of each command.
    commands: Vec<(usize, usize, u32, Vec<Work>)>,
    notices: BTreeMap<u64, u32>,
    dispatcher: Option<Arc<Dispatcher>>,
    error: Option<Error>,
}

#[derive(Clone, Copy, Debug)]
struct LaneMarks {
    counters: LaneCounters,
    last: u32,
    queued: Option<u32>,
}

impl DevicePart {
    /// Takes it out of a call's list. It must then be [queued](queue_ahead). The lanes take turns on
    /// `stream`, in an order in which they can run.
    pub fn take_from(list: &mut CommandList, precedence: Precedence, stream: StreamHandle) -> Self {
        let lane = |(counters, last)| LaneMarks { counters, last, queued: None };
        let lanes = list.lanes.iter().map(|of_list| of_list.counters.map(lane)).collect();
        let dispatcher = list.dispatcher.clone();
        let commands =
            mem::take(&mut list.order).into_iter().filter_map(|(pass, lane, position)| {
                let command = &mut list.lanes[lane].commands[position];
                let works = dispatcher.is_none().then(|| mem::take(&mut command.device));
                Some((pass, lane, command.mark?, works.unwrap_or_default()))
            });
        let commands = commands.collect();
        list.is_queued_ahead = true;
        let (resources, notices) = (list.resources.clone(), mem::take(&mut list.notices));
        Self { resources, precedence, stream, lanes, commands, notices, dispatcher, error: None }
    }
}

/// Queues the calls' commands, and tells `fail` of each call that the driver refuses, by its position.
/// That must fail the call's communicator.
///
/// Another thread must already be polling their lists: a driver with a full queue blocks this one.
///
/// # Safety
///
/// The streams are alive and of the lists' devices, and the lists are polled or aborted to
/// their ends.
pub unsafe fn queue_ahead(mut calls: Vec<DevicePart>, mut fail: impl FnMut(usize, &Error)) {
    let mut order: Vec<_> = (calls.iter().enumerate())
        .flat_map(|(index, call)| {
            let commands = call.commands.iter().enumerate();
            commands.map(move |(nth, &(pass, ..))| (call.precedence.of_pass(pass), index, nth))
        })
        .collect();
    order.sort_unstable();
    for (_, index, nth) in order {
        let call = &mut calls[index];
        if let Some(dispatcher) = &call.dispatcher {
            // SAFETY: the caller's promise.
            unsafe { dispatcher.queue(call.stream) };
        } else if call.error.is_none() && !call.resources.is_poisoned() {
            // SAFETY: as above.
            call.error = unsafe { call.queue(nth) }.inspect_err(|error| fail(index, error)).err();
        }
    }
    // Any call's command may have got a launch that is missing.
    for (index, call) in calls.iter().enumerate() {
        if let Some(error) = call.dispatcher.as_ref().and_then(|it| it.error.get()) {
            fail(index, error);
            call.resources.poison();
        }
    }
    // SAFETY: as above.
    calls.iter().for_each(|call| unsafe { call.cut_short() });
}

impl DevicePart {
    /// # Safety
    ///
    /// As for [`queue_ahead`].
    unsafe fn queue(&mut self, nth: usize) -> anyccl_hal::Result<()> {
        let (_, lane, mark, works) = &self.commands[nth];
        let Some(LaneMarks { counters, queued, .. }) = &mut self.lanes[*lane] else {
            return Ok(());
        };
        let (device, stream) = (&**self.resources.device(), self.stream);
        // SAFETY: the work runs only once it has been admitted, or its list has been aborted,
        // and the list does not end before it has.
        unsafe {
            device.wait(counters.admitted().as_ptr(), *mark, stream)?;
            // Only now, so that the notices of calls on different streams come in the calls' order.
            for (word, value) in mem::take(&mut self.notices) {
                device.signal(word as *mut u32, value, stream)?;
            }
            works.iter().try_for_each(|work| work.queue(device, stream))?;
            device.signal_padded(counters.done().as_ptr(), *mark, stream)?;
        }
        *queued = Some(*mark);
        Ok(())
    }

    /// Lets the list of a failed call drain, though not all of its commands were queued.
    ///
    /// # Safety
    ///
    /// As for [`queue_ahead`].
    unsafe fn cut_short(&self) {
        if let Some(dispatcher) = &self.dispatcher {
            // SAFETY: the caller's promise.
            if dispatcher.error.get().is_some() && !unsafe { dispatcher.cut_short(self.stream) } {
                self.resources.leak();
            }
            return;
        }
        let unfinished = self.lanes.iter().flatten().filter(|lane| lane.queued != Some(lane.last));
        for &LaneMarks { counters, last, .. } in unfinished {
            // The mark must not pass for work that was done.
            self.resources.poison();
            // SAFETY: the list has not ended, and the resources keep the counter until it has.
            if unsafe {
                self.resources.device().signal(counters.done().as_ptr(), last, self.stream)
            }
            .is_err()
            {
                self.resources.leak();
            }
        }
    }
}
