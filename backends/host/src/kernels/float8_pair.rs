//! The sum of two 8-bit floats within a byte, where AVX-512 VBMI can look bytes up in tables.
//!
//! It is a floating-point adder: the lesser magnitude is aligned with the greater, they are added or
//! subtracted, and the result is normalised and rounded. Rounding the exact sum gives the same bits as
//! rounding its `f32`, which has more than twice the precision.
//!
//! A *code* is the bits of a magnitude, but with no subnormals: its exponent goes on below 1.

use std::arch::x86_64::*;
use std::mem::{transmute, transmute_copy};
use std::ops::Range;

use anyccl_hal::Sink;

use super::float8::Float8;
use super::fold::{Lanewise, fold_lines};
use super::loops::Fold;
use super::path::Path;
use super::rule::Sum;
use super::x86::Avx512;

/// Guard, round and sticky.
const EXTRA_BITS: i32 = 3;
/// The code of zero: low enough to be negligible, and no other's in its last six bits.
const ZERO: i32 = -56;

pub fn detected() -> bool {
    is_x86_feature_detected!("avx512vbmi")
}

/// [`fold_body`](super::fold::fold_body) for a sum of two sources.
///
/// # Safety
///
/// As for that, and the CPU has [`Avx512`] and what [`detected`] asks for.
#[target_feature(enable = "avx2,f16c,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512vbmi")]
pub unsafe fn body<E: Float8>(sources: &[*const u8], sinks: &[Sink], range: Range<usize>, _: u64) {
    // SAFETY: the contracts are the same.
    unsafe {
        let sources = [sources[0], sources[1]];
        // With one sink its address stays in a register.
        match *sinks {
            [only] => fold_lines::<Avx512, E, PairSum, 64>(&sources, &[only], range, 0),
            _ => fold_lines::<Avx512, E, PairSum, 64>(&sources, sinks, range, 0),
        }
    }
}

/// Only for [`body`].
struct PairSum;

impl<E: Float8> Fold<E> for PairSum {
    const IS_COMMON: bool = true;
    type Fallback = Lanewise<Sum>;

    #[inline(always)]
    unsafe fn block<P: Path, const N: usize>(
        sources: &[*const u8],
        offset: usize,
        _: u64,
    ) -> Option<[u8; N]> {
        assert!(N == size_of::<__m512i>());
        // SAFETY: the caller vouches for the CPU and for two sources, and a block is a vector.
        unsafe {
            let a = _mm512_loadu_si512(sources[0].add(offset).cast());
            let b = _mm512_loadu_si512(sources[1].add(offset).cast());
            Some(transmute_copy(&add::<E>(a, b)?))
        }
    }
}

/// `None` if there is a NaN or an infinity.
///
/// # Safety
///
/// As for [`body`].
#[inline(always)]
unsafe fn add<E: Float8>(a: __m512i, b: __m512i) -> Option<__m512i> {
    /// For `vpternlog`: the first operand chooses between the other two.
    const SELECT: i32 = 0xca;
    let Tables { depth, aligned, rounded, subnormal } = const { &Tables::new(E::MANTISSA_BITS) };
    // SAFETY: the caller vouches for the CPU.
    unsafe {
        let (sign, largest) = (_mm512_set1_epi8(i8::MIN), _mm512_set1_epi8(E::LARGEST as i8));
        let least_normal = _mm512_set1_epi8(1 << E::MANTISSA_BITS);
        let (of_a, of_b) = (_mm512_andnot_si512(sign, a), _mm512_andnot_si512(sign, b));
        let (high, low) = (_mm512_max_epu8(of_a, of_b), _mm512_min_epu8(of_a, of_b));
        if _mm512_cmpgt_epu8_mask(high, largest) != 0 {
            return None;
        }
        // What is left of `high` without this is its significand, with any leading one.
        let exponent = _mm512_and_si512(high, _mm512_set1_epi8(-1 << E::MANTISSA_BITS));
        let exponent = _mm512_subs_epu8(exponent, least_normal);
        let greater = _mm512_slli_epi16::<{ EXTRA_BITS as u32 }>(_mm512_sub_epi8(high, exponent));
        let distance = _mm512_add_epi8(exponent, _mm512_permutex2var_epi8(depth[0], low, depth[1]));
        let lesser =
            _mm512_permutexvar_epi8(_mm512_min_epu8(distance, _mm512_set1_epi8(63)), aligned[0]);

        let differences = _mm512_xor_si512(a, b);
        let subtracts = _mm512_movepi8_mask(differences);
        let sum =
            _mm512_mask_sub_epi8(_mm512_add_epi8(greater, lesser), subtracts, greater, lesser);
        let mut code = _mm512_permutex2var_epi8(rounded[0], sum, rounded[1]);
        if E::MANTISSA_BITS + 2 + EXTRA_BITS as u32 > 7 {
            let upper = _mm512_permutex2var_epi8(rounded[2], sum, rounded[3]);
            code = _mm512_mask_blend_epi8(_mm512_movepi8_mask(sum), code, upper);
        }
        let code = _mm512_min_epi8(_mm512_adds_epi8(code, exponent), largest);
        let is_subnormal = _mm512_cmplt_epi8_mask(code, least_normal);
        let magnitude = _mm512_mask_permutexvar_epi8(code, is_subnormal, code, subnormal[0]);

        let of_greater = _mm512_ternarylogic_epi32::<SELECT>(_mm512_sub_epi8(of_a, of_b), b, a);
        let result = _mm512_ternarylogic_epi32::<SELECT>(sign, of_greater, magnitude);
        // Opposites cancel to +0.
        Some(_mm512_maskz_mov_epi8(_mm512_cmpneq_epi8_mask(differences, sign), result))
    }
}

struct Tables {
    /// By magnitude: how far its code is below the greatest of the first exponent.
    depth: [__m512i; 2],
    /// By that distance from another exponent: the significand there, with the extra bits.
    aligned: [__m512i; 1],
    /// By such a significand: its nearest code, at the first exponent.
    rounded: [__m512i; 4],
    /// By the low bits of a code that is not normal: its magnitude.
    subnormal: [__m512i; 1],
}

macro_rules! table {
    ($length:literal, |$index:ident| $entry:expr) => {{
        let (mut entries, mut $index) = ([0u8; $length], 0);
        while $index < $length {
            entries[$index as usize] = $entry as u8;
            $index += 1;
        }
        // SAFETY: any bytes are vectors.
        unsafe { transmute::<[u8; $length], [__m512i; $length / 64]>(entries) }
    }};
}

impl Tables {
    const fn new(mantissa_bits: u32) -> Self {
        let one = 1 << mantissa_bits;
        let (top, extra) = (2 * one - 1, EXTRA_BITS * one);
        Self {
            depth: table!(128, |bits| top - if bits < one { code_of(bits, one) } else { bits }),
            aligned: table!(64, |distance| match distance {
                63 => 0,
                _ => integer_of(top - distance + extra, one),
            }),
            rounded: table!(256, |sum| code_of(sum, one) - if sum > 0 { extra } else { 0 }),
            subnormal: table!(64, |bits| match if bits < one { bits } else { bits - 64 } {
                code if code < code_of(1, one) => 0,
                code => integer_of(code, one),
            }),
        }
    }
}

/// The code that is nearest to so many least subnormals, ties to even. `one` is the least normal one.
const fn code_of(count: i32, one: i32) -> i32 {
    if count == 0 {
        return ZERO;
    }
    let shift = count.ilog2() as i32 - one.ilog2() as i32;
    let significand = match shift {
        ..=0 => count << -shift,
        _ => (count + (1 << (shift - 1)) - 1 + (count >> shift & 1)) >> shift,
    };
    shift * one + significand
}

/// The inverse, whose lowest bit is also set if a fraction is dropped.
const fn integer_of(code: i32, one: i32) -> i32 {
    let (significand, shift) = (one + code.rem_euclid(one), code.div_euclid(one) - 1);
    match shift {
        0.. => significand << shift,
        _ => significand >> -shift | (significand & ((1 << -shift) - 1) != 0) as i32,
    }
}
