//! [Plain](crate::plain) calls on PyTorch's tensors.

use anyccl::{Collective, DataType, raw};
use pyo3::prelude::*;
use pyo3::types::PyNotImplemented;
use pyo3::{IntoPyObjectExt, intern};

use crate::call::keyword;
use crate::communicator::Communicator;
use crate::device::Stream;
use crate::plain::{Request, Span};

/// One rank's calls on the tensors that it can take as they are.
#[pyclass(frozen, module = "anyccl._native")]
pub struct TensorCalls {
    comm: Py<Communicator>,
    classes: Vec<Py<PyAny>>,
    strided: Py<PyAny>,
    data_types: Vec<(Py<PyAny>, DataType)>,
}

impl TensorCalls {
    fn span(
        &self,
        request: &Request,
        tensor: &Bound<'_, PyAny>,
        is_on_gpu: bool,
    ) -> PyResult<Option<Span>> {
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
        let rows = (request.collective == Collective::AllToAllV)
            .then(|| tensor.call_method1(intern!(py, "size"), (0,)).ok()?.extract().ok())
            .flatten();
        Ok(Some(Span { address, count, data_type, rows }))
    }

    fn describe(
        &self,
        request: &Request,
        [output, input]: [&Bound<'_, PyAny>; 2],
        is_on_gpu: bool,
    ) -> PyResult<Option<raw::Call<'static>>> {
        if let Some(barrier) = request.barrier() {
            return Ok(Some(barrier));
        }
        let from = self.span(request, input, is_on_gpu)?;
        let to = if output.is(input) { from } else { self.span(request, output, is_on_gpu)? };
        Ok(to.zip(from).and_then(|(to, from)| request.call(to, from)))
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
        if let Some(request) = Request::read(collective, op, root, comm.size)
            && let Ok(tag @ 0..) = tag.extract::<i32>()
            && let Some(mut call) = self.describe(&request, [output, input], stream.is_some())?
        {
            call.tag = tag.cast_unsigned();
            // SAFETY: the caller holds the tensors during a call that blocks, their allocator keeps
            // to a stream's order, and otherwise they are the work's owners.
            return unsafe {
                match is_async {
                    false => comm.submit(py, &call, stream).map(|()| py.None()),
                    true => {
                        let owners = (output, input).into_py_any(py)?;
                        match request.collective {
                            Collective::Recv => {
                                Some(comm.post_calls(py, vec![(call, false)], owners)?)
                            }
                            _ => Some(comm.start_calls(py, [call], None, owners)?)
                                .filter(|work| !work.has_ended_well()),
                        }
                        .into_py_any(py)
                    }
                }
            };
        }
        PyNotImplemented::get(py).into_py_any(py)
    }
}
