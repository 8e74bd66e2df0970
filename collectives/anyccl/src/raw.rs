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

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

pub use anyccl_exec::call::Call;
use anyccl_exec::stream::Observer;
use anyccl_exec::{OnEnd, Request, host};

use crate::check::{KnownMemory, admit, check, check_in_group};
use crate::dispatch::Checked;
use crate::matching::Receive;
use crate::selector::estimate;
use crate::vendor::VendorRuntime;
pub use crate::window::Access;
use crate::{Communicator, Error, ReduceOp, Result, Stream};

impl Communicator {
    /// Gives the error with which [`submit`](Self::submit) would refuse a call, without making it.
    pub fn check(&self, call: &Call<'_>) -> Result<()> {
        check(&self.context, call).map(drop)
    }

    /// Checks a call as one of a group. It also gives the vendor's library, if the call goes there.
    #[inline(always)]
    fn request<'a>(
        &'a self,
        call: Call<'a>,
        stream: Option<&'a Stream>,
        known: &mut KnownMemory,
    ) -> Result<(Request<'a>, Option<&'a VendorRuntime>)> {
        let (context, progress, ordered) =
            (&self.context, &*self.progress, stream.map(|it| &it.ordered));
        let extents = check_in_group(context, &call, ordered, known)?;
        stream.map_or(Ok(()), |stream| Error::check_not_forked(stream.origin))?;
        let vendor = self.vendor.as_deref().filter(|vendor| vendor.takes(&call, extents));
        Ok((Request { context, progress, call, extents, stream: ordered }, vendor))
    }

    /// How long a call would take by the cost model, whose speeds are assumed and not measured.
    pub fn estimate(&self, call: &Call<'_>) -> Result<Duration> {
        estimate(&self.context, call, check(&self.context, call)?)
    }

    /// Makes a call. With no stream it blocks until the call is done. With one it does not wait,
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
        if stream.is_some() || !self.context.is_cpu || self.vendor.is_some() {
            // SAFETY: the caller's promise.
            return unsafe { self.submit_as_group(call, stream) };
        }
        let extents = check(&self.context, call)?;
        // SAFETY: the caller's promise.
        unsafe { host::run(&self.context, call, extents) }
            .inspect_err(|_| self.context.acknowledge_if_failed())
    }

    /// # Safety
    ///
    /// As for [`submit`](Self::submit).
    #[inline(never)]
    unsafe fn submit_as_group(&self, call: &Call<'_>, stream: Option<&Stream>) -> Result<()> {
        let (request, vendor) =
            self.request(call.borrowed(), stream, &mut KnownMemory::default())?;
        let group =
            Checked { requests: std::slice::from_ref(&request), vendors: vendor.as_slice() };
        // SAFETY: the caller's promise.
        unsafe { group.submit(&mut || true) }
    }

    /// Posts a receive of the first message with the call's tag: from its peer, or else
    /// `from_any_rank`. Some thread runs `on_end`, which must not block, with the sender's rank. After
    /// an error it never runs.
    ///
    /// # Safety
    ///
    /// As for [`submit`](Self::submit), and the call has not ended until `on_end` runs. No other kind
    /// of receive from a peer is made while it [is matching](Self::is_matching).
    #[doc(hidden)]
    pub unsafe fn post_receive(
        &self,
        call: Call<'static>,
        from_any_rank: bool,
        on_end: impl FnOnce(Result<usize>) + Send + 'static,
    ) -> Result<Receive> {
        // SAFETY: the caller's promise.
        unsafe {
            self.matcher.post(&self.context, self.device(), call, from_any_rank, Box::new(on_end))
        }
    }

    /// Whether the next message from `peer` may be for a [posted](Self::post_receive) receive, or an
    /// earlier one has been set aside for one.
    #[doc(hidden)]
    pub fn is_matching(&self, peer: usize) -> bool {
        self.matcher.concerns(peer)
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
    requests: Vec<Request<'a>>,
    known: KnownMemory,
    /// For each call that goes to a vendor's library, its rank's.
    vendors: Vec<&'a VendorRuntime>,
}

impl<'a> Group<'a> {
    /// An empty group.
    pub fn new() -> Self {
        Self::default()
    }

    /// Checks a call and lists it. A call that is refused leaves the group as it was.
    #[inline(always)]
    pub fn add(
        &mut self,
        comm: &'a Communicator,
        call: Call<'a>,
        stream: Option<&'a Stream>,
    ) -> Result<()> {
        let (request, vendor) = comm.request(call, stream, &mut self.known)?;
        vendor.inspect(|vendor| self.vendors.push(vendor));
        self.requests.push(request);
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
        let observer = self.observer();
        let listening = observer.listen();
        let on_end = move |outcome| {
            drop(listening);
            on_end(observer.conclude(outcome));
        };
        // SAFETY: the caller's promise.
        unsafe { self.launch(OnEnd::on_library_thread(on_end)) }.map(drop)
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
        let held = unsafe { self.launch(OnEnd::anywhere(on_end)) }?;
        self.checked().reported(held).map(|()| self.observer())
    }

    pub(crate) fn observer(&self) -> Observer {
        Request::observer_of(&self.requests)
    }

    /// # Safety
    ///
    /// As for [`start`](Self::start).
    pub(crate) unsafe fn launch(&self, on_end: OnEnd) -> Result<Result<()>> {
        // SAFETY: the caller's promise.
        unsafe { self.checked().launch(on_end) }
    }

    #[inline(always)]
    fn checked(&self) -> Checked<'_> {
        Checked { requests: &self.requests, vendors: &self.vendors }
    }

    /// Makes the calls. Those of one device start when all their streams have reached them, and hold
    /// all those streams until the last has ended. If any has no stream, this blocks until all have.
    ///
    /// # Safety
    ///
    /// As for [`Communicator::submit`], for each call; "nothing else" includes the other calls.
    #[inline]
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
    #[inline]
    pub unsafe fn submit_while(self, mut keep_waiting: impl FnMut() -> bool) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.checked().submit(&mut keep_waiting) }
    }
}

/// For a binding that keeps one group open across its own calls, and then uses it again.
#[doc(hidden)]
impl Group<'_> {
    /// How many calls it lists.
    pub fn calls(&self) -> usize {
        self.requests.len()
    }

    /// Gives a call the factor that was not known when it was listed.
    ///
    /// # Safety
    ///
    /// The operator differs from the call's only in that value.
    pub unsafe fn set_factor(&mut self, call: usize, op: ReduceOp) {
        self.requests[call].call.op = op;
    }

    /// How long the slowest rank's calls would take, one after another.
    pub fn estimate(&self) -> Result<Duration> {
        let mut by_rank = HashMap::<_, Duration>::new();
        for Request { context, call, extents, .. } in &self.requests {
            *by_rank.entry(Arc::as_ptr(context)).or_default() += estimate(context, call, *extents)?;
        }
        Ok(by_rank.into_values().max().unwrap_or_default())
    }

    /// As [`submit`](Self::submit), but it makes no call if any communicator has failed since.
    ///
    /// # Safety
    ///
    /// As for that.
    #[inline]
    pub unsafe fn submit_late(&self) -> Result<()> {
        self.requests.iter().try_for_each(|it| admit(it.context, &it.call))?;
        // SAFETY: the caller's promise.
        unsafe { self.checked().submit(&mut || true) }
    }

    /// Empties it, and keeps its memory.
    #[inline]
    pub fn clear(&mut self) {
        self.requests.clear();
        self.vendors.clear();
        self.known.clear();
    }
}
