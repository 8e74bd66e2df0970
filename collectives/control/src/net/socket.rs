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

use super::unsent::Unsent;

const BACKLOG_RETRY: Duration = Duration::from_millis(2);
const LENGTH_BYTES: usize = size_of::<u32>();

#[derive(Debug)]
pub struct Socket {
    fd: AsyncFd<socket2::Socket>,
    /// The last descriptor that arrived.
    descriptor: Option<OwnedFd>,
    /// What it was bound and connected to, if this end dialed.
    dialed: Option<Box<(Option<IpAddr>, SockAddr)>>,
    cipher: Option<Box<Mutex<Cipher>>>,
    unsent: Mutex<Unsent>,
}

impl Socket {
    pub fn new(socket: socket2::Socket) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        if !socket.local_addr()?.is_unix() {
            socket.set_tcp_nodelay(true)?;
        }
        let (descriptor, dialed, cipher, unsent) = Default::default();
        Ok(Self { fd: register(socket)?, descriptor, dialed, cipher, unsent })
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
        let this = Self { dialed: Some((source, address.clone()).into()), ..Self::new(socket)? };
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

    /// Replaces the connection with a new one between the same addresses.
    pub async fn redial(&mut self) -> io::Result<()> {
        let (source, address) = self.dialed.as_deref().ok_or(ErrorKind::NotConnected)?;
        *self = Self::connect_from(*source, address, Duration::MAX).await?;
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
        self.flush().await?;
        while !bytes.is_empty() {
            let sent = self
                .fd
                .async_io(Interest::WRITABLE, |fd| descriptor::send(fd, bytes, passed))
                .await?;
            (bytes, passed) = (&bytes[sent..], None);
        }
        Ok(())
    }

    async fn flush(&self) -> io::Result<()> {
        if lock(&self.unsent).is_empty() {
            return Ok(());
        }
        self.fd.async_io(Interest::WRITABLE, |fd| lock(&self.unsent).send(fd, &[])).await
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
        match lock(&self.unsent).send(&self.fd, &bytes) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            outcome => outcome?,
        }
        self.flush().await?;
        for record in rest.chunks(RECORD_BYTES) {
            let len = lock(cipher).0.encrypt(record, &mut bytes);
            self.write(&bytes[..len], None).await?;
        }
        Ok(())
    }

    /// Sends a short message without giving way to other tasks. If the socket has no space for it, that
    /// is an error, but the rest goes before anything else is sent or received.
    pub fn send_now(&self, message: &impl Serialize) -> io::Result<()> {
        let bytes = self.seal(message)?;
        lock(&self.unsent).send(&self.fd, &bytes)
    }

    /// Receives a message of at most `limit` bytes.
    pub async fn receive<T: DeserializeOwned>(&mut self, limit: usize) -> io::Result<T> {
        // It may be the question. A peer that has closed may still have said something.
        let _ = self.flush().await;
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

/// The first has little space for what it sends.
#[cfg(test)]
pub fn narrow_encrypted_pair() -> (Socket, Socket) {
    let ((mut a, mut b), [of_a, of_b]) = (pair(), anyccl_transport::cipher_pair().unwrap());
    a.fd.get_ref().set_send_buffer_size(0).unwrap();
    a.encrypt_with(of_a);
    b.encrypt_with(of_b);
    (a, b)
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

    #[tokio::test]
    async fn what_found_no_space_goes_before_the_next_message() {
        let (a, mut b) = narrow_encrypted_pair();
        let texts = ["cut short".repeat(2000), "held back".into(), "last".into()];
        assert!(a.send_now(&texts[0]).is_err() && a.send_now(&texts[1]).is_err());
        let receive = async {
            for text in &texts {
                assert!(b.receive::<String>(1 << 20).await? == *text);
            }
            Ok(())
        };
        tokio::try_join!(a.send(&texts[2], None), receive).unwrap();
    }

    #[tokio::test]
    async fn a_redial_keeps_its_source() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let (source, to) = (IpAddr::from([127, 0, 0, 2]), listener.local_addr().unwrap().into());
        let mut socket = Socket::connect_from(Some(source), &to, Duration::MAX).await.unwrap();
        socket.redial().await.unwrap();
        assert_eq!([(); 2].map(|()| listener.accept().unwrap().1.ip()), [source; 2]);
    }
}
