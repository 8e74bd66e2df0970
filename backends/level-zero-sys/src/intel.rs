//! Intel's additions, which no official header has.
//!
//! `zeDriverGetExtensionFunctionAddress` gives the functions. They go around the loader, so they take
//! the driver's own handles, which `zelLoaderTranslateHandle` gives.

use std::ffi::{CStr, c_void};

use crate::integers::*;
use crate::types::*;

/// Has `zeMemAllocHost` use the pages that its output already points to.
pub const ZEX_HOST_MEM_ALLOC_FLAG_USE_HOST_PTR: ze_host_mem_alloc_flags_t = 1 << 30;
/// The scope of a wait or a write that the host takes part in.
pub const ZEX_MEM_ACTION_SCOPE_FLAG_HOST: u32 = 1 << 2;
/// The word is the operand.
pub const ZEX_WAIT_ON_MEMORY_FLAG_EQUAL: u32 = 1 << 0;
/// The word differs from the operand.
pub const ZEX_WAIT_ON_MEMORY_FLAG_NOT_EQUAL: u32 = 1 << 1;
/// The word is at least the operand. Both are unsigned.
pub const ZEX_WAIT_ON_MEMORY_FLAG_GREATER_THAN_EQUAL: u32 = 1 << 3;
/// The word is at most the operand. Both are unsigned.
pub const ZEX_WAIT_ON_MEMORY_FLAG_LESSER_THAN_EQUAL: u32 = 1 << 5;

/// What [`WaitOnMemory`] waits for.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct zex_wait_on_mem_desc_t {
    /// The comparison.
    pub actionFlag: u32,
    /// Who writes the word.
    pub waitScope: u32,
}

/// How [`WriteToMemory`] writes.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct zex_write_to_mem_desc_t {
    /// Who must see the earlier writes first.
    pub writeScope: u32,
}

/// The name of the function that holds a list until a word of 32 bits passes a comparison.
pub const WAIT_ON_MEMORY: &CStr = c"zexCommandListAppendWaitOnMemory";
/// The name of its later variant for 64 bits.
pub const WAIT_ON_MEMORY_64: &CStr = c"zexCommandListAppendWaitOnMemory64";
/// The type of [`WAIT_ON_MEMORY`].
pub type WaitOnMemory = unsafe extern "C" fn(
    ze_command_list_handle_t,
    *const zex_wait_on_mem_desc_t,
    *mut c_void,
    u32,
    ze_event_handle_t,
) -> ze_result_t;

/// The name of the function that stores 64 bits, after a list's earlier commands.
pub const WRITE_TO_MEMORY: &CStr = c"zexCommandListAppendWriteToMemory";
/// The type of [`WRITE_TO_MEMORY`].
pub type WriteToMemory = unsafe extern "C" fn(
    ze_command_list_handle_t,
    *const zex_write_to_mem_desc_t,
    *mut c_void,
    u64,
) -> ze_result_t;

/// The name of the function that pins host memory for copies, at a device address that it keeps to itself.
pub const IMPORT_EXTERNAL_POINTER: &CStr = c"zexDriverImportExternalPointer";
/// The type of [`IMPORT_EXTERNAL_POINTER`].
pub type ImportExternalPointer =
    unsafe extern "C" fn(ze_driver_handle_t, *mut c_void, usize) -> ze_result_t;
/// The name of the function that undoes [`IMPORT_EXTERNAL_POINTER`].
pub const RELEASE_IMPORTED_POINTER: &CStr = c"zexDriverReleaseImportedPointer";
/// The type of [`RELEASE_IMPORTED_POINTER`].
pub type ReleaseImportedPointer =
    unsafe extern "C" fn(ze_driver_handle_t, *mut c_void) -> ze_result_t;

/// The type of `zeMemAllocHost`, which Intel's driver also exports by name.
pub type AllocateHost = unsafe extern "C" fn(
    ze_context_handle_t,
    *const ze_host_mem_alloc_desc_t,
    usize,
    usize,
    *mut *mut c_void,
) -> ze_result_t;
