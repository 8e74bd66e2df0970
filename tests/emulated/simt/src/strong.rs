//! Accesses to words that other kernels, or the host, use at the same time.
//!
//! Most such words steer, so these do not count towards a device's or the host's bytes.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use crate::access::{Run, global_run};
use crate::execute::Frame;
use crate::memory::{Refusal, Watch};
use crate::operands::Address;
use crate::races::Scope;
use crate::registers::{Lanes, Value};

/// What can be accessed atomically.
pub trait Word: Value + Eq {
    /// # Safety
    ///
    /// `word` is aligned and readable.
    unsafe fn load(word: *mut Self) -> Self;
    /// # Safety
    ///
    /// `word` is aligned and writable.
    unsafe fn store(word: *mut Self, value: Self);
    fn put(self, bytes: &mut Vec<u8>);
    fn get(bytes: &[u8]) -> Self;
}

macro_rules! words {
    ($($word:ty: $Atomic:ty),*) => {$(
        impl Word for $word {
            unsafe fn load(word: *mut Self) -> Self {
                // SAFETY: the caller's promise.
                unsafe { <$Atomic>::from_ptr(word) }.load(Relaxed)
            }
            unsafe fn store(word: *mut Self, value: Self) {
                // SAFETY: the caller's promise.
                unsafe { <$Atomic>::from_ptr(word) }.store(value, Relaxed)
            }
            fn put(self, bytes: &mut Vec<u8>) {
                bytes.extend_from_slice(&self.to_le_bytes());
            }
            fn get(bytes: &[u8]) -> Self {
                Self::from_le_bytes(std::array::from_fn(|nth| bytes[nth]))
            }
        }
    )*};
}

words!(u32: AtomicU32, u64: AtomicU64);

/// A fence that only acquires is not one of the path's.
pub fn put_fence(frame: &mut Frame, lanes: Lanes, scope: Scope, releases: bool) {
    fence(SeqCst);
    if let Some(Watch { races, actor, meter, .. }) = &mut frame.watch {
        races.fence(actor, lanes.clone(), scope);
        if let (Some((path, meter)), Scope::System, true) = (meter, scope, releases) {
            meter.fence_system(path, lanes);
        }
    }
}

/// What the first `words` from the start of a run hold.
fn contents<T: Word>(run: &Run, words: usize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(words * size_of::<T>());
    // SAFETY: they are within the run, which is aligned.
    (0..words).for_each(|nth| unsafe { T::load(run.first.cast::<T>().add(nth)) }.put(&mut bytes));
    bytes
}

pub fn load<T: Word>(
    frame: &mut Frame,
    mut lanes: Lanes,
    at: (Address, Scope),
    rows: &[usize],
) -> Result<(), Refusal> {
    let unit = rows.len() * size_of::<T>();
    while !lanes.is_empty() {
        let (run, global) = global_run(frame, lanes.clone(), at, unit, false)?;
        let (threads, mut step) = (run.lanes.len(), if run.is_uniform { 0 } else { unit });
        let mut values = contents::<T>(&run, rows.len() * if run.is_uniform { 1 } else { threads });
        if let Some(Watch { races, actor, meter, .. }) = &mut frame.watch {
            races.load(actor, &global.access, &values).map_err(|race| global.raced(race))?;
            if let Some((path, meter)) = meter {
                // Threads that load the same word may find different values.
                values = values.repeat(unit * threads / values.len());
                for (nth, value) in values.chunks_mut(unit).enumerate() {
                    let word = (global.access.start + (nth * step) as u128, global.place);
                    meter.load(path, run.lanes.start + nth, word, value, false);
                }
                meter.note_poll(path, frame.line, global.access.start);
                step = unit;
            }
        }
        for (&row, offset) in rows.iter().zip((0..).step_by(size_of::<T>())) {
            for (nth, cell) in frame.registers.cells::<T>(row, &run.lanes).iter().enumerate() {
                cell.set(T::get(&values[nth * step + offset..][..size_of::<T>()]).stored());
            }
        }
        lanes.start = run.lanes.end;
    }
    Ok(())
}

pub fn store<T: Word>(
    frame: &mut Frame,
    mut lanes: Lanes,
    at: (Address, Scope),
    rows: &[usize],
) -> Result<(), Refusal> {
    let unit = rows.len() * size_of::<T>();
    while !lanes.is_empty() {
        let (run, global) = global_run(frame, lanes.clone(), at, unit, true)?;
        let old = contents::<T>(&run, rows.len() * run.lanes.len());
        let mut new = Vec::with_capacity(old.len());
        for lane in run.lanes.clone() {
            let cell = |&row| &frame.registers.cells::<T>(row, &(lane..lane + 1))[0];
            rows.iter().for_each(|row| T::read(cell(row)).put(&mut new));
        }
        if let Some(Watch { races, actor, meter, .. }) = &mut frame.watch {
            races.store(actor, &global.access, &new, false).map_err(|race| global.raced(race))?;
            if let Some((path, meter)) = meter {
                let words = (global.access.start..).step_by(unit).zip(run.lanes.clone());
                for ((old, new), (word, lane)) in old.chunks(unit).zip(new.chunks(unit)).zip(words)
                {
                    meter.store(path, lane, word, old, new);
                }
            }
        }
        for (nth, value) in new.chunks_exact(size_of::<T>()).enumerate() {
            // SAFETY: it is within the run, which is aligned and writable.
            unsafe { T::store(run.first.cast::<T>().add(nth), T::get(value)) };
        }
        frame.bus.has_written |= new != old;
        lanes.start = run.lanes.end;
    }
    Ok(())
}

/// Gives what the word held.
pub fn add(frame: &mut Frame, lane: usize, address: Address, addend: u64) -> Result<u64, Refusal> {
    let (run, global) = global_run(frame, lane..lane + 1, (address, Scope::System), 8, true)?;
    // SAFETY: the run is aligned and writable.
    let found = unsafe { AtomicU64::from_ptr(run.first.cast()) }.fetch_add(addend, Relaxed);
    let [mut old, new] = [found, found.wrapping_add(addend)].map(u64::to_le_bytes);
    frame.bus.has_written |= addend != 0;
    if let Some(Watch { races, actor, meter, .. }) = &mut frame.watch {
        let access = &global.access;
        (races.load(actor, access, &old).and_then(|()| races.store(actor, access, &new, true)))
            .map_err(|race| global.raced(race))?;
        if let Some((path, meter)) = meter {
            meter.load(path, lane, (access.start, global.place), &mut old, true);
            meter.store(path, lane, access.start, &old, &new);
        }
    }
    Ok(found)
}
