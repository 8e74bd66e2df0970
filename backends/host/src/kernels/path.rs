//! The little that differs between instruction sets. The compiler vectorises the rest.

use super::minifloat;

pub const LINE_BYTES: usize = 64;

pub type Line = [u8; LINE_BYTES];

/// An instruction set. Every method requires that the CPU has it.
pub trait Path: Sized + Send + Sync + 'static {
    /// Whether a fused multiply-add is one instruction.
    const HAS_FMA: bool;

    /// Whether it is AVX-512, to which a CPU may add more.
    #[cfg(target_arch = "x86_64")]
    const IS_AVX512: bool = size_of::<Self::Vector>() == LINE_BYTES;

    /// Its widest vector.
    #[cfg(target_arch = "x86_64")]
    type Vector: super::vector::Vector;

    /// Writes a whole cache line, at its aligned address, without keeping it in the cache.
    unsafe fn stream(destination: *mut Line, line: Line);

    /// Whether, in any 64-bit word of `line` with its `signs` cleared, adding `addend` sets one again.
    #[inline(always)]
    unsafe fn any_carries(line: Line, addend: u64, signs: u64) -> bool {
        let words = line.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word));
        words.fold(0, |all, word| all | (word & !signs).wrapping_add(addend)) & signs != 0
    }

    /// As [`minifloat::widen_bf16`]. Left to itself, the compiler may reverse the lanes of that.
    #[inline(always)]
    unsafe fn widen_bf16<const N: usize>(stored: [u16; N]) -> [f32; N] {
        minifloat::widen_bf16(stored)
    }

    /// As [`minifloat::narrow_bf16`].
    #[inline(always)]
    unsafe fn narrow_bf16<const N: usize>(values: [f32; N], has_nans: bool) -> [u16; N] {
        minifloat::narrow_bf16(values, has_nans)
    }

    /// Converts from binary16.
    unsafe fn widen_f16<const N: usize>(halves: [u16; N]) -> [f32; N];

    /// Converts to binary16, rounding to nearest even and making NaNs canonical, if there may be any.
    unsafe fn narrow_f16<const N: usize>(values: [f32; N], has_nans: bool) -> [u16; N];
}
