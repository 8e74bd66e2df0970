//! Runs loads, stores and atomics.

use std::cell::Cell;
use std::ops::Range;

use emulated_simt::interpreter::{
    Port, Refusal, Request, Scope, Shared, Units, first_run, vectorised,
};

use crate::in_flight::Counter;
use crate::operand::Uniform;
use crate::wave::{Row, VGPR, WAVE, Wave};

/// The 4 GiB of flat addresses that lead to the block's LDS.
pub const LDS_APERTURE: u64 = 1 << 48;
/// Where a launch finds its arguments. No allocation is this high.
pub const KERNARG_ADDRESS: u64 = 0xffff << 48;

/// All that a block can access.
pub struct Memories<'a, 'p> {
    pub lds: &'a mut Shared,
    pub lds_bytes: usize,
    pub arguments: &'a [u8],
    pub port: &'a mut Port<'p>,
}

impl Memories<'_, '_> {
    /// A plain access may have any alignment: the driver sets that mode, and LLVM relies on it.
    #[inline(always)]
    fn grant(&mut self, request: Request, is_in_lds: bool) -> Result<Units, Refusal> {
        let offset = request.address as u32 as usize;
        if is_in_lds {
            self.lds.access(&request, offset..self.lds_bytes, self.port.line)
        } else if request.address >> 32 == KERNARG_ADDRESS >> 32 && !request.write {
            let rest = self.arguments.get(offset..).unwrap_or_default();
            request.within(rest.as_ptr().cast_mut(), rest.len())
        } else {
            self.port.access(request)
        }
    }
}

pub struct ScalarLoad {
    pub base: Uniform,
    pub offset: u64,
    pub results: Range<u32>,
}

impl ScalarLoad {
    pub fn run(&self, wave: &mut Wave, memories: &mut Memories) -> Result<(), Refusal> {
        let (address, bytes) =
            (self.base.read(wave).wrapping_add(self.offset), 4 * self.results.len() as u64);
        // It runs even with no lane enabled.
        let lanes = wave.threads(wave.enabled().next().unwrap_or(0..1));
        let units = memories.grant(
            Request { lanes, address, bytes, write: false, is_uniform: true }.aligned(4)?,
            false,
        )?;
        for (nth, register) in self.results.clone().enumerate() {
            // SAFETY: the unit is readable.
            wave.sgprs[register as usize] =
                unsafe { units.first.cast::<u32>().add(nth).read_unaligned() };
        }
        wave.in_flight.issue(Counter::Scalar, self.results.clone());
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    Load {
        is_signed: bool,
    },
    Store,
    /// Of the third byte.
    StoreHigh,
    Add,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Space {
    Flat,
    Global,
    Lds,
}

pub struct Address {
    pub space: Space,
    /// With one, the vector register has 32 bits to add to it. Otherwise two have the address.
    pub base: Option<Uniform>,
    pub row: usize,
    pub offset: i64,
}

impl Address {
    /// Each lane's, without the offset.
    #[inline(always)]
    fn bases(&self, wave: &Wave) -> [u64; WAVE] {
        let (low, mut bases) = (&wave.vgprs[self.row].0, [0; WAVE]);
        if let Some(base) = self.base {
            let base = base.read(wave);
            bases.iter_mut().zip(low).for_each(|(to, &low)| *to = base.wrapping_add(low.into()));
        } else {
            for ((to, &low), &high) in bases.iter_mut().zip(low).zip(&wave.vgprs[self.row + 1].0) {
                *to = u64::from(high) << 32 | u64::from(low);
            }
        }
        bases
    }
}

pub struct Transfer {
    pub operation: Operation,
    pub bytes: u64,
    pub address: Address,
    /// With none, it is plain.
    pub scope: Option<Scope>,
    /// The first vector register of what it writes to memory.
    pub data: usize,
    /// The registers that it fills, as operands.
    pub results: Range<u32>,
}

impl Transfer {
    pub fn run(&self, wave: &mut Wave, memories: &mut Memories) -> Result<(), Refusal> {
        let reaches_global = vectorised(
            #[inline(always)]
            || self.run_lanes(wave, memories),
        )?;
        // A flat access is counted by both, but only one of them says when it is complete.
        let (results, space) = (self.results.clone(), self.address.space);
        let [vector, lds] = if reaches_global || space == Space::Global {
            [results, 0..0]
        } else {
            [0..0, results]
        };
        if space != Space::Lds {
            wave.in_flight.issue(Counter::Vector, vector);
        }
        if space != Space::Global {
            wave.in_flight.issue(Counter::Lds, lds);
        }
        Ok(())
    }

    /// Says whether any lane went beyond LDS.
    #[inline(always)]
    fn run_lanes(&self, wave: &mut Wave, memories: &mut Memories) -> Result<bool, Refusal> {
        let mut bases = self.address.bases(wave);
        let bases = Cell::from_mut(&mut bases[..]).as_slice_of_cells();
        // Three words go as two and then one.
        let parts = if self.bytes == 12 { &[(0, 8), (8, 4)][..] } else { &[(0, self.bytes)] };
        let mut reaches_global = false;
        for &(skipped, bytes) in parts {
            for mut lanes in wave.enabled() {
                while !lanes.is_empty() {
                    let (count, step) = first_run(&bases[lanes.clone()], bytes);
                    let base = bases[lanes.start].get();
                    // The offset has no say in this.
                    let is_in_lds = match self.address.space {
                        Space::Flat => base >> 32 == LDS_APERTURE >> 32,
                        space => space == Space::Lds,
                    };
                    let request = Request {
                        lanes: wave.threads(lanes.start..lanes.start + count),
                        address: base.wrapping_add_signed(self.address.offset + skipped),
                        bytes,
                        write: !matches!(self.operation, Operation::Load { .. }),
                        is_uniform: step == 0,
                    };
                    let end = match self.scope {
                        Some(scope) => self.run_strongly(wave, memories.port, request, scope)?,
                        None => self.copy(
                            wave,
                            memories.grant(request, is_in_lds)?,
                            bytes,
                            skipped as usize / 4,
                        ),
                    };
                    lanes.start = end - wave.first;
                    reaches_global |= !is_in_lds;
                }
            }
        }
        Ok(reaches_global)
    }

    fn first_result(&self) -> usize {
        (self.results.start - VGPR) as usize
    }

    /// These two give the first thread that is left.
    #[inline(always)]
    fn copy(&self, wave: &mut Wave, units: Units, bytes: u64, skipped: usize) -> usize {
        let lanes = units.lanes.start - wave.first..units.lanes.end - wave.first;
        if let Operation::Load { is_signed } = self.operation {
            let rows = &mut wave.vgprs[self.first_result() + skipped..];
            match bytes {
                1 if is_signed => load::<i8, 1>(rows, lanes, &units, |it| it as u32),
                1 => load::<u8, 1>(rows, lanes, &units, u32::from),
                2 => load::<u16, 1>(rows, lanes, &units, u32::from),
                4 => load::<u32, 1>(rows, lanes, &units, u32::from),
                8 => load::<u32, 2>(rows, lanes, &units, u32::from),
                _ => load::<u32, 4>(rows, lanes, &units, u32::from),
            }
        } else {
            let rows = &wave.vgprs[self.data + skipped..];
            match bytes {
                1 if self.operation == Operation::StoreHigh => {
                    store::<u8, 1>(rows, lanes, &units, |it| (it >> 16) as u8);
                }
                1 => store::<u8, 1>(rows, lanes, &units, |it| it as u8),
                2 => store::<u16, 1>(rows, lanes, &units, |it| it as u16),
                4 => store::<u32, 1>(rows, lanes, &units, u32::from),
                8 => store::<u32, 2>(rows, lanes, &units, u32::from),
                _ => store::<u32, 4>(rows, lanes, &units, u32::from),
            }
        }
        units.lanes.end
    }

    fn run_strongly(
        &self,
        wave: &mut Wave,
        port: &mut Port,
        request: Request,
        scope: Scope,
    ) -> Result<usize, Refusal> {
        let (first, thread) = (wave.first, request.lanes.start);
        let get = |rows: &[Row], thread: usize, unit: &mut [u8]| {
            for (word, row) in unit.as_chunks_mut().0.iter_mut().zip(&rows[self.data..]) {
                *word = row.0[thread - first].to_le_bytes();
            }
        };
        let put = |rows: &mut [Row], thread: usize, unit: &[u8]| {
            for (word, row) in unit.as_chunks().0.iter().zip(&mut rows[self.first_result()..]) {
                row.0[thread - first] = u32::from_le_bytes(*word);
            }
        };
        let rows = &mut wave.vgprs[..];
        Ok(match self.operation {
            Operation::Load { .. } => {
                port.load_strongly(request, scope, |it, unit| put(rows, it, unit))?.end
            }
            Operation::Store | Operation::StoreHigh => {
                port.store_strongly(request, scope, |it, unit| get(rows, it, unit))?.end
            }
            Operation::Add => {
                let mut addend = [0; 8];
                get(rows, thread, &mut addend);
                let found = port.add(thread, request.address, u64::from_le_bytes(addend), scope)?;
                put(rows, thread, &found.to_le_bytes());
                thread + 1
            }
        })
    }
}

#[inline(always)]
fn load<T: Copy, const N: usize>(
    rows: &mut [Row],
    lanes: Range<usize>,
    units: &Units,
    widen: impl Fn(T) -> u32,
) {
    // SAFETY: the units are readable, and only numbers are loaded.
    let read = |nth| unsafe { units.first.cast::<[T; N]>().add(nth).read_unaligned() };
    for (part, row) in rows[..N].iter_mut().enumerate() {
        let cells = &mut row.0[lanes.clone()];
        match units.is_uniform {
            true => cells.fill(widen(read(0)[part])),
            false => {
                cells.iter_mut().enumerate().for_each(|(nth, cell)| *cell = widen(read(nth)[part]))
            }
        }
    }
}

#[inline(always)]
fn store<T: Copy, const N: usize>(
    rows: &[Row],
    lanes: Range<usize>,
    units: &Units,
    chop: impl Fn(u32) -> T,
) {
    let rows: [_; N] = std::array::from_fn(|part| &rows[part].0[lanes.clone()]);
    for nth in 0..lanes.len() {
        // SAFETY: the units are writable, and each thread has its own.
        unsafe {
            units.first.cast::<[T; N]>().add(nth).write_unaligned(rows.map(|row| chop(row[nth])))
        };
    }
}
