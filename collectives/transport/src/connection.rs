//! A link's use of its socket.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU32, Ordering, fence};
use std::sync::{Arc, Mutex};
use std::{fmt, io};

use anyccl_os::descriptor::SEND_FLAGS;
use anyccl_os::lock;
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, Shutdown};

use crate::{Cipher, LinkError, LinkSocket, Ring};

/// Which way a stripe carries data, as seen from this rank.
#[derive(Clone, Copy, Debug)]
pub enum Direction {
    /// To the peer.
    Outgoing,
    /// From it.
    Incoming,
}

/// The further sockets of a TCP link. Each carries data one way, from the rank that dialed it.
#[derive(Default)]
struct Stripes {
    /// For each direction, in the order in which they were added.
    sockets: [Vec<Arc<Connection>>; 2],
    ask: Option<Box<dyn FnOnce() + Send>>,
    has_ended: bool,
}

impl fmt::Debug for Stripes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.sockets.fmt(f)
    }
}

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
    stripes: Mutex<Stripes>,
}

impl Connection {
    pub(crate) fn new(socket: Arc<LinkSocket>, tag: u64, shared: Option<[Ring; 2]>) -> Self {
        socket.add_link(tag);
        Self { socket, tag, shared, stripes: Mutex::default() }
    }

    /// Has `ask` called, on the thread that sends, if this end comes to send enough for stripes to pay.
    pub fn on_need_for_stripes(&self, ask: impl FnOnce() + Send + 'static) {
        lock(&self.stripes).ask = Some(Box::new(ask));
    }

    pub(crate) fn ask_for_stripes(&self) {
        let ask = lock(&self.stripes).ask.take();
        ask.into_iter().for_each(|ask| ask());
    }

    /// Gives a TCP link another socket, unless the link has ended, and says whether it did. The end
    /// that receives on it must add it first.
    pub fn add_stripe(&self, direction: Direction, socket: Arc<LinkSocket>) -> bool {
        let mut stripes = lock(&self.stripes);
        if !stripes.has_ended {
            stripes.sockets[direction as usize].push(Self::new(socket, 0, None).into());
        }
        !stripes.has_ended
    }

    /// The `nth` that was added in one direction.
    pub(crate) fn stripe(&self, direction: Direction, nth: usize) -> Option<Arc<Self>> {
        lock(&self.stripes).sockets[direction as usize].get(nth).cloned()
    }

    pub(crate) fn take_cipher(&self) -> Option<Cipher> {
        lock(&self.socket.cipher).take()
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
            let mut stripes = lock(&self.stripes);
            stripes.has_ended = true;
            stripes.sockets[Direction::Outgoing as usize].iter().for_each(|it| it.announce_end());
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
