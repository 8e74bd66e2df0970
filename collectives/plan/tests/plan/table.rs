//! The decision table's promises, for any topology, policy and size.

use std::time::Duration;

use anyccl_hal::{Interconnect, Keyword};
use anyccl_plan::{Algorithm::*, Collective::*, *};
use proptest::prelude::*;
use proptest::sample::select;

use crate::support::*;

/// Ranks dealt in turn to hosts, and within those to islands.
fn dealt(ranks: u32, hosts: u32, islands: u32) -> Topology {
    seated((0..ranks).map(|rank| (rank % hosts, rank / hosts % islands)))
}

proptest! {
    #![proptest_config(seeded(1024))]

    #[test]
    fn the_choice_is_the_first_wish_that_is_allowed(
        ranks in prop_oneof![30 => 1..20u32, 1 => 1..=MAX_RANKS as u32],
        hosts in prop_oneof![Just(1), 2..20u32, 1..=MAX_RANKS as u32],
        islands in 1..3u32,
        [oversubscribed, deterministic] in any::<[bool; 2]>(),
        collective in select(Collective::ALL),
        bytes in (any::<usize>(), 0..usize::BITS).prop_map(|(bytes, shift)| bytes >> shift),
        for_all in prop::option::of(select(Algorithm::ALL)),
        for_call in prop::option::of(select(Algorithm::ALL)),
    ) {
        let mut topology = dealt(ranks, hosts, islands);
        topology.oversubscribed = oversubscribed;
        let model = Model::default();
        let table = |forced| DecisionTable::new(&topology, &model, Policy { forced, deterministic });
        let allowed = |algorithm: &Algorithm| {
            algorithm.serves(collective)
                && (algorithm.folds_in_rank_order() || !(deterministic && collective.reduces()))
        };
        let default = table(None).choose(collective, bytes, None);
        if collective.is_point_to_point() {
            prop_assert_eq!(default, Direct);
        } else {
            prop_assert!(allowed(&default));
        }
        if collective.has_private_sizes() {
            prop_assert_eq!(default, table(None).choose(collective, 0, None));
        }
        let expected = [for_call, for_all].into_iter().flatten().find(allowed).unwrap_or(default);
        prop_assert_eq!(table(for_all).choose(collective, bytes, for_call), expected);
    }
}

#[test]
fn few_ranks_on_shared_memory_take_the_fewest_steps() {
    for ranks in 2..=8 {
        let table = default_table(&Topology::single(ranks));
        assert_eq!(table.choose(AllReduce, 16, None), OneShot);
        assert!(Collective::ALL.iter().all(|&c| table.choose(c, 64 << 20, None) == Direct));
    }
}

#[test]
fn many_ranks_open_few_links_where_the_collective_allows() {
    let table = default_table(&Topology::single(1024));
    for collective in [AllReduce, AllGather, ReduceScatter, Broadcast, Reduce, Gather, Scatter] {
        for bytes in (0..40).map(|power| 1 << power) {
            let plan = table.choose(collective, bytes, None).plan(shape(collective, 1024), 0);
            let links = lower(&plan.unwrap(), Inputs::Plain).links.len();
            assert!(links <= 20, "{collective} of {bytes} bytes opens {links} links");
        }
    }
}

#[test]
fn a_small_call_opens_few_links_on_any_cluster() {
    for sizes in [&[64][..], &[128], &[1024], &[128; 2], &[96; 4], &[32; 4], &[8; 16]] {
        let topology = in_blocks(sizes);
        let (table, ranks) = (default_table(&topology), topology.ranks());
        for &collective in Collective::ALL.iter().filter(|it| it.is_tunable()) {
            let part = if sizes.len() == 1 { 1024 } else { 16 };
            let most = if collective == AllToAll { part * ranks as usize } else { 8 << 10 };
            let mut choices: Vec<_> =
                (1..=64).map(|nth| table.choose(collective, most * nth / 64, None)).collect();
            choices.dedup();
            for algorithm in choices {
                let links = |rank| {
                    let plan = algorithm.plan_on(&topology, shape(collective, ranks), rank);
                    lower(&plan.unwrap(), Inputs::Plain).links.len()
                };
                // A host's first rank may have one to each of the others.
                let most = [1, ranks / 2 - 1, ranks - 1].map(links).into_iter().max().unwrap();
                assert!(most <= 36, "{collective} by {algorithm} on {sizes:?}: {most} links");
            }
        }
    }
}

#[test]
fn tcp_goes_from_logarithmic_plans_to_the_ring() {
    let table = default_table(&in_blocks(&[1; 16]));
    let choices = [16, 128 << 10, 64 << 20].map(|bytes| table.choose(AllReduce, bytes, None));
    assert_eq!(choices, [RecursiveDoubling, HalvingDoubling, Ring]);
}

#[test]
fn hosts_of_several_ranks_do_the_same_among_themselves() {
    let table = default_table(&round_robin(&[4; 64]));
    let choices = [16, 512 << 10, 1 << 30].map(|bytes| table.choose(AllReduce, bytes, None));
    assert_eq!(choices, [HierarchicalDoubling, HierarchicalHalving, Hierarchical]);
    assert_eq!(table.choose(Barrier, 0, None), HierarchicalDoubling);
}

#[test]
fn a_large_call_crosses_the_network_as_seldom_as_it_can() {
    for topology in [in_blocks(&[2, 2]), round_robin(&[3, 1, 4, 2, 2]), in_blocks(&[1; 12])] {
        let (table, ranks) = (default_table(&topology), topology.ranks());
        let (hosts, part) = (topology.hosts().len() as u128, 8 << 20);
        let whole = part * u128::from(ranks);
        let from_abroad = |host: &[u32]| whole - part * host.len() as u128;
        for (collective, _) in default_choices(&topology) {
            let least = match collective {
                Barrier => continue,
                AllReduce => 2 * (hosts - 1) * whole,
                Gather | GatherV | Scatter | ScatterV => {
                    from_abroad(topology.hosts().next().unwrap())
                }
                AllToAll | AllToAllV => {
                    topology.hosts().map(|it| it.len() as u128 * from_abroad(it)).sum()
                }
                _ => (hosts - 1) * whole,
            };
            let algorithm = table.choose(collective, whole as usize, None);
            let call =
                simulate(&topology, algorithm, shape(collective, ranks)).predict(whole as usize);
            assert_eq!(
                call.bytes(LinkClass::Network),
                least,
                "{collective} {algorithm} {topology:?}"
            );
        }
    }
}

/// The table never runs the simulator, so this holds its closed forms to the real plans.
#[test]
fn the_choice_is_nearly_the_fastest_in_the_simulator() {
    let link = |bytes_per_second, nanos| LinkModel {
        bytes_per_second,
        latency: Duration::from_nanos(nanos),
        overhead: Duration::from_nanos(nanos / 5),
    };
    let usual = Model::default();
    let slow = Model { network: link(125_000_000, 50_000), ..usual };
    let fast = Model { network: link(12_500_000_000, 2_000), ..usual };
    let for_devices = Model { slot_bytes: 2 << 20, ..usual };
    let clusters = [
        ("2x2", in_blocks(&[2, 2]), usual),
        ("2x2, slow", in_blocks(&[2, 2]), slow),
        ("8x4", round_robin(&[4; 8]), usual),
        ("8x4, fast", in_blocks(&[4; 8]), fast),
        ("24x2", in_blocks(&[2; 24]), usual),
        ("uneven", in_blocks(&[3, 1, 8, 5, 2]), usual),
        ("13x1", in_blocks(&[1; 13]), usual),
        ("32x1, slow", in_blocks(&[1; 32]), slow),
        ("one host", Topology::single(24), usual),
        ("4 hosts of two vendors", dealt(32, 4, 2), for_devices),
    ];
    let collectives =
        [AllReduce, ReduceScatter, AllGather, Broadcast, Reduce, Gather, Scatter, AllToAll];
    let misses = misses(clusters, &collectives);
    // Of 960 calls. The closed forms can put a crossover one size off.
    assert!(misses.len() <= 5, "{}", misses.join("\n"));
}

/// A gather or a scatter has only its root's NICs.
#[test]
fn so_it_is_on_hosts_with_several_nics() {
    let cpus = Model::default();
    let gpus = Model { slot_bytes: 2 << 20, ..cpus }
        .with_peer_links(Interconnect::Switch, 450_000_000_000);
    let clusters = [
        ("4x4, 4 NICs", in_blocks(&[4; 4]), cpus.with_nics(4, 1_250_000_000)),
        ("6x8 GPUs, 8 NICs", dealt(48, 6, 1), gpus.with_nics(8, 12_500_000_000)),
    ];
    let misses = misses(clusters, &[AllReduce, ReduceScatter, AllGather, Broadcast, Reduce]);
    // Of 120 calls.
    assert!(misses.len() <= 2, "{}", misses.join("\n"));
}

/// The calls for which the choice takes 25% longer than the best. None may take 50% longer.
fn misses<const N: usize>(
    clusters: [(&str, Topology, Model); N],
    collectives: &[Collective],
) -> Vec<String> {
    let mut misses = Vec::new();
    for (name, topology, model) in clusters {
        let table = DecisionTable::new(&topology, &model, Policy::default());
        let is_nested = (2..topology.ranks() as usize).contains(&topology.hosts().len());
        for &collective in collectives {
            let shape = shape(collective, topology.ranks());
            let chosen = |bytes| table.choose(collective, bytes, None);
            let sizes = (0..12).map(|step| 256 << (2 * step));
            // It weighs plans with few links, which heed the hosts if any has several ranks.
            let is_weighed = |algorithm| match (collective, algorithm) {
                _ if sizes.clone().any(|bytes| chosen(bytes) == algorithm) => true,
                (AllToAll, Bruck) => true,
                (_, OneShot | Direct | Pairwise) | (AllToAll, _) => false,
                (Gather | Scatter, _) => algorithm == Tree,
                _ => is_hierarchical(algorithm) == is_nested,
            };
            let candidates =
                Algorithm::ALL.iter().filter(|&&it| it.serves(collective) && is_weighed(it));
            let simulations: Vec<_> = candidates
                .map(|&it| (it, Simulation::new(&topology, model, it, shape).unwrap()))
                .collect();
            for bytes in sizes {
                let times = simulations.iter().map(|(it, run)| (run.predict(bytes).seconds, *it));
                let times: Vec<_> = times.collect();
                let (best, fastest) = *times.iter().min_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
                let (time, choice) = *times.iter().find(|(_, it)| *it == chosen(bytes)).unwrap();
                if time > 1.25 * best {
                    let ratio = time / best;
                    let miss = format!(
                        "{name}, {collective} of {bytes}: {choice} takes {ratio:.2} x {fastest}"
                    );
                    assert!(ratio <= 1.5, "{miss}");
                    misses.push(miss);
                }
            }
        }
    }
    misses
}

#[test]
fn islands_on_one_host_take_hierarchical_plans_for_large_calls() {
    const THRESHOLD: usize = 256 << 10;
    let chooses_it = |topology: &Topology, policy, bytes| {
        let table = DecisionTable::new(topology, &Model::default(), policy);
        let all = Collective::ALL.iter().copied();
        all.filter(|&c| table.choose(c, bytes, None) == Hierarchical).collect::<Vec<_>>()
    };
    let free = Policy::default();
    for ranks in [3, 8, 64] {
        let mixed = &dealt(ranks, 1, 2);
        assert_eq!(
            chooses_it(mixed, free, THRESHOLD + 1),
            [Broadcast, Reduce, AllReduce, AllGather, ReduceScatter, AllGatherV, ReduceScatterV]
        );
        let deterministic = Policy { deterministic: true, ..free };
        assert_eq!(
            chooses_it(mixed, deterministic, usize::MAX),
            [Broadcast, AllGather, AllGatherV]
        );
        for (topology, policy, bytes) in [
            (mixed, free, THRESHOLD),
            (mixed, Policy { forced: Some(Ring), ..free }, usize::MAX),
            (&dealt(ranks, ranks, 2), free, usize::MAX),
            (&Topology::single(ranks), free, usize::MAX),
        ] {
            assert_eq!(chooses_it(topology, policy, bytes), [], "{topology:?} {policy:?}");
        }
    }
}

#[test]
fn ranks_that_outnumber_their_cores_take_a_ring_for_large_calls() {
    let choices = |ranks, deterministic, collective| {
        let mut topology = Topology::single(ranks);
        topology.oversubscribed = true;
        let table = DecisionTable::new(
            &topology,
            &Model::default(),
            Policy { forced: None, deterministic },
        );
        [1 << 10, 128 << 10, 256 << 10].map(|bytes| table.choose(collective, bytes, None))
    };
    assert_eq!(choices(8, false, Collective::AllReduce), [OneShot, Direct, Ring]);
    assert_eq!(choices(8, true, Collective::AllGather), [Direct, Direct, Ring]);
    assert_eq!(choices(8, true, Collective::AllReduce), [OneShot, Direct, Direct]);
    assert_eq!(choices(2, false, Collective::AllReduce), [OneShot, Direct, Direct]);
}

#[test]
fn devices_that_reach_each_other_take_one_step_for_larger_all_reduces() {
    let choices = |ranks: u32, islands: u32, on_device| {
        let seats = (0..ranks).map(|rank| Seat { host: 0, island: rank % islands, on_device });
        let model = Model { slot_bytes: 2 << 20, ..Model::default() };
        let table = DecisionTable::new(&Topology::new(seats), &model, Policy::default());
        [4 << 10, 64 << 10, 256 << 10, 4 << 20].map(|bytes| table.choose(AllReduce, bytes, None))
    };
    assert_eq!(choices(2, 1, true), [OneShot, OneShot, OneShot, Direct]);
    assert_eq!(choices(8, 1, true), [OneShot, OneShot, Direct, Ring]);
    assert_eq!(choices(8, 8, true), [Direct; 4]);
    assert_eq!(choices(8, 1, false), [Direct; 4]);
}

fn island_table(ranks: u32, wiring: Interconnect, gigabytes: u64, policy: Policy) -> DecisionTable {
    let topology = Topology::new((0..ranks).map(|_| Seat { host: 0, island: (), on_device: true }));
    let model = Model { slot_bytes: 2 << 20, ..Model::default() };
    DecisionTable::new(&topology, &model.with_peer_links(wiring, gigabytes * 1_000_000_000), policy)
}

/// Each algorithm that a collective takes, and the least power of two at which it does.
fn crossovers(table: &DecisionTable, collective: Collective) -> Vec<(Algorithm, usize)> {
    let choice = |power: u32| (table.choose(collective, 1usize << power, None), 1usize << power);
    let mut choices: Vec<_> = (0..40).map(choice).collect();
    choices.dedup_by_key(|(algorithm, _)| *algorithm);
    choices
}

#[test]
fn gpus_on_a_switch_or_a_mesh_reduce_by_all_pairs() {
    use Interconnect::{Mesh, Switch};
    for (ranks, wiring, gigabytes, direct_from) in [
        (8, Switch, 150, 64 << 10),
        (8, Switch, 300, 256 << 10),
        (8, Switch, 450, 256 << 10),
        (8, Switch, 900, 512 << 10),
        (16, Switch, 450, 64 << 10),
        (4, Mesh, 150, 512 << 10),
    ] {
        let table = island_table(ranks, wiring, gigabytes, Policy::default());
        let case = format!("{ranks} on a {wiring} of {gigabytes} GB/s");
        assert_eq!(crossovers(&table, AllReduce), [(OneShot, 1), (Direct, direct_from)], "{case}");
        for collective in [AllGather, ReduceScatter, AllToAll, AllToAllV, Gather, Barrier] {
            assert_eq!(crossovers(&table, collective), [(Direct, 1)], "{collective}, {case}");
        }
    }
}

#[test]
fn a_root_on_a_switch_does_not_send_a_large_buffer_to_each_peer() {
    let broadcasts =
        |wiring| crossovers(&island_table(8, wiring, 450, Policy::default()), Broadcast);
    assert_eq!(broadcasts(Interconnect::Switch), [(Direct, 1), (Ring, 4 << 20)]);
    assert_eq!(broadcasts(Interconnect::Mesh), [(Direct, 1)]);
}

#[test]
fn gpus_on_a_bus_take_a_ring_for_large_calls_unless_they_must_fold_in_order() {
    let all_reduces = |ranks, deterministic| {
        let policy = Policy { forced: None, deterministic };
        crossovers(&island_table(ranks, Interconnect::Bus, 32, policy), AllReduce)
    };
    assert_eq!(all_reduces(8, false), [(OneShot, 1), (Direct, 4 << 10), (Ring, 256 << 10)]);
    assert_eq!(all_reduces(8, true), [(OneShot, 1), (Direct, 4 << 10)]);
    assert_eq!(all_reduces(2, false), [(OneShot, 1), (Direct, 4 << 20)]);
}

#[test]
fn too_many_gpus_for_all_pairs_keep_to_few_links() {
    let choice = |ranks| {
        island_table(ranks, Interconnect::Switch, 450, Policy::default())
            .choose(AllReduce, 16, None)
    };
    assert_eq!([choice(32), choice(33)], [OneShot, RecursiveDoubling]);
}
