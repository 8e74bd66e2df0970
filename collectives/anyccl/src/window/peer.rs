//! What a rank knows of a peer's region of a window.

use std::ptr::NonNull;
use std::sync::Arc;

use anyccl_control::Import;
use anyccl_exec::PeerPiece;
use anyccl_transport::LinkError;

use super::memory::WindowMemory;
use super::signals::{SignalArray, WindowState};
use crate::Error;

/// What has become of a peer's region.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PeerState {
    Open,
    Destroyed,
    /// The peer left or failed without destroying it.
    Lost(LinkError),
}

/// The error for an access to a region that its owner has destroyed.
#[cold]
pub fn destroyed(window: u32, peer: usize) -> Error {
    Error::InvalidArgument(format!("rank {peer} has destroyed its part of window {window}"))
}

/// A rank on this host, which may be this one.
pub struct Neighbour {
    pub rank: usize,
    pub signals: SignalArray,
    /// This device's address for its window, or why there is none.
    pub window: Result<Address, String>,
    /// A rank imports nothing from itself.
    pub imports: Option<Imports>,
}

impl Neighbour {
    /// `all` must be sorted by rank.
    #[inline]
    pub fn find(all: &[Self], rank: usize) -> Option<&Self> {
        all.binary_search_by_key(&rank, |neighbour| neighbour.rank).ok().map(|index| &all[index])
    }

    pub fn state(&self) -> PeerState {
        // This is read first, so that a peer that destroys its region and exits is not called lost.
        let has_left = self.imports.as_ref().is_some_and(|imports| imports.signals.has_ended());
        match self.signals.state() {
            WindowState::Destroyed => PeerState::Destroyed,
            WindowState::Failed => PeerState::Lost(LinkError::Aborted),
            WindowState::Open if has_left => PeerState::Lost(LinkError::Closed),
            WindowState::Open => PeerState::Open,
        }
    }
}

/// What this rank holds of a neighbour's. The fields must drop in this order, because the owner may
/// free the memory once the import of its signals has ended.
pub struct Imports {
    pub memory: Option<PeerMemory>,
    pub signals: Import,
}

/// A pointer that threads may pass to each other.
#[derive(Clone, Copy, Debug)]
pub struct Address(pub *mut u8);

// SAFETY: any thread may use a device's addresses.
unsafe impl Send for Address {}
// SAFETY: as above.
unsafe impl Sync for Address {}

/// A neighbour's part, as this device reaches it.
pub enum PeerMemory {
    Device(PeerMapping),
    /// The mapping that the neighbour's registration of it has made.
    Registered(Arc<PeerPiece>),
    Host(WindowMemory),
}

impl PeerMemory {
    pub fn as_ptr(&self) -> *mut u8 {
        match self {
            Self::Device(mapping) => mapping.start.as_ptr(),
            Self::Registered(piece) => piece.address as *mut u8,
            Self::Host(memory) => memory.as_ptr(),
        }
    }

    pub fn in_host_at(&self) -> Option<*mut u8> {
        if let Self::Host(memory) = self { memory.in_host_at() } else { None }
    }
}

/// A peer's allocation, mapped into this device.
pub struct PeerMapping {
    pub device: Arc<dyn anyccl_hal::Device>,
    pub start: NonNull<u8>,
}

// SAFETY: any thread may release it.
unsafe impl Send for PeerMapping {}
// SAFETY: it is only dropped.
unsafe impl Sync for PeerMapping {}

impl Drop for PeerMapping {
    fn drop(&mut self) {
        // SAFETY: it came from this device's `import`, and the region that used it is gone.
        let _ = unsafe { self.device.release_import(self.start) };
    }
}
