//! What lies along the critical path of some launches, counted as by Lamport's clocks.
//!
//! Each thread carries its [`Costs`], which barriers and observed stores join by maximum. By itself
//! that would depend on luck: a late thread would see a newer counter or credit than it needs, and be
//! charged for it. So links are slow here. A strong load finds the value from before another
//! device's store until every block is stuck, and then the stores with the fewest hops arrive.

mod meter;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::{Duration, Instant};

pub use meter::{Meter, Register, Role, Usage};

/// What had to happen, one after another, before a thread could get to where it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Costs {
    /// Crossings from one device to another.
    pub hops: u32,
    /// Rounds of loads from host memory.
    pub host_reads: u32,
    /// Fences and releases with system scope.
    pub system_fences: u32,
}

impl Costs {
    fn join(&mut self, other: Self) {
        self.hops = self.hops.max(other.hops);
        self.host_reads = self.host_reads.max(other.host_reads);
        self.system_fences = self.system_fences.max(other.system_fences);
    }
}

/// What the blocks that have ended since a [reset](crate::Scheduler::reset_path) did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Measurement {
    /// The most of each that any thread had.
    pub path: Costs,
    /// At least half of the bytes of plain global loads came in batches of this size or more. A
    /// batch is what a thread loads before it uses any of it.
    pub bytes_in_flight: u32,
}

/// A measured launch. Numbers grow with time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Launch {
    number: u64,
    device: usize,
}

/// One strong store's effect on four bytes.
struct Version {
    old: u32,
    new: u32,
    costs: Costs,
    by: Launch,
}

/// The state of one measurement.
pub struct Path {
    /// Launches with lower numbers began before it.
    first_launch: u64,
    next_launch: u64,
    /// For each launch that has ended, the number of the next to begin.
    ends: HashMap<u64, u64>,
    versions: HashMap<u128, Vec<Version>>,
    /// Stores that arrive with up to this many hops can be seen.
    horizon: u32,
    /// The fewest hops of a store that was hidden from a load since the last change.
    hidden: Option<u32>,
    /// How often anything has happened that may end a wait.
    changes: u64,
    blocks: usize,
    stuck_blocks: usize,
    /// The devices that have yet to launch, and for how long after the last launch they are awaited.
    absent: HashSet<usize>,
    patience: Duration,
    last_launch: Instant,
    most: Costs,
    /// The bytes that were loaded in batches of each size.
    batches: BTreeMap<u32, u64>,
}

impl Path {
    pub fn after(earlier: Option<&Self>, devices: usize, patience: Duration) -> Self {
        let first_launch = earlier.map_or(0, |it| it.next_launch);
        Self {
            first_launch,
            next_launch: first_launch,
            ends: HashMap::new(),
            versions: HashMap::new(),
            horizon: 0,
            hidden: None,
            changes: 0,
            blocks: 0,
            stuck_blocks: 0,
            absent: (0..devices).collect(),
            patience,
            last_launch: Instant::now(),
            most: Costs::default(),
            batches: BTreeMap::new(),
        }
    }

    pub fn measurement(&self) -> Measurement {
        let (total, mut covered) = (self.batches.values().sum::<u64>(), 0);
        let median = self.batches.iter().rev().find(|&(_, bytes)| {
            covered += bytes;
            2 * covered >= total
        });
        Measurement { path: self.most, bytes_in_flight: median.map_or(0, |(&size, _)| size) }
    }

    pub fn begin(&mut self, device: usize) -> Launch {
        self.absent.remove(&device);
        self.last_launch = Instant::now();
        self.next_launch += 1;
        Launch { number: self.next_launch - 1, device }
    }

    pub fn measures(&self, launch: Launch) -> bool {
        launch.number >= self.first_launch
    }

    pub fn end(&mut self, launch: Launch) {
        self.ends.insert(launch.number, self.next_launch);
    }

    fn change(&mut self) {
        self.changes += 1;
        (self.stuck_blocks, self.hidden) = (0, None);
    }

    fn deliver_if_all_are_stuck(&mut self) {
        if let Some(hops) = self.hidden.filter(|_| self.stuck_blocks == self.blocks)
            && (self.absent.is_empty() || self.last_launch.elapsed() >= self.patience)
        {
            self.absent.clear();
            self.horizon = hops;
            self.change();
        }
    }

    fn store(&mut self, cell: u128, version: Version) {
        let versions = self.versions.entry(cell).or_default();
        if versions.last().is_some_and(|last| last.new != version.old) {
            versions.clear();
        }
        let arrived = versions.iter().rposition(|it| it.costs.hops < self.horizon);
        versions.drain(..arrived.unwrap_or(0));
        versions.push(version);
    }

    /// What `launch` finds in a cell that holds `value`, by a load that ends after `hops` anyway, and
    /// what it took for that to get there.
    fn observe(&mut self, cell: u128, mut value: u32, launch: Launch, hops: u32) -> (u32, Costs) {
        // Any other value is from a plain write or from the host.
        let versions = self.versions.get(&cell).filter(|it| it[it.len() - 1].new == value);
        for &Version { old, mut costs, by, .. } in versions.into_iter().flatten().rev() {
            let had_ended = self.ends.get(&by.number).is_some_and(|&next| next <= launch.number);
            if by.device == launch.device {
                return (value, if had_ended { Costs::default() } else { costs });
            }
            costs.hops += 1;
            if had_ended || costs.hops <= self.horizon.max(hops) {
                return (value, costs);
            }
            self.hidden = Some(self.hidden.map_or(costs.hops, |it| it.min(costs.hops)));
            value = old;
        }
        (value, Costs::default())
    }
}
