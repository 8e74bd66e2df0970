//! Telling host memory from an address at which the CPU would fault, such as a GPU's.

use std::ffi::c_void;
use std::sync::atomic::{AtomicUsize, Ordering};

/// The smallest page of any system.
const PAGE_BYTES: usize = 4096;
const SETS: usize = 2048;

/// The last bytes of pages that were readable, so that a job's usual buffers cost no system call. A set
/// has two, the newer first, so that a call's input and output never evict each other.
static SEEN: [[AtomicUsize; 2]; SETS] = [const { [const { AtomicUsize::new(0) }; 2] }; SETS];

/// Whether the CPU can read `ptr`. A no is certain. A yes may be from before the page was unmapped.
#[inline(always)]
pub fn cpu_can_read(ptr: *const u8) -> bool {
    is_remembered(ptr) || ask_and_remember(ptr)
}

/// A page's set, and its last byte.
#[inline(always)]
fn entry(ptr: *const u8) -> (&'static [AtomicUsize; 2], usize) {
    let page = ptr.addr() / PAGE_BYTES;
    // Large buffers often lie a power of two apart.
    (&SEEN[(page ^ (page / SETS)) % SETS], ptr.addr() | (PAGE_BYTES - 1))
}

#[inline(always)]
fn is_remembered(ptr: *const u8) -> bool {
    let (set, last) = entry(ptr);
    set.iter().any(|seen| seen.load(Ordering::Relaxed) == last)
}

#[cold]
fn ask_and_remember(ptr: *const u8) -> bool {
    let can_read = ask_the_kernel(ptr);
    if can_read {
        remember(ptr);
    }
    can_read
}

fn remember(ptr: *const u8) {
    let ([newer, older], last) = entry(ptr);
    older.store(newer.swap(last, Ordering::Relaxed), Ordering::Relaxed);
}

fn ask_the_kernel(ptr: *const u8) -> bool {
    let down_to = |unit: usize| ptr.map_addr(|address| address & !(unit - 1)).cast::<c_void>();
    // SAFETY: neither call changes anything. The first reads no bytes, so memory checkers accept it,
    // but it also fails on old kernels and on drivers' mappings. The second reads the word that it
    // takes for a signal mask, and only then refuses its first argument.
    unsafe {
        let page = down_to(libc::sysconf(libc::_SC_PAGESIZE) as usize);
        if libc::madvise(page.cast_mut(), 1, libc::MADV_POPULATE_READ) == 0 {
            return true;
        }
        let word = down_to(8);
        libc::syscall(libc::SYS_rt_sigprocmask, -1, word, 0usize, 8usize);
        !word.is_null() && std::io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT)
    }
}

#[cfg(test)]
mod tests {
    use std::ptr;

    use super::*;

    #[test]
    fn it_tells_memory_from_a_reserved_range_and_from_nonsense() {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: the kernel picks the address, and nothing touches the page.
        let page = |access| unsafe { libc::mmap(ptr::null_mut(), 1, access, flags, -1, 0) };
        let (readable, reserved) = (page(libc::PROT_READ), page(libc::PROT_NONE));
        for _ in 0..2 {
            assert!(cpu_can_read(readable.cast::<u8>().wrapping_add(PAGE_BYTES - 1)));
            assert!(!cpu_can_read(reserved.cast()));
            for address in [0, 1, 0xff00 << 48, usize::MAX] {
                assert!(!cpu_can_read(ptr::without_provenance(address)), "{address:#x}");
            }
        }
    }

    #[test]
    fn two_buffers_are_both_remembered_however_far_apart() {
        // No process has memory here.
        let first = ptr::without_provenance::<u8>(0xfe00 << 48);
        for second in (12..48).map(|power| first.wrapping_add(1 << power)) {
            for buffer in [first, second, first, second] {
                (!is_remembered(buffer)).then(|| remember(buffer));
            }
            assert!(is_remembered(first) && is_remembered(second), "{second:?}");
        }
    }
}
