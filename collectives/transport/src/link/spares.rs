//! Rooms for payloads that belong to neither ring, and change hands with the message in them.
//!
//! A slot's lines lie in its reader's cache, so its writer must first take them back. A spare room is
//! next written by whoever read it last. Where messages flow one way, all spares end up with the
//! reader, and the writer is left with its slots.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::ring::Segment;

/// Enough for both halves of an all-reduce each way, or for the pieces of broadcasts that take turns.
pub const SPARES: usize = 4;

/// Which of a link's spare rooms this rank holds. Its receiver only fills empty entries, and its
/// sender only empties full ones, so the two may be on different threads.
#[derive(Debug)]
pub struct Spares {
    segment: Arc<Segment>,
    /// For each room, how recently it was read. 0 if it is not held.
    recency: [AtomicU64; SPARES],
}

impl Spares {
    /// The two ranks differ in `created`, and start with half of the rooms each.
    pub fn half_of(segment: Arc<Segment>, created: bool) -> Self {
        let is_held = |room| (room < SPARES / 2) == created;
        Self { segment, recency: std::array::from_fn(|room| AtomicU64::new(is_held(room).into())) }
    }

    /// Where a room's payload lies.
    #[inline]
    pub fn place(&self, room: usize) -> *mut u8 {
        self.segment.spare(room)
    }

    /// The room that is likeliest to be in this core's cache. It is held until the sender gives it away.
    #[inline]
    pub fn warmest(&self) -> Option<usize> {
        let recency = |room: &usize| self.recency[*room].load(Ordering::Acquire);
        (0..SPARES).max_by_key(recency).filter(|room| recency(room) != 0)
    }

    /// The sender is about to publish a message in it.
    #[inline]
    pub fn give_away(&self, room: usize) {
        self.recency[room].store(0, Ordering::Relaxed);
    }

    /// The receiver has read the message in it.
    #[inline]
    pub fn keep(&self, room: usize) {
        let latest = self.recency.iter().fold(0, |most, it| most.max(it.load(Ordering::Relaxed)));
        self.recency[room].store(latest + 1, Ordering::Release);
    }
}
