//! A buffer in host or device memory, which can be filled with values and compared with them.

use std::alloc::{self, Layout};
use std::ptr::{self, NonNull};

use anyccl::Stream;

use super::Memory;
use super::operation::Segment;
use super::values::{PERIOD, Values};
use crate::failure::{Failure, Result};
use crate::output;

const PAGE_BYTES: usize = 4096;
/// The elements that cross to or from a device in one copy: enough to hide the wait for each.
const CHUNK: usize = 256 * PERIOD;

pub struct Buffer<'a> {
    storage: Storage<'a>,
    bytes: usize,
}

enum Storage<'a> {
    Host(NonNull<u8>, Layout),
    Device(anyccl::Memory, &'a Stream),
}

impl<'a> Buffer<'a> {
    /// Device memory is allocated on the stream's device, and filled and read on the stream.
    pub fn new(stream: &'a Stream, memory: Memory, bytes: usize) -> Result<Self> {
        let storage = match memory {
            Memory::Device => Storage::Device(stream.device().allocate(bytes)?, stream),
            Memory::Host => allocate_host(bytes).ok_or_else(|| {
                let size = output::bytes(bytes as u128);
                Failure::bad_input(format!("out of memory: cannot allocate {size}"))
            })?,
        };
        Ok(Self { storage, bytes })
    }

    pub fn as_ptr(&self) -> *mut u8 {
        match &self.storage {
            Storage::Host(start, _) => start.as_ptr(),
            Storage::Device(memory, _) => memory.as_ptr(),
        }
    }

    /// Writes the segment's values, `origin` elements into the buffer.
    pub fn fill(&self, origin: usize, segment: &Segment, values: &Values) -> Result<()> {
        self.repeat(origin, segment, values, &first_chunk(segment, values))
    }

    /// Writes the complement of the segment's values, so that any element left as it is is wrong.
    pub fn poison(&self, origin: usize, segment: &Segment, values: &Values) -> Result<()> {
        let poison: Vec<_> = first_chunk(segment, values).iter().map(|byte| !byte).collect();
        self.repeat(origin, segment, values, &poison)
    }

    /// Counts the elements whose bits are not those of the segment's values.
    pub fn count_wrong(&self, origin: usize, segment: &Segment, values: &Values) -> Result<u64> {
        self.count_beyond(origin, segment, values, 0.0)
    }

    /// The same, leaving out those within a [tolerance](Values::tolerance).
    pub fn count_beyond(
        &self,
        origin: usize,
        segment: &Segment,
        values: &Values,
        tolerance: f64,
    ) -> Result<u64> {
        let size = values.data_type.size();
        let expected = first_chunk(segment, values);
        let mut found = vec![0; expected.len()];
        let mut wrong = 0;
        for (start, bytes) in self.chunks(origin, segment, size) {
            let (found, expected) = (&mut found[..bytes], &expected[..bytes]);
            // SAFETY: `chunks` stays within the buffer.
            unsafe { self.copy(found.as_mut_ptr(), start, bytes) }?;
            if found != expected {
                let pairs = found.chunks(size).zip(expected.chunks(size));
                wrong += pairs
                    .filter(|(one, other)| !values.are_alike(one, other, tolerance))
                    .count() as u64;
            }
        }
        Ok(wrong)
    }

    fn repeat(
        &self,
        origin: usize,
        segment: &Segment,
        values: &Values,
        chunk: &[u8],
    ) -> Result<()> {
        for (start, bytes) in self.chunks(origin, segment, values.data_type.size()) {
            // SAFETY: `chunks` stays within the buffer.
            unsafe { self.copy(start, chunk[..bytes].as_ptr(), bytes) }?;
        }
        Ok(())
    }

    /// The address and bytes of each chunk of a segment whose elements have `size` bytes.
    fn chunks(
        &self,
        origin: usize,
        segment: &Segment,
        size: usize,
    ) -> impl Iterator<Item = (*mut u8, usize)> {
        let start = (origin + segment.start) * size;
        let end = start + segment.count * size;
        assert!(end <= self.bytes, "the buffer was allocated for the largest case");
        (start..end)
            .step_by(CHUNK * size)
            .map(move |at| (self.as_ptr().wrapping_add(at), (end - at).min(CHUNK * size)))
    }

    /// # Safety
    ///
    /// One range is within the buffer, which no call is using, and the other is valid host memory.
    unsafe fn copy(&self, destination: *mut u8, source: *const u8, bytes: usize) -> Result<()> {
        match &self.storage {
            // SAFETY: the caller's promise.
            Storage::Host(..) => unsafe { ptr::copy_nonoverlapping(source, destination, bytes) },
            Storage::Device(_, stream) => {
                // SAFETY: the caller's promise, and the copy has run before this returns.
                unsafe { stream.copy(destination, source, bytes) }?;
                stream.synchronize()?;
            }
        }
        Ok(())
    }
}

impl Drop for Buffer<'_> {
    fn drop(&mut self) {
        if let Storage::Host(start, layout) = self.storage {
            // SAFETY: it was allocated with this layout, and this is its last use.
            unsafe { alloc::dealloc(start.as_ptr(), layout) };
        }
    }
}

/// Refuses `buffers` buffers that main memory cannot hold, and names the flag to lower. The kernel
/// grants more memory than it has, and kills a process only when that is touched.
pub fn check_main_memory(buffers: usize, bytes: usize, flag: &str) -> Result<()> {
    let system = rustix::system::sysinfo();
    let present = u128::from(system.totalram) * u128::from(system.mem_unit);
    let needed = buffers as u128 * bytes as u128;
    if needed <= present {
        return Ok(());
    }
    Err(Failure::bad_input(format!(
        "{buffers} buffers of {} need {} of memory, but this host has {}; lower {flag}",
        output::bytes(bytes as u128),
        output::bytes(needed),
        output::bytes(present)
    )))
}

fn allocate_host(bytes: usize) -> Option<Storage<'static>> {
    let layout = Layout::from_size_align(bytes.max(1), PAGE_BYTES).ok()?;
    // SAFETY: the size is not zero.
    Some(Storage::Host(NonNull::new(unsafe { alloc::alloc(layout) })?, layout))
}

fn first_chunk(segment: &Segment, values: &Values) -> Vec<u8> {
    values.generate(segment.series, segment.count.min(CHUNK))
}

#[cfg(test)]
mod tests {
    use anyccl::{Config, DataType, Device, Keyword};

    use super::super::values::{Op, Origin, Series};
    use super::*;

    const COUNT: usize = CHUNK + 5;

    fn segment(origin: Origin, start: usize, count: usize) -> Segment {
        Segment { start, count, series: Series { origin, part: 0 } }
    }

    fn stream() -> Stream {
        Stream::new(&Device::open(&Config::new().backend("host")).unwrap()).unwrap()
    }

    fn buffer(stream: &Stream, memory: Memory) -> Buffer<'_> {
        Buffer::new(stream, memory, 8 * (COUNT + 1)).unwrap()
    }

    #[test]
    fn exactly_the_elements_that_were_not_written_are_wrong() {
        let values = Values { data_type: DataType::F32, op: Some(Op::Sum), ranks: 3 };
        let whole = segment(Origin::Reduced, 0, COUNT);
        let stream = stream();
        for buffer in [Memory::Host, Memory::Device].map(|memory| buffer(&stream, memory)) {
            buffer.poison(1, &whole, &values).unwrap();
            assert_eq!(buffer.count_wrong(1, &whole, &values), Ok(COUNT as u64));
            buffer.fill(1, &segment(Origin::Reduced, 0, COUNT - 2), &values).unwrap();
            assert_eq!(buffer.count_wrong(1, &whole, &values), Ok(2));
            buffer.fill(1, &whole, &values).unwrap();
            assert_eq!(buffer.count_wrong(1, &whole, &values), Ok(0));
        }
    }

    #[test]
    fn an_unreduced_or_misplaced_result_is_wrong_for_every_type_and_operator() {
        let stream = stream();
        let buffer = buffer(&stream, Memory::Host);
        let result = segment(Origin::Reduced, 0, 256);
        for &data_type in DataType::ALL {
            for &op in Op::ALL.iter().filter(|op| op.supports(data_type)) {
                let values = Values { data_type, op: Some(op), ranks: 3 };
                for mistake in [segment(Origin::Rank(0), 0, 256), segment(Origin::Reduced, 1, 255)]
                {
                    buffer.fill(0, &result, &values).unwrap();
                    buffer.fill(0, &mistake, &values).unwrap();
                    let wrong = buffer.count_wrong(0, &result, &values).unwrap();
                    assert!(wrong > 100, "{wrong} wrong for {op} of {data_type}");
                }
            }
        }
    }
}
