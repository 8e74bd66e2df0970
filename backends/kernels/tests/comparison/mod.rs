//! Runs one reduction with a GPU kernel and with the host's, and compares all of their memory.
//!
//! The test that includes this supplies `Kernel` and `shared_memory`.

mod cases;
mod quantize;
mod values;

use std::ffi::CStr;
use std::num::NonZeroU32;
use std::ptr::null;

use anyccl_hal::{DataType, Reduction, Sink};
use anyccl_kernels::{Launch, SpirvModule, entry, table_entries};

use crate::{Kernel, shared_memory};

const MEMORY_BYTES: usize = 8 << 20;
const TABLE_BYTES: usize = 128 << 10;
const CANARY: u8 = 0xa5;
const CANARY_BYTES: usize = 32;

/// Where a reduction's buffers lie.
#[derive(Debug)]
pub struct Layout {
    pub count: usize,
    /// For each buffer, how many elements past a multiple of 16 bytes it starts.
    pub offsets: Vec<usize>,
    /// The sources are this many of the first buffers.
    pub sources: usize,
    pub destinations: Vec<usize>,
    pub max_groups: u32,
}

impl Layout {
    /// Aligned sources, and one destination apart from them.
    pub fn plain(count: usize, sources: usize) -> Self {
        let (offsets, destinations) = (vec![0; sources + 1], vec![sources]);
        Self { count, offsets, sources, destinations, max_groups: 4 }
    }
}

/// Null if these buffers need none.
fn write_table(table: &mut [u8], sources: &[*const u8], destinations: &[*mut u8]) -> *const u64 {
    let entries: Vec<u8> =
        table_entries(sources, destinations).flat_map(u64::to_ne_bytes).collect();
    table[..entries.len()].copy_from_slice(&entries);
    if entries.is_empty() { null() } else { table.as_ptr().cast() }
}

pub struct Comparison {
    kernel: Kernel,
    memory: &'static mut [u8],
    table: &'static mut [u8],
}

impl Comparison {
    pub fn new(data_type: DataType) -> Self {
        Self::of(SpirvModule::of(data_type), entry(data_type))
    }

    fn of(module: SpirvModule, name: &CStr) -> Self {
        let (memory, table) = (shared_memory(MEMORY_BYTES), shared_memory(TABLE_BYTES));
        Self { kernel: Kernel::new(module, name), memory, table }
    }

    /// `fill` is given each source's index and bytes.
    pub fn assert_same_bits(
        &mut self,
        reduction: Reduction,
        layout: &Layout,
        mut fill: impl FnMut(usize, &mut [u8]),
    ) {
        let size = reduction.data_type.size();
        let bytes = layout.count * size;
        let stride = (bytes + 16 + 2 * CANARY_BYTES).next_multiple_of(16);
        let start = |buffer: usize| buffer * stride + CANARY_BYTES + layout.offsets[buffer] * size;
        let buffers = |base: *mut u8| -> (Vec<*const u8>, Vec<*mut u8>) {
            let at = |buffer| base.wrapping_add(start(buffer));
            (
                (0..layout.sources).map(|buffer| at(buffer).cast_const()).collect(),
                layout.destinations.iter().map(|&buffer| at(buffer)).collect(),
            )
        };

        let actual = &mut self.memory[..layout.offsets.len() * stride];
        actual.fill(CANARY);
        for source in 0..layout.sources {
            fill(source, &mut actual[start(source)..][..bytes]);
        }

        let mut expected = actual.to_vec();
        let (sources, destinations) = buffers(expected.as_mut_ptr());
        let sinks: Vec<_> = destinations.into_iter().map(Sink::cached).collect();
        // SAFETY: each buffer has a stride of `expected` to itself.
        unsafe { anyccl_host::kernels().reduce(&reduction, &sources, &sinks, layout.count) };

        let (sources, destinations) = buffers(actual.as_mut_ptr());
        let table = write_table(self.table, &sources, &destinations);
        let groups = NonZeroU32::new(layout.max_groups).unwrap();
        let launch = Launch::new(&reduction, &sources, &destinations, layout.count, table, groups);
        // SAFETY: each buffer has a stride of `actual` to itself, and that and the table are shared.
        unsafe { self.kernel.run(&launch) };

        if *actual != *expected {
            let byte = actual.iter().zip(&expected).position(|(a, b)| a != b).unwrap();
            let (buffer, element) = (byte / stride, byte / size * size..byte / size * size + size);
            panic!(
                "{reduction:?}, {layout:?}: buffer {buffer} has {:02x?} at byte {}, not {:02x?}",
                &actual[element.clone()],
                element.start as isize - start(buffer) as isize,
                &expected[element],
            );
        }
    }
}
