//! Which compiled fold serves a [`Reduction`].

use anyccl_hal::{DataType, Finish, Operator, Reduction, Scalar};

use super::Portable;
use super::average::{Exact, Many, Pair};
use super::element::{Bf16, Element, F8E4M3, F8E5M2, F16, F32, F64};
use super::fold::{Kernel, Lanewise};
use super::loops::Loops;
use super::rule::{And, DividedSum, Max, Min, MultipliedSum, Or, Prod, Sum, Xor};
#[cfg(target_arch = "x86_64")]
use super::{float8::Finite, float8_pair};

#[cfg(not(target_arch = "x86_64"))]
type Finite<R> = Lanewise<R>;

/// The kernel, and the operand to call it with.
#[inline(always)]
pub fn look_up<P: Loops>(reduction: &Reduction, sources: usize) -> (&'static Kernel, u64) {
    macro_rules! kernel {
        ($element:ty, $rule:ty) => {{
            const BYTES: usize = size_of::<<$element as Element>::Stored>();
            &Kernel {
                body: P::fold_body::<$element, $rule, { 64 / BYTES }>,
                edge: P::fold_edge::<$element, $rule, { 16 / BYTES }>,
            }
        }};
    }
    macro_rules! by_float {
        ($rule:ty) => {
            by_float!($rule, 8 bits: $rule)
        };
        ($rule:ty, 8 bits: $narrow:ty) => {
            match reduction.data_type {
                DataType::F8E4M3 => kernel!(F8E4M3, $narrow),
                DataType::F8E5M2 => kernel!(F8E5M2, $narrow),
                DataType::F16 => kernel!(F16, $rule),
                DataType::Bf16 => kernel!(Bf16, $rule),
                DataType::F32 => kernel!(F32, $rule),
                DataType::F64 => kernel!(F64, $rule),
                _ => unreachable!("every type of this release is listed"),
            }
        };
    }
    macro_rules! by_type {
        ($rule:ty, signed as $i8:ty, $i16:ty, $i32:ty, $i64:ty; $floats:expr) => {
            match reduction.data_type {
                DataType::I8 => kernel!($i8, $rule),
                DataType::I16 => kernel!($i16, $rule),
                DataType::I32 => kernel!($i32, $rule),
                DataType::I64 => kernel!($i64, $rule),
                DataType::U8 => kernel!(u8, $rule),
                DataType::U16 => kernel!(u16, $rule),
                DataType::U32 => kernel!(u32, $rule),
                DataType::U64 => kernel!(u64, $rule),
                _ => $floats,
            }
        };
        ($rule:ty, floats: $floats:expr) => {
            by_type!($rule, signed as i8, i16, i32, i64; $floats)
        };
        ($rule:ty $(, 8 bits: $narrow:ty)?) => {
            by_type!($rule, floats: by_float!($rule $(, 8 bits: $narrow)?))
        };
        // Wrapping addition and multiplication give the same bits with or without a sign.
        ($rule:ty, signless $(, 8 bits: $narrow:ty)?) => {
            by_type!($rule, signed as u8, u16, u32, u64; by_float!($rule $(, 8 bits: $narrow)?))
        };
    }

    match (reduction.operator, reduction.finish) {
        #[cfg(target_arch = "x86_64")]
        (Operator::Sum, Finish::Keep)
            if matches!(reduction.data_type, DataType::F8E4M3 | DataType::F8E5M2)
                && P::IS_AVX512
                && sources == 2
                && float8_pair::detected() =>
        {
            macro_rules! pair {
                ($element:ty) => {
                    &Kernel {
                        body: float8_pair::body::<$element>,
                        edge: P::fold_edge::<$element, Finite<Sum>, 16>,
                    }
                };
            }
            (if reduction.data_type == DataType::F8E4M3 { pair!(F8E4M3) } else { pair!(F8E5M2) }, 0)
        }
        (Operator::Sum, Finish::Keep) => {
            (by_type!(Lanewise<Sum>, signless, 8 bits: Finite<Sum>), 0)
        }
        (Operator::Sum, Finish::Divide(divisor)) => {
            (by_type!(Lanewise<DividedSum>), divisor.get().into())
        }
        (Operator::Sum, Finish::Multiply(factor)) => {
            (by_type!(Lanewise<MultipliedSum>, signless), widen(factor, reduction.data_type))
        }
        (Operator::Sum, Finish::Average(average)) => {
            let divides = !average.divisor().is_power_of_two();
            let kernel = by_type!(Exact, floats: match (average.has_exponents(), divides) {
                (_, false) if sources == 2 => by_float!(Pair<false>),
                (_, true) if sources == 2 => by_float!(Pair<true>),
                (false, false) => by_float!(Many<false, false>),
                (false, true) => by_float!(Many<false, true>),
                (true, false) => by_float!(Many<true, false>),
                (true, true) => by_float!(Many<true, true>),
            });
            (kernel, average.to_bits())
        }
        (Operator::Prod, _) => (by_type!(Lanewise<Prod>, signless), 0),
        (Operator::Max, _) => (by_type!(Lanewise<Max>, 8 bits: Finite<Max>), 0),
        (Operator::Min, _) => (by_type!(Lanewise<Min>, 8 bits: Finite<Min>), 0),
        (Operator::And, _) => (kernel!(u8, Lanewise<And>), 0),
        (Operator::Or, _) => (kernel!(u8, Lanewise<Or>), 0),
        (Operator::Xor, _) => (kernel!(u8, Lanewise<Xor>), 0),
        _ => unreachable!("every fold of this release is listed"),
    }
}

/// The bits of `factor` in the type that its fold computes in.
#[inline(never)]
fn widen(Scalar(factor): Scalar, data_type: DataType) -> u64 {
    // SAFETY: every CPU has the portable path.
    let [wide] = unsafe {
        match data_type {
            DataType::F8E4M3 => F8E4M3::widen::<Portable, 1>([factor as u8]),
            DataType::F8E5M2 => F8E5M2::widen::<Portable, 1>([factor as u8]),
            DataType::F16 => F16::widen::<Portable, 1>([factor as u16]),
            DataType::Bf16 => Bf16::widen::<Portable, 1>([factor as u16]),
            _ => return factor,
        }
    };
    wide.to_bits().into()
}
