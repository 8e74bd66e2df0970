//! Block-scaled 8-bit floats and integers, which are the same on every backend.

use crate::DataType;

crate::keywords! {
    /// How sums and averages of floats cross between hosts, and between vendors.
    #[non_exhaustive]
    pub enum Compression ("compression") {
        /// As they are.
        Off = "off",
        /// As 8-bit floats, which keep small values beside large ones.
        Fp8 = "fp8",
        /// As 8-bit integers, which are closer where a block's values have about one size.
        Int8 = "int8",
    }
}

/// The quantized form of one type of float.
///
/// It is a code for each element, then a scale for each block, then zeros up to a multiple of 8 bytes.
/// A code is a sign and 7 bits of magnitude, which stand for a whole number of its block's *steps*. A
/// scale is the biased exponent of that step, which is the least normal `f32` power of two at which no
/// finite element of the block exceeds [`most_steps`](Self::most_steps).
///
/// Elements round to nearest even, and come back as at most their type's largest value. Since steps are
/// powers of two, a value that comes back fits its type exactly, and quantizing it again changes nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Quantization {
    data_type: DataType,
    mantissa_bits: u8,
}

impl Quantization {
    /// The elements that share a scale.
    pub const BLOCK: usize = 32;
    /// The magnitude of an infinity. A NaN's is the next, and has no sign.
    pub const INFINITY: u8 = 0x7e;

    /// `None` if compression is off, or is not for this type.
    #[inline]
    pub const fn new(compression: Compression, data_type: DataType) -> Option<Self> {
        let mantissa_bits = match compression {
            Compression::Off => return None,
            Compression::Fp8 => 3,
            Compression::Int8 => 7,
        };
        match data_type {
            DataType::F32 | DataType::F16 | DataType::Bf16 => {
                Some(Self { data_type, mantissa_bits })
            }
            _ => None,
        }
    }

    /// `f32`, `f16` or `bf16`.
    #[inline]
    pub const fn data_type(self) -> DataType {
        self.data_type
    }

    /// A magnitude is a float with so many, whose smallest subnormal is one step. With 7 it is an integer.
    #[inline]
    pub const fn mantissa_bits(self) -> u32 {
        self.mantissa_bits as u32
    }

    /// What the largest finite magnitude stands for.
    #[inline]
    pub const fn most_steps(self) -> f32 {
        if self.mantissa_bits == 7 { 125.0 } else { 212_992.0 }
    }

    /// The largest finite value of the type.
    #[inline]
    pub const fn largest(self) -> f32 {
        match self.data_type {
            DataType::F16 => 65_504.0,
            DataType::Bf16 => f32::from_bits(0x7f7f_0000),
            _ => f32::MAX,
        }
    }

    /// No element moves by more than this share of its block's largest, unless a step is 2<sup>-126</sup>.
    pub const fn relative_error(self) -> f64 {
        if self.mantissa_bits == 7 { 1.0 / 125.0 } else { 1.0 / 16.0 }
    }

    /// The quantized size of so many bytes of elements. It is no more than those take if padded alike.
    #[inline]
    pub const fn quantized_bytes(self, bytes: usize) -> usize {
        let count = bytes >> self.data_type.size().trailing_zeros();
        (count + count.div_ceil(Self::BLOCK)).next_multiple_of(8)
    }
}

/// A copy from one source, in which every destination gets the quantized values.
///
/// Each end is either plain elements or in the quantized form. No two overlap, except that on the CPU a
/// quantized destination may be exactly a quantized source. On a device, plain ends are aligned to the
/// element, and quantized ones to 8 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QuantizedCopy {
    /// The form.
    pub quantization: Quantization,
    /// Whether the source is plain.
    pub is_source_plain: bool,
    /// So many destinations, the first ones, are.
    pub plain_destinations: usize,
}
