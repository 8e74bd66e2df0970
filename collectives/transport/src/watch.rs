//! Sleeping until a link can move again.

use std::io;
use std::mem::{self, ManuallyDrop};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{self, EventfdFlags, PollFd, PollFlags, Timespec};
use smallvec::SmallVec;

use crate::Connection;

/// Bounds the delay when a wake-up is missed: a sender looks for a sleeper without a fence, two
/// threads can sleep on one socket, and an abort only sets a word.
const LONGEST_SLEEP: Duration = Duration::from_millis(20);
/// The same for a wait that nothing will signal at all.
const LONGEST_BLIND_SLEEP: Duration = Duration::from_millis(1);
/// The same where the wait may end in a transfer that nothing else can start.
const LONGEST_NAP: Duration = Duration::from_micros(100);
/// A sleep on no more sockets than this allocates nothing.
const USUAL_SOCKETS: usize = 8;

/// Goes along with a round of polling, and learns whether anything moved and what is blocked.
///
/// A spinning round leaves it unarmed, and costs nothing. In an armed round, each link that is
/// blocked asks its peer for a wake-up, and the thread can then [`sleep`](Self::sleep).
#[derive(Debug, Default)]
pub struct Watch {
    armed: bool,
    blind: bool,
    naps: bool,
    stays_awake: bool,
    progress: u64,
    pub(crate) patience: u32,
    sockets: ManuallyDrop<Sockets>,
}

type Sockets = SmallVec<[(Arc<Connection>, PollFlags); USUAL_SOCKETS]>;

impl Drop for Watch {
    /// Most never sleep, and a tiny call's time shows even an empty list's destructor.
    #[inline(always)]
    fn drop(&mut self) {
        if !self.sockets.is_empty() || self.sockets.spilled() {
            drop(mem::take(&mut *self.sockets));
        }
    }
}

impl Watch {
    /// A watch under which an empty ring is read up to `patience` times more before the round moves
    /// on. That sees a message sooner than another round would, but holds up any other work.
    #[inline]
    pub fn with_patience(patience: u32) -> Self {
        let (armed, blind, naps, stays_awake) = Default::default();
        Self { armed, blind, naps, stays_awake, progress: 0, patience, sockets: Default::default() }
    }

    /// Changes that.
    #[inline]
    pub fn set_patience(&mut self, patience: u32) {
        self.patience = patience;
    }

    /// Makes the next round an armed one.
    pub fn arm(&mut self) {
        self.armed = true;
    }

    /// Whether this round is armed.
    #[inline]
    pub fn is_armed(&self) -> bool {
        self.armed
    }

    /// Notes a wait for something that gives no wake-up.
    #[inline]
    pub fn poll_on_timer(&mut self) {
        self.blind |= self.armed;
    }

    /// Notes such a wait that should not be overslept by much.
    pub fn nap(&mut self) {
        self.naps |= self.armed;
    }

    /// Notes one that should not be overslept at all.
    pub fn stay_awake(&mut self) {
        self.stays_awake = true;
    }

    /// Whether a round has asked for that since the last time.
    #[inline]
    pub fn take_stay_awake(&mut self) -> bool {
        mem::take(&mut self.stays_awake)
    }

    /// Whether the sleep after this round will be short, for such a wait.
    pub fn is_on_timer(&self) -> bool {
        self.blind
    }

    /// Notes that something moved.
    #[inline]
    pub fn note_progress(&mut self) {
        self.progress += 1;
    }

    /// The same if `bytes` is not zero, which it gives back.
    pub(crate) fn note_bytes(&mut self, bytes: usize) -> usize {
        self.progress += u64::from(bytes > 0);
        bytes
    }

    /// A number that grows whenever something moves.
    #[inline]
    pub fn progress(&self) -> u64 {
        self.progress
    }

    /// Has the sleep end at these events on a link's socket, or when the peer hangs up.
    pub fn add(&mut self, connection: &Arc<Connection>, events: PollFlags) {
        if self.sockets.len() == USUAL_SOCKETS {
            self.merge_sockets();
        }
        self.sockets.push((connection.clone(), events | PollFlags::RDHUP));
    }

    /// Leaves one link for each socket. `poll` refuses more entries than a process may have descriptors.
    fn merge_sockets(&mut self) {
        let number = |connection: &Connection| connection.as_fd().as_raw_fd();
        self.sockets.sort_unstable_by_key(|(connection, _)| number(connection));
        self.sockets.dedup_by(|(connection, events), (kept, kept_events)| {
            let is_same = number(connection) == number(kept);
            if is_same {
                *kept_events |= *events;
            }
            is_same
        });
    }

    /// Ends an armed round by sleeping for at most `limit`, or until a blocked link stirs or `doorbell`
    /// rings. With a limit of zero it only finds out which peers have hung up.
    pub fn sleep(&mut self, limit: Duration, doorbell: Option<&Doorbell>) {
        let limit = limit.min(if self.blind { LONGEST_BLIND_SLEEP } else { LONGEST_SLEEP });
        let limit = if mem::take(&mut self.naps) { limit.min(LONGEST_NAP) } else { limit };
        self.merge_sockets();
        let sockets = self.sockets.iter().map(|(socket, events)| PollFd::new(socket, *events));
        let mut polled: SmallVec<[_; USUAL_SOCKETS]> = sockets
            .chain(doorbell.map(|doorbell| PollFd::new(&doorbell.0, PollFlags::IN)))
            .collect();
        let timeout = Timespec { tv_sec: 0, tv_nsec: limit.subsec_nanos().into() };
        // An interrupted sleep is only a shorter one.
        let _ = event::poll(&mut polled, Some(&timeout));
        for ((socket, _), polled) in self.sockets.iter().zip(&polled) {
            socket.notice(polled.revents());
        }
        doorbell.inspect(|doorbell| doorbell.silence());
        drop(polled);
        self.sockets.clear();
        (self.armed, self.blind) = (false, false);
    }
}

/// Wakes a thread of this process from its sleep.
#[derive(Debug)]
pub struct Doorbell(OwnedFd);

impl Doorbell {
    /// A doorbell that has not rung.
    pub fn new() -> io::Result<Self> {
        Ok(Self(event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    /// Ends the present sleep, or the next one.
    pub fn ring(&self) {
        // It can fail only when the count is full, and then it is ringing already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Sleeps until it rings, a signal arrives or the limit has passed.
    pub fn wait(&self, limit: Option<Duration>) {
        let timeout = limit.and_then(|limit| Timespec::try_from(limit).ok());
        let _ = event::poll(&mut [PollFd::new(&self.0, PollFlags::IN)], timeout.as_ref());
        self.silence();
    }

    pub(crate) fn silence(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;
    use crate::{LinkError, LinkSocket};

    #[test]
    fn links_on_one_socket_are_polled_once_and_all_see_it_hang_up() {
        let [(a, hangs_up), (b, _stays)] = [(); 2].map(|()| UnixStream::pair().unwrap());
        let sockets = [a, b].map(|socket| LinkSocket::shared(socket.into(), 0));
        let link =
            |tag: usize| Arc::new(Connection::new(sockets[tag % 2].clone(), tag as u64, None));
        let links: Vec<_> = (0..2000).map(link).collect();
        let mut watch = Watch::default();
        watch.add(&links[0], PollFlags::OUT);
        links.iter().for_each(|link| watch.add(link, PollFlags::IN));
        assert!(!watch.sockets.spilled());
        watch.merge_sockets();
        let mut writes: Vec<_> = watch
            .sockets
            .iter()
            .map(|it| it.1 == PollFlags::IN | PollFlags::OUT | PollFlags::RDHUP)
            .collect();
        writes.sort_unstable();
        assert_eq!(writes, [false, true]);
        rustix::net::shutdown(&hangs_up, rustix::net::Shutdown::Both).unwrap();
        watch.sleep(Duration::ZERO, None);
        for (tag, link) in links.iter().enumerate() {
            assert_eq!(link.ended(), (tag % 2 == 0).then_some(LinkError::Closed));
        }
    }
}
