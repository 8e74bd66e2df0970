//! Accesses to words that other kernels, or the host, use at the same time.
//!
//! Most such words steer, so these do not count towards a device's or the host's bytes.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use crate::access::{Port, Refusal, Request, Units, Watch};
use crate::races::Scope;
use crate::threads::Lanes;

/// What granted and aligned units hold. Each is one word of 4 bytes, or else words of 8.
fn contents(units: &Units, unit: usize) -> Vec<u8> {
    let mut bytes = vec![0; if units.is_uniform { unit } else { unit * units.lanes.len() }];
    for (nth, to) in bytes.chunks_exact_mut(unit.min(8)).enumerate() {
        let word = units.first.wrapping_add(nth * to.len());
        // SAFETY: the word is within the units.
        unsafe {
            match unit {
                4 => to
                    .copy_from_slice(&AtomicU32::from_ptr(word.cast()).load(Relaxed).to_le_bytes()),
                _ => to
                    .copy_from_slice(&AtomicU64::from_ptr(word.cast()).load(Relaxed).to_le_bytes()),
            }
        }
    }
    bytes
}

/// The same the other way, for units that are writable.
fn overwrite(units: &Units, unit: usize, bytes: &[u8]) {
    for (nth, from) in bytes.chunks_exact(unit.min(8)).enumerate() {
        let word = units.first.wrapping_add(nth * from.len());
        // SAFETY: the word is within the units.
        unsafe {
            match *from {
                [a, b, c, d] => AtomicU32::from_ptr(word.cast())
                    .store(u32::from_le_bytes([a, b, c, d]), Relaxed),
                _ => {
                    let value = u64::from_le_bytes(std::array::from_fn(|nth| from[nth]));
                    AtomicU64::from_ptr(word.cast()).store(value, Relaxed);
                }
            }
        }
    }
}

fn naturally_aligned(request: Request) -> Result<Request, Refusal> {
    let bytes = request.bytes;
    assert!(bytes >= 4, "no strong access is narrower");
    request.aligned(bytes)
}

impl Port<'_> {
    /// A fence that only acquires is not one of the path's.
    pub fn fence(&mut self, lanes: Lanes, scope: Scope, releases: bool) {
        fence(SeqCst);
        if let Some(Watch { races, actor, meter, .. }) = &mut self.watch {
            races.fence(actor, lanes.clone(), scope);
            if let (Some((path, meter)), Scope::System, true) = (meter, scope, releases) {
                meter.fence_system(path, lanes);
            }
        }
    }

    /// Makes the loads of the first threads, and gives those threads. `put` is given what each finds.
    #[inline(always)]
    pub fn load_strongly(
        &mut self,
        request: Request,
        scope: Scope,
        mut put: impl FnMut(usize, &[u8]),
    ) -> Result<Lanes, Refusal> {
        let unit = request.bytes as usize;
        let (lanes, values) = self.find(naturally_aligned(request)?, scope)?;
        let step = if values.len() == unit { 0 } else { unit };
        lanes.clone().enumerate().for_each(|(nth, lane)| put(lane, &values[nth * step..][..unit]));
        Ok(lanes)
    }

    /// Gives one unit for each thread, or one for all.
    fn find(&mut self, mut request: Request, scope: Scope) -> Result<(Lanes, Vec<u8>), Refusal> {
        let (units, access, place) = self.grant(&mut request, Some(scope))?;
        let unit = request.bytes as usize;
        let mut values = contents(&units, unit);
        if let Some(Watch { races, actor, meter, .. }) = &mut self.watch {
            races.load(actor, &access, &values).map_err(|race| request.raced(race))?;
            if let Some((path, meter)) = meter {
                // Threads that load the same word may find different values.
                values = values.repeat(unit * units.lanes.len() / values.len());
                let step = if units.is_uniform { 0 } else { unit };
                for (nth, value) in values.chunks_mut(unit).enumerate() {
                    let word = (access.start + (nth * step) as u128, place);
                    meter.load(path, units.lanes.start + nth, word, value, false);
                }
                meter.note_poll(path, self.line, access.start);
            }
        }
        Ok((units.lanes, values))
    }

    /// Makes the stores of the first threads, and gives those threads. `get` fills in what each stores.
    pub fn store_strongly(
        &mut self,
        request: Request,
        scope: Scope,
        mut get: impl FnMut(usize, &mut [u8]),
    ) -> Result<Lanes, Refusal> {
        let mut request = naturally_aligned(request)?;
        let (units, access, _) = self.grant(&mut request, Some(scope))?;
        let unit = request.bytes as usize;
        let old = contents(&units, unit);
        let mut new = vec![0; old.len()];
        units.lanes.clone().zip(new.chunks_exact_mut(unit)).for_each(|(lane, to)| get(lane, to));
        if let Some(Watch { races, actor, meter, .. }) = &mut self.watch {
            races.store(actor, &access, &new, false).map_err(|race| request.raced(race))?;
            if let Some((path, meter)) = meter {
                let words = (access.start..).step_by(unit).zip(units.lanes.clone());
                for ((old, new), (word, lane)) in old.chunks(unit).zip(new.chunks(unit)).zip(words)
                {
                    meter.store(path, lane, word, old, new);
                }
            }
        }
        overwrite(&units, unit, &new);
        self.bus.has_written |= new != old;
        Ok(units.lanes)
    }

    /// One thread's atomic addition to a word of 8 bytes. Gives what that held.
    pub fn add(
        &mut self,
        lane: usize,
        address: u64,
        addend: u64,
        scope: Scope,
    ) -> Result<u64, Refusal> {
        let request =
            Request { lanes: lane..lane + 1, address, bytes: 8, write: true, is_uniform: false };
        let mut request = naturally_aligned(request)?;
        let (units, access, place) = self.grant(&mut request, Some(scope))?;
        // SAFETY: the word is aligned and writable.
        let found = unsafe { AtomicU64::from_ptr(units.first.cast()) }.fetch_add(addend, Relaxed);
        let [mut old, new] = [found, found.wrapping_add(addend)].map(u64::to_le_bytes);
        self.bus.has_written |= addend != 0;
        if let Some(Watch { races, actor, meter, .. }) = &mut self.watch {
            (races
                .load(actor, &access, &old)
                .and_then(|()| races.store(actor, &access, &new, true)))
            .map_err(|race| request.raced(race))?;
            if let Some((path, meter)) = meter {
                meter.load(path, lane, (access.start, place), &mut old, true);
                meter.store(path, lane, access.start, &old, &new);
            }
        }
        Ok(found)
    }
}
