//! The state of one rank in one communicator, which the services above act on.
//!
//! Nothing here opens a connection. Work that needs one goes to the dispatcher as an [`Action`].

pub mod application;
mod departures;
pub mod links;
pub mod marker;
pub mod peer_probe;
pub mod questions;
pub mod shrinks;
pub mod status;
mod watchdog;
pub mod watchers;

use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use anyccl_os::lock;
use anyccl_transport::payload::NodePool;
use anyccl_transport::transports::Fabric;
use anyccl_transport::{Transport, TransportKind};
use tokio::sync::mpsc::UnboundedSender;

use application::{Application, ApplicationComm};
use departures::Departures;
use links::{ImportTable, LinkTable};
use peer_probe::PeerProbe;
use questions::Questions;
use shrinks::Shrinks;
use status::Status;
use watchdog::{LeaderState, WatchdogState};
use watchers::Watchers;

use crate::diagnosis::{CallLogs, Diagnosis, Reporter, Response, Suspicion};
use crate::export::Exporter;
use crate::link_key::LinkKey;
use crate::net::handshake::Key;
use crate::net::manager::ConnectionManager;
use crate::net::socket::Socket;
use crate::net::stream::ControlStream;
use crate::peers::{Naming, PeerTable, Terms};
use crate::protocol::{HeartbeatNote, Hop, Request};
use crate::{Failure, FailureKind};

/// What an endpoint has its dispatcher do, on the control thread. Large ones are boxed, since
/// each communicator's channel keeps space for dozens.
pub enum Action {
    /// A request that the connection manager has accepted.
    Answer(Box<ControlStream>),
    /// Why it could not accept one.
    FailToAccept(std::io::Error),
    Dial(LinkKey),
    DialStripes(LinkKey),
    Import(LinkKey),
    Watch,
    /// With the ranks that are known not to answer.
    Suspect(Vec<u32>),
    /// To all ranks, but without waiting for these.
    Announce(Box<Failure>, Vec<u32>),
    Broadcast(Box<Request>),
    /// After this long, if the program has not moved on from its failure.
    AlertWaiters(Duration),
    /// A deadlock probe from this rank to itself.
    TakeProbe(Vec<Hop>),
    /// What a peer offers over this connection, which lasts longer than a request may.
    MapRegistered(Box<Socket>),
    Stop,
}

/// All that one rank knows of one communicator. Its callers and the control thread share it.
pub struct CommState {
    pub rank: u32,
    pub peers: PeerTable,
    /// In the order in which a link tries them.
    pub transports: Vec<Arc<dyn Transport>>,
    /// Its endpoint, even if that has failed its test.
    pub fabric: Option<Arc<Fabric>>,
    pub pool: Option<Arc<NodePool>>,
    pub key: Key,
    pub terms: Arc<Terms>,
    /// That of its splits, once it has had one, or the one that it uses itself.
    pub manager: OnceLock<Arc<ConnectionManager>>,
    /// Each rank's number at the manager, if this communicator has no listener of its own.
    pub managed_ranks: Option<Vec<u32>>,
    pub timeout: Mutex<Duration>,
    pub status: Status,
    pub links: LinkTable,
    /// How many stripes this rank has opened or accepted, or is opening.
    pub stripes: std::sync::atomic::AtomicUsize,
    pub encryption: anyccl_transport::Encryption,
    pub imports: ImportTable,
    pub exporter: Option<Arc<dyn Exporter>>,
    pub peer_probe: PeerProbe,
    pub shrinks: Shrinks,
    pub logs: CallLogs,
    pub reporter: OnceLock<Reporter>,
    pub app: Arc<Application<Self>>,
    /// Whether it was split or shrunk from another.
    pub has_parent: bool,
    pub watchdog: WatchdogState,
    pub questions: Questions,
    pub leader: LeaderState,
    pub watchers: Watchers,
    pub departures: Departures,
    pub actions: UnboundedSender<Action>,
    #[cfg(test)]
    pub requests: std::sync::atomic::AtomicUsize,
}

impl fmt::Debug for CommState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CommState").field("rank", &self.rank).finish_non_exhaustive()
    }
}

impl CommState {
    /// The same on every rank, and different for any other communicator.
    pub fn id(&self) -> u64 {
        self.peers.communicator_id()
    }

    pub fn ranks(&self) -> std::ops::Range<u32> {
        0..self.peers.size()
    }

    /// The manager through which `peer` is reached, and its number there.
    pub fn manager_for(&self, peer: u32) -> Option<(&Arc<ConnectionManager>, u32)> {
        Some((self.manager.get()?, self.managed_ranks.as_ref()?[peer as usize]))
    }

    /// Its libfabric endpoint, if links use that.
    pub fn fabric(&self) -> Option<&Arc<Fabric>> {
        self.fabric.as_ref().filter(|_| self.peers.network() == TransportKind::Ofi)
    }

    pub fn timeout(&self) -> Duration {
        *lock(&self.timeout)
    }

    pub fn diagnosis<'a>(
        &self,
        responses: &'a [Response],
        reporter: &'a Reporter,
    ) -> Diagnosis<'a> {
        Diagnosis { responses, reporter, timeout: self.timeout() }
    }

    /// Stops this rank's calls, and has the cause looked into. `silent` will not answer.
    pub fn suspect(&self, suspicion: Suspicion, silent: Vec<u32>) {
        if self.status.suspect(suspicion) {
            let _ = self.actions.send(Action::Suspect(silent));
        }
    }

    /// Fails with this rank's own trouble, and tells every rank.
    pub fn fail(&self, failure: Failure) {
        if !self.status.has_failed() {
            self.fail_and_tell(failure, Vec::new());
        }
    }

    /// Fails with a peer's news.
    pub fn hear(&self, failure: Failure) {
        if self.settle(failure) {
            self.end_links();
        }
    }

    /// Records a root cause and has it announced. Says whether it is the first. `silent` are told,
    /// but not waited for.
    pub fn fail_and_tell(&self, failure: Failure, silent: Vec<u32>) -> bool {
        let news = failure.seen_by_peers_of(self.rank);
        let is_first = self.settle(failure);
        if is_first {
            let _ = self.actions.send(Action::Announce(news.into(), silent));
        }
        is_first
    }

    /// The root cause goes round the heartbeat connections too, for ranks that are not told before
    /// the others exit.
    fn settle(&self, root_cause: Failure) -> bool {
        let note = HeartbeatNote::RootCause(root_cause.seen_by_peers_of(self.rank));
        let is_first = self.status.set(root_cause);
        if is_first {
            self.watchers.tell(&note);
        }
        is_first
    }

    pub fn abort(&self) {
        if self.status.set(FailureKind::Aborted.because("the communicator was aborted")) {
            self.end_links();
        }
    }

    pub fn end_links(&self) {
        self.links.abort_all();
        self.status.mark_announced();
    }
}

impl ApplicationComm for CommState {
    fn naming(&self) -> Naming<'_> {
        Naming {
            peers: &self.peers,
            rank: self.rank,
            shares_process: self.app.shares_process,
            has_parent: self.has_parent,
        }
    }

    fn tell_watchers(&self, note: &HeartbeatNote) {
        self.watchers.tell(note);
    }

    fn hear_of_failed_call(&self, recovery: Duration) {
        self.status.ask_for_attention();
        let _ = self.actions.send(Action::AlertWaiters(recovery));
    }
}
