//! Calls on plain PyTorch tensors, which are read here so that a call is one step from Python.
//!
//! Anything else, a wrong argument included, is left to the package's general path.

use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};

use anyccl::{Collective, DataType, Keyword, Parts, ReduceOp, raw};
use pyo3::prelude::*;
use pyo3::types::PyNotImplemented;
use pyo3::{IntoPyObjectExt, intern};

use crate::call::keyword;
use crate::communicator::Communicator;
use crate::device::Stream;

/// One rank's calls on the tensors that it can take as they are.
#[pyclass(frozen, module = "anyccl._native")]
pub struct TensorCalls {
    comm: Py<Communicator>,
    classes: Vec<Py<PyAny>>,
    strided: Py<PyAny>,
    data_types: Vec<(Py<PyAny>, DataType)>,
}

#[derive(Clone, Copy)]
struct Span {
    address: usize,
    count: usize,
    data_type: DataType,
}

impl TensorCalls {
    fn span(&self, tensor: &Bound<'_, PyAny>, is_on_gpu: bool) -> PyResult<Option<Span>> {
        let (py, class) = (tensor.py(), tensor.get_type_ptr().cast());
        let has = |name| tensor.getattr(name)?.is_truthy();
        let says = |name| tensor.call_method0(name)?.is_truthy();
        let number = |name| tensor.call_method0(name)?.extract::<usize>();
        let is_plain = self.classes.iter().any(|plain| plain.as_ptr() == class)
            && match is_on_gpu {
                true => {
                    has(intern!(py, "is_cuda"))?
                        && number(intern!(py, "get_device"))? == self.comm.get().device
                }
                false => has(intern!(py, "is_cpu"))?,
            }
            && tensor.getattr(intern!(py, "layout"))?.is(&self.strided)
            && !has(intern!(py, "is_nested"))?
            && says(intern!(py, "is_contiguous"))?
            && !says(intern!(py, "is_neg"))?;
        if !is_plain {
            return Ok(None);
        }
        let dtype = tensor.getattr(intern!(py, "dtype"))?;
        let Some(&(_, data_type)) = self.data_types.iter().find(|(known, _)| dtype.is(known))
        else {
            return Ok(None);
        };
        let (address, count) = (number(intern!(py, "data_ptr"))?, number(intern!(py, "numel"))?);
        Ok(Some(Span { address, count, data_type }))
    }

    fn describe(
        &self,
        collective: Collective,
        [output, input]: [&Bound<'_, PyAny>; 2],
        is_on_gpu: bool,
    ) -> PyResult<Option<raw::Call<'static>>> {
        if collective == Collective::Barrier {
            return Ok(Some(raw::Call::new(collective, DataType::U8, 0)));
        }
        let from = self.span(input, is_on_gpu)?;
        let to = if output.is(input) { from } else { self.span(output, is_on_gpu)? };
        let Some((from, to)) = from.zip(to).filter(|(a, b)| a.data_type == b.data_type) else {
            return Ok(None);
        };
        let ranks = self.comm.get().size;
        let mut call = raw::Call::new(collective, from.data_type, from.count.min(to.count));
        call.send = with_exposed_provenance(from.address);
        call.recv = with_exposed_provenance_mut(to.address);
        let fits = match collective {
            Collective::AllGather => from.count.checked_mul(ranks) == Some(to.count),
            Collective::ReduceScatter => to.count.checked_mul(ranks) == Some(from.count),
            Collective::AllToAllV => {
                let parts = vec![from.count / ranks; ranks];
                let (send_parts, recv_parts) = (Parts::packed(&parts), Parts::packed(&parts));
                let mut uneven: raw::Call<'_> = call;
                (uneven.send_parts, uneven.recv_parts, uneven.count) = (send_parts, recv_parts, 0);
                call = uneven.into_owned();
                let rows = |tensor: &Bound<'_, PyAny>| {
                    tensor.call_method1(intern!(tensor.py(), "size"), (0,))?.extract::<usize>()
                };
                let is_shared_equally = |tensor| rows(tensor).is_ok_and(|rows| rows % ranks == 0);
                from.count == to.count && [input, output].into_iter().all(is_shared_equally)
            }
            _ => from.count == to.count,
        };
        Ok(fits.then_some(call))
    }
}

#[pymethods]
impl TensorCalls {
    /// `data_types` pairs PyTorch's with the library's.
    #[new]
    fn new(
        comm: Py<Communicator>,
        classes: Vec<Py<PyAny>>,
        strided: Py<PyAny>,
        data_types: Vec<(Py<PyAny>, Bound<'_, PyAny>)>,
    ) -> PyResult<Self> {
        let pairs = data_types.into_iter().map(|(dtype, name)| Ok((dtype, keyword(&name)?)));
        Ok(Self { comm, classes, strided, data_types: pairs.collect::<PyResult<_>>()? })
    }

    /// Gives `NotImplemented` if it has made no call. Otherwise it gives a `Work`, or `None` if the
    /// call has ended or is on the stream.
    #[expect(clippy::too_many_arguments, reason = "a tuple would be an object for each call")]
    fn make(
        &self,
        collective: &str,
        output: &Bound<'_, PyAny>,
        input: &Bound<'_, PyAny>,
        op: &Bound<'_, PyAny>,
        root: &Bound<'_, PyAny>,
        tag: &Bound<'_, PyAny>,
        is_async: bool,
        stream: Option<&Stream>,
    ) -> PyResult<Py<PyAny>> {
        let (py, comm) = (input.py(), self.comm.get());
        let collective = Collective::ALL.iter().find(|it| it.name() == collective);
        let op = op.extract::<&str>().ok();
        let op = ReduceOp::PLAIN.iter().find(|it| Some(it.name()) == op);
        let root = root.extract::<usize>().ok().filter(|&root| root < comm.size);
        if let (Some(&collective), Some(&op), Some(root), Ok(tag @ 0..)) =
            (collective, op, root, tag.extract::<i32>())
            && let Some(mut call) = self.describe(collective, [output, input], stream.is_some())?
            && op.supports(call.data_type)
        {
            (call.op, call.root, call.tag) = (op, root, tag.cast_unsigned());
            // SAFETY: the caller holds the tensors during a call that blocks, their allocator keeps
            // to a stream's order, and otherwise they are the work's owners.
            return unsafe {
                match is_async {
                    false => comm.submit(py, &call, stream).map(|()| py.None()),
                    true => {
                        let owners = (output, input).into_py_any(py)?;
                        let work = comm.post_calls(py, vec![(call, false)], owners)?;
                        (!work.has_ended_well() || collective == Collective::Recv)
                            .then_some(work)
                            .into_py_any(py)
                    }
                }
            };
        }
        PyNotImplemented::get(py).into_py_any(py)
    }
}
