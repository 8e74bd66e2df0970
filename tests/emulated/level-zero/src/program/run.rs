//! Runs a kernel's work items one after another, and checks each of their accesses.

use std::arch::asm;

/// Runs the work item that `launch` is at, with one argument from each slot.
pub type Entry = unsafe extern "C" fn(launch: *mut Launch<'_>, slots: *const u64);

/// An allocation that a kernel has touched.
pub struct Window {
    /// The device's address for its start.
    pub start: u64,
    /// Its size.
    pub bytes: u64,
    /// The host's address for its start.
    pub host: u64,
    /// How many bytes the kernel has read or written in it.
    pub traffic: u64,
}

/// What decides which memory a kernel reaches.
///
/// # Safety
///
/// The memory that it gives stays mapped until the launch ends.
pub unsafe trait Reach {
    /// The allocation that holds `address`. It stays valid until the kernel ends.
    fn window(&mut self, address: u64) -> Result<Window, String>;
    /// Ends the process, because the kernel did what `what` says.
    fn fault(&self, what: &str) -> !;
}

/// A running kernel. It starts as `%launch` in runtime.ll does.
#[repr(C)]
pub struct Launch<'a> {
    id: [u64; 3],
    size: [u64; 3],
    check: extern "C" fn(&mut Launch<'_>, u64, u64, u64, u32) -> u64,
    windows: Vec<Window>,
    reach: &'a mut dyn Reach,
}

impl Window {
    #[inline(always)]
    fn access(&mut self, address: u64, bytes: u64) -> Option<u64> {
        let offset = address.wrapping_sub(self.start);
        if offset >= self.bytes || bytes > self.bytes - offset {
            return None;
        }
        self.traffic += bytes;
        Some(self.host + offset)
    }
}

extern "C" fn check(
    launch: &mut Launch<'_>,
    address: u64,
    bytes: u64,
    alignment: u64,
    writes: u32,
) -> u64 {
    if address & (alignment - 1) == 0 {
        for window in &mut launch.windows {
            if let Some(host) = window.access(address, bytes) {
                return host;
            }
        }
    }
    first_access(launch, address, bytes, alignment, writes != 0)
}

#[cold]
#[inline(never)]
fn first_access(
    launch: &mut Launch,
    address: u64,
    bytes: u64,
    alignment: u64,
    writes: bool,
) -> u64 {
    let cause = match launch.reach.window(address) {
        Ok(_) if !address.is_multiple_of(alignment) => format!("it is not aligned to {alignment}"),
        Ok(mut window) => match window.access(address, bytes) {
            Some(host) => {
                launch.windows.push(window);
                return host;
            }
            None => format!("it overruns the {} bytes at {:#x}", window.bytes, window.start),
        },
        Err(cause) => cause,
    };
    let (item, verb) = (launch.id, if writes { "writes" } else { "reads" });
    launch
        .reach
        .fault(&format!("work item {item:?} {verb} {bytes} bytes at {address:#x}, but {cause}"))
}

/// Runs a grid of `size` work items, and returns the windows in the order that `reach` gave them.
///
/// # Safety
///
/// `slots` holds all the arguments of `entry`.
pub unsafe fn grid(
    entry: Entry,
    slots: &[u64],
    size: [u64; 3],
    subnormals: bool,
    reach: &mut dyn Reach,
) -> Vec<Window> {
    let mut launch = Launch { id: [0; 3], size, check, windows: Vec::new(), reach };
    let mode = swap_float_mode(if subnormals { IEEE } else { FLUSHING });
    for z in 0..size[2] {
        for y in 0..size[1] {
            for x in 0..size[0] {
                launch.id = [x, y, z];
                // SAFETY: the caller vouches for the slots, and `check` for every other access.
                unsafe { entry(&mut launch, slots.as_ptr()) };
            }
        }
    }
    swap_float_mode(mode);
    launch.windows
}

const IEEE: u64 = if cfg!(target_arch = "x86_64") { 0x1f80 } else { 0 };
const FLUSHING: u64 = IEEE | if cfg!(target_arch = "x86_64") { 0x8040 } else { 1 << 24 };

/// A device's arithmetic does not depend on the mode of the thread that happens to run it.
fn swap_float_mode(mode: u64) -> u64 {
    let mut old = 0_u64;
    // SAFETY: no Rust code does float arithmetic before the old mode is back.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &raw mut old, in(reg) &raw const mode);
        #[cfg(target_arch = "aarch64")]
        asm!("mrs {0}, fpcr", "msr fpcr, {1}", inout(reg) old, in(reg) mode);
    }
    old
}
