//! Where a call's chunks lie in its buffers, and how they are sliced into passes.

use crate::{Buffer, Chunk, Move, PartOrder, Program};

/// Chunks and slices are cut at cache lines where they are long enough.
const LINE: usize = 64;
/// Any cut is a multiple of the largest element.
const ELEMENT: usize = 8;

/// A range of bytes in a buffer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Region {
    /// The first byte.
    pub offset: usize,
    /// How many bytes.
    pub len: usize,
}

/// Where the chunks of one buffer lie. Changing it reuses its memory.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Layout {
    /// The length of a whole chunk, or of the longest uneven one.
    chunk: usize,
    /// Where even chunks are cut short.
    total: usize,
    /// Empty when the chunks are even.
    uneven: Vec<Region>,
}

impl Layout {
    /// Chunks of `chunk` bytes lie end to end, but are cut short at `total`.
    #[inline]
    pub fn set_even(&mut self, chunk: usize, total: usize) {
        (self.chunk, self.total) = (chunk.min(total), total);
        self.uneven.clear();
    }

    /// A buffer of `total` bytes is cut into `split` chunks. The last ones may be short or empty.
    #[inline]
    pub fn set_split(&mut self, total: usize, split: u32) {
        if split == 1 {
            return self.set_even(total, total);
        }
        let chunk = total.div_ceil(split as usize);
        let unit = if chunk >= 16 * LINE { LINE } else { ELEMENT };
        self.set_even(chunk.next_multiple_of(unit), total);
    }

    /// A buffer of `total` bytes has parts of `part`, each cut into `split` chunks of `chunk`. The
    /// last ones of each part may be short or empty.
    pub fn set_parts(&mut self, total: usize, part: usize, chunk: usize, split: u32) {
        if chunk * split as usize == part {
            return self.set_even(chunk, total);
        }
        self.set_uneven((0..total).step_by(part).flat_map(|start| {
            let offsets = (0..split as usize).map(move |nth| part.min(nth * chunk));
            offsets.map(move |at| Region { offset: start + at, len: chunk.min(part - at) })
        }));
    }

    /// The chunks lie anywhere.
    pub fn set_uneven(&mut self, regions: impl Iterator<Item = Region>) {
        self.set_even(0, 0);
        self.uneven.extend(regions);
        self.chunk = self.uneven.iter().map(|region| region.len).max().unwrap_or(0);
    }

    #[inline]
    fn region(&self, index: u32) -> Region {
        if !self.uneven.is_empty() {
            return self.uneven[index as usize];
        }
        let offset = (index as usize * self.chunk).min(self.total);
        Region { offset, len: self.chunk.min(self.total - offset) }
    }
}

/// How much of each chunk a pass moves, so that `widest` chunks fit a message.
#[inline]
pub(crate) fn slice_bytes(widest: u32, message_bytes: usize) -> usize {
    let room = match widest {
        0 | 1 => message_bytes,
        widest => message_bytes / widest as usize,
    };
    if room >= LINE { room & !(LINE - 1) } else { room & !(ELEMENT - 1) }
}

/// The sizes of one call. With the buffers' addresses, it turns a chunk and a pass into bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Geometry {
    /// The input's chunks.
    pub input: Layout,
    /// The output's chunks.
    pub output: Layout,
    longest: usize,
    slice: usize,
    passes: usize,
    order: Option<PartOrder>,
}

impl Geometry {
    /// Slices the layouts so that no message of `program` exceeds `message_bytes`, which is the
    /// same on every rank and at least 8 bytes for each chunk of the widest message.
    #[inline]
    pub fn slice_for(&mut self, program: &Program, message_bytes: usize) {
        let message_bytes = program.message_limit.map_or(message_bytes, |it| it.min(message_bytes));
        self.slice = slice_bytes(program.widest, message_bytes);
        self.order.clone_from(&program.order);
        self.longest = self.input.chunk.max(self.output.chunk);
        self.passes =
            if self.longest <= self.slice { 1 } else { self.longest.div_ceil(self.slice) };
    }

    /// Makes the slices about equal, so that the last is not short. All ranks must do so, and have the same
    /// longest chunk.
    #[inline]
    pub fn even_out(&mut self) {
        if self.passes > 1 {
            self.slice = self.slice.min(self.longest.div_ceil(self.passes).next_multiple_of(LINE));
        }
    }

    /// How many times the Program runs: at least once.
    #[inline]
    pub fn passes(&self) -> usize {
        self.passes
    }

    /// The same, with a short last pass counted as a fraction.
    pub(crate) fn exact_passes(&self) -> f64 {
        self.longest as f64 / self.slice as f64
    }

    /// The scratch memory that `program` needs.
    #[inline]
    pub fn scratch_bytes(&self, program: &Program) -> usize {
        program.scratch_chunks as usize * self.scratch_stride()
    }

    #[inline]
    fn scratch_stride(&self) -> usize {
        self.slice.min(self.longest.next_multiple_of(ELEMENT))
    }

    /// Where the slice of `pass` starts, in the chunk `nth` places after `first`.
    #[inline]
    pub fn offset(&self, first: Chunk, nth: u32, pass: usize) -> usize {
        match self.region(first.plus(nth)) {
            Some(region) => region.offset + pass * self.slice,
            None => (first.index + nth) as usize * self.scratch_stride(),
        }
    }

    /// `None` for scratch.
    #[inline]
    fn region(&self, Chunk { buffer, index }: Chunk) -> Option<Region> {
        let index = match &self.order {
            Some(order) if order.buffer == buffer => order.ranks[index as usize],
            _ => index,
        };
        match buffer {
            Buffer::Input => Some(self.input.region(index)),
            Buffer::Output => Some(self.output.region(index)),
            Buffer::Scratch => None,
        }
    }

    /// The whole length of the `nth` chunk that `instruction` moves.
    #[inline]
    pub fn chunk_bytes(&self, instruction: &Move, nth: u32) -> usize {
        let region = instruction.sized_by.and_then(|first| self.region(first.plus(nth)));
        region.map_or(self.longest, |region| region.len)
    }

    /// How much of that chunk `pass` moves.
    #[inline]
    pub fn slice_bytes(&self, instruction: &Move, nth: u32, pass: usize) -> usize {
        self.chunk_bytes(instruction, nth).saturating_sub(pass * self.slice).min(self.slice)
    }

    /// The length of each message that `instruction` sends or receives in `pass`.
    #[inline]
    pub fn message_bytes(&self, instruction: &Move, pass: usize) -> usize {
        if instruction.is_verbatim() {
            return self.slice_bytes(instruction, 0, pass);
        }
        let slices = (0..instruction.chunks).map(|nth| self.slice_bytes(instruction, nth, pass));
        slices.map(|bytes| instruction.bytes_in_message(bytes)).sum()
    }
}
