//! Allocating, mapping and locating memory.

use std::ffi::{c_uint, c_void};
use std::ptr::NonNull;

use anyccl_hal::{Error, Location, MemoryKind, Result};
use cudarc::driver::sys::CUpointer_attribute::*;
use cudarc::driver::sys::CUresult::*;
use cudarc::driver::sys::{
    CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTALLOC_PORTABLE, CU_MEMHOSTREGISTER_DEVICEMAP,
    CU_MEMHOSTREGISTER_PORTABLE, CUdeviceptr, CUmemorytype,
};

use crate::context::Context;
use crate::failure::{Outcome, output, unless};

pub fn non_null(address: CUdeviceptr) -> Result<NonNull<u8>> {
    NonNull::new(address as *mut u8)
        .ok_or_else(|| Error::Driver("the CUDA driver gave a null address".into()))
}

/// What the driver knows of an address.
pub enum Residence {
    Pageable,
    /// Allocated or registered host memory, whose two addresses may differ. The host's is zero if
    /// it was mapped for devices alone.
    Pinned {
        host: u64,
        device: CUdeviceptr,
    },
    Managed,
    Device,
}

impl Context {
    pub fn allocate(&self, bytes: usize, kind: MemoryKind) -> Result<NonNull<u8>> {
        // No machine has this much, and a driver may call it invalid or round it past zero.
        if bytes >= 1 << 56 {
            return Err(Error::OutOfMemory { bytes });
        }
        let flags = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: each only writes an address, and addresses have 64 bits.
        let address = self.fetch(|driver, address| unsafe {
            match kind {
                MemoryKind::Device => driver.cuMemAlloc_v2(address, bytes),
                MemoryKind::Pinned => driver.cuMemHostAlloc(address.cast(), bytes, flags),
                _ => unreachable!("every kind of this release is listed"),
            }
        });
        non_null(unless(CUDA_ERROR_OUT_OF_MEMORY, address)?.ok_or(Error::OutOfMemory { bytes })?)
    }

    /// # Safety
    ///
    /// As for [`anyccl_hal::Device::free`].
    pub unsafe fn free(&self, address: *mut u8, kind: MemoryKind) -> Outcome {
        // SAFETY: as promised.
        self.give_back(|driver| unsafe {
            match kind {
                MemoryKind::Device => driver.cuMemFree_v2(address as CUdeviceptr),
                MemoryKind::Pinned => driver.cuMemFreeHost(address.cast()),
                _ => unreachable!("every kind of this release is listed"),
            }
        })
    }

    /// # Safety
    ///
    /// As for [`anyccl_hal::Device::map_host`].
    pub unsafe fn map_host(&self, host: *mut c_void, bytes: usize) -> Result<NonNull<u8>> {
        let flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: as promised.
        let mapped = self.within(|driver| unsafe {
            driver.cuMemHostRegister_v2(host, bytes, flags)?;
            output(|address| driver.cuMemHostGetDevicePointer_v2(address, host, 0))
                .inspect_err(|_| _ = driver.cuMemHostUnregister(host))
        });
        // The driver calls a range invalid if the system will not pin its pages.
        let refusals = [
            CUDA_ERROR_INVALID_VALUE,
            CUDA_ERROR_NOT_SUPPORTED,
            CUDA_ERROR_NOT_PERMITTED,
            CUDA_ERROR_OPERATING_SYSTEM,
        ];
        non_null(mapped.map_err(|failure| match failure {
            _ if failure.is(CUDA_ERROR_OUT_OF_MEMORY) => Error::OutOfMemory { bytes },
            _ if refusals.into_iter().any(|code| failure.is(code)) => {
                Error::Unsupported(failure.to_string())
            }
            _ => failure.into(),
        })?)
    }

    pub fn residence(&self, address: CUdeviceptr) -> Outcome<Residence> {
        let (mut kind, mut is_managed, mut host, mut device) = (0_u32, 0_u32, 0_u64, 0_u64);
        let mut attributes = [
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CU_POINTER_ATTRIBUTE_IS_MANAGED,
            CU_POINTER_ATTRIBUTE_HOST_POINTER,
            CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
        ];
        let mut values: [*mut c_void; 4] = [
            (&raw mut kind).cast(),
            (&raw mut is_managed).cast(),
            (&raw mut host).cast(),
            (&raw mut device).cast(),
        ];
        // SAFETY: each value has room for its attribute, and any address may be asked about.
        let answer = self.within(|driver| unsafe {
            let count = attributes.len() as c_uint;
            driver.cuPointerGetAttributes(
                count,
                attributes.as_mut_ptr(),
                values.as_mut_ptr(),
                address,
            )
        });
        // Some drivers say this of an address that they do not know.
        if unless(CUDA_ERROR_INVALID_VALUE, answer)?.is_none() {
            return Ok(Residence::Pageable);
        }
        Ok(match kind {
            _ if is_managed != 0 => Residence::Managed,
            0 => Residence::Pageable,
            _ if kind != CUmemorytype::CU_MEMORYTYPE_HOST as u32 => Residence::Device,
            _ if device == 0 => Residence::Pageable,
            _ => Residence::Pinned { host, device },
        })
    }

    pub fn locate(&self, address: CUdeviceptr) -> Outcome<Location> {
        Ok(match self.residence(address)? {
            Residence::Pinned { host, device } if host == device => Location::Shared,
            Residence::Pinned { device, .. } if address == device => Location::Device,
            Residence::Pinned { .. } | Residence::Pageable => Location::Host,
            // On some systems the CPU may not touch it while a kernel runs.
            Residence::Managed => Location::Device,
            Residence::Device => {
                // Only the query for one attribute is documented to fail for want of access.
                // SAFETY: the attribute is an address.
                let reached = self.fetch(|driver, reached: *mut CUdeviceptr| unsafe {
                    let attribute = CU_POINTER_ATTRIBUTE_DEVICE_POINTER;
                    driver.cuPointerGetAttribute(reached.cast(), attribute, address)
                });
                match unless(CUDA_ERROR_INVALID_VALUE, reached)? {
                    Some(reached) if reached == address => Location::Device,
                    _ => Location::Unreachable,
                }
            }
        })
    }
}
