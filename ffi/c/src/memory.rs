//! Device memory, and copies.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::{Arc, Mutex};

use anyccl::{Device, Memory};
use anyccl_os::lock_global;

use crate::communicator::{anycclComm_t, device_of};
use crate::config;
use crate::config::anycclConfig_t;
use crate::copy::copy_now;
use crate::enums::{RawDataType, RawRedOp, anycclResult_t};
use crate::failure::{Failure, Result, guard};
use crate::group::{self, LocalReduction, guard_member};
use crate::handle::Lease;
use crate::operators;
use crate::pointers::{Out, required};
use crate::stream::anycclStream_t;

/// By address. An allocation may outlive the communicator that chose its device.
static ALLOCATIONS: Mutex<BTreeMap<usize, Arc<Memory>>> = Mutex::new(BTreeMap::new());

/// The allocation that holds `ptr`, and where in it that is.
pub fn allocation_around(ptr: *const c_void) -> Option<(Arc<Memory>, usize)> {
    let allocations = lock_global(&ALLOCATIONS);
    let (start, memory) = allocations.range(..=ptr.addr()).next_back()?;
    (ptr.addr() - start <= memory.bytes()).then(|| (memory.clone(), ptr.addr() - start))
}

/// Allocates device memory with any contents, aligned to 256 bytes. It may outlive `comm`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anycclMemAlloc(
    ptr: *mut *mut c_void,
    bytes: usize,
    comm: anycclComm_t,
) -> anycclResult_t {
    // SAFETY: the header's contract.
    guard("anycclMemAlloc", || unsafe {
        allocate(Out::cleared(ptr, "ptr")?, bytes, &device_of(comm)?)
    })
}

/// As anycclMemAlloc, on the device that `config` chooses.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anycclMemAllocConfig(
    ptr: *mut *mut c_void,
    bytes: usize,
    config: *const anycclConfig_t,
) -> anycclResult_t {
    guard("anycclMemAllocConfig", || {
        // SAFETY: the header's contract.
        let (out, config) = unsafe { (Out::cleared(ptr, "ptr")?, config::read(config)?) };
        allocate(out, bytes, &Device::open(&config)?)
    })
}

fn allocate(out: Out<*mut c_void>, bytes: usize, device: &Device) -> Result<()> {
    let memory = device.allocate(bytes)?;
    out.set(memory.as_ptr().cast());
    lock_global(&ALLOCATIONS).insert(memory.as_ptr().addr(), memory.into());
    Ok(())
}

/// Frees what anycclMemAlloc gave, at once: first synchronise any stream whose work uses it. A NULL
/// `ptr` is ignored. The allocation knows its device, so `comm` may be any communicator or NULL.
#[unsafe(no_mangle)]
pub extern "C" fn anycclMemFree(ptr: *mut c_void, comm: anycclComm_t) -> anycclResult_t {
    let _ = comm;
    guard("anycclMemFree", || {
        let memory = lock_global(&ALLOCATIONS).remove(&ptr.addr());
        if memory.is_none() && !ptr.is_null() {
            return Err(Failure::invalid(format_args!("{ptr:p} is not a live allocation")));
        }
        Ok(())
    })
}

/// Copies between any two of host and device memory. The ranges are the same or apart. With a NULL
/// stream it blocks. A group does not defer it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anycclMemcpy(
    dst: *mut c_void,
    src: *const c_void,
    bytes: usize,
    comm: anycclComm_t,
    stream: anycclStream_t,
) -> anycclResult_t {
    guard("anycclMemcpy", || {
        // SAFETY: the header's contract.
        let (_comm, stream) = unsafe { (Lease::unless_null(comm)?, Lease::unless_null(stream)?) };
        let (dst, src) = (dst.cast::<u8>(), src.cast::<u8>());
        if bytes == 0 || required(dst, "dst")? == required(src, "src")? {
            return Ok(());
        }
        if bytes > isize::MAX as usize || dst.addr().max(src.addr()).checked_add(bytes).is_none() {
            return Err(Failure::invalid("the size overflows the address space"));
        }
        if dst.addr().abs_diff(src.addr()) < bytes {
            return Err(Failure::invalid("dst and src overlap"));
        }
        // SAFETY: the header's contract, and the ranges are apart.
        unsafe {
            match stream {
                Some(stream) => Ok(stream.0.copy(dst, src, bytes)?),
                None => copy_now(&device_of(comm)?, dst, src, bytes),
            }
        }
    })
}

/// Makes each element of `inoutbuff` the result of `op` on it and on that of `inbuff`. No other
/// rank takes part, so `op` is no average and no created operator. The ranges are apart, and the
/// stream's device reaches both. `stream` is not NULL. A group queues it behind its other calls.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anycclReduceLocal(
    inbuff: *const c_void,
    inoutbuff: *mut c_void,
    count: usize,
    datatype: RawDataType,
    op: RawRedOp,
    stream: anycclStream_t,
) -> anycclResult_t {
    // SAFETY: the header's contract.
    guard_member("anycclReduceLocal", || unsafe {
        let (stream, how) = (Lease::of(stream)?, (datatype.checked()?, operators::binary(op)?));
        let (target, source) = (inoutbuff.cast(), inbuff.cast());
        let reduction = LocalReduction { stream, target, source, count, how };
        // The caller hears of a refusal now, before any of the group's calls is made.
        group::is_open().then(|| reduction.check()).transpose()?;
        group::include(|batch| batch.local_reductions.push(reduction))
    })
}
