//! Copying bytes that another thread or process may be writing, as those of a window may be.
//!
//! A plain copy of such bytes is undefined behaviour, and so are atomics of different widths that
//! race. Relaxed atomics of one byte are right but slow, so assembly stands in for them: the processor's
//! wider moves give each byte a value that such an atomic could have given it.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use anyccl_os::HostTopology;

use super::path::LINE_BYTES;

const WORD_BYTES: usize = size_of::<u64>();
const VECTOR_BYTES: usize = 16;

/// Copies as if by relaxed atomic loads and stores of each byte, in any order. A later release store
/// publishes them all.
///
/// # Safety
///
/// The ranges are valid and apart. Whatever else uses them meanwhile does so atomically, byte by byte.
#[inline]
pub unsafe fn copy_relaxed(to: *mut u8, from: *const u8, bytes: usize) {
    // SAFETY: the contracts are the same, and each arm has enough bytes for its moves.
    unsafe {
        match bytes {
            ..WORD_BYTES => move_bytes(to, from, bytes),
            WORD_BYTES..VECTOR_BYTES => {
                for at in [0, bytes - WORD_BYTES] {
                    arch::move_word(to.add(at), from.add(at));
                }
            }
            _ if bytes <= 2 * LINE_BYTES => move_vectors(to, from, bytes),
            _ => copy_long(to, from, bytes),
        }
    }
}

/// The last vector may overlap the one before.
///
/// # Safety
///
/// As for [`copy_relaxed`], and there is at least a vector.
#[inline(always)]
unsafe fn move_vectors(to: *mut u8, from: *const u8, bytes: usize) {
    let last = bytes - VECTOR_BYTES;
    for at in (0..last).step_by(VECTOR_BYTES).chain([last]) {
        // SAFETY: the move lies within the ranges.
        unsafe { arch::move_vector(to.add(at), from.add(at)) };
    }
}

/// # Safety
///
/// As for [`copy_relaxed`], and there are at least two lines.
unsafe fn copy_long(to: *mut u8, from: *const u8, bytes: usize) {
    let head = to.addr().wrapping_neg() % LINE_BYTES;
    let (lines, tail) = ((bytes - head) / LINE_BYTES, (bytes - head) % LINE_BYTES);
    // As in a collective, once the two ranges fill three quarters of it.
    let bypass_cache = 2 * bytes > HostTopology::get().last_level_cache_bytes() / 4 * 3;
    // SAFETY: the three parts lie within the ranges, and the second starts a line of `to`.
    unsafe {
        if head > 0 {
            move_vectors(to, from, LINE_BYTES);
        }
        arch::move_lines(to.add(head), from.add(head), lines, bypass_cache);
        if tail > 0 {
            move_vectors(to.add(bytes - LINE_BYTES), from.add(bytes - LINE_BYTES), LINE_BYTES);
        }
    }
}

/// # Safety
///
/// As for [`copy_relaxed`].
#[inline]
unsafe fn move_bytes(to: *mut u8, from: *const u8, bytes: usize) {
    for nth in 0..bytes {
        // SAFETY: the caller's promise. The source is only loaded from.
        let [to, from] = unsafe { [to, from.cast_mut()].map(|it| AtomicU8::from_ptr(it.add(nth))) };
        to.store(from.load(Relaxed), Relaxed);
    }
}

#[cfg(target_arch = "x86_64")]
mod arch {
    use std::arch::asm;

    use super::LINE_BYTES;
    use crate::kernels::{strings, stripes};

    /// # Safety
    ///
    /// As for [`copy_relaxed`](super::copy_relaxed) of eight bytes.
    #[inline]
    pub unsafe fn move_word(to: *mut u8, from: *const u8) {
        // SAFETY: it touches only those bytes.
        unsafe {
            asm!(
                "mov {word}, [{from}]",
                "mov [{to}], {word}",
                to = in(reg) to, from = in(reg) from, word = out(reg) _,
                options(nostack, preserves_flags),
            );
        }
    }

    /// # Safety
    ///
    /// As for [`copy_relaxed`](super::copy_relaxed) of sixteen bytes.
    #[inline]
    pub unsafe fn move_vector(to: *mut u8, from: *const u8) {
        // SAFETY: it touches only those bytes.
        unsafe {
            asm!(
                "movups {vector}, [{from}]",
                "movups [{to}], {vector}",
                to = in(reg) to, from = in(reg) from, vector = out(xmm_reg) _,
                options(nostack, preserves_flags),
            );
        }
    }

    /// # Safety
    ///
    /// As for [`copy_relaxed`](super::copy_relaxed) of one line or more, and `to` starts a line.
    pub unsafe fn move_lines(to: *mut u8, from: *const u8, lines: usize, bypass_cache: bool) {
        let bytes = lines * LINE_BYTES;
        let wants_string =
            || bytes >= strings::SHORTEST_BYTES && strings::suits(from, to) && !stripes::pay();
        macro_rules! repeat {
            ([$($step:literal),+] $($last:literal)?) => {
                asm!(
                    "2:", $($step,)+ "add rsi, 64", "add rdi, 64", "sub rcx, 64", "jnz 2b", $($last,)?
                    inout("rdi") to => _, inout("rsi") from => _, inout("rcx") bytes => _,
                    clobber_abi("C"), options(nostack),
                )
            };
        }
        // SAFETY: each touches only those lines, with instructions that this processor has. The fence
        // orders stores that pass the cache as plain ones are.
        unsafe {
            if bypass_cache {
                repeat!([
                    "movups xmm0, [rsi]", "movups xmm1, [rsi + 16]",
                    "movups xmm2, [rsi + 32]", "movups xmm3, [rsi + 48]",
                    "movntps [rdi], xmm0", "movntps [rdi + 16], xmm1",
                    "movntps [rdi + 32], xmm2", "movntps [rdi + 48], xmm3"
                ] "sfence");
            } else if is_x86_feature_detected!("avx") && !wants_string() {
                repeat!([
                    "vmovups ymm0, [rsi]", "vmovups ymm1, [rsi + 32]",
                    "vmovaps [rdi], ymm0", "vmovaps [rdi + 32], ymm1"
                ] "vzeroupper");
            } else {
                strings::move_string(from, to, bytes);
            }
        }
    }
}

#[cfg(target_arch = "aarch64")]
mod arch {
    use std::arch::asm;

    /// # Safety
    ///
    /// As for [`copy_relaxed`](super::copy_relaxed) of eight bytes.
    #[inline]
    pub unsafe fn move_word(to: *mut u8, from: *const u8) {
        // SAFETY: it touches only those bytes.
        unsafe {
            asm!(
                "ldr {word}, [{from}]",
                "str {word}, [{to}]",
                to = in(reg) to, from = in(reg) from, word = out(reg) _,
                options(nostack, preserves_flags),
            );
        }
    }

    /// # Safety
    ///
    /// As for [`copy_relaxed`](super::copy_relaxed) of sixteen bytes.
    #[inline]
    pub unsafe fn move_vector(to: *mut u8, from: *const u8) {
        // SAFETY: it touches only those bytes.
        unsafe {
            asm!(
                "ldr {vector:q}, [{from}]",
                "str {vector:q}, [{to}]",
                to = in(reg) to, from = in(reg) from, vector = out(vreg) _,
                options(nostack, preserves_flags),
            );
        }
    }

    /// These processors notice a long run of stores, and pass the cache by themselves.
    ///
    /// # Safety
    ///
    /// As for [`copy_relaxed`](super::copy_relaxed) of one line or more.
    pub unsafe fn move_lines(to: *mut u8, from: *const u8, lines: usize, _bypass_cache: bool) {
        // SAFETY: it touches only those lines.
        unsafe {
            asm!(
                "2:",
                "ldp q0, q1, [{from}], #32",
                "ldp q2, q3, [{from}], #32",
                "stp q0, q1, [{to}], #32",
                "stp q2, q3, [{to}], #32",
                "subs {lines}, {lines}, #1",
                "b.ne 2b",
                to = inout(reg) to => _, from = inout(reg) from => _, lines = inout(reg) lines => _,
                out("v0") _, out("v1") _, out("v2") _, out("v3") _,
                options(nostack),
            );
        }
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod arch {
    use super::{LINE_BYTES, VECTOR_BYTES, WORD_BYTES, move_bytes};

    pub unsafe fn move_vector(to: *mut u8, from: *const u8) {
        // SAFETY: the caller's promise.
        unsafe { move_bytes(to, from, VECTOR_BYTES) }
    }

    pub unsafe fn move_word(to: *mut u8, from: *const u8) {
        // SAFETY: the caller's promise.
        unsafe { move_bytes(to, from, WORD_BYTES) }
    }

    pub unsafe fn move_lines(to: *mut u8, from: *const u8, lines: usize, _bypass_cache: bool) {
        // SAFETY: the caller's promise.
        unsafe { move_bytes(to, from, lines * LINE_BYTES) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_copies_every_length_at_every_alignment_and_nothing_more() {
        let longest = HostTopology::get().last_level_cache_bytes() + 77;
        let source: Vec<_> = (0..longest + LINE_BYTES).map(|nth| 1 + (nth % 251) as u8).collect();
        let check = |bytes: usize, to: usize, from: usize| {
            let mut copy = vec![0u8; to + bytes + LINE_BYTES];
            // SAFETY: both vectors have the range.
            unsafe { copy_relaxed(copy[to..].as_mut_ptr(), source[from..].as_ptr(), bytes) };
            assert!(copy[to..][..bytes] == source[from..][..bytes], "{bytes} from {from} to {to}");
            assert!(copy[..to].iter().chain(&copy[to + bytes..]).all(|&byte| byte == 0));
        };
        for bytes in (0..300).chain([4095, 4096, 70_001]) {
            (0..LINE_BYTES).for_each(|to| check(bytes, to, (to * 7 + bytes) % LINE_BYTES));
        }
        check(longest, 3, 10);
    }
}
