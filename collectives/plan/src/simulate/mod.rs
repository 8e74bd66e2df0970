//! Predicts a call's time and traffic, by running every rank's Program against a [`Model`].

mod job;
mod timeline;

use std::cell::OnceCell;
use std::collections::HashMap;
use std::ops::Range;

use anyccl_hal::Keyword;

use crate::model::{PICOS_PER_SECOND, Picos};
use crate::program::links;
use crate::{Algorithm, Geometry, Inputs, LinkClass, LinkId, Model, Shape, Topology, lower};
use job::{Channel, Rank, SimulatedJob};
use timeline::Timeline;

/// The most operands in all the Programs together, which bounds the simulator's memory.
const MOST_OPERANDS: usize = 12 << 20;
/// A long call is run for about this many operands, and the rest is extrapolated.
const OPERANDS_PER_RUN: usize = 1 << 19;
/// Enough to fill every link and go on at the pace of the slowest.
const STEADY_PASSES: usize = 32;

/// Why there is no prediction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SimulationError {
    /// See [`Algorithm::plan_on`].
    #[error("the algorithm has no plan for this call")]
    NoPlan,
    /// The Programs would take gigabytes.
    #[error("the ranks' plans together are too large to simulate")]
    TooLarge,
    /// See [`Model::slot_bytes`].
    #[error("a message of this plan needs a slot of at least {0} bytes")]
    SlotTooSmall(usize),
}

/// What a call comes to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Prediction {
    /// From when all ranks start until the last one ends.
    pub seconds: f64,
    /// The most payload that one host sends to the network, or receives from it.
    pub busiest_host_bytes: u128,
    bytes: [u128; LinkClass::ALL.len()],
}

impl Prediction {
    /// The payload that all ranks together send over a class of links.
    pub fn bytes(&self, class: LinkClass) -> u128 {
        self.bytes[class as usize]
    }
}

/// One algorithm on one cluster, at any size.
///
/// ```
/// use anyccl_plan::*;
///
/// let seats = [0, 0, 1, 1].map(|host| Seat { host, island: (), on_device: false });
/// let topology = Topology::new(seats);
/// let shape = Shape { collective: Collective::AllReduce, ranks: 4, root: 0 };
/// let simulation = Simulation::new(&topology, Model::default(), Algorithm::Hierarchical, shape)?;
/// assert_eq!(simulation.predict(64 << 20).busiest_host_bytes, 64 << 20);
/// # Ok::<(), SimulationError>(())
/// ```
#[derive(Debug)]
pub struct Simulation {
    job: SimulatedJob,
    shape: Shape,
    /// The most passes that are run.
    most_passes: usize,
    /// The time of that many full passes, and of half as many.
    steady: OnceCell<[Picos; 2]>,
}

impl Simulation {
    /// Builds every rank's Program.
    pub fn new(
        topology: &Topology,
        model: Model,
        algorithm: Algorithm,
        shape: Shape,
    ) -> Result<Self, SimulationError> {
        let (mut ranks, mut channels, mut operands) = (Vec::new(), Vec::new(), 0);
        let mut numbers = HashMap::new();
        for rank in 0..shape.ranks.max(1) {
            let plan = algorithm.plan_on(topology, shape, rank).ok_or(SimulationError::NoPlan)?;
            let program = lower(&plan, Inputs::Plain);
            operands += program.operands.len();
            if operands > MOST_OPERANDS {
                return Err(SimulationError::TooLarge);
            }
            let mut channel = |link: &LinkId, sender, receiver| {
                *numbers.entry((sender, receiver, link.channel)).or_insert_with(|| {
                    let class = topology.class_between(sender, receiver);
                    channels.push(Channel { sender, receiver, class });
                    channels.len() as u32 - 1
                })
            };
            let outgoing = program.links.iter().map(|it| channel(it, rank, it.peer)).collect();
            let incoming = program.links.iter().map(|it| channel(it, it.peer, rank)).collect();
            let island = topology.island_of(rank);
            let (host, on_device) = (island.host as usize, island.on_device);
            let Range { start, end } = topology.hosts[host].positions;
            let (ranks_on_host, nth) = (end - start, topology.positions[rank as usize] - start);
            let wire = (start + nth % model.wires(ranks_on_host)) as usize;
            ranks.push(Rank { program, host, ranks_on_host, wire, on_device, outgoing, incoming });
        }
        let least_slot = 8 * ranks[0].program.widest as usize;
        if model.slot_bytes < least_slot {
            return Err(SimulationError::SlotTooSmall(least_slot));
        }
        let most_passes = 2 * (OPERANDS_PER_RUN / (2 * operands + 1)).clamp(1, STEADY_PASSES);
        let hosts = topology.hosts.len();
        let job = SimulatedJob { model, hosts, ranks, channels };
        Ok(Self { job, shape, most_passes, steady: OnceCell::new() })
    }

    /// The most links that a rank opens.
    pub fn most_links(&self) -> usize {
        self.job.ranks.iter().map(|rank| rank.program.links.len()).max().unwrap_or(0)
    }

    /// A call whose larger buffer has `bytes`. Uneven collectives are given equal parts.
    pub fn predict(&self, bytes: usize) -> Prediction {
        let geometry = self.geometry(bytes);
        let picos = if geometry.passes() <= self.most_passes {
            Timeline::run(&self.job, &geometry, geometry.passes()) as f64
        } else {
            let runs = [self.most_passes, self.most_passes / 2];
            // So few passes of so long a call are full ones, whatever its size.
            let [whole, half] = *self.steady.get_or_init(|| {
                let long = self.geometry(usize::MAX >> 8);
                runs.map(|passes| Timeline::run(&self.job, &long, passes))
            });
            let pace = whole.saturating_sub(half) as f64 / runs[1] as f64;
            whole as f64 + pace * (geometry.exact_passes() - runs[0] as f64)
        };
        let (bytes, busiest_host_bytes) = self.traffic(&geometry);
        Prediction { seconds: picos / PICOS_PER_SECOND as f64, busiest_host_bytes, bytes }
    }

    /// The payload that each rank sends to the network in such a call.
    pub fn network_bytes_by_rank(&self, bytes: usize) -> Vec<u128> {
        let (geometry, mut sent) = (self.geometry(bytes), vec![0; self.job.ranks.len()]);
        for (Channel { sender, class, .. }, bytes) in self.sends(&geometry) {
            sent[sender as usize] += if class == LinkClass::Network { bytes } else { 0 };
        }
        sent
    }

    /// It serves every rank, since chunks with one index have one length.
    fn geometry(&self, bytes: usize) -> Geometry {
        let (program, ranks) = (&self.job.ranks[0].program, self.shape.ranks as usize);
        let mut geometry = Geometry::default();
        match self.shape.collective.splits() {
            true => geometry.input.set_split(bytes, program.split),
            false => geometry.input.set_even(bytes / ranks, bytes),
        }
        geometry.output = geometry.input.clone();
        geometry.slice_for(program, self.job.model.slot_bytes);
        geometry
    }

    fn traffic(&self, geometry: &Geometry) -> ([u128; LinkClass::ALL.len()], u128) {
        let mut by_class = [0; LinkClass::ALL.len()];
        let mut by_host = vec![[0; 2]; self.job.hosts];
        for (Channel { sender, receiver, class }, bytes) in self.sends(geometry) {
            by_class[class as usize] += bytes;
            if class == LinkClass::Network {
                by_host[self.job.ranks[sender as usize].host][0] += bytes;
                by_host[self.job.ranks[receiver as usize].host][1] += bytes;
            }
        }
        (by_class, by_host.into_iter().flatten().max().unwrap_or(0))
    }

    /// What each move sends on each of its channels, in all passes together.
    fn sends(&self, geometry: &Geometry) -> impl Iterator<Item = (Channel, u128)> {
        self.job.ranks.iter().flat_map(move |Rank { program, outgoing, .. }| {
            program.moves.iter().flat_map(move |instruction| {
                let chunks = 0..instruction.chunks;
                let bytes = chunks.map(|it| geometry.chunk_bytes(instruction, it) as u128).sum();
                links(program.destinations(instruction))
                    .map(move |link| (self.job.channels[outgoing[link] as usize], bytes))
            })
        })
    }
}
