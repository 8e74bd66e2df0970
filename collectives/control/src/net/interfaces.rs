//! Which of this host's addresses a rank offers, and in what order.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};

use anyccl_os::{Nic, Placement};

use super::socket::is_forbidden;
use crate::{Failure, FailureKind};

/// The interface that reaches only this host.
pub const LOOPBACK: &str = "lo";
/// Before a list of names, it leaves the choice of RDMA cards open.
const SOCKETS_ONLY: &str = "tcp:";
/// Each costs a descriptor, and space in every rank's table of peers.
const MOST_ADDRESSES: usize = 8;
/// Those of a rank's own NICs come on top, so that they push out none that may alone reach a peer.
const MOST_OWN_ADDRESSES: usize = 4;

/// How the names of InfiniBand's and Slingshot's interfaces start.
const FABRICS: &[&str] = &["ib", "hsn"];
/// The same for those that lead to containers and virtual machines, and seldom to another host.
const INWARD: &[&str] = &[
    "br-",
    "cali",
    "cilium",
    "cni",
    "docker",
    "flannel",
    "kube",
    "lxc",
    "lxd",
    "nodelocal",
    "podman",
    "vbox",
    "veth",
    "virbr",
    "vmnet",
    "vnet",
    "weave",
];

/// One address of an interface that is up.
struct Interface {
    name: String,
    index: u32,
    ip: IpAddr,
}

/// The addresses to listen on, best first. `names` is `ANYCCL_IFNAME`.
pub fn addresses(names: Option<&str>, placement: &Placement) -> Result<Vec<IpAddr>, Failure> {
    let names = names.map(for_sockets);
    let listed = match if_addrs::get_if_addrs() {
        Ok(listed) => listed,
        // Listing them takes a netlink socket, and ranks of one host can do without.
        Err(error) if is_forbidden(&error) && names.is_none_or(|names| names == LOOPBACK) => {
            return Ok(vec![Ipv4Addr::LOCALHOST.into()]);
        }
        Err(error) => {
            let problem = format!("cannot list the network interfaces: {error}");
            return Err(FailureKind::System.because(problem));
        }
    };
    let usable = listed.into_iter().filter(|it| it.is_oper_up() && !it.is_link_local());
    let usable =
        usable.map(|it| Interface { ip: it.ip(), index: it.index.unwrap_or(0), name: it.name });
    let nic_of = |name: &str| placement.nics.iter().position(|nic| nic.carries(name));
    choose(usable.collect(), names, nic_of, placement.own_nics)
        .map_err(|problem| FailureKind::Config.because(format!("ANYCCL_IFNAME: {problem}")))
}

fn for_sockets(names: &str) -> &str {
    names.trim_start().strip_prefix(SOCKETS_ONLY).unwrap_or(names)
}

/// What `names`, which is `ANYCCL_IFNAME`, says about RDMA cards.
pub fn for_rdma(names: Option<&str>) -> Option<&str> {
    names.filter(|&names| for_sockets(names) == names)
}

/// Whether `names` leaves a rank this NIC for sockets or for RDMA.
pub fn has_use_for_nic(names: Option<&str>, nic: &Nic) -> bool {
    allows_nic(names, nic) || nic.rdma_device.is_some() && allows_nic(for_rdma(names), nic)
}

/// Whether `names`, which is `ANYCCL_IFNAME`, leaves a rank this NIC. It says nothing about one that has
/// no interface, unless it keeps all traffic on the host.
pub fn allows_nic(names: Option<&str>, nic: &Nic) -> bool {
    let filter = Filter::parse(names.unwrap_or_default());
    match &nic.interface {
        Some(own) => {
            let is_on_it = |name: &&str| !filter.excludes && nic.carries(name);
            filter.place_of(own).is_some() || filter.names.iter().any(is_on_it)
        }
        None => filter.excludes || filter.names != [LOOPBACK],
    }
}

/// The same for an interface.
pub fn allows_interface(names: Option<&str>, interface: &str) -> bool {
    Filter::parse(names.unwrap_or_default()).place_of(interface).is_some()
}

/// `nic_of` gives the place of an interface's NIC in the rank's list, whose first `own_nics` are its share.
fn choose(
    mut interfaces: Vec<Interface>,
    names: Option<&str>,
    nic_of: impl Fn(&str) -> Option<usize>,
    own_nics: usize,
) -> Result<Vec<IpAddr>, String> {
    interfaces.retain(|it| it.name != LOOPBACK || it.ip.is_loopback());
    interfaces.sort_by_key(|it| (it.index, it.ip.is_ipv6()));
    // One of each family is enough, and on loopback one in all.
    let mut seen = BTreeSet::new();
    interfaces.retain(|it| seen.insert((it.name.clone(), it.ip.is_ipv6() && !it.ip.is_loopback())));

    let filter = Filter::parse(names.unwrap_or_default());
    let (mut chosen, mut known) = (Vec::new(), Vec::new());
    for Interface { name, ip, .. } in &interfaces {
        let is_second = known.contains(&name.as_str());
        if !is_second {
            known.push(name.as_str());
        }
        let among = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
        let merit = |place| (place, !ip.is_loopback(), among(INWARD), is_second);
        let nic = nic_of(name).unwrap_or(usize::MAX);
        chosen.extend(filter.place_of(name).map(|it| (merit(it), !among(FABRICS), nic, *ip)));
    }
    // Loopback is down in a new network namespace, where Unix sockets still serve.
    if chosen.is_empty() && !filter.names.is_empty() && filter.place_of(LOOPBACK).is_none() {
        return Err(format!(
            "{:?} matches no interface that is up and has an address; this host has {}",
            names.unwrap_or_default(),
            if known.is_empty() { "none".into() } else { known.join(", ") }
        ));
    }
    chosen.sort_by_key(|&(merit, is_plain, ..)| (merit, is_plain));
    let further = chosen.split_off(MOST_ADDRESSES.min(chosen.len())).into_iter();
    chosen.extend(further.filter(|&(.., nic, _)| nic < own_nics).take(MOST_OWN_ADDRESSES));
    chosen.sort_by_key(|&(merit, is_plain, nic, _)| (merit, nic, is_plain));
    Ok(chosen.into_iter().map(|(.., ip)| ip).collect())
}

/// A list of prefixes. A `^` before it turns it round, and then an `=` makes them whole names.
struct Filter<'a> {
    names: Vec<&'a str>,
    excludes: bool,
    is_exact: bool,
}

impl<'a> Filter<'a> {
    fn parse(text: &'a str) -> Self {
        let strip = |text: &'a str, mark| {
            text.trim().strip_prefix(mark).map_or((text, false), |rest| (rest, true))
        };
        let (text, excludes) = strip(for_sockets(text), '^');
        let (text, is_exact) = strip(text, '=');
        let names: Vec<_> = text.split(',').map(str::trim).filter(|it| !it.is_empty()).collect();
        Self { excludes: excludes || names.is_empty(), names, is_exact }
    }

    /// How early the list asks for an interface, if it does at all.
    fn place_of(&self, interface: &str) -> Option<usize> {
        // Whoever names loopback wants no traffic to leave the host.
        let place = self.names.iter().position(|&name| match self.is_exact || name == LOOPBACK {
            true => interface == name,
            false => interface.starts_with(name),
        });
        if self.excludes { place.is_none().then_some(0) } else { place }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn offered(names: Option<&str>) -> String {
        let host = [
            (1, "lo", "::1"),
            (1, "lo", "10.9.9.9"),
            (1, "lo", "127.0.0.1"),
            (2, "docker0", "172.17.0.1"),
            (3, "eth1", "fd00::1"),
            (3, "eth1", "10.0.0.1"),
            (3, "eth1", "10.0.0.2"),
            (4, "eth10", "fd01::1"),
            (5, "ib0", "10.1.0.1"),
            (6, "lom0", "10.2.0.1"),
        ];
        let host = host.map(|(index, name, ip)| Interface {
            name: name.into(),
            index,
            ip: ip.parse().unwrap(),
        });
        let text = |ips: Vec<IpAddr>| ips.iter().map(IpAddr::to_string).collect::<Vec<_>>();
        choose(host.into(), names, |_| None, 0)
            .map_or_else(|problem| problem, |ips| text(ips).join(" "))
    }

    #[test]
    fn a_fabric_comes_first_and_a_container_bridge_last() {
        let all = "127.0.0.1 10.1.0.1 10.0.0.1 fd01::1 10.2.0.1 fd00::1 172.17.0.1";
        assert_eq!([offered(None), offered(Some(" , "))], [all, all]);
    }

    /// The last bytes of what a rank offers, on a host with `eth0` for management and then eight rails.
    fn offered_from_rail(rail: usize, names: Option<&str>) -> Vec<u8> {
        let interface = |nth: u8| Interface {
            name: format!("eth{nth}"),
            index: nth.into(),
            ip: [10, 0, nth, nth].into(),
        };
        let nic_of = |name: &str| match name[3..].parse::<usize>().unwrap() {
            0 => Some(8),
            nth => Some((nth + 8 - rail) % 8),
        };
        let last = |ip: IpAddr| ip.to_string().rsplit('.').next().unwrap().parse().unwrap();
        let chosen = choose((0..=8).map(interface).collect(), names, nic_of, 1).unwrap();
        chosen.into_iter().map(last).collect()
    }

    #[test]
    fn a_ranks_own_nic_comes_first_and_pushes_no_address_out() {
        assert_eq!(offered_from_rail(3, None), [3, 4, 5, 6, 7, 1, 2, 0]);
        assert_eq!(offered_from_rail(8, None), [8, 1, 2, 3, 4, 5, 6, 7, 0]);
    }

    #[test]
    fn the_order_of_the_names_beats_that_of_the_nics() {
        assert_eq!(offered_from_rail(3, Some("eth0,eth5,eth3")), [0, 5, 3]);
        assert_eq!(offered_from_rail(3, Some("^eth0,eth3,eth4")), [5, 6, 7, 8, 1, 2]);
    }

    #[test]
    fn names_are_prefixes_exclusions_or_exact() {
        for (names, expected) in [
            ("lo", "127.0.0.1"),
            ("docker, mlx, ib", "172.17.0.1 10.1.0.1"),
            ("eth1", "10.0.0.1 fd01::1 fd00::1"),
            ("=eth1", "10.0.0.1 fd00::1"),
            ("^eth,docker,lo", "10.1.0.1 10.2.0.1"),
            ("^=eth1,ib0,lom0,docker", "127.0.0.1 fd01::1 172.17.0.1"),
        ] {
            assert_eq!(offered(Some(names)), expected, "{names}");
        }
    }

    #[test]
    fn a_list_that_leaves_nothing_is_refused_with_what_there_is() {
        for names in ["=eth", "^l,d,e,i"] {
            let expected = "this host has lo, docker0, eth1, eth10, ib0, lom0";
            assert!(offered(Some(names)).ends_with(expected), "{names}");
        }
        assert_eq!(choose(Vec::new(), Some(LOOPBACK), |_| None, 0), Ok(Vec::new()));
    }
}
