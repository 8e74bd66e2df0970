//! Finding two threads' accesses to global memory that nothing ordered, by the rules that PTX's
//! and LLVM's memory models share.
//!
//! Each resident block has a seat, and a vector clock says how far it knows of each seat's accesses.
//! Knowledge passes through a barrier, and through a fence, a strong store, a strong load and a
//! fence. The host is not watched, so it is taken to know all that was released to the system.
//!
//! Neighbouring threads that access neighbouring bytes share one record.

mod actor;
mod clock;
mod event;
mod intervals;

use std::ops::Range;
use std::sync::Arc;

pub use actor::Actor;
use actor::Scoped;
use clock::Clock;
use event::Event;
pub use event::{Access, Kind, Scope};
use intervals::Intervals;

use crate::threads::Lanes;

impl Event {
    fn new(actor: &Actor, access: &Access) -> Self {
        Self { seat: actor.seat, device: actor.device, time: actor.time, access: access.clone() }
    }
}

/// What a strong store left, and what it passes on. With no device, it was the host's.
struct Flag {
    start: u128,
    values: Box<[u8]>,
    device: Option<usize>,
    released: Scoped,
}

fn part<'a>(values: &'a [u8], start: u128, bytes: &Range<u128>) -> &'a [u8] {
    &values[(bytes.start - start) as usize..(bytes.end - start) as usize]
}

/// What has been done to some bytes.
#[derive(Clone, Default)]
struct History {
    write: Option<Event>,
    flag: Option<Arc<Flag>>,
    /// The plain reads since the write, less those that a later one is ordered after.
    reads: Vec<Event>,
    /// The first strong loads that saw it. What follows one follows the write, even with no fence.
    sightings: Vec<Event>,
}

impl History {
    fn check(
        &self,
        actor: &Actor,
        access: &Access,
        kind: Kind,
        bytes: &Range<u128>,
    ) -> Result<(), Race> {
        let check = |event: &Event, earlier| match actor.unordered(event, access, bytes) {
            Some(thread) => {
                let is_within_block = event.seat == actor.seat;
                Err(Race { thread, earlier, line: event.access.line, is_within_block })
            }
            None => Ok(()),
        };
        if let Some(write) = &self.write {
            let are_both_strong = match (write.access.scope, access.scope) {
                (Some(Scope::System), Some(Scope::System)) => true,
                (Some(_), Some(_)) => write.device == actor.device,
                _ => false,
            };
            let follows = |sighting: &Event| {
                let (ours, theirs) = (access.threads_on(bytes), sighting.access.threads_on(bytes));
                let took_part = theirs.start <= ours.start && ours.end <= theirs.end;
                sighting.seat == actor.seat && sighting.access.is_uniform && took_part
                    || check(sighting, Kind::Read).is_ok()
            };
            if !are_both_strong && !self.sightings.iter().any(follows) {
                check(write, Kind::Write)?;
            }
        }
        match kind {
            Kind::Read => Ok(()),
            Kind::Write => self.reads.iter().try_for_each(|read| check(read, Kind::Read)),
        }
    }
}

/// An access that nothing ordered after an earlier one.
pub struct Race {
    pub thread: usize,
    pub earlier: Kind,
    /// That of the earlier access.
    pub line: u32,
    pub is_within_block: bool,
}

/// The accesses of all the kernels that are running.
#[derive(Default)]
pub struct Races {
    /// The device of each seat's block.
    seats: Vec<Option<usize>>,
    host: Clock,
    memory: Intervals<History>,
}

impl Races {
    pub fn residents(&self, device: usize) -> usize {
        self.seats.iter().filter(|&&seat| seat == Some(device)).count()
    }

    /// What a launch knows of is what the host did when it began.
    pub fn seat(&mut self, device: usize) -> Actor {
        let seat = self.seats.iter().position(Option::is_none).unwrap_or(self.seats.len());
        self.seats.resize(self.seats.len().max(seat + 1), None);
        self.seats[seat] = Some(device);
        Actor::new(seat, device, self.host.clone())
    }

    pub fn unseat(&mut self, actor: &Actor) {
        self.seats[actor.seat] = None;
        self.host.raise(actor.seat, actor.time);
        if self.seats.iter().all(Option::is_none) {
            *self = Self::default();
        }
    }

    pub fn fence(&mut self, actor: &mut Actor, lanes: Lanes, scope: Scope) {
        actor.fence(lanes, scope, &mut self.host);
    }

    pub fn read(&mut self, actor: &Actor, access: &Access) -> Result<(), Race> {
        let mut race = None;
        self.memory.update(access.bytes(), |bytes, history| {
            race = race.take().or(history.check(actor, access, Kind::Read, &bytes).err());
            let is_repeated =
                |it: &Event| it.seat == actor.seat && access.has_the_threads_of(&it.access);
            history.reads.retain(|it| !actor.is_past(it) && !is_repeated(it));
            history.reads.push(Event::new(actor, access));
        });
        race.map_or(Ok(()), Err)
    }

    pub fn write(&mut self, actor: &Actor, access: &Access) -> Result<(), Race> {
        self.overwrite(actor, access, None)
    }

    fn overwrite(
        &mut self,
        actor: &Actor,
        access: &Access,
        flag: Option<Arc<Flag>>,
    ) -> Result<(), Race> {
        for (bytes, history) in self.memory.within(access.bytes()) {
            history.check(actor, access, Kind::Write, &bytes)?;
        }
        let write = Some(Event::new(actor, access));
        self.memory.set(access.bytes(), History { write, flag, ..History::default() });
        Ok(())
    }

    /// A strong load, which found `values`.
    pub fn load(&mut self, actor: &mut Actor, access: &Access, values: &[u8]) -> Result<(), Race> {
        self.forget_what_the_host_overwrote(access, values);
        let (mut race, host) = (None, &self.host);
        self.memory.update(access.bytes(), |bytes, history| {
            race = race.take().or(history.check(actor, access, Kind::Read, &bytes).err());
            let is_earlier = |it: &Event| {
                it.seat == actor.seat
                    && (actor.is_past(it) || access.has_the_threads_of(&it.access))
            };
            let is_strong = history.write.as_ref().is_some_and(|it| it.access.scope.is_some());
            if is_strong && !history.sightings.iter().any(is_earlier) {
                history.sightings.push(Event::new(actor, access));
            }
            let flag = history.flag.get_or_insert_with(|| {
                let released = Scoped { near: Clock::default(), far: host.clone() };
                let values = part(values, access.start, &bytes).into();
                Arc::new(Flag { start: bytes.start, values, device: None, released })
            });
            let is_near = flag.device == Some(actor.device);
            actor.each_group(&access.threads_on(&bytes), |_, thread| {
                if is_near {
                    thread.seen.near.join(&flag.released.near);
                }
                if access.scope == Some(Scope::System) {
                    thread.seen.far.join(&flag.released.far);
                }
            });
        });
        race.map_or(Ok(()), Err)
    }

    fn forget_what_the_host_overwrote(&mut self, access: &Access, values: &[u8]) {
        let mut changed: Vec<Range<u128>> = Vec::new();
        for (bytes, history) in self.memory.within(access.bytes()) {
            let Some(flag) = &history.flag else { continue };
            let differs = |it: &Range<u128>| {
                part(&flag.values, flag.start, it) != part(values, access.start, it)
            };
            if !differs(&bytes) {
                continue;
            }
            let word = access.unit.min(8);
            let words = bytes.clone().step_by(word as usize).map(|it| it..bytes.end.min(it + word));
            for word in words.filter(differs) {
                match changed.last_mut() {
                    Some(last) if last.end == word.start => last.end = word.end,
                    _ => changed.push(word),
                }
            }
        }
        changed.into_iter().for_each(|bytes| self.memory.set(bytes, History::default()));
    }

    /// A strong store, which is not uniform. An atomic update `extends` the earlier stores' releases.
    pub fn store(
        &mut self,
        actor: &mut Actor,
        access: &Access,
        values: &[u8],
        extends: bool,
    ) -> Result<(), Race> {
        let mut groups = Vec::new();
        actor
            .each_group(&access.threads, |threads, it| groups.push((threads, it.released.clone())));
        for (threads, mut released) in groups {
            let start = access.start + access.unit * (threads.start - access.threads.start) as u128;
            let group = Access { start, threads, ..access.clone() };
            if access.scope == Some(Scope::Device) {
                released.far = Clock::default();
            }
            if extends {
                let earlier = self.memory.within(group.bytes()).filter_map(|it| it.1.flag.as_ref());
                earlier.for_each(|flag| released.far.join(&flag.released.far));
            }
            let values = part(values, access.start, &group.bytes()).into();
            let flag = Flag { start, values, device: Some(actor.device), released };
            self.overwrite(actor, &group, Some(Arc::new(flag)))?;
        }
        Ok(())
    }
}
