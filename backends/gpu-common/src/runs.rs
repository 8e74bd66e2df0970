//! Launches of the executor kernel, and the memory that they keep.

use std::ffi::c_void;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use anyccl_hal::{KernelPlans, Result, RunHandle};
use anyccl_kernels::ExecutorLaunch;

use crate::context::Context;
use crate::driver::{Address, Driver, GraphHandle};
use crate::failure::Outcome;
use crate::frees::Waiter;
use crate::order::wait_for_stream;
use crate::pool::SlabBuffer;
use crate::resources::Resources;

const WORD: usize = size_of::<u64>();

struct Run<D: Driver> {
    context: &'static Context<D>,
    /// Plans that are not inline, and then a word for each block to say that it has ended.
    mapped: SlabBuffer,
    /// The device's copy of those plans, and then the blocks' work.
    _on_device: Option<SlabBuffer>,
    exits: std::ops::Range<usize>,
    /// In a graph, whether that is gone.
    is_released: Option<AtomicBool>,
}

/// # Safety
///
/// As for [`anyccl_hal::Device::retire_run`].
pub unsafe fn retire<D: Driver>(RunHandle(run): RunHandle) -> bool {
    let run = run as *const Run<D>;
    // SAFETY: the handle is a reference that `Resources::run` gave up, and is spent only here.
    unsafe { (*run).has_ended().then(|| drop(Arc::from_raw(run))).is_some() }
}

impl<D: Driver> Run<D> {
    fn has_ended(&self) -> bool {
        // SAFETY: the words are in the mapped buffer, and the kernel stores to them atomically.
        let has_exited = |word| unsafe {
            AtomicU64::from_ptr((self.mapped.address as *mut u64).add(word)).load(Acquire) != 0
        };
        match &self.is_released {
            Some(is_released) => is_released.load(Acquire),
            None => self.exits.clone().all(has_exited),
        }
    }

    /// Has the graph, and all that is made from it, keep the run.
    ///
    /// # Safety
    ///
    /// The graph is live, and its context is current.
    unsafe fn attach_to(self: &Arc<Self>, driver: &D, graph: GraphHandle) -> Outcome {
        unsafe extern "C" fn release<D: Driver>(run: *mut c_void) {
            // SAFETY: it is the reference that was given up below, and this runs once.
            let run = unsafe { Arc::from_raw(run.cast::<Run<D>>()) };
            run.is_released.iter().for_each(|it| it.store(true, Release));
        }
        let run = Arc::into_raw(self.clone()).cast_mut().cast();
        // SAFETY: the caller vouches for the graph, `release` neither blocks nor calls the driver,
        // and each way out leaves one owner to call it.
        unsafe {
            let object =
                driver.create_object(run, release::<D>).inspect_err(|_| release::<D>(run))?;
            driver.move_object(object, graph).inspect_err(|_| _ = driver.release_object(object))
        }
    }
}

impl<D: Driver> Waiter for Run<D> {
    fn probe_context(&self) {
        self.context.probe();
    }

    fn may_wait(&self) -> bool {
        !self.has_ended() && self.context.is_running()
    }
}

impl<D: Driver> Resources<D> {
    /// # Safety
    ///
    /// As for [`anyccl_hal::Device::run_kernel_plans`].
    pub unsafe fn run(&'static self, plans: &KernelPlans<'_>) -> Result<RunHandle> {
        let open = |&stream| {
            let queue = self.streams.queue(stream)?;
            queue.check_not_aborted().map(|()| queue.native)
        };
        let streams = plans.streams.iter().map(open).collect::<Result<Vec<_>>>()?;
        let (stream, others) = (streams[0], &streams[1..]);
        // SAFETY: as promised.
        let capture = unsafe { self.context.capture(stream) }?;
        let mut launch =
            ExecutorLaunch::new(plans, self.epoch()?, RandomState::new().hash_one(()) as u32);
        let run = Arc::new(self.prepare(plans, &mut launch, capture.is_some())?);
        if capture.is_none() {
            self.context.catalog.frees.admit(self.context.id, Some(&run), || ());
        }
        let (id, mut is_launched) = (capture.map(|capture| capture.id), false);
        // SAFETY: as promised, and the run keeps its memory.
        let outcome = self.context.within(|driver| unsafe {
            let graph = capture.and_then(|capture| capture.graph);
            graph.map_or(Ok(()), |graph| run.attach_to(driver, graph))?;
            others.iter().try_for_each(|&other| wait_for_stream(driver, stream, other, id))?;
            if launch.plans != 0 {
                let (from, bytes) = (run.mapped.address as Address, size_of_val(plans.words));
                is_launched = true;
                driver.copy(launch.plans, from, bytes, stream)?;
            }
            plans
                .order_events
                .iter()
                .try_for_each(|&event| self.order.wait(driver, event, stream, id))?;
            self.kernels.launch_executor(
                driver,
                plans.teams * plans.team_blocks,
                launch,
                stream,
            )?;
            is_launched = true;
            plans
                .order_events
                .iter()
                .try_for_each(|&event| self.order.record(driver, event, stream, id))?;
            others.iter().try_for_each(|&other| wait_for_stream(driver, other, stream, id))
        });
        if let Err(failure) = outcome {
            // Nobody will retire it, and the kernel may yet run. A graph keeps it by itself.
            std::mem::forget((is_launched && capture.is_none()).then_some(run));
            return Err(failure.into());
        }
        Ok(RunHandle(Arc::into_raw(run) as usize))
    }

    /// Gives a launch its memory.
    fn prepare(
        &'static self,
        plans: &KernelPlans<'_>,
        launch: &mut ExecutorLaunch,
        is_captured: bool,
    ) -> Result<Run<D>> {
        let words = if ExecutorLaunch::is_inline(plans) { &[] } else { plans.words };
        let (blocks, plan_bytes) = (plans.teams * plans.team_blocks, size_of_val(words));
        let (exits, work_bytes) =
            (words.len()..words.len() + blocks as usize, launch.work_bytes(blocks));
        let mapped = self.mapped.take(exits.end * WORD)?;
        let on_device =
            (plan_bytes > 0).then(|| self.on_device.take(plan_bytes + work_bytes)).transpose()?;
        let start = mapped.address as *mut u64;
        // SAFETY: the buffer is mapped, aligned and large enough, and nothing else has it.
        unsafe {
            start.copy_from_nonoverlapping(words.as_ptr(), words.len());
            start.add(exits.start).write_bytes(0, exits.len());
        }
        launch.plans = on_device.as_ref().map_or(0, |buffer| buffer.on_device as u64);
        launch.work = if work_bytes > 0 { launch.plans + plan_bytes as u64 } else { 0 };
        launch.exits = if is_captured { 0 } else { (mapped.on_device + plan_bytes) as u64 };
        let is_released = is_captured.then(AtomicBool::default);
        Ok(Run { context: self.context, mapped, _on_device: on_device, exits, is_released })
    }
}
