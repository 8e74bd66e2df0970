//! The library's threads.
//!
//! They are not `std`'s. In a Rust program those take a lock of the whole process as they start and
//! end, and a child that is forked just then can never start another.

use std::ffi::{CString, c_void};
use std::io;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::sync_channel;
use std::thread::{self, Thread};

use crate::{Local, numa, with_signals_blocked};

const STACK_BYTES: usize = 2 << 20;
const MOST_NAME_BYTES: usize = 15;

type Body = Box<dyn FnOnce() + Send>;

/// Starts a thread that takes none of the application's signals, on the NUMA node of the process's devices.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<Worker> {
    spawn_on(numa::of_process(), name, body)
}

/// The same on a given node, for a thread that serves one rank.
pub fn spawn_on(
    node: Option<u32>,
    name: &str,
    body: impl FnOnce() + Send + 'static,
) -> io::Result<Worker> {
    let cpus = node.and_then(numa::narrowed_affinity);
    let name = CString::new(&name.as_bytes()[..name.len().min(MOST_NAME_BYTES)])?;
    let (report, started) = sync_channel(1);
    let id = create(Box::new(move || {
        // SAFETY: the name is a C string that is short enough.
        unsafe { libc::pthread_setname_np(libc::pthread_self(), name.as_ptr()) };
        // A sandbox may forbid it, and the thread works anywhere.
        let _ = cpus.map(|cpus| rustix::thread::sched_setaffinity(None, &cpus));
        let _ = report.send(thread::current());
        body();
    }))?;
    let handle = Local::new(Joinable { id: Some(id) });
    Ok(Worker { thread: started.recv().map_err(io::Error::other)?, handle })
}

/// Whether the calling thread has this name, which a new thread takes from the one that starts it.
pub fn is_thread_named(name: &str) -> bool {
    let mut own = [0u8; MOST_NAME_BYTES + 1];
    // SAFETY: the buffer has that length.
    unsafe { libc::pthread_getname_np(libc::pthread_self(), own.as_mut_ptr().cast(), own.len()) };
    own.split(|&byte| byte == 0).next() == Some(name.as_bytes())
}

fn create(body: Body) -> io::Result<libc::pthread_t> {
    extern "C" fn run(body: *mut c_void) -> *mut c_void {
        // SAFETY: it is the box that was made for this thread.
        let body = unsafe { Box::from_raw(body.cast::<Body>()) };
        let _ = catch_unwind(AssertUnwindSafe(body));
        std::ptr::null_mut()
    }
    let body = Box::into_raw(Box::new(body));
    let (mut id, mut attributes) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each call gets what the one before has set up, and the box has one owner.
    with_signals_blocked(|| unsafe {
        libc::pthread_attr_init(attributes.as_mut_ptr());
        libc::pthread_attr_setstacksize(attributes.as_mut_ptr(), STACK_BYTES);
        let mut status =
            libc::pthread_create(id.as_mut_ptr(), attributes.as_ptr(), run, body.cast());
        if status == libc::EINVAL {
            // The program's thread-local variables take more than that stack.
            status = libc::pthread_create(id.as_mut_ptr(), std::ptr::null(), run, body.cast());
        }
        libc::pthread_attr_destroy(attributes.as_mut_ptr());
        if status != 0 {
            drop(Box::from_raw(body));
            return Err(io::Error::from_raw_os_error(status));
        }
        Ok(id.assume_init())
    })
}

#[derive(Debug)]
struct Joinable {
    id: Option<libc::pthread_t>,
}

impl Drop for Joinable {
    fn drop(&mut self) {
        // SAFETY: the thread has been neither joined nor detached.
        self.id.map(|id| unsafe { libc::pthread_detach(id) });
    }
}

/// A thread, which goes on if this is dropped.
#[derive(Debug)]
pub struct Worker {
    thread: Thread,
    handle: Local<Joinable>,
}

impl Worker {
    /// The thread, to unpark.
    pub fn thread(&self) -> &Thread {
        &self.thread
    }

    /// Waits for it to end, unless it is the caller or was left behind by a fork.
    pub fn join(mut self) {
        // SAFETY: the thread has been neither joined nor detached.
        unsafe {
            if !Local::is_inherited(&self.handle)
                && let Some(id) = self.handle.id.take_if(|id| *id != libc::pthread_self())
            {
                libc::pthread_join(id, std::ptr::null_mut());
            }
        }
    }
}
