//! Testing a provider with patterns, before any link depends on it.

use std::ptr::NonNull;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyccl_fabric::{Buffer, Peer, Region};

use super::fabric::Fabric;
use super::memory::DeviceMemory;
use super::pump::FLUSH_BYTES;
use super::transfer::{Party, Stage};
use super::window::{tag_of, tags};

/// Providers have one protocol for short messages, and another from about 128 KiB.
const SHORT: usize = 64;
const LONG: usize = 192 << 10;

/// Registered memory.
#[derive(Clone, Copy)]
struct Memory(NonNull<[u8]>, Region);

// SAFETY: the endpoint keeps it, and its one user may be on any thread.
unsafe impl Send for Memory {}

impl Memory {
    fn part(self, offset: usize, len: usize) -> Buffer {
        let start = self.0.cast::<u8>().map_addr(|start| start.saturating_add(offset));
        Some((NonNull::slice_from_raw_parts(start, len), self.1))
    }

    /// Host memory that starts with the long pattern for `seed`, and has space for both sizes behind that.
    fn with_pattern(fabric: &Fabric, seed: u64) -> Result<Self, String> {
        let (memory, region) = fabric.enter().endpoint.allocate(2 * LONG + SHORT)?;
        // SAFETY: it is that long, and nothing else knows of it.
        unsafe { memory.cast::<u8>().as_ptr().copy_from(pattern(seed).as_ptr(), LONG) };
        Ok(Self(memory, region))
    }

    /// # Safety
    ///
    /// It is host memory, and nothing writes that part.
    unsafe fn check(self, offset: usize, expected: &[u8]) -> Result<(), String> {
        // SAFETY: the caller's promise.
        let found = unsafe { &self.0.as_ref()[offset..][..expected.len()] };
        (found == expected).then_some(()).ok_or("a test pattern did not arrive intact".into())
    }
}

fn pattern(seed: u64) -> Vec<u8> {
    let word = |nth: u64| (seed ^ nth).wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes();
    (0..LONG as u64 / 8).flat_map(word).collect()
}

/// One rank's side of an exchange of patterns with another. Neither sends before both listen.
pub struct Trial {
    fabric: Arc<Fabric>,
    peer: Peer,
    memory: Memory,
    /// Of the outgoing and the incoming messages.
    tags: [u64; 2],
    transfers: Vec<usize>,
}

impl Trial {
    /// How long it should be given.
    pub const WITHIN: Duration = Duration::from_secs(10);

    /// `ids` are as [a path's](crate::Path::ids). The two sides differ in whether they `lead`.
    pub fn new(
        fabric: Arc<Fabric>,
        address: &[u8],
        ids: [u64; 2],
        leads: bool,
    ) -> Result<Self, String> {
        let tag = |id, leads| tag_of(id) | (tags::TRIAL + 2 * u64::from(leads));
        let tags = [tag(ids[0], leads), tag(ids[1], !leads)];
        let (memory, peer) = (Memory::with_pattern(&fabric, tags[0])?, fabric.peer(address)?);
        let mut this = Self { fabric, peer, memory, tags, transfers: Vec::new() };
        this.queue([LONG, 2 * LONG], Party::From(peer), tags[1]);
        Ok(this)
    }

    fn queue(&mut self, [long, short]: [usize; 2], party: Party, tag: u64) {
        let endpoint = &mut self.fabric.enter().endpoint;
        for (nth, bytes) in
            (0..).zip([self.memory.part(short, SHORT), self.memory.part(long, LONG)])
        {
            // SAFETY: the endpoint keeps the memory, which is next read when all have ended.
            self.transfers.push(unsafe { endpoint.queue(bytes, party, tag + nth) });
        }
    }

    fn stage(&self) -> Result<Stage, String> {
        self.fabric.enter().endpoint.poll(&self.transfers)
    }

    /// Works on, and says whether the peer may send.
    pub fn is_listening(&mut self) -> Result<bool, String> {
        Ok(self.stage()? >= Stage::Posted)
    }

    /// Starts to send, once the peer is listening.
    pub fn send(&mut self) {
        self.queue([0, 0], Party::To(self.peer), self.tags[0]);
    }

    /// Works on, and says whether its patterns have gone, and the peer's have come.
    pub fn has_passed(&mut self) -> Result<bool, String> {
        if self.stage()? < Stage::Ended {
            return Ok(false);
        }
        let expected = pattern(self.tags[1]);
        // SAFETY: the receives have ended.
        unsafe {
            self.memory.check(LONG, &expected)?;
            self.memory.check(2 * LONG, &expected[..SHORT]).map(|()| true)
        }
    }
}

/// Has the card write a pattern to the device, a kernel copy it, and the card read the copy. It blocks.
pub fn try_device_memory(fabric: &Fabric, device: Arc<dyn DeviceMemory>) -> Result<(), String> {
    let seed = u64::from_le_bytes(anyccl_os::random().map_err(|error| error.to_string())?);
    let (on_host, own) = (Memory::with_pattern(fabric, seed)?, fabric.enter().endpoint.own()?);
    let (memory, region) = fabric.allocate_on_device(&*device, 2 * LONG)?;
    let (on_device, start) = (Memory(memory, region), Instant::now());
    let wait = |transfers: &[usize], stage| loop {
        if fabric.enter().endpoint.poll(transfers)? >= stage {
            return Ok(());
        }
        if start.elapsed() > Trial::WITHIN {
            return Err(format!("a test pattern did not arrive within {:?}", Trial::WITHIN));
        }
        std::thread::sleep(Duration::from_micros(100));
    };
    let tag = tag_of(seed) | tags::TRIAL;
    // SAFETY: the endpoint keeps both, and after an error they are not touched again.
    let queue = |bytes, party| unsafe { fabric.enter().endpoint.queue(bytes, party, tag) };
    let carry = |from, to| {
        let receive = queue(to, Party::From(own));
        wait(&[receive], Stage::Posted)?;
        wait(&[receive, queue(from, Party::To(own))], Stage::Ended)
    };
    carry(on_host.part(0, LONG), on_device.part(0, LONG))?;
    carry(on_device.part(0, FLUSH_BYTES), on_host.part(2 * LONG, FLUSH_BYTES))?;
    // SAFETY: the allocation has twice as much, and each use of either memory follows the end of the last.
    unsafe {
        device.duplicate(memory.cast(), LONG)?;
        carry(on_device.part(LONG, LONG), on_host.part(LONG, LONG))?;
        on_host.check(LONG, &pattern(seed))
    }
}
