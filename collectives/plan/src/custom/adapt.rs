//! From a schedule to the Programs that run it.
//!
//! Each rank gets one lane, in the order of the schedule's rounds. All lanes thus follow one order of
//! all steps, so they cannot deadlock, even on a device's single stream.

use super::Schedule;
use crate::verify::Finding;
use crate::{Action, Buffer, Chunk, End, Inputs, Placement, Plan, Program, Step, lower};

/// Where a schedule's input and output lie while it runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// In the call's buffers. One that is written for in place first copies the input to the output.
    Direct,
    /// In scratch, which serves for any count and placement, and any use of the buffers.
    Staged,
    /// The same, but an average is divided only as it is copied out.
    StagedFinishingLate,
}

impl Schedule {
    /// The Program that has a lane for each worker, to prove what the user wrote.
    pub(super) fn as_written(&self, rank: u32, widest: u32) -> Program {
        let own = &self.ranks[rank as usize];
        let lanes =
            own.workers.iter().map(|it| it.operations.iter().map(|op| op.as_step(it)).collect());
        let plan = Plan { lanes: lanes.collect(), split: self.goal.split(), widest, order: None };
        let lines = own.operations().map(|(_, operation)| operation.line).collect();
        Program { lines, ..lower(&plan, Inputs::Plain) }
    }

    /// `findings` are those of the rank's steps.
    pub(super) fn adapted(&self, rank: u32, findings: &[Finding], form: Form, widest: u32) -> Plan {
        let (placement, split, shape) =
            (self.placements[0], self.goal.split(), self.goal.shape(self.ranks()));
        let written = self.goal.buffers(shape.ranks, rank, placement);
        let (inputs, outputs) = shape.sizes(rank, split);
        let at = |buffer, index| Chunk { buffer, index };
        let relocate = |chunk: Chunk| match (form, written.cell(chunk) as u32) {
            (Form::Direct, _)
                if placement == Placement::OutOfPlace || chunk.buffer == Buffer::Scratch =>
            {
                chunk
            }
            (Form::Direct, cell) if written.output.contains(&cell) => {
                at(Buffer::Output, cell - written.output.start)
            }
            (Form::Direct, _) => chunk,
            (_, cell) => at(Buffer::Scratch, cell),
        };
        let carry = |from, to, chunks, sized_by, action| Step {
            sources: vec![End::Chunk(from)],
            // Only the copy out can be a fold, and it reads whole sums.
            weights: vec![shape.ranks],
            destinations: vec![End::Chunk(to)],
            action,
            chunks,
            sized_by: Some(sized_by),
            after: Vec::new(),
        };

        let mut steps = Vec::new();
        // Direct and in place, only the part of the input that is also the output has to move.
        let (first, chunks) = match (form, placement) {
            (Form::Direct, Placement::OutOfPlace) => (0, 0),
            (Form::Direct, _) => {
                (written.output.start.saturating_sub(written.input.start), inputs.min(outputs))
            }
            _ => (0, inputs),
        };
        if chunks > 0 {
            let first = at(Buffer::Input, first);
            steps.push(carry(first, relocate(first), chunks, first, Action::Copy));
        }
        let mut operations: Vec<_> = self.ranks[rank as usize].operations().zip(findings).collect();
        // Within a round, what need not wait goes first.
        operations
            .sort_by_key(|((_, operation), finding)| (finding.round, operation.kind.receives()));
        for ((worker, operation), finding) in operations {
            let mut step = Step { after: Vec::new(), ..operation.as_step(worker) };
            step.weights.extend(finding.weights.iter().take(step.sources.len()));
            for end in step.sources.iter_mut().chain(&mut step.destinations) {
                if let End::Chunk(chunk) = end {
                    *chunk = relocate(*chunk);
                }
            }
            if step.action == Action::Fold && finding.is_whole && form != Form::StagedFinishingLate
            {
                step.action = Action::FinalFold;
            }
            steps.push(step);
        }
        if form != Form::Direct && outputs > 0 {
            let first = at(Buffer::Output, 0);
            let action = if form == Form::Staged { Action::Copy } else { Action::FinalFold };
            steps.push(carry(relocate(first), first, outputs, first, action));
        }
        Plan { lanes: vec![steps], split, widest, order: None }
    }
}
