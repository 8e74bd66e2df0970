//! Giving a busy TCP link more connections, over each interface that reaches its peer.
//!
//! The link goes on meanwhile, and never needs them. So a stripe that cannot be opened fails nothing.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyccl_os::withhold;
use anyccl_transport::{Connection, Direction};
use if_addrs::IfAddr;
use rustix::net::{getpeername, getsockname};
use rustix::process::{Resource, getrlimit};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::request::dialer_to;
use crate::link_key::LinkKey;
use crate::net::dial::is_own;
use crate::net::handshake::HandshakeError;
use crate::net::socket::{Socket, can_spare};
use crate::protocol::{MESSAGE_LIMIT, Request};
use crate::state::CommState;

/// A direction gets this many connections even on fewer interfaces, since clouds limit the rate of
/// each, and a bond or a switch keeps each to one path.
const FEWEST_CONNECTIONS: usize = 4;
/// The most stripes that a rank opens and accepts in one communicator.
pub const MOST_STRIPES: usize = 64;
/// A path whose ends disagree on the size of packets passes a handshake, and drops this.
const PROBE_BYTES: usize = 32 << 10;

pub async fn dial_stripes(comm: Arc<CommState>, link: LinkKey) {
    let Some(connection) = connection_of(&comm, link) else { return };
    let source = getsockname(&connection).and_then(SocketAddr::try_from);
    let target = getpeername(&connection).ok().flatten().map(SocketAddr::try_from);
    let (Ok(source), Some(Ok(target))) = (source, target) else { return };
    // Within a host there is no wire to add.
    if target.ip().is_loopback() || is_own(target) {
        return;
    }
    let [ours, theirs] =
        [comm.rank, link.peer].map(|it| &comm.peers.infos[it as usize].address.tcp);
    let mut subnets = if_addrs::get_if_addrs().unwrap_or_default();
    subnets.retain(|it| ours.iter().any(|offered| offered.ip() == it.ip()));
    let subnets: Vec<_> = subnets.iter().map(|it| subnet_of(&it.addr)).collect();
    // An address that every host has is no way to the peer.
    let mut targets = theirs.clone();
    targets.retain(|&it| !it.ip().is_loopback() && !is_own(it));

    let mut dials = JoinSet::new();
    for route in routes((source.ip(), target), &targets, &subnets) {
        // A duplicate gets the number that the stripe would.
        let next = withhold(|| connection.as_fd().try_clone_to_owned());
        if !next.is_ok_and(|next| count_stripe(&comm, &next)) {
            break;
        }
        let (comm, connection) = (comm.clone(), connection.clone());
        dials.spawn(async move {
            let dialed =
                timeout(comm.timeout(), dial_stripe(&comm, link, route, &connection)).await;
            if !matches!(dialed, Ok(Ok(true))) {
                comm.stripes.fetch_sub(1, Relaxed);
            }
        });
    }
    while dials.join_next().await.is_some() {}
}

/// Counts one more stripe, if there is room for it and its `descriptor`.
fn count_stripe(comm: &CommState, descriptor: &impl AsFd) -> bool {
    let most = most_stripes(getrlimit(Resource::Nofile).current, comm.peers.size());
    let more = |count| (count < most).then_some(count + 1);
    can_spare(descriptor) && comm.stripes.fetch_update(Relaxed, Relaxed, more).is_ok()
}

/// They never close, so they fit in half of the `limit` on descriptors beside a link to every rank.
fn most_stripes(limit: Option<u64>, ranks: u32) -> usize {
    let room = limit.map_or(u64::MAX, |limit| (limit / 2).saturating_sub(ranks.into()));
    room.min(MOST_STRIPES as u64) as usize
}

/// Says whether the link now has it.
async fn dial_stripe(
    comm: &CommState,
    link: LinkKey,
    (source, target): Route,
    connection: &Connection,
) -> Result<bool, HandshakeError> {
    let mut socket = dialer_to(comm, link.peer).bound_to(source).any_of(&[target]).await?;
    let request = Request::Stripe(LinkKey { peer: comm.rank, ..link }, vec![0; PROBE_BYTES]);
    socket.send(&request, None).await?;
    Ok(socket.receive(MESSAGE_LIMIT).await?
        && connection.add_stripe(Direction::Outgoing, socket.into_link_socket()))
}

/// The peer may send as soon as it has the answer, and a reader that then missed the stripe would
/// take the link for broken. So the stripe is added first.
pub fn accept_stripe(comm: &CommState, link: LinkKey, socket: Socket) -> std::io::Result<()> {
    let Some(connection) = connection_of(comm, link).filter(|_| count_stripe(comm, &socket)) else {
        return socket.send_now(&false);
    };
    let answer = socket.seal(&true)?;
    let socket = socket.into_link_socket();
    if connection.add_stripe(Direction::Incoming, socket.clone()) {
        anyccl_os::descriptor::send(socket, &answer, None)?;
    }
    Ok(())
}

fn connection_of(comm: &CommState, link: LinkKey) -> Option<Arc<Connection>> {
    comm.links.with_open(link, |halves| halves.connection.clone()).ok()??
}

/// The address to dial from, unless that is left to the kernel, and the one to dial.
type Route = (Option<IpAddr>, SocketAddr);
/// An address of this rank's, and the length of its prefix.
type Subnet = (IpAddr, u8);

fn subnet_of(address: &IfAddr) -> Subnet {
    match address {
        IfAddr::V4(it) => (it.ip.into(), it.prefixlen),
        IfAddr::V6(it) => (it.ip.into(), it.prefixlen),
    }
}

fn contains(&(own, prefix): &Subnet, other: IpAddr) -> bool {
    let common = match (own, other) {
        (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        _ => return false,
    };
    common >= prefix.into()
}

/// The stripes to try, beside a link's own connection. Where several interfaces are in a target's
/// subnet, the kernel would always choose the same, so they take turns.
fn routes(own: (IpAddr, SocketAddr), targets: &[SocketAddr], subnets: &[Subnet]) -> Vec<Route> {
    // An address of the other family is most often a second one of the same interface.
    let others = targets.iter().filter(|&&it| it != own.1 && it.is_ipv4() == own.1.is_ipv4());
    let targets: Vec<_> = [own.1].into_iter().chain(others.copied()).collect();
    let mut routes = vec![(Some(own.0), own.1)];
    for &target in targets.iter().cycle().take(targets.len().max(FEWEST_CONNECTIONS)).skip(1) {
        let sources = subnets.iter().filter(|it| contains(it, target.ip())).map(|it| it.0);
        let uses = |source: &IpAddr| routes.iter().filter(|it| it.0 == Some(*source)).count();
        routes.push((sources.min_by_key(uses), target));
    }
    routes.split_off(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The link's own connection joins the first of each.
    fn routes_between(ours: &str, theirs: &str) -> String {
        let ips =
            |text: &str| text.split(' ').map(|it| it.parse().unwrap()).collect::<Vec<IpAddr>>();
        let subnets: Vec<_> = ips(ours).into_iter().map(|ip| (ip, 24)).collect();
        let targets: Vec<_> = ips(theirs).into_iter().map(|ip| (ip, 1).into()).collect();
        let text = |(source, target): Route| {
            format!("{}>{}", source.map(|it| it.to_string()).unwrap_or_default(), target.ip())
        };
        let routes = routes((subnets[0].0, targets[0]), &targets, &subnets);
        routes.into_iter().map(text).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn every_interface_gets_a_stripe_from_its_own_subnet() {
        assert_eq!(
            routes_between(
                "1.0.0.1 1.0.2.1 1.0.1.1",
                "1.0.0.2 1.0.1.2 1.0.2.2 1.0.3.2 fd00::2 1.0.4.2"
            ),
            "1.0.1.1>1.0.1.2 1.0.2.1>1.0.2.2 >1.0.3.2 >1.0.4.2"
        );
    }

    #[test]
    fn few_interfaces_get_several_and_those_of_one_subnet_take_turns() {
        assert_eq!(routes_between("1.0.0.1", "2.0.0.1"), ">2.0.0.1 >2.0.0.1 >2.0.0.1");
        assert_eq!(
            routes_between("1.0.0.1 1.0.0.2", "1.0.0.8 1.0.0.9"),
            "1.0.0.2>1.0.0.9 1.0.0.1>1.0.0.8 1.0.0.2>1.0.0.9"
        );
    }

    #[test]
    fn stripes_leave_room_for_a_link_to_every_rank() {
        assert_eq!(
            [2, 500, 700].map(|ranks| most_stripes(Some(1024), ranks)),
            [MOST_STRIPES, 12, 0]
        );
        assert_eq!([Some(1 << 20), None].map(|limit| most_stripes(limit, 700)), [MOST_STRIPES; 2]);
    }
}
