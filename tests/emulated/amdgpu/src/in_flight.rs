//! The accesses for which a wave has yet to wait. Hardware does not hold up an instruction that uses
//! a load's register too early, so that is a fault here.

use std::collections::VecDeque;
use std::ops::Range;

/// Stands for a write-back of the cache, which must be complete before a strong store. No scalar
/// register has this number.
pub const WRITE_BACK: Range<u32> = 125..126;

/// Some registers, by their numbers as operands. Those of vector registers start at 256.
#[derive(Clone, Copy, Default)]
pub struct RegisterSet([u64; 8]);

impl RegisterSet {
    #[inline(always)]
    pub fn add(&mut self, registers: Range<u32>) {
        registers.for_each(|it| self.0[it as usize / 64 % 8] |= 1 << (it % 64));
    }

    #[inline(always)]
    fn overlaps(&self, other: &Self) -> bool {
        self.0.iter().zip(other.0).fold(0, |any, (ours, theirs)| any | ours & theirs) != 0
    }
}

/// What an access is counted by, and completes in order with.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Counter {
    /// `vmcnt`.
    Vector,
    /// `lgkmcnt`.
    Lds,
    /// `lgkmcnt` too, but these complete in any order.
    Scalar,
}

#[derive(Default)]
pub struct InFlight {
    /// For each counter, the registers that its accesses will fill, oldest first.
    queues: [VecDeque<Range<u32>>; 3],
    unfilled: Option<RegisterSet>,
}

impl InFlight {
    pub fn issue(&mut self, counter: Counter, results: Range<u32>) {
        if !results.is_empty() {
            self.unfilled.get_or_insert_default().add(results.clone());
        }
        self.queues[counter as usize].push_back(results);
    }

    #[inline(always)]
    pub fn holds_up(&self, needed: &RegisterSet) -> bool {
        self.unfilled.as_ref().is_some_and(|unfilled| unfilled.overlaps(needed))
    }

    /// `s_waitcnt`. Says whether a load from global memory was waited for.
    pub fn wait(&mut self, vmcnt: usize, lgkmcnt: usize) -> bool {
        let mut has_loaded = false;
        let [vector, lds, scalar] = &mut self.queues;
        while vector.len() > vmcnt {
            has_loaded |= vector.pop_front().is_some_and(|results| !results.is_empty());
        }
        while lds.len() > lgkmcnt {
            lds.pop_front();
        }
        if lgkmcnt == 0 {
            scalar.clear();
        }
        self.unfilled = None;
        for results in self.queues.iter().flatten().filter(|it| !it.is_empty()) {
            self.unfilled.get_or_insert_default().add(results.clone());
        }
        has_loaded
    }
}
