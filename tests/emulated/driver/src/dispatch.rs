//! What surrounds every call.

use std::ffi::{CStr, c_char};

use crate::context::Context;
use crate::error::{Error, Result};
use crate::vendor::Vendor;
use crate::{call_name, capture_state, driver, launch};

/// Exports calls that return a code, `emulated_counter` and `emulated_dma_address`. `$call(name, body)` runs each.
///
/// Handles and addresses are all `usize`, which on a 64-bit machine is passed as they are.
#[macro_export]
macro_rules! exports {
    ($vendor:ident, $call:ident; $($symbol:ident($($argument:ident: $type:ty),*) => $body:expr;)*) => {
        const CALLS: &[&str] = &[$(stringify!($symbol)),*];

        $(
            #[unsafe(no_mangle)]
            #[allow(unused_unsafe)]
            unsafe extern "C" fn $symbol($($argument: $type),*) -> u32 {
                // SAFETY: The application keeps the contract that the vendor documents for this call.
                $call(stringify!($symbol), || unsafe { $body }).map_or_else(|error| error.0, |()| 0)
            }
        )*

        #[unsafe(no_mangle)]
        unsafe extern "C" fn emulated_counter(name: *const ::std::ffi::c_char) -> u64 {
            // SAFETY: It is a C string.
            unsafe { $crate::dispatch::counter(&$vendor, CALLS, name) }
        }

        #[unsafe(no_mangle)]
        extern "C" fn emulated_dma_address(device: usize, address: usize, bytes: usize) -> *mut u8 {
            $crate::dispatch::dma_address(device, address, bytes)
        }
    };
}

/// Counts a call of `name`, one of `calls`, and refuses it if it is to fail. `admit` is the vendor's
/// own check, which comes once the driver has started.
pub fn enter(
    vendor: &'static Vendor,
    calls: &[&str],
    name: &'static str,
    admit: impl FnOnce() -> Result,
) -> Result {
    call_name::enter(name);
    let machine = driver::start(vendor, calls)?;
    machine.ledger.count_driver_call();
    let admitted = admit();
    machine.faults.injected(name).map_or(admitted, inject)?;
    capture_state::check_call(name)
}

fn inject(code: u32) -> Result {
    let error = Error(code);
    if let (true, Ok(context)) = (error.is_sticky(), Context::current()) {
        context.fail(error);
    }
    Err(error)
}

/// See [`emulated_machine::Memory::dma_address`]. The driver has started.
pub fn dma_address(device: usize, address: usize, bytes: usize) -> *mut u8 {
    driver::machine().memory.dma_address(device, address, bytes)
}

/// One of the counters that `docs/internals/emulation.md` lists.
///
/// # Safety
///
/// `name` is a C string.
pub unsafe fn counter(vendor: &'static Vendor, calls: &[&str], name: *const c_char) -> u64 {
    // `machine` reports a failure.
    let _ = driver::start(vendor, calls);
    // SAFETY: The caller's promise.
    unsafe {
        launch::path_counter(CStr::from_ptr(name).to_bytes())
            .unwrap_or_else(|| driver::machine().ledger.exported_counter(name))
    }
}
