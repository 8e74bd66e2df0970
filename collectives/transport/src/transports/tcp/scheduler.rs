//! Chooses the stripe on which a fragment will arrive soonest.
//!
//! The kernel counts how long each socket has had data under way. That gives a stripe's rate, whatever
//! limits it: its interface, a shaper, or other traffic.

use std::os::fd::{AsFd, AsRawFd};

use super::fragment::{FRAGMENT_BYTES, SMALL_BYTES};

/// The kernel counts in ticks of about this many seconds. Each stripe is taken to have run at the best
/// rate for one more, so one of which little is known gets tried.
const TICK: f64 = 0.004;
/// What was measured fades over this many seconds of sending, so a slow stripe is tried again.
const MEMORY: f64 = 4.0;
/// A stripe that is this many times slower than the best would add little, and hold up the others.
const TOO_SLOW: f64 = 3.0;
/// A fragment that takes fewer seconds than this to send does not repay its system calls.
const SHORTEST_FRAGMENT: f64 = 100e-6;
/// What a stripe must gain over the link's own socket, where replies carry the acknowledgements.
const LEAST_GAIN: f64 = 50e-6;
/// A message is cut at least this finely, so that a faster stripe can take more of it.
const FEWEST_FRAGMENTS: usize = 4;
/// Bytes per second, before anything has been measured.
const FIRST_RATE: f64 = 1e6;

/// A stripe's counters at one time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sample {
    /// Bytes that have been sent and have not been acknowledged.
    pub backlog: usize,
    pub acknowledged: u64,
    /// Microseconds with a backlog, except while the peer's window was full.
    pub busy: u64,
}

impl Sample {
    /// A kernel that does not tell leaves zeros. The stripes then fill up in turn.
    pub fn of(socket: impl AsFd, unsent_bytes: usize) -> Self {
        // SAFETY: it is all integers.
        let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
        let (socket, mut len) = (socket.as_fd().as_raw_fd(), size_of_val(&info) as libc::socklen_t);
        // SAFETY: the kernel writes at most `len` bytes.
        unsafe {
            libc::getsockopt(
                socket,
                libc::SOL_TCP,
                libc::TCP_INFO,
                (&raw mut info).cast(),
                &mut len,
            )
        };
        let in_flight = info.tcpi_unacked as usize * info.tcpi_snd_mss as usize;
        Self {
            backlog: unsent_bytes + info.tcpi_notsent_bytes as usize + in_flight,
            acknowledged: info.tcpi_bytes_acked,
            busy: info.tcpi_busy_time.saturating_sub(info.tcpi_rwnd_limited),
        }
    }
}

#[derive(Debug, Default)]
struct Estimate {
    last: Sample,
    /// Whether it has been given nothing since a sample that showed no backlog.
    is_idle: bool,
    /// Whether it has carried only large messages since that sample. Small ones time the latency.
    is_comparable: bool,
    /// What it has carried lately, and in how long.
    bytes: f64,
    seconds: f64,
    /// Bytes per second.
    rate: f64,
}

#[derive(Debug, Default)]
pub struct Scheduler {
    /// Empty while the link has only its own socket.
    stripes: Vec<Estimate>,
}

impl Scheduler {
    /// Notes a fragment of a large or a small message. It counts as backlog until the next sample, even
    /// if it has left, since a shaper lets a burst through and then makes the next one wait.
    pub fn note_sent(&mut self, index: usize, bytes: usize, is_large: bool) {
        if let Some(stripe) = self.stripes.get_mut(index) {
            stripe.last.backlog += bytes;
            stripe.is_idle = false;
            stripe.is_comparable &= is_large;
        }
    }

    /// Samples those of `count` stripes that may have moved.
    pub fn update(&mut self, count: usize, sample: impl Fn(usize) -> Sample) {
        self.stripes.resize_with(count, Estimate::default);
        let mut elapsed: f64 = 0.0;
        for (index, stripe) in self.stripes.iter_mut().enumerate().filter(|(_, it)| !it.is_idle) {
            let now = sample(index);
            if stripe.is_comparable {
                let seconds = now.busy.saturating_sub(stripe.last.busy) as f64 * 1e-6;
                stripe.bytes += now.acknowledged.saturating_sub(stripe.last.acknowledged) as f64;
                stripe.seconds += seconds;
                elapsed = elapsed.max(seconds);
            }
            (stripe.last, stripe.is_idle, stripe.is_comparable) = (now, now.backlog == 0, true);
        }
        let (kept, mut best) = (MEMORY / (MEMORY + elapsed), FIRST_RATE);
        for stripe in &mut self.stripes {
            (stripe.bytes, stripe.seconds) = (stripe.bytes * kept, stripe.seconds * kept);
            best = best.max(stripe.bytes / (stripe.seconds + TICK));
        }
        for stripe in &mut self.stripes {
            stripe.rate = (stripe.bytes + best * TICK) / (stripe.seconds + TICK);
        }
    }

    /// The stripe for the next fragment of a payload of `len` bytes, and the most that it may carry.
    pub fn choose(&self, len: usize) -> (usize, usize) {
        if self.stripes.is_empty() {
            return (0, FRAGMENT_BYTES);
        }
        let best = self.stripes.iter().map(|stripe| stripe.rate).fold(0.0, f64::max);
        let mut usable =
            self.stripes.iter().enumerate().filter(|(_, stripe)| stripe.rate * TOO_SLOW >= best);
        if len <= SMALL_BYTES {
            return (usable.next().map_or(0, |(index, _)| index), FRAGMENT_BYTES);
        }
        let share = len.div_ceil(FEWEST_FRAGMENTS.next_multiple_of(self.stripes.len()));
        let bytes =
            share.max((best * SHORTEST_FRAGMENT) as usize).clamp(SMALL_BYTES, FRAGMENT_BYTES);
        let arrival = |&(index, stripe): &(usize, &Estimate)| {
            (stripe.last.backlog + bytes) as f64 / stripe.rate
                + if index > 0 { LEAST_GAIN } else { 0.0 }
        };
        let soonest = usable.min_by(|a, b| arrival(a).total_cmp(&arrival(b)));
        (soonest.map_or(0, |(index, _)| index), bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MESSAGE_BYTES: usize = 128 << 10;

    /// Sends messages over modelled stripes, each once the last has arrived, and gives the bytes per
    /// second. The model's kernel counts in whole ticks too.
    fn run(
        scheduler: &mut Scheduler,
        samples: &mut [Sample],
        rates: &[f64],
        messages: usize,
    ) -> f64 {
        let mut now = 0.0;
        for _ in 0..messages {
            let mut rest = MESSAGE_BYTES;
            scheduler.update(rates.len(), |index| samples[index]);
            while rest > 0 {
                let (index, most) = scheduler.choose(MESSAGE_BYTES);
                samples[index].backlog += most.min(rest);
                scheduler.note_sent(index, most.min(rest), true);
                rest -= most.min(rest);
            }
            let start: f64 = now;
            for (sample, rate) in samples.iter_mut().zip(rates) {
                let end = start + sample.backlog as f64 / rate;
                sample.busy +=
                    (((end / TICK).floor() - (start / TICK).floor()) * TICK * 1e6) as u64;
                sample.acknowledged += std::mem::take(&mut sample.backlog) as u64;
                now = end.max(now);
            }
        }
        (messages * MESSAGE_BYTES) as f64 / now
    }

    fn speed(rates: &[f64]) -> f64 {
        run(&mut Scheduler::default(), &mut vec![Sample::default(); rates.len()], rates, 50_000)
    }

    #[test]
    fn stripes_of_like_speed_add_up() {
        for rates in [&[125e6; 4][..], &[125e6; 8], &[625e6; 2], &[125e6; 3], &[125e6, 350e6]] {
            let share = speed(rates) / rates.iter().sum::<f64>();
            assert!(share > 0.9, "{share} of {rates:?}");
        }
    }

    #[test]
    fn a_far_slower_stripe_costs_next_to_nothing_wherever_it_is() {
        for rates in [[125e6, 12.5e9], [12.5e9, 125e6], [125e6, 1.25e6], [125e6, 1.25e9]] {
            let share = speed(&rates) / rates[0].max(rates[1]);
            assert!(share > 0.95, "{share} of {rates:?}");
        }
    }

    #[test]
    fn small_messages_avoid_a_slow_stripe_until_it_has_recovered() {
        let (scheduler, samples) = (&mut Scheduler::default(), &mut [Sample::default(); 2]);
        run(scheduler, samples, &[1.25e6, 125e6], 1000);
        assert_eq!(scheduler.choose(100).0, 1);
        run(scheduler, samples, &[125e6; 2], 40_000);
        assert_eq!(scheduler.choose(100).0, 0);
        assert!(run(scheduler, samples, &[125e6; 2], 1000) > 0.9 * 250e6);
    }
}
