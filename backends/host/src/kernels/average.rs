//! The folds of an [`Average`], whose bits are their operand.

use std::mem::transmute_copy;
use std::ops::{Add, Neg};

use anyccl_hal::Average;

use super::element::{Bf16, Element, F8E4M3, F8E5M2, F16, F32, F64};
use super::fold::{Fold, keep_loop_scalar, load};
use super::lines::Line;
use super::path::{Path, lanes};
use super::rule::Number;

/// Integers.
pub struct Exact;

/// `$sum` holds the sum of [`Average::MAX_INPUTS`] elements exactly. Where that is a float, for the
/// sake of vector division, rounding never carries a quotient up to the next integer.
macro_rules! integers {
    ($($name:ty),+ => $sum:ty, |$quotient:ident| $truncate:expr) => {$(
        impl Fold<$name> for Exact {
            const IS_COMMON: bool = false;
            type Fallback = Self;

            #[inline(always)]
            unsafe fn block<P: Path, const N: usize>(
                sources: &[*const u8],
                offset: usize,
                operand: u64,
            ) -> Option<[$name; N]> {
                // SAFETY: the caller vouches for the CPU, the blocks and the operand. The divisor is
                // at least the number of sources, so the type holds the quotient.
                unsafe {
                    let divisor = Average::from_bits(operand).unwrap_unchecked().divisor() as $sum;
                    let mut sum = [<$sum>::default(); N];
                    for source in sources {
                        keep_loop_scalar();
                        let next = load::<P, $name, N>(source.add(offset));
                        sum = lanes!(N, |lane| sum[lane] + <$sum>::from(next[lane]));
                    }
                    Some(lanes!(N, |lane| {
                        let $quotient = sum[lane] / divisor;
                        $truncate
                    }))
                }
            }
        }
    )+};
}
integers!(i8, u8 => f32, |quotient| quotient.to_int_unchecked::<i32>() as _);
integers!(i16, u16 => f64, |quotient| quotient.to_int_unchecked::<i32>() as _);
integers!(i32, u32 => f64, |quotient| quotient.to_int_unchecked());
integers!(i64 => i128, |quotient| quotient as _);
integers!(u64 => u128, |quotient| quotient as _);

/// A floating-point type.
pub trait Float:
    Element<Stored: Into<u64> + Default + From<bool> + Add<Output = Self::Stored>, Wide: Real>
{
    /// The bits of its largest finite value.
    const LARGEST: Self::Stored;
}

macro_rules! floats {
    ($($name:ty: $largest:expr),+) => {$(
        impl Float for $name {
            const LARGEST: Self::Stored = $largest;
        }
    )+};
}
floats!(F8E4M3: 0x7e, F8E5M2: 0x7b, F16: 0x7bff, Bf16: 0x7f7f, F32: f32::MAX.to_bits(), F64: f64::MAX.to_bits());

/// A type that floats are folded in.
pub trait Real: Number + Neg<Output = Self> + PartialOrd {
    fn power_of_two(exponent: i32) -> Self;
    fn is_finite(self) -> bool;
}

macro_rules! reals {
    ($($name:ty),+) => {$(
        impl Real for $name {
            #[inline(always)]
            fn power_of_two(exponent: i32) -> Self {
                let field = (exponent + Self::MAX_EXP - 1) as u64;
                Self::from_low_bits(field << (Self::MANTISSA_DIGITS - 1))
            }
            #[inline(always)]
            fn is_finite(self) -> bool {
                self.is_finite()
            }
        }
    )+};
}
reals!(f32, f64);

/// Floats, at little more than the cost of a sum while the results are in range. Without `SCALES`
/// no source has an exponent, and without `DIVIDES` the divisor is a power of two. Branching on
/// those within a loop would spoil how it is vectorised.
pub struct Quick<const SCALES: bool, const DIVIDES: bool>;

impl<E: Float, const SCALES: bool, const DIVIDES: bool> Fold<E> for Quick<SCALES, DIVIDES> {
    const IS_COMMON: bool = true;
    type Fallback = Careful;

    #[inline(always)]
    unsafe fn block<P: Path, const N: usize>(
        sources: &[*const u8],
        offset: usize,
        operand: u64,
    ) -> Option<[E::Stored; N]> {
        // SAFETY: the caller vouches for the CPU, the sources and the operand.
        unsafe {
            let average = Average::from_bits(operand).unwrap_unchecked();
            let (sum, divisor) =
                (sum::<P, E, SCALES, N>(sources, offset, average, 0), average.divisor());
            let results = match DIVIDES {
                true => lanes!(N, |lane| sum[lane].quotient(divisor)),
                false => scale(sum, -(divisor.ilog2() as i32)),
            };
            // Whatever needs care, a NaN included, narrows to the largest value or above.
            let stored = E::narrow::<P, N>(results, false);
            if any_reaches::<P, _, N>(stored, E::LARGEST) { None } else { Some(stored) }
        }
    }
}

/// Floats, whatever their values.
pub struct Careful;

impl<E: Float> Fold<E> for Careful {
    const IS_COMMON: bool = false;
    type Fallback = Self;

    #[inline(always)]
    unsafe fn block<P: Path, const N: usize>(
        sources: &[*const u8],
        offset: usize,
        operand: u64,
    ) -> Option<[E::Stored; N]> {
        // SAFETY: the caller vouches for the CPU, the sources and the operand.
        unsafe {
            let average = Average::from_bits(operand).unwrap_unchecked();
            let plain = sum::<P, E, true, N>(sources, offset, average, 0);
            let lowered = sum::<P, E, true, N>(sources, offset, average, Average::HEADROOM);
            let [largest] = E::widen::<P, 1>([E::LARGEST]);
            let results = lanes!(N, |lane| {
                let (sum, headroom) = match plain[lane].is_finite() {
                    true => (plain[lane], 0),
                    false => (lowered[lane], Average::HEADROOM),
                };
                let result = sum.quotient(average.divisor()).product(Real::power_of_two(headroom));
                if sum.is_finite() { result.lesser(largest).greater(-largest) } else { result }
            });
            let stored = E::narrow::<P, N>(results, true);
            if size_of::<E::Stored>() > 1 || !average.is_partial() {
                return Some(stored);
            }
            // An 8-bit float has saturated. Its infinity comes next after its largest value.
            let is_infinite = |result| result > largest || result < -largest;
            Some(lanes!(N, |lane| stored[lane] + is_infinite(results[lane]).into()))
        }
    }
}

/// Adds up the sources: with `SCALES`, each times two to its exponent less `headroom`.
///
/// # Safety
///
/// As for [`Fold::block`].
#[inline(always)]
unsafe fn sum<P: Path, E: Float, const SCALES: bool, const N: usize>(
    sources: &[*const u8],
    offset: usize,
    average: Average,
    headroom: i32,
) -> [E::Wide; N] {
    // SAFETY: there is at least one source, the block is within each, and the CPU has `P`.
    unsafe {
        let (&first, others) = sources.split_first().unwrap_unchecked();
        let first = load::<P, E, N>(first.add(offset));
        let mut sum = if SCALES { scale(first, average.exponent(0) - headroom) } else { first };
        for (index, source) in (1..).zip(others) {
            keep_loop_scalar();
            let next = load::<P, E, N>(source.add(offset));
            let next = if SCALES { scale(next, average.exponent(index) - headroom) } else { next };
            sum = lanes!(N, |lane| sum[lane].sum(next[lane]));
        }
        sum
    }
}

#[inline(always)]
fn scale<T: Real, const N: usize>(values: [T; N], exponent: i32) -> [T; N] {
    let factor = T::power_of_two(exponent);
    lanes!(N, |lane| values[lane].product(factor))
}

/// Whether the magnitude of any of these floats has at least the bits of `limit`.
///
/// # Safety
///
/// The CPU has `P`.
#[inline(always)]
unsafe fn any_reaches<P: Path, T: Copy + Into<u64>, const N: usize>(
    block: [T; N],
    limit: T,
) -> bool {
    let sign = 1 << (8 * size_of::<T>() - 1);
    if size_of_val(&block) != size_of::<Line>() {
        return block.iter().any(|&bits| bits.into() & !sign >= limit.into());
    }
    // Such a magnitude, with what the limit lacks added to it, carries into the sign.
    let in_every_lane = u64::MAX / (sign | (sign - 1));
    // SAFETY: the block is a line's size, and the caller vouches for the CPU.
    unsafe {
        P::any_carries(
            transmute_copy(&block),
            (sign - limit.into()) * in_every_lane,
            sign * in_every_lane,
        )
    }
}
