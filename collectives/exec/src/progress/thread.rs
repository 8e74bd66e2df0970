//! Starting, sharing and ending progress threads.

use std::sync::{Arc, Mutex, OnceLock, Weak};

use anyccl_os::{Worker, lock, numa, spawn_on};

use super::Engine;
use crate::{Error, RankContext, Result, Spin};

/// Up to so many communicators of a [pool](Progress::sharing_with) each have a thread of their own.
const MOST_THREADS: usize = 16;

/// An engine and its thread, which start with the first call that needs them.
#[derive(Default)]
pub struct Progress {
    engine: OnceLock<Arc<Engine>>,
    thread: Mutex<Option<Arc<ProgressThread>>>,
    pool: Arc<Mutex<Vec<Weak<ProgressThread>>>>,
    node: Option<u32>,
}

struct ProgressThread {
    engine: Arc<Engine>,
    worker: Worker,
}

impl Progress {
    /// One whose thread keeps to the NUMA node of its rank's device, in a process that may have several.
    pub fn on_node(node: Option<u32>) -> Self {
        Self { engine: OnceLock::new(), thread: Mutex::default(), pool: Arc::default(), node }
    }

    /// One that takes its thread from the same pool as `other`. It is only for ranks on the CPU, whose
    /// calls never wait for a driver.
    pub fn sharing_with(other: &Self) -> Self {
        let (pool, node) = (other.pool.clone(), other.node);
        Self { engine: OnceLock::new(), thread: Mutex::default(), pool, node }
    }

    /// Starts the engine if need be.
    #[inline]
    pub fn engine(&self) -> Result<&Arc<Engine>> {
        self.engine.get().map_or_else(|| self.start(), Ok)
    }

    /// The engine, if a call has needed it.
    pub fn started(&self) -> Option<&Arc<Engine>> {
        self.engine.get()
    }

    #[cold]
    fn start(&self) -> Result<&Arc<Engine>> {
        let mut pool = lock(&self.pool);
        if let Some(engine) = self.engine.get() {
            return Ok(engine);
        }
        pool.retain(|thread| thread.strong_count() > 0);
        let least_shared = pool.iter().min_by_key(|thread| thread.strong_count());
        let thread =
            match least_shared.filter(|_| pool.len() >= MOST_THREADS).and_then(Weak::upgrade) {
                Some(thread) => thread,
                None => {
                    let thread = Arc::new(ProgressThread::start(self.node)?);
                    pool.push(Arc::downgrade(&thread));
                    thread
                }
            };
        let engine = thread.engine.clone();
        *lock(&self.thread) = Some(thread);
        Ok(self.engine.get_or_init(|| engine))
    }

    /// Ends the tasks of a rank's calls that the device has run by itself, for a caller that needs them gone.
    pub fn catch_up(&self, context: &RankContext) {
        let is_done = || !context.launches.iter().any(|it| it.has_unretired_call());
        self.engine.get().inspect(|engine| engine.help_until(Spin::Never, is_done));
    }

    /// Has the thread end when its work has, if nothing else shares it. Unless that may take long, it also
    /// waits, lest the process exit while the thread gives things back to a driver.
    pub fn close(&self, launches_may_run: bool) {
        let last = lock(&self.thread).take().and_then(Arc::into_inner);
        if let Some(ProgressThread { engine, worker }) = last
            && engine.close()
            && !launches_may_run
        {
            worker.join();
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.close(false);
    }
}

impl ProgressThread {
    fn start(node: Option<u32>) -> Result<Self> {
        let problem = |error| Error::System(format!("cannot start the progress thread: {error}"));
        let engine = Arc::new(Engine::new().map_err(problem)?);
        let theirs = engine.clone();
        let node = node.or_else(numa::of_process);
        let worker = spawn_on(node, "anyccl-progress", move || theirs.run()).map_err(problem)?;
        Ok(Self { engine, worker })
    }
}
