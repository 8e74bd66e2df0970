//! Undoing, for the length of a fold, a floating-point mode that the application has set: flushing
//! subnormals, another rounding direction or traps.

/// While it lives, the thread computes as IEEE 754 does by default.
///
/// The compiler takes the mode to be fixed, but a fold's arithmetic lies between its loads and its
/// stores, and those do not move across [`register::write`].
pub struct DefaultFloatMode {
    callers: register::Word,
}

impl DefaultFloatMode {
    /// Costs one register read when the mode is the default already.
    #[inline(always)]
    pub fn enter() -> Self {
        let callers = register::read();
        if !register::is_default(callers) {
            // SAFETY: this is the mode that Rust code expects.
            unsafe { register::write(register::DEFAULT) };
        }
        Self { callers }
    }
}

impl Drop for DefaultFloatMode {
    #[inline(always)]
    fn drop(&mut self) {
        if !register::is_default(self.callers) {
            // SAFETY: the thread had this mode before, and the kernel has finished.
            unsafe { register::write(self.callers) };
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    pub type Word = u32;
    pub const DEFAULT: Word = 0x1f80;
    const STATUS_FLAGS: Word = 0x3f;

    #[inline(always)]
    pub fn is_default(mxcsr: Word) -> bool {
        mxcsr & !STATUS_FLAGS == DEFAULT
    }

    #[inline(always)]
    pub fn read() -> Word {
        let mut mxcsr = 0;
        // SAFETY: it writes only the local.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut mxcsr, options(nostack, preserves_flags)) };
        mxcsr
    }

    #[inline(always)]
    pub unsafe fn write(mxcsr: Word) {
        // SAFETY: the caller vouches for the mode.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const mxcsr, options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    pub type Word = u64;
    pub const DEFAULT: Word = 0;

    #[inline(always)]
    pub fn is_default(fpcr: Word) -> bool {
        fpcr == DEFAULT
    }

    #[inline(always)]
    pub fn read() -> Word {
        let fpcr;
        // SAFETY: it only reads a register.
        unsafe { asm!("mrs {}, fpcr", out(reg) fpcr, options(nomem, nostack, preserves_flags)) };
        fpcr
    }

    #[inline(always)]
    pub unsafe fn write(fpcr: Word) {
        // SAFETY: the caller vouches for the mode.
        unsafe { asm!("msr fpcr, {}", in(reg) fpcr, options(nostack, preserves_flags)) };
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
compile_error!("anyccl supports x86-64 and aarch64");
