//! The paths of x86-64.

use std::arch::x86_64::*;
use std::mem::{transmute, transmute_copy};

use anyccl_hal::Sink;

use super::compile::compile_loops;
use super::element::{Element, F32};
use super::lanes::lanes;
use super::loops::Fold;
use super::minifloat;
use super::path::{Line, Path};

/// SSE2.
pub struct Portable;

compile_loops!(Portable);

impl Path for Portable {
    const HAS_FMA: bool = false;
    type Vector = __m128i;

    #[inline(always)]
    unsafe fn stream(destination: *mut Line, line: Line) {
        // SAFETY: a line is four vectors, and the caller vouches for the address.
        unsafe {
            for (index, vector) in transmute::<Line, [__m128i; 4]>(line).into_iter().enumerate() {
                _mm_stream_si128(destination.cast::<__m128i>().add(index), vector);
            }
        }
    }

    #[inline(always)]
    unsafe fn widen_f16<const N: usize>(halves: [u16; N]) -> [f32; N] {
        lanes!(N, |lane| minifloat::widen_f16(halves[lane]))
    }

    #[inline(always)]
    unsafe fn narrow_f16<const N: usize>(values: [f32; N], has_nans: bool) -> [u16; N] {
        minifloat::F16.narrow(values, has_nans, |bits| bits as u16)
    }
}

/// AVX2, F16C and FMA.
pub struct Avx2;

impl Avx2 {
    pub fn detected() -> bool {
        is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("f16c")
            && is_x86_feature_detected!("fma")
    }
}

compile_loops!(
    #[target_feature(enable = "avx2,f16c,fma")]
    Avx2
);

impl Path for Avx2 {
    const HAS_FMA: bool = true;
    type Vector = __m256i;

    #[inline(always)]
    unsafe fn stream(destination: *mut Line, line: Line) {
        // SAFETY: a line is two vectors, and the caller vouches for the address and the CPU.
        unsafe {
            let [low, high] = transmute::<Line, [__m256i; 2]>(line);
            _mm256_stream_si256(destination.cast(), low);
            _mm256_stream_si256(destination.cast::<__m256i>().add(1), high);
        }
    }

    #[inline(always)]
    unsafe fn any_carries(line: Line, addend: u64, signs: u64) -> bool {
        // SAFETY: a line is two vectors, and the caller vouches for the CPU.
        unsafe {
            let (addend, signs) =
                (_mm256_set1_epi64x(addend as i64), _mm256_set1_epi64x(signs as i64));
            let [low, high] = transmute::<Line, [__m256i; 2]>(line);
            let low = _mm256_add_epi64(_mm256_andnot_si256(signs, low), addend);
            let high = _mm256_add_epi64(_mm256_andnot_si256(signs, high), addend);
            _mm256_testz_si256(_mm256_or_si256(low, high), signs) == 0
        }
    }

    #[inline(always)]
    unsafe fn widen_bf16<const N: usize>(stored: [u16; N]) -> [f32; N] {
        if size_of_val(&stored) != size_of::<Line>() {
            return minifloat::widen_bf16(stored);
        }
        // SAFETY: a line is two vectors and widens to four, and the caller vouches for the CPU.
        unsafe {
            let ([low, high], odd) = (transmute_copy(&stored), _mm256_set1_epi32(-1 << 16));
            transmute_copy(&[
                _mm256_slli_epi32::<16>(low),
                _mm256_slli_epi32::<16>(high),
                _mm256_and_si256(low, odd),
                _mm256_and_si256(high, odd),
            ])
        }
    }

    #[inline(always)]
    unsafe fn narrow_bf16<const N: usize>(values: [f32; N], has_nans: bool) -> [u16; N] {
        if has_nans || size_of::<[u16; N]>() != size_of::<Line>() {
            return minifloat::narrow_bf16(values, has_nans);
        }
        // SAFETY: four vectors narrow to a line, and the caller vouches for the CPU.
        unsafe {
            let wide: [__m256i; 4] = transmute_copy(&values);
            let mut line = [_mm256_setzero_si256(); 2];
            // Packing first leaves half as many vectors to round.
            for (half, even, odd) in [(0, wide[0], wide[2]), (1, wide[1], wide[3])] {
                let kept = _mm256_blend_epi16::<0xaa>(_mm256_srli_epi32::<16>(even), odd);
                let dropped = _mm256_blend_epi16::<0xaa>(even, _mm256_slli_epi32::<16>(odd));
                let is_even = _mm256_andnot_si256(kept, _mm256_set1_epi16(1));
                let carry = _mm256_srli_epi16::<15>(_mm256_subs_epu16(dropped, is_even));
                line[half] = _mm256_add_epi16(kept, carry);
            }
            transmute_copy(&line)
        }
    }

    #[inline(always)]
    unsafe fn widen_f16<const N: usize>(halves: [u16; N]) -> [f32; N] {
        // SAFETY: whole vectors fill both arrays, and the caller vouches for the CPU.
        unsafe {
            if !N.is_multiple_of(8) {
                return Portable::widen_f16(halves);
            }
            let mut values = [0.0; N];
            for vector in 0..N / 8 {
                let narrow = halves.as_ptr().cast::<__m128i>().add(vector).read_unaligned();
                let wide = _mm256_cvtph_ps(narrow);
                values.as_mut_ptr().cast::<__m256>().add(vector).write_unaligned(wide);
            }
            values
        }
    }

    #[inline(always)]
    unsafe fn narrow_f16<const N: usize>(values: [f32; N], has_nans: bool) -> [u16; N] {
        // SAFETY: whole vectors fill both arrays, and the caller vouches for the CPU.
        unsafe {
            if !N.is_multiple_of(8) {
                return Portable::narrow_f16(values, has_nans);
            }
            // The canonical NaN of f32 converts to that of f16.
            let values = F32::narrow::<Self, N>(values, has_nans);
            let mut halves = [0; N];
            for vector in 0..N / 8 {
                let wide = values.as_ptr().cast::<__m256>().add(vector).read_unaligned();
                let narrow = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(wide);
                halves.as_mut_ptr().cast::<__m128i>().add(vector).write_unaligned(narrow);
            }
            halves
        }
    }
}

/// The AVX-512 of Skylake servers and later.
pub struct Avx512;

impl Avx512 {
    pub fn detected() -> bool {
        Avx2::detected()
            && is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
    }
}

compile_loops!(
    #[target_feature(enable = "avx2,f16c,fma,avx512f,avx512bw,avx512dq,avx512vl")]
    Avx512
);

impl Path for Avx512 {
    const HAS_FMA: bool = true;
    type Vector = __m512i;

    #[inline(always)]
    unsafe fn stream(destination: *mut Line, line: Line) {
        // SAFETY: a line is one vector, and the caller vouches for the address and the CPU.
        unsafe { _mm512_stream_si512(destination.cast(), transmute::<Line, __m512i>(line)) }
    }

    #[inline(always)]
    unsafe fn any_carries(line: Line, addend: u64, signs: u64) -> bool {
        // SAFETY: a line is one vector, and the caller vouches for the CPU.
        unsafe {
            let (addend, signs) =
                (_mm512_set1_epi64(addend as i64), _mm512_set1_epi64(signs as i64));
            let magnitudes = _mm512_andnot_si512(signs, transmute::<Line, __m512i>(line));
            _mm512_test_epi64_mask(_mm512_add_epi64(magnitudes, addend), signs) != 0
        }
    }

    #[inline(always)]
    unsafe fn widen_bf16<const N: usize>(stored: [u16; N]) -> [f32; N] {
        if size_of_val(&stored) != size_of::<Line>() {
            return minifloat::widen_bf16(stored);
        }
        // SAFETY: a line is one vector and widens to two, and the caller vouches for the CPU.
        unsafe {
            let (pairs, odd) = (transmute_copy(&stored), _mm512_set1_epi32(-1 << 16));
            transmute_copy(&[_mm512_slli_epi32::<16>(pairs), _mm512_and_si512(pairs, odd)])
        }
    }

    #[inline(always)]
    unsafe fn widen_f16<const N: usize>(halves: [u16; N]) -> [f32; N] {
        // SAFETY: whole vectors fill both arrays, and the caller vouches for the CPU.
        unsafe {
            if !N.is_multiple_of(16) {
                return Avx2::widen_f16(halves);
            }
            let mut values = [0.0; N];
            for vector in 0..N / 16 {
                let narrow = halves.as_ptr().cast::<__m256i>().add(vector).read_unaligned();
                let wide = _mm512_cvtph_ps(narrow);
                values.as_mut_ptr().cast::<__m512>().add(vector).write_unaligned(wide);
            }
            values
        }
    }

    #[inline(always)]
    unsafe fn narrow_f16<const N: usize>(values: [f32; N], has_nans: bool) -> [u16; N] {
        // SAFETY: whole vectors fill both arrays, and the caller vouches for the CPU.
        unsafe {
            if !N.is_multiple_of(16) {
                return Avx2::narrow_f16(values, has_nans);
            }
            // The canonical NaN of f32 converts to that of f16.
            let values = F32::narrow::<Self, N>(values, has_nans);
            let mut halves = [0; N];
            for vector in 0..N / 16 {
                let wide = values.as_ptr().cast::<__m512>().add(vector).read_unaligned();
                let narrow = _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(wide);
                halves.as_mut_ptr().cast::<__m256i>().add(vector).write_unaligned(narrow);
            }
            halves
        }
    }
}
