//! Ordering calls that could be mistaken for each other.

use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicU64, Ordering};

/// A ticket lock that nobody waits in. A call takes its ticket when it is made, on the caller's
/// thread, and whichever thread polls it has the state once the ticket is served.
#[derive(Default)]
pub struct Track<T> {
    issued: AtomicU64,
    serving: AtomicU64,
    state: UnsafeCell<T>,
}

// SAFETY: only the holder of the ticket being served reaches the state.
unsafe impl<T: Send> Sync for Track<T> {}

/// A place on a track. One that is dropped, not [returned](Track::leave), blocks the track for
/// good, which is right only once the communicator has failed.
#[derive(Debug)]
pub struct Ticket(u64);

impl Ticket {
    /// Counts the track's calls from 1.
    #[inline]
    pub fn number(&self) -> u64 {
        self.0 + 1
    }
}

impl<T> Track<T> {
    #[inline]
    pub fn ticket(&self) -> Ticket {
        Ticket(self.issued.fetch_add(1, Ordering::Relaxed))
    }

    /// How many tickets have been taken.
    pub fn issued(&self) -> u64 {
        self.issued.load(Ordering::Relaxed)
    }

    /// The state, if it is this ticket's turn.
    ///
    /// # Safety
    ///
    /// The ticket is from this track.
    #[inline]
    pub unsafe fn enter<'a>(&'a self, ticket: &'a mut Ticket) -> Option<&'a mut T> {
        let served = self.serving.load(Ordering::Acquire) == ticket.0;
        // SAFETY: tickets are unique, and this one is borrowed for as long as the state is.
        served.then(|| unsafe { &mut *self.state.get() })
    }

    /// Serves the next ticket.
    ///
    /// # Safety
    ///
    /// The ticket is from this track, and has entered.
    #[inline]
    pub unsafe fn leave(&self, ticket: Ticket) {
        self.serving.store(ticket.0 + 1, Ordering::Release);
    }

    /// Whether every call has ended.
    pub fn is_idle(&self) -> bool {
        self.served() >= self.issued()
    }

    /// Lends the state between calls.
    ///
    /// # Safety
    ///
    /// The track [is idle](Self::is_idle), and nothing else takes a ticket or borrows it meanwhile.
    pub unsafe fn with_idle<R>(&self, act: impl FnOnce(&mut T) -> R) -> R {
        // SAFETY: the caller's promise.
        act(unsafe { &mut *self.state.get() })
    }

    /// How many calls have ended.
    pub fn served(&self) -> u64 {
        self.serving.load(Ordering::Acquire)
    }

    /// Takes in that a device has ended the calls up to `number`, which it did in their turns. Its
    /// calls drop their tickets, or never take one.
    pub fn serve_after(&self, number: u64) {
        if self.served() < number {
            self.serving.fetch_max(number, Ordering::Release);
        }
    }

    /// Makes the next ticket follow the call `number`, if the last does not.
    pub fn issue_after(&self, number: u64) {
        self.issued.fetch_max(number, Ordering::Relaxed);
    }

    /// Pretends that `calls` calls have come and gone.
    #[cfg(test)]
    pub fn skip(&self, calls: u64) {
        self.issued.fetch_add(calls, Ordering::Relaxed);
        self.serving.fetch_add(calls, Ordering::Relaxed);
    }
}
