//! What a rank's windows need of its endpoint: to lend memory, and to hear of callers and failure.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyccl_hal::ExportedMemory;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::switchboard::{Answer, Request, Switchboard};
use super::{Endpoint, Lease, LinkKey, Loan};
use crate::LinkError;
use crate::control::handshake::HandshakeError;
use crate::control::socket::Socket;

/// How soon a rank that waits for a loan notices that its communicator has failed.
const LOOK_EVERY: Duration = Duration::from_millis(20);

/// Something of a window's that the ranks on its host can map, by the window's number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum WindowPart {
    /// Its signal counters.
    Board(u32),
    /// Its memory.
    Memory(u32),
}

/// The keeper of a rank's windows. Any thread may call it, and it must not block.
pub trait Tenant: Send + Sync {
    /// `None` if the part is not to be had.
    fn lend(&self, part: WindowPart, lease: Lease) -> Option<ExportedMemory>;

    /// A peer has opened a link.
    fn hear_of_link(&self, link: LinkKey);

    /// The communicator has failed.
    fn hear_of_failure(&self);
}

impl Endpoint {
    /// Only the first tenant counts.
    pub fn take_in(&self, tenant: Arc<dyn Tenant>) {
        let _ = self.switchboard.status.tenant.set(tenant);
    }

    /// Counts a window that is shared with other hosts, or its end. Exiting with one fails the peers' waits.
    pub fn count_far_window(&self, is_open: bool) {
        self.switchboard.watchers.count_far_window(is_open);
    }

    /// Asks a rank on this host for a part of its window, and waits. `None` if it is not to be had.
    pub fn borrow(&self, peer: u32, part: WindowPart) -> Result<Option<Loan>, LinkError> {
        let (switchboard, (report, outcome)) = (self.switchboard.clone(), mpsc::channel());
        let asking = self._thread.spawn(async move {
            let (link, patience) = (LinkKey { peer, channel: 0 }, switchboard.timeout());
            let asked =
                timeout(patience, switchboard.ask(link, &Request::Window(part), None)).await;
            let _ = report.send(match asked {
                Ok(Ok((Answer::Lent(bytes), socket))) => Ok(Some(Loan::arrived(bytes, socket))),
                Ok(Ok((Answer::Withheld, _))) => Ok(None),
                Ok(Ok(_)) => Err(LinkError::Garbled),
                Ok(Err(error)) => Err(error),
                Err(_) => Err(LinkError::Unreachable(format!("no answer in {patience:?}"))),
            });
        });
        let _waiting = self.waiting();
        loop {
            match outcome.recv_timeout(LOOK_EVERY) {
                Ok(outcome) => return outcome,
                Err(RecvTimeoutError::Timeout) if !self.has_failed() => {}
                Err(_) => {
                    asking.abort();
                    return Err(LinkError::Aborted);
                }
            }
        }
    }
}

impl Switchboard {
    pub async fn lend_window(
        &self,
        part: WindowPart,
        socket: Socket,
    ) -> Result<(), HandshakeError> {
        let lease = socket.duplicate().ok().map(Lease);
        let tenant = self.status.tenant.get().filter(|_| socket.is_unix());
        let (answer, descriptor) =
            match tenant.zip(lease).and_then(|(tenant, lease)| tenant.lend(part, lease)) {
                Some(ExportedMemory { bytes, descriptor }) => (Answer::Lent(bytes), descriptor),
                None => (Answer::Withheld, None),
            };
        Ok(socket.send(&answer, descriptor.as_ref().map(AsFd::as_fd)).await?)
    }
}
