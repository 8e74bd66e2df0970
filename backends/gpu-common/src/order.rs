//! Events that keep launches in the order in which they were made, in graphs and out of them.
//!
//! In a graph such an event is waited for and recorded by nodes, which act at each replay. Two
//! launches of one graph are ordered by an edge instead, for which a second event stands during the
//! capture.

use std::collections::HashMap;
use std::sync::Mutex;

use anyccl_hal::{EventHandle, StreamHandle};
use anyccl_os::lock;

use crate::driver::Driver;
use crate::failure::Outcome;

/// For each event, the capture that last recorded it, and the second event for that place in it.
///
/// In each method, `capture` is the id of the one that `stream` is part of.
#[derive(Default)]
pub struct LaunchOrder(Mutex<HashMap<EventHandle, (u64, EventHandle)>>);

impl LaunchOrder {
    /// # Safety
    ///
    /// The handles are live, and their context is current.
    pub unsafe fn wait(
        &self,
        driver: &impl Driver,
        event: EventHandle,
        stream: StreamHandle,
        capture: Option<u64>,
    ) -> Outcome {
        let known = lock(&self.0).get(&event).copied();
        // SAFETY: as promised.
        unsafe {
            match (known, capture) {
                (Some((last, edge)), _) if Some(last) == capture => driver.wait_event(edge, stream),
                (_, Some(_)) => driver.add_wait_node(event, stream),
                (_, None) => driver.wait_event(event, stream),
            }
        }
    }

    /// # Safety
    ///
    /// The handles are live, and their context is current.
    pub unsafe fn record(
        &self,
        driver: &impl Driver,
        event: EventHandle,
        stream: StreamHandle,
        capture: Option<u64>,
    ) -> Outcome {
        // SAFETY: as promised.
        unsafe {
            let Some(capture) = capture else {
                return driver.record_between_replays(event, stream);
            };
            driver.add_record_node(event, stream)?;
            let known = lock(&self.0).get(&event).map(|&(_, edge)| edge);
            let edge = known.map_or_else(|| driver.create_event(), Ok)?;
            lock(&self.0).insert(event, (capture, edge));
            driver.record_event(edge, stream)
        }
    }

    /// For an event that is about to be destroyed.
    ///
    /// # Safety
    ///
    /// The handles are live, and their context is current.
    pub unsafe fn forget(&self, driver: &impl Driver, event: EventHandle) -> Outcome {
        let known = lock(&self.0).remove(&event);
        // SAFETY: as promised, and no graph has a node for it.
        known.map_or(Ok(()), |(_, edge)| unsafe { driver.destroy_event(edge) })
    }
}

/// Holds `stream` until the work that is on `other` now has run.
///
/// # Safety
///
/// Both are live, and their context is current.
pub unsafe fn wait_for_stream(
    driver: &impl Driver,
    stream: StreamHandle,
    other: StreamHandle,
) -> Outcome {
    // SAFETY: as promised. A wait outlasts its event.
    unsafe {
        let event = driver.create_event()?;
        let recorded = driver.record_event(event, other);
        let held = recorded.and_then(|()| driver.wait_event(event, stream));
        held.and(driver.destroy_event(event))
    }
}
