//! Finding the drivers, once in a process.

use std::error::Error as _;
use std::sync::OnceLock;

use anyccl_hal::{Error, Result};
use anyccl_os::Origin;
use level_zero_sys::*;

use crate::call::{Outcome, check, list, output, text};
use crate::gpu::Gpu;
use crate::intel::{MemoryCommands, PageImport};

/// Intel's drivers went on reporting 1.3 for years after they had all of 1.4 that is used here.
const OLDEST_VERSION: ze_api_version_t = ZE_API_VERSION_1_3;

/// A driver that is recent enough, and has a GPU.
pub struct Driver {
    pub api: &'static Api,
    pub handle: ze_driver_handle_t,
    pub version: ze_api_version_t,
    pub gpus: Vec<Gpu>,
    /// Whether an allocation may exceed the device's usual limit.
    pub relaxes_limits: bool,
    pub page_import: Option<PageImport>,
    pub memory_commands: Option<MemoryCommands>,
}

impl Driver {
    /// At least one, or why there is none.
    pub fn all() -> Result<&'static [Self]> {
        static DRIVERS: OnceLock<(std::result::Result<Vec<Driver>, String>, Origin)> =
            OnceLock::new();
        let (drivers, origin) = DRIVERS.get_or_init(|| (discover(LOADER), Origin::here()));
        let drivers = drivers.as_deref().map_err(|reason| Error::Unavailable(reason.clone()))?;
        // A child must initialise afresh, which the loader does not pass on. It would share the
        // parent's address space on the GPU.
        if origin.is_inherited() {
            let reason = "Level Zero was initialised before this process was forked";
            return Err(Error::Unavailable(reason.into()));
        }
        Ok(drivers)
    }

    fn new(api: &'static Api, handle: ze_driver_handle_t) -> Result<Self> {
        // SAFETY: the loader gave this handle, and the outputs have the size that is stated.
        let version = output(|out| unsafe { call!(api, zeDriverGetApiVersion(handle, out)) })?;
        if version < OLDEST_VERSION {
            return Err(Error::Unavailable(format!(
                "the Level Zero driver is too old: it has version {} of the API, and {} is needed",
                dotted(version),
                dotted(OLDEST_VERSION)
            )));
        }
        let mut gpus = Vec::new();
        // SAFETY: as above.
        for device in list(|count, out| unsafe { call!(api, zeDeviceGet(handle, count, out)) })? {
            gpus.extend(Gpu::describe(api, device)?);
        }
        if gpus.is_empty() {
            return Err(Error::Unavailable("the Level Zero driver found no GPU".into()));
        }
        // SAFETY: as above.
        let extensions = list(|count, out| unsafe {
            call!(api, zeDriverGetExtensionProperties(handle, count, out))
        })?;
        let relaxes_limits = (extensions.iter()).any(|it| {
            text(&it.name).as_bytes() == ZE_RELAXED_ALLOCATION_LIMITS_EXP_NAME.to_bytes()
        });
        let (page_import, memory_commands) =
            (PageImport::of(api, handle), MemoryCommands::of(api, handle));
        Ok(Self { api, handle, version, gpus, relaxes_limits, page_import, memory_commands })
    }

    /// `function`, if the loader has it and this driver is of the `version` that added it.
    pub fn since<F>(&self, version: ze_api_version_t, function: Option<F>) -> Option<F> {
        function.filter(|_| self.version >= version)
    }
}

fn dotted(version: ze_api_version_t) -> String {
    format!("{}.{}", version >> 16, version & 0xffff)
}

const NO_DRIVER: &str = "Level Zero found no GPU with a working driver";

fn discover(loader: &str) -> std::result::Result<Vec<Driver>, String> {
    // SAFETY: that name is the loader's.
    let api = unsafe { Api::load(loader) }.map_err(|error| match error {
        LoadError::Library(error) => {
            let cause = error.source().map_or_else(|| error.to_string(), ToString::to_string);
            format!("cannot load the Level Zero loader: {cause}")
        }
        LoadError::Function(name) => format!("{loader} is too old: it has no {name}"),
    })?;
    let api: &'static Api = Box::leak(Box::new(api));
    // SAFETY: any thread may initialise, any number of times, and the outputs have the stated size.
    unsafe {
        let handles = call!(api, zeInit(ZE_INIT_FLAG_GPU_ONLY))
            .and_then(|()| list(|count, out| call!(api, zeDriverGet(count, out))));
        // The loader heeds only a process's first `zeInit`, which may have asked for NPUs alone. Its
        // successor has no such limit, but passes over older drivers.
        usable(api, handles).or_else(|reason| {
            let Some(init) = api.zeInitDrivers else { return Err(reason) };
            let handles = list(|count, out| {
                let flags = ZE_INIT_DRIVER_TYPE_FLAG_GPU;
                let mut types = ze_init_driver_type_desc_t { flags, ..Default::default() };
                check("zeInitDrivers", init(count, out, &raw mut types))
            });
            usable(api, handles).or(Err(reason))
        })
    }
}

fn usable(
    api: &'static Api,
    handles: Outcome<Vec<ze_driver_handle_t>>,
) -> std::result::Result<Vec<Driver>, String> {
    let (mut drivers, mut reasons) = (Vec::new(), Vec::new());
    for handle in handles.map_err(|failure| format!("{NO_DRIVER}: {failure}"))? {
        match Driver::new(api, handle) {
            Ok(driver) => drivers.push(driver),
            Err(reason) => reasons.push(reason.to_string()),
        }
    }
    match (drivers.is_empty(), reasons.is_empty()) {
        (false, _) => Ok(drivers),
        (true, false) => Err(reasons.join("; ")),
        (true, true) => Err(NO_DRIVER.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::discover;

    #[test]
    fn a_missing_loader_is_named() {
        let reason = discover("libze_absent.so.1").err().unwrap();
        assert!(reason.starts_with("cannot load the Level Zero loader: libze_absent"), "{reason}");
    }

    #[test]
    fn a_missing_function_is_named() {
        assert_eq!(discover("libc.so.6").err().unwrap(), "libc.so.6 is too old: it has no zeInit");
    }
}
