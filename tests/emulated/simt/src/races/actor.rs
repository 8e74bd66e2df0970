//! What a resident block and each of its threads know of others' accesses.

use std::ops::Range;

use super::clock::{Clock, Span};
use super::event::{Access, Event, Scope};
use super::intervals::Intervals;
use crate::threads::Lanes;

/// What is known within a device, and what is known beyond it.
#[derive(Clone, Default)]
pub struct Scoped {
    pub near: Clock,
    pub far: Clock,
}

#[derive(Clone, Default)]
pub struct Thread {
    /// What its strong loads have seen, for its next fence.
    pub seen: Scoped,
    /// What its fences have acquired since the last barrier.
    acquired: Clock,
    /// What its strong stores pass on.
    pub released: Scoped,
}

/// A resident block.
pub struct Actor {
    pub(super) seat: usize,
    pub(super) device: usize,
    pub(super) time: u64,
    /// The time of its last barrier.
    met: u64,
    known: Clock,
    threads: Intervals<Thread>,
}

fn keys(lanes: &Lanes) -> Range<u128> {
    lanes.start as u128..lanes.end as u128
}

impl Actor {
    pub(super) fn new(seat: usize, device: usize, known: Clock) -> Self {
        let met = known.time(seat);
        Self { seat, device, time: met + 1, met, known, threads: Intervals::default() }
    }

    pub fn barrier(&mut self) {
        for thread in self.threads.values_mut() {
            self.known.join(&std::mem::take(&mut thread.acquired));
        }
        self.met = self.time;
        self.time += 1;
    }

    /// Visits `lanes`, in groups that have done the same.
    pub(super) fn each_group(&mut self, lanes: &Lanes, mut visit: impl FnMut(Lanes, &mut Thread)) {
        self.threads.update(keys(lanes), |it, group| visit(it.start as _..it.end as _, group));
    }

    pub(super) fn fence(&mut self, lanes: Lanes, scope: Scope, host: &mut Clock) {
        let mut own = self.known.clone();
        own.raise(self.seat, self.met);
        own.add(&Span { seat: self.seat, time: self.time, threads: lanes.clone() });
        self.each_group(&lanes, |_, Thread { seen, acquired, released }| {
            let seen_far =
                if scope == Scope::System { &mut seen.far } else { &mut Clock::default() };
            acquired.join(&std::mem::take(seen_far));
            acquired.join(&std::mem::take(&mut seen.near));
            // What it released before is in one of these two.
            released.near = own.clone();
            released.near.join(acquired);
            if scope == Scope::System {
                released.far = released.near.clone();
                host.join(&released.far);
            }
        });
        self.time += 1;
    }

    /// Whether `earlier` is before whatever any of its threads does next.
    #[inline(always)]
    pub(super) fn is_past(&self, earlier: &Event) -> bool {
        let known =
            if earlier.seat == self.seat { self.met } else { self.known.time(earlier.seat) };
        earlier.time <= known
    }

    /// A thread of `access` that nothing orders after `earlier`, on these bytes.
    pub(super) fn unordered(
        &self,
        earlier: &Event,
        access: &Access,
        bytes: &Range<u128>,
    ) -> Option<usize> {
        let is_own = earlier.seat == self.seat;
        if self.is_past(earlier) || is_own && access.has_the_owners_of(&earlier.access) {
            return None;
        }
        let span = |threads| Span { seat: earlier.seat, time: earlier.time, threads };
        let knows = |ours: &Lanes, theirs: &Span| {
            let groups = self.threads.within(keys(ours)).filter(|it| it.1.acquired.covers(theirs));
            self.known.covers(theirs)
                || groups.map(|(it, _)| it.end - it.start).sum::<u128>() == ours.len() as u128
        };
        if knows(&access.threads_on(bytes), &span(earlier.access.threads_on(bytes))) {
            return None;
        }
        let unit = access.unit.min(earlier.access.unit);
        let first = bytes.start - (bytes.start - access.start) % unit;
        (first..bytes.end).step_by(unit as usize).find_map(|byte| {
            let byte = byte.max(bytes.start);
            let [ours, theirs] =
                [access, &earlier.access].map(|it| it.threads_on(&(byte..byte + 1)));
            ours.into_iter().find(|&our| {
                let mut others = theirs.clone().filter(|&their| !is_own || their != our);
                others.any(|their| !knows(&(our..our + 1), &span(their..their + 1)))
            })
        })
    }
}
