//! How a group's calls are dealt to its streams and to their side streams.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

use anyccl_hal::StreamHandle;
use anyccl_plan::Collective;

use super::ahead::Precedence;
use super::dispatcher::Dispatcher;
use super::task::CommandTask;
use crate::device_queue::Direction;
use crate::stream::Claim;
use crate::{RankContext, Request};

/// A rank's sends get up to this many streams, and so do its receives. Its collectives get one.
const STREAMS_EACH_WAY: usize = 3;

/// The numbers of the different items so far, in the order in which they came.
struct Numbers<T>(HashMap<T, usize>);

impl<T> Default for Numbers<T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<T: Eq + Hash> Numbers<T> {
    fn of(&mut self, item: T) -> usize {
        let next = self.0.len();
        *self.0.entry(item).or_insert(next)
    }
}

/// How calls have been dealt to one stream and its side streams.
#[derive(Default)]
struct Deal {
    /// Each communicator's ranks, whose numbers here are their seats. They never share a stream.
    seats: HashMap<u64, Numbers<usize>>,
    /// Each seat's queues in each direction.
    queues: HashMap<(usize, Direction), Numbers<usize>>,
    /// Each seat's kinds of work that should advance apart.
    kinds: HashMap<usize, Numbers<Option<(Direction, usize)>>>,
    streams: Numbers<(usize, usize)>,
}

impl Deal {
    /// `direction` is none for a collective.
    fn stream_for(
        &mut self,
        context: &RankContext,
        queue: usize,
        direction: Option<Direction>,
    ) -> usize {
        let seat = self.seats.entry(context.endpoint.id()).or_default().of(context.rank);
        let each_way = (context.most_streams / 2).clamp(1, STREAMS_EACH_WAY);
        let kind = direction.map(|direction| {
            (direction, self.queues.entry((seat, direction)).or_default().of(queue) % each_way)
        });
        let turn = self.kinds.entry(seat).or_default().of(kind) % context.most_streams;
        self.streams.of((seat, turn))
    }
}

/// Where a call's work is queued.
pub type Place = (Precedence, StreamHandle);

#[derive(Default)]
pub struct Dealer {
    /// By the claim's position.
    deals: HashMap<usize, Deal>,
    /// For each queue, the messages so far.
    messages: HashMap<usize, usize>,
}

impl Dealer {
    /// Deals a call's work to its own stream, or else to any of the group's on its device, since they
    /// all wait for it. `None` if there is none, or if the call has failed.
    pub fn deal(
        &mut self,
        task: &mut CommandTask,
        request @ &Request { context, stream: own, .. }: &Request<'_>,
        claims: &mut [Claim<'_>],
    ) -> Option<Place> {
        let (id, queue) = (task.id(), request.queue().address());
        let direction = match id.collective {
            Collective::Send => Some(Direction::Send),
            Collective::Recv => Some(Direction::Receive),
            _ => None,
        };
        // Two dispatchers in one hardware queue would be in a fixed order again.
        let is_dispatched = direction.is_some() && context.device.has_round_kernels();
        let own = own.filter(|_| !is_dispatched);
        let (index, _) = (claims.iter().enumerate())
            .filter(|(_, claim)| claim.stream.device().info() == context.device.info())
            .min_by_key(|(_, claim)| !own.is_some_and(|own| claim.stream.is_same_as(own)))?;
        let deal = self.deals.entry(index).or_default();
        let nth = match is_dispatched {
            true => deal.stream_for(context, 0, Some(Direction::Send)),
            false => deal.stream_for(context, queue, direction),
        };
        let stream =
            claims[index].nth_stream(nth).map_err(|error| task.fail(&error.into())).ok()?;
        let list = task.list.as_ref()?;
        let precedence = match direction {
            Some(direction) => {
                let messages = self.messages.entry(queue).or_default();
                let earlier = std::mem::replace(messages, *messages + list.passes);
                Precedence::Message { earlier, direction }
            }
            None => {
                Precedence::Collective { communicator: context.endpoint.id(), number: id.number }
            }
        };
        Some((precedence, stream))
    }
}

/// Gives a dispatcher to the sends and receives of each stream that has those of several queues. The
/// places come with their calls' positions.
pub fn share_dispatchers(
    tasks: &mut [CommandTask],
    requests: &[&Request<'_>],
    places: &[(usize, Place)],
) {
    let mut sharers = HashMap::<_, Vec<usize>>::new();
    for &(nth, (precedence, stream)) in places {
        if matches!(precedence, Precedence::Message { .. })
            && requests[nth].context.device.has_round_kernels()
        {
            sharers.entry(stream).or_default().push(nth);
        }
    }
    for calls in sharers.into_values() {
        let first = requests[calls[0]];
        let lists = calls.iter().filter_map(|&nth| tasks[nth].list.as_ref());
        let commands = lists.flat_map(|list| &list.lanes).flat_map(|lane| &lane.commands);
        let works = Vec::from_iter(commands.map(|it| &it.device[..]).filter(|it| !it.is_empty()));
        if calls.iter().all(|&nth| std::ptr::eq(requests[nth].queue(), first.queue()))
            || !works.iter().copied().all(Dispatcher::takes)
        {
            continue;
        }
        let Some(longest) = works.iter().map(|works| works[0].bytes).max() else { continue };
        match Dispatcher::new(&first.context.resources, works.len(), longest).map(Arc::new) {
            Ok(dispatcher) => calls.iter().for_each(|&nth| {
                tasks[nth].list.iter_mut().for_each(|list| list.dispatch_through(&dispatcher));
            }),
            Err(error) => drop(tasks[calls[0]].fail(&error.into())),
        }
    }
}
