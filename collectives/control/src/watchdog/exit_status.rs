//! Learning the exit status of a peer's process, which is not this one's child.

use std::cell::RefCell;
use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::time::Duration;

use rustix::process::{Pid, PidfdFlags, pidfd_open};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::OnceCell;
use tokio::time::timeout;

use crate::net::id::{Id, has_pid};
use crate::peers::PeerTable;

/// A driver may take a while to close its files.
const ENDS_WITHIN: Duration = Duration::from_millis(600);

thread_local! {
    /// The communicators that watch one process share a descriptor.
    static WATCHED: RefCell<HashMap<Id, Weak<Process>>> = RefCell::default();
}

pub struct Process {
    pid: u32,
    pidfd: OwnedFd,
    has_succeeded: OnceCell<bool>,
}

impl Process {
    /// `None` unless `peer` is on the machine of `rank`, and in its namespace of process ids.
    pub fn of(peers: &PeerTable, rank: u32, peer: u32) -> Option<Arc<Self>> {
        let [ours, theirs] = [rank, peer].map(|rank| &peers.infos[rank as usize]);
        if ours.machine != theirs.machine {
            return None;
        }
        WATCHED.with_borrow_mut(|watched| {
            watched.retain(|_, process| process.strong_count() > 0);
            let known = watched.get(&theirs.process).and_then(Weak::upgrade);
            let process = known.or_else(|| Self::open(theirs.process, theirs.pid))?;
            watched.insert(theirs.process, Arc::downgrade(&process));
            Some(process)
        })
    }

    fn open(process: Id, pid: u32) -> Option<Arc<Self>> {
        let number = Pid::from_raw(pid.try_into().ok()?).filter(|_| has_pid(process, pid))?;
        let pidfd = pidfd_open(number, PidfdFlags::empty()).ok()?;
        Some(Arc::new(Self { pid, pidfd, has_succeeded: OnceCell::new() }))
    }

    /// Whether a process that has closed its sockets is known to exit with status 0. The kernel
    /// keeps the status in one place until the parent has waited for it, and from Linux 6.15 in
    /// another.
    pub async fn succeeds(&self) -> bool {
        *self.has_succeeded.get_or_init(|| self.await_success()).await
    }

    async fn await_success(&self) -> bool {
        // SAFETY: the descriptor is borrowed for as long as it is registered.
        let pidfd =
            unsafe { AsyncFd::register_with_interest(self.pidfd.as_fd(), Interest::READABLE) };
        if let Ok(pidfd) = pidfd {
            let _ = timeout(ENDS_WITHIN, pidfd.readable()).await;
        }
        self.status_as_zombie().or_else(|| self.status_once_reaped()) == Some(0)
    }

    fn status_as_zombie(&self) -> Option<i32> {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.pid)).ok()?;
        let fields: Vec<_> = stat.rsplit_once(") ")?.1.split_whitespace().collect();
        // The fields of proc_pid_stat(5), from the third. A reader that may not see the status gets
        // 0 for it and for `wchan`, which is otherwise 1 for a zombie.
        let (state, wchan, exit_code) = (*fields.first()?, *fields.get(32)?, fields.get(49)?);
        exit_code.parse().ok().filter(|_| state == "Z" && wchan == "1")
    }

    fn status_once_reaped(&self) -> Option<i32> {
        // SAFETY: it is plain numbers.
        let mut info: libc::pidfd_info = unsafe { std::mem::zeroed() };
        info.mask = libc::PIDFD_INFO_EXIT.into();
        // SAFETY: the request's number holds the size of `info`, and no more is written.
        let outcome =
            unsafe { libc::ioctl(self.pidfd.as_raw_fd(), libc::PIDFD_GET_INFO, &raw mut info) };
        let has_status = outcome == 0 && info.mask & u64::from(libc::PIDFD_INFO_EXIT) != 0;
        has_status.then_some(info.exit_code)
    }
}
