//! Queueing the moves of stream-ordered calls before they are admitted.
//!
//! Streams share hardware queues, where work waits behind whatever was queued earlier. So the calls
//! of a group are interleaved in an order on which all ranks agree, and in which one rank's could run
//! one move at a time.

use std::mem;
use std::sync::Arc;

use anyccl_hal::{Error, StreamHandle};
use anyccl_transport::RING_DEPTH;

use super::resources::Counters;
use super::work::Work;
use super::{Resources, Script};
use crate::Direction;

/// Where a call comes among the others of its group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precedence {
    /// These come first, a message on every link at a time, with sends as far ahead of receives as
    /// the slots allow.
    Message {
        /// How many messages the group's earlier calls have on this link.
        earlier: usize,
        /// Which end this is.
        direction: Direction,
    },
    /// Then the collectives, one after another. Ranks of one collective take turns by the pass.
    Collective {
        /// The same on each of its ranks.
        communicator: u64,
        /// The call's number.
        number: u64,
    },
}

impl Precedence {
    fn of_pass(self, pass: usize) -> (Option<(u64, u64)>, usize, bool) {
        match self {
            Self::Message { earlier, direction: Direction::Send } => (None, earlier + pass, false),
            Self::Message { earlier, direction: Direction::Receive } => {
                (None, earlier + pass + RING_DEPTH - 1, true)
            }
            Self::Collective { communicator, number } => {
                (Some((communicator, number)), pass, false)
            }
        }
    }
}

/// The device's part in one call.
#[derive(Debug)]
pub struct Ahead {
    resources: Arc<Resources>,
    precedence: Precedence,
    stream: StreamHandle,
    lanes: Vec<Option<Lane>>,
    /// The pass, lane, mark and work of each move.
    moves: Vec<(usize, usize, u32, Vec<Work>)>,
    error: Option<Error>,
}

#[derive(Clone, Copy, Debug)]
struct Lane {
    counters: Counters,
    last: u32,
    queued: Option<u32>,
}

impl Script {
    /// How many messages it has on the link of a send or a receive.
    pub fn passes(&self) -> usize {
        self.passes
    }

    /// Takes out the device's part, which must then be [queued](queue_ahead). The lanes take turns
    /// on `stream`, in an order in which they can run.
    pub fn take_ahead(&mut self, precedence: Precedence, stream: StreamHandle) -> Ahead {
        let lane = |(counters, last)| Lane { counters, last, queued: None };
        let lanes = self.lanes.iter().map(|of_script| of_script.counters.map(lane)).collect();
        let moves = mem::take(&mut self.order).into_iter().filter_map(|(pass, lane, position)| {
            let entry = &mut self.lanes[lane].entries[position];
            Some((pass, lane, entry.mark?, mem::take(&mut entry.device)))
        });
        let moves = moves.collect();
        self.is_queued_ahead = true;
        Ahead { resources: self.resources.clone(), precedence, stream, lanes, moves, error: None }
    }
}

/// Queues the calls' moves, and tells `fail` of each call that the driver refuses, by its position.
/// That must fail the call's communicator.
///
/// Another thread must already be polling their scripts: a driver with a full queue blocks this one.
///
/// # Safety
///
/// The streams are alive and of the scripts' devices, and the scripts are polled or abandoned to
/// their ends.
pub unsafe fn queue_ahead(mut calls: Vec<Ahead>, mut fail: impl FnMut(usize, &Error)) {
    let mut order: Vec<_> = (calls.iter().enumerate())
        .flat_map(|(index, call)| {
            let moves = call.moves.iter().enumerate();
            moves.map(move |(nth, &(pass, ..))| (call.precedence.of_pass(pass), index, nth))
        })
        .collect();
    order.sort_unstable();
    for (_, index, nth) in order {
        let call = &mut calls[index];
        if call.error.is_some() || call.resources.is_spoiled() {
            continue;
        }
        // SAFETY: the caller's promise.
        call.error = unsafe { call.queue(nth) }.inspect_err(|error| fail(index, error)).err();
    }
    // SAFETY: as above.
    calls.iter().for_each(|call| unsafe { call.cut_short() });
}

impl Ahead {
    /// # Safety
    ///
    /// As for [`queue_ahead`].
    unsafe fn queue(&mut self, nth: usize) -> anyccl_hal::Result<()> {
        let (_, lane, mark, works) = &self.moves[nth];
        let Some(Lane { counters, queued, .. }) = &mut self.lanes[*lane] else {
            return Ok(());
        };
        let (device, stream) = (self.resources.device(), self.stream);
        // SAFETY: the work runs only once it has been admitted, or its script has been abandoned,
        // and the script does not end before it has.
        unsafe {
            device.wait(counters.admitted().as_ptr(), *mark, stream)?;
            works.iter().try_for_each(|work| work.queue(device, stream))?;
            device.signal(counters.done().as_ptr(), *mark, stream)?;
        }
        *queued = Some(*mark);
        Ok(())
    }

    /// Lets the script of a failed call drain, though not all of its moves were queued.
    ///
    /// # Safety
    ///
    /// As for [`queue_ahead`].
    unsafe fn cut_short(&self) {
        let unfinished = self.lanes.iter().flatten().filter(|lane| lane.queued != Some(lane.last));
        for &Lane { counters, last, .. } in unfinished {
            // The mark must not pass for work that was done.
            self.resources.spoil();
            // SAFETY: the script has not ended, and the resources keep the counter until it has.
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
