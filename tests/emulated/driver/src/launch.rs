//! Launching kernels, and their view of memory.

use std::cell::RefCell;
use std::ffi::c_void;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use emulated_machine::{AccessError, Region, violation};
use emulated_simt::{Fault, Kernel, Measurement, Place, Progress, Scheduler, Traffic};

use crate::capture;
use crate::context::Context;
use crate::device::{MOST_BLOCKS, MOST_THREADS, SHARED_BYTES};
use crate::driver::{launches_block, machine, vendor};
use crate::error::{Error, Result, require};
use crate::memory::{check_exporter, reach};
use crate::module::FUNCTIONS;
use crate::stream::Stream;

/// An illegal address this close after a region that the kernel uses is an overrun.
const OVERRUN_REACH: usize = 4096;

/// How long a measurement waits for the devices that have yet to launch. Some may take no part.
const PATIENCE: Duration = Duration::from_millis(250);

static SCHEDULER: LazyLock<Scheduler> = LazyLock::new(|| {
    Scheduler::new(machine().settings.seed, (vendor().resident_blocks)() as usize)
});
/// For kernels that take no room, and are not measured.
static BESIDE: LazyLock<Scheduler> =
    LazyLock::new(|| Scheduler::new(machine().settings.seed, usize::MAX));

/// The counters that the scheduler keeps.
pub fn path_counter(name: &[u8]) -> Option<u64> {
    let read: fn(Measurement) -> u32 = match name {
        b"reset_path" => {
            SCHEDULER.reset_path(machine().settings.devices, PATIENCE);
            return Some(0);
        }
        b"path_hops" => |it| it.path.hops,
        b"path_host_reads" => |it| it.path.host_reads,
        b"path_system_fences" => |it| it.path.system_fences,
        b"bytes_in_flight" => |it| it.bytes_in_flight,
        _ => return None,
    };
    let measurement = SCHEDULER.measurement();
    Some(
        read(measurement.unwrap_or_else(|| violation("nothing is measured before `reset_path`")))
            .into(),
    )
}

/// # Safety
///
/// `parameters` is null, or points to a pointer to each of the kernel's.
pub unsafe fn launch(
    function: usize,
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    stream: usize,
    parameters: *const *const u8,
    extra: *const c_void,
) -> Result {
    let (context, target) = (Context::current()?, Stream::get_even_if_captured(stream)?);
    let function = FUNCTIONS.get(function)?;
    let is_one_context = [&target.context, &function.context].map(|it| Arc::ptr_eq(it, &context));
    require(is_one_context == [true; 2], Error::INVALID_HANDLE)?;
    let threads = block.into_iter().fold(1, u32::saturating_mul);
    let fits = (1..=MOST_THREADS).contains(&threads) && grid[0] <= MOST_BLOCKS;
    require(fits && !grid.contains(&0) && shared_bytes <= SHARED_BYTES, Error::INVALID_VALUE)?;
    require(parameters.is_null() || extra.is_null(), Error::INVALID_VALUE)?;
    if grid[1..] != [1, 1] || threads != block[0] || !extra.is_null() {
        return Err(Error::NOT_SUPPORTED.because("launches have one dimension, and no `extra`"));
    }
    let kernel = function.kernel.clone();
    let mut arguments = Vec::new();
    for (index, &size) in kernel.parameter_sizes().iter().enumerate() {
        require(!parameters.is_null(), Error::INVALID_VALUE)?;
        let start = arguments.len();
        arguments.resize(start + size.div_ceil(8), 0_u64);
        // SAFETY: The caller's promise.
        unsafe {
            let parameter = parameters.add(index).read();
            require(!parameter.is_null(), Error::INVALID_VALUE)?;
            parameter.copy_to(arguments[start..].as_mut_ptr().cast(), size);
        }
    }
    capture::submit(stream, move |stream| {
        let (context, kernel) = (context.clone(), kernel.clone());
        let view = View { context, kernel, used: RefCell::default(), refusal: RefCell::default() };
        enqueue(stream, view, (grid[0], threads), arguments.clone());
        Ok(())
    })?;
    // A stream that is being captured has no work to wait for.
    if launches_block() { target.synchronize() } else { Ok(()) }
}

fn enqueue(stream: &Stream, view: View, shape: (u32, u32), arguments: Vec<u64>) {
    let (kernel, device) = (view.kernel.clone(), view.context.device);
    if !kernel.may_wait() {
        stream.run(move || view.report(kernel.run(shape.0, shape.1, &arguments, &view)));
        return;
    }
    // The engine must go on serving the other queues, for which this kernel may be waiting.
    let scheduler =
        if (vendor().is_small)(shape.0.saturating_mul(shape.1)) { &BESIDE } else { &SCHEDULER };
    let run = scheduler.launch(&kernel, device, shape, arguments, view);
    let mut run = run.unwrap_or_else(|fault| violation(fault));
    stream.wait_until(move || {
        let outcome = match run.advance() {
            Ok(Progress::Idle) => return false,
            Ok(Progress::Moved) => {
                run.memory.check_live();
                machine().queues.note_progress();
                return false;
            }
            Ok(Progress::Ended(traffic)) => Ok(traffic),
            Err(fault) => Err(fault),
        };
        run.memory.report(outcome);
        true
    });
}

/// The memory of one launch.
struct View {
    context: Arc<Context>,
    kernel: Kernel,
    used: RefCell<Vec<Arc<Region>>>,
    refusal: RefCell<Option<AccessError>>,
}

impl View {
    fn report(&self, outcome: std::result::Result<Traffic, Fault>) {
        let ledger = machine().ledger;
        match (outcome, self.refusal.take()) {
            (Ok(traffic), _) => {
                ledger.count_device_bytes(traffic.device_bytes as usize);
                ledger.count_host_bytes(traffic.host_bytes as usize);
                ledger.count_host_loads(traffic.host_loads);
                for (peer, [loaded, stored]) in traffic.peers {
                    ledger.count_link_bytes(peer, self.context.device, loaded);
                    ledger.count_link_bytes(self.context.device, peer, stored);
                }
                ledger.count_kernel();
            }
            (Err(Fault::OutOfBounds(access)), Some(cause)) if self.hardware_reports(&cause) => {
                self.raise(Error::ILLEGAL_ADDRESS.because(format!("{access}: {cause}")));
            }
            (Err(trap @ Fault::Trap(_)), _) => self.raise(Error::LAUNCH_FAILED.because(trap)),
            (Err(fault), Some(cause)) => violation(format!("{fault}: {cause}")),
            (Err(fault), None) => violation(fault),
        }
    }

    fn raise(&self, exception: Error) {
        if vendor().exceptions_abort {
            std::process::abort();
        }
        self.context.fail(exception);
    }

    /// What was resolved stays readable, so a release would otherwise go unseen.
    fn check_live(&self) {
        for region in self.used.borrow().iter() {
            check_exporter(region, self.kernel.name());
            if region.is_released() {
                violation(format!("{} uses {region}, which has been released", self.kernel.name()));
            }
        }
    }

    /// Whether a real device would surely fault. An overrun or a dangling pointer may go unseen.
    fn hardware_reports(&self, cause: &AccessError) -> bool {
        match *cause {
            AccessError::NoPeerAccess(_) => true,
            AccessError::Pageable(address) => (self.used.borrow().iter())
                .all(|region| address.wrapping_sub(region.address + region.bytes) >= OVERRUN_REACH),
            AccessError::Unallocated(_) | AccessError::Overrun(_) => false,
        }
    }
}

// SAFETY: `used` holds each region, whose bytes then last until the launch ends.
unsafe impl emulated_simt::Memory for View {
    fn resolve(&self, address: u64, _write: bool) -> Option<emulated_simt::Region> {
        let span = reach(&self.context, address as usize, 1);
        let region = span.map_err(|error| self.refusal.replace(Some(error))).ok()?.region;
        check_exporter(&region, self.kernel.name());
        if self.kernel.may_wait()
            && let Some(why) = (vendor().incoherence)(&region, self.context.device)
        {
            violation(format!("{} waits, and uses {region}, {why}", self.kernel.name()));
        }
        self.used.borrow_mut().push(region.clone());
        Some(emulated_simt::Region {
            start: region.address as u64,
            len: region.bytes as u64,
            host: region.alias as *mut u8,
            identity: region.identity,
            place: match region.kind.device() {
                None => Place::Host,
                Some(home) if home == self.context.device => Place::Device,
                Some(home) => Place::Peer(home),
            },
        })
    }

    fn clock(&self) -> u64 {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        START.elapsed().as_nanos() as u64 / machine().settings.clock_divisor
    }
}
