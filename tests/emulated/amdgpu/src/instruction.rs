//! A decoded instruction.

use std::ops::Range;

use emulated_simt::interpreter::Scope;

use crate::access::{Operation, ScalarLoad, Transfer};
use crate::in_flight::RegisterSet;
use crate::operand::Uniform;
use crate::vector::Vector;
use crate::wave::Wave;

/// Takes the sources and SCC, and gives the result and SCC.
pub type Rule = fn(u64, u64, bool) -> (u64, bool);

pub struct Scalar {
    pub rule: Rule,
    pub sources: [Uniform; 2],
    pub result: Uniform,
    /// Gets the second source, as `s_and_saveexec_b64` and its like do with EXEC.
    pub saved: Uniform,
}

impl Scalar {
    #[inline(always)]
    pub fn run(&self, wave: &mut Wave) {
        let (a, b) = (self.sources[0].read(wave), self.sources[1].read(wave));
        let (result, scc) = (self.rule)(a, b, wave.scc);
        self.saved.write(wave, b);
        self.result.write(wave, result);
        wave.scc = scc;
    }
}

/// What a branch tests for being other than zero.
#[derive(Clone, Copy)]
pub enum Condition {
    Always,
    Scc,
    Vcc,
    Exec,
}

pub enum Action {
    Nothing,
    Scalar(Scalar),
    Vector(Box<Vector>),
    /// With no lane, it is the first that is enabled.
    ReadLane {
        to: Uniform,
        row: usize,
        lane: Option<Uniform>,
    },
    WriteLane {
        from: Uniform,
        row: usize,
        lane: Uniform,
    },
    ScalarLoad(ScalarLoad),
    Transfer(Box<Transfer>),
    ReadClock(Range<u32>),
    WriteBack(Scope),
    Invalidate(Scope),
    Wait {
        vmcnt: usize,
        lgkmcnt: usize,
    },
    Branch {
        condition: Condition,
        wanted: bool,
        target: usize,
    },
    /// To the address in these registers.
    Jump(Uniform),
    Barrier,
    Sleep,
    End,
}

impl Action {
    /// Whether a kernel can wait for another by it.
    pub fn polls(&self) -> bool {
        matches!(self, Self::Transfer(it) if it.scope.is_some() && it.operation != Operation::Store)
    }
}

pub struct Instruction {
    pub address: u32,
    pub needs: RegisterSet,
    pub action: Action,
}
