//! Calls that progress together, and the streams that wait for them.

use std::borrow::Cow;
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::task::Poll;

use anyccl_transport::Watch;

use super::gate::Gate;
use super::wait::{Spin, drive};
use super::{Core, Task};
use crate::raw::Member;
use crate::{Result, Stream, lock};

pub struct Batch<'a, C: Deref<Target = Core>> {
    tasks: Vec<Task<'a, C>>,
    gates: Vec<Gate>,
    /// The first error.
    outcome: Result<()>,
}

impl<'a> Batch<'a, &'a Core> {
    /// A batch for the caller to [`finish`](Self::finish).
    ///
    /// # Safety
    ///
    /// As for [`Task::new`], for each member.
    pub unsafe fn borrowing(members: Vec<Member<'a>>) -> Self {
        // SAFETY: the caller's promise.
        Self::new(members, |Member { comm, call, checked, .. }| unsafe {
            Task::new(&*comm.core, Cow::Owned(call), checked)
        })
    }

    /// Polls it to its end on this thread.
    pub fn finish(mut self) -> Result<()> {
        let spin = self.tasks.iter().map(Task::spin).fold(Spin::OnMany, Spin::min);
        drive(spin, None, |watch| self.poll(watch));
        self.release()
    }
}

impl Batch<'static, Arc<Core>> {
    /// A batch that can outlive its caller's borrows.
    ///
    /// # Safety
    ///
    /// As for [`Task::new`], for each member.
    pub unsafe fn sharing(members: Vec<Member<'_>>) -> Self {
        // SAFETY: the caller's promise.
        Self::new(members, |Member { comm, call, checked, .. }| unsafe {
            Task::new(comm.core.clone(), Cow::Owned(call.into_owned()), checked)
        })
    }
}

impl<'a, C: Deref<Target = Core>> Batch<'a, C> {
    /// If a stream refuses its gate, no call is made, but the batch must still be polled in order
    /// to release the other streams.
    fn new<'m>(members: Vec<Member<'m>>, task: impl FnMut(Member<'m>) -> Task<'a, C>) -> Self {
        // Streams and tracks must all see two batches in one order, or each waits for the other.
        static ORDER: Mutex<()> = Mutex::new(());
        let _in_order = members.iter().any(|member| member.stream.is_some()).then(|| lock(&ORDER));
        let mut gated: Vec<&Stream> = Vec::new();
        let mut gates = Vec::new();
        let outcome = members.iter().filter_map(|member| member.stream).try_for_each(|stream| {
            if !gated.iter().any(|known| known.is_same_as(stream)) {
                gates.push(stream.gate()?);
                gated.push(stream);
            }
            Ok(())
        });
        let tasks =
            if outcome.is_ok() { members.into_iter().map(task).collect() } else { Vec::new() };
        Self { tasks, gates, outcome }
    }

    pub fn outcome(&self) -> Result<()> {
        self.outcome.clone()
    }

    /// Batches with the same id can only run in the order in which they were made.
    pub fn line_id(&self) -> usize {
        match (self.gates.first(), self.tasks.first()) {
            (Some(gate), _) => gate.stream_id(),
            (None, task) => task.map_or(0, Task::track_id),
        }
    }

    /// Ready once its streams have reached it and its calls have ended.
    pub fn poll(&mut self, watch: &mut Watch) -> Poll<()> {
        if !self.gates.iter().all(Gate::is_reached) {
            watch.wait_blindly();
            return Poll::Pending;
        }
        self.tasks.retain_mut(|task| {
            // A backend's kernel or a log subscriber may panic. The other calls must still end.
            let polled = catch_unwind(AssertUnwindSafe(|| task.poll(watch)));
            let polled = polled.unwrap_or_else(|_| Poll::Ready(Err(task.abandon())));
            let Poll::Ready(outcome) = polled else { return true };
            watch.note_progress();
            if self.outcome.is_ok() {
                self.outcome = outcome;
            }
            false
        });
        if self.tasks.is_empty() { Poll::Ready(()) } else { Poll::Pending }
    }

    /// Lets the streams of a batch that is ready go on.
    pub fn release(self) -> Result<()> {
        self.gates.into_iter().for_each(|gate| gate.release(&self.outcome));
        self.outcome
    }
}
