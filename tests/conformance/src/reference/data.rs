//! Inputs for reductions. A column is one position's elements, one from each source.

use anyccl::DataType;
use anyccl::hal::Operator;
use fastrand::Rng;

use super::float::{self, power_of_two};
use super::{Op, mask};
use crate::seed::pick;

/// Small enough that no partial result leaves the normal range of any type.
const SUM_EXPONENTS: i32 = 2;
const PRODUCT_EXPONENTS: i32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Data {
    /// Every order of folding gives the same bits, even if each step narrows.
    Exact,
    /// Results round, and inputs include subnormals, infinities, NaNs and both zeros.
    Wild,
    /// Every element has these bits, for which every order of folding gives the same.
    Same(u64),
}

impl Data {
    /// The factor that each of `sources` sources is multiplied by: one, unless `op` takes factors.
    pub fn factors(self, data_type: DataType, op: Op, sources: usize, rng: &mut Rng) -> Vec<u64> {
        let first = rng.usize(..5);
        let factor = |source: usize| match self {
            _ if !data_type.is_float() && op != Op::PreMulSum => 1,
            _ if !data_type.is_float() => (rng.u64(..) | 1) & mask(data_type),
            _ if op != Op::PreMulSum => float::encode(data_type, 1.0),
            Self::Exact => {
                let exponent = ((first + source) % 5) as i32 - SUM_EXPONENTS;
                float::encode(data_type, pick(rng, &[1.0, -1.0]) * power_of_two(exponent))
            }
            _ => near(data_type, float::encode(data_type, 1.0), 1, rng),
        };
        (0..sources).map(factor).collect()
    }

    /// Fills a column. `factors` are from [`Self::factors`].
    pub fn fill(
        self,
        data_type: DataType,
        op: Op,
        factors: &[u64],
        column: &mut [u64],
        rng: &mut Rng,
    ) {
        match (self, op.operator()) {
            (Self::Same(bits), _) => column.fill(bits),
            (_, operator) if !data_type.is_float() => integers(data_type, operator, column, rng),
            (Self::Exact, Operator::Sum) => exact_terms(data_type, op, factors, column, rng),
            (Self::Exact, Operator::Prod) => exact_multiplicands(data_type, column, rng),
            _ => wild_floats(data_type, column, rng),
        }
    }
}

/// Random, but so that many sources do not drive a result to all zeros or all ones.
fn integers(data_type: DataType, operator: Operator, column: &mut [u64], rng: &mut Rng) {
    let sources = column.len();
    let top = mask(data_type) / 2;
    let has_extremes = rng.u8(..16) == 0;
    let sparse = |rng: &mut Rng| (0..=sources.ilog2()).fold(!0, |bits, _| bits & rng.u64(..));
    column.fill_with(|| {
        let bits = match operator {
            _ if has_extremes => pick(rng, &[0, 1, top, top + 1, u64::MAX]),
            Operator::Prod => rng.u64(..) | u64::from(rng.usize(..=sources) > 0),
            Operator::And => !sparse(rng),
            Operator::Or => sparse(rng),
            _ => rng.u64(..),
        };
        bits & mask(data_type)
    });
}

/// Whole multiples of one unit. The positive ones, and the negative ones, together stay within the
/// type's precision, so every partial sum does. Sources take turns at being served first.
fn exact_terms(data_type: DataType, op: Op, factors: &[u64], column: &mut [u64], rng: &mut Rng) {
    let precision = 2u64 << float::mantissa_bits(data_type);
    let largest = (precision / column.len() as u64).max(2);
    let mut unit = power_of_two(rng.i32(-SUM_EXPONENTS..=SUM_EXPONENTS));
    let mut only_side = None;
    if op == Op::Avg {
        // It also goes as low as its scaled partial results stay exact, and so high that a sum overflows.
        let lowest = float::decode(data_type, 1) * column.len().next_power_of_two() as f64;
        let top_binade = f64::from_bits(float::largest(data_type).to_bits() >> 52 << 52);
        let highest = top_binade / (largest.next_power_of_two() / 2) as f64;
        unit = pick(rng, &[lowest, unit.max(lowest), highest]);
        only_side = pick(rng, &[None, None, Some(0), Some(1)]);
    }
    let largest = largest.min((float::largest(data_type) / unit) as u64);
    let mut room = [precision; 2];
    for source in in_turn(column.len(), rng) {
        let side = only_side.unwrap_or_else(|| rng.usize(..2));
        let units = rng.u64(1..=largest).min(room[side]);
        room[side] -= units;
        let term = [unit, -unit][side] * units as f64;
        column[source] = float::encode(data_type, term / float::decode(data_type, factors[source]));
    }
}

/// Odd numbers whose product is within the type's precision, times bounded powers of two.
fn exact_multiplicands(data_type: DataType, column: &mut [u64], rng: &mut Rng) {
    let mut odd_room = 2u64 << float::mantissa_bits(data_type);
    let mut exponent_room = [PRODUCT_EXPONENTS; 2];
    for source in in_turn(column.len(), rng) {
        let odd = Some(pick(rng, &[1, 3, 5, 7])).filter(|&odd| odd <= odd_room).unwrap_or(1);
        odd_room /= odd;
        let side = rng.usize(..2);
        let exponent = rng.i32(0..=1).min(exponent_room[side]);
        exponent_room[side] -= exponent;
        let magnitude = odd as f64 * power_of_two([exponent, -exponent][side]);
        column[source] = float::encode(data_type, pick(rng, &[magnitude, -magnitude]));
    }
}

fn in_turn(sources: usize, rng: &mut Rng) -> impl Iterator<Item = usize> + use<> {
    let first = rng.usize(..sources);
    (first..sources).chain(0..first)
}

/// Each column keeps to one style, since one NaN or huge value would hide all the others.
fn wild_floats(data_type: DataType, column: &mut [u64], rng: &mut Rng) {
    let (sign, one) = (float::sign_bit(data_type), float::encode(data_type, 1.0));
    let binade = 1 << float::mantissa_bits(data_type);
    let top = sign - binade;
    let (style, anywhere) = (rng.u8(..12), rng.u64(..top));
    column.fill_with(|| match style {
        0 => rng.u64(..) & mask(data_type),
        1 => pick(rng, &[0, sign]),
        2 => near(data_type, 0, 1, rng),
        3 => near(data_type, top - 1 - binade, 1, rng),
        4..=6 => near(data_type, anywhere, 3, rng),
        _ => near(data_type, one, 2, rng),
    });
    if rng.u8(..6) == 0 {
        for _ in 0..2 {
            let special = pick(rng, &[0, 1, binade - 1, binade, top - 1, top, top + 1, sign - 1]);
            column[rng.usize(..column.len())] = special | pick(rng, &[0, sign]);
        }
    }
}

/// A value of either sign whose magnitude is within so many binades of `centre`.
fn near(data_type: DataType, centre: u64, binades: u64, rng: &mut Rng) -> u64 {
    let (sign, reach) = (float::sign_bit(data_type), binades << float::mantissa_bits(data_type));
    rng.u64(centre.saturating_sub(reach)..=(centre + reach).min(sign - 1)) | pick(rng, &[0, sign])
}

#[cfg(test)]
mod tests {
    use anyccl::Keyword;
    use anyccl::hal::{Average, Finish};

    use super::*;
    use crate::reference::fold;

    const COLUMNS: usize = 200;

    /// Each rank's term, for many columns.
    fn columns(data: Data, data_type: DataType, op: Op, ranks: usize) -> Vec<Vec<u64>> {
        let mut rng = Rng::with_seed(ranks as u64);
        let factors = data.factors(data_type, op, ranks, &mut rng);
        let column = |_| {
            let mut inputs = vec![0; ranks];
            data.fill(data_type, op, &factors, &mut inputs, &mut rng);
            inputs.iter().zip(&factors).map(|(&x, &factor)| op.term(data_type, x, factor)).collect()
        };
        (0..COLUMNS).map(column).collect()
    }

    /// Whether folding random pairs, and narrowing each, gives what one fold in order does.
    fn order_is_free(data_type: DataType, op: Op, column: &[u64], rng: &mut Rng) -> bool {
        let whole = op.reduction(data_type, column.len());
        // Each term comes with the number of inputs in it.
        let step = |terms: &[(u64, u32)], is_partial| {
            let (mut reduction, weights) = (whole, terms.iter().map(|term| term.1));
            if op == Op::Avg {
                reduction.finish =
                    Finish::Average(Average::new(weights.clone(), is_partial).unwrap());
            }
            (fold(&reduction, terms.iter().map(|term| term.0)), weights.sum())
        };
        let mut terms: Vec<_> = column.iter().map(|&bits| (bits, 1)).collect();
        while terms.len() > 2 && (op != Op::Avg || data_type.is_float()) {
            let pair = [(); 2].map(|()| terms.swap_remove(rng.usize(..terms.len())));
            terms.push(step(&pair, true));
        }
        step(&terms, false).0 == fold(&whole, column.iter().copied())
    }

    #[test]
    fn exact_data_gives_the_same_bits_in_any_order() {
        let mut rng = Rng::with_seed(0);
        for (data_type, op) in Op::with_types() {
            for ranks in [1, 2, 3, 8, 16, 41] {
                for column in columns(Data::Exact, data_type, op, ranks) {
                    let is_free = order_is_free(data_type, op, &column, &mut rng);
                    assert!(is_free, "{data_type} {op} {column:x?}");
                }
            }
        }
    }

    #[test]
    fn exact_data_for_an_average_has_sums_beyond_the_type() {
        for &data_type in DataType::ALL.iter().filter(|data_type| data_type.is_float()) {
            for ranks in [2, 3, 8, 41] {
                let overflows = |column: &Vec<u64>| {
                    let sum: f64 = column.iter().map(|&bits| float::decode(data_type, bits)).sum();
                    sum.abs() > float::largest(data_type)
                };
                let columns = columns(Data::Exact, data_type, Op::Avg, ranks);
                assert!(columns.iter().any(overflows), "{data_type} at {ranks} ranks");
            }
        }
    }

    #[test]
    fn exact_data_shows_any_rank_that_is_dropped_or_doubled() {
        for (data_type, op) in Op::with_types() {
            let (reduction, columns) =
                (op.reduction(data_type, 16), columns(Data::Exact, data_type, op, 16));
            for rank in 0..16 {
                let shows = |times: usize| {
                    columns.iter().any(|column| {
                        let mut changed = column.clone();
                        changed.splice(rank..=rank, vec![column[rank]; times]);
                        fold(&reduction, changed) != fold(&reduction, column.iter().copied())
                    })
                };
                let is_idempotent = matches!(op, Op::Max | Op::Min | Op::And | Op::Or);
                assert!(shows(0) && (is_idempotent || shows(2)), "{data_type} {op} rank {rank}");
            }
        }
    }

    #[test]
    fn wild_data_shows_the_order_and_has_every_kind_of_value() {
        let mut rng = Rng::with_seed(0);
        for &data_type in DataType::ALL.iter().filter(|data_type| data_type.is_float()) {
            let columns = columns(Data::Wild, data_type, Op::Sum, 3);
            assert!(!columns.iter().all(|c| order_is_free(data_type, Op::Sum, c, &mut rng)));
            let has = |kind: &dyn Fn(u64) -> bool| columns.concat().into_iter().any(kind);
            assert!(has(&|bits| bits == float::sign_bit(data_type)));
            assert!(has(&|bits| (1..1 << float::mantissa_bits(data_type)).contains(&bits)));
            assert!(has(&|bits| float::decode(data_type, bits).is_nan()));
            let has_infinity = has(&|bits| float::decode(data_type, bits).is_infinite());
            assert_eq!(has_infinity, data_type != DataType::F8E4M3);
        }
    }
}
