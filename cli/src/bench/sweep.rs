//! The rows that the flags ask for.

use anyccl::{Algorithm, DataType, Keyword};

use super::args::{Args, Choice, Roots};
use crate::failure::{Failure, Result};
use crate::output::{self, counted};
use crate::workload::operation::Operation;
use crate::workload::values::Op;

/// One row of the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Case {
    pub operation: Operation,
    pub data_type: DataType,
    pub op: Option<Op>,
    pub root: usize,
    /// The elements in one part.
    pub count: usize,
    /// The size of the larger buffer.
    pub bytes: usize,
    /// `None` leaves it to the communicator.
    pub algorithm: Option<Algorithm>,
}

impl Case {
    /// One for each size, less those that round to the same count.
    pub fn at_sizes(
        operation: Operation,
        data_type: DataType,
        op: Option<Op>,
        root: usize,
        ranks: usize,
        sizes: &[usize],
    ) -> Vec<Self> {
        let empty = Self { operation, data_type, op, root, count: 0, bytes: 0, algorithm: None };
        if !operation.moves_data() {
            return vec![Self { data_type: DataType::U8, ..empty }];
        }
        let unit = operation.parts(ranks) * data_type.size();
        let counts = sizes.iter().map(|&size| (size / unit).max(size.min(1)));
        let mut cases: Vec<_> =
            counts.map(|count| Self { count, bytes: count * unit, ..empty }).collect();
        cases.dedup();
        cases
    }
}

pub fn cases(args: &Args, ranks: usize) -> Result<Vec<Case>> {
    let sizes = args.sizes.list()?;
    let operations = distinct(&args.operations);
    let roots = match args.root {
        Roots::One(root) if root >= ranks => {
            let ranks = counted(ranks, "rank");
            return Err(Failure::bad_input(format!("root {root} is out of range for {ranks}")));
        }
        Roots::One(root) => root..root + 1,
        Roots::All => 0..ranks,
    };
    if let Some(Ok(algorithm)) = args.algo.as_deref().map(Algorithm::parse) {
        check_algorithm(algorithm, &operations)?;
    }
    let mut cases = Vec::new();
    for operation in operations {
        for (data_type, op) in arithmetic(args, operation)? {
            let most = if operation.collective().has_root() { ranks } else { 1 };
            for root in roots.clone().take(most) {
                cases.extend(Case::at_sizes(operation, data_type, op, root, ranks, &sizes));
            }
        }
    }
    // A barrier is the same for every type.
    cases.dedup();
    Ok(cases)
}

pub fn distinct<T: Copy + PartialEq>(choices: &[Choice<T>]) -> Vec<T> {
    output::tally(choices.concat()).into_iter().map(|(value, _)| value).collect()
}

fn arithmetic(args: &Args, operation: Operation) -> Result<Vec<(DataType, Option<Op>)>> {
    let data_types = distinct(&args.data_types);
    if !operation.collective().reduces() {
        return Ok(data_types.into_iter().map(|data_type| (data_type, None)).collect());
    }
    let pairs = pairs(&data_types, &distinct(&args.ops))?;
    Ok(pairs.into_iter().map(|(data_type, op)| (data_type, Some(op))).collect())
}

/// The types and operators that go together. Other pairs are left out, as `all` needs.
pub fn pairs(data_types: &[DataType], ops: &[Op]) -> Result<Vec<(DataType, Op)>> {
    let pairs = data_types.iter().flat_map(|&data_type| ops.iter().map(move |&op| (data_type, op)));
    let pairs: Vec<_> = pairs.filter(|&(data_type, op)| op.supports(data_type)).collect();
    if pairs.is_empty() {
        return Err(Failure::bad_input("and, or and xor need an integer type, such as -d i32"));
    }
    Ok(pairs)
}

fn check_algorithm(algorithm: Algorithm, operations: &[Operation]) -> Result<()> {
    let serves = |algorithm: Algorithm| {
        operations.iter().any(|operation| algorithm.serves(operation.collective()))
    };
    if serves(algorithm) {
        return Ok(());
    }
    let names: Vec<_> = operations.iter().map(|operation| operation.name()).collect();
    let others = Algorithm::ALL.iter().filter(|&&other| serves(other)).map(|other| other.name());
    Err(Failure::bad_input(format!(
        "algorithm {algorithm} does not serve {}; expected one of {}",
        names.join(" or "),
        others.chain(["auto"]).collect::<Vec<_>>().join(", ")
    )))
}
