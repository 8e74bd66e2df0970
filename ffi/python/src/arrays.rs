//! [Plain](crate::plain) calls on arrays with the buffer protocol, such as NumPy's.

use anyccl::{Collective, DataType};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyMemoryView, PyNotImplemented};

use crate::call::keyword;
use crate::communicator::Communicator;
use crate::export::Export;
use crate::plain::{Request, Span};

/// One rank's calls on the arrays that it can take as they are.
#[pyclass(frozen, module = "anyccl._native")]
pub struct ArrayCalls {
    comm: Py<Communicator>,
    data_types: Vec<(String, DataType)>,
}

impl ArrayCalls {
    /// The span is valid for as long as `export` is.
    fn span(&self, array: &Bound<'_, PyAny>, writes: bool, export: &mut Export) -> Option<Span> {
        let it = export.of_contiguous(array).filter(|it| it.is_writable || !writes)?;
        let &(_, data_type) = self.data_types.iter().find(|(code, data_type)| {
            code.as_bytes() == it.format && data_type.size() == it.width
        })?;
        Some(Span { address: it.address, count: it.bytes / it.width, data_type, rows: it.rows })
    }

    /// `None` if it has made no call.
    fn try_make(
        &self,
        request: Request,
        [output, input]: [&Bound<'_, PyAny>; 2],
        is_async: bool,
    ) -> Option<PyResult<Py<PyAny>>> {
        let (py, comm) = (input.py(), self.comm.get());
        let (mut of_output, mut of_input) = (Export::new(py), Export::new(py));
        let call = request.barrier().or_else(|| {
            let to = self.span(output, request.collective != Collective::Send, &mut of_output)?;
            let from = if output.is(input) { to } else { self.span(input, false, &mut of_input)? };
            request.call(to, from)
        })?;
        // SAFETY: the exports last through a call that blocks, and otherwise the arrays are views,
        // which hold their own exports and are the work's owners.
        Some(unsafe {
            match is_async {
                false => comm.submit(py, &call, None).map(|()| py.None()),
                true => (output, input)
                    .into_py_any(py)
                    .and_then(|owners| comm.start_calls(py, [call], None, owners)?.into_py_any(py)),
            }
        })
    }
}

#[pymethods]
impl ArrayCalls {
    /// `data_types` pairs the `struct` module's codes with the library's types.
    #[new]
    fn new(comm: Py<Communicator>, data_types: Vec<(String, Bound<'_, PyAny>)>) -> PyResult<Self> {
        let pairs = data_types.into_iter().map(|(code, name)| Ok((code, keyword(&name)?)));
        Ok(Self { comm, data_types: pairs.collect::<PyResult<_>>()? })
    }

    /// Gives `NotImplemented` if it has made no call. Otherwise it gives a `Work`, or `None` if the
    /// call blocks.
    fn make<'py>(
        &self,
        collective: &str,
        output: &Bound<'py, PyAny>,
        input: &Bound<'py, PyAny>,
        op: &Bound<'py, PyAny>,
        root: &Bound<'py, PyAny>,
        is_async: bool,
    ) -> PyResult<Py<PyAny>> {
        let made = Request::read(collective, op, root, self.comm.get().size).and_then(|request| {
            if !is_async || request.barrier().is_some() {
                return self.try_make(request, [output, input], is_async);
            }
            // A `bytearray` could be resized once its export had ended.
            let view = |array| PyMemoryView::from(array).ok().map(Bound::into_any);
            let to = view(output)?;
            let from = if output.is(input) { to.clone() } else { view(input)? };
            self.try_make(request, [&to, &from], is_async)
        });
        made.unwrap_or_else(|| PyNotImplemented::get(input.py()).into_py_any(input.py()))
    }
}
