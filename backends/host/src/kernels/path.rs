//! The little that differs between instruction sets. The compiler vectorises the rest.

use anyccl_hal::Sink;

use super::element::Element;
use super::lines::Line;
use super::minifloat;
use super::rule::Rule;

/// An instruction set. Every method requires that the CPU has it.
pub trait Path: Sized + Send + Sync + 'static {
    /// [`super::fold::fold`], compiled for this instruction set.
    unsafe fn fold<E: Element, R: Rule<E::Wide>, const LINE: usize, const SHORT: usize>(
        sources: &[*const u8],
        sinks: &[Sink],
        bytes: usize,
        operand: u64,
    );

    /// [`super::fold::fold_edge`], compiled for this instruction set.
    unsafe fn fold_edge<E: Element, R: Rule<E::Wide>, const SHORT: usize>(
        sources: &[*const u8],
        sinks: &[Sink],
        range: std::ops::Range<usize>,
        operand: u64,
    );

    /// [`super::copy::copy_long`], compiled for this instruction set.
    unsafe fn copy_long(source: *const u8, sinks: &[Sink], bytes: usize);

    /// Writes a whole cache line, at its aligned address, without keeping it in the cache.
    unsafe fn stream(destination: *mut Line, line: Line);

    /// Converts from binary16.
    #[inline(always)]
    unsafe fn widen_f16<const N: usize>(halves: [u16; N]) -> [f32; N] {
        lanes!(N, |lane| minifloat::widen_f16(halves[lane]))
    }

    /// Converts to binary16, rounding to nearest even and making NaNs canonical.
    #[inline(always)]
    unsafe fn narrow_f16<const N: usize>(values: [f32; N]) -> [u16; N] {
        lanes!(N, |lane| minifloat::F16.narrow(values[lane]) as u16)
    }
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
        unsafe fn fold<E: Element, R: Rule<E::Wide>, const LINE: usize, const SHORT: usize>(
            sources: &[*const u8],
            sinks: &[Sink],
            bytes: usize,
            operand: u64,
        ) {
            // SAFETY: the contracts are the same.
            unsafe { super::fold::fold::<Self, E, R, LINE, SHORT>(sources, sinks, bytes, operand) }
        }

        $(#[$features])?
        #[inline(never)]
        unsafe fn fold_edge<E: Element, R: Rule<E::Wide>, const SHORT: usize>(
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
#[cfg(target_arch = "x86_64")]
pub(super) use entry_points;

/// The target's baseline.
pub struct Portable;

impl Path for Portable {
    entry_points!();

    #[inline(always)]
    unsafe fn stream(destination: *mut Line, line: Line) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a line is four vectors, and the caller vouches for the address.
        unsafe {
            use std::arch::x86_64::{__m128i, _mm_stream_si128};
            let vectors = std::mem::transmute::<Line, [__m128i; 4]>(line);
            for (index, vector) in vectors.into_iter().enumerate() {
                _mm_stream_si128(destination.cast::<__m128i>().add(index), vector);
            }
        }
        #[cfg(target_arch = "aarch64")]
        // SAFETY: a line is four vectors, and the caller vouches for the address.
        unsafe {
            let [a, b, c, d] =
                std::mem::transmute::<Line, [std::arch::aarch64::uint8x16_t; 4]>(line);
            std::arch::asm!(
                "stnp {a:q}, {b:q}, [{destination}]",
                "stnp {c:q}, {d:q}, [{destination}, #32]",
                a = in(vreg) a, b = in(vreg) b, c = in(vreg) c, d = in(vreg) d,
                destination = in(reg) destination,
                options(nostack, preserves_flags),
            );
        }
    }
}
