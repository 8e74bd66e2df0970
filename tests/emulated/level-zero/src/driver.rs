//! The driver's start, its extensions and its contexts.

use std::sync::OnceLock;

use emulated_machine::{Handles, Machine, Settings, settings};
use level_zero_sys::*;

use crate::allocation::{Allocations, Origin};
use crate::call::{Failure, Out, Outcome, c_name, enumerate, given, object, plain, require, rule};
use crate::device::{Device, INDICES};
use crate::profile::Profile;
use crate::reuse::Reuse;

static DRIVER: OnceLock<Result<Driver, String>> = OnceLock::new();
static DRIVERS: Handles<()> = Handles::new();
static CONTEXTS: Handles<()> = Handles::new();

/// The one driver.
pub struct Driver {
    /// The vendor-neutral half.
    pub machine: &'static Machine,
    /// Its devices.
    pub devices: Vec<Device>,
    /// Its memory.
    pub allocations: Allocations,
    /// Which driver it is, and on which GPU.
    pub profile: Profile,
    /// Freed host memory, where the profile keeps it.
    pub reuse: Reuse,
    /// `EMULATED_BROKEN_MAPPING`.
    pub broken_mapping: u64,
    /// `EMULATED_F64`.
    pub has_f64: bool,
    /// `EMULATED_SUBNORMALS`.
    pub has_subnormals: bool,
    /// `EMULATED_HOST_MAPPING`.
    pub maps_host: bool,
    /// `EMULATED_HOST_POOL`.
    pub pools_host_memory: bool,
    version: ze_api_version_t,
    handle: usize,
}

/// The driver, which starts on the first call, or why the environment does not allow it.
/// `calls` are the names that may be told to fail.
pub fn start(calls: &[&str]) -> Result<&'static Driver, &'static String> {
    DRIVER.get_or_init(|| Driver::new(calls)).as_ref()
}

/// The driver, if it has started.
fn started() -> Option<&'static Driver> {
    DRIVER.get()?.as_ref().ok()
}

impl Driver {
    fn new(calls: &[&str]) -> Result<Self, String> {
        // Data Center Max and Arc show one compute engine.
        let default = |name: &str| (name == "EMULATED_QUEUES").then(|| "1".into());
        let mut settings =
            Settings::from_variables(|name| settings::variable(name).or(default(name)))?;
        // One more for the copy engine.
        settings.queues += 1;
        let machine = Machine::start("xpu", settings)?;
        machine.faults.check_names("ze", calls)?;
        let profile = Profile::from_environment()?;
        let device = |index| Device::new(machine, index, profile.watchdog);
        Ok(Self {
            machine,
            devices: (0..machine.settings.devices).map(device).collect(),
            allocations: Allocations::new(machine),
            reuse: Reuse::default(),
            broken_mapping: settings::count("EMULATED_BROKEN_MAPPING")?.unwrap_or(0),
            has_f64: settings::flag("EMULATED_F64", profile.has_f64())?,
            has_subnormals: settings::flag("EMULATED_SUBNORMALS", true)?,
            maps_host: settings::flag("EMULATED_HOST_MAPPING", true)?,
            pools_host_memory: settings::flag("EMULATED_HOST_POOL", false)?,
            version: machine.settings.driver_version.unwrap_or(profile.api_version()),
            profile,
            handle: DRIVERS.insert(()),
        })
    }

    /// Whether it offers `ZE_extension_external_memmap_sysmem`.
    pub fn has_mapping_extension(&self) -> bool {
        self.maps_host && self.profile.has_mapping_extension()
    }

    /// The device that a handle stands for.
    pub fn device(&self, handle: ze_device_handle_t) -> Outcome<&Device> {
        Ok(&self.devices[*object(&INDICES, handle.0)?])
    }

    /// The size of the largest allocation that does not ask for relaxed limits.
    pub fn allocation_limit(&self) -> usize {
        self.machine.settings.memory / 2
    }

    /// Ends the allocation that starts at `address`.
    pub fn release(&self, context: usize, address: usize, origin: Origin) -> Outcome {
        let allocation = self.allocations.find(address);
        let allocation = allocation.filter(|found| found.start() == address);
        let allocation = allocation.ok_or(Failure::Code(ZE_RESULT_ERROR_INVALID_ARGUMENT))?;
        require(allocation.origin == origin, ZE_RESULT_ERROR_INVALID_ARGUMENT)?;
        rule(allocation.is_in(context), "the memory belongs to another context")?;
        allocation.usage.require_none("a pending command uses the memory")?;
        if allocation.device.is_none() {
            self.devices.iter().for_each(|device| device.cache.flush());
            if origin == Origin::Allocated && self.profile.reuses_host_memory() {
                self.reuse.keep(&allocation.region);
            }
        }
        self.allocations.remove(&allocation);
        rule(self.machine.memory.release(&allocation.region), "another thread frees it too")
    }
}

/// Checks the driver's handle.
pub fn check(driver: ze_driver_handle_t) -> Outcome {
    object(&DRIVERS, driver.0).map(drop)
}

/// Checks a context's handle, and gives the word by which its objects know it.
pub fn context(context: ze_context_handle_t) -> Outcome<usize> {
    object(&CONTEXTS, context.0).map(|_| context.0 as usize)
}

pub unsafe extern "C" fn zeDriverGet(
    count: Option<&mut u32>,
    drivers: *mut ze_driver_handle_t,
) -> ze_result_t {
    call("zeDriverGet", |driver| {
        let fill = |_, handle: &mut ze_driver_handle_t| {
            handle.0 = driver.handle as _;
            Ok(())
        };
        // SAFETY: the caller gives room for `count`.
        unsafe { enumerate(count, drivers, 1, fill) }
    })
}

pub extern "C" fn zeDriverGetApiVersion(
    handle: ze_driver_handle_t,
    version: Out<ze_api_version_t>,
) -> ze_result_t {
    call("zeDriverGetApiVersion", |driver| {
        check(handle)?;
        given(version)?.write(driver.version);
        Ok(())
    })
}

pub unsafe extern "C" fn zeDriverGetExtensionProperties(
    handle: ze_driver_handle_t,
    count: Option<&mut u32>,
    extensions: *mut ze_driver_extension_properties_t,
) -> ze_result_t {
    call("zeDriverGetExtensionProperties", |driver| {
        check(handle)?;
        let mut names = vec![ZE_RELAXED_ALLOCATION_LIMITS_EXP_NAME];
        names.extend(driver.has_mapping_extension().then_some(ZE_EXTERNAL_MEMORY_MAPPING_EXT_NAME));
        let fill = |index: usize, extension: &mut ze_driver_extension_properties_t| {
            (extension.name, extension.version) = (c_name(names[index].to_bytes()), 0x1_0000);
            Ok(())
        };
        // SAFETY: the caller gives room for `count`.
        unsafe { enumerate(count, extensions, names.len(), fill) }
    })
}

pub extern "C" fn zeContextCreate(
    handle: ze_driver_handle_t,
    desc: Option<&ze_context_desc_t>,
    context: Out<usize>,
) -> ze_result_t {
    call("zeContextCreate", |_| {
        check(handle)?;
        let desc = given(desc)?;
        plain(desc.stype, desc.pNext, ZE_STRUCTURE_TYPE_CONTEXT_DESC)?;
        given(context)?.write(CONTEXTS.insert(()));
        Ok(())
    })
}

/// Null if the driver is older than that call, or the call fails.
pub extern "C" fn zeDriverGetDefaultContext(handle: ze_driver_handle_t) -> usize {
    static DEFAULT: OnceLock<usize> = OnceLock::new();
    let outcome = call("zeDriverGetDefaultContext", |driver| {
        check(handle)?;
        require(driver.version >= ZE_API_VERSION_1_14, ZE_RESULT_ERROR_UNSUPPORTED_FEATURE)
    });
    if outcome == ZE_RESULT_SUCCESS { *DEFAULT.get_or_init(|| CONTEXTS.insert(())) } else { 0 }
}

pub extern "C" fn zeContextDestroy(context: ze_context_handle_t) -> ze_result_t {
    call("zeContextDestroy", |_| Ok(CONTEXTS.remove(context.0 as usize).map(drop)?))
}

/// Runs the body of the call `name`.
pub fn call(name: &str, body: impl FnOnce(&'static Driver) -> Outcome) -> ze_result_t {
    let Some(driver) = started() else { return ZE_RESULT_ERROR_UNINITIALIZED };
    driver.machine.ledger.count_driver_call();
    driver.machine.faults.injected(name).unwrap_or_else(|| match body(driver) {
        Ok(()) => ZE_RESULT_SUCCESS,
        Err(Failure::Code(code)) => code,
        Err(Failure::Violation(what)) => emulated_machine::violation(format!("{name}: {what}")),
    })
}
