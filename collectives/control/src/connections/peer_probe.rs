//! Testing peer access with real data, and agreeing on the outcome.
//!
//! For each pair that is in doubt, each rank writes a pattern into the other's device memory, and asks
//! that rank whether it is there. Rank 0 collects the faults and tells all ranks. Every rank can see
//! from the peer infos whether any pair is in doubt. If none is, nothing is sent.
//!
//! The outcome of [libfabric's test](super::fabric_probe) is agreed on in the same round.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use anyccl_hal::ExportedMemory;
use anyccl_os::lock;
use anyccl_transport::TransportKind;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::fabric_probe::{answer_trial, trial_limit, try_device_memory, try_fabric};
use super::request::{connect_to, send_request};
use crate::export::{Import, ImportRequest};
use crate::net::clock::within;
use crate::net::handshake::HandshakeError;
use crate::net::socket::Socket;
use crate::net::thread::run_blocking;
use crate::peers::unusable;
use crate::prober::{Pattern, ProbeFault, Prober};
use crate::protocol::{Findings, MESSAGE_LIMIT, ProbeStep, Request};
use crate::state::CommState;
use crate::wording::names;
use crate::{Failure, FailureKind};

/// For a driver call that does not return. A prober gives up on a busy device much sooner.
const PAIR_WITHIN: Duration = Duration::from_secs(30);
/// Rank 0's time limit should pass first, since it knows who is missing.
const ROOT_GRACE: Duration = Duration::from_secs(2);
/// How long rank 0 goes without a report before it looks whether the next rank is still there.
const LOOK_EVERY: Duration = Duration::from_millis(500);
/// The longest encoding of an entry in an [`Outcome`].
const ENTRY_BYTES: usize = 11;

/// The pairs that have failed, lower rank first, each with whether that is conclusive. And whether the
/// fabric has.
type Outcome = Result<(BTreeMap<[u32; 2], bool>, bool), Failure>;
/// By the writer and then the owner.
type Faults = BTreeMap<[u32; 2], ProbeFault>;

/// Ends once this rank knows which pairs are direct, and what joins hosts. Without `may_probe`, pairs in
/// doubt are not direct, and a card that is in doubt does not use device memory.
pub async fn settle_peer_access(comm: Arc<CommState>, may_probe: bool) -> Result<(), Failure> {
    let peers = &comm.peers;
    let in_doubt = peers.device_pairs().filter(|&[a, b]| peers.known_access(a, b).is_none());
    let pairs: Vec<_> = in_doubt.collect();
    if comm.rank == 0 {
        peers.why_not_fabric().inspect(|why| warn_of_tcp(&comm, why));
    }
    if may_probe && (!pairs.is_empty() || peers.partner_on_fabric(comm.rank).is_some()) {
        let _waiting = comm.app.wait();
        probe(&comm, &pairs).await?;
    }
    if may_probe {
        try_device_memory(&comm, PAIR_WITHIN).await;
    }
    comm.peer_probe.end();
    Ok(())
}

async fn probe(comm: &Arc<CommState>, pairs: &[[u32; 2]]) -> Result<(), Failure> {
    let own_pairs = || pairs.iter().filter(|pair| pair.contains(&comm.rank));
    let peer_in = |&[a, b]: &[u32; 2]| if a == comm.rank { b } else { a };
    let try_one = |peer| {
        let comm = comm.clone();
        async move {
            let outcome = within(PAIR_WITHIN, write_to(&comm, peer)).await;
            Some((peer, outcome.unwrap_or(Err(inconclusive("a driver is busy"))).err()?))
        }
    };
    let trials: JoinSet<_> = own_pairs().map(peer_in).map(try_one).collect();
    let peer_access = trials.join_all().await.into_iter().flatten().collect();
    let (failed, has_fabric_failed) = match comm.rank {
        0 => conclude(comm, pairs, peer_access).await,
        _ => report(comm, pairs, Findings { peer_access, fabric: try_fabric(comm).await }).await,
    }?;
    if has_fabric_failed {
        comm.peers.give_up_fabric();
        comm.fabric.iter().for_each(|fabric| fabric.close());
    }
    let reach = |rank: u32| comm.peers.infos[rank as usize].reach.as_ref();
    for pair in own_pairs().filter(|pair| failed.get(*pair) != Some(&false)) {
        if let (Some(own), Some(peers)) = (reach(comm.rank), reach(peer_in(pair))) {
            own.remember(peers, !failed.contains_key(pair));
        }
    }
    comm.peers.set_failed_probes(failed.into_keys());
    Ok(())
}

/// How long rank 0 waits for all reports.
fn reports_within(comm: &CommState, pairs: &[[u32; 2]]) -> Duration {
    let for_pairs = (!pairs.is_empty()).then_some(PAIR_WITHIN);
    let for_fabric = comm.peers.partner_on_fabric(comm.rank).map(|_| trial_limit(comm));
    comm.timeout() + for_pairs.into_iter().chain(for_fabric).sum::<Duration>()
}

fn inconclusive(why: impl Display) -> ProbeFault {
    ProbeFault::Inconclusive(why.to_string())
}

/// A driver may block, and the control thread serves every communicator.
async fn on_device<T: Send + 'static>(
    comm: &CommState,
    work: impl FnOnce(&dyn Prober) -> Result<T, ProbeFault> + Send + 'static,
) -> Result<T, ProbeFault> {
    let prober =
        comm.peer_probe.prober.clone().ok_or_else(|| inconclusive("there is no device"))?;
    run_blocking(move || work(&*prober)).await.map_err(inconclusive)?
}

async fn write_to(comm: &CommState, peer: u32) -> Result<(), ProbeFault> {
    let request = |step| Request::PeerProbe(comm.rank, step);
    let mut socket = connect_to(comm, peer).await.map_err(inconclusive)?;
    socket.send(&request(ProbeStep::Export), None).await.map_err(inconclusive)?;
    let exported: Result<_, _> = socket.receive(MESSAGE_LIMIT).await.map_err(inconclusive)?;
    let import = exported.map(|bytes| Import::arrived(bytes, socket))?;
    let pattern = Pattern::new(comm.id(), comm.rank, peer);
    on_device(comm, move |prober| prober.write(import, &pattern)).await?;
    send_request(comm, peer, &request(ProbeStep::Check)).await.map_err(inconclusive)?
}

/// `peer` is one of the communicator's ranks.
pub async fn answer_probe(
    comm: &CommState,
    peer: u32,
    step: ProbeStep,
    socket: Socket,
) -> Result<(), HandshakeError> {
    match step {
        ProbeStep::Export => {
            let request = ImportRequest::new(socket);
            let (ranks, export) = (comm.peers.size(), request.export()?);
            let (answer, descriptor) =
                match on_device(comm, move |it| it.export(ranks, export)).await {
                    Ok(ExportedMemory { bytes, descriptor }) => (Ok(bytes), descriptor),
                    Err(fault) => (Err(fault), None),
                };
            request.answer(&answer, descriptor).await?;
        }
        ProbeStep::Check => {
            let pattern = Pattern::new(comm.id(), peer, comm.rank);
            socket.send(&on_device(comm, move |it| it.check(&pattern)).await, None).await?;
        }
        ProbeStep::Report(findings) => {
            drop(comm.peer_probe.reports.sender.send((peer, findings, socket)))
        }
        ProbeStep::Fabric => answer_trial(comm, peer, socket).await?,
    }
    Ok(())
}

async fn report(comm: &CommState, pairs: &[[u32; 2]], findings: Findings) -> Outcome {
    let exchange = async {
        let mut socket = connect_to(comm, 0).await?;
        socket.send(&Request::PeerProbe(comm.rank, ProbeStep::Report(findings)), None).await?;
        Ok::<_, HandshakeError>(socket.receive(MESSAGE_LIMIT + ENTRY_BYTES * pairs.len()).await?)
    };
    let (kind, problem) = match within(reports_within(comm, pairs) + ROOT_GRACE, exchange).await {
        Some(Ok(outcome)) => return outcome,
        Some(Err(error)) => (FailureKind::Remote, format!("was lost during start-up: {error}")),
        None => (FailureKind::Timeout, "stopped answering during start-up".into()),
    };
    Err(kind.because(format!("rank 0 {problem}")).blaming(vec![0]))
}

/// Rank 0's part. A rank that ends meanwhile is left for the first call to find, as if it had ended later.
async fn conclude(comm: &CommState, pairs: &[[u32; 2]], own: Vec<(u32, ProbeFault)>) -> Outcome {
    let (mut faults, mut of_fabric) = (Faults::new(), BTreeMap::new());
    let mut take_in = |writer, Findings { peer_access, fabric }| {
        faults.extend(peer_access.into_iter().map(|(owner, fault)| ([writer, owner], fault)));
        of_fabric.extend(fabric.map(|(partner, why)| ([writer, partner], why)));
    };
    take_in(0, Findings { peer_access: own, fabric: None });
    let (mut silent, mut sockets) = (comm.ranks().skip(1).collect::<BTreeSet<_>>(), Vec::new());
    let collect = async {
        let Some(mut inbox) = lock(&comm.peer_probe.reports.inbox).take() else { return };
        let mut gone = BTreeSet::new();
        while let Some(&awaited) = silent.difference(&gone).next() {
            match timeout(LOOK_EVERY, inbox.recv()).await {
                Ok(Some((writer, theirs, socket))) => {
                    take_in(writer, theirs);
                    silent.remove(&writer);
                    sockets.push(socket);
                }
                _ => gone.extend(is_gone(comm, awaited).await.then_some(awaited)),
            }
        }
    };
    // The others' clocks run while this rank tests the fabric.
    let (fabric, collected) =
        tokio::join!(try_fabric(comm), within(reports_within(comm, pairs), collect));
    take_in(0, Findings { peer_access: Vec::new(), fabric });
    let outcome = match collected {
        Some(()) => {
            let verdict = |&[a, b]: &[u32; 2]| {
                let found = [[a, b], [b, a]].map(|way| faults.get(&way)).into_iter().flatten();
                let is_conclusive =
                    found.map(|it| !matches!(it, ProbeFault::Inconclusive(_))).max();
                let has_died = silent.contains(&a) || silent.contains(&b);
                Some(([a, b], if has_died { false } else { is_conclusive? }))
            };
            of_fabric.retain(|pair, _| !pair.iter().any(|rank| silent.contains(rank)));
            let failed = pairs.iter().filter_map(verdict).collect();
            has_fabric_failed(comm, &of_fabric).map(|has_failed| (failed, has_failed))
        }
        None => {
            let problem = format!("{} stopped answering during start-up", names(&silent));
            Err(FailureKind::Timeout.because(problem).blaming(Vec::from_iter(silent)))
        }
    };
    for socket in sockets {
        within(PAIR_WITHIN, socket.send(&outcome, None)).await;
    }
    warn(comm, &faults);
    outcome
}

/// An error if it has, and the ranks were told to use it.
fn has_fabric_failed(
    comm: &CommState,
    faults: &BTreeMap<[u32; 2], String>,
) -> Result<bool, Failure> {
    // A rank that has met an error leaves its partner only to run out of time.
    let first = faults.iter().min_by_key(|(_, why)| !why.starts_with("libfabric"));
    let Some((pair, why)) = first else { return Ok(false) };
    let [a, b] = pair.map(|rank| job_rank(comm, rank));
    let provider = comm.fabric.as_ref().map_or("", |it| &it.address.provider);
    let why = format!("{provider} failed a test between rank {a} and rank {b}: {why}");
    if comm.peers.transport == TransportKind::Ofi {
        return Err(unusable(why));
    }
    warn_of_tcp(comm, &why);
    Ok(true)
}

fn warn_of_tcp(comm: &CommState, why: &str) {
    lock(&comm.peer_probe.warnings).push(format!("using TCP in place of libfabric: {why}"));
}

fn job_rank(comm: &CommState, rank: u32) -> u32 {
    comm.peers.job_ranks.get(rank as usize).copied().unwrap_or(rank)
}

/// The heartbeat tells all ranks of a death, but not of an orderly exit.
async fn is_gone(comm: &CommState, rank: u32) -> bool {
    let is_refused = async { connect_to(comm, rank).await.is_err_and(|error| error.means_gone()) };
    comm.departures.has(rank) || timeout(LOOK_EVERY, is_refused).await == Ok(true)
}

/// A refusal is no news unless both drivers had claimed access.
fn warn(comm: &CommState, faults: &Faults) {
    let reach = |rank: u32| comm.peers.infos.get(rank as usize)?.reach.as_ref();
    let claims = |a, b| reach(a).zip(reach(b)).and_then(|(a, b)| a.claim_to(b)) == Some(true);
    let news = faults.iter().filter(|&(&[a, b], fault)| {
        !matches!(fault, ProbeFault::Refused(_)) || claims(a, b) && claims(b, a)
    });
    let pairs: BTreeSet<_> = news.clone().map(|(&[a, b], _)| [a.min(b), a.max(b)]).collect();
    if let Some((way, fault)) = news.into_iter().next() {
        let ([from, to], count) = (way.map(|rank| job_rank(comm, rank)), pairs.len());
        let plural = if count == 1 { "" } else { "s" };
        lock(&comm.peer_probe.warnings).push(format!(
            "using host memory in place of peer access for {count} pair{plural} of ranks: \
             from rank {from} to rank {to}, {fault}"
        ));
    }
}
