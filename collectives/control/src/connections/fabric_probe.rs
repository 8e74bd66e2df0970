//! Testing libfabric with real traffic.
//!
//! Each rank exchanges patterns with one on the next host. What it finds goes to rank 0 with
//! [its report](super::peer_probe), and all ranks then keep libfabric or give it up together.

use std::sync::Arc;
use std::time::Duration;

use anyccl_transport::TransportKind;
use anyccl_transport::transports::Trial;
use tokio::time::sleep;

use super::request::{connect_to, direction_ids};
use crate::link_key::LinkKey;
use crate::net::clock::within;
use crate::net::handshake::HandshakeError;
use crate::net::socket::Socket;
use crate::net::thread::run_blocking;
use crate::protocol::{MESSAGE_LIMIT, ProbeStep, Request};
use crate::state::CommState;

type Verdict = Result<(), String>;

/// How long each step may take. A provider needs a while to connect, however short the timeout.
fn step_limit(comm: &CommState) -> Duration {
    // With nothing to fall back on, giving up on a host that is only busy would end the job.
    let factor = if comm.peers.transport == TransportKind::Ofi { 6 } else { 1 };
    comm.timeout().clamp(Duration::from_secs(3), factor * Trial::WITHIN)
}

/// How much longer than the timeout [`try_fabric`] may take.
pub fn trial_limit(comm: &CommState) -> Duration {
    4 * step_limit(comm)
}

/// Gives the partner and the reason, if the patterns did not cross.
pub async fn try_fabric(comm: &CommState) -> Option<(u32, String)> {
    let partner = comm.peers.partner_on_fabric(comm.rank)?;
    let why = match listen(comm, partner, true).await {
        Ok(trial) => lead(comm, partner, trial).await?.err()?,
        Err(why) => return Some((partner, why)),
    };
    // A partner that is gone or stopped says nothing about the provider.
    within(step_limit(comm), connect_to(comm, partner)).await?.ok().map(|_| (partner, why))
}

/// `None` if the partner has not answered.
async fn lead(comm: &CommState, partner: u32, mut trial: Trial) -> Option<Verdict> {
    let ask = async {
        let mut socket = connect_to(comm, partner).await.ok()?;
        socket.send(&Request::PeerProbe(comm.rank, ProbeStep::Fabric), None).await.ok()?;
        Some((socket.receive::<Verdict>(MESSAGE_LIMIT).await.ok()?, socket))
    };
    let (listening, mut socket) = within(comm.timeout(), ask).await??;
    if listening.is_err() {
        return Some(listening);
    }
    let limit = step_limit(comm);
    let own = async { exchange(&mut trial, limit).await.map_err(Some) };
    let theirs = async {
        let heard = within(2 * limit, socket.receive::<Verdict>(MESSAGE_LIMIT)).await;
        heard.and_then(Result::ok).ok_or(None)?.map_err(Some)
    };
    tokio::try_join!(own, theirs).map_or_else(|why| why.map(Err), |_| Some(Ok(())))
}

/// The partner's side. It answers once when it listens, and again with what it has found.
pub async fn answer_trial(
    comm: &CommState,
    peer: u32,
    mut socket: Socket,
) -> Result<(), HandshakeError> {
    let (trial, limit) = (listen(comm, peer, false).await, step_limit(comm));
    socket.send(&trial.as_ref().map(drop), None).await?;
    if let Ok(mut trial) = trial {
        // It may take longer than a request can, and ends if the peer hangs up.
        tokio::spawn(async move {
            let verdict = tokio::select! {
                verdict = exchange(&mut trial, limit) => verdict,
                _ = socket.receive::<()>(0) => return,
            };
            let _ = socket.send(&verdict, None).await;
        });
    }
    Ok(())
}

async fn listen(comm: &CommState, peer: u32, leads: bool) -> Result<Trial, String> {
    let ends = comm.fabric.clone().zip(comm.peers.infos[peer as usize].fabric.as_ref());
    let (fabric, theirs) = ends.ok_or("there is no endpoint")?;
    let ids = direction_ids(comm, LinkKey { peer, channel: 0 });
    let mut trial = Trial::new(fabric, &theirs.bytes, ids, leads)?;
    until(|| trial.is_listening(), step_limit(comm), "the provider took no receive").await?;
    Ok(trial)
}

async fn exchange(trial: &mut Trial, limit: Duration) -> Verdict {
    trial.send();
    until(|| trial.has_passed(), limit, "a test pattern did not arrive").await
}

async fn until(
    mut is_so: impl FnMut() -> Result<bool, String>,
    limit: Duration,
    or_else: &str,
) -> Verdict {
    let poll = async {
        while !is_so()? {
            sleep(Duration::from_millis(1)).await;
        }
        Ok(())
    };
    within(limit, poll).await.unwrap_or_else(|| Err(format!("{or_else} within {limit:?}")))
}

/// Finds out whether this rank's links can keep their payloads in device memory. No peer need know.
pub async fn try_device_memory(comm: &Arc<CommState>, limit: Duration) {
    if let Some(fabric) = comm.fabric().filter(|it| it.is_device_in_doubt()) {
        let (_waiting, theirs) = (comm.app.wait(), fabric.clone());
        if within(limit, run_blocking(move || theirs.probe_device_memory())).await.is_none() {
            fabric.settle_device_memory(Err(format!("a driver was busy for {limit:?}")));
        }
    }
}
