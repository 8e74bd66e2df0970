//! Calls in a stream's order, and what happens to the stream when one fails.

mod acknowledgement;
mod gate;
mod hold;
mod observer;
mod ordered;
mod predecessors;
mod registry;
mod streamless;

pub use acknowledgement::Acknowledgement;
pub use gate::{Counters, Gate, GateWords, STAGING_BYTES};
pub use hold::Hold;
pub use observer::{Listening, Observer};
pub use ordered::{Claim, OrderedStream};
pub use predecessors::{Predecessor, Predecessors};
pub use registry::StreamId;
pub use streamless::StreamlessCall;
