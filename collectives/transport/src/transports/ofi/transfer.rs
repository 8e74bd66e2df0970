//! One message that belongs to no link.

use anyccl_fabric::{Buffer, Endpoint, Error, Peer};

use super::window::{Owner, Window};

#[derive(Clone, Copy, Debug)]
pub enum Party {
    To(Peer),
    From(Peer),
}

/// How far a transfer has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Queued,
    Posted,
    Ended,
}

/// It must outlive the endpoint's operations.
pub struct Transfer {
    window: Window,
    bytes: Buffer,
    party: Party,
    tag: u64,
    pub outcome: Option<Result<usize, Error>>,
}

// SAFETY: it only hands the address to the provider.
unsafe impl Send for Transfer {}

impl Transfer {
    /// # Safety
    ///
    /// The bytes are the provider's until it has ended, or the endpoint is closed.
    pub unsafe fn new(number: usize, bytes: Buffer, party: Party, tag: u64) -> Self {
        Self { window: Window::new(Owner::Transfer(number), 1), bytes, party, tag, outcome: None }
    }

    /// Posts it, if that is still to do.
    pub fn advance(&mut self, endpoint: &mut Endpoint) -> Result<Stage, Error> {
        if let Some(outcome) = self.outcome.clone() {
            return outcome.map(|_| Stage::Ended);
        }
        // SAFETY: the promise to `new`, and the context is used once.
        let is_posted = self.window.fill(1, |_, context| unsafe {
            match self.party {
                Party::To(peer) => endpoint.send(self.bytes, peer, self.tag, context),
                Party::From(peer) => endpoint.receive(self.bytes, peer, self.tag, context),
            }
        })?;
        Ok(if is_posted { Stage::Posted } else { Stage::Queued })
    }
}
