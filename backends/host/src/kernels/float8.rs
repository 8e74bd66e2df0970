//! Sums, maxima and minima of 8-bit floats, with no conversion instruction and no shuffle.
//!
//! Every function here requires that the CPU has its vectors.

use std::mem::transmute_copy;

use super::average::Float;
use super::element::{F8E4M3, F8E5M2};
use super::fold::{Lanewise, keep_loop_scalar};
use super::loops::Fold;
use super::path::{LINE_BYTES, Line, Path};
use super::rule::{Max, Min, Rule, Sum};
use super::vector::Vector;

const EVERY_BYTE: u32 = 0x0101_0101;
const SIGNS: u32 = 0x80 * EVERY_BYTE;
/// No sum of so many has a magnitude whose bits overflow a byte.
const MOST_SOURCES: usize = 1 << 15;

pub trait Float8: Float<Stored = u8, Wide = f32> {
    const MANTISSA_BITS: u32;
}

impl Float8 for F8E4M3 {
    const MANTISSA_BITS: u32 = 3;
}

impl Float8 for F8E5M2 {
    const MANTISSA_BITS: u32 = 2;
}

/// A [`Rule`] for vectors of finite values, in a form of its own.
pub trait VectorRule: Rule<f32> {
    type Form<V: Vector>;

    unsafe fn enter<E: Float8, V: Vector>(bytes: V) -> Self::Form<V>;
    unsafe fn merge<V: Vector>(folded: Self::Form<V>, next: Self::Form<V>) -> Self::Form<V>;
    unsafe fn leave<E: Float8, V: Vector>(folded: Self::Form<V>) -> V;
}

/// The fold that applies a [`VectorRule`] to whole lines with no NaN or infinity.
pub struct Finite<R>(R);

impl<E: Float8, R: VectorRule> Fold<E> for Finite<R> {
    const IS_COMMON: bool = true;
    type Fallback = Lanewise<R>;

    #[inline(always)]
    unsafe fn block<P: Path, const N: usize>(
        sources: &[*const u8],
        offset: usize,
        operand: u64,
    ) -> Option<[u8; N]> {
        // SAFETY: there is at least one source, the block is within each, and the CPU has `P`. Past the
        // first test, a block is a line, which whole vectors fill.
        unsafe {
            if N != LINE_BYTES {
                return <Lanewise<R> as Fold<E>>::block::<P, N>(sources, offset, operand);
            }
            let (&first, others) = sources.split_first().unwrap_unchecked();
            let (mut line, mut largest): (Line, _) = ([0; _], P::Vector::splat(0));
            let magnitudes = P::Vector::splat(!SIGNS);
            for nth in 0..LINE_BYTES / size_of::<P::Vector>() {
                let of = |source: *const u8| source.add(offset).cast::<P::Vector>().add(nth);
                let first = of(first).read_unaligned();
                let mut folded = R::enter::<E, _>(first);
                largest = largest.max_u8(first.and(magnitudes));
                for &source in others {
                    keep_loop_scalar();
                    let next = of(source).read_unaligned();
                    folded = R::merge(folded, R::enter::<E, _>(next));
                    largest = largest.max_u8(next.and(magnitudes));
                }
                let place = line.as_mut_ptr().cast::<P::Vector>().add(nth);
                place.write_unaligned(R::leave::<E, _>(folded));
            }
            let to_sign = P::Vector::splat(u32::from(0x7f - E::LARGEST) * EVERY_BYTE);
            let is_finite = !largest.add_u32(to_sign).any_sign();
            (is_finite && sources.len() <= MOST_SOURCES).then_some(transmute_copy(&line))
        }
    }
}

/// It adds the `f32`s that have the same fields as the elements.
///
/// Those are the values times one power of two, and are subnormal where the values are. Every partial
/// sum is a multiple of the least of them, so it is rounded just as the true sum would be. Processors
/// add subnormals at full speed, which is not so for multiplication.
impl VectorRule for Sum {
    /// For each byte of a word, the elements in that byte of every word.
    type Form<V: Vector> = [V; 4];

    #[inline(always)]
    unsafe fn enter<E: Float8, V: Vector>(bytes: V) -> [V; 4] {
        // SAFETY: the caller vouches for the CPU.
        unsafe {
            let fields = V::splat(1 << 31 | 0x7f << (23 - E::MANTISSA_BITS));
            let even = bytes.shl_u32(8).shr_i16(1 + E::MANTISSA_BITS);
            let odd = bytes.shr_i16(1 + E::MANTISSA_BITS);
            let (first, second) = (even.shl_u32(16), odd.shl_u32(16));
            [first.and(fields), second.and(fields), even.and(fields), odd.and(fields)]
        }
    }

    #[inline(always)]
    unsafe fn merge<V: Vector>([a, b, c, d]: [V; 4], next: [V; 4]) -> [V; 4] {
        // SAFETY: the caller vouches for the CPU.
        unsafe { [a.add_f32(next[0]), b.add_f32(next[1]), c.add_f32(next[2]), d.add_f32(next[3])] }
    }

    #[inline(always)]
    unsafe fn leave<E: Float8, V: Vector>([a, b, c, d]: [V; 4]) -> V {
        const EVEN_BYTES: u32 = 0x00ff_00ff;
        let dropped = 23 - E::MANTISSA_BITS;
        // SAFETY: the caller vouches for the CPU.
        unsafe {
            // The upper halves have all that is kept, so two elements can share each later operation.
            let even = select(0xffff, round(a, dropped).shr_u32(16), round(c, dropped));
            let odd = select(0xffff, round(b, dropped).shr_u32(16), round(d, dropped));
            let magnitudes =
                select(EVEN_BYTES, even.shr_u32(dropped - 16), odd.shl_u32(24 - dropped));
            let saturated = magnitudes.min_u8(V::splat(u32::from(E::LARGEST) * EVERY_BYTE));
            select(SIGNS, select(EVEN_BYTES, even.shr_u32(8), odd), saturated)
        }
    }
}

/// Rounds each word to nearest even, but does not clear the bits that are `dropped`.
#[inline(always)]
unsafe fn round<V: Vector>(words: V, dropped: u32) -> V {
    // SAFETY: the caller vouches for the CPU.
    unsafe {
        let is_odd = words.shr_u32(dropped).and(V::splat(1));
        words.add_u32(V::splat((1 << (dropped - 1)) - 1)).add_u32(is_odd)
    }
}

/// Takes the bits of `mask` from `set`, and the others from `clear`.
#[inline(always)]
unsafe fn select<V: Vector>(mask: u32, set: V, clear: V) -> V {
    // SAFETY: the caller vouches for the CPU.
    unsafe { set.and(V::splat(mask)).or(clear.and(V::splat(!mask))) }
}

/// Their form is bytes that are in the order of the values, as unsigned integers.
macro_rules! by_order {
    ($($rule:ty: $pick:ident),+) => {$(
        impl VectorRule for $rule {
            type Form<V: Vector> = V;

            #[inline(always)]
            unsafe fn enter<E: Float8, V: Vector>(bytes: V) -> V {
                // SAFETY: the caller vouches for the CPU.
                unsafe { flip_negatives(bytes).xor(V::splat(SIGNS)) }
            }

            #[inline(always)]
            unsafe fn merge<V: Vector>(folded: V, next: V) -> V {
                // SAFETY: the caller vouches for the CPU.
                unsafe { folded.$pick(next) }
            }

            #[inline(always)]
            unsafe fn leave<E: Float8, V: Vector>(folded: V) -> V {
                // SAFETY: the caller vouches for the CPU.
                unsafe { flip_negatives(folded.xor(V::splat(SIGNS))) }
            }
        }
    )+};
}
by_order!(Max: max_u8, Min: min_u8);

/// Inverts the magnitude of each byte whose sign is set.
#[inline(always)]
unsafe fn flip_negatives<V: Vector>(bytes: V) -> V {
    // SAFETY: the caller vouches for the CPU.
    unsafe { bytes.xor(bytes.and(V::splat(SIGNS)).min_u8(V::splat(!SIGNS))) }
}
