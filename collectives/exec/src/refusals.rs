//! Refusing calls on streams that ranks of one process could never finish together.

use std::collections::HashSet;

use crate::{Error, RankContext, Request, Result};

/// Refuses a call on a stream to a rank that could keep the device's other ranks from making theirs.
pub fn require_independent_streams(context: &RankContext) -> Result<()> {
    let ranks = context.device_sharers;
    let why = if context.lacks_queues {
        let (needed, queues) = (2 * ranks, context.device.hardware_queues().unwrap_or(0));
        format!(
            "for calls on streams they need {needed} hardware queues, but it has {queues}: ask its \
             driver for more"
        )
    } else if ranks > 1 && context.device.launches_block() {
        "its launches block, so one rank's call on a stream can keep the others from the driver: turn off \
         its driver's blocking launches"
            .into()
    } else {
        return Ok(());
    };
    Err(Error::Unsupported(format!(
        "{ranks} ranks of this process share a device, and {why}, or make calls with no stream"
    )))
}

/// How many of the group's ranks are in this rank's communicator, of those that `counts`.
fn ranks_beside<'a>(
    context: &RankContext,
    group: impl IntoIterator<Item = &'a Request<'a>>,
    counts: impl Fn(&RankContext) -> bool,
) -> usize {
    let contexts = group.into_iter().map(|it| &**it.context);
    let peers = contexts.filter(|it| it.endpoint.id() == context.endpoint.id() && counts(it));
    HashSet::<usize>::from_iter(peers.map(|it| it.rank)).len()
}

/// The same for a group. One that has all of a device's ranks passes, since the kernel runs it as one launch.
pub fn check_group(group: &[Request<'_>]) -> Result<()> {
    for &Request { context, .. } in group.iter().filter(|it| it.stream.is_some()) {
        let shares = |it: &RankContext| it.device.info() == context.device.info();
        if let Err(refusal) = require_independent_streams(context)
            && ranks_beside(context, group, shares) < context.device_sharers
        {
            return Err(refusal);
        }
    }
    Ok(())
}

/// The command executor queues a group one rank's pass at a time, and a pass can wait for a later rank's.
/// So each rank needs a hardware queue, and no launch may block the caller.
pub fn check_commands(group: &[&Request<'_>]) -> Result<()> {
    for &&Request { context, .. } in group.iter().filter(|it| it.stream.is_some()) {
        let (device, sharers) = (&context.device, context.device_sharers);
        if device.hardware_queues().is_some_and(|queues| queues < sharers) {
            require_independent_streams(context)?;
        }
        if device.launches_block() && ranks_beside(context, group.iter().copied(), |_| true) > 1 {
            return Err(Error::Unsupported(
                "the device's launches block, so only the kernel executor can run a group that has \
                 several ranks and a stream: turn off its driver's blocking launches, or make calls \
                 with no stream"
                    .into(),
            ));
        }
    }
    Ok(())
}
