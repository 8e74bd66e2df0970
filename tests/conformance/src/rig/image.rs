//! What every byte of a buffer holds before a case, and what it must hold after.

use std::ops::Range;

use anyccl::DataType;
use anyccl::hal::Scalar;

use super::Content;
use crate::reference::show;
use crate::seed::{Seed, digest};

/// The least number of canary bytes on each side. It keeps an allocation's alignment.
const CANARY_BYTES: usize = 256;
/// Uneven parts may leave gaps of any size, but the canaries need only this much variety.
const BACKGROUND_BYTES: usize = 1021;

/// A buffer between canaries. Positions and counts are in elements.
pub struct Image {
    name: String,
    data_type: DataType,
    /// Where the buffer lies among the canaries, in bytes, as do the pieces.
    buffer: Range<usize>,
    background: Content,
    pieces: Vec<Piece>,
}

struct Piece {
    bytes: Range<usize>,
    before: Content,
    /// `None` where any result will do, so long as all ranks get it.
    after: Option<Content>,
    is_output: bool,
}

impl Image {
    /// A buffer of `count` elements that starts `offset` elements past a well aligned address.
    pub fn new(name: &str, data_type: DataType, count: usize, offset: usize, seed: Seed) -> Self {
        let start = CANARY_BYTES + offset * data_type.size();
        Self {
            name: name.into(),
            data_type,
            buffer: start..start + count * data_type.size(),
            background: Content::random(seed.named(name), BACKGROUND_BYTES),
            pieces: Vec::new(),
        }
    }

    /// The size in bytes, canaries included.
    pub fn total_bytes(&self) -> usize {
        self.buffer.end + CANARY_BYTES
    }

    /// How many bytes come before the element at `position`.
    pub fn offset_of(&self, position: usize) -> usize {
        self.buffer.start + position * self.data_type.size()
    }

    /// Adds an input, which must stay as it is unless an output takes its place.
    pub fn input(&mut self, position: usize, count: usize, content: &Content) {
        let bytes = self.offset_of(position)..self.offset_of(position + count);
        let (before, after) = (content.clone(), Some(content.clone()));
        self.pieces.push(Piece { bytes, before, after, is_output: false });
    }

    /// Adds an output: exactly where an input already is, or else poisoned and clear of them all.
    pub fn output(&mut self, position: usize, count: usize, expected: Option<&Content>) {
        let bytes = self.offset_of(position)..self.offset_of(position + count);
        let after = expected.cloned();
        match self.pieces.iter_mut().find(|piece| piece.bytes == bytes) {
            Some(input) => (input.after, input.is_output) = (after, true),
            None => {
                let before = expected.unwrap_or(&self.background).inverted();
                self.pieces.push(Piece { bytes, before, after, is_output: true });
            }
        }
    }

    /// The whole image in order: each piece, and the background between them.
    fn stretches(&self) -> Vec<(Range<usize>, Option<&Piece>)> {
        let mut pieces: Vec<_> = self.pieces.iter().filter(|p| !p.bytes.is_empty()).collect();
        pieces.sort_by_key(|piece| piece.bytes.start);
        let (mut stretches, mut end) = (Vec::new(), 0);
        for piece in pieces {
            stretches.extend([(end..piece.bytes.start, None), (piece.bytes.clone(), Some(piece))]);
            end = piece.bytes.end;
        }
        stretches.push((end..self.total_bytes(), None));
        stretches
    }

    pub fn write(&self, memory: &mut [u8]) {
        for (bytes, piece) in self.stretches() {
            let content =
                piece.map_or_else(|| self.background.skip(bytes.start), |p| p.before.clone());
            content.write(&mut memory[bytes]);
        }
    }

    /// Describes the first wrong element, or gives a digest of any outputs that are free.
    pub fn check(&self, memory: &[u8]) -> Result<Option<u64>, String> {
        let mut free = None;
        for (bytes, piece) in self.stretches() {
            let found = &memory[bytes.clone()];
            let expected =
                piece.map_or_else(|| Some(self.background.skip(bytes.start)), |p| p.after.clone());
            let Some(expected) = expected else {
                free = Some(digest(free.unwrap_or(1), found));
                continue;
            };
            if let Some(offset) = expected.first_difference(found) {
                return Err(self.describe(memory, bytes.start, offset, &expected, piece));
            }
        }
        Ok(free)
    }

    fn describe(
        &self,
        memory: &[u8],
        stretch_start: usize,
        offset: usize,
        expected: &Content,
        piece: Option<&Piece>,
    ) -> String {
        let size = self.data_type.size();
        let offset = offset / size * size;
        let start = stretch_start + offset;
        let element_of = |content: &Content| {
            let mut bytes = [0; 8];
            content.skip(offset).write(&mut bytes[..size]);
            u64::from_le_bytes(bytes)
        };
        let Scalar(got) = Scalar::from_bytes(&memory[start..][..size]);
        let role = match piece {
            Some(piece) if !piece.is_output => " (an input, overwritten)",
            Some(piece) if got == element_of(&piece.before) => " (never written)",
            Some(_) => "",
            None if start < self.buffer.start => " (a canary before the start)",
            None if start >= self.buffer.end => " (a canary past the end)",
            None => " (outside every part)",
        };
        format!(
            "{} element {}{role}: got {}, expected {}",
            self.name,
            (start as isize - self.buffer.start as isize) / size as isize,
            show(self.data_type, got),
            show(self.data_type, element_of(expected)),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_to_any_byte_is_found_and_placed() {
        let content = Content::random(Seed::of("content"), 5);
        let mut image = Image::new("buffer", DataType::U16, 12, 1, Seed::of("canaries"));
        image.input(0, 4, &content);
        image.output(6, 6, Some(&content));
        let mut memory = vec![0; image.total_bytes()];
        image.write(&mut memory);
        assert!(image.check(&memory).unwrap_err().starts_with("buffer element 6 (never written)"));

        content.write(&mut memory[image.offset_of(6)..image.offset_of(12)]);
        assert_eq!(image.check(&memory), Ok(None));
        for byte in 0..memory.len() {
            let position = byte as isize / 2 - 129;
            let role = match position {
                ..0 => " (a canary before the start)",
                0..4 => " (an input, overwritten)",
                4..6 => " (outside every part)",
                6..12 => "",
                12.. => " (a canary past the end)",
            };
            memory[byte] ^= 1;
            let message = image.check(&memory).unwrap_err();
            assert!(
                message.starts_with(&format!("buffer element {position}{role}: got")),
                "{message}"
            );
            memory[byte] ^= 1;
        }
    }
}
