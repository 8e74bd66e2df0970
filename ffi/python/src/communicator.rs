//! Communicators.

use std::ptr::{self, with_exposed_provenance_mut};
use std::sync::{Arc, Mutex};

use anyccl::hal::lock;
use anyccl::raw;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::call::Call;
use crate::device::{Memory, Stream};
use crate::error::raise;
use crate::signals::{SUSPENDED, heeding_signals};
use crate::window::Window;
use crate::work::Work;

#[pyclass(frozen, module = "anyccl._native")]
pub struct Communicator {
    /// `None` once it is closed.
    inner: Mutex<Option<Arc<anyccl::Communicator>>>,
    #[pyo3(get)]
    rank: usize,
    #[pyo3(get)]
    size: usize,
    #[pyo3(get)]
    backend: String,
    #[pyo3(get)]
    device: usize,
}

impl From<anyccl::Communicator> for Communicator {
    fn from(comm: anyccl::Communicator) -> Self {
        let (backend, device) = (comm.device().info().backend.clone(), comm.device().info().index);
        Self {
            rank: comm.rank(),
            size: comm.size(),
            backend,
            device,
            inner: Some(comm.into()).into(),
        }
    }
}

impl Communicator {
    fn open(&self) -> PyResult<Arc<anyccl::Communicator>> {
        lock(&self.inner)
            .clone()
            .ok_or_else(|| PyValueError::new_err("the group has been destroyed"))
    }
}

fn group<'a>(
    comm: &'a anyccl::Communicator,
    calls: &'a [Call],
    stream: Option<&'a anyccl::Stream>,
) -> PyResult<raw::Group<'a>> {
    if ptr::eq(comm, SUSPENDED.get()) {
        let problem = "a signal's handler cannot use a group while it interrupts that group's call";
        return Err(PyValueError::new_err(problem));
    }
    let mut group = raw::Group::new();
    calls.iter().try_for_each(|call| group.add(comm, call.raw()?, stream).map_err(raise))?;
    Ok(group)
}

#[pymethods]
impl Communicator {
    /// Makes the calls on this thread. An exception from a signal's handler aborts the communicator,
    /// since nothing else gives their buffers back.
    fn run(&self, py: Python<'_>, calls: Vec<Call>) -> PyResult<()> {
        let comm = self.open()?;
        py.detach(|| {
            // SAFETY: the package has the addresses from arrays that it holds.
            heeding_signals(Arc::as_ptr(&comm), |keep_waiting| unsafe {
                group(&comm, &calls, None)?.submit_while(keep_waiting).map_err(raise)
            })
        })
    }

    /// Makes the calls and returns. `owners` is kept until they have ended.
    fn start(
        &self,
        py: Python<'_>,
        calls: Vec<Call>,
        stream: Option<Py<Stream>>,
        owners: Py<PyAny>,
    ) -> PyResult<Work> {
        let (comm, work) = (self.open()?, Work::default());
        let ending = work.clone();
        let on_end = move |outcome| {
            // The interpreter lets go of them when it next calls this module.
            drop(owners);
            ending.end(outcome);
        };
        let stream = stream.as_ref().map(|stream| &stream.get().0);
        // SAFETY: the package has the addresses from the arrays in `owners`.
        let start =
            || unsafe { group(&comm, &calls, stream)?.start_unobserved(on_end) }.map_err(raise);
        py.detach(start).map(|observer| work.observed_by(observer))
    }

    fn split(&self, py: Python<'_>, color: Option<u32>, key: i32) -> PyResult<Option<Self>> {
        let comm = self.open()?;
        Ok(py.detach(|| comm.split(color, key)).map_err(raise)?.map(Self::from))
    }

    /// Wraps the vendor's stream with this handle, or else makes one.
    fn stream(&self, py: Python<'_>, handle: Option<usize>) -> PyResult<Stream> {
        let comm = self.open()?;
        let stream = py.detach(|| match handle.map(with_exposed_provenance_mut) {
            // SAFETY: the package passes its user's promise on.
            Some(native) => unsafe { anyccl::Stream::from_native(comm.device(), native) },
            None => anyccl::Stream::new(comm.device()),
        });
        stream.map(Stream).map_err(raise)
    }

    fn allocate(&self, py: Python<'_>, bytes: usize) -> PyResult<Memory> {
        let comm = self.open()?;
        py.detach(|| comm.device().allocate(bytes)).map(|it| Memory(Some(it.into()))).map_err(raise)
    }

    fn create_window(
        &self,
        py: Python<'_>,
        bytes: usize,
        memory: Option<Py<Memory>>,
    ) -> PyResult<Window> {
        let (comm, memory) = (self.open()?, memory.and_then(|it| it.get().0.clone()));
        let window = py.detach(|| match memory {
            Some(memory) => comm.register_window(memory, 0..bytes),
            None => comm.create_window(bytes),
        });
        window.map(Window::from).map_err(raise)
    }

    fn report(&self, py: Python<'_>) -> PyResult<String> {
        let comm = self.open()?;
        Ok(py.detach(|| comm.report()))
    }

    fn abort(&self, py: Python<'_>) {
        if let Ok(comm) = self.open() {
            py.detach(|| comm.abort());
        }
    }

    /// Calls that have been made still run.
    fn close(&self, py: Python<'_>) {
        let comm = lock(&self.inner).take();
        py.detach(|| drop(comm));
    }
}
