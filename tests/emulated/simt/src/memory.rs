//! Global memory: what the caller provides, and what a launch has seen of it.

use std::collections::BTreeMap;

/// Where the bytes of a [`Region`] are deemed to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// In the memory of the kernel's own device.
    Device,
    /// In that of this other device.
    Peer(usize),
    /// In the host's.
    Host,
}

/// An allocation that a kernel may access.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    /// The device's address for its first byte.
    pub start: u64,
    /// Its size in bytes.
    pub len: u64,
    /// The interpreter's pointer to its first byte.
    pub host: *mut u8,
    /// A number for its first byte that is the same in every mapping of those bytes.
    pub identity: u128,
    /// Which total of [`Traffic`] its accesses count towards.
    pub place: Place,
}

// SAFETY: it only holds the pointer, for which its `Memory` vouches.
unsafe impl Send for Region {}

impl Region {
    pub(crate) fn holds(&self, address: u64, bytes: u64) -> bool {
        let offset = address.checked_sub(self.start);
        offset.and_then(|offset| self.len.checked_sub(offset)).is_some_and(|room| room >= bytes)
    }
}

/// The address space of a device.
///
/// # Safety
///
/// A region's `host` must allow the access that it was resolved for, on `len` bytes, until
/// the launch ends. For atomic and volatile accesses it must be aligned
/// as `start` is.
pub unsafe trait Memory {
    /// The region that holds `address`, if a kernel may read it, or with `write` write it. The
    /// answer is kept for the rest of the launch.
    fn resolve(&self, address: u64, write: bool) -> Option<Region>;

    /// The count of cycles that a kernel reads. By default time stands still.
    fn clock(&self) -> u64 {
        0
    }
}

/// What a launch read or wrote.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// Bytes in the memory of any device.
    pub device_bytes: u64,
    /// Bytes in [`Place::Host`].
    pub host_bytes: u64,
    /// Loads from there, strong ones too. Those that a warp or a wave makes together from one line count as one.
    pub host_loads: u64,
    /// For each [`Place::Peer`], the bytes of plain loads from it, and those of all stores to it.
    pub peers: BTreeMap<usize, [u64; 2]>,
}

/// What one launch has seen of a [`Memory`].
#[derive(Default)]
pub struct Bus {
    /// The regions resolved for reading, and those for writing.
    known: [Vec<Region>; 2],
    pub traffic: Traffic,
    /// The thread and the address of the last load from host memory.
    last_host_load: (usize, u64),
    /// A strong store counts only if it changes its word.
    pub has_written: bool,
}

impl Bus {
    pub fn region(
        &mut self,
        memory: &dyn Memory,
        address: u64,
        bytes: u64,
        write: bool,
    ) -> Option<Region> {
        let known = &mut self.known[usize::from(write)];
        known.iter().find(|region| region.holds(address, bytes)).copied().or_else(|| {
            let region = memory.resolve(address, write).filter(|it| it.holds(address, bytes));
            known.extend(region);
            region
        })
    }

    /// `loads` has a thread and an address for each, in the order of the threads.
    pub fn count_loads(
        &mut self,
        place: Place,
        warp: usize,
        loads: impl Iterator<Item = (usize, u64)>,
    ) {
        const LINE: u64 = 128;
        if place != Place::Host {
            return;
        }
        for (thread, address) in loads {
            let (last, at) = std::mem::replace(&mut self.last_host_load, (thread, address));
            let is_merged =
                thread > last && (thread / warp, address / LINE) == (last / warp, at / LINE);
            self.traffic.host_loads += u64::from(!is_merged);
        }
    }

    pub fn count(&mut self, place: Place, bytes: u64, write: bool, is_strong: bool) {
        match place {
            _ if is_strong => {}
            Place::Device | Place::Peer(_) => self.traffic.device_bytes += bytes,
            Place::Host => self.traffic.host_bytes += bytes,
        }
        // How often a word is polled is a matter of luck.
        if let (Place::Peer(peer), true) = (place, write || !is_strong) {
            self.traffic.peers.entry(peer).or_default()[usize::from(write)] += bytes;
        }
    }
}
