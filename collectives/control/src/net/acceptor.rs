//! Accepting connections that prove the key, without letting others use up the descriptors.

use std::cell::Cell;
use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use anyccl_os::withhold;
use rustix::io::Errno;
use tokio::io::unix::AsyncFd;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::handshake;
use super::handshake::{HandshakeError, Key};
use super::listener::Listener;
use super::socket::{Socket, is_local_shortage, register};

/// With this many handshakes under way at all of a thread's acceptors, the oldest give way.
const MOST_UNPROVEN: usize = 128;
/// An acceptor may have this many, however crowded the others are.
const OWN_UNPROVEN: usize = 4;
/// No handshake gives way before it has had this long. A rank that was too slow dials again.
const GRACE: Duration = Duration::from_millis(20);
/// The same on a Unix socket, which only this user reaches. When a host's ranks all dial each other, an
/// honest handshake waits far longer than the above for its turns on the control threads.
const LOCAL_GRACE: Duration = Duration::from_secs(2);
/// While others keep proving the key, a handshake has up to this much longer. The crowd is then one of
/// ranks, whose key exchanges wait for their turns on this thread.
const CROWD_GRACE: Duration = Duration::from_secs(1);
/// Any handshake ends after this long.
const DEADLINE: Duration = Duration::from_secs(60);
/// With no descriptor to spare, accepting is tried this often, for ten seconds.
const SHORTAGE_RETRY: Duration = Duration::from_millis(20);
const SHORTAGE_RETRIES: u32 = 500;

thread_local! {
    static UNPROVEN: Cell<usize> = const { Cell::new(0) };
}

/// A handshake under way, which ends when this is dropped.
struct Unproven {
    /// When it may have to give way.
    due: Instant,
    task: AbortHandle,
}

impl Unproven {
    fn new(task: AbortHandle, grace: Duration) -> Self {
        UNPROVEN.set(UNPROVEN.get() + 1);
        Self { due: Instant::now() + grace, task }
    }
}

impl Drop for Unproven {
    fn drop(&mut self) {
        UNPROVEN.set(UNPROVEN.get().saturating_sub(1));
        self.task.abort();
    }
}

/// Called for each connection that tries a wrong key.
pub type OnWrongKey = Arc<dyn Fn() + Send + Sync>;

pub struct Acceptor {
    listeners: Vec<AsyncFd<socket2::Socket>>,
    key: Key,
    encrypts: bool,
    on_wrong_key: Option<OnWrongKey>,
    handshakes: JoinSet<Option<Socket>>,
    /// In the order in which they are due.
    unproven: VecDeque<Unproven>,
    /// When a handshake last succeeded.
    last_proof: Option<Instant>,
    /// How many times in a row accepting has failed for lack of a descriptor.
    shortages: u32,
}

impl Acceptor {
    /// Must be called on the control thread.
    pub fn new(listener: Listener, key: Key) -> io::Result<Self> {
        Ok(Self {
            listeners: listener.into_sockets().map(register).collect::<io::Result<_>>()?,
            key,
            encrypts: true,
            on_wrong_key: None,
            handshakes: JoinSet::new(),
            unproven: VecDeque::new(),
            last_proof: None,
            shortages: 0,
        })
    }

    /// Whether it asks for encryption over TCP, as it does unless it is told. A dialer may ask too.
    pub fn encrypting(self, encrypts: bool) -> Self {
        Self { encrypts, ..self }
    }

    pub fn on_wrong_key(self, on_wrong_key: Option<OnWrongKey>) -> Self {
        Self { on_wrong_key, ..self }
    }

    /// The next connection that has proved itself. An error is this process's own. Dropping the
    /// future loses nothing.
    pub async fn admit(&mut self) -> io::Result<Socket> {
        loop {
            let has_capacity = self.unproven.len() < OWN_UNPROVEN || UNPROVEN.get() < MOST_UNPROVEN;
            let pressed = !has_capacity || self.shortages > 0;
            let eviction = self.eviction();
            tokio::select! {
                accepted = accept(&self.listeners, self.shortages > 0), if has_capacity => match accepted {
                    Ok(socket) => {
                        self.shortages = 0;
                        let grace = if socket.is_unix() { LOCAL_GRACE } else { GRACE };
                        let proof = prove(socket, self.key.clone(), self.encrypts, self.on_wrong_key.clone());
                        let new = Unproven::new(self.handshakes.spawn(proof), grace);
                        self.unproven.insert(self.unproven.partition_point(|it| it.due <= new.due), new);
                    }
                    Err(error) if is_local_shortage(&error) && self.shortages < SHORTAGE_RETRIES => {
                        self.shortages += 1;
                    }
                    Err(error) => return Err(error),
                },
                Some(ended) = self.handshakes.join_next_with_id() => {
                    let id = ended.as_ref().map_or_else(|error| error.id(), |(id, _)| *id);
                    self.unproven.retain(|unproven| unproven.task.id() != id);
                    if let Ok((_, Some(socket))) = ended {
                        self.last_proof = Some(Instant::now());
                        return Ok(socket);
                    }
                }
                () = sleep_until(eviction), if pressed && !self.unproven.is_empty() => {
                    self.unproven.pop_front();
                }
            }
        }
    }

    /// When the oldest handshake gives way, if one has to.
    fn eviction(&self) -> Instant {
        let due = self.unproven.front().map_or_else(Instant::now, |first| first.due);
        self.last_proof.map_or(due, |proof| (proof + GRACE).clamp(due, due + CROWD_GRACE))
    }
}

async fn prove(
    mut socket: Socket,
    key: Key,
    encrypts: bool,
    on_wrong_key: Option<OnWrongKey>,
) -> Option<Socket> {
    socket.is_of_this_user().ok()?.then_some(())?;
    let proved =
        timeout(DEADLINE, handshake::as_acceptor(&mut socket, &key, encrypts)).await.ok()?;
    if let (Err(HandshakeError::Secret), Some(notify)) = (&proved, on_wrong_key) {
        notify();
    }
    proved.ok().map(|()| socket)
}

async fn accept(listeners: &[AsyncFd<socket2::Socket>], retry: bool) -> io::Result<Socket> {
    if retry {
        sleep(SHORTAGE_RETRY).await;
    }
    std::future::poll_fn(|context| {
        let mut outcomes = listeners.iter().map(|listener| poll_accept(listener, context));
        outcomes.find(Poll::is_ready).unwrap_or(Poll::Pending)
    })
    .await
}

fn poll_accept(
    listener: &AsyncFd<socket2::Socket>,
    context: &mut Context<'_>,
) -> Poll<io::Result<Socket>> {
    loop {
        let mut readiness = ready!(listener.poll_read_ready(context))?;
        match readiness
            .try_io(|listener| Socket::new(withhold(|| Ok(listener.get_ref().accept()?.0))?))
        {
            Ok(Err(error)) if is_the_callers_trouble(&error) => {}
            Ok(outcome) => return Poll::Ready(outcome),
            Err(_would_block) => {}
        }
    }
}

/// Linux reports a new connection's own errors through `accept`.
fn is_the_callers_trouble(error: &io::Error) -> bool {
    const TRANSIENT: &[Errno] = &[
        Errno::CONNABORTED,
        Errno::CONNRESET,
        Errno::HOSTDOWN,
        Errno::HOSTUNREACH,
        Errno::INTR,
        Errno::NETDOWN,
        Errno::NETUNREACH,
        Errno::NONET,
        Errno::NOPROTOOPT,
        Errno::PROTO,
    ];
    Errno::from_io_error(error).is_some_and(|errno| TRANSIENT.contains(&errno))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::net::address::Address;

    const TIME_LIMIT: Duration = Duration::from_secs(30);

    fn acceptor() -> (Acceptor, Address, Key) {
        let (listener, key) = (Listener::unix().unwrap(), Key::new(b"key"));
        let address = listener.address().clone();
        (Acceptor::new(listener, key.clone()).unwrap(), address, key)
    }

    async fn assert_enters(acceptor: &mut Acceptor, dialer: &mut Socket, key: &Key) {
        let both =
            async { tokio::join!(acceptor.admit(), handshake::as_dialer(dialer, key, false)) };
        let (admitted, proved) = timeout(TIME_LIMIT, both).await.unwrap();
        admitted.unwrap().write(b"!", None).await.unwrap();
        proved.unwrap();
        dialer.read(&mut [0]).await.unwrap();
    }

    #[tokio::test]
    async fn silent_slow_and_unrelated_strangers_are_bounded_and_give_way() {
        let (mut acceptor, address, key) = acceptor();
        let words: [&[u8]; 4] =
            [b"", b"any", b"anyccl\x06\0\x000123456789abcdef", b"GET / HTTP/1.1"];
        let mut strangers = Vec::new();
        for words in words.iter().cycle().take(4 * MOST_UNPROVEN) {
            let stranger = address.connect_unix().await.unwrap();
            stranger.write(words, None).await.unwrap();
            strangers.push(stranger);
        }
        assert_enters(&mut acceptor, &mut address.connect_unix().await.unwrap(), &key).await;
        assert!(UNPROVEN.get() <= MOST_UNPROVEN);
        drop(acceptor);
        assert_eq!(UNPROVEN.get(), 0);
    }

    /// The kernel notes the user of the thread that listens or connects.
    fn as_nobody<T: Send>(action: impl FnOnce() -> T + Send) -> Option<T> {
        let nobody = rustix::thread::Uid::from_raw(65534);
        let run = || rustix::thread::set_thread_uid(nobody).ok().map(|()| action());
        std::thread::scope(|scope| scope.spawn(run).join().unwrap())
    }

    #[tokio::test]
    async fn another_user_is_neither_let_in_nor_called() {
        let Some(theirs) = as_nobody(|| Listener::unix().unwrap()) else {
            return eprintln!("SKIPPED: only root can act as another user");
        };
        let error = theirs.address().connect_unix().await.unwrap_err();
        assert_eq!(error.to_string(), "its socket is another user's");

        let (mut acceptor, _, key) = acceptor();
        let address = acceptor.listeners[0].get_ref().local_addr().unwrap();
        let connect = || {
            let socket = crate::net::socket::open(&address).unwrap();
            socket.connect(&address).map(|()| socket).unwrap()
        };
        let mut socket = Socket::new(as_nobody(connect).unwrap()).unwrap();
        tokio::select! {
            _ = acceptor.admit() => panic!("another user got in"),
            proved = handshake::as_dialer(&mut socket, &key, false) => assert!(proved.is_err()),
        }
    }

    #[tokio::test]
    async fn a_crowd_of_slow_ranks_of_this_host_is_not_cut_off() {
        let (mut acceptor, address, key) = acceptor();
        let mut ranks = JoinSet::new();
        for _ in 0..2 * MOST_UNPROVEN {
            let (mut socket, key) = (address.connect_unix().await.unwrap(), key.clone());
            ranks.spawn(async move {
                sleep(5 * GRACE).await;
                handshake::dial(&mut socket, &key, false).await.is_ok()
            });
        }
        tokio::spawn(async move { while acceptor.admit().await.is_ok() {} });
        assert!(!ranks.join_all().await.contains(&false));
    }

    #[tokio::test]
    async fn a_rank_that_had_to_give_way_dials_again() {
        let (mut acceptor, address, key) = acceptor();
        let mut slow = address.connect_unix().await.unwrap();
        let mut strangers = Vec::new();
        for _ in 0..MOST_UNPROVEN {
            strangers.push(address.connect_unix().await.unwrap());
        }
        let cut_off = async { while slow.read(&mut [0]).await.is_ok() {} };
        tokio::select! {
            _ = acceptor.admit() => panic!("a stranger got in"),
            waited = timeout(TIME_LIMIT, cut_off) => waited.unwrap(),
        }
        assert_enters(&mut acceptor, &mut slow, &key).await;
    }

    #[tokio::test]
    async fn nobody_gives_way_while_others_get_in_but_not_for_ever() {
        let (mut acceptor, address, key) = acceptor();
        let slow = tokio::spawn(std::future::pending::<()>()).abort_handle();
        acceptor.unproven.push_back(Unproven::new(slow, Duration::ZERO));
        let due = acceptor.unproven[0].due;
        assert_eq!(acceptor.eviction(), due);
        assert_enters(&mut acceptor, &mut address.connect_unix().await.unwrap(), &key).await;
        assert!(acceptor.eviction() >= due + GRACE);
        acceptor.last_proof = Some(due + DEADLINE);
        assert_eq!(acceptor.eviction(), due + CROWD_GRACE);
    }
}
