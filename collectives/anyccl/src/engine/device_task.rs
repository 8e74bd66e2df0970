//! One call of a rank whose device is not the CPU, from its ticket to its end.

use std::ops::Deref;
use std::ptr;
use std::task::Poll;

use anyccl_runner::Status;
use anyccl_runner::commands::{Script, Trouble};
use anyccl_transport::{Awaited, Fingerprint, Watch};

use super::Core;
use super::blame::Witness;
use super::desk::Desk;
use super::recorder::Recording;
use super::track::Ticket;
use crate::call::Call;
use crate::call::check::Checked;
use crate::{Collective, Error, Result};

pub struct DeviceTask<C: Deref<Target = Core>> {
    core: C,
    pub witness: Witness,
    root: usize,
    /// Given back when the call has run.
    ticket: Option<Ticket>,
    /// `None` once the device is done with it. If it never had one, the communicator has failed.
    pub script: Option<Script>,
    /// The call, as the ranks compare it, until its turn comes.
    unrecorded: Option<Fingerprint>,
    failed: Option<Error>,
    recording: Option<Box<Recording>>,
}

impl<C: Deref<Target = Core>> DeviceTask<C> {
    /// Fixes the call's place in its track, whose desk this is. If the call cannot be composed, the
    /// communicator fails, since its peers would wait for it.
    ///
    /// # Safety
    ///
    /// As for [`Task::new`](super::Task::new).
    pub unsafe fn new(core: C, call: &Call<'_>, checked: Checked, desk: &mut Desk) -> Self {
        let route = core.route(call.collective, call.root);
        let reclaimed = desk.reclaim(&core, route);
        let ticket = route.track.ticket();
        let witness =
            Witness { rank: core.rank, collective: call.collective, number: ticket.number() };
        let (ticket, root, recording) = (Some(ticket), call.root, core.record(call));
        // Made first, so that a panic below drops it.
        let mut task = Self {
            core,
            witness,
            root,
            ticket,
            script: None,
            unrecorded: None,
            failed: None,
            recording,
        };
        if !task.core.endpoint.has_failed() {
            let number = task.witness.number;
            let composed = reclaimed.and_then(|()| desk.compose(&task.core, call, checked, number));
            (task.script, task.unrecorded) =
                composed.map_err(|trouble| task.fail(&trouble)).ok().unzip();
        }
        task
    }

    pub fn core(&self) -> &Core {
        &self.core
    }

    /// Equal for tasks of one track.
    pub fn track_id(&self) -> usize {
        ptr::from_ref(self.core.route(self.collective(), self.root)).addr()
    }

    pub fn collective(&self) -> Collective {
        self.witness.collective
    }

    pub fn fail(&self, trouble: &Trouble) -> Error {
        self.core.fail(self.witness.trouble(trouble, self.core.timeout()))
    }

    /// Fails the call if its device is known to be lost. It is for rounds that wait for the device.
    pub fn notice_loss(&self, watch: &Watch) -> Result<()> {
        self.core.device_loss(watch).map_or(Ok(()), |error| Err(self.fail(&Trouble::Device(error))))
    }

    pub fn poll(&mut self, watch: &mut Watch) -> Poll<Result<()>> {
        let error = match self.failed.take() {
            Some(error) => error,
            None => match self.run(watch) {
                Poll::Ready(Err(error)) => error,
                otherwise => return otherwise,
            },
        };
        // The caller gets its buffers back only when the device is done with them.
        if self.script.as_mut().is_some_and(|script| !script.abandon())
            && self.notice_loss(watch).is_ok()
        {
            self.failed = Some(error);
            watch.wait_blindly();
            return Poll::Pending;
        }
        self.script = None;
        Poll::Ready(Err(error))
    }

    fn run(&mut self, watch: &mut Watch) -> Poll<Result<()>> {
        let core = &*self.core;
        core.status()?;
        let Witness { collective, number, .. } = self.witness;
        let route = core.route(collective, self.root);
        let (Some(ticket), Some(script)) = (&mut self.ticket, &mut self.script) else {
            return Poll::Ready(Ok(()));
        };
        // SAFETY: the ticket was taken from this track.
        if unsafe { route.track.enter(ticket) }.is_none() {
            // The call ahead has the deadline.
            watch.wait_blindly();
            return Poll::Pending;
        }
        if let Some(fingerprint) = self.unrecorded.take() {
            route.begin(number, &fingerprint, collective);
        }
        let before = watch.progress();
        // SAFETY: it is the script's turn, and `new`'s caller vouches for the buffers.
        let awaited = match unsafe { script.poll(anyccl_host::kernels(), watch) } {
            Ok(Status::Done) => {
                route.log.end(number);
                (self.script, self.recording) = (None, None);
                if let Some(ticket) = self.ticket.take() {
                    // SAFETY: it has entered this track.
                    unsafe { route.track.leave(ticket) };
                }
                return Poll::Ready(Ok(()));
            }
            Ok(Status::Blocked(peer, _)) => Awaited::Peer(peer),
            Ok(Status::Working) => Awaited::Device,
            Err(trouble) => return Poll::Ready(Err(self.fail(&trouble))),
        };
        route.pause(watch, before, || Some(awaited));
        // Whatever it waits for, moves that are in flight may be what its peer lacks.
        if script.has_moves_in_flight() && watch.progress() == before {
            self.notice_loss(watch)?;
        }
        Poll::Pending
    }
}

impl<C: Deref<Target = Core>> Drop for DeviceTask<C> {
    fn drop(&mut self) {
        if self.ticket.is_some() && !self.core.endpoint.has_failed() {
            self.core.cut_short(self.collective());
        }
        if self.script.as_mut().is_some_and(|script| !script.abandon()) {
            self.core.resources.leak();
        }
    }
}
