//! The one thread on which a process's control planes run.

use std::sync::{Arc, Mutex, Weak};
use std::thread::JoinHandle;

use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

use crate::{Failure, FailureKind, lock};

/// It starts with its first user, and ends with its last.
#[derive(Debug)]
pub struct ControlThread {
    runtime: Handle,
    process: u32,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl ControlThread {
    pub fn shared() -> Result<Arc<Self>, Failure> {
        static SHARED: Mutex<Weak<ControlThread>> = Mutex::new(Weak::new());
        let mut shared = lock(&SHARED);
        // A forked child inherits the handle, but not the thread.
        if let Some(thread) = shared.upgrade().filter(|thread| thread.process == std::process::id())
        {
            return Ok(thread);
        }
        let thread = Self::start().map(Arc::new).map_err(|error| {
            FailureKind::System.because(format!("cannot start the control thread: {error}"))
        })?;
        *shared = Arc::downgrade(&thread);
        Ok(thread)
    }

    fn start() -> std::io::Result<Self> {
        let (stop, stopped) = oneshot::channel();
        let (report, started) = std::sync::mpsc::sync_channel(1);
        // The runtime lives and dies on its thread: the caller may be inside one of its own, where
        // dropping another panics.
        let thread =
            std::thread::Builder::new().name("anyccl-control".into()).spawn(move || {
                match Builder::new_current_thread().enable_io().enable_time().build() {
                    Ok(runtime) => {
                        let _ = report.send(Ok(runtime.handle().clone()));
                        let _ = runtime.block_on(stopped);
                        // A name lookup or a caller's store may be stuck.
                        runtime.shutdown_background();
                    }
                    Err(error) => drop(report.send(Err(error))),
                }
            })?;
        let runtime = started.recv().map_err(std::io::Error::other)??;
        Ok(Self { runtime, process: std::process::id(), running: Some((stop, thread)) })
    }

    pub fn spawn<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> tokio::task::JoinHandle<T> {
        self.runtime.spawn(task)
    }
}

impl Drop for ControlThread {
    fn drop(&mut self) {
        let Some((stop, thread)) = self.running.take() else { return };
        if self.process != std::process::id() {
            return std::mem::forget((stop, thread));
        }
        drop(stop);
        if thread.thread().id() != std::thread::current().id() {
            let _ = thread.join();
        }
    }
}
