//! What a steady call costs in the driver, and that the checks behind those few calls still hold.

use std::ptr::{null, null_mut};

use anyccl::Collective::{self, AllGather, AllReduce, AllToAll, Recv, ReduceScatter, Send};
use anyccl::{Stream, raw};
use cudarc::driver::{result, sys};
use emulated_scenario::{passes, passes_with};

use crate::rocm::set_device;
use crate::support::*;

const RANKS: usize = 2;
const COUNT: usize = 64;
pub const PIECE: usize = 2 << 20;

/// The driver calls of each rank besides its one launch, on all threads, until the kernels have ended.
fn cost(rank: &Rank<'_>, calls: &[raw::Call<'_>]) -> u64 {
    let counter = |name| loaded_counter(&rank.comm.device().info().backend, name);
    let once = || {
        rank.meet();
        let [driver_calls, commands, kernels, allocations] =
            ["driver_calls", "commands", "kernels", "allocations"].map(counter);
        rank.meet();
        rank.enqueue(calls).unwrap();
        assert!(eventually(|| counter("kernels") == kernels + RANKS as u64));
        rank.meet();
        let made = (counter("driver_calls") - driver_calls).div_ceil(RANKS as u64);
        let is_steady = [counter("commands") - commands, counter("allocations") - allocations]
            == [RANKS as u64, 0];
        rank.meet();
        rank.stream.synchronize().unwrap();
        is_steady.then_some(made - 1)
    };
    // The first opens links. A stall of a second, on a busy machine, has the device's health checked.
    (0..4).filter_map(|_| once()).min().expect("a call that only launches")
}

fn pair(rank: &Rank<'_>, collective: Collective, [a, b]: [*mut u8; 2]) -> [raw::Call<'static>; 2] {
    let own = a.wrapping_add(rank.number() * COUNT * 4);
    let (send, recv) = match collective {
        AllGather => (own, a),
        ReduceScatter => (a, own),
        _ => (a, a),
    };
    [call(collective, send, recv, COUNT), call(collective, a, b, COUNT)]
}

fn buffers<const N: usize>(rank: &mut Rank<'_>) -> [*mut u8; N] {
    [(); N].map(|()| rank.upload(&pattern(rank.number(), RANKS * COUNT)))
}

/// Reserves four pieces and maps the first `mapped`, as PyTorch's expandable segments do.
pub fn segment(device: usize, mapped: usize, is_open: bool) -> *mut u8 {
    // SAFETY: zeros are valid for both structs, and the memory is never freed.
    unsafe {
        let mut how: sys::CUmemAllocationProp = std::mem::zeroed();
        how.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        how.location.type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
        how.location.id = device as i32;
        how.requestedHandleTypes =
            sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let (access, mut start) = (sys::CUmemAccessDesc { location: how.location, flags }, 0);
        sys::cuMemAddressReserve(&mut start, 4 * PIECE, 0, 0, 0).result().unwrap();
        for address in (start..).step_by(PIECE).take(mapped) {
            let mut handle = 0;
            sys::cuMemCreate(&mut handle, PIECE, &how, 0).result().unwrap();
            sys::cuMemMap(address, PIECE, 0, handle, 0).result().unwrap();
            sys::cuMemRelease(handle).result().unwrap();
            if is_open {
                sys::cuMemSetAccess(address, PIECE, &access, 1).result().unwrap();
            }
        }
        start as *mut u8
    }
}

#[track_caller]
pub fn assert_refused(outcome: anyccl::Result<()>, words: &str) {
    let error = outcome.unwrap_err();
    assert!(error.to_string().contains(words), "{error}");
}

#[test]
fn a_call_makes_four_driver_calls_besides_its_launch_and_seven_with_no_context() {
    passes(|| {
        on_ranks(&config(), &["cuda"; RANKS], |rank| {
            let buffers = buffers(rank);
            for most in [7, 4] {
                for collective in [AllReduce, AllGather, ReduceScatter, AllToAll] {
                    for call in pair(rank, collective, buffers) {
                        let made = cost(rank, &[call]);
                        assert!(made <= most, "{collective}: {made}");
                    }
                }
                assert_eq!(result::ctx::get_current().unwrap().is_some(), most == 4);
                make_current(rank.number());
            }
        });
    });
}

/// Every thread starts with device 0, so each rank is given the other's.
#[test]
fn so_does_one_on_hip() {
    passes(|| {
        on_ranks(&config(), &["rocm"; RANKS], |rank| {
            let buffers = buffers(rank);
            for (most, device) in [(7, 1 - rank.number()), (4, rank.number())] {
                set_device(device);
                for call in [AllReduce, AllGather, ReduceScatter, AllToAll]
                    .map(|it| pair(rank, it, buffers))
                    .concat()
                {
                    let made = cost(rank, &[call]);
                    assert!(made <= most, "{made}");
                }
            }
        });
    });
}

#[test]
fn a_group_adds_one_for_each_buffer() {
    group_costs_its_buffers("cuda", make_current);
    group_costs_its_buffers("rocm", set_device);
}

fn group_costs_its_buffers(backend: &str, make_current: fn(usize)) {
    passes(|| {
        on_ranks(&config(), &[backend; RANKS], |rank| {
            make_current(rank.number());
            let ([a, b, c], peer) = (buffers(rank), 1 - rank.number());
            let mut calls = vec![sum(c, COUNT), sum(c, 1)];
            for offset in [0, 4, 8, 12] {
                calls.push(message(Send, a.wrapping_add(offset), 1, peer));
                calls.push(message(Recv, b.wrapping_add(offset), 1, peer));
            }
            assert_eq!(cost(rank, &calls), 2 + 3);
        });
    });
}

#[test]
fn memory_that_is_mapped_in_pieces_costs_one_more_where_a_buffer_spans_two() {
    passes(|| {
        on_ranks(&config(), &["cuda"; RANKS], |rank| {
            make_current(rank.number());
            let start = segment(rank.number(), 2, true);
            let [second, across] = [PIECE, PIECE - 32].map(|offset| start.wrapping_add(offset));
            assert_eq!(cost(rank, &[call(AllReduce, start, second, COUNT)]), 4);
            assert_eq!(cost(rank, &[call(AllReduce, start, across, COUNT)]), 5);
        });
    });
}

#[test]
fn such_memory_is_refused_where_it_is_not_mapped_or_not_open_to_the_device() {
    passes(|| {
        on_ranks(&config(), &["cuda"], |rank| {
            let [own, closed, other] =
                [segment(0, 2, true), segment(0, 1, false), segment(1, 1, true)];
            for current in [None, Some(0), Some(1)] {
                current.into_iter().for_each(make_current);
                let last = own.wrapping_add(2 * PIECE - 8);
                rank.run(&sum(last, 2), true).unwrap();
                assert_refused(rank.run(&sum(last, 3), true), "past the end");
                assert_refused(rank.enqueue(&[sum(last, 2), sum(last, 3)]), "past the end");
                for buffer in [closed, other, own.wrapping_add(3 * PIECE)] {
                    assert_refused(rank.run(&sum(buffer, 1), true), "cannot reach");
                }
            }
        });
    });
}

#[test]
fn a_group_checks_each_call_on_a_buffer_that_it_has_seen() {
    passes(|| {
        on_ranks(&config(), &["cuda"], |rank| {
            let [buffer] = buffers(rank);
            let after = |call| rank.enqueue(&[sum(buffer, 1), call]);
            assert_refused(after(sum(buffer, RANKS * COUNT + 1)), "past the end");
            assert_refused(after(sum(buffer.wrapping_add(9), 1)), "not aligned");
        });
    });
}

#[test]
fn a_call_after_a_reset_is_refused_even_if_its_buffer_is_back() {
    passes(|| {
        on_ranks(&config(), &["cuda"], |rank| {
            make_current(0);
            // SAFETY: it is the legacy stream, and no buffer is used after the reset that ends it.
            unsafe {
                let stream = Stream::from_native(rank.comm.device(), null_mut()).unwrap();
                let submit = || {
                    let buffer = result::malloc_sync(4).unwrap() as *mut u8;
                    rank.comm.submit(&sum(buffer, 1), Some(&stream))
                };
                submit().and_then(|()| stream.synchronize()).unwrap();
                sys::cuDevicePrimaryCtxReset_v2(0).result().unwrap();
                make_current(0);
                assert_refused(submit(), "CUDA_ERROR_CONTEXT_IS_DESTROYED");
            }
        });
    });
}

#[test]
fn another_contexts_stream_is_refused_even_if_it_has_a_familiar_handle() {
    passes(|| {
        on_ranks(&config(), &["cuda"], |rank| {
            let create = |device| {
                make_current(device);
                result::stream::create(result::stream::StreamKind::NonBlocking).unwrap()
            };
            let (device, nothing) = (rank.comm.device(), call(AllReduce, null(), null_mut(), 0));
            let foreign = create(1);
            // SAFETY: the stream is never destroyed, and the call has no buffers.
            unsafe {
                let wrap = || Stream::from_native(device, foreign.cast());
                assert_refused(wrap().map(drop), "of another device or CUDA context");
                // Nobody can tell whose it is during a capture, after which its handle is familiar.
                let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
                sys::cuStreamBeginCapture_v2(foreign, mode).result().unwrap();
                drop(wrap().unwrap());
                sys::cuStreamEndCapture(foreign, &mut null_mut()).result().unwrap();
                let used = wrap().and_then(|stream| rank.comm.submit(&nothing, Some(&stream)));
                assert_refused(used, "of another device or CUDA context");
            }
            rank.run(&nothing, true).unwrap();
        });
    });
}

#[test]
fn a_small_all_reduce_on_eight_intel_gpus_takes_two_launches_and_few_driver_calls() {
    const GPUS: usize = 8;
    passes_with(&[("EMULATED_DEVICES", "8")], || {
        on_ranks(&config(), &["xpu"; GPUS], |rank| {
            let call = sum(rank.upload(&pattern(rank.number(), 1024)), 1024);
            let enqueue = || rank.enqueue(std::slice::from_ref(&call)).unwrap();
            // The first call opens links.
            rank.run(&call, true).unwrap();
            // Rank 0 goes first, since it would also ask about the other ranks' events.
            let once = |_| {
                rank.meet();
                let [calls, kernels] = ["own_driver_calls", "kernels"].map(xpu_counter);
                (rank.number() == 0).then(enqueue);
                let made = xpu_counter("own_driver_calls") - calls;
                rank.meet();
                (rank.number() != 0).then(enqueue);
                rank.stream.synchronize().unwrap();
                rank.meet();
                (made, xpu_counter("kernels") - kernels)
            };
            let costs: Vec<_> = (0..8).map(once).collect();
            let (calls, kernels) = *costs.iter().min().unwrap();
            if rank.number() == 0 {
                assert!(calls <= 56, "{costs:?}");
                assert_eq!(kernels, 2 * GPUS as u64);
            }
        });
    });
}
