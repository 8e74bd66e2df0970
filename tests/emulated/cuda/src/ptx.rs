//! Compiling a module's PTX.

use std::borrow::Cow;
use std::ffi::{CStr, c_char};

use emulated_driver::context::Context;
use emulated_driver::driver::dropped_fence;
use emulated_driver::error::{Error, Result, require};
use emulated_driver::module;
use emulated_driver::out::{Out, write_text};

use crate::settings::{capability, version};

const ERROR_LOG_BUFFER: u32 = 5;
const ERROR_LOG_BUFFER_SIZE: u32 = 6;

/// The newest PTX that the driver compiles.
fn newest_ptx() -> (u32, u32) {
    match (version() / 1000, version() % 1000 / 10) {
        // CUDA 12.6 brought no new version.
        (12, minor @ 6..) => (8, minor - 1),
        (major, minor) => (major.saturating_sub(4), minor),
    }
}

/// Lets a test show that it notices a missing fence.
fn without_dropped_fence(text: &str) -> Cow<'_, str> {
    let fence = dropped_fence().and_then(|nth| text.match_indices("fence.acq_rel.").nth(nth));
    fence.map_or(text.into(), |(start, _)| [&text[..start], "//", &text[start..]].concat().into())
}

/// An error comes with the compiler's log.
fn compile(image: &CStr) -> std::result::Result<emulated_ptx::Module, (Error, String)> {
    let text = image.to_str().map_err(|_| (Error::INVALID_IMAGE, "not PTX".to_owned()))?;
    let code = emulated_ptx::Module::parse(&without_dropped_fence(text));
    let code = code.map_err(|error| (Error::INVALID_PTX, error.to_string()))?;
    let ((major, minor), target) = (code.version, code.target);
    if code.version > newest_ptx() {
        Err((Error::UNSUPPORTED_PTX_VERSION, format!("PTX {major}.{minor} is too new")))
    } else if target > capability() {
        Err((Error::INVALID_PTX, format!("sm_{target} is newer than the device")))
    } else {
        Ok(code)
    }
}

/// Of the options, only the error log's have an effect.
///
/// # Safety
///
/// `image` is null or a C string. Both arrays have `count` entries, and a log's buffer is as long
/// as they say.
pub unsafe fn load(
    out: Out<usize>,
    image: *const c_char,
    count: u32,
    options: *const u32,
    values: *mut usize,
) -> Result {
    Context::current()?;
    let has_options = !options.is_null() && !values.is_null();
    require(!image.is_null() && (has_options || count == 0), Error::INVALID_VALUE)?;
    // SAFETY: The caller's promise.
    let option = |wanted| unsafe {
        (0..count as usize).find(|&at| *options.add(at) == wanted).map(|at| &mut *values.add(at))
    };
    // SAFETY: The caller's promise.
    let code = compile(unsafe { CStr::from_ptr(image) }).map_err(|(error, log)| {
        match (option(ERROR_LOG_BUFFER), option(ERROR_LOG_BUFFER_SIZE)) {
            (Some(buffer @ 1..), Some(size @ 1..)) => {
                // SAFETY: The caller's promise.
                *size = unsafe { write_text(&log, *buffer as *mut u8, *size) };
                error
            }
            _ => error.because(log),
        }
    })?;
    module::load(out, Box::new(move |name| code.kernel(name)))
}
