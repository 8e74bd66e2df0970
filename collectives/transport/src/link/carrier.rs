//! What carries a ring, and how its ends wake each other.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering, fence};

use rustix::event::PollFlags;

use super::LinkError;
use super::connection::Connection;
use super::ofi::FabricLink;
use super::watch::Watch;

/// What lies between this end's ring and the peer's.
#[derive(Debug)]
pub enum Carrier<Pump> {
    /// Nothing: the peer is this rank itself.
    Local,
    Shared(Arc<Connection>),
    Tcp(Arc<Connection>, Pump),
    Fabric(Arc<Connection>, FabricLink),
}

impl<Pump> Carrier<Pump> {
    /// Whether messages move only while an end is polled.
    #[inline]
    pub fn is_pumped(&self) -> bool {
        matches!(self, Self::Tcp(..) | Self::Fabric(..))
    }

    /// Arranges a wake-up for an end that is blocked, and says whether the link has ended. The
    /// caller must look at the ring again afterwards.
    #[cold]
    pub fn watch(
        &self,
        watch: &mut Watch,
        asleep: &AtomicU32,
        tcp: PollFlags,
    ) -> Option<LinkError> {
        match self {
            Self::Local => {
                watch.wait_blindly();
                None
            }
            Self::Shared(connection) => {
                asleep.store(1, Ordering::Relaxed);
                fence(Ordering::SeqCst);
                watch.add(connection, PollFlags::IN);
                connection.ended()
            }
            Self::Tcp(connection, _) => {
                watch.add(connection, tcp);
                connection.ended()
            }
            Self::Fabric(connection, link) => {
                watch.add(connection, PollFlags::empty());
                watch.wait_blindly();
                link.ended(connection)
            }
        }
    }

    /// There is no fence between the caller's store and this load, since it would cost as much as
    /// the message. A wake-up can thus be missed, and every sleep has a limit.
    #[inline]
    pub fn wake_peer(&self, asleep: &AtomicU32) {
        if asleep.load(Ordering::Relaxed) != 0 {
            self.wake_sleeper(asleep);
        }
    }

    #[cold]
    fn wake_sleeper(&self, asleep: &AtomicU32) {
        match self {
            Self::Shared(connection) => connection.wake_peer(asleep),
            Self::Fabric(_, link) => link.start(),
            Self::Local | Self::Tcp(..) => {}
        }
    }
}
