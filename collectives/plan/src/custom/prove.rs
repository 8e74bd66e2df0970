//! Proving a schedule as it was written, and then in each form in which it will run.

use super::adapt::Form;
use super::{Rejection, Schedule};
use crate::verify::{Finding, Terms, verify_on};
use crate::{
    Action, Buffer, Chunk, Inputs, Placement, Program, Report, VerifyOptions, Violation, lower,
};

/// A call's scratch takes no more than this many of a link's slots would.
const MOST_SCRATCH_SLOTS: u32 = 256;
const PLACEMENTS: [Placement; 2] = [Placement::OutOfPlace, Placement::InPlace];

/// A schedule that gives the right result on every rank, with no deadlock and no race.
#[derive(Clone, Debug)]
pub struct Proved {
    schedule: Schedule,
    report: Report,
    /// By rank, for each of its steps.
    findings: Vec<Vec<Finding>>,
    widest: u32,
    staged: Form,
    /// The placements in which it can run in the call's own buffers.
    direct: Vec<Placement>,
}

/// One step of a proved schedule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// Whose it is.
    pub rank: u32,
    /// The length of the longest chain of steps that it waits for.
    pub round: u32,
    /// MSCCL's name for its type.
    pub kind: &'static str,
    /// The first chunk that it writes, or else that it reads.
    pub chunk: Chunk,
    /// How many chunks it moves.
    pub count: u32,
    /// Whether it applies the operator.
    pub reduces: bool,
    /// The rank and round of the step whose message it receives.
    pub sender: Option<(u32, u32)>,
    /// Where it was written.
    pub line: u32,
}

impl Schedule {
    /// Runs it on symbols, with links as deep as the real ones, in each placement that it claims.
    pub fn prove(self) -> Result<Proved, Rejection> {
        let shape = self.goal.shape(self.ranks());
        let messages = self.ranks.iter().flat_map(|rank| rank.operations()).map(|(_, it)| it);
        let widest = messages.filter(|it| it.kind.sends() || it.kind.receives()).map(|it| it.count);
        // Wider messages mean thinner slices, and so less memory for each chunk of scratch.
        let scratch = self.ranks.iter().map(|rank| rank.extent(Buffer::Scratch)).max().unwrap_or(0);
        let widest =
            widest.fold((2 * self.chunks() + scratch).div_ceil(MOST_SCRATCH_SLOTS), u32::max);
        let programs: Vec<_> = (0..shape.ranks).map(|rank| self.as_written(rank, widest)).collect();
        let prove_in = |&placement: &Placement| {
            let options = VerifyOptions { placement, ..VerifyOptions::default() };
            verify_on(Terms::AsWritten(&self.goal), shape, &programs, options)
                .map_err(|violation| self.rejection(&violation, placement))
        };
        let proofs = self.placements.iter().map(prove_in).collect::<Result<Vec<_>, _>>()?;
        let (report, mut findings) = (proofs[0].0, proofs[0].1.iter().copied());
        let of_rank = |program: &Program| findings.by_ref().take(program.moves.len()).collect();
        let findings = programs.iter().map(of_rank).collect();
        let (staged, direct) = (Form::Staged, Vec::new());
        let mut proved = Proved { schedule: self, report, findings, widest, staged, direct };
        if proved.schedule.collective().is_some() {
            proved.choose_forms()?;
        }
        Ok(proved)
    }

    fn rejection(&self, violation: &Violation, placement: Placement) -> Rejection {
        let line = match *violation {
            Violation::WrongResult { rank, written_by: None, .. } => self.ranks[rank as usize].line,
            _ => None,
        };
        match placement == self.placements[0] {
            true => Rejection::at(line, violation),
            false => Rejection::at(line, format!("{placement}, {violation}")),
        }
    }
}

impl Proved {
    /// Ranks may differ in placement, and so in form. Every form that is chosen has the same messages,
    /// and reads the input only while that is unchanged.
    fn choose_forms(&mut self) -> Result<(), Rejection> {
        let holds = |this: &Self, form, terms| {
            this.placements_that_hold(form, terms).into_iter().collect::<Result<Vec<_>, _>>()
        };
        let staged = holds(self, Form::Staged, Terms::Padded).or_else(|_| {
            self.staged = Form::StagedFinishingLate;
            holds(self, self.staged, Terms::Padded)
        });
        let cannot =
            |violation| Rejection::at(None, format!("it cannot be made to run: {violation}"));
        // The direct form has the same folds.
        self.report.can_average = staged.map_err(cannot)?.iter().all(|(_, it)| it.can_average);
        if self.staged == Form::StagedFinishingLate {
            return Ok(());
        }
        let direct = self.placements_that_hold(Form::Direct, Terms::Even).into_iter().flatten();
        let direct: Vec<_> = direct.map(|(placement, _)| placement).collect();
        if direct == PLACEMENTS
            || (direct == [Placement::OutOfPlace] && self.schedule.placements[0] == direct[0])
        {
            self.direct = direct;
        }
        Ok(())
    }

    fn placements_that_hold(
        &self,
        form: Form,
        terms: Terms<'_>,
    ) -> [Result<(Placement, Report), Violation>; 2] {
        let shape = self.schedule.goal.shape(self.schedule.ranks());
        let plans: Vec<_> = (0..shape.ranks).map(|rank| self.plan(rank, form)).collect();
        let kinds = [Inputs::Plain, Inputs::Scaled]
            .into_iter()
            .take(1 + usize::from(shape.collective.reduces()));
        let mut outcomes = PLACEMENTS.map(|placement| Ok((placement, self.report)));
        for inputs in kinds {
            let programs: Vec<_> = plans.iter().map(|plan| lower(plan, inputs)).collect();
            outcomes = outcomes.map(|outcome: Result<_, Violation>| {
                let options =
                    VerifyOptions { placement: outcome?.0, inputs, ..VerifyOptions::default() };
                verify_on(terms, shape, &programs, options)
                    .map(|(report, _)| (options.placement, report))
            });
        }
        outcomes
    }

    fn plan(&self, rank: u32, form: Form) -> crate::Plan {
        self.schedule.adapted(rank, &self.findings[rank as usize], form, self.widest)
    }

    /// What was proved.
    pub fn schedule(&self) -> &Schedule {
        &self.schedule
    }

    /// How it rounds.
    pub fn report(&self) -> Report {
        self.report
    }

    /// Whether a call of `count` elements must work on copies of its buffers.
    #[doc(hidden)]
    pub fn needs_staging(&self, count: usize, placement: Placement) -> bool {
        !count.is_multiple_of(self.schedule.goal.split() as usize)
            || !self.direct.contains(&placement)
    }

    /// The Program of one of its ranks. Each part of a call is [cut](crate::Layout::set_parts) into the
    /// Program's `split` chunks.
    #[doc(hidden)]
    pub fn program(&self, rank: u32, is_staged: bool, inputs: Inputs) -> Program {
        lower(&self.plan(rank, if is_staged { self.staged } else { Form::Direct }), inputs)
    }

    /// The length of the longest chain of steps that wait for each other.
    pub fn rounds(&self) -> u32 {
        self.findings.iter().flatten().map(|finding| finding.round + 1).max().unwrap_or(0)
    }

    /// Every step, rank by rank.
    pub fn events(&self) -> impl Iterator<Item = Event> {
        (0..).zip(&self.schedule.ranks).zip(&self.findings).flat_map(|((rank, own), findings)| {
            own.operations().zip(findings).map(move |((worker, operation), finding)| Event {
                rank,
                round: finding.round,
                kind: anyccl_hal::Keyword::name(operation.kind),
                chunk: operation.operands().last().unwrap_or(operation.source),
                count: operation.count,
                reduces: operation.as_step(worker).action == Action::Fold,
                sender: worker.recv.zip(finding.sent_in),
                line: operation.line,
            })
        })
    }
}
