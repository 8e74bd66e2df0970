//! What the ranks tell each other about themselves, and what all conclude from it.

mod cards;
mod fabric;
mod info;
mod naming;
mod probe;
mod reach;
mod table;

pub use fabric::{open_fabric, unusable};
pub use info::{PeerInfo, Profile, Terms};
pub use naming::Naming;
pub use probe::probe_transport;
pub use reach::PeerAccess;
pub use table::{ALL_PAIRS_CHANNEL, PeerTable};
