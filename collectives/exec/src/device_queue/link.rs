//! One direction of a device's link: its position, and where its payloads lie.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use anyccl_control::{Endpoint, LinkKey};
use anyccl_kernels::{LINK_STATE_BYTES, LinkWords, Mailbox, SHORT_BYTES};
use anyccl_os::Backoff;
use anyccl_transport::transports::DeviceSlots;
use anyccl_transport::{COUNTER_START, LinkError, RING_DEPTH, TransportKind};

use super::monitor::Monitor;
use super::port::{End, Port};
use crate::device::{Address, Mapped, required};
use crate::select::mix;
use crate::{Fault, RankContext};

/// Which way a link is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    Receive,
    Send,
}

impl Direction {
    /// In the order of [`Op::links`](anyccl_plan::Op::links).
    pub const BOTH: [Self; 2] = [Self::Receive, Self::Send];
}

/// Messages take a ring's slots in turn, so a call knows all its addresses when it is made.
#[derive(Debug)]
pub struct DeviceLink {
    key: LinkKey,
    pub port: Arc<Port>,
    /// Where its payloads lie, if a network card reads and writes them in this rank's device memory.
    slots: Option<DeviceSlots>,
    /// See [`anyccl_kernels::Link::origin`].
    origin: u64,
    /// That, plus the messages that the calls so far have on it, whichever executor runs them. While
    /// graphs may replay, the words that the kernel reads have it instead.
    count: u64,
    /// The peer will have consumed the messages before this count by the time that the calls so far have ended.
    pub consumed: u64,
    /// From when the kernel first uses it.
    for_kernel: Option<(anyccl_kernels::Link, Mapped<LinkWords>)>,
}

/// Waits for the peer's control thread, which answers whether or not the peer makes a call.
fn wait<T>(
    endpoint: &Endpoint,
    peer: u32,
    mut attempt: impl FnMut() -> Result<Option<T>, Fault>,
) -> Result<T, Fault> {
    const LONGEST_SLEEP: Duration = Duration::from_millis(10);
    let (start, mut backoff, mut waiting) = (Instant::now(), Backoff::new(0), None);
    loop {
        if endpoint.has_failed() {
            return Err(Fault::Link(peer, LinkError::Aborted));
        }
        if let Some(value) = attempt()? {
            return Ok(value);
        }
        if start.elapsed() >= endpoint.timeout() {
            return Err(Fault::Unanswered(peer));
        }
        waiting.get_or_insert_with(|| endpoint.waiting());
        backoff.pause_for_at_most(LONGEST_SLEEP);
    }
}

/// This rank's memory for what arrives on a direct link, or the peer's.
fn inbox(context: &RankContext, key: LinkKey, is_peers: bool) -> Result<*mut u8, Fault> {
    let RankContext { endpoint, resources, .. } = context;
    match is_peers && key.peer != endpoint.rank() {
        true => wait(endpoint, key.peer, || resources.import(key, || endpoint.take_import(key))),
        false => Ok(resources.inbox(key, endpoint.slot_size(), None)?.as_ptr()),
    }
}

impl DeviceLink {
    /// Waits for the link to open.
    pub fn open(endpoint: &Endpoint, key: LinkKey, direction: Direction) -> Result<Self, Fault> {
        let take = || match direction {
            Direction::Send => Ok(endpoint.take_sender(key)?.map(End::Sender)),
            Direction::Receive => Ok(endpoint.take_receiver(key)?.map(End::Receiver)),
        };
        let end = wait(endpoint, key.peer, || take().map_err(|it| Fault::Link(key.peer, it)))?;
        let port = Arc::new(Port::new(key.peer, end));
        let slots = wait(endpoint, key.peer, || Ok(endpoint.device_slots(&port.ring)))?;
        let mut ranks = [key.peer, endpoint.rank()];
        ranks.rotate_left(direction as usize);
        let name = ranks.into_iter().chain([key.channel.into()]).map(u64::from);
        let origin = (name.fold(endpoint.id(), mix) >> 4) * RING_DEPTH as u64;
        Ok(Self { key, port, slots, origin, count: origin, consumed: origin, for_kernel: None })
    }

    /// Whether its payloads go straight from one device's memory to the other's.
    pub fn is_direct(&self) -> bool {
        !self.port.ring.holds_payloads()
    }

    /// The ring's count of the messages that the calls so far have on it.
    pub fn position(&self) -> u32 {
        COUNTER_START.wrapping_add(self.count.wrapping_sub(self.origin) as u32)
    }

    /// The same in 64 bits, from [its origin](anyccl_kernels::Link::origin).
    pub fn count(&self) -> u64 {
        self.count
    }

    /// Whether the next message's slot is sure to be free once the calls so far have ended.
    pub fn will_have_slot(&self) -> bool {
        self.count - self.consumed < RING_DEPTH as u64
            || self.position().wrapping_sub(self.port.ring.consumed_count()) < RING_DEPTH as u32
    }

    /// Takes the next messages' places.
    pub fn advance(&mut self, messages: usize) {
        self.count += messages as u64;
    }

    /// Where the next message's payload lies. The device's address is found only `for_device`, so that
    /// calls on host buffers pin nothing.
    pub fn payload(
        &self,
        context: &RankContext,
        len: usize,
        for_device: bool,
    ) -> Result<Address, Fault> {
        let (slot, ring) = (self.position() as usize % RING_DEPTH, &self.port.ring);
        if len == 0 {
            return Ok(Address::NOWHERE);
        }
        if self.is_direct() {
            let (key, offset) = match len <= SHORT_BYTES {
                true => (self.key.mailbox(), Mailbox::SHORT_SLOTS + slot * SHORT_BYTES),
                false => (self.key, slot * ring.slot_bytes()),
            };
            return Ok(Address::on_device(inbox(context, key, self.port.is_outgoing)?).plus(offset));
        }
        if let Some(place) = self.slots.and_then(|slots| slots.payload(slot, len)) {
            return Ok(Address::on_device(place.as_ptr()));
        }
        let device =
            if for_device { context.resources.map_ring(ring)? } else { std::ptr::null_mut() };
        let start = Address { cpu: ring.pages().cast().as_ptr(), device };
        Ok(start.plus(ring.payload_offset(slot, len)))
    }

    /// Words of the peer's, and what to write there before queued commands may overwrite its slots. Its
    /// kernel looks for poison only then, if it reads what this rank's kernel has sent.
    pub fn command_notice(&self) -> Option<[(u64, u32); 2]> {
        let (link, _) =
            self.for_kernel.as_ref().filter(|_| self.port.is_outgoing && self.is_direct())?;
        Some([(link.mailboxes[1], self.count as u32), (link.mailboxes[1] + 4, link.skew)])
    }

    /// How the kernel finds the link, for messages of up to `longest`. The monitor follows it from now on.
    pub fn for_kernel(
        &mut self,
        context: &RankContext,
        monitor: &Monitor,
        longest: usize,
    ) -> Result<anyccl_kernels::Link, Fault> {
        let (link, _) = match self.for_kernel {
            Some(ref mut known) => known,
            None => {
                let (link, words) = self.describe(context)?;
                monitor.follow(self.port.clone(), words.clone());
                self.for_kernel.insert((link, words))
            }
        };
        if link.slots == 0 && longest > SHORT_BYTES {
            link.slots = inbox(context, self.key, link.is_outgoing)? as u64;
        }
        Ok(anyccl_kernels::Link { count: self.count, ..*link })
    }

    fn describe(
        &self,
        context: &RankContext,
    ) -> Result<(anyccl_kernels::Link, Mapped<LinkWords>), Fault> {
        let RankContext { endpoint, resources, .. } = context;
        let Port { ref ring, is_outgoing, peer, .. } = *self.port;
        let (start, words) =
            (required(resources.map_ring(ring)?)?, resources.share::<LinkWords>()?);
        words.position.store(self.count, Release);
        words.flushed.store(self.position(), Release);
        let is_shared = self.is_direct() || endpoint.transport_to(peer) == TransportKind::Shm;
        let mut link = anyccl_kernels::Link {
            state: resources.kernel_state(LINK_STATE_BYTES)?,
            ring: start,
            words: words.on_device(),
            origin: self.origin,
            skew: (self.origin as u32).wrapping_sub(COUNTER_START),
            is_outgoing,
            is_buffered: self.port.is_buffered(),
            may_be_poisoned: !is_outgoing && is_shared && endpoint.has_device(peer),
            ..Default::default()
        };
        if self.is_direct() {
            let theirs = match inbox(context, self.key.mailbox(), true) {
                // What it has sent can still be read, and the ring says whether more will come.
                Err(Fault::Link(..)) if !is_outgoing => 0,
                theirs => theirs? as u64,
            };
            link.mailboxes = [inbox(context, self.key.mailbox(), false)? as u64, theirs];
            link.slot_stride = ring.slot_bytes() as u32;
        } else {
            let in_ring = start + ring.payload_offset(0, ring.slot_bytes()) as u64;
            let on_device = self.slots.and_then(|slots| slots.payload(0, ring.slot_bytes()));
            link.slots = on_device.map_or(in_ring, |first| first.as_ptr() as u64);
            link.slot_stride = (ring.header_offset(1) - ring.header_offset(0)) as u32;
        }
        Ok((link, words))
    }

    /// Leaves its position for replayed calls to find.
    pub fn hand_to_kernel(&self) {
        self.for_kernel.iter().for_each(|(_, words)| words.position.store(self.count, Release));
    }

    /// Takes it up where those have left it.
    pub fn take_from_kernel(&mut self) {
        if let Some((_, words)) = &self.for_kernel {
            self.count = words.position.load(Acquire);
        }
    }
}
