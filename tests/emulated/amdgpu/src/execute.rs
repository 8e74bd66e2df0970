//! Runs one block of a kernel. Each wave runs by itself until it sleeps, ends or comes to a barrier.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use emulated_simt::Fault;
use emulated_simt::interpreter::{self, Group, Pause, Port, Refusal, Shared, vectorised};

use crate::access::{KERNARG_ADDRESS, Memories};
use crate::descriptor::{Arguments, Descriptor};
use crate::in_flight::{Counter, WRITE_BACK};
use crate::instruction::{Action, Condition, Instruction};
use crate::vector::Temporaries;
use crate::wave::{Row, State, VCC, WAVE, Wave};

/// One strong load in so many ends the block's turn.
const POLLS_IN_A_TURN: u8 = 12;

/// What a block leaves to a later one.
pub struct Storage {
    vgprs: Vec<Vec<Row>>,
    lds: Shared,
    temporaries: Box<Temporaries>,
}

pub struct Program {
    pub name: String,
    pub descriptor: Descriptor,
    pub arguments: Arguments,
    pub code: Vec<Instruction>,
    pub spares: Mutex<Vec<Storage>>,
}

impl Program {
    fn spares(&self) -> MutexGuard<'_, Vec<Storage>> {
        self.spares.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs a wave while it can run, and says whether it has ended the block's turn instead.
    #[inline(always)]
    fn advance(
        &self,
        wave: &mut Wave,
        memories: &mut Memories,
        temporaries: &mut Temporaries,
    ) -> Result<bool, Stop> {
        while wave.state == State::Running {
            let Instruction { address, needs, action } =
                self.code.get(wave.position).ok_or(Stop::Overrun)?;
            wave.position += 1;
            if wave.in_flight.holds_up(needs) {
                return Err(Stop::Unawaited);
            }
            match action {
                Action::Nothing => {}
                Action::Scalar(scalar) => scalar.run(wave),
                Action::Vector(vector) => vector.run(wave, temporaries),
                &Action::ReadLane { to, row, lane } => {
                    let lane = lane.map_or(wave.exec().trailing_zeros().into(), |it| it.read(wave));
                    to.write(wave, wave.vgprs[row].0[lane as usize % WAVE].into());
                }
                &Action::WriteLane { from, row, lane } => {
                    let lane = lane.read(wave) as usize % WAVE;
                    wave.vgprs[row].0[lane] = from.read(wave) as u32;
                }
                Action::ScalarLoad(load) => {
                    memories.port.line = *address;
                    load.run(wave, memories).map_err(Stop::Refused)?;
                }
                Action::Transfer(transfer) => {
                    memories.port.line = *address;
                    transfer.run(wave, memories).map_err(Stop::Refused)?;
                    if action.polls() && memories.port.yields(POLLS_IN_A_TURN) {
                        return Ok(true);
                    }
                }
                Action::ReadClock(results) => {
                    wave.set_pair(results.start, memories.port.clock());
                    wave.in_flight.issue(Counter::Scalar, results.clone());
                }
                // These act for the whole wave, but the memory model promises that only to its enabled lanes.
                &Action::WriteBack(scope) => {
                    wave.enabled()
                        .for_each(|it| memories.port.fence(wave.threads(it), scope, true));
                    wave.in_flight.issue(Counter::Vector, WRITE_BACK);
                }
                &Action::Invalidate(scope) => {
                    wave.enabled()
                        .for_each(|it| memories.port.fence(wave.threads(it), scope, false));
                }
                &Action::Wait { vmcnt, lgkmcnt } => {
                    if wave.in_flight.wait(vmcnt, lgkmcnt) {
                        memories.port.await_loads(wave.threads(0..WAVE));
                    }
                }
                &Action::Branch { condition, wanted, target } => {
                    let holds = match condition {
                        Condition::Always => true,
                        Condition::Scc => wave.scc,
                        Condition::Vcc => wave.pair(VCC) != 0,
                        Condition::Exec => wave.exec() != 0,
                    };
                    wave.position = if holds == wanted { target } else { wave.position };
                }
                Action::Jump(to) => {
                    let found =
                        self.code.binary_search_by_key(&to.read(wave), |it| it.address.into());
                    wave.position = found.map_err(|_| Stop::Overrun)?;
                }
                Action::Barrier => wave.state = State::AtBarrier,
                Action::Sleep => wave.state = State::Asleep,
                Action::End => wave.state = State::Ended,
            }
        }
        Ok(false)
    }

    /// Names the instruction that a wave has last begun.
    fn describe(&self, wave: &Wave, group: &Group, thread: usize) -> String {
        let address = self.code.get(wave.position.wrapping_sub(1)).map_or(0, |it| it.address);
        format!("{}, address {address:#x}, block {}, thread {thread}", self.name, group.block)
    }

    #[cold]
    fn fault(&self, stop: Stop, wave: &Wave, group: &Group) -> Fault {
        let place = |thread| self.describe(wave, group, thread);
        match stop {
            Stop::Refused(refusal) => {
                let place = place(refusal.lane);
                refusal.fault(&place, |address| format!("at address {address:#x}"))
            }
            Stop::Unawaited => Fault::Unawaited(place(wave.first)),
            Stop::Overrun => {
                Fault::OutOfBounds(format!("{}: the next instruction", place(wave.first)))
            }
            Stop::OtherBarrier => Fault::Divergent(format!("{}: a barrier", place(wave.first))),
        }
    }
}

/// Why a wave cannot go on.
enum Stop {
    Refused(Refusal),
    Unawaited,
    Overrun,
    OtherBarrier,
}

impl interpreter::Program for Program {
    fn block(self: Arc<Self>, group: Group) -> Box<dyn interpreter::Block> {
        let &Descriptor { lds_bytes, vgprs, has_arguments, block_register, .. } = &self.descriptor;
        let mut storage = self.spares().pop().unwrap_or_else(|| Storage {
            vgprs: Vec::new(),
            lds: Shared::new(lds_bytes.div_ceil(8)),
            temporaries: Box::default(),
        });
        storage.lds.scramble();
        let wave = |first: usize| {
            let rows = storage.vgprs.pop().unwrap_or_else(|| vec![Row::JUNK; vgprs]);
            let mut wave = Wave::new(rows, first..group.lanes().min(first + WAVE));
            if has_arguments {
                wave.set_pair(0, KERNARG_ADDRESS);
            }
            block_register.into_iter().for_each(|register| wave.sgprs[register] = group.block);
            wave
        };
        let waves = (0..group.lanes()).step_by(WAVE).map(wave).collect();
        Box::new(Block { program: self, group, storage, waves, next: 0, arguments: None })
    }
}

struct Block {
    program: Arc<Program>,
    group: Group,
    storage: Storage,
    waves: Vec<Wave>,
    /// The wave to try first, so that one that spins does not starve the others.
    next: usize,
    arguments: Option<Vec<u8>>,
}

impl interpreter::Block for Block {
    fn resume(&mut self, parameters: &[u64], mut port: Port<'_>) -> Result<Option<Pause>, Fault> {
        let Self {
            program,
            group,
            storage: Storage { lds, temporaries, .. },
            waves,
            next,
            arguments,
        } = self;
        let arguments =
            arguments.get_or_insert_with(|| program.arguments.segment(parameters, group));
        let lds_bytes = program.descriptor.lds_bytes;
        let memories = &mut Memories { lds, lds_bytes, arguments, port: &mut port };
        loop {
            for _ in 0..waves.len() {
                let nth = std::mem::replace(next, (*next + 1) % waves.len());
                let wave = &mut waves[nth];
                let yields = vectorised(
                    #[inline(always)]
                    || program.advance(wave, memories, temporaries),
                );
                if yields.map_err(|stop| program.fault(stop, wave, group))? {
                    return Ok(Some(Pause::Yield));
                }
            }
            let is_any = |state| waves.iter().any(|wave| wave.state == state);
            let woken = if is_any(State::Asleep) { State::Asleep } else { State::AtBarrier };
            let mut held = waves.iter().filter(|wave| wave.state == woken);
            let Some(first) = held.next() else { return Ok(None) };
            if woken == State::AtBarrier {
                if let Some(odd) = held.find(|wave| wave.position != first.position) {
                    return Err(program.fault(Stop::OtherBarrier, odd, group));
                }
                memories.port.barrier();
                memories.lds.barrier();
            }
            waves
                .iter_mut()
                .filter(|it| it.state == woken)
                .for_each(|it| it.state = State::Running);
            if woken == State::Asleep && memories.port.is_scheduled() {
                return Ok(Some(Pause::Sleep));
            }
        }
    }

    fn retire(self: Box<Self>) {
        let Self { program, mut storage, waves, .. } = *self;
        storage.vgprs.extend(waves.into_iter().map(|wave| wave.vgprs));
        program.spares().push(storage);
    }
}
