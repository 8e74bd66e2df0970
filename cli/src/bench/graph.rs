//! CUDA and HIP graphs, made through the driver's own interface as an application makes them.

use std::ffi::{c_uint, c_void};
use std::ptr;

use anyccl::Stream;
use libloading::os::unix::{Library, RTLD_LAZY};

use crate::failure::{Failure, Result};

type Handle = *mut c_void;
type Code = c_uint;

/// Other ranks of the process may allocate or wait during a capture.
const THREAD_LOCAL_MODE: c_uint = 1;

/// A backend, the files that its driver may be, the prefix of its functions, and the one that differs.
const DRIVERS: [(&str, &[&str], &str, &str); 2] = [
    ("cuda", &["libcuda.so.1"], "cu", "StreamBeginCapture_v2"),
    ("rocm", &["libamdhip64.so.7", "libamdhip64.so.6"], "hip", "StreamBeginCapture"),
];

/// Makes graphs of one stream's work, on the thread that created this.
pub struct Graphs {
    stream: Handle,
    begin_capture: unsafe extern "C" fn(Handle, c_uint) -> Code,
    end_capture: unsafe extern "C" fn(Handle, *mut Handle) -> Code,
    instantiate: unsafe extern "C" fn(*mut Handle, Handle, u64) -> Code,
    launch: unsafe extern "C" fn(Handle, Handle) -> Code,
    destroy: unsafe extern "C" fn(Handle) -> Code,
    destroy_executable: unsafe extern "C" fn(Handle) -> Code,
}

/// An executable graph.
pub struct Graph<'a>(&'a Graphs, Handle);

impl Graphs {
    /// # Safety
    ///
    /// `stream` outlives the result.
    pub unsafe fn new(stream: &Stream) -> Result<Self> {
        let name = &stream.device().info().backend;
        let no_graphs = || {
            Failure::bad_input(format!(
                "-G needs the built-in cuda or rocm backend, and {name} has no graphs; pass -G 0"
            ))
        };
        let &(_, files, prefix, begin_capture) =
            DRIVERS.iter().find(|(backend, ..)| backend == name).ok_or_else(no_graphs)?;
        let backend = anyccl::backends().into_iter().find(|backend| backend.name() == name);
        let vendor = backend.and_then(|backend| backend.vendor()).ok_or_else(no_graphs)?;
        // SAFETY: the stream is alive. Only a library that the backend has loaded for good is opened,
        // and the functions' types are those of both vendors' headers.
        unsafe {
            (vendor.set_up_thread)(stream.handle()).map_err(anyccl::Error::from)?;
            let open = |file| Library::open(Some(file), RTLD_LAZY | libc::RTLD_NOLOAD).ok();
            let library = files.iter().copied().find_map(open).ok_or_else(no_graphs)?;
            Ok(Self {
                stream: stream.native()?,
                begin_capture: find(&library, prefix, begin_capture)?,
                end_capture: find(&library, prefix, "StreamEndCapture")?,
                instantiate: find(&library, prefix, "GraphInstantiateWithFlags")?,
                launch: find(&library, prefix, "GraphLaunch")?,
                destroy: find(&library, prefix, "GraphDestroy")?,
                destroy_executable: find(&library, prefix, "GraphExecDestroy")?,
            })
        }
    }

    /// Captures what `body` puts on the stream.
    pub fn capture(&self, body: impl FnOnce() -> anyccl::Result<()>) -> Result<Graph<'_>> {
        let (mut graph, mut executable) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the stream is alive, and the graph is destroyed after its last use.
        unsafe {
            check("begin a capture", (self.begin_capture)(self.stream, THREAD_LOCAL_MODE))?;
            let captured = body().map_err(Failure::from);
            if let Err(failure) =
                check("end a capture", (self.end_capture)(self.stream, &mut graph))
            {
                return captured.and(Err(failure));
            }
            let made = captured.and_then(|()| {
                check("instantiate a graph", (self.instantiate)(&mut executable, graph, 0))
            });
            (self.destroy)(graph);
            made.map(|()| Graph(self, executable))
        }
    }
}

impl Graph<'_> {
    /// Queues a replay.
    ///
    /// # Safety
    ///
    /// The buffers of its calls stay valid until that has run.
    pub unsafe fn launch(&self) -> Result<()> {
        // SAFETY: the graph and the stream are alive, and the caller vouches for the rest.
        check("launch a graph", unsafe { (self.0.launch)(self.1, self.0.stream) })
    }
}

impl Drop for Graph<'_> {
    fn drop(&mut self) {
        // SAFETY: it is alive, and this is its last use.
        unsafe { (self.0.destroy_executable)(self.1) };
    }
}

/// # Safety
///
/// `F` is the function's type, and the library stays loaded.
unsafe fn find<F: Copy>(library: &Library, prefix: &str, name: &str) -> Result<F> {
    let name = format!("{prefix}{name}");
    // SAFETY: as promised.
    let found = unsafe { library.get::<F>(name.as_str()) };
    found.map(|it| *it).map_err(|_| Failure::failed(format!("the driver lacks {name}")))
}

fn check(action: &str, code: Code) -> Result<()> {
    match code {
        0 => Ok(()),
        _ => Err(Failure::failed(format!("cannot {action}: the driver gave error {code}"))),
    }
}
