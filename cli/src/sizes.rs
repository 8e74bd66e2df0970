//! Sizes in bytes, as the flags give them.

use std::iter;

use crate::failure::{Failure, Result};

const DEFAULT_MIN_BYTES: usize = 8;
const DEFAULT_MAX_BYTES: usize = 64 << 20;
/// Bounds the memory that the rows take.
const MOST_SIZES: usize = 1 << 18;

#[derive(clap::Args)]
pub struct Sizes {
    /// The smallest size, such as 512, 4K, 64M or 1G [default: 8]
    #[arg(short = 'b', long, alias = "minbytes", value_name = "SIZE", value_parser = size)]
    min_bytes: Option<usize>,
    /// The largest size [default: 64M]
    #[arg(short = 'e', long, alias = "maxbytes", value_name = "SIZE", value_parser = size)]
    max_bytes: Option<usize>,
    /// The factor from one size to the next [default: 2, unless there is a step]
    #[arg(short = 'f', long, alias = "stepfactor", value_name = "N")]
    factor: Option<usize>,
    /// The step from one size to the next, unless there is a factor above 1
    #[arg(short = 'i', long, alias = "stepbytes", value_name = "SIZE", value_parser = size)]
    step: Option<usize>,
}

impl Sizes {
    /// Gives the bounds another default, which still gives way to the other bound.
    pub fn default_to(&mut self, bytes: usize) {
        let min = *self.min_bytes.get_or_insert(bytes.min(self.max_bytes.unwrap_or(bytes)));
        self.max_bytes.get_or_insert(bytes.max(min));
    }

    pub fn list(&self) -> Result<Vec<usize>> {
        let Self { min_bytes: min, max_bytes: max, factor, step } = *self;
        match step {
            Some(step) if factor.is_none_or(|factor| factor <= 1) => stepped(min, max, step),
            _ => sizes(min, max, factor.unwrap_or(2)),
        }
    }
}

fn bounds(min: Option<usize>, max: Option<usize>) -> Result<(usize, usize)> {
    let min = min.unwrap_or(DEFAULT_MIN_BYTES.min(max.unwrap_or(usize::MAX)));
    let max = max.unwrap_or(DEFAULT_MAX_BYTES.max(min));
    if min > max {
        let problem = format!("the smallest size (-b {min}) is above the largest (-e {max})");
        return Err(Failure::bad_input(problem));
    }
    Ok((min, max))
}

fn stepped(min: Option<usize>, max: Option<usize>, step: usize) -> Result<Vec<usize>> {
    let (min, max) = bounds(min, max)?;
    if min < max && (max - min).checked_div(step).is_none_or(|steps| steps >= MOST_SIZES) {
        return Err(Failure::bad_input(format!(
            "steps of {step} bytes make over {MOST_SIZES} sizes; raise -i, or use -f"
        )));
    }
    Ok((min..=max).step_by(step.max(1)).collect())
}

fn sizes(min: Option<usize>, max: Option<usize>, factor: usize) -> Result<Vec<usize>> {
    let (min, max) = bounds(min, max)?;
    if factor == 0 || (factor == 1 && min < max) {
        let problem = format!("sizes never grow with a factor of {factor}; -f must be 2 or more");
        return Err(Failure::bad_input(problem));
    }
    let next = |&size: &usize| {
        size.checked_mul(factor).map(|next| next.max(size + 1)).filter(|&next| next <= max)
    };
    Ok(iter::successors(Some(min), next).collect())
}

/// Units are powers of 1024, as in nccl-tests.
pub fn size(text: &str) -> std::result::Result<usize, String> {
    /// Beyond any machine, and small enough that no sum of buffers overflows.
    const LARGEST: f64 = (1u64 << 50) as f64;
    let text = text.trim().to_ascii_uppercase();
    let number = text.trim_end_matches(|letter: char| letter.is_ascii_alphabetic());
    let power = match &text[number.len()..] {
        "" | "B" => Some(0),
        "K" | "KB" | "KIB" => Some(1),
        "M" | "MB" | "MIB" => Some(2),
        "G" | "GB" | "GIB" => Some(3),
        "T" | "TB" | "TIB" => Some(4),
        _ => None,
    };
    match (number.trim().parse::<f64>(), power) {
        (Ok(number), Some(power)) if number >= 0.0 => match number * 1024f64.powi(power) {
            bytes @ ..=LARGEST => Ok(bytes as usize),
            _ => Err("no machine has that much memory".into()),
        },
        _ => Err("expected a size such as 512, 4K, 64M or 1G".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_have_binary_units() {
        let sizes = ["0", "512B", "4k", "1.5K", " 64 MiB", "1G"].map(|text| size(text).unwrap());
        assert_eq!(sizes, [0, 512, 4096, 1536, 64 << 20, 1 << 30]);
        for bad in ["", "K", "-1", "4X", "nan", "inf", "1e300", "99999999999G", "4é"] {
            assert!(size(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn sizes_grow_by_the_factor_even_from_zero() {
        assert_eq!(sizes(Some(0), Some(20), 4).unwrap(), [0, 1, 4, 16]);
        assert_eq!(sizes(Some(8), None, usize::MAX).unwrap(), [8]);
        assert_eq!(sizes(Some(8), Some(8), 1).unwrap(), [8]);
    }

    #[test]
    fn a_default_bound_gives_way_to_a_given_one() {
        assert_eq!(sizes(Some(1 << 30), None, 2).unwrap(), [1 << 30]);
        assert_eq!(sizes(None, Some(4), 2).unwrap(), [4]);
    }
}
