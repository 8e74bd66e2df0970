//! The calls of `with_rust.c`, through the typed API. Any failure ends the process.

use std::cell::RefCell;
use std::ffi::c_int;
use std::slice;

use anyccl::{Call, Communicator, ReduceOp};

thread_local! {
    static COMM: RefCell<Option<Communicator>> = const { RefCell::new(None) };
}

#[inline]
fn with_comm(call: impl FnOnce(&Communicator) -> anyccl::Result<()>) {
    COMM.with_borrow(|comm| call(comm.as_ref().expect("the loop has joined"))).expect("a call");
}

#[unsafe(no_mangle)]
extern "C" fn library_start(rank: &mut c_int, ranks: &mut c_int) {
    let comm = Communicator::from_env().expect("joining");
    (*rank, *ranks) = (comm.rank() as c_int, comm.size() as c_int);
    COMM.set(Some(comm));
}

#[unsafe(no_mangle)]
extern "C" fn library_stop() {
    COMM.take();
}

#[unsafe(no_mangle)]
extern "C" fn rust_barrier() {
    with_comm(Communicator::barrier);
}

/// # Safety
///
/// `send` and `recv` have `count` elements each, and are the same or apart.
#[unsafe(no_mangle)]
unsafe extern "C" fn rust_sum(send: *const f32, recv: *mut f32, count: usize, is_async: bool) {
    // SAFETY: the caller's promise. The call has ended when this returns.
    let output = unsafe { slice::from_raw_parts_mut(recv, count) };
    // SAFETY: likewise.
    let input = (send != recv).then(|| unsafe { slice::from_raw_parts(send, count) });
    with_comm(|comm| match (input, is_async) {
        (None, false) => comm.all_reduce(output, ReduceOp::Sum),
        (Some(input), false) => comm.all_reduce((input, output), ReduceOp::Sum),
        (None, true) => Ok(comm.start(Call::all_reduce(output, ReduceOp::Sum)).wait().map(drop)?),
        (Some(input), true) => {
            Ok(comm.start(Call::all_reduce((input, output), ReduceOp::Sum)).wait().map(drop)?)
        }
    });
}
