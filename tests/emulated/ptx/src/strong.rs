//! Loads and stores of words that other kernels, or the host, use at the same time.

use emulated_simt::interpreter::{Lanes, Refusal, Scope};

use crate::access::request;
use crate::execute::Frame;
use crate::operands::Address;
use crate::registers::Value;

/// What can be accessed atomically.
pub trait Word: Value {
    fn put(self, bytes: &mut [u8]);
    fn get(bytes: &[u8]) -> Self;
}

macro_rules! words {
    ($($word:ty),*) => {$(
        impl Word for $word {
            fn put(self, bytes: &mut [u8]) {
                bytes.copy_from_slice(&self.to_le_bytes());
            }
            fn get(bytes: &[u8]) -> Self {
                Self::from_le_bytes(std::array::from_fn(|nth| bytes[nth]))
            }
        }
    )*};
}

words!(u32, u64);

pub fn load<T: Word>(
    Frame { registers, port, .. }: &mut Frame,
    mut lanes: Lanes,
    (at, scope): (Address, Scope),
    rows: &[usize],
) -> Result<(), Refusal> {
    let put = |lane, unit: &[u8]| {
        for (&row, word) in rows.iter().zip(unit.chunks_exact(size_of::<T>())) {
            registers.fill(row, lane..lane + 1, T::get(word));
        }
    };
    while !lanes.is_empty() {
        let request =
            request(registers, lanes.clone(), at, (rows.len() * size_of::<T>()) as u64, false)?;
        lanes.start = port.load_strongly(request, scope, put)?.end;
    }
    Ok(())
}

pub fn store<T: Word>(
    Frame { registers, port, .. }: &mut Frame,
    mut lanes: Lanes,
    (at, scope): (Address, Scope),
    rows: &[usize],
) -> Result<(), Refusal> {
    let get = |lane, unit: &mut [u8]| {
        for (&row, word) in rows.iter().zip(unit.chunks_exact_mut(size_of::<T>())) {
            T::read(&registers.cells::<T>(row, &(lane..lane + 1))[0]).put(word);
        }
    };
    while !lanes.is_empty() {
        let request =
            request(registers, lanes.clone(), at, (rows.len() * size_of::<T>()) as u64, true)?;
        lanes.start = port.store_strongly(request, scope, get)?.end;
    }
    Ok(())
}
