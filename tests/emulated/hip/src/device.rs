//! Devices. A thread always has one, and its primary context stands for it.

use std::ffi::c_int;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use emulated_driver::context::{self, Context};
use emulated_driver::device::{MULTIPROCESSORS, PCI_DOMAIN, are_peers, index};
use emulated_driver::driver::{machine, visible};
use emulated_driver::error::{Error, Result, require};
use emulated_driver::out::{Out, write_text};
use emulated_driver::{ipc, memory, stream};

use crate::settings::settings;

const PCIE: u32 = 2;
const XGMI: u32 = 4;

/// A bit for each device that has had an allocation or a stream.
static ACTIVE: AtomicU64 = AtomicU64::new(0);
/// Once one device has failed, every call of the process gives its error.
static FAILURE: AtomicU32 = AtomicU32::new(0);

/// Refuses a call as `HIP_INIT_API` does, and gives a new thread device 0.
pub fn admit() -> Result {
    require(!visible().is_empty(), Error::NO_DEVICE)?;
    let failure = FAILURE.load(Relaxed);
    require(failure == 0, Error(failure))?;
    if Context::current().is_err_and(|error| error == Error::INVALID_CONTEXT) {
        set(0)
    } else {
        Ok(())
    }
}

pub fn note_failure(error: Error) {
    if error.is_sticky() {
        FAILURE.store(error.0, Relaxed);
    }
}

fn context_of(device: c_int) -> Result<usize> {
    Out::capture(|out| context::retain_primary(out, device))
}

pub fn set(device: c_int) -> Result {
    context::set_current(context_of(device)?)
}

/// Runs a call that makes the current device active. To choose a device does not.
pub fn activate(call: impl FnOnce() -> Result) -> Result {
    ACTIVE.fetch_or(1 << Context::current()?.device, Relaxed);
    call()
}

pub fn state(device: c_int, flags: Out<u32>, is_active: Out<c_int>) -> Result {
    is_active.offer((ACTIVE.load(Relaxed) >> index(device)? & 1) as c_int);
    flags.offer(0);
    Ok(())
}

/// It frees the device's memory and streams. Events and modules stay.
pub fn reset() -> Result {
    let device = Out::capture(context::get_device)?;
    context::reset_primary(device, |context| {
        [ipc::reclaim, memory::reclaim, stream::reclaim].iter().for_each(|it| it(context));
    })?;
    set(device)
}

pub fn enable_peer_access(peer: c_int, flags: u32) -> Result {
    require(are_peers(Context::current()?.device, index(peer)?), Error::INVALID_DEVICE)?;
    context::enable_peer_access(context_of(peer)?, flags)
}

pub fn link(device: c_int, peer: c_int, kind: Out<u32>, hops: Out<u32>) -> Result {
    require(index(device)? != index(peer)?, Error::INVALID_VALUE)?;
    let (its_kind, its_hops) = if settings().has_xgmi { (XGMI, 1) } else { (PCIE, 2) };
    kind.set(its_kind).and(hops.set(its_hops))
}

/// # Safety
///
/// `buffer` is null, or has room for `capacity` bytes.
pub unsafe fn pci_address(buffer: *mut u8, capacity: c_int, device: c_int) -> Result {
    let address = format!("{PCI_DOMAIN:04x}:{:02x}:00.0", 0x80 + index(device)?);
    require(!buffer.is_null() && capacity as usize > address.len(), Error::INVALID_VALUE)?;
    // SAFETY: The caller's promise.
    unsafe { write_text(&address, buffer, capacity as usize) };
    Ok(())
}

/// `out` is a `hipDeviceProp_tR0600`, of which most is left 0.
pub fn properties(out: Out<[u8; 1472]>, device: c_int) -> Result {
    let (device, mut properties) = (index(device)?, [0; 1472]);
    let mut put = |at: usize, bytes: &[u8]| properties[at..][..bytes.len()].copy_from_slice(bytes);
    put(0, format!("emulated HIP device {device}").as_bytes());
    put(256, &machine().uuid(device));
    put(288, &machine().settings.memory.to_ne_bytes());
    put(388, &MULTIPROCESSORS.to_ne_bytes());
    put(1160, format!("{:.64}:sramecc+:xnack-", settings().chip).as_bytes());
    out.set(properties)
}

pub fn capability(major: Out<c_int>, minor: Out<c_int>, device: c_int) -> Result {
    index(device).and(major.set(9)).and(minor.set(4))
}
