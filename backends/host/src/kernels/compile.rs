//! Compiling the shared loops for one instruction set.

/// Implements [`Loops`](super::loops::Loops) for a path, with these attributes.
macro_rules! compile_loops {
    ($(#[$features:meta])? $path:ty) => {
        impl super::loops::Loops for $path {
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

            $(#[$features])?
            #[inline(never)]
            unsafe fn quantize(
                copy: &anyccl_hal::QuantizedCopy,
                source: *const u8,
                sinks: &[Sink],
                count: usize,
            ) {
                // SAFETY: the contracts are the same.
                unsafe { super::quantize::quantize::<Self>(copy, source, sinks, count) }
            }
        }
    };
}
pub(super) use compile_loops;
