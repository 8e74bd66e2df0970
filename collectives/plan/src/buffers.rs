//! Where a rank's input, output and scratch lie.

use std::ops::Range;

use crate::{Buffer, Chunk};

/// Whether a call's input and output share memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// They are apart.
    OutOfPlace,
    /// They are one buffer, or the smaller is the rank's own part of the larger.
    InPlace,
}

impl std::fmt::Display for Placement {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(if *self == Self::InPlace { "in place" } else { "out of place" })
    }
}

/// Where one rank's buffers lie in its memory, which is counted in cells of one chunk.
pub struct Buffers {
    pub input: Range<u32>,
    pub output: Range<u32>,
    scratch: Range<u32>,
}

impl Buffers {
    /// In place, the smaller buffer starts at the chunk `own_part` of the larger.
    pub fn new(
        (inputs, outputs): (u32, u32),
        own_part: u32,
        placement: Placement,
        scratch: u32,
    ) -> Self {
        let (input_at, output_at) = match placement {
            Placement::OutOfPlace => (0, inputs),
            Placement::InPlace if inputs == outputs || inputs.min(outputs) == 0 => (0, 0),
            Placement::InPlace if inputs < outputs => (own_part, 0),
            Placement::InPlace => (0, own_part),
        };
        let (input, output) = (input_at..input_at + inputs, output_at..output_at + outputs);
        let scratch_at = input.end.max(output.end);
        Self { input, output, scratch: scratch_at..scratch_at + scratch }
    }

    pub fn cells(&self) -> usize {
        self.scratch.end as usize
    }

    pub fn chunks(&self, buffer: Buffer) -> u32 {
        self.range(buffer).len() as u32
    }

    /// Chunks that are the same memory have the same cell.
    pub fn cell(&self, chunk: Chunk) -> usize {
        (self.range(chunk.buffer).start + chunk.index) as usize
    }

    fn range(&self, buffer: Buffer) -> &Range<u32> {
        match buffer {
            Buffer::Input => &self.input,
            Buffer::Output => &self.output,
            Buffer::Scratch => &self.scratch,
        }
    }
}
