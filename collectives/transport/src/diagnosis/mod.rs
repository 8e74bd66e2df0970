//! Who is to blame. Every rank keeps a [`Journal`] of its calls, and the rest here is pure functions
//! of what the ranks say about theirs.

#![forbid(unsafe_code)]

mod disagreement;
mod journal;
mod overdue;
mod table;
mod testimony;
#[cfg(test)]
mod tests;
mod verdict;
mod words;

pub use journal::{Journal, Log};
pub use overdue::Patience;
pub use testimony::{Awaited, Evidence, Suspicion, Testimony, TrackId, Witness, silent_among};
pub use words::Spokesman;

/// What one rank has heard from all of them.
#[derive(Clone, Copy)]
pub struct Case<'a> {
    /// The rank that asked.
    pub rank: u32,
    /// By rank.
    pub witnesses: &'a [Witness],
    pub spokesman: &'a Spokesman,
}

impl<'a> Case<'a> {
    fn heard(self) -> impl Iterator<Item = (u32, &'a Testimony)> {
        (0..).zip(self.witnesses).filter_map(|(rank, witness)| Some((rank, witness.testimony()?)))
    }

    fn testimony_of(self, rank: u32) -> Option<&'a Testimony> {
        self.witnesses.get(rank as usize)?.testimony()
    }
}
