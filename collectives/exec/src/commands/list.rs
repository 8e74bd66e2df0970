//! The CPU's part in a call: admitting commands and retiring them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyccl_hal::{HostKernels, counter_reached};
use anyccl_transport::{Fingerprint, Watch};
use smallvec::SmallVec;

use super::dispatcher::Dispatcher;
use super::work::Work;
use crate::device::LaneCounters;
use crate::device_queue::Port;
use crate::stream::StreamlessCall;
use crate::{Fault, Resources, Status};

/// Keeps a lane's share of a driver's queue small, so that queueing a command never blocks a poller.
const MOST_IN_FLIGHT: usize = 32;

/// The messages of one op, each with the count of those before it on its link.
#[derive(Clone, Debug, Default)]
pub struct Messages {
    pub len: usize,
    pub fingerprint: Fingerprint,
    pub receives: SmallVec<[(Arc<Port>, u32); 1]>,
    pub sends: SmallVec<[(Arc<Port>, u32); 1]>,
}

/// One op. A fold that the device cannot do takes two.
#[derive(Debug, Default)]
pub struct Command {
    /// Other lanes, and how many of their commands must have retired first.
    pub after_lanes: Vec<(usize, usize)>,
    /// What admitting it waits for.
    pub takes: Messages,
    pub before: Vec<Work>,
    /// Empty once it has been queued ahead, unless a dispatcher will need it.
    pub device: Vec<Work>,
    pub after: Vec<Work>,
    /// What retiring it publishes and releases.
    pub gives: Messages,
    /// Its value of the lane's counters, if the device takes part.
    pub mark: Option<u32>,
}

#[derive(Debug, Default)]
pub struct CommandLane {
    pub commands: Vec<Command>,
    /// From the first command in which the device takes part, with the last mark.
    pub counters: Option<(LaneCounters, u32)>,
    admitted: usize,
    retired: usize,
    /// The mark of the last command that the device has been allowed to run.
    let_go: Option<u32>,
}

impl CommandLane {
    fn has_done(&self, mark: Option<u32>) -> bool {
        mark.zip(self.counters).is_none_or(|(mark, (counters, _))| {
            counter_reached(counters.done().load(Ordering::Acquire), mark)
        })
    }

    /// The CPU's work and the device's are ordered only by admitting and retiring.
    fn must_drain_for(&self, command: &Command) -> bool {
        self.commands[self.retired..self.admitted]
            .last()
            .is_some_and(|last| !last.after.is_empty() || !command.before.is_empty())
    }
}

/// One call, with every address worked out. The lists of a queue must run one at a time, in the
/// order in which they were composed.
#[derive(Debug)]
pub struct CommandList {
    pub resources: Arc<Resources>,
    pub lanes: Vec<CommandLane>,
    /// The pass, lane and position of each op's commands, in an order in which they can run.
    pub order: Vec<(usize, usize, usize)>,
    pub passes: usize,
    /// The senders whose messages can linger in this process.
    pub buffered: Vec<Arc<Port>>,
    /// Each link's [notice](crate::device_queue::DeviceLink::command_notice), for work that is queued ahead.
    pub notices: BTreeMap<u64, u32>,
    /// Whether no send will have to wait for a slot, once the earlier calls have ended.
    pub has_free_slots: bool,
    pub is_queued_ahead: bool,
    /// It gives each command its mark at its admission, and its counters are the lanes'.
    pub dispatcher: Option<Arc<Dispatcher>>,
    /// Keeps later calls on streams behind one that is not.
    pub streamless: Option<StreamlessCall>,
    /// Lets a send end with its messages still in this process, since a later send of its group will
    /// push them on. A group is queued as if the link's slots were all that a send needs.
    pub is_followed: bool,
}

impl CommandList {
    pub fn new(resources: &Arc<Resources>, lanes: usize, passes: usize) -> Self {
        Self {
            resources: resources.clone(),
            lanes: (0..lanes).map(|_| CommandLane::default()).collect(),
            order: Vec::new(),
            passes,
            buffered: Vec::new(),
            notices: BTreeMap::new(),
            has_free_slots: true,
            is_queued_ahead: false,
            dispatcher: None,
            streamless: None,
            is_followed: false,
        }
    }

    /// Advances the call. It is [`Working`](Status::Working) while it waits only for the device.
    ///
    /// # Safety
    ///
    /// The buffers that it was composed for are valid, and its alone, until it is done or has
    /// been [aborted](Self::abort). It is not polled again after it is done or has given an error.
    pub unsafe fn poll(
        &mut self,
        kernels: &dyn HostKernels,
        watch: &mut Watch,
    ) -> Result<Status, Fault> {
        let mut status = Status::Done;
        for lane in 0..self.lanes.len() {
            // SAFETY: the caller's promise.
            match unsafe { self.advance(lane, kernels, watch) }? {
                Status::Working if status != Status::Done => {}
                Status::Done => {}
                unfinished => status = unfinished,
            }
        }
        for port in &self.buffered {
            if !port.flush(watch)? && !self.is_followed && status == Status::Done {
                status = Status::Blocked(port.peer);
            }
        }
        if status == Status::Done {
            if self.dispatcher.is_none() {
                self.return_counters();
            }
        } else if self.has_commands_in_flight() {
            watch.poll_on_timer();
        }
        Ok(status)
    }

    /// Whether the device takes part.
    pub fn uses_device(&self) -> bool {
        self.lanes.iter().any(|lane| lane.counters.is_some())
    }

    /// For a list whose marks the device has all stored.
    fn return_counters(&mut self) {
        let used = self.lanes.iter_mut().filter_map(|lane| lane.counters.take());
        used.for_each(|(counters, _)| self.resources.return_counters(counters));
    }

    /// Has `dispatcher` queue its work, of which nothing has been queued or admitted.
    pub fn dispatch_through(&mut self, dispatcher: &Arc<Dispatcher>) {
        self.return_counters();
        self.lanes
            .iter_mut()
            .for_each(|it| it.counters = Some((dispatcher.counters, dispatcher.last)));
        self.dispatcher = Some(dispatcher.clone());
    }

    /// Gives up a list of which nothing has been queued or admitted.
    pub fn discard(mut self) {
        self.return_counters();
    }

    /// Whether the device has work of this call that it is free to run.
    pub fn has_commands_in_flight(&self) -> bool {
        self.lanes.iter().any(|lane| lane.retired < lane.admitted)
    }

    /// Stops for a while now and then, so that the caller gets to look at other work.
    ///
    /// # Safety
    ///
    /// As for [`poll`](Self::poll).
    unsafe fn advance(
        &mut self,
        lane: usize,
        kernels: &dyn HostKernels,
        watch: &mut Watch,
    ) -> Result<Status, Fault> {
        for _ in 0..MOST_IN_FLIGHT {
            // SAFETY: the caller's promise.
            while unsafe { self.retire(lane, kernels, watch) }? {
                watch.note_progress();
            }
            // SAFETY: as above.
            if let Some(status) = unsafe { self.admit(lane, kernels, watch) }? {
                return Ok(status);
            }
            watch.note_progress();
        }
        Ok(Status::Working)
    }

    /// Admits a lane's next command, or changes nothing and says why not.
    ///
    /// # Safety
    ///
    /// As for [`poll`](Self::poll).
    unsafe fn admit(
        &mut self,
        index: usize,
        kernels: &dyn HostKernels,
        watch: &mut Watch,
    ) -> Result<Option<Status>, Fault> {
        let lane = &self.lanes[index];
        let in_flight = lane.admitted - lane.retired;
        let Some(command) = lane.commands.get(lane.admitted) else {
            return Ok(Some(if in_flight == 0 { Status::Done } else { Status::Working }));
        };
        let Messages { len, fingerprint, receives, sends } = &command.takes;
        if in_flight == MOST_IN_FLIGHT
            || self.dispatcher.as_ref().is_some_and(|it| command.mark.is_some() && !it.has_room())
            || lane.must_drain_for(command)
            || command.after_lanes.iter().any(|&(other, count)| self.lanes[other].retired < count)
            || sends.iter().chain(receives).any(|(port, count)| port.is_saturated(*count))
        {
            return Ok(Some(Status::Working));
        }
        for (port, count) in sends.iter().chain(receives) {
            if !port.is_ready(*count, (*len, fingerprint), watch)? {
                return Ok(Some(Status::Blocked(port.peer)));
            }
        }
        // SAFETY: the caller's promise, the slots are this command's, and the lane has drained.
        command.before.iter().for_each(|work| unsafe { work.run(kernels) });

        let mut mark = command.mark;
        if let Some(dispatcher) = &self.dispatcher {
            // SAFETY: it has room, and was made for these commands.
            mark = mark.map(|_| unsafe { dispatcher.admit(command.device.first()) });
        } else if let Some((mark, (counters, _))) = mark.zip(lane.counters) {
            counters.admitted().store(mark, Ordering::Release);
            if !self.is_queued_ahead {
                // SAFETY: as above.
                unsafe { self.queue_now(&command.device, counters, mark) }?;
            }
        }
        let lane = &mut self.lanes[index];
        lane.commands[lane.admitted].mark = mark;
        (lane.admitted, lane.let_go) = (lane.admitted + 1, mark.or(lane.let_go));
        Ok(None)
    }

    /// # Safety
    ///
    /// As for [`poll`](Self::poll).
    unsafe fn queue_now(
        &self,
        works: &[Work],
        counters: LaneCounters,
        mark: u32,
    ) -> Result<(), Fault> {
        let (device, stream) = (&**self.resources.device(), self.resources.stream()?);
        // SAFETY: the caller's promise, and the resources outlive the work.
        unsafe {
            let queued = works.iter().try_for_each(|work| work.queue(device, stream));
            let queued =
                queued.and_then(|()| device.signal_padded(counters.done().as_ptr(), mark, stream));
            // No mark will say when the part that was queued has run.
            if queued.is_err() && device.synchronize_stream(stream).is_err() {
                self.resources.leak();
            }
            Ok(queued?)
        }
    }

    /// Retires a lane's oldest command, if the device has done it.
    ///
    /// # Safety
    ///
    /// As for [`poll`](Self::poll).
    unsafe fn retire(
        &mut self,
        index: usize,
        kernels: &dyn HostKernels,
        watch: &mut Watch,
    ) -> Result<bool, Fault> {
        let lane = &mut self.lanes[index];
        let Some(command) = lane.commands[..lane.admitted].get(lane.retired) else {
            return Ok(false);
        };
        // The kernel ends a call with no fence behind its last release, which must not undo this one.
        let is_next = |(port, count): &(Arc<Port>, u32)| port.ring.consumed_count() == *count;
        if !lane.has_done(command.mark) || !command.gives.receives.iter().all(is_next) {
            return Ok(false);
        }
        // SAFETY: the caller's promise, and nothing later in the lane has been admitted.
        command.after.iter().for_each(|work| unsafe { work.run(kernels) });
        if self.resources.is_poisoned() {
            return Ok(false);
        }
        let Messages { len, fingerprint, receives, sends } = &command.gives;
        // Releasing comes first, since it finds out whether the messages can be trusted.
        for (port, count) in receives.iter().chain(sends) {
            // SAFETY: it was admitted, and the work on it is done.
            unsafe { port.complete(*count, (*len, fingerprint), watch) }?;
        }
        lane.retired += 1;
        Ok(true)
    }

    /// Gives up a call whose communicator has failed, and says whether the device is done with its
    /// buffers. Ask again until it is, and meanwhile ask about the device's loss.
    ///
    /// Work that was queued ahead cannot be withdrawn, so it is let go, and runs on whatever is there.
    /// A dispatcher's launches do nothing instead.
    pub fn abort(&mut self) -> bool {
        if let Some(dispatcher) = &self.dispatcher {
            for lane in &mut self.lanes {
                for command in
                    lane.commands[lane.admitted..].iter_mut().filter(|it| it.mark.is_some())
                {
                    if !dispatcher.has_room() {
                        return self.resources.is_leaked();
                    }
                    // SAFETY: it has room.
                    (command.mark, lane.let_go) = (None, Some(unsafe { dispatcher.admit(None) }));
                }
            }
        }
        let is_fixed = self.is_queued_ahead && self.dispatcher.is_none();
        for lane in self.lanes.iter_mut().filter(|_| is_fixed) {
            let Some((counters, last)) = lane.counters else { continue };
            if lane.let_go.replace(last) != Some(last) {
                self.resources.poison();
                let unadmitted = lane.commands[lane.admitted..].iter();
                let writes = unadmitted.filter(|command| command.mark.is_some());
                let sends = writes
                    .flat_map(|command| command.takes.sends.iter().chain(&command.gives.sends));
                sends.for_each(|(port, _)| port.poison());
                counters.admitted().store(last, Ordering::SeqCst);
            }
        }
        self.resources.is_leaked() || self.lanes.iter().all(|lane| lane.has_done(lane.let_go))
    }
}
