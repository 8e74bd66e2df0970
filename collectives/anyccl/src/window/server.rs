//! The thread that serves peers' requests, and acts for this rank's kernels.

use std::collections::HashMap;
use std::sync::Arc;
use std::task::Poll;

use anyccl_control::{Failure, FailureKind, LinkKey};
use anyccl_exec::{Spin, drive};
use anyccl_os::lock;
use anyccl_transport::{LinkError, Message, Receiver, Sender, Watch};

use super::message::{Request, refusal};
use super::monitor::KernelMonitor;
use super::peer::PeerState;
use super::region::WindowRegion;
use super::registry::Registry;
use super::resources::WindowResources;

/// Returns when the communicator fails, or when the registry is closed and has no window left.
pub fn run(resources: &Arc<WindowResources>, registry: &Registry) {
    let mut links = Vec::<ServedLink>::new();
    let mut monitors = HashMap::<u32, KernelMonitor>::new();
    let mut is_over = false;
    loop {
        drive(Spin::Never, Some(&registry.doorbell), |watch| {
            if registry.take_change() {
                let accept = |key| ServedLink::accept(key, resources);
                links.extend(registry.take_new_links().into_iter().filter_map(accept));
                let regions = registry.regions();
                monitors.retain(|number, _| regions.contains_key(number));
                is_over = regions.is_empty() && registry.is_closed();
                for (number, region) in regions {
                    if region.descriptor.get().is_some() {
                        let monitor = || KernelMonitor::new(region, resources);
                        monitors.entry(number).or_insert_with(monitor);
                    }
                }
                watch.note_progress();
            }
            is_over |= resources.context.endpoint.has_failed();
            if is_over || (links.is_empty() && monitors.is_empty()) {
                return Poll::Ready(());
            }
            links.retain_mut(|link| {
                let polled = link.poll(resources, registry, watch);
                polled.map_err(|error| link.end(resources, registry, error)).is_ok()
            });
            monitors.values_mut().for_each(|monitor| monitor.poll(watch));
            Poll::Pending
        });
        if is_over {
            return;
        }
        registry.wait_for_change();
    }
}

/// A link that a peer has opened.
struct ServedLink {
    rank: usize,
    requests: Receiver,
    replies: Sender,
    /// A put's signal. This rank may exit as soon as it sees that, so the reply goes first.
    pending_signal: Option<(Arc<WindowRegion>, usize)>,
}

impl ServedLink {
    fn accept(link: LinkKey, resources: &WindowResources) -> Option<Self> {
        let endpoint = &resources.context.endpoint;
        let (requests, replies) =
            (endpoint.take_receiver(link).ok()??, endpoint.take_sender(link).ok()??);
        Some(Self { rank: link.peer as usize, requests, replies, pending_signal: None })
    }

    /// Serves at most one request.
    fn poll(
        &mut self,
        resources: &WindowResources,
        registry: &Registry,
        watch: &mut Watch,
    ) -> Result<(), LinkError> {
        // A peer that has left may still have signals on their way.
        if self.replies.flush(watch) == Ok(false) && self.pending_signal.is_some() {
            return Ok(());
        }
        if let Some((region, counter)) = self.pending_signal.take() {
            region.add_remote_signals(counter, 1);
        }
        let Some(message) = self.requests.peek(watch)? else { return Ok(()) };
        let (request, window) = Request::decode(&message.fingerprint).ok_or(LinkError::Garbled)?;
        let region = registry.find(window);
        if let Some(region) = &region {
            let state =
                if request == Request::Close { PeerState::Destroyed } else { PeerState::Open };
            lock(&region.remote_peers).insert(self.rank, state);
        }
        match request {
            Request::Signal { counter, increment } => {
                region.inspect(|region| region.add_remote_signals(counter, increment));
            }
            Request::Open | Request::Close => {}
            Request::Write { .. } | Request::Read { .. } => {
                if !self.answer(request, &message, region, resources, watch)? {
                    return Ok(());
                }
            }
        }
        watch.note_progress();
        // SAFETY: it was peeked, and has been used.
        unsafe { self.requests.release() }
    }

    /// Does a write or a read if a slot is free for its reply, and says whether it did.
    fn answer(
        &mut self,
        request: Request,
        message: &Message,
        region: Option<Arc<WindowRegion>>,
        resources: &WindowResources,
        watch: &mut Watch,
    ) -> Result<bool, LinkError> {
        let (offset, len, reply_len, then_signal) = match request {
            Request::Write { offset, then_signal } => (offset, message.len, 0, then_signal),
            Request::Read { offset, len } if len <= self.replies.ring().slot_bytes() => {
                (offset, len, len, None)
            }
            _ => return Err(LinkError::Garbled),
        };
        if !self.replies.has_slot(watch)? {
            return Ok(false);
        }
        let reply = self.replies.slot(reply_len);
        let Some(region) = region else {
            // SAFETY: a slot is free.
            unsafe { self.replies.publish(0, &refusal(&message.fingerprint), watch) }?;
            return Ok(true);
        };
        if offset.checked_add(len).is_none_or(|end| end > region.bytes) {
            return Err(LinkError::Garbled);
        }
        let in_host = region.in_host_at(resources.context.rank);
        let place = in_host.unwrap_or(region.start.0).wrapping_add(offset);
        let (to, from) = match request {
            Request::Read { .. } => (reply, place.cast_const()),
            _ => (place, message.payload),
        };
        // SAFETY: the range is within the window, and the slots are this thread's for now.
        let copied = unsafe { resources.copy_by(in_host.is_some(), to, from, len) };
        if let Err(error) = copied {
            let problem =
                format!("the device failed in an access to window {}: {error}", region.number);
            resources.context.fail(FailureKind::System.because(problem));
            return Ok(false);
        }
        // SAFETY: the slot was reserved for this length.
        unsafe { self.replies.publish(reply_len, &message.fingerprint, watch) }?;
        self.pending_signal = then_signal.map(|counter| (region, counter));
        Ok(true)
    }

    fn end(&self, resources: &WindowResources, registry: &Registry, error: LinkError) {
        if matches!(error, LinkError::Garbled | LinkError::Tampered) {
            resources.context.fail(Failure::of_loss(self.rank as u32, error, "a window"));
        } else {
            registry.note_lost_peer(self.rank, &error);
        }
    }
}
