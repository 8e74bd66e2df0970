//! Noticing a rank's death though no call waits for it.
//!
//! Each rank holds a connection to the next one in another process. A rank that leaves, by dropping
//! its endpoint or by `exit`, says goodbye on it. One that breaks with no goodbye means a death.
//! The lifelines form a ring, so a cut in the network silences one on each side.

use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Once, Weak};
use std::time::Duration;

use anyccl_hal::guest::lock_global;
use rustix::net;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::switchboard::{Request, Switchboard};
use crate::control::handshake::HandshakeError;
use crate::control::socket::Socket;
use crate::descriptor::SEND_FLAGS;
use crate::{Failure, FailureKind, lock};

const HELLO: u8 = 1;
const GOODBYE: u8 = 2;
/// The number of a shrink follows.
const LEFT_OUT: u8 = 3;
/// In place of a goodbye: any rank may be waiting for this one's signal, with no link that would tell.
const DESERTED: u8 = 4;
/// A process may end abruptly right after its last call, which its peers should get to finish.
const GRACE: Duration = Duration::from_millis(300);
/// Ranks tend to leave together, and those that are about to need no new lifeline.
const BEFORE_THE_NEXT: Duration = Duration::from_millis(100);

/// The rank before this one may have been stopped, or have died, since the ranks met.
const WATCHED_WITHIN: Duration = Duration::from_secs(1);

/// A silent host is given up this long before the timeout, for the ranks to be asked and told.
const AHEAD_OF_TIMEOUT: Duration = Duration::from_secs(4);

/// How a lifeline has ended.
enum Fate {
    Left,
    Deserted,
    Died,
    CutOff,
}

static OF_THIS_PROCESS: Mutex<Vec<Weak<Watchers>>> = Mutex::new(Vec::new());

/// The ranks that hold a lifeline to this one.
#[derive(Debug)]
pub struct Watchers {
    /// `None` once it has left.
    sockets: Mutex<Option<Vec<(u32, OwnedFd)>>>,
    process: u32,
    admitted: Notify,
    /// How many of the rank's windows are shared with other hosts.
    pub far_windows: AtomicUsize,
}

impl Watchers {
    pub fn new() -> Arc<Self> {
        static AT_EXIT: Once = Once::new();
        // SAFETY: the handler may run on any thread.
        AT_EXIT.call_once(|| _ = unsafe { libc::atexit(leave_all) });
        let sockets = Mutex::new(Some(Vec::new()));
        let process = std::process::id();
        let (admitted, far_windows) = (Notify::new(), AtomicUsize::new(0));
        let watchers = Arc::new(Self { sockets, process, admitted, far_windows });
        let mut all = lock_global(&OF_THIS_PROCESS);
        all.retain(|known| known.strong_count() > 0);
        all.push(Arc::downgrade(&watchers));
        watchers
    }

    /// A rank that has left says no hello, so that its end is not taken for a death.
    pub fn admit(&self, rank: u32, socket: Socket) {
        if let Some(sockets) = &mut *lock(&self.sockets) {
            let socket = socket.into_fd();
            let _ = net::send(&socket, &[HELLO], SEND_FLAGS);
            sockets.push((rank, socket));
            self.admitted.notify_one();
        }
    }

    /// Tells those that a shrink has left out. A stopped rank cannot be called, but finds this when
    /// it wakes, and so does not take the others' leaving for a reason to go on alone.
    pub fn tell_left_out(&self, round: u64, is_member: impl Fn(u32) -> bool) {
        let note = [&[LEFT_OUT][..], &round.to_le_bytes()].concat();
        for (_, socket) in lock(&self.sockets).iter().flatten().filter(|it| !is_member(it.0)) {
            let _ = net::send(socket, &note, SEND_FLAGS);
        }
    }

    /// A forked child does not speak for its parent.
    pub fn say_goodbye(&self) {
        if self.process == std::process::id() {
            let word =
                if self.far_windows.load(Ordering::Relaxed) > 0 { DESERTED } else { GOODBYE };
            for (_, socket) in lock(&self.sockets).take().into_iter().flatten() {
                let _ = net::send(&socket, &[word], SEND_FLAGS);
            }
        }
    }
}

extern "C" fn leave_all() {
    // In a forked child the lock may be held for good, by a thread that is not there.
    for _ in 0..100 {
        if let Ok(all) = OF_THIS_PROCESS.try_lock() {
            return all.iter().filter_map(Weak::upgrade).for_each(|rank| rank.say_goodbye());
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}

impl Switchboard {
    /// Holds a new rank back until its death would be noticed: a lifeline that cannot be opened
    /// does not tell a death from a leaving.
    pub async fn until_watched(self: Arc<Self>) {
        let before = self.rank.checked_sub(1).unwrap_or(self.ranks().end - 1);
        if !self.roster.share_a_process(self.rank, before) {
            let _ = timeout(WATCHED_WITHIN, self.watchers.admitted.notified()).await;
        }
    }

    pub async fn hold_lifeline(self: Arc<Self>) {
        let later = self.ranks().cycle().skip(self.rank as usize).take(self.ranks().len());
        for peer in later.filter(|&peer| !self.roster.share_a_process(self.rank, peer)) {
            if self.status.has_failed() {
                return;
            }
            match self.fate_of(peer).await {
                Ok(Fate::Died) => {
                    *lock(&self.saw_die) = Some(peer);
                    sleep(GRACE).await;
                    return self
                        .suspect(Failure::of_death(peer, "between calls").into(), Vec::new());
                }
                Ok(Fate::Deserted) => {
                    sleep(GRACE).await;
                    let problem =
                        format!("rank {peer} is gone: it exited without destroying a window");
                    let failure = FailureKind::Remote.because(problem).blaming([peer]);
                    return self.suspect(failure.into(), Vec::new());
                }
                Ok(Fate::CutOff) => {
                    let host: Vec<_> =
                        self.ranks().filter(|&it| self.roster.are_near(peer, it)).collect();
                    let failure = Failure::of_silent_host(&host, self.patience_with_hosts());
                    return self.suspect(failure.into(), host);
                }
                Ok(Fate::Left) | Err(_) => {}
            }
        }
    }

    fn patience_with_hosts(&self) -> Duration {
        let patience = self.timeout.saturating_sub(AHEAD_OF_TIMEOUT).max(self.timeout / 2);
        // A probe goes out after a second at the earliest, and the kernel counts in 31 bits.
        Duration::from_secs(patience.as_secs().clamp(2, i32::MAX as u64 / 1000))
    }

    async fn fate_of(self: &Arc<Self>, peer: u32) -> Result<Fate, HandshakeError> {
        let (mut socket, mut word) = (self.call(peer).await?, [0]);
        socket.send(&Request::Lifeline(self.rank), None).await?;
        socket.read(&mut word).await?;
        // Where that is refused, the calls' deadlines still find a cut.
        let _ = socket.probe_host(self.patience_with_hosts());
        while word != [GOODBYE] {
            if let Err(error) = socket.read(&mut word).await {
                use ErrorKind::{HostUnreachable, NetworkDown, NetworkUnreachable, TimedOut};
                return match error.kind() {
                    TimedOut | HostUnreachable | NetworkUnreachable | NetworkDown => {
                        Ok(Fate::CutOff)
                    }
                    _ => match HandshakeError::from(error) {
                        error if error.means_gone() => Ok(Fate::Died),
                        error => Err(error),
                    },
                };
            }
            if word == [DESERTED] {
                return Ok(Fate::Deserted);
            }
            if word == [LEFT_OUT] {
                let mut round = [0; 8];
                socket.read(&mut round).await?;
                self.hear_left_out(u64::from_le_bytes(round));
            }
        }
        sleep(BEFORE_THE_NEXT).await;
        Ok(Fate::Left)
    }
}
