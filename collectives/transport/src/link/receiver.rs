//! Reading messages from a link.

use std::cell::OnceCell;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use rustix::event::PollFlags;

use super::carrier::Carrier;
use super::commons::{Access, Parcel};
use super::cursor::{COUNTER_START, Consumer};
use super::foreign::{Process, SINGLE_COPY_BYTES};
use super::header::{BY_REFERENCE, FORM, Fingerprint, IN_COMMONS, IN_SPARE, INLINE_BYTES};
use super::reference::{Reference, Views};
use super::ring::{RING_DEPTH, Ring};
use super::spares::{SPARES, Spares};
use super::tcp::{Inbound, Landing};
use super::watch::Watch;
use super::{Connection, LinkError};

/// A message that has arrived, which is valid until it is [released](Receiver::release).
#[derive(Clone, Copy, Debug)]
pub struct Message {
    /// The call that it belongs to.
    pub fingerprint: Fingerprint,
    /// Its length, at most a slot's size.
    pub len: usize,
    /// Its bytes, unless the link is direct.
    pub payload: *const u8,
}

/// The reading end of a link.
#[derive(Debug)]
pub struct Receiver {
    ring: Ring,
    consumer: Consumer,
    carrier: Carrier<Inbound>,
    views: Option<Box<Views>>,
    /// The sender's, once it has been looked for.
    process: OnceCell<Option<Process>>,
    spares: Option<Arc<Spares>>,
    /// For each slot that has been peeked, the spare room of its payload.
    rooms: [Option<u8>; RING_DEPTH],
    pub(super) commons: Option<Access>,
    /// The room of the next message, while it is this end's to free.
    parcel: Option<Parcel>,
    /// Whether the next message's payload is read from its sender's own buffer.
    is_borrowing: bool,
}

impl Receiver {
    pub(super) fn new(ring: Ring, carrier: Carrier<Inbound>) -> Self {
        let consumer = Consumer::starting_at(COUNTER_START);
        Self {
            ring,
            consumer,
            carrier,
            views: None,
            process: OnceCell::new(),
            spares: None,
            rooms: [None; RING_DEPTH],
            commons: None,
            parcel: None,
            is_borrowing: false,
        }
    }

    pub(super) fn using(self, spares: Option<Arc<Spares>>) -> Self {
        Self { spares, ..self }
    }

    /// The ring that it reads.
    pub fn ring(&self) -> &Ring {
        &self.ring
    }

    /// Tells the sender, once, that messages can stay in its ordinary memory, until one cannot be read.
    pub fn welcome_addresses(&mut self) {
        if let Carrier::Shared(connection) = &self.carrier
            && self.ring.holds_payloads()
        {
            self.process.get_or_init(|| Process::welcome(&self.ring.flags().terms, connection));
        }
    }

    /// The next message, if it has arrived. It gives the same one until that is released.
    #[inline]
    pub fn peek(&mut self, watch: &mut Watch) -> Result<Option<Message>, LinkError> {
        self.peek_ahead(0, watch)
    }

    /// The call of the next message, if that has arrived. Its payload is left where it is.
    pub fn peek_fingerprint(
        &mut self,
        watch: &mut Watch,
    ) -> Result<Option<Fingerprint>, LinkError> {
        // SAFETY: the slot is published and not yet released.
        Ok(self.slot_ahead(0, watch)?.map(|slot| unsafe { self.ring.read_header(slot) }.1))
    }

    /// The message `ahead` places after the next, which is less than [`RING_DEPTH`]. Those before
    /// it have been peeked.
    #[inline]
    pub fn peek_ahead(
        &mut self,
        ahead: u32,
        watch: &mut Watch,
    ) -> Result<Option<Message>, LinkError> {
        let Some(slot) = self.slot_ahead(ahead, watch)? else { return Ok(None) };
        // SAFETY: there is no landing.
        unsafe { self.message_in(slot, None, watch) }
    }

    #[inline(always)]
    fn slot_ahead(&mut self, ahead: u32, watch: &mut Watch) -> Result<Option<usize>, LinkError> {
        if watch.is_armed() || self.carrier.is_pumped() {
            // SAFETY: there is no landing.
            return unsafe { self.peek_slowly(ahead, None, watch) };
        }
        Ok((0..watch.patience + 1).find_map(|_| self.consumer.peek_ahead(&self.ring, ahead)))
    }

    /// As [`peek`](Self::peek), but a message of this length and fingerprint may arrive straight at
    /// `place`, which is then its payload.
    ///
    /// # Safety
    ///
    /// `place` has room for `len` bytes, and may be written from now on. Until it gives a message,
    /// the link is polled only through this, with the same arguments. That message is then released.
    pub unsafe fn peek_into(
        &mut self,
        place: *mut u8,
        len: usize,
        fingerprint: &Fingerprint,
        watch: &mut Watch,
    ) -> Result<Option<Message>, LinkError> {
        let mut landing = Landing { fingerprint, len, place, is_filled: false };
        // SAFETY: the caller's promise.
        let message = unsafe {
            let slot = match self.carrier {
                Carrier::Tcp(..) if len > INLINE_BYTES => {
                    self.peek_slowly(0, Some(&mut landing), watch)
                }
                _ => self.slot_ahead(0, watch),
            };
            let Some(slot) = slot? else { return Ok(None) };
            self.message_in(slot, Some(&landing), watch)?
        };
        Ok(message.map(|it| if landing.is_filled { Message { payload: place, ..it } } else { it }))
    }

    /// `None` if the slot has been handed back.
    ///
    /// # Safety
    ///
    /// The landing's place may be written.
    #[inline]
    unsafe fn message_in(
        &mut self,
        slot: usize,
        landing: Option<&Landing<'_>>,
        watch: &mut Watch,
    ) -> Result<Option<Message>, LinkError> {
        // SAFETY: the slot is published and not yet released.
        let (len, fingerprint) = unsafe { self.ring.read_header(slot) };
        if len > self.ring.slot_bytes() {
            let (form, len) = (len / FORM, len % FORM);
            let is_expected =
                |it: &&Landing<'_>| it.len == len && it.fingerprint.matches(&fingerprint);
            let place = landing.filter(is_expected).map(|it| it.place);
            // SAFETY: the caller's promise.
            let payload = unsafe { self.payload_apart(slot, (form, len), place, watch) }?;
            return Ok(payload.map(|payload| Message { fingerprint, len, payload }));
        }
        Ok(Some(Message { fingerprint, len, payload: self.ring.payload(slot, len) }))
    }

    /// Finds a payload that is not in its slot. One that has to be fetched goes to `place`, if there is one.
    ///
    /// # Safety
    ///
    /// `len` bytes may be written there.
    #[inline(never)]
    unsafe fn payload_apart(
        &mut self,
        slot: usize,
        (form, len): (usize, usize),
        place: Option<*mut u8>,
        watch: &mut Watch,
    ) -> Result<Option<*const u8>, LinkError> {
        let room = form.wrapping_sub(IN_SPARE);
        match &self.spares {
            _ if len > self.ring.slot_bytes() => Err(LinkError::Garbled),
            // SAFETY: the caller's promise.
            _ if form == BY_REFERENCE => unsafe { self.lent_payload(slot, len, place, watch) },
            _ if form >= IN_COMMONS => {
                self.parcels_payload(slot, Parcel((form - IN_COMMONS) as u32)).map(Some)
            }
            Some(spares) if room < SPARES => {
                self.rooms[slot] = Some(room as u8);
                Ok(Some(spares.place(room)))
            }
            _ => Err(LinkError::Garbled),
        }
    }

    /// # Safety
    ///
    /// As for [`payload_apart`](Self::payload_apart), and `len` is at most a slot's size.
    unsafe fn lent_payload(
        &mut self,
        slot: usize,
        len: usize,
        place: Option<*mut u8>,
        watch: &mut Watch,
    ) -> Result<Option<*const u8>, LinkError> {
        let connection = bringer_of_files(&self.carrier, self.is_next(slot))?;
        self.is_borrowing = true;
        // SAFETY: the slot is published and not yet released, and any bytes are a reference.
        let reference = unsafe { self.ring.payload(slot, 0).cast::<Reference>().read() };
        let Some(address) = reference.address() else {
            return self
                .views
                .get_or_insert_default()
                .resolve(reference, len, connection)
                .map(Some);
        };
        // A short payload would overwrite its own reference.
        let (Some(Some(process)), SINGLE_COPY_BYTES..) = (self.process.get(), len) else {
            return Err(LinkError::Garbled);
        };
        let (flags, place) = (self.ring.flags(), place.unwrap_or(self.ring.payload(slot, len)));
        // SAFETY: the caller's promise. The slot has room, and is this end's until its release.
        if unsafe { process.read(&flags.terms, address, place, len) } {
            return Ok(Some(place));
        }
        self.is_borrowing = false;
        self.consumer.decline(&self.ring);
        flags.terms.hand_back();
        self.carrier.wake_peer(&flags.writer_asleep);
        // This round has asked for no wake-up, and so must not sleep.
        watch.note_progress();
        Ok(None)
    }

    fn parcels_payload(&mut self, slot: usize, parcel: Parcel) -> Result<*const u8, LinkError> {
        let connection = bringer_of_files(&self.carrier, self.is_next(slot))?;
        let place = self.commons.as_mut().ok_or(LinkError::Garbled)?.resolve(parcel, connection)?;
        self.parcel = Some(parcel);
        Ok(place)
    }

    fn is_next(&self, slot: usize) -> bool {
        self.consumer.slot::<Ring>() == slot
    }

    /// The room of the commons in which the peeked message lies, if it does. This rank may write there.
    pub fn parcel(&self) -> Option<Parcel> {
        self.parcel
    }

    /// A sender has [reserved](super::Sender::reserve_parcel) that room, so the message's release,
    /// which comes next, does not free it.
    pub fn let_go(&mut self) {
        self.parcel = None;
    }

    /// # Safety
    ///
    /// As for [`Inbound::pump`].
    #[inline(never)]
    unsafe fn peek_slowly(
        &mut self,
        ahead: u32,
        landing: Option<&mut Landing<'_>>,
        watch: &mut Watch,
    ) -> Result<Option<usize>, LinkError> {
        if let Some(slot) = self.consumer.peek_ahead(&self.ring, ahead) {
            return Ok(Some(slot));
        }
        // SAFETY: the caller's promise.
        let ended = unsafe { self.fetch(landing, watch) }?;
        match (self.consumer.peek_ahead(&self.ring, ahead), ended) {
            (None, Some(error)) => Err(error),
            (slot, _) => Ok(slot),
        }
    }

    /// Tries for another message, and says whether the link had ended before that.
    ///
    /// # Safety
    ///
    /// As for [`Inbound::pump`].
    unsafe fn fetch(
        &mut self,
        landing: Option<&mut Landing<'_>>,
        watch: &mut Watch,
    ) -> Result<Option<LinkError>, LinkError> {
        let asleep = &self.ring.flags().reader_asleep;
        let ended = watch.is_armed().then(|| self.carrier.watch(watch, asleep, PollFlags::IN));
        match &mut self.carrier {
            Carrier::Local | Carrier::Shared(_) => {}
            Carrier::Tcp(connection, inbound) => {
                // SAFETY: the caller's promise.
                unsafe { inbound.pump(&self.ring, landing, connection, watch) }?
            }
            Carrier::Fabric(connection, link) => drop(link.pump(connection, watch)),
        }
        Ok(ended.flatten())
    }

    /// Gives the next message's slot back. An error if what was read from it cannot be trusted,
    /// because the ring has been [spoiled](super::Sender::spoil) or the payload
    /// [recalled](super::Sender::recall).
    ///
    /// # Safety
    ///
    /// That message has been peeked, and nothing reads it after.
    #[inline]
    pub unsafe fn release(&mut self) -> Result<(), LinkError> {
        // The payload was read before the flags are.
        fence(Ordering::Acquire);
        let flags = self.ring.flags();
        if flags.spoiled.load(Ordering::Relaxed) != 0
            || (self.is_borrowing && flags.recalled.load(Ordering::Relaxed) != 0)
        {
            return Err(LinkError::Aborted);
        }
        self.is_borrowing = false;
        if let Some(room) = self.rooms[self.consumer.slot::<Ring>()].take()
            && let Some(spares) = &self.spares
        {
            spares.keep(room.into());
        }
        if let Some(parcel) = self.parcel.take()
            && let Some(commons) = &self.commons
        {
            commons.free(parcel);
        }
        self.consumer.release(&self.ring);
        self.carrier.wake_peer(&self.ring.flags().writer_asleep);
        Ok(())
    }

    /// Says whether the message with the stamp that a device `wanted` has arrived, and fetches it
    /// if need be. With `has_moved` it wakes a writer that sleeps.
    pub fn relay(
        &mut self,
        wanted: Option<u32>,
        has_moved: bool,
        watch: &mut Watch,
    ) -> Result<bool, LinkError> {
        if has_moved {
            self.carrier.wake_peer(&self.ring.flags().writer_asleep);
        }
        let Some(stamp) = wanted.filter(|&stamp| !self.ring.has_had(stamp)) else {
            return Ok(true);
        };
        // SAFETY: there is no landing.
        let ended = unsafe { self.fetch(None, watch) }?;
        match (self.ring.has_had(stamp), ended) {
            (false, Some(error)) => Err(error),
            (has_arrived, _) => Ok(has_arrived),
        }
    }

    /// Goes on from where the device stopped, after `count` messages.
    pub fn resume_at(&mut self, count: u32) {
        self.consumer = Consumer::starting_at(count);
    }
}

/// Only the next message may lie in a passed file: those come in order, and a later one could unmap it.
fn bringer_of_files(carrier: &Carrier<Inbound>, is_next: bool) -> Result<&Connection, LinkError> {
    match carrier {
        Carrier::Shared(connection) if is_next => Ok(connection),
        _ => Err(LinkError::Garbled),
    }
}
