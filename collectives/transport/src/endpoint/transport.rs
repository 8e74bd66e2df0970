//! The transports, and whether they work here.

use std::net::Ipv4Addr;

use crate::control::address::{Address, Listener, is_local_shortage};
use crate::link::{Fabric, Segment, Slots};
use crate::{LOOPBACK, SlotSize};

anyccl_hal::keywords! {
    /// What carries data between two ranks.
    #[non_exhaustive]
    pub enum Transport ("transport") {
        /// Shared memory within a host. Between hosts, libfabric if every rank has the same RDMA
        /// provider, and else TCP.
        Auto = "auto",
        /// Shared memory.
        Shm = "shm",
        /// TCP, even within a host.
        Tcp = "tcp",
        /// libfabric, even within a host, and with a software provider if there is no other.
        Ofi = "ofi",
    }
}

impl Transport {
    /// Tries the transport out, and says why it is unavailable here if it is.
    #[doc(hidden)]
    pub fn probe(self) -> Result<(), String> {
        match self {
            Self::Auto => Self::Shm.probe().or_else(|_| Self::Tcp.probe()),
            Self::Shm => {
                let listener = Listener::unix().map_err(|failure| failure.message)?;
                why_unshared(listener.address(), SlotSize::FOR_CPUS).map_or(Ok(()), Err)
            }
            Self::Tcp => match Listener::on_interfaces(Some(LOOPBACK)) {
                Ok(listener) if listener.address().tcp.is_empty() => {
                    Err("the loopback interface is down".into())
                }
                outcome => outcome.map(drop).map_err(|failure| failure.message),
            },
            Self::Ofi => Fabric::open(false, &[Ipv4Addr::LOCALHOST.into()]).map(drop),
        }
    }
}

/// Why a rank at `address` cannot share memory. A passing shortage is for a link to report.
pub fn why_unshared(address: &Address, size: SlotSize) -> Option<String> {
    if !address.unix {
        return Some("Unix sockets are forbidden".into());
    }
    let error = Segment::shared(Slots::with_spares(size))
        .err()
        .filter(|error| !is_local_shortage(error))?;
    Some(format!("cannot create a segment: {error}"))
}
