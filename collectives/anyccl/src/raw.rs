//! Calls on untyped pointers, for bindings and frameworks that manage memory themselves.
//!
//! ```
//! use anyccl::{Collective, Communicator, DataType, raw};
//!
//! let comm = Communicator::from_env()?;
//! let mut values = [1i32, 2, 3];
//! let mut call = raw::Call::new(Collective::AllReduce, DataType::I32, values.len());
//! call.recv = values.as_mut_ptr().cast();
//! call.send = call.recv;
//! // SAFETY: the call blocks, and `values` outlives it.
//! unsafe { comm.submit(&call, None) }?;
//! # Ok::<(), anyccl::Error>(())
//! ```

use std::sync::mpsc;
use std::time::Duration;

pub use crate::call::Call;
pub use crate::window::Access;

use crate::engine::hold::Observer;
use crate::engine::{Held, Member, OnEnd, Task, launch};
use crate::{Communicator, Result, Stream};

impl Communicator {
    /// Gives the error with which [`submit`](Self::submit) would refuse a call, without making it.
    pub fn check(&self, call: &Call<'_>) -> Result<()> {
        self.core.check(call).map(drop)
    }

    /// How long a call would take by the cost model, whose speeds are assumed and not measured.
    pub fn estimate(&self, call: &Call<'_>) -> Result<Duration> {
        self.core.estimate(call, self.core.check(call)?)
    }

    /// Makes a call. With no stream it blocks until the call is done. With one it returns at once,
    /// and the call runs in the stream's order; [`Stream::synchronize`] and
    /// [`status`](Self::status) then report its failure. If the stream is being captured into a CUDA
    /// graph, the call runs at each replay instead, and `status` reports. After an error that fails
    /// a communicator, the call has not ended until the stream has been synchronized.
    ///
    /// # Safety
    ///
    /// From when the call may start until it has ended, its buffers stay valid, nothing else writes
    /// its input, and nothing else touches its output.
    #[inline]
    pub unsafe fn submit(&self, call: &Call<'_>, stream: Option<&Stream>) -> Result<()> {
        if stream.is_some() || !self.core.device_is_cpu {
            let mut group = Group::new();
            group.add(self, call.clone(), stream)?;
            // SAFETY: the caller's promise.
            return unsafe { group.submit() };
        }
        let checked = self.core.check(call)?;
        // SAFETY: the caller's promise, and the task has ended when `finish` returns.
        unsafe { Task::new(&*self.core, Held::Borrowed(call), checked) }
            .finish()
            .inspect_err(|_| self.core.acknowledge_if_failed())
    }
}

/// Calls that progress together, so that the order in which they are listed cannot deadlock them.
///
/// They may be on any communicators, even on several ranks of one. Calls that could be mistaken for
/// each other keep their order: the collectives of one communicator, and its sends to one peer or
/// its receives from one.
#[derive(Debug, Default)]
#[must_use = "a group does nothing until it is submitted"]
pub struct Group<'a> {
    members: Vec<Member<'a>>,
}

impl<'a> Group<'a> {
    /// An empty group.
    pub fn new() -> Self {
        Self::default()
    }

    /// Checks a call and lists it. A call that is refused leaves the group as it was.
    pub fn add(
        &mut self,
        comm: &'a Communicator,
        call: Call<'a>,
        stream: Option<&'a Stream>,
    ) -> Result<()> {
        self.members.push(Member::new(comm, call, stream)?);
        Ok(())
    }

    /// Makes the calls, and returns without waiting for any. One of the library's threads runs
    /// `on_end`, which must not block, when all have ended. After an error it never runs. For calls that
    /// are captured into a graph, it runs at once.
    ///
    /// # Safety
    ///
    /// As for [`submit`](Self::submit), and the calls have not ended until `on_end` runs.
    pub unsafe fn start(self, on_end: impl FnOnce(Result<()>) + Send + 'static) -> Result<()> {
        let observer = Observer::of_calls(&self.members);
        let listening = observer.listen();
        let on_end = move |outcome| {
            drop(listening);
            on_end(observer.conclude(outcome));
        };
        // SAFETY: the caller's promise.
        unsafe { self.launch(Box::new(on_end), false) }.map(drop)
    }

    /// As [`start`](Self::start), for an `on_end` that only keeps the outcome, and may run on this
    /// thread. The program's waits for that must go through the observer. After an error it may still run.
    ///
    /// # Safety
    ///
    /// As for [`start`](Self::start).
    #[doc(hidden)]
    pub unsafe fn start_unobserved(
        self,
        on_end: impl FnOnce(Result<()>) + Send + 'static,
    ) -> Result<Observer> {
        // SAFETY: the caller's promise.
        let held = unsafe { self.launch(Box::new(on_end), true) }?;
        self.reported(held).map(|()| Observer::of_calls(&self.members))
    }

    /// # Safety
    ///
    /// As for [`start`](Self::start).
    unsafe fn launch(&self, on_end: OnEnd, is_eager: bool) -> Result<Result<()>> {
        let Some(first) = self.members.first() else {
            on_end(Ok(()));
            return Ok(Ok(()));
        };
        self.await_default_streams()?;
        // SAFETY: the caller's promise.
        self.reported(unsafe {
            match is_eager {
                true => first.comm.progress.submit_eagerly(&self.members, on_end),
                false => first.comm.progress.submit(&self.members, Some(on_end)),
            }
        })
    }

    /// An outcome that is on its way to the program.
    fn reported<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.inspect_err(|_| {
            self.members.iter().for_each(|it| it.comm.core.acknowledge_if_failed())
        })
    }

    /// Does that for the calls which have no stream, and counts them.
    fn await_default_streams(&self) -> Result<usize> {
        let mut streamless = self.members.iter().filter(|member| member.stream.is_none());
        streamless.try_fold(0, |count, member| {
            member.comm.core.await_default_stream().map(|()| count + 1)
        })
    }

    /// Makes the calls. Those of one device start when all their streams have reached them, and hold
    /// all those streams until the last has ended. If any has no stream, this blocks until all have.
    ///
    /// # Safety
    ///
    /// As for [`Communicator::submit`], for each call; "nothing else" includes the other calls.
    pub unsafe fn submit(self) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.submit_while(|| true) }
    }

    /// As [`submit`](Self::submit). If no call has a stream, it asks `keep_waiting` now and then
    /// during a long wait, and aborts their communicators if that says no.
    ///
    /// # Safety
    ///
    /// As for [`submit`](Self::submit).
    pub unsafe fn submit_while(self, keep_waiting: impl FnMut() -> bool) -> Result<()> {
        let Some(first) = self.members.first().map(|member| member.comm) else { return Ok(()) };
        let members = &self.members[..];
        // SAFETY: the caller's promise. A call with no stream has ended when this returns.
        self.reported(unsafe {
            match self.await_default_streams()? {
                0 => first.progress.submit(members, None).and_then(|held| held),
                all if all == members.len() => launch::run(members, keep_waiting),
                // This thread may block while it queues the streams' work, so it cannot poll.
                _ => Observer::of_calls(members).wait(|| {
                    let (ended, end) = mpsc::channel();
                    let on_end = Box::new(move |outcome| drop(ended.send(outcome)));
                    let held = first.progress.submit(members, Some(on_end))?;
                    end.recv().unwrap_or_else(|_| first.core.status_for_program()).and(held)
                }),
            }
        })
    }
}
