//! Broadcast, reduce, gather and scatter.

use std::ops::Range;

use super::builder::{Builder, Place, input, inputs, link, output, outputs, scratch};
use super::tree::{Subtrees, Tree};

pub fn broadcast(b: &mut Builder, tree: &Tree) {
    if tree.parent.is_none() {
        b.copy(input(0), output(0));
    }
    spread(b, tree);
}

/// Copies the root's output to every other rank's.
pub fn spread(b: &mut Builder, tree: &Tree) {
    if let Some(parent) = tree.parent {
        b.recv(parent, output(0));
    }
    b.send(output(0), tree.children.iter().map(|subtree| subtree.start));
}

/// Each rank folds its input with its children's sums, in rank order, and passes the sum up.
pub fn reduce(b: &mut Builder, tree: &Tree) {
    let received =
        |ranks: &Range<u32>| (ranks.start, link(ranks.start).summing(b.weight(ranks.clone())));
    let mut sources: Vec<_> =
        tree.children.iter().map(received).chain([(b.rank, b.own(0))]).collect();
    sources.sort_unstable_by_key(|&(rank, _)| rank);
    let sources = sources.into_iter().map(|(_, source)| source);
    match tree.parent {
        None => b.final_fold(sources, output(0)),
        Some(parent) if tree.children.is_empty() => b.send(input(0), [parent]),
        Some(parent) => b.fold(sources, link(parent)),
    }
}

pub fn gather_direct(b: &mut Builder) {
    if b.rank != b.root {
        return b.send(input(0), [b.root]);
    }
    b.copy(input(0), output(b.rank));
    for peer in b.peers_ahead() {
        b.recv(peer, output(peer));
    }
}

pub fn scatter_direct(b: &mut Builder) {
    if b.rank != b.root {
        return b.recv(b.root, output(0));
    }
    for peer in b.peers_ahead() {
        b.send(input(peer), [peer]);
    }
    b.copy(input(b.rank), output(0));
}

/// Each rank collects its subtree's parts, and passes them up in one message.
pub fn gather_tree(b: &mut Builder) {
    b.widest = Subtrees::largest(b);
    let tree = Subtrees::of(b.rank, b);
    if let (Some(parent), []) = (tree.parent, &tree.children[..]) {
        return b.send(input(0), [parent]);
    }
    let held = |parts| holding(&tree, parts, outputs);
    b.copy(input(0), held(b.rank..b.rank + 1));
    // The smallest subtree is ready first.
    for subtree in tree.children.iter().rev() {
        b.recv(subtree.start, held(subtree.clone()));
    }
    b.send(held(tree.own.clone()), tree.parent);
}

/// Each rank receives its subtree's parts in one message, and deals them to its children.
pub fn scatter_tree(b: &mut Builder) {
    b.widest = Subtrees::largest(b);
    let tree = Subtrees::of(b.rank, b);
    let held = |parts| holding(&tree, parts, inputs);
    match tree.parent {
        Some(parent) if tree.children.is_empty() => return b.recv(parent, output(0)),
        Some(parent) => b.recv(parent, held(tree.own.clone())),
        None => {}
    }
    for subtree in &tree.children {
        b.send(held(subtree.clone()), [subtree.start]);
    }
    b.copy(held(b.rank..b.rank + 1), output(0));
}

/// Where a rank keeps `parts` of its subtree. Only the root has a buffer for them.
fn holding(tree: &Subtrees, parts: Range<u32>, at_root: fn(Range<u32>) -> Place) -> Place {
    match tree.parent {
        None => at_root(parts),
        Some(_) => scratch(parts.start - tree.own.start..parts.end - tree.own.start),
    }
}
