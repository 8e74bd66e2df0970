//! The memory of a link: one ring of slots for each direction.

use std::cell::UnsafeCell;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};

use super::cursor::{COUNTER_START, Counter, Counters};
use super::header::{Fingerprint, Head, INLINE_BYTES, SLOT_BYTES};

/// How many messages a sender can be ahead of its receiver.
pub const RING_DEPTH: usize = 8;

/// Processors fetch cache lines in pairs, so what different ranks write stays this far apart.
#[repr(C, align(128))]
struct Apart<T>(T);

/// Words that are read on every message and almost never written.
#[repr(C)]
pub struct Flags {
    pub reader_asleep: AtomicU32,
    pub writer_asleep: AtomicU32,
    /// The abort word: not zero once either end has failed.
    pub aborted: AtomicU32,
}

#[repr(C)]
struct Slot {
    head: Apart<UnsafeCell<Head>>,
    payload: UnsafeCell<[u8; SLOT_BYTES]>,
}

/// Any bytes are a valid `Layout`, and all of it is in cells, since the peer writes it too.
#[repr(C)]
struct Layout {
    consumed: Apart<AtomicU32>,
    flags: Apart<Flags>,
    slots: [Slot; RING_DEPTH],
}

type Pair = [Layout; 2];

/// The mapping of a pair of rings. Pages that no message has reached take no memory.
#[derive(Debug)]
pub struct Segment(NonNull<Pair>);

// SAFETY: it is plain memory, which is reached only through atomics and the ring protocol.
unsafe impl Send for Segment {}
// SAFETY: as above.
unsafe impl Sync for Segment {}

impl Segment {
    /// A segment for this process alone.
    pub fn private() -> io::Result<Arc<Self>> {
        Ok(Self::map(None)?.initialised())
    }

    /// A segment, and the descriptor with which a peer can [`attach`](Self::attach) it.
    pub fn shared() -> io::Result<(Arc<Self>, OwnedFd)> {
        let file =
            fs::memfd_create("anyccl-link", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&file, size_of::<Pair>() as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok((Self::map(Some(file.as_fd()))?.initialised(), file))
    }

    pub fn attach(file: BorrowedFd<'_>) -> io::Result<Arc<Self>> {
        // Touching a file that is too short, now or later, would raise SIGBUS.
        let sealed = fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK);
        if !sealed || fs::fstat(file)?.st_size != size_of::<Pair>() as i64 {
            return Err(io::Error::other("the peer's segment is not a pair of rings"));
        }
        Ok(Arc::new(Self::map(Some(file))?))
    }

    fn map(file: Option<BorrowedFd<'_>>) -> io::Result<Self> {
        let (anywhere, len) = (ptr::null_mut(), size_of::<Pair>());
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let start = unsafe {
            match file {
                Some(file) => mm::mmap(anywhere, len, access, MapFlags::SHARED, file, 0),
                None => mm::mmap_anonymous(anywhere, len, access, MapFlags::PRIVATE),
            }
        }?;
        NonNull::new(start.cast()).map(Self).ok_or_else(|| io::Error::other("mapped at null"))
    }

    fn initialised(self) -> Arc<Self> {
        let segment = Arc::new(self);
        for ring in [segment.ring(0), segment.ring(1)] {
            ring.consumed().store(COUNTER_START, Ordering::Release);
            (0..RING_DEPTH)
                .for_each(|slot| ring.stamp(slot).store(COUNTER_START, Ordering::Release));
        }
        segment
    }

    /// Ring 0 or ring 1.
    pub fn ring(self: &Arc<Self>, index: usize) -> Ring {
        // SAFETY: the mapping holds a `Pair`, and the ring keeps it alive.
        let layout = NonNull::from(unsafe { &self.0.as_ref()[index] });
        Ring { layout, _segment: self.clone() }
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and no ring refers to it any more.
        let _ = unsafe { mm::munmap(self.0.as_ptr().cast(), size_of::<Pair>()) };
    }
}

/// One direction of a link. The cursors say who may touch which slot.
#[derive(Clone, Debug)]
pub struct Ring {
    layout: NonNull<Layout>,
    _segment: Arc<Segment>,
}

// SAFETY: as for `Segment`.
unsafe impl Send for Ring {}
// SAFETY: as for `Segment`.
unsafe impl Sync for Ring {}

impl Ring {
    #[inline]
    fn layout(&self) -> &Layout {
        // SAFETY: the segment is alive, and see `Layout`.
        unsafe { self.layout.as_ref() }
    }

    #[inline]
    pub fn flags(&self) -> &Flags {
        &self.layout().flags.0
    }

    #[inline]
    pub fn head(&self, slot: usize) -> *mut Head {
        self.layout().slots[slot].head.0.get()
    }

    /// Starts to take a slot's first line from the reader's cache, so that the next message's
    /// stores need not wait for that.
    #[inline]
    pub fn prefetch_head(&self, slot: usize) {
        let head = self.head(slot);
        // SAFETY: a prefetch has no effect that a program can see. Processors without `prefetchw`
        // that can run 64-bit Linux take it as a no-op.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!("prefetchw [{}]", in(reg) head, options(nostack, readonly, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!("prfm pstl1keep, [{}]", in(reg) head, options(nostack, readonly, preserves_flags));
        }
    }

    /// Where a payload of `len` bytes lies.
    #[inline]
    pub fn payload(&self, slot: usize, len: usize) -> *mut u8 {
        if len <= INLINE_BYTES {
            self.head(slot).cast::<u8>().wrapping_add(std::mem::offset_of!(Head, inline))
        } else {
            self.layout().slots[slot].payload.get().cast()
        }
    }

    /// # Safety
    ///
    /// The caller has reserved the slot.
    #[inline]
    pub unsafe fn write_header(&self, slot: usize, len: usize, fingerprint: &Fingerprint) {
        let head = self.head(slot);
        // SAFETY: the reader looks only at the stamp until the slot is published.
        unsafe {
            (*head).len = len as u32;
            (*head).fingerprint = *fingerprint;
        }
    }

    /// # Safety
    ///
    /// The slot has been published, and the caller has not released it.
    #[inline]
    pub unsafe fn read_header(&self, slot: usize) -> (usize, Fingerprint) {
        let head = self.head(slot);
        // SAFETY: the writer leaves the slot alone until it is released.
        unsafe { ((*head).len as usize, (*head).fingerprint) }
    }
}

impl Counters for Ring {
    const DEPTH: u32 = RING_DEPTH as u32;

    #[inline]
    fn stamp(&self, slot: usize) -> &impl Counter {
        // SAFETY: the stamp is aligned, lives as long as the ring, and is only written atomically.
        unsafe { AtomicU32::from_ptr(&raw mut (*self.head(slot)).stamp) }
    }

    #[inline]
    fn consumed(&self) -> &impl Counter {
        &self.layout().consumed.0
    }
}
