//! Failing a context on purpose. A kernel's exception is sticky: it ends the context's work, and
//! every later call gives the error.

use std::thread;
use std::time::Duration;

use anyccl_hal::{Error, Result};

use crate::driver::Driver;
use crate::failure::{Failure, FailureKind, unless};
use crate::resources::Resources;

const NEXT_STREAM_AFTER: Duration = Duration::from_millis(20);

impl<D: Driver> Resources<D> {
    pub fn trap(&self) -> Result<()> {
        self.kernels.trap?;
        let outcome = self.run_trap();
        // Only an error that sticks will reach the application's waits.
        // SAFETY: every context has this stream.
        let query = self.context.within(|it| unsafe { it.query_stream(D::DEFAULT_STREAM) });
        if query.is_err_and(Failure::is_fatal) {
            return Ok(());
        }
        outcome.and(Err(Error::Driver(format!("a trap did not fail the {} context", D::API))))
    }

    /// Returns once a launch has ended, well or badly. The streams go with the context.
    fn run_trap(&self) -> Result<()> {
        let mut streams = Vec::new();
        loop {
            // A new stream may share its hardware queue with a held one, so several try.
            if streams.len() < D::MOST_HARDWARE_QUEUES {
                let stream = self.streams.create()?;
                // SAFETY: the stream is this context's.
                self.context.within(|it| unsafe { self.kernels.launch_trap(it, stream) })?;
                streams.push(stream);
            }
            thread::sleep(NEXT_STREAM_AFTER);
            for &stream in &streams {
                // SAFETY: it is never destroyed.
                let query = self.context.within(|driver| unsafe { driver.query_stream(stream) });
                if unless(FailureKind::NotReady, query)?.is_some() {
                    return Ok(());
                }
            }
        }
    }
}
