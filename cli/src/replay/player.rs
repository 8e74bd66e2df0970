//! Makes one rank's calls, and checks their data.

use std::collections::{HashMap, HashSet};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyccl::Collective::*;
use anyccl::{Communicator, Parts, Stream, raw};
use anyccl_trace::{Call, ResolvedTrace, TraceSet};

use super::agenda::{Agenda, Item};
use crate::failure::{Failure, Result};
use crate::workload::{Buffer, Memory, Op, Origin, Segment, Series, Values, check_main_memory};

pub struct Player<'a> {
    resolved: &'a ResolvedTrace,
    agenda: Agenda,
    /// The steps whose calls have parts of different sizes, on any rank.
    uneven: HashSet<usize>,
    groups: &'a [Option<Communicator>],
    buffer: Buffer<'a>,
}

pub struct Pass {
    /// For each step, when its call was made and when it ended, in nanoseconds from the pass's start.
    pub times: Vec<[u64; 2]>,
    pub wrong: u64,
}

type Ended = (usize, Instant, anyccl::Result<()>);

impl<'a> Player<'a> {
    pub fn new(
        job: &'a TraceSet,
        rank: usize,
        groups: &'a [Option<Communicator>],
        stream: &'a Stream,
        memory: Memory,
        local_ranks: usize,
    ) -> Result<Self> {
        let (resolved, agenda) = (&job.by_rank[rank], Agenda::of(&job.by_rank[rank]));
        if memory.is_main(stream.device()) {
            check_main_memory(
                local_ranks,
                agenda.bytes,
                "the sizes, or leave calls out with --only",
            )?;
        }
        let steps = job
            .matched_calls()
            .filter(|matched| matched.is_uneven)
            .flat_map(|matched| matched.steps);
        let uneven = steps.filter(|&(owner, _)| owner == rank).map(|(_, step)| step).collect();
        Ok(Self {
            resolved,
            uneven,
            groups,
            buffer: Buffer::new(stream, memory, agenda.bytes)?,
            agenda,
        })
    }

    pub fn pass(&self, checks: bool, is_paced: bool) -> Result<Pass> {
        let (sender, ends) = mpsc::channel();
        let outcome = self.play(checks, is_paced, sender, &ends);
        if outcome.is_err() {
            // The buffer must outlive the calls that are under way.
            self.groups.iter().flatten().for_each(Communicator::abort);
            ends.into_iter().for_each(drop);
        }
        outcome
    }

    fn play(
        &self,
        checks: bool,
        is_paced: bool,
        sender: mpsc::Sender<Ended>,
        ends: &mpsc::Receiver<Ended>,
    ) -> Result<Pass> {
        let mut pass = Pass { times: vec![[0; 2]; self.resolved.trace.steps.len()], wrong: 0 };
        let (start, mut outputs) = (Instant::now(), HashMap::new());
        let since_start = |time: Instant| (time - start).as_nanos().max(1) as u64;
        for &item in &self.agenda.items {
            match item {
                Item::Make { step, input, output, blocks, at_ns } => {
                    let (call, comm) = self.call_at(step)?;
                    if checks {
                        let (values, [sent, received]) = contents(call, comm.size());
                        let size = call.data_type.size();
                        sent.iter()
                            .try_for_each(|part| self.buffer.fill(input / size, part, &values))?;
                        received.iter().try_for_each(|part| {
                            self.buffer.poison(output / size, part, &values)
                        })?;
                        outputs.insert(step, (output / size, values, received));
                    }
                    if is_paced {
                        std::thread::sleep(
                            Duration::from_nanos(at_ns).saturating_sub(start.elapsed()),
                        );
                    }
                    let parts = [&call.sends, &call.receives]
                        .map(|all| Vec::from_iter(all.iter().map(|&it| it as usize)));
                    let collective =
                        if self.uneven.contains(&step) { call.uneven() } else { call.collective };
                    let mut made = raw::Call::new(collective, call.data_type, call.count as usize);
                    (made.send, made.recv) = (
                        self.buffer.as_ptr().wrapping_add(input),
                        self.buffer.as_ptr().wrapping_add(output),
                    );
                    (made.root, made.send_parts, made.recv_parts) =
                        (call.root, Parts::packed(&parts[0]), Parts::packed(&parts[1]));
                    pass.times[step][0] = since_start(Instant::now());
                    // SAFETY: the agenda gives the call its part of the buffer until it has ended.
                    unsafe {
                        if blocks {
                            comm.submit(&made, None)?;
                            pass.times[step][1] = since_start(Instant::now());
                        } else {
                            let (mut group, sender) = (raw::Group::new(), sender.clone());
                            group.add(comm, made, None)?;
                            group.start(move |outcome| {
                                drop(sender.send((step, Instant::now(), outcome)))
                            })?;
                        }
                    }
                }
                Item::End(step) => {
                    while pass.times[step][1] == 0 {
                        let (ended, time, outcome) = ends.recv().map_err(Failure::failed)?;
                        pass.times[ended][1] = outcome.map(|()| since_start(time))?;
                    }
                    if let Some((origin, values, parts)) = outputs.remove(&step) {
                        let (call, comm) = self.call_at(step)?;
                        let count = call.count.max(call.sends.iter().sum());
                        let bytes = count as usize * call.data_type.size();
                        let tolerance = values.tolerance(comm, (call.collective, call.root), bytes);
                        for part in &parts {
                            let tolerance = tolerance(part.series);
                            pass.wrong +=
                                self.buffer.count_beyond(origin, part, &values, tolerance)?;
                        }
                    }
                }
            }
        }
        Ok(pass)
    }

    fn call_at(&self, step: usize) -> Result<(&Call, &Communicator)> {
        let call = self
            .resolved
            .call_at(step)
            .and_then(|call| Some((call, self.groups[call.group].as_ref()?)));
        call.ok_or_else(|| Failure::failed(format!("step {step} has no call or no group")))
    }
}

/// What a call's input holds, and what its output must.
fn contents(call: &Call, ranks: usize) -> (Values, [Vec<Segment>; 2]) {
    let Call { collective, data_type, rank, root, count, .. } = *call;
    let single = |origin, part| Segment::alone(count as usize, Series { origin, part });
    let each = |counts: &[u64], series: &dyn Fn(usize) -> Series| {
        Segment::packed(counts.iter().map(|&count| count as usize), series)
    };
    let (own, of_root) = (Origin::Rank(rank), Origin::Rank(root));
    let for_each = || each(&call.sends, &|part| Series { origin: own, part });
    let from_each =
        |part| each(&call.receives, &|peer| Series { origin: Origin::Rank(peer), part });
    let segments = match collective {
        Send => [single(own, root), vec![]],
        Recv => [vec![], single(of_root, rank)],
        Broadcast => [single(own, 0), single(of_root, 0)],
        Reduce if rank != root => [single(own, 0), vec![]],
        Reduce | AllReduce => [single(own, 0), single(Origin::Reduced, 0)],
        AllGather | Gather => [single(own, 0), from_each(0)],
        ReduceScatter => [for_each(), single(Origin::Reduced, rank)],
        Scatter => [for_each(), single(of_root, rank)],
        _ => [for_each(), from_each(rank)],
    };
    (Values { data_type, op: collective.reduces().then_some(Op::Sum), ranks }, segments)
}
