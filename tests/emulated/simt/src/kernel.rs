//! A kernel in any instruction set, and the checks on a launch of it.

use std::fmt;
use std::sync::Arc;

use crate::access::{Port, Watch};
use crate::fault::Fault;
use crate::memory::{Bus, Memory, Traffic};
use crate::threads::LANES;

/// In a block.
pub const MOST_THREADS: u32 = 1024;
/// In a grid.
pub const MOST_BLOCKS: u32 = i32::MAX as u32;

/// What is known of a kernel without running it.
pub struct Signature {
    /// The entry's name.
    pub name: String,
    /// The size in bytes of each parameter.
    pub parameter_sizes: Vec<usize>,
    /// Whether it has a strong load.
    pub may_wait: bool,
    /// In a block.
    pub most_threads: u32,
    /// How many threads make a warp or a wave.
    pub warp: usize,
}

/// The threads of a block that run together, which are all of them unless it has over [`LANES`].
#[derive(Clone, Copy)]
pub struct Group {
    /// The number of blocks in the grid.
    pub blocks: u32,
    /// The number of threads in a block.
    pub threads: u32,
    /// Its block's index.
    pub block: u32,
    /// Its first thread's index in that.
    pub first: u32,
}

impl Group {
    /// How many threads it has.
    pub fn lanes(&self) -> usize {
        LANES.min((self.threads - self.first) as usize)
    }
}

/// A kernel's decoded instructions.
pub trait Program: Send + Sync {
    /// Readies a group to run them from the first.
    fn block(self: Arc<Self>, group: Group) -> Box<dyn Block>;
}

/// A group's state between its turns.
pub trait Block: Send {
    /// Gives it a turn, and says why that has ended unless the block has.
    fn resume(&mut self, parameters: &[u64], port: Port<'_>) -> Result<Option<Pause>, Fault>;

    /// Leaves its registers to a later block, since making them costs more than a small launch.
    fn retire(self: Box<Self>);
}

/// Why a block's turn has ended before it has.
#[derive(Clone, Copy)]
pub enum Pause {
    /// It may go on at once.
    Yield,
    /// It waits for something.
    Sleep,
}

/// One entry of a module, which it may outlive. Clones are cheap.
#[derive(Clone)]
pub struct Kernel {
    signature: Arc<Signature>,
    program: Arc<dyn Program>,
}

impl fmt::Debug for Kernel {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_tuple("Kernel").field(&self.name()).finish()
    }
}

impl Kernel {
    /// For an interpreter.
    pub fn new(signature: Signature, program: impl Program + 'static) -> Self {
        Self { signature: Arc::new(signature), program: Arc::new(program) }
    }

    /// The entry's name.
    pub fn name(&self) -> &str {
        &self.signature.name
    }

    /// The size in bytes of each parameter.
    pub fn parameter_sizes(&self) -> &[usize] {
        &self.signature.parameter_sizes
    }

    /// Whether it has a strong load, and so may not end until something else has run.
    pub fn may_wait(&self) -> bool {
        self.signature.may_wait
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
            let mut block = self.block(group);
            block.resume(parameters, self.port(memory, &mut bus, None))?;
            block.retire();
        }
        Ok(bus.traffic)
    }

    /// Checks a launch, and gives its groups.
    pub(crate) fn groups(
        &self,
        blocks: u32,
        threads: u32,
        parameters: &[u64],
    ) -> Result<impl Iterator<Item = Group> + use<>, Fault> {
        let wanted: usize = self.parameter_sizes().iter().map(|size| size.div_ceil(8)).sum();
        let (name, given) = (self.name(), parameters.len());
        if wanted != given {
            return Err(Fault::Launch(format!("{name} takes {wanted} words, not {given}")));
        }
        if !(1..=MOST_BLOCKS).contains(&blocks)
            || !(1..=self.signature.most_threads).contains(&threads)
        {
            return Err(Fault::Launch(format!("{name} cannot run {blocks} blocks of {threads}")));
        }
        Ok((0..blocks).flat_map(move |block| {
            (0..threads).step_by(LANES).map(move |first| Group { blocks, threads, block, first })
        }))
    }

    pub(crate) fn block(&self, group: Group) -> Box<dyn Block> {
        self.program.clone().block(group)
    }

    pub(crate) fn port<'a>(
        &self,
        memory: &'a dyn Memory,
        bus: &'a mut Bus,
        watch: Option<Watch<'a>>,
    ) -> Port<'a> {
        Port { memory, bus, watch, warp: self.signature.warp, line: 0 }
    }
}
