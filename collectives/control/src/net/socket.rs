//! A control connection, Unix or TCP, which never reads ahead and so can become a link.
//!
//! A message is its length and then its postcard encoding. Where there is a cipher, the two are
//! encrypted apart, so that the length is authenticated before it is used.

use std::io;
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyccl_os::{descriptor, lock, withhold};
use anyccl_transport::{Cipher, Encryptor, LinkSocket, RECORD_BYTES, Tampered, encrypted_len};
use rustix::io::{Errno, retry_on_intr};
use rustix::net;
use rustix::net::RecvFlags;
use rustix::process::{Resource, getrlimit};
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::{SockAddr, TcpKeepalive, Type};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

const BACKLOG_RETRY: Duration = Duration::from_millis(2);
const LENGTH_BYTES: usize = size_of::<u32>();

#[derive(Debug)]
pub struct Socket {
    fd: AsyncFd<socket2::Socket>,
    /// The last descriptor that arrived.
    descriptor: Option<OwnedFd>,
    /// What it was connected to, if this end dialed.
    dialed: Option<Box<SockAddr>>,
    cipher: Option<Box<Mutex<Cipher>>>,
}

impl Socket {
    pub fn new(socket: socket2::Socket) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        if !socket.local_addr()?.is_unix() {
            socket.set_tcp_nodelay(true)?;
        }
        Ok(Self { fd: register(socket)?, descriptor: None, dialed: None, cipher: None })
    }

    /// TCP has `time_limit` to answer.
    pub async fn connect(address: &SockAddr, time_limit: Duration) -> io::Result<Self> {
        Self::connect_from(None, address, time_limit).await
    }

    /// The same from one of this host's addresses, or else from the one that the kernel chooses.
    pub async fn connect_from(
        source: Option<IpAddr>,
        address: &SockAddr,
        time_limit: Duration,
    ) -> io::Result<Self> {
        let socket = open(address)?;
        source.map_or(Ok(()), |ip| socket.bind(&SocketAddr::new(ip, 0).into()))?;
        while let Err(error) = socket.connect(address) {
            match Errno::from_io_error(&error) {
                Some(Errno::INPROGRESS) => break,
                // A Unix listener's backlog is full.
                Some(Errno::AGAIN) if address.is_unix() => tokio::time::sleep(BACKLOG_RETRY).await,
                _ => return Err(error),
            }
        }
        let this = Self { dialed: Some(address.clone().into()), ..Self::new(socket)? };
        if let Ok(ready) = tokio::time::timeout(time_limit, this.fd.writable()).await {
            ready?.retain_ready();
        }
        // The socket decides and not the clock, since this process may have stood still.
        let is_connected = this.fd.get_ref().peer_addr().is_ok();
        this.fd.get_ref().take_error()?.map_or(Ok(()), Err)?;
        if !is_connected {
            return Err(io::Error::new(
                ErrorKind::TimedOut,
                format!("no answer in {time_limit:?}"),
            ));
        }
        // With nothing listening on a port in the ephemeral range, TCP can connect to itself.
        if !address.is_unix() && this.fd.get_ref().local_addr()? == *address {
            return Err(ErrorKind::ConnectionRefused.into());
        }
        if !this.is_of_this_user()? {
            return Err(io::Error::new(
                ErrorKind::PermissionDenied,
                "its socket is another user's",
            ));
        }
        Ok(this)
    }

    /// Replaces the connection with a new one to the same place.
    pub async fn redial(&mut self) -> io::Result<()> {
        *self = Self::connect(self.dialed.as_ref().ok_or(ErrorKind::NotConnected)?, Duration::MAX)
            .await?;
        Ok(())
    }

    pub fn is_unix(&self) -> bool {
        self.fd.get_ref().local_addr().is_ok_and(|address| address.is_unix())
    }

    /// An abstract Unix socket has no permissions, so each end asks who the other is. TCP cannot
    /// say.
    pub fn is_of_this_user(&self) -> io::Result<bool> {
        if !self.is_unix() {
            return Ok(true);
        }
        is_of_this_user(&self.fd)
    }

    /// Has the kernel end an idle TCP connection once the other host has been silent for
    /// `time_limit`, which is in whole seconds. That host's kernel answers even for a process that
    /// is stopped.
    pub fn probe_host(&self, time_limit: Duration) -> io::Result<()> {
        const SECOND: Duration = Duration::from_secs(1);
        if self.is_unix() {
            return Ok(());
        }
        let idle = (time_limit / 10).clamp(SECOND, 30 * SECOND);
        let socket = self.fd.get_ref();
        socket.set_tcp_user_timeout(Some(time_limit))?;
        socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(idle).with_interval(SECOND))
    }

    /// Every message is encrypted from now on.
    pub fn encrypt_with(&mut self, cipher: Cipher) {
        self.cipher = Some(Box::new(cipher.into()));
    }

    /// For a Unix socket, or a connection that is only held open from now on.
    pub fn into_fd(self) -> OwnedFd {
        self.into_parts().0
    }

    pub fn into_parts(self) -> (OwnedFd, Option<Cipher>) {
        let cipher = self.cipher.map(|it| it.into_inner().unwrap_or_else(|it| it.into_inner()));
        (self.fd.into_inner().into(), cipher)
    }

    pub fn into_link_socket(self) -> Arc<LinkSocket> {
        let (fd, cipher) = self.into_parts();
        LinkSocket::with_cipher(fd, cipher)
    }

    /// Whether the other end has said more, or has closed without. `None` if it has done neither.
    pub fn has_more(&self) -> Option<bool> {
        peek(&self.fd).ok()
    }

    /// Waits until the other end says more or closes.
    pub async fn readable(&self) {
        let _ = self.fd.async_io(Interest::READABLE, |fd| peek(fd)).await;
    }

    /// A descriptor that keeps the connection open.
    pub fn duplicate(&self) -> io::Result<OwnedFd> {
        withhold(|| self.fd.as_fd().try_clone_to_owned())
    }

    /// Has the other end read the connection's end, whatever duplicates there are.
    pub fn stop_writing(&self) {
        let _ = net::shutdown(&self.fd, net::Shutdown::Write);
    }

    pub fn take_descriptor(&mut self) -> Option<OwnedFd> {
        self.descriptor.take()
    }

    /// The bytes go as they are, with no encryption.
    pub async fn write(
        &self,
        mut bytes: &[u8],
        mut passed: Option<BorrowedFd<'_>>,
    ) -> io::Result<()> {
        while !bytes.is_empty() {
            let sent =
                self.fd.async_io(Interest::WRITABLE, |_| self.try_write(bytes, passed)).await?;
            (bytes, passed) = (&bytes[sent..], None);
        }
        Ok(())
    }

    fn try_write(&self, bytes: &[u8], passed: Option<BorrowedFd<'_>>) -> io::Result<usize> {
        descriptor::send(&self.fd, bytes, passed)
    }

    pub async fn read(&mut self, mut into: &mut [u8]) -> io::Result<()> {
        while !into.is_empty() {
            let mut keep =
                |passed: Option<OwnedFd>| self.descriptor = passed.or(self.descriptor.take());
            let read = self
                .fd
                .async_io(Interest::READABLE, |fd| descriptor::receive(fd, into, &mut keep))
                .await?;
            if read == 0 {
                return Err(closed());
            }
            into = &mut into[read..];
        }
        Ok(())
    }

    /// The bytes to write for a message, which must be the next to be written.
    pub fn seal(&self, message: &impl Serialize) -> io::Result<Vec<u8>> {
        let encoded = encode(message)?;
        Ok(self.cipher.as_ref().map(|it| encrypt(&encoded, &mut lock(it).0)).unwrap_or(encoded))
    }

    pub async fn send(
        &self,
        message: &impl Serialize,
        passed: Option<BorrowedFd<'_>>,
    ) -> io::Result<()> {
        self.send_encoded(&encode(message)?, passed).await
    }

    /// Sends a message that has been [encoded](encode).
    pub async fn send_encoded(
        &self,
        encoded: &[u8],
        passed: Option<BorrowedFd<'_>>,
    ) -> io::Result<()> {
        let Some(cipher) = &self.cipher else { return self.write(encoded, passed).await };
        // A record at a time, since a root sends one long message to thousands of ranks at once.
        let (first, rest) = encoded.split_at(encoded.len().min(LENGTH_BYTES + RECORD_BYTES));
        let mut bytes = encrypt(first, &mut lock(cipher).0);
        // If this were dropped before it had written, no later message could be decrypted.
        let sent = match self.try_write(&bytes, None) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
            sent => sent?,
        };
        self.write(&bytes[sent..], None).await?;
        for record in rest.chunks(RECORD_BYTES) {
            let len = lock(cipher).0.encrypt(record, &mut bytes);
            self.write(&bytes[..len], None).await?;
        }
        Ok(())
    }

    /// Sends a short message without giving way to other tasks, on a socket that has space for it.
    pub fn send_now(&self, message: &impl Serialize) -> io::Result<()> {
        let bytes = self.seal(message)?;
        if self.try_write(&bytes, None)? < bytes.len() {
            return Err(ErrorKind::WriteZero.into());
        }
        Ok(())
    }

    /// Receives a message of at most `limit` bytes.
    pub async fn receive<T: DeserializeOwned>(&mut self, limit: usize) -> io::Result<T> {
        let mut len = [0; LENGTH_BYTES];
        self.read_plaintext(&mut len).await?;
        let mut bytes = vec![0; check_length(u32::from_le_bytes(len) as usize, limit)?];
        self.read_plaintext(&mut bytes).await?;
        decode(&bytes)
    }

    async fn read_plaintext(&mut self, into: &mut [u8]) -> io::Result<()> {
        if self.cipher.is_none() {
            return self.read(into).await;
        }
        let mut records = vec![0; encrypted_len(into.len())];
        self.read(&mut records).await?;
        (self.cipher.iter().try_for_each(|cipher| lock(cipher).1.decrypt(&records, into)))
            .map_err(|error| io::Error::new(ErrorKind::InvalidData, error))
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// What is written for a message that has been [encoded](encode).
pub fn encrypt(encoded: &[u8], encryptor: &mut Encryptor) -> Vec<u8> {
    let (len, body) = encoded.split_at(LENGTH_BYTES);
    let mut records = vec![0; encrypted_len(len.len()) + encrypted_len(body.len())];
    let body_start = encryptor.encrypt(len, &mut records);
    encryptor.encrypt(body, &mut records[body_start..]);
    records
}

/// Whether a message has failed authentication.
pub fn is_tampered(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|cause| cause.is::<Tampered>())
}

/// What only saves time leaves half of a process's descriptors for what is needed.
pub fn can_spare(descriptor: &impl AsFd) -> bool {
    let limit = getrlimit(Resource::Nofile).current;
    limit.is_none_or(|limit| (descriptor.as_fd().as_raw_fd() as u64) < limit / 2)
}

pub fn closed() -> io::Error {
    io::Error::new(ErrorKind::UnexpectedEof, "the connection was closed")
}

pub fn check_length(len: usize, limit: usize) -> io::Result<usize> {
    if len > limit {
        let problem = format!("a message of {len} bytes is over the limit of {limit}");
        return Err(io::Error::new(ErrorKind::InvalidData, problem));
    }
    Ok(len)
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    postcard::from_bytes(bytes).map_err(|error| io::Error::new(ErrorKind::InvalidData, error))
}

/// Whether the other end of a Unix socket has this process's user.
pub fn is_of_this_user(socket: impl AsFd) -> io::Result<bool> {
    Ok(descriptor::peer_credentials(socket)?.uid == rustix::process::geteuid().as_raw())
}

/// Whether the other end has closed, for a socket on which it has nothing more to say.
pub fn is_closed(socket: impl AsFd) -> bool {
    matches!(peek(socket), Ok(false))
}

/// Whether this rank, and not its peer, is to blame for a call that failed.
pub fn is_local_shortage(error: &io::Error) -> bool {
    matches!(
        Errno::from_io_error(error),
        Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS)
    )
}

pub fn is_forbidden(error: &io::Error) -> bool {
    error.kind() == ErrorKind::PermissionDenied
        || matches!(Errno::from_io_error(error), Some(Errno::AFNOSUPPORT | Errno::NOSYS))
}

/// Whether there is something to read, or the connection has ended. The only error is to block.
fn peek(socket: impl AsFd) -> io::Result<bool> {
    match retry_on_intr(|| net::recv(&socket, &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT)) {
        Err(Errno::AGAIN) => Err(ErrorKind::WouldBlock.into()),
        peeked => Ok(matches!(peeked, Ok((1, _)))),
    }
}

/// A socket that can be bound or connected to `address`, and that no child process keeps.
pub fn open(address: &SockAddr) -> io::Result<socket2::Socket> {
    withhold(|| socket2::Socket::new(address.domain(), Type::STREAM.nonblocking(), None))
}

/// Hands a socket to the control thread's reactor.
pub fn register(socket: socket2::Socket) -> io::Result<AsyncFd<socket2::Socket>> {
    // SAFETY: the socket owns its descriptor, and nothing replaces it while it is registered.
    Ok(unsafe { AsyncFd::register(socket) }?)
}

pub fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut bytes = postcard::to_extend(message, vec![0; 4]).map_err(io::Error::other)?;
    let len = u32::try_from(bytes.len() - 4).map_err(io::Error::other)?;
    bytes[..4].copy_from_slice(&len.to_le_bytes());
    Ok(bytes)
}

#[cfg(test)]
pub fn pair() -> (Socket, Socket) {
    let (a, b) = socket2::Socket::pair(socket2::Domain::UNIX, Type::STREAM, None).unwrap();
    (Socket::new(a).unwrap(), Socket::new(b).unwrap())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_length_is_bounded_before_anything_is_allocated() {
        let (a, mut b) = pair();
        a.write(&u32::MAX.to_le_bytes(), None).await.unwrap();
        let error = b.receive::<String>(100).await.unwrap_err();
        assert_eq!(error.to_string(), "a message of 4294967295 bytes is over the limit of 100");
    }

    #[tokio::test]
    async fn a_message_larger_than_the_socket_arrives_whole() {
        let (a, mut b) = pair();
        let text = "0123456789".repeat(100_000);
        let (sent, received) = tokio::join!(a.send(&text, None), b.receive::<String>(2_000_000));
        sent.unwrap();
        assert!(received.unwrap() == text);
    }
}
