//! The words of a ring that are read on every message and almost never written.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

#[repr(C)]
pub struct Flags {
    pub reader_asleep: AtomicU32,
    pub writer_asleep: AtomicU32,
    /// The abort word: not zero once either end has failed.
    pub aborted: AtomicU32,
    /// Not zero once payloads that have not been read may be overwritten.
    pub poisoned: AtomicU32,
    /// The same, but only for zero-copy payloads.
    pub revoked: AtomicU32,
    /// Not zero once either end has closed a link that has no socket of its own to say so.
    pub closed: AtomicU32,
    pub cma: CmaFlags,
    /// Below a 1, the stamp that a CPU waits for on a link between devices, or else 0.
    pub wanted: AtomicU64,
    /// Not zero once one end has dropped a compact segment.
    pub unmapped: AtomicU32,
}

/// What the two ends tell each other about cross-memory attach.
#[repr(C)]
pub struct CmaFlags {
    /// A random word of the sender's, and where the sender has it.
    pub cookie: AtomicU64,
    pub cookie_address: AtomicU64,
    /// Not zero while the receiver takes addresses.
    pub is_enabled: AtomicU32,
    /// Not zero if it could not read its next message, and has declined it.
    is_declined: AtomicU32,
}

impl CmaFlags {
    pub fn is_enabled(&self) -> bool {
        self.is_enabled.load(Ordering::Relaxed) != 0
    }

    /// The receiver is done with the slot, and wants no more addresses.
    pub fn decline(&self) {
        self.is_enabled.store(0, Ordering::Relaxed);
        self.is_declined.store(1, Ordering::Release);
    }

    pub fn is_declined(&self) -> bool {
        self.is_declined.load(Ordering::Relaxed) != 0
    }

    /// Whether the slot is now the sender's to fill.
    pub fn take_declined(&self) -> bool {
        // The load keeps the line shared.
        self.is_declined() && self.is_declined.swap(0, Ordering::Acquire) != 0
    }
}
