//! Whether a call's counts, parts and pointers fit together.

use anyccl_exec::call::{Call, Extents, Side, sides};

use super::overlap;
use crate::{Collective, Error, Parts, ReduceOp, Result};

#[inline(always)]
pub fn check_arguments(call: &Call<'_>, rank: usize, ranks: usize) -> Result<Extents> {
    let refuse = |problem: String| refusal(call.collective, &problem);
    check_root(call, ranks).map_err(refuse)?;
    if call.collective.reduces() && !call.op.supports(call.data_type) {
        return Err(refuse(unsupported_operator(call)));
    }
    if call.collective.is_uneven() {
        return check_uneven(call, rank, ranks).map_err(refuse);
    }
    let (send, recv) = sides(call.collective, call.root == rank);
    let extents =
        measure(call, send.even_elements(call.count, ranks), recv.even_elements(call.count, ranks));
    let extents = extents.map_err(|problem| refusal(call.collective, problem))?;
    overlap::check_even(call, extents, (send, recv), rank)
        .map_err(|problem| refusal(call.collective, problem))?;
    Ok(extents)
}

fn check_uneven(
    call: &Call<'_>,
    rank: usize,
    ranks: usize,
) -> std::result::Result<Extents, String> {
    let (send, recv) = sides(call.collective, call.root == rank);
    let extents = measure(
        call,
        send.elements(call.count, &call.send_parts, ranks, "send")?,
        recv.elements(call.count, &call.recv_parts, ranks, "receive")?,
    )?;
    let own = |side, parts: &Parts<'_>| {
        if side == Side::Uneven { parts.counts[rank] } else { call.count }
    };
    let (sent, received) = (own(send, &call.send_parts), own(recv, &call.recv_parts));
    if sent != received {
        return Err(format!("rank {rank} sends itself {sent} elements, but receives {received}"));
    }
    if send == Side::Uneven || recv == Side::Uneven {
        overlap::check_uneven(call, extents, (send, recv), rank)?;
    }
    Ok(extents)
}

#[inline(always)]
fn measure(
    call: &Call<'_>,
    sent: usize,
    received: usize,
) -> std::result::Result<Extents, &'static str> {
    let send =
        ["the send buffer is null", "the size of the send buffer overflows the address space"];
    let recv = [
        "the receive buffer is null",
        "the size of the receive buffer overflows the address space",
    ];
    Ok(Extents {
        send_bytes: bytes_of(call, call.send, sent, send)?,
        recv_bytes: bytes_of(call, call.recv, received, recv)?,
        are_on_device: [false; 2],
    })
}

#[inline(always)]
fn bytes_of(
    call: &Call<'_>,
    start: *const u8,
    elements: usize,
    [null, overflow]: [&'static str; 2],
) -> std::result::Result<usize, &'static str> {
    let bytes = elements.saturating_mul(call.data_type.size());
    if bytes > isize::MAX as usize || start.addr().checked_add(bytes).is_none() {
        return Err(overflow);
    }
    if start.is_null() && bytes > 0 { Err(null) } else { Ok(bytes) }
}

#[cold]
pub fn refusal(collective: Collective, problem: &str) -> Error {
    Error::InvalidArgument(format!("{collective}: {problem}"))
}

#[inline]
pub fn check_root(call: &Call<'_>, ranks: usize) -> std::result::Result<(), String> {
    let is_peer = call.collective.is_point_to_point();
    if call.root >= ranks && (is_peer || call.collective.has_root()) {
        let role = if is_peer { "peer" } else { "root" };
        return Err(format!("{role} {} is out of range for {ranks} ranks", call.root));
    }
    Ok(())
}

#[cold]
fn unsupported_operator(call: &Call<'_>) -> String {
    match call.op {
        ReduceOp::PreMulSum(factor) => {
            format!("the factor is {}, but the data is {}", factor.data_type, call.data_type)
        }
        op => format!("operator {op} needs an integer type, not {}", call.data_type),
    }
}
