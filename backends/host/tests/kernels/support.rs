//! Inputs, and the comparison with the reference.

use std::num::NonZeroU32;

use anyccl_hal::{
    Average, DataType, Finish, HostKernels, Keyword, Operator, Reduction, Scalar, Sink,
};
use fastrand::Rng;

use crate::reference;

const CANARY: u8 = 0xa5;
const MARGIN: usize = 128;

/// Bytes at a chosen offset from a cache line, between canaries.
pub struct Buffer {
    storage: Vec<u8>,
    start: usize,
    len: usize,
}

impl Buffer {
    pub fn blank(len: usize, misalignment: usize) -> Self {
        let storage = vec![CANARY; len + 3 * MARGIN];
        let start = MARGIN + storage.as_ptr().addr().wrapping_neg() % 64 + misalignment;
        Self { storage, start, len }
    }

    pub fn holding(bytes: &[u8], misalignment: usize) -> Self {
        let mut buffer = Self::blank(bytes.len(), misalignment);
        buffer.storage[buffer.start..][..bytes.len()].copy_from_slice(bytes);
        buffer
    }

    pub fn ptr(&mut self) -> *mut u8 {
        self.storage.as_mut_ptr().wrapping_add(self.start)
    }

    /// The bytes, once the canaries are found whole.
    pub fn contents(&self) -> &[u8] {
        let (before, rest) = self.storage.split_at(self.start);
        let (contents, after) = rest.split_at(self.len);
        assert!(before.iter().chain(after).all(|&byte| byte == CANARY), "wrote out of bounds");
        contents
    }
}

pub fn to_bytes(data_type: DataType, elements: &[u64]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(elements.len() * data_type.size());
    for element in elements {
        bytes.extend_from_slice(&element.to_le_bytes()[..data_type.size()]);
    }
    bytes
}

pub fn divide_by(divisor: u32) -> Finish {
    Finish::Divide(NonZeroU32::new(divisor).unwrap())
}

pub fn sum(data_type: DataType, finish: Finish) -> Reduction {
    Reduction { data_type, operator: Operator::Sum, finish }
}

/// Every operator and every kind of finish that the type has.
pub fn reductions(data_type: DataType) -> Vec<Reduction> {
    let factor = if data_type.is_float() { reference::encode(data_type, -0.7) } else { 0xb3 };
    let operators = Operator::ALL.iter().filter(|operator| operator.supports(data_type));
    // An integer average has no exponents, and a divisor that no test's sources outnumber.
    let weights: &[u32] = if data_type.is_float() { &[3, 1, 2] } else { &[1; 101] };
    let [partial, last] = [data_type.is_float(), false].map(|is_partial| {
        Finish::Average(Average::new(weights.iter().copied(), is_partial).unwrap())
    });
    let finishes = [divide_by(3), Finish::Multiply(Scalar(factor)), partial, last];
    operators
        .map(|&operator| Reduction { data_type, operator, finish: Finish::Keep })
        .chain(finishes.map(|finish| sum(data_type, finish)))
        .collect()
}

/// Of either sign: zeros, subnormals, extremes, infinities, NaNs, numbers near 1, and any bits.
pub fn random_element(rng: &mut Rng, data_type: DataType) -> u64 {
    let sign = 1 << (8 * data_type.size() - 1);
    let float = |value| reference::encode(data_type, value);
    let magnitude = match rng.u8(..16) {
        0 => 0,
        1 => rng.u64(..4),
        2 => sign - 1 - rng.u64(..4),
        3 | 4 => rng.u64(..sign) >> rng.usize(..8 * data_type.size()),
        5 if data_type.is_float() => float(f64::INFINITY) - 1 + rng.u64(..3),
        6..12 if data_type.is_float() => float(4.0 * rng.f64()),
        _ => rng.u64(..sign),
    };
    if rng.bool() { magnitude | sign } else { magnitude }
}

pub fn random_sources(
    rng: &mut Rng,
    data_type: DataType,
    sources: usize,
    count: usize,
) -> Vec<Vec<u64>> {
    (0..sources).map(|_| (0..count).map(|_| random_element(rng, data_type)).collect()).collect()
}

#[track_caller]
pub fn assert_folded(reduction: &Reduction, sources: &[Vec<u64>], result: &[u8]) {
    for (index, element) in result.chunks(reduction.data_type.size()).enumerate() {
        let inputs = || sources.iter().map(|source| source[index]);
        let (actual, expected) =
            (Scalar::from_bytes(element).0, reference::fold(reduction, inputs()));
        assert!(
            actual == expected,
            "{reduction:?} of {:x?} gave {actual:#x}, not {expected:#x}, at element {index} of {}",
            inputs().collect::<Vec<_>>(),
            sources[0].len(),
        );
    }
}

/// Folds aligned buffers into one sink.
pub fn fold(kernels: &dyn HostKernels, reduction: &Reduction, sources: &[Vec<u64>]) -> Buffer {
    let (data_type, count) = (reduction.data_type, sources[0].len());
    let mut inputs: Vec<_> =
        sources.iter().map(|source| Buffer::holding(&to_bytes(data_type, source), 0)).collect();
    let inputs: Vec<_> = inputs.iter_mut().map(|input| input.ptr().cast_const()).collect();
    let mut output = Buffer::blank(count * data_type.size(), 0);
    // SAFETY: the buffers are apart, and hold `count` elements each.
    unsafe { kernels.reduce(reduction, &inputs, &[Sink::cached(output.ptr())], count) };
    output
}

#[track_caller]
pub fn check(kernels: &dyn HostKernels, reduction: &Reduction, sources: &[Vec<u64>]) {
    assert_folded(reduction, sources, fold(kernels, reduction, sources).contents());
}
