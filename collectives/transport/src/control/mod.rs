//! The control plane's plumbing: its thread, its sockets, and who may use them.

pub mod address;
pub mod door;
pub mod handshake;
pub mod socket;
pub mod thread;

use std::io;

/// Bytes that nobody can guess.
pub fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    let mut filled = 0;
    while filled < N {
        let flags = rustix::rand::GetRandomFlags::empty();
        filled +=
            rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes[filled..], flags))?;
    }
    Ok(bytes)
}
