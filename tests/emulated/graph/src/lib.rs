//! CUDA and HIP graphs for tests, made through the vendor's own interface as an application would.
//! Whatever the driver refuses is a panic.

use anyccl::{Result, Stream};

/// The backends that have graphs.
pub const BACKENDS: [&str; 2] = ["cuda", "rocm"];

const GLOBAL_MODE: usize = 0;
const DISABLE_TIMING: usize = 2;

/// Calls a function of a backend's emulated driver, and gives its code.
///
/// # Safety
///
/// The function takes these integers or pointers, of which there are at most four.
pub unsafe fn vendor_call(backend: &str, function: &str, arguments: &[usize]) -> u32 {
    let file = if backend == "cuda" { "libcuda.so.1" } else { "libamdhip64.so.7" };
    let [a, b, c, d] = std::array::from_fn(|nth| arguments.get(nth).copied().unwrap_or(0));
    // SAFETY: as promised. All four go in registers, so a function that takes fewer ignores the rest.
    unsafe {
        let library = libloading::Library::new(file).unwrap();
        library.get::<unsafe extern "C" fn(usize, usize, usize, usize) -> u32>(function).unwrap()(
            a, b, c, d,
        )
    }
}

/// Which of [`BACKENDS`] a stream is of.
#[derive(Clone, Copy)]
struct Vendor(usize);

impl Vendor {
    /// Makes the stream's context or device current, and gives its driver's name for the stream.
    fn enter(stream: &Stream) -> (Self, usize) {
        let info = stream.device().info();
        let vendor = Self(BACKENDS.iter().position(|&it| it == info.backend).unwrap());
        // SAFETY: the library has started the driver, and holds the same context for good.
        unsafe {
            let current = match vendor.0 {
                0 => vendor.make(["cuDevicePrimaryCtxRetain"; 2], &[info.index]),
                _ => info.index,
            };
            vendor.call(["cuCtxSetCurrent", "hipSetDevice"], &[current]);
        }
        (vendor, stream.handle().0)
    }

    /// # Safety
    ///
    /// As for [`vendor_call`].
    unsafe fn call(self, names: [&str; 2], arguments: &[usize]) {
        // SAFETY: as promised.
        let code = unsafe { vendor_call(BACKENDS[self.0], names[self.0], arguments) };
        assert_eq!(code, 0, "{} failed", names[self.0]);
    }

    /// # Safety
    ///
    /// The same, for a function that first takes a place for its result.
    unsafe fn make(self, names: [&str; 2], arguments: &[usize]) -> usize {
        let mut made = 0;
        // SAFETY: as promised.
        unsafe { self.call(names, &[&[&raw mut made as usize], arguments].concat()) };
        made
    }
}

/// An executable graph.
pub struct Graph(Vendor, usize);

impl Graph {
    /// Captures what `body` puts on `stream`, in the mode that forbids the most.
    pub fn capture(stream: &Stream, body: impl FnOnce() -> Result<()>) -> Result<Self> {
        let ((vendor, stream), mut graph) = (Vendor::enter(stream), 0);
        // SAFETY: the stream is alive, and the graph is destroyed after its last use.
        unsafe {
            vendor
                .call(["cuStreamBeginCapture_v2", "hipStreamBeginCapture"], &[stream, GLOBAL_MODE]);
            let outcome = body();
            vendor.call(
                ["cuStreamEndCapture", "hipStreamEndCapture"],
                &[stream, &raw mut graph as usize],
            );
            let instantiate = ["cuGraphInstantiateWithFlags", "hipGraphInstantiateWithFlags"];
            let executable = Self(vendor, vendor.make(instantiate, &[graph, 0]));
            vendor.call(["cuGraphDestroy", "hipGraphDestroy"], &[graph]);
            outcome.map(|()| executable)
        }
    }

    /// Queues a replay. Its buffers must be alive until that has run.
    pub fn launch(&self, stream: &Stream) {
        // SAFETY: both are alive, and the emulated driver checks the buffers.
        unsafe {
            self.0.call(["cuGraphLaunch", "hipGraphLaunch"], &[self.1, Vendor::enter(stream).1])
        };
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: it is alive, and this is its last use.
        unsafe { self.0.call(["cuGraphExecDestroy", "hipGraphExecDestroy"], &[self.1]) };
    }
}

/// Holds `stream` behind the work on `other`, which in a capture forks or joins a branch.
pub fn hold_behind(stream: &Stream, other: &Stream) {
    let (vendor, other) = Vendor::enter(other);
    // SAFETY: the streams are alive, and a wait outlasts its event.
    unsafe {
        let event = vendor.make(["cuEventCreate", "hipEventCreateWithFlags"], &[DISABLE_TIMING]);
        vendor.call(["cuEventRecord", "hipEventRecord"], &[event, other]);
        vendor.call(
            ["cuStreamWaitEvent", "hipStreamWaitEvent"],
            &[Vendor::enter(stream).1, event, 0],
        );
        vendor.call(["cuEventDestroy_v2", "hipEventDestroy"], &[event]);
    }
}

/// Allocates in the stream's order, or in its graph. The memory is never freed.
pub fn allocate_on(stream: &Stream, bytes: usize) -> *mut u8 {
    let (vendor, stream) = Vendor::enter(stream);
    // SAFETY: the stream is alive.
    unsafe { vendor.make(["cuMemAllocAsync", "hipMallocAsync"], &[bytes, stream]) as *mut u8 }
}
