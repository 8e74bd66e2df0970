//! Telling a call that is in place from one whose buffers collide.

use std::cell::Cell;

use anyccl_exec::call::{Call, Extents, Side};

use crate::Parts;

const COLLISION: &str = "the send and receive buffers overlap, but not as an in-place call's do";

#[inline(always)]
fn are_apart(call: &Call<'_>, Extents { send_bytes, recv_bytes, .. }: Extents) -> bool {
    let (send, recv) = (call.send.addr(), call.recv.addr());
    send + send_bytes <= recv || recv + recv_bytes <= send || send_bytes == 0 || recv_bytes == 0
}

/// Whether each part ends before the next rank's begins.
fn are_in_order(parts: &Parts<'_>) -> bool {
    let next =
        |end: usize, (start, count)| (count == 0 || end <= start).then(|| end.max(start + count));
    parts.displacements.is_none() || parts.iter().try_fold(0usize, next).is_some()
}

#[inline(always)]
pub fn check_even(
    call: &Call<'_>,
    extents: Extents,
    sides: (Side, Side),
    rank: usize,
) -> Result<(), &'static str> {
    let (send, recv) = (call.send.addr(), call.recv.addr());
    let Extents { send_bytes, recv_bytes, .. } = extents;
    if are_apart(call, extents) {
        return Ok(());
    }
    let in_place = match sides {
        (Side::Single, Side::Even) => send == recv + rank * send_bytes,
        (Side::Even, Side::Single) => recv == send + rank * recv_bytes,
        _ => send == recv,
    };
    if in_place { Ok(()) } else { Err(COLLISION) }
}

/// The addresses of one rank's part. A part that is sent and received in place sorts as two
/// neighbours.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Span {
    start: usize,
    end: usize,
    rank: usize,
    written: bool,
}

thread_local! {
    /// Kept between calls, so that checking allocates nothing.
    static SPANS: Cell<Vec<Span>> = const { Cell::new(Vec::new()) };
}

pub fn check_uneven(
    call: &Call<'_>,
    extents: Extents,
    (send, recv): (Side, Side),
    rank: usize,
) -> Result<(), String> {
    if are_apart(call, extents) && (recv != Side::Uneven || are_in_order(&call.recv_parts)) {
        return Ok(());
    }
    let mut spans = SPANS.try_with(Cell::take).unwrap_or_default();
    spans.clear();
    let mut add_side = |side, base: usize, parts: &Parts<'_>, written| {
        let size = call.data_type.size();
        let mut add = |(rank, (start, count)): (usize, (usize, usize))| {
            if count > 0 {
                let start = base + start * size;
                spans.push(Span { start, end: start + count * size, rank, written });
            }
        };
        match side {
            Side::Uneven => parts.iter().enumerate().for_each(add),
            _ => add((rank, (0, call.count))),
        }
    };
    add_side(send, call.send.addr(), &call.send_parts, false);
    add_side(recv, call.recv.addr(), &call.recv_parts, true);
    let outcome = find_collision(&mut spans);
    let _ = SPANS.try_with(|kept| kept.set(spans));
    outcome
}

fn find_collision(spans: &mut Vec<Span>) -> Result<(), String> {
    spans.sort_unstable();
    spans.dedup_by(|later, earlier| {
        let in_place = Span { written: true, ..*earlier } == *later;
        earlier.written |= in_place;
        in_place
    });
    let mut read_until = 0;
    let mut last_written: Option<Span> = None;
    for span in spans {
        match last_written.filter(|written| span.start < written.end) {
            Some(written) if span.written => {
                let (a, b) = (written.rank.min(span.rank), written.rank.max(span.rank));
                return Err(format!("the parts received from ranks {a} and {b} overlap"));
            }
            Some(_) => return Err(COLLISION.into()),
            None if !span.written => read_until = read_until.max(span.end),
            None if span.start < read_until => return Err(COLLISION.into()),
            None => last_written = Some(*span),
        }
    }
    Ok(())
}
