//! What the command executor and the kernel executor share for one queue, so that its calls may go to
//! either in any mix.
//!
//! Both work a call out when it is made, ahead of those that run. So the queue knows how far it will
//! have come, until a call is captured into a graph. Replays then move it on unseen, and from then on
//! that knowledge is kept in the monitor's ledger.

mod link;
mod monitor;
mod port;

use std::collections::hash_map::{Entry, HashMap};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use anyccl_control::LinkKey;
use anyccl_hal::{EventHandle, MemoryKind};
use anyccl_os::{Backoff, lock};
use anyccl_plan::{Geometry, Program};
use anyccl_transport::{Fingerprint, Ring, Watch};
pub use link::{DeviceLink, Direction};
pub use monitor::{KernelProgress, Monitor};
pub use port::Port;

use crate::call::{Arguments, Call, Extents};
use crate::device::{Address, Arena};
use crate::select::{ProgramCache, RootedCallDigest};
use crate::stream::StreamId;
use crate::{Fault, OpQueue, RankContext, setup};

const _: () = assert!(anyccl_kernels::RING_DEPTH == anyccl_transport::RING_DEPTH);
const _: () = assert!(matches!(
    (anyccl_kernels::RING_OFFSETS, Ring::OFFSETS),
    ([a, b, c, d], [w, x, y, z]) if a == w && b == x && c == y && d == z
));
const _: () = assert!(anyccl_plan::RING_DEPTH == anyccl_transport::RING_DEPTH);

#[derive(Default)]
pub struct DeviceQueue {
    pub encode_state: Mutex<EncodeState>,
    /// From the first call that the kernel takes.
    pub monitor: OnceLock<Monitor>,
    /// From the first that is captured into a graph. It orders the kernel's calls from then on.
    pub replay_event: OnceLock<EventHandle>,
}

/// What calls use in turn while they are made.
#[derive(Default)]
pub struct EncodeState {
    pub programs: Programs,
    pub links: DeviceLinks,
    pub scratch: Scratch,
    /// Apart from that, which a failed call's commands may overwrite while a kernel still runs.
    pub kernel_scratch: Scratch,
    /// The command executor's staging memory, for each lane.
    pub bounces: Vec<Arena>,
    pub past: RootedCallDigest,
    /// The stream of the command executor's last call.
    pub last_stream: Option<StreamId>,
    /// See [`anyccl_kernels::Verdict::state`]. A call in rounds has cleared it.
    pub round_state: Option<u64>,
    /// Device memory for the tables of such a call.
    pub round_tables: Arena,
    /// The kernel's last call when its state was last marked as out of date.
    outdated_after: u64,
}

#[derive(Default)]
pub struct Programs {
    cache: ProgramCache<Program>,
    geometry: Geometry,
}

impl Programs {
    /// The arguments have no call number and no past yet.
    pub fn set_up(
        &mut self,
        context: &RankContext,
        call: &Call<'_>,
        extents: Extents,
    ) -> (&Program, &Geometry, Arguments) {
        let (key, arguments) = setup::describe(context, call, extents);
        let program = self.cache.select(key, || setup::build(context, key, call.root));
        setup::lay_out(&mut self.geometry, context, call, extents, (key.algorithm, program.split));
        self.geometry.slice_for(program, context.endpoint.slot_size().bytes());
        (program, &self.geometry, Arguments { input: call.send, output: call.recv, ..arguments })
    }
}

#[derive(Default)]
pub struct DeviceLinks(HashMap<(LinkKey, Direction), DeviceLink>);

impl DeviceLinks {
    /// Waits for the link to open, if this is its first use.
    pub fn get(
        &mut self,
        context: &RankContext,
        key: LinkKey,
        direction: Direction,
    ) -> Result<&mut DeviceLink, Fault> {
        Ok(match self.0.entry((key, direction)) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                entry.insert(DeviceLink::open(&context.endpoint, key, direction)?)
            }
        })
    }
}

#[derive(Default)]
pub struct Scratch {
    device: Arena,
    pinned: Arena,
}

impl Scratch {
    pub fn take(
        &mut self,
        context: &RankContext,
        bytes: usize,
        on_device: bool,
    ) -> anyccl_hal::Result<Address> {
        let (arena, kind, address): (_, _, fn(_) -> _) = match on_device {
            true => (&mut self.device, MemoryKind::Device, Address::on_device),
            false => (&mut self.pinned, MemoryKind::Pinned, Address::shared),
        };
        arena.reset();
        arena.take(bytes, |bytes| context.resources.allocate(bytes, kind)).map(address)
    }
}

impl EncodeState {
    /// Leaves the queue's state with the ledger, for replayed calls to find there once the calls up to
    /// `number` have ended. None of those is under way.
    pub fn hand_to_kernel(&self, monitor: &Monitor, number: u64) {
        self.links.0.values().for_each(DeviceLink::hand_to_kernel);
        monitor.ledger.past.store(self.past.0.into(), Relaxed);
        monitor.ledger.floor.store(number, Release);
    }

    /// Takes it back, if the queue has graphs. That waits for the kernel's calls so far. It comes before
    /// the command executor takes a ticket, since that needs to know where its messages lie.
    pub fn take_from_kernel(
        &mut self,
        context: &RankContext,
        queue: &OpQueue,
    ) -> Result<(), Fault> {
        const LONGEST_SLEEP: Duration = Duration::from_millis(1);
        let Some((monitor, event)) = queue.state::<DeviceQueue>().replayed() else { return Ok(()) };
        let mut backoff = Backoff::new(0);
        // SAFETY: the rank's resources keep the event.
        while !context.endpoint.has_failed() && !unsafe { context.device.query_event(event) }? {
            backoff.pause_for_at_most(LONGEST_SLEEP);
        }
        let ended = monitor.ledger.ended.load(Acquire);
        queue.tickets.issue_after(ended);
        self.links.0.values_mut().for_each(DeviceLink::take_from_kernel);
        self.past = RootedCallDigest(monitor.ledger.past.load(Relaxed) as u32);
        // Replays keep their own copy of all this in device memory, and must now read the ledger again.
        if std::mem::replace(&mut self.outdated_after, ended) != ended
            && !context.endpoint.has_failed()
        {
            monitor.outdate(event, ended)(&context.resources)?;
        }
        Ok(())
    }
}

impl DeviceQueue {
    /// Its monitor and its event, once it has graphs.
    pub fn replayed(&self) -> Option<(&Monitor, EventHandle)> {
        self.monitor.get().zip(self.replay_event.get().copied())
    }
}

/// The call of the next message from `peer`, if that has come. Every call so far has ended.
pub fn probe(
    context: &RankContext,
    queue: &OpQueue,
    peer: usize,
    watch: &mut Watch,
) -> Result<Option<Fingerprint>, Fault> {
    let mut encode_state = lock(&queue.state::<DeviceQueue>().encode_state);
    encode_state.take_from_kernel(context, queue)?;
    let link = encode_state.links.get(
        context,
        LinkKey::point_to_point(peer as u32),
        Direction::Receive,
    )?;
    link.port.probe(link.position(), watch)
}
