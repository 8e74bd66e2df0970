//! One rank's part in agreeing on one shrink. It owns no socket and no clock.
//!
//! Every message carries the ranks that are *out*, a set that only grows, and the lowest rank that
//! is still in leads. It gathers a promise from every rank that is in, proposes an outcome, and
//! decides once all of them have accepted it. So by the time that any rank returns, every other
//! holds the outcome, and a new leader, which must propose the latest one that was accepted, comes
//! to the same decision even if all who knew it have gone. A leader that is out is refused, so one
//! that was only slow does no harm.
//!
//! Both the promises and the acceptances must come from a quorum: most of the ranks that are not
//! known to be gone, or half of them with the lowest. Ranks that are out count if they answer.
//!
//! A rank takes part from the first message that it gets, whether or not it has been called.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::protocol::shrink::{Body, Entry, Message, Outcome, Promise, Proposal, Reason};

/// How many ticks a rank that is running may take to answer.
pub const GRACE: u64 = 10;
/// A leader may use up one grace for the promises and another for the acceptances.
const LEADERS_GRACE: u64 = 3 * GRACE;
/// How long a leader that lacks a quorum waits for more answers, or for news of deaths.
pub const QUORUM_GRACE: u64 = 6 * GRACE;

enum Role<C> {
    /// It has sent its promise to this leader.
    Following(Option<u32>),
    Gathering,
    Proposing(Outcome<C>, BTreeSet<u32>),
    Decided(Outcome<C>),
    /// Every rank is out, as far as this one knows.
    Leaderless,
    /// It has given up on a decision. That is none itself, so it tells nobody.
    Stranded(Outcome<C>),
}

pub struct Consensus<C> {
    rank: u32,
    size: u32,
    role: Role<C>,
    out: BTreeMap<u32, Reason>,
    own: Promise<C>,
    promises: BTreeMap<u32, Promise<C>>,
    /// The ranks that wait for this one, though they are out and so their promises are ignored.
    unheeded: BTreeSet<u32>,
    /// Ticks until the timeout, once this rank has called.
    ticks_left: Option<u64>,
    /// The same, when it called.
    timeout: u64,
    overdue: bool,
    /// Ticks since the role began, or the timeout passed.
    waited: u64,
    /// Whether this rank knows something that its leader may not.
    has_news: bool,
    /// The last leader to be heard from.
    asked_by: Option<u32>,
    outbox: Vec<(u32, Arc<Message<C>>)>,
}

impl<C: Clone> Consensus<C> {
    pub fn new(rank: u32, size: u32) -> Self {
        Self {
            rank,
            size,
            role: Role::Following(None),
            out: BTreeMap::new(),
            own: Promise { entry: None, accepted: None, abstains: false, was_left_out: false },
            promises: BTreeMap::new(),
            unheeded: BTreeSet::new(),
            ticks_left: None,
            timeout: 0,
            overdue: false,
            waited: 0,
            has_news: false,
            asked_by: None,
            outbox: Vec::new(),
        }
    }

    pub fn outcome(&self) -> Option<&Outcome<C>> {
        match &self.role {
            Role::Decided(outcome) | Role::Stranded(outcome) => Some(outcome),
            _ => None,
        }
    }

    /// The messages to send, each with its receiver. Those to one receiver must stay in order.
    pub fn take_messages(&mut self) -> Vec<(u32, Arc<Message<C>>)> {
        std::mem::take(&mut self.outbox)
    }

    /// Whether [`tick`](Self::tick) can change anything.
    pub fn needs_ticks(&self) -> bool {
        self.outcome().is_none()
            && (self.ticks_left.is_some() || self.overdue || self.waited < QUORUM_GRACE)
    }

    /// This rank calls, and will wait for `timeout` ticks. With no entry, it excludes itself.
    pub fn enter(&mut self, entry: Option<Entry<C>>, exclude: &[u32], timeout: u64) {
        if self.is_in(self.rank) {
            let itself = entry.is_none().then_some(self.rank);
            self.learn(exclude.iter().copied().chain(itself).map(|rank| (rank, Reason::Excluded)));
        }
        self.ticks_left = entry.is_some().then_some(timeout);
        self.timeout = timeout;
        self.own.abstains &= entry.is_none();
        self.own.entry = entry;
        self.has_news = true;
        self.advance();
    }

    /// A rank has died or left, or refuses connections.
    pub fn lose(&mut self, peer: u32, reason: Reason) {
        self.learn([(peer, reason)]);
        self.advance();
    }

    /// Keeps this rank out of the quorum, unless it calls.
    pub fn abstain(&mut self) {
        self.own.abstains = self.own.entry.is_none();
    }

    /// Others have gone on without this rank, in this shrink or an earlier one.
    pub fn note_left_out(&mut self) {
        self.has_news |= !std::mem::replace(&mut self.own.was_left_out, true);
    }

    /// The ranks that their own hosts should try to show to be gone: those that refuse connections, and
    /// those of which this rank would soon have to tell everyone, since its leader is silent.
    pub fn unconfirmed(&self) -> impl Iterator<Item = u32> {
        let refusing = self.out.iter().filter(|(_, reason)| **reason == Reason::Unreachable);
        let is_silent = self.waited >= GRACE / 2
            && matches!(self.role, Role::Following(leader) if leader != self.asked_by);
        refusing.map(|(&rank, _)| rank).chain(self.passed_over().take_while(move |_| is_silent))
    }

    /// The ranks below this one's leader that may still be listening, and so have followers.
    fn passed_over(&self) -> impl Iterator<Item = u32> {
        let below_leader = (0..).zip(&self.out).take_while(|&(nth, (&rank, _))| nth == rank);
        below_leader.filter(|(_, (_, reason))| **reason < Reason::Unreachable).map(|(rank, _)| rank)
    }

    /// Has these ranks called, and so [lost](Self::lose) if they are gone.
    pub fn sound_out(&mut self, ranks: impl Fn(u32) -> bool) {
        self.send_to(self.others().into_iter().filter(|&rank| ranks(rank)), &Body::News);
    }

    /// The others have decided without this rank.
    pub fn stand_aside(&mut self) {
        self.note_left_out();
        self.learn([(self.rank, Reason::Excluded)]);
        self.advance();
    }

    pub fn tick(&mut self) {
        self.waited += 1;
        match &mut self.ticks_left {
            Some(0) => self.become_overdue(),
            Some(left) => *left -= 1,
            None => {}
        }
        if let Role::Following(Some(leader)) = self.role {
            // One that has been heard from is guilty only after a whole timeout of silence.
            let is_heard = self.asked_by == Some(leader);
            let grace = LEADERS_GRACE + QUORUM_GRACE * u64::from(is_heard);
            if self.overdue && self.waited >= grace.max(self.timeout * u64::from(is_heard)) {
                self.learn([(leader, Reason::Absent)]);
            } else if !is_heard
                && let Some(late) = self.patience().and_then(|it| self.waited.checked_sub(it))
                && late.is_multiple_of(GRACE)
            {
                // The leader may be stopped, so ever more are tried.
                let tried: u64 = 2 << (late / GRACE).min(u32::BITS.into());
                let next = if late == 0 { 0 } else { tried }..2 * tried;
                self.sound_out(|rank| next.contains(&rank.into()));
            }
        }
        self.advance();
    }

    /// After how many ticks a silent leader is a reason to call other ranks. If that were always soon, a
    /// slow leader would have every pair connect, and so get slower still.
    fn patience(&self) -> Option<u64> {
        let may_have_missed_the_decision = self.asked_by.is_some() || !self.is_in(self.rank);
        // A rank that still follows a lower leader may have this one on its list.
        if may_have_missed_the_decision || self.passed_over().next().is_some() {
            return Some(GRACE);
        }
        // So may one whose leader is lost, if only this rank knows that.
        (self.ticks_left.is_some() && !self.out.is_empty()).then_some(GRACE.max(self.timeout / 2))
    }

    pub fn receive(&mut self, from: u32, Message { out, overdue, body }: Message<C>) {
        if let Role::Decided(outcome) = &self.role {
            if !matches!(body, Body::Decide(_)) {
                self.send_to([from], &Body::Decide(outcome.clone()));
            }
            return;
        }
        // Of two leaders that exclude each other, at least one must find out.
        let is_wanted = matches!(
            (&self.role, &body),
            (Role::Gathering | Role::Proposing(..), Body::Promise(_))
        );
        let is_heeded = self.is_in(from) || is_wanted;
        if is_heeded {
            self.learn(out);
            if overdue {
                self.become_overdue();
            }
        }
        match body {
            Body::Promise(promise) if is_heeded => drop(self.promises.insert(from, promise)),
            Body::Promise(_) => _ = self.unheeded.insert(from),
            Body::News => {}
            Body::Ask | Body::Propose(_) if !self.is_in(from) => {
                self.send_to([from], &Body::Promise(self.own.clone()));
            }
            Body::Ask => (self.asked_by, self.has_news) = (Some(from), true),
            Body::Propose(outcome) => {
                self.own.accepted = Some((from, outcome));
                self.send_to([from], &Body::Accept);
            }
            Body::Accept => {
                if let Role::Proposing(_, accepted) = &mut self.role {
                    accepted.insert(from);
                }
            }
            Body::Decide(outcome) => self.decide(outcome),
        }
        self.advance();
    }

    fn is_in(&self, rank: u32) -> bool {
        !self.out.contains_key(&rank)
    }

    fn ranks_in(&self) -> impl Iterator<Item = u32> {
        (0..self.size).filter(|&rank| self.is_in(rank))
    }

    /// The other ranks that may still be listening.
    fn others(&self) -> Vec<u32> {
        let listens =
            |rank: &u32| *rank != self.rank && self.out.get(rank) < Some(&Reason::Unreachable);
        (0..self.size).filter(listens).collect()
    }

    fn learn(&mut self, out: impl IntoIterator<Item = (u32, Reason)>) {
        for (rank, reason) in out {
            if self.out.get(&rank) < Some(&reason) {
                self.out.insert(rank, reason);
                self.has_news = true;
            }
        }
    }

    fn become_overdue(&mut self) {
        if !self.overdue {
            (self.overdue, self.has_news, self.waited) = (true, true, 0);
        }
    }

    fn take_role(&mut self, role: Role<C>) {
        (self.role, self.waited) = (role, 0);
    }

    fn send_to(&mut self, ranks: impl IntoIterator<Item = u32>, body: &Body<C>) {
        let message = Message { out: self.out.clone(), overdue: self.overdue, body: body.clone() };
        let message = Arc::new(message);
        self.outbox.extend(ranks.into_iter().map(|rank| (rank, message.clone())));
    }

    fn advance(&mut self) {
        while self.outcome().is_none() {
            let leader = self.ranks_in().next();
            match leader {
                Some(leader) if leader != self.rank => return self.follow(leader),
                Some(_) if self.lead() => {}
                Some(_) => return,
                None => return self.go_leaderless(),
            }
        }
    }

    /// Others may not know that they are out, and may yet decide on an outcome with this rank.
    fn go_leaderless(&mut self) {
        if !matches!(self.role, Role::Leaderless) {
            self.send_to(self.others(), &Body::News);
            self.take_role(Role::Leaderless);
        }
        if self.waited >= GRACE || self.others().is_empty() {
            self.take_role(Role::Stranded(self.tally()));
        }
    }

    fn follow(&mut self, leader: u32) {
        if !matches!(self.role, Role::Following(Some(known)) if known == leader) {
            self.take_role(Role::Following(Some(leader)));
            self.has_news = true;
        }
        if std::mem::take(&mut self.has_news) {
            self.send_to([leader], &Body::Promise(self.own.clone()));
        }
    }

    /// Takes a leader's next step, and says whether there was one.
    fn lead(&mut self) -> bool {
        let awaited: Vec<u32> = match &self.role {
            Role::Gathering => {
                let is_bound = self.latest_proposal().is_some();
                let will_do = |promise: &Promise<C>| is_bound || promise.entry.is_some();
                self.ranks_in()
                    .filter(|&rank| !self.promise_of(rank).is_some_and(will_do))
                    .collect()
            }
            Role::Proposing(_, accepted) => {
                self.ranks_in().filter(|rank| !accepted.contains(rank)).collect()
            }
            _ => {
                self.take_role(Role::Gathering);
                self.send_to(self.others(), &Body::Ask);
                return true;
            }
        };
        if !awaited.is_empty() {
            let gives_up = self.overdue && self.waited >= GRACE;
            if gives_up {
                self.learn(awaited.into_iter().map(|rank| (rank, Reason::Absent)));
            }
            return gives_up;
        }
        if self.waited < GRACE && self.others().into_iter().any(|rank| self.may_answer(rank)) {
            return false;
        }
        let (outcome, unheard) = match &self.role {
            Role::Proposing(outcome, accepted) => {
                (outcome.clone(), self.unless_quorum(|rank| accepted.contains(&rank)))
            }
            _ => {
                let bound = self.latest_proposal().map(|(_, outcome)| outcome.clone());
                (bound.unwrap_or_else(|| self.tally()), self.unless_quorum(|_| true))
            }
        };
        let needs_quorum =
            outcome.has_succeeded() && !outcome.allows_minority && !outcome.members.is_empty();
        let lacks_quorum = needs_quorum && !unheard.is_empty();
        if lacks_quorum && self.waited < QUORUM_GRACE {
            return false;
        }
        let outcome = if lacks_quorum { Outcome { unheard, ..outcome } } else { outcome };
        match self.role {
            Role::Proposing(..) => self.decide(outcome),
            _ => self.propose(outcome),
        }
        true
    }

    /// The ranks that may be alive and have not voted, unless those that have are a quorum.
    fn unless_quorum(&self, is_for: impl Fn(u32) -> bool) -> Vec<u32> {
        let has_voted = |&rank: &u32| {
            is_for(rank) && self.promise_of(rank).is_some_and(|promise| !promise.abstains)
        };
        // Deaths in a job that has gone on must not make a majority of those that it left behind.
        let all_count =
            self.promises.values().chain([&self.own]).any(|promise| promise.was_left_out);
        let counts = |rank: &u32| all_count || self.out.get(rank) != Some(&Reason::Gone);
        let (voters, others): (Vec<_>, Vec<_>) = (0..self.size).filter(counts).partition(has_voted);
        let weight = |side: &[u32]| (side.len(), side.first().copied().map(Reverse));
        if weight(&voters) > weight(&others) { Vec::new() } else { others }
    }

    /// Whether a rank that is out deserves a grace. If it is running it must hear that it is out,
    /// or it could later go on by itself.
    fn may_answer(&self, rank: u32) -> bool {
        match &self.role {
            Role::Proposing(_, accepted) => {
                self.promises.contains_key(&rank) && !accepted.contains(&rank)
            }
            _ => !self.promises.contains_key(&rank),
        }
    }

    fn promise_of(&self, rank: u32) -> Option<&Promise<C>> {
        if rank == self.rank { Some(&self.own) } else { self.promises.get(&rank) }
    }

    fn latest_proposal(&self) -> Option<&Proposal<C>> {
        let promises = self.promises.values().chain([&self.own]);
        promises.filter_map(|promise| promise.accepted.as_ref()).max_by_key(|(leader, _)| leader)
    }

    fn tally(&self) -> Outcome<C> {
        let entry_of = |rank| Some((rank, self.promise_of(rank)?.entry.as_ref()?));
        let entries = || self.ranks_in().filter_map(entry_of);
        let absent = self.out.iter().filter(|(_, reason)| **reason == Reason::Absent);
        Outcome {
            members: entries().map(|(rank, entry)| (rank, entry.info.clone())).collect(),
            absent: absent.map(|(&rank, _)| rank).collect(),
            unheard: Vec::new(),
            allows_minority: entries().all(|(_, entry)| entry.allows_minority),
            calls: entries().map(|(_, entry)| entry.calls).max().unwrap_or(u64::MAX),
        }
    }

    fn propose(&mut self, outcome: Outcome<C>) {
        self.own.accepted = Some((self.rank, outcome.clone()));
        self.send_to(self.others(), &Body::Propose(outcome.clone()));
        self.take_role(Role::Proposing(outcome, BTreeSet::from([self.rank])));
    }

    fn decide(&mut self, outcome: Outcome<C>) {
        if matches!(self.role, Role::Gathering | Role::Proposing(..)) {
            self.send_to(self.others(), &Body::Decide(outcome.clone()));
        } else {
            // Ranks that have sent their promises to this one wait for it, though it never got to
            // lead.
            let mut waiting = std::mem::take(&mut self.unheeded);
            waiting.extend(self.promises.keys());
            // A leader may stop halfway, and the rest may be no quorum once those who heard have
            // gone on.
            let members = || outcome.members.keys().copied();
            waiting.extend(members().find(|&rank| rank > self.rank));
            waiting.extend(members().rfind(|&rank| rank < self.rank));
            self.send_to(waiting, &Body::Decide(outcome.clone()));
        }
        (self.promises, self.own.accepted) = (BTreeMap::new(), None);
        self.take_role(Role::Decided(outcome));
    }
}
