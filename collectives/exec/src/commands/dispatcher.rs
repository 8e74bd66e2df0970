//! Copies that are queued ahead before it is known which each will be.
//!
//! The messages of a group that share a stream would otherwise run in a fixed order, and a peer that
//! makes its calls one by one may need another. So the stream gets one launch for each of their
//! commands, and whichever command is admitted next is written into that launch's table.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, OnceLock};

use anyccl_hal::{Error, Result, RoundLaunch, StreamHandle, counter_reached};
use anyccl_kernels::{MOST_UNSTAGED_ITEMS, RoundTable};

use super::work::{Operation, Work};
use crate::Resources;
use crate::device::LaneCounters;

/// The launches take this many tables in turn, each with room for one copy.
const TABLES: u32 = 64;
const TABLE_WORDS: usize = 64;

/// One thread queues its launches, and one at a time admits them.
#[derive(Debug)]
pub struct Dispatcher {
    resources: Arc<Resources>,
    pub counters: LaneCounters,
    /// Where they lie, and where a large launch's is staged.
    tables: [u64; 2],
    /// The grid of every launch.
    shape: RoundLaunch,
    /// The marks of its last launch, of the last that has been queued, and of the last admitted.
    pub last: u32,
    queued: AtomicU32,
    admitted: AtomicU32,
    pub error: OnceLock<Error>,
    /// After that, whether the stream will say that it is past the launches.
    drains: OnceLock<bool>,
}

fn table_for(work: Option<&Work>, bytes: usize) -> RoundLaunch {
    let mut table = RoundTable::default();
    match work {
        Some(work) => table.add(None, &work.sources, &work.destinations, work.bytes),
        None => table.add(None, &[std::ptr::null()], &[std::ptr::null_mut()], bytes),
    }
    table.finish()
}

// SAFETY: its counters are only accessed atomically.
unsafe impl Sync for Dispatcher {}

impl Dispatcher {
    /// Whether a command with this work on the device can be one of its launches.
    pub fn takes(works: &[Work]) -> bool {
        matches!(works, [Work { operation: Operation::Copy, destinations, .. }] if destinations.len() == 1)
    }

    /// For so many commands, of which none copies more than `longest`.
    pub fn new(resources: &Arc<Resources>, commands: usize, longest: usize) -> Result<Self> {
        let tables = resources.take_tables(TABLES as usize, TABLE_WORDS * size_of::<u64>())?;
        let mut shape = table_for(None, longest);
        shape.staging = (shape.items > MOST_UNSTAGED_ITEMS).then_some(tables[1]);
        let counters = resources.take_counters()?;
        let first = counters.done().load(Relaxed);
        Ok(Self {
            resources: resources.clone(),
            counters,
            tables,
            shape,
            last: first.wrapping_add(commands as u32),
            queued: AtomicU32::new(first),
            admitted: AtomicU32::new(first),
            error: OnceLock::new(),
            drains: OnceLock::new(),
        })
    }

    fn table(&self, mark: u32) -> *mut u64 {
        (self.tables[0] as *mut u64).wrapping_add((mark % TABLES) as usize * TABLE_WORDS)
    }

    /// Queues the next launch. After an error it queues no more, and none of its commands can be trusted.
    ///
    /// # Safety
    ///
    /// The stream is alive and of its device, and each of its commands will be [admitted](Self::admit).
    pub unsafe fn queue(&self, stream: StreamHandle) {
        if self.error.get().is_some() {
            return;
        }
        let (device, mark) =
            (self.resources.device(), self.queued.fetch_add(1, Relaxed).wrapping_add(1));
        // SAFETY: the caller's promise. The launch runs only once its table has been written.
        let queue = || unsafe {
            device.wait(self.counters.admitted().as_ptr(), mark, stream)?;
            device.launch_round(&self.shape, self.table(mark), stream)?;
            device.signal_padded(self.counters.done().as_ptr(), mark, stream)
        };
        queue().unwrap_or_else(|error| _ = self.error.set(error));
    }

    /// Lets its calls drain after an error, once none would take that for work done. Says whether they can.
    ///
    /// # Safety
    ///
    /// As for [`queue`](Self::queue).
    pub unsafe fn cut_short(&self, stream: StreamHandle) -> bool {
        let (device, done) = (self.resources.device(), self.counters.done().as_ptr());
        // SAFETY: the caller's promise, and one of its calls waits for this mark.
        *self.drains.get_or_init(|| unsafe { device.signal(done, self.last, stream) }.is_ok())
    }

    fn next(&self) -> u32 {
        self.admitted.load(Relaxed).wrapping_add(1)
    }

    /// Whether the next launch's table is free.
    pub fn has_room(&self) -> bool {
        counter_reached(self.counters.done().load(Acquire), self.next().wrapping_sub(TABLES))
    }

    /// Lets the next launch do this copy, or nothing, and gives its mark.
    ///
    /// # Safety
    ///
    /// It [has room](Self::has_room), and it [takes](Self::takes) the work.
    pub unsafe fn admit(&self, work: Option<&Work>) -> u32 {
        let (mark, words) = (self.next(), table_for(work, 0).table);
        assert!(words.len() <= TABLE_WORDS);
        // SAFETY: the table is that long, and its last launch has ended.
        unsafe { self.table(mark).copy_from_nonoverlapping(words.as_ptr(), words.len()) };
        self.admitted.store(mark, Relaxed);
        self.counters.admitted().store(mark, Release);
        mark
    }
}

impl Drop for Dispatcher {
    fn drop(&mut self) {
        if [&self.admitted, self.counters.done()].iter().all(|it| it.load(Acquire) == self.last) {
            self.resources.return_counters(self.counters);
            self.resources.return_tables(self.tables);
        }
    }
}
