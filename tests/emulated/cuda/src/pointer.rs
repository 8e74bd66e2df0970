//! What the driver knows of an address.

use std::ffi::c_void;

use emulated_machine::{Kind, Span};

use emulated_driver::context::Context;
use emulated_driver::device::ordinal;
use emulated_driver::driver::machine;
use emulated_driver::error::{Error, Result, require};
use emulated_driver::memory::{POOL, is_managed, is_mapped};
use emulated_driver::physical::GRANULARITY;
use emulated_driver::virtual_memory::{NO_CONTEXT, handle_types, reservation_of};

const CONTEXT: u32 = 1;
const MEMORY_TYPE: u32 = 2;
const DEVICE_POINTER: u32 = 3;
const HOST_POINTER: u32 = 4;
const SYNC_MEMOPS: u32 = 6;
const BUFFER_ID: u32 = 7;
const IS_MANAGED: u32 = 8;
const DEVICE_ORDINAL: u32 = 9;
const IS_LEGACY_IPC_CAPABLE: u32 = 10;
const RANGE_START: u32 = 11;
const RANGE_SIZE: u32 = 12;
const MAPPED: u32 = 13;
const ALLOWED_HANDLE_TYPES: u32 = 14;
const MEMORY_POOL: u32 = 17;
const MAPPING_SIZE: u32 = 18;
const MAPPING_START: u32 = 19;

const TYPE_HOST: usize = 1;
const TYPE_DEVICE: usize = 2;
/// The ordinal that an unknown address has.
const NO_DEVICE: i32 = -2;

fn value(attribute: u32, address: usize) -> Result<usize> {
    match (attribute, reservation_of(address)) {
        (RANGE_START, Some(reserved)) => return Ok(reserved.start),
        (RANGE_SIZE, Some(reserved)) => return Ok(reserved.len()),
        _ => {}
    }
    let span = machine().memory.span(address, 1);
    let Span { region, offset, .. } = span.map_err(|_| Error::INVALID_VALUE)?;
    let home = region.kind.device();
    let has_context = ![NO_CONTEXT, POOL].contains(&region.owner);
    let start = address - offset;
    // Allocations are packed into blocks, which are what is mapped.
    let mapping = start - start % GRANULARITY..(start + region.bytes).next_multiple_of(GRANULARITY);
    Ok(match attribute {
        CONTEXT if has_context => region.owner,
        MEMORY_POOL if region.owner == POOL => POOL,
        CONTEXT | MEMORY_POOL | SYNC_MEMOPS => 0,
        MEMORY_TYPE if is_managed(&region) => TYPE_DEVICE,
        MEMORY_TYPE => home.map_or(TYPE_HOST, |_| TYPE_DEVICE),
        DEVICE_POINTER if is_mapped(&region, &*Context::current()?) => region.address + offset,
        HOST_POINTER if home.is_none() => region.alias + offset,
        IS_MANAGED => is_managed(&region).into(),
        BUFFER_ID => region.id as usize,
        // Memory of the host, or of a hidden device, counts as being with its context.
        DEVICE_ORDINAL => match home.and_then(ordinal) {
            Some(ordinal) => ordinal,
            None if !has_context => return Err(Error::INVALID_VALUE),
            None => ordinal(Context::get(region.owner)?.device).ok_or(Error::INVALID_VALUE)?,
        },
        IS_LEGACY_IPC_CAPABLE => (matches!(region.kind, Kind::Device(_)) && has_context).into(),
        ALLOWED_HANDLE_TYPES => handle_types(&region).unwrap_or(0) as usize,
        RANGE_START => start,
        RANGE_SIZE => region.bytes,
        MAPPING_START => mapping.start,
        MAPPING_SIZE => mapping.len(),
        MAPPED => 1,
        _ => return Err(Error::INVALID_VALUE),
    })
}

/// # Safety
///
/// `data` is null, or has room for the attribute's type.
unsafe fn write(data: *mut c_void, attribute: u32, value: usize) -> Result {
    require(!data.is_null(), Error::INVALID_VALUE)?;
    // SAFETY: The caller's promise.
    unsafe {
        match attribute {
            CONTEXT | DEVICE_POINTER | HOST_POINTER | BUFFER_ID | RANGE_START | RANGE_SIZE
            | MAPPING_START | MAPPING_SIZE | MEMORY_POOL | ALLOWED_HANDLE_TYPES => {
                data.cast::<usize>().write_unaligned(value);
            }
            MEMORY_TYPE
            | SYNC_MEMOPS
            | IS_MANAGED
            | DEVICE_ORDINAL
            | IS_LEGACY_IPC_CAPABLE
            | MAPPED => data.cast::<u32>().write_unaligned(value as u32),
            _ => return Err(Error::INVALID_VALUE),
        }
    }
    Ok(())
}

/// # Safety
///
/// As for [`write`].
pub unsafe fn attribute(data: *mut c_void, attribute: u32, address: usize) -> Result {
    // SAFETY: The caller's promise.
    unsafe { write(data, attribute, value(attribute, address)?) }
}

/// Unlike [`attribute`], it answers with null where there is no answer.
///
/// # Safety
///
/// Both arrays have `count` entries, and each of `data` suits [`write`].
pub unsafe fn attributes(
    count: u32,
    attributes: *const u32,
    data: *const *mut c_void,
    address: usize,
) -> Result {
    require(!attributes.is_null() && !data.is_null(), Error::INVALID_VALUE)?;
    // SAFETY: The caller's promise.
    (0..count as usize).try_for_each(|index| unsafe {
        let attribute = attributes.add(index).read();
        let value = match value(attribute, address) {
            Err(Error::INVALID_VALUE) if attribute == DEVICE_ORDINAL => NO_DEVICE as usize,
            Err(Error::INVALID_VALUE) => 0,
            other => other?,
        };
        write(data.add(index).read(), attribute, value)
    })
}
