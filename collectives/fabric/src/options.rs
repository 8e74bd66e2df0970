//! What an endpoint is told before it is enabled.

use std::ffi::c_int;

use anyccl_hal::{MemoryApi, RdmaDevice};

use crate::card::Offer;
use crate::library::{Library, version};
use crate::object::Object;
use crate::sys::*;

/// Sets its options, and gives the device if messages can safely use its memory.
///
/// # Safety
///
/// The endpoint is open, and was made from `offer`.
pub unsafe fn configure(
    library: &Library,
    endpoint: &Object<fid_ep>,
    offer: Offer<'_>,
    device: Option<RdmaDevice>,
) -> Option<RdmaDevice> {
    // SAFETY: the caller's promise, and each option gets the type that it is documented to have.
    unsafe {
        // Ranks of one host have shared memory of their own, and EFA's rules out a wait object.
        if library.version >= version(1, 19) {
            set(endpoint, FI_OPT_SHARED_MEMORY_PERMITTED, false);
        }
        let device = device.filter(|_| offer.has_device_memory())?;
        let is_safe = match device.api {
            // A copy through CUDA can wait for the very kernel that waits for the message.
            MemoryApi::Cuda => {
                library.version >= version(1, 18)
                    && set(endpoint, FI_OPT_CUDA_API_PERMITTED, false) == 0
            }
            // Most providers lack the option, and have no other way.
            _ => [0, -FI_ENOPROTOOPT].contains(&set(
                endpoint,
                FI_OPT_FI_HMEM_P2P,
                FI_HMEM_P2P_REQUIRED,
            )),
        };
        is_safe.then_some(device)
    }
}

/// # Safety
///
/// The endpoint is open, and the option has this type.
unsafe fn set<T>(endpoint: &Object<fid_ep>, option: c_int, value: T) -> isize {
    // SAFETY: the caller's promise.
    unsafe {
        let (setopt, value) = ((*(*endpoint.get()).ops).setopt, (&raw const value).cast());
        setopt(endpoint.fid(), FI_OPT_ENDPOINT, option, value, size_of::<T>()) as isize
    }
}
