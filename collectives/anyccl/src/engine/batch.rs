//! Calls that progress together, and the streams that wait for them.

use std::cell::Cell;
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use anyccl_transport::{FailureKind, Watch};

use super::attendant::Attendant;
use super::device_task::DeviceTask;
use super::gate::Gate;
use super::hold::{Acknowledgement, Hold};
use super::launch::address;
use super::predecessors::Predecessor;
use super::taped::partition;
use super::wait::{Spin, drive};
use super::{Core, Task};
use crate::{Error, Keyword, Result};

/// A call that runs no Program, such as one on a window.
pub trait SideTask: Send {
    fn core(&self) -> &Core;
    fn poll(&mut self, watch: &mut Watch) -> Poll<Result<()>>;
    /// Fails if the device is known to be lost.
    fn notice_loss(&self, watch: &Watch) -> Result<()>;
}

/// A call, for the runner that suits its rank's device.
pub enum AnyTask<'a, C: Deref<Target = Core>> {
    Host(Task<'a, C>),
    Device(DeviceTask<C>),
    Window(Box<dyn SideTask>),
    Attendant(Box<Attendant>),
}

impl<C: Deref<Target = Core>> AnyTask<'_, C> {
    fn subject(&self) -> (&Core, &'static str) {
        match self {
            Self::Host(task) => (task.core(), task.collective().name()),
            Self::Device(task) => (task.core(), task.collective().name()),
            Self::Window(task) => (task.core(), "on a window"),
            Self::Attendant(task) => (task.core(), "on the device"),
        }
    }

    fn track_id(&self) -> usize {
        match self {
            Self::Host(task) => task.track_id(),
            Self::Device(task) => task.track_id(),
            Self::Window(task) => (&raw const **task).addr(),
            Self::Attendant(task) => address(&**task),
        }
    }

    pub(super) fn poll(&mut self, watch: &mut Watch) -> Poll<Result<()>> {
        // A backend's kernel or a log subscriber may panic. The other calls must still end.
        let polled = catch_unwind(AssertUnwindSafe(|| match self {
            Self::Host(task) => task.poll(watch),
            Self::Device(task) => task.poll(watch),
            Self::Window(task) => task.poll(watch),
            Self::Attendant(task) => task.poll(watch),
        }));
        polled.unwrap_or_else(|_| {
            let (core, call) = self.subject();
            Poll::Ready(Err(core.cut_short(call)))
        })
    }

    fn notice_loss(&self, watch: &Watch) -> Result<()> {
        match self {
            Self::Host(_) | Self::Attendant(_) => Ok(()),
            Self::Device(task) => task.notice_loss(watch),
            Self::Window(task) => task.notice_loss(watch),
        }
    }
}

pub struct Batch<'a, C: Deref<Target = Core>> {
    tasks: Vec<AnyTask<'a, C>>,
    gates: Vec<Gate>,
    predecessors: Vec<Predecessor>,
    /// The first error.
    failure: Option<(Error, Arc<Acknowledgement>)>,
    /// A failed call of each communicator that keeps streams at their gates.
    holding: Vec<(AnyTask<'a, C>, Vec<Hold>)>,
}

/// Holds the GPUs' streams behind a failed call, with a hold for each device that it may have been on.
#[cold]
fn hold(gates: &[Gate], core: &Core, error: &Error) -> Vec<Hold> {
    let gates = Vec::from_iter(gates.iter().filter(|gate| gate.held_stream().is_some()));
    if !gates.is_empty() && !core.endpoint.has_failed() {
        // A window's call can fail by itself, and a program that asks for the status must hear of it.
        core.fail(FailureKind::System.because(format!("a call on a stream failed: {error}")));
    }
    // They go on together, so a wait for any of them must end each hold.
    let streams = Vec::from_iter(gates.iter().filter_map(|gate| gate.held_stream()));
    let is_own = |gate: &&Gate| gate.device().info() == core.device.info();
    let has_own = gates.iter().any(is_own);
    let suspects = gates.into_iter().filter(|gate| !has_own || is_own(gate));
    let by_device = partition(suspects, |gate| gate.device().info());
    let hold = |gates: &Vec<&Gate>| Hold::new(core, gates[0].device(), &streams, error);
    by_device.iter().filter_map(hold).collect()
}

impl<'a, C: Deref<Target = Core>> Batch<'a, C> {
    pub fn new(tasks: Vec<AnyTask<'a, C>>) -> Self {
        Self::on_streams(tasks, Vec::new(), Vec::new())
    }

    pub fn on_streams(
        tasks: Vec<AnyTask<'a, C>>,
        gates: Vec<Gate>,
        predecessors: Vec<Predecessor>,
    ) -> Self {
        Self { tasks, gates, predecessors, failure: None, holding: Vec::new() }
    }

    /// Polls it to its end on this thread, and runs `meanwhile` whenever it is about to sleep.
    pub fn finish(mut self, mut meanwhile: impl FnMut()) -> Result<()> {
        let spin =
            self.tasks.iter().map(|task| task.subject().0.spin).fold(Spin::OnMany, Spin::min);
        drive(spin, None, |watch| {
            watch.is_armed().then(&mut meanwhile);
            self.poll(watch)
        });
        self.release()
    }

    /// Polls it on this thread, at least once, and says whether it has become ready within `limit`.
    pub fn spin(&mut self, limit: Duration) -> bool {
        let (start, mut watch) = (Instant::now(), Watch::with_patience(64));
        while self.poll(&mut watch).is_pending() {
            if start.elapsed() >= limit {
                return false;
            }
        }
        true
    }

    /// An attendant has none of its own, and outlasts its launches by a moment.
    pub fn has_calls(&self) -> bool {
        !matches!(self.tasks[..], [AnyTask::Attendant(_)])
    }

    /// Batches with the same id can only run in the order in which they were made.
    pub fn line_id(&self) -> usize {
        match (self.gates.first(), self.tasks.first()) {
            (Some(gate), _) => gate.stream_id(),
            (None, task) => task.map_or(0, AnyTask::track_id),
        }
    }

    /// Ready once its streams have reached it and its calls have ended, and no failure holds them.
    pub fn poll(&mut self, watch: &mut Watch) -> Poll<()> {
        let has_begun = self.failure.is_some() || self.gates.iter().all(Gate::is_reached);
        if !has_begun && !self.is_past_waiting(watch) {
            watch.wait_blindly();
            return Poll::Pending;
        }
        let last_error = Cell::new(None);
        let ended = self.tasks.extract_if(.., |task| {
            let Poll::Ready(outcome) = task.poll(watch) else { return false };
            watch.note_progress();
            last_error.set(outcome.err());
            true
        });
        for (task, error) in ended.filter_map(|task| Some((task, last_error.take()?))) {
            let (core, _) = task.subject();
            let is_first = self.holding.iter().all(|(it, _)| !std::ptr::eq(it.subject().0, core));
            let holds = is_first.then(|| hold(&self.gates, core, &error));
            // What follows on the stream would send the failed call's output on.
            let acknowledgement = core.acknowledgement_of_error();
            let own = self.predecessors.iter().filter(|it| it.is_of(core));
            own.for_each(|it| it.fail(core, &error, &acknowledgement));
            if core.endpoint.has_failed() {
                core.halt(&error);
            }
            self.failure.get_or_insert((error, acknowledgement));
            self.holding.extend(holds.map(|holds| (task, holds)));
        }
        self.holding.retain_mut(|(task, holds)| {
            let (core, _) = task.subject();
            holds.retain_mut(|hold| !hold.is_over(core));
            match holds.is_empty() {
                // The kernels behind the gates must find themselves aborted.
                true => core.post.review(core),
                false => watch.wait_blindly(),
            }
            !holds.is_empty()
        });
        if self.tasks.is_empty() && self.holding.is_empty() {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    }

    /// A stream on a lost device never reaches its gate. That fails all the calls, which then wait
    /// only for the other streams.
    fn is_past_waiting(&self, watch: &Watch) -> bool {
        let mut lost = Vec::new();
        for task in &self.tasks {
            if let Err(error) = task.notice_loss(watch) {
                let failure = FailureKind::System.because(error);
                self.tasks.iter().for_each(|other| drop(other.subject().0.fail(failure.clone())));
                lost.push(task.subject().0.device.info());
            }
        }
        self.gates.iter().all(|gate| gate.is_reached() || lost.contains(&gate.device().info()))
    }

    /// Lets the streams of a batch that is ready go on.
    pub fn release(self) -> Result<()> {
        self.gates.into_iter().for_each(|gate| gate.release(self.failure.as_ref()));
        self.failure.map_or(Ok(()), |(error, _)| Err(error))
    }
}
