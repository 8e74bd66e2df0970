//! What ends with a context.

use crate::{event, ipc, memory, module, stream};

pub fn reclaim(context: usize) {
    ipc::reclaim(context);
    memory::reclaim(context);
    stream::reclaim(context);
    event::reclaim(context);
    module::reclaim(context);
}
