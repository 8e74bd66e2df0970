//! A group's calls, of which only the first in each queue can move.

use smallvec::SmallVec;

/// With no more calls than this, polling them all costs less than finding their queues.
const FEW: usize = 4;

/// A round of polling costs as much as the group has queues, however many calls wait in them.
pub struct Lines<T> {
    /// Each with the position of the next in its queue. Those that have ended leave a gap.
    calls: SmallVec<[(Option<T>, Option<usize>); FEW]>,
    /// If there are more than a few, the positions of those that are polled, from the first poll on.
    fronts: Option<Vec<usize>>,
}

impl<T> Default for Lines<T> {
    fn default() -> Self {
        Self { calls: SmallVec::new(), fronts: None }
    }
}

impl<T> Lines<T> {
    /// Adds a call, behind those of its queue.
    #[inline(always)]
    pub fn push(&mut self, call: T) {
        self.calls.push((Some(call), None));
        self.fronts = None;
    }

    /// How many have been added.
    pub fn len(&self) -> usize {
        self.calls.len()
    }

    /// Those that have not ended.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.calls.iter().filter_map(|(call, _)| call.as_ref())
    }

    /// Takes those out.
    pub fn drain(&mut self) -> impl Iterator<Item = T> {
        self.fronts = None;
        self.calls.drain(..).filter_map(|(call, _)| call)
    }

    /// Gives `poll` the first call of each queue, and the next whenever it takes one out. Says whether any
    /// is left. `queue_of` is equal for calls that can only run in order.
    #[inline(always)]
    pub fn poll(
        &mut self,
        queue_of: impl Fn(&T) -> Option<usize>,
        mut poll: impl FnMut(&mut Option<T>),
    ) -> bool {
        let Self { calls, fronts } = self;
        if calls.len() <= FEW {
            let mut is_any_left = false;
            for (call, _) in calls.iter_mut().filter(|(call, _)| call.is_some()) {
                poll(call);
                is_any_left |= call.is_some();
            }
            return is_any_left;
        }
        let fronts = fronts.get_or_insert_with(|| link(calls, queue_of));
        fronts.retain_mut(|front| {
            loop {
                let (call, next) = &mut calls[*front];
                if call.is_some() {
                    poll(call);
                }
                match (&*call, *next) {
                    (None, Some(next)) => *front = next,
                    (call, _) => break call.is_some(),
                }
            }
        });
        !fronts.is_empty()
    }
}

/// Gives the fronts, in the order in which they came.
#[inline(never)]
fn link<T>(
    calls: &mut [(Option<T>, Option<usize>)],
    queue_of: impl Fn(&T) -> Option<usize>,
) -> Vec<usize> {
    let queues = calls.iter().map(|(call, _)| call.as_ref().and_then(&queue_of));
    let mut places: SmallVec<[_; 32]> = queues.zip(0..).collect();
    places.sort_unstable();
    let mut fronts = Vec::new();
    for line in places.chunk_by(|one, other| one.0.is_some() && one.0 == other.0) {
        fronts.push(line[0].1);
        line.windows(2).for_each(|pair| calls[pair[0].1].1 = Some(pair[1].1));
    }
    fronts.sort_unstable();
    fronts
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each call ends at its second poll, as one that waits for a peer might.
    #[test]
    fn each_queue_keeps_its_order_and_no_waiting_call_is_polled() {
        for length in [5, 100, 1000] {
            let (mut lines, mut ended, mut polls) = (Lines::default(), Vec::new(), 0);
            let queue = |number: usize| Some(number % 3).filter(|_| number != 4);
            (0..length).for_each(|number| lines.push((number, false)));
            let mut poll = |call: &mut Option<(usize, bool)>| {
                polls += 1;
                let is_ready = |(_, was_polled): &mut (_, _)| std::mem::replace(was_polled, true);
                ended.extend(call.take_if(is_ready).map(|(number, _)| number));
            };
            while lines.poll(|&(number, _)| queue(number), &mut poll) {}
            assert_eq!((polls, ended.len()), (2 * length, length));
            for own in (0..3).map(Some) {
                assert!(ended.iter().filter(|&&number| queue(number) == own).is_sorted());
            }
        }
    }
}
