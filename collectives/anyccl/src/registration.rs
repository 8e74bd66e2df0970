//! Registered buffers.

use std::num::NonZeroU64;
use std::sync::Arc;

use anyccl_os::Local;

use crate::{Communicator, Error, Memory, Result};

/// While it lasts, GPU peers that can map a buffer read large messages straight from it. It changes no
/// result, and does nothing where that is not possible. Dropping it is local, and does not wait.
#[must_use = "dropping it ends the registration"]
pub struct Registration(Local<Option<anyccl_exec::Registration>>);

impl Communicator {
    /// Registers memory that this rank's device has [allocated](crate::Device::allocate). The peers make no
    /// call for it, and need not register theirs. The memory is freed only once they have unmapped it.
    pub fn register(&self, memory: &Arc<Memory>) -> Result<Registration> {
        Error::check_not_forked(self.context.origin)?;
        self.device().require_same("rank", memory.device(), "memory")?;
        let (bytes, owner) = ((memory.as_ptr(), memory.bytes()), memory.clone());
        // SAFETY: it is a whole allocation on this device, which the owner keeps.
        let inner =
            unsafe { anyccl_exec::Registration::of_allocation(&self.context, bytes, owner) };
        Ok(Registration(Local::new(inner)))
    }

    /// As [`register`](Self::register), for `bytes` of the application's own memory. Only memory from
    /// `cuMemCreate` that can be exported as a file descriptor gains from it.
    ///
    /// # Safety
    ///
    /// The range is not freed or mapped anew while the registration lasts. Nor is it while a call that was
    /// made meanwhile is pending, or is in a graph.
    pub unsafe fn register_raw(&self, start: *const u8, bytes: usize) -> Result<Registration> {
        Error::check_not_forked(self.context.origin)?;
        let overflow = || Error::InvalidArgument("the size overflows the address space".into());
        let range = start.addr()..start.addr().checked_add(bytes).ok_or_else(overflow)?;
        // SAFETY: the caller's promise.
        let inner = unsafe { anyccl_exec::Registration::of_buffer(&self.context, range) };
        Ok(Registration(Local::new(inner)))
    }
}

impl Registration {
    /// What its peers know their mappings of it by, if they have any.
    pub(crate) fn id(&self) -> Option<NonZeroU64> {
        self.0.as_ref().map(|it| it.id)
    }
}

impl std::fmt::Debug for Registration {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Registration").field(&*self.0).finish()
    }
}
