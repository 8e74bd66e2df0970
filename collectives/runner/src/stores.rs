//! Whether a move writes its slots through the cache or past it.
//!
//! A slot's lines lie in the cache of whoever read it last. If that core shares no cache with this
//! one, taking each line back costs several times as much as writing to memory. Nothing says reliably
//! which is the case, least of all in a virtual machine, so a move tries both now and then.

use std::time::Duration;

use crate::Trials;

/// A shorter message hides its stores in the processor's queue, and is too quick to time.
pub const BYPASS_BYTES: usize = 4 << 10;
/// What bypassing is taken to cost the reader, who then has to go to memory: a share of the writer's
/// time, and a wait before its prefetcher is under way.
const READER_SHARE: f32 = 1.0 / 3.0;
const READER_DELAY: Duration = Duration::from_nanos(600);

#[derive(Debug, Default)]
pub struct Stores(Trials<3, 1>);

impl Stores {
    /// Whether the next message bypasses the cache.
    pub fn bypasses(&self) -> bool {
        self.0.takes_other()
    }

    /// Whether the next message is to be timed.
    pub fn is_on_trial(&self) -> bool {
        self.0.is_on()
    }

    /// The message has been written, and if it was timed, took this long.
    pub fn note(&mut self, bytes: usize, time: Option<Duration>) {
        let cost = time.map(|time| match self.bypasses() {
            true => time.mul_f32(1.0 + READER_SHARE) + READER_DELAY,
            false => time,
        });
        self.0.note(cost.map(|cost| cost.as_secs_f32() / bytes as f32));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bypassing_must_save_more_than_it_costs_the_reader() {
        for (microseconds, wins) in
            [([1.0, 2.0], false), ([12.0, 10.0], false), ([5.0, 1.0], true), ([0.6, 0.3], false)]
        {
            let mut stores = Stores::default();
            while !stores.is_on_trial() {
                stores.note(BYPASS_BYTES, None);
            }
            while stores.is_on_trial() {
                let seconds = microseconds[usize::from(stores.bypasses())] / 1e6;
                stores.note(BYPASS_BYTES, Some(Duration::from_secs_f32(seconds)));
            }
            assert_eq!(stores.bypasses(), wins, "{microseconds:?}");
        }
    }
}
