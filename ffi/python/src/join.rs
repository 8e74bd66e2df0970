//! Joining the other ranks. The caller's own thread uses its store, and takes signals meanwhile.

use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use anyccl::{Compression, Config, Error, Rendezvous, Store, StoreError};
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use tokio::sync::oneshot;

use crate::communicator::Communicator;
use crate::error::raise;
use crate::signals::BETWEEN_SIGNALS;

const KEY: &str = "anyccl/rendezvous";

/// A value to set, or none to get one, and where the store's answer goes.
type Request = (Option<Vec<u8>>, oneshot::Sender<Option<Vec<u8>>>);

/// Reaches the waiting thread. An empty message only wakes it.
struct Mailbox(mpsc::Sender<Option<Request>>);

impl Mailbox {
    async fn ask(&self, value: Option<Vec<u8>>) -> Result<Option<Vec<u8>>, StoreError> {
        let (reply, answer) = oneshot::channel();
        let _ = self.0.send(Some((value, reply)));
        Ok(answer.await?)
    }
}

#[anyccl::async_trait]
impl Store for Mailbox {
    async fn set(&self, _: &str, value: &[u8]) -> Result<(), StoreError> {
        self.ask(Some(value.into())).await.map(drop)
    }

    async fn get(&self, _: &str) -> Result<Option<Vec<u8>>, StoreError> {
        self.ask(None).await
    }
}

impl Wake for Mailbox {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(None);
    }
}

fn serve(store: &Bound<'_, PyAny>, (value, reply): Request) -> PyResult<()> {
    let answer = match value {
        Some(value) => {
            store.call_method1("set", (KEY, PyBytes::new(store.py(), &value))).map(|_| None)?
        }
        // PyTorch's `get` waits for the key.
        None if store.hasattr("check")?
            && !store.call_method1("check", ([KEY],))?.is_truthy()? =>
        {
            None
        }
        None => store.call_method1("get", (KEY,))?.extract()?,
    };
    let _ = reply.send(answer);
    Ok(())
}

/// What is `None` comes from the environment. A rank whose start-up has a `failure` only tells the
/// others, and raises.
#[pyfunction]
#[pyo3(signature = (*, place=None, url=None, store=None, backend=None, device=None, seconds=None, plans=Vec::new(), job_rank=None, subgroup=false, failure=None, release_on_failure=None, compress=None, encrypt=None))]
#[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
pub fn connect(
    py: Python<'_>,
    place: Option<(usize, usize)>,
    url: Option<&str>,
    store: Option<Bound<'_, PyAny>>,
    backend: Option<&str>,
    device: Option<usize>,
    seconds: Option<f64>,
    plans: Vec<Py<crate::plan::Proved>>,
    job_rank: Option<usize>,
    subgroup: bool,
    failure: Option<String>,
    release_on_failure: Option<bool>,
    compress: Option<&str>,
    encrypt: Option<&str>,
) -> PyResult<Communicator> {
    let (sender, mut messages) = mpsc::channel();
    let (mailbox, mut config) = (Arc::new(Mailbox(sender)), Config::new());
    config =
        plans.iter().map(|plan| plan.get().0.schedule().clone()).fold(config, Config::add_plan);
    config = job_rank.into_iter().fold(config, Config::job_rank).subgroup(subgroup);
    config = release_on_failure.into_iter().fold(config, Config::release_on_failure);
    if let Some(word) = encrypt {
        let encryption = word.parse().map_err(|it| Error::InvalidArgument(format!("{it}")));
        config = config.encrypt(encryption.map_err(raise)?);
    }
    if let Some((rank, size)) = place {
        config = config.rank(rank, size);
    }
    if let Some(url) = url {
        config = config.rendezvous(url.parse::<Rendezvous>().map_err(raise)?);
    }
    if store.is_some() {
        config = config.rendezvous(Rendezvous::Store { store: mailbox.clone(), key: KEY.into() });
    }
    if let Some(backend) = backend {
        config = config.backend(backend);
    }
    if let Some(device) = device {
        config = config.device(device);
    }
    let compress = compress.map(str::parse::<Compression>).transpose();
    let failure = failure.or(compress.as_ref().err().map(|it| format!("compress: {it}")));
    config = compress.into_iter().flatten().fold(config, Config::compress);
    let timeout = seconds.map(Duration::try_from_secs_f64).transpose();
    let start = || match failure.map_or(timeout.map_err(|it| format!("timeout: {it}")), Err) {
        Ok(timeout) => timeout.into_iter().fold(config, Config::timeout).connect_async(),
        Err(reason) => config.report_failure(Error::InvalidArgument(reason)),
    };
    let (mut joining, waker) = (pin!(py.detach(start)), Waker::from(mailbox));
    loop {
        if let Poll::Ready(outcome) = joining.as_mut().poll(&mut Context::from_waker(&waker)) {
            return outcome.map(Communicator::from).map_err(raise);
        }
        let messages = &mut messages;
        let message = py.detach(move || messages.recv_timeout(BETWEEN_SIGNALS));
        if let (Ok(Some(request)), Some(store)) = (message, &store) {
            serve(store, request)?;
        }
        py.check_signals()?;
    }
}
