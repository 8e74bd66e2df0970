//! Stream-ordered allocations: from each device's default pool, or by a graph.

use std::ffi::c_int;
use std::os::fd::AsFd;

use emulated_machine::Kind;

use crate::capture;
use crate::capture_state::frontier;
use crate::device::ordinal;
use crate::driver::machine;
use crate::error::{Error, Result};
use crate::graph::{self, Allocation};
use crate::memory::POOL;
use crate::out::Out;
use crate::physical::{GRANULARITY, ON_DEVICE};
use crate::stream::Stream;

/// `CUDA_MEM_ALLOC_NODE_PARAMS`.
#[repr(C)]
#[derive(Default)]
pub struct NodeParameters {
    _kinds: [u32; 2],
    location: [c_int; 2],
    _pool_and_access: [usize; 11],
    bytes: usize,
    address: usize,
}

/// The memory is there at once, or in a capture from the first replay on. `cuMemFree` frees it.
pub fn allocate(out: Out<usize>, bytes: usize, stream: usize) -> Result {
    let device = Stream::get_even_if_captured(stream)?.context.device;
    let Some(capture) = frontier(stream).map(|it| it.capture) else {
        return out.fill(|| Ok(machine().memory.allocate_device(device, bytes, POOL)?.address));
    };
    out.fill(|| {
        let address = machine().memory.reserve(bytes, GRANULARITY)?;
        capture::submit(stream, move |_| back(address, device, bytes))?;
        graph::note_allocation(capture.graph, Allocation { device, address, bytes })?;
        Ok(address)
    })
}

/// Gives a graph's allocation its memory, unless an earlier replay has.
fn back(address: usize, device: usize, bytes: usize) -> Result {
    let memory = &machine().memory;
    if memory.find(address).is_none() {
        memory.map(memory.create_unmapped(device, bytes)?.as_fd(), address, Kind::Device, POOL)?;
    }
    Ok(())
}

pub fn node_parameters(out: Out<NodeParameters>, node: usize) -> Result {
    let Allocation { device, address, bytes } =
        graph::allocation_of(node)?.ok_or(Error::INVALID_VALUE)?;
    let location = [ON_DEVICE as c_int, ordinal(device).ok_or(Error::INVALID_DEVICE)? as c_int];
    out.set(NodeParameters { location, bytes, address, ..Default::default() })
}
