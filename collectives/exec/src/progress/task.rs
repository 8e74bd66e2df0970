use std::task::Poll;

use anyccl_transport::Watch;

use crate::{RankContext, Result};

/// The CPU's part in a call. No method waits for a peer, so that one thread can serve any number of
/// tasks. Only a call that fails waits, until the ranks have found the root cause.
pub trait Task: Send {
    /// Its rank.
    fn context(&self) -> &RankContext;

    /// What a message calls it.
    fn name(&self) -> &'static str;

    /// Equal for tasks that can only run in the order in which they were made.
    fn queue_address(&self) -> Option<usize> {
        None
    }

    /// Does what it can. It is not polled again once it is ready.
    fn poll(&mut self, watch: &mut Watch) -> Poll<Result<()>>;

    /// Gives the call up after an error, and says whether its caller may have the buffers back. It is
    /// asked again until it says so.
    fn abort(&mut self, _watch: &Watch) -> bool {
        true
    }

    /// Fails the call if its device is known to be lost. It is for rounds that wait for the device.
    fn notice_loss(&self, _watch: &Watch) -> Result<()> {
        Ok(())
    }
}
