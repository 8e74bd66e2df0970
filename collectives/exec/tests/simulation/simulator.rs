//! Many ranks on one thread: the real interpreter and real rings, under a seeded scheduler.

use std::collections::HashMap;

use anyccl_exec::call::Arguments;
use anyccl_exec::host::{HostProgram, Interpreter, Links};
use anyccl_exec::{Fault, Status};
use anyccl_hal::HostKernels;
use anyccl_plan::{Layout, LinkId, Program};
use anyccl_transport::{LinkError, Receiver, Sender, SlotSize, Watch, local_link};
use fastrand::Rng;

/// A rank that is held up sits out at most this many turns.
const LONGEST_DELAY: u32 = 40;

/// One rank's side of one call.
#[derive(Clone, Debug)]
pub struct SimulatedCall {
    /// What it runs.
    pub program: Program,
    /// Its input's chunks.
    pub input: Layout,
    /// Its output's chunks.
    pub output: Layout,
    /// Its buffers and arithmetic.
    pub arguments: Arguments,
}

/// How a simulation went wrong. The same seed makes it go wrong again.
#[derive(Debug, thiserror::Error)]
pub enum SimulationError {
    /// No rank can move.
    #[error("ranks {ranks:?} are deadlocked (seed {seed})")]
    Deadlock {
        /// Those that have not finished.
        ranks: Vec<usize>,
        /// The seed.
        seed: u64,
    },
    /// A rank's interpreter gave up.
    #[error("rank {rank}, call {call}: {fault} (seed {seed})")]
    Fault {
        /// The rank.
        rank: usize,
        /// The call's position in its list.
        call: usize,
        /// What it found.
        fault: Box<Fault>,
        /// The seed.
        seed: u64,
    },
    /// There was no memory for a ring.
    #[error("cannot make a link: {0}")]
    Link(#[from] std::io::Error),
}

/// Runs each rank's calls, in order. Ranks take turns and fall behind, and messages and credits
/// show up late, as `seed` decides. A small `message_bytes` gives small buffers many passes.
///
/// # Safety
///
/// Each call is as [`Interpreter::poll`] requires, except that its Program may deadlock.
/// `message_bytes` is at most [`SlotSize::FOR_CPUS`].
pub unsafe fn simulate(
    calls: &[Vec<SimulatedCall>],
    message_bytes: usize,
    kernels: &dyn HostKernels,
    seed: u64,
) -> Result<(), SimulationError> {
    let mut network = Network::for_calls(calls)?;
    let mut ranks: Vec<_> = calls.iter().map(|_| Rank::default()).collect();
    let (mut rng, mut watch) = (Rng::with_seed(seed), Watch::default());
    // A round in which nothing moves is followed by one with no delays, to tell delay from deadlock.
    let mut punctual = false;
    loop {
        let mut busy: Vec<_> =
            (0..ranks.len()).filter(|&rank| ranks[rank].call < calls[rank].len()).collect();
        if busy.is_empty() {
            return Ok(());
        }
        rng.shuffle(&mut busy);
        let before = watch.progress();
        for &rank in &busy {
            let state = &mut ranks[rank];
            if !punctual && state.sits_out(&mut rng) {
                continue;
            }
            let call = &calls[rank][state.call];
            if !std::mem::replace(&mut state.started, true) {
                let mut numbers = 0..;
                state.loaded =
                    HostProgram::new(call.program.clone(), |_| numbers.next().unwrap_or(0));
                state.loaded.geometry.input.clone_from(&call.input);
                state.loaded.geometry.output.clone_from(&call.output);
                let evens_out = seed.is_multiple_of(2) && !call.arguments.private_sizes;
                state.interpreter.start(&mut state.loaded, message_bytes, evens_out);
            }
            let late = |_: &LinkId| !punctual && rng.u8(..4) == 0;
            let late = call.program.links.iter().map(late).collect();
            let mut links =
                View { network: &mut network, rank: rank as u32, program: &call.program, late };
            // SAFETY: the caller's promise.
            match unsafe {
                state.interpreter.poll(
                    &mut state.loaded,
                    &call.arguments,
                    kernels,
                    &mut links,
                    &mut watch,
                )
            } {
                Ok(Status::Done) => {
                    (state.call, state.started) = (state.call + 1, false);
                    watch.note_progress();
                }
                Ok(Status::Working | Status::Blocked(..)) => {}
                Err(fault) => {
                    return Err(SimulationError::Fault {
                        rank,
                        call: state.call,
                        fault: fault.into(),
                        seed,
                    });
                }
            }
        }
        let stuck = watch.progress() == before;
        if stuck && punctual {
            busy.sort_unstable();
            return Err(SimulationError::Deadlock { ranks: busy, seed });
        }
        punctual = stuck;
    }
}

#[derive(Default)]
struct Rank {
    interpreter: Interpreter,
    loaded: HostProgram,
    call: usize,
    started: bool,
    delay: u32,
}

impl Rank {
    fn sits_out(&mut self, rng: &mut Rng) -> bool {
        self.delay = match self.delay {
            0 if rng.u8(..16) == 0 => rng.u32(1..=LONGEST_DELAY),
            delay => delay.saturating_sub(1),
        };
        self.delay > 0
    }
}

/// A ring for each writer and link.
struct Network(HashMap<(u32, LinkId), (Sender, Receiver)>);

impl Network {
    fn for_calls(calls: &[Vec<SimulatedCall>]) -> std::io::Result<Self> {
        let mut rings = HashMap::new();
        for (rank, calls) in (0..).zip(calls) {
            for &link in calls.iter().flat_map(|call| &call.program.links) {
                if let std::collections::hash_map::Entry::Vacant(entry) = rings.entry((rank, link))
                {
                    entry.insert(local_link(SlotSize::FOR_CPUS, true)?);
                }
            }
        }
        Ok(Self(rings))
    }
}

/// The network as one rank sees it for one turn.
struct View<'a> {
    network: &'a mut Network,
    rank: u32,
    program: &'a Program,
    /// Links on which nothing seems to have happened.
    late: Vec<bool>,
}

impl View<'_> {
    fn ring(&mut self, link: u32, key: (u32, LinkId)) -> Option<&mut (Sender, Receiver)> {
        self.network.0.get_mut(&key).filter(|_| !self.late[link as usize])
    }
}

impl Links for View<'_> {
    fn peer(&self, link: u32) -> u32 {
        self.program.links[link as usize].peer
    }

    fn sender(&mut self, link: u32) -> Result<Option<&mut Sender>, LinkError> {
        let id = self.program.links[link as usize];
        Ok(self.ring(link, (self.rank, id)).map(|ends| &mut ends.0))
    }

    fn receiver(&mut self, link: u32) -> Result<Option<&mut Receiver>, LinkError> {
        let id = self.program.links[link as usize];
        Ok(self.ring(link, (id.peer, LinkId { peer: self.rank, ..id })).map(|ends| &mut ends.1))
    }
}
