//! The memory that the threads of a block share.

use std::ops::Range;

use crate::access::{Refusal, Request, Units};
use crate::races::{Kind, Race};
use crate::threads::Lanes;

/// Who last accessed a byte in one way.
#[derive(Clone, Copy, Default)]
struct Mark {
    phase: u64,
    thread: u32,
    line: u32,
}

const SEVERAL_THREADS: u32 = u32::MAX;

/// One block's shared memory. Only barriers order its accesses.
pub struct Shared {
    words: Vec<u64>,
    /// The last read and the last write of each byte.
    marks: Vec<[Mark; 2]>,
    /// One more than the barriers that have been passed.
    phase: u64,
}

impl Shared {
    /// So many words of 8 bytes.
    pub fn new(words: usize) -> Self {
        Self { words: vec![0; words], marks: vec![Default::default(); 8 * words], phase: 1 }
    }

    /// Readies it for a new block.
    pub fn scramble(&mut self) {
        self.words.fill(0xdead_beef_dead_beef);
        self.barrier();
    }

    /// Orders all accesses so far before all later ones.
    pub fn barrier(&mut self) {
        self.phase += 1;
    }

    /// As much of `request` as fits in `rest`, which is the bytes from its address to its bound.
    #[inline(always)]
    pub fn access(
        &mut self,
        request: &Request,
        rest: Range<usize>,
        line: u32,
    ) -> Result<Units, Refusal> {
        let storage = self.words.as_mut_ptr().cast::<u8>();
        let units = request.within(storage.wrapping_add(rest.start), rest.len())?;
        let unit = request.bytes as usize;
        let mut note =
            |start, threads| self.note(start..start + unit, threads, request.write, line);
        let outcome = match units.is_uniform {
            true => note(rest.start, units.lanes.clone()),
            false => (units.lanes.clone().zip(rest.step_by(unit)))
                .try_for_each(|(lane, start)| note(start, lane..lane + 1)),
        };
        outcome.map(|()| units).map_err(|race| request.raced(race))
    }

    /// Notes that all of `threads` access all of `bytes`.
    #[inline(always)]
    fn note(
        &mut self,
        bytes: Range<usize>,
        threads: Lanes,
        write: bool,
        line: u32,
    ) -> Result<(), Race> {
        let phase = self.phase;
        let thread = if threads.len() == 1 { threads.start as u32 } else { SEVERAL_THREADS };
        let is_other = |mark: &Mark| mark.phase == phase && mark.thread != thread;
        let race = |mark: &Mark, earlier| Race {
            thread: threads.clone().find(|&it| it as u32 != mark.thread).unwrap_or(threads.start),
            earlier,
            line: mark.line,
            is_within_block: true,
        };
        if write && threads.len() > 1 {
            return Err(race(&Mark { phase, thread: threads.start as u32, line }, Kind::Write));
        }
        for [read, written] in &mut self.marks[bytes] {
            if is_other(written) {
                return Err(race(written, Kind::Write));
            }
            match (write, is_other(read)) {
                (true, true) => return Err(race(read, Kind::Read)),
                (true, false) => *written = Mark { phase, thread, line },
                (false, true) => read.thread = SEVERAL_THREADS,
                (false, false) => *read = Mark { phase, thread, line },
            }
        }
        Ok(())
    }
}
