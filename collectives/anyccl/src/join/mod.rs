//! Creating communicators.

mod rendezvous;
mod shrink;
mod site;
mod split;

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use anyccl_hal::guest::Local;
use anyccl_transport::{
    Candidate, Endpoint, LOOPBACK, Meeting, Profile, SlotSize, Transport, Venue,
};

pub use rendezvous::{Rendezvous, UniqueId};
use site::Site;

use crate::config::{Environment, Settings};
use crate::device::Equipment;
use crate::log::{self, Level};
use crate::{Communicator, Config, Device, Error, Result, VERSION, World};

impl Config {
    /// Joins the other ranks, and blocks until all are there.
    pub fn connect(&self) -> Result<Communicator> {
        self.connect_async().wait()
    }

    /// Starts to join the other ranks, and returns at once.
    pub fn connect_async(&self) -> Joining {
        let stage = self.start_joining().unwrap_or_else(|error| Stage::Ready(Err(error)));
        Joining(Local::new(Some(stage)))
    }

    /// Creates all `ranks` ranks of a communicator in this process, for its threads to use. Unless
    /// one is set, devices are dealt to them in turn.
    pub fn connect_all(&self, ranks: usize) -> Result<Vec<Communicator>> {
        World { rank: 0, size: ranks }.checked()?;
        let mut settings = self.clone().rank(0, ranks).resolve()?;
        settings.interfaces.get_or_insert_with(|| LOOPBACK.into());
        let devices: Vec<_> =
            Device::for_all(&settings, ranks)?.into_iter().map(Equipment::new).collect();
        let candidates =
            devices.iter().map(|device| candidate(&settings, device)).collect::<Result<_>>()?;
        let endpoints = Endpoint::all_local(candidates).map_err(Error::from_failure)?;
        let ranks = endpoints.into_iter().zip(devices);
        ranks.map(|(endpoint, device)| joined(endpoint, device, &settings)).collect()
    }

    fn start_joining(&self) -> Result<Stage> {
        let World { rank, size } = self.world.map_or_else(World::from_env, World::checked)?;
        let mut settings = self.resolve()?;
        let device = Equipment::new(Device::for_rank(&settings, rank)?);
        let Site { venue, job } = match self.rendezvous.clone() {
            Some(rendezvous) => rendezvous.into(),
            None if size == 1 => {
                settings.interfaces.get_or_insert_with(|| LOOPBACK.into());
                let alone = Endpoint::all_local(vec![candidate(&settings, &device)?]);
                let endpoint = alone.map_err(Error::from_failure)?.remove(0);
                return Ok(Stage::Ready(joined(endpoint, device, &settings)));
            }
            None => Site::from_environment(&Environment::of_process(), size)?,
        };
        if venue.is_loopback() {
            settings.interfaces.get_or_insert_with(|| LOOPBACK.into());
        }
        if let Venue::Tcp { host, port } = &venue
            && !venue.is_loopback()
            && settings.secret.is_empty()
            && rank == 0
        {
            log::emit(
                Level::Warn,
                format_args!(
                    "the rendezvous at tcp://{host}:{port} has no secret, so anyone who can reach that \
                 port can join; set ANYCCL_SECRET"
                ),
            );
        }
        let candidate = candidate(&settings, &device)?;
        let secret = [&settings.secret, job.as_bytes()].concat();
        let meeting = candidate.meet(venue, &secret, rank as u32, size as u32);
        Ok(Stage::Meeting(meeting, device, Box::new(settings)))
    }
}

/// A job has one shape, which its tables must fit. Its parts have many, and may go without.
fn joined(endpoint: Endpoint, device: Equipment, settings: &Settings) -> Result<Communicator> {
    let comm = Communicator::new(endpoint, device, settings);
    if !settings.is_subgroup {
        settings.tunings.find(comm.job_shape())?;
    }
    Ok(comm)
}

fn candidate(settings: &Settings, device: &Equipment) -> Result<Candidate> {
    let candidate = Candidate::new(profile(settings, device)).map_err(Error::from_failure)?;
    if let (Transport::Auto, Some(why)) = (settings.transport, candidate.card().why_unshared()) {
        log::emit(Level::Warn, format_args!("using TCP in place of shared memory: {why}"));
    }
    Ok(candidate)
}

fn profile(settings: &Settings, equipment: &Equipment) -> Profile {
    let reach = equipment.reach();
    let usual_size = SlotSize::usual(reach.is_some());
    let slice = settings.slice.map_or("auto".into(), |size| size.bytes().to_string());
    Profile {
        job_rank: settings.job_rank,
        backend: equipment.device.info().backend.clone(),
        reach,
        slot_size: settings.slice.unwrap_or(usual_size),
        transport: settings.transport,
        interfaces: settings.interfaces.clone(),
        host_id: settings.host_id.clone(),
        timeout: settings.timeout,
        crowded: false,
        agreed: vec![
            ("the library version".into(), VERSION.into()),
            ("ANYCCL_DETERMINISTIC".into(), u8::from(settings.deterministic).to_string()),
            ("ANYCCL_ALGO".into(), settings.algorithm.name().into()),
            ("ANYCCL_ALGO_PATH".into(), settings.plans.summary()),
            ("ANYCCL_TUNING".into(), settings.tunings.summary()),
            ("ANYCCL_SLICE_BYTES".into(), slice),
        ],
    }
}

/// A communicator whose ranks are still meeting. Await it on any executor, or [`wait`](Self::wait).
#[must_use = "dropping it withdraws this rank"]
pub struct Joining(Local<Option<Stage>>);

enum Stage {
    Ready(Result<Communicator>),
    Meeting(Meeting, Equipment, Box<Settings>),
}

impl fmt::Debug for Joining {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Joining").finish_non_exhaustive()
    }
}

impl Joining {
    /// Blocks until all ranks are there.
    pub fn wait(self) -> Result<Communicator> {
        crate::engine::block_on(self)
    }
}

impl Future for Joining {
    type Output = Result<Communicator>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Error::unless_at_home(Local::origin(&self.0))?;
        match self.0.take() {
            Some(Stage::Ready(outcome)) => Poll::Ready(outcome),
            Some(Stage::Meeting(mut meeting, device, settings)) => {
                let Poll::Ready(met) = Pin::new(&mut meeting).poll(context) else {
                    *self.0 = Some(Stage::Meeting(meeting, device, settings));
                    return Poll::Pending;
                };
                let endpoint = met.map_err(Error::from_failure);
                Poll::Ready(endpoint.and_then(|endpoint| joined(endpoint, device, &settings)))
            }
            None => Poll::Ready(Err(Error::InvalidArgument("the join has already ended".into()))),
        }
    }
}
