//! Allocating, mapping and locating memory.

use std::ptr::{NonNull, null_mut};

use anyccl_hal::{Error, Location, MemoryKind, Result, StreamHandle};

use crate::context::Context;
use crate::current::session;
use crate::driver::{Address, Allocation, DeviceMemory, Driver, GraphHandle, Residence};
use crate::failure::FailureKind::{InvalidValue, OutOfMemory, Refused};
use crate::failure::{Outcome, unless};

pub fn non_null<D: Driver>(address: Address) -> Result<NonNull<u8>> {
    NonNull::new(address as *mut u8)
        .ok_or_else(|| Error::Driver(format!("the {} driver gave a null address", D::API)))
}

/// # Safety
///
/// The graph is live, and its context is current.
unsafe fn graph_allocations(driver: &impl Driver, graph: GraphHandle) -> Outcome<Vec<Allocation>> {
    let mut count = 0;
    // SAFETY: as promised, and there is room for `count` nodes.
    unsafe {
        driver.graph_nodes(graph, null_mut(), &mut count)?;
        let mut nodes = vec![null_mut(); count];
        if count > 0 {
            driver.graph_nodes(graph, nodes.as_mut_ptr(), &mut count)?;
        }
        nodes.iter().take(count).filter_map(|&it| driver.node_allocation(it).transpose()).collect()
    }
}

impl<D: Driver> Context<D> {
    pub fn allocate(&self, bytes: usize, kind: MemoryKind) -> Result<NonNull<u8>> {
        // No machine has this much, and a driver may call it invalid or round it past zero.
        if bytes >= 1 << 56 {
            return Err(Error::OutOfMemory { bytes });
        }
        // SAFETY: the context is current.
        let address = self.within(|driver| unsafe { driver.allocate(bytes, kind) });
        non_null::<D>(unless(OutOfMemory, address)?.ok_or(Error::OutOfMemory { bytes })?)
    }

    /// # Safety
    ///
    /// As for [`anyccl_hal::Device::free`].
    pub unsafe fn free(&self, address: *mut u8, kind: MemoryKind) -> Outcome {
        // SAFETY: as promised.
        self.when_no_stream_waits(|driver| unsafe { driver.free(address as Address, kind) })
    }

    /// # Safety
    ///
    /// As for [`anyccl_hal::Device::map_host`].
    pub unsafe fn map_host(&self, host: *mut u8, bytes: usize) -> Result<NonNull<u8>> {
        // SAFETY: as promised.
        let mapped = self.within(|driver| unsafe { driver.register_host(host, bytes) });
        non_null::<D>(mapped.map_err(|failure| match failure.kind {
            OutOfMemory => Error::OutOfMemory { bytes },
            // The driver calls a range invalid if the system will not pin its pages.
            InvalidValue | Refused => Error::Unsupported(failure.to_string()),
            _ => failure.into(),
        })?)
    }

    /// # Safety
    ///
    /// As for [`anyccl_hal::Device::unmap_host`].
    pub unsafe fn unmap_host(&self, host: *mut u8) -> Outcome {
        // SAFETY: as promised.
        self.when_no_stream_waits(|driver| unsafe { driver.unregister_host(host) })
    }

    pub fn residence(&self, address: Address) -> Outcome<Residence> {
        // SAFETY: any address may be asked about.
        let answer = self.within(|driver| unsafe { driver.residence(address) });
        Ok(unless(InvalidValue, answer)?.unwrap_or(Residence::Pageable))
    }

    /// One query settles the usual case, which is the device's own memory.
    pub fn locate_range(&self, address: Address) -> Outcome<(Location, usize)> {
        let is_own = |memory: &DeviceMemory| match memory.context {
            Some(context) => context == self.handle,
            None => memory.device == self.gpu.info.index && memory.is_reached,
        };
        match self.catalog.driver.device_memory(address, self.is_likely_current()) {
            Ok(Some(memory)) if is_own(&memory) => Ok((Location::Device, memory.bytes.max(1))),
            _ => session(|| self.locate(address)).map(|location| (location, 1)),
        }
    }

    /// # Safety
    ///
    /// As for [`anyccl_hal::Device::graph_bytes`].
    pub unsafe fn graph_bytes(&self, address: Address, stream: StreamHandle) -> Outcome<usize> {
        // SAFETY: as promised, and a graph lasts while it is being captured.
        unsafe {
            let Some(graph) = self.capture(stream)?.and_then(|it| it.graph) else { return Ok(0) };
            let allocations = self.within(|driver| graph_allocations(driver, graph))?;
            let own = allocations.iter().filter(|it| it.device == self.gpu.handle);
            // One that has been freed may have left its addresses to another.
            let holders = own.map(|it| &it.range).filter(|it| it.contains(&address));
            Ok(holders.map(|it| (it.end - address) as usize).max().unwrap_or(0))
        }
    }

    pub fn locate(&self, address: Address) -> Outcome<Location> {
        Ok(match self.residence(address)? {
            Residence::Pinned { host, device } if host == device => Location::Shared,
            Residence::Pinned { device, .. } if address == device => Location::Device,
            Residence::Pinned { .. } | Residence::Pageable => Location::Host,
            // On some systems the CPU may not touch it while a kernel runs.
            Residence::Managed => Location::Device,
            Residence::Device => {
                // SAFETY: it is device memory, which is only asked about.
                let reached = self.within(|driver| unsafe { driver.device_address(address) });
                match unless(InvalidValue, reached)? {
                    Some(reached) if reached == address => Location::Device,
                    _ => Location::Unreachable,
                }
            }
        })
    }
}
