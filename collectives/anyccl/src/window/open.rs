//! A window from its creation until it is destroyed.

use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use anyccl_control::FailureKind;
use anyccl_exec::{Spin, drive};

use super::client::{RemoteCall, RemoteOp};
use super::region::WindowRegion;
use super::registry::Registry;
use super::resources::WindowResources;
use super::signals::WindowState;
use crate::Registration;

/// How long a destroyed window tries to send its last messages.
const CLOSE_WITHIN: Duration = Duration::from_millis(800);

/// The handle and every call in progress hold this. The window is destroyed with the last of them.
pub struct OpenWindow {
    pub region: Arc<WindowRegion>,
    pub resources: Arc<WindowResources>,
    pub registry: Arc<Registry>,
    /// For the built-in collectives.
    pub _registration: Option<Registration>,
}

impl OpenWindow {
    /// # Safety
    ///
    /// As for [`RemoteCall::new`].
    pub unsafe fn remote_call(&self, peer: usize, op: RemoteOp) -> RemoteCall {
        // SAFETY: the caller's promise.
        unsafe { RemoteCall::new(&self.resources, self.region.number, peer, op) }
    }

    /// The kernels' signals go first, because a peer expects none once it has heard of the close.
    fn send_last_messages(&self) {
        let endpoint = &self.resources.context.endpoint;
        let deadline = Instant::now() + CLOSE_WITHIN;
        let _waiting = endpoint.waiting();
        let has_time = || !endpoint.has_failed() && Instant::now() < deadline;
        self.flush_kernel_signals(has_time);
        self.announce_close(has_time);
    }

    fn flush_kernel_signals(&self, has_time: impl Fn() -> bool) {
        let Some(descriptor) = self.region.descriptor.get() else { return };
        let number = self.region.number;
        let are_sent = drive(Spin::Never, None, |watch| {
            let are_sent = descriptor.forwarder.forward(&self.resources, number, watch);
            if are_sent || !has_time() { Poll::Ready(are_sent) } else { Poll::Pending }
        });
        if !are_sent {
            let problem =
                format!("window {number} was destroyed before its kernels' signals could be sent");
            self.resources.context.fail(FailureKind::System.because(problem));
        }
        descriptor.forwarder.close();
    }

    /// Ranks on other hosts cannot read the window's state, and may be waiting for this one.
    fn announce_close(&self, has_time: impl Fn() -> bool) {
        let is_far = |peer: &usize| self.region.neighbour(*peer).is_none();
        // SAFETY: it has no buffer.
        let close = |peer| unsafe { self.remote_call(peer, RemoteOp::Close) };
        let peers = self.resources.links.peers();
        let mut unsent: Vec<_> = peers.into_iter().filter(is_far).map(close).collect();
        drive(Spin::Never, None, |watch| {
            unsent.retain_mut(|call| has_time() && call.advance(watch).is_pending());
            if unsent.is_empty() { Poll::Ready(()) } else { Poll::Pending }
        });
    }
}

impl Drop for OpenWindow {
    fn drop(&mut self) {
        self.region.signals.end(WindowState::Destroyed);
        self.registry.remove(self.region.number);
        if let Some(neighbours) = self.region.neighbours.get() {
            self.send_last_messages();
            let context = &self.resources.context;
            if neighbours.len() < context.size {
                context.endpoint.count_far_window(false);
            }
        }
    }
}
