//! Links: in each direction, a one-writer, one-reader ring of message slots.
//!
//! Both ends see only a ring. Between two ranks of one host it is the same ring, in shared memory.
//! Between hosts each end has its own, and the transport carries one to the other.

mod receiver;
mod reply;
mod sender;
#[cfg(test)]
pub(crate) mod tests;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

pub use receiver::{Message, Receiver};
pub use sender::Sender;

use crate::payload::NodePool;
use crate::transports::Loopback;
use crate::{Connection, LinkSocket, Path, RingMemory, Segment, SlotSize, Transport, Wiring};

/// One rank's end of a link with another.
#[derive(Debug)]
pub struct Link {
    /// What writes to the peer.
    pub sender: Sender,
    /// What reads from it.
    pub receiver: Receiver,
    /// The socket to it.
    pub connection: Arc<Connection>,
}

impl Link {
    /// `segment` has the transport's kind of memory. The two ranks differ in `has_dialed`, which decides
    /// who writes which ring.
    pub fn open(
        transport: &dyn Transport,
        path: &Path<'_>,
        socket: OwnedFd,
        segment: &Arc<Segment>,
        has_dialed: bool,
    ) -> Result<Self, String> {
        Self::open_on(transport, path, (LinkSocket::own(socket), 0), segment, has_dialed)
    }

    /// The same on a socket that other links may use, each with a tag of its own that is not 0. Only
    /// links whose rings are shared can do that.
    pub fn open_on(
        transport: &dyn Transport,
        path: &Path<'_>,
        (socket, tag): (Arc<LinkSocket>, u64),
        segment: &Arc<Segment>,
        has_dialed: bool,
    ) -> Result<Self, String> {
        let [outgoing, incoming] = [has_dialed, !has_dialed].map(|it| segment.ring(it.into()));
        let is_private = transport.memory() == RingMemory::Private;
        let shared = (!is_private).then(|| [outgoing.clone(), incoming.clone()]);
        let connection = Arc::new(Connection::new(socket, tag, shared));
        let wiring = Wiring { outgoing, incoming, connection };
        let (outbound, inbound) = transport.connect(path, wiring.clone())?;
        let Wiring { outgoing, incoming, connection } = wiring;
        let files = (!is_private).then(|| connection.clone());
        let sender = Sender::new(outgoing, outbound, is_private);
        let mut receiver = Receiver::new(incoming, inbound, is_private, files);
        receiver.reply = sender.next_header.clone();
        Ok(Self { sender, receiver, connection })
    }

    /// The peer is a CPU, which finds a payload's address only when it has the message. So if the rings
    /// are shared, payloads may lie outside them. Either both ranks give the pool, or neither does.
    pub fn allow_indirect_payloads(&mut self, pool: Option<&Arc<NodePool>>) {
        if !self.sender.is_buffered() {
            self.sender.allow_indirect_payloads(self.connection.clone(), pool);
            self.receiver.use_pool(pool);
        }
    }
}

/// A link within this process, whose receiver gets what its sender sends. A device's has its payloads
/// elsewhere.
pub fn local_link(size: SlotSize, holds_payloads: bool) -> io::Result<(Sender, Receiver)> {
    let ring = Segment::local(size, holds_payloads)?.ring(0);
    let sender = Sender::new(ring.clone(), Box::new(Loopback), false);
    Ok((sender, Receiver::new(ring, Box::new(Loopback), false, None)))
}
