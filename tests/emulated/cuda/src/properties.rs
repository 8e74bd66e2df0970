//! What the devices say of themselves.

use std::ffi::c_int;

use emulated_driver::context::Context;
use emulated_driver::device::{
    MOST_BLOCKS, MOST_THREADS, MULTIPROCESSORS, PCI_DOMAIN, SHARED_BYTES, are_peers, index,
};
use emulated_driver::driver::registers_in_place;
use emulated_driver::error::{Error, Result, require};
use emulated_driver::out::{Out, write_text};

use crate::settings::{capability, has_nvlink, usable_multiprocessors};

const THREADS_PER_MULTIPROCESSOR: u32 = 2048;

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

/// `out` is a `CUdevResource`.
pub fn get_resource(handle: usize, out: Out<[u32; 36]>, kind: u32) -> Result {
    const SM_RESOURCE: u32 = 1;
    Context::get(handle)?;
    require(kind == SM_RESOURCE, Error::INVALID_VALUE)?;
    let mut resource = [0; 36];
    (resource[0], resource[24]) = (kind, usable_multiprocessors());
    out.set(resource)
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
