//! Spanning trees, from which the rooted algorithms take their shape.

use std::ops::Range;

use super::builder::Builder;
use super::halves::bisect;

/// One rank's place in a tree.
pub struct Tree {
    /// `None` at the root.
    pub parent: Option<u32>,
    /// The ranks that each child leads, starting with the child, and perhaps going on round the ring.
    /// The most urgent comes first.
    pub children: Vec<Range<u32>>,
}

/// Every rank is a child of the root.
pub fn flat(b: &Builder) -> Tree {
    if b.rank == b.root {
        Tree { parent: None, children: b.peers_ahead().map(|peer| peer..peer + 1).collect() }
    } else {
        Tree { parent: Some(b.root), children: Vec::new() }
    }
}

/// Each rank is the parent of the next, starting from the root.
pub fn chain(b: &Builder) -> Tree {
    let next = b.ahead(1);
    let rest = next..if next <= b.root { b.root } else { b.root + b.ranks };
    Tree {
        parent: (b.rank != b.root).then(|| b.behind(1)),
        children: if rest.is_empty() { Vec::new() } else { vec![rest] },
    }
}

/// See [`Subtrees`].
pub fn binomial(b: &Builder) -> Tree {
    let Subtrees { parent, children, .. } = Subtrees::of(b.rank, b);
    Tree { parent, children }
}

/// One rank's place in a binomial tree: the leader of a range of ranks hands the half that it is
/// not in to that half's first rank. Whatever the root, each subtree is a range of ranks.
pub struct Subtrees {
    /// `None` at the root.
    pub parent: Option<u32>,
    /// The ranks that it leads.
    pub own: Range<u32>,
    /// The ranks that each child leads, starting with the child. The largest comes first.
    pub children: Vec<Range<u32>>,
}

impl Subtrees {
    pub fn of(rank: u32, b: &Builder) -> Self {
        let mut tree = Self { parent: None, own: 0..b.ranks, children: Vec::new() };
        let mut leader = b.root;
        for cut in bisect(rank, b.ranks) {
            if leader == rank {
                tree.children.push(cut.theirs);
            } else if cut.theirs.contains(&leader) {
                tree.parent = Some(leader);
                leader = cut.ours.start;
                tree.own = cut.ours;
            }
        }
        tree
    }

    /// How many ranks the root's largest child leads.
    pub fn largest(b: &Builder) -> u32 {
        Self::of(b.root, b).children[0].len() as u32
    }
}
