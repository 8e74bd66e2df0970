//! Creating a window, which all ranks do together.

use std::num::NonZeroU64;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, OnceLock};

use anyccl_control::{Failure, FailureKind, Import, WindowPart, require_agreement};
use anyccl_exec::RankContext;
use anyccl_hal::ExportedMemory;
use anyccl_os::{Local, lock};

use super::client::RemoteOp;
use super::handle::Window;
use super::memory::WindowMemory;
use super::open::OpenWindow;
use super::peer::{Address, Imports, Neighbour, PeerMapping, PeerMemory};
use super::region::WindowRegion;
use super::resources::WindowResources;
use super::runtime::WindowRuntime;
use super::signals::SignalArray;
use super::task::WindowStep;
use crate::{Communicator, Device, Error, Memory, Registration, Result, Transport};

const ZEROS_AT_ONCE: usize = 4 << 20;

impl Communicator {
    /// Creates a window of `bytes` zeros in this rank's device memory. Every rank must call it,
    /// with the same size, in its order of collective calls.
    ///
    /// If a peer cannot address it and the device has few hardware queues, it lies in host memory
    /// that the device maps.
    pub fn create_window(&self, bytes: usize) -> Result<Window> {
        self.open_window(bytes, |resources| {
            if bytes > 0 && self.context.has_few_queues && needs_server(&self.context) {
                return Ok((WindowMemory::in_host(self.device(), bytes)?, 0));
            }
            let least = if self.context.is_cpu { 0 } else { anyccl_hal::LEAST_EXPORT_BYTES };
            let memory = self.device().allocate(bytes.max(least))?;
            let zeros = vec![0u8; bytes.min(ZEROS_AT_ONCE)];
            for done in (0..bytes).step_by(ZEROS_AT_ONCE) {
                let len = zeros.len().min(bytes - done);
                // SAFETY: both have that many bytes, and nothing else knows of the memory.
                unsafe { resources.copy(memory.as_ptr().add(done), zeros.as_ptr(), len) }?;
            }
            Ok((WindowMemory::Device(Arc::new(memory)), 0))
        })
    }

    /// As [`create_window`](Self::create_window), of a range of memory that this rank's device has
    /// [allocated](crate::Device::allocate). It keeps its contents, and may differ in where it
    /// starts.
    pub fn register_window(&self, memory: Arc<Memory>, range: Range<usize>) -> Result<Window> {
        self.open_window(range.len(), |_| {
            self.device().require_same("rank", memory.device(), "memory")?;
            let size = memory.bytes();
            if range.start > range.end || range.end > size {
                let problem =
                    format!("the range {range:?} is out of the allocation's {size} bytes");
                return Err(Error::InvalidArgument(problem));
            }
            Ok((WindowMemory::Device(memory), range.start))
        })
    }

    /// Takes part in the creation of a window as a rank that has nothing to give, so that its peers
    /// get an error and do not wait. It gives back `reason`, unless the communicator has failed.
    pub fn decline_window(&self, reason: Error) -> Error {
        self.open_window(0, |_| Err(reason.clone())).err().unwrap_or(reason)
    }

    /// `provide` gives the memory, and where in it the window starts.
    fn open_window(
        &self,
        bytes: usize,
        provide: impl FnOnce(&WindowResources) -> Result<(WindowMemory, usize)>,
    ) -> Result<Window> {
        self.context.status_for_program()?;
        // Every rank counts every attempt, so all give a window the same number.
        let number = self.window_count.fetch_add(1, Ordering::Relaxed).wrapping_add(1);
        let ready = self.window_runtime().and_then(|runtime| {
            let (memory, start) = provide(&runtime.resources)?;
            let registration = match &memory {
                WindowMemory::Device(memory) => Some(self.register(memory)?),
                _ => None,
            };
            let id = registration.as_ref().and_then(Registration::id).map_or(0, NonZeroU64::get);
            let own = [bytes as u64, start as u64, memory.in_host_at().is_some().into(), id];
            let open = prepare(&runtime, number, bytes, (memory, start), registration)?;
            let open = Local::new(Arc::new(open));
            Ok((Window { open, runtime: Local::new(runtime) }, own))
        });
        let own = ready.as_ref().map_or([0; 4], |&(_, own)| own);
        let ((window, _), values) = self.agree(ready, own)?;
        require_agreement("the size of the window", (0..).zip(values.iter().map(|it| it[0])))
            .map_err(Error::from_failure)?;

        let OpenWindow { region, registry, .. } = &**window.open;
        let place_of = |rank: usize| {
            let [_, start, is_in_host, id] = values[rank];
            Place {
                start: start as usize,
                is_in_host: is_in_host != 0,
                registration: NonZeroU64::new(id),
            }
        };
        let mapped = map_neighbours(&window.open.resources, region, place_of);
        let mapped = mapped.and_then(|neighbours| {
            let _ = region.neighbours.set(neighbours);
            if region.neighbours().len() < self.size() {
                self.context.endpoint.count_far_window(true);
            }
            // The next rank cannot have left before the agreement that follows.
            announce_open(&window.open, (self.rank() + 1) % self.size())
        });
        let ((), values) = self.agree(mapped, [region.reaches_all(self.size()).into(), 0, 0, 0])?;
        registry.stop_exporting(region.number);
        if values.iter().any(|&[reaches_all, ..]| reaches_all == 0) {
            let cannot_serve = |error| self.context.fail(FailureKind::System.because(error));
            window.runtime.start_server().map_err(cannot_serve)?;
        }
        Ok(window)
    }

    fn window_runtime(&self) -> Result<Arc<WindowRuntime>> {
        match &mut *lock(&self.windows) {
            Some(runtime) => Ok(runtime.clone()),
            none => {
                Ok(none.insert(Arc::new(WindowRuntime::new(&self.context, self.device())?)).clone())
            }
        }
    }

    /// Gives every rank's `own` values if all are ready. A rank that is not ready still takes part.
    fn agree<T>(&self, ready: Result<T>, own: [u64; 4]) -> Result<(T, Vec<[u64; 4]>)> {
        let mut all = vec![[0; 5]; self.size()];
        self.all_gather((
            &[ready.is_ok().into(), own[0], own[1], own[2], own[3]],
            all.as_flattened_mut(),
        ))?;
        let ready = ready?;
        match all.iter().position(|&[is_ready, ..]| is_ready == 0) {
            Some(rank) => Err(Error::Remote(format!("rank {rank} could not create its window"))),
            None => Ok((ready, all.into_iter().map(|[_, own @ ..]| own).collect())),
        }
    }
}

/// Opens a link to a peer on another host, which then notices if this rank is lost.
fn announce_open(open: &Arc<OpenWindow>, peer: usize) -> Result<()> {
    if open.region.neighbour(peer).is_some() {
        return Ok(());
    }
    // SAFETY: it has no buffer.
    unsafe { open.finish(WindowStep::Remote(open.remote_call(peer, RemoteOp::Open)), &mut || true) }
}

/// The ranks that can map each other's signal arrays, this one included.
fn neighbours_of(context: &RankContext) -> impl Iterator<Item = usize> {
    let is_near = |&peer: &usize| context.endpoint.transport_to(peer as u32) == Transport::Shm;
    (0..context.size).filter(move |peer| *peer == context.rank || is_near(peer))
}

/// Why this rank's device cannot map a neighbour's memory, if that is known without trying.
fn why_unmappable(context: &RankContext, peer: usize) -> Option<String> {
    let [ours, theirs] = [context.rank, peer].map(|rank| context.endpoint.backend_of(rank as u32));
    if ours != theirs {
        return Some(format!("its backend is {theirs}, and this rank's is {ours}"));
    }
    let has_access = context.is_cpu || context.endpoint.is_direct_to(peer as u32);
    (!has_access).then(|| "there is no peer access between the two devices".into())
}

/// Whether some rank is known to be unable to address this one's part.
fn needs_server(context: &RankContext) -> bool {
    let can_map = |&peer: &usize| peer == context.rank || why_unmappable(context, peer).is_none();
    neighbours_of(context).filter(can_map).count() < context.size
}

/// Makes this rank's region, and lets the neighbours import it.
fn prepare(
    runtime: &WindowRuntime,
    number: u32,
    bytes: usize,
    (mut memory, start): (WindowMemory, usize),
    registration: Option<Registration>,
) -> Result<OpenWindow> {
    let WindowRuntime { resources, registry, .. } = runtime;
    let context = &resources.context;
    let (signals, file) = SignalArray::new(neighbours_of(context).count())
        .map_err(|error| Error::System(format!("cannot create a window's counters: {error}")))?;
    let mut exportable =
        vec![(WindowPart::Signals(number), ExportedMemory { bytes: Vec::new(), descriptor: file })];
    let can_map = |peer| peer != context.rank && why_unmappable(context, peer).is_none();
    if neighbours_of(context).any(can_map)
        && let Some(export) = memory.export()
    {
        exportable.push((WindowPart::Memory(number), export));
    }
    let region = Arc::new(WindowRegion {
        number,
        bytes,
        start: Address(memory.as_ptr().wrapping_add(start)),
        signals,
        local_rank: neighbours_of(context).take_while(|&peer| peer < context.rank).count(),
        neighbours: OnceLock::new(),
        remote_peers: Mutex::default(),
        exports: Mutex::default(),
        descriptor: OnceLock::new(),
        memory: Some(memory),
    });
    registry.insert(region.clone(), exportable);
    Ok(OpenWindow {
        region,
        resources: resources.clone(),
        registry: registry.clone(),
        _registration: registration,
    })
}

/// Where a rank's part lies.
struct Place {
    /// In its memory.
    start: usize,
    is_in_host: bool,
    /// The id under which peers may have mapped that memory already.
    registration: Option<NonZeroU64>,
}

fn map_neighbours(
    WindowResources { context, device, .. }: &WindowResources,
    region: &WindowRegion,
    place_of: impl Fn(usize) -> Place,
) -> Result<Vec<Neighbour>> {
    let senders = neighbours_of(context).count();
    let request = |rank: usize, part| -> Result<Option<Import>> {
        context.endpoint.import_window(rank as u32, part).map_err(|error| {
            let call = format_args!("the creation of window {}", region.number);
            context.fail(Failure::of_loss(rank as u32, error, call))
        })
    };
    let map_one = |rank: usize| {
        if rank == context.rank {
            return Ok(Neighbour {
                rank,
                signals: region.signals.clone(),
                window: Ok(region.start),
                imports: None,
            });
        }
        let cannot = |why: &dyn std::fmt::Display| {
            Error::System(format!("cannot map the counters of rank {rank}'s window: {why}"))
        };
        let missing = || cannot(&"they did not arrive; too many open files?");
        let mut import = request(rank, WindowPart::Signals(region.number))?.ok_or_else(missing)?;
        let file = import.memory.descriptor.take().ok_or_else(missing)?;
        let signals = SignalArray::attach(file.as_fd(), senders).map_err(|error| cannot(&error))?;
        let Place { start, is_in_host, registration } = place_of(rank);
        let registered = registration.and_then(|id| context.registered_piece(id));
        let mapping = match (why_unmappable(context, rank), registered) {
            (Some(why), _) => Err(why),
            (None, Some(piece)) => Ok(PeerMemory::Registered(piece)),
            (None, None) => {
                let import = request(rank, WindowPart::Memory(region.number))?;
                map_memory(device, import, is_in_host.then_some(region.bytes))
            }
        };
        let start = |it: &PeerMemory| Address(it.as_ptr().wrapping_add(start));
        let window = mapping.as_ref().map(start).map_err(String::clone);
        let imports = Some(Imports { memory: mapping.ok(), signals: import });
        Ok(Neighbour { rank, signals, window, imports })
    };
    neighbours_of(context).map(map_one).collect()
}

/// `host_bytes` is the size of a part that is in host memory.
fn map_memory(
    device: &Device,
    import: Option<Import>,
    host_bytes: Option<usize>,
) -> std::result::Result<PeerMemory, String> {
    let import = import.ok_or("its backend could not export the memory")?;
    if let Some(bytes) = host_bytes {
        let attached = WindowMemory::attach(device, &import.memory, bytes);
        return attached.map(PeerMemory::Host).map_err(|error| error.to_string());
    }
    let device = device.hal().clone();
    // SAFETY: a rank with this backend exported it, and keeps it while its signals are imported.
    let start = unsafe { device.import(&import.memory) }.map_err(|error| error.to_string())?;
    Ok(PeerMemory::Device(PeerMapping { device, start }))
}
