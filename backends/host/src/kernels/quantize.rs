//! Quantized copies, a block at a time. `quantize.h` is the same for GPUs.

use anyccl_hal::{DataType, Quantization, QuantizedCopy, Sink};

use super::lanes::lanes;
use super::path::Path;

const BLOCK: usize = Quantization::BLOCK;
const MAGNITUDE: u32 = 0x7fff_ffff;
const INFINITY: u32 = 0x7f80_0000;
const NAN: u32 = 0x7fc0_0000;
const ONE: u32 = 0x3f80_0000;
const INFINITE_CODE: u32 = Quantization::INFINITY as u32;

/// The bits of a block's elements, as `f32`.
type Values = [u32; BLOCK];
type Codes = [u8; BLOCK];

/// # Safety
///
/// The CPU has `P`, and the rest is as for [`HostKernels::quantize`](anyccl_hal::HostKernels::quantize).
#[inline(always)]
pub unsafe fn quantize<P: Path>(
    copy: &QuantizedCopy,
    source: *const u8,
    sinks: &[Sink],
    count: usize,
) {
    let (plain, quantized) = sinks.split_at(copy.plain_destinations);
    let ends = Ends { copy: *copy, source, plain, quantized, count };
    let whole = count / BLOCK;
    // SAFETY: the caller's promise, and the blocks and the padding lie within their ends.
    unsafe {
        match copy.quantization.mantissa_bits() {
            7 => {
                for block in 0..whole {
                    ends.copy_block::<P, 7>(block, BLOCK);
                }
            }
            _ => {
                for block in 0..whole {
                    ends.copy_block::<P, 3>(block, BLOCK);
                }
            }
        }
        match (count % BLOCK, copy.quantization.mantissa_bits()) {
            (0, _) => {}
            (rest, 7) => ends.copy_block::<P, 7>(whole, rest),
            (rest, _) => ends.copy_block::<P, 3>(whole, rest),
        }
        let used = count + count.div_ceil(BLOCK);
        for sink in quantized {
            sink.ptr.add(used).write_bytes(0, used.next_multiple_of(8) - used);
        }
    }
}

struct Ends<'a> {
    copy: QuantizedCopy,
    source: *const u8,
    plain: &'a [Sink],
    quantized: &'a [Sink],
    count: usize,
}

impl Ends<'_> {
    /// # Safety
    ///
    /// As for [`quantize`], and the block has `len` elements.
    #[inline(always)]
    unsafe fn copy_block<P: Path, const MANTISSA: u32>(&self, block: usize, len: usize) {
        let (how, first, scale_at) = (self.copy.quantization, block * BLOCK, self.count + block);
        // SAFETY: the caller's promise.
        unsafe {
            let (codes, scale) = if self.copy.is_source_plain {
                let values = match how.data_type() {
                    DataType::F32 => load(self.source, first, len),
                    DataType::F16 => {
                        let wide = P::widen_f16(load(self.source, first, len));
                        lanes!(BLOCK, |lane| wide[lane].to_bits())
                    }
                    _ => {
                        let upper_halves: [u16; BLOCK] = load(self.source, first, len);
                        lanes!(BLOCK, |lane| u32::from(upper_halves[lane]) << 16)
                    }
                };
                let scale = scale_of(&values, how.most_steps());
                (encode::<MANTISSA>(&values, scale), scale)
            } else {
                (load(self.source, first, len), self.source.add(scale_at).read())
            };
            store(codes, self.quantized, first, len);
            for sink in self.quantized {
                sink.ptr.add(scale_at).write(scale);
            }
            if self.plain.is_empty() {
                return;
            }
            let values = decode::<MANTISSA>(&codes, scale, how.largest());
            match how.data_type() {
                DataType::F32 => store(values, self.plain, first, len),
                DataType::F16 => {
                    let wide = lanes!(BLOCK, |lane| f32::from_bits(values[lane]));
                    store(P::narrow_f16(wide, true), self.plain, first, len);
                }
                _ => {
                    let upper_halves = lanes!(BLOCK, |lane| (values[lane] >> 16) as u16);
                    store(upper_halves, self.plain, first, len);
                }
            }
        }
    }
}

/// # Safety
///
/// `len` elements from `first` on can be read.
#[inline(always)]
unsafe fn load<T: Copy + Default>(start: *const u8, first: usize, len: usize) -> [T; BLOCK] {
    let mut block = [T::default(); BLOCK];
    let (to, size) = (block.as_mut_ptr().cast::<u8>(), size_of::<T>());
    // SAFETY: the caller's promise, and `len` is at most a block.
    unsafe { to.copy_from_nonoverlapping(start.add(first * size), len * size) };
    block
}

/// # Safety
///
/// `len` elements from `first` on can be written in each sink.
#[inline(always)]
unsafe fn store<T>(block: [T; BLOCK], sinks: &[Sink], first: usize, len: usize) {
    let (from, size) = (block.as_ptr().cast::<u8>(), size_of::<T>());
    for sink in sinks {
        // SAFETY: the caller's promise, and `len` is at most a block.
        unsafe { from.copy_to_nonoverlapping(sink.ptr.add(first * size), len * size) };
    }
}

#[inline(always)]
fn scale_of(values: &Values, most_steps: f32) -> u8 {
    let mut largest = 0;
    for &value in values {
        let magnitude = (value & MAGNITUDE) as i32;
        largest = largest.max(if magnitude < INFINITY as i32 { magnitude } else { 0 });
    }
    // The difference of the bits has the quotient's exponent, which the addition rounds up.
    ((largest - (most_steps.to_bits() - ONE - 0x7f_ffff) as i32) >> 23).max(1) as u8
}

#[inline(always)]
fn encode<const MANTISSA: u32>(values: &Values, scale: u8) -> Codes {
    let (dropped_bits, smallest_normal) = (23 - MANTISSA, ONE + (MANTISSA << 23));
    let per_step = f32::from_bits(2 * ONE - (u32::from(scale) << 23));
    lanes!(BLOCK, |lane| {
        let (magnitude, sign) = (values[lane] & MAGNITUDE, values[lane] >> 31 << 7);
        let steps = f32::from_bits(magnitude) * per_step;
        let binade = if MANTISSA == 7 { 0 } else { steps.to_bits() & INFINITY };
        let binade = binade.max(smallest_normal);
        // The last place of `rounder` is that of the result, so the addition does the rounding.
        let rounder = binade.wrapping_add(dropped_bits << 23);
        let significand = (steps + f32::from_bits(rounder)).to_bits().wrapping_sub(rounder);
        let finite = significand.wrapping_add((binade - smallest_normal) >> dropped_bits);
        let code = sign | if magnitude < INFINITY { finite } else { INFINITE_CODE };
        (if magnitude > INFINITY { INFINITE_CODE + 1 } else { code }) as u8
    })
}

#[inline(always)]
fn decode<const MANTISSA: u32>(codes: &Codes, scale: u8, largest: f32) -> Values {
    let step = f32::from_bits(u32::from(scale) << 23);
    lanes!(BLOCK, |lane| {
        let (code, sign) = (u32::from(codes[lane]) & 0x7f, u32::from(codes[lane]) >> 7 << 31);
        let normal = f32::from_bits((code << (23 - MANTISSA)) + ((126 + MANTISSA) << 23));
        let steps = if code < 1 << MANTISSA { code as i32 as f32 } else { normal };
        let finite = (steps * step).to_bits().min(largest.to_bits());
        let value = sign | if code < INFINITE_CODE { finite } else { INFINITY };
        if code > INFINITE_CODE { NAN } else { value }
    })
}
