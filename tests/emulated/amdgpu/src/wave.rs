//! The registers of one wave.

use std::ops::Range;

use crate::in_flight::InFlight;

/// The threads in a wave.
pub const WAVE: usize = 64;
/// The first of the two scalar registers for comparisons and carries.
pub const VCC: u32 = 106;
/// The same for the mask of the threads that run.
pub const EXEC: u32 = 126;
/// The number of the first vector register, as an operand.
pub const VGPR: u32 = 256;

/// Not zero, so that reading a register before writing it shows.
const JUNK: u32 = 0xdead_beef;

/// One vector register.
#[derive(Clone, Copy)]
#[repr(align(64))]
pub struct Row(pub [u32; WAVE]);

impl Row {
    pub const JUNK: Self = Self([JUNK; WAVE]);

    /// Sets all bits of the lanes in `mask`, and clears the others.
    #[inline(always)]
    pub fn spread(&mut self, mask: u64) {
        for (half, mask) in self.0.chunks_exact_mut(32).zip([mask as u32, (mask >> 32) as u32]) {
            for (lane, cell) in half.iter_mut().enumerate() {
                *cell = if mask & 1 << lane != 0 { u32::MAX } else { 0 };
            }
        }
    }

    /// The reverse.
    #[inline(always)]
    pub fn gather(&self) -> u64 {
        let mut halves = [0; 2];
        for (half, mask) in self.0.chunks_exact(32).zip(&mut halves) {
            for (lane, cell) in half.iter().enumerate() {
                *mask |= cell & 1 << lane;
            }
        }
        u64::from(halves[1]) << 32 | u64::from(halves[0])
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    Running,
    Asleep,
    AtBarrier,
    Ended,
}

pub struct Wave {
    pub vgprs: Vec<Row>,
    pub sgprs: [u32; 128],
    pub scc: bool,
    /// The index of its next instruction.
    pub position: usize,
    /// Its first thread's index in the block.
    pub first: usize,
    pub state: State,
    pub in_flight: InFlight,
}

impl Wave {
    /// `vgprs` may hold anything.
    pub fn new(mut vgprs: Vec<Row>, threads: Range<usize>) -> Self {
        vgprs[0].0 = std::array::from_fn(|lane| (threads.start + lane) as u32);
        let mut wave = Self {
            vgprs,
            sgprs: [JUNK; 128],
            scc: true,
            position: 0,
            first: threads.start,
            state: State::Running,
            in_flight: InFlight::default(),
        };
        wave.set_pair(EXEC, u64::MAX >> (WAVE - threads.len()));
        wave
    }

    #[inline(always)]
    pub fn pair(&self, first: u32) -> u64 {
        let first = first as usize & 126;
        u64::from(self.sgprs[first + 1]) << 32 | u64::from(self.sgprs[first])
    }

    #[inline(always)]
    pub fn set_pair(&mut self, first: u32, value: u64) {
        let first = first as usize & 126;
        (self.sgprs[first], self.sgprs[first + 1]) = (value as u32, (value >> 32) as u32);
    }

    #[inline(always)]
    pub fn exec(&self) -> u64 {
        self.pair(EXEC)
    }

    /// The runs of neighbouring lanes that are enabled.
    #[inline(always)]
    pub fn enabled(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let mut mask = self.exec();
        std::iter::from_fn(move || {
            let start = Some(mask.trailing_zeros()).filter(|_| mask != 0)?;
            let end = start + (mask >> start).trailing_ones();
            mask &= u64::MAX.unbounded_shl(end);
            Some(start as usize..end as usize)
        })
    }

    /// The block's numbers for these lanes.
    pub fn threads(&self, lanes: Range<usize>) -> Range<usize> {
        self.first + lanes.start..self.first + lanes.end
    }
}
