//! The integer vectors of x86-64, for folds that change the width of their lanes as they go. The
//! compiler does not vectorise those well.

use std::arch::x86_64::*;

/// Declares the operations, each with its body for SSE2, AVX2 and AVX-512.
macro_rules! vectors {
    ($($(#[$doc:meta])* fn $name:ident $arguments:tt -> $result:ty [$sse2:expr, $avx2:expr, $avx512:expr])+) => {
        /// Every method requires that the CPU has vectors of this width.
        pub trait Vector: Copy {
            $($(#[$doc])* unsafe fn $name $arguments -> $result;)+
        }
        vectors!(__m128i: $($name $arguments $result, $sse2;)+);
        vectors!(__m256i: $($name $arguments $result, $avx2;)+);
        vectors!(__m512i: $($name $arguments $result, $avx512;)+);
    };
    ($vector:ty: $($name:ident $arguments:tt $result:ty, $body:expr;)+) => {
        impl Vector for $vector {$(
            #[inline(always)]
            unsafe fn $name $arguments -> $result {
                // SAFETY: the caller vouches for the CPU.
                unsafe { $body }
            }
        )+}
    };
}

vectors! {
    fn splat(word: u32) -> Self
        [_mm_set1_epi32(word as i32), _mm256_set1_epi32(word as i32), _mm512_set1_epi32(word as i32)]
    /// Whether any byte has its top bit set.
    fn any_sign(self) -> bool
        [_mm_movemask_epi8(self) != 0, _mm256_movemask_epi8(self) != 0, _mm512_movepi8_mask(self) != 0]
    fn and(self, b: Self) -> Self
        [_mm_and_si128(self, b), _mm256_and_si256(self, b), _mm512_and_si512(self, b)]
    fn or(self, b: Self) -> Self
        [_mm_or_si128(self, b), _mm256_or_si256(self, b), _mm512_or_si512(self, b)]
    fn xor(self, b: Self) -> Self
        [_mm_xor_si128(self, b), _mm256_xor_si256(self, b), _mm512_xor_si512(self, b)]
    fn min_u8(self, b: Self) -> Self
        [_mm_min_epu8(self, b), _mm256_min_epu8(self, b), _mm512_min_epu8(self, b)]
    fn max_u8(self, b: Self) -> Self
        [_mm_max_epu8(self, b), _mm256_max_epu8(self, b), _mm512_max_epu8(self, b)]
    fn add_u32(self, b: Self) -> Self
        [_mm_add_epi32(self, b), _mm256_add_epi32(self, b), _mm512_add_epi32(self, b)]
    fn add_f32(self, b: Self) -> Self [
        _mm_castps_si128(_mm_add_ps(_mm_castsi128_ps(self), _mm_castsi128_ps(b))),
        _mm256_castps_si256(_mm256_add_ps(_mm256_castsi256_ps(self), _mm256_castsi256_ps(b))),
        _mm512_castps_si512(_mm512_add_ps(_mm512_castsi512_ps(self), _mm512_castsi512_ps(b)))
    ]
    fn shl_u32(self, n: u32) -> Self
        [_mm_sll_epi32(self, count(n)), _mm256_sll_epi32(self, count(n)), _mm512_sll_epi32(self, count(n))]
    fn shr_u32(self, n: u32) -> Self
        [_mm_srl_epi32(self, count(n)), _mm256_srl_epi32(self, count(n)), _mm512_srl_epi32(self, count(n))]
    fn shr_i16(self, n: u32) -> Self
        [_mm_sra_epi16(self, count(n)), _mm256_sra_epi16(self, count(n)), _mm512_sra_epi16(self, count(n))]
}

#[inline(always)]
fn count(bits: u32) -> __m128i {
    // SAFETY: every x86-64 CPU has SSE2.
    unsafe { _mm_cvtsi32_si128(bits as i32) }
}
