//! The state spaces beside global memory: a launch's parameters and a block's shared memory.
//!
//! Each variable has addresses of its own, far from the next one's, so that an overrun shows.

use std::ops::Range;

const VARIABLE_BITS: u32 = 20;
const WINDOW_BITS: u32 = 32;

/// What an address is relative to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Space {
    Generic,
    Global,
    Shared,
    Parameter,
}

impl Space {
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "global" => Some(Self::Global),
            "shared" => Some(Self::Shared),
            "param" => Some(Self::Parameter),
            _ => None,
        }
    }

    /// The generic address of its address 0.
    pub fn window(self) -> u64 {
        match self {
            Self::Generic | Self::Global => 0,
            Self::Shared => 0xfffe_0000 << WINDOW_BITS,
            Self::Parameter => 0xffff_0000 << WINDOW_BITS,
        }
    }

    /// The space that a generic address lies in.
    pub fn of(address: u64) -> Self {
        let is_within = |space: &Self| (address ^ space.window()) >> WINDOW_BITS == 0;
        [Self::Shared, Self::Parameter].into_iter().find(is_within).unwrap_or(Self::Global)
    }
}

/// The variables of one space, as ranges of its storage. Each starts on a word.
#[derive(Clone, Default)]
pub struct Variables {
    ranges: Vec<Range<usize>>,
    /// What they would take on a device, with its padding.
    packed_bytes: usize,
}

impl Variables {
    /// Gives the new variable's address in its space, if all fit in `most_bytes`.
    pub fn add(&mut self, bytes: usize, alignment: usize, most_bytes: usize) -> Option<u64> {
        let end = self.packed_bytes.checked_next_multiple_of(alignment)?.checked_add(bytes);
        self.packed_bytes = end.filter(|&end| end <= most_bytes)?;
        let start = 8 * self.words();
        self.ranges.push(start..start + bytes);
        Some((self.ranges.len() as u64) << VARIABLE_BITS)
    }

    pub fn sizes(&self) -> Vec<usize> {
        self.ranges.iter().map(Range::len).collect()
    }

    pub fn words(&self) -> usize {
        self.ranges.last().map_or(0, |last| last.end.div_ceil(8))
    }

    /// The storage from this generic address to the end of its variable.
    #[inline(always)]
    pub fn rest(&self, address: u64) -> Option<Range<usize>> {
        let address = address as u32 as usize;
        let variable = self.ranges.get((address >> VARIABLE_BITS).checked_sub(1)?)?;
        Some(variable.start + address % (1 << VARIABLE_BITS)..variable.end)
    }
}
