//! What happens in one run.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::step::{Mode, ScenarioStep};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    Startup,
    Transfer,
    /// While the ranks split.
    Split,
    /// In a transfer on one of the two communicators that a split made.
    Subgroup,
    /// In a transfer, after which the survivors shrink.
    Shrink,
    /// In a job of 2x2x2 ranks, of which each takes turns on three communicators of two.
    Nested(Afterwards),
    /// The network between two hosts breaks, after which both sides shrink.
    Cut(Cut),
    /// After the victim's last call.
    Teardown,
}

/// What a rank does once it has had an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Afterwards {
    Stay,
    Exit,
    /// By `_exit`.
    Quit,
    /// It shrinks the first communicator.
    Shrink,
}

/// What becomes of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cut {
    Drop,
    Reset,
    /// By ICMP.
    Reject,
}

/// A healthy rank is stopped for less than the timeout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pause {
    pub rank: usize,
    /// From the first strike.
    pub after: Duration,
    pub length: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fault {
    Kill,
    Exit,
    /// It destroys its communicator, and lives on.
    Destroy,
    Abort,
    Stop,
    /// It lives, but never joins or never makes the call.
    Absent,
    Call(Lie),
    Setting(Setting),
    /// Harmless: it keeps one call of the others going for longer than the timeout.
    Slow,
    /// Harmless: it destroys its end and exits, before its last message has been received.
    LastSend,
    /// Harmless: the same, but it destroys nothing and ends by `_exit`.
    LastSendAndQuit,
    /// It only says when the network is to break.
    Cut,
}

/// How the victim's call differs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Lie {
    Operation,
    Count,
    Type,
    Operator,
    Root,
    Algorithm,
    Parts,
    /// Its root is such that every rank only waits.
    AllWait,
    /// Its root is such that every rank only sends.
    AllSend,
    /// One part of an uneven all-to-all, which only one peer knows about.
    PairPart,
    MessageCount,
    /// It receives from a peer that receives from it.
    BothReceive,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Setting {
    Deterministic,
    Algorithm,
    Slice,
    Transport,
    Size,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Wire {
    Shm,
    Tcp,
    Ofi,
    /// The even ranks and the odd ones count as two hosts.
    Both,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum BootstrapKind {
    File,
    Address,
    Id { maker: usize },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Strike {
    pub victim: usize,
    pub fault: Fault,
    /// How long a kill, exit, abort or stop comes after its point, while the victim goes on.
    pub delay: Duration,
}

/// Strikes number the ranks as the first communicator does, and steps as the arena does.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scenario {
    pub seed: u64,
    pub backends: Vec<String>,
    pub wire: Wire,
    pub bootstrap: BootstrapKind,
    pub timeout: Duration,
    pub phase: Phase,
    pub strike: Strike,
    /// One that comes while the survivors shrink.
    pub second: Option<Strike>,
    /// The ranks of the communicator that the steps run on, in its order.
    pub arena: Vec<usize>,
    pub steps: Vec<ScenarioStep>,
    /// The step at which a transfer is struck.
    pub at: usize,
    /// What a misleading victim does in place of that step.
    pub lie: Option<ScenarioStep>,
    /// The rank that a misleading victim disagrees with, where there is no majority.
    pub partner: Option<usize>,
    /// The others make no further call, and must learn of the fault from `status`.
    pub idle: bool,
    pub pauses: Vec<Pause>,
    /// The ranks of the second host, where there is a network to cut.
    pub far: Vec<usize>,
    /// Whether the machine is kept busy with other work.
    pub is_loaded: bool,
}

impl Fault {
    /// Whether the victim still says how its run ended.
    pub fn victim_reports(self) -> bool {
        matches!(self, Self::Abort | Self::Call(_) | Self::Setting(_) | Self::Slow | Self::Cut)
    }
}

impl Scenario {
    pub fn size(&self) -> usize {
        self.backends.len()
    }

    pub fn strikes(&self) -> impl Iterator<Item = Strike> {
        [self.strike].into_iter().chain(self.second)
    }

    /// Whether `rank` must say how its run ended, and then exit cleanly.
    pub fn reports(&self, rank: usize) -> bool {
        self.strikes().all(|strike| strike.victim != rank || strike.fault.victim_reports())
    }

    /// The ranks that are on the same side of the cut as `rank`, and whether they are to go on.
    pub fn side_of(&self, rank: usize) -> (Vec<usize>, bool) {
        let is_near = |other: &usize| self.far.contains(other) == self.far.contains(&rank);
        let side: Vec<_> = (0..self.size()).filter(is_near).collect();
        let wins = 2 * side.len() + usize::from(side.contains(&0)) > self.size();
        (side, wins)
    }

    pub fn devices(&self) -> &str {
        let first = &self.backends[0];
        if self.backends.iter().all(|backend| backend == first) { first } else { "mixed" }
    }
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { seed, phase, wire, bootstrap, timeout, arena, at, .. } = self;
        let backends = match self.is_loaded {
            true => format!("{} ranks under load", self.size()),
            false => self.backends.join(","),
        };
        write!(
            f,
            "seed {seed}: {phase:?} on {backends}, {wire:?}, {bootstrap:?}, timeout {timeout:?}"
        )?;
        for Strike { victim, fault, delay } in self.strikes() {
            write!(f, "\n  victim {victim}: {fault:?} after {delay:?}")?;
        }
        for Pause { rank, after, length } in &self.pauses {
            write!(f, "\n  {rank} is paused after {after:?} for {length:?}")?;
        }
        if !self.far.is_empty() {
            write!(f, "\n  with {:?} on the second host", self.far)?;
        }
        let is_replayed = |step: &ScenarioStep| step.mode == Mode::Replayed;
        if self.backends.iter().any(|it| emulated_graph::BACKENDS.contains(&it.as_str()))
            && self.steps[*at..].iter().any(is_replayed)
        {
            write!(f, "\n  with graphs")?;
        }
        if *phase == Phase::Subgroup {
            write!(f, "\n  among {arena:?}")?;
        }
        if matches!(phase, Phase::Transfer | Phase::Subgroup | Phase::Shrink) {
            let idle = if self.idle { ", idle" } else { "" };
            write!(f, "\n  at step {at}{idle}: {:?}", self.steps[*at])?;
        }
        self.lie.map_or(Ok(()), |lie| write!(f, "\n  the victim's: {lie:?}"))
    }
}
