//! The memory of a link: one ring of slots for each direction.

mod cursor;
mod flags;
mod header;

use std::io;
use std::mem::offset_of;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use anyccl_hal::counter_reached;
use anyccl_os::{Pages, prefetch_for_writing};
pub use cursor::{COUNTER_START, Consumer, Producer};
use cursor::{Counter, Counters};
pub use flags::CmaFlags;
use flags::Flags;
pub use header::{
    BY_REFERENCE, FORM, Fingerprint, Header, IN_POOL, IN_SLOT, INLINE_BYTES, SlotSize,
    trailing_bytes,
};
use rustix::mm::{self, Advice};

/// How many messages a sender can be ahead of its receiver.
pub const RING_DEPTH: usize = 8;

/// Processors fetch cache lines in pairs, so what different ranks write stays this far apart.
#[repr(C, align(128))]
struct Apart<T>(T);

/// What a ring starts with. Its slots follow, each a header and then a payload.
#[repr(C)]
struct Preamble {
    consumed: Apart<AtomicU32>,
    flags: Apart<Flags>,
}

/// Where a transport's rings lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RingMemory {
    /// Both ranks map the same ones.
    Shared,
    /// The same, with no space for payloads, so that a device pins little when it maps them.
    SharedHeaders,
    /// Each rank has its own.
    Private,
}

/// The slots of a link.
#[derive(Clone, Copy, Debug)]
struct Slots {
    size: SlotSize,
    /// What a ring has for each payload.
    payload_bytes: usize,
    /// From one header to the next.
    header_stride: usize,
}

const HEADER_BYTES: usize = size_of::<Apart<Header>>();
/// The preamble and the headers of a ring whose payloads lie apart from them.
const COMPACT_RING_BYTES: usize = size_of::<Preamble>() + RING_DEPTH * HEADER_BYTES;

impl Slots {
    fn new(size: SlotSize, holds_payloads: bool) -> Self {
        let payload_bytes = if holds_payloads { size.bytes() } else { 0 };
        Self { size, payload_bytes, header_stride: HEADER_BYTES + payload_bytes }
    }

    /// From one payload to the next.
    #[inline]
    const fn stride(self) -> usize {
        HEADER_BYTES + self.payload_bytes
    }
}

#[inline]
const fn slot_offset(slot: usize, slots: Slots) -> usize {
    size_of::<Preamble>() + slot * slots.header_stride
}

/// A device maps each ring by itself, in whole pages.
fn ring_bytes(slots: Slots) -> usize {
    let bytes = size_of::<Preamble>() + RING_DEPTH * slots.stride();
    bytes.next_multiple_of(rustix::param::page_size())
}

/// The mapping of a pair of rings.
#[derive(Debug)]
pub struct Segment {
    pages: Arc<Pages>,
    slots: Slots,
    /// Where in the pages the two rings lie.
    offset: usize,
    /// Where their preambles and headers lie instead, if it is compact.
    headers: Option<usize>,
}

impl Segment {
    /// The dialing rank's segment. If it is shared, the peer [attaches](Self::attach) its descriptor.
    pub fn create(memory: RingMemory, size: SlotSize) -> io::Result<(Arc<Self>, Option<OwnedFd>)> {
        if memory == RingMemory::Private {
            return Ok((Self::local(size, true)?, None));
        }
        let slots = Slots::new(size, memory == RingMemory::Shared);
        let (pages, file) = Pages::shared("anyccl-link", 2 * ring_bytes(slots))?;
        Ok((Self::whole(pages, slots).initialised(), Some(file)))
    }

    /// The other rank's.
    pub fn attach(
        memory: RingMemory,
        size: SlotSize,
        file: Option<BorrowedFd<'_>>,
    ) -> io::Result<Arc<Self>> {
        if memory == RingMemory::Private {
            return Self::local(size, true);
        }
        let slots = Slots::new(size, memory == RingMemory::Shared);
        Ok(Arc::new(Self::whole(Self::map_peers(file, 2 * ring_bytes(slots))?, slots)))
    }

    pub(crate) fn map_peers(file: Option<BorrowedFd<'_>>, bytes: usize) -> io::Result<Pages> {
        let missing = || io::Error::other("its memory did not arrive; too many open files?");
        Pages::attach(file.ok_or_else(missing)?, bytes)
    }

    pub(crate) fn local(size: SlotSize, holds_payloads: bool) -> io::Result<Arc<Self>> {
        let slots = Slots::new(size, holds_payloads);
        Ok(Self::whole(Pages::private(2 * ring_bytes(slots))?, slots).initialised())
    }

    fn whole(pages: Pages, slots: Slots) -> Self {
        Self { pages: Arc::new(pages), slots, offset: 0, headers: None }
    }

    /// The size of pages for this many [compact](Self::compact) segments.
    pub(crate) fn bytes_of_compact(size: SlotSize, count: usize) -> usize {
        let headers = (count * 2 * COMPACT_RING_BYTES).next_multiple_of(rustix::param::page_size());
        headers + count * 2 * ring_bytes(Slots::new(size, true))
    }

    /// One of `count` in shared pages, which start with the headers of all. No device can map its rings.
    pub(crate) fn compact(
        pages: Arc<Pages>,
        size: SlotSize,
        count: usize,
        index: usize,
    ) -> io::Result<Self> {
        if index >= count || pages.bytes() != Self::bytes_of_compact(size, count) {
            return Err(io::Error::other("its rings lie outside their memory"));
        }
        let slots = Slots { header_stride: HEADER_BYTES, ..Slots::new(size, true) };
        let offset = pages.bytes() - (count - index) * 2 * ring_bytes(slots);
        Ok(Self { pages, slots, offset, headers: Some(index * 2 * COMPACT_RING_BYTES) })
    }

    pub(crate) fn initialised(self) -> Arc<Self> {
        let segment = Arc::new(self);
        for ring in [segment.ring(0), segment.ring(1)] {
            ring.consumed().store(COUNTER_START, Ordering::Release);
            (0..RING_DEPTH)
                .for_each(|slot| ring.stamp(slot).store(COUNTER_START, Ordering::Release));
        }
        segment
    }

    /// Undoes the close of a link that carried nothing.
    pub(crate) fn reopen(self: &Arc<Self>) {
        (0..2).for_each(|index| self.ring(index).flags().closed.store(0, Ordering::Relaxed));
    }

    /// Ring 0 or ring 1.
    pub fn ring(self: &Arc<Self>, index: usize) -> Ring {
        assert!(index < 2);
        let pages = self.offset + index * ring_bytes(self.slots);
        let offset = self.headers.map_or(pages, |headers| headers + index * COMPACT_RING_BYTES);
        let first_payload = pages - offset + size_of::<Preamble>() + HEADER_BYTES;
        // SAFETY: the mapping holds two rings.
        let start = unsafe { self.pages.start().add(offset) };
        Ring { start, first_payload, slots: self.slots, _segment: self.clone() }
    }
}

impl Drop for Segment {
    /// Other links keep a compact segment's file alive, so the second end to go frees its payloads.
    fn drop(&mut self) {
        let Some(headers) = self.headers.filter(|_| !self.pages.is_inherited()) else { return };
        // SAFETY: both places are within the mapping. A preamble is all atomics, and neither end has a
        // ring any more when the payloads go.
        unsafe {
            let preamble = self.pages.start().add(headers).cast::<Preamble>().as_ref();
            if preamble.flags.0.unmapped.swap(1, Ordering::AcqRel) != 0 {
                let payloads = self.pages.start().add(self.offset).as_ptr().cast();
                let _ = mm::madvise(payloads, 2 * ring_bytes(self.slots), Advice::LinuxRemove);
            }
        }
    }
}

/// The memory of one direction of a link, which a clone keeps mapped. The link's two ends say who
/// may touch which slot.
#[derive(Clone, Debug)]
pub struct Ring {
    start: NonNull<u8>,
    /// Its offset from the start.
    first_payload: usize,
    slots: Slots,
    _segment: Arc<Segment>,
}

// SAFETY: it is plain memory, which is reached only through atomics and the ring protocol.
unsafe impl Send for Ring {}
// SAFETY: as above.
unsafe impl Sync for Ring {}

impl Ring {
    /// The most payload in one message.
    #[inline]
    pub fn slot_bytes(&self) -> usize {
        self.slots.size.bytes()
    }

    /// Whether its slots have space for payloads. If not, those lie in the reader's device memory.
    pub fn holds_payloads(&self) -> bool {
        self.slots.payload_bytes > 0
    }

    /// All of it, for a device to map.
    pub fn pages(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.start, ring_bytes(self.slots))
    }

    /// Where in its [pages](Self::pages) a slot holds a payload of `len` bytes. A link's messages take
    /// the slots in turn, from 0.
    #[inline]
    pub fn payload_offset(&self, slot: usize, len: usize) -> usize {
        if len <= INLINE_BYTES {
            slot_offset(slot % RING_DEPTH, self.slots) + offset_of!(Header, inline)
        } else {
            self.first_payload + slot % RING_DEPTH * self.slots.stride()
        }
    }

    /// Where in its pages the consumed counter lies, the word that says that it is poisoned, the one that
    /// says which message is [wanted](Self::want), and its first slot.
    pub const OFFSETS: [usize; 4] = [
        offset_of!(Preamble, consumed),
        offset_of!(Preamble, flags) + offset_of!(Flags, poisoned),
        offset_of!(Preamble, flags) + offset_of!(Flags, wanted),
        size_of::<Preamble>(),
    ];

    /// Where in its pages a slot's header lies.
    pub fn header_offset(&self, slot: usize) -> usize {
        slot_offset(slot, self.slots)
    }

    /// How many messages its reader has released.
    pub fn consumed_count(&self) -> u32 {
        self.consumed().load(Ordering::Acquire)
    }

    /// Whether the message with this stamp has been published, however long ago.
    pub fn has_published(&self, stamp: u32) -> bool {
        counter_reached(self.stamp(stamp.wrapping_sub(1) as usize).load(Ordering::Acquire), stamp)
    }

    /// Asks the sender's kernel to fill the slot of the message with this stamp, if it has only told the
    /// reader's device where that lies. The reader must then take it from the ring, since nothing else
    /// says when the slot is no longer being filled.
    pub fn want(&self, stamp: Option<u32>) {
        let (word, wanted) = (&self.flags().wanted, stamp.map_or(0, |it| 1 << 32 | u64::from(it)));
        if word.load(Ordering::Relaxed) != wanted {
            word.store(wanted, Ordering::Relaxed);
        }
    }

    /// Whether its payloads [may have been overwritten](crate::Sender::poison).
    pub fn is_poisoned(&self) -> bool {
        self.flags().poisoned.load(Ordering::Acquire) != 0
    }

    /// Makes a message look published, to end the wait of a reader's device that will not trust it.
    pub fn forge_stamp(&self, stamp: u32) {
        self.stamp(stamp.wrapping_sub(1) as usize).store(stamp, Ordering::Release);
    }

    /// Gives every page memory.
    pub(crate) fn populate(&self) {
        let (start, len) = (self.start.as_ptr().cast(), ring_bytes(self.slots));
        // SAFETY: no contents change. An old kernel refuses, and leaves it to whoever pins them.
        let _ = unsafe { mm::madvise(start, len, Advice::LinuxPopulateWrite) };
    }

    #[inline]
    fn preamble(&self) -> &Preamble {
        // SAFETY: the segment is alive, and any bytes are a valid preamble, which is all atomics.
        unsafe { self.start.cast().as_ref() }
    }

    #[inline]
    pub(crate) fn flags(&self) -> &Flags {
        &self.preamble().flags.0
    }

    #[inline]
    pub(crate) fn header(&self, slot: usize) -> *mut Header {
        self.start.as_ptr().wrapping_add(slot_offset(slot % RING_DEPTH, self.slots)).cast()
    }

    #[inline]
    pub(crate) fn first_line(&self, slot: usize) -> *mut u8 {
        self.header(slot).cast()
    }

    /// Starts to take back the consumed counter, which the writer reads now and then, so that the next
    /// release need not wait for that.
    #[inline]
    pub(crate) fn prefetch_consumed(&self) {
        prefetch_for_writing(self.preamble().consumed.0.as_ptr().cast());
    }

    /// Where a payload of `len` bytes lies.
    #[inline]
    pub(crate) fn payload(&self, slot: usize, len: usize) -> *mut u8 {
        self.start.as_ptr().wrapping_add(self.payload_offset(slot, len))
    }

    /// What a transport must carry of a slot with `len` bytes of payload: all but the stamp.
    pub fn message(&self, slot: usize, len: usize) -> NonNull<[u8]> {
        let start = self.header_offset(slot % RING_DEPTH) + offset_of!(Header, len);
        let end = self.payload_offset(slot, len) + len.max(INLINE_BYTES);
        // SAFETY: the header is within the ring.
        NonNull::slice_from_raw_parts(unsafe { self.start.add(start) }, end - start)
    }

    /// # Safety
    ///
    /// The caller has reserved the slot.
    #[inline]
    pub(crate) unsafe fn write_header(&self, slot: usize, len: usize, fingerprint: &Fingerprint) {
        let header = self.header(slot);
        // SAFETY: the reader looks only at the stamp until the slot is published.
        unsafe {
            (*header).len = len as u32;
            (*header).fingerprint = *fingerprint;
        }
    }

    /// A slot's length and fingerprint.
    ///
    /// # Safety
    ///
    /// Nothing is writing the slot, as when it has been published and not yet released.
    #[inline]
    pub unsafe fn read_header(&self, slot: usize) -> (usize, Fingerprint) {
        let header = self.header(slot);
        // SAFETY: the writer leaves the slot alone until it is released.
        unsafe { ((*header).len as usize, (*header).fingerprint) }
    }
}

impl Counters for Ring {
    const DEPTH: u32 = RING_DEPTH as u32;

    #[inline]
    fn stamp(&self, slot: usize) -> &impl Counter {
        // SAFETY: the stamp is aligned, lives as long as the ring, and is only written atomically.
        unsafe { AtomicU32::from_ptr(&raw mut (*self.header(slot)).stamp) }
    }

    #[inline]
    fn consumed(&self) -> &impl Counter {
        &self.preamble().consumed.0
    }
}
