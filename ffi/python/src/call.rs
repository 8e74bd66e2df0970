//! A call, as the package describes it.

use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};

use anyccl::{Collective, DataType, Factor, Keyword, Parts, ReduceOp, raw};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::{PyBackedBytes, PyBackedStr};

/// Counts and displacements.
type Table = Option<(Vec<usize>, Vec<usize>)>;

/// `anyccl._batch.Call`.
#[derive(FromPyObject)]
pub struct Call(
    #[pyo3(from_py_with = keyword)] Collective,
    #[pyo3(from_py_with = keyword)] DataType,
    usize,
    usize,
    usize,
    Operator,
    Option<usize>,
    Table,
    Table,
    u32,
);

#[derive(FromPyObject)]
enum Operator {
    Plain(#[pyo3(from_py_with = plain_operator)] ReduceOp),
    PreMulSum(PyBackedBytes),
}

pub fn keyword<K: Keyword>(word: &Bound<'_, PyAny>) -> PyResult<K> {
    K::parse(&word.extract::<PyBackedStr>()?)
        .map_err(|error| PyValueError::new_err(error.to_string()))
}

fn plain_operator(word: &Bound<'_, PyAny>) -> PyResult<ReduceOp> {
    let word = word.extract::<PyBackedStr>()?;
    let op = ReduceOp::PLAIN.iter().find(|op| op.name() == &*word);
    op.copied().ok_or_else(|| PyValueError::new_err("unknown operator"))
}

impl Call {
    pub fn is_from_any_rank(&self) -> bool {
        self.6.is_none()
    }

    pub fn raw(&self) -> PyResult<raw::Call<'_>> {
        let &Self(
            collective,
            data_type,
            count,
            send,
            recv,
            ref op,
            root,
            ref sends,
            ref recvs,
            tag,
        ) = self;
        let mut call = raw::Call::new(collective, data_type, count);
        (call.send, call.recv) = (with_exposed_provenance(send), with_exposed_provenance_mut(recv));
        (call.send_parts, call.recv_parts) = (parts(sends), parts(recvs));
        (call.root, call.tag) = (root.unwrap_or(0), tag);
        call.op = match op {
            Operator::Plain(op) => *op,
            Operator::PreMulSum(bytes) => Factor::from_bytes(data_type, bytes)
                .map(ReduceOp::PreMulSum)
                .ok_or_else(|| PyValueError::new_err("the factor is shorter than an element"))?,
        };
        Ok(call)
    }
}

fn parts(table: &Table) -> Parts<'_> {
    table.as_ref().map(|(counts, starts)| Parts::placed(counts, starts)).unwrap_or_default()
}
