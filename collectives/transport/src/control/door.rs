//! Letting in those who know the key, without letting anyone else use up the process's descriptors.

use std::collections::VecDeque;
use std::io;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rustix::io::Errno;
use tokio::io::unix::AsyncFd;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::address::{Listener, is_local_shortage};
use super::handshake::{self, Key};
use super::socket::{Socket, register};

/// With this many handshakes under way, further connections wait in the kernel's backlog.
const MOST_UNPROVEN: usize = 128;
/// A handshake that has taken this long gives way when there is no room for another.
const GRACE: Duration = Duration::from_secs(5);
/// Any handshake ends after this long.
const DEADLINE: Duration = Duration::from_secs(60);
/// With no descriptor to spare, accepting is tried this often, for as long as strangers can hold one.
const SHORTAGE_RETRY: Duration = Duration::from_millis(20);
const SHORTAGE_RETRIES: u32 = 2 * (GRACE.as_millis() / SHORTAGE_RETRY.as_millis()) as u32;

pub struct Door {
    listeners: Vec<AsyncFd<socket2::Socket>>,
    key: Key,
    handshakes: JoinSet<Option<Socket>>,
    /// Oldest first.
    unproven: VecDeque<(Instant, AbortHandle)>,
    /// How many times in a row accepting has failed for lack of a descriptor.
    shortages: u32,
}

impl Door {
    /// Must be called on the control thread.
    pub fn new(listener: Listener, key: Key) -> io::Result<Self> {
        Ok(Self {
            listeners: listener.into_sockets().map(register).collect::<io::Result<_>>()?,
            key,
            handshakes: JoinSet::new(),
            unproven: VecDeque::new(),
            shortages: 0,
        })
    }

    /// The next connection that has proved itself. An error is this process's own. Dropping the
    /// future loses nothing.
    pub async fn admit(&mut self) -> io::Result<Socket> {
        loop {
            let has_room = self.unproven.len() < MOST_UNPROVEN;
            let pressed = !has_room || self.shortages > 0;
            let eviction =
                self.unproven.front().map_or_else(Instant::now, |(since, _)| *since + GRACE);
            tokio::select! {
                accepted = accept(&self.listeners, self.shortages > 0), if has_room => match accepted {
                    Ok(socket) => {
                        self.shortages = 0;
                        let proof = self.handshakes.spawn(prove(socket, self.key.clone()));
                        self.unproven.push_back((Instant::now(), proof));
                    }
                    Err(error) if is_local_shortage(&error) && self.shortages < SHORTAGE_RETRIES => {
                        self.shortages += 1;
                    }
                    Err(error) => return Err(error),
                },
                Some(ended) = self.handshakes.join_next_with_id() => {
                    let id = ended.as_ref().map_or_else(|error| error.id(), |(id, _)| *id);
                    self.unproven.retain(|(_, task)| task.id() != id);
                    if let Ok((_, Some(socket))) = ended {
                        return Ok(socket);
                    }
                }
                () = sleep_until(eviction), if pressed && !self.unproven.is_empty() => {
                    self.unproven.pop_front().inspect(|(_, oldest)| oldest.abort());
                }
            }
        }
    }
}

async fn prove(mut socket: Socket, key: Key) -> Option<Socket> {
    timeout(DEADLINE, handshake::as_acceptor(&mut socket, &key)).await.ok()?.ok()?;
    Some(socket)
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
        match readiness.try_io(|listener| Socket::new(listener.get_ref().accept()?.0)) {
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

    #[tokio::test]
    async fn silent_strangers_are_bounded_and_give_way() {
        let (listener, key) = (Listener::unix().unwrap(), Key::new(b"key"));
        let address = listener.address().clone();
        let mut door = Door::new(listener, key.clone()).unwrap();
        let mut strangers = Vec::new();
        for _ in 0..MOST_UNPROVEN + 20 {
            strangers.push(address.connect_unix().await.unwrap());
        }
        let mut guest = address.connect_unix().await.unwrap();
        let both = async { tokio::join!(door.admit(), handshake::as_dialer(&mut guest, &key)) };
        let (admitted, proved) = tokio::time::timeout(12 * GRACE, both).await.unwrap();
        assert!(admitted.is_ok() && proved.is_ok());
        assert!(door.unproven.len() <= MOST_UNPROVEN);
    }
}
