//! Calls that could be mistaken for each other share a queue, and run in its order.

mod lines;
mod tickets;

use std::any::Any;
use std::sync::{Arc, Mutex, OnceLock};

use anyccl_control::{Awaited, CallLog, Endpoint, QueueId};
use anyccl_plan::Collective;
use anyccl_transport::{Fingerprint, Watch};
pub(crate) use lines::Lines;
pub use tickets::{Ticket, Tickets};

/// A rank's collectives, or its sends to one peer, or its receives from one.
pub struct OpQueue {
    /// Whose turn it is.
    pub tickets: Tickets,
    /// The flight recorder's part for its calls.
    pub log: Arc<CallLog>,
    /// Held while a group that has a call here is made.
    pub(crate) submitting: Mutex<()>,
    state: OnceLock<Box<dyn Any + Send + Sync>>,
}

impl OpQueue {
    pub(crate) fn new(endpoint: &Endpoint, id: QueueId) -> Self {
        let (tickets, submitting, state) = Default::default();
        Self { tickets, log: endpoint.log(id), submitting, state }
    }

    /// Its links, and what else its executors keep between calls. All of one rank's have the same type.
    #[inline(always)]
    pub(crate) fn state<T: Any + Default + Send + Sync>(&self) -> &T {
        let state = self.state.get_or_init(|| Box::new(T::default()));
        state.downcast_ref().expect("a rank's executors share their links")
    }

    /// Tells it from every other queue of the process.
    pub(crate) fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// Records that a call's turn has come.
    #[inline(always)]
    pub(crate) fn log_start(&self, number: u64, call: &Fingerprint, collective: Collective) {
        self.log.begin(number, call);
        if collective.has_root() {
            self.log.doubt();
        }
    }

    /// Records a poll that did not end the call, and began at the progress `before`.
    #[inline(always)]
    pub(crate) fn log_poll(&self, watch: &Watch, before: u64, awaited: Option<Awaited>) {
        if watch.progress() != before {
            self.log.moved();
        } else if let Some(awaited) = awaited.filter(|_| watch.is_armed()) {
            self.log.wait(awaited);
        }
    }
}
