//! A context, and whether it still runs.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::catalog::Catalog;
use crate::driver::{ContextHandle, Driver, Gpu};
use crate::failure::{Failure, Outcome};

pub struct Context<D: Driver> {
    pub catalog: &'static Catalog<D>,
    pub gpu: &'static Gpu,
    pub handle: ContextHandle,
    /// Unlike the handle, it is never used for another context.
    pub id: u64,
    /// Those of the device that its kernels may use.
    pub multiprocessors: u32,
    has_failed: AtomicBool,
}

impl<D: Driver> Context<D> {
    /// The thread's current context if that is on `gpu`, or else the primary one. That is never
    /// released, since a last release destroys whatever is still running.
    pub fn of(catalog: &'static Catalog<D>, gpu: &'static Gpu) -> Outcome<Self> {
        let handle = match catalog.driver.current_context()? {
            Some((context, device)) if device == gpu.handle => context,
            _ => catalog.driver.primary_context(gpu)?,
        };
        // SAFETY: the context is live.
        let (id, share) =
            unsafe { (catalog.driver.context_id(handle)?, catalog.driver.multiprocessors(handle)) };
        let multiprocessors = gpu.multiprocessors.min(share.unwrap_or(u32::MAX));
        Ok(Self { catalog, gpu, handle, id, multiprocessors, has_failed: AtomicBool::new(false) })
    }

    /// Whether a call has shown that nothing more will run in it.
    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Relaxed)
    }

    /// Fails after a reset, which keeps the handle and lets other things take the old addresses.
    /// The library frees things late, so the application cannot know when a reset is safe.
    pub fn check_live(&self) -> Outcome {
        // SAFETY: the handle is valid while a device is open, and a primary context's always is.
        let id = unsafe { self.catalog.driver.context_id(self.handle) }?;
        if id == self.id { Ok(()) } else { Err(D::WAS_RESET) }
    }

    /// Nothing runs in a context that has failed or was reset.
    pub fn is_running(&self) -> bool {
        !self.has_failed() && self.check_live().is_ok()
    }

    /// Finds out whether it has failed. To ask for its id does not show that.
    pub fn probe(&self) {
        // SAFETY: the event is this context's. `within` takes in the failure.
        let _ = self.within(|driver| unsafe {
            let event = driver.create_event()?;
            driver.query_event(event).and(driver.destroy_event(event))
        });
    }

    /// Takes in a failure of a call in it.
    pub fn note(&self, failure: Failure) {
        self.has_failed.fetch_or(failure.is_fatal(), Relaxed);
    }

    /// As [`within`](Self::within), for a call that may wait for every stream, as a free does.
    pub fn when_no_stream_waits(&self, call: impl FnOnce(&D) -> Outcome) -> Outcome {
        self.catalog
            .frees
            .when_none_waits(|| self.within(|it| self.check_live().and_then(|()| call(it))))
    }
}
