//! The device memory that a group's checks have found, so that the driver is asked once for a buffer.

use std::ops::Range;

use anyccl_hal::Device;
use smallvec::SmallVec;

/// It is good for one group, whose buffers stay valid until its calls have ended.
#[derive(Debug, Default)]
pub struct KnownMemory {
    /// Sorted: the device with the start of a range, and then its end.
    ranges: SmallVec<[((usize, usize), usize); 2]>,
}

fn key(device: &dyn Device, start: usize) -> (usize, usize) {
    (std::ptr::from_ref(device).addr(), start)
}

impl KnownMemory {
    #[inline]
    pub fn clear(&mut self) {
        self.ranges.clear();
    }

    fn place(&self, key: (usize, usize)) -> usize {
        self.ranges.partition_point(|&(known, _)| known <= key)
    }

    pub(super) fn covers(&self, device: &dyn Device, range: &Range<usize>) -> bool {
        let key = key(device, range.start);
        let nearest = self.ranges[..self.place(key)].last();
        nearest.is_some_and(|&((device, _), end)| device == key.0 && range.end <= end)
    }

    pub(super) fn add(&mut self, device: &dyn Device, range: Range<usize>) {
        let key = key(device, range.start);
        self.ranges.insert(self.place(key), (key, range.end));
    }
}
