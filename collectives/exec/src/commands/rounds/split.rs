//! Which of a call's commands one kernel can do side by side.
//!
//! The commands keep an order in which they can run one at a time, and rounds add no deadlock to that:
//!
//! - No send is put behind a later receive.
//! - Slots are released only when the call ends, but no link brings more messages than it has slots.

use std::collections::HashMap;
use std::sync::Arc;

use anyccl_kernels::MOST_ROUND_ENTRIES;
use anyccl_transport::RING_DEPTH;

use crate::commands::list::{Command, CommandList};
use crate::commands::work::{Operation, Work};

/// A message takes four checks. Finding what overlaps takes the square of the works in a round.
const MOST_MESSAGES: usize = MOST_ROUND_ENTRIES / 4;
const MOST_WORKS: usize = 256;

pub type Round<'a> = Vec<&'a Command>;

/// At least one round. `None` if the CPU has a part in the call, or the call is too long or compressed.
pub fn split(list: &CommandList) -> Option<Vec<Round<'_>>> {
    let commands = || list.order.iter().map(|&(_, lane, nth)| &list.lanes[lane].commands[nth]);
    let receives = || commands().flat_map(|command| &command.takes.receives);
    let mut on_each_link = HashMap::new();
    let fits = receives().all(|(port, _)| {
        let messages = on_each_link.entry(Arc::as_ptr(port)).or_insert(0);
        *messages += 1;
        *messages <= RING_DEPTH && port.is_shared
    });
    let needs_cpu = |command: &Command| {
        !(command.before.is_empty() && command.after.is_empty())
            || command.takes.sends.iter().any(|(port, _)| !port.is_shared)
            || (command.device.iter().enumerate())
                .any(|(nth, work)| command.device[..nth].iter().any(|it| conflict(it, work)))
    };
    if !fits
        || receives().count() > MOST_MESSAGES
        || commands().map(|command| command.device.len()).sum::<usize>() > MOST_WORKS
        || commands().any(needs_cpu)
        || (commands().flat_map(|command| &command.device))
            .any(|work| matches!(work.operation, Operation::Quantize(_)))
    {
        return None;
    }
    let (mut rounds, mut last) = (Vec::new(), Round::new());
    for command in commands() {
        if last.iter().any(|earlier| must_follow(earlier, command)) {
            rounds.push(std::mem::take(&mut last));
        }
        last.push(command);
    }
    rounds.push(last);
    Some(rounds)
}

fn must_follow(earlier: &Command, later: &Command) -> bool {
    !(earlier.takes.sends.is_empty() || later.takes.receives.is_empty())
        || earlier.device.iter().any(|one| later.device.iter().any(|other| conflict(one, other)))
}

/// Whether either writes what the other uses.
fn conflict(one: &Work, other: &Work) -> bool {
    let writes_into = |writer: &Work, user: &Work| {
        let sources = user.sources.iter().map(|it| it.addr());
        sources.chain(user.destinations.iter().map(|it| it.addr())).any(|used| {
            let mut written = writer.destinations.iter().map(|it| it.addr());
            written.any(|start| start < used + user.bytes && used < start + writer.bytes)
        })
    };
    writes_into(one, other) || writes_into(other, one)
}
