//! The limit on locked memory, which all that a card reads or writes counts against.

/// `ulimit -l` in bytes, if it is so low that a job could well reach it.
pub fn low_memory_limit() -> Option<u64> {
    const AMPLE: u64 = 1 << 30;
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: it only writes the limit.
    let is_known = unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit) } == 0;
    Some(limit.rlim_cur).filter(|&bytes| is_known && bytes < AMPLE)
}

/// What to add to the message for this error number.
pub fn hint(number: i32) -> String {
    match (number, low_memory_limit()) {
        (libc::ENOMEM | libc::EPERM, Some(bytes)) => {
            format!("; `ulimit -l` is {} KiB, and should be unlimited", bytes >> 10)
        }
        _ => String::new(),
    }
}
