//! Memory that one rank exports and another maps: a link's slots on a device, or a part of a
//! window.
//!
//! A link's slots are the reader's, so that what was sent outlives its sender. The importer asks
//! over a connection of its own, and holds that open for as long as it has the memory mapped.

use std::fmt::Debug;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use anyccl_hal::ExportedMemory;
use anyccl_transport::SlotSize;
use rustix::net;
use rustix::net::Shutdown;
use serde::{Deserialize, Serialize};

use crate::Failure;
use crate::link_key::LinkKey;
use crate::net::socket::{Socket, is_closed};

/// The owner of a rank's device memory.
pub trait Exporter: Debug + Send + Sync {
    /// Exports the slots for the messages that arrive on `link`. It may block.
    fn export(
        &self,
        link: LinkKey,
        size: SlotSize,
        export: Export,
    ) -> Result<ExportedMemory, Failure>;

    /// Maps a piece of a peer's registered memory, if it can. Gives its address, and what unmaps it when
    /// dropped. The peer keeps the memory for as long as `guard` is open. It may block. With an `id`,
    /// the peer may later name the mapping for another use.
    fn map(
        self: Arc<Self>,
        piece: &ExportedMemory,
        id: Option<std::num::NonZeroU64>,
        guard: Arc<OwnedFd>,
    ) -> Option<(u64, Box<dyn Send>)>;
}

/// The owner's handle on exported memory.
#[derive(Debug)]
pub struct Export(OwnedFd);

impl Export {
    /// Whether the importer has dropped its [`Import`], or died, so that the memory may be freed.
    pub fn has_ended(&self) -> bool {
        is_closed(&self.0)
    }
}

/// A peer's request for memory. An [`Export`] keeps the connection open, so if this is dropped with no
/// answer it ends the connection. The peer would otherwise wait until its timeout.
pub(crate) struct ImportRequest {
    socket: Socket,
    is_answered: bool,
}

impl ImportRequest {
    pub fn new(socket: Socket) -> Self {
        Self { socket, is_answered: false }
    }

    pub fn export(&self) -> io::Result<Export> {
        self.socket.duplicate().map(Export)
    }

    pub async fn answer(
        mut self,
        answer: &impl Serialize,
        descriptor: Option<OwnedFd>,
    ) -> io::Result<()> {
        self.socket.send(answer, descriptor.as_ref().map(AsFd::as_fd)).await?;
        self.is_answered = true;
        Ok(())
    }
}

impl Drop for ImportRequest {
    fn drop(&mut self) {
        if !self.is_answered {
            self.socket.stop_writing();
        }
    }
}

/// The importer's handle. The owner keeps the memory until this is dropped.
#[derive(Debug)]
pub struct Import {
    /// What to import.
    pub memory: ExportedMemory,
    socket: OwnedFd,
}

impl Import {
    pub(crate) fn arrived(bytes: Vec<u8>, mut socket: Socket) -> Self {
        let memory = ExportedMemory { bytes, descriptor: socket.take_descriptor() };
        Self { memory, socket: socket.into_fd() }
    }

    /// Whether the owner has dropped its [`Export`], or its process has ended.
    pub fn has_ended(&self) -> bool {
        is_closed(&self.socket)
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        // A child that was made without `fork` may have a copy, and closing would then tell
        // nothing.
        let _ = net::shutdown(&self.socket, Shutdown::Write);
    }
}

/// Something of a window's that the ranks on its host can map, by the window's number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum WindowPart {
    /// Its signal counters.
    Signals(u32),
    /// Its memory.
    Memory(u32),
}

/// What a rank's endpoint needs of its windows. Any thread may call it, and it must not block.
pub trait WindowService: Send + Sync {
    /// `None` if the part is not to be had.
    fn export(&self, part: WindowPart, export: Export) -> Option<ExportedMemory>;

    /// A peer has opened a link.
    fn hear_of_link(&self, link: LinkKey);

    /// The communicator has failed.
    fn hear_of_failure(&self);
}
