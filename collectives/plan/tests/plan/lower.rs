//! Lowering keeps a Plan's meaning.

use anyccl_plan::*;

use crate::support::*;

fn plan(lanes: Vec<Vec<Step>>) -> Plan {
    Plan { lanes, split: 1, widest: 2, order: None }
}

fn actions(program: &Program) -> Vec<Action> {
    program.moves.iter().map(|instruction| instruction.action).collect()
}

fn fold(sources: &[End], to: End) -> Step {
    Step { sources: sources.to_vec(), action: Action::Fold, ..copy(sources[0], to) }
}

#[test]
fn links_are_listed_once_in_order_of_first_use() {
    let steps = vec![copy(input(0), link(5)), copy(link(3), link(5))];
    let program = lower(&plan(vec![steps]), Inputs::Plain);
    assert_eq!(program.links.iter().map(|link| link.peer).collect::<Vec<_>>(), [5, 3]);
    assert_eq!(program.sources(&program.moves[1]), [Operand::Link(1)]);
    assert_eq!(program.destinations(&program.moves[1]), [Operand::Link(0)]);
}

#[test]
fn empty_lanes_vanish_and_dependencies_follow() {
    let (send, recv) = (copy(input(0), link(1)), after(1, 0, copy(link(1), output(0))));
    let program = lower(&plan(vec![vec![], vec![send], vec![], vec![recv]]), Inputs::Plain);
    assert_eq!(program.lanes, [0..1, 1..2]);
    assert_eq!(program.after(&program.lane(1)[0]), [StepId { lane: 0, index: 0 }]);
}

#[test]
fn scratch_reaches_the_end_of_the_furthest_step() {
    let wide = Step { chunks: 2, ..copy(link(1), scratch(3)) };
    let program = lower(&plan(vec![vec![wide], vec![copy(input(0), link(1))]]), Inputs::Plain);
    assert_eq!((program.scratch_chunks, program.lockstep), (5, false));
}

#[test]
fn a_copy_of_the_input_scales_with_no_further_move() {
    let steps = vec![copy(input(0), link(1)), copy(link(1), output(0))];
    let program = lower(&plan(vec![steps]), Inputs::Scaled);
    assert_eq!(actions(&program), [Action::Scale, Action::Copy]);
    assert_eq!(program.scratch_chunks, 0);
}

#[test]
fn a_fold_stages_its_input_beyond_the_scratch_of_every_lane() {
    let first = fold(&[input(0), scratch(0)], link(1));
    let second = after(0, 0, fold(&[input(0), link(1)], output(0)));
    let program = lower(&plan(vec![vec![first], vec![second]]), Inputs::Scaled);
    assert_eq!(actions(&program), [Action::Scale, Action::Fold, Action::Scale, Action::Fold]);
    for (lane, index) in [(0, 1), (1, 2)] {
        let staged = Operand::Chunk(Chunk { buffer: Buffer::Scratch, index });
        assert_eq!(program.destinations(&program.lane(lane)[0]), [staged]);
        assert_eq!(program.sources(&program.lane(lane)[1])[0], staged);
    }
    // The wait moves to the staging, and is for the fold rather than the fold's own staging.
    assert_eq!(program.after(&program.lane(1)[0]), [StepId { lane: 0, index: 1 }]);
}

#[test]
fn a_barrier_has_nothing_to_scale() {
    let plan = Algorithm::Direct.plan(shape(Collective::Barrier, 2), 0).unwrap();
    assert_eq!(lower(&plan, Inputs::Scaled), lower(&plan, Inputs::Plain));
}

#[test]
fn partial_results_go_where_an_average_can_scale_them() {
    // The last rank adds its own input to the sums of 29 pairs of ranks, and to one single input.
    const RANKS: u32 = 60;
    let (root, shape) =
        (RANKS - 1, Shape { collective: Collective::Reduce, ranks: RANKS, root: RANKS - 1 });
    let step = |rank| match rank {
        _ if rank == root => {
            let sources =
                [input(0), link(root - 1)].into_iter().chain((0..29).map(|pair| link(2 * pair)));
            let weights = [1, 1].into_iter().chain([2; 29]).collect();
            Step { weights, action: Action::FinalFold, ..fold(&Vec::from_iter(sources), output(0)) }
        }
        _ if rank == root - 1 => copy(input(0), link(root)),
        _ if rank % 2 == 1 => copy(input(0), link(rank - 1)),
        _ => Step { weights: vec![1, 1], ..fold(&[input(0), link(rank + 1)], link(root)) },
    };
    let mut plans: Vec<_> = (0..RANKS).map(|rank| plan(vec![vec![step(rank)]])).collect();
    prove_plans(shape, &plans, 2, "pairs");

    plans[root as usize].lanes[0][0].weights[2] = 3;
    let report = verify(shape, &lower_all(&plans, Inputs::Plain), VerifyOptions::default());
    assert!(!report.unwrap().can_average);
}
