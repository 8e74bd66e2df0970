//! Memory, and when it is coherent.

use std::collections::BTreeMap;
use std::sync::Mutex;

use emulated_driver::context::Context;
use emulated_driver::copy::{self, Declared::Any};
use emulated_driver::driver::machine;
use emulated_driver::error::{Error, Result, check_flags, require};
use emulated_driver::memory::{self, DEVICE_MAP, PORTABLE};
use emulated_driver::out::Out;
use emulated_driver::stream::Stream;
use emulated_driver::{capture_state, ipc, stream};
use emulated_machine::{Kind, Region, lock};

use crate::device::activate;
use crate::errors::{INVALID_DEVICE_POINTER, INVALID_MEMCPY_DIRECTION};
use crate::settings::settings;

const FINE_GRAINED: u32 = 1;
const UNCACHED: u32 = 3;
const HOST_UNCACHED: u32 = 1 << 28;
const REGISTER_UNCACHED: u32 = 1 << 31;
const COHERENT: u32 = 1 << 30;
const NON_COHERENT: u32 = 1 << 31;
const DEFAULT_DIRECTION: u32 = 4;

/// What regions were allocated with, by their ids. An import has its exporter's.
static FLAGS: Mutex<BTreeMap<u64, u32>> = Mutex::new(BTreeMap::new());

/// `hipIpcMemHandle_t`.
pub type IpcHandle = ipc::Handle;

pub fn flags(region: &Region) -> u32 {
    lock(&FLAGS).get(&region.id).copied().unwrap_or(0)
}

fn with_flags(out: Out<usize>, flags: u32, make: impl FnOnce(Out<usize>) -> Result) -> Result {
    out.fill(|| {
        let address = Out::capture(|out| activate(|| make(out)))?;
        lock(&FLAGS).extend(machine().memory.find(address).map(|region| (region.id, flags)));
        Ok(address)
    })
}

/// AMD promises coherence during a kernel only for fine-grained memory.
pub fn incoherence(region: &Region, device: usize) -> Option<&'static str> {
    let is_coherent = match (region.kind, flags(region)) {
        (Kind::Device(home) | Kind::Imported(home), flags) => home == device || flags != 0,
        (Kind::Pinned, flags) => {
            flags & NON_COHERENT == 0
                && (flags == 0 || flags & (COHERENT | DEVICE_MAP | HOST_UNCACHED) != 0)
        }
        (Kind::Registered, _) => true,
    };
    (!is_coherent).then_some("which is coarse-grained")
}

pub fn allocate(out: Out<usize>, bytes: usize, flags: u32) -> Result {
    require([0, FINE_GRAINED, UNCACHED].contains(&flags), Error::INVALID_VALUE)?;
    if bytes == 0 { out.set(0) } else { with_flags(out, flags, |out| memory::allocate(out, bytes)) }
}

pub fn free(address: usize) -> Result {
    if address == 0 { Ok(()) } else { memory::free(address) }
}

/// Every device can use it, whatever the flags say.
pub fn allocate_host(out: Out<usize>, bytes: usize, flags: u32) -> Result {
    const KINDS: u32 = COHERENT | NON_COHERENT | HOST_UNCACHED;
    check_flags(flags, PORTABLE | DEVICE_MAP | KINDS)?;
    require((flags & KINDS).count_ones() <= 1, Error::INVALID_VALUE)?;
    with_flags(out, flags, |out| memory::allocate_host(out, bytes, PORTABLE | DEVICE_MAP))
}

/// # Safety
///
/// The range stays mapped until it is unregistered.
pub unsafe fn register(address: usize, bytes: usize, flags: u32) -> Result {
    // SAFETY: The caller's promise.
    unsafe {
        memory::register(address, bytes, flags & !REGISTER_UNCACHED | PORTABLE | DEVICE_MAP)
    }?;
    lock(&FLAGS).extend(machine().memory.find(address).map(|region| (region.id, flags)));
    Ok(())
}

pub fn export(out: Out<IpcHandle>, address: usize) -> Result {
    require(settings().has_ipc, Error::INVALID_VALUE)?;
    let flags = machine().memory.find(address).map_or(0, |region| flags(&region));
    out.fill(|| {
        let mut handle = Out::capture(|out| ipc::export(out, address))?;
        handle.spare[0] = flags as u8;
        Ok(handle)
    })
}

pub fn import(out: Out<usize>, handle: IpcHandle, flags: u32) -> Result {
    let opened = with_flags(out, handle.spare[0].into(), |out| ipc::open(out, handle, flags));
    opened.map_err(|error| match error {
        Error::INVALID_VALUE | Error::INVALID_CONTEXT => error,
        _ => INVALID_DEVICE_POINTER,
    })
}

/// `ihipMemcpyCommand` moves a copy that touches only one device to that device's null stream, unless
/// the given stream is of that device. An import counts as its importer's.
fn pass_owners_null_stream(ends: [usize; 2], on: usize) -> Result {
    let owners = ends.map(|address| {
        let region = machine().memory.find(address).filter(|it| it.kind.device().is_some())?;
        Some(Context::get(region.owner).ok())
    });
    let owner = match owners {
        [Some(Some(owner)), None] | [None, Some(Some(owner))] => owner,
        [Some(Some(owner)), Some(Some(other))] if owner.device == other.device => owner,
        _ => return Ok(()),
    };
    let stream = Stream::get_even_if_captured(on)?;
    if owner.device != stream.context.device && capture_state::frontier(on).is_none() {
        let null = Stream::legacy(owner);
        for (first, second) in [(&*stream, &null), (&null, &*stream)] {
            let point = first.run(|| ());
            second.wait_until(move || point.reached());
        }
    }
    Ok(())
}

/// A copy of pageable memory ends before the call returns, in either direction.
///
/// # Safety
///
/// An address that the runtime does not know is `bytes` of the host's memory.
pub unsafe fn copy(to: usize, from: usize, bytes: usize, kind: u32, on: Option<usize>) -> Result {
    require(kind <= DEFAULT_DIRECTION, INVALID_MEMCPY_DIRECTION)?;
    pass_owners_null_stream([to, from], on.unwrap_or(stream::NULL))?;
    // SAFETY: The caller's promise.
    unsafe { copy::copy((to, Any), (from, Any), bytes, on) }?;
    let (on, is_pageable) = (on.unwrap_or(stream::NULL), machine().memory.find(from).is_none());
    if is_pageable && capture_state::frontier(on).is_none() {
        stream::synchronize(on)
    } else {
        Ok(())
    }
}
