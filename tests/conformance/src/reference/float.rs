//! The floating-point types, to and from `f64`.

use anyccl::DataType::{self, *};
use anyccl::{bf16, f16};

/// The width of the mantissa field.
pub fn mantissa_bits(data_type: DataType) -> u32 {
    match data_type {
        F8E5M2 => 2,
        F8E4M3 => 3,
        Bf16 => 7,
        F16 => 10,
        F32 => 23,
        F64 => 52,
        _ => unreachable!("{data_type} is not a float"),
    }
}

/// The largest finite value.
pub fn largest(data_type: DataType) -> f64 {
    // The bits before an infinity's, or else before the NaN's.
    let beyond = if data_type == F8E4M3 { 1 } else { 1 << mantissa_bits(data_type) };
    decode(data_type, sign_bit(data_type) - beyond - 1)
}

pub(crate) fn sign_bit(data_type: DataType) -> u64 {
    1 << (8 * data_type.size() - 1)
}

pub(crate) fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

/// Exact.
pub fn decode(data_type: DataType, bits: u64) -> f64 {
    match data_type {
        F64 => f64::from_bits(bits),
        F32 => f32::from_bits(bits as u32).into(),
        F16 => f16::from_bits(bits as u16).to_f32().into(),
        Bf16 => bf16::from_bits(bits as u16).to_f32().into(),
        F8E5M2 => decode(F16, bits << 8),
        F8E4M3 => {
            let (exponent, mantissa) = ((bits >> 3 & 15) as i32, (bits & 7) as f64);
            let magnitude = match exponent {
                _ if bits & 0x7f == 0x7f => f64::NAN,
                0 => mantissa * power_of_two(-9),
                _ => (8.0 + mantissa) * power_of_two(exponent - 10),
            };
            if bits & 0x80 == 0 { magnitude } else { -magnitude }
        }
        _ => unreachable!("{data_type} is not a float"),
    }
}

/// Rounds to nearest even. Unless the type is `f64`, an `f32` must hold `value` exactly.
pub fn encode(data_type: DataType, value: f64) -> u64 {
    if let Some(nan) = data_type.canonical_nan().filter(|_| value.is_nan()) {
        return nan;
    }
    match data_type {
        F64 => value.to_bits(),
        F32 => (value as f32).to_bits().into(),
        F16 => f16::from_f32(value as f32).to_bits().into(),
        Bf16 => bf16::from_f32(value as f32).to_bits().into(),
        F8E5M2 => nearest_byte(data_type, value, 0x7b),
        F8E4M3 => nearest_byte(data_type, value, 0x7e),
        _ => unreachable!("{data_type} is not a float"),
    }
}

/// Searches the finite magnitudes, which rise with their bits up to `largest`.
fn nearest_byte(data_type: DataType, value: f64, largest: u64) -> u64 {
    let magnitude = value.abs();
    let below = (0..7).rev().fold(0, |below, bit| {
        let next = below | 1 << bit;
        if next <= largest && decode(data_type, next) <= magnitude { next } else { below }
    });
    let above = largest.min(below + 1);
    let middle = (decode(data_type, below) + decode(data_type, above)) / 2.0;
    let rounds_up = magnitude > middle || (magnitude == middle && below % 2 == 1);
    u64::from(value.is_sign_negative()) << 7 | if rounds_up { above } else { below }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_finite_byte_comes_back() {
        for (data_type, finite) in [(F8E4M3, 254), (F8E5M2, 248)] {
            let values = (0..256).map(|bits| (bits, decode(data_type, bits)));
            let same = values.filter(|&(bits, x)| x.is_finite() && encode(data_type, x) == bits);
            assert_eq!(same.count(), finite);
        }
    }

    #[test]
    fn bytes_tie_to_even_and_saturate() {
        let rounded = |data_type, value| decode(data_type, encode(data_type, value));
        assert_eq!([17.0, 19.0, 1e9].map(|x| rounded(F8E4M3, x)), [16.0, 20.0, 448.0]);
        assert_eq!(rounded(F8E5M2, f64::NEG_INFINITY), -57344.0);
        assert_eq!(encode(F8E4M3, -power_of_two(-10)), 0x80);
        assert_eq!(encode(F8E4M3, 1.5 * power_of_two(-9)), 2);
    }
}
