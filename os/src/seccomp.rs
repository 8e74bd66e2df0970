//! Finding out whether a seccomp filter kills for a system call, without being killed.

use std::ffi::{c_int, c_void};
use std::{fs, mem, ptr};

use crate::with_signals_blocked;

/// Before this release of Linux, a fatal signal also ends the processes that share its victim's memory.
const ISOLATES_SINCE: [u32; 2] = [5, 16];
const STACK_BYTES: usize = 64 << 10;

/// Whether this thread would outlive the system calls that `calls` makes, which may still fail.
///
/// # Safety
///
/// It does nothing but make system calls that change nothing, since it may run in a child that shares
/// this memory.
pub unsafe fn survives(calls: unsafe fn()) -> bool {
    // SAFETY: the caller's promise.
    has_no_filter() || (isolates_a_child() && unsafe { a_child_survives(calls) })
}

fn has_no_filter() -> bool {
    let says_none = |status: Vec<u8>| {
        let status = String::from_utf8_lossy(&status);
        status.lines().filter_map(|line| line.strip_prefix("Seccomp:")).all(|it| it.trim() == "0")
    };
    fs::read("/proc/thread-self/status").is_ok_and(says_none)
}

fn isolates_a_child() -> bool {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let numbers =
        release.split(|it: char| !it.is_ascii_digit()).map_while(|it| it.parse::<u32>().ok());
    numbers.ge(ISOLATES_SINCE)
}

/// The child inherits the filter. As with `posix_spawn`, it shares this memory, so that starting it is
/// quick and runs no fork handlers. Its end raises no `SIGCHLD`.
///
/// # Safety
///
/// As for [`survives`].
unsafe fn a_child_survives(mut calls: unsafe fn()) -> bool {
    extern "C" fn try_the_calls(calls: *mut c_void) -> c_int {
        // SAFETY: these change only this child's mask and limit, and the argument points to the function.
        unsafe {
            // The application's handler must not get the filter's signal.
            let mut all = mem::zeroed();
            libc::sigfillset(&mut all);
            libc::sigprocmask(libc::SIG_BLOCK, &all, ptr::null_mut());
            // Only this limit stops a core dump to a pipe too.
            libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 1, rlim_max: 1 });
            calls.cast::<unsafe fn()>().read()();
        }
        0
    }
    let mut stack = vec![0u128; STACK_BYTES / size_of::<u128>()];
    let (top, flags) = (stack.as_mut_ptr_range().end.cast(), libc::CLONE_VM | libc::CLONE_VFORK);
    // SAFETY: this thread is suspended until the child has ended, and so keeps its stack for it.
    with_signals_blocked(|| unsafe {
        let (child, mut status) =
            (libc::clone(try_the_calls, top, flags, (&raw mut calls).cast()), -1);
        child > 0 && libc::waitpid(child, &mut status, libc::__WCLONE) == child && status == 0
    })
}
