//! Recursive bisection of the ranks, which underlies the logarithmic algorithms.
//!
//! Halving ranges of any size, rather than first folding down to a power of two, takes
//! `ceil(log2(ranks))` rounds, leaves no rank idle, and keeps every message's parts consecutive.

use std::ops::Range;

/// One rank's view of a range of ranks cut in two.
///
/// The nth ranks of the two halves are partners. An odd range leaves the lower half with a spare
/// rank, which the last rank of the upper half looks after.
pub struct Halves {
    /// The half that the rank is in.
    pub ours: Range<u32>,
    /// The other half.
    pub theirs: Range<u32>,
    /// The rank of the other half that it depends on.
    pub partner: u32,
    /// The ranks whose partner it is: none for a spare rank, and two for the spare's partner.
    pub dependants: Range<u32>,
}

/// The cuts that narrow all the ranks down to `rank`, widest first.
pub fn bisect(rank: u32, ranks: u32) -> Vec<Halves> {
    let mut cuts = Vec::new();
    let mut group = 0..ranks;
    while group.len() > 1 {
        let middle = (group.start + group.end).div_ceil(2);
        let (lower, upper) = (group.start..middle, middle..group.end);
        let (ours, theirs) = if rank < middle { (lower, upper) } else { (upper, lower) };
        let opposite = theirs.start + (rank - ours.start);
        let dependants = opposite..if rank + 1 == ours.end { theirs.end } else { opposite + 1 };
        group = ours.clone();
        cuts.push(Halves { partner: opposite.min(theirs.end - 1), dependants, ours, theirs });
    }
    cuts
}
