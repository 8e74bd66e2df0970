//! Reaching a listener that has several addresses. Only the handshake shows which one is right.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{fmt, io};

use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use super::address::Address;
use super::handshake;
use super::handshake::{HandshakeError, Key};
use super::id::Id;
use super::socket::{Socket, is_forbidden};

/// How long an address has to connect before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(100);
/// The same once it has connected: a peer that is busy is no reason to take a worse network.
const HEAD_START_CONNECTED: Duration = Duration::from_secs(1);
const LONGEST_CONNECT: Duration = Duration::from_secs(20);

thread_local! {
    /// Addresses that have led to a listener on another host, with that host's network.
    static PROVEN: RefCell<HashMap<(Id, IpAddr), Wins>> = RefCell::default();
}

/// For each address that those listeners put first, whether one has won more than once. The ranks of a
/// host put different NICs first, and one's winner must not draw the others' traffic.
type Wins = HashMap<Option<IpAddr>, bool>;

fn first_choice(address: &Address) -> Option<IpAddr> {
    address.tcp.iter().map(SocketAddr::ip).find(|ip| !ip.is_loopback())
}

fn is_proven(address: &Address, to: &SocketAddr) -> bool {
    PROVEN.with_borrow(|all| all.contains_key(&(address.network, to.ip())))
}

fn note_win(address: &Address, to: SocketAddr) {
    PROVEN.with_borrow_mut(|all| {
        let wins = all.entry((address.network, to.ip())).or_default();
        wins.entry(first_choice(address)).and_modify(|is_again| *is_again = true).or_default();
    });
}

/// In the order in which they are tried.
fn ways_to(address: &Address, is_near: bool) -> Vec<SocketAddr> {
    let record = |to: &SocketAddr| {
        let key = (address.network, to.ip());
        PROVEN.with_borrow(|all| all.get(&key)?.get(&first_choice(address)).copied())
    };
    let mut ways = address.tcp.clone();
    ways.retain(|to| is_near || !to.ip().is_loopback());
    // One slow answer must not cost a better network its place for good.
    let is_settled = ways.iter().any(|to| record(to) == Some(true));
    // If the listener's own choice is silent, a way that is known to its host comes next.
    let is_likely =
        |to: &SocketAddr| Some(to.ip()) == first_choice(address) || is_proven(address, to);
    ways.sort_by_key(|to| {
        (!to.ip().is_loopback(), is_settled && record(to).is_none(), !is_likely(to))
    });
    ways
}

/// One who calls listeners.
#[derive(Clone)]
pub struct Dialer {
    key: Key,
    time_limit: Duration,
    encrypts: bool,
    source: Option<IpAddr>,
}

impl Dialer {
    /// A silent address is given up well within `timeout`, so that the error can still name it.
    pub fn new(key: Key, timeout: Duration) -> Self {
        Self { key, time_limit: (timeout / 2).min(LONGEST_CONNECT), encrypts: true, source: None }
    }

    /// Whether it asks for encryption over TCP, as it does unless it is told. A listener may ask too.
    pub fn encrypting(self, encrypts: bool) -> Self {
        Self { encrypts, ..self }
    }

    /// The address of this host that it dials from, unless that is left to the kernel.
    pub fn bound_to(self, source: Option<IpAddr>) -> Self {
        Self { source, ..self }
    }

    /// Connects by the best way there is, to a listener that may or may not be on this host.
    pub async fn find(&self, address: &Address) -> Result<Socket, DialErrors> {
        let is_near = address.seems_local();
        let mut by_unix = None;
        if address.unix && is_near {
            match self.over_unix(address).await {
                // A sandbox is in the way, the socket is another user's, or this host is a clone.
                Err(HandshakeError::Io(error))
                    if is_forbidden(&error) || error.kind() == ErrorKind::ConnectionRefused =>
                {
                    by_unix = Some((None, error.into()));
                }
                outcome => return outcome.map_err(|error| DialErrors::of(None, error)),
            }
        }
        self.over_tcp(address, is_near).await.map_err(|errors| DialErrors {
            tried: by_unix.into_iter().chain(errors.tried).collect(),
            ..errors
        })
    }

    pub async fn over_unix(&self, address: &Address) -> Result<Socket, HandshakeError> {
        let mut socket = address.connect_unix().await?;
        handshake::as_dialer(&mut socket, &self.key, self.encrypts).await?;
        Ok(socket)
    }

    /// Loopback is the best way to a listener that `is_near`, and no way at all to another.
    pub async fn over_tcp(&self, address: &Address, is_near: bool) -> Result<Socket, DialErrors> {
        let is_proven = |to: &SocketAddr| is_proven(address, to);
        let ways = ways_to(address, is_near);
        match self.race(&ways, is_proven).await {
            Ok((socket, to)) => {
                if !is_near && (is_proven(&to) || !is_own(to)) {
                    note_win(address, to);
                }
                Ok(socket)
            }
            Err(mut errors) => {
                // An address that every host has, such as a bridge's, says nothing about the peer.
                errors.is_gone &= is_near || !ways.iter().copied().all(is_own);
                Err(errors)
            }
        }
    }

    /// The same for a listener whose Unix socket is known to be within reach. A port that has
    /// passed to a server which says nothing looks like a rank that is stopped, but that socket's
    /// name is never used again.
    pub async fn over_tcp_on_this_host(&self, address: &Address) -> Result<Socket, DialErrors> {
        let vanished = async {
            sleep(HEAD_START_CONNECTED).await;
            let refusal = address.connect_unix().await.err();
            refusal.filter(|error| error.kind() == ErrorKind::ConnectionRefused)
        };
        tokio::select! {
            biased;
            outcome = self.over_tcp(address, true) => outcome,
            Some(refusal) = vanished, if address.unix => Err(DialErrors::of(None, refusal.into())),
        }
    }

    /// Connects to whichever of `ways` first shows that it knows the key.
    pub async fn any_of(&self, ways: &[SocketAddr]) -> Result<Socket, DialErrors> {
        Ok(self.race(ways, |_| false).await?.0)
    }

    /// Starts `ways` one after another. If nobody is at one that `is_proven`, the search is over.
    async fn race(
        &self,
        ways: &[SocketAddr],
        is_proven: impl Fn(&SocketAddr) -> bool,
    ) -> Result<(Socket, SocketAddr), DialErrors> {
        let (mut waiting, mut running) = (ways.iter().copied(), JoinSet::new());
        let mut tried = Vec::new();
        loop {
            let has_connected = Arc::new(AtomicBool::new(false));
            if let Some(to) = waiting.next() {
                let attempt = self.clone().attempt(to, has_connected.clone());
                running.spawn(async move { (to, attempt.await) });
            }
            let start = Instant::now();
            let head_start = async {
                sleep_until(start + HEAD_START).await;
                if has_connected.load(Relaxed) {
                    sleep_until(start + HEAD_START_CONNECTED).await;
                }
            };
            let ended = tokio::select! {
                biased;
                ended = running.join_next() => ended,
                () = head_start, if waiting.len() > 0 => continue,
            };
            match ended {
                Some(Ok((to, Ok(socket)))) => return Ok((socket, to)),
                Some(Ok((to, Err(error)))) => {
                    if error.is_local_shortage() || (error.means_gone() && is_proven(&to)) {
                        return Err(DialErrors::of(Some(to), error));
                    }
                    tried.push((Some(to), error));
                }
                Some(Err(error)) => tried.push((None, io::Error::other(error).into())),
                None => break,
            }
        }
        tried.sort_by_key(|(to, _)| ways.iter().position(|way| Some(*way) == *to));
        let is_gone = !tried.is_empty() && tried.iter().all(|(_, error)| error.means_gone());
        Err(DialErrors { tried, is_gone })
    }

    async fn attempt(
        self,
        to: SocketAddr,
        has_connected: Arc<AtomicBool>,
    ) -> Result<Socket, HandshakeError> {
        let mut socket = Socket::connect_from(self.source, &to.into(), self.time_limit).await?;
        has_connected.store(true, Relaxed);
        handshake::as_dialer(&mut socket, &self.key, self.encrypts).await?;
        Ok(socket)
    }
}

/// Whether the route to an address ends on this host. Asking sends nothing.
pub fn is_own(address: SocketAddr) -> bool {
    let any: IpAddr = if address.is_ipv4() { [0; 4].into() } else { [0u8; 16].into() };
    let source = UdpSocket::bind((any, 0)).and_then(|it| it.connect(address).and(it.local_addr()));
    source.is_ok_and(|source| source.ip() == address.ip())
}

/// What happened at each address. `None` is the listener's Unix socket.
#[derive(Debug)]
pub struct DialErrors {
    tried: Vec<(Option<SocketAddr>, HandshakeError)>,
    is_gone: bool,
}

impl DialErrors {
    pub fn of(to: Option<SocketAddr>, error: HandshakeError) -> Self {
        Self { is_gone: error.means_gone(), tried: vec![(to, error)] }
    }

    /// The addresses at which something answered and was the wrong thing.
    pub fn rejections(&self) -> impl Iterator<Item = &(Option<SocketAddr>, HandshakeError)> {
        self.tried.iter().filter(|(_, error)| !matches!(error, HandshakeError::Io(_)))
    }
}

impl fmt::Display for DialErrors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.tried.is_empty() {
            return f.write_str("it offers no address that this host can use; see ANYCCL_IFNAME");
        }
        let line = |(to, error): &(Option<SocketAddr>, HandshakeError)| match to {
            Some(to) => format!("{to}: {error}"),
            None => error.to_string(),
        };
        f.write_str(&self.tried.iter().map(line).collect::<Vec<_>>().join("; "))
    }
}

/// Keeps the list, and whether the listener is gone or this process is short of something.
impl From<DialErrors> for HandshakeError {
    fn from(mut errors: DialErrors) -> Self {
        if let Some((_, shortage)) = errors.tried.pop_if(|(_, error)| error.is_local_shortage()) {
            return shortage;
        }
        let kind = match errors.is_gone {
            true => ErrorKind::ConnectionRefused,
            false => ErrorKind::HostUnreachable,
        };
        io::Error::new(kind, errors.to_string()).into()
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, TcpListener, TcpStream};

    use socket2::{Domain, Type};

    use super::*;
    use crate::net::acceptor::Acceptor;
    use crate::net::listener::Listener;

    const ANY_PORT: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 0);

    fn dialer(timeout: u64) -> Dialer {
        Dialer::new(Key::new(b"right"), Duration::from_secs(timeout))
    }

    fn listening(secret: &[u8]) -> SocketAddr {
        let mut listener = Listener::unix().unwrap();
        listener.add_tcp(ANY_PORT.into()).unwrap();
        let address = listener.address().tcp[0];
        let mut acceptor = Acceptor::new(listener, Key::new(secret)).unwrap();
        tokio::spawn(async move {
            while let Ok(socket) = acceptor.admit().await {
                socket.write(b"!", None).await.unwrap();
            }
        });
        address
    }

    #[test]
    fn an_address_that_has_won_twice_comes_first_for_listeners_with_the_same_first_choice() {
        let [a, b, c] = [1, 2, 3].map(|nic| SocketAddr::from(([192, 0, 2, nic], 1)));
        let listener =
            |tcp: [_; 3]| Address { network: [9; 8], name: [0; 8], unix: true, tcp: tcp.into() };
        let (one, other) = (listener([a, b, c]), listener([b, a, c]));
        for expected in [[a, c, b], [c, a, b]] {
            note_win(&one, c);
            assert_eq!(ways_to(&one, false), expected);
            assert_eq!(ways_to(&other, false), [b, c, a]);
        }
    }

    /// A port that is taken, and where nobody listens.
    fn refusing() -> (SocketAddr, socket2::Socket) {
        let socket = socket2::Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.bind(&SocketAddr::from(ANY_PORT).into()).unwrap();
        (socket.local_addr().unwrap().as_socket().unwrap(), socket)
    }

    /// A listener whose queue is full drops what comes.
    fn black_hole() -> (SocketAddr, impl Sized) {
        let (address, socket) = refusing();
        socket.listen(0).unwrap();
        (address, (socket, TcpStream::connect(address).unwrap()))
    }

    #[tokio::test]
    async fn wrong_addresses_do_not_hide_the_right_one() {
        let (hole, refusing, mute) =
            (black_hole(), refusing(), TcpListener::bind(ANY_PORT).unwrap());
        let ways = [
            hole.0,
            listening(b"wrong"),
            refusing.0,
            mute.local_addr().unwrap(),
            listening(b"right"),
        ];
        let (mut socket, to) = dialer(600).race(&ways, |_| false).await.unwrap();
        assert_eq!(to, ways[4]);
        socket.read(&mut [0]).await.unwrap();
    }

    #[tokio::test]
    async fn a_listener_is_gone_only_if_every_address_or_a_proven_one_says_so() {
        let ((hole, _full), (refusing, _taken)) = (black_hole(), refusing());
        let other = listening(b"wrong");
        let error = async |ways: &[SocketAddr], proven| {
            HandshakeError::from(dialer(1).race(ways, |to| *to == proven).await.unwrap_err())
        };
        assert!(error(&[other, refusing], hole).await.means_gone());
        assert!(error(&[hole, refusing], refusing).await.means_gone());
        assert!(!error(&[], hole).await.means_gone());

        let unreachable = error(&[hole, other, refusing], hole).await;
        assert!(!unreachable.means_gone());
        assert_eq!(
            unreachable.to_string(),
            format!(
                "{hole}: no answer in 500ms; {other}: it has a different secret; \
                 {refusing}: Connection refused (os error 111)"
            )
        );
    }

    #[tokio::test]
    async fn silence_on_this_host_means_gone_only_once_the_unix_socket_is() {
        let (mute, stopped) = (TcpListener::bind(ANY_PORT).unwrap(), Listener::unix().unwrap());
        let tcp = vec![mute.local_addr().unwrap()];
        let address = Address { tcp, ..stopped.address().clone() };
        let call = async |deadline| {
            tokio::time::timeout(deadline, dialer(600).over_tcp_on_this_host(&address)).await
        };
        assert!(call(2 * HEAD_START_CONNECTED).await.is_err());
        drop(stopped);
        let errors = call(Duration::from_secs(60)).await.unwrap().unwrap_err();
        assert!(HandshakeError::from(errors).means_gone());
    }

    #[tokio::test]
    async fn loopback_is_never_tried_for_another_host() {
        let address =
            Address { network: [0; 8], name: [0; 8], unix: true, tcp: vec![listening(b"right")] };
        let error = dialer(600).find(&address).await.unwrap_err().to_string();
        assert!(error.starts_with("it offers no address"), "{error}");
        dialer(600).over_tcp(&address, true).await.unwrap();
    }
}
