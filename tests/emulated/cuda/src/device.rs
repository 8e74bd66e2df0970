//! What the devices say of themselves.

use std::ffi::c_int;

use crate::driver::{
    capability, has_green_contexts, has_nvlink, machine, registers_in_place, visible,
};
use crate::error::{Error, Result, require};
use crate::out::{Out, write_text};

pub use emulated_simt::{MOST_BLOCKS, MOST_THREADS};

pub const SHARED_BYTES: u32 = 48 << 10;
const THREADS_PER_MULTIPROCESSOR: u32 = 2048;
/// Few, so that modest buffers make a kernel stride.
const MULTIPROCESSORS: u32 = 16;

/// Far from those of real machines, whose sysfs would otherwise describe these devices.
const PCI_DOMAIN: u32 = 0xe3e3;

/// Each holds one block of a kernel that waits, as with 256 threads and over 128 registers.
pub fn usable_multiprocessors() -> u32 {
    if has_green_contexts() { MULTIPROCESSORS / 2 } else { MULTIPROCESSORS }
}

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

/// # Safety
///
/// `buffer` is null, or has room for `capacity` bytes.
pub unsafe fn name(buffer: *mut u8, capacity: c_int, device: c_int) -> Result {
    let name = format!("emulated CUDA device {}", index(device)?);
    require(!buffer.is_null() && capacity > 0, Error::INVALID_VALUE)?;
    // SAFETY: The caller's promise.
    unsafe { write_text(&name, buffer, capacity as usize) };
    Ok(())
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

pub fn peer_attribute(out: Out<c_int>, attribute: u32, device: c_int, peer: c_int) -> Result {
    let (device, peer) = (index(device)?, index(peer)?);
    require(device != peer, Error::INVALID_DEVICE)?;
    out.set(match attribute {
        1 => 0,                                                // PERFORMANCE_RANK
        2 | 4 => are_peers(device, peer).into(),               // ACCESS_SUPPORTED, and for arrays
        3 => (are_peers(device, peer) && has_nvlink()).into(), // NATIVE_ATOMIC_SUPPORTED
        _ => return Err(Error::INVALID_VALUE),
    })
}

pub fn attribute(out: Out<u32>, attribute: u32, device: c_int) -> Result {
    let device = index(device)?;
    out.set(match attribute {
        1..=3 => MOST_THREADS,   // MAX_THREADS_PER_BLOCK, MAX_BLOCK_DIM_X and _Y
        4 => 64,                 // MAX_BLOCK_DIM_Z
        5 => MOST_BLOCKS,        // MAX_GRID_DIM_X
        6 | 7 => 65535,          // MAX_GRID_DIM_Y and _Z
        8 => SHARED_BYTES,       // MAX_SHARED_MEMORY_PER_BLOCK
        10 => 32,                // WARP_SIZE
        16 => MULTIPROCESSORS,   // MULTIPROCESSOR_COUNT
        19 | 41 | 99 => 1,       // CAN_MAP_HOST_MEMORY, UNIFIED_ADDRESSING, HOST_REGISTER_SUPPORTED
        31 | 123 | 125 => 1, // CONCURRENT_KERNELS, CAN_USE_STREAM_WAIT_VALUE_NOR, IPC_EVENT_SUPPORTED
        33 => device as u32 + 1, // PCI_BUS_ID
        39 => THREADS_PER_MULTIPROCESSOR, // MAX_THREADS_PER_MULTIPROCESSOR
        50 => PCI_DOMAIN,    // PCI_DOMAIN_ID
        75 => capability() / 10, // COMPUTE_CAPABILITY_MAJOR
        76 => capability() % 10, // COMPUTE_CAPABILITY_MINOR
        91 => registers_in_place().into(), // CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM
        // The rest of CUDA 12.0's: features that the device lacks, and figures that it has none of.
        _ if (1..=129).contains(&attribute) => 0,
        _ => return Err(Error::INVALID_VALUE),
    })
}
