//! A rank's side of a bootstrap: finding the root, joining, and waiting for the others.

use std::fmt::Display;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::address::{BootstrapAddress, loopback_address};
use super::host_probe::{ProbeListener, probe_host};
use super::id::BootstrapId;
use super::messages::{ClientMessage, Join, RootMessage, name_of_root, read_infos, shortened};
use super::root::{FAILURE_WAIT, Options, Warn, another_job, run_root};
use super::secret::Secret;
use super::store::IdStore;
use crate::net::address::Address;
use crate::net::dial::{DialErrors, Dialer};
use crate::net::handshake::{HandshakeError, Key};
use crate::net::listener::Listener;
use crate::net::socket::{Socket, is_tampered};
use crate::net::thread::run_blocking;
use crate::peers::PeerInfo;
use crate::{Failure, FailureKind};

/// Ends an attempt on an old address, at which something silent now listens.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(30);
const FIRST_RETRY: Duration = Duration::from_millis(1);
const SLOWEST_RETRY: Duration = Duration::from_millis(200);
/// The root's timeout should pass first, since it knows who is missing.
const ROOT_GRACE: Duration = Duration::from_secs(2);
/// How long the root that a file already names has to show that it is still there.
const EARLIER_ROOT_TIMEOUT: Duration = Duration::from_secs(1);

/// Every rank's peer info, and the key to their listeners.
type Outcome = Result<(Vec<PeerInfo>, Key), Failure>;

/// Why an attempt to connect to the root failed.
enum AttemptError {
    NotYet(String),
    Never(Failure),
}

pub struct BootstrapClient {
    pub join: Join,
    pub secret: Secret,
    pub interfaces: Option<String>,
    pub warn: Warn,
    /// No rank knows the others' hosts yet, and even loopback may lead through a tunnel.
    pub encrypts: bool,
}

impl BootstrapClient {
    pub async fn run(&self, address: BootstrapAddress) -> Outcome {
        match address {
            BootstrapAddress::Id(id) => self.with_id(&id).await,
            BootstrapAddress::Tcp { host, port } => self.over_tcp(&host, port).await,
            BootstrapAddress::Local(job) => self.on_this_host(&job).await,
            BootstrapAddress::File(path) => self.through_store(IdStore::File(path)).await,
            BootstrapAddress::Store { store, key } => {
                self.through_store(IdStore::Store(store, key)).await
            }
        }
    }

    fn has_failed(&self) -> bool {
        self.join.failure.is_some()
    }

    /// How long any one step may take.
    fn time_limit(&self) -> Duration {
        self.join.timeout.min(if self.has_failed() { FAILURE_WAIT } else { Duration::MAX })
    }

    async fn with_id(&self, id: &BootstrapId) -> Outcome {
        let key = id.key();
        let connected = timeout(self.time_limit(), self.dialer(&key).find(&id.address)).await;
        let kind = if connected.is_ok() { FailureKind::Remote } else { FailureKind::Timeout };
        let socket = connected.unwrap_or_else(|elapsed| {
            Err(DialErrors::of(None, HandshakeError::Io(elapsed.into())))
        });
        let socket = socket.map_err(|errors| {
            kind_of(&errors, kind).because(format!(
                "cannot reach the process that made the unique id ({errors}); it must still be \
                 running, and an id serves one communicator, within the timeout"
            ))
        })?;
        self.exchange(socket, &key, None).await
    }

    async fn over_tcp(&self, host: &str, port: u16) -> Outcome {
        let (place, key) = (format!("tcp://{host}:{port}"), Key::new(&self.secret.bytes));
        if self.join.rank == 0 {
            let mut listener = Listener::unix()?;
            let listening = match loopback_address(host) {
                Some(address) => listener.add_tcp((address, port).into()),
                None => (listener.add_tcp((Ipv6Addr::UNSPECIFIED, port).into()))
                    .or_else(|_| listener.add_tcp((Ipv4Addr::UNSPECIFIED, port).into())),
            };
            listening.map_err(|error| {
                FailureKind::System.because(format!(
                    "rank 0 cannot listen at {place}: {error}; ANYCCL_RENDEZVOUS can name another"
                ))
            })?;
            let warning = format!(
                "a process with a different secret was turned away from {place}; if it is a rank \
                 of this job, {}",
                self.secret.how_to_share()
            );
            return self.join_as_root(listener, key, Some(warning), || ()).await;
        }
        let attempt = || async {
            let addresses: Vec<SocketAddr> = match loopback_address(host) {
                Some(address) => vec![(address, port).into()],
                None => {
                    let name = (host.to_owned(), port);
                    let found = run_blocking(move || name.to_socket_addrs()).await.flatten();
                    found.map_err(|error| AttemptError::NotYet(error.to_string()))?.collect()
                }
            };
            let connected = self.dialer(&key).any_of(&addresses).await;
            connected.map_err(|errors| self.classify(&errors, &place, |_| true))
        };
        self.exchange(self.retry(&place, attempt).await?, &key, Some(0)).await
    }

    async fn on_this_host(&self, job: &str) -> Outcome {
        const PLACE: &str = "this job's Unix socket";
        let (address, key) =
            (Address::of_job(job), Key::new(&self.secret.bytes).derive(job.as_bytes()));
        if self.join.rank == 0 {
            let listener = Listener::at(address).map_err(|error| {
                FailureKind::System.because(format!(
                    "rank 0 cannot listen at {PLACE}: {error}; set ANYCCL_RENDEZVOUS"
                ))
            })?;
            return self.join_as_root(listener, key, None, || ()).await;
        }
        let attempt = || async {
            let connected = self.dialer(&key).over_unix(&address).await;
            connected.map_err(|error| self.classify(&DialErrors::of(None, error), &PLACE, |_| true))
        };
        self.exchange(self.retry(&PLACE, attempt).await?, &key, Some(0)).await
    }

    async fn through_store(&self, store: IdStore) -> Outcome {
        let key_of = |id: &BootstrapId| id.key().derive(&self.secret.bytes);
        let read = || store.read(!self.secret.bytes.is_empty());
        if self.join.rank == 0 {
            // Replacing the file of a bootstrap that is under way would bring its ranks to this
            // one.
            if let IdStore::File(_) = store
                && let Ok(Ok(earlier)) = read().await
                && let dialer = self.dialer(&key_of(&earlier))
                && let Ok(Ok(_)) =
                    timeout(EARLIER_ROOT_TIMEOUT, dialer.find(&earlier.address)).await
            {
                return Err(another_job());
            }
            let listener = match Listener::on_interfaces(self.interfaces.as_deref()) {
                // The choice of interfaces may be the very failure that it has to report.
                Err(_) if self.has_failed() => {
                    Listener::on_interfaces(None).or_else(|_| Listener::unix())
                }
                listener => listener,
            }?;
            let (id, time_limit) = (BootstrapId::to(&listener)?, self.time_limit());
            let published = timeout(time_limit, store.publish(&id)).await.map_err(|_| {
                FailureKind::Timeout.because(format!("{store} was not set within {time_limit:?}"))
            })??;
            return self.join_as_root(listener, key_of(&id), None, || drop(published)).await;
        }
        let attempt = || async {
            let id = read().await.map_err(AttemptError::Never)?.map_err(AttemptError::NotYet)?;
            let (address, key) = (&id.address, key_of(&id));
            let entry = async {
                // An old id's port may have a new owner, but its Unix socket cannot.
                let connected = self.dialer(&key).find(address).await;
                connected.map_err(|errors| self.classify(&errors, &store, |to| to.is_none()))
            };
            // What an old id leads to may never answer.
            let replaced = async {
                sleep(SLOWEST_RETRY).await;
                while read().await.is_ok_and(|now| now.as_ref().ok().is_none_or(|now| *now == id)) {
                    sleep(SLOWEST_RETRY).await;
                }
            };
            let socket = tokio::select! {
                connected = entry => connected?,
                () = replaced => return Err(AttemptError::NotYet("no answer".into())),
            };
            Ok((socket, key))
        };
        let (socket, key) = self.retry(&store, attempt).await?;
        self.exchange(socket, &key, Some(0)).await
    }

    fn dialer(&self, key: &Key) -> Dialer {
        Dialer::new(key.clone(), self.join.timeout).encrypting(self.encrypts)
    }

    /// Where it `is_certain` that whatever answered is what was meant, a refusal is final.
    fn classify(
        &self,
        errors: &DialErrors,
        place: &impl Display,
        is_certain: fn(Option<SocketAddr>) -> bool,
    ) -> AttemptError {
        if !errors.rejections().any(|(to, _)| is_certain(*to)) {
            return AttemptError::NotYet(errors.to_string());
        }
        let mut problem = format!("cannot join through {place}: {errors}");
        if errors.rejections().any(|(_, error)| matches!(error, HandshakeError::Secret)) {
            problem = format!("{problem}; {}", self.secret.how_to_share());
        }
        AttemptError::Never(kind_of(errors, FailureKind::Config).because(problem))
    }

    /// Runs the root, and is its client too.
    async fn join_as_root(
        &self,
        listener: Listener,
        key: Key,
        wrong_key_warning: Option<String>,
        close: impl FnOnce(),
    ) -> Outcome {
        let options = Options {
            time_limit: self.time_limit(),
            job: self.join.job,
            is_single_use: false,
            allows_clear: !self.encrypts,
            wrong_key_warning: wrong_key_warning.zip((!self.has_failed()).then_some(self.warn)),
        };
        let address: Address = listener.address().clone();
        let joining = async {
            let socket = self.dialer(&key).find(&address).await.map_err(|error| {
                FailureKind::System
                    .because(format!("rank 0 cannot reach its own rendezvous: {error}"))
            })?;
            self.exchange(socket, &key, Some(0)).await
        };
        tokio::try_join!(run_root(listener, key.clone(), options, close), joining)
            .map(|((), outcome)| outcome)
    }

    /// Tries until rank 0 is there.
    async fn retry<T, F: Future<Output = Result<T, AttemptError>>>(
        &self,
        place: &impl Display,
        attempt: impl Fn() -> F,
    ) -> Result<T, Failure> {
        let mut last_problem = "no answer".to_owned();
        let keep_trying = async {
            let mut pause = FIRST_RETRY;
            loop {
                match timeout(ATTEMPT_TIMEOUT, attempt()).await {
                    Ok(Ok(found)) => return Ok(found),
                    Ok(Err(AttemptError::Never(failure))) => return Err(failure),
                    Ok(Err(AttemptError::NotYet(problem))) => last_problem = problem,
                    Err(_) => {}
                }
                sleep(pause).await;
                pause = (pause + pause / 2).min(SLOWEST_RETRY);
            }
        };
        let time_limit = self.time_limit();
        timeout(time_limit, keep_trying).await.unwrap_or_else(|_| {
            let problem =
                format!("rank 0 did not appear at {place} within {time_limit:?}: {last_problem}");
            Err(FailureKind::Timeout.because(problem))
        })
    }

    /// `root` is the root's rank, if the address tells.
    async fn exchange(&self, socket: Socket, key: &Key, mut root: Option<u32>) -> Outcome {
        let lost = |root| {
            let root = name_of_root(root);
            FailureKind::Remote
                .because(format!("{root} exited, was killed or was cut off during start-up"))
        };
        socket.send(&self.join, None).await.map_err(|_| lost(root))?;
        let mut connection = RootConnection(socket);
        let limit = (self.join.size as usize + 1) * Join::MAX_BYTES;
        let time_limit = self.time_limit().saturating_add(ROOT_GRACE);
        let cannot_probe = |connection: &RootConnection, error| {
            let problem = format!("cannot find this host's other ranks: {error}");
            let _ = connection.0.send_now(&ClientMessage::Failed(shortened(&problem)));
            FailureKind::System.because(problem)
        };
        let mut probe_listener: Option<ProbeListener> = None;
        loop {
            let reply = tokio::select! {
                reply = timeout(time_limit, connection.0.receive(limit)) => reply,
                Some(error) = async { Some(probe_listener.as_mut()?.accept_all().await) } => {
                    return Err(cannot_probe(&connection, error));
                }
            };
            let reply = reply.map_err(|_| {
                let problem = format!("{} stopped answering during start-up", name_of_root(root));
                FailureKind::Timeout.because(problem)
            })?;
            let reply = reply.map_err(|error| match is_tampered(&error) {
                true => FailureKind::Remote
                    .because(format!("{} cannot be heard: {error}", name_of_root(root))),
                false => lost(root),
            });
            match reply? {
                RootMessage::Waiting { root: known } => root = root.or(known),
                RootMessage::ProbeHost(nonce) => {
                    let role;
                    let probed = timeout(time_limit, probe_host(nonce, self.join.rank)).await;
                    // By then the root has said who is silent.
                    let Ok(probed) = probed else { continue };
                    (role, probe_listener) =
                        probed.map_err(|error| cannot_probe(&connection, error))?;
                    // A root that has gone may have said why.
                    let _ = connection.0.send(&ClientMessage::Probed(role), None).await;
                }
                RootMessage::ListLocalPeers => {
                    let local_peers = probe_listener.take().map(ProbeListener::close).transpose();
                    let local_peers = local_peers
                        .map_err(|error| cannot_probe(&connection, error))?
                        .unwrap_or_default();
                    let _ = connection.0.send(&ClientMessage::LocalPeers(local_peers), None).await;
                }
                RootMessage::Complete { entries, salt } => {
                    return Ok((read_infos(entries, self.join.size)?, key.derive(&salt)));
                }
                RootMessage::Mismatch(problem) => {
                    return Err(FailureKind::Mismatch.because(problem));
                }
                RootMessage::Failed(failure) => return Err(failure),
            }
        }
    }
}

/// A rank's connection to the root. It withdraws when dropped, which a dying rank does not.
struct RootConnection(Socket);

impl Drop for RootConnection {
    fn drop(&mut self) {
        let _ = self.0.send_now(&ClientMessage::Withdraw);
    }
}

fn kind_of(errors: &DialErrors, otherwise: FailureKind) -> FailureKind {
    let differs =
        errors.rejections().any(|(_, error)| matches!(error, HandshakeError::Protocol(_)));
    if differs { FailureKind::Mismatch } else { otherwise }
}
