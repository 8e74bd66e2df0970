//! Allocating, describing and freeing memory.

use std::ffi::c_void;
use std::sync::Arc;

use emulated_machine::{Kind, MemoryError, Region};
use level_zero_sys::*;

use crate::allocation::{Allocation, Origin, refusal};
use crate::call::{Failure, Out, Outcome, extensions, given, require, rule};
use crate::driver::{self, Driver, call};
use crate::reuse::Kept;
use crate::sharing;

/// The size of a device's pages, and the most alignment that it gives.
const PAGE: usize = 4096;
const RELAXED_LIMITS: ze_structure_type_t = ZE_STRUCTURE_TYPE_RELAXED_ALLOCATION_LIMITS_EXP_DESC;

fn check_layout(
    driver: &Driver,
    bytes: usize,
    alignment: usize,
    limits: Option<&ze_relaxed_allocation_limits_exp_desc_t>,
) -> Outcome {
    let is_relaxed = limits
        .is_some_and(|limits| limits.flags & ZE_RELAXED_ALLOCATION_LIMITS_EXP_FLAG_MAX_SIZE != 0);
    let fits = is_relaxed || bytes <= driver.allocation_limit();
    require(bytes > 0 && fits, ZE_RESULT_ERROR_UNSUPPORTED_SIZE)?;
    let is_given = alignment == 0 || PAGE.is_multiple_of(alignment);
    require(is_given, ZE_RESULT_ERROR_UNSUPPORTED_ALIGNMENT)
}

fn check_dma_buf(flags: ze_external_memory_type_flags_t) -> Outcome {
    require(flags == ZE_EXTERNAL_MEMORY_TYPE_FLAG_DMA_BUF, ZE_RESULT_ERROR_UNSUPPORTED_ENUMERATION)
}

pub unsafe extern "C" fn zeMemAllocDevice(
    context: ze_context_handle_t,
    desc: Option<&ze_device_mem_alloc_desc_t>,
    bytes: usize,
    alignment: usize,
    device: ze_device_handle_t,
    address: Out<usize>,
) -> ze_result_t {
    call("zeMemAllocDevice", |driver| {
        let (context, device) = (driver::context(context)?, driver.device(device)?.index);
        let (desc, address) = (given(desc)?, given(address)?);
        let is_valid = desc.stype == ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC && desc.ordinal == 0;
        require(is_valid, ZE_RESULT_ERROR_INVALID_ARGUMENT)?;
        let known = [
            RELAXED_LIMITS,
            ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_DESC,
            ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_IMPORT_FD,
        ];
        // SAFETY: the caller passes a chain in which each descriptor is what it says.
        let (limits, export, import) = unsafe {
            let [limits, export, import] = extensions(desc.pNext, known)?;
            (
                limits.cast::<ze_relaxed_allocation_limits_exp_desc_t>().as_ref(),
                export.cast::<ze_external_memory_export_desc_t>().as_ref(),
                import.cast::<ze_external_memory_import_fd_t>().as_ref(),
            )
        };
        check_layout(driver, bytes, alignment, limits)?;
        export.map_or(Ok(()), |export| check_dma_buf(export.flags))?;
        let region = match import {
            Some(import) => {
                check_dma_buf(import.flags)?;
                let region = sharing::import(driver, context, device, import.fd, bytes)?;
                if driver.profile.closes_imported_descriptors() {
                    // SAFETY: with this driver, the caller gives the descriptor away.
                    unsafe { libc::close(import.fd) };
                }
                region
            }
            None => (driver.machine.memory.allocate_device(device, bytes, context))
                .map_err(refusal(ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY))?,
        };
        let mut allocation = Allocation::new(region, Origin::Allocated, Some(device));
        allocation.is_exportable = export.is_some();
        address.write(driver.allocations.add(allocation));
        Ok(())
    })
}

/// The driver's own memory, or with `pages` the application's.
///
/// # Safety
///
/// The application keeps its pages mapped until it frees the allocation.
unsafe fn allocate_host(
    driver: &Driver,
    context: usize,
    pages: Option<usize>,
    bytes: usize,
) -> Outcome<Result<Arc<Region>, MemoryError>> {
    let memory = &driver.machine.memory;
    Ok(match (driver.reuse.take(bytes), pages) {
        (Some(Kept { range, is_mapping: true }), _) => {
            // SAFETY: this refuses pages that have gone.
            let region = unsafe { memory.register(range.start, range.len(), false, context) };
            rule(region.is_ok(), "it reuses the pages of a freed mapping, which have gone")?;
            region
        }
        (None, Some(start)) => {
            // SAFETY: the caller's promise, and this refuses any more that is not mapped.
            unsafe { memory.register(start, driver.profile.host_extent(bytes), false, context) }
        }
        _ => memory.allocate_host(bytes, context),
    })
}

/// Intel's driver exports its calls by name too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zeMemAllocHost(
    context: ze_context_handle_t,
    desc: Option<&ze_host_mem_alloc_desc_t>,
    bytes: usize,
    alignment: usize,
    address: Option<&mut usize>,
) -> ze_result_t {
    call("zeMemAllocHost", |driver| {
        let (context, desc, address) = (driver::context(context)?, given(desc)?, given(address)?);
        let is_valid = desc.stype == ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC;
        require(is_valid, ZE_RESULT_ERROR_INVALID_ARGUMENT)?;
        let known = [RELAXED_LIMITS, ZE_STRUCTURE_TYPE_EXTERNAL_MEMMAP_SYSMEM_EXT_DESC];
        // SAFETY: the caller passes a chain in which each descriptor is what it says.
        let (limits, mapping) = unsafe {
            let [limits, mapping] = extensions(desc.pNext, known)?;
            (
                limits.cast::<ze_relaxed_allocation_limits_exp_desc_t>().as_ref(),
                mapping.cast::<ze_external_memmap_sysmem_ext_desc_t>().as_ref(),
            )
        };
        check_layout(driver, bytes, alignment, limits)?;
        let region = match mapping {
            Some(mapping) => {
                require(driver.has_mapping_extension(), ZE_RESULT_ERROR_UNSUPPORTED_ENUMERATION)?;
                let (start, size) = (mapping.pSystemMemory as usize, mapping.size as usize);
                // SAFETY: it only reads a constant.
                let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
                let is_pages = (start | size).is_multiple_of(page) && size == bytes;
                require(is_pages, ZE_RESULT_ERROR_INVALID_ARGUMENT)?;
                // SAFETY: the caller keeps the range mapped until it frees the allocation.
                unsafe { driver.machine.memory.register(start, size, false, context) }
            }
            None => {
                // `allocHostMem` in `level_zero/core/source/context`, in every release.
                let uses_pages = desc.flags & ZEX_HOST_MEM_ALLOC_FLAG_USE_HOST_PTR != 0;
                // `UsmMemAllocPoolsManager::canBePooled` in `unified_memory_pooling.cpp`, 25.48, which
                // does not look for the application's pages, and adds pools without end.
                let is_pooled =
                    driver.pools_host_memory && bytes <= 2 << 20 && alignment.is_multiple_of(512);
                let pages = (uses_pages && driver.maps_host && !is_pooled).then_some(*address);
                // SAFETY: as above.
                unsafe { allocate_host(driver, context, pages, bytes) }?
            }
        };
        let region = region.map_err(refusal(ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY))?;
        let mut allocation = Allocation::new(region, Origin::Allocated, None);
        // The extension goes to `createUnifiedMemoryAllocation`, which serves one device: 26.31.
        allocation.is_for_first_device = mapping.is_some();
        *address = driver.allocations.add(allocation);
        Ok(())
    })
}

pub extern "C" fn zeMemFree(context: ze_context_handle_t, address: usize) -> ze_result_t {
    call("zeMemFree", |driver| {
        driver.release(driver::context(context)?, address, Origin::Allocated)
    })
}

pub unsafe extern "C" fn zeMemGetAllocProperties(
    context: ze_context_handle_t,
    address: usize,
    properties: Option<&mut ze_memory_allocation_properties_t>,
    device: Out<usize>,
) -> ze_result_t {
    call("zeMemGetAllocProperties", |driver| {
        let (context, properties) = (driver::context(context)?, given(properties)?);
        let is_valid = properties.stype == ZE_STRUCTURE_TYPE_MEMORY_ALLOCATION_PROPERTIES;
        require(is_valid, ZE_RESULT_ERROR_INVALID_ARGUMENT)?;
        // SAFETY: the caller passes a chain in which each descriptor is what it says.
        let export = unsafe {
            let [export] =
                extensions(properties.pNext, [ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_FD])?;
            export.cast::<ze_external_memory_export_fd_t>().as_mut()
        };
        // An imported pointer is in no context, so it is unknown, as it is to Intel's driver.
        let found = driver.allocations.find(address).filter(|found| found.region.owner == context);
        if let Some(export) = export {
            check_dma_buf(export.flags)?;
            export.fd = sharing::descriptor(found.as_deref().filter(|found| found.is_exportable))?;
        }
        let is_kept = driver.reuse.has_mapping(address);
        properties.r#type = if is_kept { ZE_MEMORY_TYPE_HOST } else { ZE_MEMORY_TYPE_UNKNOWN };
        let Some(found) = found else { return Ok(()) };
        properties.r#type = match found.region.kind {
            Kind::Device(_) | Kind::Imported(_) => ZE_MEMORY_TYPE_DEVICE,
            Kind::Pinned | Kind::Registered => ZE_MEMORY_TYPE_HOST,
        };
        (properties.id, properties.pageSize) = (found.region.id, PAGE as u64);
        if let Some(device) = device {
            device.write(found.device.map_or(0, |index| driver.devices[index].handle));
        }
        Ok(())
    })
}

pub extern "C" fn zeContextMakeMemoryResident(
    context: ze_context_handle_t,
    device: ze_device_handle_t,
    address: *mut c_void,
    bytes: usize,
) -> ze_result_t {
    call("zeContextMakeMemoryResident", |driver| {
        let (context, device) = (driver::context(context)?, driver.device(device)?.index);
        let found = driver.allocations.resolve(context, device, address as usize, bytes);
        let found = found.ok().flatten().ok_or(Failure::Code(ZE_RESULT_ERROR_INVALID_ARGUMENT))?;
        found.0.make_resident(device);
        Ok(())
    })
}
