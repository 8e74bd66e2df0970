//! Carries a link's two rings as tagged messages.
//!
//! A message is a slot's bytes after the stamp, and lands in the peer's slot of the same number,
//! which its tag names. So the order of arrival does not matter. The stamp is written here, once
//! the message is whole.
//!
//! Where either end may keep its payloads in device memory, a slot is two messages: the header, and
//! the payload, which may have no bytes. Neither end need know where the other's then lie.
//!
//! A card's writes to a device can still be on their way when its completion reaches the host. A read
//! from the device cannot pass them. So before such a payload is published, the endpoint flushes it, by
//! sending a few of its bytes to itself.
//!
//! Nothing is sent before its receive is waiting, since providers mishandle unexpected messages. So
//! credit for the first ring comes by the link's socket, as a greeting. After that it comes in halves
//! of a ring, as messages of no bytes.

use std::ptr::NonNull;
use std::sync::Once;

use anyccl_fabric::{Buffer, Endpoint, Error, Peer, Region};

use super::greeting::{Greetings, Way};
use super::memory::DeviceSlots;
use super::window::{Owner, Window, tags};
use crate::LinkError;
use crate::ring::{COUNTER_START, Consumer, Producer, trailing_bytes};
use crate::{RING_DEPTH, Ring};

const CREDITS: usize = 2;
const SLOTS_PER_CREDIT: usize = RING_DEPTH / CREDITS;
pub const FLUSH_BYTES: usize = 4;

/// How many receives a link keeps waiting.
pub const fn receives(is_split: bool) -> usize {
    RING_DEPTH + CREDITS + if is_split { RING_DEPTH + 1 } else { 0 }
}

/// One direction of a link.
#[derive(Debug)]
pub struct Direction {
    pub ring: Ring,
    pub region: Region,
    /// Of the messages that travel this way, with the low bits clear.
    pub tag: u64,
    pub on_device: Option<(DeviceSlots, Region)>,
    headers: Window,
    /// They keep in step with the headers, if the link is split.
    payloads: Window,
    credits: Window,
    flush: Window,
}

impl Direction {
    const WINDOWS: usize = 4;

    /// `nth` is 0 for the outgoing one.
    pub fn new(link: usize, nth: usize, ring: Ring, tag: u64) -> Self {
        let places = [RING_DEPTH, RING_DEPTH, CREDITS, 1];
        let [headers, payloads, credits, flush] = std::array::from_fn(|window| {
            Window::new(Owner::Link(link, nth * Self::WINDOWS + window), places[window])
        });
        Self { ring, region: Region::NONE, tag, on_device: None, headers, payloads, credits, flush }
    }

    fn windows(&mut self) -> [&mut Window; Self::WINDOWS] {
        [&mut self.headers, &mut self.payloads, &mut self.credits, &mut self.flush]
    }

    /// The first `len` bytes of a slot's space for a payload that is not inline.
    fn payload(&self, slot: usize, len: usize) -> Buffer {
        let (ring, most) = (&self.ring, self.ring.slot_bytes());
        let (start, region) = match self.on_device {
            Some((slots, region)) => (slots.payload(slot, most)?, region),
            None => (NonNull::new(ring.payload(slot, most))?, self.region),
        };
        (len > 0).then_some((NonNull::slice_from_raw_parts(start, len), region))
    }
}

/// What a link's end is set up with.
#[derive(Debug)]
pub struct Terms {
    pub peer: Peer,
    /// Whether headers and payloads travel apart.
    pub is_split: bool,
    /// Where to say that the link uses its socket, unless it must use libfabric.
    pub warn: Option<fn(&str)>,
}

/// How far the messages that come back have got, each as a count.
#[derive(Debug, Default)]
struct Arrivals {
    whole: usize,
    /// Those that the device is sure to see.
    visible: usize,
    /// The slot of the last payload that came to the device since a flush began.
    unflushed: Option<usize>,
    /// The slot that the present flush reads, and how many messages it covers.
    flushing: Option<(usize, usize)>,
}

/// It must outlive the endpoint's operations.
#[derive(Debug)]
pub struct Pump {
    terms: Terms,
    pub out: Direction,
    pub back: Direction,
    consumer: Consumer,
    producer: Producer,
    arrivals: Arrivals,
    pub greetings: Greetings,
    /// Whether it is still open where its payloads will lie.
    pub awaits_device: bool,
    has_declined: bool,
    /// Why nothing more is started, except to flush what has arrived.
    pub stopped: Option<LinkError>,
}

impl Pump {
    pub fn new(terms: Terms, [out, back]: [Direction; 2], greetings: Greetings) -> Self {
        Self {
            terms,
            out,
            back,
            consumer: Consumer::starting_at(COUNTER_START),
            producer: Producer::starting_at(COUNTER_START),
            arrivals: Arrivals::default(),
            greetings,
            awaits_device: false,
            has_declined: false,
            stopped: None,
        }
    }

    pub fn sends_in_flight(&self) -> usize {
        self.out.headers.in_flight()
    }

    /// How many published messages the provider has yet to be given.
    pub fn unsent(&self) -> usize {
        let is_published =
            |&ahead: &usize| self.consumer.peek_ahead(&self.out.ring, ahead as u32).is_some();
        (self.sends_in_flight()..RING_DEPTH).take_while(is_published).count()
    }

    pub fn stop(&mut self, why: LinkError) {
        self.stopped.get_or_insert(why);
    }

    /// Asks for the socket in place of libfabric, or gives `why` back if that is ruled out or too late.
    pub fn decline(&mut self, why: String) -> Result<(), String> {
        static WARNED: Once = Once::new();
        let Some(warn) = self.terms.warn.filter(|_| self.greetings.ours.is_none()) else {
            return Err(why);
        };
        WARNED
            .call_once(|| warn(&format!("using TCP in place of libfabric for some links: {why}")));
        self.has_declined = true;
        Ok(())
    }

    pub fn has_left_fabric(&self) -> bool {
        self.has_declined || self.greetings.theirs == Some(Way::Socket)
    }

    /// Takes in the end of one of its operations.
    pub fn note(&mut self, window: usize, place: usize, outcome: Result<usize, Error>) {
        let len = match outcome {
            _ if self.has_left_fabric() => return,
            Ok(len) => len,
            Err(error) => return self.stop(broken_link(error)),
        };
        let Self { out, back, consumer, terms, .. } = self;
        let direction = if window < Direction::WINDOWS { &mut *out } else { &mut *back };
        direction.windows()[window % Direction::WINDOWS].end(place, len);
        while out.headers.can_retire() && (!terms.is_split || out.payloads.retire()) {
            out.headers.retire();
            consumer.release(&out.ring);
        }
        while out.credits.retire() || back.credits.retire() {}
        if let Err(why) = self.publish_arrivals() {
            self.stopped = Some(why);
        }
    }

    fn publish_arrivals(&mut self) -> Result<(), LinkError> {
        while let Some(len) = self.next_arrival()? {
            if self.back.on_device.is_some() && trailing_bytes(len) > 0 {
                self.arrivals.unflushed = Some(self.arrivals.whole % RING_DEPTH);
            }
            self.arrivals.whole += 1;
        }
        let Self { out, back, producer, arrivals, .. } = self;
        if out.flush.can_retire() && back.flush.retire() && out.flush.retire() {
            arrivals.visible = arrivals.flushing.take().map_or(0, |(_, covered)| covered);
        }
        if arrivals.flushing.is_none() {
            match arrivals.unflushed.take() {
                Some(slot) => arrivals.flushing = Some((slot, arrivals.whole)),
                None => arrivals.visible = arrivals.whole,
            }
        }
        while back.headers.retired < arrivals.visible && back.headers.retire() {
            back.payloads.retire();
            producer.publish(&back.ring);
        }
        Ok(())
    }

    /// The length of the first message that was not whole before, if it now is.
    fn next_arrival(&self) -> Result<Option<usize>, LinkError> {
        let (back, count, is_split) = (&self.back, self.arrivals.whole, self.terms.is_split);
        let second = if is_split { back.payloads.outcome(count) } else { Some(0) };
        let Some(arrived) = back.headers.outcome(count).zip(second) else { return Ok(None) };
        // SAFETY: the slot is this pump's until it is published.
        let (len, _) = unsafe { back.ring.read_header(count % RING_DEPTH) };
        let expected = || match is_split {
            true => (back.ring.message(0, 0).len(), trailing_bytes(len)),
            false => (back.ring.message(0, len).len(), 0),
        };
        let is_sound = len <= back.ring.slot_bytes() && arrived == expected();
        is_sound.then_some(Some(len)).ok_or(LinkError::Garbled)
    }

    /// Starts all that can start, and says whether only a completion or the link's ends can bring more.
    /// `own` is the endpoint itself, if it can use device memory.
    pub fn advance(&mut self, endpoint: &mut Endpoint, own: Peer) -> bool {
        // What a peer has sent before it left must still be published.
        let wants_arrivals =
            matches!(self.stopped, None | Some(LinkError::Unreachable(_) | LinkError::Closed));
        let flushed = if wants_arrivals { self.post_flush(endpoint, own) } else { Ok(true) };
        let has_flushed = self.stop_on_error(flushed.map_err(broken_link));
        if self.stopped.is_some() || self.awaits_device {
            return has_flushed;
        }
        let started = self.start_operations(endpoint);
        self.stop_on_error(started) && has_flushed
    }

    fn stop_on_error(&mut self, is_done: Result<bool, LinkError>) -> bool {
        is_done.map_err(|why| self.stop(why)).unwrap_or(true)
    }

    fn start_operations(&mut self, endpoint: &mut Endpoint) -> Result<bool, LinkError> {
        // Some providers pin memory only when a receive is posted.
        let all_posted = self.has_left_fabric()
            || (self.post_receives(endpoint))
                .or_else(|error| self.decline(error.to_string()).map(|()| true))
                .map_err(LinkError::Unreachable)?;
        let ready = (self.slots_posted() >= RING_DEPTH).then_some(Way::Fabric);
        self.greetings.exchange(self.has_left_fabric().then_some(Way::Socket).or(ready))?;
        if self.has_left_fabric() {
            return Ok(self.greetings.ours.is_some());
        }
        // No completion will tell of the socket.
        let Greetings { ours, theirs, .. } = self.greetings;
        let awaits_socket = ours.is_none() || (theirs.is_none() && self.unsent() > 0);
        let all_sent = self.post_sends(endpoint).map_err(broken_link)?;
        Ok(all_sent && all_posted && !awaits_socket)
    }

    /// For how many messages all receives have been posted.
    fn slots_posted(&self) -> usize {
        if self.terms.is_split { self.back.payloads.started } else { self.back.headers.started }
    }

    fn post_receives(&mut self, endpoint: &mut Endpoint) -> Result<bool, Error> {
        let Self { back, producer, terms: Terms { peer, is_split, .. }, .. } = self;
        let has_slot = |&ahead: &usize| producer.has_slot(&back.ring, ahead as u32);
        let free = (back.headers.in_flight()..RING_DEPTH).take_while(has_slot).count();
        let (tag, most) = (back.tag, back.ring.slot_bytes());
        let payloads: [_; RING_DEPTH] = std::array::from_fn(|slot| back.payload(slot, most));
        // SAFETY: a place's context is idle when `fill` hands it out. A slot that is received into
        // has been released, and is published only when that ends.
        unsafe {
            let headers = back.headers.fill(back.headers.started + free, |slot, context| {
                let space = back.ring.message(slot, if *is_split { 0 } else { most });
                endpoint.receive(Some((space, back.region)), *peer, tag | slot as u64, context)
            })?;
            let limit = if *is_split { back.headers.started } else { 0 };
            let payloads = back.payloads.fill(limit, |slot, context| {
                endpoint.receive(
                    payloads[slot],
                    *peer,
                    tag | (tags::PAYLOAD + slot as u64),
                    context,
                )
            })?;
            let credits = back.credits.fill(usize::MAX, |_, context| {
                endpoint.receive(None, *peer, tag | tags::CREDIT, context)
            })?;
            Ok(headers && payloads && credits)
        }
    }

    fn post_sends(&mut self, endpoint: &mut Endpoint) -> Result<bool, Error> {
        let unsent = if self.greetings.agreed().is_some() { self.unsent() } else { 0 };
        let owed = self.slots_posted().saturating_sub(RING_DEPTH) / SLOTS_PER_CREDIT;
        let Self { out, back, terms: Terms { peer, is_split, .. }, .. } = self;
        // Half a ring goes only once the receive for the credit that it will earn is waiting.
        let (credit, tag) = (back.credits.started * SLOTS_PER_CREDIT, out.tag);
        // SAFETY: a place's context is idle when `fill` hands it out. A slot that is sent has been
        // published, and is released only when that ends.
        unsafe {
            let limit = credit.min(out.headers.started + unsent);
            let mut all_taken = out.headers.fill(limit, |slot, context| {
                let len = if *is_split { 0 } else { out.ring.read_header(slot).0 };
                let bytes = Some((out.ring.message(slot, len), out.region));
                endpoint.send(bytes, *peer, tag | slot as u64, context)
            })?;
            while *is_split && out.payloads.started < out.headers.started {
                let slot = out.payloads.started % RING_DEPTH;
                let bytes = out.payload(slot, trailing_bytes(out.ring.read_header(slot).0));
                let tag = tag | (tags::PAYLOAD + slot as u64);
                let send = |_, context| endpoint.send(bytes, *peer, tag, context);
                if !out.payloads.fill(out.payloads.started + 1, send)? {
                    all_taken = false;
                    break;
                }
            }
            let credits = out
                .credits
                .fill(owed, |_, context| endpoint.send(None, *peer, tag | tags::CREDIT, context))?;
            Ok(all_taken && credits)
        }
    }

    fn post_flush(&mut self, endpoint: &mut Endpoint, own: Peer) -> Result<bool, Error> {
        let Self { out, back, arrivals, .. } = self;
        let Some((slot, _)) = arrivals.flushing else { return Ok(true) };
        let (source, tag) = (back.payload(slot, FLUSH_BYTES), back.tag | tags::FLUSH);
        // The ring has no other use for its own space for payloads.
        let scratch = NonNull::new(back.ring.payload(0, back.ring.slot_bytes()))
            .map(|start| (NonNull::slice_from_raw_parts(start, FLUSH_BYTES), back.region));
        // SAFETY: a place's context is idle when `fill` hands it out, and the slot is published only
        // when both have ended.
        unsafe {
            let receive = |_, context| endpoint.receive(scratch, own, tag, context);
            Ok(back.flush.fill(usize::MAX, receive)?
                && out
                    .flush
                    .fill(usize::MAX, |_, context| endpoint.send(source, own, tag, context))?)
        }
    }
}

pub fn broken_link(error: Error) -> LinkError {
    LinkError::Unreachable(error.to_string())
}
