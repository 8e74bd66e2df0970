//! The three instructions that make a correctly rounded division out of a reciprocal and fused steps.

pub trait Division: Sized {
    /// `v_div_scale`: scales `self`, which is one of the other two, so that no step is subnormal. Says
    /// whether the quotient must be scaled back.
    fn scale(self, denominator: Self, numerator: Self) -> (Self, bool);
    /// `v_div_fmas`: the last fused step, which scales back before it rounds.
    fn fmas(self, factor: Self, estimate: Self, rescales: bool) -> Self;
    /// `v_div_fixup`: gives the quotient its sign, or replaces it in the special cases.
    fn fix_up(self, denominator: Self, numerator: Self) -> Self;
}

macro_rules! division {
    ($float:ident, $step:literal, $huge:literal, $tiny:literal) => {
        const _: () = {
            const FRACTION: u32 = $float::MANTISSA_DIGITS - 1;
            const BIAS: i32 = $float::MAX_EXP - 1;
            const STEP: $float = $float::from_bits((((BIAS + $step) as u64) << FRACTION) as _);
            const LEAST: $float = $float::from_bits(1);

            fn exponent(value: $float) -> i32 {
                (value.abs().to_bits() >> FRACTION) as i32
            }

            impl Division for $float {
                fn scale(self, denominator: Self, numerator: Self) -> (Self, bool) {
                    let is_tiny = |value: Self| exponent(value) == 0;
                    let only = |which: Self, factor: Self| {
                        if self == which { self * factor } else { self }
                    };
                    match (is_tiny(denominator.recip()), is_tiny(numerator / denominator)) {
                        _ if numerator == 0.0 || denominator == 0.0 => (Self::NAN, false),
                        _ if exponent(numerator) - exponent(denominator) >= $huge => {
                            (only(denominator, STEP), true)
                        }
                        _ if is_tiny(denominator) => (self * STEP, false),
                        (true, true) => (only(denominator, STEP.recip()), true),
                        (true, false) => (self / STEP, false),
                        (false, true) => (only(numerator, STEP), true),
                        _ if exponent(numerator) <= $tiny => (self * STEP, false),
                        _ => (self, false),
                    }
                }

                fn fmas(self, factor: Self, estimate: Self, rescales: bool) -> Self {
                    let rounded = self.mul_add(factor, estimate);
                    if !rescales || exponent(estimate) > BIAS {
                        return if rescales { rounded * STEP } else { rounded };
                    }
                    // Rounding twice errs only if the first made a tie, and the second went the wrong way.
                    let result = rounded / STEP;
                    let (lost, lost_before) =
                        (rounded - result * STEP, self.mul_add(factor, estimate - rounded));
                    let is_tie = 2.0 * lost.abs() == LEAST * STEP;
                    let is_wrong =
                        is_tie && lost_before != 0.0 && (lost < 0.0) == (lost_before < 0.0);
                    if is_wrong { result + LEAST.copysign(lost) } else { result }
                }

                fn fix_up(self, denominator: Self, numerator: Self) -> Self {
                    let is_special = |value: Self| value == 0.0 || !value.is_finite();
                    let underflows =
                        exponent(numerator) - exponent(denominator) < -BIAS - FRACTION as i32;
                    let magnitude = match () {
                        _ if is_special(numerator) || is_special(denominator) => {
                            return numerator / denominator;
                        }
                        _ if underflows => 0.0,
                        _ if self.is_nan() => Self::INFINITY,
                        _ => self.abs(),
                    };
                    if (numerator < 0.0) == (denominator < 0.0) { magnitude } else { -magnitude }
                }
            }
        };
    };
}

division!(f32, 64, 96, 23);
division!(f64, 128, 768, 53);
