//! The calling thread's floating-point mode neither changes a result nor is changed.

use std::arch::asm;

use anyccl_hal::{DataType, HostKernels, Keyword};
use fastrand::Rng;

use crate::support::*;

/// MXCSR: flush to zero, denormals are zero, three rounding directions, and every trap enabled.
#[cfg(target_arch = "x86_64")]
const MODES: [u64; 6] = [0x9f80, 0x1fc0, 0x3f80, 0x5f80, 0x7f80, 0];

/// FPCR: flush to zero, three rounding directions, default NaN, and the other half precision.
#[cfg(target_arch = "aarch64")]
const MODES: [u64; 6] = [1 << 24, 1 << 22, 2 << 22, 3 << 22, 1 << 25, 1 << 26];

/// Sets the mode and returns the last one.
///
/// # Safety
///
/// The caller does no floating-point arithmetic until it has put the last one back.
unsafe fn swap_mode(mode: u64) -> u64 {
    let mut last = 0_u64;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the caller vouches for the mode.
    unsafe {
        asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &raw mut last, in(reg) &raw const mode);
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: the caller vouches for the mode.
    unsafe {
        asm!("mrs {}, fpcr", "msr fpcr, {}", inout(reg) last, in(reg) mode);
    }
    last
}

pub fn the_callers_float_mode_is_ignored_and_kept(kernels: &dyn HostKernels) {
    let mut rng = Rng::with_seed(8);
    for &data_type in DataType::ALL {
        let sources = random_sources(&mut rng, data_type, 2, 1023);
        for reduction in reductions(data_type) {
            for mode in MODES {
                // SAFETY: only the kernel computes with floats meanwhile.
                let (result, mode_after) = unsafe {
                    let usual = swap_mode(mode);
                    (fold(kernels, &reduction, &sources), swap_mode(usual))
                };
                assert_eq!(mode_after, mode, "{reduction:?}");
                assert_folded(&reduction, &sources, result.contents());
            }
        }
    }
}
