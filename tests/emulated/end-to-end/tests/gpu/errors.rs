//! What a rank can get wrong, or lack, is an error that names the cause.

use anyccl::{Device, Error};
use emulated_scenario::{passes, passes_with};

use crate::support::*;

#[track_caller]
fn assert_says<T>(outcome: anyccl::Result<T>, words: &[&str]) {
    let message = outcome.err().expect("an error").to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks one of {words:?}");
}

fn still_works(rank: &mut Rank<'_>) {
    let buffer = rank.upload(&pattern(rank.number(), 5));
    rank.run(&sum(buffer, 5), true).unwrap();
    assert_eq!(rank.download::<u32>(buffer, 5), sum_of_patterns(rank.comm.size(), 5));
}

#[test]
fn a_buffer_on_a_device_that_the_rank_cannot_reach_is_refused() {
    for backend in GPUS {
        passes_with(&[("EMULATED_PEER_ACCESS", "0")], || {
            let other = Device::open(&config().backend(backend).device(1)).unwrap();
            let memory = other.allocate(64).unwrap();
            on_ranks(&config(), &[backend], |rank| {
                for on_stream in [false, true] {
                    let refused = rank.run(&sum(memory.as_ptr(), 16), on_stream);
                    assert!(matches!(refused, Err(Error::InvalidArgument(_))), "{refused:?}");
                    assert_says(
                        refused,
                        &["send buffer", &format!("{backend} device 0 cannot reach")],
                    );
                }
                still_works(rank);
            });
        });
    }
}

#[test]
fn so_is_a_buffer_of_another_backend() {
    for (owner, user) in [
        ("cuda", "xpu"),
        ("xpu", "cuda"),
        ("cuda", "host"),
        ("xpu", "host"),
        ("rocm", "cuda"),
        ("cuda", "rocm"),
    ] {
        passes(|| {
            let memory = Device::open(&config().backend(owner)).unwrap().allocate(64).unwrap();
            on_ranks(&config(), &[user], |rank| {
                let refused = rank.run(&sum(memory.as_ptr(), 16), true);
                assert_says(refused, &[&format!("{user} device 0 cannot reach")]);
                still_works(rank);
            });
        });
    }
}

#[test]
fn a_device_buffer_that_is_too_short_or_misaligned_is_refused() {
    for backend in GPUS {
        passes(|| {
            on_ranks(&config(), &[backend], |rank| {
                let buffer = rank.upload(&pattern(0, 64));
                assert_says(rank.run(&sum(buffer, 1 << 28), true), &["past the end"]);
                assert_says(rank.run(&sum(buffer.wrapping_add(1), 8), true), &["not aligned"]);
                still_works(rank);
            });
        });
    }
}

/// The probe of peer access takes 2 MiB, and the slots of a direct link would take as much again.
#[test]
fn a_device_out_of_memory_says_so_on_every_rank() {
    for (backend, on_stream) in GPUS.into_iter().flat_map(|gpu| [(gpu, false), (gpu, true)]) {
        passes_with(&[("EMULATED_MEMORY", "0x280000")], || {
            on_ranks(&config(), &[backend; 2], |rank| {
                assert_says(
                    rank.comm.device().allocate(1 << 20),
                    &["out of memory", "1048576 bytes"],
                );
                let buffer = rank.upload(&pattern(0, 5));
                rank.meet();
                assert_says(rank.run(&sum(buffer, 5), on_stream), &["out of memory"]);
                rank.meet();
            });
        });
    }
}

#[test]
fn a_named_backend_that_cannot_start_says_why_and_auto_passes_over_it() {
    for (backend, variable, value, why) in [
        ("cuda", "EMULATED_DRIVER_VERSION", "11080", "11.8"),
        ("cuda", "EMULATED_DEVICES", "0", "device"),
        ("rocm", "EMULATED_DRIVER_VERSION", "50700000", "HIP 5.7"),
        ("rocm", "EMULATED_DRIVER_VERSION", "60032830", "HIP 6.0, and 6.1 to 7.x is needed"),
        ("rocm", "EMULATED_DEVICES", "0", "HIP_VISIBLE_DEVICES"),
        ("rocm", "EMULATED_AMD_CHIP", "gfx906", "no kernels for gfx906"),
        ("xpu", "EMULATED_DRIVER_VERSION", "0x10000", "1.0"),
        ("xpu", "EMULATED_DEVICES", "0", "GPU"),
    ] {
        passes_with(&[(variable, value)], || {
            let named = config().backend(backend).connect_all(1);
            assert_says(named, &[&format!("backend {backend} cannot start"), why]);
            assert_ne!(Device::open(&config().backend("auto")).unwrap().info().backend, backend);
        });
    }
}
