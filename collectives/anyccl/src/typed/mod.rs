//! The safe, typed calls, on top of [`raw`](crate::raw).

mod buffers;
mod call;
mod element;
mod group;
mod measure;
mod pending;

pub use buffers::{Buffers, Readable, Writable};
pub use call::Call;
pub use element::{Element, F8E4M3, F8E5M2};
pub use group::Group;
pub use pending::{Failed, Pending};
