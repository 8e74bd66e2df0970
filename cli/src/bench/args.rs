//! The flags of `anyccl bench`.

use anyccl::{DataType, Keyword};

use super::manner::Manner;
use super::nccl_tests;
use crate::job::Job;
use crate::launch::parse_ranks;
use crate::sizes::Sizes;
use crate::workload::operation::Operation;
use crate::workload::values::Op;

#[derive(clap::Args)]
pub struct Args {
    /// What to time: broadcast, reduce, all_reduce, all_gather, reduce_scatter, gather, scatter,
    /// all_to_all, the last five also with _v; barrier, sendrecv or all
    #[arg(value_name = "COLLECTIVE", default_value = "all_reduce", value_parser = operations)]
    pub operations: Vec<Choice<Operation>>,
    #[command(flatten)]
    pub sizes: Sizes,
    /// Element types: i8, u8, i16, u16, i32, u32, i64, u64, f16, bf16, f32, f64, f8e4m3, f8e5m2 or
    /// all
    #[arg(short = 'd', long = "datatype", value_name = "TYPES", default_value = "f32")]
    #[arg(value_delimiter = ',', value_parser = data_types)]
    pub data_types: Vec<Choice<DataType>>,
    /// Operators: sum, prod, max, min, avg, and, or, xor, premul_sum or all
    #[arg(short = 'o', long = "op", value_name = "OPS", default_value = "sum")]
    #[arg(value_delimiter = ',', value_parser = ops)]
    pub ops: Vec<Choice<Op>>,
    /// The root of the operations that have one, or all for each rank in turn
    #[arg(short = 'r', long, value_name = "RANK", default_value = "0", value_parser = roots)]
    pub root: Roots,
    #[command(flatten)]
    pub manner: Manner,
    /// An algorithm for every operation that it serves, a plan's name, or auto [default: ANYCCL_ALGO]
    #[arg(long)]
    pub algo: Option<String>,
    /// MSCCL files, or folders of them, separated by colons [default: ANYCCL_ALGO_PATH]
    #[arg(long, value_name = "PATH")]
    pub algo_path: Option<std::ffi::OsString>,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
    /// Read the flags as nccl-tests does: -n is --iters, and the defaults are that tool's
    #[arg(long = nccl_tests::FLAG)]
    nccl_tests: bool,
    #[command(flatten)]
    pub job: Job,
    /// Each process has -t times -g ranks, as threads
    #[arg(short = 't', long, value_name = "N", default_value_t = 1, value_parser = parse_ranks)]
    nthreads: usize,
    /// See -t
    #[arg(short = 'g', long, value_name = "N", default_value_t = 1, value_parser = parse_ranks)]
    ngpus: usize,
}

impl Args {
    /// Passes on the flags that bear on others.
    pub fn settle(&mut self) {
        self.job.ranks_per_process = self.nthreads * self.ngpus;
        if self.nccl_tests {
            self.sizes.default_to(nccl_tests::DEFAULT_BYTES);
        }
    }
}

#[derive(Clone, Copy)]
pub enum Roots {
    One(usize),
    All,
}

/// What one word stands for: one value, or all of them.
pub type Choice<T> = Box<[T]>;

type Parsed<T> = Result<T, String>;

pub fn operations(word: &str) -> Parsed<Choice<Operation>> {
    // nccl-tests has a program for each, such as `all_reduce_perf`.
    choose(word.strip_suffix("_perf").unwrap_or(word), &Operation::all(), Operation::name, &[])
}

fn roots(word: &str) -> Parsed<Roots> {
    if word.trim().eq_ignore_ascii_case("all") {
        return Ok(Roots::All);
    }
    word.trim().parse().map(Roots::One).map_err(|_| "expected a rank, or all".into())
}

pub fn data_types(word: &str) -> Parsed<Choice<DataType>> {
    use DataType::*;
    let other_spellings = [
        ("int8", I8),
        ("char", I8),
        ("uint8", U8),
        ("int16", I16),
        ("uint16", U16),
        ("int32", I32),
        ("int", I32),
        ("uint32", U32),
        ("int64", I64),
        ("uint64", U64),
        ("half", F16),
        ("float16", F16),
        ("bfloat16", Bf16),
        ("float", F32),
        ("float32", F32),
        ("double", F64),
        ("float64", F64),
        ("fp8_e4m3", F8E4M3),
        ("fp8_e5m2", F8E5M2),
    ];
    choose(word, DataType::ALL, DataType::name, &other_spellings)
}

pub fn ops(word: &str) -> Parsed<Choice<Op>> {
    choose(word, Op::ALL, Op::name, &[("mulsum", Op::PreMulSum)])
}

/// Ignores case and separators, so that nccl-tests' `alltoall` is `all_to_all`.
fn choose<T: Copy>(
    word: &str,
    all: &[T],
    name: fn(T) -> &'static str,
    other_spellings: &[(&'static str, T)],
) -> Parsed<Choice<T>> {
    let plain = |word: &str| word.trim().replace(['_', '-'], "").to_ascii_lowercase();
    let word = plain(word);
    if word == "all" {
        return Ok(all.into());
    }
    let names = all.iter().map(|&value| (name(value), value));
    let mut spellings = names.clone().chain(other_spellings.iter().copied());
    match spellings.find(|(spelling, _)| plain(spelling) == word) {
        Some((_, value)) => Ok([value].into()),
        None => {
            let names: Vec<_> = names.map(|(name, _)| name).collect();
            Err(format!("expected one of {}, all", names.join(", ")))
        }
    }
}

#[cfg(test)]
mod tests {
    use anyccl::{Collective, ReduceOp};

    use super::*;

    #[test]
    fn the_spellings_of_nccl_tests_are_understood() {
        assert_eq!(*data_types("Half").unwrap(), [DataType::F16]);
        assert_eq!(*ops("mulsum").unwrap(), [Op::PreMulSum]);
        let uneven = Operation::Collective(Collective::AllToAllV);
        assert_eq!(*operations("alltoallv").unwrap(), [uneven]);
    }

    #[test]
    fn all_means_every_operator_of_the_library() {
        let ours: Vec<_> = ops("all").unwrap().iter().map(|op| op.name()).collect();
        let theirs = ReduceOp::PLAIN.iter().copied().chain([ReduceOp::pre_mul_sum(1)]);
        assert_eq!(ours, theirs.map(ReduceOp::name).collect::<Vec<_>>());
    }
}
