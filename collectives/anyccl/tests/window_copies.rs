//! Safe code can race on a window, so no plain copy may touch one.
//!
//! No run can show that such a race is undefined. So this program has a `memcpy` of its own, which is
//! what a plain copy of a length that varies becomes.

mod common;

use std::ffi::c_void;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyccl::raw::Access;
use anyccl::{Communicator, Config, Stream};

const BYTES: usize = 70_001;

/// Where each rank has the window of rank 0, or zero.
static WATCHED: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];
static PLAIN_COPIES: AtomicUsize = AtomicUsize::new(0);

#[unsafe(no_mangle)]
unsafe extern "C" fn memcpy(to: *mut c_void, from: *const c_void, bytes: usize) -> *mut c_void {
    for start in &WATCHED {
        let start = start.load(Relaxed);
        let is_inside = |address: usize| start != 0 && address.wrapping_sub(start) < BYTES;
        if is_inside(to.addr()) || is_inside(from.addr()) {
            PLAIN_COPIES.fetch_add(1, Relaxed);
        }
    }
    // SAFETY: its contract is the weaker.
    unsafe { libc::memmove(to, from, bytes) }
}

fn race(comm: &Communicator) {
    let (window, stream) =
        (comm.create_window(BYTES).unwrap(), Stream::new(comm.device()).unwrap());
    let start = window.view(0).map_or(0, |view| view.as_ptr().addr());
    WATCHED[comm.rank()].store(start, Relaxed);
    window.barrier().unwrap();
    let put_and_get = |value: u8| {
        for bytes in [1, 13, 100, 5000, BYTES - 7].repeat(4) {
            let (offset, own, mut seen) =
                (value as usize % 7, vec![value; bytes], vec![0u8; bytes]);
            window.put(&own, 0, offset).unwrap();
            let put = Access::Put { source: own.as_ptr(), bytes, peer: 0, offset, signal: None };
            // SAFETY: the source outlives the wait for the stream.
            unsafe { window.submit(put, Some(&stream)) }.and(stream.synchronize()).unwrap();
            window.get(&mut seen, 0, offset).unwrap();
            assert!(seen.iter().all(|byte| byte.count_ones() == 1), "each is one that was put");
        }
    };
    std::thread::scope(|threads| {
        threads.spawn(|| put_and_get(1 << comm.rank()));
        put_and_get(16 << comm.rank());
    });
    window.barrier().unwrap();
    if comm.rank() == 0 {
        assert_eq!(PLAIN_COPIES.load(Relaxed), 0);
        let (mut seen, bytes) = ([0u8; 100], std::hint::black_box(100));
        // SAFETY: both are that long, and the puts have ended.
        unsafe {
            window.view(0).unwrap().as_ptr().copy_to_nonoverlapping(seen.as_mut_ptr(), bytes)
        };
        std::hint::black_box(seen);
        assert_eq!(PLAIN_COPIES.swap(0, Relaxed), 1, "a plain copy is noticed");
    }
    WATCHED[comm.rank()].store(0, Relaxed);
}

#[test]
fn puts_and_gets_that_race_make_no_plain_copy() {
    for transport in common::transports() {
        let config = Config::new().backend("host").interfaces("lo").transport(transport);
        let comms = config.timeout(Duration::from_secs(60)).connect_all(2).unwrap();
        std::thread::scope(|ranks| comms.iter().for_each(|comm| drop(ranks.spawn(|| race(comm)))));
    }
}
