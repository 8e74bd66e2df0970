//! Decodes loads, stores, atomics and fences.

use std::array::from_fn;

use emulated_simt::interpreter::Scope;

use crate::access::{load, store};
use crate::execute::Action;
use crate::operands::Operands;
use crate::registers::Value;
use crate::spaces::Space;
use crate::strong::{self, Word};
use crate::tokens::Parsed;
use crate::types::{Class, Type, typed};

/// `None` for an instruction that is not known.
pub type Decoded = Option<Parsed<Action>>;

/// What comes between `ld` or `st` and the type.
#[derive(Clone, Copy)]
struct Qualifiers {
    /// With none, the access is plain.
    scope: Option<Scope>,
    /// It acquires or releases.
    orders: bool,
    space: Space,
    elements: usize,
}

fn scope_named(name: &str) -> Option<Scope> {
    match name {
        "gpu" => Some(Scope::Device),
        "sys" => Some(Scope::System),
        _ => None,
    }
}

impl Qualifiers {
    fn parse(text: &str, is_load: bool) -> Option<Self> {
        let words: Vec<_> = text.split('.').filter(|word| !word.is_empty()).collect();
        let ordering = if is_load { "acquire" } else { "release" };
        let (scope, orders, words) = match &words[..] {
            ["volatile", rest @ ..] => (Some(Scope::System), false, rest),
            [first, scope, rest @ ..] if ["relaxed", ordering].contains(first) => {
                (Some(scope_named(scope)?), *first == ordering, rest)
            }
            rest => (None, false, rest),
        };
        let (space, words) = match words.first().and_then(|word| Space::named(word)) {
            Some(space) => (space, &words[1..]),
            None => (Space::Generic, words),
        };
        let elements = match words {
            [] => 1,
            ["v2"] => 2,
            ["v4"] => 4,
            _ => return None,
        };
        let is_allowed = match space {
            Space::Generic | Space::Global => true,
            Space::Shared => scope.is_none(),
            Space::Parameter => scope.is_none() && is_load,
        };
        is_allowed.then_some(Self { scope, orders, space, elements })
    }
}

pub fn access(
    is_load: bool,
    qualifiers: &str,
    name: &str,
    of: Type,
    operands: &mut Operands,
) -> Decoded {
    let how = Qualifiers::parse(qualifiers, is_load)?;
    if how.elements * of.bits as usize > 128 {
        return None;
    }
    if let Some(scope) = how.scope {
        return match (of.bits, is_load) {
            (32, true) => Some(load_strongly::<u32>(how, scope, of, operands)),
            (64, true) => Some(load_strongly::<u64>(how, scope, of, operands)),
            (32, false) => Some(store_strongly::<u32>(how, scope, of, operands)),
            (64, false) => Some(store_strongly::<u64>(how, scope, of, operands)),
            _ => None,
        };
    }
    // Only a narrow signed load does more than move bits.
    let moved = match (of.class, of.bits) {
        (Class::Signed, 8 | 16) if is_load => name,
        (Class::Predicate, _) | (Class::Float, 16) => return None,
        (_, 8) => "u8",
        (_, 16) => "u16",
        (_, 32) => "u32",
        _ => "u64",
    };
    let (space, of) = (how.space, of.relaxed());
    typed!(moved, T in signed | unsigned | bytes => match (is_load, how.elements) {
        (true, 1) => load_plainly::<T, 1>(space, of, operands),
        (true, 2) => load_plainly::<T, 2>(space, of, operands),
        (true, _) => load_plainly::<T, 4>(space, of, operands),
        (false, 1) => store_plainly::<T, 1>(space, of, operands),
        (false, 2) => store_plainly::<T, 2>(space, of, operands),
        (false, _) => store_plainly::<T, 4>(space, of, operands),
    })
}

fn load_plainly<T: Value, const N: usize>(
    space: Space,
    of: Type,
    operands: &mut Operands,
) -> Parsed<Action> {
    if of.is_wide() || of.class == Class::Float || !operands.has_wide(usize::from(N > 1)) {
        let (rows, address) = (operands.vector(of)?, operands.address(space)?);
        return Ok(Action::step(move |frame, lanes| load::<T, N>(frame, lanes, address, rows)));
    }
    let (rows, address) = (operands.vector::<N>(Type::U64)?, operands.address(space)?);
    let narrow = from_fn(|_| operands.temporary());
    let mask = if of.class == Class::Signed { u64::MAX } else { u32::MAX.into() };
    Ok(Action::step(move |frame, lanes| {
        load::<T, N>(frame, lanes.clone(), address, narrow)?;
        for (row, narrow) in rows.into_iter().zip(narrow) {
            let cells = frame.registers.cells::<u64>(row, &lanes).iter();
            cells
                .zip(frame.registers.cells::<u32>(narrow, &lanes))
                .for_each(|(to, from)| to.set(from.get() as i32 as u64 & mask));
        }
        Ok(())
    }))
}

fn store_plainly<T: Value, const N: usize>(
    space: Space,
    of: Type,
    operands: &mut Operands,
) -> Parsed<Action> {
    let address = operands.address(space)?;
    if of.is_wide() || of.class == Class::Float || !operands.has_wide(1 + usize::from(N > 1)) {
        let rows = operands.sources(of)?;
        return Ok(Action::step(move |frame, lanes| store::<T, N>(frame, lanes, address, rows)));
    }
    let rows = operands.sources::<N>(Type::U64)?;
    let narrow = from_fn(|_| operands.temporary());
    Ok(Action::step(move |frame, lanes| {
        for (row, narrow) in rows.into_iter().zip(narrow) {
            let cells = frame.registers.cells::<u32>(narrow, &lanes).iter();
            cells
                .zip(frame.registers.cells::<u64>(row, &lanes))
                .for_each(|(to, from)| to.set(from.get() as u32));
        }
        store::<T, N>(frame, lanes, address, narrow)
    }))
}

pub fn order(scope: Scope) -> Action {
    Action::step(move |frame, lanes| {
        frame.port.fence(lanes, scope, true);
        Ok(())
    })
}

fn load_strongly<T: Word>(
    how: Qualifiers,
    scope: Scope,
    of: Type,
    operands: &mut Operands,
) -> Parsed<Action> {
    let rows = operands.list(how.elements, |it| it.register(of))?;
    let address = operands.address(how.space)?;
    Ok(Action::Poll(Box::new(move |frame, lanes| {
        strong::load::<T>(frame, lanes.clone(), (address, scope), &rows)?;
        if how.orders {
            frame.port.fence(lanes, scope, false);
        }
        Ok(())
    })))
}

fn store_strongly<T: Word>(
    how: Qualifiers,
    scope: Scope,
    of: Type,
    operands: &mut Operands,
) -> Parsed<Action> {
    let address = operands.address(how.space)?;
    let rows = operands.list(how.elements, |it| it.source(of))?;
    Ok(Action::step(move |frame, lanes| {
        if how.orders {
            frame.port.fence(lanes.clone(), scope, true);
        }
        strong::store::<T>(frame, lanes, (address, scope), &rows)
    }))
}

pub fn add_atomically(operands: &mut Operands) -> Parsed<Action> {
    let (result, address) = (operands.register(Type::U64)?, operands.address(Space::Generic)?);
    let addend = operands.source(Type::U64)?;
    Ok(Action::step(move |frame, lanes| {
        let [results, addends] =
            [result, addend].map(|row| frame.registers.cells::<u64>(row, &lanes));
        for (index, lane) in lanes.enumerate() {
            let word = address.of(frame.registers, lane);
            results[index].set(frame.port.add(lane, word, addends[index].get(), Scope::System)?);
        }
        Ok(())
    }))
}
