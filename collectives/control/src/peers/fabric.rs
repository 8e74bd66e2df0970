//! Choosing between libfabric and TCP, for ranks that do not share memory.

use std::net::IpAddr;

use anyccl_os::Placement;
use anyccl_transport::transports::{Fabric, FabricOptions};
use anyccl_transport::{SlotSize, TransportKind};

use super::cards::place_of;
use super::info::{PeerInfo, Profile};
use crate::net::address::Address;
use crate::net::interfaces;
use crate::{Failure, FailureKind, agreement};

/// A reason must fit in a peer info.
const MOST_REASON_CHARS: usize = 240;

/// Opens libfabric, if a rank that listens at `address` could come to use it. The inner error is why a
/// rank that has a card does without.
pub fn open_fabric(
    profile: &Profile,
    address: &Address,
) -> Result<Result<Option<Fabric>, String>, Failure> {
    let mut addresses: Vec<_> = address.tcp.iter().map(|address| address.ip()).collect();
    if profile.transport == TransportKind::Ofi {
        let common = interfaces::addresses(profile.interfaces.as_deref(), &Placement::default())?;
        sort_for_software(&mut addresses, &common);
    }
    let open = |is_required| {
        Fabric::open(FabricOptions {
            is_required,
            place_of: &place_of(profile),
            addresses: &addresses,
            device: profile.reach.as_ref().and_then(|reach| reach.memory.clone()),
            warn: profile.warn,
        })
    };
    match profile.transport {
        TransportKind::Ofi => open(true).map(|fabric| Ok(Some(fabric))).map_err(unusable),
        TransportKind::Auto
            if has_use_for_rdma(profile, &addresses) && anyccl_fabric::may_have_rdma() =>
        {
            let size = profile.slot_size.unwrap_or(SlotSize::usual(profile.reach.is_some()));
            let opened = open(false).and_then(|it| it.check_memory_limit(size).map(|()| Some(it)));
            Ok(opened.map_err(|why| why.chars().take(MOST_REASON_CHARS).collect()))
        }
        _ => Ok(Ok(None)),
    }
}

/// A software provider's one address must serve every peer. So all ranks go by the `common` order, and
/// not each by its own NICs, whose rails may not be joined.
fn sort_for_software(addresses: &mut [IpAddr], common: &[IpAddr]) {
    let place = |ip: &IpAddr| common.iter().position(|it| it == ip).unwrap_or(common.len());
    addresses.sort_by_key(|ip| (ip.is_loopback(), place(ip)));
}

/// What ends a start-up that was told to use libfabric.
pub fn unusable(why: String) -> Failure {
    FailureKind::Config.because(format!("the transport is ofi, but {why}"))
}

fn has_use_for_rdma(profile: &Profile, addresses: &[IpAddr]) -> bool {
    profile.rdma && !addresses.iter().all(IpAddr::is_loopback)
}

fn require_one_provider(infos: &[PeerInfo]) -> Result<(), Failure> {
    let providers = infos.iter().map(|info| info.fabric.as_ref().map_or("none", |it| &it.provider));
    agreement::require("libfabric's provider", (0..).zip(providers))?;
    let lengths = infos.iter().map(|info| info.fabric.as_ref().map_or(0, |it| it.bytes.len()));
    agreement::require("the length of a libfabric address", (0..).zip(lengths))
}

/// What all ranks, having been told to use `transport`, try first where they do not share memory.
pub fn agree_on_network(
    infos: &[PeerInfo],
    transport: TransportKind,
) -> Result<TransportKind, Failure> {
    let agreed = require_one_provider(infos);
    match transport {
        TransportKind::Ofi => agreed.map(|()| TransportKind::Ofi),
        TransportKind::Auto if agreed.is_ok() && infos[0].fabric.is_some() => {
            Ok(TransportKind::Ofi)
        }
        TransportKind::Auto | TransportKind::Shm => Ok(TransportKind::Tcp),
        named => Ok(named),
    }
}

/// Why the ranks have not agreed on libfabric, if any of them had looked for it.
pub fn why_not_fabric(infos: &[PeerInfo]) -> Option<String> {
    let reason = |(rank, info): (u32, &PeerInfo)| {
        Some(format!("on rank {}, {}", info.job_rank.unwrap_or(rank), info.no_fabric.as_ref()?))
    };
    let disagreement = || require_one_provider(infos).err().map(|failure| failure.message);
    (0..).zip(infos).find_map(reason).or_else(disagreement)
}

/// For each rank, the one with which it tests the fabric. That has the same place on the next host,
/// and so most likely a card on the same rail.
pub fn partner_of(rank: u32, hosts: &[u32]) -> Option<u32> {
    let own = hosts[rank as usize];
    let others = || hosts.iter().copied().filter(|&host| host != own);
    let next = others().filter(|&host| host > own).min().or_else(|| others().min())?;
    let ranks_on =
        |host| (0..).zip(hosts).filter(move |&(_, &it)| it == host).map(|(rank, _)| rank);
    ranks_on(next).cycle().nth(ranks_on(own).position(|it| it == rank)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rdma_is_looked_for_only_if_it_is_allowed_and_other_hosts_are_in_reach() {
        let addresses = [[127, 0, 0, 1], [192, 0, 2, 1]].map(IpAddr::from);
        let profile = |rdma| Profile { rdma, ..Profile::for_tests(TransportKind::Auto) };
        assert!(has_use_for_rdma(&profile(true), &addresses));
        assert!(!has_use_for_rdma(&profile(true), &addresses[..1]));
        assert!(!has_use_for_rdma(&profile(false), &addresses));
    }

    #[test]
    fn a_software_provider_gets_the_same_rail_whichever_is_nearest() {
        let [first, second, own] = [1, 2, 3].map(|rail| IpAddr::from([10, rail, 0, 1]));
        let loopback = IpAddr::from([127, 0, 0, 1]);
        let mut offered = [loopback, own, second, first];
        sort_for_software(&mut offered, &[loopback, first, second]);
        assert_eq!(offered, [first, second, own, loopback]);
    }

    #[test]
    fn a_rank_tests_the_fabric_with_its_like_on_the_next_host() {
        let partners = |hosts: &[u32]| -> Option<Vec<_>> {
            (0..hosts.len() as u32).map(|rank| partner_of(rank, hosts)).collect()
        };
        assert_eq!(partners(&[0, 0, 2, 2, 4, 4]), Some(vec![2, 3, 4, 5, 0, 1]));
        assert_eq!(partners(&[0, 1, 0, 0]), Some(vec![1, 0, 1, 1]));
        assert_eq!(partners(&[0, 0]), None);
    }
}
