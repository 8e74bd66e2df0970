//! One call of a rank whose device is the CPU, from its ticket to its end.

use std::ops::Deref;
use std::task::Poll;

use anyccl_runner::Status;
use anyccl_transport::{Awaited, Watch};

use super::Core;
use super::blame::Witness;
use super::recorder::Recording;
use super::track::Ticket;
use super::wait::drive;
use crate::call::Call;
use crate::call::check::Checked;
use crate::{Collective, Result};

/// Unlike a `Cow` it is small, and a tiny call's time shows each copy of its task.
pub enum Held<'a> {
    Borrowed(&'a Call<'a>),
    Owned(Box<Call<'a>>),
}

impl<'a> Deref for Held<'a> {
    type Target = Call<'a>;

    #[inline(always)]
    fn deref(&self) -> &Call<'a> {
        match self {
            Self::Borrowed(call) => call,
            Self::Owned(call) => call,
        }
    }
}

/// `C` borrows the communicator for a blocking call, and shares it otherwise.
pub struct Task<'a, C: Deref<Target = Core>> {
    core: C,
    call: Held<'a>,
    checked: Checked,
    /// Given back when the call has run.
    ticket: Option<Ticket>,
    started: bool,
    recording: Option<Box<Recording>>,
}

impl<'a, C: Deref<Target = Core>> Task<'a, C> {
    /// Fixes the call's place in its track. The task must then be polled to its end.
    ///
    /// # Safety
    ///
    /// `checked` is what `core` made of `call`, whose buffers are valid and free of other access
    /// from the first poll until the last.
    #[inline]
    pub unsafe fn new(core: C, call: Held<'a>, checked: Checked) -> Self {
        let ticket = Some(core.route(call.collective, call.root).track.ticket());
        let recording = core.record(&call);
        Self { core, call, checked, ticket, started: false, recording }
    }

    pub fn core(&self) -> &Core {
        &self.core
    }

    pub fn collective(&self) -> Collective {
        self.call.collective
    }

    /// Equal for tasks of one track.
    pub fn track_id(&self) -> usize {
        std::ptr::from_ref(self.core.route(self.call.collective, self.call.root)).addr()
    }

    /// Polls it to its end on this thread.
    #[inline(always)]
    pub fn finish(mut self) -> Result<()> {
        drive(self.core.spin, None, |watch| self.poll(watch))
    }

    /// The same, and it runs `meanwhile` whenever it is about to sleep.
    pub fn finish_with(mut self, mut meanwhile: impl FnMut()) -> Result<()> {
        drive(self.core.spin, None, |watch| {
            watch.is_armed().then(&mut meanwhile);
            self.poll(watch)
        })
    }

    #[inline(always)]
    pub fn poll(&mut self, watch: &mut Watch) -> Poll<Result<()>> {
        let (core, call) = (&*self.core, &*self.call);
        let Some(ticket) = &mut self.ticket else { return Poll::Ready(Ok(())) };
        core.status()?;
        let (route, number) = (core.route(call.collective, call.root), ticket.number());
        // SAFETY: the ticket was taken from this call's track.
        let Some(station) = (unsafe { route.track.enter(ticket) }) else {
            // The call ahead has the deadline.
            watch.wait_blindly();
            return Poll::Pending;
        };
        if !std::mem::replace(&mut self.started, true) {
            // Or else all that this reads of the call is hoisted out of the waiting loop, and spilled.
            let call = std::hint::black_box(call);
            route.begin(number, &station.start(core, call, self.checked, number), call.collective);
        }
        let before = watch.progress();
        // SAFETY: the call has been started, and `new`'s caller vouches for the buffers.
        match unsafe { station.poll(core, watch) } {
            Ok(Status::Done) => {
                route.log.end(number);
                self.recording = None;
                if let Some(ticket) = self.ticket.take() {
                    // SAFETY: it has entered this track.
                    unsafe { route.track.leave(ticket) };
                }
                Poll::Ready(Ok(()))
            }
            Ok(status) => {
                route.pause(watch, before, || match status {
                    Status::Blocked(link, _) => Some(Awaited::Peer(station.peer(link))),
                    _ => None,
                });
                Poll::Pending
            }
            Err(fault) => {
                let witness = Witness { rank: core.rank, collective: call.collective, number };
                Poll::Ready(Err(core.fail(witness.fault(&fault, |link| station.peer(link)))))
            }
        }
    }
}

impl<C: Deref<Target = Core>> Task<'_, C> {
    #[cold]
    fn abandon(&mut self) {
        if !self.core.endpoint.has_failed() {
            self.core.cut_short(self.call.collective);
        }
        let track = &self.core.route(self.call.collective, self.call.root).track;
        // SAFETY: the ticket was taken from this track.
        let station = self.ticket.as_mut().and_then(|ticket| unsafe { track.enter(ticket) });
        station.into_iter().for_each(|station| station.recall_loans());
    }
}

impl<C: Deref<Target = Core>> Drop for Task<'_, C> {
    #[inline]
    fn drop(&mut self) {
        if self.ticket.is_some() {
            self.abandon();
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::{Call, Collective, Config, Group, ReduceOp};

    #[test]
    fn call_numbers_wrap() {
        let comms = Config::new().connect_all(2).unwrap();
        comms.iter().for_each(|comm| {
            comm.core.route(Collective::Barrier, 0).track.skip(u64::from(u32::MAX) - 3)
        });
        for round in 0..8 {
            let mut values = [[round], [1]];
            let mut group = Group::new();
            for (comm, value) in comms.iter().zip(&mut values) {
                group.add(comm, Call::all_reduce(value, ReduceOp::Sum)).unwrap();
            }
            group.run().unwrap();
            assert_eq!(values, [[round + 1]; 2]);
        }
    }
}
