//! Choosing between a usual way and another by timing both now and then.

/// The uses between trials. The first ones are slowed by page faults, so the wait starts short.
const FIRST_REST: u32 = 16;
const LONGEST_REST: u32 = 512;

/// In a trial each way has `TURNS` turns of `TURN` uses, and its best time counts, since noise only adds.
/// When trials come depends only on the number of uses.
#[derive(Debug)]
pub struct Trials<const TURNS: u32, const TURN: u32> {
    other_has_won: bool,
    /// Counts down through a rest and then a trial.
    left: u32,
    rest: u32,
    /// The least that each way has cost in this trial.
    costs: [f32; 2],
}

impl<const TURNS: u32, const TURN: u32> Default for Trials<TURNS, TURN> {
    fn default() -> Self {
        Self::resting(FIRST_REST, false)
    }
}

impl<const TURNS: u32, const TURN: u32> Trials<TURNS, TURN> {
    const USES: u32 = 2 * TURNS * TURN;

    fn resting(rest: u32, other_has_won: bool) -> Self {
        Self { other_has_won, left: rest + Self::USES, rest, costs: [f32::INFINITY; 2] }
    }

    /// Whether the next use goes the other way.
    pub fn takes_other(&self) -> bool {
        if self.is_on() { self.left.div_ceil(TURN).is_multiple_of(2) } else { self.other_has_won }
    }

    /// Whether the next use is to be timed.
    pub fn is_on(&self) -> bool {
        self.left <= Self::USES
    }

    /// That use is over, and if it was timed, cost this much.
    pub fn note(&mut self, cost: Option<f32>) {
        if let Some(cost) = cost {
            let least = &mut self.costs[usize::from(self.takes_other())];
            *least = least.min(cost);
        }
        self.left -= 1;
        if self.left == 0 {
            let [usual, other] = self.costs;
            *self = Self::resting((2 * self.rest).min(LONGEST_REST), other < usual);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of the next `uses` go the other way. Every fifth is disturbed.
    fn others<const TURNS: u32, const TURN: u32>(
        trials: &mut Trials<TURNS, TURN>,
        uses: u32,
        costs: [f32; 2],
    ) -> u32 {
        let run = |number: u32| {
            let other = trials.takes_other();
            let noise = if number.is_multiple_of(5) { 100.0 } else { 0.0 };
            trials.note(trials.is_on().then_some(costs[usize::from(other)] + noise));
            u32::from(other)
        };
        (0..uses).map(run).sum()
    }

    fn follows_changes<const TURNS: u32, const TURN: u32>() {
        let (mut trials, each) = (Trials::<TURNS, TURN>::default(), TURNS * TURN);
        let period = LONGEST_REST + 2 * each;
        assert_eq!(others(&mut trials, 40, [5.0, 1.0]), 40 - FIRST_REST - each);
        for (costs, wins) in [([1.0, 2.0], false), ([5.0, 1.0], true), ([3.0, 3.0], false)] {
            others(&mut trials, 2 * period, costs);
            let expected = if wins { period - each } else { each };
            assert_eq!(others(&mut trials, period, costs), expected);
        }
    }

    #[test]
    fn it_follows_the_costs_as_they_change_and_spends_little_on_trials() {
        follows_changes::<3, 1>();
        follows_changes::<1, 8>();
    }
}
