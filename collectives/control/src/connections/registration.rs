//! Registered memory, which its owner asks a peer to map.
//!
//! The owner sends each piece over a connection of its own, and gets the peer's address for it. The peer
//! closes that connection once it has unmapped them all.

use std::io::Read;
use std::net::Shutdown;
use std::num::NonZeroU64;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyccl_hal::ExportedMemory;
use anyccl_os::descriptor;
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};

use super::request::connect_to;
use crate::net::socket::{Socket, can_spare, encode};
use crate::net::thread::run_blocking;
use crate::protocol::{MESSAGE_LIMIT, RegistrationStep, Request};
use crate::state::CommState;

/// A peer's driver may map nothing until the owner has joined a call, so the owner does not wait for good.
pub const ANSWER_WITHIN: Duration = Duration::from_secs(5);

/// The owner's end, towards one peer.
#[derive(Debug)]
pub struct Offer {
    /// The rank that maps the pieces.
    pub peer: u32,
    /// Its address for the start of each. It has none for any further ones.
    pub addresses: Vec<u64>,
    socket: UnixStream,
    comm: Weak<CommState>,
}

impl Offer {
    pub(crate) async fn open(comm: Arc<CommState>, peer: u32) -> Option<Self> {
        let socket = connect_to(&comm, peer).await.ok()?;
        socket.send(&Request::Registration, None).await.ok()?;
        let socket = UnixStream::from(Some(socket.into_fd()).filter(can_spare)?);
        socket.set_nonblocking(false).ok()?;
        Some(Self { peer, addresses: Vec::new(), socket, comm: Arc::downgrade(&comm) })
    }

    /// The socket has space, since each step is answered before the next.
    fn send(&self, step: &RegistrationStep, passed: Option<&OwnedFd>) -> bool {
        let send = |bytes: Vec<u8>| descriptor::send(&self.socket, &bytes, passed.map(AsFd::as_fd));
        encode(step).and_then(send).is_ok()
    }

    /// Has those peers map a piece that have mapped all `earlier` ones, and says whether any did.
    pub fn extend(
        offers: &mut [Self],
        earlier: usize,
        piece: &ExportedMemory,
        id: Option<NonZeroU64>,
    ) -> bool {
        let step = RegistrationStep::Map(piece.bytes.clone(), id);
        let is_asked = |it: &&mut Self| {
            it.addresses.len() == earlier && it.send(&step, piece.descriptor.as_ref())
        };
        let deadline = Instant::now() + ANSWER_WITHIN;
        for offer in Vec::from_iter(offers.iter_mut().filter(is_asked)) {
            let (mut answer, socket) = ([0; 8], &mut offer.socket);
            let left =
                deadline.saturating_duration_since(Instant::now()).max(Duration::from_millis(1));
            let read =
                socket.set_read_timeout(Some(left)).and_then(|()| socket.read_exact(&mut answer));
            if read.is_ok() && answer != [0; 8] {
                offer.addresses.push(u64::from_ne_bytes(answer));
            }
        }
        offers.iter().any(|offer| offer.addresses.len() > earlier)
    }

    /// Says that no call will refer to the memory again. One that has failed may have left a reference
    /// unread, so the peer then keeps the memory mapped for as long as it has the communicator.
    pub fn withdraw(&self) {
        if self.comm.upgrade().is_some_and(|comm| !comm.status.has_failed()) {
            self.send(&RegistrationStep::Withdraw, None);
        }
        let _ = self.socket.shutdown(Shutdown::Write);
    }

    /// Whether the peer has unmapped it all, or died, so that the memory may be freed.
    pub fn has_ended(&self) -> bool {
        // An answer that came too late is in the way.
        let read = recv(&self.socket, &mut [0; 8], RecvFlags::DONTWAIT);
        !matches!(read, Ok((1.., _)) | Err(Errno::AGAIN | Errno::INTR))
    }
}

/// The peer's end. It ends with the communicator, unless the owner withdraws.
pub async fn map_registered(comm: Arc<CommState>, mut socket: Socket) {
    let guard = socket.duplicate().ok().filter(can_spare).map(Arc::new);
    let Some((exporter, guard)) = comm.exporter.clone().zip(guard) else { return };
    let mut mappings = Vec::new();
    while let Ok(step) = socket.receive(MESSAGE_LIMIT).await {
        let RegistrationStep::Map(bytes, id) = step else { return };
        let piece = ExportedMemory { bytes, descriptor: socket.take_descriptor() };
        let (exporter, guard) = (exporter.clone(), guard.clone());
        let mapped = run_blocking(move || exporter.map(&piece, id, guard)).await.ok().flatten();
        let (address, mapping) = mapped.unzip();
        mappings.extend(mapping);
        let _ = socket.write(&address.unwrap_or(0).to_ne_bytes(), None).await;
    }
    if !mappings.is_empty() {
        std::future::pending().await
    }
}
