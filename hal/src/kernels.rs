//! Copies and folds that run at once, on the calling thread.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use crate::{QuantizedCopy, Reduction};

/// A file that is mapped whole, so that another process's kernels can read the same bytes. This
/// only names it, so that threads share no count of references.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct SharedFile {
    /// No other file of this process ever has it.
    pub id: u64,
    /// The address of its first byte.
    pub start: usize,
    /// Finds the descriptor for an id.
    pub find: fn(u64) -> Option<Arc<OwnedFd>>,
}

impl SharedFile {
    /// It is sealed against shrinking. `None` once all the memory in it has been freed. This takes a
    /// lock, so it is for the first time that a peer is told of the file.
    pub fn descriptor(&self) -> Option<Arc<OwnedFd>> {
        (self.find)(self.id)
    }
}

/// Where a kernel writes.
#[derive(Clone, Copy, Debug)]
pub struct Sink {
    /// The first byte.
    pub ptr: *mut u8,
    /// A hint not to cache the bytes: they are part of a very large result, or for a distant core.
    pub bypass_cache: bool,
}

impl Sink {
    /// A destination that is written through the cache.
    #[inline]
    pub fn cached(ptr: *mut u8) -> Self {
        Self { ptr, bypass_cache: false }
    }
}

/// Kernels for memory that the CPU can address.
///
/// Pointers need no alignment, and the kernels neither allocate nor block.
///
/// # Safety
///
/// An implementation touches only the ranges that it is given. On return its stores are ordered as
/// plain stores are, so that a release store publishes them.
pub unsafe trait HostKernels: Send + Sync {
    /// Copies `bytes` bytes from `source` to every sink.
    ///
    /// # Safety
    ///
    /// Every range is valid, and nothing else writes the source or touches a sink meanwhile. A sink
    /// is either the source itself, and is then left alone, or overlaps no other range.
    unsafe fn copy(&self, source: *const u8, sinks: &[Sink], bytes: usize);

    /// Folds `count` elements of `sources`, in order, and writes the result to every sink.
    ///
    /// # Safety
    ///
    /// As for [`copy`](Self::copy): a sink is exactly one of the sources, or overlaps nothing. There
    /// is at least one source and one sink, and `reduction` is valid as its fields say.
    unsafe fn reduce(
        &self,
        reduction: &Reduction,
        sources: &[*const u8],
        sinks: &[Sink],
        count: usize,
    );

    /// Quantizes `count` elements of `source`, unless they are already, and writes them to every sink.
    ///
    /// # Safety
    ///
    /// Every range is valid and as `copy` says, and nothing else writes the source or touches a sink
    /// meanwhile.
    unsafe fn quantize(
        &self,
        copy: &QuantizedCopy,
        source: *const u8,
        sinks: &[Sink],
        count: usize,
    );
}
