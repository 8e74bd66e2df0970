//! Registering a buffer.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::num::NonZeroU64;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use anyccl_hal::ExportedMemory;

use super::launches::KernelLaunches;
use super::references::LEAST_CHUNK_BYTES;
use crate::RankContext;
use crate::device::registered::{Key, Registered, RegisteredBuffers};

/// While it lasts, a rank's large calls may send from a buffer with no copy.
pub struct Registration {
    buffers: Arc<RegisteredBuffers>,
    key: Key,
    /// What its peers [know](RankContext::registered_piece) its first piece by.
    pub id: NonZeroU64,
}

impl Registration {
    /// For a whole allocation of the library's, which `owner` frees. `None` if it would change nothing.
    ///
    /// # Safety
    ///
    /// It is the rank's device memory, and lasts as long as `owner`.
    pub unsafe fn of_allocation(
        context: &RankContext,
        (start, bytes): (*mut u8, usize),
        owner: Arc<dyn Send + Sync>,
    ) -> Option<Self> {
        let range = start.addr()..start.addr() + bytes;
        // SAFETY: it is the start of a device allocation.
        let export = |start| Some((range.clone(), unsafe { context.device.export(start) }.ok()?));
        Self::new(
            context,
            range.clone(),
            NonNull::new(start).into_iter().filter_map(export),
            Some(owner),
        )
    }

    /// The same for the application's memory.
    ///
    /// # Safety
    ///
    /// Those addresses stand for the same memory until this is dropped, and until the calls that were made
    /// meanwhile have ended, with their graphs.
    pub unsafe fn of_buffer(context: &RankContext, range: Range<usize>) -> Option<Self> {
        let mut next = range.start;
        let pieces = std::iter::from_fn(|| {
            let ptr = NonNull::new(next as *mut u8).filter(|_| next < range.end)?;
            // SAFETY: the caller's promise.
            let (piece, memory) = unsafe { context.device.export_containing(ptr) }.ok()?;
            next = piece.end;
            // A descriptor keeps its memory. Any other must not be freed while a peer has it mapped, and
            // the application would not wait for that.
            memory.descriptor.is_some().then_some((piece, memory))
        });
        Self::new(context, range.clone(), pieces, None)
    }

    fn new(
        context: &RankContext,
        range: Range<usize>,
        pieces: impl Iterator<Item = (Range<usize>, ExportedMemory)>,
        owner: Option<Arc<dyn Send + Sync>>,
    ) -> Option<Self> {
        KernelLaunches::of(context)?;
        if range.len() < LEAST_CHUNK_BYTES || context.endpoint.has_failed() {
            return None;
        }
        let id = NonZeroU64::MIN | RandomState::new().hash_one(std::process::id());
        let buffer = Registered::new((&context.endpoint, &context.device), id, pieces, owner);
        let buffers = context.registered.clone();
        Some(Self { key: buffers.insert(range, buffer), buffers, id })
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.buffers.remove(&self.key);
    }
}

impl fmt::Debug for Registration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}..{:#x}", self.key.0, self.key.1)
    }
}
