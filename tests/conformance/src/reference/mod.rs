//! The arithmetic contract, one element at a time. An element is its bits, zero-extended.

pub mod data;
pub mod float;

use anyccl::hal::{Average, Finish, Operator, Reduction, Scalar};
use anyccl::{DataType, Factor, Keyword, ReduceOp};

anyccl::hal::keywords! {
    /// A collective's operator, without the factor that each rank gives it.
    pub enum Op ("operator") {
        /// [`ReduceOp::Sum`].
        Sum = "sum",
        /// [`ReduceOp::Prod`].
        Prod = "prod",
        /// [`ReduceOp::Max`].
        Max = "max",
        /// [`ReduceOp::Min`].
        Min = "min",
        /// [`ReduceOp::Avg`].
        Avg = "avg",
        /// [`ReduceOp::And`].
        And = "and",
        /// [`ReduceOp::Or`].
        Or = "or",
        /// [`ReduceOp::Xor`].
        Xor = "xor",
        /// [`ReduceOp::PreMulSum`].
        PreMulSum = "premul_sum",
    }
}

impl Op {
    /// Every operator with every type that it is defined on.
    pub(crate) fn with_types() -> Vec<(DataType, Self)> {
        let pairs = DataType::ALL.iter().flat_map(|&ty| Self::ALL.iter().map(move |&op| (ty, op)));
        pairs.filter(|&(ty, op)| op.supports(ty)).collect()
    }

    /// Whether it is defined on `data_type`.
    pub fn supports(self, data_type: DataType) -> bool {
        self.operator().supports(data_type)
    }

    pub(crate) fn operator(self) -> Operator {
        match self {
            Self::Sum | Self::Avg | Self::PreMulSum => Operator::Sum,
            Self::Prod => Operator::Prod,
            Self::Max => Operator::Max,
            Self::Min => Operator::Min,
            Self::And => Operator::And,
            Self::Or => Operator::Or,
            Self::Xor => Operator::Xor,
        }
    }

    /// What a rank whose factor is `factor` passes to the library.
    pub fn argument(self, data_type: DataType, factor: u64) -> ReduceOp {
        match self {
            Self::Sum => ReduceOp::Sum,
            Self::Prod => ReduceOp::Prod,
            Self::Max => ReduceOp::Max,
            Self::Min => ReduceOp::Min,
            Self::Avg => ReduceOp::Avg,
            Self::And => ReduceOp::And,
            Self::Or => ReduceOp::Or,
            Self::Xor => ReduceOp::Xor,
            Self::PreMulSum => ReduceOp::PreMulSum(
                Factor::from_bytes(data_type, &factor.to_le_bytes())
                    .expect("8 bytes hold any type"),
            ),
        }
    }

    /// The one fold over `ranks` ranks.
    pub fn reduction(self, data_type: DataType, ranks: usize) -> Reduction {
        let finish = match (self, Average::of(ranks as u32)) {
            (Self::Avg, Some(average)) => Finish::Average(average),
            _ => Finish::Keep,
        };
        Reduction { data_type, operator: self.operator(), finish }
    }

    /// What a rank's input adds to the fold. Multiplying it is a fold of its own, so it narrows.
    pub(crate) fn term(self, data_type: DataType, input: u64, factor: u64) -> u64 {
        if self != Self::PreMulSum {
            return input;
        }
        let finish = Finish::Multiply(Scalar(factor));
        fold(&Reduction { data_type, operator: Operator::Sum, finish }, [input])
    }
}

/// One fold over one or more sources, in order.
pub fn fold(reduction: &Reduction, sources: impl IntoIterator<Item = u64>) -> u64 {
    let (data_type, sources) = (reduction.data_type, sources.into_iter());
    match (reduction.finish, data_type.is_float()) {
        (Finish::Average(average), true) => average_floats(data_type, average, sources.collect()),
        (Finish::Average(average), false) => {
            let sum: i128 = sources.map(|bits| integer(data_type, bits)).sum();
            (sum / i128::from(average.divisor())) as u64 & mask(data_type)
        }
        (_, true) => fold_floats(reduction, sources),
        (_, false) => fold_integers(reduction, sources),
    }
}

/// To the type that a fold computes in. An f64 has over twice the digits of an f32, so rounding its
/// results again gives the f32's.
fn rounded(data_type: DataType, value: f64) -> f64 {
    if data_type == DataType::F64 { value } else { (value as f32).into() }
}

fn average_floats(data_type: DataType, average: Average, sources: Vec<u64>) -> u64 {
    let round = |value| rounded(data_type, value);
    let sum = |headroom| {
        let terms = sources.iter().enumerate().map(|(nth, &bits)| {
            float::decode(data_type, bits) * float::power_of_two(average.exponent(nth) - headroom)
        });
        terms.map(round).fold(-0.0, |sum, term| round(sum + term))
    };
    let headroom = if sum(0).is_finite() { 0 } else { Average::HEADROOM };
    let (sum, largest) = (sum(headroom), float::largest(data_type));
    let result = round(sum / f64::from(average.divisor())) * float::power_of_two(headroom);
    match data_type {
        _ if sum.is_finite() => float::encode(data_type, result.clamp(-largest, largest)),
        DataType::F8E5M2 if average.is_partial() => float::encode(DataType::F16, result) >> 8,
        _ => float::encode(data_type, result),
    }
}

fn fold_integers(reduction: &Reduction, sources: impl Iterator<Item = u64>) -> u64 {
    let widen = |bits| integer(reduction.data_type, bits);
    let folded = sources.reduce(|a, b| match reduction.operator {
        Operator::Sum => a.wrapping_add(b),
        Operator::Prod => a.wrapping_mul(b),
        Operator::Max => std::cmp::max_by_key(a, b, |&bits| widen(bits)),
        Operator::Min => std::cmp::min_by_key(a, b, |&bits| widen(bits)),
        Operator::And => a & b,
        Operator::Or => a | b,
        Operator::Xor => a ^ b,
        _ => unreachable!("every operator of this release is listed"),
    });
    let folded = folded.expect("a fold has a source");
    let finished = match reduction.finish {
        Finish::Keep => folded,
        Finish::Divide(divisor) => (widen(folded) / i128::from(divisor.get())) as u64,
        Finish::Multiply(Scalar(factor)) => folded.wrapping_mul(factor),
        _ => unreachable!("every finish of this release is listed"),
    };
    finished & mask(reduction.data_type)
}

fn fold_floats(reduction: &Reduction, sources: impl Iterator<Item = u64>) -> u64 {
    let data_type = reduction.data_type;
    let round = |value| rounded(data_type, value);
    let folded = sources.map(|bits| float::decode(data_type, bits)).reduce(|a, b| match reduction
        .operator
    {
        _ if a.is_nan() || b.is_nan() => f64::NAN,
        Operator::Sum => round(a + b),
        Operator::Prod => round(a * b),
        Operator::Max => std::cmp::max_by(a, b, f64::total_cmp),
        Operator::Min => std::cmp::min_by(a, b, f64::total_cmp),
        bitwise => unreachable!("{bitwise} is not defined on floats"),
    });
    let folded = folded.expect("a fold has a source");
    let finished = match reduction.finish {
        Finish::Keep => folded,
        Finish::Divide(divisor) => round(folded / f64::from(divisor.get())),
        Finish::Multiply(Scalar(factor)) => round(folded * float::decode(data_type, factor)),
        _ => unreachable!("every finish of this release is listed"),
    };
    float::encode(data_type, finished)
}

/// The bits that an element has.
pub fn mask(data_type: DataType) -> u64 {
    u64::MAX >> (64 - 8 * data_type.size())
}

fn integer(data_type: DataType, bits: u64) -> i128 {
    use DataType::*;
    let unused = 64 - 8 * data_type.size();
    match data_type {
        I8 | I16 | I32 | I64 => ((bits << unused) as i64 >> unused).into(),
        _ => (bits & mask(data_type)).into(),
    }
}

/// An element's value and its bits, for a message.
pub fn show(data_type: DataType, bits: u64) -> String {
    let width = 2 + 2 * data_type.size();
    match data_type.is_float() {
        true => format!("{:?} ({bits:#0width$x})", float::decode(data_type, bits)),
        false => format!("{} ({bits:#0width$x})", integer(data_type, bits)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use DataType::*;

    fn reduce(data_type: DataType, op: Op, sources: &[u64]) -> u64 {
        fold(&op.reduction(data_type, sources.len()), sources.iter().copied())
    }

    #[test]
    fn integers_keep_their_sign_and_their_exact_sum_divides_toward_zero() {
        assert_eq!(reduce(I8, Op::Avg, &[100, 101]), 100);
        assert_eq!(reduce(I8, Op::Avg, &[0x80, 0x81]), 0x81);
        assert_eq!(reduce(U8, Op::Avg, &[200, 201]), 200);
        assert_eq!(reduce(I16, Op::Max, &[0xffff, 1]), 1);
        assert_eq!(reduce(U16, Op::Max, &[0xffff, 1]), 0xffff);
    }

    #[test]
    fn narrow_floats_round_once() {
        // 2048 + 1 + 1: each step alone would round back to 2048.
        assert_eq!(reduce(F16, Op::Sum, &[0x6800, 0x3c00, 0x3c00]), 0x6801);
        assert_eq!(reduce(F32, Op::Sum, &[0x4b80_0000, 0x3f80_0000, 0x3f80_0000]), 0x4b80_0000);
    }

    #[test]
    fn extremes_order_zeros_and_keep_nan() {
        assert_eq!(reduce(F16, Op::Max, &[0x8000, 0]), 0);
        assert_eq!(reduce(F16, Op::Min, &[0, 0x8000]), 0x8000);
        assert_eq!(reduce(F16, Op::Max, &[0xfc01, 0x7c00]), 0x7e00);
        assert_eq!(reduce(F8E4M3, Op::Sum, &[0xff]), 0x7f);
    }
}
