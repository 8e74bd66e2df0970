//! Calls that progress together, and the streams that wait for them.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::sync::Arc;
use std::task::Poll;

use anyccl_control::FailureKind;
use anyccl_transport::Watch;
use smallvec::SmallVec;

use super::Task;
use crate::queue::Lines;
use crate::stream::{Acknowledgement, Gate, GateWords, Hold, Predecessor};
use crate::{Error, RankContext, Result, Spin, drive};

/// The tasks of one group.
#[derive(Default)]
pub struct Batch {
    tasks: Lines<Box<dyn Task>>,
    gates: SmallVec<[Gate; 1]>,
    predecessors: SmallVec<[Predecessor; 1]>,
    failed: Option<Box<Failed>>,
}

/// What a batch keeps once one of its calls has failed.
#[derive(Default)]
struct Failed {
    /// Calls whose devices may still be using their buffers.
    aborting: Vec<(Box<dyn Task>, Error)>,
    /// A call of each communicator that keeps streams at their gates.
    holding: Vec<(Box<dyn Task>, Vec<Hold>)>,
    first: Option<(Error, Arc<Acknowledgement>)>,
}

impl Batch {
    /// A batch of one task.
    pub fn of(task: impl Task + 'static) -> Self {
        let mut batch = Self::default();
        batch.add(task);
        batch
    }

    pub(crate) fn add(&mut self, task: impl Task + 'static) {
        self.tasks.push(Box::new(task));
    }

    /// Has it start when streams reach these gates, which it then opens at its end.
    pub fn order_on_streams(
        &mut self,
        gates: impl IntoIterator<Item = Gate>,
        predecessors: impl IntoIterator<Item = Predecessor>,
    ) {
        self.gates.extend(gates);
        self.predecessors.extend(predecessors);
    }

    /// The gate of a batch that has one stream.
    pub(crate) fn share_gate(&mut self) -> Arc<GateWords> {
        self.gates[0].share()
    }

    fn tasks(&self) -> impl Iterator<Item = &dyn Task> {
        self.tasks.iter().map(|task| &**task)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.tasks.len() == 0
    }

    /// Equal for batches of which the later cannot move until the earlier has ended.
    pub(crate) fn line(&self) -> Option<usize> {
        match (self.gates.first(), self.tasks.len()) {
            (Some(gate), _) => Some(gate.stream_address()),
            (None, 1) => self.tasks().next()?.queue_address(),
            (None, _) => None,
        }
    }

    /// Polls it to its end on this thread, and runs `meanwhile` whenever it is about to sleep.
    pub(crate) fn finish(&mut self, mut meanwhile: impl FnMut()) {
        let spin = self.tasks().map(|task| task.context().spin).fold(Spin::OnMany, Spin::min);
        drive(spin, None, |watch| {
            watch.is_armed().then(&mut meanwhile);
            self.poll(watch)
        });
    }

    /// Ready once its streams have reached it and its calls have ended, and no failure holds them.
    pub fn poll(&mut self, watch: &mut Watch) -> Poll<()> {
        let has_begun = self.failed.is_some() || self.gates.iter().all(Gate::is_reached);
        if !has_begun && !self.is_past_waiting(watch) {
            watch.poll_on_timer();
            return Poll::Pending;
        }
        let step = |entry: &mut Option<Box<dyn Task>>| {
            let Some(task) = entry else { return };
            // A backend's kernel or a log subscriber may panic. The other calls must still end.
            let polled = catch_unwind(AssertUnwindSafe(|| task.poll(watch)))
                .unwrap_or_else(|_| Poll::Ready(Err(task.context().cut_short(task.name()))));
            let Poll::Ready(outcome) = polled else { return };
            watch.note_progress();
            if let (Some(task), Err(error)) = (entry.take(), outcome) {
                self.failed.get_or_insert_default().aborting.push((task, error));
            }
        };
        let mut is_running = self.tasks.poll(|task| task.queue_address(), step);
        if let Some(failed) = &mut self.failed {
            is_running |= failed.poll(&self.gates, &self.predecessors, watch);
        }
        if is_running { Poll::Pending } else { Poll::Ready(()) }
    }

    /// A stream on a lost device never reaches its gate. That fails all the calls, which then wait
    /// only for the other streams.
    fn is_past_waiting(&self, watch: &Watch) -> bool {
        let mut lost = Vec::new();
        for task in self.tasks() {
            if let Err(error) = task.notice_loss(watch) {
                let failure = FailureKind::System.because(error);
                self.tasks().for_each(|other| drop(other.context().fail(failure.clone())));
                lost.push(task.context().device.info());
            }
        }
        self.gates.iter().all(|gate| gate.is_reached() || lost.contains(&gate.device().info()))
    }

    /// Lets the streams of a batch that is ready go on, and gives its first error.
    pub fn release(&mut self) -> Result<()> {
        let first = self.failed.take().and_then(|failed| failed.first);
        self.gates.drain(..).for_each(|gate| gate.release(first.as_ref()));
        self.predecessors.clear();
        first.map_or(Ok(()), |(error, _)| Err(error))
    }
}

impl Failed {
    /// Says whether the batch must still wait.
    #[cold]
    fn poll(&mut self, gates: &[Gate], predecessors: &[Predecessor], watch: &mut Watch) -> bool {
        let is_aborted = |(task, _): &mut (Box<dyn Task>, _)| {
            catch_unwind(AssertUnwindSafe(|| task.abort(watch))).unwrap_or(true)
        };
        for (task, error) in self.aborting.extract_if(.., is_aborted) {
            let context = task.context();
            let is_first = self.holding.iter().all(|(it, _)| !ptr::eq(it.context(), context));
            let holds = is_first.then(|| hold(gates, context, &error));
            // A window's call on the CPU can fail by itself, and then tells of no other failure.
            let has_failed = context.endpoint.has_failed();
            let acknowledgement =
                if has_failed { context.acknowledgement.clone() } else { Arc::default() };
            // What follows on the stream would send the failed call's output on.
            let own = predecessors.iter().filter(|it| it.is_of(context));
            own.for_each(|it| it.fail(context, &error, &acknowledgement));
            if context.endpoint.has_failed() {
                context.abort_launches(&error);
            }
            self.first.get_or_insert((error, acknowledgement));
            self.holding.extend(holds.map(|holds| (task, holds)));
        }
        self.holding.retain_mut(|(task, holds)| {
            holds.retain_mut(|hold| !hold.is_over(task.context()));
            if holds.is_empty() {
                // The kernels behind the gates must find themselves aborted.
                task.context().release_launches();
            }
            !holds.is_empty()
        });
        let must_wait = !(self.aborting.is_empty() && self.holding.is_empty());
        if must_wait {
            watch.poll_on_timer();
        }
        must_wait
    }
}

/// Holds the GPUs' streams behind a failed call, with a hold for each device that it may have been on.
fn hold(gates: &[Gate], context: &RankContext, error: &Error) -> Vec<Hold> {
    let gates = Vec::from_iter(gates.iter().filter(|gate| gate.held_stream().is_some()));
    if !gates.is_empty() && !context.endpoint.has_failed() {
        // A window's call can fail by itself, and a program that asks for the status must hear of it.
        context.fail(FailureKind::System.because(format!("a call on a stream failed: {error}")));
    }
    // They go on together, so a wait for any of them must end each hold.
    let streams = Vec::from_iter(gates.iter().filter_map(|gate| gate.held_stream()));
    let mut devices = Vec::from_iter(gates.iter().map(|gate| gate.device()));
    if devices.iter().any(|device| device.info() == context.device.info()) {
        devices.retain(|device| device.info() == context.device.info());
    }
    let is_first = |nth: usize| devices[..nth].iter().all(|it| it.info() != devices[nth].info());
    let distinct = (0..devices.len()).filter(|&nth| is_first(nth));
    distinct.filter_map(|nth| Hold::new(context, devices[nth], &streams, error)).collect()
}
