//! Which messages can stay in the sender's buffer, for the receiver to read there.
//!
//! A call that sends them so does not end until its receivers have read all. Until then nothing may overwrite
//! the bytes, and waiting for that within the call could deadlock a Program that is proved for slots.

use std::ops::Range;

use anyccl_plan::{Action, Buffer, Chunk, Geometry, Move, Operand, Program};
use anyccl_transport::{RING_DEPTH, SlotSize};

use crate::call::Call;

/// A rank that only sends returns without its peers if its link's slots hold the message, and programs
/// count on that.
pub fn must_buffer(call: &Call<'_>, slot: SlotSize) -> bool {
    let may_only_send = call.collective.is_point_to_point() || call.collective.has_root();
    may_only_send && call.count.saturating_mul(call.data_type.size()) <= RING_DEPTH * slot.bytes()
}

/// A call's buffers, as far as zero-copy goes.
pub struct Buffers<'a> {
    pub program: &'a Program,
    pub geometry: &'a Geometry,
    /// Where the input and the output start.
    pub starts: [usize; 2],
    /// Whether each lies in memory that a receiver can reach.
    pub is_shared: [bool; 2],
    /// Whether every element of the output depends on that element of this rank's input.
    pub reduces: bool,
    /// Whether the output is written past the cache, so that reading it back would be slow.
    pub bypasses_cache: bool,
}

impl Buffers<'_> {
    /// The chunk that holds what the move at `index` of `lane` sends, for as long as that is needed.
    pub fn stable_chunk(&self, lane: usize, index: usize) -> Option<Chunk> {
        let (program, instruction) = (self.program, &self.program.lane(lane)[index]);
        let destinations = program.destinations(instruction);
        let sends = destinations.iter().any(|end| matches!(end, Operand::Link(_)));
        if !sends || !instruction.is_verbatim() {
            return None;
        }
        let copied =
            program.sources(instruction).iter().filter(|_| instruction.action == Action::Copy);
        let written = destinations.iter().filter(|_| !self.bypasses_cache);
        let is_shared = |chunk: &Chunk| self.is_shared.get(chunk.buffer as usize) == Some(&true);
        let mut candidates = copied.chain(written).filter_map(chunk).filter(is_shared);
        candidates.find(|&chunk| self.lasts(chunk, instruction, lane, index))
    }

    fn lasts(&self, chunk: Chunk, instruction: &Move, lane: usize, index: usize) -> bool {
        let (program, range) = (self.program, self.bytes(chunk, instruction, 0));
        let not_before = (0..program.lanes.len()).flat_map(|other| {
            program.lane(other).iter().skip(if other == lane { index + 1 } else { 0 })
        });
        let mut writers =
            not_before.filter(|it| self.touches(it, program.destinations(it), &range));
        let Some(writer) = writers.next() else { return true };

        // In place, a reduction's result may overwrite the input. It cannot arrive before its only
        // reader has used this rank's share in it.
        let is_received = |end: &Operand| matches!(end, Operand::Link(_));
        let mut readers =
            program.moves.iter().filter(|it| self.touches(it, program.sources(it), &range));
        self.reduces
            && chunk.buffer == Buffer::Input
            && program.destinations(instruction).len() == 1
            && program.sources(writer).iter().all(is_received)
            && writers.next().is_none()
            && readers.all(|reader| std::ptr::eq(reader, instruction))
    }

    fn touches(&self, instruction: &Move, ends: &[Operand], range: &Range<usize>) -> bool {
        let in_buffers = ends.iter().filter_map(chunk).filter(|it| it.buffer != Buffer::Scratch);
        in_buffers
            .flat_map(|first| {
                (0..instruction.chunks).map(move |nth| self.bytes(first, instruction, nth))
            })
            .any(|other| other.start < range.end && range.start < other.end)
    }

    /// The addresses of the chunk `nth` places after `first`, over all passes.
    fn bytes(&self, first: Chunk, instruction: &Move, nth: u32) -> Range<usize> {
        let start =
            self.starts[first.buffer as usize].wrapping_add(self.geometry.offset(first, nth, 0));
        start..start.saturating_add(self.geometry.chunk_bytes(instruction, nth))
    }
}

fn chunk(end: &Operand) -> Option<Chunk> {
    match *end {
        Operand::Chunk(chunk) => Some(chunk),
        Operand::Link(_) => None,
    }
}
