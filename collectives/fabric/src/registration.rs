//! Registering device memory. The provider calls the GPU's driver for that, which can block.

use std::ffi::c_int;
use std::mem::zeroed;
use std::ptr::NonNull;

use anyccl_hal::{MemoryApi, RdmaDevice};

use crate::Result;
use crate::exit::Visit;
use crate::object::Object;
use crate::sys::*;

pub const ACCESS: u64 = FI_SEND | FI_RECV;

/// Memory that its endpoint has yet to [adopt](crate::Endpoint::adopt).
pub struct Registration(pub(crate) Object<fid_mr>);

/// Registers device memory while other threads use the endpoint, whose domain is thread-safe.
pub struct DeviceRegistrar {
    pub(crate) domain: *mut fid_domain,
    pub(crate) key: u64,
    pub(crate) device: RdmaDevice,
}

impl DeviceRegistrar {
    /// It may block.
    ///
    /// # Safety
    ///
    /// The endpoint, which may be closed, outlives this call and its result. The memory is the
    /// device's, and stays allocated for as long as it is registered.
    pub unsafe fn register(self, memory: NonNull<[u8]>) -> Result<Registration> {
        let _visit = Visit::begin()?;
        let bytes = libc::iovec { iov_base: memory.as_ptr().cast(), iov_len: memory.len() };
        let (iface, device) = name_of(self.device);
        // SAFETY: the caller's promise, and zero is valid for the other attributes.
        unsafe {
            let first = fi_mr_attr {
                mr_iov: &raw const bytes,
                iov_count: 1,
                access: ACCESS,
                requested_key: self.key,
                iface,
                device,
                ..zeroed()
            };
            // Later versions have more members, for which the second one has zeros.
            let (attributes, regattr) = ([first, zeroed()], (*(*self.domain).mr).regattr);
            let open =
                |new| regattr(self.domain.cast(), attributes.as_ptr(), FI_HMEM_DEVICE_ONLY, new);
            Object::open("fi_mr_regattr", open).map(Registration)
        }
    }
}

/// A device's `iface` and `device`.
fn name_of(RdmaDevice { api, index }: RdmaDevice) -> (c_int, u64) {
    match api {
        MemoryApi::Cuda => (FI_HMEM_CUDA, index.into()),
        MemoryApi::Rocm => (FI_HMEM_ROCR, index.into()),
        MemoryApi::LevelZero(driver) => (FI_HMEM_ZE, u64::from(driver) << 16 | u64::from(index)),
    }
}
