//! One open device, as the HAL sees it.

use std::ffi::c_void;
use std::num::NonZeroU32;
use std::ptr;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyccl_hal::{
    DataType, Device, DeviceInfo, Error, EventHandle, ExportedMemory, Finish, Location, MemoryKind,
    Operator, QuantizedCopy, Reduction, Result, RoundLaunch, RoundStep, StreamHandle,
};
use anyccl_kernels::{Launch, groups_in_row, table_entries};
use anyccl_os::lock;
use level_zero_sys::{ze_command_list_handle_t, ze_event_handle_t};

use crate::call::Outcome;
use crate::context::Context;
use crate::event::SharedEvent;
use crate::gpu::{Gpu, NAME};
use crate::intel::MemoryCommands;
use crate::kernels::{Kernel, Kernels};
use crate::pool::Pooled;
use crate::proof::prove_mapping;
use crate::stream::{Append, Count, Step, Streams, Work, barrier};
use crate::table::Table;

/// The application's own work may be ahead of the proof on its engine.
const PROOF_LIMIT: Duration = Duration::from_secs(10);

/// What an [`EventHandle`] points to: the event of its latest record.
type Record = Mutex<Option<SharedEvent>>;

pub struct XpuDevice {
    info: DeviceInfo,
    gpu: &'static Gpu,
    streams: Arc<Streams>,
    kernels: Arc<Kernels>,
    context: Arc<Context>,
    /// Why it cannot map host memory, if it cannot.
    mapping_fault: Option<Error>,
}

impl XpuDevice {
    pub fn open(context: Arc<Context>, gpu: &'static Gpu, index: usize) -> Result<Self> {
        let (kernels, streams) = (context.kernels(gpu)?, Streams::of(&context)?);
        let mut device =
            Self { info: gpu.info(index), gpu, streams, kernels, context, mapping_fault: None };
        let finish = |stream| device.streams.synchronize_within(stream, PROOF_LIMIT);
        device.mapping_fault =
            device.context.mapping_fault(gpu, || prove_mapping(&device, finish))?;
        Ok(device)
    }

    fn enqueue(&self, stream: StreamHandle, work: Work) -> Result<()> {
        self.streams.enqueue(stream, work).map(drop)
    }

    /// With the device's commands, if it has them and reaches the counter.
    ///
    /// # Safety
    ///
    /// As for [`Device::signal`].
    unsafe fn count(
        &self,
        counter: *const u32,
        value: u32,
    ) -> Result<(Count, Option<MemoryCommands>)> {
        match (NonNull::new(counter.cast_mut()), self.locate(counter.cast())?) {
            (Some(counter), location @ (Location::Shared | Location::Host)) => {
                let commands = self.context.driver.memory_commands;
                // SAFETY: the caller keeps it until the stream has passed, and every method that
                // says so, or that frees memory, catches up first.
                let count = unsafe { Count::new(counter, value) };
                Ok((count, commands.filter(|_| location == Location::Shared)))
            }
            _ => Err(Error::Unsupported("the xpu backend needs counters in host memory".into())),
        }
    }

    fn table(&self, entries: &[u64]) -> Result<Pooled<Table>> {
        Table::holding(entries, self.streams.tables(), &self.context, self.gpu)
    }

    /// # Safety
    ///
    /// The launch's addresses are valid until the work has run. Some may be in `table`.
    unsafe fn launch(
        &self,
        take: impl Fn(&Kernels, bool) -> Outcome<Pooled<Kernel>> + Send + 'static,
        launch: Launch,
        table: Option<Pooled<Table>>,
    ) -> Work {
        let kernels = self.kernels.clone();
        // SAFETY: the caller vouches for the addresses, and `Work::Command` for the list. The kernel is
        // this thread's alone.
        Work::Command(Box::new(move |list| unsafe {
            take(&kernels, table.is_some())?.launch(&launch, list)
        }))
    }

    /// `None` if it cannot run rounds. Under a watchdog no wait may reach the device, and each of several
    /// tiles would make a write for itself.
    fn round_commands(&self) -> Option<MemoryCommands> {
        let can_wait = !self.gpu.has_watchdog && self.mapping_fault.is_none();
        self.context.driver.memory_commands.filter(|_| can_wait && self.gpu.tiles.len() < 2)
    }

    /// # Safety
    ///
    /// As for [`Device::run_rounds`].
    unsafe fn prepare(&self, step: RoundStep) -> Result<Step> {
        let launch = match step {
            RoundStep::Wait(word, value) => return Ok(Step::Wait(word, value)),
            RoundStep::Write(word, value) => return Ok(Step::Write(word, value)),
            RoundStep::Launch(launch) => launch,
        };
        let table = self.table(&launch.table)?;
        // SAFETY: the caller's promise.
        Ok(Step::Launch(unsafe { self.round(&launch, move || table.as_ptr()) }))
    }

    /// # Safety
    ///
    /// As for [`Device::launch_round`], while `table` lives.
    unsafe fn round(
        &self,
        shape: &RoundLaunch,
        table: impl Fn() -> *const u64 + Send + 'static,
    ) -> Append {
        let (kernels, api) = (self.kernels.clone(), self.context.driver.api);
        let (&RoundLaunch { data_type, staging, .. }, words) = (shape, shape.table.len());
        let grid = [groups_in_row(shape, self.gpu.max_groups), shape.rows];
        // SAFETY: as in `launch`.
        Box::new(move |list| unsafe {
            let mut table = table();
            // The driver might make a copy this small at once, on the CPU.
            if let Some(staging) = staging {
                let (from, to, how) = ([table.cast()], [staging as *mut u8], copy(DataType::U64));
                let launch = Launch::new(&how, &from, &to, words, ptr::null(), NonZeroU32::MIN);
                kernels.take(how.data_type, false)?.launch(&launch, list)?;
                barrier(api, list, None, None)?;
                table = staging as *const u64;
            }
            kernels.take_for_round(data_type)?.launch_round(table, grid, list)
        })
    }

    /// The device's own write has 64 bits, and a copy may go byte by byte. So a kernel stores the word.
    ///
    /// # Safety
    ///
    /// As for [`Device::signal`], and the device reaches the counter.
    unsafe fn store_by_kernel(&self, count: Count, stream: StreamHandle) -> Result<()> {
        let value = self.table(&[count.value.into()])?;
        let copy = copy(DataType::U32);
        let (from, to) = ([value.as_ptr().cast()], [count.address().cast()]);
        let launch = Launch::new(&copy, &from, &to, 1, ptr::null(), self.gpu.max_groups);
        let take = move |kernels: &Kernels, indirect| kernels.take(copy.data_type, indirect);
        // SAFETY: the caller vouches for the counter, and the work keeps the value.
        let launch = unsafe { self.launch(take, launch, Some(value)) };
        self.streams.enqueue_store(stream, launch)
    }
}

/// The sum of one source of integers.
fn copy(data_type: DataType) -> Reduction {
    Reduction { data_type, operator: Operator::Sum, finish: Finish::Keep }
}

/// # Safety
///
/// `event` came from `create_event`, and outlives the reference.
unsafe fn record<'a>(event: EventHandle) -> &'a Record {
    // SAFETY: the caller vouches for it.
    unsafe { &*ptr::with_exposed_provenance(event.0) }
}

/// # Safety
///
/// `event` came from `create_event`, and has not been destroyed.
unsafe fn latest(event: EventHandle) -> Option<SharedEvent> {
    // SAFETY: the caller vouches for it.
    lock(unsafe { record(event) }).clone()
}

// SAFETY: the driver allocates and locates memory, and `Streams` keeps work in order.
unsafe impl Device for XpuDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn pci_address(&self) -> Option<&str> {
        self.gpu.pci_address.as_deref()
    }

    fn allocate(&self, bytes: usize, kind: MemoryKind) -> Result<NonNull<u8>> {
        self.context.memory.allocate(self.gpu, bytes, kind)
    }

    unsafe fn free(&self, ptr: NonNull<u8>, _: MemoryKind) -> Result<()> {
        self.streams.settle();
        // SAFETY: the caller vouches for it, and the relay has no store left to make.
        unsafe { self.context.memory.free(ptr) }
    }

    fn locate(&self, ptr: *const u8) -> Result<Location> {
        self.context.memory.locate(self.gpu, ptr)
    }

    unsafe fn map_host(&self, ptr: NonNull<u8>, bytes: usize) -> Result<NonNull<u8>> {
        self.mapping_fault.clone().map_or(Ok(()), Err)?;
        // SAFETY: the caller vouches for the range.
        unsafe { self.context.memory.map_host(self.gpu, ptr, bytes) }
    }

    unsafe fn unmap_host(&self, ptr: NonNull<u8>) -> Result<()> {
        self.streams.settle();
        // SAFETY: as in `free`.
        unsafe { self.context.memory.unmap_host(self.gpu, ptr) }
    }

    fn can_access_peer(&self, peer: &DeviceInfo) -> Result<bool> {
        Ok(peer.backend == NAME && self.context.memory.can_access(self.gpu, peer.uuid)?)
    }

    /// A card takes an allocation as one dma-buf.
    fn rdma_device(&self) -> Option<anyccl_hal::RdmaDevice> {
        let drivers = crate::driver::Driver::all().ok().filter(|_| self.gpu.shares_memory)?;
        drivers.iter().zip(0..).find_map(|(driver, nth)| {
            let index = driver.gpus.iter().position(|gpu| ptr::eq(gpu, self.gpu))? as u16;
            Some(anyccl_hal::RdmaDevice { api: anyccl_hal::MemoryApi::LevelZero(nth), index })
        })
    }

    unsafe fn export(&self, ptr: NonNull<u8>) -> Result<ExportedMemory> {
        self.context.memory.export(ptr)
    }

    unsafe fn import(&self, memory: &ExportedMemory) -> Result<NonNull<u8>> {
        self.context.memory.import(self.gpu, memory)
    }

    unsafe fn release_import(&self, ptr: NonNull<u8>) -> Result<()> {
        // SAFETY: the caller vouches for it.
        unsafe { self.context.memory.release_import(self.gpu, ptr) }
    }

    fn create_stream(&self) -> Result<StreamHandle> {
        self.streams.create(self.gpu)
    }

    unsafe fn borrow_stream(&self, native: *mut c_void) -> Result<StreamHandle> {
        // SAFETY: the caller vouches for it.
        unsafe { self.streams.borrow(self.gpu, ze_command_list_handle_t(native)) }
    }

    unsafe fn lend_stream(&self, stream: StreamHandle) -> Result<()> {
        self.streams.lend(stream)
    }

    unsafe fn destroy_stream(&self, stream: StreamHandle) -> Result<()> {
        self.streams.destroy(stream)
    }

    unsafe fn query_stream(&self, stream: StreamHandle) -> Result<bool> {
        self.streams.query(stream)
    }

    unsafe fn synchronize_stream(&self, stream: StreamHandle) -> Result<()> {
        self.streams.synchronize(stream)
    }

    unsafe fn abort_stream(&self, stream: StreamHandle) -> Result<()> {
        self.streams.abort(stream)
    }

    fn create_event(&self) -> Result<EventHandle> {
        Ok(EventHandle(Box::into_raw(Box::<Record>::default()).expose_provenance()))
    }

    unsafe fn destroy_event(&self, event: EventHandle) -> Result<()> {
        // SAFETY: it came from `create_event`, and this is its last use.
        drop(unsafe { Box::<Record>::from_raw(ptr::with_exposed_provenance_mut(event.0)) });
        Ok(())
    }

    unsafe fn record_event(&self, event: EventHandle, stream: StreamHandle) -> Result<()> {
        let mark = self.streams.enqueue(stream, Work::Mark)?;
        // SAFETY: the caller vouches for the event.
        *lock(unsafe { record(event) }) = Some(mark);
        Ok(())
    }

    unsafe fn wait_event(&self, event: EventHandle, stream: StreamHandle) -> Result<()> {
        // SAFETY: the caller vouches for the event.
        unsafe { latest(event) }.map_or(Ok(()), |mark| self.enqueue(stream, Work::WaitEvent(mark)))
    }

    unsafe fn query_event(&self, event: EventHandle) -> Result<bool> {
        // SAFETY: the caller vouches for the event.
        unsafe { latest(event) }.map_or(Ok(true), |mark| self.streams.has_passed(&mark))
    }

    unsafe fn synchronize_event(&self, event: EventHandle) -> Result<()> {
        // SAFETY: the caller vouches for the event.
        unsafe { latest(event) }.map_or(Ok(()), |mark| self.streams.wait_for(&mark))
    }

    unsafe fn copy(
        &self,
        destination: *mut u8,
        source: *const u8,
        bytes: usize,
        stream: StreamHandle,
    ) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        let api = self.context.driver.api;
        let (to, from) = (destination.expose_provenance(), source.expose_provenance());
        let append = move |list| {
            let (to, from) =
                (ptr::with_exposed_provenance_mut(to), ptr::with_exposed_provenance(from));
            let (no_signal, no_waits) = (ze_event_handle_t::default(), ptr::null_mut());
            // SAFETY: the caller vouches for the ranges, and `Work::Command` for the list.
            unsafe {
                call!(
                    api,
                    zeCommandListAppendMemoryCopy(list, to, from, bytes, no_signal, 0, no_waits)
                )
            }
        };
        self.enqueue(stream, Work::Command(Box::new(append)))
    }

    fn can_reduce(&self, data_type: DataType) -> bool {
        self.gpu.lacks(data_type).is_none()
    }

    fn can_average(&self) -> bool {
        true
    }

    unsafe fn reduce(
        &self,
        reduction: &Reduction,
        sources: &[*const u8],
        destinations: &[*mut u8],
        count: usize,
        stream: StreamHandle,
    ) -> Result<()> {
        self.kernels.check(reduction.data_type)?;
        if count == 0 {
            return Ok(());
        }
        let entries: Vec<_> = table_entries(sources, destinations).collect();
        let table = (!entries.is_empty()).then(|| self.table(&entries)).transpose()?;
        let address = table.as_ref().map_or(ptr::null(), |table| table.as_ptr());
        let launch =
            Launch::new(reduction, sources, destinations, count, address, self.gpu.max_groups);
        let data_type = reduction.data_type;
        let take = move |kernels: &Kernels, indirect| kernels.take(data_type, indirect);
        // SAFETY: the caller vouches for the addresses.
        self.enqueue(stream, unsafe { self.launch(take, launch, table) })
    }

    fn can_quantize(&self) -> bool {
        true
    }

    unsafe fn quantize(
        &self,
        copy: &QuantizedCopy,
        source: *const u8,
        destinations: &[*mut u8],
        count: usize,
        stream: StreamHandle,
    ) -> Result<()> {
        self.kernels.check(copy.quantization.data_type())?;
        let entries: Vec<_> = table_entries(&[], destinations).collect();
        let table = (!entries.is_empty()).then(|| self.table(&entries)).transpose()?;
        let address = table.as_ref().map_or(ptr::null(), |table| table.as_ptr());
        let launch =
            Launch::quantize(copy, source, destinations, count, address, self.gpu.max_groups);
        // SAFETY: the caller vouches for the addresses.
        self.enqueue(stream, unsafe { self.launch(Kernels::take_for_quantizing, launch, table) })
    }

    fn has_round_kernels(&self) -> bool {
        true
    }

    unsafe fn launch_round(
        &self,
        shape: &RoundLaunch,
        table: *const u64,
        stream: StreamHandle,
    ) -> Result<()> {
        let table = table.expose_provenance();
        // SAFETY: the caller's promise.
        let append = unsafe { self.round(shape, move || ptr::with_exposed_provenance(table)) };
        self.enqueue(stream, Work::Command(append))
    }

    unsafe fn runs_rounds(&self, stream: StreamHandle) -> bool {
        self.round_commands().is_some() && self.streams.is_sound(stream)
    }

    unsafe fn run_rounds(&self, steps: Vec<RoundStep>, stream: StreamHandle) -> Result<()> {
        let written = steps.iter().rev().find_map(|step| match step {
            RoundStep::Write(word, _) => Some(*word),
            _ => None,
        });
        let refusal = || Error::Unsupported("the device cannot run these rounds".into());
        let (word, commands) = written.zip(self.round_commands()).ok_or_else(refusal)?;
        // SAFETY: the caller's promise.
        let steps = steps.into_iter().map(|step| unsafe { self.prepare(step) });
        self.enqueue(stream, Work::Rounds(steps.collect::<Result<_>>()?, word, commands))
    }

    fn hardware_queues(&self) -> Option<usize> {
        Some(self.gpu.engines.len())
    }

    unsafe fn signal(&self, counter: *mut u32, value: u32, stream: StreamHandle) -> Result<()> {
        // SAFETY: the caller vouches for the counter.
        unsafe {
            match self.count(counter, value)? {
                (count, Some(_)) => self.store_by_kernel(count, stream),
                (count, None) => self.enqueue(stream, Work::Signal(count)),
            }
        }
    }

    unsafe fn signal_padded(
        &self,
        counter: *mut u32,
        value: u32,
        stream: StreamHandle,
    ) -> Result<()> {
        // SAFETY: the caller vouches for the counter.
        let (count, commands) = unsafe { self.count(counter, value) }?;
        self.enqueue(stream, commands.map_or(Work::Signal(count), |it| Work::Write(count, it)))
    }

    unsafe fn wait(&self, counter: *const u32, value: u32, stream: StreamHandle) -> Result<()> {
        // SAFETY: the caller vouches for the counter.
        let (count, commands) = unsafe { self.count(counter, value) }?;
        self.enqueue(stream, Work::Wait(count, commands))
    }
}
