//! What ranks say to each other during a shrink. `C` is a rank's peer info for the new
//! communicator.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A peer info that is still encoded. Every rank gets and copies all members' several times, and needs
/// to read them only once.
#[derive(Clone)]
pub struct EncodedInfo(pub Arc<[u8]>);

impl Serialize for EncodedInfo {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.0)
    }
}

impl<'de> Deserialize<'de> for EncodedInfo {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        <&[u8]>::deserialize(deserializer).map(|bytes| Self(bytes.into()))
    }
}

/// Opens a connection on which one rank sends its messages about one shrink.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ShrinkRequest {
    pub round: u64,
    pub from: u32,
}

/// Why nobody waits for a rank any longer. A later reason replaces an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Reason {
    /// It had not called, or did not answer, when the timeout passed.
    Absent,
    /// It is on some rank's list.
    Excluded,
    /// It refuses connections, as it would behind a firewall too.
    Unreachable,
    /// It is known to have died, or to have destroyed its communicator with no shrink.
    Gone,
}

/// What a rank brings to a shrink.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry<C> {
    pub info: C,
    /// How many collective calls it has made on the parent, or `u64::MAX` once that has failed.
    pub calls: u64,
    /// Whether it would go on without a quorum.
    pub allows_minority: bool,
}

/// What the ranks agree on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome<C> {
    pub members: BTreeMap<u32, C>,
    /// If there are any, the shrink has failed.
    pub absent: Vec<u32>,
    /// If there are any, the shrink has failed for want of a quorum, and these may be alive.
    pub unheard: Vec<u32>,
    pub allows_minority: bool,
    /// The most calls in any member's entry.
    pub calls: u64,
}

impl<C> Outcome<C> {
    pub fn has_succeeded(&self) -> bool {
        self.absent.is_empty() && self.unheard.is_empty()
    }
}

/// An outcome, and the leader that proposed it.
pub type Proposal<C> = (u32, Outcome<C>);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Message<C> {
    /// The ranks that the sender no longer waits for.
    pub out: BTreeMap<u32, Reason>,
    /// Whether some rank's timeout has passed.
    pub overdue: bool,
    pub body: Body<C>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Body<C> {
    /// Only spreads who is out.
    News,
    /// A leader wants a promise.
    Ask,
    Promise(Promise<C>),
    Propose(Outcome<C>),
    Accept,
    Decide(Outcome<C>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Promise<C> {
    /// `None` until the rank calls.
    pub entry: Option<Entry<C>>,
    pub accepted: Option<Proposal<C>>,
    /// It has gone on from an earlier shrink, and will not help a second job to a quorum.
    pub abstains: bool,
    /// It knows that others have gone on without it, but not who. Any that have since died were
    /// theirs.
    pub was_left_out: bool,
}

impl<C> Message<C> {
    /// Whether it speaks only of ranks below `size`.
    pub fn fits(&self, size: u32) -> bool {
        let outcome = match &self.body {
            Body::Propose(outcome) | Body::Decide(outcome) => Some(outcome),
            Body::Promise(promise) => promise.accepted.as_ref().map(|(_, outcome)| outcome),
            Body::News | Body::Ask | Body::Accept => None,
        };
        let named = outcome
            .into_iter()
            .flat_map(|it| it.members.keys().chain(&it.absent).chain(&it.unheard));
        named.chain(self.out.keys()).all(|&rank| rank < size)
    }
}
