//! Capturing streams into graphs.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use emulated_machine::lock;

use crate::capture_state::{CAPTURED, Capture, Frontier, RELAXED, frontier};
use crate::error::{Error, Result, require};
use crate::graph::{self, GRAPHS};
use crate::out::Out;
use crate::stream::{self, Stream};

const JUNK: usize = 0xa5a5_a5a5;

/// Has `enqueue` put work on the stream: now, or if that is being captured, at every replay.
pub fn submit(
    handle: usize,
    enqueue: impl Fn(&Stream) -> Result + Send + Sync + 'static,
) -> Result {
    let stream = Stream::get_even_if_captured(handle)?;
    stream.check_no_implicit_capture()?;
    let mut captured = lock(&CAPTURED);
    let Some(Frontier { capture, nodes }) = captured.get_mut(&handle) else {
        drop(captured);
        return enqueue(&stream);
    };
    require(!capture.is_spoiled.load(Relaxed), Error::STREAM_CAPTURE_INVALIDATED)?;
    *nodes = vec![GRAPHS.get(capture.graph)?.add(std::mem::take(nodes), enqueue)];
    Ok(())
}

/// Makes the stream's next node follow these, in place of its present ones or as well.
pub fn update_frontier(stream: usize, nodes: &[usize], replaces: bool) -> Result {
    let mut captured = lock(&CAPTURED);
    let frontier = captured.get_mut(&stream).ok_or(Error::ILLEGAL_STATE)?;
    let nodes = graph::places(frontier.capture.graph, nodes)?;
    frontier.nodes.retain(|it| !replaces && !nodes.contains(it));
    frontier.nodes.extend(nodes);
    Ok(())
}

/// Makes a stream wait for an event that was recorded in a capture, which it thereby joins.
pub fn follow(stream: usize, event: Frontier) -> Result {
    let mut captured = lock(&CAPTURED);
    let is_open = captured.values().any(|it| Arc::ptr_eq(&it.capture, &event.capture));
    require(is_open && stream::can_be_captured(stream), Error::CAPTURED_EVENT)?;
    let own = captured.entry(stream).or_insert(Frontier { nodes: Vec::new(), ..event.clone() });
    if !Arc::ptr_eq(&own.capture, &event.capture) {
        return own.capture.spoil(Error::STREAM_CAPTURE_MERGE);
    }
    own.nodes.extend(event.nodes);
    Ok(())
}

pub fn begin(stream: usize, mode: u32) -> Result {
    Stream::get_even_if_captured(stream)?;
    require(mode <= RELAXED, Error::INVALID_VALUE)?;
    require(stream::can_be_captured(stream), Error::STREAM_CAPTURE_UNSUPPORTED)?;
    require(frontier(stream).is_none(), Error::ILLEGAL_STATE)?;
    let (graph, thread) = (GRAPHS.insert(Default::default()), thread::current().id());
    let capture = Capture { graph, origin: stream, mode, thread, is_spoiled: false.into() };
    lock(&CAPTURED).insert(stream, Frontier { capture: capture.into(), nodes: Vec::new() });
    Ok(())
}

pub fn end(stream: usize, out: Out<usize>) -> Result {
    let Frontier { capture, nodes } = frontier(stream).ok_or(Error::ILLEGAL_STATE)?;
    require(capture.origin == stream, Error::STREAM_CAPTURE_UNMATCHED)?;
    let is_on_its_thread = capture.mode == RELAXED || capture.thread == thread::current().id();
    require(is_on_its_thread, Error::STREAM_CAPTURE_WRONG_THREAD)?;
    lock(&CAPTURED).retain(|_, it| !Arc::ptr_eq(&it.capture, &capture));
    let outcome = require(!capture.is_spoiled.load(Relaxed), Error::STREAM_CAPTURE_INVALIDATED)
        .and(require(GRAPHS.get(capture.graph)?.ends_in(&nodes), Error::STREAM_CAPTURE_UNJOINED));
    out.offer(outcome.map_or(0, |()| capture.graph));
    outcome.inspect_err(|_| _ = graph::destroy(capture.graph))
}

pub fn status(stream: usize, status: Out<u32>, id: Out<u64>, graph: Out<usize>) -> Result {
    let is_implicit = !Stream::get_even_if_captured(stream)?.implicit_captures().is_empty();
    require(!is_implicit, Error::STREAM_CAPTURE_IMPLICIT)?;
    let capture = frontier(stream).map(|it| it.capture);
    let active = capture.as_ref().filter(|it| !it.is_spoiled.load(Relaxed));
    // Only an active capture's answers are valid.
    let answer = active.map_or(JUNK, |capture| capture.graph);
    id.offer(answer as u64);
    graph.offer(answer);
    status.set(capture.as_ref().map_or(0, |_| 1 + u32::from(active.is_none())))
}
