//! The socket behind one link, or behind all that two ranks have in their splits.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use anyccl_os::descriptor::{self, SEND_FLAGS, peer_credentials};
use anyccl_os::lock;
use libc::pid_t;
use rustix::net::{self, Shutdown};

use crate::Cipher;

/// For each open link, the descriptors that have come for it, in order. `None` for one that was lost.
type Passed = HashMap<u64, VecDeque<Option<OwnedFd>>>;

/// Between shared rings it carries tags: that of a link with each descriptor, and zeros as wake-ups.
#[derive(Debug)]
pub struct LinkSocket {
    fd: OwnedFd,
    /// Whether links share it. If not, its one link has the tag 0, which takes one byte.
    pub(crate) is_shared: bool,
    /// The peer's process, where the socket itself does not tell.
    process: Option<pid_t>,
    hung_up: AtomicBool,
    passed: Mutex<Passed>,
    /// If the connection is encrypted, until its transport takes this.
    pub(crate) cipher: Mutex<Option<Cipher>>,
}

impl LinkSocket {
    pub(crate) fn own(fd: OwnedFd) -> Arc<Self> {
        Self::with_cipher(fd, None)
    }

    /// The socket of one link or stripe, with its cipher if it is encrypted.
    pub fn with_cipher(fd: OwnedFd, cipher: Option<Cipher>) -> Arc<Self> {
        let ((hung_up, passed), cipher) = (Default::default(), cipher.into());
        Arc::new(Self { fd, is_shared: false, process: None, hung_up, passed, cipher })
    }

    /// A Unix socket for any number of links whose rings are shared with `process`, which is 0 if
    /// that has no number here.
    pub fn shared(fd: OwnedFd, process: pid_t) -> Arc<Self> {
        let (hung_up, passed, cipher) = Default::default();
        Arc::new(Self { fd, is_shared: true, process: Some(process), hung_up, passed, cipher })
    }

    /// Ends all its links, at both ends.
    pub fn hang_up(&self) {
        let _ = net::shutdown(&self.fd, Shutdown::Both);
    }

    pub(crate) fn has_hung_up(&self) -> bool {
        self.hung_up.load(Ordering::Acquire)
    }

    pub(crate) fn note_hang_up(&self) {
        self.hung_up.store(true, Ordering::Release);
    }

    /// `None` if the peer is in a container that cannot be seen into.
    pub(crate) fn peer_process(&self) -> Option<pid_t> {
        let process = self.process.or_else(|| Some(peer_credentials(&self.fd).ok()?.pid));
        process.filter(|&process| process != 0)
    }

    fn tag_bytes(&self) -> usize {
        if self.is_shared { size_of::<u64>() } else { 1 }
    }

    /// Keeps the descriptors that come with this tag from now on.
    pub(crate) fn add_link(&self, tag: u64) {
        lock(&self.passed).insert(tag, VecDeque::new());
    }

    /// Closes those that its link has not taken, which would keep the peer's memory in use.
    pub(crate) fn remove_link(&self, tag: u64) {
        let mut passed = lock(&self.passed);
        passed.remove(&tag);
        while self.read(&mut passed) {}
    }

    pub(crate) fn wake_peer(&self) {
        // A full socket will wake the peer anyway, and a closed one has nobody to wake.
        let _ = net::send(&self.fd, &[0; size_of::<u64>()][..self.tag_bytes()], SEND_FLAGS);
    }

    /// Sends a descriptor, and says whether it went. So few bytes go whole or not at all.
    pub(crate) fn pass(&self, tag: u64, descriptor: BorrowedFd<'_>) -> bool {
        descriptor::send(&self.fd, &tag.to_le_bytes()[..self.tag_bytes()], Some(descriptor)).is_ok()
    }

    /// The next descriptor that the peer has passed with this tag.
    pub(crate) fn take_passed(&self, tag: u64) -> io::Result<OwnedFd> {
        let mut passed = lock(&self.passed);
        while passed.get(&tag).is_some_and(VecDeque::is_empty) && self.read(&mut passed) {}
        let next = passed.get_mut(&tag).and_then(VecDeque::pop_front);
        next.flatten().ok_or_else(|| io::Error::other("too many open files?"))
    }

    pub(crate) fn drain(&self) {
        self.read(&mut lock(&self.passed));
    }

    /// Reads wake-ups as far as the next descriptor, and says whether there were any.
    fn read(&self, passed: &mut Passed) -> bool {
        let (mut bytes, mut arrived) = ([0; 256], None);
        let len = descriptor::receive(&self.fd, &mut bytes, |it| arrived = Some(it)).unwrap_or(0);
        if let Some(descriptor) = arrived {
            let tags = bytes[..len].as_chunks().0.iter().map(|tag| u64::from_le_bytes(*tag));
            if let Some(queue) = passed.get_mut(&tags.max().unwrap_or(0)) {
                queue.push_back(descriptor);
            }
        }
        len > 0
    }
}

impl AsFd for LinkSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
