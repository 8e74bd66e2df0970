//! The chunk language, and what the proof makes of it.

use anyccl_hal::Keyword;
use anyccl_plan::Collective::{self, *};
use anyccl_plan::Placement::{InPlace, OutOfPlace};
use anyccl_plan::custom::{Draft, Postcondition, Proved, Schedule, input, output, scratch};
use anyccl_plan::{Algorithm, Geometry, Inputs, Shape};

fn proved(draft: &Draft) -> Proved {
    draft.finish().and_then(Schedule::prove).unwrap()
}

fn problem(draft: &Draft) -> String {
    draft.finish().and_then(Schedule::prove).unwrap_err().to_string()
}

#[test]
fn a_ring_that_is_written_chunk_by_chunk_runs_them_side_by_side() {
    let n = 8;
    let mut plan = Draft::new("ring", AllReduce, n, n, InPlace);
    for chunk in 0..n {
        let at = |hop| input((chunk + hop) % n, chunk);
        let sum = (1..n).fold(at(0), |sum, hop| plan.reduce(sum, at(hop)));
        (0..n - 1).fold(sum, |sum, hop| plan.copy(sum, at(hop)));
    }
    let ring = proved(&plan);
    // A send and a receive for each hop.
    assert_eq!(ring.rounds(), 4 * (n - 1));
    assert!([InPlace, OutOfPlace].iter().all(|&placement| !ring.needs_staging(16, placement)));
    assert!(ring.needs_staging(17, InPlace));
}

#[test]
fn outputs_exist_from_the_start_but_hold_nothing() {
    for placement in [InPlace, OutOfPlace] {
        let mut plan = Draft::new("empty", AllGather, 2, 1, placement);
        let chunk = u32::from(placement == InPlace);
        let expected = format!(
            "rank 0: output {chunk} holds nothing, but should hold input 0 of rank {chunk}"
        );
        assert!(problem(&plan).starts_with(&expected), "{}", problem(&plan));

        // Naming it does not make it another rank's.
        let (_, line) = (plan.copy(output(0, 1), output(1, 1)), line!());
        let expected = format!("rank 0 at line {line}: reads output 1, which is unwritten");
        assert_eq!(problem(&plan), expected);
    }
}

#[test]
fn a_broadcast_is_checked_on_every_rank() {
    for placement in [InPlace, OutOfPlace] {
        let mut plan = Draft::new("short", Broadcast, 3, 1, placement);
        (0..2).for_each(|rank| _ = plan.copy(input(0, 0), output(rank, 0)));
        assert!(problem(&plan).starts_with("rank 2: output 0 holds nothing"), "{}", problem(&plan));
        plan.copy(output(1, 0), output(2, 0));
        proved(&plan);
        assert!(problem(plan.root(1)).contains("reads input 0, which is unwritten"));
    }
}

#[test]
fn a_mistake_is_put_at_its_line() {
    let base = Draft::new("wrong", AllReduce, 2, 2, OutOfPlace);
    for (from, to, words) in [
        (input(2, 0), output(0, 0), "rank 2 is not one of the 2 ranks"),
        (
            input(0, 1).span(2),
            scratch(0, 0).span(2),
            "it uses input 2, but that buffer has 2 chunks",
        ),
        (input(0, 0).span(2), output(1, 0), "it moves 2 chunks onto 1"),
        (input(0, 0), input(1, 0), "writes input 0, which is read-only"),
        (scratch(0, u32::MAX), output(1, 0), "it uses scratch 4294967295"),
    ] {
        let mut plan = base.clone();
        let (_, line) = (plan.copy(from, to), line!());
        assert!(problem(&plan).contains(&format!("line {line}: {words}")), "{}", problem(&plan));
    }
    for (collective, ranks, chunks) in
        [(Barrier, 2, 1), (AllReduce, 0, 1), (AllToAll, 2, 0), (AllGather, 1024, u32::MAX)]
    {
        assert!(Draft::new("wrong", collective, ranks, chunks, InPlace).finish().is_err());
    }
}

#[test]
fn a_doubled_share_is_told_from_the_sum() {
    let mut plan = Draft::new("twice", Reduce, 2, 1, InPlace);
    plan.reduce(input(1, 0), input(0, 0));
    let (_, line) = (plan.reduce(input(1, 0), input(0, 0)), line!());
    let expected = format!(
        "rank 0: output 0 holds input 0 of rank 0 + 2 x input 0 of rank 1, but should hold input 0 of \
         ranks 0 to 1 (written at line {line})"
    );
    assert_eq!(problem(&plan), expected);
}

#[test]
fn only_the_grouping_of_folds_makes_ranks_differ() {
    for ranks in [2, 3] {
        let mut plan = Draft::new("own_first", AllReduce, ranks, 1, OutOfPlace);
        for rank in 0..ranks {
            let sum = plan.copy(input(rank, 0), output(rank, 0));
            (1..ranks).for_each(|hop| _ = plan.reduce(input((rank + hop) % ranks, 0), sum));
        }
        let report = proved(&plan).report();
        assert_eq!([report.ranks_fold_alike, report.folds_in_rank_order], [ranks == 2; 2]);
    }
}

#[test]
fn a_collective_of_ones_own_is_held_to_its_postcondition_also_from_a_file() {
    let mut goal = Postcondition::new(1, 2);
    (0..3).for_each(|rank| goal.expect((rank, 1), [((rank + 1) % 3, 0), ((rank + 2) % 3, 0)]));
    let mut plan = Draft::own("neighbours", goal, 3, OutOfPlace);
    (0..3).for_each(|rank| _ = plan.copy(input((rank + 1) % 3, 0), output(rank, 1)));
    let reread = |plan: &Draft| {
        Schedule::from_xml(plan.finish().unwrap().to_xml().as_bytes()).unwrap().prove()
    };
    let expected =
        "rank 0: output 1 holds input 0 of rank 1, but should hold input 0 of ranks 1 to 2";
    assert!(
        problem(&plan).starts_with(expected)
            && reread(&plan).unwrap_err().problem.starts_with(expected)
    );
    (0..3).for_each(|rank| _ = plan.reduce(input((rank + 2) % 3, 0), output(rank, 1)));
    assert_eq!(reread(&plan).unwrap().schedule().collective(), None);

    let empty = Draft::own("empty", Postcondition::new(1, 1), 1, InPlace);
    assert!(problem(&empty).contains("expects nothing"));
}

#[test]
fn every_built_in_is_exported_as_a_file_that_is_proved() {
    let collectives: [Collective; 8] =
        [Broadcast, Reduce, AllReduce, AllGather, ReduceScatter, Gather, Scatter, AllToAll];
    for (&algorithm, collective) in
        Algorithm::ALL.iter().flat_map(|it| collectives.map(|each| (it, each)))
    {
        for ranks in [1, 2, 5, 8].into_iter().filter(|_| algorithm.serves(collective)) {
            let root = if collective.has_root() { ranks / 2 } else { 0 };
            let shape = Shape { collective, ranks, root };
            let text = Schedule::of_built_in(algorithm, collective, ranks, root).unwrap().to_xml();
            // Other generators leave the root to be inferred.
            let bare = Schedule::from_xml(text.replace(" root=", " ignored=").as_bytes()).unwrap();
            assert_eq!(bare.to_xml(), text, "{algorithm} {shape:?}");
            let outcome = bare.prove().map(|proved| proved.report().ranks_fold_alike);
            assert_eq!(outcome, Ok(true), "{algorithm} {shape:?}");
        }
    }
}

#[test]
fn a_far_chunk_of_scratch_and_endless_copies_take_little_memory() {
    let mut plan = Draft::new("sparse", Broadcast, 1, 1, OutOfPlace);
    let parked = plan.copy(input(0, 0), scratch(0, 32_767));
    plan.copy(parked, output(0, 0));
    let (program, mut geometry) =
        (proved(&plan).program(0, true, Inputs::Plain), Geometry::default());
    geometry.input.set_even(1 << 30, 1 << 30);
    geometry.slice_for(&program, 128 << 10);
    assert!(geometry.scratch_bytes(&program) <= 32 << 20);

    let all = |first| scratch(0, first).span(1 << 14);
    (0..100_000).for_each(|_| _ = plan.copy(all(0), all(1 << 14)));
    assert!(problem(&plan).contains("it moves more than 4194304 chunks"));
}

#[test]
fn of_two_ranks_that_trade_evenly_the_root_is_the_one_with_an_output() {
    let mut plan = Draft::new("traded", Reduce, 2, 1, OutOfPlace);
    let sum = plan.root(1).copy(input(1, 0), scratch(0, 0));
    plan.reduce(input(0, 0), sum);
    plan.copy(sum, output(1, 0));
    let text = plan.finish().unwrap().to_xml().replace(" root=", " ignored=");
    assert_eq!(Schedule::from_xml(text.as_bytes()).unwrap().root(), Some(1));
}
