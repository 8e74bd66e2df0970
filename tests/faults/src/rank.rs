//! One rank's part in a scenario.

use std::io::stdin;
use std::sync::Arc;
use std::thread::{self, JoinHandle, sleep};
use std::time::Duration;

use anyccl::{Algorithm, Communicator, Config, Device, Rendezvous, Result, Runner, Stream};
use anyccl::{Transport, UniqueId};
use fastrand::Rng;
use rustix::process::{Signal, getpid, kill_process, set_parent_process_death_signal};

use crate::calls::make;
use crate::event::{Event, Failure, Orders, Stage, emit};
use crate::scenario::{Fault, Phase, Scenario, Setting, Strike, Venue, Wire};
use crate::step::{SLICE, Step};

/// Long enough for the victim to have gone, as a rule. No verdict depends on it.
const HEAD_START: Duration = Duration::from_millis(50);

pub fn main() {
    // A stopped rank would not see its input end.
    set_parent_process_death_signal(Some(Signal::KILL)).expect("the signal is valid");
    let Orders { scenario, rank, url } =
        serde_json::from_str(&read_line()).expect("the supervisor sends orders");
    let mut this =
        Rank { scenario: &scenario, rank, stage: Stage::Joining, held: vec![], fuse: None };
    if let Err(error) = this.play(&url) {
        this.report(&error);
    }
    this.await_strike();
    emit(Event::Ended);
    // To leave before all have been heard would be a second fault.
    stdin().lines().for_each(drop);
}

struct Rank<'a> {
    scenario: &'a Scenario,
    rank: usize,
    stage: Stage,
    /// Its communicators. The last is the one in use.
    held: Vec<Arc<Communicator>>,
    /// The thread that is about to strike this rank.
    fuse: Option<JoinHandle<()>>,
}

impl Rank<'_> {
    fn play(&mut self, url: &str) -> Result<()> {
        let Scenario { phase, strike, steps, arena, seed, .. } = self.scenario;
        self.join(url)?;
        self.stage = Stage::Working;
        let stream = &Stream::new(self.comm().device())?;
        if *phase == Phase::Subgroup {
            let place = arena.iter().position(|&rank| rank == self.rank);
            self.split(place.is_some().into(), place.unwrap_or(0))?;
            wait_for_all(Vec::new());
            if place.is_none() {
                sleep(HEAD_START);
                return self.close(stream);
            }
        }
        match phase {
            Phase::Transfer if strike.fault == Fault::Slow => self.crawl(stream),
            Phase::Transfer | Phase::Subgroup => self.transfer(stream),
            Phase::Shrink => {
                let Err(error) = self.transfer(stream) else { return Ok(()) };
                self.report(&error);
                self.recover(stream);
                Ok(())
            }
            Phase::Startup => self.work(stream, steps).and_then(|()| self.close(stream)),
            Phase::Split => {
                self.work(stream, steps)?;
                self.arm(*strike);
                let mut rng = Rng::with_seed(seed + self.rank as u64);
                let child = self.comm().split(Some(rng.u32(..2)), rng.i32(..))?;
                self.held.splice(..0, child.map(Arc::new));
                self.await_strike();
                self.close(stream)
            }
            Phase::Teardown => {
                let (most, last) = steps.split_at(steps.len() - 1);
                self.work(stream, most)?;
                if strike.fault == Fault::LastSend && self.rank != strike.victim {
                    sleep(HEAD_START);
                }
                self.work(stream, last)?;
                self.arm(*strike);
                self.held.clear();
                self.await_strike();
                Ok(())
            }
        }
    }

    fn config(&self) -> Config {
        let Scenario { backends, wire, timeout, strike, seed, .. } = self.scenario;
        let (rank, size) = (self.rank, backends.len());
        let config = (Config::new().rank(rank, size).backend(&backends[rank]).interfaces("lo"))
            .secret(seed.to_le_bytes())
            .slice_bytes(SLICE * size_of::<i32>())
            .runner(if seed % 3 == 0 { Runner::Auto } else { Runner::Kernel })
            .single_copy(seed % 4 != 0)
            .timeout(*timeout);
        let config = match wire {
            Wire::Shm => config.transport(Transport::Shm),
            Wire::Tcp => config.transport(Transport::Tcp),
            Wire::Ofi => config.transport(Transport::Ofi),
            Wire::Both => config.host_id(["even", "odd"][rank % 2]),
        };
        match strike.fault {
            Fault::Setting(setting) if strike.victim == rank => match setting {
                Setting::Deterministic => config.deterministic(true),
                Setting::Algorithm => config.algorithm(Algorithm::Ring),
                Setting::Slice => config.slice_bytes(2 * SLICE * size_of::<i32>()),
                Setting::Transport if *wire == Wire::Tcp => config.transport(Transport::Shm),
                Setting::Transport => config.transport(Transport::Tcp),
                Setting::Size => config.rank(rank, size + 1),
            },
            _ => config,
        }
    }

    fn join(&mut self, url: &str) -> Result<()> {
        let Scenario { phase, strike, venue, wire, seed, .. } = *self.scenario;
        let config = self.config();
        // A process, its driver and libfabric may take longer to start than a short timeout allows.
        let _driver = Device::open(&config)?;
        if wire == Wire::Ofi {
            Config::new().backend("host").transport(Transport::Ofi).connect_all(1)?;
        }
        wait_for_all(Vec::new());
        let rendezvous: Rendezvous = match venue {
            Venue::Id { maker } => {
                let made = (maker == self.rank).then(|| config.unique_id()).transpose()?;
                let bytes = wait_for_all(made.map_or(Vec::new(), |id| id.to_bytes().into()));
                UniqueId::from_bytes(&bytes)?.into()
            }
            Venue::File | Venue::Address => url.parse()?,
        };
        if phase == Phase::Startup {
            sleep(Duration::from_micros(Rng::with_seed(seed + self.rank as u64).u64(..4000)));
            self.arm(strike);
        }
        self.held.push(Arc::new(config.rendezvous(rendezvous).connect()?));
        self.await_strike();
        Ok(())
    }

    fn comm(&self) -> &Communicator {
        self.held.last().expect("the rank has joined")
    }

    fn report(&self, error: &anyccl::Error) {
        let guilty = self.held.last().map(|comm| comm.guilty_ranks());
        emit(Event::Failed(Failure::new(error, self.stage, guilty)));
    }

    fn split(&mut self, color: u32, key: usize) -> Result<()> {
        let child = self.comm().split(Some(color), key as i32)?;
        self.held.extend(child.map(Arc::new));
        Ok(())
    }

    fn work(&self, stream: &Stream, steps: &[Step]) -> Result<()> {
        steps.iter().try_for_each(|&step| make(self.comm(), stream, &[step]))
    }

    /// A call that no rank can finish without all the others.
    fn close(&self, stream: &Stream) -> Result<()> {
        self.work(stream, &[Step::all_reduce(16, self.scenario.seed as u32)])
    }

    fn transfer(&mut self, stream: &Stream) -> Result<()> {
        let Scenario { strike, steps, at, lie, idle, .. } = self.scenario;
        self.work(stream, &steps[..*at])?;
        if *idle {
            wait_for_all(Vec::new());
        }
        self.arm(*strike);
        let mut rest = steps[*at..].to_vec();
        rest[0] = lie.filter(|_| self.rank == strike.victim).unwrap_or(rest[0]);
        if *idle {
            self.work(stream, &rest[..usize::from(lie.is_some())])?;
            loop {
                self.comm().status()?;
                sleep(Duration::from_millis(1));
            }
        }
        self.work(stream, &rest)?;
        self.await_strike();
        self.close(stream)
    }

    fn crawl(&mut self, stream: &Stream) -> Result<()> {
        let Scenario { strike, steps, timeout, .. } = self.scenario;
        self.arm(*strike);
        if self.rank != strike.victim {
            return make(self.comm(), stream, steps);
        }
        steps.iter().try_for_each(|&step| {
            sleep(*timeout / 4);
            make(self.comm(), stream, &[step])
        })
    }

    /// Shrinks until a communicator works, as an application would.
    fn recover(&mut self, stream: &Stream) {
        if let Some(second) = self.scenario.second {
            self.arm(second);
        }
        let mut silent = None;
        for _ in self.scenario.strikes() {
            self.stage = Stage::Shrinking;
            // The dead need no mention.
            let listed = self.scenario.seed.is_multiple_of(2)
                || self.scenario.strikes().any(|strike| strike.fault != Fault::Kill);
            let mut exclude = if listed { self.comm().guilty_ranks() } else { Vec::new() };
            exclude.extend(silent);
            match self.comm().shrink(&exclude) {
                Ok(shrunk) => self.held = vec![Arc::new(shrunk)],
                // A rank that lives is left out only on request. The judge sees that it was named.
                Err(error) => {
                    emit(Event::Failed(Failure::new(&error, self.stage, None)));
                    silent = self.scenario.second.map(|second| second.victim);
                    continue;
                }
            }
            emit(Event::Shrunk(self.comm().size()));
            self.stage = Stage::Recovered;
            self.await_strike();

            let mut members = vec![0; self.comm().size()];
            let gathered = self.comm().all_gather((&[self.rank as u32], &mut members));
            match gathered.and_then(|()| self.close(stream)) {
                Ok(()) => {
                    emit(Event::Members(members.into_iter().map(|rank| rank as usize).collect()));
                    break;
                }
                Err(error) => self.report(&error),
            }
        }
    }

    /// Sets off the fault, if this rank is its victim.
    fn arm(&mut self, Strike { victim, fault, delay }: Strike) {
        if victim != self.rank {
            return;
        }
        let comm = self.held.last().filter(|_| fault == Fault::Abort).cloned();
        let strike = move || {
            emit(Event::Struck);
            let signal = |signal| kill_process(getpid(), signal).expect("the process exists");
            match fault {
                Fault::Kill => signal(Signal::KILL),
                Fault::Stop => signal(Signal::STOP),
                Fault::Exit | Fault::LastSend => std::process::exit(0),
                _ => comm.iter().for_each(|comm| comm.abort()),
            }
        };
        if matches!(fault, Fault::Destroy | Fault::LastSend) {
            self.held.clear();
        }
        if matches!(fault, Fault::Kill | Fault::Stop | Fault::Exit | Fault::Abort)
            && !delay.is_zero()
        {
            self.fuse = Some(thread::spawn(move || {
                sleep(delay);
                strike();
            }));
            return;
        }
        strike();
        while !fault.victim_reports() {
            thread::park();
        }
    }

    /// Keeps a victim from outrunning its fault.
    fn await_strike(&mut self) {
        if let Some(fuse) = self.fuse.take() {
            fuse.join().expect("the strike does not panic");
        }
    }
}

fn read_line() -> String {
    stdin().lines().next().and_then(|line| line.ok()).expect("the supervisor is there")
}

fn wait_for_all(bytes: Vec<u8>) -> Vec<u8> {
    emit(Event::Waiting(bytes));
    serde_json::from_str(&read_line()).expect("the supervisor sends bytes")
}
