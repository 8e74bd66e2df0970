//! The arithmetic of one lane: an operator and the step that finishes it.

use std::ops::{BitAnd, BitOr, BitXor};

/// A type that folds compute in.
pub trait Number: Copy + Default {
    fn sum(self, other: Self) -> Self;
    fn product(self, other: Self) -> Self;
    fn greater(self, other: Self) -> Self;
    fn lesser(self, other: Self) -> Self;
    /// `divisor` is from 1 to 2<sup>24</sup>.
    fn quotient(self, divisor: u32) -> Self;
    fn from_low_bits(bits: u64) -> Self;
}

macro_rules! integers {
    ($($name:ty),+: |$dividend:ident, $divisor:ident| $quotient:expr) => {$(
        impl Number for $name {
            #[inline(always)]
            fn sum(self, other: Self) -> Self {
                self.wrapping_add(other)
            }
            #[inline(always)]
            fn product(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }
            #[inline(always)]
            fn greater(self, other: Self) -> Self {
                if self > other { self } else { other }
            }
            #[inline(always)]
            fn lesser(self, other: Self) -> Self {
                if self < other { self } else { other }
            }
            #[inline(always)]
            fn quotient(self, $divisor: u32) -> Self {
                let $dividend = self;
                $quotient
            }
            #[inline(always)]
            fn from_low_bits(bits: u64) -> Self {
                bits as Self
            }
        }
    )+};
}

// Only floats have vector division. Where one holds both operands exactly, rounding never carries
// their quotient up to the next integer, so truncating it is exact.
integers!(i8, u8, i16, u16: |dividend, divisor| {
    // SAFETY: the divisor is at least 1, so the quotient is no greater than the dividend.
    unsafe { (f32::from(dividend) / divisor as f32).to_int_unchecked::<i32>() as Self }
});
integers!(i32, u32: |dividend, divisor| {
    // SAFETY: the divisor is at least 1, so the quotient is no greater than the dividend.
    unsafe { (f64::from(dividend) / f64::from(divisor)).to_int_unchecked() }
});
integers!(i64, u64: |dividend, divisor| dividend / Self::from(divisor));

macro_rules! floats {
    ($($name:ty),+) => {$(
        impl Number for $name {
            #[inline(always)]
            fn sum(self, other: Self) -> Self {
                self + other
            }
            #[inline(always)]
            fn product(self, other: Self) -> Self {
                self * other
            }
            #[inline(always)]
            fn greater(self, other: Self) -> Self {
                -(-self).lesser(-other)
            }
            #[inline(always)]
            fn lesser(self, other: Self) -> Self {
                // The two differ only for zeros and NaNs, where their union is -0 or a NaN.
                let one_way = if self < other { self } else { other };
                let other_way = if other < self { other } else { self };
                Self::from_bits(one_way.to_bits() | other_way.to_bits())
            }
            #[inline(always)]
            fn quotient(self, divisor: u32) -> Self {
                self / divisor as Self
            }
            #[inline(always)]
            fn from_low_bits(bits: u64) -> Self {
                Self::from_bits(bits as _)
            }
        }
    )+};
}
floats!(f32, f64);

/// What a fold computes.
pub trait Rule<T> {
    /// Whether it is worth the code of loops for exactly two sources.
    const IS_COMMON: bool = false;

    fn combine(folded: T, next: T) -> T;

    #[inline(always)]
    fn finish(folded: T, _operand: u64) -> T {
        folded
    }
}

macro_rules! rule {
    ($(#[$doc:meta])* $name:ident: $bound:path, $combine:path $(, $($more:tt)+)?) => {
        $(#[$doc])*
        pub struct $name;

        impl<T: $bound> Rule<T> for $name {
            #[inline(always)]
            fn combine(folded: T, next: T) -> T {
                $combine(folded, next)
            }

            $($($more)+)?
        }
    };
}

rule!(Sum: Number, T::sum, const IS_COMMON: bool = true;);
rule!(Prod: Number, T::product);
rule!(Max: Number, T::greater);
rule!(Min: Number, T::lesser);
rule!(And: BitAnd<Output = T>, T::bitand);
rule!(Or: BitOr<Output = T>, T::bitor);
rule!(Xor: BitXor<Output = T>, T::bitxor);
rule!(
    /// Its operand is the divisor.
    DividedSum: Number, T::sum,
    #[inline(always)]
    fn finish(folded: T, divisor: u64) -> T {
        folded.quotient(divisor as u32)
    }
);
rule!(
    /// Its operand is the bits of the factor, already widened.
    MultipliedSum: Number, T::sum,
    #[inline(always)]
    fn finish(folded: T, factor: u64) -> T {
        folded.product(T::from_low_bits(factor))
    }
);
