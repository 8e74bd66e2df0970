//! The NaN that a fold writes in place of any other.

use anyccl_hal::DataType;

/// The bits of a float type's canonical NaN, hidden from the compiler so that they stay in a register.
///
/// Given a constant, it selects NaN lanes with a masked load from read-only data. While no lane is NaN,
/// that load does not touch the page, and so never brings it back once the kernel has aged or dropped it.
/// An Intel processor then spends about a hundred cycles on each such load, for good.
#[inline(always)]
pub fn canonical(data_type: DataType) -> u64 {
    let mut bits = data_type.canonical_nan().unwrap_or_default();
    // SAFETY: there is no instruction.
    unsafe {
        std::arch::asm!("/* {} */", inout(reg) bits, options(pure, nomem, nostack, preserves_flags));
    }
    bits
}

/// Chooses between values that are both computed already, which vectorises.
#[inline(always)]
pub fn or<T>(nan: T, is_nan: bool, number: T) -> T {
    if is_nan { nan } else { number }
}
