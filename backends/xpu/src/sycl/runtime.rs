//! Intel's SYCL runtime, as the process has loaded it.
//!
//! It has only a C++ interface, so this calls its functions by their mangled names, as a program that
//! was compiled against it does. Intel keeps those, and the layout of its classes, within a major
//! version. An exception cannot be caught here, and ends the process.

use std::ffi::{CStr, c_void};
use std::mem::transmute;
use std::ptr;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};

use anyccl_hal::{Error, Result};

/// The major versions that this has been checked against.
const LIBRARIES: [&CStr; 2] = [c"libsycl.so.9", c"libsycl.so.8"];

/// Of `sycl::backend`.
pub const LEVEL_ZERO: u8 = 2;
/// Of `sycl::info::event_command_status`.
pub const COMPLETE: i32 = 0;
/// Of `sycl::ext::oneapi::experimental::queue_state`.
pub const EXECUTING: i32 = 0;

/// A `sycl::detail::code_location` that names no place, at the largest size that it has had.
pub type Location = [usize; 4];
pub const NOWHERE: &Location = &[0; 4];
/// A `std::vector`: its start, its end and the end of its room.
pub type Vector = [*const Object; 3];

/// The control block of libstdc++'s `std::shared_ptr`.
#[repr(C)]
struct Counts {
    methods: &'static Methods,
    strong: AtomicI32,
    weak: AtomicI32,
}

#[repr(C)]
struct Methods {
    _destructors: [usize; 2],
    dispose: unsafe extern "C" fn(*const Counts),
    destroy: unsafe extern "C" fn(*const Counts),
}

/// A queue, context, platform, device or event, each of which is one `std::shared_ptr`. From version 9
/// a device is only the first word, and so has no counts.
#[repr(C)]
pub struct Object {
    _inner: *const c_void,
    counts: *const Counts,
}

// SAFETY: SYCL's classes are thread-safe, and the counts are atomic.
unsafe impl Send for Object {}
// SAFETY: as above.
unsafe impl Sync for Object {}

impl Object {
    /// What a function returns. On x86-64 its first argument says where to put that.
    pub fn returned(call: impl FnOnce(*mut Self)) -> Self {
        let mut object = Self { _inner: ptr::null(), counts: ptr::null() };
        call(&raw mut object);
        object
    }
}

impl Clone for Object {
    fn clone(&self) -> Self {
        // SAFETY: this reference keeps the block.
        unsafe { self.counts.as_ref() }.inspect(|it| _ = it.strong.fetch_add(1, Relaxed));
        Self { ..*self }
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        let counts = self.counts;
        // SAFETY: this reference keeps the block, and the strong ones together hold one weak one.
        unsafe {
            if !counts.is_null() && (*counts).strong.fetch_sub(1, AcqRel) == 1 {
                let methods = (*counts).methods;
                (methods.dispose)(counts);
                if (*counts).weak.fetch_sub(1, AcqRel) == 1 {
                    (methods.destroy)(counts);
                }
            }
        }
    }
}

macro_rules! functions {
    ($($field:ident: fn($($argument:ty),*) $(-> $result:ty)? = $name:literal;)*) => {
        pub struct Runtime {
            $(pub $field: unsafe extern "C-unwind" fn($($argument),*) $(-> $result)?,)*
        }

        impl Runtime {
            /// # Safety
            ///
            /// `library` is an open handle of one of [`LIBRARIES`], and is never closed.
            unsafe fn of(library: *mut c_void) -> Result<Self> {
                Ok(Self {$(
                    // SAFETY: the name spells out that type.
                    $field: unsafe {
                        transmute::<*mut c_void, unsafe extern "C-unwind" fn($($argument),*) $(-> $result)?>(
                            find(library, $name)?,
                        )
                    },
                )*})
            }
        }
    };
}

functions! {
    queue_backend: fn(&Object) -> u8 = c"_ZNK4sycl3_V15queue11get_backendEv";
    queue_context: fn(*mut Object, &Object) = c"_ZNK4sycl3_V15queue11get_contextEv";
    queue_device: fn(*mut Object, &Object) = c"_ZNK4sycl3_V15queue10get_deviceEv";
    queue_state: fn(&Object) -> i32 = c"_ZNK4sycl3_V15queue20ext_oneapi_get_stateEv";
    queue_flush: fn(&Object) = c"_ZN4sycl3_V15queue15ext_oneapi_prodEv";
    barrier: fn(*mut Object, &Object, &Location) =
        c"_ZN4sycl3_V15queue25ext_oneapi_submit_barrierERKNS0_6detail13code_locationE";
    barrier_after: fn(*mut Object, &Object, &Vector, &Location) =
        c"_ZN4sycl3_V15queue25ext_oneapi_submit_barrierERKSt6vectorINS0_5eventESaIS3_EERKNS0_6detail13code_locationE";
    device_platform: fn(*mut Object, &Object) = c"_ZNK4sycl3_V16device12get_platformEv";
    native_platform: fn(&Object) -> *mut c_void = c"_ZNK4sycl3_V18platform9getNativeEv";
    native_context: fn(&Object) -> *mut c_void = c"_ZNK4sycl3_V17context9getNativeEv";
    native_device: fn(&Object) -> *mut c_void = c"_ZNK4sycl3_V16device9getNativeEv";
    native_event: fn(&Object) -> *mut c_void = c"_ZNK4sycl3_V15event9getNativeEv";
    make_event: fn(*mut Object, *mut c_void, &Object, bool, u8) =
        c"_ZN4sycl3_V16detail10make_eventEmRKNS0_7contextEbNS0_7backendE";
    event_wait: fn(&Object) = c"_ZN4sycl3_V15event4waitEv";
    event_references: fn(&Object) -> u32 =
        c"_ZNK4sycl3_V15event8get_infoINS0_4info5event15reference_countEEENS0_6detail18is_event_info_descIT_E11return_typeEv";
    event_status: fn(&Object) -> i32 =
        c"_ZNK4sycl3_V15event8get_infoINS0_4info5event24command_execution_statusEEENS0_6detail18is_event_info_descIT_E11return_typeEv";
}

/// # Safety
///
/// `library` is open.
unsafe fn find(library: *mut c_void, name: &CStr) -> Result<*mut c_void> {
    // SAFETY: the caller vouches for it.
    let address = unsafe { libc::dlsym(library, name.as_ptr()) };
    let missing = || Error::Unsupported(format!("the SYCL runtime has no {name:?}"));
    (!address.is_null()).then_some(address).ok_or_else(missing)
}

impl Runtime {
    pub fn loaded() -> Result<Self> {
        let open = |name: &CStr| {
            // SAFETY: this loads nothing.
            let library =
                unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
            (!library.is_null() && cfg!(target_arch = "x86_64")).then_some(library)
        };
        match LIBRARIES.into_iter().filter_map(open).collect::<Vec<_>>()[..] {
            // SAFETY: it is one of those, and stays open.
            [library] => unsafe { Self::of(library) },
            _ => Err(Error::Unsupported(format!(
                "a SYCL queue needs a process that has loaded exactly one of {LIBRARIES:?}"
            ))),
        }
    }
}
