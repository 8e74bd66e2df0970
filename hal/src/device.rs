//! The traits that a backend implements.

use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::Arc;

use crate::{
    DataType, Error, HostKernels, PeerLink, QuantizedCopy, Reduction, Result, RoundLaunch,
    RoundStep,
};

/// One vendor's devices.
pub trait Backend: Send + Sync {
    /// The lower-case name that `ANYCCL_BACKEND` selects it by.
    fn name(&self) -> &str;

    /// Lists the devices, or says why the backend cannot start here.
    fn devices(&self) -> Result<Vec<DeviceInfo>>;

    /// The device that the application has chosen on the calling thread, if it has.
    fn current_device(&self) -> Option<usize> {
        None
    }

    /// Opens a device, in the application's own context where the vendor has such a thing.
    fn open(&self, index: usize) -> Result<Arc<dyn Device>>;

    /// The vendor's own library, if it has NCCL's interface. The plug-in table has no entry for it.
    #[doc(hidden)]
    fn vendor(&self) -> Option<&'static Vendor> {
        None
    }

    /// The environment variable that asks its driver for so many hardware queues. Asking loads no
    /// driver. The plug-in table has no entry for it.
    #[doc(hidden)]
    fn hardware_queues_variable(&self) -> Option<&str> {
        None
    }
}

/// All that differs between the vendors' collective libraries that have NCCL's interface.
#[derive(Debug)]
#[doc(hidden)]
pub struct Vendor {
    /// The library's file.
    pub file: &'static str,
    /// It means a different stream to each thread, and the library queues its work from one of its own.
    pub per_thread_stream: StreamHandle,
    /// Makes the device of a live stream the calling thread's, since the library takes that one. It also
    /// keeps the thread's frees and waits from spoiling another thread's capture.
    pub set_up_thread: unsafe fn(StreamHandle) -> Result<()>,
}

/// What identifies and describes a device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The name of its backend.
    pub backend: String,
    /// Its position in [`Backend::devices`].
    pub index: usize,
    /// Its product name.
    pub name: String,
    /// The same in every process that sees this device, and different for any other device.
    pub uuid: [u8; 16],
    /// The size of its memory.
    pub memory_bytes: u64,
}

impl DeviceInfo {
    /// The fields say what these are.
    pub fn new(
        backend: impl Into<String>,
        index: usize,
        name: impl Into<String>,
        uuid: [u8; 16],
        memory_bytes: u64,
    ) -> Self {
        Self { backend: backend.into(), index, name: name.into(), uuid, memory_bytes }
    }
}

/// Which memory to allocate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MemoryKind {
    /// The device's own, which can be [exported](Device::export).
    Device,
    /// Host memory that the CPU and the device both reach, at the same address.
    Pinned,
}

/// Who can reach an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Location {
    /// The CPU, and not the device.
    Host,
    /// The CPU and the device.
    Shared,
    /// The device, and not the CPU.
    Device,
    /// Neither: it belongs to another device.
    Unreachable,
}

/// What a peer needs in order to [import](Device::import) an allocation.
#[derive(Debug)]
pub struct ExportedMemory {
    /// Opaque to all but the backend.
    pub bytes: Vec<u8>,
    /// A descriptor that must cross to the peer as one.
    pub descriptor: Option<OwnedFd>,
}

/// A backend's name for a queue of work that runs in order. Its word is what the vendor's API calls
/// the stream, where there is such an API.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct StreamHandle(pub usize);

/// A backend's name for a point in a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct EventHandle(pub usize);

/// A backend's name for one launch of [`KernelPlans`], or for all the replays of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
#[doc(hidden)]
pub struct RunHandle(pub usize);

/// One launch of the executor kernel in `anyccl-kernels`, which runs whole calls.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[doc(hidden)]
pub struct KernelPlans<'a> {
    /// A plan for each team, end to end. They have one length.
    pub words: &'a [u64],
    /// How many teams there are.
    pub teams: u32,
    /// How many blocks each has, from 1 to 256.
    pub team_blocks: u32,
    /// It comes after the work on all of these, and holds them all. There is at least one. Either
    /// none is being captured, or all are, into one graph.
    pub streams: &'a [StreamHandle],
    /// It waits for each of these and then records it. A graph does that at every replay.
    pub order_events: &'a [EventHandle],
}

impl<'a> KernelPlans<'a> {
    /// The fields say what these are.
    pub fn new(
        words: &'a [u64],
        (teams, team_blocks): (u32, u32),
        streams: &'a [StreamHandle],
        order_events: &'a [EventHandle],
    ) -> Self {
        Self { words, teams, team_blocks, streams, order_events }
    }
}

/// Whether a wrapping counter has reached `target`: it is at most half its range past it.
#[inline]
pub const fn counter_reached(counter: u32, target: u32) -> bool {
    counter.wrapping_sub(target) as i32 >= 0
}

/// One open device: its memory, streams and peers. Any thread may call any method at any time.
///
/// Methods that put work on a stream return without waiting for earlier work, unless the driver's
/// queue is full. Freeing, unmapping and releasing may wait for every stream of the device.
///
/// A device may be opened several times, and the memory and handles of one work with the others.
///
/// A method with a default is optional. Later releases add only such methods, and may add kinds of
/// memory, types, operators and finishes: answer one that you do not know with [`Error::Unsupported`].
///
/// # What every `unsafe` method is owed
///
/// Handles come from this device and have not been destroyed. Addresses are reachable by this
/// device, and stay valid and free of conflicting access until the stream has passed the work.
///
/// # Safety
///
/// The library reads and writes memory on the strength of what these methods promise, so an
/// implementation must keep every promise: above all what it allocates, who can reach an address,
/// and the order of a stream's work.
pub unsafe trait Device: Send + Sync {
    /// Describes the device.
    fn info(&self) -> &DeviceInfo;

    /// Kernels for a device that is the CPU itself. With none, the library uses its own for host
    /// buffers.
    #[doc(hidden)]
    fn host_kernels(&self) -> Option<&dyn HostKernels> {
        None
    }

    /// Allocates `bytes` bytes, at least one, aligned to 256 and with any contents.
    fn allocate(&self, bytes: usize, kind: MemoryKind) -> Result<NonNull<u8>>;

    /// Frees an allocation.
    ///
    /// # Safety
    ///
    /// `ptr` came from [`allocate`](Self::allocate) with this `kind`, and nothing uses it any more.
    unsafe fn free(&self, ptr: NonNull<u8>, kind: MemoryKind) -> Result<()>;

    /// Says who can reach `ptr`. An address that the driver does not know is the host's.
    fn locate(&self, ptr: *const u8) -> Result<Location>;

    /// As [`locate`](Self::locate), with how many bytes from `ptr` on are known to be alike: at least
    /// one. It need not notice that the device has failed.
    #[doc(hidden)]
    fn locate_range(&self, ptr: *const u8) -> Result<(Location, usize)> {
        self.locate(ptr).map(|location| (location, 1))
    }

    /// Runs `work` once, on this thread. That runs none of the application's code, so the backend
    /// need ask its driver only once about the thread's context and each stream's capture.
    #[doc(hidden)]
    fn session(&self, work: &mut dyn FnMut()) {
        work();
    }

    /// Until the result is dropped, this thread may have another library queue work that waits for peers.
    /// No free begins meanwhile. A [wait](Self::wait) behind that work keeps frees away for the rest of it.
    #[doc(hidden)]
    fn delay_frees(&self) -> Box<dyn std::any::Any> {
        Box::new(())
    }

    /// Runs another library's `frees` once, on this thread, at a moment when the backend would run its own.
    #[doc(hidden)]
    fn when_safe_to_free(&self, frees: &mut dyn FnMut()) {
        frees();
    }

    /// Makes host memory reachable by the device, and returns the device's address for it.
    ///
    /// # Safety
    ///
    /// The range is whole pages, and stays mapped until [`unmap_host`](Self::unmap_host).
    unsafe fn map_host(&self, _ptr: NonNull<u8>, _bytes: usize) -> Result<NonNull<u8>> {
        lacks("map host memory")
    }

    /// Undoes [`map_host`](Self::map_host).
    ///
    /// # Safety
    ///
    /// `ptr` is the host address that was mapped, and no queued work uses the range.
    unsafe fn unmap_host(&self, _ptr: NonNull<u8>) -> Result<()> {
        lacks("map host memory")
    }

    /// Whether this device can import the memory of `peer`, a device on the same host.
    fn can_access_peer(&self, _peer: &DeviceInfo) -> Result<bool> {
        Ok(false)
    }

    /// What joins this device to `peer`, or with `None` to one that is hidden from this process, if it
    /// has access. Only a device with the executor kernel says. The plug-in table has no entry for it.
    #[doc(hidden)]
    fn peer_link(&self, _peer: Option<&DeviceInfo>) -> Option<PeerLink> {
        None
    }

    /// What a network card's library calls the device, if running kernels would see what a card writes to
    /// its memory. The plug-in table has no entry for this or the next.
    #[doc(hidden)]
    fn rdma_device(&self) -> Option<crate::RdmaDevice> {
        None
    }

    /// Runs another library's `work` once, on this thread, with the device current as its vendor's API
    /// understands that. After an error it has not run.
    #[doc(hidden)]
    fn while_current(&self, work: &mut dyn FnMut()) -> Result<()> {
        work();
        Ok(())
    }

    /// Where it is on the PCI bus, as in `0000:3b:00.0`. The plug-in table has no entry for it.
    #[doc(hidden)]
    fn pci_address(&self) -> Option<&str> {
        None
    }

    /// Describes an allocation so that a peer, in this process or another, can import it.
    ///
    /// # Safety
    ///
    /// `ptr` is the start of a live [`MemoryKind::Device`] allocation.
    unsafe fn export(&self, _ptr: NonNull<u8>) -> Result<ExportedMemory> {
        lacks("share its memory")
    }

    /// Describes the allocation or the mapping that holds `ptr`, which may be the application's, so
    /// that a peer can import it. Gives its addresses too, and an import's address stands for the
    /// first. Memory that cannot be shared is [`Unsupported`](Error::Unsupported). The plug-in
    /// table has no entry for it.
    ///
    /// # Safety
    ///
    /// Nothing frees or unmaps the memory during the call.
    #[doc(hidden)]
    unsafe fn export_containing(
        &self,
        _ptr: NonNull<u8>,
    ) -> Result<(Range<usize>, ExportedMemory)> {
        lacks("share the application's memory")
    }

    /// Maps a peer's allocation, and returns this device's address for it.
    ///
    /// # Safety
    ///
    /// `memory` came from this backend's [`export`](Self::export), and its owner keeps the
    /// allocation until [`release_import`](Self::release_import).
    unsafe fn import(&self, _memory: &ExportedMemory) -> Result<NonNull<u8>> {
        lacks("map a peer's memory")
    }

    /// Undoes [`import`](Self::import).
    ///
    /// # Safety
    ///
    /// `ptr` came from `import`, and nothing uses it any more.
    unsafe fn release_import(&self, _ptr: NonNull<u8>) -> Result<()> {
        lacks("map a peer's memory")
    }

    /// Creates a stream.
    fn create_stream(&self) -> Result<StreamHandle>;

    /// Borrows a stream of the application's. Destroying the handle leaves that stream alive.
    ///
    /// # Safety
    ///
    /// `native` is what the vendor's API calls a stream, on this device, and outlives the handle.
    /// The word in a [`StreamHandle`] is one. A stream may be borrowed several times.
    unsafe fn borrow_stream(&self, _native: *mut c_void) -> Result<StreamHandle> {
        lacks("borrow a stream")
    }

    /// Says that the application is being given the word in `stream`, and may queue work of its own
    /// there. The plug-in table has no entry for it.
    ///
    /// # Safety
    ///
    /// See [the trait](Self).
    #[doc(hidden)]
    unsafe fn lend_stream(&self, _stream: StreamHandle) -> Result<()> {
        Ok(())
    }

    /// Gives up a stream without waiting. Work already on it still runs.
    ///
    /// # Safety
    ///
    /// See [the trait](Self).
    unsafe fn destroy_stream(&self, stream: StreamHandle) -> Result<()>;

    /// Whether all the work on `stream` has run. An error if the stream has failed or was aborted.
    ///
    /// # Safety
    ///
    /// See [the trait](Self).
    unsafe fn query_stream(&self, stream: StreamHandle) -> Result<bool>;

    /// Waits for the work that is on `stream` now. An error if the stream has failed or was
    /// aborted, and even then none of that work touches memory afterwards.
    ///
    /// # Safety
    ///
    /// See [the trait](Self).
    unsafe fn synchronize_stream(&self, stream: StreamHandle) -> Result<()>;

    /// Waits for the stream that the vendor's API uses when none is named, if it has one.
    fn synchronize_default_stream(&self) -> Result<()> {
        Ok(())
    }

    /// Fails the device for the whole process, as a kernel's fault would: from its success on, no wait
    /// through the vendor's API succeeds, not even one that has begun. It must work while streams
    /// are held. The library calls it when a program does not ask why a call failed, and ends the
    /// process if it gives an error or takes seconds.
    fn trap(&self) -> Result<()> {
        lacks("fail its streams")
    }

    /// Fails `stream` for good with [`Error::Aborted`], through every handle
    /// to it, and releases its waits for counters, present and future. To that end it may overwrite
    /// the counters of the waits that the stream has not passed.
    ///
    /// A wait for an event may last until that event completes. Other work, present and future, may
    /// or may not run, but the stream's events complete.
    ///
    /// # Safety
    ///
    /// See [the trait](Self).
    /// No communicator's call is outstanding on it: abort that communicator instead.
    unsafe fn abort_stream(&self, stream: StreamHandle) -> Result<()>;

    /// Creates an event. It counts as complete until it is recorded.
    fn create_event(&self) -> Result<EventHandle>;

    /// Gives up an event. Streams that already wait for it still do.
    ///
    /// # Safety
    ///
    /// See [the trait](Self).
    unsafe fn destroy_event(&self, event: EventHandle) -> Result<()>;

    /// Makes `event` stand for the work that is on `stream` now.
    ///
    /// # Safety
    ///
    /// See [the trait](Self).
    unsafe fn record_event(&self, event: EventHandle, stream: StreamHandle) -> Result<()>;

    /// Holds later work on `stream` until the work that `event` stands for now has run.
    ///
    /// # Safety
    ///
    /// See [the trait](Self).
    unsafe fn wait_event(&self, event: EventHandle, stream: StreamHandle) -> Result<()>;

    /// Whether the work that `event` stands for has run. After an error it may be outstanding.
    ///
    /// # Safety
    ///
    /// See [the trait](Self).
    unsafe fn query_event(&self, event: EventHandle) -> Result<bool>;

    /// Waits for the work that `event` stands for. After an error it may be outstanding.
    ///
    /// # Safety
    ///
    /// See [the trait](Self).
    unsafe fn synchronize_event(&self, event: EventHandle) -> Result<()>;

    /// Copies `bytes` bytes. Either side may also be [`Location::Host`] memory, and a driver may then
    /// wait for the stream's earlier work.
    ///
    /// # Safety
    ///
    /// See [the trait](Self). The ranges do not overlap.
    unsafe fn copy(
        &self,
        destination: *mut u8,
        source: *const u8,
        bytes: usize,
        stream: StreamHandle,
    ) -> Result<()>;

    /// Whether [`reduce`](Self::reduce) gives the right bits for this type. If not, the library
    /// folds it on the CPU. Every device can reduce integers. The default is true for the fourteen
    /// types of the first release.
    fn can_reduce(&self, data_type: DataType) -> bool {
        data_type.is_in_first_release()
    }

    /// Whether [`reduce`](Self::reduce) knows [`Finish::Average`](crate::Finish::Average), for every
    /// type that it can reduce. If not, the library folds averages on the CPU.
    fn can_average(&self) -> bool {
        false
    }

    /// Folds `count` elements of `sources`, in order, and writes the result to every destination.
    ///
    /// # Safety
    ///
    /// See [the trait](Self). There is at least one source and one destination, each aligned to the
    /// element. A destination is exactly one of the sources, or overlaps nothing. `reduction` is
    /// valid as its fields say.
    unsafe fn reduce(
        &self,
        reduction: &Reduction,
        sources: &[*const u8],
        destinations: &[*mut u8],
        count: usize,
        stream: StreamHandle,
    ) -> Result<()>;

    /// Whether it can [quantize](Self::quantize) the floats that it can reduce. If not, the CPU does. The
    /// plug-in table has no entry for this or the next.
    #[doc(hidden)]
    fn can_quantize(&self) -> bool {
        false
    }

    /// Quantizes `count` elements of `source`, unless they are already, and writes them to every destination.
    ///
    /// # Safety
    ///
    /// See [the trait](Self). There is at least one element and one destination, and the ends are as
    /// `copy` says.
    #[doc(hidden)]
    unsafe fn quantize(
        &self,
        _copy: &QuantizedCopy,
        _source: *const u8,
        _destinations: &[*mut u8],
        _count: usize,
        _stream: StreamHandle,
    ) -> Result<()> {
        lacks("quantize")
    }

    /// Stores `value` to `counter`. Whoever sees it also sees the stream's earlier writes.
    ///
    /// Counters in pinned and mapped memory always work. For one in [`Location::Device`] memory,
    /// this and [`wait`](Self::wait) may each return [`Unsupported`](Error::Unsupported).
    ///
    /// # Safety
    ///
    /// See [the trait](Self). `counter` is aligned, and others access it only atomically.
    unsafe fn signal(&self, counter: *mut u32, value: u32, stream: StreamHandle) -> Result<()>;

    /// As [`signal`](Self::signal), for a device whose cheapest store has 64 bits. The plug-in table has
    /// no entry for it.
    ///
    /// # Safety
    ///
    /// As for `signal`. `counter` also starts an aligned 8 bytes, of which nothing uses the rest.
    #[doc(hidden)]
    unsafe fn signal_padded(
        &self,
        counter: *mut u32,
        value: u32,
        stream: StreamHandle,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.signal(counter, value, stream) }
    }

    /// Holds later work until `counter` has [reached](counter_reached) `value`. That work sees what
    /// was written before the counter was. Any release store to the counter ends the wait: by a
    /// stream, a CPU or another process, before or after this call.
    ///
    /// # Safety
    ///
    /// As for [`signal`](Self::signal).
    unsafe fn wait(&self, counter: *const u32, value: u32, stream: StreamHandle) -> Result<()>;

    /// How many of this process's streams can be held at once without holding up each other: at
    /// least one, if it is known. Without it, calls can deadlock on a device that has under four.
    fn hardware_queues(&self) -> Option<usize> {
        None
    }

    /// Whether it has the kernels for rounds. The plug-in table has no entry for this or the next three.
    #[doc(hidden)]
    fn has_round_kernels(&self) -> bool {
        false
    }

    /// Launches one with the grid of `shape`, on what is at `table` when the stream comes to it.
    ///
    /// # Safety
    ///
    /// See [the trait](Self), for the addresses in the table too. That has as many rows.
    #[doc(hidden)]
    unsafe fn launch_round(
        &self,
        _shape: &RoundLaunch,
        _table: *const u64,
        _stream: StreamHandle,
    ) -> Result<()> {
        lacks("run rounds")
    }

    /// Whether `stream` takes [whole rounds](Self::run_rounds) now.
    ///
    /// # Safety
    ///
    /// See [the trait](Self).
    #[doc(hidden)]
    unsafe fn runs_rounds(&self, _stream: StreamHandle) -> bool {
        false
    }

    /// Puts the steps on a stream, in order. After an error, any of the first ones may be on it.
    ///
    /// # Safety
    ///
    /// See [the trait](Self), for the addresses in the tables too. The caller ends each wait.
    #[doc(hidden)]
    unsafe fn run_rounds(&self, _steps: Vec<RoundStep>, _stream: StreamHandle) -> Result<()> {
        lacks("run rounds")
    }

    /// How many blocks of the executor kernel the device holds at once, if it runs plans of this
    /// format, and else 0. With 0, the methods below are never called.
    #[doc(hidden)]
    fn kernel_blocks(&self, _format: u32) -> u32 {
        0
    }

    /// Whether a launch that is not captured returns only when its kernel has ended.
    #[doc(hidden)]
    fn launches_block(&self) -> bool {
        false
    }

    /// A number for the capture into a graph that `stream` is part of, or 0 if there is none.
    ///
    /// # Safety
    ///
    /// See [the trait](Self).
    #[doc(hidden)]
    unsafe fn capture_of(&self, _stream: StreamHandle) -> Result<u64> {
        Ok(0)
    }

    /// How many bytes from `ptr` on are of one allocation that the graph, into which `stream` is being
    /// captured, makes on this device. It has no memory before a replay, so [`locate`](Self::locate)
    /// may not know it. The plug-in table has no entry for it.
    ///
    /// # Safety
    ///
    /// See [the trait](Self).
    #[doc(hidden)]
    unsafe fn graph_bytes(&self, _ptr: *const u8, _stream: StreamHandle) -> Result<usize> {
        Ok(0)
    }

    /// Launches the executor kernel, or adds that to a graph. With one stream and no order events,
    /// the launch is all that goes on the stream. Freeing, unmapping and releasing wait until it has
    /// ended, unless it is in a graph.
    ///
    /// # Safety
    ///
    /// See [the trait](Self). What the plans name, and the events, last until the run is retired.
    #[doc(hidden)]
    unsafe fn run_kernel_plans(&self, _plans: &KernelPlans<'_>) -> Result<RunHandle> {
        lacks("run the runner kernel")
    }

    /// Whether a run has ended for good: in a graph, once that is gone. If so, the handle is spent.
    /// It never waits, and makes no call to the driver.
    ///
    /// # Safety
    ///
    /// See [the trait](Self).
    #[doc(hidden)]
    unsafe fn retire_run(&self, _run: RunHandle) -> bool {
        true
    }
}

fn lacks<T>(ability: &str) -> Result<T> {
    Err(Error::Unsupported(format!("the device cannot {ability}")))
}
