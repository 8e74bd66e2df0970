//! Intel's additions to Level Zero. They go around the loader, which may have wrapped the handles.

use std::ffi::{CStr, c_void};
use std::mem::{self, transmute};

use level_zero_sys::*;

use crate::call::{Outcome, check, output};

type Translate =
    unsafe extern "C" fn(zel_handle_type_t, *mut c_void, *mut *mut c_void) -> ze_result_t;

fn find(api: &Api, driver: ze_driver_handle_t, name: &CStr) -> Option<*mut c_void> {
    // SAFETY: the name ends in a NUL, and the output is a pointer.
    let address = output(|out| unsafe {
        call!(api, zeDriverGetExtensionFunctionAddress(driver, name.as_ptr(), out))
    });
    address.ok().filter(|address| !address.is_null())
}

/// # Safety
///
/// `handle` is live, and of that kind.
unsafe fn unwrapped(
    translate: Translate,
    kind: zel_handle_type_t,
    handle: *mut c_void,
) -> Outcome<*mut c_void> {
    // SAFETY: the caller vouches for the handle.
    output(|out| check("zelLoaderTranslateHandle", unsafe { translate(kind, handle, out) }))
}

/// Whether the loader gives out handles of its own in place of the driver's, or cannot say.
pub fn wraps_handles(api: &Api, driver: ze_driver_handle_t) -> bool {
    // SAFETY: the loader gave this handle.
    let own = |translate| unsafe { unwrapped(translate, ZEL_HANDLE_DRIVER, driver.0) }.ok();
    api.zelLoaderTranslateHandle.and_then(own) != Some(driver.0)
}

/// Makes host allocations out of pages that exist.
///
/// The other ways fall short. `zexDriverImportExternalPointer` gives the device an address that it does
/// not tell, and `ZE_extension_external_memmap_sysmem` serves only a context's first device.
#[derive(Clone, Copy)]
pub struct PageImport(Translate, AllocateHost);

impl PageImport {
    /// The loader's validation layer refuses the flag, so this finds the driver's own `zeMemAllocHost`.
    pub fn of(api: &Api, driver: ze_driver_handle_t) -> Option<Self> {
        let in_driver = find(api, driver, IMPORT_EXTERNAL_POINTER)?;
        // SAFETY: the library is loaded, and stays so. Its function of that name has that type.
        unsafe {
            let mut found: libc::Dl_info = mem::zeroed();
            (libc::dladdr(in_driver, &raw mut found) != 0).then_some(())?;
            let library = libc::dlopen(found.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            (!library.is_null()).then_some(())?;
            let function = libc::dlsym(library, c"zeMemAllocHost".as_ptr());
            let function = transmute::<*mut c_void, Option<AllocateHost>>(function);
            Some(Self(api.zelLoaderTranslateHandle?, function?))
        }
    }

    /// Gives an allocation for `zeMemFree`, which the driver may have made of other pages.
    ///
    /// # Safety
    ///
    /// The context is live, and the range is whole pages that outlast the allocation.
    pub unsafe fn import(
        self,
        context: ze_context_handle_t,
        mut start: *mut c_void,
        bytes: usize,
    ) -> Outcome<*mut c_void> {
        // Drivers 25.27 to 25.48 would give part of a pool in place of the pages, but pool only what
        // asks for no alignment, or for a multiple of 512.
        const ALIGNMENT: usize = 256;
        let Self(translate, allocate) = self;
        let flags = ZEX_HOST_MEM_ALLOC_FLAG_USE_HOST_PTR;
        let description = ze_host_mem_alloc_desc_t { flags, ..Default::default() };
        // SAFETY: the caller vouches for the context and the range.
        unsafe {
            let context = ze_context_handle_t(unwrapped(translate, ZEL_HANDLE_CONTEXT, context.0)?);
            check(
                "zeMemAllocHost",
                allocate(context, &description, bytes, ALIGNMENT, &raw mut start),
            )?;
        }
        Ok(start)
    }
}

/// The commands with which a device waits on a word of an allocation, and writes one.
#[derive(Clone, Copy)]
pub struct MemoryCommands(Translate, WaitOnMemory, WriteToMemory);

impl MemoryCommands {
    pub fn of(api: &Api, driver: ze_driver_handle_t) -> Option<Self> {
        // Before 23.43 an immediate list neither made room for them nor submitted them. The variant
        // for 64 bits came later than that.
        find(api, driver, WAIT_ON_MEMORY_64)?;
        let (wait, write) =
            (find(api, driver, WAIT_ON_MEMORY)?, find(api, driver, WRITE_TO_MEMORY)?);
        // SAFETY: the functions of these names have these types.
        Some(unsafe {
            Self(
                api.zelLoaderTranslateHandle?,
                transmute::<*mut c_void, WaitOnMemory>(wait),
                transmute::<*mut c_void, WriteToMemory>(write),
            )
        })
    }

    /// Holds later commands until `word` compares with the operand as the flag says.
    ///
    /// # Safety
    ///
    /// No other thread uses the list, and the word outlasts the command.
    pub unsafe fn wait(
        self,
        list: ze_command_list_handle_t,
        word: *mut u32,
        (flag, operand): (u32, u32),
    ) -> Outcome {
        let Self(translate, wait, _) = self;
        let description =
            zex_wait_on_mem_desc_t { actionFlag: flag, waitScope: ZEX_MEM_ACTION_SCOPE_FLAG_HOST };
        // SAFETY: the caller vouches for the list and the word.
        let code = unsafe {
            let list = unwrapped(translate, ZEL_HANDLE_COMMAND_LIST, list.0)?;
            let no_signal = ze_event_handle_t::default();
            wait(ze_command_list_handle_t(list), &description, word.cast(), operand, no_signal)
        };
        check("zexCommandListAppendWaitOnMemory", code)
    }

    /// Stores 64 bits, once the host can see what the earlier commands wrote.
    ///
    /// # Safety
    ///
    /// As for [`wait`](Self::wait).
    pub unsafe fn write(
        self,
        list: ze_command_list_handle_t,
        word: *mut u64,
        value: u64,
    ) -> Outcome {
        let Self(translate, _, write) = self;
        let description = zex_write_to_mem_desc_t { writeScope: ZEX_MEM_ACTION_SCOPE_FLAG_HOST };
        // SAFETY: the caller vouches for the list and the word.
        let code = unsafe {
            let list = unwrapped(translate, ZEL_HANDLE_COMMAND_LIST, list.0)?;
            write(ze_command_list_handle_t(list), &description, word.cast(), value)
        };
        check("zexCommandListAppendWriteToMemory", code)
    }
}
