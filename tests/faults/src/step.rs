//! One call of a workload, and the result that it must have.

use fastrand::Rng;
use serde::{Deserialize, Serialize};

/// The elements in a slice, which the suite sets to the least size.
pub const SLICE: usize = 32 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Operation {
    AllReduce,
    Reduce,
    Broadcast,
    AllGather,
    ReduceScatter,
    Gather,
    Scatter,
    AllToAll,
    AllGatherV,
    AllToAllV,
    Barrier,
    /// From the root. The other ranks make no call.
    Message {
        to: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mode {
    Blocking,
    Started,
    Stream,
    /// From a CUDA or HIP graph, several times over. Any other rank makes it as often on its stream.
    Replayed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AlgorithmChoice {
    Auto,
    Direct,
    Ring,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ScenarioStep {
    pub operation: Operation,
    pub mode: Mode,
    pub algorithm: AlgorithmChoice,
    pub count: usize,
    pub root: usize,
    /// The operator is max, not sum.
    pub max: bool,
    /// The type is given as u32, not i32.
    pub unsigned: bool,
    /// In an uneven operation, the part from one rank to another that has an element too many.
    pub longer: Option<(usize, usize)>,
    /// Makes this call's data unlike any other's.
    pub salt: u32,
}

impl ScenarioStep {
    /// A call in which every rank needs every other.
    pub fn all_reduce(count: usize, salt: u32) -> Self {
        Self {
            operation: Operation::AllReduce,
            mode: Mode::Blocking,
            algorithm: AlgorithmChoice::Auto,
            count,
            root: 0,
            max: false,
            unsigned: false,
            longer: None,
            salt,
        }
    }

    pub fn draw(rng: &mut Rng, size: usize) -> Self {
        use Operation::*;
        let root = rng.usize(..size);
        let message = Message { to: other_than(rng, root, size) };
        let whole = [AllReduce, AllReduce, Reduce, Broadcast, Barrier, message, message];
        let parted = [AllGather, ReduceScatter, Gather, Scatter, AllToAll, AllGatherV, AllToAllV];
        // The largest fill a link, which holds eight slices.
        let (operations, most_slices) = if rng.bool() { (whole, 10) } else { (parted, 2) };
        let count = match rng.u8(..8) {
            0 => rng.usize(SLICE + 1..most_slices * SLICE),
            1 | 2 => rng.usize(1..SLICE / 4),
            _ => rng.usize(1..64),
        };
        Self {
            operation: pick(rng, &operations),
            mode: pick(
                rng,
                &[Mode::Blocking, Mode::Blocking, Mode::Started, Mode::Stream, Mode::Replayed],
            ),
            algorithm: pick(
                rng,
                &[
                    AlgorithmChoice::Auto,
                    AlgorithmChoice::Auto,
                    AlgorithmChoice::Direct,
                    AlgorithmChoice::Ring,
                ],
            ),
            root,
            max: rng.bool(),
            ..Self::all_reduce(count, rng.u32(..))
        }
    }

    /// The number of elements that go from one rank to another.
    pub fn part(&self, from: usize, to: usize) -> usize {
        match self.operation {
            Operation::AllGatherV => {
                self.count + from + usize::from(self.longer.is_some_and(|part| part.0 == from))
            }
            Operation::AllToAllV => {
                self.count + (from + 2 * to) % 3 + usize::from(self.longer == Some((from, to)))
            }
            _ => self.count,
        }
    }

    pub fn involves(&self, rank: usize) -> bool {
        !matches!(self.operation, Operation::Message { to } if rank != to && rank != self.root)
    }

    /// Element `index` of what `from` has for `to`. Data that is the same for all is for rank 0.
    fn value(&self, from: usize, to: usize, index: usize) -> i32 {
        let place = ((from * 64 + to) << 20 | index) as u32;
        let mixed = (place ^ self.salt).wrapping_mul(0x9e37_79b1);
        (mixed ^ mixed >> 15) as i32
    }

    fn data(&self, from: usize, to: usize) -> impl Iterator<Item = i32> {
        (0..self.part(from, to)).map(move |index| self.value(from, to, index))
    }

    pub fn input(&self, rank: usize, size: usize) -> Vec<i32> {
        use Operation::*;
        match self.operation {
            Barrier => Vec::new(),
            Broadcast | Scatter | Message { .. } if rank != self.root => Vec::new(),
            ReduceScatter | Scatter | AllToAll | AllToAllV => {
                (0..size).flat_map(|to| self.data(rank, to)).collect()
            }
            _ => self.data(rank, 0).collect(),
        }
    }

    pub fn output(&self, rank: usize, size: usize) -> Vec<i32> {
        use Operation::*;
        let operator = if self.max { i32::max } else { i32::wrapping_add };
        let folded = |to| {
            let fold = |index| (0..size).map(|from| self.value(from, to, index)).reduce(operator);
            (0..self.count).filter_map(fold).collect()
        };
        let gathered = |to| (0..size).flat_map(|from| self.data(from, to)).collect();
        match self.operation {
            Barrier => Vec::new(),
            Reduce | Gather if rank != self.root => Vec::new(),
            Message { to } if rank != to => Vec::new(),
            AllReduce | Reduce => folded(0),
            ReduceScatter => folded(rank),
            Broadcast | Message { .. } => self.data(self.root, 0).collect(),
            Scatter => self.data(self.root, rank).collect(),
            AllGather | AllGatherV | Gather => gathered(0),
            AllToAll | AllToAllV => gathered(rank),
        }
    }
}

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

pub fn other_than(rng: &mut Rng, rank: usize, size: usize) -> usize {
    (rank + rng.usize(1..size)) % size
}
