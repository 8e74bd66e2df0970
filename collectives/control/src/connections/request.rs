//! Connecting to a peer's listener, and making a request of it.

use std::io;

use anyccl_transport::{Encryption, LinkError, TransportKind};
use serde::de::DeserializeOwned;

use crate::FailureKind;
use crate::link_key::LinkKey;
use crate::net::dial::Dialer;
use crate::net::handshake::{HandshakeError, Key};
use crate::net::socket::{Socket, is_local_shortage, is_tampered};
use crate::net::stream::ControlStream;
use crate::peers::PeerInfo;
use crate::protocol::{Answer, MESSAGE_LIMIT, Request};
use crate::state::CommState;

/// Bounds the descriptors that asking takes.
pub const MOST_AT_ONCE: usize = 128;

/// The key to a rank's listener, which opens no other that may have taken over its port.
pub fn listener_key(comm: &CommState, rank: u32) -> Key {
    comm.key.derive(&comm.peers.infos[rank as usize].address.name)
}

/// See [`anyccl_transport::Path::ids`].
pub fn direction_ids(comm: &CommState, link: LinkKey) -> [u64; 2] {
    // The secret keeps out strangers' messages, and those of an earlier job.
    let secret = listener_key(comm, 0).number();
    [comm.rank, link.peer]
        .map(|from| secret ^ u64::from(from) << u16::BITS ^ u64::from(link.channel))
}

/// The dialer decides on encryption, since a listener cannot tell from which host a call comes.
pub fn dialer_to(comm: &CommState, peer: u32) -> Dialer {
    let [ours, theirs] = [comm.rank, peer].map(|rank| &comm.peers.infos[rank as usize]);
    let encrypts = encrypts(comm.encryption, ours, theirs);
    Dialer::new(listener_key(comm, peer), comm.timeout()).encrypting(encrypts)
}

/// Without a Unix socket, a rank cannot tell its host from a clone.
pub fn encrypts(encryption: Encryption, ours: &PeerInfo, theirs: &PeerInfo) -> bool {
    let share_a_host = ours.host == theirs.host && ours.address.unix && theirs.address.unix;
    !(encryption == Encryption::Never || (encryption == Encryption::Auto && share_a_host))
}

/// Opens a connection that serves nothing else.
pub async fn connect_to(comm: &CommState, peer: u32) -> Result<Socket, HandshakeError> {
    let [ours, PeerInfo { address, host, .. }] =
        [comm.rank, peer].map(|rank| &comm.peers.infos[rank as usize]);
    if let Some((manager, peer)) = comm.manager_for(peer) {
        return manager.connect(peer, address.name).await;
    }
    let dialer = dialer_to(comm, peer);
    match comm.peers.transport_between(comm.rank, peer) == TransportKind::Shm {
        true => dialer.over_unix(address).await,
        // Without a Unix socket, a rank cannot tell its host from a clone.
        false if ours.address.unix && ours.host == *host => {
            Ok(dialer.over_tcp_on_this_host(address).await?)
        }
        false => Ok(dialer.over_tcp(address, comm.peers.are_near(comm.rank, peer)).await?),
    }
}

/// The same, unless the communicator shares its connections.
pub async fn open_stream(comm: &CommState, peer: u32) -> Result<ControlStream, HandshakeError> {
    let endpoint = comm.peers.infos[peer as usize].address.name;
    match comm.manager_for(peer) {
        Some((manager, peer)) => Ok(manager.open(peer, endpoint).await?),
        // Dialing has a large state, which the tasks that last need not keep space for.
        None => Box::pin(connect_to(comm, peer)).await.map(ControlStream::Own),
    }
}

/// Makes a request, and waits for its answer.
pub async fn send_request<T: DeserializeOwned>(
    comm: &CommState,
    peer: u32,
    request: &Request,
) -> Result<T, HandshakeError> {
    let mut stream = open_stream(comm, peer).await?;
    stream.send(request).await?;
    Ok(stream.receive(MESSAGE_LIMIT).await?)
}

/// Makes a request about a link, on a connection of its own.
pub async fn request_for_link(
    comm: &CommState,
    link: LinkKey,
    request: &Request,
) -> Result<(Answer, Socket), LinkError> {
    let ask = async {
        let mut socket = connect_to(comm, link.peer).await?;
        socket.send(request, None).await?;
        Ok((socket.receive(MESSAGE_LIMIT).await?, socket))
    };
    answer_for_link(comm, link, ask.await)
}

/// What such a request's outcome means for the link. An error that fails the communicator has done so.
pub fn answer_for_link<T>(
    comm: &CommState,
    link: LinkKey,
    outcome: Result<(Answer, T), HandshakeError>,
) -> Result<(Answer, T), LinkError> {
    match outcome {
        Ok((Answer::Aborted, _)) => Err(LinkError::Aborted),
        Ok((Answer::Failed(failure), _)) => {
            comm.hear(failure);
            Err(LinkError::Aborted)
        }
        Ok(answer) => Ok(answer),
        Err(HandshakeError::Io(error)) if is_tampered(&error) => Err(LinkError::Tampered),
        // Between hosts, a firewall or a wrong address is refused in the same way.
        Err(HandshakeError::Io(error))
            if error.kind() == io::ErrorKind::ConnectionRefused
                && !comm.peers.are_near(comm.rank, link.peer) =>
        {
            Err(LinkError::Unreachable(error.to_string()))
        }
        Err(error) if HandshakeError::means_gone(&error) => Err(LinkError::Closed),
        Err(error) => {
            if let HandshakeError::Io(error) = &error
                && is_local_shortage(error)
            {
                fail_for_lack(comm, link, error);
            }
            Err(LinkError::Unreachable(error.to_string()))
        }
    }
}

pub fn fail_for_lack(comm: &CommState, link: LinkKey, error: &io::Error) {
    let problem = format!("cannot open a link to rank {}: {error}", link.peer);
    comm.fail(FailureKind::System.because(problem));
}

/// What a failed rank answers to any request.
pub fn refusal(comm: &CommState) -> Option<Answer> {
    comm.status.failure().map(|failure| match failure.kind {
        FailureKind::Aborted => Answer::Aborted,
        _ => Answer::Failed(failure.seen_by_peers_of(comm.rank)),
    })
}
