//! The reductions that are compared.

use std::num::NonZeroU32;

use anyccl_hal::{Average, DataType, Finish, Keyword, Operator, Reduction, Scalar};
use anyccl_kernels::DIRECT_BUFFERS;
use fastrand::Rng;

use super::{Comparison, Layout, values};

const LARGEST_DIVISOR: u32 = 1 << 24;

fn sum(data_type: DataType, finish: Finish) -> Reduction {
    Reduction { data_type, operator: Operator::Sum, finish }
}

fn divide(divisor: u32) -> Finish {
    Finish::Divide(NonZeroU32::new(divisor).unwrap())
}

/// One for up to 19 sources, with exponents if the type is a float.
fn average(data_type: DataType, rng: &mut Rng) -> Finish {
    let average = match data_type.is_float() {
        true => {
            Average::new([(); Average::MAX_PARTIALS].map(|()| 1 << rng.u32(..3).pow(3)), rng.bool())
        }
        false => Average::of(rng.u32(19..40)),
    };
    Finish::Average(average.unwrap())
}

/// Every operator and every finish.
fn reductions(data_type: DataType, rng: &mut Rng) -> Vec<Reduction> {
    let operators = Operator::ALL.iter().filter(|operator| operator.supports(data_type));
    let multiply = Finish::Multiply(Scalar(values::element(data_type, rng)));
    let finishes = [divide(rng.u32(1..10)), multiply, average(data_type, rng)];
    operators
        .map(|&operator| Reduction { data_type, operator, finish: Finish::Keep })
        .chain(finishes.map(|finish| sum(data_type, finish)))
        .collect()
}

fn for_each_type(mut test: impl FnMut(DataType, &mut Comparison, &mut Rng)) {
    for &data_type in DataType::ALL {
        test(data_type, &mut Comparison::new(data_type), &mut Rng::with_seed(data_type as u64));
    }
}

fn on_random_values(comparison: &mut Comparison, fold: Reduction, layout: &Layout, rng: &mut Rng) {
    comparison.assert_same_bits(fold, layout, |_, bytes| values::fill(bytes, fold.data_type, rng));
}

#[test]
fn every_operator_and_finish() {
    for_each_type(|data_type, comparison, rng| {
        for sources in [1, 2, 2, 2, 3, 5] {
            for reduction in reductions(data_type, rng) {
                on_random_values(comparison, reduction, &Layout::plain(20_011, sources), rng);
            }
        }
    });
}

#[test]
fn every_head_and_tail() {
    for_each_type(|data_type, comparison, rng| {
        let lanes = 16 / data_type.size();
        for offset in 0..lanes {
            for count in 0..=3 * lanes {
                let layout = Layout { offsets: vec![offset; 3], ..Layout::plain(count, 2) };
                on_random_values(comparison, sum(data_type, Finish::Keep), &layout, rng);
            }
        }
    });
}

#[test]
fn any_buffers_in_any_place() {
    for_each_type(|data_type, comparison, rng| {
        let lanes = 16 / data_type.size();
        let numbers = [1, 2, 3, DIRECT_BUFFERS, DIRECT_BUFFERS + 1, 2 * DIRECT_BUFFERS + 3];
        for (sources, destinations) in numbers.iter().flat_map(|&a| numbers.map(|b| (a, b))) {
            for reduction in reductions(data_type, rng) {
                let buffers = sources + destinations;
                let mut offsets = vec![rng.usize(..lanes); buffers];
                if rng.bool() {
                    offsets[rng.usize(..buffers)] = rng.usize(..lanes);
                }
                // Those that fall among the first buffers are also sources.
                let mut chosen: Vec<_> = (0..buffers).collect();
                rng.shuffle(&mut chosen);
                chosen.truncate(destinations);
                let vectors = [1, 2, 9, 256, 513][rng.usize(..5)];
                let count = (vectors - 1) * lanes + rng.usize(..=2 * lanes);
                let max_groups = rng.u32(1..4);
                let layout = Layout { count, offsets, sources, destinations: chosen, max_groups };
                on_random_values(comparison, reduction, &layout, rng);
            }
        }
    });
}

#[test]
fn every_pair_of_bytes_and_every_16_bit_value() {
    for_each_type(|data_type, comparison, rng| {
        if data_type.size() > 2 {
            return;
        }
        for reduction in reductions(data_type, rng) {
            comparison.assert_same_bits(reduction, &Layout::plain(1 << 16, 2), |source, bytes| {
                for (index, element) in (0..=u16::MAX).zip(bytes.chunks_mut(data_type.size())) {
                    let bits = if source == 0 { index } else { index.swap_bytes() };
                    element.copy_from_slice(&bits.to_le_bytes()[..data_type.size()]);
                }
            });
        }
    });
}

#[test]
fn small_and_large_divisors() {
    for_each_type(|data_type, comparison, rng| {
        let edges = (4..=24).flat_map(|power| [-1, 0, 1].map(|step| ((1 << power) + step) as u32));
        let random: Vec<_> = (0..32).map(|_| rng.u32(1..LARGEST_DIVISOR)).collect();
        for divisor in (1..15).chain(edges).chain(random).filter(|&d| d <= LARGEST_DIVISOR) {
            let layout = Layout::plain(8_003, rng.usize(1..=2));
            on_random_values(comparison, sum(data_type, divide(divisor)), &layout, rng);
        }
    });
}

#[test]
fn averages_of_few_and_of_many() {
    for_each_type(|data_type, comparison, rng| {
        for inputs in [1, 2, 3, 4, 7, 100, Average::MAX_INPUTS - 1, Average::MAX_INPUTS] {
            let fold = sum(data_type, Finish::Average(Average::of(inputs).unwrap()));
            let layout = Layout::plain(if inputs < 100 { 8_003 } else { 19 }, inputs as usize);
            on_random_values(comparison, fold, &layout, rng);
            // With equal sources, a sum is as far out of range as it can be.
            let seed = rng.u64(..);
            comparison.assert_same_bits(fold, &layout, |_, bytes| {
                values::fill(bytes, data_type, &mut Rng::with_seed(seed));
            });
        }
    });
}
