//! A rank's end of a communicator, as the layers above use it.

mod dispatcher;
mod pending;
mod shrink;
mod split;
#[cfg(test)]
mod tests;
mod windows;

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyccl_hal::Interconnect;
use anyccl_transport::transports::DeviceSlots;
use anyccl_transport::{LinkError, Receiver, Ring, Sender, SlotSize, TransportKind};

pub use pending::PendingEndpoint;

use crate::connections::link::open_link;
use crate::connections::peer_probe::settle_peer_access;
use crate::connections::registration::{ANSWER_WITHIN, Offer};
use crate::diagnosis::{CallLog, QueueId, Reporter, Suspicion};
use crate::export::Import;
use crate::link_key::LinkKey;
use crate::membership::departures::known_death;
use crate::net::thread::ControlThread;
use crate::state::application::ApplicationComm;
use crate::state::links::Halves;
use crate::state::{Action, CommState};
use crate::watchdog::heartbeat::{leave, until_watched};
use crate::{Failure, FailureKind};

/// A suspicion stands as it is if no root cause has been found by then, which takes a stuck control
/// thread.
const ROOT_CAUSE_WITHIN: Duration = Duration::from_secs(60);
/// How long a dropped endpoint waits for one, since it must also tell its peers within the second.
const ROOT_CAUSE_BEFORE_LEAVING: Duration = Duration::from_millis(400);

/// A rank among its peers. It opens links on demand, and knows whether the communicator has failed.
pub struct Endpoint {
    comm: Arc<CommState>,
    _thread: Arc<ControlThread>,
    /// Whether the program has asked, and been told of a failure.
    has_told: AtomicBool,
}

impl Endpoint {
    /// Ends once a peer would notice this rank's death, and it knows which pairs are direct.
    pub(crate) fn until_ready(
        &self,
        may_probe: bool,
    ) -> impl Future<Output = Result<(), Failure>> + use<> {
        let comm = self.comm.clone();
        async move {
            until_watched(comm.clone()).await;
            settle_peer_access(comm, may_probe).await
        }
    }

    /// This rank's number.
    pub fn rank(&self) -> u32 {
        self.comm.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> u32 {
        self.comm.peers.size()
    }

    /// The name of the backend that `rank` uses.
    pub fn backend_of(&self, rank: u32) -> &str {
        &self.comm.peers.infos[rank as usize].backend
    }

    /// Each rank's number in the whole job. Unless all know different ones, it is their number
    /// here.
    pub fn job_ranks(&self) -> Vec<u32> {
        self.comm.peers.job_ranks.clone()
    }

    /// Whether the data of `rank` is on a device other than the CPU.
    pub fn has_device(&self, rank: u32) -> bool {
        self.comm.peers.has_device(rank)
    }

    /// A number for each rank's host, in turn. Two are equal where the ranks' transport is
    /// [`TransportKind::Shm`], and all ranks get the same ones.
    pub fn hosts(&self) -> impl Iterator<Item = u32> {
        self.comm.peers.hosts()
    }

    /// What carries data to `peer`: never [`TransportKind::Auto`].
    pub fn transport_to(&self, peer: u32) -> TransportKind {
        self.comm.peers.transport_between(self.rank(), peer)
    }

    /// Whether the payloads to and from `peer` lie in the reader's device memory, and not in the
    /// link's rings.
    pub fn is_direct_to(&self, peer: u32) -> bool {
        self.comm.peers.is_direct(self.rank(), peer)
    }

    /// The worst wiring and the least bytes per second within any island, if all their pairs are direct
    /// and the backends have said. All ranks get the same answer.
    pub fn worst_peer_link(&self) -> Option<(Interconnect, u64)> {
        self.comm.peers.worst_peer_link()
    }

    /// On rank 0, why the ranks do without peer access or libfabric that they should have.
    pub fn take_warnings(&self) -> Vec<String> {
        std::mem::take(&mut anyccl_os::lock(&self.comm.peer_probe.warnings))
    }

    /// Where the payloads of a link's ring lie, if a network card reaches them in this rank's device
    /// memory. It is `None` until that is settled, which needs no call of the peer's.
    pub fn device_slots(&self, ring: &Ring) -> Option<Option<DeviceSlots>> {
        self.comm.fabric().map_or(Some(None), |fabric| fabric.device_slots(ring))
    }

    /// How long a call may wait with nothing moving.
    pub fn timeout(&self) -> Duration {
        self.comm.timeout()
    }

    /// Changes that, for calls that are waiting too.
    pub fn set_timeout(&self, timeout: Duration) {
        *anyccl_os::lock(&self.comm.timeout) = timeout;
    }

    /// The size of most links' slots, and of every direct link's. None are larger.
    pub fn slot_size(&self) -> SlotSize {
        self.comm.peers.slot_size
    }

    /// The size of one link's slots.
    pub fn slot_size_of(&self, link: LinkKey) -> SlotSize {
        self.comm.peers.slot_size_of(self.rank(), link)
    }

    /// The size for all-pairs algorithms, if they must keep to a smaller one. Their links that are not
    /// direct are then on [a channel of their own](crate::ALL_PAIRS_CHANNEL).
    pub fn all_pairs_slot_size(&self) -> Option<SlotSize> {
        Some(self.comm.peers.all_pairs_slot_size).filter(|&size| size < self.slot_size())
    }

    /// The same on every rank, and different for any other communicator.
    pub fn id(&self) -> u64 {
        self.comm.id()
    }

    /// How many of the ranks run on this machine.
    pub fn neighbours(&self) -> usize {
        self.comm.peers.machine_of(self.rank()).0
    }

    /// How many of them are in this process and on this rank's device, itself included.
    pub fn device_sharers(&self) -> usize {
        self.comm.peers.sharers_of(self.rank())
    }

    /// Whether another rank is in this process.
    pub fn shares_process(&self) -> bool {
        self.comm.peers.shares_process(self.rank())
    }

    /// Whether a rank in another process is on this rank's device.
    pub fn shares_device_with_another_process(&self) -> bool {
        self.comm.peers.takes_turns(self.rank())
    }

    /// How many NICs the host with the least bandwidth has, and the bytes per second of each, if all say.
    pub fn worst_nics(&self) -> Option<(u32, u64)> {
        self.comm.peers.worst_nics()
    }

    /// Whether ranks outnumber cores on this machine.
    pub fn is_crowded(&self) -> bool {
        self.comm.peers.machine_of(self.rank()).1
    }

    /// The whole CPUs of this rank's quota, if it has one, for each rank that shares it.
    pub fn cpu_quota_per_rank(&self) -> Option<u32> {
        self.comm.peers.cpu_quota_per_rank(self.rank())
    }

    /// Whether ranks outnumber cores on any machine. All ranks get the same answer.
    pub fn is_crowded_anywhere(&self) -> bool {
        self.comm.peers.is_crowded_anywhere()
    }

    /// The same, whatever their CPU quotas.
    pub fn lacks_cores_anywhere(&self) -> bool {
        self.comm.peers.lacks_cores
    }

    /// Starts to open a link, unless that has begun. The peer's control thread does its side.
    pub fn open(&self, link: LinkKey) {
        open_link(&self.comm, link);
    }

    /// Takes a link's writing end once it is open. There is only one.
    pub fn take_sender(&self, link: LinkKey) -> Result<Option<Sender>, LinkError> {
        self.take(link, |halves| halves.sender.take().map(|it| *it))
    }

    /// Takes a link's reading end once it is open. There is only one.
    pub fn take_receiver(&self, link: LinkKey) -> Result<Option<Receiver>, LinkError> {
        self.take(link, |halves| halves.receiver.take().map(|it| *it))
    }

    /// Takes the peer's memory for a [direct](Self::is_direct_to) link's payloads once it has been
    /// exported. The first call asks for it. There is only one.
    pub fn take_import(&self, link: LinkKey) -> Result<Option<Import>, LinkError> {
        self.comm.imports.take(link, || drop(self.comm.actions.send(Action::Import(link))))
    }

    /// Connects to each other rank that it [is direct to](Self::is_direct_to), to offer it registered
    /// memory. Those that do not answer soon are left out.
    pub fn offer(&self) -> Vec<Offer> {
        let (done, offers) = std::sync::mpsc::channel();
        for peer in self.comm.ranks().filter(|&it| it != self.rank() && self.is_direct_to(it)) {
            let (opening, done) = (Offer::open(self.comm.clone(), peer), done.clone());
            self._thread.spawn(async move {
                let _ = done.send(tokio::time::timeout(ANSWER_WITHIN, opening).await);
            });
        }
        drop(done);
        offers.into_iter().flatten().flatten().collect()
    }

    fn take<T>(
        &self,
        link: LinkKey,
        half: impl FnOnce(&mut Halves) -> Option<T>,
    ) -> Result<Option<T>, LinkError> {
        self.open(link);
        self.comm.links.with_open(link, half).map(Option::flatten)
    }

    /// The abort word, which every wait looks at.
    #[inline]
    pub fn has_failed(&self) -> bool {
        self.comm.status.has_failed()
    }

    /// Whether a new call must be [admitted](Self::admit).
    #[inline]
    pub fn needs_attention(&self) -> bool {
        self.comm.status.needs_attention()
    }

    /// Takes in that the program makes a call, whose result on a peer may depend on this rank.
    #[cold]
    pub fn admit(&self, sends_to: impl Fn(u32) -> bool, call: impl Display) -> Result<(), Failure> {
        let CommState { departures, app, status, .. } = &*self.comm;
        // A dead rank cannot have taken what is only now being sent.
        if let Some(dead) = departures.announced().iter().find(|dead| sends_to(dead.rank)) {
            let failure = dead.failure(format_args!("before a call ({call}) that needed it"));
            self.comm.suspect(failure.into(), Vec::new());
        }
        if let Some(failure) = self.failure_of_call() {
            return Err(failure);
        }
        app.forget_failure();
        status.review_attention(|| !departures.announced().is_empty() || app.failure().is_some());
        Ok(())
    }

    /// The first failure. It waits for the root cause and for the peers to be told, since a caller
    /// that learns of it may exit.
    fn root_cause(&self) -> Option<Failure> {
        let CommState { status, reporter, .. } = &*self.comm;
        let time_limit = if reporter.get().is_some() { ROOT_CAUSE_WITHIN } else { Duration::ZERO };
        if !status.await_root_cause(time_limit) {
            self.comm.fail_and_tell(status.suspicion()?.failure, Vec::new());
        }
        status.announced_failure()
    }

    /// The first failure.
    pub fn failure(&self) -> Option<Failure> {
        self.root_cause().map(|failure| self.comm.naming().present(failure))
    }

    /// The same, for a call that ends with it. Peers that wait for this program in its other
    /// communicators learn of it, unless it goes on to make a call.
    pub fn failure_of_call(&self) -> Option<Failure> {
        let failure = self.root_cause()?;
        self.note(&failure, true);
        Some(self.comm.naming().present(failure))
    }

    /// The same for a program that asks, or else the death of a peer that has failed no call.
    pub fn status(&self) -> Option<Failure> {
        let failure = self.root_cause().or_else(|| known_death(&self.comm))?;
        if !self.has_told.swap(true, Ordering::Relaxed) {
            self.note(&failure, false);
        }
        Some(self.comm.naming().present(failure))
    }

    fn note(&self, failure: &Failure, ends_call: bool) {
        // An abort is the program's own doing.
        if failure.kind != FailureKind::Aborted {
            self.comm.app.note_failure(&self.comm, failure, ends_call);
        }
    }

    /// Starts to watch over calls and peers. Until then nothing times out.
    pub fn watch(&self, reporter: Reporter) {
        if self.comm.reporter.set(reporter).is_ok() {
            let _ = self.comm.actions.send(Action::Watch);
        }
    }

    /// Marks a wait for a peer that is in no log and has its own deadline, so that this rank is not
    /// taken for absent meanwhile.
    pub fn waiting(&self) -> impl Sized + use<> {
        self.comm.app.wait()
    }

    /// Opens the call log of a queue.
    pub fn log(&self, queue: QueueId) -> Arc<CallLog> {
        self.comm.logs.open(queue)
    }

    /// This rank's last calls, one to a line.
    pub fn history(&self) -> String {
        let records = self.comm.logs.records();
        self.comm.reporter.get().map(|it| it.history(&records)).unwrap_or_default()
    }

    /// Fails the communicator on every rank. Gives the first cause, which may be another: unless
    /// the trouble is this rank's own, the ranks are asked where they are.
    pub fn fail(&self, suspicion: Suspicion) -> Failure {
        let failure = suspicion.failure.clone();
        self.raise(suspicion);
        self.failure_of_call().unwrap_or(failure)
    }

    /// The same, with no wait for the cause.
    pub fn raise(&self, suspicion: Suspicion) {
        match suspicion.failure.guilty.is_empty() {
            true => self.comm.fail(suspicion.failure),
            false => self.comm.suspect(suspicion, Vec::new()),
        }
    }

    /// Whether asking for [the failure](Self::failure) would now wait for the other ranks.
    pub fn is_diagnosing(&self) -> bool {
        self.comm.status.is_settling(ROOT_CAUSE_WITHIN)
    }

    /// The first failure, for another communicator to [inherit](Self::inherit).
    pub fn cause(&self) -> Option<Failure> {
        self.root_cause().map(|failure| self.comm.naming().as_cause(&failure))
    }

    /// Fails the communicator on every rank with another's [cause](Self::cause). It does not wait.
    pub fn inherit(&self, cause: Failure) {
        self.comm.fail(self.comm.naming().localize(cause));
    }

    /// Fails the communicator on this rank. Peers can finish calls that need nothing more from it.
    pub fn abort(&self) {
        self.comm.abort();
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        let status = &self.comm.status;
        if !status.await_root_cause(ROOT_CAUSE_BEFORE_LEAVING) {
            status.suspicion().inspect(|own| self.note(&own.failure, false));
        }
        status.announced_failure();
        leave(&self.comm);
        self.comm.app.remove(&self.comm);
        let _ = self.comm.actions.send(Action::Stop);
    }
}
