//! Element types, and the arithmetic that is the same on every backend.

use std::num::NonZeroU32;

crate::keywords! {
    /// An element type. The first twelve have NCCL's numbers.
    #[non_exhaustive]
    pub enum DataType ("data type") {
        /// 8-bit signed integer.
        I8 = "i8",
        /// 8-bit unsigned integer.
        U8 = "u8",
        /// 32-bit signed integer.
        I32 = "i32",
        /// 32-bit unsigned integer.
        U32 = "u32",
        /// 64-bit signed integer.
        I64 = "i64",
        /// 64-bit unsigned integer.
        U64 = "u64",
        /// IEEE 754 binary16.
        F16 = "f16",
        /// IEEE 754 binary32.
        F32 = "f32",
        /// IEEE 754 binary64.
        F64 = "f64",
        /// bfloat16: the upper half of an `f32`.
        Bf16 = "bf16",
        /// 8-bit float with 4 exponent and 3 mantissa bits. It has no infinity, and ends at 448.
        F8E4M3 = "f8e4m3",
        /// 8-bit float with 5 exponent and 2 mantissa bits. Its finite values end at 57,344.
        F8E5M2 = "f8e5m2",
        /// 16-bit signed integer.
        I16 = "i16",
        /// 16-bit unsigned integer.
        U16 = "u16",
    }
}

impl DataType {
    /// Whether a backend knows it without saying so.
    pub(crate) const fn is_in_first_release(self) -> bool {
        (self as u8) < 14
    }

    /// The size of one element in bytes.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 | Self::F8E4M3 | Self::F8E5M2 => 1,
            Self::I16 | Self::U16 | Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }

    /// Whether this is a floating-point type.
    #[inline]
    pub const fn is_float(self) -> bool {
        self.canonical_nan().is_some()
    }

    /// The bits of the only NaN that a fold writes, or `None` for an integer type.
    #[inline]
    pub const fn canonical_nan(self) -> Option<u64> {
        match self {
            Self::F8E4M3 => Some(0x7f),
            Self::F8E5M2 => Some(0x7e),
            Self::F16 => Some(0x7e00),
            Self::Bf16 => Some(0x7fc0),
            Self::F32 => Some(0x7fc0_0000),
            Self::F64 => Some(0x7ff8_0000_0000_0000),
            _ => None,
        }
    }
}

crate::keywords! {
    /// How a fold combines two values.
    #[non_exhaustive]
    pub enum Operator ("operator") {
        /// Addition.
        Sum = "sum",
        /// Multiplication.
        Prod = "prod",
        /// The greater value: NaN if either is, and +0 above -0.
        Max = "max",
        /// The lesser value: NaN if either is, and -0 below +0.
        Min = "min",
        /// Bitwise and, on integers.
        And = "and",
        /// Bitwise or, on integers.
        Or = "or",
        /// Bitwise exclusive or, on integers.
        Xor = "xor",
    }
}

impl Operator {
    /// Whether the operator is defined on `data_type`.
    #[inline]
    pub const fn supports(self, data_type: DataType) -> bool {
        !(matches!(self, Self::And | Self::Or | Self::Xor) && data_type.is_float())
    }
}

/// One element of some [`DataType`]: its bits, zero-extended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Scalar(pub u64);

impl Scalar {
    /// Reads an element from its bytes in memory.
    ///
    /// # Panics
    ///
    /// If there are more than 8 bytes.
    pub fn from_bytes(element: &[u8]) -> Self {
        let mut bits = [0; 8];
        bits[..element.len()].copy_from_slice(element);
        Self(u64::from_le_bytes(bits))
    }
}

/// One fold of an average, which cannot overflow.
///
/// An average may take several folds. Each but the last gives a *partial* result: the sum of its `w`
/// inputs, divided by the least power of two that is at least `w`. A later fold multiplies that back.
///
/// For floats, a fold computes this in the type that it widens to:
///
/// 1. It adds up the sources, left to right, each times two to its [exponent](Self::exponent), and
///    divides by the [divisor](Self::divisor).
/// 2. If that sum is not finite, it starts again with every exponent lower by
///    [`HEADROOM`](Self::HEADROOM), and multiplies the quotient by two to that power.
/// 3. If the sum is now finite, a result beyond the element type's range becomes its largest value.
/// 4. It narrows as any fold does, except that a partial result keeps the infinities of `f8e5m2`.
///
/// Integers take one fold, with no exponents and a divisor of at least the number of sources. It
/// divides their exact sum toward zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Average(u64);

impl Average {
    /// The most inputs that an average has, and so the largest divisor.
    pub const MAX_INPUTS: u32 = 1 << 14;
    /// Only so many sources, the first ones, can be partial results.
    pub const MAX_PARTIALS: usize = 12;
    /// A sum that is scaled down by this power of two cannot overflow.
    pub const HEADROOM: i32 = 20;

    const PARTIAL: u64 = 1 << 15;

    /// The one fold over so many inputs, or `None` if they are none or too many.
    #[inline]
    pub fn of(inputs: u32) -> Option<Self> {
        (1..=Self::MAX_INPUTS).contains(&inputs).then_some(Self(inputs.into()))
    }

    /// The fold of sources that each hold so many inputs, or `None` if that is beyond the limits.
    pub fn new(weights: impl IntoIterator<Item = u32>, is_partial: bool) -> Option<Self> {
        let (mut inputs, mut exponents) = (0u32, 0);
        for (source, weight) in weights.into_iter().enumerate() {
            inputs = inputs.checked_add(weight).filter(|&it| it <= Self::MAX_INPUTS)?;
            match weight.next_power_of_two().ilog2() {
                0 => {}
                _ if source >= Self::MAX_PARTIALS => return None,
                exponent => exponents |= u64::from(exponent) << (4 * source),
            }
        }
        let Self(whole) = Self::of(inputs)?;
        let low = if is_partial { whole.next_power_of_two() | Self::PARTIAL } else { whole };
        Some(Self(exponents << 16 | low))
    }

    /// What the sum is divided by.
    #[inline]
    pub const fn divisor(self) -> u32 {
        (self.0 % Self::PARTIAL) as u32
    }

    /// Whether another fold will read the result.
    #[inline]
    pub const fn is_partial(self) -> bool {
        self.0 & Self::PARTIAL != 0
    }

    /// The power of two that the source at this position is multiplied by.
    #[inline]
    pub const fn exponent(self, source: usize) -> i32 {
        if source < Self::MAX_PARTIALS { (self.0 >> (16 + 4 * source) & 15) as i32 } else { 0 }
    }

    /// Whether any source's exponent is above zero.
    #[inline]
    pub const fn has_exponents(self) -> bool {
        self.0 >> 16 != 0
    }

    /// From the lowest bit: 15 for the divisor, one that marks a partial result, and 4 for each exponent.
    #[inline]
    pub const fn to_bits(self) -> u64 {
        self.0
    }

    /// Undoes [`to_bits`](Self::to_bits). It is `None` if the divisor is out of range.
    #[inline]
    pub fn from_bits(bits: u64) -> Option<Self> {
        Self::of(Self(bits).divisor()).map(|_| Self(bits))
    }
}

impl Default for Average {
    /// That of one input.
    fn default() -> Self {
        Self(1)
    }
}

/// What happens to a fold's result before it is narrowed and stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// Nothing.
    Keep,
    /// Division: toward zero for integers, however narrow, and correctly rounded for floats.
    /// The divisor is at most 2<sup>24</sup>, so that an `f32` holds it exactly. The sum before it can
    /// overflow, so collectives use [`Average`](Self::Average).
    Divide(NonZeroU32),
    /// Multiplication by an element of the fold's type.
    Multiply(Scalar),
    /// An average, which also has its own rules for the sum. A device gets one only if it
    /// [says that it can](crate::Device::can_average).
    Average(Average),
}

/// One fold: `narrow(finish(((s0 op s1) op s2) op ...))` for each element, over one or more sources.
///
/// - Integers wrap at their own width, before any division.
/// - `f16`, `bf16` and the 8-bit floats widen to `f32`, and round to nearest even once, at the end.
/// - The 8-bit floats saturate: a result beyond the finite range, an infinity included, becomes the
///   largest finite value of its sign.
/// - Subnormals are kept, whatever mode the calling thread has set, and nothing is fused.
/// - An [`Average`] adds to these rules.
/// - A NaN result is written as [`DataType::canonical_nan`], even from a single source.
///
/// It will gain no field: new arithmetic comes as a new type, operator or finish.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reduction {
    /// The type of every source and destination.
    pub data_type: DataType,
    /// Combines the sources, left to right. It must [support](Operator::supports) the type.
    pub operator: Operator,
    /// The last step. Anything but [`Finish::Keep`] goes only with [`Operator::Sum`].
    pub finish: Finish,
}
