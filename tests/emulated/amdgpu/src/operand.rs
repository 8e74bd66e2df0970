//! What an instruction takes a register or a constant for.

use half::f16;

use crate::wave::Wave;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Type {
    /// There is no such operand.
    Absent,
    B16,
    B32,
    U64,
    I64,
    F32,
    F64,
    /// A bit for each lane, in two scalar registers.
    Mask,
}

impl Type {
    /// How many registers it takes.
    pub fn registers(self) -> u32 {
        match self {
            Self::Absent => 0,
            Self::B16 | Self::B32 | Self::F32 => 1,
            Self::U64 | Self::I64 | Self::F64 | Self::Mask => 2,
        }
    }
}

/// One lane's operand or result. A narrow result is extended with zeros.
pub trait Value: Copy + 'static {
    const TYPE: Type;
    fn from_bits(bits: u64) -> Self;
    fn bits(self) -> u64;
}

macro_rules! values {
    ($($value:ty: $type:ident, $read:expr, $write:expr;)*) => {$(
        impl Value for $value {
            const TYPE: Type = Type::$type;
            #[inline(always)]
            fn from_bits(bits: u64) -> Self {
                $read(bits)
            }
            #[inline(always)]
            fn bits(self) -> u64 {
                $write(self).into()
            }
        }
    )*};
}

values! {
    (): Absent, |_| (), |()| 0_u8;
    bool: Mask, |bits| bits as u32 != 0, |it| u32::from(it).wrapping_neg();
    u16: B16, |bits| bits as u16, |it| it;
    i16: B16, |bits| bits as i16, |it| it as u16;
    f16: B16, |bits| f16::from_bits(bits as u16), f16::to_bits;
    u32: B32, |bits| bits as u32, |it| it;
    i32: B32, |bits| bits as i32, |it| it as u32;
    f32: F32, |bits| f32::from_bits(bits as u32), f32::to_bits;
    u64: U64, |bits| bits, |it| it;
    i64: I64, |bits| bits as i64, |it| it as u64;
    f64: F64, f64::from_bits, f64::to_bits;
}

/// An operand that is the same for all lanes.
#[derive(Clone, Copy)]
pub enum Uniform {
    Register(u32),
    Pair(u32),
    Constant(u64),
}

impl Uniform {
    #[inline(always)]
    pub fn read(self, wave: &Wave) -> u64 {
        match self {
            Self::Register(number) => wave.sgprs[number as usize % 128].into(),
            Self::Pair(first) => wave.pair(first),
            Self::Constant(value) => value,
        }
    }

    /// A constant discards it.
    #[inline(always)]
    pub fn write(self, wave: &mut Wave, value: u64) {
        match self {
            Self::Register(number) => wave.sgprs[number as usize % 128] = value as u32,
            Self::Pair(first) => wave.set_pair(first, value),
            Self::Constant(_) => {}
        }
    }
}

#[derive(Clone, Copy)]
pub enum Source {
    Uniform(Uniform),
    /// The first of its vector registers.
    Rows(usize),
}
