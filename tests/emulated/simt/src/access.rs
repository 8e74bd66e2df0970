//! Plain accesses to global memory, and the checks on every access.

use fastrand::Rng;

use crate::fault::Fault;
use crate::memory::{Bus, Memory, Place};
use crate::path::{Meter, Path, Usage};
use crate::races::{Access, Actor, Kind, Race, Races, Scope};
use crate::threads::Lanes;

/// Neighbouring threads' accesses to neighbouring units, or to one. They have yet to be checked.
#[derive(Clone)]
pub struct Request {
    /// The threads.
    pub lanes: Lanes,
    /// The first one's.
    pub address: u64,
    /// The size of a unit, which is a power of two.
    pub bytes: u64,
    /// Or else they read.
    pub write: bool,
    /// Whether all have the same unit.
    pub is_uniform: bool,
}

/// The part of a [`Request`] that has been granted, from its first thread on.
pub struct Units {
    /// The threads.
    pub lanes: Lanes,
    /// The first one's unit.
    pub first: *mut u8,
    /// Whether all have that one. It is never so for a write by several threads.
    pub is_uniform: bool,
}

/// An access that is not allowed.
pub struct Refusal {
    /// The thread that made it.
    pub lane: usize,
    address: u64,
    bytes: u64,
    write: bool,
    cause: Cause,
}

enum Cause {
    OutOfBounds,
    Misaligned,
    Race(Race),
}

impl Refusal {
    /// `place` describes the thread and its instruction, and `locate` another by its [`Port::line`].
    #[cold]
    pub fn fault(self, place: &str, locate: impl Fn(u32) -> String) -> Fault {
        let verb = if self.write { "write" } else { "read" };
        let access = format!("{place}: a {verb} of {} bytes at {:#x}", self.bytes, self.address);
        match self.cause {
            Cause::OutOfBounds => Fault::OutOfBounds(access),
            Cause::Misaligned => Fault::Misaligned(access),
            Cause::Race(Race { earlier, line, is_within_block, .. }) => {
                let earlier = if earlier == Kind::Read { "read" } else { "write" };
                let (whose, lack) = match is_within_block {
                    true => ("thread", "barrier"),
                    false => ("block", "release and acquire"),
                };
                let there = locate(line);
                Fault::Race(format!(
                    "{access} follows another {whose}'s {earlier} {there} with no {lack}"
                ))
            }
        }
    }
}

impl Request {
    /// Refuses it unless its address is a multiple of `alignment`.
    #[inline(always)]
    pub fn aligned(self, alignment: u64) -> Result<Self, Refusal> {
        match self.address & (alignment - 1) {
            0 => Ok(self),
            _ => Err(Refusal { cause: Cause::Misaligned, ..self.out_of_bounds() }),
        }
    }

    /// Its refusal for that cause.
    pub fn out_of_bounds(&self) -> Refusal {
        let &Self { address, bytes, write, .. } = self;
        Refusal { lane: self.lanes.start, address, bytes, write, cause: Cause::OutOfBounds }
    }

    pub(crate) fn raced(&self, race: Race) -> Refusal {
        let units = if self.is_uniform { 0 } else { (race.thread - self.lanes.start) as u64 };
        let address = self.address + units * self.bytes;
        Refusal { lane: race.thread, address, cause: Cause::Race(race), ..self.out_of_bounds() }
    }

    /// As much of it as fits in the `room` bytes at `first`.
    #[inline(always)]
    pub fn within(&self, first: *mut u8, room: usize) -> Result<Units, Refusal> {
        let threads = match room >> self.bytes.ilog2() {
            0 => return Err(self.out_of_bounds()),
            _ if self.is_uniform => self.lanes.len(),
            units => self.lanes.len().min(units),
        };
        let lanes = self.lanes.start..self.lanes.start + threads;
        Ok(Units { lanes, first, is_uniform: self.is_uniform })
    }
}

/// What a scheduled block's accesses are told to.
pub struct Watch<'a> {
    pub races: &'a mut Races,
    pub actor: &'a mut Actor,
    pub random: &'a mut Rng,
    pub meter: Option<(&'a mut Path, &'a mut Meter)>,
}

/// All that a block can reach beyond itself, for one turn.
pub struct Port<'a> {
    pub(crate) memory: &'a dyn Memory,
    pub(crate) bus: &'a mut Bus,
    /// With none, the block runs to its end.
    pub(crate) watch: Option<Watch<'a>>,
    pub(crate) warp: usize,
    /// Where the instruction that is running lies: its line or its address.
    pub line: u32,
}

impl Port<'_> {
    /// The count of cycles.
    pub fn clock(&self) -> u64 {
        self.memory.clock()
    }

    /// Whether its turn may end before it does.
    pub fn is_scheduled(&self) -> bool {
        self.watch.is_some()
    }

    /// Whether its turn ends here, which is so for one call in `calls`.
    pub fn yields(&mut self, calls: u8) -> bool {
        self.watch.as_mut().is_some_and(|watch| watch.random.u8(..calls) == 0)
    }

    /// All threads pass a barrier.
    pub fn barrier(&mut self) {
        if let Some(Watch { actor, meter, .. }) = &mut self.watch {
            actor.barrier();
            meter.iter_mut().for_each(|(path, meter)| meter.barrier(path));
        }
    }

    /// Comes before each instruction, where using a register is what waits for its load.
    #[inline(always)]
    pub fn prepare(&mut self, usage: &Usage, lanes: &Lanes) {
        if let Some(Watch { meter: Some((path, meter)), .. }) = &mut self.watch {
            meter.prepare(path, usage, lanes);
        }
    }

    /// Where an instruction of its own does that instead.
    pub fn await_loads(&mut self, lanes: Lanes) {
        if let Some(Watch { meter: Some((path, meter)), .. }) = &mut self.watch {
            meter.wait(path, lanes);
        }
    }

    /// Checks the bounds of an access to global memory, and counts it.
    #[inline(always)]
    pub(crate) fn grant(
        &mut self,
        request: &mut Request,
        scope: Option<Scope>,
    ) -> Result<(Units, Access, Place), Refusal> {
        let Request { address, bytes, write, .. } = *request;
        // Threads that write the same unit do so one after another.
        if request.is_uniform && write {
            (request.lanes.end, request.is_uniform) = (request.lanes.start + 1, false);
        }
        let region = self.bus.region(self.memory, address, bytes, write);
        let region = region.ok_or_else(|| request.out_of_bounds())?;
        let offset = address - region.start;
        let run = request
            .within(region.host.wrapping_add(offset as usize), (region.len - offset) as usize)?;
        let (units, step) = if run.is_uniform { (1, 0) } else { (run.lanes.len() as u64, bytes) };
        self.bus.count(region.place, bytes * units, write, scope.is_some());
        if !write {
            let load = |lane: usize| (lane, address + (lane - run.lanes.start) as u64 * step);
            self.bus.count_loads(region.place, self.warp, run.lanes.clone().map(load));
        }
        let access = Access {
            start: region.identity + u128::from(offset),
            unit: bytes.into(),
            threads: run.lanes.clone(),
            is_uniform: run.is_uniform,
            scope,
            line: self.line,
        };
        Ok((run, access, region.place))
    }

    /// Grants a plain access to global memory, which the caller then makes.
    pub fn access(&mut self, mut request: Request) -> Result<Units, Refusal> {
        let (units, access, place) = self.grant(&mut request, None)?;
        let write = request.write;
        self.bus.has_written |= write;
        if let Some(Watch { races, actor, meter, .. }) = &mut self.watch {
            let outcome =
                if write { races.write(actor, &access) } else { races.read(actor, &access) };
            outcome.map_err(|race| request.raced(race))?;
            if let (Some((_, meter)), false) = (meter, write) {
                meter.read(units.lanes.clone(), place, request.bytes as u32);
            }
        }
        Ok(units)
    }
}
