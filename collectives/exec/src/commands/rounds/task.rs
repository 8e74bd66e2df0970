//! The CPU's task beside a call in rounds. The stream needs it only after a failure.

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};
use std::task::Poll;

use anyccl_hal::counter_reached;
use anyccl_transport::{Fingerprint, LinkError, Watch};

use super::split::Round;
use crate::commands::outstanding::Outstanding;
use crate::commands::task::CommandTask;
use crate::device_queue::Port;
use crate::stream::GateWords;
use crate::{Error, Fault, RankContext, Result, Status, Task};

/// A call's messages, in the order in which the stream comes to them.
#[derive(Default)]
pub struct Expected {
    receives: Vec<(Arc<Port>, u32, usize, Fingerprint)>,
    sends: Vec<(Arc<Port>, u32)>,
}

impl Expected {
    pub fn of(rounds: &[Round<'_>]) -> Self {
        let mut all = Self::default();
        for messages in rounds.iter().flatten().map(|command| &command.takes) {
            let (len, fingerprint) = (messages.len, messages.fingerprint);
            let receives = messages.receives.iter().cloned();
            all.receives.extend(receives.map(|(port, count)| (port, count, len, fingerprint)));
            all.sends.extend(messages.sends.iter().cloned());
        }
        all
    }

    pub fn senders(&self) -> impl Iterator<Item = &Arc<Port>> {
        self.sends.iter().map(|(port, _)| port)
    }
}

pub struct RoundTask {
    /// It has no list.
    call: CommandTask,
    messages: Expected,
    gate: Arc<GateWords>,
    /// How many of the messages have been seen to arrive, and how many to be published.
    arrived: usize,
    published: usize,
    failure: Option<Error>,
}

impl RoundTask {
    pub fn new(call: CommandTask, messages: Expected, gate: Arc<GateWords>) -> Self {
        Self { call, messages, gate, arrived: 0, published: 0, failure: None }
    }

    /// Wakes the peers that sleep, since the device cannot.
    fn wake_readers(&mut self, watch: &mut Watch) {
        let is_published =
            |(port, count): &&(Arc<Port>, u32)| port.ring.has_published(count.wrapping_add(1));
        while let Some((port, _)) = self.messages.sends.get(self.published).filter(is_published) {
            // Nothing is awaited from this link, so its end is no fault of the call's.
            let _ = port.proxy(None, true, watch);
            self.published += 1;
            watch.note_progress();
        }
    }

    /// What the stream waits for, or why its verdict must fail.
    fn look(&mut self, watch: &mut Watch) -> std::result::Result<Status, Fault> {
        let is_declined = self.gate.has_ended() && !self.gate.is_open();
        while let Some((port, count, len, expected)) = self.messages.receives.get(self.arrived) {
            let is_ready = port.is_ready(*count, (*len, expected), watch);
            // Once the device has released the slot, a later message may be in it.
            fence(Ordering::Acquire);
            if !counter_reached(port.ring.consumed_count(), count.wrapping_add(1)) && !is_ready? {
                if is_declined {
                    break;
                }
                return Ok(Status::Blocked(port.peer));
            }
            self.arrived += 1;
            watch.note_progress();
        }
        let mut ports = self.messages.receives.iter().map(|(port, ..)| port);
        match ports.find(|port| is_declined && port.ring.is_poisoned()) {
            Some(port) => Err(Fault::Link(port.peer, LinkError::Aborted)),
            None if is_declined => Err(Fault::Device(anyccl_hal::Error::Driver(
                "the device refused messages that the CPU finds in order".into(),
            ))),
            None => Ok(Status::Working),
        }
    }

    fn follow(&mut self, watch: &mut Watch) -> Result<()> {
        self.context().status()?;
        if !self.call.begin() {
            return Ok(());
        }
        let before = watch.progress();
        self.wake_readers(watch);
        let status = self.look(watch).map_err(|fault| self.call.fail(&fault))?;
        self.call.record_poll(status, (watch, before));
        if watch.progress() == before { self.notice_loss(watch) } else { Ok(()) }
    }

    /// Ends the stream's waits for messages, and says whether it is past the call. Ask again until it is,
    /// since a failed peer may overwrite a stamp.
    fn drain(&self, watch: &Watch) -> bool {
        if self.gate.has_ended() {
            return true;
        }
        Outstanding::halt_all(self.context());
        for (port, count, ..) in &self.messages.receives {
            port.ring.forge_stamp(count.wrapping_add(1));
        }
        self.notice_loss(watch).is_err()
    }
}

impl Task for RoundTask {
    fn context(&self) -> &RankContext {
        self.call.context()
    }

    fn name(&self) -> &'static str {
        self.call.name()
    }

    fn poll(&mut self, watch: &mut Watch) -> Poll<Result<()>> {
        if self.failure.is_none() {
            let is_open = self.gate.is_open();
            self.failure = if is_open { self.notice_loss(watch) } else { self.follow(watch) }.err();
        }
        // A stream that has gone on had all its messages, whatever has failed meanwhile.
        let is_over =
            if self.failure.is_some() { self.drain(watch) } else { self.gate.has_ended() };
        if self.gate.has_ended()
            && self.gate.is_open()
            && (self.call.begin() || self.context().status().is_err())
        {
            self.wake_readers(watch);
            for (port, ..) in &self.messages.receives {
                let _ = port.proxy(None, true, watch);
            }
            self.call.record_poll(Status::Done, (watch, watch.progress()));
            return Poll::Ready(Ok(()));
        }
        if let Some(error) = self.failure.clone().filter(|_| is_over) {
            return Poll::Ready(Err(error));
        }
        watch.poll_on_timer();
        Poll::Pending
    }

    fn abort(&mut self, watch: &Watch) -> bool {
        self.drain(watch)
    }

    fn notice_loss(&self, watch: &Watch) -> Result<()> {
        self.call.notice_loss(watch)
    }
}

impl Drop for RoundTask {
    fn drop(&mut self) {
        if !self.gate.has_ended() {
            Outstanding::halt_all(self.context());
            self.context().resources.leak();
        }
    }
}
