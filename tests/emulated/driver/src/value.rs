//! Stream memory operations: waiting for a word, and writing one.

use std::sync::atomic::Ordering;

use emulated_machine::Span;

use crate::call_name::call_in_progress;
use crate::error::{Error, Result, check_flags, require};
use crate::memory::{check_exporter, reach, refuse};
use crate::stream::Stream;

const FLUSH: u32 = 1 << 30;

fn word(stream: &Stream, address: usize) -> Result<Span> {
    require(address.is_multiple_of(size_of::<u32>()), Error::INVALID_VALUE)?;
    reach(&stream.context, address, size_of::<u32>()).map_err(refuse)
}

pub fn is_cyclically_at_least(found: u32, value: u32) -> bool {
    found.wrapping_sub(value) as i32 >= 0
}

/// `is_at_least` is the vendor's comparison for no flags. It sees only the bits of `mask`.
pub fn wait(
    stream: usize,
    address: usize,
    (value, mask): (u32, u32),
    flags: u32,
    is_at_least: fn(u32, u32) -> bool,
) -> Result {
    let (call, stream) = (call_in_progress(), Stream::get(stream)?);
    require(flags & FLUSH == 0, Error::NOT_SUPPORTED)?;
    let is_met: fn(u32, u32) -> bool = match flags {
        0 => is_at_least,
        1 => |found, value| found == value,
        2 => |found, value| found & value != 0,
        3 => |found, value| !(found | value) != 0,
        _ => return Err(Error::INVALID_VALUE),
    };
    let span = word(&stream, address)?;
    stream.wait_until(move || {
        check_exporter(&span.region, call);
        is_met(span.word(call).load(Ordering::Acquire) & mask, value)
    });
    Ok(())
}

pub fn write(stream: usize, address: usize, value: u32, flags: u32) -> Result {
    let (call, stream) = (call_in_progress(), Stream::get(stream)?);
    // The flag that leaves out the fence is not supported by this version of the call.
    check_flags(flags, 0)?;
    let span = word(&stream, address)?;
    stream.run(move || {
        check_exporter(&span.region, call);
        span.word(call).store(value, Ordering::Release);
    });
    Ok(())
}
