//! The arithmetic contract, one element at a time, sharing no code with the kernels.

use std::sync::LazyLock;

use anyccl_hal::{Average, DataType, Finish, Operator, Reduction};
use half::{bf16, f16};

/// Folds one element of each source. Elements are their bits, zero-extended.
pub fn fold(reduction: &Reduction, elements: impl Iterator<Item = u64>) -> u64 {
    if let Finish::Average(average) = reduction.finish
        && reduction.data_type.is_float()
    {
        average_floats(reduction.data_type, average, &elements.collect::<Vec<_>>())
    } else if reduction.data_type.is_float() {
        fold_floats(reduction, elements)
    } else {
        fold_integers(reduction, elements)
    }
}

fn fold_integers(reduction: &Reduction, elements: impl Iterator<Item = u64>) -> u64 {
    let wrap = |value: i128| match reduction.data_type {
        DataType::I8 => i128::from(value as i8),
        DataType::U8 => i128::from(value as u8),
        DataType::I16 => i128::from(value as i16),
        DataType::U16 => i128::from(value as u16),
        DataType::I32 => i128::from(value as i32),
        DataType::U32 => i128::from(value as u32),
        DataType::I64 => i128::from(value as i64),
        _ => i128::from(value as u64),
    };
    let combine = |a: i128, b: i128| match reduction.operator {
        Operator::Sum if matches!(reduction.finish, Finish::Average(_)) => a + b,
        Operator::Sum => wrap(a + b),
        Operator::Prod => wrap(a.wrapping_mul(b)),
        Operator::Max => a.max(b),
        Operator::Min => a.min(b),
        Operator::And => a & b,
        Operator::Or => a | b,
        Operator::Xor => a ^ b,
        operator => panic!("{operator} has no reference"),
    };
    let folded = elements.map(|bits| wrap(bits.into())).reduce(combine).unwrap();
    let finished = match reduction.finish {
        Finish::Keep => folded,
        Finish::Divide(divisor) => folded / i128::from(divisor.get()),
        Finish::Average(average) => folded / i128::from(average.divisor()),
        Finish::Multiply(factor) => folded.wrapping_mul(wrap(factor.0.into())),
        finish => panic!("{finish:?} has no reference"),
    };
    finished as u64 & (u64::MAX >> (64 - 8 * reduction.data_type.size()))
}

/// Computes in `f64`, which is wide enough that rounding each step again to `f32` is the same as
/// computing in `f32`.
fn fold_floats(reduction: &Reduction, elements: impl Iterator<Item = u64>) -> u64 {
    let data_type = reduction.data_type;
    let round = |value: f64| if data_type == DataType::F64 { value } else { (value as f32).into() };
    let combine = |a: f64, b: f64| match reduction.operator {
        _ if a.is_nan() || b.is_nan() => f64::NAN,
        Operator::Sum => round(a + b),
        Operator::Prod => round(a * b),
        Operator::Max => std::cmp::max_by(a, b, f64::total_cmp),
        Operator::Min => std::cmp::min_by(a, b, f64::total_cmp),
        operator => panic!("{operator} is not defined on floats"),
    };
    let folded = elements.map(|bits| decode(data_type, bits)).reduce(combine).unwrap();
    let finished = match reduction.finish {
        Finish::Keep => folded,
        Finish::Divide(divisor) => folded / f64::from(divisor.get()),
        Finish::Multiply(factor) => folded * decode(data_type, factor.0),
        finish => panic!("{finish:?} has no reference"),
    };
    encode(data_type, round(finished))
}

fn average_floats(data_type: DataType, average: Average, elements: &[u64]) -> u64 {
    let round = |value: f64| if data_type == DataType::F64 { value } else { (value as f32).into() };
    let attempt = |headroom: f64| {
        let mut sum = -0.0;
        for (source, &bits) in elements.iter().enumerate() {
            let factor = f64::from(1 << average.exponent(source)) / headroom;
            sum = round(sum + round(decode(data_type, bits) * factor));
        }
        (sum.is_finite(), round(round(sum / f64::from(average.divisor())) * headroom))
    };
    let (is_finite, result) = match attempt(1.0) {
        (false, _) => attempt(f64::from(1 << Average::HEADROOM)),
        finite => finite,
    };
    // An infinity's bits come next after the largest value's.
    let bits = encode(data_type, result);
    match (is_finite, decode(data_type, bits).is_infinite()) {
        (true, true) => bits - 1,
        (false, false) if result.is_infinite() && average.is_partial() => bits + 1,
        _ => bits,
    }
}

pub fn decode(data_type: DataType, bits: u64) -> f64 {
    match data_type {
        DataType::F64 => f64::from_bits(bits),
        DataType::F32 => f32::from_bits(bits as u32).into(),
        DataType::F16 => f16::from_bits(bits as u16).to_f64_const(),
        DataType::Bf16 => bf16::from_bits(bits as u16).to_f64(),
        _ => {
            let magnitude = match fp8_magnitudes(data_type).get(bits as usize & 0x7f) {
                Some(&finite) => finite,
                None if data_type == DataType::F8E5M2 && bits & 0x7f == 0x7c => f64::INFINITY,
                None => f64::NAN,
            };
            if bits & 0x80 == 0 { magnitude } else { -magnitude }
        }
    }
}

/// The bits of a float type's nearest value.
pub fn encode(data_type: DataType, value: f64) -> u64 {
    match data_type {
        _ if value.is_nan() => data_type.canonical_nan().unwrap(),
        DataType::F64 => value.to_bits(),
        DataType::F32 => (value as f32).to_bits().into(),
        DataType::F16 => f16::from_f32_const(value as f32).to_bits().into(),
        DataType::Bf16 => bf16::from_f32(value as f32).to_bits().into(),
        _ => {
            let finite = fp8_magnitudes(data_type);
            let below = finite.partition_point(|&magnitude| magnitude <= value.abs()) - 1;
            let rounds_up = finite.get(below + 1).is_some_and(|above| {
                let midpoint = (finite[below] + above) / 2.0;
                value.abs() > midpoint || (value.abs() == midpoint && below % 2 == 1)
            });
            below as u64 + u64::from(rounds_up) + 0x80 * u64::from(value.is_sign_negative())
        }
    }
}

/// The finite values with no sign, by their bits.
fn fp8_magnitudes(data_type: DataType) -> &'static [f64] {
    fn list(count: i32, steps: i32, bias: i32) -> Vec<f64> {
        let value = |bits: i32| {
            let fraction = f64::from(bits % steps) / f64::from(steps);
            match bits / steps {
                0 => fraction * 2_f64.powi(1 - bias),
                exponent => (1.0 + fraction) * 2_f64.powi(exponent - bias),
            }
        };
        (0..count).map(value).collect()
    }
    static E4M3: LazyLock<Vec<f64>> = LazyLock::new(|| list(0x7f, 8, 7));
    static E5M2: LazyLock<Vec<f64>> = LazyLock::new(|| list(0x7c, 4, 15));
    if data_type == DataType::F8E4M3 { &E4M3 } else { &E5M2 }
}
