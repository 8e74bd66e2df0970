//! An end of a link, as a device's calls use it while they run.
//!
//! It keeps no position of its own. Each message comes with its count, which its
//! [link](super::link::DeviceLink) gave it when the call was made.

use std::sync::Mutex;

use anyccl_os::lock;
use anyccl_transport::{Fingerprint, LinkError, RING_DEPTH, Receiver, Ring, Sender, Watch};

use crate::Fault;

#[derive(Debug)]
pub enum End {
    Sender(Sender),
    Receiver(Receiver),
}

#[derive(Debug)]
pub struct Port {
    pub peer: u32,
    pub ring: Ring,
    pub is_outgoing: bool,
    /// Whether both ranks have this very ring, so that no CPU need carry its messages.
    pub is_shared: bool,
    /// With whether it has been poisoned.
    end: Mutex<(End, bool)>,
}

impl Port {
    pub fn new(peer: u32, end: End) -> Self {
        let (ring, is_outgoing, is_buffered) = match &end {
            End::Sender(sender) => (sender.ring().clone(), true, sender.is_buffered()),
            End::Receiver(receiver) => (receiver.ring().clone(), false, receiver.is_buffered()),
        };
        Self { peer, ring, is_outgoing, is_shared: !is_buffered, end: Mutex::new((end, false)) }
    }

    /// Whether published messages can linger in this process.
    pub fn is_buffered(&self) -> bool {
        self.is_outgoing && !self.is_shared
    }

    fn with<T>(&self, act: impl FnOnce(&mut End) -> Result<T, LinkError>) -> Result<T, Fault> {
        let (end, is_poisoned) = &mut *lock(&self.end);
        let outcome = if *is_poisoned { Err(LinkError::Aborted) } else { act(end) };
        outcome.map_err(|error| Fault::Link(self.peer, error))
    }

    fn at<T>(
        &self,
        count: u32,
        act: impl FnOnce(&mut End) -> Result<T, LinkError>,
    ) -> Result<T, Fault> {
        self.with(|end| {
            match end {
                End::Sender(sender) => sender.seek(count),
                End::Receiver(receiver) => receiver.seek(count),
            }
            act(end)
        })
    }

    /// Whether the slot of the message after `count` others is still in use by this rank's own device.
    pub fn is_saturated(&self, count: u32) -> bool {
        let lap_ago = count.wrapping_sub(RING_DEPTH as u32 - 1);
        match self.is_outgoing {
            true => !self.ring.has_published(lap_ago),
            false => !anyccl_hal::counter_reached(self.ring.consumed_count(), lap_ago),
        }
    }

    /// Whether that message has a free slot, or has arrived. An error if it is not the one expected.
    pub fn is_ready(
        &self,
        count: u32,
        (len, fingerprint): (usize, &Fingerprint),
        watch: &mut Watch,
    ) -> Result<bool, Fault> {
        let (is_ready, message) = self.at(count, |end| match end {
            End::Sender(sender) => Ok((sender.has_slot(watch)?, None)),
            End::Receiver(receiver) => receiver.peek(watch).map(|it| (it.is_some(), it)),
        })?;
        if !self.is_outgoing && !self.ring.holds_payloads() {
            self.ring.want((!is_ready).then_some(count.wrapping_add(1)));
        }
        message.map_or(Ok(()), |it| Fault::unless_expected(self.peer, &it, len, fingerprint))?;
        Ok(is_ready)
    }

    /// Publishes or releases it.
    ///
    /// # Safety
    ///
    /// It [was ready](Self::is_ready), the messages before it have been completed, and the work on its
    /// slot is done. `len` is at most a slot's size.
    pub unsafe fn complete(
        &self,
        count: u32,
        (len, fingerprint): (usize, &Fingerprint),
        watch: &mut Watch,
    ) -> Result<(), Fault> {
        // SAFETY: the caller's promise.
        self.at(count, |end| unsafe {
            match end {
                End::Sender(sender) => sender.publish(len, fingerprint, watch),
                End::Receiver(receiver) => receiver.release(),
            }
        })
    }

    /// The call of the message after `count` others, if that has come.
    pub fn probe(&self, count: u32, watch: &mut Watch) -> Result<Option<Fingerprint>, Fault> {
        self.at(count, |end| match end {
            End::Sender(_) => Ok(None),
            End::Receiver(receiver) => receiver.probe(watch),
        })
    }

    /// Says whether all that was published will now arrive with no more help.
    pub fn flush(&self, watch: &mut Watch) -> Result<bool, Fault> {
        self.with(|end| if let End::Sender(sender) = end { sender.flush(watch) } else { Ok(true) })
    }

    /// Does what a kernel cannot for its end, and says whether what that `wanted` has come.
    pub fn proxy(
        &self,
        wanted: Option<u32>,
        has_moved: bool,
        watch: &mut Watch,
    ) -> Result<bool, Fault> {
        self.with(|end| match end {
            End::Sender(sender) => sender.proxy(wanted, has_moved, watch),
            End::Receiver(receiver) => receiver.proxy(wanted, has_moved, watch),
        })
    }

    /// Under the lock, so that no slot is on its way into a socket afterwards.
    pub fn poison(&self) {
        if let (End::Sender(sender), is_poisoned) = &mut *lock(&self.end) {
            *is_poisoned = true;
            sender.poison();
        }
    }
}
