//! The sockets on which a rank or a bootstrap root listens.

use std::io;
use std::io::ErrorKind;
use std::net::SocketAddr;

use anyccl_os::{Placement, random};
use socket2::SockAddr;

use super::address::{Address, unix_address};
use super::id::network_id;
use super::interfaces;
use super::socket::{is_forbidden, open};
use crate::{Failure, FailureKind};

const BACKLOG: i32 = 4096;

/// Sockets that queue connections from the moment that they are bound.
#[derive(Debug)]
pub struct Listener {
    address: Address,
    sockets: Vec<socket2::Socket>,
}

impl Listener {
    /// Listens on a Unix socket alone, or on nothing where those are forbidden.
    pub fn unix() -> Result<Self, Failure> {
        let bind = || {
            let name = random()?;
            let sockets = match listen(&unix_address(name)?) {
                Err(error) if is_forbidden(&error) => Vec::new(),
                socket => vec![socket?],
            };
            let unix = !sockets.is_empty();
            Ok(Self {
                address: Address { network: network_id(), name, unix, tcp: Vec::new() },
                sockets,
            })
        };
        bind().map_err(|error: io::Error| {
            FailureKind::System.because(format!("cannot listen on a Unix socket: {error}"))
        })
    }

    /// Listens on the Unix socket of `address` alone.
    pub fn at(address: Address) -> io::Result<Self> {
        Ok(Self { sockets: vec![listen(&unix_address(address.name)?)?], address })
    }

    /// Also listens on `address`.
    pub fn add_tcp(&mut self, address: SocketAddr) -> io::Result<()> {
        let socket = listen(&address.into())?;
        self.address.tcp.extend(socket.local_addr()?.as_socket());
        self.sockets.push(socket);
        Ok(())
    }

    /// Listens on a Unix socket, and on the interfaces in `names`, or on all.
    pub fn on_interfaces(names: Option<&str>) -> Result<Self, Failure> {
        Self::for_rank(names, &Placement::default())
    }

    /// The same, with a rank's own NICs first.
    pub fn for_rank(names: Option<&str>, placement: &Placement) -> Result<Self, Failure> {
        let mut listener = Self::unix()?;
        for ip in interfaces::addresses(names, placement)? {
            match listener.add_tcp((ip, 0).into()) {
                // The address has gone, or is not ready yet.
                Err(error) if error.kind() == ErrorKind::AddrNotAvailable => {}
                outcome => outcome.map_err(|error| {
                    FailureKind::System.because(format!("cannot listen on {ip}: {error}"))
                })?,
            }
        }
        Ok(listener)
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    pub fn into_sockets(self) -> impl Iterator<Item = socket2::Socket> {
        self.sockets.into_iter()
    }
}

pub fn listen(address: &SockAddr) -> io::Result<socket2::Socket> {
    let socket = open(address)?;
    if address.as_socket().is_some_and(|address| address.port() != 0) {
        // The last job's connections may linger on a fixed port.
        socket.set_reuse_address(true)?;
    }
    if address.as_socket_ipv6().is_some_and(|address| address.ip().is_unspecified()) {
        socket.set_only_v6(false)?;
    }
    socket.bind(address)?;
    socket.listen(BACKLOG)?;
    Ok(socket)
}
