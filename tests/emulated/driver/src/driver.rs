//! Starting the driver, and the settings that both vendors have.

use std::sync::OnceLock;

use emulated_machine::{Machine, Settings, settings, violation};

use crate::call_name;
use crate::error::{Error, Result};
use crate::vendor::Vendor;

struct Driver {
    vendor: &'static Vendor,
    machine: &'static Machine,
    registers_in_place: bool,
    launches_block: bool,
    /// The device that each ordinal stands for.
    visible: Vec<usize>,
    dropped_fence: Option<usize>,
}

static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();

/// Starts the driver, the first time. `calls` are the names that may be told to fail.
pub fn start(vendor: &'static Vendor, calls: &[&str]) -> Result<&'static Machine> {
    call_name::name_vendor(vendor.name);
    let refuse = |cause| Error::INVALID_VALUE.because(cause);
    let driver = DRIVER.get_or_init(|| create(vendor, calls).map_err(refuse));
    driver.as_ref().map(|driver| driver.machine).map_err(|error| *error)
}

fn create(vendor: &'static Vendor, calls: &[&str]) -> std::result::Result<Driver, String> {
    let registers_in_place = settings::flag("EMULATED_REGISTER_IN_PLACE", false)?;
    let launches_block = settings::flag(vendor.blocking_launches, false)?;
    let nth = settings::variable("EMULATED_DROP_FENCE").map(|text| text.parse());
    let dropped_fence = nth.transpose().map_err(|_| "EMULATED_DROP_FENCE: expected a number")?;
    let (own, default) = vendor.queues;
    let settings = Settings::from_variables(|name| match (settings::variable(name), name) {
        (None, "EMULATED_QUEUES") => settings::variable(own).or(Some(default.into())),
        (value, _) => value,
    });
    (vendor.configure)()?;
    let machine = Machine::start(vendor.name, settings?)?;
    machine.faults.check_names(vendor.prefix, calls)?;
    let visible = visible_devices(vendor.visible_devices, machine.settings.devices);
    Ok(Driver { vendor, machine, visible, registers_in_place, launches_block, dropped_fence })
}

/// The list ends at its first entry that names no further device. An empty one hides them all.
fn visible_devices(variable: &str, devices: usize) -> Vec<usize> {
    let Ok(list) = std::env::var(variable) else { return (0..devices).collect() };
    let mut visible = Vec::new();
    for entry in list.split(',') {
        match entry.trim().parse() {
            Ok(device) if device < devices && !visible.contains(&device) => visible.push(device),
            _ => break,
        }
    }
    visible
}

fn driver() -> &'static Driver {
    DRIVER
        .get()
        .and_then(|it| it.as_ref().ok())
        .unwrap_or_else(|| violation("the driver did not start"))
}

pub fn machine() -> &'static Machine {
    driver().machine
}

/// The devices that this process sees, by ordinal.
pub fn visible() -> &'static [usize] {
    &driver().visible
}

pub fn vendor() -> &'static Vendor {
    driver().vendor
}

/// Whether a launch returns only when its kernel has ended.
pub fn launches_block() -> bool {
    driver().launches_block
}

/// Whether devices reach registered memory at the host's address.
pub fn registers_in_place() -> bool {
    driver().registers_in_place
}

/// Which of each module's fences is left out, from 0.
pub fn dropped_fence() -> Option<usize> {
    driver().dropped_fence
}
