//! The state of each of a rank's links, from first request to open.

use std::collections::hash_map::{Entry, HashMap};
use std::sync::{Arc, Mutex};

use anyccl_os::lock;
use anyccl_transport::{Connection, Link, LinkError, Receiver, Sender};

use crate::export::Import;
use crate::link_key::LinkKey;

/// The ends of an open link, until a call takes them. Boxed, they leave little behind.
#[derive(Debug)]
pub struct Halves {
    pub sender: Option<Box<Sender>>,
    pub receiver: Option<Box<Receiver>>,
    /// A rank's link to itself has none.
    pub connection: Option<Arc<Connection>>,
}

impl From<Link> for Halves {
    fn from(Link { sender, receiver, connection }: Link) -> Self {
        let (sender, receiver) = (Some(sender.into()), Some(receiver.into()));
        Self { sender, receiver, connection: Some(connection) }
    }
}

#[derive(Debug)]
enum State {
    Dialing,
    Open(Halves),
    Broken(LinkError),
}

#[derive(Debug, Default)]
pub struct LinkTable(Mutex<HashMap<LinkKey, State>>);

impl LinkTable {
    /// Whether the caller is the first to want the link, and so must dial.
    pub fn claim(&self, link: LinkKey) -> bool {
        match lock(&self.0).entry(link) {
            Entry::Vacant(entry) => matches!(entry.insert(State::Dialing), State::Dialing),
            Entry::Occupied(_) => false,
        }
    }

    /// Whether to take the peer's call for this link. When both ends dial, the lower rank's call
    /// wins. Taking it counts as a claim, so that this rank does not dial too.
    pub fn claim_for_peer(&self, link: LinkKey, own_rank: u32) -> bool {
        self.claim(link)
            || (link.peer < own_rank && !matches!(lock(&self.0)[&link], State::Open(_)))
    }

    /// Records how an attempt ended, unless the other end's attempt has already opened the link.
    pub fn settle(&self, link: LinkKey, outcome: Result<Halves, LinkError>) {
        let mut links = lock(&self.0);
        if !matches!(links.get(&link), Some(State::Open(_))) {
            links.insert(link, outcome.map_or_else(State::Broken, State::Open));
        }
    }

    pub fn with_open<T>(
        &self,
        link: LinkKey,
        action: impl FnOnce(&mut Halves) -> T,
    ) -> Result<Option<T>, LinkError> {
        match lock(&self.0).get_mut(&link) {
            Some(State::Open(halves)) => Ok(Some(action(halves))),
            Some(State::Broken(error)) => Err(error.clone()),
            Some(State::Dialing) | None => Ok(None),
        }
    }

    pub fn abort_all(&self) {
        for state in lock(&self.0).values() {
            if let State::Open(halves) = state {
                halves.connection.iter().for_each(|connection| connection.abort());
            }
        }
    }
}

/// The imports that this rank has asked for, with the answers that nobody has taken yet.
#[derive(Debug, Default)]
pub struct ImportTable(Mutex<HashMap<LinkKey, Option<Result<Import, LinkError>>>>);

impl ImportTable {
    /// Takes the answer if it has come. The first call for a link runs `ask`.
    pub fn take(&self, link: LinkKey, ask: impl FnOnce()) -> Result<Option<Import>, LinkError> {
        let mut requests = lock(&self.0);
        let answer = requests.entry(link).or_insert_with(|| {
            ask();
            None
        });
        answer.take().transpose()
    }

    pub fn settle(&self, link: LinkKey, answer: Result<Import, LinkError>) {
        lock(&self.0).insert(link, Some(answer));
    }
}
