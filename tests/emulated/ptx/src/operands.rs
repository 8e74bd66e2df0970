//! The names in a kernel, and the type-checked operands of one instruction.

use std::collections::HashMap;

use emulated_simt::interpreter::{Register, Role, Usage};

use crate::registers::{Layout, Registers, SPECIAL};
use crate::spaces::{Space, Variables};
use crate::tokens::{Parsed, Tokens, integer};
use crate::types::{Class, Type};

const MOST_REGISTERS: u64 = 1 << 16;
const MOST_PARAMETER_BYTES: usize = 4096;
const MOST_SHARED_BYTES: usize = 48 << 10;

/// Registers declared together, as `%r<9>`.
struct Family<'a> {
    prefix: &'a str,
    of: Type,
    count: usize,
    first_row: usize,
}

/// A parameter or a shared variable.
#[derive(Clone, Copy)]
pub struct Declaration<'a> {
    pub name: &'a str,
    pub space: Space,
    pub bytes: usize,
    pub alignment: usize,
}

#[derive(Default)]
pub struct Scope<'a> {
    pub layout: Layout,
    families: Vec<Family<'a>>,
    /// Registers declared one by one, in the braces that are open. They hide those of a family.
    pub inner: Vec<Vec<(&'a str, Type, usize)>>,
    pub parameters: Variables,
    pub shared: Variables,
    /// Shared variables of the module, which take room only in the kernels that name them.
    pub outer: Vec<Declaration<'a>>,
    /// Each with its address in its space.
    variables: Vec<(Declaration<'a>, u64)>,
    label_numbers: HashMap<&'a str, usize>,
    labels: Vec<(&'a str, Option<usize>)>,
}

impl<'a> Scope<'a> {
    pub fn declare(&mut self, variable: Declaration<'a>) -> Parsed<()> {
        let Declaration { name, space, bytes, alignment } = variable;
        if self.variables.iter().any(|(known, _)| known.name == name) {
            return Err(format!("`{name}` is declared twice"));
        }
        let (variables, most, what) = match space {
            Space::Parameter => (&mut self.parameters, MOST_PARAMETER_BYTES, "parameters"),
            _ => (&mut self.shared, MOST_SHARED_BYTES, "shared memory"),
        };
        let address = variables.add(bytes, alignment, most);
        let address =
            address.ok_or_else(|| format!("`{name}` makes over {most} bytes of {what}"))?;
        self.variables.push((variable, address));
        Ok(())
    }

    fn variable(&mut self, name: &str) -> Parsed<Option<(Declaration<'a>, u64)>> {
        let find = |scope: &Self| scope.variables.iter().find(|it| it.0.name == name).copied();
        if let (None, Some(&outer)) = (find(self), self.outer.iter().find(|it| it.name == name)) {
            self.declare(outer)?;
        }
        Ok(find(self))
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

/// Where each thread accesses: its base plus an offset, in a space.
#[derive(Clone, Copy)]
pub struct Address {
    pub base: Base,
    pub offset: u64,
    pub space: Space,
}

#[derive(Clone, Copy)]
pub enum Base {
    Zero,
    Narrow(usize),
    Wide(usize),
}

impl Address {
    /// One thread's generic address.
    #[inline(always)]
    pub fn of(self, registers: &Registers, lane: usize) -> u64 {
        let lanes = &(lane..lane + 1);
        self.space.window().wrapping_add(match self.base {
            Base::Zero => self.offset,
            Base::Narrow(row) => {
                registers.cells::<u32>(row, lanes)[0].get().wrapping_add(self.offset as u32).into()
            }
            Base::Wide(row) => {
                registers.cells::<u64>(row, lanes)[0].get().wrapping_add(self.offset)
            }
        })
    }
}

/// Reads an instruction's operands, from left to right.
pub struct Operands<'a, 'b> {
    tokens: &'b mut Tokens<'a>,
    scope: &'b mut Scope<'a>,
    is_first: bool,
    /// The registers that have been read so far, and how many came before any source or address.
    named: Vec<Register>,
    results: Option<usize>,
}

impl<'a, 'b> Operands<'a, 'b> {
    pub fn new(tokens: &'b mut Tokens<'a>, scope: &'b mut Scope<'a>) -> Self {
        Self { tokens, scope, is_first: true, named: Vec::new(), results: None }
    }

    pub fn usage(self, opcode: &str) -> Usage {
        let role = match opcode.split('.').next() {
            Some("ld" | "atom") => Role::Load,
            Some("mov") => Role::Move,
            _ => Role::Other,
        };
        Usage {
            role,
            results: self.results.unwrap_or(self.named.len()),
            registers: self.named.into(),
        }
    }

    fn named_register(&mut self, name: &str, of: Type) -> Parsed<usize> {
        self.scope.register(name, of).inspect(|&row| self.named.push((of.is_wide(), row)))
    }

    fn separator(&mut self) -> Parsed<()> {
        if std::mem::take(&mut self.is_first) { Ok(()) } else { self.tokens.expect(",") }
    }

    pub fn register(&mut self, of: Type) -> Parsed<usize> {
        self.separator()?;
        let name = self.tokens.word()?;
        self.named_register(name, of)
    }

    /// A register, a special register, a constant or the address of a variable.
    pub fn source(&mut self, of: Type) -> Parsed<usize> {
        self.separator()?;
        self.results.get_or_insert(self.named.len());
        let word = self.tokens.word()?;
        if let Some(row) = SPECIAL.iter().position(|&special| special == word) {
            let row = of.accepts(Type::U32).then_some(row);
            return row.ok_or_else(|| format!("`{word}` has the wrong type for this operand"));
        }
        if !word.starts_with(|first: char| first.is_ascii_digit() || first == '-') {
            return match self.scope.variable(word)? {
                Some((_, address)) if of.bits >= 32 && of.class != Class::Float => {
                    Ok(self.scope.layout.constant(of.is_wide(), address))
                }
                _ => self.named_register(word, of),
            };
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

    /// A narrow row of the instruction's own.
    pub fn temporary(&mut self) -> usize {
        self.scope.layout.add(false, 1)
    }

    /// An operand of which only one value is supported.
    pub fn literal(&mut self, word: &str) -> Parsed<()> {
        self.separator()?;
        self.tokens.expect(word)
    }

    /// One operand, or several in braces.
    pub fn list(
        &mut self,
        count: usize,
        read: impl Fn(&mut Self) -> Parsed<usize>,
    ) -> Parsed<Vec<usize>> {
        if count == 1 {
            return Ok(vec![read(self)?]);
        }
        self.separator()?;
        self.tokens.expect("{")?;
        self.is_first = true;
        let rows = (0..count).map(|_| read(self)).collect::<Parsed<_>>()?;
        self.tokens.expect("}")?;
        Ok(rows)
    }

    pub fn vector<const N: usize>(&mut self, of: Type) -> Parsed<[usize; N]> {
        self.list(N, |it| it.register(of)).map(|rows| std::array::from_fn(|nth| rows[nth]))
    }

    pub fn sources<const N: usize>(&mut self, of: Type) -> Parsed<[usize; N]> {
        self.list(N, |it| it.source(of)).map(|rows| std::array::from_fn(|nth| rows[nth]))
    }

    fn bracketed(&mut self) -> Parsed<(&'a str, u64)> {
        self.separator()?;
        self.tokens.expect("[")?;
        let base = self.tokens.word()?;
        let offset = if self.tokens.accept("+") { self.tokens.integer()? } else { 0 };
        self.tokens.expect("]")?;
        Ok((base, offset))
    }

    pub fn address(&mut self, space: Space) -> Parsed<Address> {
        self.results.get_or_insert(self.named.len());
        let (name, offset) = self.bracketed()?;
        if let Some((variable, address)) = self.scope.variable(name)? {
            if ![variable.space, Space::Generic].contains(&space) || offset >= variable.bytes as u64
            {
                return Err(format!("`{name}` is in another space, or ends before this offset"));
            }
            return Ok(Address {
                base: Base::Zero,
                offset: address + offset,
                space: variable.space,
            });
        }
        let base = match self.named_register(name, Type::U32) {
            Ok(row) if space.window() != 0 => Base::Narrow(row),
            _ => Base::Wide(self.named_register(name, Type::U64)?),
        };
        Ok(Address { base, offset, space })
    }

    /// A number for a label, which may be placed later.
    pub fn label(&mut self) -> Parsed<usize> {
        self.separator()?;
        Ok(self.scope.label_number(self.tokens.word()?))
    }
}
