//! Whether a call leaves its messages in ordinary memory, for the kernel to copy to their readers.
//!
//! That saves a copy, but costs system calls, and is slow for bytes that have just been written. Which
//! way wins depends on the processor and on the program, so each kind of call tries both now and then.

use std::time::{Duration, Instant};

use anyccl_runner::Trials;

use crate::Collective;

/// The single copy is taken to cost this much more, since the program must get its buffer's lines back
/// from the reader's cache before it writes there.
const HANDICAP: f32 = 1.15;
/// A core's own cache keeps little of a longer part, which so has no handicap.
const CACHED_BYTES: usize = 1 << 20;

/// A collective, and the power of two of its size.
type Kind = (Collective, u32);

/// All ranks make the same calls, and so try each way together.
#[derive(Default)]
pub struct SingleCopies {
    /// Turns are long, since the caches take several calls to settle after a change of way.
    kinds: Vec<(Kind, Trials<1, 8>)>,
    timed: Option<Timed>,
}

struct Timed {
    position: usize,
    bytes: usize,
    start: Instant,
}

impl SingleCopies {
    /// Starts a call whose parts have this size, and says whether it is to use the single copy.
    pub fn start(&mut self, collective: Collective, bytes: usize) -> bool {
        let kind = (collective, bytes.ilog2());
        let position = self.kinds.iter().position(|(it, _)| *it == kind).unwrap_or_else(|| {
            self.kinds.push((kind, Trials::default()));
            self.kinds.len() - 1
        });
        let trials = &mut self.kinds[position].1;
        let is_single = trials.takes_other();
        self.timed = trials.is_on().then(|| Timed { position, bytes, start: Instant::now() });
        if self.timed.is_none() {
            trials.note(None);
        }
        is_single
    }

    /// A call of any kind is done.
    #[inline(always)]
    pub fn finish(&mut self) {
        if let Some(timed) = &self.timed {
            self.finish_after(timed.start.elapsed());
        }
    }

    #[cold]
    fn finish_after(&mut self, time: Duration) {
        let Some(Timed { position, bytes, .. }) = self.timed.take() else { return };
        let trials = &mut self.kinds[position].1;
        let handicap = if trials.takes_other() && bytes <= CACHED_BYTES { HANDICAP } else { 1.0 };
        trials.note(Some(handicap * time.as_secs_f32() / bytes as f32));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_call_keeps_to_its_own_faster_way() {
        // Microseconds through slots and by a single copy, which has a cold start.
        let calls = [
            (Collective::AllGather, 1 << 17, [20, 13], true),
            (Collective::AllGather, 1 << 15, [5, 8], false),
            (Collective::AllToAll, 1 << 17, [100, 95], false),
            (Collective::AllToAll, 1 << 21, [100, 95], true),
        ];
        let (mut copies, mut was_single) = (SingleCopies::default(), [false; 4]);
        for _ in 0..40 {
            for ((collective, bytes, times, _), was_single) in calls.iter().zip(&mut was_single) {
                let is_single = copies.start(*collective, *bytes);
                let cold = if is_single && !*was_single { 50 } else { 0 };
                copies.finish_after(Duration::from_micros(times[usize::from(is_single)] + cold));
                *was_single = is_single;
            }
        }
        assert_eq!(was_single, calls.map(|(.., wins)| wins));
    }
}
