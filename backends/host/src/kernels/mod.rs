//! The copy and fold kernels, and the choice between their instruction sets.

#[cfg(target_arch = "aarch64")]
mod aarch64;
mod average;
mod compile;
mod copy;
mod element;
#[cfg(target_arch = "x86_64")]
mod float8;
#[cfg(target_arch = "x86_64")]
mod float8_pair;
mod float_mode;
mod fold;
mod lanes;
mod lines;
mod loops;
mod minifloat;
mod nan;
mod path;
mod quantize;
mod relaxed;
mod rule;
#[cfg(target_arch = "x86_64")]
mod strings;
#[cfg(target_arch = "x86_64")]
mod stripes;
mod table;
#[cfg(target_arch = "x86_64")]
mod vector;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::sync::OnceLock;

use anyccl_hal::{HostKernels, Keyword, QuantizedCopy, Reduction, Sink};

#[cfg(target_arch = "aarch64")]
use self::aarch64::Portable;
use self::float_mode::DefaultFloatMode;
use self::loops::Loops;
pub use self::relaxed::copy_relaxed;
#[cfg(target_arch = "x86_64")]
use self::x86::Portable;

anyccl_hal::keywords! {
    /// An instruction set that the kernels are compiled for, slowest first.
    pub enum Isa ("instruction set") {
        /// What every CPU of the target has: SSE2 on x86-64, NEON on aarch64.
        Portable = "portable",
        /// AVX2, F16C and FMA.
        Avx2 = "avx2",
        /// AVX-512 F, BW, DQ and VL.
        Avx512 = "avx512",
    }
}

impl Isa {
    /// The fastest that this CPU has.
    pub fn best() -> Self {
        Self::ALL.iter().copied().rfind(|isa| isa.kernels().is_some()).unwrap_or(Self::Portable)
    }

    /// This instruction set's kernels, if this CPU can run them.
    pub fn kernels(self) -> Option<&'static dyn HostKernels> {
        match self {
            Self::Portable => Some(&Kernels(Portable)),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 if x86::Avx2::detected() => Some(&Kernels(x86::Avx2)),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 if x86::Avx512::detected() => Some(&Kernels(x86::Avx512)),
            _ => None,
        }
    }
}

/// The fastest kernels that this CPU can run.
#[inline]
pub fn kernels() -> &'static dyn HostKernels {
    static BEST: OnceLock<&dyn HostKernels> = OnceLock::new();
    *BEST.get_or_init(|| Isa::best().kernels().unwrap_or(&Kernels(Portable)))
}

/// Made only for a path that the CPU has.
struct Kernels<P>(P);

// SAFETY: the loops stay within their ranges, and a fence follows every store that bypasses the cache.
unsafe impl<P: Loops> HostKernels for Kernels<P> {
    unsafe fn copy(&self, source: *const u8, sinks: &[Sink], bytes: usize) {
        // SAFETY: the CPU has `P`, and the caller vouches for the ranges.
        unsafe { copy::copy::<P>(source, sinks, bytes) }
    }

    unsafe fn reduce(
        &self,
        reduction: &Reduction,
        sources: &[*const u8],
        sinks: &[Sink],
        count: usize,
    ) {
        let _mode = DefaultFloatMode::enter();
        let (kernel, operand) = table::look_up::<P>(reduction, sources.len());
        // SAFETY: the CPU has `P`, and the caller vouches for the ranges.
        unsafe { kernel.run(sources, sinks, count, reduction.data_type.size(), operand) }
    }

    unsafe fn quantize(
        &self,
        copy: &QuantizedCopy,
        source: *const u8,
        sinks: &[Sink],
        count: usize,
    ) {
        let _mode = DefaultFloatMode::enter();
        // SAFETY: the CPU has `P`, and the caller vouches for the ranges.
        unsafe { P::quantize(copy, source, sinks, count) }
    }
}
