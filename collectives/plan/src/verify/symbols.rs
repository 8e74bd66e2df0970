//! The lengths and contents of chunks, as symbols.

use std::fmt::{self, Display, Formatter};
use std::ops::Range;

/// A chunk's length, as a symbol. Two chunks are equally long in every call only if these are equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Length {
    /// That of every chunk, where all have one length.
    Common,
    /// That of this chunk of a split buffer. No later chunk is longer.
    Split(u32),
    /// That of this rank's part.
    Part(u32),
    /// That of the part from the first rank to the second.
    Pair(u32, u32),
}

impl Length {
    /// Whether it is sure to be at least as long as `other`.
    pub(super) fn covers(self, other: Self) -> bool {
        match (self, other) {
            (Self::Split(index), Self::Split(other)) => index <= other,
            (Self::Common, Self::Split(_)) => true,
            _ => self == other,
        }
    }
}

impl Display for Length {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Common => write!(f, "the common length"),
            Self::Split(index) => write!(f, "the length of chunk {index}"),
            Self::Part(rank) => write!(f, "the length of rank {rank}'s part"),
            Self::Pair(from, to) => write!(f, "the length of rank {from}'s part for rank {to}"),
        }
    }
}

/// What a chunk holds: a multiset of the ranks' input chunks, which is empty if it is unwritten.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Contents(pub Vec<Term>);

/// One input chunk of each of some consecutive ranks.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Term {
    /// The ranks.
    pub ranks: Range<u32>,
    /// The chunk's position in each one's input.
    pub index: u32,
    /// Whether each has been multiplied by its owner's factor.
    pub scaled: bool,
    /// How often each is counted.
    pub times: u64,
}

impl Contents {
    /// The shortest form of some inputs, each as its position, whether it is scaled, its rank, and
    /// how often it is counted. No input comes twice.
    pub(super) fn of(mut inputs: Vec<(u32, bool, u32, u64)>) -> Self {
        inputs.sort_unstable();
        let mut terms: Vec<Term> = Vec::new();
        for (index, scaled, rank, times) in inputs {
            let continues = |last: &Term| {
                (last.index, last.scaled, last.ranks.end, last.times)
                    == (index, scaled, rank, times)
            };
            match terms.last_mut() {
                Some(last) if continues(last) => last.ranks.end += 1,
                _ => terms.push(Term { ranks: rank..rank + 1, index, scaled, times }),
            }
        }
        Self(terms)
    }
}

impl Display for Contents {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() { f.write_str("nothing") } else { Joined(&self.0, " + ").fmt(f) }
    }
}

impl Display for Term {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if self.times != 1 {
            write!(f, "{} x ", self.times)?;
        }
        write!(f, "{}input {} of ", if self.scaled { "scaled " } else { "" }, self.index)?;
        match self.ranks.len() {
            0 | 1 => write!(f, "rank {}", self.ranks.start),
            _ => write!(f, "ranks {} to {}", self.ranks.start, self.ranks.end - 1),
        }
    }
}

pub struct Joined<'a, T>(pub &'a [T], pub &'static str);

impl<T: Display> Display for Joined<'_, T> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for (position, item) in self.0.iter().enumerate() {
            write!(f, "{}{item}", if position == 0 { "" } else { self.1 })?;
        }
        Ok(())
    }
}
