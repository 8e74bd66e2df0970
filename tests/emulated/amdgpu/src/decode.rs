//! Cuts machine code into instructions, and decodes the operands that all formats have in common.
//! What the other modules do not list is refused.

use std::ops::Range;

use crate::access::LDS_APERTURE;
use crate::execute::{Action, Instruction};
use crate::in_flight::RegisterSet;
use crate::operand::{Source, Type, Uniform};
use crate::wave::{EXEC, VCC};
use crate::{scalar, transfers, vector_formats};

/// The number of the first vector register, as an operand.
pub const VGPR: u32 = 256;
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
    len: usize,
    vgprs: usize,
    /// The registers that it must not find a load in flight for.
    pub needs: RegisterSet,
}

impl Decoder<'_> {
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

    fn action(&mut self) -> Option<Action> {
        match (self.field(26..32), self.field(23..32)) {
            (..0x20, _) => vector_formats::short(self),
            (_, 0x17d) => scalar::sop1(self),
            (_, 0x17e) => scalar::sopc(self),
            (_, 0x17f) => scalar::sopp(self),
            (0x2c..0x30, _) => scalar::sopk(self),
            (0x20..0x2c, _) => scalar::sop2(self),
            (0x30, _) => transfers::smem(self),
            (0x34, _) => vector_formats::long(self),
            (0x36, _) => transfers::ds(self),
            (0x37, _) => transfers::flat(self),
            (0x38, _) => transfers::mubuf(self),
            _ => None,
        }
    }
}

/// Decodes a function that lies at `start`, and may use so many vector registers.
pub fn decode(text: &[u8], start: u32, vgprs: usize) -> Result<Vec<Instruction>, String> {
    let words: Vec<_> = text.as_chunks().0.iter().map(|&it| u32::from_le_bytes(it)).collect();
    let (mut code, mut at) = (Vec::new(), 0);
    while at < words.len() {
        let address = start.wrapping_add(4 * at as u32);
        let mut decoder =
            Decoder { address, words: &words[at..], len: 1, vgprs, needs: RegisterSet::default() };
        let Some(action) = decoder.action() else {
            return Err(format!(
                "the instruction {:08X} at {address:#x} is not supported",
                words[at]
            ));
        };
        code.push(Instruction { address, needs: decoder.needs, action });
        at += decoder.len;
    }
    let addresses: Vec<_> = code.iter().map(|it| it.address).collect();
    for Instruction { address, action, .. } in &mut code {
        if let Action::Branch { target, .. } = action {
            let wanted = address.wrapping_add_signed(4 + 4 * i32::from(*target as i16));
            let found = addresses.binary_search(&wanted);
            *target = found.map_err(|_| format!("the branch at {address:#x} has no target"))?;
        }
    }
    Ok(code)
}

/// A write-back and then an invalidation make one fence that acquires and releases. This counts those,
/// and leaves each one's work to its first half.
pub fn pair_fences(code: &mut [Instruction], dropped: Option<usize>) -> usize {
    let mut actions: Vec<_> = code.iter_mut().map(|it| &mut it.action).collect();
    actions.retain(|it| !matches!(it, Action::Wait { .. }));
    let mut count = 0;
    for index in 1..actions.len() {
        if let [Action::WriteBack(first), Action::Invalidate(second)] = &actions[index - 1..=index]
            && first == second
        {
            *actions[index] = Action::Nothing;
            if dropped == Some(count) {
                *actions[index - 1] = Action::Nothing;
            }
            count += 1;
        }
    }
    count
}
