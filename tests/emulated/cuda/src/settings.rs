//! How the driver starts, and the settings that are CUDA's own.

use std::ffi::c_int;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use emulated_driver::device::MULTIPROCESSORS;
use emulated_driver::driver::{machine, visible};
use emulated_driver::error::{Error, Result, check_flags, require};
use emulated_driver::out::Out;
use emulated_driver::vendor::Vendor;
use emulated_machine::settings::flag;

/// The oldest that runs the shipped PTX.
const DEFAULT_VERSION: u32 = 12000;
const CALLS_BEFORE_INIT: [&str; 2] = ["cuInit", "cuDriverGetVersion"];

/// NVIDIA gives no list, so these are all that allocate, free, share memory or ask after work.
const UNSAFE_CALLS: &[&str] = &[
    "cuMemAlloc_",
    "cuMemAllocHost",
    "cuMemAllocManaged",
    "cuMemAddress",
    "cuMemCreate",
    "cuMemRetain",
    "cuMemRelease",
    "cuMemExport",
    "cuMemImport",
    "cuMemMap",
    "cuMemUnmap",
    "cuMemSetAccess",
    "cuCtxEnablePeerAccess",
    "cuMemFree",
    "cuMemHostAlloc",
    "cuMemHostRegister",
    "cuMemHostUnregister",
    "cuIpc",
    "cuStreamQuery",
    "cuStreamSynchronize",
    "cuEventQuery",
    "cuEventSynchronize",
];

pub static CUDA: Vendor = Vendor {
    name: "cuda",
    prefix: "cu",
    unsafe_calls: UNSAFE_CALLS,
    queues: ("CUDA_DEVICE_MAX_CONNECTIONS", "8"),
    visible_devices: "CUDA_VISIBLE_DEVICES",
    blocking_launches: "CUDA_LAUNCH_BLOCKING",
    configure,
    resident_blocks: usable_multiprocessors,
    exceptions_abort: false,
    incoherence: |_, _| None,
    is_small: |_| false,
};

struct Settings {
    has_nvlink: bool,
    has_green_contexts: bool,
    are_old: bool,
}

static SETTINGS: OnceLock<Settings> = OnceLock::new();
static INITIALISED: AtomicBool = AtomicBool::new(false);

fn configure() -> std::result::Result<(), String> {
    let settings = Settings {
        has_nvlink: flag("EMULATED_NVLINK", true)?,
        has_green_contexts: flag("EMULATED_GREEN_CONTEXTS", false)?,
        are_old: flag("EMULATED_OLD_DEVICES", false)?,
    };
    SETTINGS.get_or_init(|| settings);
    Ok(())
}

/// Whether NVLink joins the devices, and not just PCIe.
pub fn has_nvlink() -> bool {
    SETTINGS.wait().has_nvlink
}

/// Each holds one block of a kernel that waits, as with 256 threads and over 128 registers.
pub fn usable_multiprocessors() -> u32 {
    if SETTINGS.wait().has_green_contexts { MULTIPROCESSORS / 2 } else { MULTIPROCESSORS }
}

/// The devices' compute capability: 90 for `sm_90`.
pub fn capability() -> u32 {
    if SETTINGS.wait().are_old { 61 } else { 90 }
}

pub fn version() -> u32 {
    machine().settings.driver_version.unwrap_or(DEFAULT_VERSION)
}

pub fn get_version(out: Out<c_int>) -> Result {
    out.set(version() as c_int)
}

pub fn init(flags: u32) -> Result {
    check_flags(flags, 0)?;
    require(!visible().is_empty(), Error::NO_DEVICE)?;
    INITIALISED.store(true, Ordering::Release);
    Ok(())
}

/// Refuses a call that is too early.
pub fn check_initialised(call: &str) -> Result {
    let is_allowed = INITIALISED.load(Ordering::Acquire) || CALLS_BEFORE_INIT.contains(&call);
    require(is_allowed, Error::NOT_INITIALIZED)
}
