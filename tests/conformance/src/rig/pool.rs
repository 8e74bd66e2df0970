//! Memory that is kept from case to case. On a GPU a free waits for every stream, so one between
//! two calls could deadlock with a peer that shares the device.

use std::alloc::{self, Layout};
use std::ptr::NonNull;
use std::sync::Arc;

use anyccl::hal::{self, MemoryKind};

const SMALLEST_BLOCK: usize = 4096;
/// Whole pages, on any system.
pub const PAGE_BYTES: usize = 64 << 10;

anyccl::hal::keywords! {
    /// Where a buffer lives.
    pub enum Place ("place") {
        Device = "device",
        Pinned = "pinned",
        Host = "host",
    }
}

impl Place {
    /// `None` for ordinary memory that the device does not know.
    pub fn kind(self) -> Option<MemoryKind> {
        match self {
            Self::Device => Some(MemoryKind::Device),
            Self::Pinned => Some(MemoryKind::Pinned),
            Self::Host => None,
        }
    }
}

struct Block {
    ptr: NonNull<u8>,
    bytes: usize,
    place: Place,
    is_taken: bool,
}

/// Dropping it leaks its memory, which is safe whatever a faulty device is still doing.
pub struct Pool {
    hal: Arc<dyn hal::Device>,
    blocks: Vec<Block>,
}

fn host_layout(bytes: usize) -> Layout {
    Layout::from_size_align(bytes, bytes.min(PAGE_BYTES)).expect("blocks are powers of two")
}

impl Pool {
    pub fn new(hal: Arc<dyn hal::Device>) -> Self {
        Self { hal, blocks: Vec::new() }
    }

    /// The start of an allocation. In host memory, [`PAGE_BYTES`] or more start on a page.
    pub fn take(&mut self, bytes: usize, place: Place) -> hal::Result<NonNull<u8>> {
        let bytes = bytes.next_power_of_two().max(SMALLEST_BLOCK);
        let fits = |b: &&mut Block| !b.is_taken && b.place == place && b.bytes == bytes;
        if let Some(block) = self.blocks.iter_mut().find(fits) {
            block.is_taken = true;
            return Ok(block.ptr);
        }
        let ptr = match place.kind() {
            Some(kind) => self.hal.allocate(bytes, kind)?,
            // SAFETY: the size is not zero.
            None => NonNull::new(unsafe { alloc::alloc_zeroed(host_layout(bytes)) })
                .ok_or(hal::Error::OutOfMemory { bytes })?,
        };
        self.blocks.push(Block { ptr, bytes, place, is_taken: true });
        Ok(ptr)
    }

    /// Makes every block available again.
    pub fn recycle(&mut self) {
        self.blocks.iter_mut().for_each(|block| block.is_taken = false);
    }

    /// Frees the blocks that are not taken.
    pub fn free_unused(&mut self) {
        for Block { ptr, bytes, place, .. } in self.blocks.extract_if(.., |block| !block.is_taken) {
            // SAFETY: `take` allocated it so, and nothing uses it.
            unsafe {
                match place.kind() {
                    // The cases check freeing, and here a failure could only be ignored.
                    Some(kind) => drop(self.hal.free(ptr, kind)),
                    None => alloc::dealloc(ptr.as_ptr(), host_layout(bytes)),
                }
            }
        }
    }
}
