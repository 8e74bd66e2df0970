//! Runs one block of a kernel.
//!
//! Neighbouring threads at the same instruction form a strand. A branch may split one. The strand
//! that is furthest behind runs first, so those that parted meet again, and merge. A barrier
//! holds strands back until no other can run.

use std::sync::Mutex;

use emulated_simt::Fault;
use emulated_simt::interpreter::{LANES, Lanes, Pause, Port, Refusal, Shared, Usage, vectorised};

use crate::registers::{Layout, Registers};
use crate::spaces::Variables;

pub struct Frame<'a, 'p> {
    pub registers: &'a Registers,
    pub parameters: &'a [u64],
    pub shared: &'a mut Shared,
    pub program: &'a Program,
    pub port: &'a mut Port<'p>,
    held: &'a mut Vec<Strand>,
    pause: Option<Pause>,
}

/// Threads that run together, between their turns.
pub struct Block {
    pub registers: Registers,
    pub shared: Shared,
    strands: Vec<Strand>,
    /// The threads at a barrier, as they will go on.
    held: Vec<Strand>,
}

impl Block {
    pub fn new(registers: Registers, shared: Shared, lanes: Lanes) -> Self {
        Self { registers, shared, strands: vec![Strand { position: 0, lanes }], held: Vec::new() }
    }
}

type Effect = dyn Fn(&mut Frame, Lanes) -> Result<(), Refusal> + Send + Sync;

/// The rows for the outcome and for each thread's say.
#[derive(Clone, Copy)]
pub struct Vote {
    pub result: usize,
    pub say: usize,
    /// Or else one is enough.
    pub needs_all: bool,
}

pub enum Action {
    Step(Box<Effect>),
    /// A step by which a kernel can wait for another.
    Poll(Box<Effect>),
    Barrier(Option<Vote>),
    Sleep,
    Branch {
        target: usize,
        is_uniform: bool,
    },
    Return,
    Trap,
}

impl Action {
    pub fn step(
        step: impl Fn(&mut Frame, Lanes) -> Result<(), Refusal> + Send + Sync + 'static,
    ) -> Self {
        Self::Step(Box::new(step))
    }
}

pub struct Instruction {
    pub line: u32,
    /// A predicate's row, and the value with which the instruction acts.
    pub guard: Option<(usize, bool)>,
    pub action: Action,
    pub usage: Usage,
}

struct Strand {
    position: usize,
    lanes: Lanes,
}

pub struct Program {
    pub name: String,
    pub parameters: Variables,
    pub shared: Variables,
    pub layout: Layout,
    pub code: Vec<Instruction>,
    /// Left by earlier blocks.
    pub spare_registers: Mutex<Vec<(Registers, Shared)>>,
}

impl Program {
    /// Gives a block a turn, and says why that has ended unless the block has.
    pub fn resume<'a>(
        &'a self,
        Block { registers, shared, strands, held }: &'a mut Block,
        parameters: &'a [u64],
        port: &'a mut Port<'_>,
    ) -> Result<Option<Pause>, Fault> {
        let frame =
            &mut Frame { registers, parameters, shared, program: self, port, held, pause: None };
        while frame.pause.is_none()
            && let Some(strand) = take_hindmost(strands)
        {
            self.advance(strand, strands, frame)?;
            if strands.is_empty() {
                self.release(strands, frame)?;
            }
        }
        Ok(frame.pause)
    }

    /// Lets the threads at a barrier go on.
    fn release(&self, strands: &mut Vec<Strand>, frame: &mut Frame) -> Result<(), Fault> {
        if let Some(odd) = frame.held.iter().find(|it| it.position != frame.held[0].position) {
            let place =
                self.describe(&self.code[odd.position - 1], odd.lanes.start, frame.registers);
            return Err(Fault::Divergent(format!("{place}: a barrier")));
        }
        if let Some(Strand { position, .. }) = frame.held.first()
            && let Action::Barrier(Some(Vote { result, say, needs_all })) =
                self.code[position - 1].action
        {
            let votes = |strand: &Strand| frame.registers.cells::<bool>(say, &strand.lanes);
            let agreed = frame.held.iter().flat_map(votes).any(|it| (it.get() != 0) != needs_all)
                != needs_all;
            frame.held.iter().for_each(|it| frame.registers.fill(result, it.lanes.clone(), agreed));
        }
        frame.port.barrier();
        frame.shared.barrier();
        strands.append(frame.held);
        Ok(())
    }

    /// Runs a strand until it ends, splits, or is no longer behind the others.
    fn advance(
        &self,
        Strand { mut position, lanes }: Strand,
        others: &mut Vec<Strand>,
        frame: &mut Frame,
    ) -> Result<(), Fault> {
        let next_other = others.last().map_or(usize::MAX, |other| other.position);
        while let Some(instruction) = self.code.get(position) {
            let (acts, agreeing) = vote(instruction, frame.registers, &lanes);
            if agreeing < lanes.len() {
                return self.split(Strand { position, lanes }, others, frame);
            }
            position = self.perform(position, acts, &lanes, frame)?;
            if position >= next_other || frame.pause.is_some() {
                others.push(Strand { position, lanes });
                break;
            }
        }
        Ok(())
    }

    /// Runs one instruction, on whose guard the threads disagree.
    fn split(
        &self,
        Strand { position, mut lanes }: Strand,
        others: &mut Vec<Strand>,
        frame: &mut Frame,
    ) -> Result<(), Fault> {
        let instruction = &self.code[position];
        if let Action::Branch { is_uniform: true, .. } = instruction.action {
            let place = self.describe(instruction, lanes.start, frame.registers);
            return Err(Fault::Divergent(format!("{place}: a uniform branch")));
        }
        while !lanes.is_empty() {
            let (acts, agreeing) = vote(instruction, frame.registers, &lanes);
            let part = lanes.start..lanes.start + agreeing;
            lanes.start = part.end;
            let position = self.perform(position, acts, &part, frame)?;
            others.push(Strand { position, lanes: part });
        }
        Ok(())
    }

    /// Returns the position that follows, which is past the end for threads that are done or held.
    #[inline(always)]
    fn perform(
        &self,
        position: usize,
        acts: bool,
        lanes: &Lanes,
        frame: &mut Frame,
    ) -> Result<usize, Fault> {
        let instruction = &self.code[position];
        match &instruction.action {
            _ if !acts => Ok(position + 1),
            Action::Return => Ok(self.code.len()),
            Action::Trap => {
                Err(Fault::Trap(self.describe(instruction, lanes.start, frame.registers)))
            }
            Action::Branch { target, .. } => Ok(*target),
            Action::Sleep => {
                frame.pause = frame.port.is_scheduled().then_some(Pause::Sleep);
                Ok(position + 1)
            }
            Action::Barrier(_) => {
                frame.held.push(Strand { position: position + 1, lanes: lanes.clone() });
                Ok(self.code.len())
            }
            Action::Step(step) | Action::Poll(step) => {
                frame.port.line = instruction.line;
                frame.port.prepare(&instruction.usage, lanes);
                if let Action::Poll(_) = instruction.action {
                    frame.pause = frame.port.yields(4).then_some(Pause::Yield);
                }
                match step(frame, lanes.clone()) {
                    Ok(()) => Ok(position + 1),
                    Err(refusal) => Err(self.fault(instruction, refusal, frame.registers)),
                }
            }
        }
    }

    #[cold]
    fn fault(&self, instruction: &Instruction, refusal: Refusal, registers: &Registers) -> Fault {
        let place = self.describe(instruction, refusal.lane, registers);
        refusal.fault(&place, |line| format!("on line {line}"))
    }

    fn describe(&self, instruction: &Instruction, lane: usize, registers: &Registers) -> String {
        let [thread, block] =
            [0, 2].map(|row| registers.cells::<u32>(row, &(0..LANES))[lane].get());
        format!("{}, line {}, block {block}, thread {thread}", self.name, instruction.line)
    }
}

/// Whether the first thread's guard lets it act, and how many from the first on agree.
#[inline(always)]
fn vote(instruction: &Instruction, registers: &Registers, lanes: &Lanes) -> (bool, usize) {
    let Some((row, wanted)) = instruction.guard else { return (true, lanes.len()) };
    let cells = registers.cells::<bool>(row, lanes);
    let first = cells[0].get();
    let agreeing = match vectorised(|| cells.iter().fold(0, |any, it| any | (it.get() ^ first))) {
        0 => cells.len(),
        _ => cells.iter().take_while(|cell| cell.get() == first).count(),
    };
    ((first != 0) == wanted, agreeing)
}

/// Takes the strand that is furthest behind, merged with its neighbours there, and leaves the next
/// such one last.
fn take_hindmost(strands: &mut Vec<Strand>) -> Option<Strand> {
    strands.sort_by_key(|strand| std::cmp::Reverse((strand.position, strand.lanes.start)));
    let mut taken = strands.pop()?;
    while let Some(next) =
        strands.pop_if(|it| (it.position, it.lanes.start) == (taken.position, taken.lanes.end))
    {
        taken.lanes.end = next.lanes.end;
    }
    Some(taken)
}
