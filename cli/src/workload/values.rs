//! Inputs whose result has the same bits in any order of folding, and those results.
//!
//! Integers are exact, so any values will do. Floats are chosen so that no partial result is rounded,
//! even in 8 bits. Nothing here uses the library's kernels.

use anyccl::{Collective, Communicator, DataType, ReduceOp};
pub use anyccl_conformance::Op;
use anyccl_conformance::float;

/// Whose values a buffer holds.
#[derive(Clone, Copy)]
pub enum Origin {
    Rank(usize),
    /// All ranks', reduced.
    Reduced,
}

/// An endless run of values, different for each origin and part.
#[derive(Clone, Copy)]
pub struct Series {
    pub origin: Origin,
    pub part: usize,
}

/// Values repeat, so that large buffers are filled and checked at the speed of a copy. The period
/// is prime, so that a misplaced slice does not land on its own values.
pub const PERIOD: usize = 4093;

#[derive(Clone, Copy)]
pub struct Values {
    pub data_type: DataType,
    /// `None` for an operation that only moves data.
    pub op: Option<Op>,
    pub ranks: usize,
}

impl Values {
    /// The bytes of the first `count` elements of `series`.
    pub fn generate(&self, series: Series, count: usize) -> Vec<u8> {
        let size = self.data_type.size();
        let mut bytes = Vec::with_capacity(count * size);
        for index in 0..count.min(PERIOD) {
            let element = element_at(series, index);
            bytes.extend_from_slice(&self.bits(series.origin, element).to_le_bytes()[..size]);
        }
        while bytes.len() < count * size {
            bytes.extend_from_within(..bytes.len().min(count * size - bytes.len()));
        }
        bytes
    }

    /// The operator that `rank` passes.
    pub fn reduce_op(&self, rank: usize) -> ReduceOp {
        let factor = match self.data_type.is_float() {
            true => float::encode(self.data_type, factor(rank).into()),
            false => factor(rank) as u64,
        };
        self.op.unwrap_or(Op::Sum).argument(self.data_type, factor)
    }

    /// How far compression may take an element of `series` from its value, in a call whose larger buffer
    /// has `bytes`. It is 0 if the call is not compressed.
    pub fn tolerance(
        &self,
        comm: &Communicator,
        (collective, root): (Collective, usize),
        bytes: usize,
    ) -> impl Fn(Series) -> f64 {
        let root = if collective.has_root() { root as u32 } else { 0 };
        let share =
            comm.compression_error(collective, bytes, (self.data_type, self.reduce_op(0)), root);
        move |series| {
            let Some(op) = self.op.filter(|_| share > 0.0) else { return 0.0 };
            let weight = match op {
                Op::Avg => 1.0 / self.ranks as f64,
                Op::PreMulSum => factor(0).into(),
                _ => 1.0,
            };
            let largest = |rank| {
                let elements = (0..PERIOD).map(|index| element_at(series, index));
                elements.map(|it| self.float_input(op, rank, it).abs()).fold(0.0, f64::max)
            };
            // Quantized sums may be too large to be exact.
            let rounding = 0.5f64.powi(float::mantissa_bits(self.data_type) as i32 - 1);
            (share + rounding) * weight * (0..self.ranks).map(largest).sum::<f64>()
        }
    }

    /// Whether two elements have the same bits, or are floats that are `tolerance` apart at most.
    pub fn are_alike(&self, one: &[u8], other: &[u8], tolerance: f64) -> bool {
        let value = |bytes| float::decode(self.data_type, anyccl::hal::Scalar::from_bytes(bytes).0);
        one == other || (tolerance > 0.0 && (value(one) - value(other)).abs() <= tolerance)
    }

    fn bits(&self, origin: Origin, element: u64) -> u64 {
        let encode = |value| float::encode(self.data_type, value);
        match (self.op.filter(|_| self.data_type.is_float()), origin) {
            (Some(op), Origin::Rank(rank)) => encode(self.float_input(op, rank, element)),
            (Some(op), Origin::Reduced) => encode(self.float_result(op, element)),
            (None, Origin::Rank(rank)) => self.integer_input(rank, element) as u64,
            (None, Origin::Reduced) => self.integer_result(element) as u64,
        }
    }

    /// Where `rank` stands in an order that starts at a different rank for each element.
    fn turn(&self, rank: usize, element: u64) -> usize {
        ((element % self.ranks as u64) as usize + rank) % self.ranks
    }

    fn integer_input(&self, rank: usize, element: u64) -> i128 {
        let random = mix(element ^ rank as u64);
        // With many ranks, these operators would otherwise always give all zeroes or all ones.
        let bits = match self.op {
            Some(Op::Prod) => random | 1,
            Some(Op::And) if self.turn(rank, element) >= 3 => u64::MAX,
            Some(Op::Or) if self.turn(rank, element) >= 3 => 0,
            _ => random,
        };
        self.wrap(bits.into())
    }

    fn integer_result(&self, element: u64) -> i128 {
        let inputs = (0..self.ranks).map(|rank| match self.op {
            Some(Op::PreMulSum) => self.integer_input(rank, element) * i128::from(factor(rank)),
            _ => self.integer_input(rank, element),
        });
        let folded = inputs.reduce(|a, b| match self.op {
            Some(Op::Prod) => a.wrapping_mul(b),
            Some(Op::Max) => a.max(b),
            Some(Op::Min) => a.min(b),
            Some(Op::And) => a & b,
            Some(Op::Or) => a | b,
            Some(Op::Xor) => a ^ b,
            _ => a + b,
        });
        let divisor = if self.op == Some(Op::Avg) { self.ranks as i128 } else { 1 };
        self.wrap(folded.unwrap_or_default() / divisor)
    }

    /// The value that the low bits of `wide` have in the element type.
    fn wrap(&self, wide: i128) -> i128 {
        use DataType::*;
        let unused = 128 - 8 * self.data_type.size();
        match self.data_type {
            I8 | I16 | I32 | I64 => (wide << unused) >> unused,
            _ => ((wide as u128) << unused >> unused) as i128,
        }
    }

    fn float_input(&self, op: Op, rank: usize, element: u64) -> f64 {
        let random = mix(element ^ rank as u64);
        let (sign, random) = (if random & 1 == 0 { 1.0 } else { -1.0 }, random >> 1);
        let turn = self.turn(rank, element) as u64;
        // Every whole number up to this one is exact.
        let exact = 2u64 << float::mantissa_bits(self.data_type);
        let contributors = (self.ranks as u64).min(exact / 2);
        // An average's partial results are scaled down, and must still be whole subnormals.
        let scale = if op == Op::Avg { self.ranks.next_power_of_two() } else { 1 };
        let unit = (float::decode(self.data_type, 1) * scale as f64).max(1.0);
        match op {
            Op::Prod if turn == 0 => sign * (1.0 + (random % 4) as f64 / 4.0),
            Op::Prod if turn < 3 => sign * if random % 2 == 0 { 2.0 } else { 0.5 },
            Op::Prod => sign,
            Op::Max | Op::Min => sign * (1 + random % exact) as f64,
            _ if turn < contributors => sign * unit * (1 + random % (exact / contributors)) as f64,
            _ => 0.0,
        }
    }

    fn float_result(&self, op: Op, element: u64) -> f64 {
        let inputs = (0..self.ranks).map(|rank| match op {
            Op::PreMulSum => self.float_input(op, rank, element) * f64::from(factor(rank)),
            _ => self.float_input(op, rank, element),
        });
        let folded = inputs.reduce(|a, b| match op {
            Op::Prod => a * b,
            Op::Max => a.max(b),
            Op::Min => a.min(b),
            _ => a + b,
        });
        let folded = folded.unwrap_or_default();
        match op {
            Op::Avg if self.data_type == DataType::F64 => folded / self.ranks as f64,
            Op::Avg => (folded as f32 / self.ranks as f32).into(),
            _ => folded,
        }
    }
}

fn element_at(series: Series, index: usize) -> u64 {
    mix((series.part * PERIOD + index) as u64)
}

/// What `rank` multiplies its input by in a pre-multiplied sum.
fn factor(rank: usize) -> i32 {
    if rank.is_multiple_of(2) { 2 } else { -2 }
}

/// SplitMix64's output function.
fn mix(seed: u64) -> u64 {
    let mut bits = seed.wrapping_add(0x9e37_79b9_7f4a_7c15);
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_partial_sum_is_rounded_however_many_ranks_there_are() {
        for ranks in [1, 2, 3, 5, 8, 1000] {
            let values = Values { data_type: DataType::F8E5M2, op: Some(Op::Sum), ranks };
            for element in (0..100).map(mix) {
                let input = |rank| values.float_input(Op::Sum, rank, element).abs();
                let bound: f64 = (0..ranks).map(input).sum();
                assert!((1.0..=8.0).contains(&bound), "{bound} at {ranks} ranks");
            }
        }
    }
}
