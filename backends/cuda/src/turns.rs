//! Events that keep launches in the order in which they were made, in graphs and out of them.
//!
//! In a graph a turn is waited for and recorded by nodes, which act at each replay. Two launches of
//! one graph are ordered by an edge instead, for which a second event stands during the capture.

use std::collections::HashMap;
use std::sync::Mutex;

use anyccl_hal::EventHandle;
use cudarc::driver::sys::CUevent_flags::CU_EVENT_DISABLE_TIMING;
use cudarc::driver::sys::CUevent_record_flags::CU_EVENT_RECORD_EXTERNAL;
use cudarc::driver::sys::CUevent_wait_flags::CU_EVENT_WAIT_EXTERNAL;
use cudarc::driver::sys::{CUevent, CUstream};

use crate::driver::Driver;
use crate::failure::{Outcome, output};
use crate::lock;

/// For each turn, the capture that last passed it on, and the event for that place in it.
///
/// Each method is owed a current context, and live handles of that context. `capture` is the id of
/// the one that `stream` is part of.
#[derive(Default)]
pub struct Turns(Mutex<HashMap<EventHandle, (u64, usize)>>);

impl Turns {
    /// # Safety
    ///
    /// The handles are live, and their context is current.
    pub unsafe fn wait(
        &self,
        driver: &Driver,
        turn: EventHandle,
        stream: CUstream,
        capture: Option<u64>,
    ) -> Outcome {
        let (event, flags) = match (lock(&self.0).get(&turn), capture) {
            (Some(&(last, edge)), _) if Some(last) == capture => (edge, 0),
            (_, Some(_)) => (turn.0, CU_EVENT_WAIT_EXTERNAL as u32),
            (_, None) => (turn.0, 0),
        };
        // SAFETY: as promised.
        unsafe { driver.cuStreamWaitEvent(stream, event as CUevent, flags) }
    }

    /// # Safety
    ///
    /// The handles are live, and their context is current.
    pub unsafe fn pass(
        &self,
        driver: &Driver,
        turn: EventHandle,
        stream: CUstream,
        capture: Option<u64>,
    ) -> Outcome {
        // SAFETY: as promised.
        unsafe {
            let Some(capture) = capture else {
                return driver.cuEventRecord(turn.0 as CUevent, stream);
            };
            let external = CU_EVENT_RECORD_EXTERNAL as u32;
            driver.cuEventRecordWithFlags(turn.0 as CUevent, stream, external)?;
            let known = lock(&self.0).get(&turn).map(|&(_, edge)| edge as CUevent);
            let edge = known.map_or_else(|| create_event(driver), Ok)?;
            lock(&self.0).insert(turn, (capture, edge as usize));
            driver.cuEventRecord(edge, stream)
        }
    }

    /// For an event that is about to be destroyed.
    ///
    /// # Safety
    ///
    /// The handles are live, and their context is current.
    pub unsafe fn forget(&self, driver: &Driver, event: EventHandle) -> Outcome {
        let known = lock(&self.0).remove(&event);
        // SAFETY: as promised, and no graph has a node for it.
        known.map_or(Ok(()), |(_, edge)| unsafe { driver.cuEventDestroy_v2(edge as CUevent) })
    }
}

pub fn create_event(driver: &Driver) -> Outcome<CUevent> {
    // SAFETY: it only writes the event.
    output(|event| unsafe { driver.cuEventCreate(event, CU_EVENT_DISABLE_TIMING as u32) })
}

/// Holds `stream` until the work that is on `other` now has run.
///
/// # Safety
///
/// Both are live, and their context is current.
pub unsafe fn hold_behind(driver: &Driver, stream: CUstream, other: CUstream) -> Outcome {
    let event = create_event(driver)?;
    // SAFETY: as promised. A wait outlasts its event.
    unsafe {
        let recorded = driver.cuEventRecord(event, other);
        let held = recorded.and_then(|()| driver.cuStreamWaitEvent(stream, event, 0));
        held.and(driver.cuEventDestroy_v2(event))
    }
}
