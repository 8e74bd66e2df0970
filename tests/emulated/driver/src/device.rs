//! What the devices say of themselves.

use std::ffi::c_int;

use crate::driver::{machine, visible};
use crate::error::{Error, Result};
use crate::out::Out;

pub use emulated_simt::{MOST_BLOCKS, MOST_THREADS};

pub const SHARED_BYTES: u32 = 48 << 10;
/// Few, so that modest buffers make a kernel stride.
pub const MULTIPROCESSORS: u32 = 16;

/// Far from those of real machines, whose sysfs would otherwise describe these devices.
pub const PCI_DOMAIN: u32 = 0xe3e3;

/// The machine's number for a `CUdevice`.
pub fn index(device: c_int) -> Result<usize> {
    let index = usize::try_from(device).ok().and_then(|ordinal| visible().get(ordinal));
    index.copied().ok_or(Error::INVALID_DEVICE)
}

/// The reverse, unless the device is hidden.
pub fn ordinal(index: usize) -> Option<usize> {
    visible().iter().position(|&it| it == index)
}

/// A device is not its own peer.
pub fn are_peers(device: usize, other: usize) -> bool {
    device != other && machine().settings.connected(device, other)
}

pub fn count(out: Out<c_int>) -> Result {
    out.set(visible().len() as c_int)
}

pub fn get(out: Out<c_int>, ordinal: c_int) -> Result {
    index(ordinal)?;
    out.set(ordinal)
}

pub fn uuid(out: Out<[u8; 16]>, device: c_int) -> Result {
    out.set(machine().uuid(index(device)?))
}

pub fn total_memory(out: Out<usize>, device: c_int) -> Result {
    index(device)?;
    out.set(machine().settings.memory)
}

pub fn can_access_peer(out: Out<c_int>, device: c_int, peer: c_int) -> Result {
    out.set(are_peers(index(device)?, index(peer)?).into())
}
