//! What the devices that are open in one context share.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::AcqRel;
use std::sync::{Arc, Mutex};

use anyccl_hal::{MemoryKind, Result};

use crate::context::Context;
use crate::kernels::Kernels;
use crate::lock;
use crate::peers::Imports;
use crate::pool::{Pool, Source};
use crate::streams::Streams;
use crate::turns::Turns;

/// It is never dropped, because unloading the kernels may wait for the streams.
pub struct Shared {
    pub context: Context,
    pub streams: Streams,
    pub imports: Imports,
    pub turns: Turns,
    pub kernels: Kernels,
    pub pinned: Pool,
    pub mapped: Pool,
    pub on_device: Pool,
    devices: AtomicUsize,
}

impl Shared {
    /// Each success is owed a [`leave`](Self::leave).
    pub fn join(context: Context) -> Result<&'static Self> {
        type Slot = Arc<Mutex<Option<&'static Shared>>>;
        static BY_CONTEXT: Mutex<BTreeMap<u64, Slot>> = Mutex::new(BTreeMap::new());
        // Loading waits for this context's streams, and must not hold up another's opening.
        let slot = lock(&BY_CONTEXT).entry(context.id).or_default().clone();
        let mut slot = lock(&slot);
        let shared = match *slot {
            Some(shared) => shared,
            None => *slot.insert(Box::leak(Box::new(Self {
                kernels: Kernels::load(&context)?,
                context,
                streams: Streams::default(),
                imports: Imports::default(),
                turns: Turns::default(),
                pinned: Pool::new(Source::Driver(MemoryKind::Pinned)),
                mapped: Pool::new(Source::Host),
                on_device: Pool::new(Source::Driver(MemoryKind::Device)),
                devices: AtomicUsize::new(0),
            }))),
        };
        drop(slot);
        shared.devices.fetch_add(1, AcqRel);
        // An allocation may order streams, so the first slabs are made before any is held.
        for pool in [&shared.pinned, &shared.on_device] {
            pool.take(&shared.context, 1).inspect_err(|_| shared.leave())?;
        }
        Ok(shared)
    }

    pub fn leave(&self) {
        if self.devices.fetch_sub(1, AcqRel) == 1 {
            // The frees would wait for held streams anyway, and those then return their blocks.
            let _ = self.context.give_back(|_| Ok(()));
            self.streams.forget_drained(&self.context);
            self.pinned.empty(&self.context);
            self.mapped.empty(&self.context);
            self.on_device.empty(&self.context);
        }
    }
}
