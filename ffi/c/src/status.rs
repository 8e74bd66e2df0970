//! The version, and descriptions of errors.

use std::ffi::{CStr, c_char, c_int};

use crate::communicator::anycclComm_t;
use crate::enums::{RawResult, anycclResult_t};
use crate::failure::{self, Failure, guard};
use crate::handle::Lease;
use crate::pointers::{self, Out};

const fn number(text: &str) -> c_int {
    match c_int::from_str_radix(text, 10) {
        Ok(number) => number,
        Err(_) => panic!("a part of the version is not a number"),
    }
}

const VERSION_CODE: c_int = number(env!("CARGO_PKG_VERSION_MAJOR")) * 10000
    + number(env!("CARGO_PKG_VERSION_MINOR")) * 100
    + number(env!("CARGO_PKG_VERSION_PATCH"));

const DESCRIPTIONS: [&CStr; anycclResult_t::anycclNumResults as usize] = [
    c"success",
    c"the backend or its driver failed",
    c"system error",
    c"internal error",
    c"invalid argument",
    c"invalid usage",
    c"a peer failed",
    c"in progress",
    c"timed out",
    c"the ranks disagree",
    c"aborted",
    c"unsupported",
];

/// Gives the ANYCCL_VERSION_CODE of the library that is loaded.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anycclGetVersion(version: *mut c_int) -> anycclResult_t {
    guard("anycclGetVersion", || {
        // SAFETY: the header's contract.
        unsafe { Out::new(version, "version") }?.set(VERSION_CODE);
        Ok(())
    })
}

/// A few fixed words for a result. Never NULL.
#[unsafe(no_mangle)]
pub extern "C" fn anycclGetErrorString(result: RawResult) -> *const c_char {
    let known = usize::try_from(result.0).ok().and_then(|index| DESCRIPTIONS.get(index));
    known.unwrap_or(&c"unknown result").as_ptr()
}

/// The whole message of an error: the one that has failed `comm`, if one has, and otherwise the
/// last one on this thread. `comm` may be NULL. With no error the message is empty.
///
/// The text stays valid until this thread ends or has had eight more errors.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anycclGetLastError(comm: anycclComm_t) -> *const c_char {
    // SAFETY: the header's contract.
    guard("anycclGetLastError", || match unsafe { Lease::of(comm) } {
        Ok(comm) => Ok(comm.inner.status()?),
        // A bad handle must not replace the message that the caller is asking for.
        Err(_) => Ok(()),
    });
    failure::last_message()
}

/// Sets how much the whole process logs, in place of ANYCCL_LOG: "off", "error", "warn", "info" or
/// "debug".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anycclSetLogLevel(level: *const c_char) -> anycclResult_t {
    guard("anycclSetLogLevel", || {
        // SAFETY: the header's contract.
        let level = unsafe { pointers::text(level, "level") }?;
        anyccl::set_log_level(level.parse().map_err(Failure::invalid)?);
        Ok(())
    })
}
