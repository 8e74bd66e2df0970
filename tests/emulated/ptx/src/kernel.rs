//! A parsed kernel, and its blocks as the scheduler sees them.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use emulated_simt::interpreter::{self, Group, LANES, Pause, Port, Shared, Signature};
use emulated_simt::{Fault, Kernel, MOST_THREADS};

use crate::execute::{Action, Block, Instruction, Program};
use crate::registers::{Layout, Registers};
use crate::spaces::Variables;

pub fn kernel(
    name: &str,
    parameters: Variables,
    shared: Variables,
    layout: Layout,
    code: Vec<Instruction>,
    most_threads: Option<u32>,
) -> Kernel {
    // Only the threads that run together can meet at a barrier, or share memory.
    let has_barrier = code.iter().any(|it| matches!(it.action, Action::Barrier(_)));
    let limit = if has_barrier || shared.words() > 0 { LANES as u32 } else { MOST_THREADS };
    let signature = Signature {
        name: name.to_owned(),
        parameter_sizes: parameters.sizes(),
        may_wait: code.iter().any(|it| matches!(it.action, Action::Poll(_))),
        most_threads: most_threads.unwrap_or(limit).min(limit),
        warp: 32,
    };
    let (name, spare_registers) = (name.to_owned(), Mutex::default());
    Kernel::new(signature, Program { name, parameters, shared, layout, code, spare_registers })
}

impl Program {
    fn spares(&self) -> MutexGuard<'_, Vec<(Registers, Shared)>> {
        self.spare_registers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl interpreter::Program for Program {
    fn block(self: Arc<Self>, group: Group) -> Box<dyn interpreter::Block> {
        let fresh = || (Registers::new(&self.layout), Shared::new(self.shared.words()));
        let (registers, mut shared) = self.spares().pop().unwrap_or_else(fresh);
        shared.scramble();
        let lanes = 0..group.lanes();
        // In the order of `SPECIAL`.
        let threads = registers.cells::<u32>(0, &lanes).iter().zip(group.first..);
        threads.for_each(|(cell, thread)| cell.set(thread));
        for (row, value) in [(1, group.threads), (2, group.block), (3, group.blocks)] {
            registers.fill(row, lanes.clone(), value);
        }
        Box::new(Started(self, Block::new(registers, shared, lanes)))
    }
}

struct Started(Arc<Program>, Block);

impl interpreter::Block for Started {
    fn resume(&mut self, parameters: &[u64], mut port: Port<'_>) -> Result<Option<Pause>, Fault> {
        self.0.resume(&mut self.1, parameters, &mut port)
    }

    fn retire(self: Box<Self>) {
        let Self(program, block) = *self;
        program.spares().push((block.registers, block.shared));
    }
}
