//! The names and descriptions of errors.

use std::ffi::c_char;

use emulated_driver::error::{Error, Result, require, texts};
use emulated_driver::out::Out;

pub fn name(code: u32, out: Out<*const c_char>) -> Result {
    text(texts(code).map(|[name, _]| name), out)
}

pub fn description(code: u32, out: Out<*const c_char>) -> Result {
    text(texts(code).map(|[_, description]| description), out)
}

fn text(text: Option<&'static str>, out: Out<*const c_char>) -> Result {
    out.set(text.map_or(std::ptr::null(), |text| text.as_ptr().cast()))?;
    require(text.is_some(), Error::INVALID_VALUE)
}
