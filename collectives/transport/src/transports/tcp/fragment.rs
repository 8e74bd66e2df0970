//! What a stripe carries: a slot's [`Header`], then a part of its payload unless that is inline.
//!
//! Fragments are sent and taken in order. The one that follows a fragment of a large message may come
//! on any stripe. Any other follows on the same stripe, so a reader of small messages polls one socket.

use std::ops::Range;

use crate::ring::{Header, INLINE_BYTES};

pub const HEADER_BYTES: usize = size_of::<Header>();
/// A longer message is large.
pub const SMALL_BYTES: usize = 16 << 10;
/// The most payload in a fragment.
pub const FRAGMENT_BYTES: usize = 128 << 10;

/// The header for this `part` of a payload that is not inline. Its inline bytes say how much of the
/// payload comes before the part, and how much after.
pub fn header_of_part(header: Header, part: &Range<usize>) -> Header {
    let [before, after] = [part.start, header.len as usize - part.end].map(|it| it as u32);
    Header { inline: bytemuck::cast([before, after, 0, 0, 0, 0, 0, 0]), ..header }
}

/// The header for a payload that is inline, without what its slot held before.
pub fn header_of_inline(mut header: Header) -> Header {
    header.inline[header.len as usize..].fill(0);
    header
}

/// The part of the payload that follows a header, or `None` if it names no part.
pub fn part_of(header: &Header) -> Option<Range<usize>> {
    if header.len as usize <= INLINE_BYTES {
        return Some(0..0);
    }
    let [before, after, ..] = bytemuck::cast::<_, [u32; 8]>(header.inline);
    Some(before as usize..header.len.checked_sub(after)? as usize).filter(|it| !it.is_empty())
}
