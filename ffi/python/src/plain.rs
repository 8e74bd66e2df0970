//! Calls on arrays that can be taken as they are, which are read here so that a call is one step from
//! Python.
//!
//! Anything else, a wrong argument included, is left to the package's general path.

use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};

use anyccl::{Collective, DataType, Keyword, Parts, ReduceOp, raw};
use pyo3::prelude::*;

/// Contiguous elements.
#[derive(Clone, Copy)]
pub struct Span {
    pub address: usize,
    pub count: usize,
    pub data_type: DataType,
    /// The length of dimension 0. Only an all-to-all needs it.
    pub rows: Option<usize>,
}

/// A call's arguments other than its arrays.
#[derive(Clone, Copy)]
pub struct Request {
    pub collective: Collective,
    op: ReduceOp,
    root: usize,
    ranks: usize,
}

impl Request {
    pub fn read(
        collective: &str,
        op: &Bound<'_, PyAny>,
        root: &Bound<'_, PyAny>,
        ranks: usize,
    ) -> Option<Self> {
        let collective = *Collective::ALL.iter().find(|it| it.name() == collective)?;
        let op = op.extract::<&str>().ok()?;
        let op = *ReduceOp::PLAIN.iter().find(|it| it.name() == op)?;
        let root = root.extract::<usize>().ok().filter(|&root| root < ranks)?;
        Some(Self { collective, op, root, ranks })
    }

    /// The call, if it has no arrays.
    pub fn barrier(&self) -> Option<raw::Call<'static>> {
        (self.collective == Collective::Barrier)
            .then(|| raw::Call::new(Collective::Barrier, DataType::U8, 0))
    }

    /// The call, if the arrays suit it.
    pub fn call(&self, to: Span, from: Span) -> Option<raw::Call<'static>> {
        let Self { collective, op, root, ranks } = *self;
        let mut call = raw::Call::new(collective, from.data_type, from.count.min(to.count));
        call.send = with_exposed_provenance(from.address);
        call.recv = with_exposed_provenance_mut(to.address);
        (call.op, call.root) = (op, root);
        let fits = match collective {
            Collective::AllGather => from.count.checked_mul(ranks) == Some(to.count),
            Collective::ReduceScatter => to.count.checked_mul(ranks) == Some(from.count),
            Collective::AllToAllV => {
                let parts = vec![from.count / ranks; ranks];
                let (send_parts, recv_parts) = (Parts::packed(&parts), Parts::packed(&parts));
                let mut uneven: raw::Call<'_> = call;
                (uneven.send_parts, uneven.recv_parts, uneven.count) = (send_parts, recv_parts, 0);
                call = uneven.into_owned();
                let is_shared_equally = |it: Span| it.rows.is_some_and(|rows| rows % ranks == 0);
                from.count == to.count && is_shared_equally(from) && is_shared_equally(to)
            }
            _ => from.count == to.count,
        };
        (fits && from.data_type == to.data_type && op.supports(from.data_type)).then_some(call)
    }
}
