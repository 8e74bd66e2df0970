//! What every open device of one Level Zero context shares.

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use anyccl_hal::{Error, Result};
use anyccl_os::lock;
use level_zero_sys::*;

use crate::call::output;
use crate::driver::Driver;
use crate::gpu::Gpu;
use crate::intel::wraps_handles;
use crate::kernels::Kernels;
use crate::memory::Memory;

/// There is one for each handle, so that streams and memory mean the same to all its devices.
pub struct Context {
    pub driver: &'static Driver,
    pub handle: ze_context_handle_t,
    pub memory: Memory,
    /// Building takes seconds, so they outlive the devices.
    kernels: Mutex<HashMap<ze_device_handle_t, Arc<Kernels>>>,
    /// For each device that has been opened, why it cannot map host memory, if it cannot.
    mapping_faults: Mutex<HashMap<ze_device_handle_t, Option<Error>>>,
    is_private: AtomicBool,
}

/// The context of each driver, for the life of the process.
static KEPT: Mutex<Vec<Arc<Context>>> = Mutex::new(Vec::new());

impl Context {
    /// The one that was [kept](Self::keep), or the driver's default context, or else a new one.
    pub fn of_process(driver: &'static Driver) -> Result<Arc<Self>> {
        let mut kept = lock(&KEPT);
        if let Some(context) = kept.iter().find(|context| context.driver.handle == driver.handle) {
            return Ok(context.clone());
        }
        let default = driver.since(ZE_API_VERSION_1_14, driver.api.zeDriverGetDefaultContext);
        // A loader that wraps handles forgets to wrap this one, and would then misread it.
        let default = default.filter(|_| !wraps_handles(driver.api, driver.handle));
        // SAFETY: the driver's handle is valid.
        let context = match default.map(|default| unsafe { default(driver.handle) }) {
            Some(handle) if !handle.0.is_null() => Self::adopt(driver, handle),
            _ => Self::create(driver)?,
        };
        kept.push(context.clone());
        Ok(context)
    }

    fn create(driver: &'static Driver) -> Result<Arc<Self>> {
        // SAFETY: the driver's handle is valid.
        let handle = output(|out| unsafe {
            call!(driver.api, zeContextCreate(driver.handle, &Default::default(), out))
        })?;
        let context = Self::adopt(driver, handle);
        context.is_private.store(true, Relaxed);
        Ok(context)
    }

    /// Makes it [the process's](Self::of_process).
    pub fn keep(self: Arc<Self>) -> Result<()> {
        let mut kept = lock(&KEPT);
        match kept.iter().find(|context| context.driver.handle == self.driver.handle) {
            None => kept.push(self),
            Some(context) if context.handle == self.handle => {}
            Some(_) => {
                let message = "cannot adopt the Level Zero context: another is in use already";
                return Err(Error::Unsupported(message.into()));
            }
        }
        Ok(())
    }

    /// Whether the application was never given the handle, and so has no list in it.
    pub fn is_private(&self) -> bool {
        self.is_private.load(Relaxed)
    }

    /// The handle, for the application.
    pub fn expose(&self) -> ze_context_handle_t {
        self.is_private.store(false, Relaxed);
        self.handle
    }

    pub fn adopt(driver: &'static Driver, handle: ze_context_handle_t) -> Arc<Self> {
        static LIVE: Mutex<Vec<Weak<Context>>> = Mutex::new(Vec::new());
        let mut live = lock(&LIVE);
        live.retain(|context| context.strong_count() > 0);
        let known = live.iter().filter_map(Weak::upgrade).find(|context| context.handle == handle);
        known.unwrap_or_else(|| {
            let context = Arc::new(Self {
                driver,
                handle,
                memory: Memory::new(driver, handle),
                kernels: Mutex::default(),
                mapping_faults: Mutex::default(),
                is_private: AtomicBool::new(false),
            });
            live.push(Arc::downgrade(&context));
            context
        })
    }

    /// What `prove` found unsupported. It runs only until it has answered once for `gpu`, and so before
    /// any of the backend's waits can hold it up.
    pub fn mapping_fault(
        &self,
        gpu: &Gpu,
        prove: impl FnOnce() -> Result<()>,
    ) -> Result<Option<Error>> {
        let mut known = lock(&self.mapping_faults);
        if let Some(fault) = known.get(&gpu.handle) {
            return Ok(fault.clone());
        }
        let fault = match prove() {
            Err(fault @ Error::Unsupported(_)) => Some(fault),
            other => other.map(|()| None)?,
        };
        known.insert(gpu.handle, fault.clone());
        Ok(fault)
    }

    pub fn kernels(&self, gpu: &'static Gpu) -> Result<Arc<Kernels>> {
        let mut built = lock(&self.kernels);
        if let Some(kernels) = built.get(&gpu.handle) {
            return Ok(kernels.clone());
        }
        let kernels = Arc::new(Kernels::build(self.driver.api, self.handle, gpu)?);
        built.insert(gpu.handle, kernels.clone());
        Ok(kernels)
    }
}
