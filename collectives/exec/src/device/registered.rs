//! Buffers that a rank's peers have mapped, so that its kernel can send from them by reference.

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use anyccl_control::{Endpoint, Offer};
use anyccl_hal::{Device, ExportedMemory};
use anyccl_os::lock;

use super::discard;

/// One buffer. Its peers unmap it when this is dropped, so each launch that refers to it keeps it.
pub struct Registered {
    device: Arc<dyn Device>,
    /// The allocations or mappings that it lies in, in order. A peer maps each by itself.
    pieces: Vec<Range<usize>>,
    offers: Vec<Offer>,
    /// What frees the memory, if that is the library's.
    owner: Option<Arc<dyn Send + Sync>>,
}

impl Registered {
    /// Has the peers map as many of `pieces` as they can, the first under `id`.
    pub fn new(
        (endpoint, device): (&Endpoint, &Arc<dyn Device>),
        id: NonZeroU64,
        pieces: impl Iterator<Item = (Range<usize>, ExportedMemory)>,
        owner: Option<Arc<dyn Send + Sync>>,
    ) -> Self {
        let mut pieces = pieces.peekable();
        let mut offers = pieces.peek().map_or(Vec::new(), |_| endpoint.offer());
        let mapped = pieces.enumerate().map_while(|(nth, (range, memory))| {
            Offer::extend(&mut offers, nth, &memory, (nth == 0).then_some(id)).then_some(range)
        });
        Self { device: device.clone(), pieces: mapped.collect(), offers, owner }
    }

    /// The peer's address for some bytes, if it has them in one piece.
    pub fn address_for(&self, peer: u32, bytes: Range<usize>) -> Option<u64> {
        let offer = self.offers.iter().find(|offer| offer.peer == peer)?;
        let nth = self.pieces.partition_point(|piece| piece.end < bytes.end);
        let (ours, &theirs) = (self.pieces.get(nth)?.start, offer.addresses.get(nth)?);
        // A peer in this context has no mapping of its own to outlast the application's.
        let lasts = self.owner.is_some() || theirs != ours as u64;
        theirs.checked_add(bytes.start.checked_sub(ours)? as u64).filter(|_| lasts)
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        let offers = std::mem::take(&mut self.offers);
        offers.iter().for_each(Offer::withdraw);
        // The progress thread may be here, and must not wait in a free.
        if let Some(owner) = self.owner.take() {
            discard(&*self.device, move || {
                let _owned = &owner;
                offers.iter().all(Offer::has_ended)
            });
        }
    }
}

/// A buffer's start and end, and what tells it from others with the same.
pub type Key = (usize, usize, usize);

/// Those that new calls may use. They may overlap.
#[derive(Default)]
pub struct RegisteredBuffers(Mutex<BTreeMap<Key, Arc<Registered>>>);

impl RegisteredBuffers {
    pub fn insert(&self, range: Range<usize>, buffer: Registered) -> Key {
        let buffer = Arc::new(buffer);
        let key = (range.start, range.end, Arc::as_ptr(&buffer).addr());
        lock(&self.0).insert(key, buffer);
        key
    }

    pub fn remove(&self, key: &Key) -> Option<Arc<Registered>> {
        lock(&self.0).remove(key)
    }

    /// One that holds all of `range`.
    pub fn around(&self, range: Range<usize>) -> Option<Arc<Registered>> {
        let all = lock(&self.0);
        let mut before = all.range(..=(range.start, usize::MAX, usize::MAX));
        before.rfind(|((_, end, _), _)| range.end <= *end).map(|(_, buffer)| buffer.clone())
    }
}
