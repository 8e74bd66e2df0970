//! A map whose neighbouring keys can share a value.

use std::collections::BTreeMap;
use std::ops::Range;

/// Ranges that do not overlap, by their start and with their end.
#[derive(Default)]
pub struct Intervals<V>(BTreeMap<u128, (u128, V)>);

impl<V: Clone + Default> Intervals<V> {
    /// The parts of `range` that have values, last first.
    pub fn within(&self, range: Range<u128>) -> impl Iterator<Item = (Range<u128>, &V)> {
        (self.0.range(..range.end).rev())
            .take_while(move |(_, (end, _))| *end > range.start)
            .map(move |(&start, (end, value))| (start.max(range.start)..range.end.min(*end), value))
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut V> {
        self.0.values_mut().map(|(_, value)| value)
    }

    /// Visits every part of `range` in order. Those with no value get the default.
    pub fn update(&mut self, range: Range<u128>, mut visit: impl FnMut(Range<u128>, &mut V)) {
        if let Some((_, value)) = self.0.get_mut(&range.start).filter(|it| it.0 == range.end) {
            return visit(range, value);
        }
        self.split(range.start);
        self.split(range.end);
        let mut start = range.start;
        while start < range.end {
            let next = self.0.range(start..range.end).next().map_or(range.end, |(&next, _)| next);
            let (end, value) = self.0.entry(start).or_insert_with(|| (next, V::default()));
            visit(start..*end, value);
            start = *end;
        }
    }

    pub fn set(&mut self, range: Range<u128>, value: V) {
        if let Some((_, old)) = self.0.get_mut(&range.start).filter(|it| it.0 == range.end) {
            *old = value;
            return;
        }
        self.split(range.start);
        self.split(range.end);
        while let Some((&start, _)) = self.0.range(range.clone()).next() {
            self.0.remove(&start);
        }
        self.0.insert(range.start, (range.end, value));
    }

    fn split(&mut self, at: u128) {
        if let Some((_, (end, value))) = self.0.range_mut(..at).next_back().filter(|it| it.1.0 > at)
        {
            let rest = (std::mem::replace(end, at), value.clone());
            self.0.insert(at, rest);
        }
    }
}
