//! Decodes the formats of vector instructions: VOP1, VOP2, VOPC, their SDWA forms, and VOP3.

use crate::decoder::{Decoder, LITERAL, field};
use crate::instruction::Action;
use crate::operand::{Source, Type, Uniform};
use crate::vector::{Modifiers, Part, Vector};
use crate::vector_rules::{DIV_FMAS, FMAC, FMAMK, rule};
use crate::wave::{VCC, VGPR};

/// The first source that says that an SDWA word follows.
const SDWA: u32 = 249;
const READFIRSTLANE: u32 = 0x142;
const READLANE: u32 = 0x289;
const WRITELANE: u32 = 0x28a;

/// An instruction in any of the formats. Its opcode is the one that it has in VOP3.
#[derive(Default)]
struct Fields {
    opcode: u32,
    clamps: bool,
    sources: [u32; 3],
    modifiers: [Modifiers; 3],
    result: u32,
    result_part: Option<Part>,
    mask_source: u32,
    mask_result: u32,
}

impl Fields {
    fn action(mut self, decoder: &mut Decoder) -> Option<Action> {
        let rule = rule(self.opcode, self.clamps)?;
        if FMAC.contains(&self.opcode) {
            self.sources[2] = VGPR + self.result;
        }
        if DIV_FMAS.contains(&self.opcode) {
            self.mask_source = VCC;
        }
        let mut source = |code, modifiers: Modifiers, of| {
            let has_sign = [Type::F32, Type::F64].contains(&of);
            let is_allowed = of == Type::Absent || has_sign || !(modifiers.abs || modifiers.neg);
            decoder.source(code, of).filter(|_| is_allowed).map(|source| (source, modifiers))
        };
        let mut nth =
            |nth: usize| source(self.sources[nth], self.modifiers[nth], rule.sources[nth]);
        let [a, b, c] = [nth(0)?, nth(1)?, nth(2)?];
        let sources = [a, b, c, source(self.mask_source, Modifiers::default(), rule.sources[3])?];
        let result = match rule.result {
            Type::Absent => 0,
            of => decoder.vector_registers(self.result, of.registers())?,
        };
        let mask = decoder.scalar_register(self.mask_result, rule.mask)?;
        let result_part = self.result_part;
        Some(Action::Vector(Box::new(Vector { rule, sources, result, result_part, mask })))
    }

    fn read_sdwa(&mut self, word: u32, is_comparison: bool) -> Option<()> {
        let is_set = |bit: u32| word >> bit & 1 == 1;
        let part = |select, is_signed| match select {
            0..4 => Some(Some(Part { shift: 8 * select, bits: 8, is_signed })),
            4..6 => Some(Some(Part { shift: 16 * (select - 4), bits: 16, is_signed })),
            6 => Some(None),
            _ => None,
        };
        self.sources[0] = VGPR + field(word, 0..8);
        for (nth, at) in [16, 24].into_iter().enumerate() {
            let part = part(field(word, at..at + 3), is_set(at + 3))?;
            self.modifiers[nth] = Modifiers { part, neg: is_set(at + 4), abs: is_set(at + 5) };
            self.sources[nth] -= if is_set(at + 7) { VGPR } else { 0 };
        }
        if is_comparison {
            self.mask_result = if is_set(15) { field(word, 8..15) } else { VCC };
            return Some(());
        }
        self.result_part = part(field(word, 8..11), false)?;
        // No other use for the rest of the result, no clamp and no scaling.
        (field(word, 11..16) == 0).then_some(())
    }
}

fn read_lane(decoder: &mut Decoder, [to, from]: [u32; 2], lane: Option<Uniform>) -> Option<Action> {
    let Source::Rows(row) = decoder.source(from, Type::B32)? else { return None };
    Some(Action::ReadLane { to: decoder.scalar_register(to, Type::B32)?, row, lane })
}

pub fn short(decoder: &mut Decoder) -> Option<Action> {
    let (first, second, result) =
        (decoder.field(0..9), decoder.field(9..17), decoder.field(17..25));
    let opcode = match decoder.field(25..31) {
        0x3f => 0x140 + second,
        0x3e => result,
        opcode => 0x100 + opcode,
    };
    let sources = match opcode {
        READFIRSTLANE => return read_lane(decoder, [result, first], None),
        FMAMK => [first, LITERAL, VGPR + second],
        _ => [first, VGPR + second, 0],
    };
    let mut fields =
        Fields { opcode, sources, result, mask_source: VCC, mask_result: VCC, ..Fields::default() };
    if first == SDWA {
        fields.read_sdwa(decoder.second()?, opcode < 0x100)?;
    }
    fields.action(decoder)
}

pub fn long(decoder: &mut Decoder) -> Option<Action> {
    let (opcode, result, second) = (decoder.field(16..26), decoder.field(0..8), decoder.second()?);
    let sources = [0, 9, 18].map(|at| field(second, at..at + 9));
    if sources.contains(&LITERAL) || field(second, 27..29) != 0 {
        return None;
    }
    if let READLANE | WRITELANE = opcode {
        let lane = decoder.uniform(sources[1], Type::B32)?;
        if opcode == READLANE {
            return read_lane(decoder, [result, sources[0]], Some(lane));
        }
        let (from, row) =
            (decoder.uniform(sources[0], Type::B32)?, decoder.vector_registers(result, 1)?);
        return Some(Action::WriteLane { from, row, lane });
    }
    let clamps = decoder.field(15..16) == 1;
    // With two results, the mask's register takes the place of `abs` and `op_sel`.
    let rule = rule(opcode, clamps)?;
    let (mask_result, abs) = match (rule.result, rule.mask, decoder.field(8..15)) {
        (Type::B32 | Type::U64 | Type::F32 | Type::F64, Type::Mask, register) => (register, 0),
        (_, _, abs @ ..8) => (result, abs),
        _ => return None,
    };
    let modifiers = [0, 1, 2].map(|nth| Modifiers {
        part: None,
        abs: abs >> nth & 1 == 1,
        neg: second >> (29 + nth) & 1 == 1,
    });
    let mask_source = sources[2];
    Fields {
        opcode,
        clamps,
        sources,
        modifiers,
        result,
        result_part: None,
        mask_source,
        mask_result,
    }
    .action(decoder)
}
