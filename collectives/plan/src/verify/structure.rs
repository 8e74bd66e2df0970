//! What can be checked in each Program by itself. Later stages index freely because of it.

use std::collections::HashSet;
use std::hash::Hash;
use std::ops::Range;

use super::contract::{Contract, Terms};
use super::{Site, Violation};
use crate::buffers::Buffers;
use crate::program::links;
use crate::{
    Action, Buffer, Chunk, Collective, MAX_RANKS, Move, Operand, PartOrder, Program, Shape,
};

/// The most chunks in a split buffer or in scratch, which bounds the verifier's own memory.
const MAX_CHUNKS: u32 = 1 << 16;

pub fn check_agreement(shape: Shape, programs: &[Program]) -> Result<(), Violation> {
    if shape.collective.is_point_to_point()
        || shape.root >= shape.ranks
        || shape.ranks as usize != programs.len()
        || programs.len() > MAX_RANKS
    {
        return Err(Violation::BadShape { shape, programs: programs.len() });
    }
    let first = &programs[0];
    for (rank, program) in (0..).zip(programs) {
        for (field, value, on_rank_0) in
            [("split", program.split, first.split), ("widest", program.widest, first.widest)]
        {
            if value != on_rank_0 {
                return Err(Violation::Disagreement { rank, field, value, on_rank_0 });
            }
        }
        if program.order != first.order {
            let problem = "its parts are in another order than those of rank 0";
            return Err(Violation::MalformedProgram { rank, problem });
        }
    }
    check_order(shape, first).map_err(|problem| Violation::MalformedProgram { rank: 0, problem })
}

fn check_order(shape: Shape, program: &Program) -> Result<(), &'static str> {
    let Some(PartOrder { buffer, ranks }) = &program.order else { return Ok(()) };
    require(
        shape.collective.parts_buffer() == Some(*buffer),
        "it orders a buffer that is not the one with a part for each rank",
    )?;
    let mut sorted = ranks.to_vec();
    sorted.sort_unstable();
    require(sorted.into_iter().eq(0..shape.ranks), "its order does not have each rank once")
}

pub fn check_program(contract: &Contract, rank: u32, program: &Program) -> Result<(), Violation> {
    check_tables(contract, rank, program)
        .map_err(|problem| Violation::MalformedProgram { rank, problem })?;
    let buffers = contract.buffers(rank, program);
    for lane in 0..program.lanes.len() {
        for (index, instruction) in (0..).zip(program.lane(lane)) {
            let at = Site::of(program, rank, lane, index);
            check_references(program, at, instruction)
                .and_then(|()| check_action(contract, instruction))
                .map_err(|problem| Violation::MalformedMove { at, problem })?;
            check_extents(&buffers, program, at, instruction)?;
            check_memory(contract, &buffers, program, at, instruction)?;
        }
    }
    Ok(())
}

fn require(condition: bool, problem: &'static str) -> Result<(), &'static str> {
    if condition { Ok(()) } else { Err(problem) }
}

fn check_tables(contract: &Contract, rank: u32, program: &Program) -> Result<(), &'static str> {
    require((1..=MAX_CHUNKS).contains(&program.split), "split is not from 1 to 65,536")?;
    require(
        program.split == 1 || contract.shape.collective.splits() || contract.terms != Terms::Any,
        "this collective's buffers are not split",
    )?;
    require(program.widest as usize <= MAX_RANKS, "widest is above 16,384")?;
    require(program.scratch_chunks <= MAX_CHUNKS, "scratch has more than 65,536 chunks")?;
    let covered = (program.lanes.iter())
        .try_fold(0, |start, lane| (lane.start == start && start < lane.end).then_some(lane.end));
    require(
        covered.is_some_and(|end| end as usize == program.moves.len()),
        "the lanes do not divide the moves among them, in order and with none empty",
    )?;
    require(
        program.links.iter().all(|link| link.peer != rank && link.peer < contract.shape.ranks),
        "a link does not lead to another rank",
    )?;
    require(all_differ(program.links.iter()), "a link is listed twice")
}

fn check_references(program: &Program, at: Site, instruction: &Move) -> Result<(), &'static str> {
    let fits = |range: &Range<u32>, len| range.start <= range.end && range.end as usize <= len;
    require(
        fits(&instruction.sources, program.operands.len())
            && fits(&instruction.destinations, program.operands.len())
            && fits(&instruction.after, program.dependencies.len()),
        "a range lies outside its table",
    )?;
    for ends in [program.sources(instruction), program.destinations(instruction)] {
        require(links(ends).all(|link| link < program.links.len()), "a link does not exist")?;
        require(ends.len() < 2 || all_differ(links(ends)), "a link is used twice")?;
    }
    program.after(instruction).iter().try_for_each(|step| {
        let lane = program.lanes.get(step.lane as usize).filter(|_| step.lane != at.lane);
        require(
            lane.is_some_and(|lane| (step.index as usize) < lane.len()),
            "a dependency is not a move of another lane",
        )
    })
}

fn check_action(contract: &Contract, instruction: &Move) -> Result<(), &'static str> {
    let collective = contract.shape.collective;
    let folds = matches!(instruction.action, Action::Fold | Action::FinalFold);
    require(instruction.chunks > 0, "it covers no chunks")?;
    require(!folds || collective.reduces(), "it folds, but the collective has no operator")?;
    if collective == Collective::Barrier {
        return Ok(());
    }
    require(!instruction.sources.is_empty(), "it has no source")?;
    require(!instruction.destinations.is_empty(), "it has no destination")?;
    require(folds || instruction.sources.len() == 1, "only a fold may have several sources")?;
    require(
        !contract.is_uneven() || instruction.sized_by.is_some_and(|c| c.buffer != Buffer::Scratch),
        "chunks differ in length, but it is not sized by the input or the output",
    )
}

fn check_extents(
    buffers: &Buffers,
    program: &Program,
    at: Site,
    instruction: &Move,
) -> Result<(), Violation> {
    let ends = [program.sources(instruction), program.destinations(instruction)];
    if instruction.chunks > program.widest && ends.into_iter().flat_map(links).next().is_some() {
        return Err(Violation::TooWide { at, chunks: instruction.chunks, widest: program.widest });
    }
    for first in memory_ends(program, instruction).chain(instruction.sized_by) {
        let available = buffers.chunks(first.buffer);
        if first.index.saturating_add(instruction.chunks) > available {
            let chunk = Chunk { index: first.index.max(available), ..first };
            return Err(Violation::OutOfRange { at, chunk, available });
        }
    }
    Ok(())
}

fn check_memory(
    contract: &Contract,
    buffers: &Buffers,
    program: &Program,
    at: Site,
    instruction: &Move,
) -> Result<(), Violation> {
    for written in chunks(program.destinations(instruction)) {
        if written.buffer == Buffer::Input && !contract.may_write_input() {
            return Err(Violation::WritesInput { at, chunk: written });
        }
        for other in memory_ends(program, instruction) {
            let shift = buffers.cell(written).abs_diff(buffers.cell(other));
            if (1..instruction.chunks as usize).contains(&shift) {
                return Err(Violation::PartialOverlap { at, written, other });
            }
        }
    }
    // Scratch has the length of whatever was written there, which only the run shows.
    for first in memory_ends(program, instruction).filter(|c| c.buffer != Buffer::Scratch) {
        for nth in 0..instruction.chunks {
            let chunk = first.plus(nth);
            let moved = contract.moved_length(at.rank, instruction, nth);
            let actual = contract.length(at.rank, chunk);
            if moved != actual {
                return Err(Violation::WrongLength { at, chunk, moved, actual });
            }
        }
    }
    Ok(())
}

fn all_differ<T: Eq + Hash>(mut items: impl Iterator<Item = T>) -> bool {
    let Some(first) = items.next() else { return true };
    // Most moves have one link on each side, and then the set allocates nothing.
    let mut others = HashSet::new();
    items.all(|item| item != first && others.insert(item))
}

fn memory_ends(program: &Program, instruction: &Move) -> impl Iterator<Item = Chunk> {
    chunks(program.sources(instruction)).chain(chunks(program.destinations(instruction)))
}

/// The first chunk of each of `ends` that is in memory.
pub fn chunks(ends: &[Operand]) -> impl Iterator<Item = Chunk> {
    ends.iter().filter_map(|end| match *end {
        Operand::Chunk(chunk) => Some(chunk),
        Operand::Link(_) => None,
    })
}
