//! Hierarchical plans are right on any topology, and spare the links between hosts and islands.

use anyccl_plan::{Algorithm::*, Collective::*, *};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::support::*;

/// Each hierarchical algorithm with each collective that it serves, and with every root.
fn calls(topology: &Topology) -> impl Iterator<Item = (Algorithm, Shape)> {
    let ranks = topology.ranks();
    let served = built_ins().into_iter().filter(|&(_, algorithm)| is_hierarchical(algorithm));
    served.flat_map(move |(collective, algorithm)| {
        let roots = if collective.has_root() { ranks } else { 1 };
        (0..roots).map(move |root| (algorithm, Shape { collective, ranks, root }))
    })
}

/// Hosts of islands of consecutive ranks.
pub fn of_sizes(hosts: &[&[usize]]) -> Topology {
    seated((0..).zip(hosts).flat_map(|(host, sizes)| {
        (0..).zip(*sizes).flat_map(move |(island, &size)| vec![(host, island); size])
    }))
}

/// Scattered ranks, with the first hosts and islands far larger than the last.
fn any_topology(hosts: u32, islands: u32, ranks: usize) -> impl Strategy<Value = Topology> {
    let label = |most| (1..1u32 << most).prop_map(u32::ilog2);
    (1..=hosts, 1..=islands)
        .prop_flat_map(move |(hosts, islands)| vec((label(hosts), label(islands)), 1..=ranks))
        .prop_map(seated)
}

/// Strands share links, so these plans need more room than flat ones.
fn prove_all(topology: &Topology) {
    for (algorithm, shape) in calls(topology) {
        let plans = plans_on(topology, algorithm, shape);
        prove_plans(shape, &plans, VerifyOptions::default().ring_depth, (algorithm, topology));
        // A device's stream runs one lane in any case.
        assert!(plans.iter().all(|plan| plan.lanes.len() == 1), "{algorithm} {shape:?}");
    }
}

/// Enough for every strand's chunks to be equal.
fn even_size(topology: &Topology, algorithm: Algorithm, shape: Shape) -> usize {
    let split = algorithm.plan_on(topology, shape, 0).unwrap().split;
    (split * shape.ranks) as usize * 4096
}

/// How often the larger buffer's bytes are sent over a class of links.
fn crossings(topology: &Topology, algorithm: Algorithm, shape: Shape, class: LinkClass) -> f64 {
    let bytes = even_size(topology, algorithm, shape);
    simulate(topology, algorithm, shape).predict(bytes).bytes(class) as f64 / bytes as f64
}

/// Every group must hear of each byte, or be heard, or both: no plan can do with less.
fn least_crossings(collective: Collective, groups: usize) -> Option<f64> {
    match collective {
        Barrier | Gather | Scatter => None,
        AllReduce => Some(2.0 * (groups - 1) as f64),
        _ => Some((groups - 1) as f64),
    }
}

#[test]
fn every_partition_of_up_to_six_ranks_verifies_as_islands_and_as_hosts() {
    let mut labellings = vec![vec![0]];
    for partitions in [1, 2, 5, 15, 52, 203] {
        assert_eq!(labellings.len(), partitions);
        for labels in &labellings {
            prove_all(&seated(labels.iter().map(|&label| (0, label))));
            prove_all(&seated(labels.iter().map(|&label| (label, 0))));
        }
        // The next rank joins any group, or starts one.
        let longer = |labels: Vec<u32>| {
            let unused = labels.iter().max().unwrap() + 1;
            (0..=unused).map(move |label| [&labels[..], &[label]].concat())
        };
        labellings = labellings.into_iter().flat_map(longer).collect();
    }
}

#[test]
fn unequal_islands_and_hosts_verify() {
    for sizes in [&[3, 5][..], &[1, 15], &[15, 1], &[2, 29], &[13, 2, 3], &[2, 3, 5, 7], &[8, 8]] {
        prove_all(&of_sizes(&[sizes]));
        prove_all(&of_sizes(&sizes.chunks(1).collect::<Vec<_>>()));
    }
    prove_all(&of_sizes(&[&[1], &[1], &[1], &[2, 9], &[1], &[1], &[1]]));
    prove_all(&of_sizes(&[&[2, 18], &[3, 2], &[2, 1, 2]]));
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn scattered_ranks_verify(topology in any_topology(7, 4, 24)) {
        prove_all(&topology);
    }

    #[test]
    fn each_byte_crosses_the_network_as_seldom_as_it_can(topology in any_topology(6, 3, 14)) {
        for (algorithm, shape) in calls(&topology) {
            let hosts = topology.hosts().len();
            let Some(least) = least_crossings(shape.collective, hosts) else { continue };
            let crossed = crossings(&topology, algorithm, shape, LinkClass::Network);
            match algorithm {
                HierarchicalDoubling => prop_assert!(crossed >= least),
                _ => prop_assert_eq!(crossed, least, "{} {:?}", algorithm, shape),
            }
        }
    }

    #[test]
    fn and_between_the_islands_of_a_host(topology in any_topology(1, 6, 12)) {
        for (_, shape) in calls(&topology).filter(|&(algorithm, _)| algorithm == Hierarchical) {
            let islands = topology.islands().len();
            let Some(least) = least_crossings(shape.collective, islands) else { continue };
            let crossed = crossings(&topology, Hierarchical, shape, LinkClass::Memory);
            prop_assert_eq!(crossed, least, "{:?}", shape);
        }
    }

    #[test]
    fn no_host_sends_more_than_its_share_of_an_all_reduce(topology in any_topology(6, 3, 24)) {
        let (shape, hosts) = (shape(AllReduce, topology.ranks()), topology.hosts().len());
        let bytes = even_size(&topology, Hierarchical, shape);
        let call = simulate(&topology, Hierarchical, shape).predict(bytes);
        prop_assert_eq!(call.busiest_host_bytes, (2 * (hosts - 1) * bytes / hosts) as u128);
    }
}

#[test]
fn an_islands_ranks_share_its_crossings() {
    let topology = of_sizes(&[&[3, 5], &[4, 4], &[6, 2]]);
    for collective in [AllReduce, ReduceScatter, AllGather] {
        let plans = plans_on(&topology, Hierarchical, shape(collective, 24));
        for class in [LinkClass::Memory, LinkClass::Network] {
            let messages = |&rank: &u32| {
                let ends = plans[rank as usize].lanes[0].iter().flat_map(|step| &step.destinations);
                let crosses = |end: &&End| matches!(end, End::Link(link) if topology.class_between(rank, link.peer) == class);
                ends.filter(crosses).count()
            };
            for island in topology.islands() {
                let loads: Vec<_> = island.iter().map(messages).collect();
                let (least, most) = (loads.iter().min().unwrap(), loads.iter().max().unwrap());
                // A strand's share is one message for each host.
                assert!(most - least <= 2 * 3, "{collective} over {class}: {loads:?}");
                assert!(class != LinkClass::Network || least == most, "{collective}: {loads:?}");
            }
        }
    }
}

#[test]
fn the_documented_crossings_hold() {
    let (islands, hosts) = (of_sizes(&[&[3, 5]]), round_robin(&[8; 4]));
    for (collective, between_islands, between_hosts) in [
        (AllReduce, [7.5, 2.0], [62.0, 6.0]),
        (ReduceScatter, [3.75, 1.0], [31.0, 3.0]),
        (AllGather, [3.75, 1.0], [31.0, 3.0]),
        (Broadcast, [5.0, 1.0], [31.0, 3.0]),
        (Reduce, [5.0, 1.0], [31.0, 3.0]),
    ] {
        let times = |topology: &Topology, flat, class| {
            let shape = shape(collective, topology.ranks());
            [flat, Hierarchical].map(|algorithm| crossings(topology, algorithm, shape, class))
        };
        assert_eq!(times(&islands, Direct, LinkClass::Memory), between_islands, "{collective}");
        assert_eq!(times(&hosts, Ring, LinkClass::Network), between_hosts, "{collective}");
    }
}

#[test]
fn with_no_hierarchy_the_plans_are_the_flat_ones() {
    let all_reduce = shape(AllReduce, 5);
    assert_eq!(plans(Hierarchical, all_reduce), plans(Direct, all_reduce));
    let apart = in_blocks(&[1; 5]);
    assert_eq!(
        plans_on(&apart, HierarchicalHalving, all_reduce),
        plans(HalvingDoubling, all_reduce)
    );
    assert_eq!(plans_on(&apart, HierarchicalTree, all_reduce), plans(Tree, all_reduce));
}

#[test]
fn a_topology_depends_only_on_which_labels_are_equal() {
    let topology = seated([(7, 9), (3, 9), (7, 2), (7, 9)]);
    assert_eq!(topology, seated([(0, 0), (1, 1), (0, 1), (0, 0)]));
    assert_eq!(topology.islands().collect::<Vec<_>>(), [&[0, 3][..], &[2], &[1]]);
    assert_eq!(Hierarchical.plan_on(&topology, shape(AllReduce, 5), 0), None);
}

#[test]
fn a_wrong_order_of_parts_is_found() {
    let shape = shape(AllGatherV, 4);
    let plans = plans_on(&round_robin(&[2, 2]), HierarchicalHalving, shape);
    let fails_with = |spoiled: usize, buffer, ranks: [u32; 4], message: &str| {
        let mut case = Case { shape, plans: plans.clone(), options: VerifyOptions::default() };
        let order = Some(PartOrder { buffer, ranks: ranks.into() });
        case.plans[..spoiled].iter_mut().for_each(|plan| plan.order.clone_from(&order));
        let violation = case.verify().unwrap_err().to_string();
        assert!(violation.contains(message), "{violation}");
    };
    fails_with(1, Buffer::Output, [0, 1, 2, 3], "in another order than those of rank 0");
    fails_with(4, Buffer::Input, [0, 2, 1, 3], "not the one with a part for each rank");
    fails_with(4, Buffer::Output, [0, 2, 2, 3], "does not have each rank once");
    fails_with(4, Buffer::Output, [0, 1, 2, 3], "part");
}
