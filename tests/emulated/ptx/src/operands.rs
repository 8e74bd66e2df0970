//! The names in a kernel, and the type-checked operands of one instruction.

use std::collections::HashMap;

use crate::registers::{Layout, SPECIAL};
use crate::tokens::{Parsed, Tokens, integer};
use crate::types::{Class, Type};

const MOST_REGISTERS: u64 = 1 << 16;

/// Registers declared together, as `%r<9>`.
struct Family<'a> {
    prefix: &'a str,
    of: Type,
    count: usize,
    first_row: usize,
}

#[derive(Default)]
pub struct Scope<'a> {
    pub layout: Layout,
    families: Vec<Family<'a>>,
    /// Registers declared one by one, in the braces that are open. They hide those of a family.
    pub inner: Vec<Vec<(&'a str, Type, usize)>>,
    parameter_names: Vec<&'a str>,
    parameter_sizes: Vec<usize>,
    label_numbers: HashMap<&'a str, usize>,
    labels: Vec<(&'a str, Option<usize>)>,
}

impl<'a> Scope<'a> {
    pub fn parameter_sizes(&self) -> &[usize] {
        &self.parameter_sizes
    }

    pub fn declare_parameter(&mut self, name: &'a str, of: Type) -> Parsed<()> {
        if self.parameter_names.contains(&name) || of.class == Class::Predicate {
            return Err(format!("`{name}` is declared twice, or is a predicate"));
        }
        self.parameter_names.push(name);
        self.parameter_sizes.push(of.bits as usize / 8);
        Ok(())
    }

    pub fn declare_registers(&mut self, prefix: &'a str, of: Type, count: u64) -> Parsed<()> {
        if self.families.iter().any(|family| family.prefix == prefix) || count > MOST_REGISTERS {
            return Err(format!("`{prefix}` is declared twice, or has too many registers"));
        }
        let count = count as usize;
        let first_row = self.layout.add(of.is_wide(), count);
        self.families.push(Family { prefix, of, count, first_row });
        Ok(())
    }

    pub fn declare_inner(&mut self, name: &'a str, of: Type) -> Parsed<()> {
        let braces = self.inner.last_mut().ok_or("a single register needs braces of its own")?;
        braces.push((name, of, self.layout.add(of.is_wide(), 1)));
        Ok(())
    }

    /// The row of the register `name`, which must suit `wanted`.
    pub fn register(&self, name: &str, wanted: Type) -> Parsed<usize> {
        let prefix = name.trim_end_matches(|letter: char| letter.is_ascii_digit());
        let family = self.families.iter().find(|family| family.prefix == prefix);
        let member = family.zip(name[prefix.len()..].parse::<usize>().ok());
        let member = member.filter(|(family, number)| *number < family.count);
        let inner = self.inner.iter().flatten().rfind(|(known, ..)| *known == name);
        let (of, row) = (inner.map(|&(_, of, row)| (of, row)))
            .or(member.map(|(family, number)| (family.of, family.first_row + number)))
            .ok_or_else(|| format!("`{name}` is not a declared register"))?;
        let row = wanted.accepts(of).then_some(row);
        row.ok_or_else(|| format!("`{name}` has the wrong type for this operand"))
    }

    fn label_number(&mut self, label: &'a str) -> usize {
        *self.label_numbers.entry(label).or_insert_with(|| {
            self.labels.push((label, None));
            self.labels.len() - 1
        })
    }

    pub fn place(&mut self, label: &'a str, position: usize) -> Parsed<()> {
        let number = self.label_number(label);
        match self.labels[number].1.replace(position) {
            None => Ok(()),
            Some(_) => Err(format!("`{label}` is defined twice")),
        }
    }

    /// Where the label that [`Operands::label`] numbered is.
    pub fn position(&self, number: usize) -> Parsed<usize> {
        let (label, position) = self.labels[number];
        position.ok_or_else(|| format!("`{label}` is not defined"))
    }
}

/// A wide row, and what to add to it.
#[derive(Clone, Copy)]
pub struct Address {
    pub row: usize,
    pub offset: u64,
}

/// Reads an instruction's operands, from left to right.
pub struct Operands<'a, 'b> {
    tokens: &'b mut Tokens<'a>,
    scope: &'b mut Scope<'a>,
    is_first: bool,
}

impl<'a, 'b> Operands<'a, 'b> {
    pub fn new(tokens: &'b mut Tokens<'a>, scope: &'b mut Scope<'a>) -> Self {
        Self { tokens, scope, is_first: true }
    }

    fn separator(&mut self) -> Parsed<()> {
        if std::mem::take(&mut self.is_first) { Ok(()) } else { self.tokens.expect(",") }
    }

    pub fn register(&mut self, of: Type) -> Parsed<usize> {
        self.separator()?;
        self.scope.register(self.tokens.word()?, of)
    }

    /// A register, a special register or a constant.
    pub fn source(&mut self, of: Type) -> Parsed<usize> {
        self.separator()?;
        let word = self.tokens.word()?;
        if let Some(row) = SPECIAL.iter().position(|&special| special == word) {
            let row = of.accepts(Type::U32).then_some(row);
            return row.ok_or_else(|| format!("`{word}` has the wrong type for this operand"));
        }
        if !word.starts_with(|first: char| first.is_ascii_digit() || first == '-') {
            return self.scope.register(word, of);
        }
        let float = |prefix| {
            let digits = word.strip_prefix(prefix)?;
            u64::from_str_radix(digits, 16).ok().filter(|_| digits.len() == of.bits as usize / 4)
        };
        let value = match (of.class, of.bits) {
            (Class::Float, 32) => float("0f"),
            (Class::Float, 64) => float("0d"),
            (Class::Float, _) => None,
            (Class::Predicate, _) => integer(word).map(|value| u64::from(value != 0)),
            _ => integer(word),
        };
        let value = value.ok_or_else(|| format!("`{word}` is no constant of this type"))?;
        Ok(self.scope.layout.constant(of.is_wide(), value))
    }

    fn ahead(&self, skipped: usize) -> &'a str {
        let mut ahead = self.tokens.clone();
        std::iter::repeat_with(|| ahead.take()).nth(skipped).unwrap_or_default()
    }

    /// Whether `token` comes after the next `skipped`. It reads nothing.
    pub fn is_next(&self, skipped: usize, token: &str) -> bool {
        self.ahead(skipped) == token
    }

    /// The same for a 64-bit register.
    pub fn has_wide(&self, skipped: usize) -> bool {
        self.scope.register(self.ahead(skipped), Type::U64).is_ok()
    }

    /// The same for the value of a store, whose address may have an offset.
    pub fn stores_wide(&self) -> bool {
        let mut ahead = self.tokens.clone();
        let address =
            std::iter::repeat_with(|| ahead.take()).take_while(|it| !["]", ""].contains(it));
        self.has_wide(address.count() + 2)
    }

    /// A narrow row of the instruction's own.
    pub fn temporary(&mut self) -> usize {
        self.scope.layout.add(false, 1)
    }

    /// An operand of which only one value is supported.
    pub fn literal(&mut self, word: &str) -> Parsed<()> {
        self.separator()?;
        self.tokens.expect(word)
    }

    /// One register, or several in braces.
    pub fn vector<const N: usize>(&mut self, of: Type) -> Parsed<[usize; N]> {
        if N == 1 {
            return Ok([self.register(of)?; N]);
        }
        self.separator()?;
        self.tokens.expect("{")?;
        self.is_first = true;
        let mut rows = [0; N];
        for row in &mut rows {
            *row = self.register(of)?;
        }
        self.tokens.expect("}")?;
        Ok(rows)
    }

    fn bracketed(&mut self) -> Parsed<(&'a str, u64)> {
        self.separator()?;
        self.tokens.expect("[")?;
        let base = self.tokens.word()?;
        let offset = if self.tokens.accept("+") { self.tokens.integer()? } else { 0 };
        self.tokens.expect("]")?;
        Ok((base, offset))
    }

    pub fn address(&mut self) -> Parsed<Address> {
        let (base, offset) = self.bracketed()?;
        Ok(Address { row: self.scope.register(base, Type::U64)?, offset })
    }

    /// The index of a parameter, of which the first bytes are read as `of`.
    pub fn parameter(&mut self, of: Type) -> Parsed<usize> {
        let (name, offset) = self.bracketed()?;
        let index = self.scope.parameter_names.iter().position(|&known| known == name);
        let index = index.ok_or_else(|| format!("`{name}` is not a parameter"))?;
        if offset != 0 || of.bits as usize > 8 * self.scope.parameter_sizes[index] {
            return Err(format!("only the start of `{name}` can be read, and nothing beyond it"));
        }
        Ok(index)
    }

    /// A number for a label, which may be placed later.
    pub fn label(&mut self) -> Parsed<usize> {
        self.separator()?;
        Ok(self.scope.label_number(self.tokens.word()?))
    }
}
