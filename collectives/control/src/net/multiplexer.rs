//! Many exchanges of messages over one Unix connection, each of which ends by itself.
//!
//! Any thread may write. What the socket does not take at once waits in a backlog, so nothing is lost
//! to a reader that is slow or stopped, and no writer blocks.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};
use std::time::Duration;

use anyccl_os::{descriptor, lock};
use anyccl_transport::{Arena, LinkSocket};
use rustix::io::Errno;
use rustix::net::sockopt::set_socket_send_buffer_size;
use rustix::net::{self, Shutdown};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

use super::id::Id;
use super::socket::{check_length, closed, decode, encode};

/// A longer message is cut to this, which is more than any receiver accepts.
const MOST_MESSAGE_BYTES: usize = 256 << 10;
const MOST_FRAME_BYTES: usize = MOST_MESSAGE_BYTES + 64;
/// Less than the kernel allows, which leaves space for the [last frames](Multiplexer::flush_at_end).
const USUAL_SEND_BUFFER: usize = 64 << 10;
/// For [urgent frames](Substream::flush), each of which takes hundreds of bytes there. The last ones
/// go together, and so need less.
const URGENT_SEND_BUFFER: usize = 2 * USUAL_SEND_BUFFER;
/// Each offer of a link holds a descriptor until it is answered.
const MOST_OFFERS: usize = 8;
/// The kernel may lack memory, or have too many descriptors in flight.
const SHORTAGE_RETRY: Duration = Duration::from_millis(20);

#[derive(Default, Serialize, Deserialize)]
pub struct Frame {
    substream: u64,
    /// The endpoint that the substream is for, in its first frame.
    opens: Option<Id>,
    message: Option<Vec<u8>>,
    has_descriptor: bool,
    is_last: bool,
}

type Message = (Vec<u8>, Option<OwnedFd>);

/// What has come for a substream. A channel would take over a kilobyte for each.
#[derive(Default)]
struct Inbox {
    messages: VecDeque<Message>,
    reader: Option<Waker>,
    /// Whether either end has ended the substream.
    has_ended: bool,
}

impl Inbox {
    fn add(&mut self, message: Option<Message>, is_last: bool) {
        self.messages.extend(message);
        self.has_ended |= is_last;
        self.reader.take().into_iter().for_each(Waker::wake);
    }
}

/// One rank's end of the connection.
pub struct Multiplexer {
    socket: OwnedFd,
    /// A second socket, since threads that wait for a link sleep on it.
    links: Arc<LinkSocket>,
    arena: Arena,
    state: Mutex<State>,
    has_backlog: Notify,
    offers: Arc<Semaphore>,
}

struct State {
    /// One end has the odd numbers, and the other the even ones from 2.
    next_substream: u64,
    inboxes: HashMap<u64, Inbox>,
    /// A descriptor goes with the first of its bytes.
    backlog: VecDeque<(Vec<u8>, Option<Arc<OwnedFd>>)>,
    has_ended: bool,
}

impl Multiplexer {
    pub fn new(socket: OwnedFd, for_links: OwnedFd, has_dialed: bool) -> Arc<Self> {
        let _ = set_socket_send_buffer_size(&socket, USUAL_SEND_BUFFER);
        let process = descriptor::peer_credentials(&socket).map_or(0, |peer| peer.pid);
        let (inboxes, backlog, has_ended) = Default::default();
        let next_substream = 1 + u64::from(has_dialed);
        let state = Mutex::new(State { next_substream, inboxes, backlog, has_ended });
        let links = LinkSocket::shared(for_links, process);
        let (arena, has_backlog) = Default::default();
        let offers = Arc::new(Semaphore::new(MOST_OFFERS));
        Arc::new(Self { socket, links, arena, state, has_backlog, offers })
    }

    /// A substream to an endpoint of the peer's, which hears of it with the first message.
    pub fn open(self: &Arc<Self>, endpoint: Id) -> Substream {
        let mut state = lock(&self.state);
        let id = state.next_substream;
        state.next_substream += 2;
        self.add(&mut state, id, Some(endpoint))
    }

    fn add(self: &Arc<Self>, state: &mut State, id: u64, opens: Option<Id>) -> Substream {
        state.inboxes.insert(id, Inbox { has_ended: state.has_ended, ..Inbox::default() });
        Substream { multiplexer: self.clone(), id, opens, descriptor: None }
    }

    /// Carries frames until the connection ends. `accept` gets the substreams that the peer opens.
    pub async fn run(self: Arc<Self>, accept: impl Fn(Id, Substream)) {
        // SAFETY: the descriptor is borrowed for as long as it is registered.
        if let Ok(socket) = unsafe { AsyncFd::register(self.socket.as_fd()) } {
            tokio::select! {
                _ = self.read_frames(&socket, accept) => {}
                _ = self.write_backlog(&socket) => {}
            }
        }
        let mut state = lock(&self.state);
        (state.backlog, state.has_ended) = (VecDeque::new(), true);
        state.inboxes.values_mut().for_each(|inbox| inbox.add(None, true));
        let _ = net::shutdown(&self.socket, Shutdown::Both);
        self.links.hang_up();
    }

    async fn read_frames(
        self: &Arc<Self>,
        socket: &AsyncFd<BorrowedFd<'_>>,
        accept: impl Fn(Id, Substream),
    ) -> io::Result<()> {
        let (mut unread, mut descriptors, mut space) = (Vec::new(), VecDeque::new(), [0; 4096]);
        loop {
            let mut keep = |passed| descriptors.push_back(passed);
            let read = |fd: &BorrowedFd<'_>| descriptor::receive(fd, &mut space, &mut keep);
            match socket.async_io(Interest::READABLE, read).await? {
                0 => return Ok(()),
                len => unread.extend_from_slice(&space[..len]),
            }
            let mut rest = unread.as_slice();
            while let Some((len, after)) = rest.split_first_chunk()
                && let len = check_length(u32::from_le_bytes(*len) as usize, MOST_FRAME_BYTES)?
                && let Some((bytes, after)) = after.split_at_checked(len)
            {
                let frame: Frame = decode(bytes)?;
                let passed = frame.has_descriptor.then(|| descriptors.pop_front().flatten());
                if let Some((endpoint, substream)) = self.take_in(frame, passed.flatten()) {
                    accept(endpoint, substream);
                }
                rest = after;
            }
            unread.drain(..unread.len() - rest.len());
        }
    }

    /// Gives the substream that the frame opens, if it does.
    fn take_in(self: &Arc<Self>, frame: Frame, passed: Option<OwnedFd>) -> Option<(Id, Substream)> {
        let (id, mut state) = (frame.substream, lock(&self.state));
        let opened = frame.opens.map(|endpoint| (endpoint, self.add(&mut state, id, None)));
        if let Some(inbox) = state.inboxes.get_mut(&id) {
            inbox.add(frame.message.map(|bytes| (bytes, passed)), frame.is_last);
        }
        opened
    }

    async fn write_backlog(&self, socket: &AsyncFd<BorrowedFd<'_>>) {
        loop {
            self.has_backlog.notified().await;
            // A peer that has closed may have left frames, so only the reader ends the connection.
            let flush = |_: &BorrowedFd<'_>| self.flush(&mut lock(&self.state));
            while socket.async_io(Interest::WRITABLE, flush).await.is_err() {
                tokio::time::sleep(SHORTAGE_RETRY).await;
            }
        }
    }

    fn flush(&self, State { backlog, .. }: &mut State) -> io::Result<()> {
        while let Some((bytes, passed)) = backlog.front_mut() {
            let sent = descriptor::send(&self.socket, bytes, passed.as_ref().map(AsFd::as_fd))?;
            bytes.drain(..sent);
            *passed = None;
            if bytes.is_empty() {
                backlog.pop_front();
            }
        }
        Ok(())
    }

    /// For a rank that is about to end, whose goodbyes must not be left in the backlog.
    pub fn flush_at_end(&self) {
        self.flush_with_buffer(i32::MAX as usize / 2);
    }

    fn flush_with_buffer(&self, bytes: usize) {
        let state = &mut lock(&self.state);
        if self.flush(state).is_err() {
            let _ = set_socket_send_buffer_size(&self.socket, bytes);
            let _ = self.flush(state);
            let _ = set_socket_send_buffer_size(&self.socket, USUAL_SEND_BUFFER);
        }
    }

    fn write(&self, frame: &Frame, passed: Option<&Arc<OwnedFd>>) -> io::Result<()> {
        let (bytes, mut state) = (encode(frame)?, lock(&self.state));
        let inbox = state.inboxes.get_mut(&frame.substream).filter(|inbox| !inbox.has_ended);
        inbox.ok_or(ErrorKind::BrokenPipe)?.has_ended = frame.is_last;
        let sent = match state.backlog.is_empty() {
            true => match descriptor::send(&self.socket, &bytes, passed.map(AsFd::as_fd)) {
                Err(error) if is_temporary(&error) => 0,
                sent => sent?,
            },
            false => 0,
        };
        if sent < bytes.len() {
            match (passed.filter(|_| sent == 0).cloned(), state.backlog.back_mut()) {
                (None, Some((earlier, _))) => earlier.extend_from_slice(&bytes),
                (passed, _) => state.backlog.push_back((bytes[sent..].into(), passed)),
            }
            self.has_backlog.notify_one();
        }
        Ok(())
    }
}

fn is_temporary(error: &io::Error) -> bool {
    let errno = Errno::from_io_error(error);
    matches!(errno, Some(Errno::AGAIN | Errno::TOOMANYREFS | Errno::NOBUFS | Errno::NOMEM))
}

/// One exchange. Dropping it ends it, after what has been sent.
pub struct Substream {
    multiplexer: Arc<Multiplexer>,
    id: u64,
    /// The endpoint that it is for, until the peer has been told.
    opens: Option<Id>,
    /// The one that came with the last message.
    descriptor: Option<OwnedFd>,
}

impl Substream {
    /// The socket for a link that this exchange opens, and the link's tag there.
    pub fn link_socket(&self) -> (Arc<LinkSocket>, u64) {
        (self.multiplexer.links.clone(), self.id)
    }

    /// Where such a link's rings lie.
    pub fn arena(&self) -> &Arena {
        &self.multiplexer.arena
    }

    /// Waits for a turn to offer such a link, which lasts until the result is dropped.
    pub async fn turn_to_offer(&self) -> io::Result<OwnedSemaphorePermit> {
        self.multiplexer.offers.clone().acquire_owned().await.map_err(io::Error::other)
    }

    /// Moves what has been sent into the socket if it can, where it outlasts this process.
    pub fn flush(&self) {
        self.multiplexer.flush_with_buffer(URGENT_SEND_BUFFER);
    }

    pub fn send(
        &mut self,
        message: &impl Serialize,
        passed: Option<&Arc<OwnedFd>>,
        is_last: bool,
    ) -> io::Result<()> {
        let mut message = postcard::to_stdvec(message).map_err(io::Error::other)?;
        message.truncate(MOST_MESSAGE_BYTES);
        let (substream, opens, message) = (self.id, self.opens.take(), Some(message));
        let frame = Frame { substream, opens, message, has_descriptor: passed.is_some(), is_last };
        self.multiplexer.write(&frame, passed)
    }

    /// Receives a message of at most `limit` bytes.
    pub async fn receive<T: DeserializeOwned>(&mut self, limit: usize) -> io::Result<T> {
        let bytes;
        (bytes, self.descriptor) = self.next_message().await.ok_or_else(closed)?;
        check_length(bytes.len(), limit.min(MOST_MESSAGE_BYTES - 1))?;
        decode(&bytes)
    }

    async fn next_message(&self) -> Option<Message> {
        std::future::poll_fn(|context| {
            let mut state = lock(&self.multiplexer.state);
            let Some(inbox) = state.inboxes.get_mut(&self.id) else { return Poll::Ready(None) };
            if inbox.messages.is_empty() && !inbox.has_ended {
                inbox.reader = Some(context.waker().clone());
                return Poll::Pending;
            }
            Poll::Ready(inbox.messages.pop_front())
        })
        .await
    }

    pub fn take_descriptor(&mut self) -> Option<OwnedFd> {
        self.descriptor.take()
    }
}

impl Drop for Substream {
    fn drop(&mut self) {
        let end = Frame { substream: self.id, is_last: true, ..Frame::default() };
        let _ = self.multiplexer.write(&end, None);
        lock(&self.multiplexer.state).inboxes.remove(&self.id);
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

    use super::*;

    fn pair() -> [Arc<Multiplexer>; 2] {
        let [(a, b), (c, d)] = [(); 2].map(|()| UnixStream::pair().unwrap());
        [Multiplexer::new(a.into(), c.into(), true), Multiplexer::new(b.into(), d.into(), false)]
    }

    /// Runs an end, and gives the substreams that its peer opens.
    fn run(end: &Arc<Multiplexer>) -> UnboundedReceiver<Substream> {
        let (accept, accepted) = unbounded_channel();
        tokio::spawn(end.clone().run(move |_, substream| drop(accept.send(substream))));
        accepted
    }

    async fn is_ended(substream: &mut Substream) -> bool {
        substream.receive::<u32>(8).await.is_err_and(|it| it.kind() == ErrorKind::UnexpectedEof)
    }

    #[tokio::test]
    async fn a_backlog_keeps_each_message_with_its_descriptor() {
        let ([ours, theirs], file) = (pair(), Arc::new(tempfile::tempfile().unwrap().into()));
        for number in 0..2000u32 {
            let passed = number.is_multiple_of(100).then_some(&file);
            ours.open([0; 8]).send(&number, passed, false).unwrap();
        }
        assert!(!lock(&ours.state).backlog.is_empty());
        let (_none, mut accepted) = (run(&ours), run(&theirs));
        for number in 0..2000u32 {
            let mut substream = accepted.recv().await.unwrap();
            assert_eq!(substream.receive::<u32>(8).await.unwrap(), number);
            assert_eq!(substream.take_descriptor().is_some(), number.is_multiple_of(100));
            assert!(is_ended(&mut substream).await);
        }
    }

    #[tokio::test]
    async fn the_last_frames_reach_a_peer_that_reads_only_afterwards() {
        let [ours, theirs] = pair();
        (0..3000u32).for_each(|number| ours.open([0; 8]).send(&number, None, true).unwrap());
        ours.flush_at_end();
        drop(ours);
        let (mut unanswered, mut accepted) = (theirs.open([0; 8]), run(&theirs));
        for number in 0..3000 {
            assert_eq!(accepted.recv().await.unwrap().receive::<u32>(8).await.unwrap(), number);
        }
        assert!(is_ended(&mut unanswered).await && is_ended(&mut theirs.open([0; 8])).await);
    }

    #[test]
    fn urgent_frames_pass_a_full_socket_and_leave_space_for_the_last_ones() {
        let [ours, _stopped] = pair();
        let has_backlog = || !lock(&ours.state).backlog.is_empty();
        let mut substream = ours.open([0; 8]);
        while !has_backlog() {
            substream.send(&0u32, None, false).unwrap();
        }
        substream.flush();
        assert!(!has_backlog());
        for number in 0..3000u32 {
            substream.send(&number, None, false).unwrap();
            substream.flush();
        }
        assert!(has_backlog());
        ours.flush_at_end();
        assert!(!has_backlog());
    }

    #[tokio::test]
    async fn a_message_that_is_too_long_fails_only_its_own_substream() {
        let [ours, theirs] = pair();
        let (_none, mut accepted) = (run(&ours), run(&theirs));
        ours.open([0; 8]).send(&vec![1u8; 2 * MOST_FRAME_BYTES], None, true).unwrap();
        ours.open([0; 8]).send(&7u32, None, true).unwrap();
        let long = accepted.recv().await.unwrap().receive::<Vec<u8>>(usize::MAX).await;
        assert_eq!(long.unwrap_err().kind(), ErrorKind::InvalidData);
        assert_eq!(accepted.recv().await.unwrap().receive::<u32>(8).await.unwrap(), 7);
    }
}
