//! Loading libfabric.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::sync::OnceLock;

use anyccl_os::{keeping_signal_handlers, with_signals_blocked};

use crate::exit::close_at_exit;
use crate::sys::{fi_fabric_attr, fi_info, fid_fabric};
use crate::{Error, Result, locked_memory};

const FILE: &str = "libfabric.so.1";
/// The versions of its API whose rules this crate follows. Before 1.18, EFA does without RDMA on most cards.
const OLDEST: u32 = version(1, 11);
const NEWEST: u32 = version(1, 18);

pub const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}

type GetInfo = unsafe extern "C" fn(
    u32,
    *const c_char,
    *const c_char,
    u64,
    *const fi_info,
    *mut *mut fi_info,
) -> c_int;

pub struct Library {
    /// That of the file, which may be later than [that of the API](Self::api_version).
    pub version: u32,
    pub getinfo: GetInfo,
    pub dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    pub freeinfo: unsafe extern "C" fn(*mut fi_info),
    pub fabric:
        unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> c_int,
    strerror: unsafe extern "C" fn(c_int) -> *const c_char,
}

impl Library {
    pub fn get() -> Result<&'static Self> {
        static LOADED: OnceLock<Result<Library>> = OnceLock::new();
        // Some providers' libraries take over the fatal signals as they are loaded.
        let load = || with_signals_blocked(|| keeping_signal_handlers(Self::load));
        LOADED.get_or_init(load).as_ref().map_err(Clone::clone)
    }

    fn load() -> Result<Self> {
        let unloadable = |error: libloading::Error| {
            let reason = std::error::Error::source(&error).unwrap_or(&error);
            Error(format!("libfabric cannot be loaded: {reason}"))
        };
        // SAFETY: a library of this name has these functions, and is never unloaded.
        unsafe {
            let library = ManuallyDrop::new(libloading::Library::new(FILE).map_err(unloadable)?);
            let version = library.get::<unsafe extern "C" fn() -> u32>("fi_version");
            let version = version.map_err(unloadable)?();
            if version < OLDEST {
                let [found, needed] =
                    [version, OLDEST].map(|it| format!("{}.{}", it >> 16, it & 0xffff));
                return Err(Error(format!("libfabric {found} is too old; {needed} is needed")));
            }
            let this = Self {
                version,
                getinfo: *library.get("fi_getinfo").map_err(unloadable)?,
                dupinfo: *library.get("fi_dupinfo").map_err(unloadable)?,
                freeinfo: *library.get("fi_freeinfo").map_err(unloadable)?,
                fabric: *library.get("fi_fabric").map_err(unloadable)?,
                strerror: *library.get("fi_strerror").map_err(unloadable)?,
            };
            // The first search loads the providers that are libraries of their own.
            let (none, mut list) = (std::ptr::null(), std::ptr::null_mut());
            if (this.getinfo)(this.api_version(), none, none, 0, std::ptr::null(), &mut list) == 0 {
                (this.freeinfo)(list);
            }
            close_at_exit();
            Ok(this)
        }
    }

    pub fn api_version(&self) -> u32 {
        self.version.min(NEWEST)
    }

    /// Before 1.18, `ofi_rxm` over TCP frees a half-arrived remote read twice if its link is cut.
    pub fn crashes_on_cut_reads(&self) -> bool {
        self.version < version(1, 18)
    }

    /// Turns a negative status into an error.
    pub fn check(&self, call: &str, status: impl TryInto<c_int>) -> Result<()> {
        match status.try_into().unwrap_or(c_int::MIN) {
            0.. => Ok(()),
            status => Err(self.error(call, status)),
        }
    }

    pub fn error(&self, call: &str, number: c_int) -> Error {
        let number = number.saturating_abs();
        // SAFETY: it gives a string for any number.
        let reason = unsafe { CStr::from_ptr((self.strerror)(number)) }.to_string_lossy();
        Error(format!("libfabric's {call} failed: {reason}{}", locked_memory::hint(number)))
    }
}
