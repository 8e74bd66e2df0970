//! Making the two ends of a link.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::carrier::Carrier;
use super::commons::{Access, Commons};
use super::connection::Connection;
use super::ofi::{Fabric, FabricAddress};
use super::ring::{Segment, Slots};
use super::spares::Spares;
use super::tcp::{Inbound, Outbound};
use super::{Receiver, Sender};

/// A link within this process, whose receiver gets what its sender sends.
pub fn local_link(slots: impl Into<Slots>) -> io::Result<(Sender, Receiver)> {
    let ring = Segment::private(slots)?.ring(0);
    Ok((Sender::new(ring.clone(), Carrier::Local), Receiver::new(ring, Carrier::Local)))
}

/// One rank's end of a link with another.
#[derive(Debug)]
pub struct Ends {
    pub sender: Sender,
    pub receiver: Receiver,
    pub connection: Arc<Connection>,
}

impl Ends {
    /// The two ranks differ in `created`, which decides who writes which ring.
    pub fn over_shared_memory(socket: OwnedFd, segment: &Arc<Segment>, created: bool) -> Self {
        let (out, back) = (segment.ring(created.into()), segment.ring((!created).into()));
        let connection = Arc::new(Connection::new(socket, Some([out.clone(), back.clone()])));
        let spares =
            segment.has_spares().then(|| Arc::new(Spares::half_of(segment.clone(), created)));
        Self {
            sender: Sender::new(out, Carrier::Shared(connection.clone())).using(spares.clone()),
            receiver: Receiver::new(back, Carrier::Shared(connection.clone())).using(spares),
            connection,
        }
    }

    /// Both ranks are CPUs of one host, and the peer does the same.
    pub fn allow_parcels(&mut self, commons: &Arc<Commons>) {
        self.sender.commons = Some(Access::to(commons));
        self.receiver.commons = Some(Access::to(commons));
    }

    /// `segment` is a private one.
    pub fn over_tcp(socket: OwnedFd, segment: &Arc<Segment>) -> Self {
        let connection = Arc::new(Connection::new(socket, None));
        Self {
            sender: Sender::new(segment.ring(0), Carrier::Tcp(connection.clone(), Outbound::new())),
            receiver: Receiver::new(
                segment.ring(1),
                Carrier::Tcp(connection.clone(), Inbound::new()),
            ),
            connection,
        }
    }

    /// `segment` is a private one. `names` are as for [`Fabric::link`].
    pub fn over_fabric(
        socket: OwnedFd,
        segment: &Arc<Segment>,
        (fabric, peer): (&Arc<Fabric>, &FabricAddress),
        names: [u64; 2],
    ) -> Result<Self, String> {
        let [out, back] = [0, 1].map(|index| segment.ring(index));
        // The fabric is this ring's writer, and must hear of every slot that is released.
        back.flags().writer_asleep.store(1, Ordering::Relaxed);
        let connection = Arc::new(Connection::new(socket, None));
        let link = fabric.link(peer, [out.clone(), back.clone()], names, &connection)?;
        Ok(Self {
            sender: Sender::new(out, Carrier::Fabric(connection.clone(), link.clone())),
            receiver: Receiver::new(back, Carrier::Fabric(connection.clone(), link)),
            connection,
        })
    }
}
