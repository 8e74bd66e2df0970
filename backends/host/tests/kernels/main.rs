//! Runs every kernel test on every instruction set. Those that this CPU lacks show as ignored.

mod float_mode;
mod layout;
mod quantize;
mod reference;
mod support;
mod values;

use std::process::ExitCode;

use anyccl_hal::{HostKernels, Keyword};
use anyccl_host::Isa;
use libtest_mimic::{Arguments, Trial};

macro_rules! named {
    ($($module:ident::$test:ident,)+) => {
        [$((stringify!($test), $module::$test as fn(&dyn HostKernels))),+]
    };
}

fn main() -> ExitCode {
    let tests = named![
        values::known_answers,
        values::every_pair_of_8_bit_values,
        values::finite_8_bit_floats,
        values::every_8_bit_factor,
        values::every_16_bit_value,
        values::random_values,
        values::random_factors,
        values::awkward_divisors,
        values::averages_of_few_and_of_many,
        values::averages_of_partial_results,
        values::signed_zeros_and_nans_in_any_order,
        layout::folds_of_every_length_anywhere,
        layout::sums_of_two_anywhere,
        layout::copies_of_every_length_anywhere,
        layout::copies_over_every_distance,
        layout::a_copy_does_not_write_its_source,
        layout::nothing_is_read_past_the_end,
        quantize::every_16_bit_value_is_quantized,
        quantize::blocks_of_any_length_and_scale_are_quantized,
        float_mode::the_callers_float_mode_is_ignored_and_kept,
    ];
    let mut trials = Vec::new();
    for &isa in Isa::ALL {
        for (name, test) in tests {
            let trial = Trial::test(format!("{isa}::{name}"), move || {
                test(isa.kernels().ok_or(format!("this CPU lacks {isa}"))?);
                Ok(())
            });
            trials.push(trial.with_ignored_flag(isa.kernels().is_none()));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
