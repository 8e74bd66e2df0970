//! The scalar instructions, which run once for a wave.

use crate::decoder::Decoder;
use crate::instruction::{Action, Condition, Rule, Scalar};
use crate::operand::Type::{self, Absent, B32, I64, U64};
use crate::operand::Uniform;
use crate::vector_rules::{extract, extract_signed};
use crate::wave::EXEC;

const NOWHERE: Uniform = Uniform::Constant(0);

fn action(rule: Rule, sources: [Uniform; 2], result: Uniform) -> Option<Action> {
    Some(Action::Scalar(Scalar { rule, sources, result, saved: NOWHERE }))
}

/// Most instructions set SCC by whether their result is not zero.
fn tested(result: u64) -> (u64, bool) {
    (result, result != 0)
}

fn with_carry(exact: u64) -> (u64, bool) {
    (exact, exact >> 32 != 0)
}

fn with_overflow((result, overflows): (i32, bool)) -> (u64, bool) {
    (result as u64, overflows)
}

fn narrow(result: impl Into<i64>) -> u64 {
    (result.into() as u32).into()
}

/// The result's type, the sources', and the rule.
fn binary(opcode: u32) -> Option<(Type, [Type; 2], Rule)> {
    // Bitwise ones have an even opcode for 32 bits, and the next for 64.
    let sized = if opcode.is_multiple_of(2) { B32 } else { U64 };
    let bitwise = |rule: Rule| Some((sized, [sized; 2], rule));
    let plain = |rule: Rule| Some((B32, [B32; 2], rule));
    match opcode {
        0x00 => plain(|a, b, _| with_carry(a + b)),
        0x01 => plain(|a, b, _| with_carry(a.wrapping_sub(b))),
        0x02 => plain(|a, b, _| with_overflow((a as i32).overflowing_add(b as i32))),
        0x03 => plain(|a, b, _| with_overflow((a as i32).overflowing_sub(b as i32))),
        0x04 => plain(|a, b, scc| with_carry(a + b + u64::from(scc))),
        0x05 => plain(|a, b, scc| with_carry(a.wrapping_sub(b + u64::from(scc)))),
        0x07 => plain(|a, b, _| (a.min(b), a < b)),
        0x09 => plain(|a, b, _| (a.max(b), a > b)),
        0x0a | 0x0b => bitwise(|a, b, scc| (if scc { a } else { b }, scc)),
        0x0c | 0x0d => bitwise(|a, b, _| tested(a & b)),
        0x0e | 0x0f => bitwise(|a, b, _| tested(a | b)),
        0x10 | 0x11 => bitwise(|a, b, _| tested(a ^ b)),
        0x12 | 0x13 => bitwise(|a, b, _| tested(a & !b)),
        0x15 => bitwise(|a, b, _| tested(a | !b)),
        0x19 => bitwise(|a, b, _| tested(!(a | b))),
        0x1c => plain(|a, b, _| tested(narrow((a as u32) << (b % 32)))),
        0x1d => Some((U64, [U64, B32], |a, b, _| tested(a << (b % 64)))),
        0x1e => plain(|a, b, _| tested(a >> (b % 32))),
        0x1f => Some((U64, [U64, B32], |a, b, _| tested(a >> (b % 64)))),
        0x20 => plain(|a, b, _| tested(narrow(a as i32 >> (b % 32)))),
        0x22 => plain(|a, b, scc| (((1 << (a % 32)) - 1) << (b % 32), scc)),
        0x24 => plain(|a, b, scc| (a * b, scc)),
        0x25 => plain(|a, b, _| tested(extract(a, b as u32 % 32, (b >> 16) as u32 % 128))),
        0x28 => Some((I64, [I64, B32], |a, b, _| {
            tested(extract_signed(a as i64, b as u32 % 64, (b >> 16) as u32 % 128) as u64)
        })),
        0x2c => plain(|a, b, scc| ((a * b) >> 32, scc)),
        _ => None,
    }
}

fn comparison(opcode: u32) -> Option<Rule> {
    Some(match opcode {
        0x00 | 0x06 | 0x12 => |a, b, _| (0, a == b),
        0x01 | 0x07 | 0x13 => |a, b, _| (0, a != b),
        0x02 => |a, b, _| (0, a as i32 > b as i32),
        0x03 => |a, b, _| (0, a as i32 >= b as i32),
        0x04 => |a, b, _| (0, (a as i32) < b as i32),
        0x05 => |a, b, _| (0, a as i32 <= b as i32),
        0x08 => |a, b, _| (0, a > b),
        0x09 => |a, b, _| (0, a >= b),
        0x0a => |a, b, _| (0, a < b),
        0x0b => |a, b, _| (0, a <= b),
        0x0c => |a, b, _| (0, a >> (b % 32) & 1 == 0),
        0x0d => |a, b, _| (0, a >> (b % 32) & 1 == 1),
        _ => return None,
    })
}

fn two_sources(decoder: &mut Decoder, [a, b]: [Type; 2]) -> Option<[Uniform; 2]> {
    Some([decoder.uniform(decoder.field(0..8), a)?, decoder.uniform(decoder.field(8..16), b)?])
}

fn destination(decoder: &mut Decoder, of: Type) -> Option<Uniform> {
    decoder.scalar_register(decoder.field(16..23), of)
}

pub fn sop2(decoder: &mut Decoder) -> Option<Action> {
    let (result, sources, rule) = binary(decoder.field(23..30))?;
    action(rule, two_sources(decoder, sources)?, destination(decoder, result)?)
}

pub fn sopc(decoder: &mut Decoder) -> Option<Action> {
    let opcode = decoder.field(16..23);
    let of = if opcode >= 0x12 { U64 } else { B32 };
    action(comparison(opcode)?, two_sources(decoder, [of; 2])?, NOWHERE)
}

pub fn sop1(decoder: &mut Decoder) -> Option<Action> {
    let opcode = decoder.field(8..16);
    let (of, rule): (Type, Rule) = match opcode {
        // `s_getpc_b64` and `s_setpc_b64`, of which a far branch is made.
        0x1c => {
            let next = Uniform::Constant(u64::from(decoder.address) + 4);
            return action(|a, _, scc| (a, scc), [next; 2], destination(decoder, U64)?);
        }
        0x1d => return decoder.uniform(decoder.field(0..8), U64).map(Action::Jump),
        0x00 => (B32, |a, _, scc| (a, scc)),
        0x01 => (U64, |a, _, scc| (a, scc)),
        0x08 => (B32, |a, _, scc| (narrow((a as u32).reverse_bits()), scc)),
        0x0c => (B32, |a, _, _| tested(a.count_ones().into())),
        0x12 => (B32, |a, _, scc| {
            (if a == 0 { u64::MAX } else { narrow((a as u32).leading_zeros()) }, scc)
        }),
        0x18 => (B32, |a, old, scc| (old & !(1 << (a % 32)), scc)),
        0x20 => (U64, |a, exec, _| tested(a & exec)),
        0x21 => (U64, |a, exec, _| tested(a | exec)),
        0x23 => (U64, |a, exec, _| tested(a & !exec)),
        0x30 => (B32, |a, _, _| tested(narrow((a as i32).unsigned_abs()))),
        _ => return None,
    };
    let ([source, _], named) = (two_sources(decoder, [of, Absent])?, destination(decoder, of)?);
    let (result, saved) = match opcode {
        0x20..0x28 => (Uniform::Pair(EXEC), named),
        _ => (named, NOWHERE),
    };
    Some(Action::Scalar(Scalar { rule, sources: [source, result], result, saved }))
}

pub fn sopk(decoder: &mut Decoder) -> Option<Action> {
    let (register, immediate) = (destination(decoder, B32)?, decoder.field(0..16));
    let signed = [register, Uniform::Constant(narrow(immediate as i16))];
    match decoder.field(23..28) {
        0x00 => action(|_, b, scc| (b, scc), signed, register),
        opcode @ 0x02..0x08 => action(comparison(opcode - 2)?, signed, NOWHERE),
        0x0e => action(binary(0x02)?.2, signed, register),
        _ => None,
    }
}

pub fn sopp(decoder: &mut Decoder) -> Option<Action> {
    let field = |bits| decoder.field(bits) as usize;
    let branch = |condition, wanted| Action::Branch { condition, wanted, target: field(0..16) };
    Some(match field(16..23) {
        0x00 => Action::Nothing,
        0x01 => Action::End,
        0x02 => branch(Condition::Always, true),
        opcode @ (0x04 | 0x05) => branch(Condition::Scc, opcode == 0x05),
        opcode @ (0x06 | 0x07) => branch(Condition::Vcc, opcode == 0x07),
        opcode @ (0x08 | 0x09) => branch(Condition::Exec, opcode == 0x09),
        0x0a => Action::Barrier,
        0x0c => Action::Wait { vmcnt: field(14..16) << 4 | field(0..4), lgkmcnt: field(8..12) },
        0x0e => Action::Sleep,
        _ => return None,
    })
}
