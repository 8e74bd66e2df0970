//! Running the blocks of kernels that wait for each other, in a seeded order.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use fastrand::Rng;

use crate::access::Watch;
use crate::fault::Fault;
use crate::kernel::{Block, Group, Kernel, Pause};
use crate::memory::{Bus, Memory, Traffic};
use crate::path::{Launch, Measurement, Meter, Path};
use crate::races::{Actor, Races};

/// The most turns that a launch's blocks get before other launches do.
const MOST_TURNS: u32 = 16;

/// The devices of one process. Clones refer to the same ones.
#[derive(Clone)]
pub struct Scheduler(Arc<Mutex<State>>);

struct State {
    random: Rng,
    races: Races,
    capacity: usize,
    path: Option<Path>,
}

/// What came of [advancing](Run::advance) a launch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Progress {
    /// Its blocks only waited, for memory to change or for room.
    Idle,
    /// They did more than that.
    Moved,
    /// All have ended.
    Ended(Traffic),
}

/// A launch whose blocks run side by side, as far as there is room for them.
pub struct Run<M> {
    scheduler: Scheduler,
    kernel: Kernel,
    device: usize,
    parameters: Vec<u64>,
    /// What it can reach.
    pub memory: M,
    bus: Bus,
    unstarted: Vec<Group>,
    resident: Vec<Resident>,
    has_begun: bool,
    /// It has one if it began during a measurement.
    launch: Option<Launch>,
}

struct Resident {
    block: Box<dyn Block>,
    actor: Actor,
    meter: Option<Meter>,
}

impl Resident {
    fn leave(self, races: &mut Races, path: Option<&mut Path>) -> Box<dyn Block> {
        races.unseat(&self.actor);
        if let Some((meter, path)) = self.meter.zip(path) {
            meter.end(path);
        }
        self.block
    }
}

/// The measurement that `launch` is part of.
fn measuring(path: &mut Option<Path>, launch: Option<Launch>) -> Option<&mut Path> {
    path.as_mut().filter(|path| launch.is_some_and(|launch| path.measures(launch)))
}

impl Scheduler {
    /// Each device holds `capacity` blocks at once. Others wait until one ends.
    pub fn new(seed: u64, capacity: usize) -> Self {
        let state =
            State { random: Rng::with_seed(seed), races: Races::default(), capacity, path: None };
        Self(Arc::new(Mutex::new(state)))
    }

    /// As [`Kernel::run`], but nothing runs until it is advanced.
    pub fn launch<M: Memory>(
        &self,
        kernel: &Kernel,
        device: usize,
        (grid, block): (u32, u32),
        parameters: Vec<u64>,
        memory: M,
    ) -> Result<Run<M>, Fault> {
        let mut unstarted: Vec<_> = kernel.groups(grid, block, &parameters)?.collect();
        unstarted.reverse();
        Ok(Run {
            scheduler: self.clone(),
            kernel: kernel.clone(),
            device,
            parameters,
            memory,
            bus: Bus::default(),
            unstarted,
            resident: Vec::new(),
            has_begun: false,
            launch: None,
        })
    }

    /// Starts to measure the launches that begin from now on. Their stores reach other devices only
    /// when all are stuck, and at first only once `devices` have launched or `patience` has passed.
    pub fn reset_path(&self, devices: usize, patience: Duration) {
        let path = &mut self.lock().path;
        *path = Some(Path::after(path.as_ref(), devices, patience));
    }

    /// With no reset, nothing has been measured.
    pub fn measurement(&self) -> Option<Measurement> {
        self.lock().path.as_ref().map(Path::measurement)
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<M: Memory> Run<M> {
    /// Gives its blocks a few turns. A turn may end at any strong load, and does at a sleep.
    pub fn advance(&mut self) -> Result<Progress, Fault> {
        let State { random, races, capacity, path } = &mut *self.scheduler.lock();
        if !std::mem::replace(&mut self.has_begun, true) {
            self.launch = path.as_mut().map(|path| path.begin(self.device));
        }
        let mut path = measuring(path, self.launch);
        while races.residents(self.device) < *capacity
            && let Some(group) = self.unstarted.pop()
        {
            let (block, actor) = (self.kernel.block(group), races.seat(self.device));
            let meter =
                path.as_mut().zip(self.launch).map(|(path, launch)| Meter::new(path, launch));
            self.resident.push(Resident { block, actor, meter });
        }
        let mut awake = self.resident.len();
        for _ in 0..random.u32(1..=MOST_TURNS) {
            if awake == 0 {
                break;
            }
            let chosen = random.usize(..awake);
            let Resident { block, actor, meter } = &mut self.resident[chosen];
            let watch =
                Watch { races, actor, random, meter: path.as_deref_mut().zip(meter.as_mut()) };
            let port = self.kernel.port(&self.memory, &mut self.bus, Some(watch));
            match block.resume(&self.parameters, port)? {
                Some(Pause::Yield) => continue,
                Some(Pause::Sleep) => self.resident.swap(chosen, awake - 1),
                None => {
                    self.resident.remove(chosen).leave(races, path.as_deref_mut()).retire();
                    self.bus.has_written = true;
                }
            }
            awake -= 1;
        }
        Ok(match std::mem::take(&mut self.bus.has_written) {
            _ if self.resident.is_empty() && self.unstarted.is_empty() => {
                path.into_iter().zip(self.launch).for_each(|(path, launch)| path.end(launch));
                Progress::Ended(self.bus.traffic.clone())
            }
            true => Progress::Moved,
            false => Progress::Idle,
        })
    }
}

impl<M> Drop for Run<M> {
    fn drop(&mut self) {
        let State { races, path, .. } = &mut *self.scheduler.lock();
        for resident in self.resident.drain(..) {
            resident.leave(races, measuring(path, self.launch));
        }
    }
}
