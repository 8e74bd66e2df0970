//! All-reduce.

use super::builder::{Builder, Place, input, link, output};
use super::halves::bisect;
use super::reduce_scatter::{self, Target};
use super::{all_gather, rooted, tree};

/// Every rank gets every input, and does the same fold.
pub fn one_shot(b: &mut Builder) {
    b.send(input(0), b.peers_ahead());
    let rank = b.rank;
    b.final_fold((0..b.ranks).map(|r| if r == rank { input(0) } else { link(r) }), output(0));
}

pub fn direct(b: &mut Builder) {
    b.split = b.ranks;
    reduce_scatter::direct(b, Target::AllParts);
    all_gather::direct(b);
}

pub fn ring(b: &mut Builder) {
    b.split = b.ranks;
    reduce_scatter::ring(b, Target::AllParts);
    all_gather::ring(b);
}

pub fn halving_doubling(b: &mut Builder) {
    b.split = b.ranks;
    reduce_scatter::halving(b, Target::AllParts);
    all_gather::doubling(b);
}

pub fn recursive_doubling(b: &mut Builder) {
    double_sums(b, input(0));
}

/// Ever larger halves exchange their sums, starting with the rank's own.
pub fn double_sums(b: &mut Builder, mut sum: Place) {
    for (rounds_left, cut) in bisect(b.rank, b.ranks).into_iter().enumerate().rev() {
        b.send(sum, cut.dependants);
        // The lower half's sum comes first on both sides, so that both get the same bits.
        let ours = sum.summing(b.weight(cut.ours));
        let theirs = link(cut.partner).summing(b.weight(cut.theirs));
        let sources = if b.rank < cut.partner { [ours, theirs] } else { [theirs, ours] };
        match rounds_left {
            0 => b.final_fold(sources, output(0)),
            _ => b.fold(sources, output(0)),
        }
        sum = output(0);
    }
}

pub fn tree(b: &mut Builder) {
    let tree = tree::binomial(b);
    rooted::reduce(b, &tree);
    rooted::spread(b, &tree);
}
