//! The settings that are HIP's own.

use std::sync::OnceLock;

use emulated_driver::driver::machine;
use emulated_machine::settings::{flag, variable};

/// HIP 7.0.
const DEFAULT_VERSION: u32 = 70_000_000;

pub struct Settings {
    pub chip: String,
    pub has_xgmi: bool,
    pub has_ipc: bool,
}

static SETTINGS: OnceLock<Settings> = OnceLock::new();

pub fn configure() -> Result<(), String> {
    let settings = Settings {
        chip: variable("EMULATED_AMD_CHIP").unwrap_or(emulated_amdgpu::CHIP.into()),
        has_xgmi: flag("EMULATED_XGMI", true)?,
        has_ipc: flag("EMULATED_IPC", true)?,
    };
    SETTINGS.get_or_init(|| settings);
    Ok(())
}

pub fn settings() -> &'static Settings {
    SETTINGS.wait()
}

pub fn version() -> u32 {
    machine().settings.driver_version.unwrap_or(DEFAULT_VERSION)
}
