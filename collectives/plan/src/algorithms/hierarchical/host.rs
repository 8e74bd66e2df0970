//! One rank's share of its host's steps.

use std::ops::Range;

use super::strands::{MOST_PER_RANK, Strands};
use crate::algorithms::builder::{Builder, Place, input, inputs, link, output, outputs, scratch};
use crate::topology::Island;
use crate::{Action, Buffer, Chunk, Collective, End, Step};

/// Who in a host holds what a step reads, or needs what it writes.
#[derive(Clone, Copy, PartialEq)]
enum Party {
    /// Only the agent.
    Agent,
    /// Every rank.
    All,
    /// The ranks whose parts they are.
    Owners,
    Root,
}

/// One of the host's steps, for one strand.
struct Task {
    strand: u32,
    chunks: Range<u32>,
    agent: u32,
    /// The rank that speaks for this rank's island: the agent, if that is in it.
    relay: u32,
}

pub struct Member<'a> {
    strands: &'a Strands<'a>,
    position: u32,
    island: &'a Island,
    /// All of its host's.
    islands: &'a [Island],
}

impl<'a> Member<'a> {
    pub fn new(strands: &'a Strands<'a>, position: u32) -> Self {
        let topology = strands.topology;
        let island = topology.island_at(position);
        let islands = &topology.islands[topology.hosts[island.host as usize].islands.clone()];
        Self { strands, position, island, islands }
    }

    /// The host takes each step for a whole wave before the next, a *batch* of strands at a time.
    /// No rank is the agent of two in a batch, or the relay of more than its links can hold.
    pub fn take_part(&self, b: &mut Builder, steps: &[Step]) {
        let (strands, host) = (self.strands, self.island.host);
        let sizes = self.islands.iter().map(|island| island.positions.len() as u32);
        let relays_allow = sizes.filter(|&size| size > 1).map(|size| MOST_PER_RANK * size);
        let batch = relays_allow.fold(strands.crew(host).len() as u32, u32::min);
        let mut tasks = Vec::new();
        for wave in pieces(0..strands.count, strands.wave) {
            for step in steps {
                for batch in pieces(wave.clone(), batch) {
                    tasks.clear();
                    tasks.extend(batch.filter_map(|strand| {
                        let agent = strands.agent(host, strand);
                        let relay = relay(self.island, agent, strand);
                        Some(Task {
                            strand,
                            chunks: strands.chunks(step, host, strand)?,
                            agent,
                            relay,
                        })
                    }));
                    self.take_step(b, step, &tasks);
                }
            }
        }
    }

    /// Each phase waits only for earlier ones, so the tasks run side by side.
    fn take_step(&self, b: &mut Builder, step: &Step, tasks: &[Task]) {
        let (me, (from, to)) = (self.position, self.parties(step));
        let relayed = || tasks.iter().filter(|task| task.relay != task.agent);
        // Starting after its own, so that no two ranks turn to the same agent at once.
        let next = tasks.iter().position(|task| task.agent == me).map_or(0, |own| own + 1);
        let others = || tasks[next..].iter().chain(&tasks[..next]).filter(|task| task.agent != me);

        if from == Party::All {
            for task in relayed().filter(|task| task.relay != me) {
                b.push(Action::Copy, [inputs(task.chunks.clone())], [link(task.relay)]);
            }
            for task in relayed().filter(|task| task.relay == me) {
                let sources: Vec<_> = self.island_inputs(task).collect();
                b.push(summing(Action::Copy, &sources), sources, [link(task.agent)]);
            }
        }
        for task in others() {
            let (own, to_agent) = (inputs(task.chunks.clone()), link(task.agent));
            match from {
                Party::All if task.relay == task.agent => b.push(Action::Copy, [own], [to_agent]),
                Party::Owners if task.chunks.contains(&me) => b.copy(input(0), to_agent),
                Party::Root if me == b.root => {
                    b.push(Action::Copy, [own], [to_agent, outputs(task.chunks.clone())]);
                }
                _ => {}
            }
        }

        for task in tasks.iter().filter(|task| task.agent == me) {
            self.act_for_host(b, step, task);
        }

        if to == Party::All {
            for task in relayed().filter(|task| task.relay == me) {
                let destinations =
                    self.neighbours().map(link).chain([outputs(task.chunks.clone())]);
                b.push(Action::Copy, [link(task.agent)], destinations);
            }
        }
        for task in others().rev() {
            let whole = outputs(task.chunks.clone());
            match to {
                Party::All if from == Party::Root && me == b.root => {}
                Party::All if task.relay == task.agent => b.recv(task.agent, whole),
                Party::Owners if task.chunks.contains(&me) => b.recv(task.agent, output(0)),
                Party::Root if me == b.root => b.recv(task.agent, whole),
                _ => {}
            }
        }
        if to == Party::All {
            for task in relayed().filter(|task| task.relay != me) {
                b.recv(task.relay, outputs(task.chunks.clone()));
            }
        }
    }

    /// Who holds the input that `step` reads, and who needs the result that it writes.
    fn parties(&self, step: &Step) -> (Party, Party) {
        use Collective::*;
        let collective = self.strands.collective;
        let (holders, takers) = match collective {
            Broadcast => (Party::Root, Party::All),
            Reduce => (Party::All, Party::Root),
            AllGather | AllGatherV => (Party::Owners, Party::All),
            ReduceScatter | ReduceScatterV => (Party::All, Party::Owners),
            Gather => (Party::Owners, Party::Agent),
            Scatter => (Party::Agent, Party::Owners),
            _ => (Party::All, Party::All),
        };
        let touches = |ends: &[End], buffer| {
            ends.iter().any(|end| matches!(end, End::Chunk(chunk) if chunk.buffer == buffer))
        };
        let reads = touches(&step.sources, Buffer::Input);
        let is_partial_sum = match step.action {
            Action::Copy => reads && collective.reduces(),
            action => action != Action::FinalFold,
        };
        let writes = touches(&step.destinations, Buffer::Output) && !is_partial_sum;
        (if reads { holders } else { Party::Agent }, if writes { takers } else { Party::Agent })
    }

    /// The flat plan's step, with the host's ranks in place of its input and output.
    fn act_for_host(&self, b: &mut Builder, step: &Step, task: &Task) {
        let (me, root, (from, to)) = (self.position, b.root, self.parties(step));
        let (chunks, is_one) = (&task.chunks, task.chunks.len() == 1);
        let in_scratch =
            |start| scratch(start..start + chunks.len() as u32).sized_like(inputs(chunks.clone()));
        let place = |end: &End| match *end {
            End::Link(far) => link(self.strands.agent(far.peer, task.strand)),
            End::Chunk(Chunk { buffer: Buffer::Input, .. }) => inputs(chunks.clone()),
            End::Chunk(Chunk { buffer: Buffer::Output, .. }) => outputs(chunks.clone()),
            End::Chunk(Chunk { index, .. }) => in_scratch(self.strands.scratch_start(step, index)),
        };
        let is_in = |end: &End, buffer| matches!(end, End::Chunk(chunk) if chunk.buffer == buffer);
        let at = |rank, own| if rank == me { own } else { link(rank) };

        let mut sources = Vec::new();
        for (nth, end) in step.sources.iter().enumerate() {
            let weight = step.weights.get(nth).copied().unwrap_or(1);
            match if is_in(end, Buffer::Input) { from } else { Party::Agent } {
                Party::Agent => sources.push(place(end).summing(weight)),
                Party::All => sources.extend(self.island_inputs(task).chain(self.far_relays(task))),
                Party::Root => sources.push(at(root, place(end))),
                Party::Owners if is_one => sources.push(at(chunks.start, input(0))),
                Party::Owners => {
                    chunks.clone().for_each(|owner| b.copy(at(owner, input(0)), output(owner)));
                    sources.push(outputs(chunks.clone()));
                }
            }
        }

        // The flat plan's own scratch holds no more than its widest message.
        let to_deal = self.strands.widest;
        let mut destinations = Vec::new();
        for end in &step.destinations {
            match if is_in(end, Buffer::Output) { to } else { Party::Agent } {
                Party::Agent => destinations.push(place(end)),
                Party::All => {
                    let near = self.neighbours().filter(|&it| from != Party::Root || it != root);
                    destinations.extend(self.far_relays(task).chain(near.map(link)));
                    destinations.push(place(end));
                }
                Party::Root => destinations.push(at(root, place(end))),
                Party::Owners if is_one => destinations.push(at(chunks.start, output(0))),
                Party::Owners => destinations.push(in_scratch(to_deal)),
            }
        }
        b.push(summing(step.action, &sources), sources, destinations);

        if to == Party::Owners && !is_one {
            for (index, owner) in (to_deal..).zip(chunks.clone()) {
                let part = scratch(index..index + 1).sized_like(input(owner));
                b.copy(part, at(owner, output(0)));
            }
        }
    }

    /// What every rank of the island contributes.
    fn island_inputs(&self, task: &Task) -> impl Iterator<Item = Place> {
        let (me, own) = (self.position, inputs(task.chunks.clone()));
        self.island.positions.clone().map(move |rank| if rank == me { own } else { link(rank) })
    }

    /// The links to the relays of the host's other islands, which bring those islands' sums.
    fn far_relays(&self, task: &Task) -> impl Iterator<Item = Place> {
        let far = self.islands.iter().filter(|&island| island != self.island);
        far.map(|island| {
            link(relay(island, task.agent, task.strand)).summing(island.positions.len() as u32)
        })
    }

    /// The island's other ranks, starting with the next.
    fn neighbours(&self) -> impl Iterator<Item = u32> {
        let Range { start, end } = self.island.positions;
        (self.position + 1..end).chain(start..self.position)
    }
}

fn relay(island: &Island, agent: u32, strand: u32) -> u32 {
    let ranks = &island.positions;
    if ranks.contains(&agent) { agent } else { ranks.start + strand % ranks.len() as u32 }
}

/// A copy of several ranks' inputs is a copy of their sum.
fn summing(action: Action, sources: &[Place]) -> Action {
    if action == Action::Copy && sources.len() > 1 { Action::Fold } else { action }
}

fn pieces(range: Range<u32>, size: u32) -> impl Iterator<Item = Range<u32>> {
    range.clone().step_by(size as usize).map(move |start| start..range.end.min(start + size))
}
