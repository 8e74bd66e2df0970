//! What a rank keeps from one shrink to the next, and the way to the task that runs them.

use std::sync::mpsc::SyncSender;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use anyccl_os::lock;
use tokio::sync::mpsc::UnboundedSender;

use super::marker::Marker;
use crate::diagnosis::Departure;
use crate::net::socket::Socket;
use crate::protocol::shrink::{EncodedInfo, Message, Outcome, Reason, ShrinkRequest};

#[derive(Default)]
pub struct Shrinks {
    /// The way to the shrink task, which starts when it is first needed.
    pub task: OnceLock<UnboundedSender<ShrinkEvent>>,
    /// Set once this rank has gone on, and others have been left out.
    pub own_marker: OnceLock<Option<Arc<Marker>>>,
    /// Those of the communicators that this one comes from.
    markers: Mutex<Vec<Arc<Marker>>>,
}

impl Shrinks {
    pub fn has_gone_on(&self) -> bool {
        self.own_marker.get().is_some()
    }

    pub fn inherit(&self, parent: &Self) {
        let mut markers = lock(&parent.markers).clone();
        markers.extend(parent.own_marker.get().cloned().flatten());
        *lock(&self.markers) = markers;
    }

    pub fn hear_of(&self, departure: &Departure) {
        self.task.get().map(|task| task.send(ShrinkEvent::Departed(departure.clone())));
    }
}

/// This rank's own call.
pub struct ShrinkCall {
    /// `None` if it takes no part in the new communicator, and so wants no reply.
    pub info: Option<EncodedInfo>,
    /// As in its [`Entry`](crate::protocol::shrink::Entry).
    pub calls: u64,
    /// The same, unless the parent has failed only by this rank's own abort. That is no sign that
    /// the others have moved on.
    pub progress: u64,
    pub exclude: Vec<u32>,
    pub allows_minority: bool,
    pub timeout: Duration,
    pub reply: SyncSender<Outcome<EncodedInfo>>,
}

pub enum ShrinkEvent {
    Called(Box<ShrinkCall>),
    Connected(ShrinkRequest, Socket),
    Received(ShrinkRequest, Box<Message<EncodedInfo>>),
    Lost { round: u64, peer: u32, reason: Reason },
    Departed(Departure),
    LeftOut { round: u64 },
}
