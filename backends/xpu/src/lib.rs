//! anyccl's backend for Intel GPUs, through Level Zero.
//!
//! # Design
//!
//! - **A stream is an immediate command list**, kept in order by barriers.
//! - **The device waits on counters and writes them**, where the driver can. Otherwise a relay thread
//!   turns counters into events and events into counters.
//! - **Under a watchdog, no wait reaches the device.** The commands behind it stay on the host.
//! - **Memory belongs to a context.** All devices of a driver share one, which may be the
//!   application's: see [`XpuBackend::in_context`].
//! - **Nothing is destroyed while a stream may be held**, since that may wait for it. Lists, events
//!   and tables are reused, and go when the last device closes.

#[macro_use]
mod call;

mod context;
mod device;
mod driver;
mod event;
mod gpu;
mod intel;
mod kernels;
mod memory;
mod pool;
mod proof;
mod stream;
mod sycl;
mod table;
mod watchdog;

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::Arc;

use anyccl_hal::{Backend, Device, DeviceInfo, Error, Result};
use level_zero_sys::{ze_context_handle_t, ze_device_handle_t};

use crate::context::Context;
use crate::device::XpuDevice;
use crate::driver::Driver;
use crate::gpu::{Gpu, NAME};
#[doc(hidden)]
pub use crate::sycl::SyclQueue;

thread_local! {
    /// The UUID of the device that the application has chosen. SYCL numbers devices in its own way.
    static CURRENT: Cell<Option<[u8; 16]>> = const { Cell::new(None) };
}

/// The `xpu` backend. It loads nothing until it is asked for devices.
#[derive(Clone, Default)]
pub struct XpuBackend {
    adopted: Option<Arc<Context>>,
}

/// The Level Zero handles behind a device, for an application that makes calls of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NativeHandles {
    /// A `ze_driver_handle_t`.
    pub driver: *mut c_void,
    /// A `ze_device_handle_t`.
    pub device: *mut c_void,
    /// A `ze_context_handle_t`.
    pub context: *mut c_void,
}

impl XpuBackend {
    /// A backend that works in each driver's default context, or else in one that it creates for
    /// the process.
    pub const fn new() -> Self {
        Self { adopted: None }
    }

    /// A backend that works in the application's context, and so can use its memory and command
    /// lists. It has only the devices of `driver`, a `ze_driver_handle_t`.
    ///
    /// # Safety
    ///
    /// `context` is a `ze_context_handle_t` of that driver, and covers all its devices. It outlives
    /// the backend, the devices that it opens and their work.
    pub unsafe fn in_context(driver: *mut c_void, context: *mut c_void) -> Result<Self> {
        Ok(Self { adopted: Some(adopt(driver, context)?) })
    }

    /// Has every backend from [`new`](Self::new) work in the application's context, on the devices
    /// of `driver`. It is an error if one of them has used another context there already.
    ///
    /// # Safety
    ///
    /// As for [`in_context`](Self::in_context), for all those backends.
    pub unsafe fn adopt_for_process(driver: *mut c_void, context: *mut c_void) -> Result<()> {
        adopt(driver, context)?.keep()
    }

    /// As [`adopt_for_process`](Self::adopt_for_process), and makes `device` the calling thread's
    /// current one. It is a `ze_device_handle_t`, of a GPU or one of its tiles.
    ///
    /// # Safety
    ///
    /// As for [`adopt_for_process`](Self::adopt_for_process). `device` is null or live.
    pub unsafe fn set_current_device(
        driver: *mut c_void,
        context: *mut c_void,
        device: *mut c_void,
    ) -> Result<()> {
        CURRENT.set(Some(adopt_with_device(driver, context, device)?.1.uuid));
        Ok(())
    }

    /// As [`adopt_for_process`](Self::adopt_for_process), with the context of a SYCL queue.
    ///
    /// # Safety
    ///
    /// `queue` is null, or points to a `sycl::queue` of the runtime that the process has loaded.
    #[doc(hidden)]
    pub unsafe fn adopt_sycl_queue(queue: *const c_void) -> Result<SyclQueue> {
        // SAFETY: the caller vouches for it.
        let queue = unsafe { sycl::Queue::new(queue) }?;
        let sycl::Handles { driver, context, device } = queue.handles();
        let (context, gpu) = adopt_with_device(driver, context, device)?;
        let index = Self::new().index_of(gpu.uuid).expect("every driver's GPUs are listed");
        SyclQueue::adopted(queue, context, index, gpu.has_watchdog)
    }

    /// The handles that the device at `index` works with.
    pub fn native_handles(&self, index: usize) -> Result<NativeHandles> {
        let (context, gpu) = self.find(index)?;
        Ok(NativeHandles {
            driver: context.driver.handle.0,
            device: gpu.handle.0,
            context: context.expose().0,
        })
    }

    fn gpus(&self) -> Result<Vec<(&'static Driver, &'static Gpu)>> {
        let drivers = match &self.adopted {
            Some(context) => std::slice::from_ref(context.driver),
            None => Driver::all()?,
        };
        let gpus_of = |driver: &'static Driver| driver.gpus.iter().map(move |gpu| (driver, gpu));
        Ok(drivers.iter().flat_map(gpus_of).collect())
    }

    fn index_of(&self, uuid: [u8; 16]) -> Option<usize> {
        self.gpus().ok()?.iter().position(|(_, gpu)| gpu.uuid == uuid)
    }

    fn find(&self, index: usize) -> Result<(Arc<Context>, &'static Gpu)> {
        let gpus = self.gpus()?;
        let &(driver, gpu) = gpus.get(index).ok_or_else(|| {
            Error::NotFound(format!("{NAME} has no device {index}: it has {}", gpus.len()))
        })?;
        Ok((self.adopted.clone().map_or_else(|| Context::of_process(driver), Ok)?, gpu))
    }
}

fn adopt(driver: *mut c_void, context: *mut c_void) -> Result<Arc<Context>> {
    if context.is_null() {
        return Err(Error::NotFound("the Level Zero context is null".into()));
    }
    let Some(driver) = Driver::all()?.iter().find(|known| known.handle.0 == driver) else {
        return Err(Error::NotFound(format!("{driver:p} is not a Level Zero GPU driver")));
    };
    Ok(Context::adopt(driver, ze_context_handle_t(context)))
}

/// Adopts the context for the process, unless `device` is none of its driver's.
fn adopt_with_device(
    driver: *mut c_void,
    context: *mut c_void,
    device: *mut c_void,
) -> Result<(Arc<Context>, &'static Gpu)> {
    let context = adopt(driver, context)?;
    let gpu = context.driver.gpus.iter().find(|gpu| gpu.includes(ze_device_handle_t(device)));
    let gpu = gpu.ok_or_else(|| {
        Error::NotFound(format!("{device:p} is not a GPU of that Level Zero driver"))
    })?;
    context.clone().keep().map(|()| (context, gpu))
}

impl Backend for XpuBackend {
    fn name(&self) -> &str {
        NAME
    }

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        Ok(self.gpus()?.iter().enumerate().map(|(index, (_, gpu))| gpu.info(index)).collect())
    }

    fn current_device(&self) -> Option<usize> {
        self.index_of(CURRENT.get()?)
    }

    fn open(&self, index: usize) -> Result<Arc<dyn Device>> {
        let (context, gpu) = self.find(index)?;
        Ok(Arc::new(XpuDevice::open(context, gpu, index)?))
    }
}
