//! The loops that are compiled for each instruction set, and what a fold supplies to them.

use anyccl_hal::{QuantizedCopy, Sink};

use super::element::Element;
use super::path::Path;

/// Every method requires that the CPU has the instruction set.
pub trait Loops: Path {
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

    /// [`super::quantize::quantize`], compiled for this instruction set.
    unsafe fn quantize(copy: &QuantizedCopy, source: *const u8, sinks: &[Sink], count: usize);
}

/// How a block of the result comes from the sources.
pub trait Fold<E: Element> {
    /// Whether it is worth the code of loops for exactly two sources.
    const IS_COMMON: bool;
    /// Folds the blocks for which this one gives `None`.
    type Fallback: Fold<E>;

    /// # Safety
    ///
    /// The CPU has `P`, there is at least one source, the block lies within each, and the operand
    /// and the number of sources are ones that this fold is for.
    unsafe fn block<P: Path, const N: usize>(
        sources: &[*const u8],
        offset: usize,
        operand: u64,
    ) -> Option<[E::Stored; N]>;
}
