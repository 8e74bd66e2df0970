//! Everything that a rank can find wrong with a call on its own. Nothing below checks again.

use super::sides::{Side, sides};
use super::{Call, overlap};
use crate::{Collective, Error, Parts, ReduceOp, Result};

/// What checking learns about a good call.
#[derive(Clone, Copy, Debug)]
pub struct Checked {
    pub send: Extent,
    pub recv: Extent,
}

/// What a buffer holds, and the bytes from its start to the end of its last part.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    pub side: Side,
    pub bytes: usize,
}

#[inline]
pub fn check(call: &Call<'_>, rank: usize, ranks: usize) -> Result<Checked> {
    find_problem(call, rank, ranks).map_err(|problem| refusal(call.collective, &problem))
}

#[cold]
pub fn refusal(collective: Collective, problem: &str) -> Error {
    Error::InvalidArgument(format!("{collective}: {problem}"))
}

#[inline]
fn find_problem(
    call: &Call<'_>,
    rank: usize,
    ranks: usize,
) -> std::result::Result<Checked, String> {
    check_root(call, ranks)?;
    if call.collective.reduces() && !call.op.supports(call.data_type) {
        return Err(unsupported_operator(call));
    }
    let (send, recv) = sides(call.collective, call.root == rank);
    let checked = Checked {
        send: extent(call, send, "send", call.send, &call.send_parts, ranks)?,
        recv: extent(call, recv, "receive", call.recv, &call.recv_parts, ranks)?,
    };
    if send == Side::Uneven || recv == Side::Uneven {
        let own = |side, parts: &Parts<'_>| {
            if side == Side::Uneven { parts.counts[rank] } else { call.count }
        };
        let (sent, received) = (own(send, &call.send_parts), own(recv, &call.recv_parts));
        if sent != received {
            return Err(format!(
                "rank {rank} sends itself {sent} elements, but receives {received}"
            ));
        }
        overlap::check_uneven(call, &checked, rank)?;
    } else {
        overlap::check_even(call, &checked, rank)?;
    }
    Ok(checked)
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

#[inline(always)]
fn extent(
    call: &Call<'_>,
    side: Side,
    name: &str,
    start: *const u8,
    parts: &Parts<'_>,
    ranks: usize,
) -> std::result::Result<Extent, String> {
    let elements = match side {
        Side::Unused => 0,
        Side::Single => call.count,
        Side::Even => call.count.saturating_mul(ranks),
        Side::Uneven => parts.extent(ranks, name)?,
    };
    let bytes = elements.saturating_mul(call.data_type.size());
    if bytes > isize::MAX as usize || start.addr().checked_add(bytes).is_none() {
        return Err(format!("the size of the {name} buffer overflows the address space"));
    }
    if start.is_null() && bytes > 0 {
        return Err(format!("the {name} buffer is null"));
    }
    Ok(Extent { side, bytes })
}
