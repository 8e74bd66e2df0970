//! Whether a call leaves its messages in ordinary memory, for cross-memory attach.
//!
//! That saves a copy, but costs system calls, and is slow for bytes that have just been written. Which
//! way wins depends on the processor and on the program, so each kind of call tries both now and then.

use std::time::{Duration, Instant};

use anyccl_plan::Collective;

/// The calls between trials. The first ones are slowed by page faults, so the wait starts short.
const FIRST_REST: u32 = 16;
const LONGEST_REST: u32 = 512;
/// The calls of each way in a trial. The caches take several to settle after a change of way.
const TURN: u32 = 8;
/// Cross-memory attach has its turn second. Unless it won the last trial, it gives up if it costs this much
/// more after so many calls.
const LOSING: (f32, u32) = (1.25, 2);
/// Cross-memory attach is taken to cost this much more, since the program must get its buffer's lines
/// back from the reader's cache before it writes there.
const HANDICAP: f32 = 1.15;
/// A core's own cache keeps little of a longer part, which so has no handicap.
const CACHED_BYTES: usize = 1 << 20;

/// The trials of one collective at one power of two of the size. When they come depends only on the
/// number of calls, so all ranks start each turn together.
struct Trials {
    cma_has_won: bool,
    /// Counts down through a rest and then a trial.
    left: u32,
    rest: u32,
    /// The least that each way has cost in this trial, since noise only adds.
    costs: [f32; 2],
}

impl Trials {
    fn resting(rest: u32, cma_has_won: bool) -> Self {
        Self { cma_has_won, left: rest + 2 * TURN, rest, costs: [f32::INFINITY; 2] }
    }

    fn uses_cma(&self) -> bool {
        if self.is_timed() { self.left <= TURN && !self.is_cma_losing() } else { self.cma_has_won }
    }

    fn is_cma_losing(&self) -> bool {
        let ([copying, cma], (factor, calls)) = (self.costs, LOSING);
        !self.cma_has_won && self.left <= TURN - calls && cma > factor * copying
    }

    fn is_timed(&self) -> bool {
        self.left <= 2 * TURN
    }

    /// A call is over. One that was not timed costs infinitely much.
    fn note(&mut self, cost: f32) {
        let least = &mut self.costs[usize::from(self.uses_cma())];
        *least = least.min(cost);
        self.left -= 1;
        if self.left == 0 {
            let [copying, cma] = self.costs;
            *self = Self::resting((2 * self.rest).min(LONGEST_REST), cma < copying);
        }
    }
}

#[derive(Default)]
pub struct CmaTrials {
    kinds: Vec<((Collective, u32), Trials)>,
    timed: Option<Timed>,
}

struct Timed {
    position: usize,
    bytes: usize,
    start: Instant,
}

impl CmaTrials {
    /// Starts a call whose parts have this size, and says whether it is to use cross-memory attach.
    pub fn start(&mut self, collective: Collective, bytes: usize) -> bool {
        let kind = (collective, bytes.ilog2());
        let position = self.kinds.iter().position(|(it, _)| *it == kind).unwrap_or_else(|| {
            self.kinds.push((kind, Trials::resting(FIRST_REST, false)));
            self.kinds.len() - 1
        });
        let trials = &mut self.kinds[position].1;
        let uses_cma = trials.uses_cma();
        self.timed = trials.is_timed().then(|| Timed { position, bytes, start: Instant::now() });
        if self.timed.is_none() {
            trials.note(f32::INFINITY);
        }
        uses_cma
    }

    /// A call of any kind is done.
    #[inline(always)]
    pub fn finish(&mut self) {
        if let Some(timed) = &self.timed {
            self.finish_after(timed.start.elapsed());
        }
    }

    #[cold]
    fn finish_after(&mut self, time: Duration) {
        let Some(Timed { position, bytes, .. }) = self.timed.take() else { return };
        let trials = &mut self.kinds[position].1;
        let handicap = if trials.uses_cma() && bytes <= CACHED_BYTES { HANDICAP } else { 1.0 };
        trials.note(handicap * time.as_secs_f32() / bytes as f32);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of the next `calls` use cross-memory attach. Every fifth is disturbed.
    fn with_cma(trials: &mut Trials, calls: u32, costs: [f32; 2]) -> u32 {
        let run = |number: u32| {
            let uses_cma = trials.uses_cma();
            let noise = if number.is_multiple_of(5) { 100.0 } else { 0.0 };
            let cost = costs[usize::from(uses_cma)] + noise;
            trials.note(if trials.is_timed() { cost } else { f32::INFINITY });
            u32::from(uses_cma)
        };
        (0..calls).map(run).sum()
    }

    #[test]
    fn it_follows_the_costs_as_they_change_and_spends_little_on_trials() {
        let (mut trials, period) = (Trials::resting(FIRST_REST, false), LONGEST_REST + 2 * TURN);
        assert_eq!(with_cma(&mut trials, 40, [5.0, 1.0]), 40 - FIRST_REST - TURN);
        for (costs, expected) in [([1.0, 2.0], 2), ([5.0, 1.0], period - TURN), ([3.0, 3.0], TURN)]
        {
            with_cma(&mut trials, 2 * period, costs);
            assert_eq!(with_cma(&mut trials, period, costs), expected);
        }
    }

    #[test]
    fn each_kind_of_call_keeps_to_its_own_faster_way() {
        // Microseconds by copying and by cross-memory attach, which has a cold start.
        let calls = [
            (Collective::AllGather, 1 << 17, [20, 13], true),
            (Collective::AllGather, 1 << 15, [5, 8], false),
            (Collective::AllToAll, 1 << 17, [100, 95], false),
            (Collective::AllToAll, 1 << 21, [100, 95], true),
        ];
        let (mut trials, mut used_cma) = (CmaTrials::default(), [false; 4]);
        for _ in 0..40 {
            for ((collective, bytes, times, _), used_cma) in calls.iter().zip(&mut used_cma) {
                let uses_cma = trials.start(*collective, *bytes);
                let cold = if uses_cma && !*used_cma { 50 } else { 0 };
                trials.finish_after(Duration::from_micros(times[usize::from(uses_cma)] + cold));
                *used_cma = uses_cma;
            }
        }
        assert_eq!(used_cma, calls.map(|(.., wins)| wins));
    }
}
