//! What a communicator holds on its device. It keeps all of it to its end.

use std::collections::hash_map::{Entry, HashMap};
use std::num::NonZeroU64;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::{fmt, mem};

use anyccl_control::{Export, Exporter, Failure, FailureKind, Import, LinkKey};
use anyccl_hal::{Device, Error, EventHandle, ExportedMemory, MemoryKind, Result, StreamHandle};
use anyccl_kernels::Mailbox;
use anyccl_os::{lock, spawn};
use anyccl_transport::{LinkError, RING_DEPTH, Ring, SlotSize};

use super::health::Health;
use super::mapped::{Mapped, Slab, Words};
use super::{Arena, LaneCounters, discard};
use crate::Fault;

/// One rank's memory, mappings and stream. Dropping it never waits for the device.
pub struct Resources {
    device: Arc<dyn Device>,
    held: Mutex<Vec<Held>>,
    /// The device's address for each ring that it has mapped, by the CPU's.
    rings: Mutex<HashMap<usize, usize>>,
    slab: Mutex<Slab>,
    kernel_states: Mutex<Arena>,
    inboxes: Mutex<HashMap<LinkKey, Inbox>>,
    /// The device's address for each peer's inbox, or why it cannot be had.
    imports: Mutex<HashMap<LinkKey, std::result::Result<usize, LinkError>>>,
    peer_pieces: Mutex<HashMap<NonZeroU64, Weak<PeerPiece>>>,
    /// Pollers take this lock, so it is never held across a driver call.
    spare_counters: Mutex<Vec<LaneCounters>>,
    spare_tables: Mutex<Vec<[u64; 2]>>,
    stream: Mutex<Option<StreamHandle>>,
    health: Mutex<Health>,
    poisoned: AtomicBool,
    in_doubt: Arc<AtomicBool>,
}

/// The slots or the mailbox of a direct link, in its reader's device memory.
struct Inbox {
    start: NonNull<u8>,
    held: Held,
    exports: Vec<Export>,
}

// SAFETY: any thread may use a device's addresses.
unsafe impl Send for Inbox {}

struct Held(Arc<dyn Device>, Thing);

enum Thing {
    Memory(NonNull<u8>, MemoryKind),
    Mapping(NonNull<u8>, #[expect(dead_code, reason = "keeps the pages")] Box<dyn Send>),
    Import(NonNull<u8>, #[expect(dead_code, reason = "keeps the peer's memory")] Box<dyn Send>),
    Stream(StreamHandle),
    Event(EventHandle),
}

// SAFETY: any thread may give these back.
unsafe impl Send for Held {}

impl Held {
    /// Without waiting for the device, and not at all if that may still use it.
    fn give_back(self, in_doubt: &AtomicBool) {
        if in_doubt.load(Ordering::Relaxed) {
            return mem::forget(self);
        }
        discard(&*self.0.clone(), move || {
            let _owned = &self;
            true
        });
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        let Self(device, thing) = self;
        // SAFETY: each came from this device, and every call that used it has drained. A failure
        // leaves nothing to do but leak.
        let _ = unsafe {
            match thing {
                Thing::Memory(ptr, kind) => device.free(*ptr, *kind),
                Thing::Mapping(start, _) => device.unmap_host(*start),
                Thing::Import(ptr, _) => device.release_import(*ptr),
                Thing::Stream(stream) => device.destroy_stream(*stream),
                Thing::Event(event) => device.destroy_event(*event),
            }
        };
    }
}

impl Resources {
    /// It holds nothing until a call needs it.
    pub fn new(device: Arc<dyn Device>) -> Self {
        Self {
            device,
            held: Mutex::default(),
            rings: Mutex::default(),
            slab: Mutex::default(),
            kernel_states: Mutex::default(),
            inboxes: Mutex::default(),
            imports: Mutex::default(),
            peer_pieces: Mutex::default(),
            spare_counters: Mutex::default(),
            spare_tables: Mutex::default(),
            stream: Mutex::default(),
            health: Mutex::default(),
            poisoned: AtomicBool::new(false),
            in_doubt: Arc::default(),
        }
    }

    /// The device that they are on.
    pub fn device(&self) -> &Arc<dyn Device> {
        &self.device
    }

    pub(crate) fn peer_piece(&self, id: NonZeroU64) -> Option<Arc<PeerPiece>> {
        lock(&self.peer_pieces).get(&id)?.upgrade()
    }

    fn hold(&self, thing: Thing) {
        lock(&self.held).push(Held(self.device.clone(), thing));
    }

    pub(crate) fn allocate(&self, bytes: usize, kind: MemoryKind) -> Result<*mut u8> {
        let ptr = self.device.allocate(bytes, kind)?;
        self.hold(Thing::Memory(ptr, kind));
        Ok(ptr.as_ptr())
    }

    /// The device's address for a ring, or null if it cannot map host memory. A link to the rank
    /// itself has one ring for both ends.
    pub(crate) fn map_ring(&self, ring: &Ring) -> Result<*mut u8> {
        let (mut rings, key) = (lock(&self.rings), ring.pages().addr().get());
        if let Some(&known) = rings.get(&key) {
            return Ok(known as *mut u8);
        }
        // SAFETY: they are whole pages, and the clone keeps them mapped.
        unsafe { self.map_pages(ring.pages(), ring.clone()) }
            .inspect(|&it| _ = rings.insert(key, it as usize))
    }

    /// The same for any whole pages.
    ///
    /// # Safety
    ///
    /// They last as long as `owner`.
    unsafe fn map_pages(
        &self,
        pages: NonNull<[u8]>,
        owner: impl Send + 'static,
    ) -> Result<*mut u8> {
        // SAFETY: the caller's promise.
        match unsafe { self.device.map_host(pages.cast(), pages.len()) } {
            Ok(mapped) => {
                self.hold(Thing::Mapping(pages.cast(), Box::new(owner)));
                Ok(mapped.as_ptr())
            }
            Err(Error::Unsupported(why)) => {
                tracing::debug!("payloads will be staged: {why}");
                Ok(std::ptr::null_mut())
            }
            Err(error) => Err(error),
        }
    }

    /// Words for the CPU and the device. [`Error::Unsupported`] if the device cannot map memory of the kind
    /// that rings are in.
    pub(crate) fn share<T: Words>(&self) -> Result<Mapped<T>> {
        // SAFETY: they are whole pages, which their owner keeps.
        lock(&self.slab).take(|pages, owner| unsafe { self.map_pages(pages, owner) })
    }

    /// An event that lasts as long as the rest.
    pub(crate) fn event(&self) -> Result<EventHandle> {
        self.device.create_event().inspect(|&event| self.hold(Thing::Event(event)))
    }

    /// Device memory for what the executor kernel keeps between launches.
    pub(crate) fn kernel_state(&self, bytes: usize) -> Result<u64> {
        let allocate = |bytes| self.allocate(bytes, MemoryKind::Device);
        lock(&self.kernel_states).take(bytes, allocate).map(|it| it as u64)
    }

    /// Where a peer's [inbox](Self::inbox) lies, once `take` has given it. Both directions may ask.
    pub(crate) fn import(
        &self,
        link: LinkKey,
        take: impl FnOnce() -> std::result::Result<Option<Import>, LinkError>,
    ) -> std::result::Result<Option<*mut u8>, Fault> {
        let known = match lock(&self.imports).entry(link) {
            Entry::Occupied(entry) => entry.get().clone(),
            Entry::Vacant(entry) => match take() {
                Ok(None) => return Ok(None),
                Ok(Some(import)) => {
                    // SAFETY: a rank with this backend exported it, and keeps it while the import lasts.
                    let ptr = unsafe { self.device.import(&import.memory) }?;
                    self.hold(Thing::Import(ptr, Box::new(import)));
                    entry.insert(Ok(ptr.as_ptr() as usize)).clone()
                }
                Err(error) => entry.insert(Err(error)).clone(),
            },
        };
        known.map(|start| Some(start as *mut u8)).map_err(|error| Fault::Link(link.peer, error))
    }

    /// Where a direct link's slots lie, or its [mailbox](LinkKey::mailbox). Either end may be the first
    /// to ask.
    pub(crate) fn inbox(
        &self,
        link: LinkKey,
        size: SlotSize,
        guard: Option<Export>,
    ) -> Result<NonNull<u8>> {
        let mut inboxes = lock(&self.inboxes);
        let inbox = match inboxes.entry(link) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let bytes =
                    if link.is_mailbox() { Mailbox::BYTES } else { RING_DEPTH * size.bytes() };
                let bytes = bytes.max(anyccl_hal::LEAST_EXPORT_BYTES);
                let start = self.device.allocate(bytes, MemoryKind::Device)?;
                let held = Held(self.device.clone(), Thing::Memory(start, MemoryKind::Device));
                entry.insert(Inbox { start, held, exports: Vec::new() })
            }
        };
        inbox.exports.extend(guard);
        Ok(inbox.start)
    }

    /// The stream for calls that have none. Nothing on it waits, so they can all share it.
    pub(crate) fn stream(&self) -> Result<StreamHandle> {
        let mut known = lock(&self.stream);
        if let Some(stream) = *known {
            return Ok(stream);
        }
        Ok(*known.insert(self.another_stream()?))
    }

    /// A new stream that lasts as long as the rest.
    pub(crate) fn another_stream(&self) -> Result<StreamHandle> {
        self.device.create_stream().inspect(|&stream| self.hold(Thing::Stream(stream)))
    }

    pub(crate) fn take_counters(&self) -> Result<LaneCounters> {
        const AT_ONCE: usize = 256;
        if let Some(counters) = lock(&self.spare_counters).pop() {
            return Ok(counters);
        }
        let start = self.allocate(AT_ONCE * LaneCounters::BYTES, MemoryKind::Pinned)?;
        // SAFETY: each has its own part of pinned memory, which lasts as long as `self`.
        let nth = |nth| unsafe { LaneCounters::new(start.add(nth * LaneCounters::BYTES)) };
        lock(&self.spare_counters).extend((1..AT_ONCE).map(nth));
        Ok(nth(0))
    }

    /// The device has done all that was queued with them.
    pub(crate) fn return_counters(&self, counters: LaneCounters) {
        lock(&self.spare_counters).push(counters);
    }

    /// Pinned memory for so many of a dispatcher's tables, and device memory for one. All ask for the same.
    pub(crate) fn take_tables(&self, tables: usize, bytes: usize) -> Result<[u64; 2]> {
        if let Some(spare) = lock(&self.spare_tables).pop() {
            return Ok(spare);
        }
        Ok([self.allocate(tables * bytes, MemoryKind::Pinned)? as u64, self.kernel_state(bytes)?])
    }

    /// The device has done all that was queued with them.
    pub(crate) fn return_tables(&self, tables: [u64; 2]) {
        lock(&self.spare_tables).push(tables);
    }

    /// From now on the device may run commands that were never admitted, over any scratch or slot.
    pub(crate) fn poison(&self) {
        self.poisoned.store(true, Ordering::SeqCst);
    }

    pub(crate) fn is_poisoned(&self) -> bool {
        self.poisoned.load(Ordering::SeqCst)
    }

    /// Why the device will run nothing more, once that is known. Ask while a wait for it is idle. Another
    /// thread then looks now and then, so that this one makes no driver call.
    pub(crate) fn loss(self: &Arc<Self>) -> Option<Error> {
        lock(&self.health).ask(|| {
            let this = self.clone();
            let look = move || {
                let found = this.look().inspect_err(|_| this.leak());
                *lock(&this.health) = found.map_or_else(Health::Lost, |()| Health::Unasked);
            };
            spawn("anyccl-health", look).is_ok()
        })
    }

    /// A backend may answer for an idle stream without asking its driver, so this gives it work.
    fn look(&self) -> Result<()> {
        let (device, stream) = (self.device(), self.stream()?);
        // SAFETY: the resources keep their stream, and the event is destroyed after its last use.
        unsafe {
            if !device.query_stream(stream)? {
                return Ok(());
            }
            let event = device.create_event()?;
            device.record_event(event, stream).and(device.destroy_event(event))
        }
    }

    /// There is no telling when the device is done, so nothing waits for that or is given back.
    pub(crate) fn leak(&self) {
        self.in_doubt.store(true, Ordering::Relaxed);
    }

    pub(crate) fn is_leaked(&self) -> bool {
        self.in_doubt.load(Ordering::Relaxed)
    }
}

impl Exporter for Resources {
    fn export(
        &self,
        link: LinkKey,
        size: SlotSize,
        guard: Export,
    ) -> std::result::Result<ExportedMemory, Failure> {
        // SAFETY: it is the start of a device allocation, which outlives its export.
        let export = |start| unsafe { self.device.export(start) };
        self.inbox(link, size, Some(guard)).and_then(export).map_err(|error| {
            let peer = link.peer;
            FailureKind::System.because(format!("cannot open a link from rank {peer}: {error}"))
        })
    }

    fn map(
        self: Arc<Self>,
        piece: &ExportedMemory,
        id: Option<NonZeroU64>,
        guard: Arc<OwnedFd>,
    ) -> Option<(u64, Box<dyn Send>)> {
        // SAFETY: a rank with this backend exported it, and keeps it while the guard is open.
        let ptr = unsafe { self.device.import(piece) }.ok()?;
        let held = Held(self.device.clone(), Thing::Import(ptr, Box::new(guard)));
        let (address, held) = (ptr.as_ptr() as u64, Mutex::new(Some(held)));
        let piece = Arc::new(PeerPiece { address, in_doubt: self.in_doubt.clone(), held });
        let mut known = lock(&self.peer_pieces);
        known.retain(|_, piece| piece.strong_count() > 0);
        known.extend(id.map(|id| (id, Arc::downgrade(&piece))));
        Some((address, Box::new(piece)))
    }
}

/// A piece of a peer's registered memory, which the peer keeps while this lasts.
pub struct PeerPiece {
    /// This device's.
    pub address: u64,
    /// Its communicator's, whose other resources it may outlast.
    in_doubt: Arc<AtomicBool>,
    held: Mutex<Option<Held>>,
}

impl Drop for PeerPiece {
    fn drop(&mut self) {
        lock(&self.held).take().into_iter().for_each(|held| held.give_back(&self.in_doubt));
    }
}

impl Drop for Resources {
    fn drop(&mut self) {
        let (held, inboxes) =
            (mem::take(&mut *lock(&self.held)), mem::take(&mut *lock(&self.inboxes)));
        if self.is_leaked() {
            return mem::forget((held, inboxes));
        }
        // These include this rank's own imports, for which its peers' inboxes wait.
        held.into_iter().for_each(|held| held.give_back(&self.in_doubt));
        for Inbox { held, exports, .. } in inboxes.into_values() {
            discard(&*self.device, move || {
                let _owned = &held;
                exports.iter().all(Export::has_ended)
            });
        }
    }
}

impl fmt::Debug for Resources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Resources").field("device", self.device.info()).finish_non_exhaustive()
    }
}
