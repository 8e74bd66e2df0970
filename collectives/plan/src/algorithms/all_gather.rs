//! All-gather, alone or as the second phase of an all-reduce. Each algorithm starts with the rank's
//! own part in its place in the output.

use std::ops::Range;

use super::builder::{Builder, input, output, outputs};
use super::halves::bisect;

/// Runs `algorithm` as a collective of its own.
pub fn from_input(b: &mut Builder, algorithm: fn(&mut Builder)) {
    b.copy(input(0), output(b.rank));
    algorithm(b);
}

/// Each part goes straight to every rank.
pub fn direct(b: &mut Builder) {
    b.send(output(b.rank), b.peers_ahead());
    for peer in b.peers_behind() {
        b.recv(peer, output(peer));
    }
}

/// Each rank passes on the part that it got last.
pub fn ring(b: &mut Builder) {
    for hops in 0..b.ranks - 1 {
        b.send(output(b.behind(hops)), [b.ahead(1)]);
        b.recv(b.behind(1), output(b.behind(hops + 1)));
    }
}

/// Ever larger halves exchange all that they have.
pub fn doubling(b: &mut Builder) {
    b.widest = b.ranks.div_ceil(2);
    for cut in bisect(b.rank, b.ranks).into_iter().rev() {
        b.send(outputs(cut.ours), cut.dependants);
        b.recv(cut.partner, outputs(cut.theirs));
    }
}

/// A rank that has the `distance` parts from its own onwards gets the next ones from the rank that
/// far ahead. Parts land in their final places, so the textbook's closing rotation is not needed.
pub fn bruck(b: &mut Builder) {
    for distance in b.doubling_distances() {
        let count = distance.min(b.ranks - distance);
        b.widest = b.widest.max(count);
        for parts in wrapping(b.rank, count, b.ranks) {
            b.send(outputs(parts), [b.behind(distance)]);
        }
        for parts in wrapping(b.ahead(distance), count, b.ranks) {
            b.recv(b.ahead(distance), outputs(parts));
        }
    }
}

/// `count` parts from `first` round the ring, as one range or two.
fn wrapping(first: u32, count: u32, ranks: u32) -> impl Iterator<Item = Range<u32>> {
    let end = first + count;
    [first..end.min(ranks), 0..end.saturating_sub(ranks)].into_iter().filter(|r| !r.is_empty())
}
