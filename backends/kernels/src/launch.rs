//! A reduction as a kernel's arguments and grid. `source/arguments.h` is the other side.

use std::num::NonZeroU32;

use anyccl_hal::{DataType, Finish, QuantizedCopy, Reduction};

/// How many sources, and how many destinations, have an argument of their own.
pub const DIRECT_BUFFERS: usize = 8;
/// How many arguments are pointers to global memory. They come first.
pub const POINTER_ARGUMENTS: usize = 2 * DIRECT_BUFFERS + 1;
/// How many arguments every kernel has. Each is 8 bytes.
pub const ARGUMENTS: usize = POINTER_ARGUMENTS + 8;
/// The threads in a block, or the work items in a group.
pub const GROUP_SIZE: u32 = 256;

pub(crate) const VECTOR_BYTES: usize = 16;

/// The addresses that do not fit in the arguments, in the order that a kernel reads them. There
/// are none with at most [`DIRECT_BUFFERS`] sources and as many destinations.
///
/// The backend puts them in memory that the device can read, and leaves them there until the kernel
/// ends. Level Zero must also be told that the kernel accesses memory indirectly.
pub fn table_entries(sources: &[*const u8], destinations: &[*mut u8]) -> impl Iterator<Item = u64> {
    let sources = sources.iter().skip(DIRECT_BUFFERS).map(|&source| source as u64);
    sources.chain(destinations.iter().skip(DIRECT_BUFFERS).map(|&destination| destination as u64))
}

/// One launch of the [`entry`](crate::entry) for a reduction's type. It is one-dimensional, and
/// needs no shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Launch {
    /// The kernel's arguments, in order. Only the table's may be a null pointer.
    pub arguments: [u64; ARGUMENTS],
    /// How many groups of [`GROUP_SIZE`] to start: at least one.
    pub groups: u32,
}

impl Launch {
    /// Describes a call of [`Device::reduce`](anyccl_hal::Device::reduce), whose conditions apply.
    ///
    /// Addresses are those that the device uses. `table` points to the [`table_entries`], and may
    /// be null if there are none. The kernels stride over the data, so any `max_groups` is correct.
    ///
    /// # Panics
    ///
    /// If there is no source or no destination, or `table` is needed and null.
    pub fn new(
        reduction: &Reduction,
        sources: &[*const u8],
        destinations: &[*mut u8],
        count: usize,
        table: *const u64,
        max_groups: NonZeroU32,
    ) -> Self {
        let addresses =
            sources.iter().map(|it| it.addr()).chain(destinations.iter().map(|it| it.addr()));
        let Split { head, vectors, items } =
            Split::new(addresses, count, reduction.data_type.size());
        let (finish, operand) = finish_code(reduction.finish);
        let operator = reduction.operator as u64;
        let numbers = [count as u64, head as u64, vectors as u64, operator, finish, operand];
        Self::of(sources, destinations, table, numbers, items.min(max_threads(max_groups)))
    }

    /// The same for [`Device::quantize`](anyccl_hal::Device::quantize) and the
    /// [`QUANTIZE_ENTRY`](crate::QUANTIZE_ENTRY). `source/quantize.h` is the other side.
    ///
    /// # Panics
    ///
    /// As [`new`](Self::new) does.
    pub fn quantize(
        &QuantizedCopy { quantization, is_source_plain, plain_destinations }: &QuantizedCopy,
        source: *const u8,
        destinations: &[*mut u8],
        count: usize,
        table: *const u64,
        max_groups: NonZeroU32,
    ) -> Self {
        const PER_THREAD: usize = 8;
        let plain = destinations[..plain_destinations].iter().map(|it| it.addr());
        let mut plain = plain.chain(is_source_plain.then_some(source.addr()));
        let is_aligned = plain.all(|address| address.is_multiple_of(VECTOR_BYTES));
        let data_type = match quantization.data_type() {
            DataType::F32 => 0,
            DataType::F16 => 1,
            _ => 2,
        };
        let pair = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
        let numbers = [
            count as u64,
            plain_destinations as u64,
            if is_aligned { (count / PER_THREAD) as u64 } else { 0 },
            is_source_plain.into(),
            pair(data_type, quantization.mantissa_bits()),
            pair(quantization.most_steps().to_bits(), quantization.largest().to_bits()),
        ];
        let threads = count.div_ceil(PER_THREAD).min(max_threads(max_groups));
        Self::of(&[source], destinations, table, numbers, threads)
    }

    /// `numbers` are the arguments that follow the counts of the buffers.
    fn of(
        sources: &[*const u8],
        destinations: &[*mut u8],
        table: *const u64,
        numbers: [u64; 6],
        threads: usize,
    ) -> Self {
        assert!(
            !table.is_null() || sources.len().max(destinations.len()) <= DIRECT_BUFFERS,
            "more than {DIRECT_BUFFERS} sources or destinations need a table"
        );
        let mut arguments = [0; ARGUMENTS];
        // Spare arguments repeat the first, so that a driver that checks pointers accepts them.
        for index in 0..DIRECT_BUFFERS {
            arguments[index] = *sources.get(index).unwrap_or(&sources[0]) as u64;
            arguments[DIRECT_BUFFERS + index] =
                *destinations.get(index).unwrap_or(&destinations[0]) as u64;
        }
        let (counts, rest) = arguments[2 * DIRECT_BUFFERS..].split_at_mut(3);
        counts.copy_from_slice(&[table as u64, sources.len() as u64, destinations.len() as u64]);
        rest.copy_from_slice(&numbers);
        Self { arguments, groups: threads.div_ceil(GROUP_SIZE as usize).max(1) as u32 }
    }

    /// The arguments with null for each spare source and destination, which no kernel follows.
    pub fn sparse_arguments(&self) -> [u64; ARGUMENTS] {
        let mut arguments = self.arguments;
        let (buffers, counts) = arguments.split_at_mut(POINTER_ARGUMENTS);
        for (side, &used) in buffers.chunks_exact_mut(DIRECT_BUFFERS).zip(&*counts) {
            side.iter_mut().skip(used as usize).for_each(|spare| *spare = 0);
        }
        arguments
    }
}

fn max_threads(max_groups: NonZeroU32) -> usize {
    max_groups.get() as usize * GROUP_SIZE as usize
}

/// How a fold's elements divide into single ones and aligned vectors.
pub(crate) struct Split {
    pub head: usize,
    pub vectors: usize,
    /// How many threads would each have one vector or one element to do.
    pub items: usize,
}

impl Split {
    pub fn new(addresses: impl Iterator<Item = usize>, count: usize, element: usize) -> Self {
        let mut offsets = addresses.map(|address| address % VECTOR_BYTES);
        let (offset, lanes) = (offsets.next().unwrap_or(0), VECTOR_BYTES / element);
        let head = match offsets.all(|other| other == offset) {
            true => count.min((VECTOR_BYTES - offset) % VECTOR_BYTES / element),
            false => count,
        };
        let vectors = (count - head) / lanes;
        Self { head, vectors, items: vectors.max(count - vectors * lanes) }
    }
}

/// The code and its operand.
pub(crate) fn finish_code(finish: Finish) -> (u64, u64) {
    match finish {
        Finish::Keep => (0, 0),
        Finish::Divide(divisor) => (1, divisor.get().into()),
        Finish::Multiply(factor) => (2, factor.0),
        Finish::Average(average) => (3, average.to_bits()),
        _ => unreachable!("every finish of this release is listed"),
    }
}
