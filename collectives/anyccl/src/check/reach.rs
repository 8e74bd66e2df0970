//! Whether a rank can reach a call's buffers.

use anyccl_exec::call::{Call, Extents};
use anyccl_exec::stream::OrderedStream;
use anyccl_hal::{Device, Location};
use anyccl_os::cpu_can_read;

use super::{KnownMemory, refusal};
use crate::Result;

/// The quick way for a rank whose device is the CPU.
#[inline(always)]
pub fn is_on_host(call: &Call<'_>, extents: Extents) -> bool {
    (extents.send_bytes == 0 || cpu_can_read(call.send))
        && (extents.recv_bytes == 0 || cpu_can_read(call.recv))
}

/// Says whether each of its buffers is device memory, or empty.
#[inline(never)]
pub fn check(
    call: &Call<'_>,
    extents: Extents,
    device: &dyn Device,
    stream: Option<&OrderedStream>,
    known: &mut KnownMemory,
) -> Result<[bool; 2]> {
    let buffers =
        [("send", call.send, extents.send_bytes), ("receive", call.recv, extents.recv_bytes)];
    let alignment = if call.collective.reduces() { call.data_type.size() } else { 1 };
    let mut are_on_device = [true; 2];
    for (nth, (name, start, bytes)) in buffers.into_iter().enumerate().filter(|(_, it)| it.2 > 0) {
        let location = locate_with(start, bytes, alignment, device, stream, known)?
            .map_err(|problem| refusal(call.collective, &format!("the {name} buffer {problem}")))?;
        are_on_device[nth] = location == Location::Device;
    }
    Ok(are_on_device)
}

/// Says who reaches a buffer that is not empty, or what is wrong with it.
pub fn locate(
    start: *const u8,
    bytes: usize,
    element: usize,
    device: &dyn Device,
) -> Result<std::result::Result<Location, String>> {
    locate_with(start, bytes, element, device, None, &mut KnownMemory::default())
}

/// As [`locate`], for a buffer of work on `stream`.
pub fn locate_for(
    start: *const u8,
    bytes: usize,
    element: usize,
    stream: &OrderedStream,
) -> Result<std::result::Result<Location, String>> {
    locate_with(start, bytes, element, stream.device(), Some(stream), &mut KnownMemory::default())
}

fn locate_with(
    start: *const u8,
    bytes: usize,
    element: usize,
    device: &dyn Device,
    stream: Option<&OrderedStream>,
    known: &mut KnownMemory,
) -> Result<std::result::Result<Location, String>> {
    let unreachable = |owner| {
        let info = device.info();
        format!("is in memory that {} device {} cannot reach: {owner}", info.backend, info.index)
    };
    let range = |bytes| start.addr()..start.addr().saturating_add(bytes);
    let is_known = known.covers(device, &range(bytes));
    let (location, alike) =
        if is_known { (Location::Device, bytes) } else { locate_on(start, device, stream)? };
    // It may go on in another piece of memory.
    let last = || device.locate_range(start.wrapping_add(bytes - 1));
    Ok(Err(match location {
        Location::Unreachable => unreachable("it is another device's or context's"),
        Location::Host | Location::Shared if !cpu_can_read(start) => {
            unreachable("it is another backend's, or no memory at all")
        }
        Location::Device if alike < bytes && last()?.0 != Location::Device => {
            format!("has {bytes} bytes, which run past the end of its allocation")
        }
        Location::Device if !start.addr().is_multiple_of(element) => {
            format!("is on the device, and not aligned to its {element}-byte elements")
        }
        _ => {
            if location == Location::Device && !is_known {
                known.add(device, range(alike.max(bytes)));
            }
            return Ok(Ok(location));
        }
    }))
}

/// What nobody reaches now may be memory that the stream's graph allocates at each replay.
fn locate_on(
    start: *const u8,
    device: &dyn Device,
    stream: Option<&OrderedStream>,
) -> Result<(Location, usize)> {
    let located = device.locate_range(start)?;
    let is_reached = || match located.0 {
        Location::Host => cpu_can_read(start),
        location => location != Location::Unreachable,
    };
    let stream = stream.filter(|it| !is_reached() && it.device().info() == device.info());
    // SAFETY: the stream is alive.
    let bytes = stream.map_or(Ok(0), |it| unsafe { it.device().graph_bytes(start, it.handle) })?;
    Ok(if bytes > 0 { (Location::Device, bytes) } else { located })
}
