//! A link's use of its socket.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering, fence};

use anyccl_os::descriptor::SEND_FLAGS;
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, Shutdown};

use crate::{LinkError, LinkSocket, Ring};

/// Over TCP the socket carries the messages, and beside libfabric a greeting. Over shared memory it
/// wakes a sleeping peer, and passes the files that messages refer to. In each case the kernel closes it
/// when the peer dies, which is how the link finds out.
#[derive(Debug)]
pub struct Connection {
    socket: Arc<LinkSocket>,
    /// Tells this link from the others on the socket.
    tag: u64,
    /// The outgoing and the incoming ring, if the peer shares them.
    shared: Option<[Ring; 2]>,
}

impl Connection {
    pub(crate) fn new(socket: Arc<LinkSocket>, tag: u64, shared: Option<[Ring; 2]>) -> Self {
        socket.add_link(tag);
        Self { socket, tag, shared }
    }

    /// Raises the abort word and wakes the peer. What has been sent can still be received.
    pub fn abort(&self) {
        for ring in self.shared.iter().flatten() {
            ring.flags().aborted.store(1, Ordering::Release);
        }
        self.announce_end();
    }

    /// Wakes the peer, once the rings say that the link has ended.
    fn announce_end(&self) {
        let Some([outgoing, incoming]) = self.shared.as_ref().filter(|_| self.socket.is_shared)
        else {
            // A child that was made without `fork` may have a copy, and closing would then tell nothing.
            let _ = net::shutdown(self, Shutdown::Write);
            return;
        };
        // The peer has a fence between saying that it sleeps and looking at the rings.
        fence(Ordering::SeqCst);
        let sleepers = [&outgoing.flags().reader_asleep, &incoming.flags().writer_asleep];
        if sleepers.iter().any(|asleep| asleep.load(Ordering::Relaxed) != 0) {
            self.wake_peer();
        }
    }

    /// Why nothing more will come. Whatever the peer did before that is visible once this says so.
    pub fn ended(&self) -> Option<LinkError> {
        let is_set = |word: &AtomicU32| word.load(Ordering::Acquire) != 0;
        let rings = || self.shared.iter().flatten();
        let is_closed = self.socket.has_hung_up() || rings().any(|it| is_set(&it.flags().closed));
        if rings().any(|it| is_set(&it.flags().aborted)) {
            return Some(LinkError::Aborted);
        }
        is_closed.then_some(LinkError::Closed)
    }

    #[cold]
    pub(crate) fn wake_peer(&self) {
        self.socket.wake_peer();
    }

    /// Takes in what `poll` said of the socket.
    pub(crate) fn notice(&self, events: PollFlags) {
        if events.intersects(PollFlags::RDHUP | PollFlags::HUP | PollFlags::ERR) {
            self.socket.note_hang_up();
        }
        if self.shared.is_some() && events.contains(PollFlags::IN) {
            self.socket.drain();
        }
    }

    /// Sends the byte with which a link over libfabric starts, and says whether that went.
    pub(crate) fn greet(&self, byte: u8) -> Result<bool, LinkError> {
        Ok(bytes_moved(net::send(self, &[byte], SEND_FLAGS))? > 0)
    }

    /// Reads the peer's, if it is there.
    pub(crate) fn take_greeting(&self) -> Result<Option<u8>, LinkError> {
        let mut byte = [0];
        let received = net::recv(self, &mut byte, RecvFlags::DONTWAIT);
        Ok((bytes_moved(received.map(|(bytes, _)| bytes))? > 0).then_some(byte[0]))
    }

    /// Sends a descriptor, and says whether it went.
    pub(crate) fn pass(&self, descriptor: BorrowedFd<'_>) -> bool {
        self.socket.pass(self.tag, descriptor)
    }

    /// The next descriptor that the peer has passed.
    pub(crate) fn take_passed(&self) -> io::Result<OwnedFd> {
        self.socket.take_passed(self.tag)
    }

    /// The peer's process, if it has a number here.
    pub(crate) fn peer_process(&self) -> Option<libc::pid_t> {
        self.socket.peer_process()
    }
}

/// How many bytes a system call on a link's socket moved. With none, it should be tried again later.
pub(crate) fn bytes_moved(outcome: Result<usize, Errno>) -> Result<usize, LinkError> {
    match outcome {
        Ok(0) | Err(Errno::PIPE | Errno::CONNRESET) => Err(LinkError::Closed),
        Ok(bytes) => Ok(bytes),
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        Err(errno) => Err(LinkError::Unreachable(errno.to_string())),
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if self.socket.is_shared {
            self.socket.remove_link(self.tag);
            for ring in self.shared.iter().flatten() {
                ring.flags().closed.store(1, Ordering::Release);
            }
        }
        self.announce_end();
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
