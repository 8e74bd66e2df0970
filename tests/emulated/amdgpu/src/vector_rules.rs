//! What each vector opcode computes. They are numbered as in VOP3, and named without their `v_`.

use half::f16;

use crate::division::Division;
use crate::operand::Value;
use crate::vector::Rule;

/// Their third source is their destination.
pub const FMAC: [u32; 2] = [0x104, 0x13b];
/// They always take VCC.
pub const DIV_FMAS: [u32; 2] = [0x1e2, 0x1e3];
/// Its second source is a literal.
pub const FMAMK: u32 = 0x117;

fn unary<A: Value, R: Value>(rule: impl Fn(A) -> R + Send + Sync + 'static) -> Rule {
    Rule::new(move |a, (), (), ()| (rule(a), ()))
}

fn binary<A: Value, B: Value, R: Value>(rule: impl Fn(A, B) -> R + Send + Sync + 'static) -> Rule {
    Rule::new(move |a, b, (), ()| (rule(a, b), ()))
}

fn ternary<A: Value, B: Value, R: Value>(
    rule: impl Fn(A, B, A) -> R + Send + Sync + 'static,
) -> Rule {
    Rule::new(move |a, b, c, ()| (rule(a, b, c), ()))
}

fn on_words(rule: impl Fn(u32, u32, u32) -> u32 + Send + Sync + 'static) -> Rule {
    ternary(rule)
}

/// The low bits of a comparison's opcode say whether it holds for less, for equal, for greater, and
/// for a NaN.
fn compare<T: Value + PartialOrd>(opcode: u32) -> Rule {
    let [less, equal, greater, unordered] = [1, 2, 4, 8].map(|bit| opcode & bit != 0);
    Rule::new(move |a: T, b: T, (), ()| {
        let (is_less, is_equal, is_greater) = (a < b, a == b, a > b);
        let is_ordered = is_less | is_equal | is_greater;
        ((), less & is_less | equal & is_equal | greater & is_greater | unordered & !is_ordered)
    })
}

pub fn extract(value: u64, start: u32, width: u32) -> u64 {
    value >> start & !u64::MAX.unbounded_shl(width)
}

pub fn extract_signed(value: i64, start: u32, width: u32) -> i64 {
    let spare = 64_u32.saturating_sub(width);
    (value >> start).unbounded_shl(spare).unbounded_shr(spare)
}

fn add(a: u32, b: u32, carry: bool) -> (u32, bool) {
    let sum = a.wrapping_add(b).wrapping_add(carry.into());
    (sum, (sum < a) | (sum == a) & carry)
}

fn subtract(a: u32, b: u32, borrow: bool) -> (u32, bool) {
    (a.wrapping_sub(b).wrapping_sub(borrow.into()), (a < b) | (a == b) & borrow)
}

fn multiply_24(a: i32, b: i32) -> i64 {
    i64::from(a << 8 >> 8) * i64::from(b << 8 >> 8)
}

fn permute(high: u32, low: u32, selectors: u32) -> u32 {
    let bytes = (u64::from(high) << 32 | u64::from(low)).to_le_bytes();
    u32::from_le_bytes(selectors.to_le_bytes().map(|selector| match usize::from(selector) {
        byte @ ..8 => bytes[byte],
        sign @ 8..12 => (bytes[2 * (sign - 8) + 1] as i8 >> 7) as u8,
        12 => 0,
        _ => 0xff,
    }))
}

/// It flushes subnormals, whatever the mode.
fn reciprocal(value: f32) -> f32 {
    let flush = |it: f32| if it.is_subnormal() { 0_f32.copysign(it) } else { it };
    flush(1.0 / flush(value))
}

pub fn rule(opcode: u32, clamps: bool) -> Option<Rule> {
    Some(match opcode {
        // sub_u32
        0x135 if clamps => binary(u32::saturating_sub),
        _ if clamps => return None,
        // cmp_*
        0x40..0x50 => compare::<f32>(opcode),
        0x60..0x70 => compare::<f64>(opcode),
        0xa0..0xa8 => compare::<i16>(opcode),
        0xa8..0xb0 => compare::<u16>(opcode),
        0xc0..0xc8 => compare::<i32>(opcode),
        0xc8..0xd0 => compare::<u32>(opcode),
        0xe0..0xe8 => compare::<i64>(opcode),
        0xe8..0xf0 => compare::<u64>(opcode),
        // cndmask_b32, which takes a float's modifiers
        0x100 => Rule::new(|a: f32, b: f32, (), second: bool| (if second { b } else { a }, ())),
        // mov_b32, mov_b64
        0x141 => unary(|a: u32| a),
        0x178 => unary(|a: u64| a),
        _ => return integer(opcode).or_else(|| bitwise(opcode)).or_else(|| float(opcode)),
    })
}

fn integer(opcode: u32) -> Option<Rule> {
    Some(match opcode {
        0x106 => binary(|a, b| multiply_24(a, b) as i32), // mul_i32_i24
        0x107 => binary(|a, b| (multiply_24(a, b) >> 32) as i32), // mul_hi_i32_i24
        0x10c => binary(i32::min),
        0x10d => binary(i32::max),
        0x10e => binary(u32::min),
        0x10f => binary(u32::max),
        // add_co_u32, sub_co_u32 and subrev_co_u32, and the same with a carry
        0x119 => Rule::new(|a, b, (), ()| add(a, b, false)),
        0x11a => Rule::new(|a, b, (), ()| subtract(a, b, false)),
        0x11b => Rule::new(|a, b, (), ()| subtract(b, a, false)),
        0x11c => Rule::new(|a, b, (), carry| add(a, b, carry)),
        0x11d => Rule::new(|a, b, (), borrow| subtract(a, b, borrow)),
        0x11e => Rule::new(|a, b, (), borrow| subtract(b, a, borrow)),
        0x126 => binary(u16::wrapping_add),
        0x134 => binary(u32::wrapping_add),
        0x135 => binary(u32::wrapping_sub),
        0x136 => binary(|a, b| u32::wrapping_sub(b, a)),
        // mad_u64_u32
        0x1e8 => {
            Rule::new(|a: u32, b: u32, c, ()| (u64::from(a) * u64::from(b)).overflowing_add(c))
        }
        0x1f3 => on_words(|a, b, c| (a ^ b).wrapping_add(c)), // xad_u32
        0x1fd => on_words(|a, b, c| a.wrapping_shl(b).wrapping_add(c)), // lshl_add_u32
        0x1fe => on_words(|a, b, c| a.wrapping_add(b).wrapping_shl(c)), // add_lshl_u32
        0x1ff => on_words(|a, b, c| a.wrapping_add(b).wrapping_add(c)), // add3_u32
        0x208 => ternary(|a: u64, b: u32, c| (a << (b % 8)).wrapping_add(c)), // lshl_add_u64
        0x285 => binary(u32::wrapping_mul),
        0x286 => binary(|a: u32, b: u32| ((u64::from(a) * u64::from(b)) >> 32) as u32), // mul_hi_u32
        _ => return None,
    })
}

fn bitwise(opcode: u32) -> Option<Rule> {
    Some(match opcode {
        // lshrrev, ashrrev and lshlrev, whose count comes first
        0x110 => binary(|count, a: u32| a.wrapping_shr(count)),
        0x111 => binary(|count, a: i32| a.wrapping_shr(count)),
        0x112 => binary(|count, a: u32| a.wrapping_shl(count)),
        0x12a => binary(|count: u16, a: u16| a << (count % 16)),
        0x12b => binary(|count: u16, a: u16| a >> (count % 16)),
        0x28f => binary(|count, a: u64| a.wrapping_shl(count)),
        0x290 => binary(|count, a: u64| a.wrapping_shr(count)),
        0x113 => binary(|a: u32, b: u32| a & b),
        0x114 => binary(|a: u32, b: u32| a | b),
        0x115 => binary(|a: u32, b: u32| a ^ b),
        0x16b => unary(|a: u32| !a),
        0x16c => unary(u32::reverse_bits),
        // bfe_u32, bfe_i32 and bfi_b32
        0x1c8 => on_words(|a, start, width| extract(a.into(), start % 32, width % 32) as u32),
        0x1c9 => on_words(|a, start, width| {
            extract_signed((a as i32).into(), start % 32, width % 32) as u32
        }),
        0x1ca => on_words(|mask, a, b| mask & a | !mask & b),
        0x1ed => on_words(permute),
        0x200 => on_words(|a, b, c| a.wrapping_shl(b) | c), // lshl_or_b32
        0x201 => on_words(|a, b, c| a & b | c),             // and_or_b32
        0x202 => on_words(|a, b, c| a | b | c),             // or3_b32
        _ => return None,
    })
}

fn float(opcode: u32) -> Option<Rule> {
    Some(match opcode {
        0x101 => binary(|a: f32, b: f32| a + b),
        0x105 => binary(|a: f32, b: f32| a * b),
        0x280 => binary(|a: f64, b: f64| a + b),
        0x281 => binary(|a: f64, b: f64| a * b),
        FMAMK | 0x13b | 0x1cb => ternary(f32::mul_add),
        0x104 | 0x1cc => ternary(f64::mul_add),
        0x146 => unary(|a: u32| a as f32),
        0x147 => unary(|a: f32| a as u32),
        0x14a => unary(f16::from_f32),
        0x14b => unary(f16::to_f32),
        0x151 => unary(|a: u32| f32::from(a as u8)), // cvt_f32_ubyte0
        0x156 => unary(|a: u32| f64::from(a)),
        0x15c => unary(f32::trunc),
        0x162 | 0x163 => unary(reciprocal),
        0x165 => unary(f64::recip),
        0x1de => ternary(f32::fix_up),
        0x1df => ternary(f64::fix_up),
        0x1e0 => Rule::new(|a, b, c, ()| f32::scale(a, b, c)),
        0x1e1 => Rule::new(|a, b, c, ()| f64::scale(a, b, c)),
        0x1e2 => Rule::new(|a, b, c, rescales| (f32::fmas(a, b, c, rescales), ())),
        0x1e3 => Rule::new(|a, b, c, rescales| (f64::fmas(a, b, c, rescales), ())),
        _ => return None,
    })
}
