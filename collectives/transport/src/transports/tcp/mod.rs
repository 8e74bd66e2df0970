//! Carries a ring over TCP: each end has a ring of its own, and sockets join the two.
//!
//! A message goes in one or more [fragments](fragment). The kernel's window does the flow control, so
//! no credits travel back. A payload that is only copied need not pass through a slot at either end.
//!
//! A link starts with its own socket. Once a direction has carried enough, it asks for more
//! [stripes](crate::Connection::add_stripe), and its [scheduler] spreads large messages over all.

mod fragment;
mod incoming;
mod outgoing;
mod reader;
mod scheduler;
#[cfg(test)]
mod tests;
mod writer;

use reader::Reader;
use writer::Writer;

use crate::{Directions, Path, RingMemory, Transport, Wiring};

/// Between any two ranks, over the link's own socket and its stripes.
#[derive(Debug)]
pub struct Tcp;

impl Transport for Tcp {
    fn reaches(&self, _: &Path<'_>) -> bool {
        true
    }

    fn memory(&self) -> RingMemory {
        RingMemory::Private
    }

    fn connect(&self, _: &Path<'_>, wiring: Wiring) -> Result<Directions, String> {
        let Wiring { outgoing, incoming, connection } = wiring;
        let (encryptor, decryptor) = connection.take_cipher().unzip();
        let writer = Writer::new(outgoing, connection.clone(), encryptor);
        Ok((Box::new(writer), Box::new(Reader::new(incoming, connection, decryptor))))
    }
}
