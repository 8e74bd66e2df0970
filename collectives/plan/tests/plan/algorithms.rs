//! The built-in algorithms are right, and as lean as they claim.

use anyccl_hal::Keyword;
use anyccl_plan::{Algorithm::*, Collective::*, *};
use proptest::prelude::*;
use proptest::sample::select;

use crate::support::*;

fn prove(algorithm: Algorithm, shape: Shape) {
    let plans = plans(algorithm, shape);
    let steps = plans.iter().flat_map(|plan| plan.lanes.iter().flatten());
    let widest = steps.map(|step| step.chunks).max().unwrap_or(1);
    assert_eq!(plans[0].widest, widest, "{algorithm} {shape:?}");
    assert!(widest <= shape.ranks.div_ceil(2), "{algorithm} {shape:?}");
    // Below four ranks, or on one island, others may happen to fold in rank order.
    let may_happen_to = shape.ranks < 4 || is_hierarchical(algorithm);
    let claimed = algorithm.folds_in_rank_order();
    for report in prove_plans(shape, &plans, 2, algorithm) {
        if shape.collective.reduces() && (claimed || !may_happen_to) {
            assert_eq!(report.folds_in_rank_order, claimed, "{algorithm} {shape:?}");
        }
    }
}

#[test]
fn every_algorithm_verifies_with_every_root_up_to_17_ranks() {
    for (collective, algorithm) in built_ins() {
        for ranks in 1..=17 {
            for root in 0..if collective.has_root() { ranks } else { 1 } {
                prove(algorithm, Shape { collective, ranks, root });
            }
        }
    }
}

proptest! {
    #![proptest_config(seeded(96))]

    #[test]
    fn larger_shapes_verify(
        (collective, algorithm) in select(built_ins()),
        (ranks, root) in (18..100u32).prop_flat_map(|ranks| (Just(ranks), 0..ranks)),
    ) {
        let root = if collective.has_root() { root } else { 0 };
        prove(algorithm, Shape { collective, ranks, root });
    }
}

#[test]
fn all_reduce_verifies_at_1024_ranks() {
    for algorithm in [Ring, Tree, HalvingDoubling] {
        let shape = shape(AllReduce, 1024);
        let program = |rank| lower(&algorithm.plan(shape, rank).unwrap(), Inputs::Plain);
        let programs: Vec<_> = (0..shape.ranks).map(program).collect();
        let report = verify(shape, &programs, VerifyOptions::default());
        let report = report.unwrap();
        assert!(report.ranks_fold_alike && !report.folds_in_rank_order);
    }
}

#[test]
fn plans_grow_no_faster_than_the_ranks() {
    let ranks = MAX_RANKS as u32;
    for (collective, algorithm) in built_ins() {
        let program = lower(&algorithm.plan(shape(collective, ranks), 0).unwrap(), Inputs::Plain);
        assert!(program.operands.len() <= 7 * MAX_RANKS, "{algorithm} {collective}");
        let most_links = match algorithm {
            Ring => 2,
            Tree | Bruck | HalvingDoubling | RecursiveDoubling => 2 * ranks.ilog2(),
            _ => ranks - 1,
        };
        assert!(program.links.len() <= most_links as usize, "{algorithm} {collective}");
    }
}

#[test]
fn each_collective_has_its_documented_algorithms() {
    for &collective in Collective::ALL {
        let expected: &[Algorithm] = match collective {
            Send | Recv => &[],
            AllReduce => &[
                OneShot,
                Direct,
                Ring,
                HalvingDoubling,
                RecursiveDoubling,
                Tree,
                Hierarchical,
                HierarchicalHalving,
                HierarchicalDoubling,
                HierarchicalTree,
            ],
            ReduceScatter | ReduceScatterV => {
                &[Direct, Ring, HalvingDoubling, Pairwise, Hierarchical, HierarchicalHalving]
            }
            AllGather | AllGatherV => {
                &[Direct, Ring, HalvingDoubling, Bruck, Hierarchical, HierarchicalHalving]
            }
            Broadcast | Reduce => &[Direct, Ring, Tree, Hierarchical, HierarchicalTree],
            Gather | Scatter => &[Direct, Tree, Hierarchical],
            GatherV | ScatterV => &[Direct],
            AllToAll => &[Direct, Bruck, Pairwise],
            AllToAllV => &[Direct, Pairwise],
            Barrier => &[Direct, Tree, Bruck, HierarchicalDoubling, HierarchicalTree],
            _ => panic!("{collective} is not documented"),
        };
        for &algorithm in Algorithm::ALL {
            let serves = expected.contains(&algorithm);
            assert_eq!(algorithm.serves(collective), serves, "{algorithm} {collective}");
            assert_eq!(algorithm.plan(shape(collective, 3), 0).is_some(), serves);
        }
    }
}

#[test]
fn impossible_shapes_have_no_plan() {
    assert_eq!(Direct.plan(shape(Reduce, 0), 0), None);
    assert_eq!(Direct.plan(shape(Reduce, 2), 2), None);
    assert_eq!(Direct.plan(Shape { collective: Reduce, ranks: 2, root: 2 }, 0), None);
    assert_eq!(Direct.plan(shape(Reduce, MAX_RANKS as u32 + 1), 0), None);
}

#[test]
fn steps_are_fused() {
    for (collective, algorithm, ranks, steps) in [
        (AllReduce, OneShot, 8, 2),
        (AllReduce, Direct, 2, 3),
        (AllReduce, Ring, 8, 15),
        (AllReduce, RecursiveDoubling, 8, 4),
        (AllReduce, Tree, 8, 2),
        (AllGather, Direct, 2, 2),
        (AllGather, Ring, 8, 8),
        (Broadcast, Tree, 8, 1),
        (Barrier, Bruck, 8, 4),
    ] {
        let programs = Case::new(collective, algorithm, ranks).programs();
        let longest = programs.iter().map(|program| program.moves.len()).max();
        assert_eq!(longest, Some(steps), "{algorithm} {collective}");
        assert!(programs.iter().all(|program| program.scratch_chunks == 0));
    }
}

#[test]
fn a_fused_step_serves_peers_first_and_in_rotation() {
    let plan = Direct.plan(shape(AllGather, 3), 1).unwrap();
    assert_eq!(plan.lanes[0][0].destinations, [link(2), link(0), output(1)]);
}

#[test]
fn send_and_recv_are_one_step() {
    let only = |step| Plan { lanes: vec![vec![step]], split: 1, widest: 1, order: None };
    assert_eq!(Plan::send(7), only(copy(input(0), link(7))));
    assert_eq!(Plan::recv(7), only(copy(link(7), output(0))));
}
