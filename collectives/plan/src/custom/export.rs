//! A built-in algorithm as a schedule.

use super::emit::{Emitter, Operands};
use super::{Goal, Kind, Rejection, Schedule};
use crate::verify::{Terms, verify_on};
use crate::{
    Algorithm, Buffer, Chunk, Collective, Inputs, Move, Operand, Placement, Program, Shape,
    VerifyOptions, lower,
};

impl Schedule {
    /// The steps of a built-in, for ranks that are one island. Its folds of several operands become
    /// folds of two, so narrow floats may round differently. A collective with no root ignores `root`.
    pub fn of_built_in(
        algorithm: Algorithm,
        collective: Collective,
        ranks: u32,
        root: u32,
    ) -> Result<Self, Rejection> {
        let root = if collective.has_root() { root } else { 0 };
        let shape = Shape { collective, ranks, root };
        let goal = |split| Goal::Standard { collective, split, root };
        goal(1).check(ranks).map_err(|problem| Rejection::at(None, problem))?;
        let program = |rank| algorithm.plan(shape, rank).map(|plan| lower(&plan, Inputs::Plain));
        let programs = (0..ranks).map(program).collect::<Option<Vec<_>>>().ok_or_else(|| {
            Rejection::at(None, format!("algorithm {algorithm} does not serve {collective}"))
        })?;
        let (_, findings) = verify_on(Terms::Any, shape, &programs, VerifyOptions::default())
            .map_err(|violation| Rejection::at(None, violation))?;
        let (goal, mut findings) = (goal(programs[0].split), findings.iter());
        let emit = |(rank, program): (u32, &Program)| {
            // What is ordered in place is ordered out of place too.
            let emitter = Emitter::new(goal.buffers(ranks, rank, Placement::InPlace));
            let mut expander = Expander { emitter, program, next_spare: program.scratch_chunks };
            let mut moves: Vec<_> = program.moves.iter().zip(findings.by_ref()).collect();
            moves.sort_by_key(|(_, finding)| finding.round);
            moves.into_iter().for_each(|(instruction, _)| expander.expand(instruction));
            expander.emitter.finish()
        };
        let schedule = Self {
            name: format!("{collective}_{algorithm}"),
            ranks: (0..).zip(&programs).map(emit).collect(),
            goal,
            placements: vec![Placement::OutOfPlace, Placement::InPlace],
            sizes: 0..=u64::MAX,
        };
        // Its text has the lines that errors can refer to, and is held to every limit.
        Self::from_xml(schedule.to_xml().as_bytes())
    }
}

/// Turns moves, which may have any number of ends, into steps that have one link.
struct Expander<'a> {
    emitter: Emitter,
    program: &'a Program,
    next_spare: u32,
}

impl Expander<'_> {
    fn expand(&mut self, instruction: &Move) {
        let (program, count) = (self.program, instruction.chunks);
        let (sources, destinations) =
            (program.sources(instruction), program.destinations(instruction));
        let home = destinations.iter().find_map(|end| match *end {
            Operand::Chunk(chunk) => Some(chunk),
            Operand::Link(_) => None,
        });
        let spare = Chunk { buffer: Buffer::Scratch, index: self.next_spare };
        let mut is_spare_used = false;
        let mut add = |kind, link: Option<u32>, source, destination| {
            is_spare_used |= destination == spare;
            let link = link.map(|link| program.links[link as usize]);
            self.emitter.add(kind, link, Operands { source, destination, count, line: 0 });
        };
        let mut held = None;
        for (nth, &source) in sources.iter().enumerate() {
            // A destination may also be a source that has yet to be read.
            let target = home.filter(|_| nth + 1 == sources.len()).unwrap_or(spare);
            held = Some(match (source, held) {
                (Operand::Chunk(chunk), None) => chunk,
                (Operand::Chunk(chunk), Some(sum)) => {
                    if sum != spare {
                        add(Kind::Copy, None, sum, spare);
                    }
                    add(Kind::Reduce, None, chunk, spare);
                    spare
                }
                (Operand::Link(link), _) => {
                    let kind = held.map_or(Kind::Receive, |_| Kind::ReceiveReduceCopy);
                    add(kind, Some(link), held.unwrap_or(target), target);
                    target
                }
            });
        }
        for (&destination, result) in destinations.iter().zip(held.into_iter().cycle()) {
            match destination {
                Operand::Link(link) => add(Kind::Send, Some(link), result, result),
                Operand::Chunk(chunk) if chunk != result => add(Kind::Copy, None, result, chunk),
                Operand::Chunk(_) => {}
            }
        }
        self.next_spare += if is_spare_used { count } else { 0 };
    }
}
