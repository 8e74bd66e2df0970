//! Writing messages into a link.

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use anyccl_hal::counter_reached;
use rustix::event::PollFlags;

use super::LinkError;
use super::carrier::Carrier;
use super::commons::{Access, Booking, Parcel};
use super::cursor::{COUNTER_START, Producer};
use super::foreign::{SINGLE_COPY_BYTES, Witness};
use super::header::{BY_REFERENCE, FORM, Fingerprint, IN_COMMONS, IN_SPARE, INLINE_BYTES};
use super::reference::{Home, Offers, Reference};
use super::ring::{RING_DEPTH, Ring};
use super::spares::Spares;
use super::tcp::Outbound;
use super::watch::Watch;

/// The writing end of a link.
#[derive(Debug)]
pub struct Sender {
    ring: Ring,
    producer: Producer,
    carrier: Carrier<Outbound>,
    /// With none, the reader takes only plain bytes.
    offers: Option<Box<Offers>>,
    witness: Option<Witness>,
    has_lent: bool,
    /// For each slot, the address and length of the ordinary memory that it has lent since all was last back.
    addresses: [Option<(u64, usize)>; RING_DEPTH],
    spares: Option<Arc<Spares>>,
    pub(super) commons: Option<Access>,
    reserved: Room,
}

/// Where the next message's payload lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Room {
    Slot,
    Spare(usize),
    Common(Booking),
}

impl Sender {
    pub(super) fn new(ring: Ring, carrier: Carrier<Outbound>) -> Self {
        Self {
            ring,
            producer: Producer::starting_at(COUNTER_START),
            carrier,
            offers: None,
            witness: None,
            has_lent: false,
            addresses: [None; RING_DEPTH],
            spares: None,
            commons: None,
            reserved: Room::Slot,
        }
    }

    pub(super) fn using(self, spares: Option<Arc<Spares>>) -> Self {
        Self { spares, ..self }
    }

    /// The reader is a CPU that shares this host's memory.
    pub(crate) fn allow_references(&mut self) {
        self.offers = Some(Box::default());
        self.witness = Witness::post(&self.ring.flags().terms);
    }

    /// Whether the reader [welcomes](super::Receiver::welcome_addresses) addresses in this process.
    pub fn can_be_read(&self) -> bool {
        self.witness.is_some() && self.ring.flags().terms.is_welcome()
    }

    /// The ring that it writes.
    pub fn ring(&self) -> &Ring {
        &self.ring
    }

    /// Where to write the next message's `len` bytes, at most a slot's, if there is room. Only
    /// the last place given counts. A direct link's payloads lie elsewhere.
    #[inline]
    pub fn reserve(&mut self, len: usize, watch: &mut Watch) -> Result<Option<*mut u8>, LinkError> {
        if !self.has_room(0, watch)? {
            return Ok(None);
        }
        let spares = self.spares.as_deref().filter(|_| len > INLINE_BYTES);
        let spare = spares.and_then(Spares::warmest);
        self.reserved = spare.map_or(Room::Slot, Room::Spare);
        Ok(Some(match spares.zip(spare) {
            Some((spares, room)) => spares.place(room),
            None => self.ring.payload(self.producer.slot::<Ring>(), len),
        }))
    }

    /// Trades the place that has been reserved for a room of the commons, if it can: for the one that
    /// was `received` on another link, or else for a free one. If it gives a place, the next message
    /// must be [published](Self::publish) there, and that link must [let go](super::Receiver::let_go).
    pub fn reserve_parcel(&mut self, received: Option<Parcel>) -> Option<*mut u8> {
        let Carrier::Shared(connection) = &self.carrier else { return None };
        let (booking, place) = self.commons.as_mut()?.dispatch(received, connection)?;
        self.reserved = Room::Common(booking);
        Some(place)
    }

    /// Whether another core was the last to read the place that has been reserved.
    #[inline]
    pub fn writes_into_readers_cache(&self) -> bool {
        match self.reserved {
            Room::Slot => !self.carrier.is_pumped(),
            Room::Spare(_) => false,
            Room::Common(booking) => !booking.is_warm,
        }
    }

    /// Whether there is room for the message that comes `ahead` places after the next, which is
    /// less than [`RING_DEPTH`].
    #[inline]
    pub fn has_room(&mut self, ahead: u32, watch: &mut Watch) -> Result<bool, LinkError> {
        Ok(self.producer.has_room(&self.ring, ahead) || self.has_room_when_full(ahead, watch)?)
    }

    fn has_room_when_full(&mut self, ahead: u32, watch: &mut Watch) -> Result<bool, LinkError> {
        self.pump(watch)?;
        let ended = if watch.is_armed() { self.watch(watch) } else { None };
        match (self.producer.has_room(&self.ring, ahead), ended) {
            (false, Some(error)) => Err(error),
            (has_room, _) => Ok(has_room),
        }
    }

    /// Sends the message.
    ///
    /// # Safety
    ///
    /// There is room for it, and `len` is at most a slot's size. Any payload lies in the place that
    /// was last reserved.
    #[inline]
    pub unsafe fn publish(
        &mut self,
        len: usize,
        fingerprint: &Fingerprint,
        watch: &mut Watch,
    ) -> Result<(), LinkError> {
        let form = match self.reserved {
            Room::Slot => 0,
            Room::Spare(room) => {
                self.spares.iter().for_each(|spares| spares.give_away(room));
                IN_SPARE + room
            }
            Room::Common(booking) => IN_COMMONS + booking.parcel.0 as usize,
        };
        // SAFETY: the caller's promise.
        unsafe { self.publish_as(form, len, fingerprint, watch) }
    }

    /// # Safety
    ///
    /// As for [`publish`](Self::publish), and the payload lies where `form` says.
    #[inline]
    unsafe fn publish_as(
        &mut self,
        form: usize,
        len: usize,
        fingerprint: &Fingerprint,
        watch: &mut Watch,
    ) -> Result<(), LinkError> {
        self.reserved = Room::Slot;
        let slot = self.producer.slot::<Ring>();
        // SAFETY: the caller has reserved the slot.
        unsafe { self.ring.write_header(slot, form * FORM + len, fingerprint) };
        self.producer.publish(&self.ring);
        self.carrier.wake_peer(&self.ring.flags().reader_asleep);
        self.ring.prefetch_head(self.producer.slot::<Ring>());
        self.pump(watch).map(drop)
    }

    /// Whether [`publish_from`](Self::publish_from) can spare a message of `len` bytes its slot.
    #[inline]
    pub fn streams(&self, len: usize) -> bool {
        matches!(self.carrier, Carrier::Tcp(..)) && len > INLINE_BYTES
    }

    /// Sends a message whose payload is at `source`, which is free again when this returns.
    ///
    /// # Safety
    ///
    /// As for [`publish`](Self::publish), the link is not direct, and `source` has `len` bytes that lie
    /// outside the ring.
    pub unsafe fn publish_from(
        &mut self,
        source: *const u8,
        len: usize,
        fingerprint: &Fingerprint,
        watch: &mut Watch,
    ) -> Result<(), LinkError> {
        // Earlier frames are in the way until they have gone.
        self.pump(watch)?;
        let (slot, streams) = (self.producer.slot::<Ring>(), self.streams(len));
        // SAFETY: the caller's promise.
        unsafe {
            let (true, Carrier::Tcp(connection, outbound)) = (streams, &mut self.carrier) else {
                self.ring.payload(slot, len).copy_from_nonoverlapping(source, len);
                return self.publish_as(0, len, fingerprint, watch);
            };
            self.ring.write_header(slot, len, fingerprint);
            self.producer.publish(&self.ring);
            outbound.pump_from(&self.ring, (slot, len), source, connection, watch)
        }
    }

    /// A way for the reader to find the `len` bytes at `place`, if it takes such messages. The next
    /// message must then be [lent](Self::lend) with it.
    #[inline]
    pub fn refer(&mut self, home: &Home, place: *const u8, len: usize) -> Option<Reference> {
        match (home, &mut self.offers, &self.carrier) {
            (Home::File(file), Some(offers), Carrier::Shared(connection)) => {
                offers.refer(file, place, connection)
            }
            (Home::Process, ..) => (len >= SINGLE_COPY_BYTES && self.can_be_read())
                .then(|| Reference::to_address(place)),
            _ => None,
        }
    }

    /// Sends a message whose payload stays where it is.
    ///
    /// # Safety
    ///
    /// As for [`publish`](Self::publish). The bytes do not change until the reader has
    /// [returned](Self::has_all_back) them, or they have been [recalled](Self::recall).
    pub unsafe fn lend(
        &mut self,
        reference: Reference,
        len: usize,
        fingerprint: &Fingerprint,
        watch: &mut Watch,
    ) -> Result<(), LinkError> {
        self.has_lent = true;
        self.addresses[self.producer.slot::<Ring>()] = reference.address().map(|it| (it, len));
        // SAFETY: the caller's promise, and a reference fits inline.
        unsafe {
            self.ring.payload(self.producer.slot::<Ring>(), 0).cast::<Reference>().write(reference);
            self.publish_as(BY_REFERENCE, len, fingerprint, watch)
        }
    }

    /// Whether the reader is done with all that was lent. It may need help with that, so a call that has
    /// lent must ask this whatever else it waits for.
    #[inline]
    pub fn has_all_back(&mut self, watch: &mut Watch) -> Result<bool, LinkError> {
        if !self.has_lent {
            return Ok(true);
        }
        // The reader released all that it could before it handed a slot back.
        let is_handed_back = self.ring.flags().terms.take_back();
        if self.has_room(RING_DEPTH as u32 - 1, watch)? {
            (self.has_lent, self.addresses) = (false, [None; RING_DEPTH]);
        } else if is_handed_back {
            self.fill_oldest_slot()?;
            watch.note_progress();
        } else if self.ring.flags().terms.is_handed_back() {
            // That may have come just before this round asked for a wake-up.
            watch.note_progress();
        }
        Ok(!self.has_lent)
    }

    /// Sends the bytes themselves in place of an address that the reader could not use.
    #[cold]
    fn fill_oldest_slot(&mut self) -> Result<(), LinkError> {
        let slot = self.producer.oldest_slot::<Ring>();
        let (address, len) = self.addresses[slot].take().ok_or(LinkError::Garbled)?;
        let source = std::ptr::with_exposed_provenance(address as usize);
        // SAFETY: the bytes are still lent, and the reader has left the slot.
        unsafe {
            self.ring.payload(slot, len).copy_from_nonoverlapping(source, len);
            self.ring.write_header(slot, len, &self.ring.read_header(slot).1);
        }
        self.producer.publish_oldest(&self.ring);
        self.carrier.wake_peer(&self.ring.flags().reader_asleep);
        Ok(())
    }

    /// Takes back what is still lent, for a call that has failed. What was copied still arrives.
    pub fn recall(&mut self) {
        self.addresses = [None; RING_DEPTH];
        if self.has_lent {
            self.ring.flags().recalled.store(1, Ordering::Relaxed);
            // The caller's next stores must not pass that.
            fence(Ordering::SeqCst);
        }
    }

    /// Says that any payload may be overwritten from now on. A failed rank does this before it lets
    /// its device run the writes that it had queued, and sends no more.
    pub fn spoil(&self) {
        self.ring.spoil();
        if let Carrier::Fabric(_, link) = &self.carrier {
            link.spoil();
        }
    }

    /// Whether published messages can linger in this process until they are flushed.
    #[inline]
    pub fn needs_flushing(&self) -> bool {
        self.carrier.is_pumped()
    }

    /// Pushes published messages on, and says whether all will now arrive with no more help.
    pub fn flush(&mut self, watch: &mut Watch) -> Result<bool, LinkError> {
        if self.pump(watch)? {
            return Ok(true);
        }
        let ended = if watch.is_armed() { self.watch(watch) } else { None };
        ended.map_or(Ok(false), Err)
    }

    #[inline]
    fn pump(&mut self, watch: &mut Watch) -> Result<bool, LinkError> {
        match &mut self.carrier {
            Carrier::Local | Carrier::Shared(_) => Ok(true),
            Carrier::Tcp(connection, outbound) => outbound.pump(&self.ring, connection, watch),
            Carrier::Fabric(connection, link) => Ok(link.pump(connection, watch)),
        }
    }

    fn watch(&self, watch: &mut Watch) -> Option<LinkError> {
        self.carrier.watch(watch, &self.ring.flags().writer_asleep, PollFlags::OUT)
    }

    /// Carries on what a device has published by itself, and says whether the consumed counter has reached
    /// what the device `wanted`. With `has_moved` it wakes a reader that sleeps.
    pub fn relay(
        &mut self,
        wanted: Option<u32>,
        has_moved: bool,
        watch: &mut Watch,
    ) -> Result<bool, LinkError> {
        if has_moved {
            self.carrier.wake_peer(&self.ring.flags().reader_asleep);
        }
        self.pump(watch)?;
        let has_room = || wanted.is_none_or(|it| counter_reached(self.ring.consumed_count(), it));
        let ended = if watch.is_armed() && !has_room() { self.watch(watch) } else { None };
        match (has_room(), ended) {
            (false, Some(error)) => Err(error),
            (has_room, _) => Ok(has_room),
        }
    }

    /// Goes on from where the device stopped, after `count` messages.
    pub fn resume_at(&mut self, count: u32) {
        self.producer = Producer::resuming_at(count);
    }
}
