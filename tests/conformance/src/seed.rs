//! Randomness that is the same on every rank and in every run.

use fastrand::Rng;

/// FNV-1a, continued from `hash`. Unlike the standard hasher's, its values never change.
pub fn digest(hash: u64, bytes: &[u8]) -> u64 {
    bytes.iter().fold(hash, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

#[derive(Clone, Copy, Debug)]
pub struct Seed(pub u64);

impl Seed {
    pub fn of(name: &str) -> Self {
        Self(0xcbf2_9ce4_8422_2325).named(name)
    }

    /// An independent seed for each purpose.
    pub fn named(self, purpose: &str) -> Self {
        Self(digest(self.0, purpose.as_bytes()))
    }

    /// An independent seed for each number.
    pub fn nth(self, number: usize) -> Self {
        Self(digest(self.0, &(number as u64).to_le_bytes()))
    }

    pub fn rng(self) -> Rng {
        Rng::with_seed(self.0)
    }
}

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}
