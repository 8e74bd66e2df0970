//! The path that every collective, send and receive takes.

use crate::failure::Result;
use crate::group;
use crate::request::Request;

impl Request<'_> {
    /// Makes the call, or lists it in this thread's group. Taking `self` would cost a copy of it.
    #[inline(always)]
    pub fn submit(&mut self) -> Result<()> {
        if group::is_open() {
            return group::defer(self);
        }
        self.read_scalar()?;
        // SAFETY: `new` was promised the buffers.
        Ok(unsafe { self.communicator().submit(&self.call, self.stream()) }?)
    }
}
