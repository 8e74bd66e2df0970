//! Adding nodes by hand, to a capture or to a new graph.

use std::cell::RefCell;

use emulated_driver::capture;
use emulated_driver::capture_state::frontier;
use emulated_driver::error::{Error, Result, check_flags, require};
use emulated_driver::graph::{self, GRAPHS};
use emulated_driver::out::Out;
use emulated_driver::stream::Stream;

const SET_DEPENDENCIES: u32 = 1;

thread_local! {
    /// The last answer's nodes, which last until the next.
    static LAST_NODES: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
}

/// # Safety
///
/// `nodes` points to `count` handles, unless that is 0.
unsafe fn list<'a>(nodes: *const usize, count: usize) -> Result<&'a [usize]> {
    require(count == 0 || !nodes.is_null(), Error::INVALID_VALUE)?;
    // SAFETY: The caller's promise.
    Ok(if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(nodes, count) } })
}

pub fn create(out: Out<usize>, flags: u32) -> Result {
    check_flags(flags, 0)?;
    out.fill(|| Ok(GRAPHS.insert(Default::default())))
}

pub fn capture_info(
    stream: usize,
    (status, id, graph): (Out<u32>, Out<u64>, Out<usize>),
    (nodes, count): (Out<*const usize>, Out<usize>),
) -> Result {
    capture::status(stream, status, id, graph)?;
    if let Some(place) = frontier(stream) {
        LAST_NODES.with_borrow_mut(|last| {
            *last = place
                .nodes
                .iter()
                .map(|&nth| graph::node_handle(place.capture.graph, nth))
                .collect();
            nodes.offer(last.as_ptr());
            count.offer(last.len());
        });
    }
    Ok(())
}

/// # Safety
///
/// As for [`list`].
pub unsafe fn update(stream: usize, nodes: *const usize, count: usize, flags: u32) -> Result {
    check_flags(flags, SET_DEPENDENCIES)?;
    // SAFETY: The caller's promise.
    capture::update_frontier(stream, unsafe { list(nodes, count) }?, flags == SET_DEPENDENCIES)
}

/// # Safety
///
/// As for [`list`].
pub unsafe fn add_event_node(
    out: Out<usize>,
    handle: usize,
    (after, count): (*const usize, usize),
    event: usize,
    act: fn(usize, &Stream) -> Result,
) -> Result {
    // SAFETY: The caller's promise.
    let after = graph::places(handle, unsafe { list(after, count) }?)?;
    out.fill(|| {
        let nth = GRAPHS.get(handle)?.add(after, move |stream| act(event, stream));
        Ok(graph::node_handle(handle, nth))
    })
}
