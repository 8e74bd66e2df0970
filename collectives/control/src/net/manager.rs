//! The listener and the connections that a rank's splits share within its host.
//!
//! A communicator with a listener of its own gets a manager when it is first split. That serves every
//! split that descends from it, and lasts as long as any of them. It numbers ranks as that first
//! communicator does.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use anyccl_os::{lock, withhold};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::sleep;

use super::acceptor::Acceptor;
use super::address::Address;
use super::dial::Dialer;
use super::handshake::{HandshakeError, Key};
use super::id::Id;
use super::listener::Listener;
use super::multiplexer::Multiplexer;
use super::socket::Socket;
use super::stream::ControlStream;
use super::thread::ControlThread;

const RETRY_AFTER: Duration = Duration::from_millis(20);
const OPENING_BYTES: usize = 16;

/// The first message on a connection to a manager.
#[derive(Serialize, Deserialize)]
pub enum Opening {
    /// The rest is for this endpoint.
    Endpoint(Id),
    /// This rank offers it as the pair's connection, with the socket for their links. It wants to
    /// reach this endpoint first.
    Pair(u32, Id),
}

#[derive(Serialize, Deserialize)]
enum PairAnswer {
    Taken,
    /// The other end's call is the one that counts.
    Crossed,
    NoDescriptor,
}

enum Pair {
    /// With those that wait for it.
    Dialing(Vec<oneshot::Sender<io::Result<Arc<Multiplexer>>>>),
    Open(Arc<Multiplexer>),
}

type Deliver = Box<dyn Fn(io::Result<ControlStream>) + Send>;

pub struct ConnectionManager {
    rank: u32,
    key: Key,
    network: Id,
    /// Of the ranks' own listeners, from which their managers' names and keys are derived.
    names: Vec<Id>,
    endpoints: Mutex<HashMap<Id, Deliver>>,
    pairs: Mutex<HashMap<u32, Pair>>,
    /// They hold the manager only weakly, and end with it.
    tasks: Mutex<JoinSet<()>>,
    listening: OnceLock<JoinHandle<()>>,
}

/// An endpoint's place with a manager. Once it is dropped, peers find the endpoint gone.
pub struct Route {
    pub manager: Arc<ConnectionManager>,
    name: Id,
}

impl Drop for Route {
    fn drop(&mut self) {
        let removed = lock(&self.manager.endpoints).remove(&self.name);
        drop(removed);
    }
}

impl ConnectionManager {
    /// Starts to listen.
    pub fn start(
        thread: &ControlThread,
        rank: u32,
        key: &Key,
        network: Id,
        names: Vec<Id>,
    ) -> io::Result<Arc<Self>> {
        let (key, (endpoints, pairs, tasks, listening)) =
            (key.derive(b"manager"), Default::default());
        let this = Arc::new(Self { rank, key, network, names, endpoints, pairs, tasks, listening });
        let (address, key) = this.listener_of(rank);
        let task = thread.spawn(listen(Arc::downgrade(&this), Listener::at(address)?, key));
        this.listening.get_or_init(|| task);
        Ok(this)
    }

    /// No stranger can foresee the name, and take it first.
    fn listener_of(&self, rank: u32) -> (Address, Key) {
        let key = self.key.derive(&self.names[rank as usize]);
        let name = key.number().to_le_bytes();
        (Address { network: self.network, name, unix: true, tcp: Vec::new() }, key)
    }

    /// Has what peers open for the endpoint `name` delivered, on the control thread, or why it
    /// could not be accepted.
    pub fn route(
        self: &Arc<Self>,
        name: Id,
        deliver: impl Fn(io::Result<ControlStream>) + Send + 'static,
    ) -> Route {
        lock(&self.endpoints).insert(name, Box::new(deliver));
        Route { manager: self.clone(), name }
    }

    fn deliver(&self, endpoint: Id, stream: io::Result<ControlStream>) {
        if let Some(deliver) = lock(&self.endpoints).get(&endpoint) {
            deliver(stream);
        }
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let mut tasks = lock(&self.tasks);
        while tasks.try_join_next().is_some() {}
        tasks.spawn(task);
    }

    /// A connection of its own to an endpoint of `peer`. It closes if that has gone.
    pub async fn connect(&self, peer: u32, endpoint: Id) -> Result<Socket, HandshakeError> {
        let socket = dial(&self.listener_of(peer)).await?;
        socket.send(&Opening::Endpoint(endpoint), None).await?;
        Ok(socket)
    }

    /// The same over the pair's connection, which is opened if need be.
    pub async fn open(self: &Arc<Self>, peer: u32, endpoint: Id) -> io::Result<ControlStream> {
        let (done, outcome) = oneshot::channel();
        // A task dials, since the peer may use the connection though this caller has given up.
        let begin = || {
            let (opening, to) = (Opening::Pair(self.rank, endpoint), self.listener_of(peer));
            self.spawn(dial_pair(Arc::downgrade(self), opening, peer, to));
            Pair::Dialing(Vec::new())
        };
        match lock(&self.pairs).entry(peer).or_insert_with(begin) {
            Pair::Open(open) => return Ok(ControlStream::Shared(open.open(endpoint))),
            Pair::Dialing(waiters) => {
                waiters.retain(|waiter| !waiter.is_closed());
                waiters.push(done);
            }
        }
        Ok(ControlStream::Shared(outcome.await.map_err(io::Error::other)??.open(endpoint)))
    }

    /// When both ranks dial, the lower one's call wins.
    fn takes_call_of(&self, peer: u32) -> bool {
        match lock(&self.pairs).get(&peer) {
            None => (peer as usize) < self.names.len(),
            Some(Pair::Dialing(_)) => peer < self.rank,
            Some(Pair::Open(_)) => false,
        }
    }

    fn is_dialing(&self, peer: u32) -> bool {
        matches!(lock(&self.pairs).get(&peer), Some(Pair::Dialing(_)))
    }

    /// Records how an attempt ended, unless the other end's attempt has opened the connection.
    fn settle(self: &Arc<Self>, peer: u32, outcome: Result<Arc<Multiplexer>, HandshakeError>) {
        let mut pairs = lock(&self.pairs);
        let waiters = match pairs.get_mut(&peer) {
            Some(Pair::Open(_)) => return,
            Some(Pair::Dialing(waiters)) => std::mem::take(waiters),
            None => Vec::new(),
        };
        pairs.remove(&peer);
        if let Ok(open) = &outcome {
            pairs.insert(peer, Pair::Open(open.clone()));
            let this = Arc::downgrade(self);
            self.spawn(open.clone().run(move |endpoint, substream| {
                if let Some(this) = this.upgrade() {
                    this.deliver(endpoint, Ok(ControlStream::Shared(substream)));
                }
            }));
        }
        for waiter in waiters {
            let _ = waiter.send(outcome.as_ref().cloned().map_err(copy_of));
        }
    }

    /// The name of the socket on which a peer's manager listens.
    pub fn name_of(&self, peer: u32) -> Id {
        self.listener_of(peer).0.name
    }

    /// For a rank that is about to end.
    pub fn flush_at_end(&self) {
        for pair in lock(&self.pairs).values() {
            if let Pair::Open(open) = pair {
                open.flush_at_end();
            }
        }
    }
}

impl Drop for ConnectionManager {
    fn drop(&mut self) {
        self.flush_at_end();
        self.listening.get().inspect(|task| task.abort());
    }
}

/// It keeps whether the peer is gone, or this process is short of something.
fn copy_of(error: &HandshakeError) -> io::Error {
    match error {
        HandshakeError::Io(error) => match error.raw_os_error() {
            Some(code) => io::Error::from_raw_os_error(code),
            None => io::Error::new(error.kind(), error.to_string()),
        },
        other => io::Error::new(io::ErrorKind::ConnectionRefused, other.to_string()),
    }
}

async fn dial((address, key): &(Address, Key)) -> Result<Socket, HandshakeError> {
    Dialer::new(key.clone(), Duration::MAX).over_unix(address).await
}

async fn dial_pair(
    manager: Weak<ConnectionManager>,
    opening: Opening,
    peer: u32,
    to: (Address, Key),
) {
    let offer = async || {
        let mut socket = dial(&to).await?;
        let (ours, theirs) = socket_pair()?;
        socket.send(&opening, Some(theirs.as_fd())).await?;
        drop(theirs);
        match socket.receive(1).await? {
            PairAnswer::Taken => Ok(Some(Multiplexer::new(socket.into_fd(), ours, true))),
            PairAnswer::Crossed => Ok(None),
            PairAnswer::NoDescriptor => Err(io::Error::other("it has too many open files").into()),
        }
    };
    while manager.upgrade().is_some_and(|manager| manager.is_dialing(peer)) {
        match (offer().await.transpose(), manager.upgrade()) {
            (Some(outcome), Some(manager)) => return manager.settle(peer, outcome),
            (_, manager) => drop(manager),
        }
        sleep(RETRY_AFTER).await;
    }
}

fn socket_pair() -> io::Result<(OwnedFd, OwnedFd)> {
    let mut theirs = Err(io::ErrorKind::NotConnected.into());
    // Nested, so that no fork comes before both are withheld.
    let ours = withhold(|| {
        let (ours, other) = UnixStream::pair()?;
        theirs = withhold(|| Ok(other.into()));
        Ok(ours.into())
    })?;
    Ok((ours, theirs?))
}

/// An error that the acceptor has given up on fails every endpoint, since any may be the one called.
async fn listen(manager: Weak<ConnectionManager>, listener: Listener, key: Key) {
    let Ok(mut acceptor) = Acceptor::new(listener, key) else { return };
    loop {
        match acceptor.admit().await {
            Ok(socket) => {
                let Some(this) = manager.upgrade() else { return };
                this.spawn(answer(manager.clone(), socket));
            }
            Err(error) => {
                if let Some(this) = manager.upgrade() {
                    let error = error.into();
                    lock(&this.endpoints)
                        .values()
                        .for_each(|deliver| deliver(Err(copy_of(&error))));
                }
                sleep(RETRY_AFTER).await;
            }
        }
    }
}

async fn answer(manager: Weak<ConnectionManager>, mut socket: Socket) {
    let (Ok(opening), Some(manager)) = (socket.receive(OPENING_BYTES).await, manager.upgrade())
    else {
        return;
    };
    match opening {
        Opening::Endpoint(endpoint) => manager.deliver(endpoint, Ok(ControlStream::Own(socket))),
        Opening::Pair(peer, _) if !manager.takes_call_of(peer) => {
            let _ = socket.send_now(&PairAnswer::Crossed);
        }
        Opening::Pair(peer, endpoint) => {
            let lost = || io::Error::other("its descriptor did not arrive; too many open files?");
            match withhold(|| socket.take_descriptor().ok_or_else(lost)) {
                Ok(for_links) => {
                    if socket.send_now(&PairAnswer::Taken).is_ok() {
                        let open = Multiplexer::new(socket.into_fd(), for_links, false);
                        manager.settle(peer, Ok(open));
                    }
                }
                Err(error) => {
                    manager.deliver(endpoint, Err(error));
                    let _ = socket.send_now(&PairAnswer::NoDescriptor);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_lost_descriptor_is_told_to_the_dialer_and_to_the_endpoint_that_it_calls() {
        let (thread, key) = (ControlThread::shared().unwrap(), Key::new(b"secret"));
        let names = [(); 2].map(|()| anyccl_os::random().unwrap()).into();
        let manager = ConnectionManager::start(&thread, 0, &key, [0; 8], names).unwrap();
        let (tell, told) = std::sync::mpsc::channel();
        let _routes = [1, 2].map(|name| {
            let tell = tell.clone();
            manager.route([name; 8], move |it| {
                drop(tell.send((name, it.err().map(|it| it.to_string()))))
            })
        });
        let mut socket = dial(&manager.listener_of(0)).await.unwrap();
        socket.send(&Opening::Pair(1, [2; 8]), None).await.unwrap();
        assert!(matches!(socket.receive(1).await.unwrap(), PairAnswer::NoDescriptor));
        let told: Vec<_> = told.try_iter().collect();
        assert!(matches!(&told[..], [(2, Some(it))] if it.contains("open files")), "{told:?}");
    }
}
