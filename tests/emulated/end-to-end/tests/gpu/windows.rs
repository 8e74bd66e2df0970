//! Windows in device memory.

use std::time::Duration;

use anyccl::raw::Access;
use anyccl::{Error, Transport};
use emulated_scenario::passes;

use crate::support::*;

#[test]
fn only_a_device_of_the_same_vendor_gets_a_pointer() {
    passes(|| {
        on_ranks(&config(), &["cuda", "cuda", "xpu", "xpu"], |rank| {
            let (window, own) = (rank.comm.create_window(4).unwrap(), rank.number());
            window.put(&[own as u32], own, 0).unwrap();
            window.barrier().unwrap();
            let twin = window.view(own ^ 1).unwrap();
            assert_eq!(rank.download::<u32>(twin.as_ptr(), 1), [own as u32 ^ 1]);
            let Err(Error::Unsupported(why)) = window.view(own ^ 2) else { panic!() };
            assert!(why.contains("its backend is"), "{why}");
            rank.meet();
        });
    });
}

#[test]
fn a_transfer_may_be_larger_than_the_staging_memory() {
    const COUNT: usize = (9 << 20) / 4 + 1;
    for backends in [["cuda", "cuda"], ["cuda", "xpu"]] {
        passes(|| {
            on_ranks(&config(), &backends, |rank| {
                let (bytes, peer) = (4 * COUNT, 1 - rank.number());
                let window = rank.comm.create_window(bytes).unwrap();
                for (turn, on_stream) in [false, true].into_iter().enumerate() {
                    let sent = pattern(2 * turn + peer, COUNT);
                    let (source, mut back) = (rank.upload(&sent), vec![0u32; COUNT]);
                    let (destination, stream) =
                        (back.as_mut_ptr().cast(), on_stream.then_some(&rank.stream));
                    // SAFETY: both buffers outlive the calls.
                    unsafe {
                        let put = Access::Put { source, bytes, peer, offset: 0, signal: Some(0) };
                        window.submit(put, stream).unwrap();
                        window
                            .submit(Access::Get { destination, bytes, peer, offset: 0 }, stream)
                            .unwrap();
                    }
                    rank.stream.synchronize().unwrap();
                    window.barrier().unwrap();
                    assert!(back == sent);
                    assert_eq!(window.signals(0), Ok(turn as u64 + 1));
                    rank.meet();
                }
            });
        });
    }
}

#[test]
fn a_failed_wait_releases_its_stream() {
    for (backend, transport) in
        GPUS.into_iter().zip([Transport::Shm, Transport::Tcp, Transport::Shm])
    {
        passes(|| {
            let config = config().transport(transport).timeout(Duration::from_secs(20));
            on_ranks(&config, &[backend, "host"], |rank| {
                let window = rank.comm.create_window(4).unwrap();
                window.enqueue_wait(0, 1, &rank.stream).unwrap();
                rank.meet();
                if rank.number() == 1 {
                    rank.comm.abort();
                }
                let outcome = rank.stream.synchronize();
                assert!(matches!(outcome, Err(Error::Remote(_) | Error::Aborted)), "{outcome:?}");
                rank.meet();
            });
        });
    }
}

/// The owner's thread copies on a stream of its own, while the program's waits for the put.
#[test]
fn a_stream_may_wait_for_a_put_that_goes_through_the_owners_thread() {
    passes(|| {
        on_ranks(&config(), &["cuda", "host"], |rank| {
            let window = rank.comm.create_window(4).unwrap();
            if rank.number() == 0 {
                window.enqueue_wait(0, 1, &rank.stream).unwrap();
            }
            rank.meet();
            if rank.number() == 1 {
                let source = 7u32.to_ne_bytes();
                let put = Access::Put {
                    source: source.as_ptr(),
                    bytes: 4,
                    peer: 0,
                    offset: 0,
                    signal: Some(0),
                };
                // SAFETY: it blocks, and the source outlives it.
                unsafe { window.submit(put, None) }.unwrap();
            } else {
                assert_eq!(rank.download::<u32>(window.view(0).unwrap().as_ptr(), 1), [7]);
            }
            window.barrier().unwrap();
        });
    });
}
