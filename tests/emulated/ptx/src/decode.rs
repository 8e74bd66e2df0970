//! Turns each instruction into a loop over threads. What is not listed here is refused.

use emulated_simt::interpreter::{Scope, vectorised};

use crate::arithmetic::{canonical, extract_field, insert_field, permute, round_to_f16, widen_f16};
use crate::execute::{Action, Vote};
use crate::operands::Operands;
use crate::registers::Value;
use crate::spaces::Space;
use crate::tokens::Parsed;
use crate::transfers::{Decoded, access, add_atomically, order};
use crate::types::{Class, Type, typed};

/// Defines a function that reads a destination and some sources, and applies `rule` to each thread.
macro_rules! lanewise {
    ($name:ident: $($source:ident $T:ident),*) => {
        fn $name<$($T: Value,)* R: Value>(
            operands: &mut Operands,
            [result, $($source),*]: [Type; 1 + [$(stringify!($T)),*].len()],
            rule: impl Fn($($T),*) -> R + Send + Sync + 'static,
        ) -> Parsed<Action> {
            let result = operands.register(result)?;
            $(let $source = operands.source($source)?;)*
            Ok(Action::step(move |frame, lanes| {
                let results = frame.registers.cells::<R>(result, &lanes);
                $(let $source = frame.registers.cells::<$T>($source, &lanes);)*
                vectorised(|| {
                    $(let $source = &$source[..results.len()];)*
                    for lane in 0..results.len() {
                        results[lane].set(rule($($T::read(&$source[lane])),*).stored());
                    }
                });
                Ok(())
            }))
        }
    };
}

lanewise!(unary: a A);
lanewise!(binary: a A, b B);
lanewise!(ternary: a A, b B, c C);
lanewise!(quaternary: a A, b B, c C, d D);

pub fn instruction(opcode: &str, operands: &mut Operands) -> Parsed<Action> {
    let decoded = match opcode {
        "ret" => Some(Ok(Action::Return)),
        "trap" => Some(Ok(Action::Trap)),
        "bra" | "bra.uni" => {
            let is_uniform = opcode == "bra.uni";
            Some(operands.label().map(|target| Action::Branch { target, is_uniform }))
        }
        "bar.sync" => Some(operands.literal("0").map(|()| Action::Barrier(None))),
        "mov.b64" if operands.is_next(0, "{") => Some(unpack::<u64>(Type::U64, operands)),
        "mov.b32" if operands.is_next(0, "{") => Some(unpack::<u32>(Type::U32, operands)),
        "mov.b64" if operands.is_next(2, "{") => Some(pack(Type::U64, operands, |it| it)),
        "mov.b32" if operands.is_next(2, "{") => Some(pack(Type::U32, operands, |it| it as u32)),
        "mov.u32" if operands.is_next(2, "%clock") => {
            Some(read_clock(Type::U32, "%clock", operands, |it| it as u32))
        }
        "mov.u64" if operands.is_next(2, "%clock64") => {
            Some(read_clock(Type::U64, "%clock64", operands, |it| it))
        }
        "bar.red.and.pred" => Some(vote(true, operands)),
        "bar.red.or.pred" => Some(vote(false, operands)),
        "membar.sys" | "fence.acq_rel.sys" | "fence.sc.sys" => Some(Ok(order(Scope::System))),
        "membar.gl" | "fence.acq_rel.gpu" | "fence.sc.gpu" => Some(Ok(order(Scope::Device))),
        "nanosleep.u32" => Some(operands.source(Type::U32).map(|_| Action::Sleep)),
        "atom.add.u64" => Some(add_atomically(operands)),
        _ => opcode.rsplit_once('.').and_then(|(operation, name)| {
            let of = Type::named(name)?;
            match operation.split_once('.').unwrap_or((operation, "")) {
                (verb @ ("ld" | "st"), rest) => access(verb == "ld", rest, name, of, operands),
                ("cvta", space) if name == "u64" => convert_address(space, operands),
                ("cvt", target) => conversion(target, name, of.relaxed(), operands),
                ("setp", test) => comparison(test, name, of, operands),
                _ => computation(operation, name, of, operands),
            }
        }),
    };
    decoded.unwrap_or_else(|| Err(format!("`{opcode}` is not a supported instruction")))
}

fn computation(operation: &str, name: &str, of: Type, operands: &mut Operands) -> Decoded {
    macro_rules! each {
        ($T:ident in $($set:ident)|+ => $rule:expr) => {
            typed!(name, $T in $($set)|+ => binary::<$T, $T, $T>(operands, [of; 3], $rule))
        };
    }
    macro_rules! rounded {
        ($operator:tt) => {
            match name {
                "f32" => Some(binary(operands, [of; 3], |a: f32, b: f32| canonical(a $operator b))),
                "f64" => Some(binary(operands, [of; 3], |a: f64, b: f64| a $operator b)),
                _ => None,
            }
        };
    }
    macro_rules! widely {
        ($T:ty, $Wide:ty) => {{
            let (wide, product) =
                (of.with_bits(2 * of.bits), |a: $T, b: $T| a as $Wide * b as $Wide);
            Some(match operation {
                "mul.wide" => binary(operands, [wide, of, of], product),
                _ => ternary(operands, [wide, of, of, wide], move |a, b, c| {
                    product(a, b).wrapping_add(c)
                }),
            })
        }};
    }
    let (count, field) = ([Type::U32, of], [of, of, Type::U32, Type::U32]);
    let shift = [of, of, Type::U32];
    match (operation, name) {
        ("add", _) => each!(T in signed | unsigned => T::wrapping_add),
        ("sub", _) => each!(T in signed | unsigned => T::wrapping_sub),
        ("mul.lo", _) => each!(T in signed | unsigned => T::wrapping_mul),
        // The quotient by zero is up to the machine.
        ("div", _) => {
            each!(T in signed | unsigned => |a, b| if b == 0 { !0 } else { a.wrapping_div(b) })
        }
        ("rem", _) => {
            each!(T in signed | unsigned => |a, b| if b == 0 { !0 } else { a.wrapping_rem(b) })
        }
        ("mul.hi", "u64") => {
            each!(T in unsigned => |a, b| ((a as u128 * b as u128) >> T::BITS) as T)
        }
        ("mul.hi", _) => {
            each!(T in signed | unsigned => |a, b| ((a as i128 * b as i128) >> T::BITS) as T)
        }
        ("min", _) => each!(T in signed | unsigned => T::min),
        ("max", _) => each!(T in signed | unsigned => T::max),
        ("and", _) => each!(T in bits | predicates => |a, b| a & b),
        ("or", _) => each!(T in bits | predicates => |a, b| a | b),
        ("xor", _) => each!(T in bits | predicates => |a, b| a ^ b),
        // Without `.rn`, a compiler may fuse these.
        ("add.rn", _) => rounded!(+),
        ("mul.rn", _) => rounded!(*),
        ("div.rn", _) => rounded!(/),
        ("mul.wide" | "mad.wide", "u16") => widely!(u16, u32),
        ("mul.wide" | "mad.wide", "s16") => widely!(i16, i32),
        ("mul.wide" | "mad.wide", "u32") => widely!(u32, u64),
        ("mul.wide" | "mad.wide", "s32") => widely!(i32, i64),
        ("mad.lo", _) => typed!(name, T in signed | unsigned => {
            ternary(operands, [of; 4], |a: T, b: T, c: T| a.wrapping_mul(b).wrapping_add(c))
        }),
        ("not", _) => typed!(name, T in bits | predicates => unary(operands, [of; 2], |a: T| !a)),
        ("neg", _) => typed!(name, T in signed => unary(operands, [of; 2], T::wrapping_neg)),
        ("abs", "f32" | "f64") => typed!(name, T in floats => unary(operands, [of; 2], T::abs)),
        ("abs", _) => typed!(name, T in signed => unary(operands, [of; 2], T::wrapping_abs)),
        ("clz", "b32" | "b64") => {
            typed!(name, T in bits => unary(operands, count, T::leading_zeros))
        }
        ("popc", "b32" | "b64") => typed!(name, T in bits => unary(operands, count, T::count_ones)),
        ("brev", "b32" | "b64") => {
            typed!(name, T in bits => unary(operands, [of; 2], T::reverse_bits))
        }
        ("bfind", "u32" | "u64") => typed!(name, T in unsigned => {
            unary(operands, count, |a: T| a.checked_ilog2().unwrap_or(u32::MAX))
        }),
        ("bfind.shiftamt", "u32" | "u64") => typed!(name, T in unsigned => {
            unary(operands, count, |a: T| if a == 0 { u32::MAX } else { a.leading_zeros() })
        }),
        ("bfe", "u32" | "s32" | "u64" | "s64") => typed!(name, T in signed | unsigned => {
            ternary(operands, field, move |a: T, position, length| {
                extract_field(a as _, position, length, of.class == Class::Signed) as T
            })
        }),
        ("shl", _) => typed!(name, T in bits => binary(operands, shift, T::unbounded_shl)),
        ("shr", _) => {
            typed!(name, T in signed | unsigned | bits => binary(operands, shift, T::unbounded_shr))
        }
        ("shf.l.wrap" | "shf.l.clamp" | "shf.r.wrap" | "shf.r.clamp", "b32") => {
            let (is_left, wraps) = (operation.starts_with("shf.l"), operation.ends_with("wrap"));
            Some(ternary(operands, [of; 4], move |low: u32, high: u32, by: u32| {
                let by = if wraps { by % 32 } else { by.min(32) };
                ((u64::from(high) << 32 | u64::from(low)) >> if is_left { 32 - by } else { by })
                    as u32
            }))
        }
        ("prmt", "b32") => Some(ternary(operands, [of; 4], permute)),
        ("bfi", "b64") => {
            Some(quaternary(operands, [of, of, of, Type::U32, Type::U32], insert_field))
        }
        ("bfi", "b32") => {
            Some(quaternary(operands, [of; 5], |field: u32, into: u32, at, length| {
                insert_field(field.into(), into.into(), at, length) as u32
            }))
        }
        ("selp", _) => typed!(name, T in signed | unsigned | bits | floats => {
            let types = [of, of, of, Type::PREDICATE];
            ternary(operands, types, |a: T, b: T, first: bool| if first { a } else { b })
        }),
        ("mov", _) => {
            typed!(name, T in signed | unsigned | bits | floats | predicates => {
                unary(operands, [of; 2], |a: T| a)
            })
        }
        _ => None,
    }
}

fn comparison(test: &str, name: &str, of: Type, operands: &mut Operands) -> Decoded {
    macro_rules! each {
        ($($set:ident)|+ => $rule:expr) => {
            typed!(name, T in $($set)|+ => {
                binary::<T, T, bool>(operands, [Type::PREDICATE, of, of], $rule)
            })
        };
    }
    match test {
        "eq" => each!(signed | unsigned | bits | floats => |a, b| a == b),
        "ne" => each!(signed | unsigned | bits => |a, b| a != b),
        "neu" => each!(floats => |a, b| a != b),
        "lt" => each!(signed | unsigned | floats => |a, b| a < b),
        "le" => each!(signed | unsigned | floats => |a, b| a <= b),
        "gt" => each!(signed | unsigned | floats => |a, b| a > b),
        "gtu" => each!(floats => |a, b| a.is_nan() | b.is_nan() | (a > b)),
        "ge" => each!(signed | unsigned | floats => |a, b| a >= b),
        "nan" => each!(floats => |a, b| a.is_nan() | b.is_nan()),
        "num" => each!(floats => |a, b| !a.is_nan() & !b.is_nan()),
        _ => None,
    }
}

fn conversion(target: &str, name: &str, of: Type, operands: &mut Operands) -> Decoded {
    let types = [Type::named(target.rsplit('.').next()?)?.relaxed(), of];
    match (target, name) {
        ("f32", "f16") => Some(unary(operands, types, widen_f16)),
        ("rn.f16", "f32") => Some(unary(operands, types, round_to_f16)),
        ("rn.f32", "u32") => Some(unary(operands, types, |a: u32| a as f32)),
        ("rn.f64", "u32") => Some(unary(operands, types, |a: u32| f64::from(a))),
        _ if !of.is_wide() && operands.has_wide(2) => {
            typed!(name, From in signed | unsigned | bytes => {
                typed!(target, To in signed | unsigned => {
                    unary(operands, [types[0], Type::U64], |a: u64| a as From as To)
                })
            })?
        }
        _ => typed!(name, From in signed | unsigned | bytes => {
            typed!(target, To in signed | unsigned => unary(operands, types, |a: From| a as To))
        })?,
    }
}

fn convert_address(space: &str, operands: &mut Operands) -> Decoded {
    let addend = match space.strip_prefix("to.") {
        Some(space) => Space::named(space)?.window().wrapping_neg(),
        None => Space::named(space)?.window(),
    };
    Some(unary(operands, [Type::U64; 2], move |address: u64| address.wrapping_add(addend)))
}

fn read_clock<T: Value>(
    of: Type,
    name: &str,
    operands: &mut Operands,
    chop: fn(u64) -> T,
) -> Parsed<Action> {
    let row = operands.register(of)?;
    operands.literal(name)?;
    Ok(Action::step(move |frame, lanes| {
        frame.registers.fill(row, lanes, chop(frame.port.clock()));
        Ok(())
    }))
}

fn unpack<T: Value + Into<u64>>(of: Type, operands: &mut Operands) -> Parsed<Action> {
    let count = if of.is_wide() && !operands.is_next(4, "}") { 4 } else { 2 };
    let part = of.with_bits(of.bits / count as u32);
    let (parts, whole) = (operands.list(count, |it| it.register(part))?, operands.source(of)?);
    Ok(Action::step(move |frame, lanes| {
        for (&row, shift) in parts.iter().zip((0..).step_by(part.bits as usize)) {
            let cells = frame.registers.cells::<u32>(row, &lanes).iter();
            let cells = cells.zip(frame.registers.cells::<T>(whole, &lanes));
            cells.for_each(|(to, from)| to.set((T::read(from).into() >> shift) as u32));
        }
        Ok(())
    }))
}

fn pack<T: Value + Into<u64>>(
    of: Type,
    operands: &mut Operands,
    chop: impl Fn(u64) -> T + Send + Sync + 'static,
) -> Parsed<Action> {
    let count = if of.is_wide() && !operands.is_next(6, "}") { 4 } else { 2 };
    let part = of.with_bits(of.bits / count as u32);
    let (whole, parts) = (operands.register(of)?, operands.list(count, |it| it.source(part))?);
    Ok(Action::step(move |frame, lanes| {
        let wholes = frame.registers.cells::<T>(whole, &lanes);
        // The parts push out whatever the register held.
        for &row in parts.iter().rev() {
            for (to, from) in wholes.iter().zip(frame.registers.cells::<u32>(row, &lanes)) {
                let low = from.get() & u32::MAX >> (32 - part.bits);
                to.set(chop(T::read(to).into() << part.bits | u64::from(low)).stored());
            }
        }
        Ok(())
    }))
}

fn vote(needs_all: bool, operands: &mut Operands) -> Parsed<Action> {
    let result = operands.register(Type::PREDICATE)?;
    operands.literal("0")?;
    Ok(Action::Barrier(Some(Vote { result, say: operands.register(Type::PREDICATE)?, needs_all })))
}
