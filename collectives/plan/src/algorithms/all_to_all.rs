//! All-to-all. In place, the part from a peer overwrites the part for it, which must go first.

use std::ops::Range;

use super::builder::{Builder, input, inputs, output, scratch};

/// Sends every part, then receives every part.
pub fn direct(b: &mut Builder) {
    for peer in b.peers_ahead() {
        b.send(input(peer), [peer]);
    }
    b.copy(input(b.rank), output(b.rank));
    for peer in b.peers_behind() {
        b.recv(peer, output(peer));
    }
}

/// Sends in one lane and receives in another, so that a late peer does not hold up the sends.
pub fn direct_uneven(b: &mut Builder) {
    let mut sends = Vec::new();
    for peer in partners(b) {
        if peer != b.rank {
            b.send(input(peer), [peer]);
            sends.push((peer, b.last_step()));
        }
    }
    b.next_lane();
    b.copy(input(b.rank), output(b.rank));
    for (peer, send) in sends {
        b.recv(peer, output(peer));
        b.only_after(send);
    }
}

/// Swaps parts with one partner at a time.
pub fn pairwise(b: &mut Builder) {
    for partner in partners(b) {
        if partner == b.rank {
            b.copy(input(partner), output(partner));
        } else {
            b.send(input(partner), [partner]);
            b.recv(partner, output(partner));
        }
    }
}

/// Every rank once. In round k the two ranks that add up to k, modulo the ranks, meet each other.
fn partners(b: &Builder) -> impl Iterator<Item = u32> + use<> {
    let (rank, ranks) = (b.rank, b.ranks);
    (0..ranks).map(move |round| (round + ranks - rank) % ranks)
}

/// A part that has to travel `d` ranks ahead makes one hop for each bit of `d`. Between hops it
/// waits in slot `d` of the rank that it has reached.
pub fn bruck(b: &mut Builder) {
    let ranks = b.ranks;
    b.widest = ranks / 2;
    let mut distance = 1;
    while distance < ranks {
        let first = b.ahead(distance);
        let count = b.widest.min(ranks - distance).min(ranks - first);
        b.copy(inputs(first..first + count), scratch(slots(distance..distance + count)));
        distance += count;
    }
    for bit in b.doubling_distances() {
        let starts = (bit..ranks).step_by(2 * bit as usize);
        let runs: Vec<_> = starts.map(|start| slots(start..ranks.min(start + bit))).collect();
        shift(b, &runs, bit);
    }
    b.copy(input(b.rank), output(b.rank));
    for distance in 1..ranks {
        b.copy(scratch(slots(distance..distance + 1)), output(b.behind(distance)));
    }
}

/// The scratch chunks for parts that travel these distances. A rank's own part needs none.
fn slots(distances: Range<u32>) -> Range<u32> {
    distances.start - 1..distances.end - 1
}

/// Moves the scratch chunks in `runs` to the same place `distance` ranks ahead, in one message.
fn shift(b: &mut Builder, runs: &[Range<u32>], distance: u32) {
    let (to, from) = (b.ahead(distance), b.behind(distance));
    if let [run] = runs {
        b.send(scratch(run.clone()), [to]);
        return b.recv(from, scratch(run.clone()));
    }
    let after_slots = slots(1..b.ranks).end;
    let mut message = after_slots..after_slots;
    let mut packed = Vec::new();
    for run in runs {
        let start = message.end;
        message.end += run.len() as u32;
        packed.push((scratch(run.clone()), scratch(start..message.end)));
    }
    for &(slots, in_message) in &packed {
        b.copy(slots, in_message);
    }
    b.send(scratch(message.clone()), [to]);
    b.recv(from, scratch(message));
    for &(slots, in_message) in &packed {
        b.copy(in_message, slots);
    }
}
