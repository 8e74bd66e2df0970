//! One-sided windows.

use std::ptr;
use std::ptr::with_exposed_provenance_mut;
use std::sync::{Arc, Mutex};

use anyccl::Event;
use anyccl::raw::Access;
use anyccl_os::lock;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::device::Stream;
use crate::dlpack::{Unversioned, Versioned, to_capsule};
use crate::error::raise;
use crate::signals::heeding_signals;

#[pyclass(frozen, module = "anyccl._native")]
pub struct Window {
    /// `None` once it is closed.
    inner: Mutex<Option<Arc<anyccl::Window>>>,
    /// The arrays of calls on streams, each with the point until which it is used.
    in_use: Mutex<Vec<(Event, Py<PyAny>)>>,
}

impl From<anyccl::Window> for Window {
    fn from(window: anyccl::Window) -> Self {
        Self { inner: Some(window.into()).into(), in_use: Mutex::default() }
    }
}

impl Window {
    fn open(&self) -> PyResult<Arc<anyccl::Window>> {
        let window = lock(&self.inner).clone();
        window.ok_or_else(|| PyValueError::new_err("the window has been destroyed"))
    }

    /// `owners` holds the call's buffer, if it has one.
    fn submit(
        &self,
        py: Python<'_>,
        access: Access,
        stream: Option<Py<Stream>>,
        owners: Option<Py<PyAny>>,
    ) -> PyResult<()> {
        let (window, stream) = (self.open()?, stream.as_ref().map(Py::get));
        py.detach(move || {
            lock(&self.in_use).retain(|(end, _)| end.has_passed() != Ok(true));
            let Some(stream) = stream else {
                // SAFETY: `owners` outlives the call.
                return heeding_signals(ptr::null(), |keep_waiting| unsafe {
                    window.submit_while(access, None, keep_waiting).map_err(raise)
                });
            };
            let end = owners.as_ref().map(|_| Event::new(window.device())).transpose();
            let end = end.map_err(raise)?;
            stream.with(|stream| {
                // SAFETY: `owners` is kept until the stream has passed the call.
                let queued = unsafe { window.submit(access, Some(stream)) };
                if let Some((end, owners)) = end.zip(owners) {
                    match stream.record(&end) {
                        Ok(()) => lock(&self.in_use).push((end, owners)),
                        // Nothing will say when the stream is done with them.
                        Err(_) => std::mem::forget(owners),
                    }
                }
                queued.map_err(raise)
            })
        })
    }
}

impl Drop for Window {
    /// The streams may wait for this thread.
    fn drop(&mut self) {
        let in_use = std::mem::ManuallyDrop::new(std::mem::take(&mut *lock(&self.in_use)));
        if !in_use.is_empty() {
            let _ = anyccl_os::spawn("anyccl-free", move || {
                for (end, _owners) in std::mem::ManuallyDrop::into_inner(in_use) {
                    let _ = end.await_passing();
                }
            });
        }
    }
}

#[pymethods]
impl Window {
    #[classattr]
    const SLOTS: usize = anyccl::Window::SLOTS;

    /// `buffer` is an address and a size, which the package has from the arrays in `owners`.
    /// `place` is a peer and an offset.
    fn put(
        &self,
        py: Python<'_>,
        buffer: (usize, usize),
        place: (usize, usize),
        signal: Option<usize>,
        stream: Option<Py<Stream>>,
        owners: Py<PyAny>,
    ) -> PyResult<()> {
        let ((address, bytes), (peer, offset)) = (buffer, place);
        let source = with_exposed_provenance_mut(address);
        self.submit(py, Access::Put { source, bytes, peer, offset, signal }, stream, Some(owners))
    }

    fn get(
        &self,
        py: Python<'_>,
        buffer: (usize, usize),
        place: (usize, usize),
        stream: Option<Py<Stream>>,
        owners: Py<PyAny>,
    ) -> PyResult<()> {
        let ((address, bytes), (peer, offset)) = (buffer, place);
        let destination = with_exposed_provenance_mut(address);
        self.submit(py, Access::Get { destination, bytes, peer, offset }, stream, Some(owners))
    }

    fn signal(
        &self,
        py: Python<'_>,
        peer: usize,
        slot: usize,
        stream: Option<Py<Stream>>,
    ) -> PyResult<()> {
        self.submit(py, Access::Signal { peer, slot }, stream, None)
    }

    fn wait(
        &self,
        py: Python<'_>,
        slot: usize,
        at_least: u64,
        stream: Option<Py<Stream>>,
    ) -> PyResult<()> {
        self.submit(py, Access::Wait { slot, at_least }, stream, None)
    }

    fn barrier(&self, py: Python<'_>, stream: Option<Py<Stream>>) -> PyResult<()> {
        self.submit(py, Access::Barrier, stream, None)
    }

    fn signals(&self, py: Python<'_>, slot: usize) -> PyResult<u64> {
        let window = self.open()?;
        py.detach(|| window.signals(slot)).map_err(raise)
    }

    fn view(&self, peer: usize) -> PyResult<View> {
        self.open()?.view(peer).map(|view| View(view.into())).map_err(raise)
    }

    fn descriptor(&self, py: Python<'_>) -> PyResult<usize> {
        let window = self.open()?;
        py.detach(|| window.descriptor().map(<*const _>::expose_provenance)).map_err(raise)
    }

    /// Calls that have been made still run.
    fn close(&self, py: Python<'_>) {
        let window = lock(&self.inner).take();
        py.detach(|| drop(window));
    }
}

/// One rank's memory in a window, which stays mapped for as long as this or an array from it lives.
#[pyclass(frozen, module = "anyccl._native")]
pub struct View(Arc<anyccl::WindowView>);

#[pymethods]
impl View {
    #[getter]
    fn address(&self) -> usize {
        self.0.as_ptr().expose_provenance()
    }

    fn capsule<'py>(
        &self,
        py: Python<'py>,
        device: [i32; 2],
        is_versioned: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        let to_capsule =
            if is_versioned { to_capsule::<Versioned> } else { to_capsule::<Unversioned> };
        to_capsule(py, (self.0.as_ptr(), self.0.bytes()), device, Box::new(self.0.clone()))
    }
}
