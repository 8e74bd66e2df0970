//! Deals one rank's steps to workers, and infers what each must wait for.

use std::collections::{BTreeMap, HashMap};

use super::{Kind, Operation, Rank, Worker};
use crate::buffers::Buffers;
use crate::{Chunk, LinkId, StepId};

/// The accesses that later ones must follow, by cell. `T` names a step.
pub struct Hazards<T>(HashMap<usize, (Option<T>, Vec<T>)>);

impl<T: Copy> Hazards<T> {
    pub fn new() -> Self {
        Self(HashMap::new())
    }

    /// Records a step's access to `count` cells, and adds to `earlier` the steps that it must follow.
    pub fn access(
        &mut self,
        step: T,
        first: usize,
        count: u32,
        is_write: bool,
        earlier: &mut Vec<T>,
    ) {
        for cell in first..first + count as usize {
            let (writer, readers) = self.0.entry(cell).or_default();
            earlier.extend(*writer);
            if is_write {
                earlier.append(readers);
                *writer = Some(step);
            } else {
                readers.push(step);
            }
        }
    }
}

/// Takes steps in an order in which they are right. Each link has a worker for each direction.
pub struct Emitter {
    buffers: Buffers,
    workers: Vec<Worker>,
    numbers: HashMap<(Option<u32>, Option<u32>, u16), u32>,
    hazards: Hazards<StepId>,
    /// For two workers, the last step of the second that the first has waited for.
    awaited: HashMap<(u32, u32), u32>,
}

/// What a step has besides its kind and its link.
#[derive(Clone, Copy)]
pub struct Operands {
    pub source: Chunk,
    pub destination: Chunk,
    pub count: u32,
    pub line: u32,
}

impl Emitter {
    pub fn new(buffers: Buffers) -> Self {
        let (numbers, awaited) = Default::default();
        Self { buffers, workers: Vec::new(), numbers, hazards: Hazards::new(), awaited }
    }

    /// `kind` does not both receive and send.
    pub fn add(&mut self, kind: Kind, link: Option<LinkId>, operands: Operands) {
        let Operands { source, destination, count, line } = operands;
        let peer = |is_used: bool| link.filter(|_| is_used).map(|link| link.peer);
        let (send, recv) = (peer(kind.sends()), peer(kind.receives()));
        let channel = link.map_or(0, |link| link.channel);
        let lane = *self.numbers.entry((send, recv, channel)).or_insert_with(|| {
            self.workers.push(Worker { send, recv, channel, operations: Vec::new() });
            self.workers.len() as u32 - 1
        });
        let operations = &mut self.workers[lane as usize].operations;
        let (step, mut earlier) = (StepId { lane, index: operations.len() as u32 }, Vec::new());
        for (chunk, is_used, is_write) in
            [(source, kind.reads(), false), (destination, kind.writes(), true)]
        {
            if is_used {
                self.hazards.access(step, self.buffers.cell(chunk), count, is_write, &mut earlier);
            }
        }
        let mut latest = BTreeMap::new();
        for other in earlier.into_iter().filter(|other| other.lane != lane) {
            if self.awaited.get(&(lane, other.lane)).is_none_or(|&index| index < other.index) {
                self.awaited.insert((lane, other.lane), other.index);
                latest.insert(other.lane, other);
            }
        }
        let after = latest.into_values().collect();
        operations.push(Operation { kind, source, destination, count, after, line });
    }

    pub fn finish(self) -> Rank {
        Rank { workers: self.workers, line: None }
    }
}
