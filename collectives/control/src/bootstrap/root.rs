//! The root of a bootstrap: it collects every rank's peer info, and hands all of them to each.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyccl_os::random;
use tokio::task::JoinSet;
use tokio::task::coop::unconstrained;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::host_probe::{ProbeRole, number_clones};
use super::messages::{ClientMessage, Join, RootMessage, name_of_root, write_infos};
use super::registry::Registry;
use crate::net::acceptor::{Acceptor, OnWrongKey};
use crate::net::handshake::Key;
use crate::net::id::{Id, process_id};
use crate::net::listener::Listener;
use crate::net::socket::{Socket, encode, is_local_shortage};
use crate::{Failure, FailureKind};

/// A root that must fail keeps listening until no rank has come for this long. A rank that came
/// after it had closed could only blame the root.
const LINGER: Duration = Duration::from_secs(2);

/// How long a rank whose start-up has failed waits for others to hear of it. It also takes the
/// place of [`LINGER`], since a rank fails sooner than its peers open their devices.
pub const FAILURE_WAIT: Duration = Duration::from_secs(5);

/// How a root is run.
#[derive(Default)]
pub struct Options {
    /// How long to wait for the first rank.
    pub time_limit: Duration,
    /// Ranks that name another job are turned away.
    pub job: Option<Id>,
    /// No other root follows in this place, so ranks that come late can still hear who has failed.
    pub is_single_use: bool,
    /// Whether it leaves it to each rank to ask for encryption.
    pub allows_clear: bool,
    /// What to say, and how, if a wrong key is tried. That may be a stranger's, so it ends nothing.
    pub wrong_key_warning: Option<(String, Warn)>,
}

pub type Warn = fn(&str);
type Arrivals = JoinSet<Option<(Join, Socket)>>;

/// Runs a root. `close` is called, and the listener closed, before any rank is let go, since
/// that rank may at once look for the next root in the same place.
pub async fn run_root(
    listener: Listener,
    key: Key,
    options: Options,
    close: impl FnOnce(),
) -> Result<(), Failure> {
    let Options { time_limit, job, is_single_use, allows_clear, wrong_key_warning } = options;
    let system = |error| FailureKind::System.because(format!("the rendezvous failed: {error}"));
    let salt = random().map_err(system)?;
    let warned = Arc::new(OnceLock::new());
    let on_wrong_key = wrong_key_warning.map(|(warning, warn)| -> OnWrongKey {
        let warned = warned.clone();
        Arc::new(move || _ = warned.set(warning.clone()).map(|()| warn(&warning)))
    });
    let acceptor = Acceptor::new(listener, key).map_err(system)?;
    let mut acceptor = acceptor.encrypting(!allows_clear).on_wrong_key(on_wrong_key);
    let mut arrivals = Arrivals::new();
    let mut root = BootstrapRoot { time_limit, job, ..BootstrapRoot::default() };
    let gathered = root.gather(&mut acceptor, &mut arrivals).await;
    let still_open = (is_single_use && root.registry.has_failure() && !root.registry.is_complete())
        .then_some((acceptor, arrivals));
    close();

    let reply = match gathered {
        Ok(clone_indices) => match (root.registry.conclude(root.time_limit), warned.get()) {
            (Ok(infos), _) => {
                RootMessage::Complete { entries: write_infos(&infos, &clone_indices), salt }
            }
            (Err(failure), Some(warning)) if failure.kind == FailureKind::Timeout => {
                failure.kind.because(format!("{failure}; {warning}")).into()
            }
            (Err(failure), _) => failure.into(),
        },
        Err(error) => {
            let name = name_of_root(root.rank);
            let advice = match is_local_shortage(&error) {
                true => "; it needs a descriptor for each rank, so see ulimit -n",
                false => "",
            };
            let problem = format!("{name} cannot accept a connection: {error}{advice}");
            FailureKind::System.because(problem).into()
        }
    };
    let reply: Arc<[u8]> = encode(&reply).map_err(system)?.into();
    let mut clients: Vec<_> = root.clients.into_values().chain(root.duplicates).collect();
    // A rank of this process may end it as soon as it has its reply, and rank 0 ends this task.
    let turn = |client: &Client| {
        (client.is_in_this_process, client.is_in_this_process && client.rank == 0)
    };
    clients.sort_by_key(turn);
    for clients in clients.chunk_by(|a, b| turn(a) == turn(b)) {
        // All at once, so that one that is stopped holds up none of the others.
        let tell = |client: &Client| {
            let (socket, reply) = (client.socket.clone(), reply.clone());
            async move { drop(timeout(root.time_limit, socket.send_encoded(&reply, None)).await) }
        };
        clients.iter().map(tell).collect::<JoinSet<_>>().join_all().await;
    }
    if let Some((acceptor, arrivals)) = still_open {
        let telling = tell_latecomers(acceptor, arrivals, root.registry, &reply);
        let _ = timeout(root.time_limit, telling).await;
    }
    Ok(())
}

async fn tell_latecomers(
    mut acceptor: Acceptor,
    mut arrivals: Arrivals,
    mut registry: Registry,
    reply: &[u8],
) -> io::Result<()> {
    while !registry.is_complete() {
        let (join, socket) = next_arrival(&mut acceptor, &mut arrivals).await?;
        registry.arrive(join);
        let _ = socket.send_encoded(reply, None).await;
    }
    Ok(())
}

/// Dropping the future loses nothing.
async fn next_arrival(
    acceptor: &mut Acceptor,
    arrivals: &mut Arrivals,
) -> io::Result<(Join, Socket)> {
    loop {
        tokio::select! {
            admitted = acceptor.admit() => drop(arrivals.spawn(receive_join(admitted?))),
            Some(received) = arrivals.join_next() => {
                if let Ok(Some(arrival)) = received {
                    return Ok(arrival);
                }
            }
        }
    }
}

struct Client {
    rank: u32,
    is_in_this_process: bool,
    socket: Arc<Socket>,
}

#[derive(Default)]
struct BootstrapRoot {
    registry: Registry,
    clients: BTreeMap<u32, Client>,
    /// Clients whose rank another has claimed since.
    duplicates: Vec<Client>,
    /// Each ends, with the client's rank, when that client leaves.
    departures: JoinSet<u32>,
    /// A rank that lives in this process.
    rank: Option<u32>,
    job: Option<Id>,
    time_limit: Duration,
}

impl BootstrapRoot {
    /// Gives each rank's clone index, unless the registry shows that the bootstrap has failed.
    async fn gather(
        &mut self,
        acceptor: &mut Acceptor,
        arrivals: &mut Arrivals,
    ) -> io::Result<Vec<u32>> {
        loop {
            self.accept_all(acceptor, arrivals).await?;
            if !self.registry.is_complete() || self.registry.is_doomed() {
                return Ok(Vec::new());
            }
            // The probe reads what they say, and so sees for itself who leaves.
            self.departures.shutdown().await;
            if let Some(clone_indices) = self.probe(random()?).await
                && self.check_all().is_complete()
            {
                return Ok(clone_indices);
            }
            let staying: Vec<_> = self.clients.keys().copied().collect();
            staying.into_iter().for_each(|rank| self.watch(rank));
        }
    }

    /// Lets ranks in until all are there, or none has come for too long.
    async fn accept_all(
        &mut self,
        acceptor: &mut Acceptor,
        arrivals: &mut Arrivals,
    ) -> io::Result<()> {
        let here = process_id();
        let (mut last_arrival, mut last_message) = (Instant::now(), Instant::now());
        while !(self.registry.is_complete() && self.check_all().is_complete()) {
            let limit = match (self.registry.has_failure(), self.registry.is_doomed()) {
                (true, _) => FAILURE_WAIT,
                (_, true) => LINGER,
                _ => Duration::MAX,
            };
            let limit = limit.min(self.time_limit);
            tokio::select! {
                arrival = next_arrival(acceptor, arrivals) => {
                    let (join, socket) = arrival?;
                    if self.job.zip(join.job).is_some_and(|(ours, theirs)| ours != theirs) {
                        let _ = socket.send_now(&RootMessage::Failed(another_job()));
                        continue;
                    }
                    let is_in_this_process = join.process == here;
                    let (rank, socket) = (join.rank, socket.into());
                    self.add_client(Client { rank, is_in_this_process, socket }, join);
                    last_arrival = Instant::now();
                }
                Some(Ok(rank)) = self.departures.join_next() => {
                    let was_doomed = self.registry.is_doomed();
                    self.check_departure(rank);
                    if self.registry.is_doomed() && !was_doomed {
                        last_arrival = Instant::now();
                    }
                }
                () = sleep((limit / 2).saturating_sub(last_message.elapsed())) => {
                    self.send_waiting(self.clients.values());
                    last_message = Instant::now();
                }
                () = sleep(limit.saturating_sub(last_arrival.elapsed())) => {
                    self.check_all();
                    break;
                }
            }
        }
        Ok(())
    }

    fn add_client(&mut self, client: Client, join: Join) {
        let rank = client.rank;
        self.check_departure(rank);
        // The shortest of the ranks' timeouts counts.
        let others = if self.clients.is_empty() { Duration::MAX } else { self.time_limit };
        self.time_limit = others.min(join.timeout);
        if self.rank.is_none() && client.is_in_this_process {
            self.rank = Some(rank);
            self.send_waiting(self.clients.values());
        }
        self.send_waiting([&client]);
        self.registry.arrive(join);
        self.duplicates.extend(self.clients.insert(rank, client));
        self.watch(rank);
    }

    fn watch(&mut self, rank: u32) {
        let socket = self.clients[&rank].socket.clone();
        self.departures.spawn(async move {
            socket.readable().await;
            rank
        });
    }

    /// Has the ranks find out who shares a host. `None` if one leaves, or does not answer.
    async fn probe(&mut self, nonce: Id) -> Option<Vec<u32>> {
        let everyone: Vec<_> = self.clients.keys().copied().collect();
        let role =
            |message| if let ClientMessage::Probed(role) = message { Some(role) } else { None };
        let roles = self.ask(&everyone, &RootMessage::ProbeHost(nonce), role).await?;

        let local_roots =
            (0..).zip(&roles).filter(|(_, role)| matches!(role, ProbeRole::LocalRoot(_)));
        let local_roots: Vec<_> = local_roots.map(|(rank, _)| rank).collect();
        self.send_waiting(self.clients.values());
        let list = |message| {
            if let ClientMessage::LocalPeers(ranks) = message { Some(ranks) } else { None }
        };
        let local_peers = self.ask(&local_roots, &RootMessage::ListLocalPeers, list).await?;
        Some(number_clones(
            &roles,
            &local_roots.into_iter().zip(local_peers).collect::<HashMap<_, _>>(),
        ))
    }

    /// The answers of all of `ranks`. Those that give none go in the registry.
    async fn ask<T>(
        &mut self,
        ranks: &[u32],
        question: &RootMessage,
        read: impl Fn(ClientMessage) -> Option<T>,
    ) -> Option<Vec<T>> {
        for rank in ranks {
            let _ = self.clients[rank].socket.send_now(question);
        }
        let deadline = Instant::now() + self.time_limit;
        let limit = self.clients.len() * size_of::<u32>() + Join::MAX_BYTES;
        let mut answers = Vec::new();
        for &rank in ranks {
            let socket = self.clients.get_mut(&rank).and_then(|it| Arc::get_mut(&mut it.socket));
            let socket = socket.expect("only a departure shares a client's socket");
            // Past the deadline, tokio's budget must not pass for a rank's silence.
            let Ok(message) = timeout_at(deadline, unconstrained(socket.receive(limit))).await
            else {
                self.registry.give_up_on(rank);
                continue;
            };
            match message {
                Ok(ClientMessage::Withdraw) => self.registry.withdraw(rank),
                Ok(ClientMessage::Failed(reason)) => self.registry.fail(rank, reason),
                message => match message.ok().and_then(&read) {
                    Some(answer) => {
                        answers.push(answer);
                        continue;
                    }
                    None => self.registry.lose(rank),
                },
            }
            self.clients.remove(&rank);
        }
        (answers.len() == ranks.len()).then_some(answers)
    }

    fn send_waiting<'a>(&self, clients: impl IntoIterator<Item = &'a Client>) {
        for client in clients {
            let _ = client.socket.send_now(&RootMessage::Waiting { root: self.rank });
        }
    }

    /// Records it if the rank has left.
    fn check_departure(&mut self, rank: u32) {
        match self.clients.get(&rank).and_then(|client| client.socket.has_more()) {
            Some(true) => self.registry.withdraw(rank),
            Some(false) => self.registry.lose(rank),
            None => return,
        }
        self.clients.remove(&rank);
    }

    /// Brings the registry up to date, before anything is final.
    fn check_all(&mut self) -> &Registry {
        let ranks: Vec<_> = self.clients.keys().copied().collect();
        ranks.into_iter().for_each(|rank| self.check_departure(rank));
        &self.registry
    }
}

pub fn another_job() -> Failure {
    FailureKind::Config.because(
        "another job is using this rendezvous; give each job its own ANYCCL_RENDEZVOUS or \
         MASTER_PORT",
    )
}

/// A connection that is not a rank's is dropped, and changes nothing.
async fn receive_join(mut socket: Socket) -> Option<(Join, Socket)> {
    let join: Join = socket.receive(Join::MAX_BYTES).await.ok()?;
    (join.rank < join.size).then_some((join, socket))
}
