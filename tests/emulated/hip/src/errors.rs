//! The names of errors, and each thread's last one.

use std::cell::Cell;
use std::ffi::{CStr, c_char};

use emulated_driver::error::{Error, Result, texts};

pub const INVALID_DEVICE_POINTER: Error = Error(17);
pub const INVALID_MEMCPY_DIRECTION: Error = Error(21);

const NAMES: &[(u32, &CStr)] = &[
    (0, c"hipSuccess"),
    (1, c"hipErrorInvalidValue"),
    (2, c"hipErrorOutOfMemory"),
    (17, c"hipErrorInvalidDevicePointer"),
    (21, c"hipErrorInvalidMemcpyDirection"),
    (100, c"hipErrorNoDevice"),
    (101, c"hipErrorInvalidDevice"),
    (200, c"hipErrorInvalidImage"),
    (201, c"hipErrorInvalidContext"),
    (209, c"hipErrorNoBinaryForGpu"),
    (214, c"hipErrorECCNotCorrectable"),
    (400, c"hipErrorInvalidHandle"),
    (401, c"hipErrorIllegalState"),
    (500, c"hipErrorNotFound"),
    (600, c"hipErrorNotReady"),
    (700, c"hipErrorIllegalAddress"),
    (704, c"hipErrorPeerAccessAlreadyEnabled"),
    (709, c"hipErrorContextIsDestroyed"),
    (712, c"hipErrorHostMemoryAlreadyRegistered"),
    (713, c"hipErrorHostMemoryNotRegistered"),
    (719, c"hipErrorLaunchFailure"),
    (801, c"hipErrorNotSupported"),
    (900, c"hipErrorStreamCaptureUnsupported"),
    (901, c"hipErrorStreamCaptureInvalidated"),
    (904, c"hipErrorStreamCaptureUnjoined"),
    (905, c"hipErrorStreamCaptureIsolation"),
    (906, c"hipErrorStreamCaptureImplicit"),
    (907, c"hipErrorCapturedEvent"),
];

thread_local! {
    static LAST: Cell<u32> = const { Cell::new(0) };
}

/// From HIP 7 on, a later success does not clear it.
pub fn remember(outcome: Result) -> Result {
    outcome.inspect_err(|&error| {
        if error != Error::NOT_READY {
            LAST.set(error.0);
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipGetLastError() -> u32 {
    LAST.take()
}

#[unsafe(no_mangle)]
extern "C" fn hipGetErrorName(code: u32) -> *const c_char {
    NAMES.iter().find(|it| it.0 == code).map_or(c"hipErrorUnknown", |it| it.1).as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn hipGetErrorString(code: u32) -> *const c_char {
    texts(code).map_or("unknown error\0", |[_, description]| description).as_ptr().cast()
}
