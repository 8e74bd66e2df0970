//! Moves published slots into the stripes.

use std::slice;
use std::sync::Arc;

use rustix::event::PollFlags;

use super::fragment::{SMALL_BYTES, header_of_inline, header_of_part};
use super::outgoing::Outgoing;
use super::scheduler::{Sample, Scheduler};
use crate::ring::trailing_bytes;
use crate::{
    COUNTER_START, Connection, Consumer, Direction, Encryptor, LinkError, Outbound, Ring, Wakeup,
    Watch,
};

/// A direction asks for stripes once it has sent this much in large messages. Most links never do.
pub const BYTES_BEFORE_STRIPES: usize = 2 << 20;

#[derive(Debug)]
pub struct Writer {
    ring: Ring,
    consumer: Consumer,
    /// The first is the link's own socket.
    stripes: Vec<Outgoing>,
    scheduler: Scheduler,
    /// The stripe of the latest fragment, and whether the next may go on another.
    current: usize,
    may_switch: bool,
    /// How much of the oldest slot's payload the stripes have taken.
    taken: usize,
    /// How much more it sends in large messages before it asks for stripes. `None` once it has.
    until_stripes: Option<usize>,
}

impl Wakeup for Writer {
    fn arm(&self, watch: &mut Watch) -> Option<LinkError> {
        let link = &self.stripes[0].socket;
        // A peer's abort shows on the link's own socket.
        watch.add(
            link,
            if self.unsent().next().is_some() { PollFlags::empty() } else { PollFlags::OUT },
        );
        self.unsent().for_each(|stripe| watch.add(&stripe.socket, PollFlags::OUT));
        link.ended()
    }
}

impl Outbound for Writer {
    fn progress(&mut self, watch: &mut Watch) -> Result<bool, LinkError> {
        for stripe in &mut self.stripes {
            stripe.flush(watch)?;
        }
        while let Some(slot) = self.consumer.peek(&self.ring) {
            // SAFETY: the slot is published.
            let payload = unsafe { self.ring.payload(slot, self.ring.read_header(slot).0) };
            // SAFETY: it is the oldest, and holds what has not been taken of its payload.
            if !unsafe { self.write(slot, payload, watch) }? {
                return Ok(false);
            }
        }
        Ok(self.unsent().next().is_none())
    }

    fn can_gather(&self) -> bool {
        true
    }

    unsafe fn gather(
        &mut self,
        slot: usize,
        source: *const u8,
        watch: &mut Watch,
    ) -> Result<usize, LinkError> {
        if self.consumer.peek(&self.ring) != Some(slot) {
            return Ok(0);
        }
        // SAFETY: the caller's promise, and the slot is the oldest that is published.
        let (len, is_whole) =
            unsafe { (self.ring.read_header(slot).0, self.write(slot, source, watch)?) };
        Ok(if is_whole { len } else { self.taken })
    }
}

impl Writer {
    pub fn new(ring: Ring, socket: Arc<Connection>, encryptor: Option<Encryptor>) -> Self {
        Self {
            ring,
            consumer: Consumer::starting_at(COUNTER_START),
            stripes: vec![Outgoing::new(socket, encryptor)],
            scheduler: Scheduler::default(),
            current: 0,
            may_switch: false,
            taken: 0,
            until_stripes: Some(BYTES_BEFORE_STRIPES),
        }
    }

    /// The stripes that wait for their sockets.
    fn unsent(&self) -> impl Iterator<Item = &Outgoing> {
        self.stripes.iter().filter(|stripe| stripe.unsent_bytes() > 0)
    }

    /// Says whether the stripes have now taken the whole message.
    ///
    /// # Safety
    ///
    /// `slot` is the oldest that is published, and its payload is at `payload`.
    unsafe fn write(
        &mut self,
        slot: usize,
        payload: *const u8,
        watch: &mut Watch,
    ) -> Result<bool, LinkError> {
        // SAFETY: the slot is published and not yet released, so its producer leaves it alone.
        let header = unsafe { self.ring.header(slot).read() };
        let len = trailing_bytes(header.len as usize);
        // SAFETY: the caller's promise.
        let payload = unsafe { slice::from_raw_parts(payload, len) };
        if self.may_switch || len > SMALL_BYTES {
            self.sample_stripes();
        }
        loop {
            let (best, most) = self.scheduler.choose(len);
            let index = if self.may_switch { best } else { self.current };
            if self.stripes[index].unsent_bytes() > 0 {
                return Ok(false);
            }
            // Equal parts leave no short one at the end.
            let rest = len - self.taken;
            let part = self.taken..self.taken + rest.div_ceil(rest.div_ceil(most).max(1));
            let header =
                if len > 0 { header_of_part(header, &part) } else { header_of_inline(header) };
            self.stripes[index].send(&header, &payload[part.clone()], watch)?;
            (self.current, self.may_switch, self.taken) = (index, len > SMALL_BYTES, part.end);
            self.scheduler.note_sent(index, part.len(), self.may_switch);
            if part.end == len {
                break;
            }
        }
        self.taken = 0;
        self.consumer.release(&self.ring);
        if self.may_switch
            && let Some(bytes) = self.until_stripes
        {
            self.until_stripes = bytes.checked_sub(len + 1);
            if self.until_stripes.is_none() {
                self.stripes[0].socket.ask_for_stripes();
            }
        }
        Ok(true)
    }

    /// Takes up new stripes, and gives the scheduler their counters.
    fn sample_stripes(&mut self) {
        let stripes = &mut self.stripes;
        while let Some(socket) = stripes[0].socket.stripe(Direction::Outgoing, stripes.len() - 1) {
            let encryptor = socket.take_cipher().map(|(encryptor, _)| encryptor);
            stripes.push(Outgoing::new(socket, encryptor));
        }
        if stripes.len() > 1 {
            let sample = |it: usize| Sample::of(&stripes[it].socket, stripes[it].unsent_bytes());
            self.scheduler.update(stripes.len(), sample);
        }
    }
}
