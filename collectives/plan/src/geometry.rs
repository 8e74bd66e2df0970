//! Where a call's chunks lie in its buffers, and how they are sliced into passes.

use crate::{Buffer, Chunk, Move, Program};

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

/// Where the chunks of one buffer lie.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Layout {
    /// End to end, each `chunk` bytes long, but cut short at `total`.
    Even {
        /// The length of a whole chunk.
        chunk: usize,
        /// The length of the buffer.
        total: usize,
    },
    /// Anywhere.
    Uneven(Vec<Region>),
}

impl Default for Layout {
    fn default() -> Self {
        Self::parts(0, 0)
    }
}

impl Layout {
    /// `count` parts of `bytes` bytes each.
    #[inline]
    pub fn parts(count: usize, bytes: usize) -> Self {
        Self::Even { chunk: bytes, total: count * bytes }
    }

    /// A buffer of `total` bytes, cut into `split` chunks. The last ones may be short or empty.
    #[inline]
    pub fn split(total: usize, split: u32) -> Self {
        if split == 1 {
            return Self::parts(1, total);
        }
        let chunk = total.div_ceil(split as usize);
        let unit = if chunk >= 16 * LINE { LINE } else { ELEMENT };
        Self::Even { chunk: chunk.next_multiple_of(unit), total }
    }

    /// Becomes the given regions, reusing the table that it has.
    pub fn set_uneven(&mut self, regions: impl Iterator<Item = Region>) {
        match self {
            Self::Uneven(table) => {
                table.clear();
                table.extend(regions);
            }
            Self::Even { .. } => *self = Self::Uneven(regions.collect()),
        }
    }

    #[inline]
    fn region(&self, index: u32) -> Region {
        match self {
            &Self::Even { chunk, total } => {
                let offset = (index as usize * chunk).min(total);
                Region { offset, len: chunk.min(total - offset) }
            }
            Self::Uneven(table) => table[index as usize],
        }
    }

    #[inline]
    fn longest(&self) -> usize {
        match self {
            &Self::Even { chunk, total } => chunk.min(total),
            Self::Uneven(table) => table.iter().map(|region| region.len).max().unwrap_or(0),
        }
    }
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
}

impl Geometry {
    /// Slices the layouts so that no message of `program` exceeds `message_bytes`, which is the
    /// same on every rank and at least 8 bytes for each chunk of the widest message.
    #[inline]
    pub fn slice_for(&mut self, program: &Program, message_bytes: usize) {
        let room = match program.widest {
            0 | 1 => message_bytes,
            widest => message_bytes / widest as usize,
        };
        self.slice = if room >= LINE { room & !(LINE - 1) } else { room & !(ELEMENT - 1) };
        self.longest = self.input.longest().max(self.output.longest());
        self.passes =
            if self.longest <= self.slice { 1 } else { self.longest.div_ceil(self.slice) };
    }

    /// How many times the Program runs: at least once.
    #[inline]
    pub fn passes(&self) -> usize {
        self.passes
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
        let index = first.index + nth;
        match first.buffer {
            Buffer::Input => self.input.region(index).offset + pass * self.slice,
            Buffer::Output => self.output.region(index).offset + pass * self.slice,
            Buffer::Scratch => index as usize * self.scratch_stride(),
        }
    }

    /// The whole length of the `nth` chunk that `instruction` moves.
    #[inline]
    pub fn chunk_bytes(&self, instruction: &Move, nth: u32) -> usize {
        match instruction.sized_by {
            Some(Chunk { buffer: Buffer::Input, index }) => self.input.region(index + nth).len,
            Some(Chunk { buffer: Buffer::Output, index }) => self.output.region(index + nth).len,
            Some(Chunk { buffer: Buffer::Scratch, .. }) | None => self.longest,
        }
    }

    /// How much of that chunk `pass` moves.
    #[inline]
    pub fn slice_bytes(&self, instruction: &Move, nth: u32, pass: usize) -> usize {
        self.chunk_bytes(instruction, nth).saturating_sub(pass * self.slice).min(self.slice)
    }

    /// The length of each message that `instruction` sends or receives in `pass`.
    #[inline]
    pub fn message_bytes(&self, instruction: &Move, pass: usize) -> usize {
        (0..instruction.chunks).map(|nth| self.slice_bytes(instruction, nth, pass)).sum()
    }
}
