//! A whole call as commands of a stream, for a device that has no kernel that waits.

use crate::DataType;

/// One command. Addresses are the device's, of pinned or mapped memory.
#[derive(Debug)]
pub enum RoundStep {
    /// Holds later steps until a word of 32 bits equals this. No abort of the stream ends that.
    Wait(u64, u32),
    /// A write must follow, which also makes later launches see the host's memory afresh.
    Launch(RoundLaunch),
    /// Stores 64 bits at once. Whoever sees them also sees what the earlier steps wrote.
    Write(u64, u64),
}

/// One launch of a round's kernel in `anyccl-kernels`.
#[derive(Debug)]
pub struct RoundLaunch {
    /// Which kernel.
    pub data_type: DataType,
    /// What its one argument points to.
    pub table: Vec<u64>,
    /// The height of its grid.
    pub rows: u32,
    /// How many work items its longest row could use.
    pub items: usize,
    /// Device memory to which the stream first copies the table, for a grid that would read it too often.
    pub staging: Option<u64>,
}
