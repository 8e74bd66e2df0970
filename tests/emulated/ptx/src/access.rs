//! Plain loads and stores.

use std::array::from_fn;

use emulated_simt::interpreter::{Lanes, Refusal, Request, Units, first_run, vectorised};

use crate::execute::Frame;
use crate::operands::{Address, Base};
use crate::registers::{Registers, Value};
use crate::spaces::Space;

/// The accesses of the first of `lanes`, and of those that make a run with it.
#[inline(always)]
pub fn request(
    registers: &Registers,
    lanes: Lanes,
    at: Address,
    bytes: u64,
    write: bool,
) -> Result<Request, Refusal> {
    let (threads, step) = vectorised(|| match at.base {
        Base::Zero => (lanes.len(), 0),
        Base::Narrow(row) => first_run(registers.cells::<u32>(row, &lanes), bytes),
        Base::Wide(row) => first_run(registers.cells::<u64>(row, &lanes), bytes),
    });
    let (address, lanes) = (at.of(registers, lanes.start), lanes.start..lanes.start + threads);
    let request = Request { lanes, address, bytes, write, is_uniform: step == 0 }.aligned(bytes)?;
    let is_in_space = [Space::of(address), Space::Generic].contains(&at.space);
    if is_in_space { Ok(request) } else { Err(request.out_of_bounds()) }
}

/// Grants such a run of plain accesses, in any space.
fn next_run(
    frame: &mut Frame,
    lanes: Lanes,
    at: Address,
    bytes: u64,
    write: bool,
) -> Result<Units, Refusal> {
    let request = request(frame.registers, lanes, at, bytes, write)?;
    match Space::of(request.address) {
        Space::Parameter => {
            let rest = frame.program.parameters.rest(request.address).filter(|_| !write);
            let rest = rest.ok_or_else(|| request.out_of_bounds())?;
            let storage = frame.parameters.as_ptr().cast::<u8>().cast_mut();
            request.within(storage.wrapping_add(rest.start), rest.len())
        }
        Space::Shared => {
            let rest = frame.program.shared.rest(request.address);
            frame.shared.access(
                &request,
                rest.ok_or_else(|| request.out_of_bounds())?,
                frame.port.line,
            )
        }
        Space::Generic | Space::Global => frame.port.access(request),
    }
}

pub fn load<T: Value, const N: usize>(
    frame: &mut Frame,
    mut lanes: Lanes,
    address: Address,
    rows: [usize; N],
) -> Result<(), Refusal> {
    while !lanes.is_empty() {
        let run = next_run(frame, lanes.clone(), address, size_of::<[T; N]>() as u64, false)?;
        let rows = rows.map(|row| frame.registers.cells::<T>(row, &run.lanes));
        // SAFETY: the run's units are readable, and only numbers are loaded.
        let read = |nth| unsafe { run.first.cast::<[T; N]>().add(nth).read_unaligned() };
        vectorised(|| {
            if run.is_uniform {
                for (row, value) in rows.iter().zip(read(0)) {
                    row.iter().for_each(|cell| cell.set(value.stored()));
                }
                return;
            }
            for nth in 0..run.lanes.len() {
                rows.iter().zip(read(nth)).for_each(|(row, value)| row[nth].set(value.stored()));
            }
        });
        lanes.start = run.lanes.end;
    }
    Ok(())
}

pub fn store<T: Value, const N: usize>(
    frame: &mut Frame,
    mut lanes: Lanes,
    address: Address,
    rows: [usize; N],
) -> Result<(), Refusal> {
    while !lanes.is_empty() {
        let run = next_run(frame, lanes.clone(), address, size_of::<[T; N]>() as u64, true)?;
        let rows = rows.map(|row| frame.registers.cells::<T>(row, &run.lanes));
        vectorised(|| {
            // No run of writes is uniform.
            (0..run.lanes.len()).for_each(|nth| {
                let values = from_fn(|part| T::read(&rows[part][nth]));
                // SAFETY: the run's units are writable.
                unsafe { run.first.cast::<[T; N]>().add(nth).write_unaligned(values) };
            })
        });
        lanes.start = run.lanes.end;
    }
    Ok(())
}
