//! What a transport implements: moving the slots of a link's rings between two ranks.

use std::fmt::Debug;
use std::sync::Arc;

use crate::{Connection, Fingerprint, LinkError, Ring, RingMemory, Watch};

anyccl_hal::keywords! {
    /// What carries data between two ranks.
    #[non_exhaustive]
    pub enum TransportKind ("transport") {
        /// Shared memory within a host. Between hosts, libfabric if every rank has the same RDMA
        /// provider and that passes a test, and else TCP.
        Auto = "auto",
        /// Shared memory.
        Shm = "shm",
        /// TCP, even within a host.
        Tcp = "tcp",
        /// libfabric, even within a host, and with a software provider if there is no other.
        Ofi = "ofi",
    }
}

/// What is known of a link before it opens. Its two ranks know the same, each from its own side.
#[derive(Clone, Copy, Debug)]
pub struct Path<'a> {
    /// What the ranks have agreed on for this pair: never `Auto`.
    pub kind: TransportKind,
    /// Whether each rank's device can write into the other's memory.
    pub has_peer_access: bool,
    /// The peer's libfabric address, if it has one.
    pub fabric_address: &'a [u8],
    /// Whether either end may come to keep its payloads in device memory, for its network card.
    pub may_use_device_memory: bool,
    /// Numbers for the outgoing and the incoming direction, which only the job knows. Their low bits
    /// differ from those of any other direction that ends at the same rank.
    pub ids: [u64; 2],
}

/// One rank's parts of a link that is being opened.
#[derive(Clone, Debug)]
pub struct Wiring {
    /// The ring that this rank's sender writes.
    pub outgoing: Ring,
    /// The ring that its receiver reads.
    pub incoming: Ring,
    /// The authenticated socket to the peer, which closes if that dies.
    pub connection: Arc<Connection>,
}

/// A way between ranks. A link takes the first [registered](crate::transports::all) one that reaches
/// its peer.
pub trait Transport: Debug + Send + Sync {
    /// Whether it can carry a link on this path. Both ranks must get the same answer.
    fn reaches(&self, path: &Path<'_>) -> bool;

    /// Where its links' rings lie.
    fn memory(&self) -> RingMemory;

    /// Opens this rank's end. It must not wait for the peer's. An error fails the communicator.
    fn connect(&self, path: &Path<'_>, wiring: Wiring) -> Result<Directions, String>;
}

/// A transport's work for the two directions of a link.
pub type Directions = (Box<dyn Outbound>, Box<dyn Inbound>);

/// How an end that is blocked gets to sleep.
pub trait Wakeup: Debug + Send {
    /// Adds what will end the sleep to `watch`, and says whether the link has ended. The end then
    /// looks at its ring once more.
    fn arm(&self, watch: &mut Watch) -> Option<LinkError>;

    /// The end has published or released a slot, and found the ring's other side marked as asleep.
    fn wake(&self) {}
}

/// Takes published slots from the outgoing ring to the peer. A shared ring needs no such work.
pub trait Outbound: Wakeup {
    /// Does what it can without waiting, and says whether all that was published will now arrive
    /// with no more help.
    fn progress(&mut self, _watch: &mut Watch) -> Result<bool, LinkError> {
        Ok(true)
    }

    /// Whether it has [`gather`](Self::gather), and reads slots only when it is called.
    fn can_gather(&self) -> bool {
        false
    }

    /// Sends the slot that was published last, whose payload is still at `source`. It says how many
    /// of those bytes have gone, and finds the others in the slot later.
    ///
    /// # Safety
    ///
    /// `source` has the slot's length in bytes, which are too many to be inline.
    unsafe fn gather(
        &mut self,
        _slot: usize,
        _source: *const u8,
        _watch: &mut Watch,
    ) -> Result<usize, LinkError> {
        Ok(0)
    }

    /// Makes sure that no more of the ring is read, except by calls to `progress`.
    fn poison(&self) {}
}

/// Publishes the peer's messages in the incoming ring, in order. A shared ring needs no such work.
pub trait Inbound: Wakeup {
    /// Does what it can without waiting. It may put the next payload at the destination.
    ///
    /// # Safety
    ///
    /// The destination has space for its length, which is too long to be inline. Until a message is
    /// published, every call has the same one.
    unsafe fn progress(
        &mut self,
        _destination: Option<&mut Destination<'_>>,
        _watch: &mut Watch,
    ) -> Result<(), LinkError> {
        Ok(())
    }
}

/// Where the receiver wants the next payload, if that is the one that it expects.
#[derive(Debug)]
pub struct Destination<'a> {
    /// The expected call.
    pub fingerprint: &'a Fingerprint,
    /// The expected length.
    pub len: usize,
    /// Where the bytes go.
    pub place: *mut u8,
    /// Set by whoever has put them there.
    pub is_filled: bool,
}

impl Destination<'_> {
    /// Whether it is for a message with this header.
    pub fn expects(&self, len: usize, fingerprint: &Fingerprint) -> bool {
        self.len == len && self.fingerprint.matches(fingerprint)
    }
}
