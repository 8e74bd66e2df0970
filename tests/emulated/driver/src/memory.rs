//! Allocating, registering and freeing, and what a context's work may reach.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use emulated_machine::{AccessError, Kind, MemoryError, Region, Span, lock, violation};

use crate::call_name::call_in_progress;
use crate::context::{Context, count_as_leaked};
use crate::driver::{machine, registers_in_place};
use crate::error::{Error, Result, check_flags, require};
use crate::out::Out;
use crate::virtual_memory::{NO_CONTEXT, has_access};

pub const PORTABLE: u32 = 1;
pub const DEVICE_MAP: u32 = 2;
const WRITE_COMBINED: u32 = 4;
const IO_MEMORY: u32 = 4;
const READ_ONLY: u32 = 8;
/// No call takes this flag.
const MANAGED: u32 = 1 << 31;

/// The owner of memory from a pool, which belongs to no context. It is also the pool's handle.
pub const POOL: usize = 1;

/// The flags of each host region, by its id.
static FLAGS: Mutex<BTreeMap<u64, u32>> = Mutex::new(BTreeMap::new());

/// Held while a free waits for the streams.
static FREEING: Mutex<()> = Mutex::new(());

/// A driver may take no new work while a free waits.
pub fn let_frees_end() {
    drop(lock(&FREEING));
}

fn has_flag(region: &Region, flag: u32) -> bool {
    lock(&FLAGS).get(&region.id).is_some_and(|flags| flags & flag != 0)
}

pub fn is_managed(region: &Region) -> bool {
    has_flag(region, MANAGED)
}

/// Whether kernels in `context` can use `region`, at its device address.
pub fn is_mapped(region: &Region, context: &Context) -> bool {
    let is_own = region.owner == context.handle();
    match region.kind {
        _ if region.owner == NO_CONTEXT => has_access(region, context.device),
        Kind::Device(home) if region.owner == POOL => home == context.device,
        Kind::Device(_) => context.reaches(region.owner),
        Kind::Imported(_) => is_own,
        Kind::Pinned => true,
        Kind::Registered => has_flag(region, DEVICE_MAP) && (is_own || has_flag(region, PORTABLE)),
    }
}

/// Finds a range that kernels, memsets, signals and waits in `context` can use.
pub fn reach(
    context: &Context,
    address: usize,
    bytes: usize,
) -> std::result::Result<Span, AccessError> {
    let span = machine().memory.span(address, bytes)?;
    if span.region.address + span.offset == address && is_mapped(&span.region, context) {
        return Ok(machine().memory.as_reached_by(context.device, span));
    }
    Err(match span.region.kind.device() {
        Some(_) => AccessError::NoPeerAccess(span.region),
        None => AccessError::Pageable(address),
    })
}

/// What the call in progress returns for a bad range. A dangling pointer is undefined behaviour.
pub fn refuse(error: AccessError) -> Error {
    let cause = format!("{}: {error}", call_in_progress());
    match error {
        AccessError::Unallocated(_) => violation(cause),
        _ => Error::INVALID_VALUE.because(cause),
    }
}

/// Checks, as work runs, that the memory of an import is still its exporter's to give.
pub fn check_exporter(region: &Region, user: &str) {
    if region.is_orphaned() {
        violation(format!("{user} uses {region}, which its exporter has freed"));
    }
}

pub fn allocate(out: Out<usize>, bytes: usize) -> Result {
    let context = Context::current()?;
    out.fill(|| {
        Ok(machine().memory.allocate_device(context.device, bytes, context.handle())?.address)
    })
}

pub fn allocate_host(out: Out<usize>, bytes: usize, flags: u32) -> Result {
    Context::current()?;
    check_flags(flags, PORTABLE | DEVICE_MAP | WRITE_COMBINED)?;
    require(flags & WRITE_COMBINED == 0, Error::NOT_SUPPORTED)?;
    allocate_on_host(out, bytes, flags)
}

/// It never migrates.
pub fn allocate_managed(out: Out<usize>, bytes: usize) -> Result {
    allocate_on_host(out, bytes, MANAGED)
}

fn allocate_on_host(out: Out<usize>, bytes: usize, flags: u32) -> Result {
    let context = Context::current()?;
    out.fill(|| {
        let region = machine().memory.allocate_host(bytes, context.handle())?;
        lock(&FLAGS).insert(region.id, flags);
        Ok(region.address)
    })
}

/// # Safety
///
/// The range stays mapped until it is unregistered.
pub unsafe fn register(address: usize, bytes: usize, flags: u32) -> Result {
    let context = Context::current()?;
    check_flags(flags, PORTABLE | DEVICE_MAP | IO_MEMORY | READ_ONLY)?;
    require(flags & (IO_MEMORY | READ_ONLY) == 0, Error::NOT_SUPPORTED)?;
    // SAFETY: The caller's promise.
    match unsafe {
        machine().memory.register(address, bytes, !registers_in_place(), context.handle())
    } {
        Ok(region) => _ = lock(&FLAGS).insert(region.id, flags),
        Err(MemoryError::Overlaps(other)) if other.kind == Kind::Pinned => {
            return Err(Error::INVALID_VALUE);
        }
        Err(error) => return Err(error.into()),
    }
    Ok(())
}

pub fn free(address: usize) -> Result {
    Context::current()?;
    let region = machine().memory.find(address).filter(|region| region.address == address);
    let region = region.filter(|region| {
        is_managed(region) || matches!(region.kind, Kind::Device(_)) && region.owner != NO_CONTEXT
    });
    release(&*region.ok_or(Error::INVALID_VALUE)?)
}

pub fn free_host(address: usize) -> Result {
    release(&*host_region(address, Kind::Pinned, Error::INVALID_VALUE)?)
}

pub fn unregister(address: usize) -> Result {
    release(&*host_region(address, Kind::Registered, Error::HOST_MEMORY_NOT_REGISTERED)?)
}

/// The region of that kind that starts at a host address.
fn host_region(address: usize, kind: Kind, missing: Error) -> Result<Arc<Region>> {
    Context::current()?;
    let region = machine().memory.find(address).filter(|it| it.kind == kind && !is_managed(it));
    let region = region.ok_or(missing)?;
    require(region.alias == address, Error::INVALID_VALUE)?;
    Ok(region)
}

/// Waits for every stream of the process, and then gives up `region`.
pub fn release(region: &Region) -> Result {
    let freeing = lock(&FREEING);
    machine().queues.wait_for_all(None);
    drop(freeing);
    lock(&FLAGS).remove(&region.id);
    require(machine().memory.release(region), Error::INVALID_VALUE)
}

pub fn device_pointer(out: Out<usize>, host: usize, flags: u32) -> Result {
    let context = Context::current()?;
    check_flags(flags, 0)?;
    let Span { region, offset, .. } =
        machine().memory.span(host, 1).map_err(|_| Error::INVALID_VALUE)?;
    let is_usable = has_flag(&region, DEVICE_MAP) && is_mapped(&region, &context);
    require(is_usable && region.alias + offset == host, Error::INVALID_VALUE)?;
    out.set(region.address + offset)
}

pub fn address_range(start: Out<usize>, bytes: Out<usize>, address: usize) -> Result {
    Context::current()?;
    let region = machine().memory.find(address).filter(|region| region.kind.device().is_some());
    let region = region.ok_or(Error::NOT_FOUND)?;
    start.offer(region.address);
    bytes.offer(region.bytes);
    Ok(())
}

pub fn info(available: Out<usize>, total: Out<usize>) -> Result {
    available.offer(machine().memory.available(Context::current()?.device));
    total.offer(machine().settings.memory);
    Ok(())
}

pub fn reclaim(context: usize) {
    for region in machine().memory.owned_by(context) {
        lock(&FLAGS).remove(&region.id);
        machine().memory.release(&region);
        count_as_leaked(region.kind.resource(), region);
    }
}
