//! Which streams are being captured, and what that forbids.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

use emulated_machine::lock;

use crate::driver::vendor;
use crate::error::{Error, Result, require};

const GLOBAL: u32 = 0;

pub const RELAXED: u32 = 2;

pub struct Capture {
    /// Its handle is also the capture's id, since none is used twice.
    pub graph: usize,
    pub origin: usize,
    pub mode: u32,
    pub thread: ThreadId,
    pub is_spoiled: AtomicBool,
}

/// A place in a capture, for which a stream or an event stands.
#[derive(Clone)]
pub struct Frontier {
    pub capture: Arc<Capture>,
    pub nodes: Vec<usize>,
}

pub static CAPTURED: Mutex<BTreeMap<usize, Frontier>> = Mutex::new(BTreeMap::new());

thread_local! {
    static MODE: Cell<u32> = const { Cell::new(GLOBAL) };
}

impl Capture {
    pub fn spoil(&self, error: Error) -> Result {
        self.is_spoiled.store(true, Relaxed);
        Err(error)
    }
}

/// Refuses a call that a capture, on this thread or another, makes unsafe.
pub fn check_call(name: &str) -> Result {
    let is_listed = vendor().unsafe_calls.iter().any(|start| name.starts_with(start));
    if MODE.get() == RELAXED || !is_listed || name.ends_with("Async") {
        return Ok(());
    }
    let forbids = |capture: &&Arc<Capture>| match capture.thread == thread::current().id() {
        true => capture.mode != RELAXED,
        false => capture.mode == GLOBAL && MODE.get() == GLOBAL,
    };
    let captured = lock(&CAPTURED);
    let captures = captured.values().map(|frontier| &frontier.capture).filter(forbids);
    let captures: Vec<_> = captures.collect();
    captures.iter().for_each(|capture| capture.is_spoiled.store(true, Relaxed));
    require(captures.is_empty(), Error::STREAM_CAPTURE_UNSUPPORTED)
}

/// Refuses a stream that is being captured.
pub fn check_stream(stream: usize) -> Result {
    frontier(stream).map_or(Ok(()), |it| it.capture.spoil(Error::STREAM_CAPTURE_UNSUPPORTED))
}

pub fn frontier(stream: usize) -> Option<Frontier> {
    lock(&CAPTURED).get(&stream).cloned()
}

/// Refuses to make a captured stream wait for work outside its capture.
pub fn check_isolation(stream: usize) -> Result {
    frontier(stream).map_or(Ok(()), |it| it.capture.spoil(Error::STREAM_CAPTURE_ISOLATION))
}

pub fn exchange_mode(mode: Option<&mut u32>) -> Result {
    let mode = mode.filter(|mode| **mode <= RELAXED).ok_or(Error::INVALID_VALUE)?;
    *mode = MODE.replace(*mode);
    Ok(())
}
