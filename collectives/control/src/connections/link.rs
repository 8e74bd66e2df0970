//! Opening links. Either end may dial, and the other end's control thread answers.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use anyccl_transport::{
    ArenaPlace, Link, LinkError, Path, Segment, Transport, TransportKind, local_link,
};
use tokio::time::sleep;

use super::request::{answer_for_link, direction_ids, fail_for_lack, open_stream, refusal};
use crate::FailureKind;
use crate::link_key::LinkKey;
use crate::net::handshake::HandshakeError;
use crate::net::multiplexer::Substream;
use crate::net::socket::Socket;
use crate::net::stream::ControlStream;
use crate::protocol::{Answer, MESSAGE_LIMIT, Request};
use crate::state::links::Halves;
use crate::state::{Action, CommState};

const REDIAL_AFTER: Duration = Duration::from_millis(500);

pub fn open_link(comm: &CommState, link: LinkKey) {
    if !comm.links.claim(link) {
        return;
    }
    if link.peer != comm.rank {
        let _ = comm.actions.send(Action::Dial(link));
        return;
    }
    match local_link(
        comm.peers.slot_size_of(comm.rank, link),
        !comm.peers.has_peer_access(comm.rank, link),
    ) {
        Ok((sender, receiver)) => {
            let (sender, receiver) = (Some(sender.into()), Some(receiver.into()));
            comm.links.settle(link, Ok(Halves { sender, receiver, connection: None }));
        }
        Err(error) => fail_for_lack(comm, link, &error),
    }
}

pub async fn dial_link(comm: Arc<CommState>, link: LinkKey) {
    // The peer may abort or leave before its own call arrives, and only another call would show that.
    let is_dialing = || matches!(comm.links.with_open(link, |_| ()), Ok(None));
    loop {
        if !dial_is_crossed(&comm, link).await {
            return;
        }
        sleep(REDIAL_AFTER).await;
        if !is_dialing() || comm.status.has_failed() {
            return;
        }
    }
}

/// Dials once. Says whether the peer is dialing too, and its call is the one that counts.
async fn dial_is_crossed(comm: &CommState, link: LinkKey) -> bool {
    let ask = async {
        match open_stream(comm, link.peer).await? {
            ControlStream::Own(socket) => offer_on_socket(comm, link, socket).await,
            ControlStream::Shared(substream) => offer_on_substream(comm, link, substream).await,
        }
    };
    match answer_for_link(comm, link, ask.await) {
        Ok((Answer::Accepted, Some(opened))) => install_link(comm, link, opened, true),
        Ok((Answer::Crossed, _)) => return true,
        Ok(_) => comm.links.settle(link, Err(LinkError::Garbled)),
        Err(error) => comm.links.settle(link, Err(error)),
    }
    false
}

/// The peer's answer, and this rank's end of the link if that is yes.
type Offered = Result<(Answer, Option<Result<Link, String>>), HandshakeError>;

async fn offer_on_socket(comm: &CommState, link: LinkKey, mut socket: Socket) -> Offered {
    let (path, transport) = transport_of(comm, link);
    let created = Segment::create(transport.memory(), comm.peers.slot_size_of(comm.rank, link));
    let (segment, file) = created.inspect_err(|error| fail_for_lack(comm, link, error))?;
    let request = Request::Link(LinkKey { peer: comm.rank, ..link }, None);
    socket.send(&request, file.as_ref().map(AsFd::as_fd)).await?;
    let answer = socket.receive(MESSAGE_LIMIT).await?;
    let open = || Link::open_on(transport, &path, (socket.into_link_socket(), 0), &segment, true);
    let opened = matches!(answer, Answer::Accepted).then(open);
    Ok((answer, opened))
}

/// The link opens before the peer can use it. It thus gets every descriptor that is passed, and if it
/// is dropped meanwhile the peer finds it closed.
async fn offer_on_substream(comm: &CommState, link: LinkKey, mut substream: Substream) -> Offered {
    let (path, transport) = transport_of(comm, link);
    let _turn = substream.turn_to_offer().await?;
    let allocated = substream.arena().allocate(comm.peers.slot_size_of(comm.rank, link));
    let rings = allocated.inspect_err(|error| fail_for_lack(comm, link, error))?;
    let opened = Link::open_on(transport, &path, substream.link_socket(), &rings.segment, true);
    let request = Request::Link(LinkKey { peer: comm.rank, ..link }, Some(rings.place));
    substream.send(&request, Some(&rings.file), false)?;
    let answer = substream.receive(MESSAGE_LIMIT).await?;
    if let Answer::Crossed = answer {
        drop(opened);
        substream.arena().give_back(rings);
        return Ok((answer, None));
    }
    Ok((answer, Some(opened)))
}

/// Takes or refuses a link that a peer has dialed. It never gives way to another task, so the
/// answer and the table always agree, and the answer is on the socket before any message can be.
pub fn accept_link(
    comm: &CommState,
    link: LinkKey,
    place: Option<ArenaPlace>,
    mut stream: ControlStream,
) -> Result<(), HandshakeError> {
    if let Some(refusal) = refusal(comm) {
        return Ok(stream.answer_now(&refusal)?);
    }
    if !comm.links.claim_for_peer(link, comm.rank) {
        return Ok(stream.answer_now(&Answer::Crossed)?);
    }
    let (path, transport) = transport_of(comm, link);
    let (size, file) = (comm.peers.slot_size_of(comm.rank, link), stream.take_descriptor());
    let file = file.as_ref().map(AsFd::as_fd);
    let attached = match (&stream, place) {
        (ControlStream::Shared(substream), Some(place)) => {
            substream.arena().attach(size, place, file)
        }
        _ => Segment::attach(transport.memory(), size, file),
    };
    let Ok(segment) = attached.inspect_err(|error| fail_for_lack(comm, link, error)) else {
        return Ok(stream.answer_now(&refusal(comm).unwrap_or(Answer::Aborted))?);
    };
    let opened = match stream {
        ControlStream::Own(socket) => socket.send_now(&Answer::Accepted).map(|()| {
            Link::open_on(transport, &path, (socket.into_link_socket(), 0), &segment, false)
        }),
        ControlStream::Shared(mut substream) => {
            let opened = Link::open_on(transport, &path, substream.link_socket(), &segment, false);
            substream.send(&Answer::Accepted, None, true).map(|()| opened)
        }
    };
    match opened {
        Ok(opened) => install_link(comm, link, opened, false),
        Err(_) => comm.links.settle(link, Err(LinkError::Closed)),
    }
    Ok(())
}

/// The first transport that reaches a link's peer, and what it is told of the link.
fn transport_of(comm: &CommState, link: LinkKey) -> (Path<'_>, &dyn Transport) {
    let fabric = comm.peers.infos[link.peer as usize].fabric.as_ref();
    let path = Path {
        kind: comm.peers.transport_between(comm.rank, link.peer),
        has_peer_access: comm.peers.has_peer_access(comm.rank, link),
        fabric_address: fabric.map_or(&[], |address| &address.bytes),
        may_use_device_memory: comm.peers.may_use_device_memory(comm.rank, link),
        ids: direction_ids(comm, link),
    };
    let transport = comm.transports.iter().find(|transport| transport.reaches(&path));
    (path, &**transport.expect("the last transport reaches every peer"))
}

fn install_link(comm: &CommState, link: LinkKey, opened: Result<Link, String>, dialed: bool) {
    let mut opened = match opened {
        Ok(opened) => opened,
        Err(problem) => return fail_for_lack(comm, link, &io::Error::other(problem)),
    };
    if !comm.peers.has_device(link.peer) {
        opened.allow_indirect_payloads(comm.pool.as_ref());
    }
    if comm.peers.transport_between(comm.rank, link.peer) == TransportKind::Tcp {
        let actions = comm.actions.clone();
        opened
            .connection
            .on_need_for_stripes(move || drop(actions.send(Action::DialStripes(link))));
    }
    comm.links.settle(link, Ok(opened.into()));
    if let Some(window_service) = comm.status.window_service.get().filter(|_| !dialed) {
        window_service.hear_of_link(link);
    }
    // An abort may have gone through the table just before this link was in it.
    if comm.status.failure().is_some_and(|failure| failure.kind == FailureKind::Aborted) {
        comm.links.abort_all();
    }
}
