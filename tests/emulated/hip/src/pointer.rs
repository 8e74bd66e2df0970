//! What the runtime knows of an address.

use emulated_driver::context::Context;
use emulated_driver::device::ordinal;
use emulated_driver::driver::machine;
use emulated_driver::error::{Error, Result, require};
use emulated_driver::memory::is_managed;
use emulated_machine::{Kind, Span};

use crate::memory::flags;

/// An attribute's value, and how many bytes of it are written. `hip_memory.cpp` has the widths.
fn attribute(which: u32, span: Option<&Span>) -> Option<(usize, usize)> {
    let width = match which {
        3 | 4 | 11 => 8,
        2 | 7 | 9 | 12 | 16 => 4,
        8 | 13 => 1,
        _ => return None,
    };
    let Some(Span { region, offset, .. }) = span else {
        return Some((if which == 9 { -2_isize as usize } else { 0 }, width));
    };
    let is_on_host = region.kind.device().is_none();
    let value = match which {
        2 => 2 - usize::from(is_on_host), // MEMORY_TYPE
        // DEVICE_POINTER, whether or not the current device has access.
        3 => region.address + offset,
        4 if is_on_host => region.alias + offset, // HOST_POINTER
        7 => region.id as usize,                  // BUFFER_ID
        8 => is_managed(region).into(),           // IS_MANAGED
        // DEVICE_ORDINAL, which for an import is the importer's.
        9 => match region.kind {
            Kind::Device(home) => ordinal(home)?,
            _ => ordinal(Context::get(region.owner).ok()?.device)?,
        },
        11 if is_on_host => region.alias, // RANGE_START_ADDR
        11 => region.address,
        12 => region.bytes, // RANGE_SIZE
        13 => 1,            // MAPPED
        16 if !matches!(region.kind, Kind::Imported(_)) => flags(region) as usize, // ACCESS_FLAGS
        _ => 0,
    };
    Some((value, width))
}

/// It succeeds even if an attribute is not supported, or the address is unknown.
///
/// # Safety
///
/// Both arrays have `count` entries, and each of `data` has room for its attribute.
pub unsafe fn attributes(
    count: u32,
    which: *const u32,
    data: *const *mut u8,
    address: usize,
) -> Result {
    require(
        count > 0 && !which.is_null() && !data.is_null() && address != 0,
        Error::INVALID_VALUE,
    )?;
    let span = machine().memory.span(address, 1).ok();
    for index in 0..count as usize {
        // SAFETY: The caller's promise.
        unsafe {
            if let Some((value, width)) = attribute(*which.add(index), span.as_ref()) {
                data.add(index).read().copy_from(value.to_le_bytes().as_ptr(), width);
            }
        }
    }
    Ok(())
}
