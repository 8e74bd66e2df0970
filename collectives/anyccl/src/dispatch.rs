//! The way from checked calls to whatever runs them, and of their errors back to the program.

use std::sync::mpsc;

use anyccl_exec::stream::Observer;
use anyccl_exec::{OnEnd, Request, Waiter, submit};

use crate::Result;
use crate::vendor::{self, VendorRuntime};

/// A group whose calls have passed their checks.
#[derive(Clone, Copy)]
pub struct Checked<'a> {
    pub requests: &'a [Request<'a>],
    /// For each call that goes to a vendor's library, its rank's.
    pub vendors: &'a [&'a VendorRuntime],
}

impl Checked<'_> {
    /// # Safety
    ///
    /// As for [`Group::start`](crate::raw::Group::start).
    pub unsafe fn launch(self, on_end: OnEnd) -> Result<Result<()>> {
        if self.requests.is_empty() {
            on_end.run(Ok(()));
            return Ok(Ok(()));
        }
        self.await_default_streams()?;
        // SAFETY: the caller's promise.
        self.reported(unsafe { self.dispatch(Waiter::Others(Some(on_end))) })
    }

    /// # Safety
    ///
    /// As for [`Group::submit`](crate::raw::Group::submit).
    pub unsafe fn submit(self, keep_waiting: &mut dyn FnMut() -> bool) -> Result<()> {
        let Some(first) = self.requests.first() else { return Ok(()) };
        // SAFETY: the caller's promise. A call with no stream has ended when this returns.
        let submit = |waiter| unsafe { self.dispatch(waiter) };
        self.reported(match self.await_default_streams()? {
            0 => submit(Waiter::Others(None)).flatten(),
            all if all == self.requests.len() => submit(Waiter::Caller(keep_waiting)).flatten(),
            // This thread may block while it queues the streams' work, so another must poll.
            _ => Request::observer_of(self.requests).wait(|| {
                let (ended, end) = mpsc::channel();
                let on_end = OnEnd::anywhere(move |outcome| drop(ended.send(outcome)));
                let held = submit(Waiter::Others(Some(on_end)))?;
                end.recv().unwrap_or_else(|_| first.context.status_for_program()).and(held)
            }),
        })
    }

    /// # Safety
    ///
    /// As for [`submit`](Self::submit).
    #[inline(always)]
    unsafe fn dispatch(self, waiter: Waiter<'_>) -> Result<Result<()>> {
        // SAFETY: the caller's promise.
        unsafe {
            match self.vendors.is_empty() {
                true => submit(self.requests, waiter),
                false => vendor::submit(self.requests, self.vendors, waiter),
            }
        }
    }

    /// An outcome that is on its way to the program.
    #[inline(always)]
    pub fn reported<T>(self, outcome: Result<T>) -> Result<T> {
        outcome
            .inspect_err(|_| self.requests.iter().for_each(|it| it.context.acknowledge_if_failed()))
    }

    /// Does for each call with no stream what must come before one, and counts them.
    #[inline(always)]
    fn await_default_streams(self) -> Result<usize> {
        let mut streamless = self.requests.iter().filter(|request| request.stream.is_none());
        streamless.try_fold(0, |count, request| {
            Observer::before_streamless_call(request.context).map(|()| count + 1)
        })
    }
}
