//! Polling calls to their ends.

mod batch;
mod completion;
mod engine;
mod task;
mod thread;

pub use batch::Batch;
pub use completion::{OnEnd, SharedEnd};
pub use engine::{Engine, Urgency};
pub use task::Task;
pub use thread::Progress;
