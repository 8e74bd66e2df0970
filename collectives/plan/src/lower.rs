//! From a Plan to a Program.

use std::collections::HashMap;
use std::ops::Range;

use anyccl_hal::Average;

use crate::{
    Action, Buffer, Chunk, Compressor, End, LinkId, Move, Operand, Plan, Program, Step, StepId,
};

/// How a rank's input enters a reduction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Inputs {
    /// As it is.
    Plain,
    /// Multiplied by a factor that only this rank knows, so before it is sent or folded.
    Scaled,
}

/// Flattens `plan`.
///
/// # Panics
///
/// May panic if a step waits for one that does not exist.
pub fn lower(plan: &Plan, inputs: Inputs) -> Program {
    lower_with(plan, inputs, None)
}

/// The same, with compression if there is a `compressor`.
pub fn lower_with(plan: &Plan, inputs: Inputs, compressor: Option<Compressor<'_>>) -> Program {
    let needs_regrouping = plan.lanes.iter().flatten().any(has_late_partials);
    let regrouped = needs_regrouping.then(|| expand(plan, push_regrouped));
    let plan = regrouped.as_ref().unwrap_or(plan);
    let scaled = (inputs == Inputs::Scaled).then(|| expand(plan, push_scaled));
    let plan = scaled.as_ref().unwrap_or(plan);
    match compressor {
        None => flatten(plan),
        Some(it) => flatten(&expand(plan, |steps, step, staging| it.push(steps, step, staging))),
    }
}

fn flatten(plan: &Plan) -> Program {
    let mut lanes_using_scratch = plan.lanes.iter().filter(|lane| scratch_chunks(lane) > 0);
    let mut program = Program {
        scratch_chunks: plan_scratch_chunks(plan),
        lockstep: lanes_using_scratch.nth(1).is_some(),
        split: plan.split,
        widest: plan.widest,
        order: plan.order.clone(),
        ..Program::default()
    };
    // Empty lanes are left out, so the others are renumbered.
    let mut kept = 0;
    let lane_numbers: Vec<u32> = (plan.lanes.iter())
        .map(|lane| {
            kept += u32::from(!lane.is_empty());
            kept.saturating_sub(1)
        })
        .collect();
    let mut link_numbers = HashMap::<LinkId, u32>::new();
    let mut operand = |end: &End| match *end {
        End::Chunk(chunk) => Operand::Chunk(chunk),
        End::Link(link) => Operand::Link(*link_numbers.entry(link).or_insert_with(|| {
            program.links.push(link);
            program.links.len() as u32 - 1
        })),
    };
    for lane in plan.lanes.iter().filter(|lane| !lane.is_empty()) {
        let moves = lane.iter().map(|step| Move {
            sources: append(&mut program.operands, step.sources.iter().map(&mut operand)),
            destinations: append(&mut program.operands, step.destinations.iter().map(&mut operand)),
            after: append(
                &mut program.dependencies,
                step.after.iter().map(|id| StepId { lane: lane_numbers[id.lane as usize], ..*id }),
            ),
            action: step.action,
            average: step.action.average(step.weights.iter().copied()).unwrap_or_default(),
            chunks: step.chunks,
            sized_by: step.sized_by,
        });
        program.lanes.push(append(&mut program.moves, moves));
    }
    program
}

fn append<T>(table: &mut Vec<T>, items: impl Iterator<Item = T>) -> Range<u32> {
    let start = table.len() as u32;
    table.extend(items);
    start..table.len() as u32
}

fn plan_scratch_chunks(plan: &Plan) -> u32 {
    plan.lanes.iter().map(|lane| scratch_chunks(lane)).max().unwrap_or(0)
}

fn scratch_chunks(lane: &[Step]) -> u32 {
    let extent = |step: &Step, end: &End| match end {
        End::Chunk(Chunk { buffer: Buffer::Scratch, index }) => index + step.chunks,
        _ => 0,
    };
    (lane.iter())
        .flat_map(|step| {
            step.sources.iter().chain(&step.destinations).map(move |end| extent(step, end))
        })
        .max()
        .unwrap_or(0)
}

/// Replaces each step by those that `push` adds for it, given the first free chunk of scratch.
fn expand(plan: &Plan, push: impl Fn(&mut Vec<Step>, Step, u32)) -> Plan {
    let mut free_scratch = plan_scratch_chunks(plan);
    let mut lanes = Vec::new();
    let mut new_positions = Vec::new();
    for lane in &plan.lanes {
        let mut steps = Vec::new();
        let mut positions = Vec::new();
        for step in lane {
            push(&mut steps, step.clone(), free_scratch);
            positions.push(steps.len() as u32 - 1);
        }
        // Each lane stages in scratch of its own.
        free_scratch = free_scratch.max(scratch_chunks(&steps));
        lanes.push(steps);
        new_positions.push(positions);
    }
    for id in lanes.iter_mut().flatten().flat_map(|step| &mut step.after) {
        id.index = new_positions[id.lane as usize][id.index as usize];
    }
    Plan { lanes, order: plan.order.clone(), ..*plan }
}

/// Makes every read of the input a read of its scaled value.
fn push_scaled(steps: &mut Vec<Step>, mut step: Step, mut staging: u32) {
    let is_input = |end: &End| matches!(end, End::Chunk(Chunk { buffer: Buffer::Input, .. }));
    if step.action == Action::Copy && matches!(&step.sources[..], [source] if is_input(source)) {
        step.action = Action::Scale;
    } else {
        for source in step.sources.iter_mut().filter(|source| is_input(source)) {
            let staged = End::Chunk(Chunk { buffer: Buffer::Scratch, index: staging });
            staging += step.chunks;
            steps.push(Step {
                sources: vec![std::mem::replace(source, staged)],
                weights: Vec::new(),
                destinations: vec![staged],
                action: Action::Scale,
                chunks: step.chunks,
                sized_by: step.sized_by,
                after: std::mem::take(&mut step.after),
            });
        }
    }
    steps.push(step);
}

/// Whether a fold reads a partial result where an average cannot scale it.
fn has_late_partials(step: &Step) -> bool {
    step.weights.iter().skip(Average::MAX_PARTIALS).any(|&weight| weight > 1)
}

/// Puts a fold's partial results first, and where they are too many, folds some of them beforehand.
/// Every operator does so, so that an average rounds as the sum does.
fn push_regrouped(steps: &mut Vec<Step>, mut step: Step, staging: u32) {
    if has_late_partials(&step) {
        let mut sources: Vec<_> = step.sources.into_iter().zip(step.weights).collect();
        sources.sort_by_key(|&(_, weight)| weight == 1);
        (step.sources, step.weights) = sources.into_iter().unzip();
    }
    while has_late_partials(&step) {
        let staged = End::Chunk(Chunk { buffer: Buffer::Scratch, index: staging });
        let group = ..Average::MAX_PARTIALS;
        let weight = step.weights[group].iter().sum();
        steps.push(Step {
            sources: step.sources.splice(group, [staged]).collect(),
            weights: step.weights.splice(group, [weight]).collect(),
            destinations: vec![staged],
            action: Action::Fold,
            after: std::mem::take(&mut step.after),
            ..step
        });
    }
    steps.push(step);
}
