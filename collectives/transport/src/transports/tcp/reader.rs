//! Moves fragments from the stripes into slots.

use std::ops::Range;
use std::slice;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;

use super::fragment::{SMALL_BYTES, part_of};
use super::incoming::Incoming;
use crate::ring::{Header, INLINE_BYTES, trailing_bytes};
use crate::{
    COUNTER_START, Connection, Decryptor, Destination, Direction, Inbound, LinkError, Producer,
    Ring, Wakeup, Watch,
};

/// Once a link is ending, how long its other stripes may be silent. TCP can retransmit four times in it.
const LONGEST_SILENCE: Duration = Duration::from_secs(if cfg!(test) { 1 } else { 5 });

#[derive(Debug)]
pub struct Reader {
    ring: Ring,
    producer: Producer,
    /// The first is the link's own socket.
    stripes: Vec<Incoming>,
    /// The stripe of the latest fragment, and whether the next may come on another.
    current: usize,
    may_switch: bool,
    /// The header of a message that has begun to arrive.
    message: Option<Header>,
    /// What has yet to arrive of the latest fragment's part. All before that has.
    missing: Range<usize>,
    /// Whether the payload began in the slot, where the rest must then go too.
    is_in_slot: bool,
    /// Since when nothing has come, if the link is ending.
    silent_since: Option<Instant>,
}

impl Wakeup for Reader {
    /// One stripe's end says nothing of the others, so it is for `progress` to find that all have ended.
    fn arm(&self, watch: &mut Watch) -> Option<LinkError> {
        let is_scanning = self.may_switch && self.missing.is_empty();
        for (index, stripe) in self.stripes.iter().enumerate() {
            let is_awaited =
                if is_scanning { stripe.awaits_header() } else { index == self.current };
            if is_awaited || (self.may_switch && stripe.has_space()) {
                watch.add(&stripe.socket, PollFlags::IN);
            }
        }
        None
    }
}

impl Inbound for Reader {
    /// Reads until one message has been published, or its next bytes have not arrived.
    unsafe fn progress(
        &mut self,
        mut destination: Option<&mut Destination<'_>>,
        watch: &mut Watch,
    ) -> Result<(), LinkError> {
        let Some(slot) = self.producer.reserve(&self.ring) else { return Ok(()) };
        let (silent_since, before) = (self.silent_since.take(), watch.progress());
        loop {
            if self.missing.is_empty() && !self.start_fragment(watch)? {
                break;
            }
            let Some(header) = self.message else { break };
            let len = header.len as usize;
            let may_go_elsewhere = self.missing.start == 0 || !self.is_in_slot;
            destination =
                destination.filter(|it| may_go_elsewhere && it.expects(len, &header.fingerprint));
            self.is_in_slot = destination.is_none();
            let place = destination.as_ref().map_or(self.ring.payload(slot, len), |it| it.place);
            // SAFETY: the slot is reserved, and either place has space.
            let payload = unsafe { slice::from_raw_parts_mut(place, trailing_bytes(len)) };
            self.stripes[self.current].read_part(payload, &mut self.missing, watch)?;
            if !self.missing.is_empty() {
                break;
            }
            if self.may_switch && self.stripes.len() > 1 {
                self.stripes[self.current].acknowledge();
            }
            if self.missing.end == payload.len() {
                // SAFETY: the slot is reserved.
                unsafe {
                    if len <= INLINE_BYTES {
                        (*self.ring.header(slot)).inline = header.inline;
                    }
                    self.ring.write_header(slot, len, &header.fingerprint);
                }
                self.producer.publish(&self.ring);
                (self.message, self.missing) = (None, 0..0);
                destination.into_iter().for_each(|destination| destination.is_filled = true);
                return Ok(());
            }
        }
        // While it waits for one stripe, the others go on.
        for (index, stripe) in self.stripes.iter_mut().enumerate().filter(|_| self.may_switch) {
            if !self.missing.is_empty() && index != self.current || stripe.header.is_some() {
                stripe.read_ahead(watch);
            }
        }
        self.check_ends(silent_since.filter(|_| watch.progress() == before))
    }
}

impl Reader {
    pub fn new(ring: Ring, socket: Arc<Connection>, decryptor: Option<Decryptor>) -> Self {
        Self {
            ring,
            producer: Producer::starting_at(COUNTER_START),
            stripes: vec![Incoming::new(socket, decryptor)],
            current: 0,
            may_switch: false,
            message: None,
            missing: 0..0,
            is_in_slot: false,
            silent_since: None,
        }
    }

    /// Fails if the bytes that it waits for may have been lost with a stripe.
    fn check_ends(&mut self, silent_since: Option<Instant>) -> Result<(), LinkError> {
        let [own, others @ ..] = &self.stripes[..] else { return Ok(()) };
        // The peer gives up a stripe that it has not used, if the answer to its request is late.
        let used = || others.iter().filter(|stripe| stripe.is_used);
        // Nothing is unread at their other ends, so a death closes these in good order.
        if used().any(|stripe| stripe.was_reset) {
            return Err(LinkError::Closed);
        }
        // A death can reset the link's own socket, or end any stripe inside a header, while earlier
        // messages are still on their way on another.
        let has_own_ended = own.is_drained || own.socket.ended().is_some();
        if !others.is_empty() && (has_own_ended || used().any(|stripe| stripe.is_drained)) {
            let since = self.silent_since.insert(silent_since.unwrap_or_else(Instant::now));
            if since.elapsed() > LONGEST_SILENCE {
                return Err(LinkError::Closed);
            }
        }
        Ok(())
    }

    /// Takes the next fragment's header, and says whether that has arrived.
    fn start_fragment(&mut self, watch: &mut Watch) -> Result<bool, LinkError> {
        let Some((index, header, part)) = self.find_fragment(watch)? else { return Ok(false) };
        let len = header.len as usize;
        if len > self.ring.slot_bytes() || self.message.is_some_and(|it| it.len != header.len) {
            return Err(LinkError::Garbled);
        }
        self.stripes[index].header = None;
        self.message.get_or_insert(header);
        (self.current, self.may_switch, self.missing) = (index, len > SMALL_BYTES, part);
        // It may have been read long ago, and the stripes to sleep on are now others.
        watch.note_progress();
        Ok(true)
    }

    /// The stripe, header and part of the fragment whose turn it is.
    fn find_fragment(
        &mut self,
        watch: &mut Watch,
    ) -> Result<Option<(usize, Header, Range<usize>)>, LinkError> {
        let (stamp, filled) = (self.producer.next_stamp(), self.missing.end);
        let next_on = |index: usize, stripe: &Incoming| {
            let header = stripe.header.filter(|header| header.stamp == stamp)?;
            Some((index, header, part_of(&header).filter(|part| part.start == filled)?))
        };
        loop {
            let among = match self.may_switch {
                true => 0..self.stripes.len(),
                false => self.current..self.current + 1,
            };
            if let Some(found) = among.clone().find_map(|it| next_on(it, &self.stripes[it])) {
                return Ok(Some(found));
            }
            for index in among.clone() {
                self.stripes[index].read_header(watch)?;
                if let Some(found) = next_on(index, &self.stripes[index]) {
                    return Ok(Some(found));
                }
            }
            // A stripe is added here before the peer uses it, so none is missed by looking last.
            if self.may_switch && self.adopt_stripe() {
                watch.note_progress();
                continue;
            }
            let stripes = &self.stripes[among];
            return match stripes.iter().any(|stripe| stripe.has_ended) {
                _ if stripes.iter().any(Incoming::awaits_header) => Ok(None),
                true => Err(LinkError::Closed),
                false => Err(LinkError::Garbled),
            };
        }
    }

    /// Says whether there was a new one.
    fn adopt_stripe(&mut self) -> bool {
        let (link, known) = (&self.stripes[0].socket, self.stripes.len() - 1);
        let Some(socket) = link.stripe(Direction::Incoming, known) else { return false };
        let decryptor = socket.take_cipher().map(|(_, decryptor)| decryptor);
        self.stripes.push(Incoming::new(socket, decryptor));
        true
    }
}
