//! How ranks find each other.
//!
//! There is one mechanism: every rank is a client of one root, which collects their peer infos and
//! hands all of them to each. The addresses differ only in who runs the root, and in how the others
//! learn where it is.

mod address;
mod client;
mod host_probe;
pub mod id;
pub mod messages;
pub mod registry;
mod root;
mod secret;
pub mod store;

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use anyccl_transport::Encryption;

pub use address::BootstrapAddress;
use client::BootstrapClient;
pub use id::BootstrapId;
use messages::{Join, shortened};
pub use secret::Secret;
pub use store::{Store, StoreError};

use crate::endpoint::{Endpoint, PendingEndpoint};
use crate::net::id::{id_of, process_id};
use crate::net::thread::ControlThread;
use crate::protocol::PROTOCOL;
use crate::{Failure, FailureKind};

/// A bootstrap in progress, as a future for any executor. Dropping it withdraws the rank.
pub struct Bootstrapping<T = Endpoint> {
    task: tokio::task::JoinHandle<Result<T, Failure>>,
    _thread: Arc<ControlThread>,
}

impl<T> Future for Bootstrapping<T> {
    type Output = Result<T, Failure>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.task).poll(context).map(|joined| joined.map_err(ended_early)?)
    }
}

fn ended_early(error: tokio::task::JoinError) -> Failure {
    FailureKind::System.because(format!("start-up ended early: {error}"))
}

impl<T> Drop for Bootstrapping<T> {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// What a rank needs in order to find the others.
pub struct Bootstrap {
    /// Where the root is.
    pub address: BootstrapAddress,
    /// This rank's number.
    pub rank: u32,
    /// The number of ranks.
    pub size: u32,
    /// A bootstrap id has a secret of its own, and does not use this.
    pub secret: Secret,
    /// The launcher's name for the job. Rank 0 turns away ranks that have another.
    pub job: Option<String>,
    /// Logs a warning.
    pub warn: fn(&str),
}

impl Bootstrap {
    /// Contacts the root only to tell the others why this rank's start-up has failed. It ends once
    /// they have been told, or have been away for some seconds.
    pub fn report(
        self,
        reason: &str,
        timeout: Duration,
        interfaces: Option<String>,
    ) -> Result<Bootstrapping<()>, Failure> {
        let thread = ControlThread::shared()?;
        let (mut client, address) = self.into_client(timeout, interfaces);
        client.join.failure = Some(shortened(reason));
        let task = thread.spawn(async move { client.run(address).await.map(drop) });
        Ok(Bootstrapping { task, _thread: thread })
    }

    fn into_client(
        self,
        timeout: Duration,
        interfaces: Option<String>,
    ) -> (BootstrapClient, BootstrapAddress) {
        let Self { address, rank, size, secret, job, warn } = self;
        let (job, process) = (job.map(|job| id_of(&[job.as_bytes()])), process_id());
        let join =
            Join { protocol: PROTOCOL, rank, size, timeout, process, job, ..Join::default() };
        (BootstrapClient { join, secret, interfaces, warn, encrypts: true }, address)
    }
}

impl PendingEndpoint {
    /// Registers with the root, and joins the communicator once all ranks have.
    pub fn bootstrap(self, bootstrap: Bootstrap) -> Bootstrapping {
        let thread = self.thread.clone();
        let (mut client, address) =
            bootstrap.into_client(self.profile.timeout, self.profile.interfaces.clone());
        client.encrypts = self.profile.encryption != Encryption::Never;
        client.join.info = self.info().to_bytes();
        let task = thread.spawn(async move {
            let (infos, key) = client.run(address).await?;
            let endpoint = self.join(infos, key)?;
            // It is too late to withdraw: the others wait for this rank's part in the probe.
            let ready = async move { endpoint.until_ready(true).await.map(|()| endpoint) };
            tokio::spawn(ready).await.map_err(ended_early)?
        });
        Bootstrapping { task, _thread: thread }
    }
}
