//! A rank before it has met the others.

use std::sync::{Arc, OnceLock};

use tokio::sync::mpsc;

use super::loan::Requests;
use super::owner::{Owner, Waiting};
use super::roster::Roster;
use super::status::Status;
use super::switchboard::Switchboard;
use super::table::LinkTable;
use super::{Card, Endpoint, Profile, Transport, lifeline, network, shrink};
use crate::control::address::Listener;
use crate::control::handshake::Key;
use crate::control::thread::ControlThread;
use crate::diagnosis::Journal;
use crate::link::Fabric;
use crate::{Failure, FailureKind};

/// A rank that is listening, but does not know its peers yet.
#[derive(Debug)]
pub struct Candidate {
    pub(crate) profile: Profile,
    pub(crate) thread: Arc<ControlThread>,
    listener: Listener,
    fabric: Option<Fabric>,
    pub(super) card: Card,
    /// That of the communicator which it is made from.
    parent: Option<Arc<Owner>>,
    _waiting: Waiting,
}

impl Candidate {
    /// Starts to listen.
    pub fn new(profile: Profile) -> Result<Self, Failure> {
        Self::open(profile, true, None)
    }

    fn open(
        profile: Profile,
        may_need_fabric: bool,
        parent: Option<Arc<Owner>>,
    ) -> Result<Self, Failure> {
        let listener = match profile.transport {
            Transport::Shm => Listener::unix(),
            _ => Listener::on_interfaces(profile.interfaces.as_deref()),
        }?;
        let fabric = match may_need_fabric {
            true => network::open_fabric(profile.transport, listener.address())?,
            false => None,
        };
        let mut card = Card::new(&profile, listener.address().clone());
        card.fabric = fabric.as_ref().map(|fabric| fabric.address.clone());
        let owner = parent.clone().unwrap_or_else(Owner::of_process);
        card.job_rank = card.job_rank.or_else(|| owner.job_rank());
        let thread = ControlThread::shared()?;
        Ok(Self { profile, thread, listener, fabric, card, parent, _waiting: owner.wait() })
    }

    /// The same, for a communicator of some of `parent`'s ranks, whose hosts are already proved.
    pub fn under(parent: &Endpoint, profile: Profile) -> Result<Self, Failure> {
        let Switchboard { roster, fabric, rank, owner, .. } = &*parent.switchboard;
        let twin = roster.cards[*rank as usize].twin;
        let chooses_alike = [roster.transport, profile.transport] == [Transport::Auto; 2];
        Self::open(profile, fabric.is_some() || !chooses_alike, Some(owner.clone()))
            .map(|new| Self { card: new.card.on_twin(twin), ..new })
    }

    /// What its peers need to know.
    pub fn card(&self) -> &Card {
        &self.card
    }

    /// Becomes the rank that has its card among `cards`. Peers must prove that they know `key`.
    pub(crate) fn join(self, cards: Vec<Card>, key: Key) -> Result<Endpoint, Failure> {
        let rank =
            cards.iter().position(|card| card.address == self.card.address).ok_or_else(|| {
                FailureKind::Mismatch.because("this rank is missing from the list of ranks")
            })?;
        let (jobs, queue) = mpsc::unbounded_channel();
        let (rank, roster) = (rank as u32, Roster::new(cards, self.profile.transport)?);
        let is_on_fabric = |peer| roster.transport_between(rank, peer) == Transport::Ofi;
        let fabric = self.fabric.filter(|_| (0..roster.cards.len() as u32).any(is_on_fabric));
        let has_parent = self.parent.is_some();
        let owner = self.parent.unwrap_or_else(|| match roster.shares_process(rank) {
            true => Owner::new(true),
            false => Owner::of_process(),
        });
        let switchboard = Arc::new(Switchboard {
            rank,
            commons: roster.commons_of(rank),
            roster,
            fabric: fabric.map(Arc::new),
            key,
            timeout: self.profile.timeout.into(),
            status: Status::default(),
            links: LinkTable::default(),
            loans: Requests::default(),
            lender: self.profile.reach.map(|reach| reach.lender),
            shrinks: shrink::Shrinks::default(),
            journal: Journal::default(),
            spokesman: OnceLock::new(),
            owner,
            has_parent,
            watchdog: Default::default(),
            questions: Default::default(),
            leader: Default::default(),
            watchers: lifeline::Watchers::new(),
            departures: Default::default(),
            jobs,
            #[cfg(test)]
            requests: 0.into(),
        });
        switchboard.owner.add(&switchboard);
        switchboard.say_goodbye_at_exit();
        self.thread.spawn(switchboard.clone().serve(self.listener, queue));
        Ok(Endpoint { switchboard, _thread: self.thread, has_told: false.into() })
    }
}
