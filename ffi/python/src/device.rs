//! A device's memory and streams.

use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use std::sync::Arc;

use anyccl::hal::Backend;
use anyccl::{Device, XpuBackend};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::error::raise;

/// Those of the `xpu` backend's devices, in its order.
#[pyfunction]
pub fn xpu_uuids(py: Python<'_>) -> PyResult<Vec<Vec<u8>>> {
    let devices = py.detach(|| XpuBackend::new().devices());
    Ok(devices.map_err(|error| raise(error.into()))?.iter().map(|it| it.uuid.into()).collect())
}

/// An application's SYCL queue. Making one has the `xpu` backend work in the queue's context.
#[pyclass(frozen, module = "anyccl._native")]
pub struct SyclQueue(anyccl_xpu::SyclQueue);

impl SyclQueue {
    /// # Safety
    ///
    /// As for [`XpuBackend::adopt_sycl_queue`].
    unsafe fn at(address: usize) -> PyResult<Self> {
        // SAFETY: the caller's promise.
        let queue = unsafe { XpuBackend::adopt_sycl_queue(with_exposed_provenance(address)) };
        queue.map(Self).map_err(|error| raise(error.into()))
    }
}

#[pymethods]
impl SyclQueue {
    #[new]
    fn new(py: Python<'_>, address: usize) -> PyResult<Self> {
        // SAFETY: the package has the address from an object that it holds.
        py.detach(|| unsafe { Self::at(address) })
    }

    /// The `xpu` backend's index for its device.
    #[getter]
    fn device(&self) -> usize {
        self.0.device
    }

    /// Whether a call on it blocks the thread while it waits for a peer.
    #[getter]
    fn blocks(&self) -> bool {
        self.0.blocks
    }
}

/// Memory on a rank's device, which is freed with this object.
#[pyclass(frozen, module = "anyccl._native")]
pub struct Memory(pub Option<Arc<anyccl::Memory>>);

impl Drop for Memory {
    /// A GPU's free waits for its streams, which may wait for this thread.
    fn drop(&mut self) {
        if let Some(memory) = self.0.take_if(|it| it.device().hal().host_kernels().is_none()) {
            let _ = anyccl_os::spawn("anyccl-free", || drop(memory));
        }
    }
}

#[pymethods]
impl Memory {
    #[getter]
    fn address(&self) -> usize {
        self.0.as_ref().map_or(0, |memory| memory.as_ptr().expose_provenance())
    }
}

/// As [`Stream::with`], for calls that may have no stream.
pub fn with_stream<T>(
    stream: Option<&Stream>,
    calls: impl FnOnce(Option<&anyccl::Stream>) -> PyResult<T>,
) -> PyResult<T> {
    match stream {
        Some(stream) => stream.with(|stream| calls(Some(stream))),
        None => calls(None),
    }
}

/// A queue of work on a rank's device.
#[pyclass(frozen, module = "anyccl._native")]
pub struct Stream {
    inner: anyccl::Stream,
    /// The SYCL queue that it stands for, which is no stream of Level Zero's.
    queue: Option<SyclQueue>,
}

impl Stream {
    /// Wraps the vendor's stream with this handle, or else makes one.
    ///
    /// # Safety
    ///
    /// As for [`anyccl::Stream::from_native`].
    pub unsafe fn new(device: &Device, handle: Option<usize>) -> PyResult<Self> {
        let inner = match handle.map(with_exposed_provenance_mut) {
            // SAFETY: the caller's promise.
            Some(native) => unsafe { anyccl::Stream::from_native(device, native) },
            None => anyccl::Stream::new(device),
        };
        Ok(Self { inner: inner.map_err(raise)?, queue: None })
    }

    /// One for the SYCL queue at `address`.
    ///
    /// # Safety
    ///
    /// As for [`XpuBackend::adopt_sycl_queue`].
    pub unsafe fn of_sycl_queue(device: &Device, address: usize) -> PyResult<Self> {
        // SAFETY: the caller's promise.
        let queue = unsafe { SyclQueue::at(address) }?;
        let (info, theirs) = (device.info(), queue.0.device);
        if (&*info.backend, info.index) != ("xpu", theirs) {
            return Err(PyValueError::new_err(format!(
                "the SYCL queue is on xpu device {theirs}, but this rank has joined on {} device {}",
                info.backend, info.index
            )));
        }
        Ok(Self { inner: anyccl::Stream::new(device).map_err(raise)?, queue: Some(queue) })
    }

    /// Runs `calls`, so that what they put on the stream is in the order of its SYCL queue too.
    pub fn with<T>(&self, calls: impl FnOnce(&anyccl::Stream) -> PyResult<T>) -> PyResult<T> {
        let Some(SyclQueue(queue)) = &self.queue else { return calls(&self.inner) };
        let list = self.inner.native().map_err(raise)?;
        // SAFETY: the backend made the stream on the queue's device, and all its uses come here.
        unsafe { queue.order(list, || calls(&self.inner)) }.map_err(|error| raise(error.into()))?
    }
}

#[pymethods]
impl Stream {
    /// The vendor's handle, such as a `CUstream`.
    #[getter]
    fn handle(&self, py: Python<'_>) -> PyResult<usize> {
        if self.queue.is_some() {
            return Err(PyValueError::new_err("the stream is a SYCL queue's, and has no handle"));
        }
        py.detach(|| self.inner.native().map(|it| it.expose_provenance())).map_err(raise)
    }

    /// Says that it waits for `other`, so that a call's failure there passes on to its own.
    fn _follow(&self, py: Python<'_>, other: &Self) -> PyResult<()> {
        py.detach(|| self.inner.follow(&other.inner)).map_err(raise)
    }

    /// Waits for the work that is on it, and raises the first error of a call among that.
    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        // With no calls, that still puts the stream behind its SYCL queue's work.
        py.detach(|| self.with(|_| Ok(())).and_then(|()| self.inner.synchronize().map_err(raise)))
    }
}
