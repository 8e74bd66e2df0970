//! Cross-memory attach: the kernel copies a payload out of the sender's ordinary memory.
//!
//! It may refuse at any time. The receiver then declines the message, and the sender fills its slot.

#[cfg(test)]
mod tests;

use std::sync::atomic::Ordering::Relaxed;

use anyccl_os::{random, seccomp};
use libc::{iovec, pid_t};

use crate::Connection;
use crate::ring::CmaFlags;

/// A random word in the sender's private memory. A process's number may pass to another, or be given
/// wrongly by a sandbox, so every read fetches this too.
#[derive(Debug)]
pub struct Cookie(#[expect(dead_code, reason = "the kernel reads it")] Box<u64>);

impl Cookie {
    pub fn post(flags: &CmaFlags) -> Option<Self> {
        let word = Box::new(u64::from_ne_bytes(random().ok()?));
        flags.cookie.store(*word, Relaxed);
        // A message's stamp publishes both.
        flags.cookie_address.store((&raw const *word).expose_provenance() as u64, Relaxed);
        Some(Self(word))
    }
}

/// The sender's process, as the receiver numbers it.
#[derive(Clone, Copy, Debug)]
pub struct Process(pid_t);

impl Process {
    /// Tells the sender that it may give addresses. `None` if it is in a container that cannot be seen
    /// into, or if this process would be killed for reading.
    pub fn enable(flags: &CmaFlags, connection: &Connection) -> Option<Self> {
        let process = connection.peer_process()?;
        is_safe_to_try().then(|| {
            flags.is_enabled.store(1, Relaxed);
            Self(process)
        })
    }

    /// Copies `len` bytes from `address` there to `place`, and says whether all came, from the sender.
    ///
    /// # Safety
    ///
    /// They may be written there.
    pub unsafe fn read(self, flags: &CmaFlags, address: u64, place: *mut u8, len: usize) -> bool {
        let span = |start: *mut u8, len| iovec { iov_base: start.cast(), iov_len: len };
        let far = |address: u64, len| span(std::ptr::without_provenance_mut(address as usize), len);
        let mut word = [0; size_of::<u64>()];
        let ours = [span(word.as_mut_ptr(), word.len()), span(place, len)];
        let theirs = [far(flags.cookie_address.load(Relaxed), word.len()), far(address, len)];
        // SAFETY: the caller's promise. The kernel checks the other process's addresses.
        let read =
            unsafe { libc::process_vm_readv(self.0, ours.as_ptr(), 2, theirs.as_ptr(), 2, 0) };
        usize::try_from(read) == Ok(word.len() + len)
            && u64::from_ne_bytes(word) == flags.cookie.load(Relaxed)
    }
}

/// Whether this thread outlives a read, which may still fail.
fn is_safe_to_try() -> bool {
    fn read_nothing() {
        // SAFETY: it has no ranges.
        unsafe { libc::process_vm_readv(0, std::ptr::null(), 0, std::ptr::null(), 0, 0) };
    }
    thread_local! {
        // SAFETY: that only makes a system call, which changes nothing.
        static IS_SAFE: bool = unsafe { seccomp::survives(read_nothing) };
    }
    IS_SAFE.with(|&is_safe| is_safe)
}
