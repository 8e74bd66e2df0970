//! Telling a rank that is gone from one that has gone on without this one. Neither listens any
//! more.
//!
//! A rank that goes on holds a socket that is named after its old listener, for as long as the new
//! communicator or any that is made from it lasts. Only its own host can see that, so no rank on
//! another can prove it gone by calling.

use std::io::ErrorKind;

use socket2::{SockAddr, Socket};

use crate::net::address::{Address, unix_address};
use crate::net::id::{Id, id_of};
use crate::net::socket::open;
use crate::peers::PeerTable;

#[derive(Debug)]
pub struct Marker(#[expect(dead_code, reason = "it keeps the name bound")] Socket);

fn address_of(listener: &Address) -> std::io::Result<SockAddr> {
    unix_address(id_of(&[&listener.name, b"went on"]))
}

impl Marker {
    /// `None` where there are no Unix sockets.
    pub fn new(listener: &Address) -> Option<Self> {
        let address = address_of(listener).ok()?;
        let socket = open(&address).ok()?;
        socket.bind(&address).and_then(|()| socket.listen(0)).ok().map(|()| Self(socket))
    }
}

/// Whether `rank` can show that `peer`, which refuses connections, has ended its part in the job.
/// `manager` names one more listener that must refuse.
pub fn is_proven_gone(peers: &PeerTable, rank: u32, peer: u32, manager: Option<Id>) -> bool {
    let listener = &peers.infos[peer as usize].address;
    if !listener.unix || !peers.are_near(rank, peer) {
        return false;
    }
    // A firewall may refuse even on loopback, but it has no say over these.
    let refuses = |address: SockAddr| {
        let connected = open(&address).and_then(|socket| socket.connect(&address));
        connected.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
    };
    let names = [unix_address(listener.name), address_of(listener)];
    names.into_iter().chain(manager.map(unix_address)).all(|name| name.is_ok_and(refuses))
}
