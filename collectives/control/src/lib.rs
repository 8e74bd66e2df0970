//! How ranks find each other, connect, and find out who has failed.
//!
//! The control plane runs on tokio, on one thread of the library's own, and never touches a
//! payload. It joins [`PendingEndpoint`]s into [`Endpoint`]s, opens links when they are first
//! needed, and spreads the news of a [`Failure`].
//!
//! Each part uses only those that are listed after it.
//!
//! | Part | What it is for |
//! | --- | --- |
//! | `bootstrap` | Ranks register with a root, and each gets every rank's [`PeerInfo`]. |
//! | `endpoint` | The interface, and the dispatcher that hands work to the next three parts. |
//! | `watchdog` | Notices deaths and stalled calls, and has a leader collect the ranks' reports. |
//! | `membership` | Spreads who has died or left, and agrees on who goes on after a shrink. |
//! | `connections` | Sends requests to peers, opens links, passes exported and registered memory, and probes peer access. |
//! | `state` | All that one rank knows of one communicator. |
//! | `protocol` | The messages between the ranks of a communicator, and their version. |
//! | `diagnosis` | Call logs, and pure functions from the ranks' reports to a root cause. |
//! | `peers` | Who shares a host, a process or a device, and which transport joins two ranks. |
//! | `net` | The control thread, sockets, dialing, listening, the handshake, and the connections that splits share. |
//!
//! The files beside this one hold the small types and helpers that several parts share.
//!
//! This crate is internal to anyccl, and may change in any release.

mod agreement;
mod bootstrap;
mod connections;
mod diagnosis;
mod endpoint;
mod export;
mod failure;
#[cfg(feature = "fuzz")]
#[doc(hidden)]
pub mod fuzz;
mod identity;
mod link_key;
mod membership;
mod net;
mod peers;
mod prober;
mod protocol;
mod state;
mod watchdog;
mod wording;

pub use agreement::require as require_agreement;
pub use bootstrap::{
    Bootstrap, BootstrapAddress, BootstrapId, Bootstrapping, Secret, Store, StoreError,
};
pub use connections::registration::Offer;
pub use diagnosis::{Awaited, CallLog, Evidence, QueueId, Reporter, Suspicion};
pub use endpoint::{Endpoint, PendingEndpoint};
pub use export::{Export, Exporter, Import, WindowPart, WindowService};
pub use failure::{Failure, FailureKind};
pub use link_key::LinkKey;
pub use net::interfaces::{LOOPBACK, has_use_for_nic};
pub use peers::{ALL_PAIRS_CHANNEL, PeerAccess, PeerInfo, Profile, probe_transport};
pub use prober::{Pattern, ProbeFault, Prober};
