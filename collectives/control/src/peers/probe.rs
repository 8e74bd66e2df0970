//! Whether each transport works here.

use anyccl_transport::transports::{Fabric, FabricOptions};
use anyccl_transport::{RingMemory, Segment, SlotSize, TransportKind};

use crate::net::address::Address;
use crate::net::interfaces::LOOPBACK;
use crate::net::listener::Listener;
use crate::net::socket::is_local_shortage;

/// Tries a transport out, and says why it is unavailable here if it is.
pub fn probe_transport(kind: TransportKind) -> Result<(), String> {
    match kind {
        TransportKind::Shm => {
            let listener = Listener::unix().map_err(|failure| failure.message)?;
            why_unshared(listener.address(), SlotSize::FOR_CPUS).map_or(Ok(()), Err)
        }
        TransportKind::Tcp => match Listener::on_interfaces(Some(LOOPBACK)) {
            Ok(listener) if listener.address().tcp.is_empty() => {
                Err("the loopback interface is down".into())
            }
            outcome => outcome.map(drop).map_err(|failure| failure.message),
        },
        TransportKind::Ofi => Fabric::open(FabricOptions::ON_LOOPBACK).map(drop),
        _ => probe_transport(TransportKind::Shm).or_else(|_| probe_transport(TransportKind::Tcp)),
    }
}

/// Why a rank at `address` cannot share memory. A passing shortage is for a link to report.
pub fn why_unshared(address: &Address, size: SlotSize) -> Option<String> {
    if !address.unix {
        return Some("Unix sockets are forbidden".into());
    }
    let error = Segment::create(RingMemory::Shared, size)
        .err()
        .filter(|error| !is_local_shortage(error))?;
    Some(format!("cannot create a segment: {error}"))
}
