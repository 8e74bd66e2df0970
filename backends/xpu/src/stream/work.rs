//! What a stream can be given to do.

use level_zero_sys::ze_command_list_handle_t;

use super::count::Count;
use crate::call::Outcome;
use crate::event::SharedEvent;
use crate::intel::MemoryCommands;

/// Appends a command to a list, which no other thread uses meanwhile. It is kept until that has run.
pub type Append = Box<dyn Fn(ze_command_list_handle_t) -> Outcome + Send>;

/// A [`RoundStep`](anyccl_hal::RoundStep) that is ready to be appended.
pub enum Step {
    Wait(u64, u32),
    Launch(Append),
    Write(u64, u64),
}

/// What one submission does.
pub enum Work {
    Command(Append),
    /// The relay stores the count.
    Signal(Count),
    /// The device stores the count, and zero in the word after it.
    Write(Count, MemoryCommands),
    /// With the commands the device watches the counter, and otherwise the relay does.
    Wait(Count, Option<MemoryCommands>),
    WaitEvent(SharedEvent),
    /// A call's rounds, with a word of an allocation that they use.
    Rounds(Vec<Step>, u64, MemoryCommands),
    /// Nothing, so that its event stands for the earlier work. Even a failed stream takes it.
    Mark,
}
