//! The byte that each end of a link sends over its socket first, and by which the two agree on its way.

use std::sync::Weak;

use crate::{Connection, LinkError};

/// What carries a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Way {
    /// As a greeting, it also says that the receives for a whole ring are waiting.
    Fabric = 0,
    Socket = 1,
}

#[derive(Debug)]
pub struct Greetings {
    /// Weak, so that the socket closes when the link's ends go.
    connection: Weak<Connection>,
    pub ours: Option<Way>,
    pub theirs: Option<Way>,
}

impl Greetings {
    pub fn new(connection: Weak<Connection>) -> Self {
        Self { connection, ours: None, theirs: None }
    }

    /// The socket, if either end has asked for that. From then on it carries no more greetings.
    pub fn agreed(&self) -> Option<Way> {
        Some(self.ours?.max(self.theirs?))
    }

    /// Sends this end's once it is `ready`, and looks for the peer's.
    pub fn exchange(&mut self, ready: Option<Way>) -> Result<(), LinkError> {
        if self.agreed().is_some() {
            return Ok(());
        }
        let connection = self.connection.upgrade().ok_or(LinkError::Closed)?;
        if let (None, Some(way)) = (self.ours, ready) {
            self.ours = connection.greet(way as u8)?.then_some(way);
        }
        if self.theirs.is_none() {
            let way = |byte| [Way::Fabric, Way::Socket].get(usize::from(byte)).copied();
            let arrived = connection.take_greeting()?;
            self.theirs = arrived.map(|byte| way(byte).ok_or(LinkError::Garbled)).transpose()?;
        }
        Ok(())
    }
}
