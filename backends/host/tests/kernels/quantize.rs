//! Quantized copies, against the documented format.

use anyccl_hal::{Compression, DataType, HostKernels, Quantization, QuantizedCopy, Sink};
use fastrand::Rng;

use crate::reference::{decode, encode};
use crate::support::{Buffer, to_bytes};

/// How many steps each finite magnitude stands for.
fn magnitudes(compression: Compression) -> Vec<f64> {
    let e4m3 = |code| 512.0 * decode(DataType::F8E4M3, code);
    (0..0x7e).map(|it| if compression == Compression::Fp8 { e4m3(it) } else { it as f64 }).collect()
}

/// The quantized form, and the elements that it gives back.
fn expected(compression: Compression, how: Quantization, elements: &[u64]) -> [Vec<u8>; 2] {
    let (magnitudes, data_type) = (magnitudes(compression), how.data_type());
    let (mut codes, mut scales, mut results) = (vec![], vec![], vec![]);
    for block in elements.chunks(32) {
        let values = || block.iter().map(|&bits| decode(data_type, bits));
        let largest = values().filter(|it| it.is_finite()).fold(0.0, |max, it| it.abs().max(max));
        let exponent = (-126..).find(|&it| largest <= magnitudes[0x7d] * 2f64.powi(it)).unwrap();
        let step = 2f64.powi(exponent);
        scales.push((exponent + 127) as u8);
        for value in values() {
            let sign = u8::from(value.is_sign_negative()) << 7;
            let (code, result) = if value.is_finite() {
                let steps = value.abs() / step;
                let above = magnitudes.partition_point(|&it| it < steps);
                let merit = |&code: &usize| ((magnitudes[code] - steps).abs().to_bits(), code % 2);
                let code = (above.saturating_sub(1)..=above).min_by_key(merit).unwrap();
                let result = (magnitudes[code] * step).min(how.largest().into()).copysign(value);
                let bound = match compression {
                    Compression::Fp8 => (value.abs() / 16.0).max(largest / 212_992.0),
                    _ => largest / 125.0,
                };
                assert!((result - value).abs() <= bound.max(2f64.powi(-127)), "{value}: {result}");
                assert_eq!(
                    decode(data_type, encode(data_type, result)),
                    result,
                    "it fits the type"
                );
                (sign | code as u8, result)
            } else {
                (if value.is_nan() { 0x7f } else { sign | 0x7e }, value)
            };
            codes.push(code);
            results.push(encode(data_type, result));
        }
    }
    codes.extend(scales);
    codes.resize(codes.len().next_multiple_of(8), 0);
    [codes, to_bytes(data_type, &results)]
}

/// Gives the quantized destination and the plain one.
fn run(
    kernels: &dyn HostKernels,
    copy: QuantizedCopy,
    source: &[u8],
    count: usize,
) -> [Vec<u8>; 2] {
    let bytes = count * copy.quantization.data_type().size();
    let mut source = Buffer::holding(source, count % 7);
    let mut plain = Buffer::blank(bytes, count % 5);
    let mut quantized = Buffer::blank(copy.quantization.quantized_bytes(bytes), count % 3);
    let sinks = [plain.ptr(), quantized.ptr()].map(Sink::cached);
    // SAFETY: each buffer has the length of its form.
    unsafe { kernels.quantize(&copy, source.ptr(), &sinks, count) };
    [quantized.contents().to_vec(), plain.contents().to_vec()]
}

fn check(kernels: &dyn HostKernels, data_type: DataType, elements: &[u64]) {
    for compression in [Compression::Fp8, Compression::Int8] {
        let quantization = Quantization::new(compression, data_type).unwrap();
        let run = |source: &[u8], is_source_plain| {
            let copy = QuantizedCopy { quantization, is_source_plain, plain_destinations: 1 };
            run(kernels, copy, source, elements.len())
        };
        let expected = expected(compression, quantization, elements);
        let what = format!("{compression} of {} {data_type}", elements.len());
        assert!(run(&to_bytes(data_type, elements), true) == expected, "{what}");
        assert!(run(&expected[0], false) == expected, "{what}, from the quantized form");
        assert!(run(&expected[1], true)[1] == expected[1], "{what}, a second time");
    }
}

pub fn every_16_bit_value_is_quantized(kernels: &dyn HostKernels) {
    let mut elements: Vec<_> = (0..1 << 16).collect();
    for _ in 0..2 {
        check(kernels, DataType::F16, &elements);
        check(kernels, DataType::Bf16, &elements);
        Rng::with_seed(1).shuffle(&mut elements);
    }
}

pub fn blocks_of_any_length_and_scale_are_quantized(kernels: &dyn HostKernels) {
    let mut rng = Rng::with_seed(2);
    for (data_type, fraction) in [(DataType::F32, 23), (DataType::F16, 10), (DataType::Bf16, 7)] {
        let sign = 1u64 << (8 * data_type.size() - 1);
        let infinity = (sign - 1) >> fraction << fraction;
        for top in 1..=infinity >> fraction {
            let count = rng.usize(1..100);
            let mut element = || {
                // Short fractions make ties.
                let bits = (top << fraction).saturating_sub(rng.u64(1..12 << fraction));
                let zeros = rng.u32(..=fraction);
                let specials = [infinity, infinity + 1, infinity - 1, 0];
                let magnitude =
                    specials.get(rng.usize(..200)).map_or(bits >> zeros << zeros, |it| *it);
                magnitude | if rng.bool() { sign } else { 0 }
            };
            check(kernels, data_type, &(0..count).map(|_| element()).collect::<Vec<_>>());
        }
    }
}
