//! Failing a context on purpose. A kernel's exception is sticky: it ends the context's work, and
//! every later call gives the error.

use std::ffi::CStr;
use std::thread;
use std::time::Duration;

use anyccl_hal::{Error, Result};
use cudarc::driver::sys::CUresult::CUDA_ERROR_NOT_READY;
use cudarc::driver::sys::CUstream;

use crate::failure::{Failure, unless};
use crate::shared::Shared;
use crate::streams::LEGACY;

pub const PTX: &CStr = c"
.version 6.3
.target sm_70
.address_size 64
.visible .entry fail_context()
{
    trap;
}
";
pub const ENTRY: &CStr = c"fail_context";

/// A new stream may share its hardware queue with a held one, so several try. A driver has no more
/// queues than this.
const MOST_STREAMS: usize = 32;
const NEXT_STREAM_AFTER: Duration = Duration::from_millis(20);

impl Shared {
    pub fn trap(&self) -> Result<()> {
        let outcome = self.run_trap();
        // Only an error that sticks will reach the application's waits.
        // SAFETY: every context has this stream.
        let query = self.context.within(|it| unsafe { it.cuStreamQuery(LEGACY as CUstream) });
        if query.is_err_and(Failure::is_fatal) {
            return Ok(());
        }
        outcome.and(Err(Error::Driver("a trap did not fail the CUDA context".into())))
    }

    /// Returns once a launch has ended, well or badly. The streams go with the context.
    fn run_trap(&self) -> Result<()> {
        let mut streams = Vec::new();
        loop {
            if streams.len() < MOST_STREAMS {
                let stream = self.streams.create(&self.context)?.0 as CUstream;
                // SAFETY: the stream is this context's.
                self.context.within(|it| unsafe { self.kernels.launch_trap(it, stream) })?;
                streams.push(stream);
            }
            thread::sleep(NEXT_STREAM_AFTER);
            for &stream in &streams {
                // SAFETY: it is never destroyed.
                let query = self.context.within(|driver| unsafe { driver.cuStreamQuery(stream) });
                if unless(CUDA_ERROR_NOT_READY, query)?.is_some() {
                    return Ok(());
                }
            }
        }
    }
}
