//! What a vendor supplies.

use std::ffi::{CStr, c_int, c_void};
use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};

use anyccl_hal::{DeviceInfo, EventHandle, MemoryKind, PeerLink, Result, StreamHandle};

use crate::failure::{Failure, Outcome};

pub const RELAXED_CAPTURE: u32 = 2;
const ACTIVE_CAPTURE: u32 = 1;

/// An address as a device uses it.
pub type Address = u64;

/// What lets another process map an allocation.
pub type IpcHandle = [u8; 64];

/// What owns streams, memory and modules. A driver with no contexts names a device here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ContextHandle(pub usize);

/// A loaded [`Module`].
#[derive(Clone, Copy, Debug)]
pub struct ModuleHandle(pub usize);

/// A kernel of a loaded module.
#[derive(Clone, Copy, Debug)]
pub struct FunctionHandle(pub usize);

/// A graph that is being captured.
#[derive(Clone, Copy, Debug)]
pub struct GraphHandle(pub usize);

/// A node of such a graph.
pub type NodeHandle = *mut c_void;

/// A user object, whose destructor runs when its last reference is given up.
#[derive(Clone, Copy, Debug)]
pub struct ObjectHandle(pub usize);

/// What a node of a graph allocates.
#[derive(Debug)]
pub struct Allocation {
    /// The driver's name for the device.
    pub device: c_int,
    /// Its addresses.
    pub range: Range<Address>,
}

/// A device that the driver shows this process.
#[derive(Debug)]
pub struct Gpu {
    /// The driver's name for it.
    pub handle: c_int,
    /// What the application is told.
    pub info: DeviceInfo,
    /// As [`anyccl_hal::Device::pci_address`].
    pub pci_address: String,
    /// How many multiprocessors, or compute units, it has.
    pub multiprocessors: u32,
    /// As [`anyccl_hal::Device::hardware_queues`].
    pub hardware_queues: usize,
    /// As [`anyccl_hal::Device::launches_block`].
    pub launches_block: bool,
    /// What joins it to each device, by index.
    pub links: Vec<PeerLink>,
    /// What would join it to a device that the driver hides.
    pub link_to_hidden: PeerLink,
    /// Whether its running kernels see what another device writes to its memory. If not, it shares
    /// memory only with itself.
    pub is_coherent_with_peers: bool,
    /// Whether the kernels can run on it. If not, opening it gives this error.
    pub support: Result<()>,
}

/// The compiled code that a backend carries.
#[derive(Clone, Copy, Debug)]
pub enum Module {
    /// The kernel `run_kernel_plans`.
    Executor,
    /// Every [`anyccl_kernels::entry`].
    Reductions,
    /// The kernel `fail_context`, which has no parameters and raises an exception.
    Trap,
    /// The kernel `wait_for_counter`, whose one thread does what [`anyccl_hal::Device::wait`] says.
    Wait,
}

/// What the driver knows of an address.
#[derive(Clone, Copy, Debug)]
pub enum Residence {
    /// Ordinary host memory.
    Pageable,
    /// Allocated or registered host memory, whose two addresses may differ.
    Pinned {
        /// Zero if it was mapped for devices alone.
        host: u64,
        /// The device's address for the same byte.
        device: Address,
    },
    /// Memory that migrates between the host and the devices.
    Managed,
    /// The memory of some device.
    Device,
}

/// What one query tells of an address in a device's own memory.
#[derive(Clone, Copy, Debug)]
pub struct DeviceMemory {
    /// Memory from a pool, or mapped piece by piece, belongs to none.
    pub context: Option<ContextHandle>,
    /// The index of its device.
    pub device: usize,
    /// Whether the query asked, and found that the current context's kernels can use the address.
    pub is_reached: bool,
    /// So many bytes from the address on are of its allocation, and mapped. More may be.
    pub bytes: usize,
}

/// How a device's memory can reach another process.
#[derive(Clone, Copy, Debug)]
pub enum Sharing {
    /// It is an ordinary allocation, which has an [`IpcHandle`].
    IpcHandle,
    /// It is a mapping of memory that was made to be exported as a file descriptor.
    Descriptor,
    /// It is from a stream-ordered pool, which can be shared only as a whole.
    Pooled,
    /// Another device would see its contents only between kernels.
    CoarseGrained,
    /// There is no way.
    Private,
}

/// The capture of a stream into a graph.
#[derive(Clone, Copy, Debug)]
pub struct Capture {
    /// No other capture of the process has it, unless both have been invalidated.
    pub id: u64,
    /// An invalidated capture has none, and a launch then fails with the driver's reason.
    pub graph: Option<GraphHandle>,
}

impl Capture {
    /// From a driver's answers, of which the last two are valid only if the status is active.
    pub fn of_status(status: u32, id: u64, graph: GraphHandle) -> Option<Self> {
        match status {
            0 => None,
            ACTIVE_CAPTURE => Some(Self { id, graph: Some(graph) }),
            _ => Some(Self { id: 0, graph: None }),
        }
    }
}

/// A vendor's driver, in the terms that CUDA and HIP have in common.
///
/// # What every `unsafe` method is owed
///
/// Its handles are live. Those from [`can_access_peer`](Self::can_access_peer) on are called with
/// a context current, on handles of that context. Memory is valid for what is
/// done to it, until the stream has passed the work.
///
/// # Safety
///
/// The HAL's promises rest on each method doing what it says, and on streams running in order. No
/// method invalidates the capture of a stream that it is not given, on any thread.
#[expect(clippy::missing_safety_doc, reason = "the trait says what every method is owed")]
pub unsafe trait Driver: Sync + 'static {
    /// The backend's name.
    const NAME: &'static str;
    /// The API's name, for messages.
    const API: &'static str;
    /// The stream that a null handle also means.
    const DEFAULT_STREAM: StreamHandle;
    /// The handle that means another stream on each thread.
    const PER_THREAD_STREAM: StreamHandle;
    /// The file of the vendor's library that has NCCL's interface.
    const COLLECTIVE_LIBRARY: &'static str;
    /// What a network card's library knows its memory by.
    const MEMORY_API: anyccl_hal::MemoryApi;
    /// The variable that asks the driver for more hardware queues.
    const QUEUES_VARIABLE: &'static str;
    /// No setting gives a device more hardware queues than this.
    const MOST_HARDWARE_QUEUES: usize;
    /// What to report once a context's id has changed. It is fatal.
    const WAS_RESET: Failure;
    /// What a method fails with if the driver leaves it out.
    const LACKS: Failure;
    /// Whether a stream waits in [`Module::Wait`], for want of [`wait_value`](Self::wait_value).
    const WAITS_IN_KERNEL: bool = false;
    /// Whether [`destroy_stream`](Self::destroy_stream) waits for the stream's hardware queue.
    const DESTROYING_WAITS: bool = false;
    /// Whether streams of one capture are ordered by [`follow_nodes`](Self::follow_nodes), because
    /// an event between them could spoil it.
    const ADDS_EDGES_BY_HAND: bool = false;
    /// Whether a [`copy`](Self::copy) of a peer's memory waits for the peer's default stream, unless
    /// its other end is on another device.
    const COPIES_ON_PEERS_STREAM: bool = false;

    /// Swaps the calling thread's capture mode, in the numbers that both APIs use.
    fn exchange_capture_mode(&self, mode: &mut u32) -> Outcome;

    /// While any thread captures a graph, an allocation, a free or a query would otherwise fail, and
    /// spoil that capture. It is not needed to queue work, to make events, or to ask about pointers
    /// and captures.
    fn apart_from_captures<T>(&self, calls: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
        let mut mode = RELAXED_CAPTURE;
        self.exchange_capture_mode(&mut mode)?;
        let outcome = calls();
        // To report a failure would lose what `calls` made.
        let _ = self.exchange_capture_mode(&mut mode);
        outcome
    }

    /// The calling thread's context and its device, if it has a live one.
    fn current_context(&self) -> Outcome<Option<(ContextHandle, c_int)>>;
    /// The device that the application has chosen on the calling thread, if it has.
    fn chosen_device(&self) -> Option<c_int> {
        Some(self.current_context().ok()??.1)
    }
    /// The context that a device's users share, kept for the life of the process.
    fn primary_context(&self, gpu: &Gpu) -> Outcome<ContextHandle>;
    /// A number that no other context has, not even the same one after a reset.
    unsafe fn context_id(&self, context: ContextHandle) -> Outcome<u64>;
    /// How many of its device's multiprocessors a context may use, if the driver can tell.
    unsafe fn multiprocessors(&self, context: ContextHandle) -> Option<u32>;
    /// The calling thread's context, which may have been reset.
    fn current_handle(&self) -> Outcome<Option<ContextHandle>>;
    /// The id of the calling thread's context. It fails if there is no live one. It need not notice
    /// a reset that [`context_id`](Self::context_id) has not.
    fn current_context_id(&self) -> Outcome<u64>;
    /// Makes a context current, in place of the one that the thread has just asked about.
    unsafe fn push_context(&self, context: ContextHandle) -> Outcome;
    /// Undoes [`push_context`](Self::push_context).
    unsafe fn pop_context(&self) -> Outcome;
    /// Takes any address, and gives `None` for other memory. It needs a context only if it `asks_reach`.
    fn device_memory(&self, address: Address, asks_reach: bool) -> Outcome<Option<DeviceMemory>>;

    /// Whether `gpu` can map the memory of `peer`, which is another device.
    unsafe fn can_access_peer(&self, gpu: &Gpu, peer: &Gpu) -> Outcome<bool>;
    /// Lets the current context use the addresses of `peer`, which is another.
    unsafe fn enable_peer_access(&self, peer: ContextHandle) -> Outcome;
    /// Describes the allocation that starts at `address`.
    unsafe fn export(&self, address: Address) -> Outcome<IpcHandle>;
    /// Maps another process's allocation.
    unsafe fn import(&self, handle: IpcHandle) -> Outcome<Address>;
    /// Undoes [`import`](Self::import).
    unsafe fn release_import(&self, address: Address) -> Outcome;
    /// Takes an address in device memory.
    unsafe fn sharing(&self, address: Address) -> Outcome<Sharing>;
    /// The allocation that holds `address`, not the block that it is packed into. Of memory that is
    /// mapped piece by piece, the piece.
    unsafe fn address_range(&self, address: Address) -> Outcome<Range<Address>>;
    /// Describes the memory behind the piece that holds `address`.
    unsafe fn export_mapping(&self, _address: Address) -> Outcome<OwnedFd> {
        Err(Self::LACKS)
    }
    /// Maps that memory, of any process, at new addresses that `gpu` can use. It waits for no stream.
    unsafe fn import_mapping(&self, _: BorrowedFd, _bytes: usize, _gpu: &Gpu) -> Outcome<Address> {
        Err(Self::LACKS)
    }
    /// Undoes [`import_mapping`](Self::import_mapping).
    unsafe fn release_mapping(&self, _address: Address, _bytes: usize) -> Outcome {
        Err(Self::LACKS)
    }

    /// As [`anyccl_hal::Device::allocate`]. Every context can use pinned memory.
    unsafe fn allocate(&self, bytes: usize, kind: MemoryKind) -> Outcome<Address>;
    /// Undoes [`allocate`](Self::allocate).
    unsafe fn free(&self, address: Address, kind: MemoryKind) -> Outcome;
    /// Pins whole pages for every context, and gives the device's address for them.
    unsafe fn register_host(&self, host: *mut u8, bytes: usize) -> Outcome<Address>;
    /// Undoes [`register_host`](Self::register_host).
    unsafe fn unregister_host(&self, host: *mut u8) -> Outcome;
    /// Takes any address. It may call one that it does not know an invalid value.
    unsafe fn residence(&self, address: Address) -> Outcome<Residence>;
    /// The current context's address for device memory. With no access, it is an invalid value.
    unsafe fn device_address(&self, address: Address) -> Outcome<Address>;

    /// Creates a stream that the default one does not wait for.
    unsafe fn create_stream(&self) -> Outcome<StreamHandle>;
    /// Gives up a stream. Its work still runs.
    unsafe fn destroy_stream(&self, stream: StreamHandle) -> Outcome;
    /// The context of a stream, which may be another's, and is not being captured.
    unsafe fn stream_context(&self, stream: StreamHandle) -> Outcome<ContextHandle>;
    /// Whether a stream is part of a capture, even an invalidated one. It may be another context's.
    unsafe fn is_capturing(&self, stream: StreamHandle) -> Outcome<bool>;
    /// The capture that a stream is part of.
    unsafe fn capture(&self, stream: StreamHandle) -> Outcome<Option<Capture>>;
    /// Succeeds if the stream's work has run. Otherwise it is not ready.
    unsafe fn query_stream(&self, stream: StreamHandle) -> Outcome;
    /// Waits for the stream's work.
    unsafe fn synchronize_stream(&self, stream: StreamHandle) -> Outcome;
    /// Puts a copy on a stream. One from host to host may block the caller.
    unsafe fn copy(
        &self,
        to: Address,
        from: Address,
        bytes: usize,
        stream: StreamHandle,
    ) -> Outcome;
    /// As [`anyccl_hal::Device::signal`].
    unsafe fn write_value(&self, counter: Address, value: u32, stream: StreamHandle) -> Outcome;
    /// As [`anyccl_hal::Device::wait`].
    unsafe fn wait_value(&self, _counter: Address, _value: u32, _: StreamHandle) -> Outcome {
        Err(Self::LACKS)
    }

    /// Creates an event that keeps no time.
    unsafe fn create_event(&self) -> Outcome<EventHandle>;
    /// Gives up an event. Streams that already wait for it still do.
    unsafe fn destroy_event(&self, event: EventHandle) -> Outcome;
    /// Records an event. In a capture, that only marks a place for an edge to start from.
    unsafe fn record_event(&self, event: EventHandle, stream: StreamHandle) -> Outcome;
    /// Records, outside a capture, an event that graphs record too.
    unsafe fn record_between_replays(&self, event: EventHandle, stream: StreamHandle) -> Outcome {
        // SAFETY: as promised.
        unsafe { self.record_event(event, stream) }
    }
    /// Holds a stream for an event. In a capture, that adds an edge.
    unsafe fn wait_event(&self, event: EventHandle, stream: StreamHandle) -> Outcome;
    /// Adds a node to the stream's capture that records the event at each replay.
    unsafe fn add_record_node(&self, event: EventHandle, stream: StreamHandle) -> Outcome;
    /// Adds a node to the stream's capture that waits for the event at each replay.
    unsafe fn add_wait_node(&self, event: EventHandle, stream: StreamHandle) -> Outcome;
    /// Succeeds if the event's work has run. Otherwise it is not ready.
    unsafe fn query_event(&self, event: EventHandle) -> Outcome;
    /// Waits for the event's work.
    unsafe fn synchronize_event(&self, event: EventHandle) -> Outcome;

    /// The nodes that the next one on a captured stream follows.
    unsafe fn last_nodes(&self, _: StreamHandle) -> Outcome<Vec<NodeHandle>> {
        Err(Self::LACKS)
    }
    /// Has it follow these nodes of its graph too.
    unsafe fn follow_nodes(&self, _: &[NodeHandle], _: StreamHandle) -> Outcome {
        Err(Self::LACKS)
    }
    /// Writes up to `count` of a graph's nodes, or with null says how many it has.
    unsafe fn graph_nodes(
        &self,
        graph: GraphHandle,
        nodes: *mut NodeHandle,
        count: &mut usize,
    ) -> Outcome;
    /// What a node allocates in a device's memory, if anything.
    unsafe fn node_allocation(&self, node: NodeHandle) -> Outcome<Option<Allocation>>;
    /// Makes an object with one reference. `release(data)` may run on any thread, and neither blocks
    /// nor calls the driver.
    unsafe fn create_object(
        &self,
        data: *mut c_void,
        release: unsafe extern "C" fn(*mut c_void),
    ) -> Outcome<ObjectHandle>;
    /// Gives up that reference.
    unsafe fn release_object(&self, object: ObjectHandle) -> Outcome;
    /// Hands it to a graph instead, and to all that is made from that.
    unsafe fn move_object(&self, object: ObjectHandle, graph: GraphHandle) -> Outcome;

    /// Loads the backend's code for the current device.
    unsafe fn load_module(&self, module: Module) -> Outcome<ModuleHandle>;
    /// Undoes [`load_module`](Self::load_module).
    unsafe fn unload_module(&self, module: ModuleHandle) -> Outcome;
    /// Finds a kernel, and loads it so that no launch has to.
    unsafe fn function(&self, module: ModuleHandle, name: &CStr) -> Outcome<FunctionHandle>;
    /// Launches `blocks` of `threads`. `arguments` point to the values that the function takes,
    /// which are copied before it returns.
    unsafe fn launch(
        &self,
        function: FunctionHandle,
        blocks: u32,
        threads: u32,
        arguments: &mut [*mut c_void],
        stream: StreamHandle,
    ) -> Outcome;
}
