//! Follows the threads of one block: their costs, and the loads that they have in flight.

use std::array::from_fn;
use std::collections::HashMap;

use super::{Costs, Launch, Path, Version};
use crate::memory::Place;
use crate::threads::{LANES, Lanes};

/// A block is stuck once it has repeated a poll this often with nothing changing anywhere.
const VAIN_POLLS: u32 = 8;

/// Whether it is wide, and its row.
pub type Register = (bool, usize);

/// How an instruction depends on loads.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// It fills its results later.
    Load,
    /// The assembler would do without it, so it does not wait for its source.
    Move,
    /// It waits for all of its registers.
    Other,
}

/// The registers that an instruction names.
pub struct Usage {
    /// What it does with them.
    pub role: Role,
    /// Results come first.
    pub registers: Box<[Register]>,
    /// How many, from the first on, a load or a move writes.
    pub results: usize,
}

/// A set of threads.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Mask([u64; LANES / 64]);

impl Mask {
    fn of(lanes: &Lanes) -> Self {
        let from = |lane: usize, word: usize| {
            u64::MAX.unbounded_shl(lane.saturating_sub(64 * word) as u32)
        };
        Self(from_fn(|word| from(lanes.start, word) & !from(lanes.end, word)))
    }

    fn with(self, other: Self, rule: impl Fn(u64, u64) -> u64) -> Self {
        Self(from_fn(|word| rule(self.0[word], other.0[word])))
    }

    fn has(&self, lane: usize) -> bool {
        self.0[lane / 64] >> (lane % 64) & 1 == 1
    }
}

#[derive(Clone, Default)]
struct Thread {
    costs: Costs,
    /// What it will have once its loads are back.
    arriving: Costs,
    bytes_in_flight: u32,
    /// The far words that it has polled since it last signalled, each with what the first poll cost.
    polls: Vec<(u128, Costs)>,
}

impl Thread {
    fn after_trip(&self, place: Place) -> Costs {
        match place {
            Place::Device => self.costs,
            Place::Peer(_) => Costs { hops: self.costs.hops + 2, ..self.costs },
            Place::Host => Costs { host_reads: self.costs.host_reads + 1, ..self.costs },
        }
    }

    fn after_poll(&mut self, place: Place, word: u128) -> Costs {
        let first = self.polls.iter().find(|poll| poll.0 == word).map(|poll| poll.1);
        let costs = first.unwrap_or(self.after_trip(place));
        if first.is_none() && place != Place::Device {
            self.polls.push((word, costs));
        }
        costs
    }
}

/// One measured block.
pub struct Meter {
    launch: Launch,
    threads: Vec<Thread>,
    /// The registers that loads have yet to fill, and for which threads.
    awaited: Vec<(Register, Mask)>,
    /// Those that the running instruction writes.
    results: Vec<Register>,
    has_signalled_since_barrier: bool,
    /// How often each line has polled each word, since the path had seen so many changes.
    vain_polls: HashMap<(u32, u128), u32>,
    changes: u64,
    is_stuck: bool,
}

impl Meter {
    pub fn new(path: &mut Path, launch: Launch) -> Self {
        path.blocks += 1;
        path.change();
        Self {
            launch,
            threads: vec![Thread::default(); LANES],
            awaited: Vec::new(),
            results: Vec::new(),
            has_signalled_since_barrier: false,
            vain_polls: HashMap::new(),
            changes: path.changes,
            is_stuck: false,
        }
    }

    pub fn end(mut self, path: &mut Path) {
        self.barrier(path);
        path.most.join(self.threads[0].costs);
        path.blocks -= 1;
        path.change();
    }

    /// Comes before each instruction, which may have to wait for loads.
    pub fn prepare(&mut self, path: &mut Path, usage: &Usage, lanes: &Lanes) {
        let (results, sources) = usage.registers.split_at(usage.results);
        let needed = if usage.role == Role::Other { &usage.registers[..] } else { sources };
        let masks = self.awaited.iter().filter(|it| needed.contains(&it.0)).map(|it| it.1);
        let waiting = masks.reduce(|all, mask| all.with(mask, |a, b| a | b));
        let waiting = waiting.map(|mask| mask.with(Mask::of(lanes), |a, b| a & b));
        if usage.role != Role::Other {
            results.clone_into(&mut self.results);
        }
        match waiting.filter(|mask| *mask != Mask::default()) {
            Some(mask) if usage.role == Role::Move => self.await_results(mask),
            Some(mask) => self.settle(path, mask),
            None => {}
        }
    }

    fn await_results(&mut self, mask: Mask) {
        for &register in &self.results {
            match self.awaited.iter_mut().find(|it| it.0 == register) {
                Some((_, known)) => *known = known.with(mask, |a, b| a | b),
                None => self.awaited.push((register, mask)),
            }
        }
    }

    /// Lets these threads wait for all their loads.
    fn settle(&mut self, path: &mut Path, mask: Mask) {
        let mut batches: Vec<(u32, u64)> = Vec::new();
        for (_, thread) in self.threads.iter_mut().enumerate().filter(|it| mask.has(it.0)) {
            thread.costs.join(thread.arriving);
            match (std::mem::take(&mut thread.bytes_in_flight), batches.last_mut()) {
                (0, _) => {}
                (size, Some((last, bytes))) if size == *last => *bytes += u64::from(size),
                (size, _) => batches.push((size, size.into())),
            }
        }
        for (size, bytes) in batches {
            *path.batches.entry(size).or_default() += bytes;
        }
        self.awaited.retain_mut(|(_, awaited)| {
            *awaited = awaited.with(mask, |a, b| a & !b);
            *awaited != Mask::default()
        });
    }

    /// For an instruction set in which threads wait for their loads explicitly.
    pub fn wait(&mut self, path: &mut Path, lanes: Lanes) {
        self.settle(path, Mask::of(&lanes));
    }

    pub fn barrier(&mut self, path: &mut Path) {
        if !self.awaited.is_empty() {
            self.settle(path, Mask::of(&(0..LANES)));
        }
        let mut most = Costs::default();
        self.threads.iter().for_each(|thread| most.join(thread.costs));
        self.threads.iter_mut().for_each(|thread| thread.costs = most);
        if std::mem::take(&mut self.has_signalled_since_barrier) {
            self.threads.iter_mut().for_each(|thread| thread.polls.clear());
        }
    }

    pub fn fence_system(&mut self, path: &mut Path, lanes: Lanes) {
        self.wait(path, lanes.clone());
        self.threads[lanes].iter_mut().for_each(|thread| thread.costs.system_fences += 1);
    }

    /// A plain load of global memory, of `bytes` for each thread.
    pub fn read(&mut self, lanes: Lanes, place: Place, bytes: u32) {
        self.await_results(Mask::of(&lanes));
        for thread in &mut self.threads[lanes] {
            thread.arriving.join(thread.after_trip(place));
            thread.bytes_in_flight += bytes;
        }
    }

    /// One thread's strong load of the word that holds `value`, which becomes what the thread finds.
    /// An atomic update, unlike a load, finds the latest.
    pub fn load(
        &mut self,
        path: &mut Path,
        lane: usize,
        (word, place): (u128, Place),
        value: &mut [u8],
        is_update: bool,
    ) {
        self.await_results(Mask::of(&(lane..lane + 1)));
        let thread = &mut self.threads[lane];
        let trip = thread.after_poll(place, word);
        let hops = if is_update { u32::MAX } else { trip.hops.max(thread.costs.hops) };
        thread.arriving.join(trip);
        for (bytes, cell) in value.chunks_exact_mut(4).zip((word..).step_by(4)) {
            let (found, costs) = path.observe(cell, cell_value(bytes), self.launch, hops);
            bytes.copy_from_slice(&found.to_le_bytes());
            thread.arriving.join(costs);
        }
        if is_update {
            self.settle(path, Mask::of(&(lane..lane + 1)));
        }
    }

    /// Comes after the strong loads of some neighbouring threads, the first of which was of `word`.
    pub fn note_poll(&mut self, path: &mut Path, line: u32, word: u128) {
        if std::mem::replace(&mut self.changes, path.changes) != path.changes {
            self.vain_polls.clear();
            self.is_stuck = false;
        }
        let polls = self.vain_polls.entry((line, word)).or_default();
        *polls = polls.saturating_add(1);
        if *polls >= VAIN_POLLS {
            path.stuck_blocks += usize::from(!std::mem::replace(&mut self.is_stuck, true));
            path.deliver_if_all_are_stuck();
        }
    }

    /// One thread's strong store. Only these show progress, since a wait may repeat plain ones.
    pub fn store(&mut self, path: &mut Path, lane: usize, word: u128, old: &[u8], new: &[u8]) {
        if old == new {
            return;
        }
        self.threads[lane].polls.clear();
        self.has_signalled_since_barrier = true;
        path.change();
        let (costs, by) = (self.threads[lane].costs, self.launch);
        for ((old, new), cell) in old.chunks(4).zip(new.chunks(4)).zip((word..).step_by(4)) {
            path.store(cell, Version { old: cell_value(old), new: cell_value(new), costs, by });
        }
    }
}

fn cell_value(bytes: &[u8]) -> u32 {
    u32::from_le_bytes(from_fn(|nth| bytes[nth]))
}
