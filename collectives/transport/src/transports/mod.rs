//! The built-in transports, one to a module.

mod loopback;
mod ofi;
mod peer_memory;
mod shm;
mod tcp;

use std::sync::Arc;

pub(crate) use loopback::Loopback;
pub use ofi::{Card, DeviceMemory, DeviceSlots, Fabric, FabricAddress, FabricOptions, Ofi, Trial};
pub use peer_memory::PeerMemory;
pub use shm::Shm;
pub use tcp::Tcp;

use crate::Transport;

/// A rank's transports, in the order in which a link tries them. The last reaches every peer.
pub fn all(fabric: Option<Arc<Fabric>>) -> Vec<Arc<dyn Transport>> {
    vec![Arc::new(PeerMemory), Arc::new(Shm), Arc::new(Ofi(fabric)), Arc::new(Tcp)]
}
