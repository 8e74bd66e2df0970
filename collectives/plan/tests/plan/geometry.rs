//! Slices tile their chunks, and fit their messages and their scratch.

use anyccl_plan::*;
use proptest::prelude::*;

use crate::support::seeded;

fn first(buffer: Buffer) -> Chunk {
    Chunk { buffer, index: 0 }
}

/// Moves every input chunk at once, and returns the bytes that each one's slices cover.
fn covered(input: Layout, chunks: u32, spare_bytes: usize) -> Vec<Region> {
    let program = Program { widest: chunks, scratch_chunks: chunks, ..Program::default() };
    let instruction = Move {
        average: Default::default(),
        sources: 0..0,
        destinations: 0..0,
        after: 0..0,
        action: Action::Copy,
        chunks,
        sized_by: Some(first(Buffer::Input)),
    };
    let message_bytes = 8 * chunks as usize + spare_bytes;
    let mut geometry = Geometry::default();
    geometry.input = input;
    geometry.slice_for(&program, message_bytes);
    if spare_bytes % 2 == 1 {
        geometry.even_out();
    }

    let start = |nth| Region { offset: geometry.offset(first(Buffer::Input), nth, 0), len: 0 };
    let mut regions: Vec<_> = (0..chunks).map(start).collect();
    for pass in 0..geometry.passes() {
        let (mut sent, mut scratch_end) = (0, 0);
        for (nth, region) in (0..).zip(&mut regions) {
            let len = geometry.slice_bytes(&instruction, nth, pass);
            if len > 0 {
                let offset = geometry.offset(first(Buffer::Input), nth, pass);
                assert_eq!(offset, region.offset + region.len, "a gap or an overlap");
                assert_eq!(region.len % 8, 0, "a cut inside an element");
            }
            let in_scratch = geometry.offset(first(Buffer::Scratch), nth, pass);
            assert!(in_scratch >= scratch_end && in_scratch.is_multiple_of(8));
            scratch_end = in_scratch + len;
            region.len += len;
            sent += len;
        }
        assert_eq!(geometry.message_bytes(&instruction, pass), sent);
        assert!(sent <= message_bytes && scratch_end <= geometry.scratch_bytes(&program));
        assert!(sent > 0 || pass == 0, "a pass with nothing to move");
    }
    assert!(geometry.passes() >= 1 && geometry.scratch_bytes(&program) <= message_bytes);
    regions
}

fn sizes() -> impl Strategy<Value = usize> {
    prop_oneof![Just(0), 0..100usize, 0..5000usize, 0..100_000usize]
}

fn laid_out(set: impl FnOnce(&mut Layout)) -> Layout {
    let mut layout = Layout::default();
    set(&mut layout);
    layout
}

#[test]
fn slices_that_are_evened_out_differ_by_less_than_a_line_for_each() {
    let mut geometry = Geometry::default();
    for (bytes, slice) in
        [(100, 128 << 10), (150_000, 75_008), (400_000, 100_032), (1 << 20, 128 << 10)]
    {
        geometry.input.set_split(bytes, 1);
        geometry.slice_for(&Program::default(), 128 << 10);
        geometry.even_out();
        assert_eq!(geometry.offset(first(Buffer::Input), 0, 1), slice);
    }
}

proptest! {
    #![proptest_config(seeded(512))]

    #[test]
    fn a_split_buffer_is_tiled_by_chunks_that_never_grow(
        total in sizes(),
        split in 1..20u32,
        spare_bytes in sizes(),
    ) {
        let (mut end, mut previous_len) = (0, usize::MAX);
        for region in covered(laid_out(|layout| layout.set_split(total, split)), split, spare_bytes) {
            prop_assert_eq!(region.offset, end);
            prop_assert!(region.len <= previous_len && (region.len == 0 || end % 8 == 0));
            (end, previous_len) = (end + region.len, region.len);
        }
        prop_assert_eq!(end, total);
    }

    #[test]
    fn even_parts_are_tiled(len in sizes(), count in 1..8usize, spare_bytes in sizes()) {
        let parts: Vec<_> = (0..count).map(|part| Region { offset: part * len, len }).collect();
        prop_assert_eq!(covered(laid_out(|layout| layout.set_even(len, count * len)), count as u32, spare_bytes), parts);
    }

    #[test]
    fn uneven_parts_are_tiled(
        parts in prop::collection::vec((sizes(), sizes()), 1..8),
        spare_bytes in sizes(),
    ) {
        let parts: Vec<_> = parts.into_iter().map(|(offset, len)| Region { offset, len }).collect();
        let mut layout = laid_out(|layout| layout.set_uneven([Region::default(); 3].into_iter()));
        layout.set_uneven(parts.iter().copied());
        prop_assert_eq!(covered(layout, parts.len() as u32, spare_bytes), parts);
    }
}
