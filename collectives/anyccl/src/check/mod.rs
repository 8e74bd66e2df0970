//! Everything that a rank can find wrong with a call on its own. Nothing below checks again.

mod arguments;
mod known;
mod overlap;
pub mod reach;

use anyccl_exec::RankContext;
use anyccl_exec::call::{Call, Extents};
use anyccl_exec::stream::OrderedStream;
pub use arguments::{check_arguments, check_root, refusal};
pub use known::KnownMemory;

use crate::Result;

/// Refuses a call that comes after a failure.
#[inline(always)]
pub fn admit(context: &RankContext, call: &Call<'_>) -> Result<()> {
    context.admit(|peer| call.sends_to(context.rank, peer), call.collective)
}

/// Refuses that, and a call that is wrong.
#[inline(always)]
pub fn check(context: &RankContext, call: &Call<'_>) -> Result<Extents> {
    check_in_group(context, call, None, &mut KnownMemory::default())
}

/// The same, for one of several calls.
#[inline(always)]
pub fn check_in_group(
    context: &RankContext,
    call: &Call<'_>,
    stream: Option<&OrderedStream>,
    known: &mut KnownMemory,
) -> Result<Extents> {
    admit(context, call)?;
    let mut extents = check_arguments(call, context.rank, context.size)?;
    if !(context.is_cpu && reach::is_on_host(call, extents)) {
        extents.are_on_device = reach::check(call, extents, &*context.device, stream, known)?;
    }
    Ok(extents)
}
