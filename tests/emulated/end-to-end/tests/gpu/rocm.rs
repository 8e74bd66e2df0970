//! Where HIP differs from CUDA.

use std::alloc::{Layout, alloc};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use anyccl::hal::{Interconnect, MemoryKind};
use anyccl::raw::Access;
use anyccl::{Device, Runner, Stream, Transport};
use emulated_graph::{Graph, vendor_call};
use emulated_scenario::{aborts, passes, passes_with};

use crate::driver_calls::assert_refused;
use crate::peer_access::{check_sums, direct_peers, with_one_visible_gpu};
use crate::support::*;

/// Calls HIP as the application.
#[track_caller]
fn hip(function: &str, arguments: &[usize]) {
    // SAFETY: the tests pass what each function takes.
    assert_eq!(unsafe { vendor_call("rocm", function, arguments) }, 0, "{function}");
}

/// The same for a function that first takes a place for its result.
#[track_caller]
fn hip_make(function: &str, arguments: &[usize]) -> usize {
    let mut made = 0;
    hip(function, &[&[&raw mut made as usize], arguments].concat());
    made
}

pub fn set_device(device: usize) {
    hip("hipSetDevice", &[device]);
}

fn open(index: usize) -> Device {
    Device::open(&config().backend("rocm").device(index)).unwrap()
}

#[test]
fn auto_takes_rocm_after_cuda_and_before_xpu() {
    let backend = || Device::open(&config().backend("auto")).unwrap().info().backend.clone();
    passes(|| assert_eq!(backend(), "cuda"));
    passes_with(&[("CUDA_VISIBLE_DEVICES", "")], || assert_eq!(backend(), "rocm"));
}

#[test]
fn device_0_counts_as_chosen_only_if_the_application_has_used_it() {
    let chosen = || Device::open(&config().backend("rocm")).unwrap().info().index;
    let last_rank = [("LOCAL_RANK", "2"), ("EMULATED_DEVICES", "3")];
    passes_with(&last_rank, || {
        let _ours = open(0);
        assert_eq!(chosen(), 2);
        set_device(1);
        assert_eq!(chosen(), 1);
    });
    passes_with(&last_rank, || {
        hip_make("hipMalloc", &[4]);
        assert_eq!(chosen(), 0);
    });
}

/// The backend finds peer access enabled already, which is an error of HIP's.
#[test]
fn calls_leave_the_threads_device_and_its_last_error_alone() {
    passes(|| {
        let devices = [0, 1].map(open);
        set_device(1);
        let memory = devices[1].allocate(4).unwrap();
        // SAFETY: the memory outlives its imports, which nothing uses.
        unsafe {
            let export = devices[1].hal().export(memory.as_ptr().as_mut().unwrap().into()).unwrap();
            (0..2).for_each(|_| _ = devices[0].hal().import(&export).unwrap());
        }
        hip("hipGetLastError", &[]);
        assert_eq!(hip_make("hipGetDevice", &[]), 1);
    });
}

#[test]
fn a_wait_compares_across_the_wrap() {
    passes(|| {
        let (device, stream) = (open(0), Stream::new(&open(0)).unwrap());
        let word = device.hal().allocate(4, MemoryKind::Pinned).unwrap().as_ptr().cast();
        for (short, wanted, enough) in [(u32::MAX, 1, 1), (u32::MAX - 2, u32::MAX, 3)] {
            // SAFETY: the word is aligned, is never freed, and is accessed atomically.
            let counter = unsafe { AtomicU32::from_ptr(word) };
            counter.store(short, Ordering::Release);
            // SAFETY: as above.
            unsafe { device.hal().wait(word, wanted, stream.handle()) }.unwrap();
            std::thread::sleep(Duration::from_millis(50));
            assert!(!stream.is_idle().unwrap());
            counter.store(enough, Ordering::Release);
            assert!(eventually(|| stream.is_idle().unwrap()));
        }
    });
}

#[test]
fn dropping_a_stream_waits_for_no_queue_and_it_is_used_again() {
    passes_with(&[("GPU_MAX_HW_QUEUES", "1")], || {
        let device = open(0);
        assert_eq!(device.hal().hardware_queues(), Some(1));
        let held = Stream::new(&device).unwrap();
        let hold = Hold::new(&held);
        for _ in 0..20 {
            // SAFETY: it has no work, and no other user.
            unsafe { device.hal().destroy_stream(device.hal().create_stream().unwrap()) }.unwrap();
        }
        assert_eq!(loaded_counter("rocm", "live_streams"), 2);
        hold.open();
    });
}

#[test]
fn a_free_after_a_reset_spares_the_applications_memory() {
    passes(|| {
        let ours = open(0).allocate(4).unwrap();
        hip("hipDeviceReset", &[]);
        // The first takes the place of the backend's slab.
        let [_, theirs] = [64 << 10, 4].map(|bytes| hip_make("hipMalloc", &[bytes]));
        assert_eq!(theirs, ours.as_ptr().addr());
        // SAFETY: the backend must refuse it.
        let freed = unsafe {
            ours.device().hal().free(ours.as_ptr().as_mut().unwrap().into(), MemoryKind::Device)
        };
        assert_refused(freed.map_err(Into::into), "hipDeviceReset");
        hip("hipFree", &[ours.as_ptr().addr()]);
        on_ranks(&config(), &["rocm"; 2], check_sums);
    });
}

#[test]
fn without_ipc_processes_use_host_memory() {
    with_one_visible_gpu("rocm", &[("EMULATED_IPC", "0")], [&[]; 3]);
}

#[test]
fn radeons_share_memory_only_with_themselves() {
    passes_with(&[("EMULATED_AMD_CHIP", "gfx1100"), ("EMULATED_XGMI", "0")], || {
        let [first, second, twin] = [0, 1, 0].map(open);
        assert_eq!(first.hal().can_access_peer(second.info()), Ok(false));
        let memory = first.allocate(4).unwrap();
        // SAFETY: the memory outlives its import, which nothing uses.
        unsafe {
            let export = first.hal().export(memory.as_ptr().as_mut().unwrap().into()).unwrap();
            let refused = second.hal().import(&export).map(drop);
            assert_refused(refused.map_err(Into::into), "while a kernel runs");
            twin.hal().import(&export).unwrap();
        }
    });
}

/// The flags are `hipHostMalloc`'s and `hipHostRegister`'s, beside portable and mapped.
#[test]
fn host_memory_is_uncached_on_gfx950_if_hip_can_do_that() {
    const ACCESS_FLAGS: u32 = 16;
    const UNCACHED: [usize; 2] = [1 << 28, 1 << 31];
    const FINE_GRAINED: [usize; 2] = [1 << 30, 0];
    for (chip, version, failures, expected) in [
        ("gfx950", "70000000", "", UNCACHED),
        // The backend's own slab comes first.
        ("gfx950", "70000000", "hipHostMalloc:2:2,hipHostRegister:1:1", FINE_GRAINED),
        ("gfx950", "60100000", "", FINE_GRAINED),
        ("gfx942", "70000000", "", FINE_GRAINED),
    ] {
        let variables = [
            ("EMULATED_AMD_CHIP", chip),
            ("EMULATED_DRIVER_VERSION", version),
            ("EMULATED_FAIL", failures),
        ];
        passes_with(&variables, || {
            let (device, pages) = (open(0), Layout::from_size_align(1 << 16, 1 << 16).unwrap());
            let allocated = device.hal().allocate(4, MemoryKind::Pinned).unwrap();
            // SAFETY: they are whole pages, which are never freed.
            let registered =
                unsafe { device.hal().map_host(NonNull::new(alloc(pages)).unwrap(), pages.size()) };
            let flags = [allocated, registered.unwrap()].map(|memory| {
                let mut flags = 0usize;
                let (which, place) = ([ACCESS_FLAGS], [&raw mut flags]);
                let (which, place) = (which.as_ptr() as usize, place.as_ptr() as usize);
                hip("hipDrvPointerGetAttributes", &[1, which, place, memory.as_ptr().addr()]);
                flags & !3
            });
            assert_eq!(flags, expected);
        });
    }
}

#[test]
fn a_chip_whose_kernels_need_a_later_hip_is_refused_by_name() {
    passes_with(
        &[("EMULATED_AMD_CHIP", "gfx1201"), ("EMULATED_DRIVER_VERSION", "60342134")],
        || {
            let opened = anyccl::Device::open(&config().backend("rocm"));
            assert_refused(opened.map(drop), "gfx1201 need HIP 6.4, and this is 6.3");
        },
    );
}

#[test]
fn the_links_are_xgmi_or_pcie() {
    for (xgmi, expected) in
        [("1", ("xGMI", Interconnect::Mesh, 64)), ("0", ("PCIe", Interconnect::Bus, 32))]
    {
        passes_with(&[("EMULATED_XGMI", xgmi)], || {
            let link = open(0).hal().peer_link(Some(open(1).info())).unwrap();
            assert_eq!(
                (link.name, link.interconnect, link.bytes_per_second / 1_000_000_000),
                expected
            );
        });
    }
}

/// A peer's kernel that read such a buffer would be a violation, as the last scenario shows.
#[test]
fn the_applications_memory_is_used_but_never_shared() {
    const BYTES: usize = 4 * MANY;
    passes(|| {
        on_ranks(&config(), &["rocm"; 2], |rank| {
            set_device(rank.number());
            let (buffer, input) =
                (hip_make("hipMalloc", &[BYTES]) as *mut u8, pattern(rank.number(), MANY));
            hip("hipMemcpy", &[buffer.addr(), input.as_ptr().addr(), BYTES, 1]);
            // SAFETY: the memory is never freed.
            let (_registration, export) = unsafe {
                let export =
                    rank.comm.device().hal().export_containing(buffer.as_mut().unwrap().into());
                (rank.comm.register_raw(buffer, BYTES).unwrap(), export)
            };
            assert_refused(export.map(drop).map_err(Into::into), "only between kernels");
            rank.run(&sum(buffer, MANY), true).unwrap();
            assert!(rank.download::<u32>(buffer, MANY) == sum_of_patterns(2, MANY));
            assert_eq!(direct_peers(&rank.comm), [1 - rank.number()]);
        });
    });
    aborts("coarse-grained", || {
        set_device(1);
        let peers = hip_make("hipMalloc", &[4]);
        set_device(0);
        on_ranks(&config(), &["rocm"; 2], |rank| {
            let own = rank.upload(&[0u32]);
            rank.run(&sum(if rank.number() == 0 { peers as _ } else { own }, 1), true)
        });
    });
}

/// The last call must follow a replay, although the stream of the call before that is gone.
#[test]
fn calls_stay_behind_a_replay_whatever_becomes_of_earlier_streams() {
    passes(|| {
        on_ranks(&config(), &["rocm", "host"], |rank| {
            let buffers = [1u32, 10, 100].map(|value| rank.upload(&[value]));
            let (calls, device) = (buffers.map(|buffer| sum(buffer, 1)), rank.comm.device());
            // SAFETY: the buffers outlive the rank, and are read only once the stream is idle.
            let run_on = |nth: usize, stream| {
                unsafe { rank.comm.submit(&calls[nth], Some(stream)) }.unwrap()
            };
            let (other, brief);
            if rank.number() == 0 {
                other = Stream::new(device).unwrap();
                let graph = Graph::capture(&rank.stream, || rank.enqueue(&calls[1..2])).unwrap();
                let native = hip_make("hipStreamCreateWithFlags", &[1]);
                // SAFETY: the wrapper is not used after the stream is destroyed.
                brief = unsafe { Stream::from_native(device, native as _) }.unwrap();
                run_on(0, &brief);
                hip("hipStreamDestroy", &[native]);
                let hold = Hold::new(&rank.stream);
                graph.launch(&rank.stream);
                run_on(2, &other);
                std::thread::sleep(Duration::from_millis(200));
                hold.open();
                other.synchronize().unwrap();
            } else {
                (0..3).for_each(|nth| run_on(nth, &rank.stream));
            }
            assert_eq!(buffers.map(|it| rank.download::<u32>(it, 1)[0]), [2, 20, 200]);
        });
    });
}

/// To destroy such a graph would wait for a hardware queue. The application makes two graphs here.
#[test]
fn the_graph_that_records_an_event_serves_the_next_communicator() {
    passes_with(&[("EMULATED_FAIL", "hipGraphInstantiateWithFlags:4:999")], || {
        for _ in 0..2 {
            on_ranks(&config(), &["rocm", "host"], |rank| {
                let (buffer, is_on_gpu) = (rank.upload(&[1u32]), rank.number() == 0);
                let call = || rank.enqueue(&[sum(buffer, 1)]);
                let graph = is_on_gpu.then(|| Graph::capture(&rank.stream, call).unwrap());
                call().unwrap();
                graph.map_or_else(|| call().unwrap(), |graph| graph.launch(&rank.stream));
                assert_eq!(rank.download::<u32>(buffer, 1), [4]);
            });
            assert!(eventually(|| loaded_counter("rocm", "live_handles") == 0));
        }
    });
}

/// HIP would run these copies on the peer's null stream, behind its wait for their signal.
#[test]
fn host_buffers_reach_a_window_whose_owners_null_stream_waits() {
    const BYTES: usize = (1 << 20) + 12;
    for (is_pinned, on_stream) in [(false, false), (false, true), (true, false), (true, true)] {
        passes(|| {
            on_ranks(&config(), &["rocm"; 2], |rank| {
                let (window, sent) =
                    (rank.comm.create_window(BYTES).unwrap(), pattern(0, BYTES / 4));
                let (device, mut pageable) = (rank.comm.device(), vec![0u8; 2 * BYTES]);
                let pinned = device.hal().allocate(2 * BYTES, MemoryKind::Pinned).unwrap();
                let source = if is_pinned { pinned.as_ptr() } else { pageable.as_mut_ptr() };
                // SAFETY: every device has it.
                let null = unsafe { Stream::from_native(device, std::ptr::null_mut()) }.unwrap();
                if rank.number() == 1 {
                    window.enqueue_wait(0, 1, &null).unwrap();
                }
                rank.meet();
                if rank.number() == 0 {
                    let (bytes, peer, offset) = (BYTES, 1, 0);
                    // SAFETY: the buffer has two such halves, and outlives the calls.
                    unsafe {
                        let destination = source.add(BYTES);
                        source.copy_from(sent.as_ptr().cast(), BYTES);
                        for access in [
                            Access::Put { source, bytes, peer, offset, signal: None },
                            Access::Get { destination, bytes, peer, offset },
                            Access::Put { source, bytes: 4, peer, offset, signal: Some(0) },
                        ] {
                            window.submit(access, on_stream.then_some(&rank.stream)).unwrap();
                        }
                        rank.stream.synchronize().unwrap();
                        let back = std::slice::from_raw_parts(destination, BYTES);
                        assert!(back == bytemuck::cast_slice::<_, u8>(&sent));
                    }
                } else {
                    null.synchronize().unwrap();
                    assert!(
                        rank.download::<u32>(window.view(1).unwrap().as_ptr(), BYTES / 4) == sent
                    );
                }
                window.barrier().unwrap();
            });
        });
    }
}

/// A wait is a launch too.
#[test]
fn launches_may_block() {
    for runner in [Runner::Kernel, Runner::Commands] {
        passes_with(&[("HIP_LAUNCH_BLOCKING", "1")], || {
            on_ranks(
                &config().runner(runner).transport(Transport::Tcp),
                &["rocm", "host"],
                |rank| {
                    assert_eq!(rank.comm.device().hal().launches_block(), rank.number() == 0);
                    check_sums(rank);
                    rank.comm.create_window(4).unwrap().enqueue_barrier(&rank.stream).unwrap();
                    rank.stream.synchronize().unwrap();
                },
            );
        });
    }
}

#[test]
fn a_lost_device_is_named_on_every_rank() {
    passes_with(&[("EMULATED_FAIL", "hipModuleLaunchKernel:1:700")], || {
        on_ranks(&config(), &["rocm", "host"], |rank| {
            let buffer = rank.upload(&[1u32]);
            rank.meet();
            assert_refused(rank.run(&sum(buffer, 1), true), "hipErrorIllegalAddress");
            rank.meet();
        });
    });
}
