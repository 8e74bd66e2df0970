//! The default plans use all of a host's NICs, and small calls cross the network once.

use std::time::Duration;

use anyccl_hal::Interconnect;
use anyccl_plan::{Algorithm::*, Collective::*, *};

use crate::support::*;

const MIB: usize = 1 << 20;
const GB: u64 = 1_000_000_000;

fn gpus(hosts: &[&[usize]]) -> Topology {
    crate::hierarchical::of_sizes(hosts)
}

fn model(nics: u32, bytes_per_second: u64) -> Model {
    let model = Model { slot_bytes: 2 * MIB, ..Model::default() };
    model.with_peer_links(Interconnect::Switch, 450 * GB).with_nics(nics, bytes_per_second)
}

/// The default choice for a call.
fn chosen(topology: &Topology, model: Model, collective: Collective, bytes: usize) -> Simulation {
    let table = DecisionTable::new(topology, &model, Policy::default());
    let (algorithm, shape) =
        (table.choose(collective, bytes, None), shape(collective, topology.ranks()));
    Simulation::new(topology, model, algorithm, shape).unwrap()
}

/// For each host, what its busiest rank sends to the network, over the mean of its ranks.
fn unevenness(hosts: &[&[usize]], collective: Collective, bytes: usize) -> Vec<f64> {
    let topology = gpus(hosts);
    let sent = chosen(&topology, model(8, 50 * GB), collective, bytes).network_bytes_by_rank(bytes);
    let of_host = |ranks: &[u32]| {
        let sent = || ranks.iter().map(|&rank| sent[rank as usize]);
        let ratio = sent().max().unwrap() as f64 * ranks.len() as f64 / sent().sum::<u128>() as f64;
        (ratio * 100.0).round() / 100.0
    };
    topology.hosts().map(of_host).collect()
}

#[test]
fn every_rank_of_a_host_sends_as_much_of_a_large_all_reduce() {
    for hosts in [
        &[&[8][..], &[8]][..],
        &[&[3], &[3]],
        &[&[3, 5], &[7, 1], &[8]],
        &[&[8], &[6]],
        &[&[8], &[2], &[1, 3]],
        &[&[2, 4], &[3], &[4]],
    ] {
        assert_eq!(unevenness(hosts, AllReduce, 768 * MIB), vec![1.0; hosts.len()], "{hosts:?}");
    }
}

/// No number of strands that the links can hold suits both. The smaller host has more to do.
#[test]
fn or_nearly_so() {
    assert_eq!(unevenness(&[&[3], &[5]], AllReduce, 768 * MIB), [1.0, 1.11]);
    assert_eq!(unevenness(&[&[8], &[7]], AllReduce, 768 * MIB), [1.14, 1.0]);
}

#[test]
fn equal_hosts_are_even_in_the_other_collectives_and_at_any_size() {
    let hosts = [&[3, 5][..], &[8], &[6, 2]];
    for collective in [AllGather, ReduceScatter, AllToAll] {
        assert_eq!(unevenness(&hosts, collective, 768 * MIB), [1.0; 3], "{collective}");
    }
    for bytes in (10..30).map(|power| 3 << power) {
        assert_eq!(unevenness(&hosts, AllReduce, bytes), [1.0; 3], "{bytes}");
    }
}

#[test]
fn a_large_all_reduce_keeps_all_nics_busy() {
    for hosts in [&[&[8][..], &[8]][..], &[&[2], &[2]], &[&[3, 5], &[4], &[8]]] {
        for nics in [1, 2, 4, 8] {
            let (topology, speed, bytes) = (gpus(hosts), GB / 80, 768 * MIB);
            let call = chosen(&topology, model(nics, speed), AllReduce, bytes).predict(bytes);
            let share =
                call.busiest_host_bytes as f64 / (nics as u64 * speed) as f64 / call.seconds;
            assert!((0.85..=1.0).contains(&share), "{hosts:?} with {nics}: {share}");
        }
    }
}

/// How many messages of a class lie on a call's critical path.
fn hops(topology: &Topology, algorithm: Algorithm, bytes: usize, class: LinkClass) -> f64 {
    let link = |of| LinkModel {
        bytes_per_second: u64::MAX,
        latency: Duration::from_secs((of == class).into()),
        overhead: Duration::ZERO,
    };
    let (device, network) = (link(LinkClass::Device), link(LinkClass::Network));
    let model = Model { device, network, ..model(1, 1) };
    let simulation =
        Simulation::new(topology, model, algorithm, shape(AllReduce, topology.ranks()));
    simulation.unwrap().predict(bytes).seconds.round()
}

#[test]
fn to_1_mib_two_hosts_of_gpus_cross_the_network_once_and_make_two_hops_within() {
    let topology = gpus(&[&[8], &[8]]);
    let on_pcie = Model { slot_bytes: 2 * MIB, ..Model::default() };
    for model in [on_pcie, model(1, GB / 8), model(4, 12 * GB), model(8, 50 * GB)] {
        let table = DecisionTable::new(&topology, &model, Policy::default());
        for bytes in (10..=20).map(|power| 1 << power) {
            let hops = |class| hops(&topology, table.choose(AllReduce, bytes, None), bytes, class);
            assert_eq!([LinkClass::Network, LinkClass::Device].map(hops), [1.0, 2.0], "{bytes}");
        }
    }
    assert_eq!(hops(&topology, HierarchicalHalving, MIB, LinkClass::Network), 2.0);
}
