//! Writing messages into a link.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use anyccl_hal::counter_reached;

use super::reply::NextHeader;
use crate::payload::cma::Cookie;
use crate::payload::reference::{Reference, SentFiles};
use crate::payload::{
    Backing, Capabilities, NodePool, Origin, PoolAccess, PoolBuffer, Protocol, choose_protocol,
};
use crate::ring::{BY_REFERENCE, FORM, IN_POOL, IN_SLOT, INLINE_BYTES};
use crate::{
    COUNTER_START, Connection, Fingerprint, LinkError, Outbound, Producer, RING_DEPTH, Ring, Watch,
};

/// The writing end of a link.
#[derive(Debug)]
pub struct Sender {
    ring: Ring,
    producer: Producer,
    transport: Box<dyn Outbound>,
    is_buffered: bool,
    can_gather: bool,
    /// With none, the reader takes payloads only in slots.
    indirect: Option<Box<Indirect>>,
    has_zero_copy_pending: bool,
    next: Payload,
    pub(super) next_header: NextHeader,
}

/// What it takes to send payloads that lie outside the ring.
#[derive(Debug)]
struct Indirect {
    connection: Arc<Connection>,
    pool: Option<PoolAccess>,
    files: SentFiles,
    cookie: Option<Cookie>,
    /// For each slot, the address and length that it has given for cross-memory attach since all was
    /// last read.
    addresses: [Option<(u64, usize)>; RING_DEPTH],
}

/// Where the next message's payload lies.
#[derive(Debug, Default)]
enum Payload {
    #[default]
    InSlot,
    InPool(PoolBuffer),
    Referenced(Reference),
    ToGather(*const u8),
}

// SAFETY: it only holds the pointer; whoever publishes the message vouches for it.
unsafe impl Send for Payload {}

impl Sender {
    pub(super) fn new(ring: Ring, transport: Box<dyn Outbound>, is_buffered: bool) -> Self {
        Self {
            ring,
            producer: Producer::starting_at(COUNTER_START),
            can_gather: transport.can_gather(),
            transport,
            is_buffered,
            indirect: None,
            has_zero_copy_pending: false,
            next: Payload::InSlot,
            next_header: NextHeader::default(),
        }
    }

    pub(super) fn allow_indirect_payloads(
        &mut self,
        connection: Arc<Connection>,
        pool: Option<&Arc<NodePool>>,
    ) {
        let (pool, cookie) = (pool.map(PoolAccess::to), Cookie::post(&self.ring.flags().cma));
        let (files, addresses) = Default::default();
        self.indirect = Some(Box::new(Indirect { connection, pool, files, cookie, addresses }));
    }

    /// What it can do at present.
    #[inline(always)]
    pub fn capabilities(&self) -> Capabilities {
        let indirect = self.indirect.as_deref();
        Capabilities {
            pool: indirect.is_some_and(|it| it.pool.is_some()),
            gather: self.can_gather,
            mapped: indirect.is_some(),
            cross_memory: indirect.is_some_and(|it| it.cookie.is_some())
                && self.ring.flags().cma.is_enabled(),
        }
    }

    /// The ring that it writes.
    pub fn ring(&self) -> &Ring {
        &self.ring
    }

    /// Whether published messages can linger in this process until they are [flushed](Self::flush).
    #[inline]
    pub fn is_buffered(&self) -> bool {
        self.is_buffered
    }

    /// Makes the next message the one that follows `count` others. It is for a rank whose device has
    /// several under way, or sends by itself.
    pub fn seek(&mut self, count: u32) {
        self.producer = Producer::resuming_at(count);
    }

    /// Whether the next message has a free slot.
    #[inline]
    pub fn has_slot(&mut self, watch: &mut Watch) -> Result<bool, LinkError> {
        Ok(self.producer.has_slot(&self.ring, 0) || self.has_slot_when_full(0, watch)?)
    }

    fn has_slot_when_full(&mut self, ahead: u32, watch: &mut Watch) -> Result<bool, LinkError> {
        self.progress(watch)?;
        let ended = if watch.is_armed() { self.transport.arm(watch) } else { None };
        match (self.producer.has_slot(&self.ring, ahead), ended) {
            (false, Some(error)) => Err(error),
            (has_slot, _) => Ok(has_slot),
        }
    }

    /// Where the next message's slot holds a payload of `len` bytes, unless it holds only headers.
    #[inline]
    pub fn slot(&self, len: usize) -> *mut u8 {
        self.ring.payload(self.producer.slot::<Ring>(), len)
    }

    /// Decides how the next payload travels, and gives the place to write it unless it stays at its
    /// origin. A pool buffer that was `received` with the same bytes, or with an operand, is taken
    /// if it can serve. The message has a slot, and must be the next to be published.
    #[inline(always)]
    pub fn prepare(
        &mut self,
        len: usize,
        origin: Option<Origin<'_>>,
        received: &mut Option<PoolBuffer>,
    ) -> Option<*mut u8> {
        let protocol = choose_protocol(len, self.capabilities(), origin);
        let (payload, place) = match protocol {
            Protocol::Inline | Protocol::Slot => (None, None),
            _ => self.prepare_outside_slot(protocol, origin, received).unzip(),
        };
        self.next = payload.unwrap_or_default();
        place.unwrap_or(Some(self.slot(len)))
    }

    /// `None` if there is no buffer, or if a descriptor cannot be passed now.
    fn prepare_outside_slot(
        &mut self,
        protocol: Protocol,
        origin: Option<Origin<'_>>,
        received: &mut Option<PoolBuffer>,
    ) -> Option<(Payload, Option<*mut u8>)> {
        if protocol == Protocol::Gather {
            return Some((Payload::ToGather(origin?.start), None));
        }
        let Indirect { connection, pool, files, .. } = self.indirect.as_deref_mut()?;
        if protocol == Protocol::Pool {
            let (buffer, place) = pool.as_mut()?.acquire(received, connection)?;
            return Some((Payload::InPool(buffer), Some(place)));
        }
        let Origin { start, backing } = origin?;
        let reference = match backing? {
            Backing::File(file) => files.refer(file, start, connection)?,
            Backing::Process => Reference::to_address(start),
        };
        Some((Payload::Referenced(reference), None))
    }

    /// Sends the next message.
    ///
    /// # Safety
    ///
    /// It has a slot, and `len` is at most a slot's size. The payload lies where it was
    /// [prepared](Self::prepare), or else in the slot. An origin with a backing does not change until
    /// it [has been read](Self::is_zero_copy_done), or has been [revoked](Self::revoke_zero_copy).
    #[inline(always)]
    pub unsafe fn publish(
        &mut self,
        len: usize,
        fingerprint: &Fingerprint,
        watch: &mut Watch,
    ) -> Result<(), LinkError> {
        let slot = self.producer.slot::<Ring>();
        // SAFETY: the caller's promise, and a buffer's number or a reference fits inline.
        unsafe {
            let form = match mem::take(&mut self.next) {
                Payload::InSlot => IN_SLOT,
                Payload::InPool(buffer) => {
                    self.slot(0).cast::<u32>().write(buffer.0);
                    IN_POOL
                }
                Payload::Referenced(reference) => {
                    self.slot(0).cast::<Reference>().write(reference);
                    self.has_zero_copy_pending = true;
                    if let Some(indirect) = &mut self.indirect {
                        indirect.addresses[slot] = reference.address().map(|it| (it, len));
                    }
                    BY_REFERENCE
                }
                Payload::ToGather(source) => return self.gather(source, len, fingerprint, watch),
            };
            self.ring.write_header(slot, form * FORM + len, fingerprint);
        }
        self.producer.publish(&self.ring);
        self.wake_reader();
        let header = self.ring.first_line(self.producer.slot::<Ring>());
        self.next_header.note_sent(header, len <= INLINE_BYTES);
        // Fetching the consumed counter now overlaps with the wait for a reply.
        self.producer.has_slot(&self.ring, 0);
        self.progress(watch).map(drop)
    }

    /// Only what the transport does not take now is copied into the slot.
    ///
    /// # Safety
    ///
    /// As for [`publish`](Self::publish), and `source` has the payload.
    #[inline(never)]
    unsafe fn gather(
        &mut self,
        source: *const u8,
        len: usize,
        fingerprint: &Fingerprint,
        watch: &mut Watch,
    ) -> Result<(), LinkError> {
        // Earlier messages are in the way until they have gone.
        self.progress(watch)?;
        let (slot, place) = (self.producer.slot::<Ring>(), self.slot(len));
        // SAFETY: the caller's promise. Such a transport reads the slot only when it is called.
        unsafe {
            self.ring.write_header(slot, len, fingerprint);
            self.producer.publish(&self.ring);
            let sent = self.transport.gather(slot, source, watch)?;
            place.add(sent).copy_from_nonoverlapping(source.add(sent), len - sent);
        }
        Ok(())
    }

    /// Sends a copy of the bytes at `source`, which is free again when this returns.
    ///
    /// # Safety
    ///
    /// The message has a slot that holds payloads, and `source` has `len` bytes, at most a slot's.
    pub unsafe fn send(
        &mut self,
        source: *const u8,
        len: usize,
        fingerprint: &Fingerprint,
        watch: &mut Watch,
    ) -> Result<(), LinkError> {
        let place = self.prepare(len, Some(Origin { start: source, backing: None }), &mut None);
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(place) = place.filter(|_| len > 0) {
                place.copy_from_nonoverlapping(source, len);
            }
            self.publish(len, fingerprint, watch)
        }
    }

    /// There is no fence between the caller's store and this load, since it would cost as much as the
    /// message. A wake-up can thus be missed, and every sleep has a limit.
    #[inline(always)]
    fn wake_reader(&self) {
        if self.ring.flags().reader_asleep.load(Ordering::Relaxed) != 0 {
            self.transport.wake();
        }
    }

    /// Whether the reader is done with every zero-copy payload. It may need help with that, so a call
    /// that has sent one must ask this whatever else it waits for.
    pub fn is_zero_copy_done(&mut self, watch: &mut Watch) -> Result<bool, LinkError> {
        const LAST: u32 = RING_DEPTH as u32 - 1;
        if !self.has_zero_copy_pending {
            return Ok(true);
        }
        // The reader released all that it could before it declined a message.
        let is_declined = self.ring.flags().cma.take_declined();
        if self.producer.has_slot(&self.ring, LAST) || self.has_slot_when_full(LAST, watch)? {
            self.has_zero_copy_pending = false;
            self.forget_addresses();
        } else if is_declined {
            self.fill_oldest_slot()?;
            watch.note_progress();
        } else if self.ring.flags().cma.is_declined() {
            // That may have come just before this round asked for a wake-up.
            watch.note_progress();
        }
        Ok(!self.has_zero_copy_pending)
    }

    fn forget_addresses(&mut self) {
        self.indirect.iter_mut().for_each(|indirect| indirect.addresses = [None; RING_DEPTH]);
    }

    /// Sends the bytes themselves in place of an address that the reader could not use.
    #[cold]
    fn fill_oldest_slot(&mut self) -> Result<(), LinkError> {
        let slot = self.producer.oldest_slot::<Ring>();
        let given = self.indirect.as_mut().and_then(|indirect| indirect.addresses[slot].take());
        let (address, len) = given.ok_or(LinkError::Garbled)?;
        let source = std::ptr::with_exposed_provenance(address as usize);
        // SAFETY: the bytes have not been revoked, and the reader has left the slot.
        unsafe {
            self.ring.payload(slot, len).copy_from_nonoverlapping(source, len);
            self.ring.write_header(slot, len, &self.ring.read_header(slot).1);
        }
        self.producer.publish_oldest(&self.ring);
        self.wake_reader();
        Ok(())
    }

    /// Takes back the zero-copy payloads of a call that has failed. What was copied still arrives.
    pub fn revoke_zero_copy(&mut self) {
        self.forget_addresses();
        if self.has_zero_copy_pending {
            self.ring.flags().revoked.store(1, Ordering::Relaxed);
            // The caller's next stores must not pass that.
            fence(Ordering::SeqCst);
        }
    }

    /// Says that any payload may be overwritten from now on. A failed rank does this before it lets
    /// its device run the writes that it had queued, and sends no more.
    pub fn poison(&self) {
        self.ring.flags().poisoned.store(1, Ordering::SeqCst);
        self.transport.poison();
    }

    /// Pushes published messages on, and says whether all will now arrive with no more help.
    pub fn flush(&mut self, watch: &mut Watch) -> Result<bool, LinkError> {
        if self.progress(watch)? {
            return Ok(true);
        }
        let ended = if watch.is_armed() { self.transport.arm(watch) } else { None };
        ended.map_or(Ok(false), Err)
    }

    #[inline(always)]
    fn progress(&mut self, watch: &mut Watch) -> Result<bool, LinkError> {
        if self.is_buffered { self.transport.progress(watch) } else { Ok(true) }
    }

    /// Carries on what a device has published by itself, and says whether the consumed counter has
    /// reached what the device `wanted`. With `has_moved` it wakes a reader that sleeps.
    pub fn proxy(
        &mut self,
        wanted: Option<u32>,
        has_moved: bool,
        watch: &mut Watch,
    ) -> Result<bool, LinkError> {
        if has_moved {
            self.wake_reader();
        }
        self.progress(watch)?;
        let has_slot = || wanted.is_none_or(|it| counter_reached(self.ring.consumed_count(), it));
        let ended = if watch.is_armed() && !has_slot() { self.transport.arm(watch) } else { None };
        match (has_slot(), ended) {
            (false, Some(error)) => Err(error),
            (has_slot, _) => Ok(has_slot),
        }
    }
}
