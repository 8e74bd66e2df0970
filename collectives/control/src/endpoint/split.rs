//! Splits of the CPU ranks of one host, which need no listener, connection or peer info of their own.

use std::sync::Arc;

use tokio::sync::mpsc;

use super::Endpoint;
use super::dispatcher::Listening;
use super::pending::PendingEndpoint;
use crate::Failure;
use crate::net::manager::ConnectionManager;
use crate::peers::{Profile, Terms};
use crate::state::{Action, CommState};

impl PendingEndpoint {
    /// As [`under`](Self::under), for a split that may come to [share](Endpoint::sharing_child)
    /// connections. It listens by itself if this rank knows that it cannot.
    pub fn for_split(parent: &Endpoint, profile: Profile) -> Result<Self, Failure> {
        let CommState { peers, rank, terms, app, .. } = &*parent.comm;
        let is_alike = peers.are_local_cpus(*rank, *rank)
            && profile.extra_transports.is_empty()
            && Terms::of(&profile) == **terms;
        let manager = is_alike.then(|| parent.manager()).flatten();
        let (Some(manager), Ok(name)) = (manager, anyccl_os::random()) else {
            return Self::under(parent, profile);
        };
        // A peer may call before this rank has joined, and its request then waits in the queue.
        let (actions, received) = mpsc::unbounded_channel();
        let queue = actions.clone();
        let route = manager.route(name, move |stream| {
            let _ = queue
                .send(stream.map_or_else(Action::FailToAccept, |it| Action::Answer(it.into())));
        });
        Ok(Self {
            profile,
            thread: parent._thread.clone(),
            listening: Listening::Shared(route),
            actions: (actions, received),
            terms: terms.clone(),
            managed_ranks: None,
            fabric: None,
            info: peers.info_in_split(*rank, name),
            parent: Some(app.clone()),
            _waiting: app.wait(),
        })
    }

    /// All that its peers need to know, if it has no listener of its own.
    pub fn shared_name(&self) -> Option<u64> {
        let is_shared = matches!(self.listening, Listening::Shared(_));
        is_shared.then(|| u64::from_le_bytes(self.info.address.name))
    }
}

impl Endpoint {
    /// `None` if it cannot listen.
    fn manager(&self) -> Option<&Arc<ConnectionManager>> {
        let CommState { manager, peers, rank, key, .. } = &*self.comm;
        if manager.get().is_none() {
            let names = peers.infos.iter().map(|info| info.address.name).collect();
            let network = peers.infos[*rank as usize].address.network;
            // Of two threads, only one can bind the name.
            let started = ConnectionManager::start(&self._thread, *rank, key, network, names);
            let _ = started.map(|started| manager.set(started));
        }
        manager.get()
    }

    /// Whether the two can be in a split that shares connections. All ranks get the same answer.
    pub fn can_share(&self, a: u32, b: u32) -> bool {
        self.comm.peers.are_local_cpus(a, b)
    }

    /// Joins a communicator of these ranks, each with its [name](PendingEndpoint::shared_name).
    pub fn sharing_child(
        &self,
        mut pending: PendingEndpoint,
        members: &[(u32, u64)],
    ) -> Result<Self, Failure> {
        let CommState { peers, managed_ranks, .. } = &*self.comm;
        let at_manager = |rank: u32| managed_ranks.as_ref().map_or(rank, |it| it[rank as usize]);
        pending.managed_ranks = Some(members.iter().map(|&(rank, _)| at_manager(rank)).collect());
        let info = |&(rank, name): &(u32, u64)| peers.info_in_split(rank, name.to_le_bytes());
        self.child(pending, members.iter().map(info).collect())
    }
}
