//! How a thread waits for memory that something else will write: spin, then yield, then sleep.

use std::cell::Cell;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// Yielding answers within microseconds but keeps a core busy, so it ends after this long.
const YIELD_FOR: Duration = Duration::from_micros(500);
const SHORTEST_SLEEP: Duration = Duration::from_micros(50);
/// A sleep lasts this fraction of the wait so far, which bounds what oversleeping adds to it.
const SLEEP_FRACTION: u32 = 8;

/// A yield that lasts this long has given a whole time slice to a thread that does not yield back.
const TIME_SLICE: Duration = Duration::from_micros(700);
/// How long a thread then goes without yielding. It doubles for as long as its core stays busy.
const SHORTEST_REST: Duration = Duration::from_millis(4);
const LONGEST_REST: Duration = Duration::from_millis(512);

static IS_CROWDED: AtomicBool = AtomicBool::new(false);

thread_local! {
    static REST: Cell<Option<Rest>> = const { Cell::new(None) };
}

/// A time in which a thread does not yield.
#[derive(Clone, Copy, Debug)]
struct Rest {
    end: Instant,
    length: Duration,
}

impl Rest {
    /// The thread's rest after a yield from `start` to `end`.
    fn after_yield(last: Option<Self>, start: Instant, end: Instant) -> Option<Self> {
        if end - start < TIME_SLICE {
            return last;
        }
        let recent = last.filter(|last| start - last.end < last.length);
        let length = recent.map_or(SHORTEST_REST, |it| LONGEST_REST.min(2 * it.length));
        Some(Self { end: end + length, length })
    }
}

/// What a waiter should do before it looks again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pause {
    /// Nothing: it has already spun or yielded.
    Done,
    /// Sleep for at most this long, or less if it can be woken.
    Sleep(Duration),
}

/// The state of one wait. It reads no clock while it spins.
#[derive(Debug)]
pub struct Backoff {
    spins: u32,
    spins_left: u32,
    since: Option<Instant>,
}

impl Backoff {
    /// A wait that spins `spins` times first. Use 0 where threads outnumber cores, since the writer
    /// may need this one.
    #[inline]
    pub fn new(spins: u32) -> Self {
        Self { spins, spins_left: spins, since: None }
    }

    /// Says that the job's own ranks outnumber the cores. A long yield is then their work and no loss, so the
    /// threads of this process always yield from now on.
    pub fn note_crowding() {
        IS_CROWDED.store(true, Relaxed);
    }

    /// Starts over, after progress.
    #[inline]
    pub fn reset(&mut self) {
        *self = Self::new(self.spins);
    }

    /// Spins or yields once, or says how long to sleep.
    #[inline]
    pub fn pause(&mut self) -> Pause {
        if self.spins_left > 0 {
            self.spins_left -= 1;
            std::hint::spin_loop();
            return Pause::Done;
        }
        self.yield_or_sleep()
    }

    /// As [`pause`](Self::pause), for a waiter that nothing wakes. It sleeps by itself.
    pub fn pause_for_at_most(&mut self, longest: Duration) {
        if let Pause::Sleep(duration) = self.pause() {
            std::thread::sleep(duration.min(longest));
        }
    }

    fn yield_or_sleep(&mut self) -> Pause {
        let now = Instant::now();
        let waited = now - *self.since.get_or_insert(now);
        let rest = REST.get();
        if waited < YIELD_FOR && rest.is_none_or(|rest| rest.end <= now) {
            std::thread::yield_now();
            if !IS_CROWDED.load(Relaxed) {
                REST.set(Rest::after_yield(rest, now, Instant::now()));
            }
            return Pause::Done;
        }
        Pause::Sleep((waited / SLEEP_FRACTION).max(SHORTEST_SLEEP))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_yields_ever_more_seldom_while_that_costs_it_a_time_slice() {
        let (slice, mut now, mut rest) = (Duration::from_millis(3), Instant::now(), None);
        assert!(Rest::after_yield(rest, now, now + TIME_SLICE / 2).is_none());
        let mut milliseconds = Vec::new();
        for idle in [0, 0, 0, 0, 0, 0, 0, 0, 0, 600, 0].map(Duration::from_millis) {
            rest = Rest::after_yield(rest, now + idle, now + idle + slice);
            now = rest.unwrap().end;
            milliseconds.push(rest.unwrap().length.as_millis());
        }
        assert_eq!(milliseconds, [4, 8, 16, 32, 64, 128, 256, 512, 512, 4, 8]);
    }
}
