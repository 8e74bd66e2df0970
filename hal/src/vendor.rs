//! A vendor's own collective library, to which anyccl can hand calls.

use crate::StreamHandle;

/// All that differs between the libraries that have NCCL's interface.
#[derive(Debug)]
pub struct Vendor {
    /// The library's file.
    pub file: &'static str,
    /// It means a different stream to each thread, and the library queues its work from one of its own.
    pub per_thread_stream: StreamHandle,
    /// Makes the device of a live stream the calling thread's, since the library takes that one. It also
    /// keeps the thread's frees and waits from spoiling another thread's capture.
    pub set_up_thread: unsafe fn(StreamHandle) -> crate::Result<()>,
}
