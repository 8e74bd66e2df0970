//! Streams and events, where `hip_stream.cpp` and `hip_event.cpp` depart from CUDA.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::Mutex;

use emulated_driver::capture_state::{check_stream, frontier};
use emulated_driver::device::ordinal;
use emulated_driver::error::{Error, Result, check_flags, require};
use emulated_driver::event;
use emulated_driver::out::Out;
use emulated_driver::stream::{self, Stream};
use emulated_machine::{lock, violation};

/// For each event, the stream that `hipEventRecord` was last given. A graph's node does not change it.
static RECORDED_ON: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());

/// By capture and stream, the streams that waited for its events there, other than the origin.
static CHILDREN: Mutex<BTreeMap<(usize, usize), Vec<usize>>> = Mutex::new(BTreeMap::new());

/// It puts a marker on the stream's hardware queue, and waits for that.
pub fn destroy(handle: usize) -> Result {
    require(stream::can_be_captured(handle), Error::INVALID_HANDLE)?;
    Stream::get(handle)?.run(|| ()).wait();
    stream::destroy(handle)
}

pub fn device(handle: usize, out: Out<c_int>) -> Result {
    let device = Stream::get_even_if_captured(handle)?.context.device;
    out.set(ordinal(device).ok_or(Error::INVALID_DEVICE)? as c_int)
}

pub fn record(event: usize, stream: usize) -> Result {
    event::record(event, stream, 0).inspect(|()| _ = lock(&RECORDED_ON).insert(event, stream))
}

pub fn destroy_event(event: usize) -> Result {
    lock(&RECORDED_ON).remove(&event);
    event::destroy(event)
}

fn recorded_on(event: usize) -> usize {
    lock(&RECORDED_ON).get(&event).copied().unwrap_or(stream::NULL)
}

/// It judges an event by the present state of that stream. HIP 6 takes no flag.
pub fn wait(stream: usize, event: usize, flags: u32) -> Result {
    check_flags(flags, 0)?;
    let source = recorded_on(event);
    if !stream::is_live(source) {
        return Ok(());
    }
    let is_isolated = frontier(source).is_some() && !event::is_captured(event)?;
    require(!is_isolated, Error::STREAM_CAPTURE_ISOLATION)?;
    event::hold_stream(stream, event, 0).inspect(|()| adopt(source, stream))
}

/// `hipStreamEndCapture` visits each stream's children, and does not notice a cycle.
fn adopt(parent: usize, child: usize) {
    let Some(place) = frontier(child).filter(|it| it.capture.origin != child) else { return };
    let (capture, mut children) = (place.capture.graph, lock(&CHILDREN));
    let mut descendants = vec![child];
    while let Some(stream) = descendants.pop() {
        if stream == parent {
            violation(
                "hipStreamWaitEvent: forked streams wait in a cycle, so hipStreamEndCapture would crash",
            );
        }
        descendants.extend(children.get(&(capture, stream)).into_iter().flatten());
    }
    let known = children.entry((capture, parent)).or_default();
    if !known.contains(&child) {
        known.push(child);
    }
}

/// So do HIP 6's query and synchronization, which then invalidate that stream's capture.
pub fn ask(event: usize, call: fn(usize) -> Result) -> Result {
    check_stream(recorded_on(event)).map_err(|_| Error::CAPTURED_EVENT)?;
    call(event)
}
