//! Buffers that all CPU ranks of a host map, and that change hands with the message in them.
//!
//! A slot's lines lie in its reader's cache, so its writer must first take them back. A pool buffer is
//! next written by the rank that read it last. A rank that passes a message on sends the same buffer,
//! and so copies nothing. Nobody waits for a buffer, since a payload can always go in its slot.

mod ownership;
#[cfg(test)]
mod tests;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use anyccl_os::{Pages, withhold};
use ownership::{Home, Kept, PER_RANK};

use crate::{Connection, LinkError, SlotSize};

const PAGE_BYTES: usize = 4096;
/// Buffers start half a page in, since copies between nearly equal offsets in their pages are slow.
const SKEW: usize = PAGE_BYTES / 2;

/// The right to write one buffer of a pool, and to send it.
#[derive(Debug, PartialEq, Eq)]
pub struct PoolBuffer(pub(crate) u32);

/// A rank's share in its host's pool. The first rank makes the memory when it first has a use for it,
/// and the others get it with their first message in it.
#[derive(Debug)]
pub struct NodePool {
    buffer_bytes: usize,
    rank: u32,
    ranks: u32,
    /// `None` if the first rank could not make it.
    memory: OnceLock<Option<Memory>>,
    kept: Kept,
}

#[derive(Debug)]
struct Memory {
    pages: Pages,
    /// It stays open, to be passed on. Without it, this rank sends its payloads in slots.
    file: Option<OwnedFd>,
}

/// How many pools of a process keep their files open, so that many communicators need few descriptors.
const MOST_FILES: usize = 128;
static OPEN_FILES: AtomicUsize = AtomicUsize::new(0);

impl Memory {
    fn new(pages: Pages, file: OwnedFd) -> io::Result<Self> {
        // As with a socket, a forked child must not keep it alive.
        let file = withhold(|| Ok(file))?;
        let count = |open| (open < MOST_FILES).then_some(open + 1);
        let is_kept = OPEN_FILES.fetch_update(Relaxed, Relaxed, count).is_ok();
        Ok(Self { pages, file: is_kept.then_some(file) })
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        OPEN_FILES.fetch_sub(self.file.is_some().into(), Relaxed);
    }
}

impl NodePool {
    /// `rank` counts among the pool's own `ranks`, which all give the same size.
    pub fn new(size: SlotSize, rank: u32, ranks: u32) -> Arc<Self> {
        let (memory, kept) = Default::default();
        Arc::new(Self { buffer_bytes: size.bytes(), rank, ranks, memory, kept })
    }

    #[inline]
    fn offset(&self, buffer: u32) -> usize {
        let homes = (self.ranks as usize * size_of::<Home>()).next_multiple_of(PAGE_BYTES);
        homes + SKEW + buffer as usize * self.buffer_bytes
    }

    fn bytes(&self) -> usize {
        self.offset(self.ranks * PER_RANK)
    }

    #[inline]
    fn memory(&self) -> Option<&Memory> {
        let create = || {
            let (pages, file) = Pages::shared("anyccl-pool", self.bytes()).ok()?;
            Memory::new(pages, file).ok()
        };
        if self.rank == 0 { self.memory.get_or_init(create) } else { self.memory.get()? }.as_ref()
    }

    #[inline]
    fn homes<'a>(&self, memory: &'a Memory) -> &'a [Home] {
        // SAFETY: the pages start with these, which are all atomics.
        unsafe { std::slice::from_raw_parts(memory.pages.start().cast().as_ptr(), self.ranks as _) }
    }

    fn attach(&self, file: io::Result<OwnedFd>) -> io::Result<()> {
        if self.memory().is_none() {
            let file = file?;
            let pages = Pages::attach(file.as_fd(), self.bytes())?;
            // Another link may have brought the same file meanwhile.
            let _ = self.memory.set(Some(Memory::new(pages, file)?));
        }
        Ok(())
    }

    #[inline]
    fn place(&self, memory: &Memory, buffer: &PoolBuffer) -> *mut u8 {
        memory.pages.start().as_ptr().wrapping_add(self.offset(buffer.0))
    }

    #[inline]
    fn take(&self) -> Option<PoolBuffer> {
        self.kept.take(self.homes(self.memory()?), self.rank).map(PoolBuffer)
    }
}

/// One end of a link's use of the pool. The descriptor goes just ahead of its first message there.
#[derive(Debug)]
pub struct PoolAccess {
    pool: Arc<NodePool>,
    has_passed: bool,
}

impl PoolAccess {
    pub fn to(pool: &Arc<NodePool>) -> Self {
        Self { pool: pool.clone(), has_passed: false }
    }

    /// The buffer for the sender's next message, and where it lies. It takes `received` if there is one.
    #[inline]
    pub fn acquire(
        &mut self,
        received: &mut Option<PoolBuffer>,
        connection: &Connection,
    ) -> Option<(PoolBuffer, *mut u8)> {
        let memory = self.pool.memory()?;
        let file = memory.file.as_ref()?;
        let is_received = received.is_some();
        let buffer = received.take().or_else(|| self.pool.take())?;
        self.has_passed = self.has_passed || connection.pass(file.as_fd());
        if self.has_passed {
            let place = self.pool.place(memory, &buffer);
            return Some((buffer, place));
        }
        // One that was received has yet to be read.
        if is_received {
            *received = Some(buffer);
        } else {
            self.keep(buffer);
        }
        None
    }

    /// Where the receiver's next message lies.
    #[inline]
    pub fn resolve(
        &mut self,
        buffer: &PoolBuffer,
        connection: &Connection,
    ) -> Result<*mut u8, LinkError> {
        if buffer.0 >= self.pool.ranks * PER_RANK {
            return Err(LinkError::Garbled);
        }
        if !self.has_passed {
            self.pool.attach(connection.take_passed()).map_err(LinkError::unmappable)?;
            self.has_passed = true;
        }
        Ok(self.pool.place(self.pool.memory().ok_or(LinkError::Garbled)?, buffer))
    }

    /// This rank has finished with a buffer, and does not send it on.
    #[inline]
    pub fn keep(&self, buffer: PoolBuffer) {
        if let Some(memory) = self.pool.memory() {
            self.pool.kept.keep(self.pool.homes(memory), buffer.0);
        }
    }
}
