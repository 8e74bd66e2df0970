//! A reduction within one rank, which a group queues behind its other calls.

use anyccl::DataType;
use anyccl::hal::Operator;

use crate::failure::Result;
use crate::handle::Lease;
use crate::stream::anycclStream;

/// Its buffers are valid until it has run.
pub struct LocalReduction {
    pub stream: Lease<anycclStream>,
    pub target: *mut u8,
    pub source: *const u8,
    pub count: usize,
    pub how: (DataType, Operator),
}

impl LocalReduction {
    pub fn check(&self) -> Result<()> {
        Ok(self.stream.0.check_reduction(self.target, self.source, self.count, self.how)?)
    }

    pub fn queue(&self) -> Result<()> {
        // SAFETY: whoever made it was promised the buffers.
        Ok(unsafe { self.stream.0.reduce_into(self.target, self.source, self.count, self.how) }?)
    }
}
