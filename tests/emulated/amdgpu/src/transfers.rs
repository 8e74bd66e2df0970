//! Decodes loads, stores, atomics and cache operations.

use emulated_simt::interpreter::Scope;

use crate::access::{Address, Operation, ScalarLoad, Space, Transfer};
use crate::decoder::{Decoder, field};
use crate::in_flight::WRITE_BACK;
use crate::instruction::Action;
use crate::operand::{Type, Uniform};
use crate::wave::VGPR;

/// The value of `saddr` that names no register.
const OFF: u32 = 0x7f;

/// What `sc0` and `sc1` say. With neither the access is plain, and a block's scope is not supported.
fn scope(sc0: u32, sc1: u32) -> Option<Option<Scope>> {
    match (sc0, sc1) {
        (0, 0) => Some(None),
        (0, _) => Some(Some(Scope::Device)),
        (_, 0) => None,
        _ => Some(Some(Scope::System)),
    }
}

pub fn smem(decoder: &mut Decoder) -> Option<Action> {
    let (opcode, first, offset) = (decoder.field(18..26), decoder.field(6..13), decoder.second()?);
    if opcode == 0x24 {
        return decoder.registers(first, 2).map(Action::ReadClock);
    }
    // Only an immediate offset, and no flags.
    if opcode > 4 || decoder.field(13..18) != 0b10000 || offset >> 20 != 0 {
        return None;
    }
    let base = decoder.scalar_register(2 * decoder.field(0..6), Type::U64)?;
    let results = decoder.registers(first, 1 << opcode)?;
    Some(Action::ScalarLoad(ScalarLoad { base, offset: offset.into(), results }))
}

fn transfer(
    decoder: &mut Decoder,
    (operation, bytes): (Operation, u32),
    address: Address,
    scope: Option<Scope>,
) -> Option<Action> {
    let (word, count) = (decoder.second()?, bytes.div_ceil(4));
    let is_load = matches!(operation, Operation::Load { .. });
    let data = if is_load { 0 } else { decoder.vector_registers(field(word, 8..16), count)? };
    let results = match operation {
        Operation::Store | Operation::StoreHigh => VGPR..VGPR,
        _ => decoder.registers(VGPR + field(word, 24..32), count)?,
    };
    if scope.is_some() && !is_load {
        decoder.needs.add(WRITE_BACK);
    }
    let transfer = Transfer { operation, bytes: bytes.into(), address, scope, data, results };
    (scope.is_none() || [4, 8].contains(&bytes)).then(|| Action::Transfer(Box::new(transfer)))
}

const LOAD: Operation = Operation::Load { is_signed: false };

pub fn ds(decoder: &mut Decoder) -> Option<Action> {
    let what = match decoder.field(16..26) {
        // Neither GDS nor accumulation registers.
        bits if bits & 0x201 != 0 => return None,
        bits => match bits >> 1 {
            0x0d => (Operation::Store, 4),
            0x1e => (Operation::Store, 1),
            0x36 => (LOAD, 4),
            0x76 => (LOAD, 8),
            _ => return None,
        },
    };
    let word = decoder.second()?;
    let (row, offset) =
        (decoder.vector_registers(field(word, 0..8), 1)?, decoder.field(0..16).into());
    let address = Address { space: Space::Lds, base: Some(Uniform::Constant(0)), row, offset };
    transfer(decoder, what, address, None)
}

pub fn flat(decoder: &mut Decoder) -> Option<Action> {
    let (word, sc0, sc1) = (decoder.second()?, decoder.field(16..17), decoder.field(25..26));
    let what = match decoder.field(18..25) {
        0x10 => (LOAD, 1),
        0x11 => (Operation::Load { is_signed: true }, 1),
        0x12 => (LOAD, 2),
        opcode @ 0x14..=0x17 => (LOAD, 4 * (opcode - 0x13)),
        0x18 => (Operation::Store, 1),
        0x19 => (Operation::StoreHigh, 1),
        0x1a => (Operation::Store, 2),
        opcode @ 0x1c..=0x1f => (Operation::Store, 4 * (opcode - 0x1b)),
        0x62 if sc0 == 1 => (Operation::Add, 8),
        _ => return None,
    };
    // In an atomic, `sc0` asks for the old value instead.
    let scope = if what.0 == Operation::Add { scope(sc1, 1)? } else { scope(sc0, sc1)? };
    let (space, offset, base) = match (decoder.field(13..16), field(word, 16..24)) {
        (0b000, 0) => (Space::Flat, decoder.field(0..12).into(), None),
        (0b100, base @ ..=OFF) => {
            let base = match base {
                OFF => None,
                _ => Some(decoder.scalar_register(base, Type::U64)?),
            };
            (Space::Global, i64::from(decoder.field(0..13)) << 51 >> 51, base)
        }
        _ => return None,
    };
    let row = decoder.vector_registers(field(word, 0..8), if base.is_some() { 1 } else { 2 })?;
    transfer(decoder, what, Address { space, base, row, offset }, scope)
}

pub fn mubuf(decoder: &mut Decoder) -> Option<Action> {
    decoder.second()?;
    let scope = scope(decoder.field(14..15), decoder.field(15..16))??;
    match decoder.field(18..25) {
        0x28 => Some(Action::WriteBack(scope)),
        0x29 => Some(Action::Invalidate(scope)),
        _ => None,
    }
}
