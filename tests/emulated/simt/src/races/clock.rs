//! Vector clocks, which are shared until they change.

use std::sync::Arc;

use crate::threads::Lanes;

/// What some threads of a seat's block did up to a time.
#[derive(Clone)]
pub struct Span {
    pub seat: usize,
    pub time: u64,
    pub threads: Lanes,
}

impl Span {
    fn holds(&self, other: &Self) -> bool {
        (self.seat == other.seat && self.time >= other.time)
            && (self.threads.start <= other.threads.start && other.threads.end <= self.threads.end)
    }
}

#[derive(Clone, Default)]
struct Knowledge {
    /// For each seat, the time up to which all of its threads are known.
    times: Vec<u64>,
    /// What is known beyond that, from threads that fenced with no barrier before.
    spans: Vec<Span>,
}

#[derive(Clone, Default)]
pub struct Clock(Option<Arc<Knowledge>>);

impl Clock {
    pub fn time(&self, seat: usize) -> u64 {
        self.0.as_ref().and_then(|it| it.times.get(seat).copied()).unwrap_or(0)
    }

    pub fn covers(&self, span: &Span) -> bool {
        self.time(span.seat) >= span.time
            || self.0.as_ref().is_some_and(|it| it.spans.iter().any(|known| known.holds(span)))
    }

    fn knowledge(&mut self) -> &mut Knowledge {
        Arc::make_mut(self.0.get_or_insert_default())
    }

    pub fn raise(&mut self, seat: usize, time: u64) {
        if self.time(seat) < time {
            let Knowledge { times, spans } = self.knowledge();
            times.resize(times.len().max(seat + 1), 0);
            times[seat] = time;
            spans.retain(|span| span.seat != seat || span.time > time);
        }
    }

    pub fn add(&mut self, span: &Span) {
        if !self.covers(span) {
            let spans = &mut self.knowledge().spans;
            spans.retain(|known| !span.holds(known));
            spans.push(span.clone());
        }
    }

    pub fn join(&mut self, other: &Self) {
        match (&self.0, &other.0) {
            (_, None) => {}
            (None, _) => self.clone_from(other),
            (Some(ours), Some(theirs)) if Arc::ptr_eq(ours, theirs) => {}
            (_, Some(theirs)) => {
                theirs.times.iter().enumerate().for_each(|(seat, &time)| self.raise(seat, time));
                theirs.spans.iter().for_each(|span| self.add(span));
            }
        }
    }
}
