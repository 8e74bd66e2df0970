//! The threads of a block, over which the interpreters loop.

use std::cell::Cell;
use std::ops::Range;

/// How many threads of a block run together.
pub const LANES: usize = 256;

/// Neighbouring threads, within [`LANES`].
pub type Lanes = Range<usize>;

/// Runs `work` compiled for the widest vectors at hand.
#[inline(always)]
pub fn vectorised<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("f16c")
        && is_x86_feature_detected!("fma")
    {
        #[target_feature(enable = "avx2,f16c,fma")]
        fn with_avx2<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: the CPU has all three.
        return unsafe { with_avx2(work) };
    }
    work()
}

/// How many of `bases`, from the first on, lie `step` apart.
#[inline(always)]
fn run_length<B: Copy + Into<u64>>(bases: &[Cell<B>], step: u64) -> usize {
    let first: u64 = bases[0].get().into();
    let (mut expected, mut length) = (first, 0);
    for chunk in bases.chunks(32) {
        let mut differences = 0;
        for base in chunk {
            differences |= base.get().into() ^ expected;
            expected = expected.wrapping_add(step);
        }
        if differences != 0 {
            break;
        }
        length += chunk.len();
    }
    let is_in_place =
        |&nth: &usize| bases[nth].get().into() == first.wrapping_add(nth as u64 * step);
    length + (length..bases.len()).take_while(is_in_place).count()
}

/// How many threads from the first on access one unit, or else neighbouring ones, and their step.
#[inline(always)]
pub fn first_run<B: Copy + Into<u64>>(bases: &[Cell<B>], bytes: u64) -> (usize, u64) {
    match bases.get(1).map(|next| next.get().into().wrapping_sub(bases[0].get().into())) {
        Some(0) => (run_length(bases, 0), 0),
        Some(step) if step == bytes => (run_length(bases, bytes), bytes),
        _ => (1, bytes),
    }
}
