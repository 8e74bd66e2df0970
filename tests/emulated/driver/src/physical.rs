//! Device memory with no address: handles from `cuMemCreate`, and their descriptors.

use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};

use emulated_machine::{Handles, Live, Resource, lock};

use crate::device;
use crate::driver::machine;
use crate::error::{Error, Result, require};
use crate::out::Out;

pub const GRANULARITY: usize = 2 << 20;
const PINNED: u32 = 1;
pub const ON_DEVICE: u32 = 1;
const POSIX_DESCRIPTOR: u32 = 1;

#[repr(C)]
pub struct Location {
    kind: u32,
    device: c_int,
}

/// How `CUmemAllocationProp` begins.
#[repr(C)]
pub struct Properties {
    kind: u32,
    handle_types: u32,
    location: Location,
}

/// What a handle stands for. A mapping keeps it, and can bring the handle back to life.
pub struct Physical {
    pub file: OwnedFd,
    pub bytes: usize,
    pub handle_types: u32,
    pub is_imported: bool,
    references: Mutex<Vec<Live>>,
}

static HANDLES: Handles<Physical> = Handles::new();

impl Location {
    pub fn device(&self) -> Result<usize> {
        require(self.kind == ON_DEVICE, Error::NOT_SUPPORTED)?;
        device::index(self.device)
    }
}

pub fn check_size(bytes: usize) -> Result {
    require(bytes > 0 && bytes.is_multiple_of(GRANULARITY), Error::INVALID_VALUE)
}

fn add(file: OwnedFd, bytes: usize, handle_types: u32, is_imported: bool) -> Result<usize> {
    let references = Mutex::default();
    retain(HANDLES.insert(Physical { file, bytes, handle_types, is_imported, references }))
}

/// Adds a reference.
pub fn retain(handle: usize) -> Result<usize> {
    let live = machine().ledger.track(Resource::MemoryHandle, format!("MemoryHandle {handle:#x}"));
    lock(&HANDLES.get(handle)?.references).push(live);
    Ok(handle)
}

/// Takes a handle to which the application has a reference.
pub fn get(handle: usize) -> Result<Arc<Physical>> {
    let physical = HANDLES.get(handle)?;
    let is_held = !lock(&physical.references).is_empty();
    require(is_held, Error::INVALID_VALUE).map(|()| physical)
}

/// Closes the memory's file, unless a reference or another holder of `physical` remains.
pub fn forget_if_unused(handle: usize, physical: Arc<Physical>) {
    // The table has the other one.
    if Arc::strong_count(&physical) == 2 && lock(&physical.references).is_empty() {
        let _ = HANDLES.remove(handle);
    }
}

pub fn granularity(out: Out<usize>, properties: Option<&Properties>) -> Result {
    properties.ok_or(Error::INVALID_VALUE)?.location.device()?;
    out.set(GRANULARITY)
}

pub fn create(out: Out<usize>, bytes: usize, properties: Option<&Properties>) -> Result {
    check_size(bytes)?;
    let properties = properties.filter(|it| it.kind == PINNED).ok_or(Error::INVALID_VALUE)?;
    let (device, types) = (properties.location.device()?, properties.handle_types);
    require(types & !POSIX_DESCRIPTOR == 0, Error::NOT_SUPPORTED)?;
    out.fill(|| add(machine().memory.create_unmapped(device, bytes)?, bytes, types, false))
}

pub fn release(handle: usize) -> Result {
    let physical = get(handle)?;
    lock(&physical.references).pop();
    forget_if_unused(handle, physical);
    Ok(())
}

pub fn export(out: Out<c_int>, handle: usize, kind: u32, flags: u64) -> Result {
    let physical = get(handle)?;
    let is_allowed = kind == POSIX_DESCRIPTOR && physical.handle_types & kind != 0;
    require(is_allowed && flags == 0 && !physical.is_imported, Error::INVALID_VALUE)?;
    // SAFETY: The file is open. Nothing says that the new descriptor closes on exec.
    out.fill(|| match unsafe { libc::dup(physical.file.as_raw_fd()) } {
        -1 => Err(Error::OPERATING_SYSTEM),
        descriptor => Ok(descriptor),
    })
}

/// # Safety
///
/// `descriptor` is open, if it is a descriptor at all.
pub unsafe fn import(out: Out<usize>, descriptor: usize, kind: u32) -> Result {
    require(kind == POSIX_DESCRIPTOR, Error::NOT_SUPPORTED)?;
    let descriptor = c_int::try_from(descriptor).map_err(|_| Error::INVALID_VALUE)?;
    // SAFETY: The caller's promise.
    let file = unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned();
    let file = file.map_err(|_| Error::OPERATING_SYSTEM)?;
    let (_, bytes) = machine().memory.describe(file.as_fd()).map_err(|_| Error::INVALID_VALUE)?;
    out.fill(|| add(file, bytes, POSIX_DESCRIPTOR, true))
}
