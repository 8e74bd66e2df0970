//! The device's part in the probe of peer access.
//!
//! Its work waits for nothing, so it holds up no other. But it may land in a hardware queue behind a
//! call that cannot end until this communicator exists, and so every wait for it has a time limit.

use std::ptr::NonNull;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fmt, mem};

use anyccl_control::{Export, Import, Pattern, ProbeFault, Prober};
use anyccl_hal::{Device, Error, ExportedMemory, LEAST_EXPORT_BYTES, MemoryKind, StreamHandle};
use anyccl_os::{Backoff, lock};

use super::{Allocation, copy_as_fold, discard};

const PATIENCE: Duration = Duration::from_secs(5);

type Probed<T> = Result<T, ProbeFault>;

/// One rank's prober. It keeps its memory until it is dropped, since a free at start-up could stop the
/// application's other threads from launching.
pub struct DeviceProber {
    device: Arc<dyn Device>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// What peers write into.
    target: Option<Allocation>,
    exports: Vec<Export>,
    imports: Vec<Imported>,
    /// Pinned memory for a pattern, and then for what is read back.
    staging: Option<Allocation>,
    /// A stream whose work has not been seen to end, and why. Nothing more is tried.
    unfinished: Option<(Stream, ProbeFault)>,
}

struct Imported {
    device: Arc<dyn Device>,
    start: NonNull<u8>,
    _import: Import,
}

// SAFETY: any thread may use a device's addresses.
unsafe impl Send for Imported {}

impl Drop for Imported {
    fn drop(&mut self) {
        // SAFETY: it came from this device, whose work on it has ended. A failure can only leak.
        let _ = unsafe { self.device.release_import(self.start) };
    }
}

/// It lasts for one step, so that it takes no hardware queue from the application's streams.
pub struct Stream(pub Arc<dyn Device>, pub StreamHandle);

impl Stream {
    pub fn is_idle(&self) -> Result<bool, Error> {
        // SAFETY: the handle is live.
        unsafe { self.0.query_stream(self.1) }
    }

    pub fn wait(&self) -> Probed<()> {
        let (start, mut backoff) = (Instant::now(), Backoff::new(0));
        while !self.is_idle().map_err(inconclusive)? {
            if start.elapsed() > PATIENCE {
                return Err(inconclusive(format_args!("a device was busy for {PATIENCE:?}")));
            }
            backoff.pause_for_at_most(Duration::from_millis(1));
        }
        Ok(())
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: as above.
        let _ = unsafe { self.0.destroy_stream(self.1) };
    }
}

fn inconclusive(why: impl fmt::Display) -> ProbeFault {
    ProbeFault::Inconclusive(why.to_string())
}

fn refused(error: Error) -> ProbeFault {
    match error {
        Error::OutOfMemory { .. } => inconclusive(error),
        _ => ProbeFault::Refused(error.to_string()),
    }
}

impl DeviceProber {
    /// It holds nothing until it is used.
    pub fn new(device: Arc<dyn Device>) -> Self {
        Self { device, state: Mutex::default() }
    }

    fn allocate_once(
        &self,
        known: &mut Option<Allocation>,
        bytes: usize,
        kind: MemoryKind,
    ) -> Probed<*mut u8> {
        let new = || Allocation::new(&self.device, bytes, kind).map_err(inconclusive);
        let allocation = known.take().map_or_else(new, Ok)?;
        Ok(known.insert(allocation).as_ptr())
    }

    /// Compares the memory at `start` with the pattern, after writing that if it `writes`. Kernels do
    /// both, because a driver may stage a copy through the host.
    ///
    /// # Safety
    ///
    /// The pattern's place after `start` is device memory that `state` keeps.
    unsafe fn compare(
        &self,
        state: &mut State,
        start: *mut u8,
        pattern: &Pattern,
        writes: bool,
    ) -> Probed<()> {
        if let Some((_, fault)) = &state.unfinished {
            return Err(fault.clone());
        }
        let source =
            self.allocate_once(&mut state.staging, 2 * Pattern::BYTES, MemoryKind::Pinned)?;
        let (place, found) =
            (start.wrapping_add(pattern.offset), source.wrapping_add(Pattern::BYTES));
        let stream =
            Stream(self.device.clone(), self.device.create_stream().map_err(inconclusive)?);
        let fold = copy_as_fold(Pattern::BYTES, [].into_iter());
        let count = Pattern::BYTES / fold.data_type.size();
        // SAFETY: the staging memory is idle and holds two patterns, and `state` keeps it until the stream
        // has passed the work. All three places are aligned to 256.
        let queued = unsafe {
            source.cast::<[_; 2]>().write([pattern.bytes, pattern.bytes.map(|byte| !byte)]);
            let copy =
                |to, from: *mut u8| self.device.reduce(&fold, &[from], &[to], count, stream.1);
            if writes { copy(place, source) } else { Ok(()) }.and_then(|()| copy(found, place))
        };
        if let Err(fault) = stream.wait() {
            state.unfinished = Some((stream, fault.clone()));
            return Err(fault);
        }
        queued.map_err(inconclusive)?;
        // SAFETY: the stream has passed the work.
        let is_intact = unsafe { found.cast::<[u8; Pattern::BYTES]>().read() } == pattern.bytes;
        if is_intact { Ok(()) } else { Err(ProbeFault::Corrupted) }
    }
}

impl Prober for DeviceProber {
    fn export(&self, ranks: u32, export: Export) -> Probed<ExportedMemory> {
        let (mut state, bytes) = (lock(&self.state), ranks as usize * Pattern::BYTES);
        let bytes = bytes.max(LEAST_EXPORT_BYTES);
        let start = self.allocate_once(&mut state.target, bytes, MemoryKind::Device)?;
        let start = NonNull::new(start).ok_or_else(|| inconclusive("the address is null"))?;
        // SAFETY: it is the start of a device allocation, which outlives its exports.
        let exported = unsafe { self.device.export(start) }.map_err(refused)?;
        state.exports.push(export);
        Ok(exported)
    }

    fn write(&self, peers: Import, pattern: &Pattern) -> Probed<()> {
        // SAFETY: a rank with this backend exported it, and keeps it for as long as the import lasts.
        let start = unsafe { self.device.import(&peers.memory) }.map_err(refused)?;
        let mut state = lock(&self.state);
        state.imports.push(Imported { device: self.device.clone(), start, _import: peers });
        // SAFETY: the peer's memory has a place for every rank.
        unsafe { self.compare(&mut state, start.as_ptr(), pattern, true) }
    }

    fn check(&self, pattern: &Pattern) -> Probed<()> {
        let mut state = lock(&self.state);
        let target = state.target.as_ref().ok_or_else(|| inconclusive("nothing was exported"))?;
        let start = target.as_ptr();
        // SAFETY: the target has a place for every rank.
        unsafe { self.compare(&mut state, start, pattern, false) }
    }
}

impl Drop for DeviceProber {
    fn drop(&mut self) {
        let State { target, exports, imports, staging, unfinished } =
            mem::take(&mut *lock(&self.state));
        if target.is_none() && imports.is_empty() {
            return;
        }
        // A device that has failed runs nothing more.
        let unfinished = Arc::new(unfinished);
        let is_done = move || unfinished.iter().all(|(stream, _)| stream.is_idle() != Ok(false));
        // These go apart from the target, because the peers' targets wait for them.
        let (owned, is_done_too) = ((imports, staging), is_done.clone());
        discard(&*self.device, move || {
            let _owned = &owned;
            is_done()
        });
        discard(&*self.device, move || {
            let _owned = &target;
            is_done_too() && exports.iter().all(Export::has_ended)
        });
    }
}

impl fmt::Debug for DeviceProber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceProber").field("device", self.device.info()).finish_non_exhaustive()
    }
}
