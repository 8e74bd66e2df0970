//! The messages that the ranks of a communicator exchange. Each connection or substream opens with a
//! [`Request`].
//!
//! A variant's position is its code on the wire, so the order of variants matters.

pub mod shrink;

use anyccl_transport::ArenaPlace;
use serde::{Deserialize, Serialize};

use shrink::ShrinkRequest;

use crate::Failure;
use crate::diagnosis::Departure;
use crate::export::WindowPart;
use crate::identity::Identity;
use crate::link_key::LinkKey;
use crate::prober::ProbeFault;

/// Changes whenever anything on the wire or in a ring does.
pub const PROTOCOL: u16 = 19;

/// The longest request or answer, in bytes.
pub const MESSAGE_LIMIT: usize = 64 * 1024;

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Opens a link, named as the acceptor sees it. A shared segment's descriptor comes with it, and
    /// on a substream so does the place of its rings in that file.
    Link(LinkKey, Option<ArenaPlace>),
    /// The communicator has failed.
    Notice(Failure),
    /// Asks for the device memory of a link, named as the acceptor sees it.
    Import(LinkKey),
    Shrink(ShrinkRequest),
    /// Asks for a [`RankReport`](crate::diagnosis::RankReport).
    Question(Question),
    /// From this rank, to the acceptor as its leader.
    Escalation(u32, Escalation),
    /// The path of waits that has led to the acceptor.
    Probe(Vec<Hop>),
    /// A rank has ended without leaving in good order.
    Departure(Departure),
    /// The rank that the acceptor has waited for has news.
    Alert,
    /// Asks to be told when the acceptor leaves.
    Heartbeat(u32),
    /// Asks for this part of a window to be exported.
    Window(WindowPart),
    /// A step in the probe of peer access and of libfabric, from this rank.
    PeerProbe(u32, ProbeStep),
    /// Offers registered memory, in [`RegistrationStep`]s.
    Registration,
    /// Offers the connection as a stripe of a link, named as the acceptor sees it. The bytes only
    /// fill packets. The answer is whether it was taken.
    Stripe(LinkKey, Vec<u8>),
}

#[derive(Serialize, Deserialize)]
pub enum RegistrationStep {
    /// A piece, with its descriptor if it has one, and any id to find its mapping by. The answer is the
    /// 8 bytes of its address, or of null.
    Map(Vec<u8>, Option<std::num::NonZeroU64>),
    Withdraw,
}

#[derive(Serialize, Deserialize)]
pub enum ProbeStep {
    /// Asks for memory to write a pattern into.
    Export,
    /// Asks whether the pattern is there.
    Check,
    /// Tells rank 0 what the sender has found. It answers once all have.
    Report(Findings),
    /// Asks for an exchange of patterns over libfabric, for which the sender is listening.
    Fabric,
}

/// The peers to which a rank's patterns did not cross.
#[derive(Serialize, Deserialize)]
pub struct Findings {
    pub peer_access: Vec<(u32, ProbeFault)>,
    pub fabric: Option<(u32, String)>,
}

/// The answer to a request for a link or for memory.
#[derive(Serialize, Deserialize)]
pub enum Answer {
    Accepted,
    /// The acceptor's own call for this link wins.
    Crossed,
    /// The acceptor has aborted, which matters only to a call that still needs it.
    Aborted,
    Failed(Failure),
    /// Exported memory. Its descriptor comes with it, if it has one.
    Exported(Vec<u8>),
    /// There is no such part of a window to export.
    Unavailable,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Question {
    /// The asking rank, if a call of its waits for the one that is asked.
    pub waiter: Option<u32>,
}

/// What a rank asks its leader to look into.
#[derive(Clone, Serialize, Deserialize)]
pub enum Escalation {
    /// A call has waited for a while. A survey starts the clocks by which ranks say how long they
    /// have been idle.
    Stalled,
    Overdue,
    Suspects(Failure),
    /// Asks for a path of waits to be followed on from the sender's overdue calls.
    Follow(Vec<Hop>),
}

/// A leader's answer to an [`Escalation`].
#[derive(Serialize, Deserialize)]
pub enum Receipt {
    Accepted,
    /// It cannot lead this rank.
    Declined,
    RootCause(Failure),
}

/// A rank on a probe's path, and the call in which it waits.
#[derive(Clone, Serialize, Deserialize)]
pub struct Hop {
    pub who: Identity,
    pub communicator: u64,
    pub call: String,
    pub is_overdue: bool,
}

/// What a rank writes to those that watch it.
#[derive(Serialize, Deserialize)]
pub enum HeartbeatNote {
    Hello,
    /// The failure that its program is dealing with, which would be why it left.
    Cause(Option<Failure>),
    RootCause(Failure),
    /// The shrink of this number has gone on without the reader.
    LeftOut(u64),
    /// Whether it has windows that are shared with other hosts.
    FarWindows(bool),
    /// A death that it leaves to the reader to announce.
    Death(Departure),
    Goodbye {
        has_gone_on: bool,
    },
}
