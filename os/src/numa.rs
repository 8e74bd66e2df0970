//! Keeping the library's own threads and buffers on the NUMA node of its devices.

use std::ffi::{c_int, c_ulong};
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use rustix::thread::{CpuSet, sched_getaffinity};

use crate::{HostTopology, seccomp};

const NO_DEVICE: u32 = u32::MAX;
const SEVERAL: u32 = u32::MAX - 1;
const MOST_NODES: usize = 1024;
const WORD_BITS: usize = c_ulong::BITS as usize;

static NODE: AtomicU32 = AtomicU32::new(NO_DEVICE);

/// Says that this process has a rank whose device is on `node`.
pub fn add_device(node: u32) {
    if NODE.compare_exchange(NO_DEVICE, node, Relaxed, Relaxed).is_err_and(|other| other != node) {
        NODE.store(SEVERAL, Relaxed);
    }
}

/// The node of all such devices, if they have only one.
pub fn of_process() -> Option<u32> {
    Some(NODE.load(Relaxed)).filter(|&node| node < SEVERAL)
}

/// The CPUs on which the calling thread may run, or none if the system does not say.
pub fn affinity() -> Vec<usize> {
    let Ok(set) = sched_getaffinity(None) else { return Vec::new() };
    (0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).take(set.count() as usize).collect()
}

/// False under a seccomp filter that kills for placing threads or pages, as systemd's may.
fn is_safe_to_place() -> bool {
    fn place_nothing() {
        for call in [libc::SYS_sched_setaffinity, libc::SYS_get_mempolicy, libc::SYS_mbind] {
            // SAFETY: with these arguments each fails or does nothing.
            unsafe { libc::syscall(call, 0usize, 0usize, 0usize, 0usize, 0usize, 0usize) };
        }
    }
    thread_local! {
        // SAFETY: that only makes system calls, which change nothing.
        static IS_SAFE: bool = unsafe { seccomp::survives(place_nothing) };
    }
    IS_SAFE.with(|&is_safe| is_safe)
}

/// What a thread that the caller starts for `node` takes in place of the caller's affinity.
pub(crate) fn narrowed_affinity(node: u32) -> Option<CpuSet> {
    let mut set = CpuSet::new();
    HostTopology::get().narrow(&affinity(), node)?.into_iter().for_each(|cpu| set.set(cpu));
    is_safe_to_place().then_some(set)
}

/// Has untouched pages come from `node` while that has room, unless the program has a memory policy of
/// its own. A container may forbid it.
pub(crate) fn prefer(node: u32, start: NonNull<u8>, len: usize) {
    let mut mask: [c_ulong; MOST_NODES / WORD_BITS] = [0; _];
    let word = mask.get_mut(node as usize / WORD_BITS).filter(|_| is_safe_to_place());
    let Some(word) = word else { return };
    *word = 1 << (node as usize % WORD_BITS);
    let (mut policy, none): (c_int, _) = (-1, ptr::null_mut::<u8>());
    // SAFETY: the first writes one integer. The second reads one bit less than it is told the mask has,
    // and changes no memory's contents.
    unsafe {
        libc::syscall(libc::SYS_get_mempolicy, &raw mut policy, none, 0usize, none, 0usize);
        if policy == libc::MPOL_DEFAULT {
            let (mode, bits) = (libc::MPOL_PREFERRED as usize, MOST_NODES + 1);
            libc::syscall(libc::SYS_mbind, start.as_ptr(), len, mode, mask.as_ptr(), bits, 0usize);
        }
    }
}
