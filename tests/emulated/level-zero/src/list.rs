//! Immediate command lists.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use emulated_machine::{Handles, Resource, poll_until};
use level_zero_sys::*;

use crate::call::{Failure, Out, Outcome, alone, array, extensions, given, object, require, rule};
use crate::copy::Transfer;
use crate::device::{COMPUTE_GROUP, Device};
use crate::driver::{self, Driver, call};
use crate::engine::{Command, Condition, Engine, Work};
use crate::launch::Launch;
use crate::signal::{Signal, Wait};
use crate::usage::Usage;

const MODE_SYNCHRONOUS: ze_command_queue_mode_t = 1;
/// `ZE_COMMAND_QUEUE_FLAG_EXPLICIT_ONLY`, which changes nothing on a device of one piece.
const EXPLICIT_ONLY: ze_command_queue_flags_t = 1;
/// Intel's hint that a copy engine may take the copies. It is never taken here.
const COPY_OFFLOAD_HINT: ze_structure_type_t = 0x3_001b;
const IN_ORDER: ze_command_queue_flags_t = 1 << 1;

/// The live lists.
pub static LISTS: Handles<List> = Handles::new();

/// An immediate list.
pub struct List {
    /// Its context.
    pub context: usize,
    /// Its device.
    pub device: &'static Device,
    engine: &'static Engine,
    runs_kernels: bool,
    is_synchronous: bool,
    is_in_order: bool,
    /// Whether relaxed ordering could have set a command aside since the last stalling one.
    may_be_reordered: AtomicBool,
    /// Whether a kernel has been launched with nothing behind it that flushes its stores.
    pub has_unflushed_kernel: AtomicBool,
    commands: Usage,
    /// What has been appended and not submitted. It is held during an append.
    unsubmitted: Mutex<Vec<Command>>,
}

impl List {
    fn append(
        &self,
        work: Option<Work>,
        signal: ze_event_handle_t,
        waits: &[ze_event_handle_t],
    ) -> Outcome {
        let condition = |&event| -> Outcome<Condition> {
            let wait = Wait::new(event, self.context, self.device.index)?;
            Ok(Box::new(move || wait.is_over()))
        };
        // On an in-order list each command depends on the last, and no plain barrier need stall.
        if self.is_in_order || (work.is_some() && !waits.is_empty()) {
            self.may_be_reordered.store(true, Relaxed);
        } else if work.is_none() {
            self.may_be_reordered.store(false, Relaxed);
        }
        self.record(waits.iter().map(condition).collect::<Outcome<_>>()?, work, signal, true)
    }

    /// Appends a wait on memory, or a write to it.
    pub fn append_memory_command(
        &self,
        driver: &Driver,
        wait: Option<Condition>,
        work: Option<Work>,
        signal: ze_event_handle_t,
    ) -> Outcome {
        let overtakes =
            driver.profile.has_relaxed_ordering() && self.may_be_reordered.load(Relaxed);
        rule(!overtakes, "it may overtake a command that has dependencies")?;
        let submits = driver.profile.submits_memory_commands();
        self.record(wait.into_iter().collect(), work, signal, submits)
    }

    fn record(
        &self,
        waits: Vec<Condition>,
        work: Option<Work>,
        signal: ze_event_handle_t,
        submits: bool,
    ) -> Outcome {
        let mut unsubmitted = alone(&self.unsubmitted)?;
        let signal = (!signal.0.is_null())
            .then(|| Signal::new(signal, self.context, self.device.index, &self.device.cache));
        let signal = signal.transpose()?;
        if self.is_in_order {
            let (waits, list) = (Vec::new(), self.commands.start());
            unsubmitted.push(Command { waits, work: None, list, signal: None });
        }
        unsubmitted.push(Command { waits, work, list: self.commands.start(), signal });
        if !submits {
            return Ok(());
        }
        unsubmitted.drain(..).for_each(|command| self.engine.submit(command));
        if self.is_synchronous {
            self.engine.synchronize();
            self.device.cache.flush();
        }
        Ok(())
    }
}

pub unsafe extern "C" fn zeCommandListCreateImmediate(
    context: ze_context_handle_t,
    device: ze_device_handle_t,
    desc: Option<&ze_command_queue_desc_t>,
    handle: Out<usize>,
) -> ze_result_t {
    call("zeCommandListCreateImmediate", |driver| {
        let (device, desc) = (driver.device(device)?, given(desc)?);
        require(
            desc.stype == ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC,
            ZE_RESULT_ERROR_INVALID_ARGUMENT,
        )?;
        // SAFETY: the caller passes a chain of descriptors.
        unsafe { extensions(desc.pNext, [COPY_OFFLOAD_HINT]) }?;
        require(
            desc.flags & !(EXPLICIT_ONLY | IN_ORDER) == 0,
            ZE_RESULT_ERROR_INVALID_ENUMERATION,
        )?;
        let group = device.groups.get(desc.ordinal as usize);
        let engine = group.and_then(|engines| engines.get(desc.index as usize));
        let list = List {
            context: driver::context(context)?,
            device,
            engine: engine.ok_or(Failure::Code(ZE_RESULT_ERROR_INVALID_ARGUMENT))?,
            runs_kernels: desc.ordinal == COMPUTE_GROUP,
            is_synchronous: desc.mode == MODE_SYNCHRONOUS,
            is_in_order: desc.flags & IN_ORDER != 0,
            may_be_reordered: AtomicBool::new(false),
            has_unflushed_kernel: AtomicBool::new(false),
            commands: Usage::default(),
            unsubmitted: Mutex::default(),
        };
        given(handle)?.write(LISTS.insert_tracked(list, driver.machine.ledger, Resource::Stream));
        Ok(())
    })
}

pub extern "C" fn zeCommandListDestroy(list: ze_command_list_handle_t) -> ze_result_t {
    call("zeCommandListDestroy", |_| {
        LISTS.remove(list.0 as usize)?.commands.require_none("the list has pending commands")
    })
}

pub unsafe extern "C" fn zeCommandListAppendBarrier(
    list: ze_command_list_handle_t,
    signal: ze_event_handle_t,
    wait_count: u32,
    waits: *const ze_event_handle_t,
) -> ze_result_t {
    call("zeCommandListAppendBarrier", |_| {
        // SAFETY: the caller passes that many.
        let waits = unsafe { array(waits, wait_count as usize) }?;
        let list = object(&LISTS, list.0)?;
        list.has_unflushed_kernel.store(false, Relaxed);
        list.append(None, signal, waits)
    })
}

pub unsafe extern "C" fn zeCommandListAppendMemoryRangesBarrier(
    list: ze_command_list_handle_t,
    range_count: u32,
    sizes: Option<&usize>,
    ranges: Option<&usize>,
    signal: ze_event_handle_t,
    wait_count: u32,
    waits: *const ze_event_handle_t,
) -> ze_result_t {
    call("zeCommandListAppendMemoryRangesBarrier", |_| {
        // SAFETY: the caller passes that many.
        let waits = unsafe { array(waits, wait_count as usize) }?;
        let list = object(&LISTS, list.0)?;
        given(sizes.and(ranges))?;
        rule(range_count > 0, "there is no range")?;
        list.append(None, signal, waits)?;
        list.may_be_reordered.store(false, Relaxed);
        Ok(())
    })
}

pub unsafe extern "C" fn zeCommandListAppendMemoryCopy(
    list: ze_command_list_handle_t,
    destination: usize,
    source: usize,
    bytes: usize,
    signal: ze_event_handle_t,
    wait_count: u32,
    waits: *const ze_event_handle_t,
) -> ze_result_t {
    call("zeCommandListAppendMemoryCopy", |driver| {
        // SAFETY: the caller passes that many.
        let waits = unsafe { array(waits, wait_count as usize) }?;
        let list = object(&LISTS, list.0)?;
        require(destination != 0 && source != 0, ZE_RESULT_ERROR_INVALID_NULL_POINTER)?;
        let copy = Transfer::new(driver, list.context, list.device, [destination, source], bytes)?;
        list.append(Some(Box::new(|host_scope| copy.run(host_scope))), signal, waits)
    })
}

pub unsafe extern "C" fn zeCommandListAppendLaunchKernel(
    list: ze_command_list_handle_t,
    kernel: ze_kernel_handle_t,
    groups: Option<&ze_group_count_t>,
    signal: ze_event_handle_t,
    wait_count: u32,
    waits: *const ze_event_handle_t,
) -> ze_result_t {
    call("zeCommandListAppendLaunchKernel", |driver| {
        // SAFETY: the caller passes that many.
        let waits = unsafe { array(waits, wait_count as usize) }?;
        let list = object(&LISTS, list.0)?;
        rule(list.runs_kernels, "the list's group does not run kernels")?;
        let launch = Launch::new(driver, list.context, list.device, kernel, given(groups)?)?;
        list.has_unflushed_kernel.fetch_or(!list.is_in_order && signal.0.is_null(), Relaxed);
        list.append(Some(Box::new(|_| launch.run())), signal, waits)
    })
}

pub extern "C" fn zeCommandListHostSynchronize(
    list: ze_command_list_handle_t,
    nanos: u64,
) -> ze_result_t {
    call("zeCommandListHostSynchronize", |_| {
        let list = object(&LISTS, list.0)?;
        let is_idle = poll_until(Some(Duration::from_nanos(nanos)), || list.commands.is_unused());
        list.device.cache.flush();
        require(is_idle, ZE_RESULT_NOT_READY)
    })
}

/// Writes what `answer` says of a list.
fn describe<T>(
    name: &str,
    list: ze_command_list_handle_t,
    out: Out<T>,
    answer: fn(&List) -> T,
) -> ze_result_t {
    call(name, |_| {
        given(out)?.write(answer(&*object(&LISTS, list.0)?));
        Ok(())
    })
}

pub extern "C" fn zeCommandListGetDeviceHandle(
    list: ze_command_list_handle_t,
    out: Out<usize>,
) -> ze_result_t {
    describe("zeCommandListGetDeviceHandle", list, out, |list| list.device.handle)
}

pub extern "C" fn zeCommandListGetContextHandle(
    list: ze_command_list_handle_t,
    out: Out<usize>,
) -> ze_result_t {
    describe("zeCommandListGetContextHandle", list, out, |list| list.context)
}

pub extern "C" fn zeCommandListIsImmediate(
    list: ze_command_list_handle_t,
    out: Out<ze_bool_t>,
) -> ze_result_t {
    describe("zeCommandListIsImmediate", list, out, |_| 1)
}
