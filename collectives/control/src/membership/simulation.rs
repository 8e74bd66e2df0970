//! The consensus of many ranks on one thread, with seeded delays, deaths, stops and cuts.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use fastrand::Rng;

use super::consensus::{Consensus, GRACE};
use crate::protocol::shrink::{Body, Entry, Message, Outcome, Reason};

const TIME_LIMIT: u64 = 10 * GRACE;
const SEEDS: u64 = 20_000;

#[derive(Clone, Copy, PartialEq)]
enum State {
    Running,
    Stopped,
    Gone,
}

struct Rank {
    consensus: Consensus<u32>,
    state: State,
    /// Its list, until it calls.
    list: Option<Vec<u32>>,
    /// It calls no sooner than this tick.
    delay: u64,
    has_called: bool,
    /// Whether it drops the parent as soon as its call returns.
    leaves: bool,
    returned: Option<Outcome<u32>>,
}

#[derive(Clone, Copy)]
enum Transition {
    Call(u32),
    Deliver(u32, u32),
    Lose(u32, u32, Reason),
}

struct Simulation {
    rng: Rng,
    ranks: Vec<Rank>,
    /// By sender and receiver.
    queues: BTreeMap<(u32, u32), VecDeque<Message<u32>>>,
    lost: BTreeSet<(u32, u32)>,
    /// At which step a rank dies or stops.
    faults: Vec<(u64, u32, State)>,
    cut: Option<Cut>,
    allows_minority: bool,
    /// The first leader stops once its decision has gone to this rank alone.
    stops_after_telling: Option<u32>,
    ticks: u64,
}

/// From a step on, nothing passes between these ranks and the others.
struct Cut {
    step: u64,
    side: Vec<u32>,
    refuses: bool,
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let size = rng.u32(2..=8);
        Self::of_size(size, rng)
    }

    fn of_size(size: u32, mut rng: Rng) -> Self {
        let rank = |rank| Rank {
            consensus: Consensus::new(rank, size),
            state: State::Running,
            list: Some(Vec::new()),
            delay: 0,
            has_called: false,
            leaves: rng.bool(),
            returned: None,
        };
        let ranks = (0..size).map(rank).collect();
        let (queues, lost, faults) = Default::default();
        Self {
            rng,
            ranks,
            queues,
            lost,
            faults,
            cut: None,
            allows_minority: false,
            stops_after_telling: None,
            ticks: 0,
        }
    }

    fn size(&self) -> u32 {
        self.ranks.len() as u32
    }

    /// The low ranks lead, so they are hit most often.
    fn victim(&mut self) -> u32 {
        self.rng.u32(..self.size()).min(self.rng.u32(..self.size()))
    }

    fn plan(&mut self, faults: u32, state: State) {
        for _ in 0..faults {
            let fault = (self.rng.u64(..10 * u64::from(self.size())), self.victim(), state);
            self.faults.push(fault);
        }
    }

    fn possible_transitions(&self, step: u64) -> Vec<Transition> {
        let is = |rank: u32, state| self.ranks[rank as usize].state == state;
        let will_call = |&number: &u32| {
            let Rank { state, list, delay, .. } = &self.ranks[number as usize];
            *state == State::Running && list.is_some() && *delay <= self.ticks
        };
        let mut transitions: Vec<_> =
            (0..self.size()).filter(will_call).map(Transition::Call).collect();
        for (&(from, to), queue) in &self.queues {
            let parts = |cut: &&Cut| cut.side.contains(&from) != cut.side.contains(&to);
            let cut = self.cut.as_ref().filter(|cut| cut.step <= step).filter(parts);
            if is(to, State::Running) && !queue.is_empty() && cut.is_none() {
                transitions.push(Transition::Deliver(from, to));
            }
            let loss = match cut {
                Some(cut) => cut.refuses.then_some(Reason::Unreachable),
                None => is(to, State::Gone).then_some(Reason::Gone),
            };
            if is(from, State::Running) && !self.lost.contains(&(from, to)) {
                transitions.extend(loss.map(|reason| Transition::Lose(from, to, reason)));
            }
        }
        transitions
    }

    /// What it has not yet written is lost with it.
    fn end(&mut self, rank: u32) {
        self.ranks[rank as usize].state = State::Gone;
        for (_, queue) in self.queues.range_mut((rank, 0)..(rank + 1, 0)) {
            queue.truncate(self.rng.usize(..=queue.len()));
        }
    }

    fn tell(&mut self, number: u32, tell: impl FnOnce(&mut Consensus<u32>)) {
        let rank = &mut self.ranks[number as usize];
        tell(&mut rank.consensus);
        for (to, message) in rank.consensus.take_messages() {
            assert_ne!(to, number);
            if let (0, Body::Decide(_), Some(told)) =
                (number, &message.body, self.stops_after_telling)
            {
                rank.state = State::Stopped;
                if to != told {
                    continue;
                }
            }
            self.queues.entry((number, to)).or_default().push_back((*message).clone());
        }
        if rank.has_called && rank.returned.is_none() {
            rank.returned = rank.consensus.outcome().cloned();
            if rank.returned.is_some() && rank.leaves {
                self.end(number);
            }
        }
    }

    fn tick(&mut self, number: u32) {
        let rank = &self.ranks[number as usize];
        if rank.state == State::Running && rank.consensus.needs_ticks() {
            self.tell(number, Consensus::tick);
        }
    }

    /// Runs until every call of a running rank has returned.
    fn run(&mut self, seed: u64) {
        for step in 0.. {
            for (_, rank, state) in self.faults.clone().into_iter().filter(|it| it.0 == step) {
                match (state, self.ranks[rank as usize].state) {
                    (State::Gone, _) => self.end(rank),
                    (_, State::Gone) => {}
                    _ => self.ranks[rank as usize].state = state,
                }
            }
            let transitions = self.possible_transitions(step);
            let waits = |it: &Rank| {
                let will_return = it.has_called || it.list.is_some();
                it.state == State::Running && will_return && it.returned.is_none()
            };
            match self.rng.choice(transitions) {
                Some(Transition::Call(number)) => {
                    let rank = &mut self.ranks[number as usize];
                    let list = rank.list.take().unwrap();
                    rank.has_called = true;
                    let entry =
                        Entry { info: number, calls: 0, allows_minority: self.allows_minority };
                    self.tell(number, |it| it.enter(Some(entry), &list, TIME_LIMIT));
                }
                Some(Transition::Deliver(from, to)) => {
                    let message = self.queues.get_mut(&(from, to)).unwrap().pop_front().unwrap();
                    self.tell(to, |it| it.receive(from, message));
                }
                Some(Transition::Lose(from, to, reason)) => {
                    self.lost.insert((from, to));
                    self.tell(from, |it| it.lose(to, reason));
                }
                None if self.ranks.iter().any(waits) => {
                    self.ticks += 1;
                    assert!(self.ticks < 10 * TIME_LIMIT, "seed {seed}: a hang");
                    (0..self.size()).for_each(|rank| self.tick(rank));
                }
                None => return,
            }
        }
    }

    /// The ranks that were given a communicator, each with its members.
    fn successes(&self) -> Vec<(u32, Vec<u32>)> {
        let success = |(number, rank): (u32, &Rank)| {
            let outcome = rank.returned.as_ref()?;
            (outcome.has_succeeded() && outcome.members.contains_key(&number))
                .then(|| (number, outcome.members.values().copied().collect()))
        };
        (0..).zip(&self.ranks).filter_map(success).collect()
    }

    /// Every rank but those in `exempt` got the same communicator, which holds all of them.
    fn assert_all_succeed_but(&self, exempt: &[u32], seed: u64) -> Vec<u32> {
        let successes = self.successes();
        let members = successes.first().map_or(Vec::new(), |(_, members)| members.clone());
        assert!(successes.iter().all(|it| it.1 == members), "seed {seed}: {successes:?}");
        for rank in (0..self.size()).filter(|rank| !exempt.contains(rank)) {
            let outcome = &self.ranks[rank as usize].returned;
            assert!(
                successes.iter().any(|it| it.0 == rank),
                "seed {seed}, rank {rank}: {outcome:?}"
            );
        }
        members
    }

    fn victims(&self) -> Vec<u32> {
        self.faults.iter().map(|&(_, rank, _)| rank).collect()
    }
}

#[test]
fn survivors_agree_at_once_whoever_dies_and_whenever() {
    let mut members_that_died = 0;
    for seed in 0..SEEDS {
        let mut sim = Simulation::new(seed);
        sim.plan(seed as u32 % 5, State::Gone);
        sim.run(seed);
        let members = sim.assert_all_succeed_but(&sim.victims(), seed);
        assert_eq!(sim.ticks, 0, "seed {seed}");
        let died = |&&rank: &&u32| sim.ranks[rank as usize].returned.is_none();
        members_that_died += members.iter().filter(died).count();
    }
    assert!(members_that_died > 1000, "few deaths came after a proposal: {members_that_died}");
}

#[test]
fn one_list_is_enough_to_exclude_a_rank_that_is_stopped_or_idle_or_calls() {
    for seed in 0..SEEDS {
        let mut sim = Simulation::new(seed);
        // So many may be stopped that the rest are no majority.
        sim.allows_minority = true;
        let excluded: Vec<_> = (0..1 + seed % 3).map(|_| sim.victim()).collect();
        sim.plan(seed as u32 % 2, State::Gone);
        let exempt = [sim.victims(), excluded.clone()].concat();
        let listers: Vec<_> = (0..sim.size()).filter(|rank| !exempt.contains(rank)).collect();
        for &rank in excluded.iter().filter(|_| !listers.is_empty()) {
            let lister = *sim.rng.choice(&listers).unwrap();
            sim.ranks[lister as usize].list.as_mut().unwrap().push(rank);
            match sim.rng.u8(..3) {
                0 => sim.ranks[rank as usize].state = State::Stopped,
                1 => sim.ranks[rank as usize].list = None,
                _ => {}
            }
        }
        sim.run(seed);
        let members = sim.assert_all_succeed_but(&exempt, seed);
        assert!(listers.is_empty() || !members.iter().any(|it| excluded.contains(it)), "{seed}");
        assert!(sim.ticks < TIME_LIMIT, "seed {seed}: it took the timeout");
    }
}

#[test]
fn a_rank_that_stops_or_never_calls_is_the_only_one_named() {
    for seed in 0..SEEDS / 10 {
        let mut sim = Simulation::new(seed);
        sim.allows_minority = true;
        sim.plan(1 + seed as u32 % 2, State::Stopped);
        let mut guilty = sim.victims();
        if seed % 3 == 0 {
            let idle = sim.victim();
            sim.ranks[idle as usize].list = None;
            guilty.push(idle);
        }
        sim.run(seed);
        let innocent = (0..).zip(&sim.ranks).filter(|(rank, _)| !guilty.contains(rank));
        let outcomes: Vec<_> = innocent.map(|(_, it)| it.returned.clone().unwrap()).collect();
        for outcome in &outcomes {
            assert_eq!(*outcome, outcomes[0], "seed {seed}");
            assert!(outcome.absent.iter().all(|rank| guilty.contains(rank)), "seed {seed}");
            assert_eq!(outcome.members.len() + outcome.absent.len(), sim.ranks.len(), "{seed}");
        }
    }
}

#[test]
fn wild_lists_never_split_the_job() {
    for seed in 0..SEEDS {
        let mut sim = Simulation::new(seed);
        let mut listed = Vec::new();
        for rank in 0..sim.size() {
            let list: Vec<_> =
                (0..sim.size()).filter(|&it| it != rank && sim.rng.u8(..4) == 0).collect();
            listed.extend(&list);
            sim.ranks[rank as usize].list = Some(list);
        }
        sim.run(seed);
        sim.assert_all_succeed_but(&listed, seed);
    }
}

#[test]
fn calls_that_come_just_as_the_timeout_passes_succeed_everywhere_or_nowhere() {
    let mut failures = 0;
    for seed in 0..SEEDS / 10 {
        let mut sim = Simulation::new(seed);
        for _ in 0..2 {
            let late = sim.victim();
            sim.ranks[late as usize].delay = TIME_LIMIT + sim.rng.u64(..2 * GRACE);
        }
        sim.plan(seed as u32 % 3, State::Gone);
        sim.run(seed);
        match sim.successes().is_empty() {
            true => failures += 1,
            false => drop(sim.assert_all_succeed_but(&sim.victims(), seed)),
        }
    }
    assert!((SEEDS / 100..SEEDS / 11).contains(&failures), "one case is rare: {failures}");
}

/// A job whose ranks each list those on the other side of a cut, and that side.
fn cut_simulation(seed: u64, step: u64) -> (Simulation, Vec<u32>) {
    let mut sim = Simulation::new(seed);
    let side: Vec<_> = (0..sim.size()).filter(|_| sim.rng.bool()).collect();
    let refuses = sim.rng.bool();
    for rank in 0..sim.size() {
        let is_far = |other: &u32| side.contains(other) != side.contains(&rank);
        let list = (0..sim.size()).filter(is_far).filter(|_| !refuses).collect();
        sim.ranks[rank as usize].list = Some(list);
    }
    // Unlike a real rank, one of these that has gone on and left would look dead.
    sim.ranks.iter_mut().for_each(|rank| rank.leaves = false);
    sim.cut = Some(Cut { step, side: side.clone(), refuses });
    (sim, side)
}

#[test]
fn only_the_larger_side_of_a_cut_goes_on_and_a_tie_goes_to_the_lowest_rank() {
    for seed in 0..SEEDS / 10 {
        let (mut sim, side) = cut_simulation(seed, 0);
        sim.run(seed);
        let rest: Vec<_> = (0..sim.size()).filter(|rank| !side.contains(rank)).collect();
        let wins = side.len() > rest.len() || (side.len() == rest.len() && side.contains(&0));
        let (winners, losers) = if wins { (side, rest) } else { (rest, side) };
        assert_eq!(sim.assert_all_succeed_but(&losers, seed), winners, "seed {seed}");
        for loser in losers {
            let outcome = sim.ranks[loser as usize].returned.as_ref().unwrap();
            assert_eq!(outcome.unheard, winners, "seed {seed}");
        }
    }
}

#[test]
fn a_cut_or_a_death_in_the_middle_of_a_shrink_never_makes_two_jobs() {
    for seed in 0..SEEDS / 2 {
        let (mut sim, _) = cut_simulation(seed, seed % 60);
        sim.plan(seed as u32 % 3, State::Gone);
        sim.run(seed);
        let mut successes = sim.successes();
        successes.retain(|(rank, _)| sim.ranks[*rank as usize].state != State::Gone);
        assert!(successes.windows(2).all(|it| it[0].1 == it[1].1), "seed {seed}: {successes:?}");
    }
}

#[test]
fn both_sides_go_on_if_their_ranks_allow_it() {
    for seed in 0..SEEDS / 10 {
        let (mut sim, _) = cut_simulation(seed, 0);
        sim.allows_minority = true;
        sim.run(seed);
        assert_eq!(sim.successes().len(), sim.ranks.len(), "seed {seed}");
    }
}

#[test]
fn a_decision_that_reaches_one_member_reaches_all_though_the_leader_stops() {
    for seed in 0..SEEDS / 10 {
        let mut sim = Simulation::new(seed);
        sim.ranks.iter_mut().for_each(|rank| rank.leaves = false);
        sim.stops_after_telling = Some(sim.rng.u32(1..sim.size()));
        sim.run(seed);
        sim.assert_all_succeed_but(&[0], seed);
        assert_eq!(sim.ticks, 0, "seed {seed}");
    }
}

#[test]
fn a_slow_leader_costs_a_few_connections_for_each_rank() {
    const SIZE: u32 = 64;
    for (victim, leader) in [(5, 0), (0, 1)] {
        let mut sim = Simulation::of_size(SIZE, Rng::with_seed(0));
        sim.ranks.iter_mut().for_each(|rank| rank.leaves = false);
        sim.end(victim);
        let followers = || (0..SIZE).filter(|rank| ![victim, leader].contains(rank));
        for rank in followers() {
            let caller = &mut sim.ranks[rank as usize];
            (caller.list, caller.has_called) = (None, true);
            let entry = Entry { info: rank, calls: 0, allows_minority: false };
            sim.tell(rank, |it| it.enter(Some(entry), &[victim], 2 * TIME_LIMIT));
        }
        for rank in (0..TIME_LIMIT - GRACE).flat_map(|_| followers()) {
            sim.tick(rank);
            let unconfirmed: Vec<_> = sim.ranks[rank as usize].consensus.unconfirmed().collect();
            unconfirmed.iter().for_each(|&peer| sim.tell(rank, |it| it.lose(peer, Reason::Gone)));
        }
        sim.run(0);
        sim.assert_all_succeed_but(&[victim], 0);
        // To the leader and back, and the decision to both neighbours.
        assert!(sim.queues.len() <= 4 * SIZE as usize, "{} connections", sim.queues.len());
    }
}

#[test]
fn excluded_ranks_are_called_only_while_the_leader_is_silent() {
    let excluded: Vec<_> = (0..64).collect();
    let mut follower = Consensus::new(100, 128);
    let entry = Entry { info: 100, calls: 0, allows_minority: false };
    follower.enter(Some(entry), &excluded, TIME_LIMIT);
    assert_eq!(follower.unconfirmed().count(), 0);
    (1..GRACE).for_each(|_| follower.tick());
    assert!(follower.unconfirmed().eq(excluded));
    follower.receive(64, Message { out: BTreeMap::new(), overdue: false, body: Body::Ask });
    assert_eq!(follower.unconfirmed().count(), 0);
}

#[test]
fn followers_of_two_silent_leaders_find_each_other_before_the_timeout() {
    let mut sim = Simulation::of_size(4, Rng::with_seed(0));
    sim.ranks[..2].iter_mut().for_each(|rank| rank.state = State::Stopped);
    sim.ranks[2].list = Some(vec![1]);
    sim.tell(3, |it| it.lose(0, Reason::Gone));
    sim.run(0);
    assert_eq!(sim.assert_all_succeed_but(&[0, 1], 0), [2, 3]);
    assert!(sim.ticks < TIME_LIMIT, "it took the timeout");
}
