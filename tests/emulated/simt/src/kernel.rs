//! A parsed kernel, and the checks on a launch of it.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::execute::{Action, Block, Instruction, Pause, Program};
use crate::fault::Fault;
use crate::memory::{Bus, Memory, Traffic, Watch};
use crate::registers::{LANES, Layout, Registers};
use crate::spaces::{Shared, Variables};

/// In a block.
pub const MOST_THREADS: u32 = 1024;
/// In a grid.
pub const MOST_BLOCKS: u32 = i32::MAX as u32;

/// One entry of a module, which it may outlive. Clones are cheap.
#[derive(Clone)]
pub struct Kernel(Arc<Program>);

impl fmt::Debug for Kernel {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_tuple("Kernel").field(&self.0.name).finish()
    }
}

impl Kernel {
    pub(crate) fn new(
        name: &str,
        parameters: Variables,
        shared: Variables,
        layout: Layout,
        code: Vec<Instruction>,
        most_threads: Option<u32>,
    ) -> Self {
        let (name, spare_registers) = (name.to_owned(), Mutex::default());
        let may_wait = code.iter().any(|it| matches!(it.action, Action::Poll(_)));
        // Only the threads that run together can meet at a barrier, or share memory.
        let has_barrier = code.iter().any(|it| matches!(it.action, Action::Barrier(_)));
        let limit = if has_barrier || shared.words() > 0 { LANES as u32 } else { MOST_THREADS };
        let most_threads = most_threads.unwrap_or(limit).min(limit);
        Self(Arc::new(Program {
            name,
            parameter_sizes: parameters.sizes(),
            parameters,
            shared,
            layout,
            code,
            may_wait,
            most_threads,
            spare_registers,
        }))
    }

    /// The entry's name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The size in bytes of each parameter.
    pub fn parameter_sizes(&self) -> &[usize] {
        &self.0.parameter_sizes
    }

    /// Whether it has a strong load, and so may not end until something else has run.
    pub fn may_wait(&self) -> bool {
        self.0.may_wait
    }

    /// Runs `grid` blocks of `block` threads, in one dimension, with each parameter padded to whole
    /// words. The calling thread must round to nearest and keep subnormals.
    pub fn run(
        &self,
        grid: u32,
        block: u32,
        parameters: &[u64],
        memory: &impl Memory,
    ) -> Result<Traffic, Fault> {
        let mut bus = Bus::default();
        for group in self.groups(grid, block, parameters)? {
            let mut block = self.block((grid, block), group);
            self.0.resume(&mut block, parameters, memory, &mut bus, None)?;
            self.retire(block);
        }
        Ok(bus.traffic)
    }

    /// Checks a launch, and gives the block and the first thread of each group that runs together.
    pub(crate) fn groups(
        &self,
        grid: u32,
        block: u32,
        parameters: &[u64],
    ) -> Result<impl Iterator<Item = (u32, u32)> + use<>, Fault> {
        let (name, wanted, given) = (self.name(), self.0.parameters.words(), parameters.len());
        if wanted != given {
            return Err(Fault::Launch(format!("{name} takes {wanted} words, not {given}")));
        }
        if !(1..=MOST_BLOCKS).contains(&grid) || !(1..=self.0.most_threads).contains(&block) {
            return Err(Fault::Launch(format!("{name} cannot run {grid} blocks of {block}")));
        }
        Ok((0..grid).flat_map(move |index| (0..block).step_by(LANES).map(move |it| (index, it))))
    }

    pub(crate) fn block(&self, (grid, block): (u32, u32), (index, first): (u32, u32)) -> Block {
        let fresh = || (Registers::new(&self.0.layout), Shared::new(&self.0.shared));
        let (registers, mut shared) = self.spares().pop().unwrap_or_else(fresh);
        shared.scramble();
        let lanes = 0..LANES.min((block - first) as usize);
        // In the order of `SPECIAL`.
        let threads = registers.cells::<u32>(0, &lanes).iter().zip(first..);
        threads.for_each(|(cell, thread)| cell.set(thread));
        for (row, value) in [(1, block), (2, index), (3, grid)] {
            registers.fill(row, lanes.clone(), value);
        }
        Block::new(registers, shared, lanes)
    }

    /// Gives a block a turn, and says why that has ended unless the block has.
    pub(crate) fn resume(
        &self,
        block: &mut Block,
        parameters: &[u64],
        memory: &dyn Memory,
        bus: &mut Bus,
        watch: Watch<'_>,
    ) -> Result<Option<Pause>, Fault> {
        let Watch { races, actor, random, meter } = watch;
        self.0.resume(block, parameters, memory, bus, Some(Watch { races, actor, random, meter }))
    }

    pub(crate) fn retire(&self, block: Block) {
        self.spares().push((block.registers, block.shared));
    }

    fn spares(&self) -> MutexGuard<'_, Vec<(Registers, Shared)>> {
        self.0.spare_registers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
