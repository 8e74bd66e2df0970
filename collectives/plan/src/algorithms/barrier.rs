//! Barriers, whose messages are empty.

use super::builder::Builder;
use super::tree;

/// Every rank tells every other.
pub fn direct(b: &mut Builder) {
    b.signal([], b.peers_ahead());
    b.signal(b.peers_behind(), []);
}

/// Each round doubles the number of ranks behind that a rank has heard from.
pub fn dissemination(b: &mut Builder) {
    let mut awaited = None;
    for distance in b.doubling_distances() {
        b.signal(awaited, [b.ahead(distance)]);
        awaited = Some(b.behind(distance));
    }
    b.signal(awaited, []);
}

/// Arrivals go up to the root, and the release comes down.
pub fn tree(b: &mut Builder) {
    let tree::Tree { parent, children } = tree::binomial(b);
    let children = children.iter().map(|subtree| subtree.start);
    match parent {
        None => b.signal(children.clone(), children),
        Some(parent) => {
            b.signal(children.clone(), [parent]);
            b.signal([parent], children);
        }
    }
}
