//! Reading messages from a link.

use std::cell::OnceCell;
use std::hint::spin_loop;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use anyccl_os::prefetch_for_reading;

use super::reply::NextHeader;
use crate::payload::cma::Process;
use crate::payload::reference::{MappedFiles, Reference};
use crate::payload::{CMA_BYTES, NodePool, PoolAccess, PoolBuffer, SLOT_BYTES};
use crate::ring::{BY_REFERENCE, FORM, IN_POOL, INLINE_BYTES};
use crate::{
    COUNTER_START, Connection, Consumer, Destination, Fingerprint, Inbound, LinkError, Ring, Watch,
};

const LINE_BYTES: usize = 64;
/// About how many reads of an empty ring take as long as a pause.
const READS_PER_PAUSE: u32 = 32;

/// A message that has arrived, which is valid until it is [released](Receiver::release).
#[derive(Clone, Copy, Debug)]
pub struct Message {
    /// The call that it belongs to.
    pub fingerprint: Fingerprint,
    /// Its length, at most a slot's size.
    pub len: usize,
    /// Its bytes, unless the ring holds only headers.
    pub payload: *const u8,
}

/// The reading end of a link.
#[derive(Debug)]
pub struct Receiver {
    ring: Ring,
    consumer: Consumer,
    transport: Box<dyn Inbound>,
    is_buffered: bool,
    /// What brings the descriptors of payloads that lie outside the ring, if they may.
    connection: Option<Arc<Connection>>,
    files: Option<Box<MappedFiles>>,
    /// The sender's, once it has been looked for.
    process: OnceCell<Option<Process>>,
    pool: Option<PoolAccess>,
    buffer: Option<PoolBuffer>,
    /// Whether the next message's payload is read from its sender's own buffer.
    is_zero_copy: bool,
    pub(super) reply: NextHeader,
}

impl Receiver {
    pub(super) fn new(
        ring: Ring,
        transport: Box<dyn Inbound>,
        is_buffered: bool,
        connection: Option<Arc<Connection>>,
    ) -> Self {
        Self {
            ring,
            consumer: Consumer::starting_at(COUNTER_START),
            transport,
            is_buffered,
            connection,
            files: None,
            process: OnceCell::new(),
            pool: None,
            buffer: None,
            is_zero_copy: false,
            reply: NextHeader::default(),
        }
    }

    pub(super) fn use_pool(&mut self, pool: Option<&Arc<NodePool>>) {
        self.pool = pool.map(PoolAccess::to);
    }

    /// The ring that it reads.
    pub fn ring(&self) -> &Ring {
        &self.ring
    }

    /// Whether messages arrive in the ring only while the link is polled.
    pub fn is_buffered(&self) -> bool {
        self.is_buffered
    }

    /// As [`Sender::seek`](super::Sender::seek). It is less than a ring past the last release.
    pub fn seek(&mut self, count: u32) {
        self.consumer = Consumer::starting_at(count);
    }

    /// Tells the sender, once, that payloads can stay in its ordinary memory, until one cannot be read.
    pub fn enable_cross_memory(&mut self) {
        if let Some(connection) = self.connection.as_ref().filter(|_| self.ring.holds_payloads()) {
            self.process.get_or_init(|| Process::enable(&self.ring.flags().cma, connection));
        }
    }

    /// The call of the next message, if that has arrived. Its payload is left where it is.
    pub fn probe(&mut self, watch: &mut Watch) -> Result<Option<Fingerprint>, LinkError> {
        // SAFETY: there is no destination, and the slot is published and not yet released.
        unsafe { Ok(self.next_slot(0, None, watch)?.map(|slot| self.ring.read_header(slot).1)) }
    }

    /// The next message, if it has arrived. It gives the same one until that is released.
    #[inline(always)]
    pub fn peek(&mut self, watch: &mut Watch) -> Result<Option<Message>, LinkError> {
        self.peek_expecting(0, watch)
    }

    /// The same, and sooner if it has `len` bytes.
    #[inline(always)]
    pub fn peek_expecting(
        &mut self,
        len: usize,
        watch: &mut Watch,
    ) -> Result<Option<Message>, LinkError> {
        // SAFETY: there is no destination.
        unsafe {
            let Some(slot) = self.next_slot(len, None, watch)? else { return Ok(None) };
            self.message_in(slot, None, watch)
        }
    }

    /// As [`peek`](Self::peek), but a message of this length and fingerprint may arrive straight at
    /// `place`, which is then its payload.
    ///
    /// # Safety
    ///
    /// `place` has space for `len` bytes, and may be written from now on. Until it gives a message,
    /// the link is polled only through this, with the same arguments. That message is then released.
    pub unsafe fn peek_into(
        &mut self,
        place: *mut u8,
        len: usize,
        fingerprint: &Fingerprint,
        watch: &mut Watch,
    ) -> Result<Option<Message>, LinkError> {
        let mut destination = Destination { fingerprint, len, place, is_filled: false };
        // SAFETY: the caller's promise.
        let message = unsafe {
            let offered = Some(&mut destination).filter(|_| len > INLINE_BYTES);
            let Some(slot) = self.next_slot(len, offered, watch)? else { return Ok(None) };
            self.message_in(slot, Some(&destination), watch)?
        };
        let payload = destination.is_filled.then_some(place.cast_const());
        Ok(message.map(|it| Message { payload: payload.unwrap_or(it.payload), ..it }))
    }

    /// # Safety
    ///
    /// As for [`Inbound::progress`].
    #[inline(always)]
    unsafe fn next_slot(
        &mut self,
        len: usize,
        destination: Option<&mut Destination<'_>>,
        watch: &mut Watch,
    ) -> Result<Option<usize>, LinkError> {
        if watch.is_armed() || self.is_buffered {
            // SAFETY: the caller's promise.
            return unsafe { self.fetch(destination, |it| it.consumer.peek(&it.ring), watch) };
        }
        if !(INLINE_BYTES + 1..=SLOT_BYTES).contains(&len) {
            return Ok((0..watch.patience + 1).find_map(|_| self.look()));
        }
        let payload = self.ring.payload(self.consumer.slot::<Ring>(), len);
        for nth in 0..watch.patience / READS_PER_PAUSE + 1 {
            // Or else the core runs so far ahead of a stamp that misses that it prefetches nothing meanwhile.
            (nth > 0).then(spin_loop);
            for line in 0..len.div_ceil(LINE_BYTES) {
                prefetch_for_reading(payload.wrapping_add(line * LINE_BYTES));
            }
            if let Some(slot) = self.look() {
                return Ok(Some(slot));
            }
        }
        Ok(None)
    }

    #[inline(always)]
    fn look(&self) -> Option<usize> {
        self.ring.prefetch_consumed();
        self.consumer.peek(&self.ring)
    }

    /// Has the transport try for another message, unless `look` finds what it wants.
    ///
    /// # Safety
    ///
    /// As for [`Inbound::progress`].
    #[inline(never)]
    unsafe fn fetch<T>(
        &mut self,
        destination: Option<&mut Destination<'_>>,
        look: impl Fn(&Self) -> Option<T>,
        watch: &mut Watch,
    ) -> Result<Option<T>, LinkError> {
        if let Some(found) = look(self) {
            return Ok(Some(found));
        }
        let ended = if watch.is_armed() { self.transport.arm(watch) } else { None };
        // SAFETY: the caller's promise.
        unsafe { self.transport.progress(destination, watch) }?;
        match (look(self), ended) {
            (None, Some(error)) => Err(error),
            (found, _) => Ok(found),
        }
    }

    /// `None` if the message has been declined.
    ///
    /// # Safety
    ///
    /// The destination may be written.
    #[inline(always)]
    unsafe fn message_in(
        &mut self,
        slot: usize,
        destination: Option<&Destination<'_>>,
        watch: &mut Watch,
    ) -> Result<Option<Message>, LinkError> {
        self.reply.note_received();
        // SAFETY: the slot is published and not yet released.
        let (len, fingerprint) = unsafe { self.ring.read_header(slot) };
        if len <= self.ring.slot_bytes() {
            return Ok(Some(Message { fingerprint, len, payload: self.ring.payload(slot, len) }));
        }
        let (form, len) = (len / FORM, len % FORM);
        let payload = match form {
            _ if len > self.ring.slot_bytes() => return Err(LinkError::Garbled),
            IN_POOL => Some(self.pool_payload(slot)?),
            BY_REFERENCE => {
                let place = destination.filter(|it| it.expects(len, &fingerprint));
                // SAFETY: the caller's promise.
                unsafe { self.zero_copy_payload(slot, len, place.map(|it| it.place), watch) }?
            }
            _ => return Err(LinkError::Garbled),
        };
        Ok(payload.map(|payload| Message { fingerprint, len, payload }))
    }

    #[inline(never)]
    fn pool_payload(&mut self, slot: usize) -> Result<*const u8, LinkError> {
        let (Some(pool), Some(connection)) = (&mut self.pool, &self.connection) else {
            return Err(LinkError::Garbled);
        };
        // SAFETY: the slot is published and not yet released.
        let buffer = PoolBuffer(unsafe { self.ring.payload(slot, 0).cast::<u32>().read() });
        let place = pool.resolve(&buffer, connection)?;
        self.buffer = Some(buffer);
        Ok(place)
    }

    /// A payload that has to be fetched goes to `place`, if there is one.
    ///
    /// # Safety
    ///
    /// `len` bytes may be written there, which is at most a slot's size.
    #[inline(never)]
    unsafe fn zero_copy_payload(
        &mut self,
        slot: usize,
        len: usize,
        place: Option<*mut u8>,
        watch: &mut Watch,
    ) -> Result<Option<*const u8>, LinkError> {
        let connection = self.connection.as_ref().ok_or(LinkError::Garbled)?;
        self.is_zero_copy = true;
        // SAFETY: the slot is published and not yet released, and any bytes are a reference.
        let reference = unsafe { self.ring.payload(slot, 0).cast::<Reference>().read() };
        let Some(address) = reference.address() else {
            let files = self.files.get_or_insert_default();
            return files.resolve(reference, len, connection).map(Some);
        };
        // A short payload would overwrite its own reference.
        let (Some(Some(process)), CMA_BYTES..) = (self.process.get(), len) else {
            return Err(LinkError::Garbled);
        };
        let (cma, place) = (&self.ring.flags().cma, place.unwrap_or(self.ring.payload(slot, len)));
        // SAFETY: the caller's promise. The slot has space, and is this end's until its release.
        if unsafe { process.read(cma, address, place, len) } {
            return Ok(Some(place));
        }
        self.is_zero_copy = false;
        self.consumer.decline(&self.ring);
        cma.decline();
        self.wake_writer();
        // This round has asked for no wake-up, and so must not sleep.
        watch.note_progress();
        Ok(None)
    }

    /// The pool buffer of the message that was peeked, if it has one. Unless that is taken out of here
    /// to be sent on, the release gives it to this rank's pool.
    #[inline]
    pub fn buffer(&mut self) -> &mut Option<PoolBuffer> {
        &mut self.buffer
    }

    /// Gives the next message's slot back. An error if what was read from it cannot be trusted,
    /// because the ring has been [poisoned](super::Sender::poison) or the payload
    /// [revoked](super::Sender::revoke_zero_copy).
    ///
    /// # Safety
    ///
    /// That message has been peeked, and nothing reads it after.
    #[inline(always)]
    pub unsafe fn release(&mut self) -> Result<(), LinkError> {
        // The payload was read before the flags are.
        fence(Ordering::Acquire);
        let flags = self.ring.flags();
        if flags.poisoned.load(Ordering::Relaxed) != 0
            || (self.is_zero_copy && flags.revoked.load(Ordering::Relaxed) != 0)
        {
            return Err(LinkError::Aborted);
        }
        self.is_zero_copy = false;
        if let Some(buffer) = self.buffer.take()
            && let Some(pool) = &self.pool
        {
            pool.keep(buffer);
        }
        self.consumer.release(&self.ring);
        self.wake_writer();
        Ok(())
    }

    /// As for the sender, a wake-up can be missed.
    #[inline(always)]
    fn wake_writer(&self) {
        if self.ring.flags().writer_asleep.load(Ordering::Relaxed) != 0 {
            self.transport.wake();
        }
    }

    /// Says whether the message with the stamp that a device `wanted` has arrived, and fetches it
    /// if need be. With `has_moved` it wakes a writer that sleeps.
    pub fn proxy(
        &mut self,
        wanted: Option<u32>,
        has_moved: bool,
        watch: &mut Watch,
    ) -> Result<bool, LinkError> {
        if has_moved {
            self.wake_writer();
        }
        let look =
            |it: &Self| wanted.is_none_or(|stamp| it.ring.has_published(stamp)).then_some(());
        // SAFETY: there is no destination.
        Ok(unsafe { self.fetch(None, look, watch) }?.is_some())
    }
}
