//! The kernels write the right bytes and no others, wherever the buffers lie.

use anyccl_hal::{DataType, Finish, HostKernels, Keyword, Reduction, Sink};
use fastrand::Rng;
use memmap2::MmapMut;

use crate::support::*;

/// Sizes about each point at which the kernels change their ways.
fn sizes() -> impl Iterator<Item = usize> {
    (0..=145).chain(250..=260).chain(1016..=1100).chain([2047, 2048, 4096, 5000])
}

/// Some processors make long copies in another way.
fn sizes_with_long_ones() -> impl Iterator<Item = usize> {
    sizes().chain([32 << 10, (32 << 10) + 8, (48 << 10) + 333])
}

fn misalignment(rng: &mut Rng, element_bytes: usize) -> usize {
    match rng.u8(..4) {
        0 => 0,
        1 => rng.usize(..64),
        _ => rng.usize(..64 / element_bytes) * element_bytes,
    }
}

/// Places the sources and one to three sinks at random, runs `kernel` and returns what it wrote.
/// A sink may bypass the cache, and may be a source.
fn run_at_random_places(
    rng: &mut Rng,
    inputs: &[Vec<u8>],
    element_bytes: usize,
    kernel: impl Fn(&[*const u8], &[Sink]),
) -> Vec<u8> {
    let mut buffers: Vec<_> = inputs
        .iter()
        .map(|input| Buffer::holding(input, misalignment(rng, element_bytes)))
        .collect();
    let mut written = Vec::new();
    for _ in 0..rng.usize(1..=3) {
        let source = rng.usize(..inputs.len());
        if rng.u8(..3) == 0 && !written.contains(&source) {
            written.push(source);
        } else {
            written.push(buffers.len());
            buffers.push(Buffer::blank(inputs[0].len(), misalignment(rng, element_bytes)));
        }
    }
    let sources: Vec<_> =
        buffers[..inputs.len()].iter_mut().map(|buffer| buffer.ptr().cast_const()).collect();
    let sink = |&index: &usize| Sink { ptr: buffers[index].ptr(), bypass_cache: rng.bool() };
    let sinks: Vec<_> = written.iter().map(sink).collect();
    kernel(&sources, &sinks);

    let result = buffers[written[0]].contents();
    for (index, buffer) in buffers.iter().enumerate() {
        let expected = if written.contains(&index) { result } else { &inputs[index] };
        assert!(buffer.contents() == expected, "buffer {index} of {sources:?} -> {sinks:?}");
    }
    result.to_vec()
}

fn check_at_random_places(
    kernels: &dyn HostKernels,
    rng: &mut Rng,
    reduction: &Reduction,
    sources: &[Vec<u64>],
) {
    let data_type = reduction.data_type;
    let inputs: Vec<_> = sources.iter().map(|source| to_bytes(data_type, source)).collect();
    let result = run_at_random_places(rng, &inputs, data_type.size(), |inputs, sinks| {
        // SAFETY: the buffers are as long as the sources, and are one or apart.
        unsafe { kernels.reduce(reduction, inputs, sinks, sources[0].len()) }
    });
    assert_folded(reduction, sources, &result);
}

pub fn folds_of_every_length_anywhere(kernels: &dyn HostKernels) {
    let mut rng = Rng::with_seed(5);
    for &data_type in DataType::ALL {
        for bytes in sizes().filter(|bytes| bytes % data_type.size() == 0) {
            let source_count = rng.usize(1..=3);
            let sources =
                random_sources(&mut rng, data_type, source_count, bytes / data_type.size());
            for reduction in reductions(data_type) {
                check_at_random_places(kernels, &mut rng, &reduction, &sources);
            }
        }
    }
}

/// They have loops of their own.
pub fn sums_of_two_anywhere(kernels: &dyn HostKernels) {
    let mut rng = Rng::with_seed(6);
    for &data_type in DataType::ALL {
        let sources = random_sources(&mut rng, data_type, 2, 1208 / data_type.size());
        for _ in 0..100 {
            check_at_random_places(kernels, &mut rng, &sum(data_type, Finish::Keep), &sources);
        }
    }
}

pub fn copies_of_every_length_anywhere(kernels: &dyn HostKernels) {
    let mut rng = Rng::with_seed(7);
    for bytes in sizes().chain(260..400).chain([128 << 10, (256 << 10) + 77]) {
        let inputs = [(0..bytes).map(|_| rng.u8(..)).collect()];
        for _ in 0..10 {
            let result = run_at_random_places(&mut rng, &inputs, 1, |sources, sinks| {
                // SAFETY: the buffers hold `bytes` bytes, and are one or apart.
                unsafe { kernels.copy(sources[0], sinks, bytes) }
            });
            assert!(result == inputs[0], "{bytes} bytes");
        }
    }
}

/// How a long copy is made depends on the distance within a page.
pub fn copies_over_every_distance(kernels: &dyn HostKernels) {
    const BYTES: usize = 2500;
    let mut rng = Rng::with_seed(8);
    let source: Vec<_> = (0..BYTES).map(|_| rng.u8(1..)).collect();
    let mut area = vec![0; 4096 + BYTES];
    for start in 0..4096 {
        area.fill(0);
        let sink = Sink::cached(area[start..].as_mut_ptr());
        // SAFETY: both hold that many bytes, and are apart.
        unsafe { kernels.copy(source.as_ptr(), &[sink], BYTES) };
        assert!(area[start..][..BYTES] == source, "from {start}");
        assert_eq!(area.iter().filter(|&&byte| byte != 0).count(), BYTES);
    }
}

pub fn a_copy_does_not_write_its_source(kernels: &dyn HostKernels) {
    let mut pages = MmapMut::map_anon(64 << 10).unwrap();
    pages.fill(7);
    let source = pages.make_read_only().unwrap();
    for bytes in sizes_with_long_ones() {
        let mut other = Buffer::blank(bytes, 1);
        let sinks = [Sink::cached(source.as_ptr().cast_mut()), Sink::cached(other.ptr())];
        // SAFETY: a sink that is the source is left alone, so it need not be writable.
        unsafe {
            kernels.copy(source.as_ptr(), &sinks[..1], bytes);
            kernels.copy(source.as_ptr(), &sinks, bytes);
        }
        assert_eq!(other.contents(), &source[..bytes]);
    }
}

/// Canaries cannot see a read, but an unreadable page after the source can.
pub fn nothing_is_read_past_the_end(kernels: &dyn HostKernels) {
    const READABLE: usize = 64 << 10;
    let mut pages = MmapMut::map_anon(2 * READABLE).unwrap();
    let end = pages.as_mut_ptr().wrapping_add(READABLE);
    // SAFETY: the pages are this test's own.
    assert_eq!(unsafe { libc::mprotect(end.cast(), READABLE, libc::PROT_NONE) }, 0);
    for &data_type in DataType::ALL {
        for bytes in sizes_with_long_ones().filter(|bytes| bytes % data_type.size() == 0) {
            let source = end.wrapping_sub(bytes).cast_const();
            let [mut copied, mut folded] = [8, 8].map(|offset| Buffer::blank(bytes, offset));
            let (reduction, count) = (sum(data_type, Finish::Keep), bytes / data_type.size());
            // SAFETY: the buffers are apart, and hold `bytes` bytes.
            unsafe {
                kernels.copy(source, &[Sink::cached(copied.ptr())], bytes);
                kernels.reduce(&reduction, &[source; 2], &[Sink::cached(folded.ptr())], count);
            }
            assert!(copied.contents().iter().chain(folded.contents()).all(|&byte| byte == 0));
        }
    }
}
