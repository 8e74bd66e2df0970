//! What a rank's windows need of its endpoint.

use std::sync::mpsc::RecvTimeoutError;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyccl_transport::LinkError;
use tokio::time::timeout;

use super::Endpoint;
use crate::connections::request::request_for_link;
use crate::export::{Import, WindowPart, WindowService};
use crate::link_key::LinkKey;
use crate::protocol::{Answer, Request};

/// How soon a rank that waits for an import notices that its communicator has failed.
const LOOK_EVERY: Duration = Duration::from_millis(20);

impl Endpoint {
    /// Only the first service counts.
    pub fn serve_windows(&self, window_service: Arc<dyn WindowService>) {
        let _ = self.comm.status.window_service.set(window_service);
    }

    /// Counts a window that is shared with other hosts, or its end. Exiting with one fails the
    /// peers' waits.
    pub fn count_far_window(&self, is_open: bool) {
        self.comm.watchers.count_far_window(is_open);
    }

    /// Asks a rank on this host for a part of its window, and waits. `None` if it is not to be had.
    pub fn import_window(&self, peer: u32, part: WindowPart) -> Result<Option<Import>, LinkError> {
        let (comm, (done, outcome)) = (self.comm.clone(), mpsc::channel());
        let asking = self._thread.spawn(async move {
            let (link, time_limit) = (LinkKey { peer, channel: 0 }, comm.timeout());
            let asked =
                timeout(time_limit, request_for_link(&comm, link, &Request::Window(part))).await;
            let _ = done.send(match asked {
                Ok(Ok((Answer::Exported(bytes), socket))) => {
                    Ok(Some(Import::arrived(bytes, socket)))
                }
                Ok(Ok((Answer::Unavailable, _))) => Ok(None),
                Ok(Ok(_)) => Err(LinkError::Garbled),
                Ok(Err(error)) => Err(error),
                Err(_) => Err(LinkError::Unreachable(format!("no answer in {time_limit:?}"))),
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
