//! Creating communicators.

mod address;
mod shrink;
mod split;
mod unique_id;

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use anyccl_control::{
    Bootstrap, BootstrapAddress, Bootstrapping, Endpoint, LOOPBACK, PendingEndpoint, Profile,
    Secret,
};
use anyccl_exec::log::{self, Level};
use anyccl_os::Local;

use crate::config::{Environment, Settings};
use crate::device::Equipment;
use crate::vendor::Background;
use crate::{Communicator, Config, Device, Error, Result, Transport, VERSION, World};

impl Config {
    /// Joins the other ranks, and blocks until all are there. A rank that cannot start first tells
    /// them why, for which it waits some seconds if they are not there yet.
    pub fn connect(&self) -> Result<Communicator> {
        self.connect_async().wait()
    }

    /// Starts to join the other ranks, and returns at once.
    pub fn connect_async(&self) -> Joining {
        match self.start_joining() {
            Ok(stage) => Joining(Local::new(Some(stage))),
            Err(error) => self.report_failure(error),
        }
    }

    /// Takes the place of [`connect_async`](Self::connect_async) for a rank whose start-up has
    /// failed. It tells the other ranks why, and ends with `error`.
    #[doc(hidden)]
    pub fn report_failure(&self, error: Error) -> Joining {
        let report = self.start_report(&error);
        Joining(Local::new(Some(Stage::Failed(error, report))))
    }

    /// Whether the two would join at one bootstrap root.
    #[doc(hidden)]
    pub fn has_same_rendezvous(&self, other: &Self) -> bool {
        match (&self.rendezvous, &other.rendezvous) {
            (Some(ours), Some(theirs)) => ours.is_same(theirs),
            (ours, theirs) => ours.is_none() && theirs.is_none(),
        }
    }

    /// Creates all `ranks` ranks of a communicator in this process, for its threads to use. Unless
    /// one is set, devices are dealt to them in turn.
    pub fn connect_all(&self, ranks: usize) -> Result<Vec<Communicator>> {
        World { rank: 0, size: ranks }.checked()?;
        let mut settings = self.clone().rank(0, ranks).resolve()?;
        settings.interfaces.get_or_insert_with(|| LOOPBACK.into());
        let devices: Vec<_> =
            Device::for_all(&settings, ranks)?.into_iter().map(Equipment::new).collect();
        let pending =
            devices.iter().map(|device| listen(&settings, device)).collect::<Result<_>>()?;
        let endpoints = Endpoint::all_local(pending).map_err(Error::from_failure)?;
        let ranks = endpoints.into_iter().zip(devices);
        let comms = ranks.map(|(endpoint, device)| joined(endpoint, device, &settings));
        Communicator::all_with_vendor_library(comms.collect::<Result<_>>()?)
    }

    fn start_joining(&self) -> Result<Stage> {
        let environment = Environment::of_process();
        let world = self.world_in(&environment)?;
        let mut settings = self.resolve()?;
        let device = Equipment::new(Device::for_rank(&settings, world.rank)?);
        let Some(address) = self.address(&environment, world)? else {
            settings.interfaces.get_or_insert_with(|| LOOPBACK.into());
            let alone = Endpoint::all_local(vec![listen(&settings, &device)?]);
            let endpoint = alone.map_err(Error::from_failure)?.remove(0);
            return Ok(Stage::Ready(joined(endpoint, device, &settings)));
        };
        if address.is_loopback() {
            settings.interfaces.get_or_insert_with(|| LOOPBACK.into());
        }
        let pending = listen(&settings, &device)?;
        let secret = secret(settings.secret.clone(), &address, world)?;
        let bootstrapping = pending.bootstrap(self.bootstrap(&environment, world, address, secret));
        if settings.hands_over() {
            let finish = move |endpoint: std::result::Result<_, _>| {
                joined(endpoint.map_err(Error::from_failure)?, device, &settings)?
                    .with_vendor_library()
            };
            return Background::start(bootstrapping, finish).map(Stage::Background);
        }
        Ok(Stage::Bootstrapping(bootstrapping, device, Box::new(settings)))
    }

    /// `None` if there are no others, or this rank does not know its number or where they are.
    fn start_report(&self, error: &Error) -> Option<Bootstrapping<()>> {
        let environment = Environment::of_process();
        let world = self.world_in(&environment).ok().filter(|world| world.size > 1)?;
        let address = self.address(&environment, world).ok()??;
        // With no key, the others at least learn that the keys differ.
        let secret = secret(self.secret_in(&environment), &address, world);
        let secret = secret.ok().or_else(|| Secret::random().ok())?;
        let (timeout, interfaces) = self.for_report(&environment);
        let bootstrap = self.bootstrap(&environment, world, address, secret);
        bootstrap.report(&error.to_string(), timeout, interfaces).ok()
    }

    fn bootstrap(
        &self,
        environment: &Environment,
        world: World,
        address: BootstrapAddress,
        secret: Secret,
    ) -> Bootstrap {
        // A program that gives both may be joining the ranks of several jobs on purpose.
        let is_set_in_code = self.world.is_some() && self.rendezvous.is_some();
        Bootstrap {
            address,
            rank: world.rank as u32,
            size: world.size as u32,
            secret,
            job: address::job(environment, world).filter(|_| !is_set_in_code),
            warn: |warning| log::emit(Level::Warn, format_args!("{warning}")),
        }
    }

    /// `None` for a lone rank that is given no rendezvous.
    fn address(&self, environment: &Environment, world: World) -> Result<Option<BootstrapAddress>> {
        match self.rendezvous.clone() {
            Some(rendezvous) => Ok(Some(rendezvous.into_address())),
            None if world.size == 1 => Ok(None),
            None => address::from_environment(environment, world.size).map(Some),
        }
    }
}

/// Any user can reach a port, so it always has a secret. The other kinds of address keep strangers out themselves.
fn secret(given: Vec<u8>, address: &BootstrapAddress, world: World) -> Result<Secret> {
    match address {
        BootstrapAddress::Tcp { .. } if given.is_empty() && world.size == 1 => Secret::random(),
        BootstrapAddress::Tcp { .. } if given.is_empty() => {
            Secret::of_user(std::env::home_dir().as_deref())
        }
        _ => Ok(given.into()),
    }
    .map_err(Error::from_failure)
}

/// A job has one shape, which its tables must fit. Its parts have many, and may go without.
fn joined(endpoint: Endpoint, device: Equipment, settings: &Settings) -> Result<Communicator> {
    let comm = Communicator::new(endpoint, device, settings);
    if !settings.is_subgroup {
        settings.tunings.find(comm.job_shape())?;
    }
    Ok(comm)
}

fn listen(settings: &Settings, device: &Equipment) -> Result<PendingEndpoint> {
    let pending = PendingEndpoint::new(profile(settings, device)).map_err(Error::from_failure)?;
    if let (Transport::Auto, Some(why)) = (settings.transport, pending.info().why_unshared()) {
        log::emit(Level::Warn, format_args!("using TCP in place of shared memory: {why}"));
    }
    Ok(pending)
}

fn profile(settings: &Settings, equipment: &Equipment) -> Profile {
    let slice = settings.slice.map_or("auto".into(), |size| size.bytes().to_string());
    Profile {
        job_rank: settings.job_rank,
        backend: equipment.device.info().backend.clone(),
        reach: equipment.reach(settings),
        slot_size: settings.slice,
        transport: settings.transport,
        extra_transports: settings.extra_transports.clone(),
        rdma: settings.rdma && settings.encryption != crate::Encryption::Always,
        encryption: settings.encryption,
        interfaces: settings.interfaces.clone(),
        placement: equipment.device.placement(settings.interfaces.as_deref()),
        host_id: settings.host_id.clone(),
        timeout: settings.timeout,
        crowded: false,
        warn: |warning| log::emit(Level::Warn, format_args!("{warning}")),
        agreed: vec![
            ("the library version".into(), VERSION.into()),
            ("ANYCCL_DETERMINISTIC".into(), u8::from(settings.deterministic).to_string()),
            ("ANYCCL_COMPRESS".into(), settings.compress.to_string()),
            ("ANYCCL_ALGO".into(), settings.algorithm.name().into()),
            ("ANYCCL_ALGO_PATH".into(), settings.plans.summary()),
            ("ANYCCL_TUNING".into(), settings.tunings.summary()),
            ("ANYCCL_VENDOR_LIBRARY".into(), settings.vendor_library.summary().into()),
            ("ANYCCL_SLICE_BYTES".into(), slice),
            ("ANYCCL_ENCRYPT".into(), settings.encryption.to_string()),
        ],
    }
}

/// A communicator whose ranks are still joining. Await it on any executor, or [`wait`](Self::wait).
#[must_use = "dropping it withdraws this rank"]
pub struct Joining(Local<Option<Stage>>);

enum Stage {
    Ready(Result<Communicator>),
    Bootstrapping(Bootstrapping, Equipment, Box<Settings>),
    /// The ranks have calls to make together once they have met.
    Background(Background<Result<Communicator>>),
    /// It is telling the others, if it can.
    Failed(Error, Option<Bootstrapping<()>>),
}

impl fmt::Debug for Joining {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Joining").finish_non_exhaustive()
    }
}

impl Joining {
    /// Blocks until all ranks are there.
    pub fn wait(self) -> Result<Communicator> {
        anyccl_exec::block_on(self)
    }

    /// Why this rank's own start-up has failed, while it tells the others.
    #[doc(hidden)]
    pub fn own_failure(&self) -> Option<&Error> {
        match &*self.0 {
            Some(Stage::Failed(error, _)) => Some(error),
            _ => None,
        }
    }
}

impl Future for Joining {
    type Output = Result<Communicator>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Error::check_not_forked(Local::origin(&self.0))?;
        match self.0.take() {
            Some(Stage::Ready(outcome)) => Poll::Ready(outcome),
            Some(Stage::Bootstrapping(mut bootstrapping, device, settings)) => {
                let Poll::Ready(outcome) = Pin::new(&mut bootstrapping).poll(context) else {
                    *self.0 = Some(Stage::Bootstrapping(bootstrapping, device, settings));
                    return Poll::Pending;
                };
                let endpoint = outcome.map_err(Error::from_failure);
                Poll::Ready(endpoint.and_then(|endpoint| joined(endpoint, device, &settings)))
            }
            Some(Stage::Background(mut background)) => {
                let outcome = Pin::new(&mut background).poll(context);
                *self.0 = outcome.is_pending().then_some(Stage::Background(background));
                outcome.map(Result::flatten)
            }
            Some(Stage::Failed(error, mut report)) => {
                if report.as_mut().is_some_and(|it| Pin::new(it).poll(context).is_pending()) {
                    *self.0 = Some(Stage::Failed(error, report));
                    return Poll::Pending;
                }
                Poll::Ready(Err(error))
            }
            None => Poll::Ready(Err(Error::InvalidArgument("the join has already ended".into()))),
        }
    }
}
