//! The one fold loop, from which every type, rule and instruction set is compiled.
//!
//! It works on blocks that fit in registers. A block is read from every source before it is written
//! to any sink, so a sink may be a source. `LINE` is the number of elements in 64 bytes, and
//! `SHORT` the number in 16.

use std::mem::transmute_copy;
use std::ops::Range;

use anyccl_hal::Sink;

use super::element::Element;
use super::lanes::lanes;
use super::lines;
use super::loops::{Fold, Loops};
use super::path::{LINE_BYTES, Line, Path};
use super::rule::Rule;

/// Takes sources, sinks, a range of byte offsets and the rule's operand.
pub type Loop = unsafe fn(&[*const u8], &[Sink], Range<usize>, u64);

/// One type and rule, compiled for one instruction set.
pub struct Kernel {
    pub body: Loop,
    pub edge: Loop,
}

impl Kernel {
    /// Folds `count` elements of every source into every sink.
    ///
    /// # Safety
    ///
    /// The CPU has the instruction set, and the rest is as for [`anyccl_hal::HostKernels::reduce`].
    #[inline(always)]
    pub unsafe fn run(
        &self,
        sources: &[*const u8],
        sinks: &[Sink],
        count: usize,
        element_bytes: usize,
        operand: u64,
    ) {
        let bytes = count * element_bytes;
        // SAFETY: every range lies within `bytes` and holds whole elements, and the fence follows.
        unsafe {
            if bytes < LINE_BYTES {
                return (self.edge)(sources, sinks, 0..bytes, operand);
            }
            let Range { start, end } = lines::whole_lines(sinks, bytes, element_bytes);
            if start > 0 {
                (self.edge)(sources, sinks, 0..start, operand);
            }
            (self.body)(sources, sinks, start..end, operand);
            if end < bytes {
                (self.edge)(sources, sinks, end..bytes, operand);
            }
        }
        lines::fence(sinks);
    }
}

/// Folds a range of whole lines.
///
/// # Safety
///
/// As for [`Kernel::run`]. The range is within every buffer, and [`lines::fence`] follows.
#[inline(always)]
pub unsafe fn fold_body<P: Loops, E: Element, R: Fold<E>, const LINE: usize>(
    sources: &[*const u8],
    sinks: &[Sink],
    range: Range<usize>,
    operand: u64,
) {
    // SAFETY: the contracts are the same.
    unsafe {
        // With fixed numbers of buffers their addresses stay in registers.
        match (sources, sinks) {
            (&[a, b], &[only]) if R::IS_COMMON => {
                fold_lines::<P, E, R, LINE>(&[a, b], &[only], range, operand);
            }
            (&[a, b], &[first, second]) if R::IS_COMMON => {
                fold_lines::<P, E, R, LINE>(&[a, b], &[first, second], range, operand);
            }
            _ => fold_lines::<P, E, R, LINE>(sources, sinks, range, operand),
        }
    }
}

/// # Safety
///
/// The CPU has `P`, and the bytes that it is given lie within every buffer.
#[inline(always)]
pub unsafe fn fold_lines<P: Loops, E: Element, R: Fold<E>, const LINE: usize>(
    sources: &[*const u8],
    sinks: &[Sink],
    range: Range<usize>,
    operand: u64,
) {
    const { assert!(size_of::<[E::Stored; LINE]>() == LINE_BYTES) };
    let mut offset = range.start;
    while offset < range.end {
        // SAFETY: the caller passes whole lines within every buffer, and a block is a line's size.
        unsafe {
            if let Some(block) = R::block::<P, LINE>(sources, offset, operand) {
                let line: Line = transmute_copy(&block);
                for &sink in sinks {
                    lines::store::<P>(sink, offset, line);
                }
            } else {
                fall_back::<P, E, R, LINE>(sources, sinks, offset, operand);
            }
        }
        offset += LINE_BYTES;
    }
}

/// Folds a range of bytes that is no longer than a line.
///
/// # Safety
///
/// As for [`Kernel::run`]. The range is within every buffer, and holds whole elements.
#[inline(always)]
pub unsafe fn fold_edge<P: Loops, E: Element, R: Fold<E>, const SHORT: usize>(
    sources: &[*const u8],
    sinks: &[Sink],
    range: Range<usize>,
    operand: u64,
) {
    // SAFETY: the contracts are the same.
    unsafe {
        let rest = fold_blocks::<P, E, R, SHORT>(sources, sinks, range, operand);
        fold_blocks::<P, E, R, 1>(sources, sinks, rest, operand);
    }
}

/// Folds as many blocks of `N` elements as the range holds, and returns the rest of it.
///
/// # Safety
///
/// The CPU has `P`, and the bytes that it is given lie within every buffer.
#[inline(always)]
unsafe fn fold_blocks<P: Loops, E: Element, R: Fold<E>, const N: usize>(
    sources: &[*const u8],
    sinks: &[Sink],
    mut range: Range<usize>,
    operand: u64,
) -> Range<usize> {
    while range.end - range.start >= size_of::<[E::Stored; N]>() {
        // SAFETY: the block is within the range, which is within every buffer.
        unsafe {
            if let Some(block) = R::block::<P, N>(sources, range.start, operand) {
                for sink in sinks {
                    keep_loop_scalar();
                    sink.ptr.add(range.start).cast::<[E::Stored; N]>().write_unaligned(block);
                }
            } else {
                fall_back::<P, E, R, N>(sources, sinks, range.start, operand);
            }
        }
        range.start += size_of::<[E::Stored; N]>();
    }
    range
}

/// Folds one block, in code that is kept out of the caller's loop.
///
/// # Safety
///
/// The CPU has `P`, and the block lies within every buffer.
#[cold]
#[inline(never)]
unsafe fn fall_back<P: Loops, E: Element, R: Fold<E>, const N: usize>(
    sources: &[*const u8],
    sinks: &[Sink],
    offset: usize,
    operand: u64,
) {
    let range = offset..offset + size_of::<[E::Stored; N]>();
    // SAFETY: the caller vouches for the block and the CPU.
    unsafe { P::fold_edge::<E, R::Fallback, N>(sources, sinks, range, operand) }
}

/// The fold that applies a [`Rule`] to each lane.
pub struct Lanewise<R>(R);

impl<E: Element, R: Rule<E::Wide>> Fold<E> for Lanewise<R> {
    const IS_COMMON: bool = R::IS_COMMON;
    type Fallback = Self;

    #[inline(always)]
    unsafe fn block<P: Path, const N: usize>(
        sources: &[*const u8],
        offset: usize,
        operand: u64,
    ) -> Option<[E::Stored; N]> {
        // SAFETY: there is at least one source, the block is within each, and the CPU has `P`.
        unsafe {
            let (&first, others) = sources.split_first().unwrap_unchecked();
            let mut folded = load::<P, E, N>(first.add(offset));
            for source in others {
                keep_loop_scalar();
                let next = load::<P, E, N>(source.add(offset));
                folded = lanes!(N, |lane| R::combine(folded[lane], next[lane]));
            }
            Some(E::narrow::<P, N>(lanes!(N, |lane| R::finish(folded[lane], operand)), true))
        }
    }
}

/// # Safety
///
/// The CPU has `P`, and the bytes that it is given lie within every buffer.
#[inline(always)]
pub unsafe fn load<P: Path, E: Element, const N: usize>(block: *const u8) -> [E::Wide; N] {
    // SAFETY: the caller vouches for the block and the CPU.
    unsafe { E::widen::<P, N>(block.cast::<[E::Stored; N]>().read_unaligned()) }
}

/// Stops the compiler from vectorising a loop over buffers, with gathers and scatters, in place of
/// the lanes inside it.
#[inline(always)]
pub fn keep_loop_scalar() {
    // SAFETY: there is no instruction.
    unsafe { std::arch::asm!("", options(nomem, nostack, preserves_flags)) };
}
