//! Events that keep launches in the order in which they were made, in graphs and out of them.
//!
//! In a graph such an event is waited for and recorded by nodes, which act at each replay. Two
//! launches of one graph are ordered by an edge instead.

use std::collections::HashMap;
use std::sync::Mutex;

use anyccl_hal::{EventHandle, StreamHandle};
use anyccl_os::lock;

use crate::driver::Driver;
use crate::failure::Outcome;

/// A place in a capture, for an edge to start from.
#[derive(Clone)]
enum Place {
    /// A second event, which was recorded there.
    Event(EventHandle),
    /// The nodes before it, if the driver [adds edges by hand](Driver::ADDS_EDGES_BY_HAND).
    Nodes(Vec<usize>),
}

/// For each event, the capture that last recorded it, and the place in that.
///
/// In each method, `capture` is the id of the one that `stream` is part of.
#[derive(Default)]
pub struct LaunchOrder(Mutex<HashMap<EventHandle, (u64, Place)>>);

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
        let known = lock(&self.0).get(&event).cloned();
        // SAFETY: as promised.
        unsafe {
            match (known, capture) {
                (Some((last, place)), _) if Some(last) == capture => match place {
                    Place::Event(edge) => driver.wait_event(edge, stream),
                    Place::Nodes(nodes) => driver
                        .follow_nodes(&Vec::from_iter(nodes.iter().map(|&it| it as _)), stream),
                },
                (_, Some(_)) => driver.add_wait_node(event, stream),
                (_, None) => driver.wait_event(event, stream),
            }
        }
    }

    /// # Safety
    ///
    /// The handles are live, and their context is current.
    pub unsafe fn record<D: Driver>(
        &self,
        driver: &D,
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
            if D::ADDS_EDGES_BY_HAND {
                let nodes = driver.last_nodes(stream)?.iter().map(|&it| it as usize).collect();
                lock(&self.0).insert(event, (capture, Place::Nodes(nodes)));
                return Ok(());
            }
            let known = lock(&self.0).get(&event).cloned();
            let edge = match known {
                Some((_, Place::Event(edge))) => edge,
                _ => driver.create_event()?,
            };
            lock(&self.0).insert(event, (capture, Place::Event(edge)));
            driver.record_event(edge, stream)
        }
    }

    /// For an event that is about to be destroyed.
    ///
    /// # Safety
    ///
    /// The handles are live, and their context is current.
    pub unsafe fn forget(&self, driver: &impl Driver, event: EventHandle) -> Outcome {
        let Some((_, Place::Event(edge))) = lock(&self.0).remove(&event) else { return Ok(()) };
        // SAFETY: as promised, and no graph has a node for it.
        unsafe { driver.destroy_event(edge) }
    }
}

/// Holds `stream` until the work that is on `other` now has run.
///
/// # Safety
///
/// Both are live, and their context is current. `capture` is the id of the one that both are part of.
pub unsafe fn wait_for_stream<D: Driver>(
    driver: &D,
    stream: StreamHandle,
    other: StreamHandle,
    capture: Option<u64>,
) -> Outcome {
    // SAFETY: as promised. A wait outlasts its event.
    unsafe {
        if D::ADDS_EDGES_BY_HAND && capture.is_some() {
            return driver.follow_nodes(&driver.last_nodes(other)?, stream);
        }
        let event = driver.create_event()?;
        let recorded = driver.record_event(event, other);
        let held = recorded.and_then(|()| driver.wait_event(event, stream));
        held.and(driver.destroy_event(event))
    }
}
