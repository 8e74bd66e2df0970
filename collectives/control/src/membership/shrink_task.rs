//! The task that gives the consensus of each shrink its sockets and its clock.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, interval, sleep};

use super::consensus::Consensus;
use crate::connections::request::connect_to;
use crate::diagnosis::{Departure, ExitKind};
use crate::net::clock::within;
use crate::net::handshake::HandshakeError;
use crate::net::socket::Socket;
use crate::peers::PeerInfo;
use crate::protocol::shrink::{EncodedInfo, Entry, Message, Outcome, Reason, ShrinkRequest};
use crate::protocol::{HeartbeatNote, Request};
use crate::state::CommState;
use crate::state::marker::is_proven_gone;
use crate::state::shrinks::{ShrinkCall, ShrinkEvent};

/// Time is counted in ticks, so a rank that was stopped does not blame others for the gap.
const TICK: Duration = Duration::from_millis(50);
const FLUSH_WITHIN: Duration = Duration::from_millis(500);
const PROOF_ATTEMPTS: u32 = 4;
/// Space for all that a message says of one rank.
const BYTES_PER_RANK: usize = PeerInfo::MAX_BYTES + 32;

pub type Work = std::pin::Pin<Box<dyn Future<Output = ()> + Send>>;

pub fn answer_shrink(
    comm: &Arc<CommState>,
    request: ShrinkRequest,
    socket: Socket,
) -> Result<(), HandshakeError> {
    if !comm.ranks().contains(&request.from) || request.from == comm.rank {
        return Err(HandshakeError::Unrecognized);
    }
    tell_shrink_task(comm, ShrinkEvent::Connected(request, socket), |work| {
        drop(tokio::spawn(work))
    });
    Ok(())
}

pub fn hear_left_out(comm: &Arc<CommState>, round: u64) {
    tell_shrink_task(comm, ShrinkEvent::LeftOut { round }, |work| drop(tokio::spawn(work)));
}

/// Has `spawn` start the task, unless it is running.
pub fn tell_shrink_task(comm: &Arc<CommState>, event: ShrinkEvent, spawn: impl FnOnce(Work)) {
    let task = comm.shrinks.task.get_or_init(|| {
        let (task, events) = unbounded_channel();
        spawn(Box::pin(ShrinkTask::new(comm.clone(), task.clone()).run(events)));
        task
    });
    let _ = task.send(event);
}

/// One shrink of the parent. They are numbered in the order of the calls.
struct Round {
    consensus: Consensus<EncodedInfo>,
    /// A queue for each peer that has been sent something.
    queues: HashMap<u32, UnboundedSender<Arc<Message<EncodedInfo>>>>,
    call: Option<Box<ShrinkCall>>,
}

struct ShrinkTask {
    comm: Arc<CommState>,
    events: UnboundedSender<ShrinkEvent>,
    rounds: BTreeMap<u64, Round>,
    /// The first round that no call of this rank has been matched with.
    next: u64,
    /// A note has said that the rounds before this one are over, and that the last left this rank
    /// out.
    noted: u64,
    receivers: JoinSet<()>,
    senders: JoinSet<()>,
}

impl ShrinkTask {
    fn new(comm: Arc<CommState>, events: UnboundedSender<ShrinkEvent>) -> Self {
        let (rounds, receivers, senders) = Default::default();
        Self { comm, events, rounds, next: 0, noted: 0, receivers, senders }
    }

    /// Runs for as long as the dispatcher does, and a moment more.
    async fn run(mut self, mut events: UnboundedReceiver<ShrinkEvent>) {
        let mut clock = interval(TICK);
        clock.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let needs_ticks = self.rounds.values().any(|round| round.consensus.needs_ticks());
            tokio::select! {
                () = self.comm.actions.closed() => break,
                Some(event) = events.recv() => self.handle(event),
                _ = clock.tick(), if needs_ticks => {
                    let ticking = self.rounds.iter().filter(|(_, it)| it.consensus.needs_ticks());
                    for round in ticking.map(|(&round, _)| round).collect::<Vec<_>>() {
                        self.step(round, Consensus::tick);
                    }
                }
                Some(_) = self.receivers.join_next() => {}
                Some(_) = self.senders.join_next() => {}
            }
        }
        // A decision may still be on its way.
        drop((self.rounds, self.receivers));
        within(FLUSH_WITHIN, self.senders.join_all()).await;
    }

    fn handle(&mut self, event: ShrinkEvent) {
        match event {
            ShrinkEvent::Called(call) => self.enter(call),
            ShrinkEvent::Connected(request, socket) => {
                let size = self.comm.peers.size();
                self.receivers.spawn(receive_all(request, socket, size, self.events.clone()));
            }
            ShrinkEvent::Received(ShrinkRequest { round, from }, message) => {
                self.open(round);
                self.step(round, |consensus| consensus.receive(from, *message));
            }
            ShrinkEvent::Lost { round, peer, reason } => {
                self.step(round, |it| it.lose(peer, reason))
            }
            ShrinkEvent::Departed(departure) => {
                for round in self.rounds.keys().copied().collect::<Vec<_>>() {
                    self.take_in(round, &departure);
                }
            }
            ShrinkEvent::LeftOut { round } => {
                self.noted = self.noted.max(round.saturating_add(1));
                for begun in self.rounds.range(..=round).map(|(&it, _)| it).collect::<Vec<_>>() {
                    self.step(begun, Consensus::stand_aside);
                }
            }
        }
    }

    fn round(&mut self, number: u64) -> &mut Round {
        let (rank, size) = (self.comm.rank, self.comm.peers.size());
        self.rounds.entry(number).or_insert_with(|| Round {
            consensus: Consensus::new(rank, size),
            queues: HashMap::new(),
            call: None,
        })
    }

    /// Begins a round, unless it has begun, with what this rank knows already.
    fn open(&mut self, number: u64) {
        let rank = self.comm.rank;
        let mut earlier = self.rounds.range(..number).filter_map(|(_, it)| it.consensus.outcome());
        let has_gone_on = earlier.any(|outcome| {
            outcome.has_succeeded()
                && outcome.calls == u64::MAX
                && outcome.members.contains_key(&rank)
        });
        let is_new = !self.rounds.contains_key(&number);
        if has_gone_on {
            self.round(number).consensus.abstain();
        }
        let is_unknown = |noted: u64| {
            let outcome = self.rounds.get(&noted).and_then(|round| round.consensus.outcome());
            outcome.is_none_or(|outcome| outcome.members.is_empty())
        };
        if self.noted.checked_sub(1).is_some_and(is_unknown) {
            self.round(number).consensus.note_left_out();
        }
        if is_new {
            let departures = &self.comm.departures;
            for departure in departures.seen().into_iter().chain(departures.announced()) {
                self.take_in(number, &departure);
            }
        }
    }

    fn take_in(&mut self, number: u64, &Departure { rank, kind, .. }: &Departure) {
        let reason = if kind == ExitKind::WentOn { Reason::Unreachable } else { Reason::Gone };
        let comm = self.comm.clone();
        self.step(number, |consensus| {
            consensus.lose(rank, reason);
            // Its watcher knows an address that leads to that host, and the leader may not.
            if matches!(kind, ExitKind::Died | ExitKind::Ending) && comm.departures.has_seen(rank) {
                consensus.sound_out(|other| comm.peers.are_near(rank, other));
            }
        });
    }

    fn enter(&mut self, call: Box<ShrinkCall>) {
        while self.has_sat_out(self.next, &call) {
            self.next += 1;
        }
        let number = self.next;
        self.next += 1;
        self.open(number);
        let ShrinkCall { calls, allows_minority, .. } = *call;
        let entry = call.info.clone().map(|info| Entry { info, calls, allows_minority });
        let ticks = call.timeout.as_nanos().div_ceil(TICK.as_nanos());
        let (exclude, ticks) = (call.exclude.clone(), ticks.try_into().unwrap_or(u64::MAX));
        self.round(number).call = entry.is_some().then_some(call);
        let is_over = number < self.noted;
        self.step(number, |consensus| {
            if is_over {
                consensus.stand_aside();
            }
            consensus.enter(entry, &exclude, ticks);
        });
    }

    /// Whether the round went by without this rank, and `call` is meant for a later one: excluded
    /// ranks need not call, so only the collective calls in between can tell.
    fn has_sat_out(&self, number: u64, call: &ShrinkCall) -> bool {
        let outcome = self.rounds.get(&number).and_then(|round| round.consensus.outcome());
        outcome.is_some_and(|outcome| {
            !outcome.members.contains_key(&self.comm.rank) && call.progress > outcome.calls
        })
    }

    /// Tells a round's consensus something, and does what follows from it.
    fn step(&mut self, number: u64, tell: impl FnOnce(&mut Consensus<EncodedInfo>)) {
        tell(&mut self.round(number).consensus);
        let Some(round) = self.rounds.get_mut(&number) else { return };
        let Self { comm, events, senders, .. } = self;
        let mut open_queue = |peer| {
            let (sender, queue) = unbounded_channel();
            senders.spawn(run_sender(comm.clone(), number, peer, queue, events.clone()));
            sender
        };
        for (peer, message) in round.consensus.take_messages() {
            let _ = round.queues.entry(peer).or_insert_with(|| open_queue(peer)).send(message);
        }
        let (rank, is_open) = (comm.rank, round.consensus.outcome().is_none());
        let is_near = |&peer: &u32| peer != rank && comm.peers.are_near(rank, peer);
        for peer in round.consensus.unconfirmed().filter(|peer| is_open && is_near(peer)) {
            round.queues.entry(peer).or_insert_with(|| open_queue(peer));
        }
        let Some(outcome) = round.consensus.outcome() else { return };
        round.queues.clear();
        let Some((call, mut outcome)) = round.call.take().map(|call| (call, outcome.clone()))
        else {
            return;
        };
        // That it was late for this shrink matters less than that a later one has left it out.
        if number < self.noted && !outcome.has_succeeded() {
            outcome = Outcome { members: BTreeMap::new(), absent: Vec::new(), ..outcome };
        }
        if outcome.has_succeeded() && outcome.members.contains_key(&self.comm.rank) {
            // A stopped rank cannot be called, but finds this when it wakes.
            let is_left_out = |rank| !outcome.members.contains_key(&rank);
            self.comm.watchers.tell_those(&HeartbeatNote::LeftOut(number), is_left_out);
        }
        match self.has_sat_out(number, &call) {
            true => self.enter(call),
            false => drop(call.reply.send(self.rival_of(&outcome, &call).unwrap_or(outcome))),
        }
    }

    /// An earlier shrink whose members have gone on without any of `outcome`'s, which must not
    /// become a second job beside theirs. A sound parent may be divided so, if that is plainly
    /// meant.
    fn rival_of(
        &self,
        outcome: &Outcome<EncodedInfo>,
        call: &ShrinkCall,
    ) -> Option<Outcome<EncodedInfo>> {
        let is_rival = |&(&number, earlier): &(&u64, &Outcome<EncodedInfo>)| {
            let members = || earlier.members.keys();
            // A note does not say who they were.
            let has_members = members().len() > 0 || number < self.noted;
            let is_apart =
                |rank: &u32| *rank != self.comm.rank && !outcome.members.contains_key(rank);
            let is_meant = outcome.calls < u64::MAX
                && (outcome.calls > earlier.calls || members().any(|it| call.exclude.contains(it)));
            earlier.has_succeeded() && has_members && members().all(is_apart) && !is_meant
        };
        let outcomes =
            self.rounds.iter().map(|(number, round)| (number, round.consensus.outcome()));
        let mut earlier = outcomes.filter_map(|(number, outcome)| Some((number, outcome?)));
        earlier.find(is_rival).map(|(_, rival)| rival.clone())
    }
}

/// Sends to a peer, and reports its loss.
async fn run_sender(
    comm: Arc<CommState>,
    round: u64,
    peer: u32,
    queue: UnboundedReceiver<Arc<Message<EncodedInfo>>>,
    events: UnboundedSender<ShrinkEvent>,
) {
    // An endpoint that shares a listener binds no name. It has gone only if its manager has let this
    // rank in and then closed the connection, or has gone too.
    let (outcome, manager) = match connect(&comm, peer, &queue).await {
        Ok(socket) => {
            (send_all(socket, ShrinkRequest { round, from: comm.rank }, queue).await, None)
        }
        Err(error) => (Err(error), comm.manager_for(peer).map(|(it, peer)| it.name_of(peer))),
    };
    if !outcome.is_err_and(|error| error.means_gone()) {
        return;
    }
    // What the peer wrote before it left gets read first.
    sleep(Duration::from_millis(1)).await;
    // A process that is dying closes its sockets one by one.
    for _ in 0..PROOF_ATTEMPTS {
        let is_gone = is_proven_gone(&comm.peers, comm.rank, peer, manager);
        let reason = if is_gone { Reason::Gone } else { Reason::Unreachable };
        let _ = events.send(ShrinkEvent::Lost { round, peer, reason });
        if is_gone {
            return;
        }
        sleep(TICK).await;
    }
}

/// A peer that cannot be reached may yet live, and so is only silent.
async fn connect(
    comm: &CommState,
    peer: u32,
    queue: &UnboundedReceiver<Arc<Message<EncodedInfo>>>,
) -> Result<Socket, HandshakeError> {
    loop {
        match connect_to(comm, peer).await {
            Err(error) if error.is_local_shortage() => sleep(TICK).await,
            Err(error) if !error.means_gone() && !queue.is_closed() => sleep(TICK).await,
            outcome => return outcome,
        }
    }
}

/// Sends a peer its messages until the queue ends.
async fn send_all(
    mut socket: Socket,
    request: ShrinkRequest,
    mut queue: UnboundedReceiver<Arc<Message<EncodedInfo>>>,
) -> Result<(), HandshakeError> {
    socket.send(&Request::Shrink(request), None).await?;
    let mut nothing = [0];
    loop {
        tokio::select! {
            message = queue.recv() => match message {
                Some(message) => socket.send(&*message, None).await?,
                None => return Ok(()),
            },
            // The peer says nothing on this socket, and holds it open while it lives.
            ended = socket.read(&mut nothing) => ended?,
        }
    }
}

async fn receive_all(
    request: ShrinkRequest,
    mut socket: Socket,
    size: u32,
    events: UnboundedSender<ShrinkEvent>,
) {
    let limit = (size as usize + 1) * BYTES_PER_RANK;
    while let Ok(message) = socket.receive::<Box<Message<EncodedInfo>>>(limit).await
        && message.fits(size)
    {
        let _ = events.send(ShrinkEvent::Received(request, message));
    }
}
