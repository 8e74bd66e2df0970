//! Events.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use emulated_machine::{Handles, Point, Resource, lock, violation};

use crate::capture;
use crate::capture_state::{self, Frontier};
use crate::context::{Context, count_as_leaked};
use crate::driver::machine;
use crate::error::{Error, Result, check_flags, require};
use crate::out::Out;
use crate::stream::Stream;

const BLOCKING_SYNC: u32 = 1;
const DISABLE_TIMING: u32 = 2;
const INTERPROCESS: u32 = 4;
/// Makes a record or a wait a node of the graph that is being captured, not an edge.
const EXTERNAL: u32 = 1;

struct Event {
    context: Arc<Context>,
    is_timed: bool,
    latest: Mutex<Option<Record>>,
    /// Where it was last recorded, if that was in a capture.
    captured: Mutex<Option<Frontier>>,
}

#[derive(Clone)]
struct Record {
    point: Point,
    time: Arc<OnceLock<Instant>>,
}

static EVENTS: Handles<Event> = Handles::new();

impl Event {
    fn point(&self) -> Option<Point> {
        lock(&self.latest).as_ref().map(|record| record.point)
    }
}

pub fn create(out: Out<usize>, flags: u32) -> Result {
    let context = Context::current()?;
    check_flags(flags, BLOCKING_SYNC | DISABLE_TIMING | INTERPROCESS)?;
    let is_timed = flags & DISABLE_TIMING == 0;
    require(!is_timed || flags & INTERPROCESS == 0, Error::INVALID_VALUE)?;
    let event = Event { context, is_timed, latest: Mutex::new(None), captured: Mutex::new(None) };
    out.fill(|| Ok(EVENTS.insert_tracked(event, machine().ledger, Resource::Event)))
}

pub fn destroy(handle: usize) -> Result {
    Context::current()?;
    EVENTS.remove(handle)?;
    Ok(())
}

fn uncaptured(handle: usize) -> Result<Arc<Event>> {
    require(!is_captured(handle)?, Error::CAPTURED_EVENT)?;
    Ok(EVENTS.get(handle)?)
}

/// The stream's place in its capture, which the flag needs.
fn frontier_for(stream: usize, flags: u32) -> Result<Option<Frontier>> {
    check_flags(flags, EXTERNAL)?;
    let frontier = capture_state::frontier(stream);
    require(flags == 0 || frontier.is_some(), Error::ILLEGAL_STATE).map(|()| frontier)
}

/// A graph does not keep its events.
fn of_node(handle: usize) -> Arc<Event> {
    EVENTS.get(handle).unwrap_or_else(|_| violation("a graph uses an event that was destroyed"))
}

pub fn record(handle: usize, stream: usize, flags: u32) -> Result {
    let (context, event) = (&Stream::get_even_if_captured(stream)?.context, EVENTS.get(handle)?);
    require(Arc::ptr_eq(&event.context, context), Error::INVALID_HANDLE)?;
    if let (Some(frontier), 0) = (frontier_for(stream, flags)?, flags) {
        *lock(&event.captured) = Some(frontier);
        return Ok(());
    }
    capture::submit(stream, move |stream| record_on(handle, stream))
}

/// What a record does, at once or in a replay.
pub fn record_on(handle: usize, stream: &Stream) -> Result {
    let (event, time) = (of_node(handle), Arc::new(OnceLock::new()));
    let clock = time.clone();
    let point = stream.run(move || _ = clock.set(Instant::now()));
    (*lock(&event.latest), *lock(&event.captured)) = (Some(Record { point, time }), None);
    Ok(())
}

/// Whether it was last recorded in a capture.
pub fn is_captured(handle: usize) -> Result<bool> {
    Ok(lock(&EVENTS.get(handle)?.captured).is_some())
}

pub fn query(handle: usize) -> Result {
    let event = uncaptured(handle)?;
    let is_complete = event.point().is_none_or(|point| point.reached());
    event.context.check()?;
    require(is_complete, Error::NOT_READY)
}

pub fn synchronize(handle: usize) -> Result {
    Context::current()?;
    let event = uncaptured(handle)?;
    event.point().inspect(Point::wait);
    event.context.check()
}

pub fn hold_stream(stream: usize, handle: usize, flags: u32) -> Result {
    Stream::get_even_if_captured(stream)?;
    let captured = lock(&EVENTS.get(handle)?.captured).clone();
    frontier_for(stream, flags)?;
    match (captured, flags) {
        (Some(frontier), 0) => return capture::follow(stream, frontier),
        (Some(_), _) => return Err(Error::CAPTURED_EVENT),
        (None, 0) => capture_state::check_isolation(stream)?,
        (None, _) => {}
    }
    capture::submit(stream, move |stream| wait_on(handle, stream))
}

/// What a wait does, at once or in a replay.
pub fn wait_on(handle: usize, stream: &Stream) -> Result {
    if let Some(point) = of_node(handle).point() {
        stream.wait_until(move || point.reached());
    }
    Ok(())
}

pub fn elapsed_time(out: Out<f32>, start: usize, end: usize) -> Result {
    Context::current()?;
    let record = |handle| {
        let event = EVENTS.get(handle)?;
        let record = lock(&event.latest).clone();
        record.filter(|_| event.is_timed).ok_or(Error::INVALID_HANDLE)
    };
    let (start, end) = (record(start)?, record(end)?);
    let (&start, &end) = start.time.get().zip(end.time.get()).ok_or(Error::NOT_READY)?;
    // One of the two saturates at zero.
    out.set(1000.0 * ((end - start).as_secs_f32() - (start - end).as_secs_f32()))
}

pub fn reclaim(context: usize) {
    EVENTS.retain(|event| {
        let ends = event.context.handle() == context;
        if ends {
            count_as_leaked(Resource::Event, "an event");
        }
        !ends
    });
}
