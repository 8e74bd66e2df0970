//! From a Program and a call's sizes to ops. Every executor and the simulator work on these ops.
//! Those that run ahead [`unroll`] them all, and the others name one at a time.

use crate::{Buffer, Geometry, Move, Operand, Program, StepId};

/// One move of a Program in one pass.
#[derive(Clone, Copy, Debug)]
pub struct Op<'a> {
    /// The Program.
    pub program: &'a Program,
    /// The call's sizes.
    pub geometry: &'a Geometry,
    /// The move's lane.
    pub lane: usize,
    /// Its place in that.
    pub index: usize,
    /// Which slice of its chunks it moves.
    pub pass: usize,
}

/// An op's work on one of its chunks. A message packs its pieces end to end, while in a buffer they
/// lie apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    /// Its length in each operand, unless that is [quantized](Move::bytes_in_message).
    pub bytes: usize,
    chunk: u32,
    packed: usize,
}

/// Where an operand of a piece lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// At this offset in a buffer.
    Buffer(Buffer, usize),
    /// At this offset in the op's message on one of [`Program::links`].
    Message(u32, usize),
}

/// A call's ops, in an order in which they could run one at a time. Skipped ones are among them.
pub fn unroll<'a>(program: &'a Program, geometry: &'a Geometry) -> impl Iterator<Item = Op<'a>> {
    let order = runnable_order(program);
    (0..geometry.passes() * order.len()).map(move |nth| {
        let (lane, index) = order[nth % order.len()];
        Op { program, geometry, lane, index, pass: nth / order.len() }
    })
}

/// Takes the lanes in turn, each as far as it can go without the others.
fn runnable_order(program: &Program) -> Vec<(usize, usize)> {
    let (mut order, mut done) = (Vec::new(), vec![0; program.lanes.len()]);
    while order.len() < program.moves.len() {
        for lane in 0..done.len() {
            for instruction in &program.lane(lane)[done[lane]..] {
                let has_run = |step: &StepId| (step.index as usize) < done[step.lane as usize];
                if !program.after(instruction).iter().all(has_run) {
                    break;
                }
                order.push((lane, done[lane]));
                done[lane] += 1;
            }
        }
    }
    order
}

impl<'a> Op<'a> {
    /// Its move.
    #[inline]
    pub fn instruction(self) -> &'a Move {
        &self.program.lane(self.lane)[self.index]
    }

    /// How many ops of its lane come before it.
    #[inline]
    pub fn position(self) -> usize {
        self.pass * self.program.lanes[self.lane].len() + self.index
    }

    /// What it waits for besides its own lane: lanes, each with how many of its ops must have ended.
    /// That holds for a skipped op too.
    #[inline]
    pub fn after(self) -> impl Iterator<Item = (usize, usize)> + 'a {
        let Self { program, pass, .. } = self;
        let position = move |lane, index| (lane, Self { lane, index, ..self }.position());
        let starts_pass = program.lockstep && pass > 0 && self.index == 0;
        let last_pass = (0..if starts_pass { program.lanes.len() } else { 0 })
            .map(move |lane| position(lane, 0));
        let steps = program.after(self.instruction()).iter();
        steps.map(move |it| position(it.lane as usize, it.index as usize + 1)).chain(last_pass)
    }

    /// Whether its chunks have all ended. In the first pass it is an empty message instead.
    #[inline]
    pub fn is_skipped(self) -> bool {
        self.pass > 0 && self.pieces().next().is_none()
    }

    /// The length of each of its messages.
    #[inline]
    pub fn message_bytes(self) -> usize {
        self.geometry.message_bytes(self.instruction(), self.pass)
    }

    /// Those that are not empty.
    #[inline]
    pub fn pieces(self) -> impl Iterator<Item = Piece> + 'a {
        let (instruction, mut end) = (self.instruction(), 0);
        (0..instruction.chunks).filter_map(move |chunk| {
            let bytes = self.geometry.slice_bytes(instruction, chunk, self.pass);
            let packed = end;
            end += instruction.bytes_in_message(bytes);
            (bytes > 0).then_some(Piece { bytes, chunk, packed })
        })
    }

    /// Where one of its sources or destinations has a piece.
    #[inline]
    pub fn place(self, operand: Operand, piece: Piece) -> Place {
        match operand {
            Operand::Chunk(first) => {
                Place::Buffer(first.buffer, self.geometry.offset(first, piece.chunk, self.pass))
            }
            Operand::Link(link) => Place::Message(link, piece.packed),
        }
    }

    /// The positions in [`Program::links`] on which it receives, and those on which it sends.
    pub fn links(self) -> [impl Iterator<Item = usize> + 'a; 2] {
        let (program, instruction) = (self.program, self.instruction());
        [program.sources(instruction), program.destinations(instruction)].map(crate::program::links)
    }
}
