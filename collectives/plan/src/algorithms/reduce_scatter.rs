//! Reduce-scatter, alone or as the first phase of an all-reduce.

use std::ops::Range;

use super::builder::{Builder, Place, input, inputs, link, output, outputs, scratch};
use super::halves::bisect;

/// What the output has room for.
#[derive(Clone, Copy)]
pub enum Target {
    /// Only this rank's part.
    OwnPart,
    /// Every part, as in an all-reduce.
    AllParts,
}

impl Target {
    pub fn result(self, b: &Builder) -> Place {
        match self {
            Self::OwnPart => output(0),
            Self::AllParts => output(b.rank),
        }
    }
}

/// Each part goes straight to its owner, which folds them all at once.
pub fn direct(b: &mut Builder, target: Target) {
    for peer in b.peers_ahead() {
        b.send(input(peer), [peer]);
    }
    let rank = b.rank;
    let sources = (0..b.ranks).map(|r| if r == rank { input(rank) } else { link(r) });
    b.final_fold(sources, target.result(b));
}

/// Each part starts one rank past its owner and goes round, gaining a contribution at every hop.
pub fn ring(b: &mut Builder, target: Target) {
    let (previous, next) = (b.behind(1), b.ahead(1));
    b.send(input(previous), [next]);
    let sources = |b: &Builder, part| {
        let passed = part + 1..if part < b.rank { b.rank } else { b.rank + b.ranks };
        [link(previous).summing(b.weight(passed)), b.own(part)]
    };
    for part in b.peers_behind().skip(1) {
        b.fold(sources(b, part), link(next));
    }
    b.final_fold(sources(b, b.rank), target.result(b));
}

/// In round k, each rank sends to the one k ahead and adds in what the one k behind sends.
pub fn pairwise(b: &mut Builder) {
    let mut sum = input(b.rank);
    for distance in 1..b.ranks {
        let (to, from) = (b.ahead(distance), b.behind(distance));
        b.send(input(to), [to]);
        if distance + 1 < b.ranks {
            b.fold([sum, link(from)], output(0));
        } else {
            b.final_fold([sum, link(from)], output(0));
        }
        sum = output(0).summing(distance + 1);
    }
}

/// In each round, a rank gives away the other half's parts and adds in those of its own half.
pub fn halving(b: &mut Builder, target: Target) {
    b.widest = b.ranks.div_ceil(2);
    let cuts = bisect(b.rank, b.ranks);
    let first_kept = cuts[0].ours.start;
    let sums = |parts: Range<u32>| match target {
        Target::AllParts => outputs(parts),
        Target::OwnPart => {
            scratch(parts.start - first_kept..parts.end - first_kept).sized_like(inputs(parts))
        }
    };
    let mut has_folded = false;
    // How many inputs each rank has summed so far.
    let mut weights: Vec<_> = (0..b.ranks).map(|rank| b.weight(rank..rank + 1)).collect();
    for cut in &cuts {
        let held = |parts| if has_folded { sums(parts) } else { inputs(parts) };
        b.send(held(cut.theirs.clone()), [cut.partner]);
        let own = held(cut.ours.clone()).summing(weights[b.rank as usize]);
        let received =
            cut.dependants.clone().map(|peer| link(peer).summing(weights[peer as usize]));
        let sources = [own].into_iter().chain(received);
        if cut.ours.len() == 1 {
            b.final_fold(sources, target.result(b));
        } else if !cut.dependants.is_empty() {
            b.fold(sources, sums(cut.ours.clone()));
            has_folded = true;
        }
        for (opposite, peer) in (cut.ours.start..).zip(cut.theirs.clone()) {
            weights[opposite.min(cut.ours.end - 1) as usize] += weights[peer as usize];
        }
    }
}
