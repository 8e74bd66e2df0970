//! Noticing a rank's death though no call waits for it.
//!
//! Each rank holds a heartbeat connection to the next one in another process. Between hosts, the
//! beats are TCP's keep-alive probes. A rank that leaves, by dropping its endpoint or by `exit`,
//! says goodbye on it. One that ends with no goodbye means a death. The connections form a ring, so
//! a cut in the network silences one on each side.
//!
//! What is written on one waits there, so it reaches a rank that was stopped, and outlasts
//! the writer.

use std::io::ErrorKind;
use std::sync::{Arc, Mutex, Once, Weak};
use std::time::Duration;

use anyccl_os::lock_global;
use anyccl_transport::LinkError;
use tokio::time::{sleep, timeout};

use super::exit_status::Process;
use crate::Failure;
use crate::connections::request::open_stream;
use crate::diagnosis::{Departure, ExitKind};
use crate::membership::departures::announce_departure;
use crate::membership::shrink_task::hear_left_out;
use crate::net::handshake::HandshakeError;
use crate::net::socket::is_tampered;
use crate::net::stream::ControlStream;
use crate::protocol::{HeartbeatNote, MESSAGE_LIMIT, Request};
use crate::state::CommState;

/// Ranks that end together need not be told of each other.
const GRACE: Duration = Duration::from_millis(300);
/// Ranks tend to leave together, and those that are about to need no new heartbeat connection.
const BEFORE_THE_NEXT: Duration = Duration::from_millis(100);

/// The rank before this one may have been stopped, or have died, since the bootstrap.
const WATCHED_WITHIN: Duration = Duration::from_secs(1);

/// A silent host is given up this long before the timeout, for the ranks to be asked and told.
const AHEAD_OF_TIMEOUT: Duration = Duration::from_secs(4);

static OF_THIS_PROCESS: Mutex<Vec<Weak<CommState>>> = Mutex::new(Vec::new());

extern "C" fn leave_all() {
    // In a forked child the lock may be held for good, by a thread that is not there.
    for _ in 0..100 {
        if let Ok(all) = OF_THIS_PROCESS.try_lock() {
            let own = all.iter().filter_map(Weak::upgrade);
            let own: Vec<_> = own.filter(|comm| comm.watchers.is_of_this_process()).collect();
            own.iter().for_each(|comm| say_goodbye(comm));
            return own.iter().filter_map(|it| it.manager.get()).for_each(|it| it.flush_at_end());
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}

pub fn say_goodbye_at_exit(comm: &Arc<CommState>) {
    static AT_EXIT: Once = Once::new();
    // SAFETY: the handler may run on any thread.
    AT_EXIT.call_once(|| _ = unsafe { libc::atexit(leave_all) });
    let mut all = lock_global(&OF_THIS_PROCESS);
    all.retain(|known| known.strong_count() > 0);
    all.push(Arc::downgrade(comm));
}

/// A forked child does not speak for its parent.
fn say_goodbye(comm: &CommState) {
    if comm.watchers.is_of_this_process() {
        for death in comm.departures.unannounced() {
            comm.watchers.tell(&HeartbeatNote::Death(death));
        }
        comm.watchers.close(&HeartbeatNote::Goodbye { has_gone_on: comm.shrinks.has_gone_on() });
    }
}

pub fn leave(comm: &CommState) {
    say_goodbye(comm);
    // The ranks of one process hold no heartbeat connections to each other.
    if let Some(cause) = comm.app.failure().filter(|_| comm.app.shares_process) {
        let kind = if comm.shrinks.has_gone_on() { ExitKind::WentOn } else { ExitKind::Left };
        let departure = Departure { rank: comm.rank, kind, cause: Some(cause) };
        let all: Vec<_> = lock_global(&OF_THIS_PROCESS).iter().filter_map(Weak::upgrade).collect();
        for peer in all.iter().filter(|it| it.id() == comm.id() && it.rank != comm.rank) {
            peer.departures.record(departure.clone());
        }
    }
}

pub fn admit_watcher(comm: &CommState, rank: u32, stream: ControlStream) {
    if comm.watchers.admit(rank, stream) {
        comm.app.repeat_failure();
    }
}

/// Holds a new rank back until its death would be noticed: a heartbeat connection that cannot be
/// opened does not tell a death from a leaving.
pub async fn until_watched(comm: Arc<CommState>) {
    let before = comm.rank.checked_sub(1).unwrap_or(comm.ranks().end - 1);
    if !comm.peers.share_a_process(comm.rank, before) {
        let _ = timeout(WATCHED_WITHIN, comm.watchers.until_admitted()).await;
    }
}

pub async fn run_heartbeat(comm: Arc<CommState>) {
    let later = comm.ranks().cycle().skip(comm.rank as usize).take(comm.ranks().len());
    for peer in later.filter(|&peer| !comm.peers.share_a_process(comm.rank, peer)) {
        let process = Process::of(&comm.peers, comm.rank, peer);
        let end = watch_peer(&comm, peer).await;
        comm.departures.set_watching(None);
        match end {
            Ok(Some((departure, has_windows))) => {
                let is_orderly = departure.kind != ExitKind::Ending && !has_windows;
                comm.departures.record(departure.clone());
                comm.shrinks.hear_of(&departure);
                if is_orderly {
                    sleep(BEFORE_THE_NEXT).await;
                } else {
                    tokio::spawn(look_into_end(comm.clone(), departure, has_windows, process));
                }
            }
            Ok(None) => {
                let host: Vec<_> =
                    comm.ranks().filter(|&it| comm.peers.are_near(peer, it)).collect();
                let failure = Failure::of_silent_host(&host, host_time_limit(&comm));
                return comm.suspect(failure.into(), host);
            }
            Err(HandshakeError::Io(error)) if is_tampered(&error) => {
                return comm.fail(Failure::of_loss(peer, LinkError::Tampered, "a heartbeat"));
            }
            Err(_) => {}
        }
    }
}

/// A process that ends by `_exit(0)` has left, though it says no goodbye.
async fn look_into_end(
    comm: Arc<CommState>,
    mut departure: Departure,
    has_windows: bool,
    process: Option<Arc<Process>>,
) {
    let has_left = match process {
        _ if departure.kind != ExitKind::Ending => true,
        Some(process) => process.succeeds().await,
        None => false,
    };
    departure.kind = match (has_left, has_windows) {
        (false, _) => ExitKind::Died,
        // Any rank may be waiting for its signal, with no link that would tell.
        (true, true) => ExitKind::LeftWindowOpen,
        (true, false) => ExitKind::Left,
    };
    comm.departures.record(departure.clone());
    if departure.kind != ExitKind::Left {
        announce_soon(comm, departure).await;
    }
}

async fn announce_soon(comm: Arc<CommState>, departure: Departure) {
    sleep(GRACE).await;
    if comm.status.failure().is_none() {
        announce_departure(&comm, departure);
    }
}

fn host_time_limit(comm: &CommState) -> Duration {
    let time_limit = comm.timeout().saturating_sub(AHEAD_OF_TIMEOUT).max(comm.timeout() / 2);
    // A probe goes out after a second at the earliest, and the kernel counts in 31 bits.
    Duration::from_secs(time_limit.as_secs().clamp(2, i32::MAX as u64 / 1000))
}

/// How the peer ends, and whether it then has far windows. `None` if its host is cut off.
async fn watch_peer(
    comm: &Arc<CommState>,
    peer: u32,
) -> Result<Option<(Departure, bool)>, HandshakeError> {
    use ErrorKind::{ConnectionRefused, ConnectionReset, UnexpectedEof};
    use ErrorKind::{HostUnreachable, NetworkDown, NetworkUnreachable, TimedOut};
    let mut stream = open_stream(comm, peer).await?;
    stream.send(&Request::Heartbeat(comm.rank)).await?;
    stream.receive::<HeartbeatNote>(MESSAGE_LIMIT).await?;
    comm.departures.set_watching(Some(peer));
    if let ControlStream::Own(socket) = &stream {
        // Where that is refused, the calls' deadlines still find a cut.
        let _ = socket.probe_host(host_time_limit(comm));
    }
    let (mut cause, mut has_windows) = (None, false);
    let kind = loop {
        match stream.receive(MESSAGE_LIMIT).await {
            Ok(HeartbeatNote::Hello) => {}
            Ok(HeartbeatNote::Cause(latest)) => cause = latest,
            Ok(HeartbeatNote::RootCause(root_cause)) => comm.hear(root_cause),
            Ok(HeartbeatNote::Death(death)) if comm.ranks().contains(&death.rank) => {
                comm.departures.record(death.clone());
                tokio::spawn(announce_soon(comm.clone(), death));
            }
            Ok(HeartbeatNote::Death(_)) => return Err(HandshakeError::Unrecognized),
            Ok(HeartbeatNote::LeftOut(round)) => hear_left_out(comm, round),
            Ok(HeartbeatNote::FarWindows(has)) => has_windows = has,
            Ok(HeartbeatNote::Goodbye { has_gone_on: true }) => break ExitKind::WentOn,
            Ok(HeartbeatNote::Goodbye { has_gone_on: false }) => break ExitKind::Left,
            Err(error) => match error.kind() {
                // Nothing is ever unread at the other end, so a death closes in good order. A
                // reset may be a firewall's.
                UnexpectedEof => break ExitKind::Ending,
                ConnectionReset | ConnectionRefused | TimedOut | HostUnreachable
                | NetworkUnreachable | NetworkDown => return Ok(None),
                _ => return Err(error.into()),
            },
        }
    };
    Ok(Some((Departure { rank: peer, kind, cause }, has_windows)))
}
