//! What the devices that are open in one context share.

use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::AcqRel;

use anyccl_hal::{MemoryKind, Result};
use anyccl_os::lock;

use crate::context::Context;
use crate::driver::{Address, Driver};
use crate::kernels::Kernels;
use crate::order::LaunchOrder;
use crate::pool::{Pool, SlabBuffer, Source};
use crate::sharing::Imports;
use crate::streams::Streams;

pub struct Resources<D: Driver> {
    pub context: &'static Context<D>,
    pub streams: Streams<D>,
    pub imports: Imports,
    pub order: LaunchOrder,
    pub kernels: Kernels,
    pub pinned: Pool<D>,
    pub mapped: Pool<D>,
    pub on_device: Pool<D>,
    epoch: Mutex<Option<SlabBuffer>>,
    devices: AtomicUsize,
}

impl<D: Driver> Resources<D> {
    /// They are never dropped, because unloading the kernels may wait for the streams.
    pub fn load(context: Context<D>) -> Result<&'static Self> {
        let kernels = Kernels::load(&context)?;
        let context = &*Box::leak(Box::new(context));
        Ok(Box::leak(Box::new(Self {
            context,
            streams: Streams::new(context),
            imports: Imports::default(),
            order: LaunchOrder::default(),
            kernels,
            pinned: Pool::new(context, Source::Driver(MemoryKind::Pinned)),
            mapped: Pool::new(context, Source::Host),
            on_device: Pool::new(context, Source::Driver(MemoryKind::Device)),
            epoch: Mutex::default(),
            devices: AtomicUsize::new(0),
        })))
    }

    /// Counts an open device. Each success is owed a [`leave`](Self::leave).
    pub fn join(&'static self) -> Result<()> {
        self.devices.fetch_add(1, AcqRel);
        // An allocation may order streams, so the first slabs are made before any is held.
        for pool in [&self.pinned, &self.on_device] {
            pool.take(1).inspect_err(|_| self.leave())?;
        }
        Ok(())
    }

    /// See [`anyccl_kernels::ExecutorLaunch::new`]. It lasts while a device is open.
    pub fn epoch(&'static self) -> Result<Address> {
        let word = match &mut *lock(&self.epoch) {
            Some(word) => word.on_device,
            none => none.insert(self.on_device.take(size_of::<u32>())?).on_device,
        };
        Ok(word as Address)
    }

    pub fn leave(&self) {
        if self.devices.fetch_sub(1, AcqRel) == 1 {
            // The frees would wait for held streams anyway, and those then return their buffers.
            let _ = self.context.when_no_stream_waits(|_| Ok(()));
            self.streams.destroy_spares();
            self.streams.forget_drained();
            lock(&self.epoch).take();
            self.pinned.empty();
            self.mapped.empty();
            self.on_device.empty();
        }
    }
}
