//! The little that differs between instruction sets. The compiler vectorises the rest.

use anyccl_hal::Sink;

use super::element::Element;
use super::fold::Fold;
use super::lines::Line;
use super::minifloat;

/// An instruction set. Every method requires that the CPU has it.
pub trait Path: Sized + Send + Sync + 'static {
    /// Whether a fused multiply-add is one instruction.
    const HAS_FMA: bool;

    /// [`super::fold::fold_body`], compiled for this instruction set.
    unsafe fn fold_body<E: Element, R: Fold<E>, const LINE: usize>(
        sources: &[*const u8],
        sinks: &[Sink],
        range: std::ops::Range<usize>,
        operand: u64,
    );

    /// [`super::fold::fold_edge`], compiled for this instruction set.
    unsafe fn fold_edge<E: Element, R: Fold<E>, const SHORT: usize>(
        sources: &[*const u8],
        sinks: &[Sink],
        range: std::ops::Range<usize>,
        operand: u64,
    );

    /// [`super::copy::copy_long`], compiled for this instruction set.
    unsafe fn copy_long(source: *const u8, sinks: &[Sink], bytes: usize);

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

/// Builds an array lane by lane. Unlike `array::from_fn` it is sure to be inlined, without which
/// the lanes would be compiled for the baseline instruction set.
macro_rules! lanes {
    ($count:expr, |$lane:ident| $value:expr) => {{
        let mut lanes = [Default::default(); $count];
        let mut $lane = 0;
        while $lane < $count {
            lanes[$lane] = $value;
            $lane += 1;
        }
        lanes
    }};
}
pub(super) use lanes;

/// Defines the methods of a [`Path`] that compile the shared source, with these attributes.
macro_rules! entry_points {
    ($(#[$features:meta])?) => {
        $(#[$features])?
        unsafe fn fold_body<E: Element, R: Fold<E>, const LINE: usize>(
            sources: &[*const u8],
            sinks: &[Sink],
            range: std::ops::Range<usize>,
            operand: u64,
        ) {
            // SAFETY: the contracts are the same.
            unsafe { super::fold::fold_body::<Self, E, R, LINE>(sources, sinks, range, operand) }
        }

        $(#[$features])?
        #[inline(never)]
        unsafe fn fold_edge<E: Element, R: Fold<E>, const SHORT: usize>(
            sources: &[*const u8],
            sinks: &[Sink],
            range: std::ops::Range<usize>,
            operand: u64,
        ) {
            // SAFETY: the contracts are the same.
            unsafe { super::fold::fold_edge::<Self, E, R, SHORT>(sources, sinks, range, operand) }
        }

        $(#[$features])?
        #[inline(never)]
        unsafe fn copy_long(source: *const u8, sinks: &[Sink], bytes: usize) {
            // SAFETY: the contracts are the same.
            unsafe { super::copy::copy_long::<Self>(source, sinks, bytes) }
        }
    };
}
pub(super) use entry_points;
