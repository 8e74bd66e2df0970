//! Asking for a cache line ahead of its use. Any address will do.

/// Starts to take a cache line from its readers, so that a later store need not wait for that.
#[inline]
pub fn prefetch_for_writing(line: *const u8) {
    // SAFETY: a prefetch has no effect that a program can see. Processors without `prefetchw` that
    // can run 64-bit Linux take it as a no-op.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
    }
}

/// Starts to fetch a cache line, so that a later load need not wait for that.
#[inline]
pub fn prefetch_for_reading(line: *const u8) {
    // SAFETY: a prefetch has no effect that a program can see.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetcht0 [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
    }
}
