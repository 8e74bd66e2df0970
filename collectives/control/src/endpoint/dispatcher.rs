//! An endpoint's task on the control thread. It hands each action of its own rank, and each request
//! of a peer, to the service that deals with it.

use std::ops::ControlFlow;
use std::sync::Arc;

use anyccl_transport::Encryption;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::FailureKind;
use crate::connections::broadcast::{alert_waiters, announce_failure, broadcast};
use crate::connections::link::{accept_link, dial_link};
use crate::connections::memory::{export_memory, export_window, import_memory};
use crate::connections::peer_probe::answer_probe;
use crate::connections::registration::map_registered;
use crate::connections::request::listener_key;
use crate::connections::stripes::{accept_stripe, dial_stripes};
use crate::membership::departures::hear_of_departure;
use crate::membership::shrink_task::answer_shrink;
use crate::net::acceptor::Acceptor;
use crate::net::handshake::HandshakeError;
use crate::net::listener::Listener;
use crate::net::manager::Route;
use crate::net::socket::is_tampered;
use crate::net::stream::ControlStream;
use crate::protocol::{MESSAGE_LIMIT, Request};
use crate::state::{Action, CommState};
use crate::watchdog::heartbeat::{admit_watcher, run_heartbeat};
use crate::watchdog::leader::{lead, seek_root_cause, take_escalation};
use crate::watchdog::stalls::run_watchdog;
use crate::watchdog::survey::own_report;
use crate::watchdog::wait_graph::take_probe;

/// Where peers reach an endpoint.
pub enum Listening {
    Own(Listener),
    /// Its requests come as actions.
    Shared(Route),
}

pub async fn serve(
    comm: Arc<CommState>,
    listening: Listening,
    mut actions: UnboundedReceiver<Action>,
) {
    let cannot_accept = |error| fail_to_accept(&comm, &error);
    let (mut acceptor, _route) = match listening {
        Listening::Own(listener) => {
            let acceptor = Acceptor::new(listener, listener_key(&comm, comm.rank))
                .map(|it| it.encrypting(comm.encryption == Encryption::Always));
            (acceptor.map(Box::new).map_err(cannot_accept).ok(), None)
        }
        Listening::Shared(route) => (None, Some(route)),
    };
    let mut tasks = JoinSet::new();
    tasks.spawn(run_heartbeat(comm.clone()));
    loop {
        tokio::select! {
            action = actions.recv() => {
                if start(comm.clone(), action.unwrap_or(Action::Stop), &mut tasks).is_break() {
                    return;
                }
            }
            Some(accepted) = async { Some(acceptor.as_mut()?.admit().await) } => match accepted {
                Ok(socket) => {
                    tasks.spawn(answer_in_time(comm.clone(), ControlStream::Own(socket)));
                }
                Err(error) => {
                    cannot_accept(error);
                    acceptor = None;
                }
            },
            Some(_) = tasks.join_next() => {}
        }
    }
}

fn fail_to_accept(comm: &CommState, error: &std::io::Error) {
    comm.fail(FailureKind::System.because(format!("cannot accept a connection: {error}")));
}

fn start(comm: Arc<CommState>, action: Action, tasks: &mut JoinSet<()>) -> ControlFlow<()> {
    match action {
        Action::Answer(stream) => drop(tasks.spawn(answer_in_time(comm, *stream))),
        Action::FailToAccept(error) => fail_to_accept(&comm, &error),
        Action::Dial(link) => drop(tasks.spawn(dial_link(comm, link))),
        Action::DialStripes(link) => drop(tasks.spawn(dial_stripes(comm, link))),
        Action::Import(link) => drop(tasks.spawn(import_memory(comm, link))),
        Action::Watch => {
            let Some(&reporter) = comm.reporter.get() else { return ControlFlow::Continue(()) };
            tasks.spawn(run_watchdog(comm.clone(), reporter));
            tasks.spawn(lead(comm, reporter));
        }
        Action::Suspect(silent) => drop(tasks.spawn(seek_root_cause(comm, silent))),
        Action::Announce(news, silent) => drop(tasks.spawn(announce_failure(comm, *news, silent))),
        Action::Broadcast(request) => drop(tasks.spawn(broadcast(&comm, comm.ranks(), *request))),
        Action::AlertWaiters(after) => drop(tasks.spawn(alert_waiters(comm, after))),
        Action::TakeProbe(path) => drop(tasks.spawn(async move { take_probe(&comm, &path) })),
        Action::MapRegistered(socket) => drop(tasks.spawn(map_registered(comm, *socket))),
        Action::Stop => return ControlFlow::Break(()),
    }
    ControlFlow::Continue(())
}

/// Errors are dropped, since a caller that goes wrong finds out for itself. But it would take
/// a request that was changed on its way for a sign that this rank is gone.
async fn answer_in_time(comm: Arc<CommState>, stream: ControlStream) {
    let outcome = timeout(comm.timeout(), answer(comm.clone(), stream)).await;
    if let Ok(Err(HandshakeError::Io(error))) = outcome
        && is_tampered(&error)
    {
        let problem = format!("a peer's request to rank {} is lost: {error}", comm.rank);
        comm.fail(FailureKind::Remote.because(problem));
    }
}

async fn answer(comm: Arc<CommState>, mut stream: ControlStream) -> Result<(), HandshakeError> {
    #[cfg(test)]
    comm.requests.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
    let request = stream.receive(MESSAGE_LIMIT).await?;
    // The peer may have heard the probe's outcome first.
    if let Request::Link(..) | Request::Import(_) = request {
        comm.peer_probe.until_ended().await;
    }
    match request {
        Request::PeerProbe(peer, _) if !comm.ranks().contains(&peer) => {
            return Err(HandshakeError::Unrecognized);
        }
        Request::PeerProbe(peer, step) => {
            answer_probe(&comm, peer, step, stream.into_socket()?).await?
        }
        Request::Link(link, _) | Request::Import(link) if !comm.ranks().contains(&link.peer) => {
            return Err(HandshakeError::Unrecognized);
        }
        Request::Link(link, place) => accept_link(&comm, link, place, stream)?,
        Request::Stripe(link, _) => accept_stripe(&comm, link, stream.into_socket()?)?,
        Request::Import(link) => export_memory(&comm, link, stream.into_socket()?).await?,
        Request::Window(part) => export_window(&comm, part, stream.into_socket()?).await?,
        Request::Registration => match stream.into_socket()? {
            socket if socket.is_unix() => {
                drop(comm.actions.send(Action::MapRegistered(socket.into())))
            }
            _ => return Err(HandshakeError::Unrecognized),
        },
        Request::Shrink(request) => answer_shrink(&comm, request, stream.into_socket()?)?,
        Request::Question(question) => stream.send(&own_report(&comm, question)).await?,
        Request::Escalation(from, escalation) => {
            stream.send(&take_escalation(&comm, from, escalation)).await?;
        }
        Request::Heartbeat(watcher) => admit_watcher(&comm, watcher, stream),
        Request::Probe(path) => stream.answer_now(&take_probe(&comm, &path))?,
        Request::Alert => stream.answer_now(&comm.watchdog.alert())?,
        Request::Notice(failure) => stream.answer_now(&comm.hear(failure))?,
        Request::Departure(departure) => {
            hear_of_departure(&comm, departure);
            stream.answer_now(&())?;
        }
    }
    Ok(())
}
