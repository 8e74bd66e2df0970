//! What a library says of itself.

use emulated_machine::Region;
use emulated_simt::Kernel;

pub struct Vendor {
    /// The backend's name.
    pub name: &'static str,
    /// How the names of its calls begin.
    pub prefix: &'static str,
    /// How the names of the calls begin that are "potentially unsafe" during a capture. No
    /// stream-ordered call is.
    pub unsafe_calls: &'static [&'static str],
    /// The variable that asks for hardware queues, and their number without it.
    pub queues: (&'static str, &'static str),
    /// The variable that lists the visible devices.
    pub visible_devices: &'static str,
    /// The variable that makes launches block.
    pub blocking_launches: &'static str,
    /// Reads the settings that are the vendor's own.
    pub configure: fn() -> Result<(), String>,
    /// How many blocks of kernels that wait a device holds at once.
    pub resident_blocks: fn() -> u32,
    /// Whether a kernel's exception aborts the process, and does not just fail its context.
    pub exceptions_abort: bool,
    /// Why a device's kernel that waits would not see what others write to a region meanwhile.
    pub incoherence: fn(&Region, usize) -> Option<&'static str>,
    /// Whether a launch of so many threads leaves room for the resident blocks beside it.
    pub is_small: fn(u32) -> bool,
}

/// Finds a loaded module's kernels by name.
pub type Code = Box<dyn Fn(&str) -> Option<Kernel> + Send + Sync>;
