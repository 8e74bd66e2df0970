//! A bounded cache of Programs. They do not depend on a call's size, so a job needs only a few.

use anyccl_hal::Quantization;
use anyccl_plan::{Collective, Inputs};

use super::Choice;

const CAPACITY: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key {
    pub root: u32,
    pub collective: Collective,
    pub algorithm: Choice,
    /// Whether a plan works on copies of the buffers. Only this may differ between ranks.
    pub is_staged: bool,
    pub inputs: Inputs,
    pub quantization: Option<Quantization>,
}

/// `T` is the form in which an executor keeps them.
#[derive(Debug, Default)]
pub struct ProgramCache<T> {
    keys: Vec<Key>,
    entries: Vec<T>,
    current: usize,
    oldest: usize,
}

impl<T> ProgramCache<T> {
    /// Makes the Program for `key` the current one.
    #[inline]
    pub fn select(&mut self, key: Key, build: impl FnOnce() -> T) -> &mut T {
        if self.keys.get(self.current) != Some(&key) {
            let found = self.keys.iter().position(|known| *known == key);
            self.current = found.unwrap_or_else(|| self.insert(key, build()));
        }
        self.current()
    }

    /// Makes an entry that `fits` the current one, and says whether there is any.
    #[inline(always)]
    pub fn select_any(&mut self, fits: impl Fn(&T) -> bool) -> bool {
        self.entries.get(self.current).is_some_and(&fits)
            || self.entries.iter().position(fits).map(|found| self.current = found).is_some()
    }

    #[inline]
    pub fn current(&mut self) -> &mut T {
        &mut self.entries[self.current]
    }

    #[cold]
    fn insert(&mut self, key: Key, entry: T) -> usize {
        if self.keys.len() < CAPACITY {
            self.keys.push(key);
            // Entries are large, and many communicators make only one or two kinds of call.
            self.entries.reserve_exact(1);
            self.entries.push(entry);
            return self.keys.len() - 1;
        }
        let place = self.oldest;
        (self.keys[place], self.entries[place]) = (key, entry);
        self.oldest = (place + 1) % CAPACITY;
        place
    }
}

#[cfg(test)]
mod tests {
    use anyccl_plan::Program;

    use super::*;

    #[test]
    fn it_builds_once_and_forgets_the_oldest_when_full() {
        let mut programs = ProgramCache::default();
        let mut built = |root| {
            let (collective, algorithm) =
                (Collective::Broadcast, Choice::BuiltIn(anyccl_plan::Algorithm::Tree));
            let mut built = false;
            let entry = programs.select(
                Key {
                    root,
                    collective,
                    algorithm,
                    is_staged: false,
                    inputs: Inputs::Plain,
                    quantization: None,
                },
                || {
                    built = true;
                    Program { split: root, ..Program::default() }
                },
            );
            assert_eq!(entry.split, root);
            built
        };
        let roots = 0..CAPACITY as u32;
        assert!(roots.clone().all(&mut built));
        assert!(!roots.clone().any(&mut built));
        assert_eq!([built(roots.end), built(1), built(0)], [true, false, true]);
    }
}
