//! When a rank takes the first line of its next slot from the reader's cache.
//!
//! A reader that already waits there takes the line straight back. So on a link with traffic both ways, it
//! is taken when the peer's message arrives. That overlaps with all that the rank does before it replies. It
//! does not help a message of several lines, whose reader then fetches the first before the others are written.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use anyccl_os::prefetch_for_writing;

/// The two ends that a rank has of one link share it. It is only a hint, so they may race.
#[derive(Clone, Debug, Default)]
pub struct NextHeader(Arc<AtomicPtr<u8>>);

impl NextHeader {
    /// A message has been published. The next will start at `header`, and is taken to be as long.
    #[inline(always)]
    pub fn note_sent(&self, header: *mut u8, is_inline: bool) {
        let is_one_way = !self.0.load(Relaxed).is_null();
        if is_one_way || !is_inline {
            prefetch_for_writing(header);
        }
        self.0.store(if is_inline { header } else { ptr::null_mut() }, Relaxed);
    }

    #[inline(always)]
    pub fn note_received(&self) {
        let header = self.0.load(Relaxed);
        if !header.is_null() {
            prefetch_for_writing(header);
            self.0.store(ptr::null_mut(), Relaxed);
        }
    }
}
