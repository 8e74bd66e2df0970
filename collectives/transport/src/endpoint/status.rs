//! Whether a communicator has failed. The first cause stands for good.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::{Failure, lock};

/// How long a failed rank tries to tell its peers, some of which may be stopped or cut off.
pub const ANNOUNCE_FOR: Duration = Duration::from_millis(500);

#[derive(Debug, Default)]
pub struct Status {
    failed: AtomicBool,
    /// The cause, and until when the peers may still be being told.
    cause: Mutex<Option<(Failure, Instant)>>,
    announced: Condvar,
}

impl Status {
    #[inline]
    pub fn has_failed(&self) -> bool {
        self.failed.load(Ordering::Acquire)
    }

    /// Records a failure, and says whether it is the first.
    pub fn set(&self, failure: Failure) -> bool {
        let mut cause = lock(&self.cause);
        let first = cause.is_none();
        cause.get_or_insert((failure, Instant::now() + ANNOUNCE_FOR));
        self.failed.store(true, Ordering::Release);
        first
    }

    pub fn failure(&self) -> Option<Failure> {
        lock(&self.cause).as_ref().map(|(failure, _)| failure.clone())
    }

    pub fn mark_announced(&self) {
        if let Some((_, until)) = &mut *lock(&self.cause) {
            *until = Instant::now();
        }
        self.announced.notify_all();
    }

    /// The failure, once the peers have been told or the time for that has passed.
    pub fn announced_failure(&self) -> Option<Failure> {
        let mut cause = lock(&self.cause);
        loop {
            let (failure, until) = cause.as_ref()?;
            let left = until.saturating_duration_since(Instant::now());
            if left.is_zero() {
                return Some(failure.clone());
            }
            cause =
                self.announced.wait_timeout(cause, left).unwrap_or_else(PoisonError::into_inner).0;
        }
    }
}
