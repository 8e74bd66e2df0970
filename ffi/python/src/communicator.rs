//! Communicators.

use std::ptr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyccl::{Collective, raw};
use anyccl_os::lock;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::call::Call;
use crate::device::{Memory, Stream, with_stream};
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
    pub size: usize,
    #[pyo3(get)]
    backend: String,
    #[pyo3(get)]
    pub device: usize,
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

    /// Makes a call on this thread, or on a stream.
    ///
    /// # Safety
    ///
    /// As for [`anyccl::Communicator::submit`].
    pub unsafe fn submit(
        &self,
        py: Python<'_>,
        call: &raw::Call<'_>,
        stream: Option<&Stream>,
    ) -> PyResult<()> {
        // SAFETY: the caller's promise.
        unsafe { self.submit_all(py, [call.clone()], stream) }
    }

    /// An exception from a signal's handler aborts the communicator, since nothing else gives the
    /// calls' buffers back.
    ///
    /// # Safety
    ///
    /// As for [`raw::Group::submit`].
    unsafe fn submit_all<'a>(
        &self,
        py: Python<'_>,
        calls: impl IntoIterator<Item = raw::Call<'a>> + Send,
        stream: Option<&Stream>,
    ) -> PyResult<()> {
        let comm = self.open()?;
        py.detach(|| {
            with_stream(stream, |stream| {
                // SAFETY: the caller's promise.
                heeding_signals(Arc::as_ptr(&comm), |keep_waiting| unsafe {
                    group(&comm, calls, stream)?.submit_while(keep_waiting).map_err(raise)
                })
            })
        })
    }

    /// Makes calls and returns.
    ///
    /// # Safety
    ///
    /// `owners` keeps the calls' buffers.
    pub unsafe fn start_calls<'a>(
        &self,
        py: Python<'_>,
        calls: impl IntoIterator<Item = raw::Call<'a>> + Send,
        stream: Option<&Stream>,
        owners: Py<PyAny>,
    ) -> PyResult<Work> {
        let (comm, work) = (self.open()?, Work::default());
        let ending = work.ending(owners);
        let on_end = move |outcome: anyccl::Result<()>| ending.note(outcome.map(|()| None));
        let start = |stream: Option<&anyccl::Stream>| {
            // SAFETY: the ending keeps the buffers.
            unsafe { group(&comm, calls, stream)?.start_unobserved(on_end) }.map_err(raise)
        };
        work.note_start(&comm, py.detach(|| with_stream(stream, start))?);
        Ok(work)
    }

    /// Makes calls and returns. Receives match by tag, and those marked take from any rank.
    ///
    /// # Safety
    ///
    /// `owners` keeps the calls' buffers.
    pub unsafe fn post_calls(
        &self,
        py: Python<'_>,
        calls: Vec<(raw::Call<'_>, bool)>,
        owners: Py<PyAny>,
    ) -> PyResult<Work> {
        let (comm, work) = (self.open()?, Work::default());
        // SAFETY: the caller's promise.
        py.detach(|| unsafe { post(&comm, calls, &work, owners) }).map(|()| work)
    }
}

/// # Safety
///
/// As for [`Communicator::post_calls`].
unsafe fn post(
    comm: &Arc<anyccl::Communicator>,
    calls: Vec<(raw::Call<'_>, bool)>,
    work: &Work,
    owners: Py<PyAny>,
) -> PyResult<()> {
    let (receives, others): (Vec<_>, Vec<_>) =
        calls.into_iter().partition(|(call, _)| call.collective == Collective::Recv);
    receives.iter().try_for_each(|(call, _)| comm.check(call)).map_err(raise)?;
    let others = group(comm, others.into_iter().map(|(call, _)| call), None)?;
    let ending = Arc::new(work.ending(owners));
    // Or else the work would end well as the ending is dropped.
    let refuse = |error: anyccl::Error| {
        ending.note(Err(error.clone()));
        raise(error)
    };
    for (call, from_any_rank) in receives {
        let ending = ending.clone();
        let on_end = move |outcome: anyccl::Result<_>| ending.note(outcome.map(Some));
        // SAFETY: the ending keeps the buffer, and the package asks before it receives on a stream.
        let posted = unsafe { comm.post_receive(call.into_owned(), from_any_rank, on_end) };
        work.add_receive(posted.map_err(refuse)?);
    }
    let theirs = ending.clone();
    let on_end = move |outcome: anyccl::Result<()>| theirs.note(outcome.map(|()| None));
    // SAFETY: the ending keeps the buffers.
    unsafe { others.start_unobserved(on_end) }.map(|it| work.note_start(comm, it)).map_err(refuse)
}

fn raw_calls(calls: &[Call]) -> PyResult<Vec<raw::Call<'_>>> {
    calls.iter().map(Call::raw).collect()
}

fn group<'a, 'c: 'a>(
    comm: &'a anyccl::Communicator,
    calls: impl IntoIterator<Item = raw::Call<'c>>,
    stream: Option<&'a anyccl::Stream>,
) -> PyResult<raw::Group<'a>> {
    if ptr::eq(comm, SUSPENDED.get()) {
        let problem = "a signal's handler cannot use a group while it interrupts that group's call";
        return Err(PyValueError::new_err(problem));
    }
    let mut group = raw::Group::new();
    calls.into_iter().try_for_each(|call| group.add(comm, call, stream)).map_err(raise)?;
    Ok(group)
}

#[pymethods]
impl Communicator {
    /// Makes the calls on this thread.
    fn run(&self, py: Python<'_>, calls: Vec<Call>) -> PyResult<()> {
        // SAFETY: the package has the addresses from arrays that it holds.
        unsafe { self.submit_all(py, raw_calls(&calls)?, None) }
    }

    /// Makes the calls and returns. `owners` is kept until they have ended.
    fn start(
        &self,
        py: Python<'_>,
        calls: Vec<Call>,
        stream: Option<&Stream>,
        owners: Py<PyAny>,
    ) -> PyResult<Work> {
        // SAFETY: the package has the addresses from the arrays in `owners`.
        unsafe { self.start_calls(py, raw_calls(&calls)?, stream, owners) }
    }

    /// The same with no stream, and with receives that match by tag.
    fn post(
        &self,
        py: Python<'_>,
        calls: Vec<Call>,
        owners: Py<PyAny>,
        work: &Work,
    ) -> PyResult<()> {
        let comm = self.open()?;
        let calls = raw_calls(&calls)?.into_iter().zip(calls.iter().map(Call::is_from_any_rank));
        // SAFETY: the package has the addresses from the arrays in `owners`.
        py.detach(|| unsafe { post(&comm, calls.collect(), work, owners) })
    }

    /// Whether a receive from `peer` must be posted, to keep its place among those that have been.
    fn is_matching(&self, py: Python<'_>, peer: usize) -> PyResult<bool> {
        let comm = self.open()?;
        Ok(py.detach(|| comm.is_matching(peer)))
    }

    fn set_timeout(&self, seconds: f64) -> PyResult<()> {
        let timeout = Duration::try_from_secs_f64(seconds)
            .map_err(|error| PyValueError::new_err(format!("timeout: {error}")))?;
        self.open()?.set_timeout(timeout).map_err(raise)
    }

    /// Why a call holds a GPU's stream, if one does. The stream stays held.
    fn held_failure(&self, py: Python<'_>) -> Option<String> {
        let comm = self.open().ok()?;
        py.detach(move || comm.held_failure()).map(|error| error.to_string())
    }

    /// Waits for the calls so far, and raises the communicator's failure.
    fn drain(&self, py: Python<'_>) -> PyResult<()> {
        let comm = self.open()?;
        py.detach(|| comm.drain()).map_err(raise)
    }

    fn split(&self, py: Python<'_>, color: Option<u32>, key: i32) -> PyResult<Option<Self>> {
        let comm = self.open()?;
        Ok(py.detach(|| comm.split(color, key)).map_err(raise)?.map(Self::from))
    }

    /// Wraps the vendor's stream with this handle, or else makes one.
    fn stream(&self, py: Python<'_>, handle: Option<usize>) -> PyResult<Stream> {
        let comm = self.open()?;
        // SAFETY: the package passes its user's promise on.
        py.detach(|| unsafe { Stream::new(comm.device(), handle) })
    }

    /// Makes one whose calls are in the order of the SYCL queue at this address.
    fn sycl_stream(&self, py: Python<'_>, address: usize) -> PyResult<Stream> {
        let comm = self.open()?;
        // SAFETY: the package has the address from an object that it holds.
        py.detach(|| unsafe { Stream::of_sycl_queue(comm.device(), address) })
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
