//! The kernels compute the right values.

use anyccl_hal::{Average, DataType, Finish, HostKernels, Keyword, Operator, Reduction, Scalar};
use fastrand::Rng;

use crate::reference::encode;
use crate::support::*;

fn types_of_size(bytes: usize) -> impl Iterator<Item = DataType> {
    DataType::ALL.iter().copied().filter(move |data_type| data_type.size() == bytes)
}

/// Worked out from the formats' definitions, so they check the reference too.
pub fn known_answers(kernels: &dyn HostKernels) {
    use DataType::*;
    let keep = |data_type| sum(data_type, Finish::Keep);
    let of = |data_type, operator| Reduction { data_type, operator, finish: Finish::Keep };
    let cases: &[(Reduction, &[u64], u64)] = &[
        // 2048 + 1 is a tie, and 2048 + 1 + 1 shows that there is only one rounding.
        (keep(F16), &[0x6800, 0x3c00], 0x6800),
        (keep(F16), &[0x6800, 0x3c00, 0x3c00], 0x6801),
        (keep(F16), &[0x7bff, 0x4c00], 0x7c00),
        (keep(Bf16), &[0x4380, 0x3f80, 0x3f80], 0x4381),
        (keep(F8E4M3), &[0x38, 0x38], 0x40),
        (keep(F8E4M3), &[0xfe, 0xfe], 0xfe),
        (keep(F8E4M3), &[0xff], 0x7f),
        (keep(F8E5M2), &[0xfc], 0xfb),
        (keep(F8E5M2), &[0x7c, 0xfc], 0x7e),
        // Left to right: (2^24 + 1) + 1 loses both ones.
        (keep(F32), &[0x4b80_0000, 0x3f80_0000, 0x3f80_0000], 0x4b80_0000),
        (keep(F32), &[0xff80_0001], 0x7fc0_0000),
        (keep(F32), &[0x8000_0000], 0x8000_0000),
        (of(F32, Operator::Max), &[0x8000_0000, 0], 0),
        (of(F32, Operator::Min), &[0, 0x8000_0000], 0x8000_0000),
        (of(F32, Operator::Max), &[0xffc0_0000, 0x7f80_0000], 0x7fc0_0000),
        // 100 + 100 wraps to -56, and -56 / 3 is -18.
        (sum(I8, divide_by(3)), &[100, 100], 0xee),
        (sum(U8, divide_by(256)), &[255], 0),
    ];
    for (reduction, inputs, expected) in cases {
        // Enough for blocks of every size.
        let sources: Vec<_> = inputs.iter().map(|&input| vec![input; 127]).collect();
        let result = fold(kernels, reduction, &sources);
        let expected = to_bytes(reduction.data_type, &[*expected; 127]);
        assert_eq!(result.contents(), expected, "{reduction:?} of {inputs:x?}");
        assert_folded(reduction, &sources, result.contents());
    }
}

pub fn every_pair_of_8_bit_values(kernels: &dyn HostKernels) {
    let pairs = [8, 0].map(|shift| (0..1_u64 << 16).map(|pair| pair >> shift & 0xff).collect());
    for reduction in types_of_size(1).flat_map(reductions) {
        check(kernels, &reduction, &pairs);
    }
}

/// A line with a NaN or an infinity takes another way than the rest.
pub fn finite_8_bit_floats(kernels: &dyn HostKernels) {
    let mut rng = Rng::with_seed(7);
    for data_type in [DataType::F8E4M3, DataType::F8E5M2] {
        let largest = encode(data_type, f64::MAX);
        let finite: Vec<_> = (0..=largest).flat_map(|bits| [bits, bits | 0x80]).collect();
        let n = finite.len();
        let pairs = [1, n].map(|step| (0..n * n + 64).map(|at| finite[at / step % n]).collect());
        let mut cases = vec![pairs.to_vec()];
        for (sources, values) in [(1, n), (3, n), (3, 32), (8, n), (70, n)] {
            let source = |_| (0..8192).map(|_| finite[rng.usize(..values)]).collect();
            cases.push((0..sources).map(source).collect());
        }
        // The largest sum of the most sources that take this way, and one of more.
        cases.extend([1 << 15, 1 << 17].map(|sources| vec![vec![largest; 64]; sources]));
        for operator in [Operator::Sum, Operator::Max, Operator::Min] {
            let reduction = Reduction { data_type, operator, finish: Finish::Keep };
            let few = |sources: &&Vec<_>| operator == Operator::Sum || sources.len() < 100;
            cases.iter().filter(few).for_each(|sources| check(kernels, &reduction, sources));
        }
    }
}

pub fn every_8_bit_factor(kernels: &dyn HostKernels) {
    let values = [(0..256).collect()];
    for data_type in types_of_size(1) {
        for factor in 0..256 {
            check(kernels, &sum(data_type, Finish::Multiply(Scalar(factor))), &values);
        }
    }
}

pub fn every_16_bit_value(kernels: &dyn HostKernels) {
    let mut rng = Rng::with_seed(1);
    let values: Vec<u64> = (0..1 << 16).collect();
    let neighbours: Vec<_> = values.iter().map(|value| (value + 1) & 0xffff).collect();
    for data_type in [DataType::F16, DataType::Bf16] {
        let keep = sum(data_type, Finish::Keep);
        check(kernels, &keep, std::slice::from_ref(&values));
        let others = random_sources(&mut rng, data_type, 1, values.len()).remove(0);
        check(kernels, &keep, &[values.clone(), others]);
        // The mean of two neighbours is a tie. The tiny third source breaks it where f32 can.
        let mut sources = vec![values.clone(), neighbours.clone()];
        check(kernels, &sum(data_type, divide_by(2)), &sources);
        sources.push(vec![1; values.len()]);
        check(kernels, &sum(data_type, divide_by(2)), &sources);
    }
    // Single elements take their own conversions.
    for data_type in [DataType::F16, DataType::Bf16] {
        for (values, neighbours) in values.chunks(7).zip(neighbours.chunks(7)) {
            check(kernels, &sum(data_type, divide_by(2)), &[values.into(), neighbours.into()]);
        }
    }
}

pub fn random_values(kernels: &dyn HostKernels) {
    let mut rng = Rng::with_seed(2);
    for &data_type in DataType::ALL {
        for source_count in [1, 2, 3, 4, 9, 70] {
            let count = 8000 / source_count.max(2) + 7;
            let sources = random_sources(&mut rng, data_type, source_count, count);
            for reduction in reductions(data_type) {
                check(kernels, &reduction, &sources);
            }
        }
    }
}

pub fn random_factors(kernels: &dyn HostKernels) {
    let mut rng = Rng::with_seed(3);
    for &data_type in DataType::ALL {
        let sources = random_sources(&mut rng, data_type, 2, 127);
        for _ in 0..100 {
            let factor = Scalar(random_element(&mut rng, data_type));
            check(kernels, &sum(data_type, Finish::Multiply(factor)), &sources);
        }
    }
}

pub fn awkward_divisors(kernels: &dyn HostKernels) {
    let mut rng = Rng::with_seed(4);
    for &data_type in DataType::ALL {
        let mask = u64::MAX >> (64 - 8 * data_type.size());
        for divisor in [1, 2, 7, 49, 128, 255, 256, 65_535, 65_536, (1 << 24) - 1, 1 << 24] {
            let mut sources = random_sources(&mut rng, data_type, 1, 500);
            // Next to a multiple, an inexact quotient would show.
            for _ in 0..100 {
                let multiple = rng.u64(..=mask) / u64::from(divisor) * u64::from(divisor);
                let near = [multiple, multiple.wrapping_sub(1)];
                sources[0].extend(near.iter().flat_map(|n| [n & mask, n.wrapping_neg() & mask]));
            }
            check(kernels, &sum(data_type, divide_by(divisor)), &sources);
        }
    }
}

pub fn averages_of_few_and_of_many(kernels: &dyn HostKernels) {
    let mut rng = Rng::with_seed(5);
    for &data_type in DataType::ALL {
        let ones = u64::MAX >> (64 - 8 * data_type.size());
        for inputs in [1, 2, 3, 4, 7, 13, 255, Average::MAX_INPUTS - 1, Average::MAX_INPUTS] {
            let count = if inputs < 1000 { 300 } else { 0 };
            let mut sources = random_sources(&mut rng, data_type, inputs as usize, count);
            // Whole blocks with no NaN or infinity take another way than the rest.
            let ordinary = |rng: &mut Rng| rng.u64(..=ones) & !(ones / 4 + 1);
            for source in &mut sources {
                source.extend([ones, ones / 2, ones / 2 + 1]);
                source.extend((0..count.max(64)).map(|_| ordinary(&mut rng)));
            }
            check(
                kernels,
                &sum(data_type, Finish::Average(Average::of(inputs).unwrap())),
                &sources,
            );
            if data_type.is_float() && count > 0 {
                let weight = |source| if source < 12 { 1 << rng.u32(..10) } else { 1 };
                let partial = Average::new((0..inputs).map(weight), true).unwrap();
                check(kernels, &sum(data_type, Finish::Average(partial)), &sources);
            }
        }
    }
}

pub fn averages_of_partial_results(kernels: &dyn HostKernels) {
    let mut rng = Rng::with_seed(6);
    for &data_type in DataType::ALL.iter().filter(|data_type| data_type.is_float()) {
        let sign = 1 << (8 * data_type.size() - 1);
        let one = encode(data_type, 1.0);
        // Runs that fill whole blocks: zeros, subnormals, values whose means often tie, and large ones.
        let runs = [0..1, 0..sign / 64, one..one + 8, 0..one, one..sign - sign / 16];
        for round in 0..300 {
            let most = [4, 20, 5000][round % 3];
            let weights: Vec<_> = (0..2 + round % 2).map(|_| rng.u32(1..most)).collect();
            let mut source = |_| {
                let elements = runs.iter().flat_map(|run| std::iter::repeat_n(run, 128));
                elements.map(|run| rng.u64(run.clone()) | (sign * rng.u64(..2))).collect()
            };
            let sources: Vec<_> = weights.iter().map(&mut source).collect();
            let average = Average::new(weights, round % 5 == 0).unwrap();
            check(kernels, &sum(data_type, Finish::Average(average)), &sources);
        }
    }
}

pub fn signed_zeros_and_nans_in_any_order(kernels: &dyn HostKernels) {
    for &data_type in DataType::ALL.iter().filter(|data_type| data_type.is_float()) {
        let sign = 1 << (8 * data_type.size() - 1);
        let magnitudes = [0.0, 1.0, f64::INFINITY, f64::NAN].map(|value| encode(data_type, value));
        let values: Vec<_> = magnitudes
            .into_iter()
            .chain([1, sign - 1])
            .flat_map(|bits| [bits, bits | sign])
            .collect();
        let n = values.len();
        let triples = [1, n, n * n]
            .map(|step| (0..n * n * n).map(|index| values[index / step % n]).collect());
        for reduction in reductions(data_type) {
            check(kernels, &reduction, &triples);
        }
    }
}
