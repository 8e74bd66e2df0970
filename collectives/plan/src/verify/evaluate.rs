//! Runs the moves on symbols, and checks what the outputs end up holding.

use foldhash::{HashMap, HashSet};

use super::contract::{Contract, Terms};
use super::graph::{Graph, Node, NodeId};
use super::structure::chunks;
use super::values::{Expression, Value, Values};
use super::{Contents, Finding, Length, Report, Site, Violation, Wait};
use crate::buffers::Buffers;
use crate::{Action, Buffer, Chunk, Inputs, Operand};

/// Also gives what it finds out about each move, which is all but its rounds.
pub fn run(
    contract: &Contract,
    graph: &Graph,
    order: &[NodeId],
    inputs: Inputs,
) -> Result<(Report, Vec<Finding>), Violation> {
    let mut machine = Machine::new(contract, graph);
    for &node in order {
        machine.execute(node)?;
    }
    Ok((machine.check_outputs(inputs)?, machine.findings))
}

#[derive(Clone, Copy)]
struct Cell {
    value: Value,
    length: Length,
    /// `None` while it holds the caller's input.
    written_by: Option<Site>,
}

struct Memory {
    buffers: Buffers,
    /// `None` is unwritten.
    cells: Vec<Option<Cell>>,
}

impl Memory {
    fn get(&self, chunk: Chunk) -> Option<Cell> {
        self.cells[self.buffers.cell(chunk)]
    }

    fn set(&mut self, chunk: Chunk, cell: Cell) {
        self.cells[self.buffers.cell(chunk)] = Some(cell);
    }
}

struct Machine<'a> {
    contract: &'a Contract<'a>,
    graph: &'a Graph<'a>,
    values: Values,
    memories: Vec<Memory>,
    /// What the moves have produced, a value for each chunk. A message is its sender's results.
    results: Vec<Value>,
    first_result: Vec<usize>,
    findings: Vec<Finding>,
    can_average: bool,
}

impl<'a> Machine<'a> {
    fn new(contract: &'a Contract, graph: &'a Graph<'a>) -> Self {
        let mut values = Values::default();
        let mut memories = Vec::new();
        for (rank, program) in (0..).zip(graph.programs) {
            let buffers = contract.buffers(rank, program);
            let mut memory = Memory { cells: vec![None; buffers.cells()], buffers };
            let inputs = memory.buffers.chunks(Buffer::Input);
            for index in (0..inputs).filter(|_| contract.has_input(rank)) {
                let chunk = Chunk { buffer: Buffer::Input, index };
                let value = values.add(Expression::Input { rank, index, scaled: false });
                let length = contract.length(rank, chunk);
                memory.set(chunk, Cell { value, length, written_by: None });
            }
            memories.push(memory);
        }
        let first_result = vec![0; graph.nodes.len()];
        let findings = vec![Finding { is_whole: true, ..Finding::default() }; graph.nodes.len()];
        let (results, can_average) = (Vec::new(), true);
        Self { contract, graph, values, memories, results, first_result, findings, can_average }
    }

    /// Chunk by chunk, which is safe because ends overlap wholly or not at all.
    fn execute(&mut self, node: NodeId) -> Result<(), Violation> {
        let Node { at, instruction, .. } = self.graph.nodes[node];
        let program = &self.graph.programs[at.rank as usize];
        self.first_result[node] = self.results.len();
        let mut operands = Vec::new();
        for nth in 0..instruction.chunks {
            let length = self.contract.moved_length(at.rank, instruction, nth);
            let mut messages = self.graph.edges(node).iter().filter(|e| e.wait == Wait::Message);
            operands.clear();
            for source in program.sources(instruction) {
                operands.push(match *source {
                    Operand::Chunk(first) => self.read(at, first.plus(nth), length)?,
                    Operand::Link(_) => {
                        let sender = messages.next().expect("an edge for each source link").on;
                        self.results[self.first_result[sender] + nth as usize]
                    }
                });
            }
            let value = self.apply(at, instruction.action, &operands)?;
            self.results.push(value);
            let finding = &mut self.findings[node];
            finding.is_whole &= self.values.weight(value) == self.contract.shape.ranks;
            let weights = operands.iter().map(|&operand| self.values.weight(operand));
            if nth == 0 {
                finding.weights.iter_mut().zip(weights.clone()).for_each(|(to, it)| *to = it);
            }
            if matches!(instruction.action, Action::Fold | Action::FinalFold) {
                self.can_average &=
                    instruction.action.average(weights) == Some(instruction.average);
            }
            for first in chunks(program.destinations(instruction)) {
                let cell = Cell { value, length, written_by: Some(at) };
                self.memories[at.rank as usize].set(first.plus(nth), cell);
            }
        }
        Ok(())
    }

    fn read(&self, at: Site, chunk: Chunk, moved: Length) -> Result<Value, Violation> {
        let Some(Cell { value, length, .. }) = self.memories[at.rank as usize].get(chunk) else {
            return Err(Violation::ReadsUnwritten { at, chunk });
        };
        let original = Expression::Input { rank: at.rank, index: chunk.index, scaled: false };
        if chunk.buffer == Buffer::Input
            && !self.contract.is_as_written()
            && *self.values.expression(value) != original
        {
            let holds = self.values.contents(value);
            return Err(Violation::ReadsOverwrittenInput { at, chunk, holds });
        }
        // An output's length is checked, and so is the index of what it ends up with.
        let is_padded =
            self.contract.terms == Terms::Padded && [length, moved].contains(&Length::Common);
        if length != moved && !is_padded {
            return Err(Violation::WrongLength { at, chunk, moved, actual: length });
        }
        Ok(value)
    }

    fn apply(&mut self, at: Site, action: Action, operands: &[Value]) -> Result<Value, Violation> {
        let values = &mut self.values;
        let expression = match action {
            Action::Copy | Action::Quantize(_) => return Ok(operands[0]),
            Action::Scale => match *values.expression(operands[0]) {
                Expression::Input { rank, index, scaled: false } if rank == at.rank => {
                    Expression::Input { rank, index, scaled: true }
                }
                _ => return Err(Violation::BadScale { at, holds: values.contents(operands[0]) }),
            },
            Action::Fold | Action::FinalFold => {
                if let Some(&done) = operands.iter().find(|&&operand| values.is_final(operand)) {
                    return Err(Violation::FoldsAfterFinal { at, holds: values.contents(done) });
                }
                let operands = match *operands {
                    // Every operator gives the same bits for two operands in either order.
                    [a, b] if self.contract.terms != Terms::Any => [a.min(b), a.max(b)].into(),
                    _ => operands.into(),
                };
                Expression::Fold { operands, is_final: action == Action::FinalFold }
            }
        };
        Ok(values.intern(expression))
    }

    fn check_outputs(&self, inputs: Inputs) -> Result<Report, Violation> {
        let reduces = self.contract.shape.collective.reduces();
        let mut report = Report { can_average: self.can_average, ..Report::FLAWLESS };
        // The values found right for each sum, which other ranks usually share.
        let mut proved = HashMap::<_, HashSet<Value>>::default();
        for (rank, memory) in (0..).zip(&self.memories) {
            for index in 0..memory.buffers.chunks(Buffer::Output) {
                let chunk = Chunk { buffer: Buffer::Output, index };
                let cell = memory.get(chunk);
                let Some(expected) = self.contract.expected(rank, index, inputs == Inputs::Scaled)
                else {
                    continue;
                };
                if cell.zip(proved.get(&expected)).is_some_and(|(it, all)| all.contains(&it.value))
                {
                    continue;
                }
                let value = self.check_output(rank, chunk, cell, &expected)?;
                let alike = proved.entry(expected).or_default();
                alike.insert(value);
                report.ranks_fold_alike &= alike.len() == 1;
                report.folds_in_rank_order &=
                    !reduces || self.values.is_one_fold_in_rank_order(value);
            }
        }
        Ok(report)
    }

    fn check_output(
        &self,
        rank: u32,
        chunk: Chunk,
        cell: Option<Cell>,
        expected: &Contents,
    ) -> Result<Value, Violation> {
        let holds = cell.map_or_else(Contents::default, |cell| self.values.contents(cell.value));
        let written_by = cell.and_then(|cell| cell.written_by);
        let Some(Cell { value, .. }) = cell.filter(|_| holds == *expected) else {
            let expected = expected.clone();
            return Err(Violation::WrongResult { rank, chunk, holds, expected, written_by });
        };
        // Nothing folds a final result again, so this is the only final fold, and its sum is whole.
        let needs_final =
            self.contract.shape.collective.reduces() && !self.contract.is_as_written();
        if needs_final && !self.values.is_final(value) {
            return Err(Violation::NoFinalFold { rank, chunk, written_by });
        }
        Ok(value)
    }
}
