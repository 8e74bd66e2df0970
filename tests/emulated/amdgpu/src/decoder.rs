//! The fields and operands that all formats of instruction have in common.

use std::ops::Range;

use crate::access::LDS_APERTURE;
use crate::in_flight::RegisterSet;
use crate::operand::{Source, Type, Uniform};
use crate::wave::{EXEC, VCC, VGPR};

/// The operand that stands for the word after the instruction.
pub const LITERAL: u32 = 255;

pub fn field(word: u32, bits: Range<u32>) -> u32 {
    word >> bits.start & u32::MAX >> (32 - bits.len())
}

/// Decodes one instruction. Each method gives `None` for what is not supported.
pub struct Decoder<'a> {
    pub address: u32,
    words: &'a [u32],
    /// How many of them the instruction has.
    pub len: usize,
    vgprs: usize,
    /// The registers that it must not find a load in flight for.
    pub needs: RegisterSet,
}

impl<'a> Decoder<'a> {
    /// For the first of `words`, in a kernel that has so many vector registers.
    pub fn new(address: u32, words: &'a [u32], vgprs: usize) -> Self {
        Self { address, words, len: 1, vgprs, needs: RegisterSet::default() }
    }

    /// A field of its first word.
    pub fn field(&self, bits: Range<u32>) -> u32 {
        field(self.words[0], bits)
    }

    /// Its second word, which is more fields or a literal.
    pub fn second(&mut self) -> Option<u32> {
        self.len = 2;
        self.words.get(1).copied()
    }

    /// Checks the registers that a load fills, and gives their numbers as operands.
    pub fn registers(&self, first: u32, count: u32) -> Option<Range<u32>> {
        let limit = match first {
            0..102 => 102,
            VCC..108 => 108,
            EXEC..128 => 128,
            VGPR.. => VGPR + self.vgprs as u32,
            _ => return None,
        };
        let is_aligned = count < 2 || first.is_multiple_of(2);
        (first + count <= limit && is_aligned).then_some(first..first + count)
    }

    /// The same for any other use.
    pub fn need(&mut self, first: u32, count: u32) -> Option<()> {
        self.needs.add(self.registers(first, count)?);
        Some(())
    }

    pub fn vector_registers(&mut self, first: u32, count: u32) -> Option<usize> {
        self.need(VGPR + first, count).map(|()| first as usize)
    }

    pub fn scalar_register(&mut self, number: u32, of: Type) -> Option<Uniform> {
        match of.registers() {
            0 => Some(Uniform::Constant(0)),
            1 => self.need(number, 1).map(|()| Uniform::Register(number)),
            _ => self.need(number, 2).map(|()| Uniform::Pair(number)),
        }
    }

    pub fn uniform(&mut self, code: u32, of: Type) -> Option<Uniform> {
        const FLOATS: [f32; 8] = [0.5, -0.5, 1.0, -1.0, 2.0, -2.0, 4.0, -4.0];
        let is_wide = of.registers() == 2;
        let value = match code {
            _ if of == Type::Absent => 0,
            ..128 => return self.scalar_register(code, of),
            128..=192 => u64::from(code - 128),
            193..=208 => (192 - i64::from(code)) as u64,
            235 if is_wide => LDS_APERTURE,
            240..248 if is_wide => f64::from(FLOATS[code as usize - 240]).to_bits(),
            240..248 if of != Type::B16 => FLOATS[code as usize - 240].to_bits().into(),
            LITERAL if of == Type::F64 => u64::from(self.second()?) << 32,
            LITERAL if of == Type::I64 => self.second()? as i32 as u64,
            LITERAL => self.second()?.into(),
            _ => return None,
        };
        Some(Uniform::Constant(if is_wide { value } else { (value as u32).into() }))
    }

    pub fn source(&mut self, code: u32, of: Type) -> Option<Source> {
        match code.checked_sub(VGPR).filter(|_| ![Type::Absent, Type::Mask].contains(&of)) {
            Some(first) => self.vector_registers(first, of.registers()).map(Source::Rows),
            None => self.uniform(code, of).map(Source::Uniform),
        }
    }
}
