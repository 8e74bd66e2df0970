//! Making an endpoint: a rank listens first, and joins once it has every peer's info.

use std::sync::{Arc, Mutex, OnceLock, Weak};

use anyccl_os::lock_global;
use anyccl_transport::transports::Fabric;
use anyccl_transport::{TransportKind, transports};
use tokio::sync::mpsc;

use super::Endpoint;
use super::dispatcher::{Listening, serve};
use crate::connections::peer_probe::settle_peer_access;
use crate::diagnosis::CallLogs;
use crate::net::handshake::Key;
use crate::net::listener::Listener;
use crate::net::thread::ControlThread;
use crate::peers::{PeerInfo, PeerTable, Profile, Terms, open_fabric};
use crate::state::application::{Application, Waiting};
use crate::state::links::{ImportTable, LinkTable};
use crate::state::peer_probe::PeerProbe;
use crate::state::shrinks::Shrinks;
use crate::state::status::Status;
use crate::state::watchers::Watchers;
use crate::state::{Action, CommState};
use crate::watchdog::heartbeat::say_goodbye_at_exit;
use crate::{Failure, FailureKind};

/// A rank that is listening, but does not know its peers yet.
pub struct PendingEndpoint {
    pub(crate) profile: Profile,
    pub(crate) thread: Arc<ControlThread>,
    pub(super) listening: Listening,
    pub(super) actions: (mpsc::UnboundedSender<Action>, mpsc::UnboundedReceiver<Action>),
    pub(super) terms: Arc<Terms>,
    /// Each rank's number at the connection manager, if it is to use one.
    pub(super) managed_ranks: Option<Vec<u32>>,
    pub(super) fabric: Option<Fabric>,
    pub(super) info: PeerInfo,
    /// That of the communicator which it is made from.
    pub(super) parent: Option<Arc<Application<CommState>>>,
    pub(super) _waiting: Waiting<CommState>,
}

impl std::fmt::Debug for PendingEndpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("PendingEndpoint").field("info", &self.info).finish_non_exhaustive()
    }
}

impl PendingEndpoint {
    /// Starts to listen.
    pub fn new(profile: Profile) -> Result<Self, Failure> {
        Self::open(profile, true, None)
    }

    fn open(
        profile: Profile,
        may_need_fabric: bool,
        parent: Option<Arc<Application<CommState>>>,
    ) -> Result<Self, Failure> {
        let listener = match profile.transport {
            TransportKind::Shm => Listener::unix(),
            _ => Listener::for_rank(profile.interfaces.as_deref(), &profile.placement),
        }?;
        let fabric = match may_need_fabric {
            true => open_fabric(&profile, listener.address())?,
            false => Ok(None),
        };
        let mut info = PeerInfo::new(&profile, listener.address().clone());
        let fabric = fabric.unwrap_or_else(|why| {
            info.no_fabric = Some(why);
            None
        });
        info.fabric = fabric.as_ref().map(|fabric| fabric.address.clone());
        let app = parent.clone().unwrap_or_else(process_application);
        info.job_rank = info.job_rank.or_else(|| app.job_rank());
        Ok(Self {
            thread: ControlThread::shared()?,
            listening: Listening::Own(listener),
            actions: mpsc::unbounded_channel(),
            terms: Arc::new(Terms::of(&profile)),
            managed_ranks: None,
            profile,
            fabric,
            info,
            parent,
            _waiting: app.wait(),
        })
    }

    /// The same, for a communicator of some of `parent`'s ranks, whose hosts are already proved.
    pub fn under(parent: &Endpoint, profile: Profile) -> Result<Self, Failure> {
        let CommState { peers, rank, app, .. } = &*parent.comm;
        let has_fabric = parent.comm.fabric().is_some();
        let clone_index = peers.infos[*rank as usize].clone_index;
        let chooses_alike = [peers.transport, profile.transport] == [TransportKind::Auto; 2];
        let mut new = Self::open(profile, has_fabric || !chooses_alike, Some(app.clone()))?;
        new.info.has_tested_fabric = has_fabric;
        if let (Some(own), Some(parents)) = (&new.fabric, parent.comm.fabric()) {
            own.inherit(parents);
        }
        Ok(Self { info: new.info.on_clone(clone_index), ..new })
    }

    /// What its peers need to know.
    pub fn info(&self) -> &PeerInfo {
        &self.info
    }

    /// Becomes the rank that has its peer info among `infos`. Peers must prove that they know
    /// `key`.
    pub(crate) fn join(self, infos: Vec<PeerInfo>, key: Key) -> Result<Endpoint, Failure> {
        let rank =
            infos.iter().position(|info| info.address == self.info.address).ok_or_else(|| {
                FailureKind::Mismatch.because("this rank is missing from the list of ranks")
            })?;
        let (actions, received) = self.actions;
        let manager = match &self.listening {
            Listening::Own(_) => OnceLock::new(),
            Listening::Shared(route) => route.manager.clone().into(),
        };
        let (rank, peers) = (rank as u32, PeerTable::new(infos, self.profile.transport)?);
        let is_on_fabric = |peer| peers.transport_between(rank, peer) == TransportKind::Ofi;
        let fabric = self.fabric.filter(|_| (0..peers.size()).any(is_on_fabric)).map(Arc::new);
        let has_parent = self.parent.is_some();
        let app = self.parent.unwrap_or_else(|| match peers.shares_process(rank) {
            true => Application::new(true),
            false => process_application(),
        });
        let comm = Arc::new(CommState {
            rank,
            pool: peers.pool_of(rank),
            peers,
            fabric: fabric.clone(),
            transports: [self.profile.extra_transports, transports::all(fabric)].concat(),
            key,
            terms: self.terms,
            manager,
            managed_ranks: self.managed_ranks,
            timeout: self.profile.timeout.into(),
            status: Status::default(),
            links: LinkTable::default(),
            stripes: 0.into(),
            encryption: self.profile.encryption,
            imports: ImportTable::default(),
            peer_probe: PeerProbe::new(self.profile.reach.as_ref().map(|it| it.prober.clone())),
            exporter: self.profile.reach.map(|reach| reach.exporter),
            shrinks: Shrinks::default(),
            logs: CallLogs::default(),
            reporter: OnceLock::new(),
            app,
            has_parent,
            watchdog: Default::default(),
            questions: Default::default(),
            leader: Default::default(),
            watchers: Watchers::new(),
            departures: Default::default(),
            actions,
            #[cfg(test)]
            requests: 0.into(),
        });
        comm.app.add(&comm);
        say_goodbye_at_exit(&comm);
        self.thread.spawn(serve(comm.clone(), self.listening, received));
        Ok(Endpoint { comm, _thread: self.thread, has_told: false.into() })
    }
}

impl Endpoint {
    /// Joins pending endpoints of this process into one communicator, in order.
    pub fn all_local(pending: Vec<PendingEndpoint>) -> Result<Vec<Self>, Failure> {
        let secret =
            anyccl_os::random::<32>().map_err(|error| FailureKind::System.because(error))?;
        let infos: Vec<_> = pending.iter().map(|it| it.info.clone()).collect();
        let join = |pending: PendingEndpoint| pending.join(infos.clone(), Key::new(&secret));
        let ranks = pending.into_iter().map(join).collect::<Result<Vec<_>, _>>()?;
        let settle = |it: &Self| it.start(settle_peer_access(it.comm.clone(), true));
        let waits: Vec<_> = ranks.iter().map(settle).collect();
        waits.into_iter().try_for_each(|wait| wait()).map(|()| ranks)
    }

    /// Joins a communicator of some of this one's ranks, whose peer infos were exchanged through
    /// it.
    pub fn child(&self, pending: PendingEndpoint, infos: Vec<PeerInfo>) -> Result<Self, Failure> {
        self.join_child(pending, infos, true)
    }

    pub(super) fn join_child(
        &self,
        pending: PendingEndpoint,
        infos: Vec<PeerInfo>,
        may_probe: bool,
    ) -> Result<Self, Failure> {
        // Ranks that disagree on who is in it must not get through to each other.
        let names: Vec<_> = infos.iter().flat_map(|info| info.address.name).collect();
        let child = pending.join(infos, self.comm.key.derive(&names))?;
        child.comm.shrinks.inherit(&self.comm.shrinks);
        child.start(child.until_ready(may_probe))().map(|()| child)
    }

    /// Starts `work` on the control thread. The result waits for it.
    fn start<F: Future<Output = Result<(), Failure>> + Send + 'static>(
        &self,
        work: F,
    ) -> impl FnOnce() -> Result<(), Failure> + use<F> {
        let (done, outcome) = std::sync::mpsc::channel();
        self._thread.spawn(async move { drop(done.send(work.await)) });
        let stopped = |_| FailureKind::System.because("the control thread has stopped");
        move || outcome.recv().map_err(stopped)?
    }
}

/// The application of a rank that has its process to itself.
fn process_application() -> Arc<Application<CommState>> {
    static SHARED: Mutex<Weak<Application<CommState>>> = Mutex::new(Weak::new());
    let mut shared = lock_global(&SHARED);
    let known = shared.upgrade().filter(|app| !app.is_inherited());
    let app = known.unwrap_or_else(|| Application::new(false));
    *shared = Arc::downgrade(&app);
    app
}
