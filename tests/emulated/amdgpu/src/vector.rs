//! Runs the vector instructions, which apply one rule to each enabled lane.

use emulated_simt::interpreter::vectorised;

use crate::operand::{Source, Type, Uniform, Value};
use crate::wave::{Row, WAVE, Wave};

/// The low and high halves of three sources, and then a mask's bits.
type Inputs<'a> = [[&'a Row; 2]; 4];
/// The result's halves, and a mask's bits.
type Outputs = [Row; 3];
type Loop = dyn Fn(&Inputs, &mut Outputs) + Send + Sync;

/// What an opcode does, in any format.
pub struct Rule {
    pub sources: [Type; 4],
    pub result: Type,
    /// Whether it also gives a mask, as a comparison or a carry does.
    pub mask: Type,
    apply: Box<Loop>,
}

#[inline(always)]
fn read<T: Value>([low, high]: [&Row; 2], lane: usize) -> T {
    T::from_bits(u64::from(high.0[lane]) << 32 | u64::from(low.0[lane]))
}

impl Rule {
    /// `M` and `N` are `bool` or `()`, and any other may be `()` too.
    pub fn new<A: Value, B: Value, C: Value, M: Value, R: Value, N: Value>(
        rule: impl Fn(A, B, C, M) -> (R, N) + Send + Sync + 'static,
    ) -> Self {
        let apply = move |&[a, b, c, m]: &Inputs, outputs: &mut Outputs| {
            vectorised(|| {
                // Being local, these cannot overlap the inputs, so the loop is vectorised.
                let mut local = [Row([0; WAVE]); 3];
                for lane in 0..WAVE {
                    let (result, bit) =
                        rule(read(a, lane), read(b, lane), read(c, lane), read(m, lane));
                    local[0].0[lane] = result.bits() as u32;
                    local[1].0[lane] = (result.bits() >> 32) as u32;
                    local[2].0[lane] = bit.bits() as u32;
                }
                let count = R::TYPE.registers() as usize;
                outputs[..count].copy_from_slice(&local[..count]);
                if N::TYPE == Type::Mask {
                    outputs[2] = local[2];
                }
            });
        };
        let sources = [A::TYPE, B::TYPE, C::TYPE, M::TYPE];
        Self { sources, result: R::TYPE, mask: N::TYPE, apply: Box::new(apply) }
    }
}

/// The part of a register that SDWA selects.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Part {
    pub shift: u32,
    pub bits: u32,
    pub is_signed: bool,
}

/// What is done to a source before the rule sees it, in this order.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Modifiers {
    pub part: Option<Part>,
    pub abs: bool,
    pub neg: bool,
}

impl Modifiers {
    /// `row` is the source's last register, which has its sign.
    #[inline(always)]
    fn apply(self, row: &mut Row) {
        if let Some(Part { shift, bits, is_signed }) = self.part {
            let keep = if is_signed { u32::MAX } else { u32::MAX >> (32 - bits) };
            for cell in &mut row.0 {
                *cell = ((*cell << (32 - shift - bits)) as i32 >> (32 - bits)) as u32 & keep;
            }
        }
        let (cleared, flipped) = (u32::from(self.abs) << 31, u32::from(self.neg) << 31);
        row.0.iter_mut().for_each(|cell| *cell = *cell & !cleared ^ flipped);
    }
}

pub struct Vector {
    pub rule: Rule,
    pub sources: [(Source, Modifiers); 4],
    pub result: usize,
    /// The rest of the register is cleared.
    pub result_part: Option<Part>,
    pub mask: Uniform,
}

/// Where an instruction's inputs and outputs are kept while it runs.
pub struct Temporaries {
    inputs: [[Row; 2]; 4],
    outputs: Outputs,
}

impl Default for Temporaries {
    fn default() -> Self {
        Self { inputs: [[Row::JUNK; 2]; 4], outputs: [Row::JUNK; 3] }
    }
}

impl Vector {
    #[inline(always)]
    fn input<'a>(&self, nth: usize, wave: &'a Wave, spare: &'a mut [Row; 2]) -> [&'a Row; 2] {
        let ((source, modifiers), of) = (self.sources[nth], self.rule.sources[nth]);
        let last = usize::from(of.registers() == 2);
        let is_modified = modifiers != Modifiers::default();
        match source {
            _ if of == Type::Absent => return [&spare[0]; 2],
            Source::Rows(first) if !is_modified => {
                return [&wave.vgprs[first], &wave.vgprs[first + last]];
            }
            Source::Rows(first) => {
                spare[..=last].copy_from_slice(&wave.vgprs[first..=first + last])
            }
            Source::Uniform(mask) if of == Type::Mask => spare[0].spread(mask.read(wave)),
            Source::Uniform(value) => {
                let value = value.read(wave);
                spare[0].0.fill(value as u32);
                if last == 1 {
                    spare[1].0.fill((value >> 32) as u32);
                }
            }
        }
        if is_modified {
            modifiers.apply(&mut spare[last]);
        }
        [&spare[0], &spare[1]]
    }

    #[inline(always)]
    pub fn run(
        &self,
        wave: &mut Wave,
        Temporaries { inputs: [a, b, c, m], outputs }: &mut Temporaries,
    ) {
        let exec = wave.exec();
        let inputs = [
            self.input(0, wave, a),
            self.input(1, wave, b),
            self.input(2, wave, c),
            self.input(3, wave, m),
        ];
        (self.rule.apply)(&inputs, outputs);
        if let Some(Part { shift, bits, .. }) = self.result_part {
            outputs[0]
                .0
                .iter_mut()
                .for_each(|cell| *cell = (*cell & u32::MAX >> (32 - bits)) << shift);
        }
        if self.rule.mask == Type::Mask {
            self.mask.write(wave, outputs[2].gather() & exec);
        }
        let rows = &mut wave.vgprs[self.result..][..self.rule.result.registers() as usize];
        for (row, output) in rows.iter_mut().zip(&*outputs) {
            if exec == u64::MAX {
                *row = *output;
                continue;
            }
            m[0].spread(exec);
            for ((cell, new), enabled) in row.0.iter_mut().zip(&output.0).zip(&m[0].0) {
                *cell ^= (*cell ^ new) & enabled;
            }
        }
    }
}
