//! Intel's commands that wait on a word of memory, and write one.
//!
//! They follow `appendWaitOnMemory` and `appendWriteToMemory` in
//! `level_zero/core/source/cmdlist/cmdlist_hw.inl`, which are alike in every release.

use std::ffi::c_void;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use emulated_machine::Span;
use level_zero_sys::*;

use crate::call::{Failure, Outcome, given, object, rule};
use crate::driver::{Driver, call};
use crate::engine::Condition;
use crate::list::{LISTS, List};
use crate::usage::Use;

/// For any other memory, the driver would use a copy of the word or lose its offset.
fn find(driver: &Driver, list: &List, word: *mut c_void, bytes: usize) -> Outcome<(Span, Use)> {
    rule(word.addr().is_multiple_of(bytes), "the word is misaligned")?;
    let found = driver.allocations.resolve(list.context, list.device.index, word.addr(), bytes);
    let found = found.map_err(Failure::Violation)?.filter(|(it, _)| !it.is_external_pointer());
    let (allocation, span) =
        found.ok_or_else(|| Failure::Violation("the word is in no allocation".into()))?;
    Ok((span, allocation.usage.start()))
}

/// The comparison is `MI_SEMAPHORE_WAIT`'s, which is unsigned and knows nothing of wrapping.
pub unsafe extern "C" fn zexCommandListAppendWaitOnMemory(
    list: ze_command_list_handle_t,
    desc: *const zex_wait_on_mem_desc_t,
    word: *mut c_void,
    operand: u32,
    signal: ze_event_handle_t,
) -> ze_result_t {
    call("zexCommandListAppendWaitOnMemory", |driver| {
        // SAFETY: the caller passes a descriptor.
        let (list, desc) = (object(&LISTS, list.0)?, given(unsafe { desc.as_ref() })?);
        let comparisons = [u32::eq, u32::ne, u32::gt, u32::ge, u32::lt, u32::le];
        let holds = (0..).zip(comparisons).find(|&(bit, _)| desc.actionFlag == 1 << bit);
        let (_, holds) = holds.ok_or(Failure::Code(ZE_RESULT_ERROR_INVALID_ARGUMENT))?;
        let word = find(driver, &list, word, size_of::<u32>())?;
        let condition: Condition = Box::new(move || {
            let (span, _pending) = &word;
            holds(&span.word("a wait").load(Acquire), &operand)
        });
        list.append_memory_command(driver, Some(condition), None, signal)
    })
}

/// It is the write that ends a `PIPE_CONTROL`, which always has 64 bits. Unlike a barrier's, that
/// sets neither `hdcPipelineFlush` nor `unTypedDataPortCacheFlush`.
pub unsafe extern "C" fn zexCommandListAppendWriteToMemory(
    list: ze_command_list_handle_t,
    desc: *const zex_write_to_mem_desc_t,
    word: *mut c_void,
    value: u64,
) -> ze_result_t {
    call("zexCommandListAppendWriteToMemory", |driver| {
        // SAFETY: the caller passes a descriptor.
        let (list, desc) = (object(&LISTS, list.0)?, given(unsafe { desc.as_ref() })?);
        rule(!list.has_unflushed_kernel.load(Relaxed), "it may overtake a kernel's stores")?;
        let (span, pending) = find(driver, &list, word, size_of::<u64>())?;
        let (cache, flushes) = (&list.device.cache, desc.writeScope != 0);
        let write = move |_| {
            if flushes {
                cache.flush();
            }
            // Whoever sees the value may free the word.
            let word = span.pointer("a write").cast();
            drop(pending);
            // SAFETY: it is aligned, and within a region that the span keeps.
            unsafe { AtomicU64::from_ptr(word) }.store(value, Release);
        };
        let no_signal = ze_event_handle_t::default();
        list.append_memory_command(driver, None, None, no_signal)?;
        list.append_memory_command(driver, None, Some(Box::new(write)), no_signal)
    })
}

/// Only its presence is emulated.
pub extern "C" fn zexCommandListAppendWaitOnMemory64() -> ze_result_t {
    ZE_RESULT_ERROR_UNSUPPORTED_FEATURE
}
