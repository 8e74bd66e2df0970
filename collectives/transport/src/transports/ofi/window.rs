//! The operations that a provider has been given, and the tags of their messages.

use std::ptr::NonNull;

use anyccl_fabric::{Context, Error, TAG_BITS};

use crate::RING_DEPTH;

/// The low bits of a tag. Those of a slot's header are its number.
pub mod tags {
    const SLOTS: u64 = crate::RING_DEPTH as u64;
    /// Plus the slot's number.
    pub const PAYLOAD: u64 = SLOTS;
    pub const CREDIT: u64 = 2 * SLOTS;
    pub const FLUSH: u64 = CREDIT + 1;
    /// Plus up to 3.
    pub const TRIAL: u64 = FLUSH + 1;
    pub const BITS: u32 = (TRIAL + 3).ilog2() + 1;
}

/// The tag for one of a [path's ids](crate::Path::ids), with the low bits clear.
pub fn tag_of(id: u64) -> u64 {
    (id << tags::BITS) % (1 << TAG_BITS)
}

/// Who waits for an operation.
#[derive(Clone, Copy, Debug)]
pub enum Owner {
    /// A link, and which of its windows.
    Link(usize, usize),
    Transfer(usize),
}

/// A completion leads here, by the address of the context.
#[derive(Debug)]
#[repr(C)]
pub struct Operation {
    context: Context,
    pub owner: Owner,
    pub place: usize,
}

/// Operations that start in turn, and are retired in turn, whichever way they end. It must outlive
/// those that the provider has.
#[derive(Debug)]
pub struct Window {
    /// Not a `Box`, which would claim to be the only way to them.
    operations: NonNull<[Operation]>,
    pub started: usize,
    pub retired: usize,
    /// For each place, the length with which its operation has ended.
    ended: [Option<usize>; RING_DEPTH],
}

// SAFETY: it owns the operations.
unsafe impl Send for Window {}

impl Window {
    pub fn new(owner: Owner, places: usize) -> Self {
        let operation = |place| Operation { context: Context::default(), owner, place };
        let operations = NonNull::from(Box::leak((0..places).map(operation).collect()));
        Self { operations, started: 0, retired: 0, ended: [None; RING_DEPTH] }
    }

    pub fn in_flight(&self) -> usize {
        self.started - self.retired
    }

    /// Starts operations until `limit` have been, or every place is in use. `start` gets a place
    /// and its context. Says whether the provider took them all.
    pub fn fill(
        &mut self,
        limit: usize,
        mut start: impl FnMut(usize, NonNull<Context>) -> Result<bool, Error>,
    ) -> Result<bool, Error> {
        while self.started < limit.min(self.retired + self.operations.len()) {
            let place = self.started % self.operations.len();
            // SAFETY: the place is among the operations.
            let context = unsafe { self.operations.cast::<Operation>().add(place) }.cast();
            if !start(place, context)? {
                return Ok(false);
            }
            self.started += 1;
        }
        Ok(true)
    }

    pub fn end(&mut self, place: usize, len: usize) {
        self.ended[place] = Some(len);
    }

    /// The length with which the operation after `count` others has ended, until it is retired.
    pub fn outcome(&self, count: usize) -> Option<usize> {
        let is_in_flight = (self.retired..self.started).contains(&count);
        is_in_flight.then(|| self.ended[count % self.operations.len()])?
    }

    pub fn can_retire(&self) -> bool {
        self.outcome(self.retired).is_some()
    }

    /// Retires the oldest operation, and says whether that had ended.
    pub fn retire(&mut self) -> bool {
        let has_ended = self.can_retire();
        if has_ended {
            self.ended[self.retired % self.operations.len()] = None;
            self.retired += 1;
        }
        has_ended
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        // SAFETY: they came from a box, and the provider is done with them.
        drop(unsafe { Box::from_raw(self.operations.as_ptr()) });
    }
}
