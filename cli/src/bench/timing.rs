//! How many calls to time, and waiting for them.

use anyccl::Stream;

/// Without `--iters`, the time is the median of this many batches.
const BATCHES: usize = 5;
/// Long enough to dwarf the clock and the skew between ranks, and shorter than most disturbances.
const BATCH_SECONDS: f64 = 0.004;
/// Bounds the memory that queued calls take.
pub const MOST_QUEUED: u64 = 4096;

#[derive(Clone, Copy, clap::Args)]
pub struct Timing {
    /// Untimed iterations before each measurement
    #[arg(short = 'w', long, alias = "warmup_iters", value_name = "N", default_value_t = 5)]
    pub warmup: u64,
    /// Timed iterations in each measurement [default: as many as suit the size]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub iters: Option<u64>,
}

#[derive(Clone, Copy, Debug)]
pub struct Measurement {
    /// For one call.
    pub seconds: f64,
    /// The calls that were timed.
    pub iters: u64,
    /// The wrong elements of all ranks.
    pub wrong: u64,
}

impl Measurement {
    /// In GB/s, for a call that moves `bytes` bytes.
    pub fn bandwidth(&self, bytes: usize) -> f64 {
        bytes as f64 / self.seconds.max(f64::EPSILON) / 1e9
    }
}

impl Timing {
    /// The seconds for one call, and the calls that were timed. `time` makes a batch of calls and
    /// gives the mean seconds for one.
    pub fn measure<E>(&self, time: impl Fn(u64) -> Result<f64, E>) -> Result<(f64, u64), E> {
        if let Some(iters) = self.iters {
            return Ok((time(iters)?, iters));
        }
        let mut calls = 1;
        let mut times = Vec::new();
        while times.len() < BATCHES {
            let seconds = time(calls)?;
            // A short batch starts the count again, so one slow call cannot settle it.
            if seconds * (calls as f64) < BATCH_SECONDS / 2.0 {
                calls = ((BATCH_SECONDS / seconds).ceil() as u64).clamp(2 * calls, 64 * calls);
                times.clear();
            } else {
                times.push(seconds);
            }
        }
        times.sort_by(f64::total_cmp);
        Ok((times[BATCHES / 2], calls * BATCHES as u64))
    }
}

/// Calls `submit` `times` times, and waits for the stream that it queues its work on, if any.
/// It also waits after every `most_queued`.
pub fn repeat<E: From<anyccl::Error>>(
    times: u64,
    most_queued: u64,
    stream: Option<&Stream>,
    submit: impl Fn() -> Result<(), E>,
) -> Result<(), E> {
    let mut left = times;
    while left > 0 {
        let now = left.min(most_queued.max(1));
        let submitted = (0..now).try_for_each(|_| submit());
        // Even after an error, nothing may stay queued on the buffers.
        let finished = stream.map_or(Ok(()), Stream::synchronize);
        submitted.and(finished.map_err(E::from))?;
        left -= now;
    }
    Ok(())
}
