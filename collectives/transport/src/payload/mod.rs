//! Where a message's bytes travel. Its header always takes a slot of the link's ring.

pub(crate) mod cma;
mod pool;
mod protocol;
pub(crate) mod reference;

pub(crate) use pool::PoolAccess;
pub use pool::{NodePool, PoolBuffer};
pub use protocol::{
    Backing, CMA_BYTES, Capabilities, Origin, Protocol, SLOT_BYTES, ZERO_COPY_BYTES,
    choose_protocol,
};
