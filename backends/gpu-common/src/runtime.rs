//! A started driver, as a backend.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use anyccl_hal::{Device, DeviceInfo, Error, Result};
use anyccl_os::lock;

use crate::catalog::Catalog;
use crate::context::Context;
use crate::device::GpuDevice;
use crate::driver::{Driver, Gpu};
use crate::frees::Frees;
use crate::resources::Resources;

/// Empty until the context's kernels have loaded.
type Entry<D> = Arc<Mutex<Option<&'static Resources<D>>>>;

/// A started driver, which answers for an [`anyccl_hal::Backend`]. A process has one for each.
pub struct Runtime<D: Driver> {
    catalog: Catalog<D>,
    by_context: Mutex<BTreeMap<u64, Entry<D>>>,
}

impl<D: Driver> Runtime<D> {
    /// `gpus` are the driver's devices, in the order of their indices.
    pub fn new(driver: &'static D, gpus: Vec<Gpu>) -> Self {
        let catalog = Catalog { driver, gpus, frees: Frees::default() };
        Self { catalog, by_context: Mutex::default() }
    }

    /// As [`anyccl_hal::Backend::devices`].
    pub fn devices(&self) -> Vec<DeviceInfo> {
        self.catalog.gpus.iter().map(|gpu| gpu.info.clone()).collect()
    }

    /// As [`anyccl_hal::Backend::current_device`].
    pub fn current_device(&self) -> Option<usize> {
        let current = self.catalog.driver.chosen_device()?;
        self.catalog.gpus.iter().position(|gpu| gpu.handle == current)
    }

    /// As [`anyccl_hal::Backend::open`].
    pub fn open(&'static self, index: usize) -> Result<Arc<dyn Device>> {
        let missing = || Error::NotFound(format!("backend {} has no device {index}", D::NAME));
        let gpu = self.catalog.gpus.get(index).ok_or_else(missing)?;
        gpu.support.clone()?;
        let resources = self.resources_of(Context::of(&self.catalog, gpu)?)?;
        Ok(Arc::new(GpuDevice::open(resources)?))
    }

    fn resources_of(&self, context: Context<D>) -> Result<&'static Resources<D>> {
        // Loading waits for this context's streams, and must not hold up another's opening.
        let entry = lock(&self.by_context).entry(context.id).or_default().clone();
        let mut entry = lock(&entry);
        Ok(match *entry {
            Some(resources) => resources,
            None => *entry.insert(Resources::load(context)?),
        })
    }
}

/// Declares a unit struct that is a [`Driver`]'s backend. `$start` gives its [`Runtime`], and runs once.
/// Further methods of the backend may follow.
#[macro_export]
macro_rules! backend {
    ($(#[$doc:meta])* $backend:ident, $driver:ty, $start:path $(, $method:item)*) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default)]
        pub struct $backend;

        const _: () = {
            use ::std::sync::{Arc, LazyLock};

            use ::anyccl_hal::{Backend, Device, DeviceInfo, Error, Result};
            use $crate::{Driver, Runtime};

            static RUNTIME: LazyLock<Result<Runtime<$driver>>> = LazyLock::new($start);

            impl Backend for $backend {
                fn name(&self) -> &str {
                    <$driver>::NAME
                }

                fn devices(&self) -> Result<Vec<DeviceInfo>> {
                    RUNTIME.as_ref().map(Runtime::devices).map_err(Error::clone)
                }

                fn current_device(&self) -> Option<usize> {
                    RUNTIME.as_ref().ok()?.current_device()
                }

                fn open(&self, index: usize) -> Result<Arc<dyn Device>> {
                    RUNTIME.as_ref().map_err(Error::clone)?.open(index)
                }

                fn hardware_queues_variable(&self) -> Option<&str> {
                    Some(<$driver>::QUEUES_VARIABLE)
                }

                $($method)*
            }
        };
    };
}
