//! That the executor kernel has no race, and would have one without any of its fences.

use std::time::Duration;

use anyccl::Collective::{AllGather, AllReduce, Broadcast};
use anyccl::{Config, Stream};
use emulated_scenario::{aborts_with, passes_with};

use crate::support::*;

/// Enough for several blocks to share each fold.
const LARGE: usize = 2 * SLICE_BYTES / 4;

/// Long enough for a peer's kernel to start and to wait.
const PAUSE: Duration = Duration::from_millis(10);

/// Through mailboxes, and with no peer access through rings.
fn between_ranks(backend: &'static str, config: &Config) {
    on_ranks(config, &[backend; 2], |rank| {
        let buffer = rank.upload(&pattern(rank.number(), LARGE));
        rank.run(&sum(buffer, LARGE), true).unwrap();
        assert!(rank.download::<u32>(buffer, LARGE) == sum_of_patterns(2, LARGE));
    });
}

/// Each call reads, some stripes further on, what other blocks have written in the last.
fn between_the_blocks_of_a_launch(backend: &'static str) {
    on_ranks(&config(), &[backend], |rank| {
        let [a, b] = [1u32, 2].map(|value| rank.upload(&vec![value; LARGE + 4096]));
        let shifted = |nth: usize| {
            let [from, to] = if nth.is_multiple_of(2) { [a, b] } else { [b, a] };
            call(Broadcast, from.wrapping_add(4096 * (1 + nth % 3)), to, LARGE)
        };
        rank.enqueue(&Vec::from_iter((0..6).map(shifted))).unwrap();
        assert_eq!(rank.download::<u32>(a, 1), [1]);
    });
}

/// The second launch starts while the first waits for its peer. A stream's wait sends it to the ledger.
fn between_launches_on_two_streams(backend: &'static str, after_a_wait: bool) {
    on_ranks(&config(), &[backend; 2], |rank| {
        let [first, second, third] = [1, 2, 3].map(|value| rank.upload(&[value; 100]));
        let other = Stream::new(rank.comm.device()).unwrap();
        for _ in 0..20 {
            if rank.number() == 1 {
                rank.meet();
            }
            rank.enqueue(&[call(AllReduce, first, second, 100)]).unwrap();
            if after_a_wait {
                Hold::new(&other).open();
            }
            // SAFETY: the communicator orders the two calls, and the buffers outlive the rank.
            unsafe { rank.comm.submit(&call(AllReduce, second, third, 100), Some(&other)) }
                .unwrap();
            if rank.number() == 0 {
                std::thread::sleep(PAUSE);
                rank.meet();
            }
            assert_eq!(download::<i32>(&other, third, 100), [4; 100]);
        }
    });
}

/// A sender that waits long unpacks into a slot that the peer has read since the sender's launch.
fn between_a_slot_and_its_packets(backend: &'static str) {
    on_ranks(&config(), &[backend; 2], |rank| {
        let buffer = rank.upload(&[1u32; 100]);
        let pause = || std::thread::sleep(PAUSE * rank.number() as u32);
        rank.enqueue(&vec![sum(buffer, 100); 8]).unwrap();
        for _ in 0..20 {
            rank.stream.synchronize().unwrap();
            pause();
            rank.enqueue(&vec![call(Broadcast, buffer, buffer, 100); 8]).unwrap();
            pause();
            rank.enqueue(&[sum(buffer, 100)]).unwrap();
        }
        rank.stream.synchronize().unwrap();
    });
}

/// Rank 1's buffer takes it to the command executor, so block 0 copies what the others have written.
fn between_the_blocks_and_a_copy_for_a_cpu(backend: &'static str) {
    on_ranks(&config().algorithm(anyccl::Algorithm::Direct), &[backend; 2], |rank| {
        let mut on_host = vec![0u32; 2 * LARGE];
        let send = rank.upload(&pattern(rank.number(), LARGE));
        let outputs = [rank.upload_as(&on_host, true), on_host.as_mut_ptr().cast()];
        for _ in 0..3 {
            std::thread::sleep(PAUSE * (1 - rank.number() as u32));
            rank.run(&call(AllGather, send, outputs[rank.number()], LARGE), true).unwrap();
            assert!(rank.number() == 0 || on_host[..LARGE] == pattern(0, LARGE));
        }
        rank.run(&sum(outputs[0], 2 * LARGE), true).unwrap();
    });
}

fn hand_data_over_in_every_way(backend: &'static str) {
    between_ranks(backend, &config());
    between_the_blocks_of_a_launch(backend);
    between_launches_on_two_streams(backend, false);
    between_launches_on_two_streams(backend, true);
    between_a_slot_and_its_packets(backend);
    between_ranks(backend, &config().peer_access(false));
    between_the_blocks_and_a_copy_for_a_cpu(backend);
}

/// Every wait is long.
const IMPATIENT: (&str, &str) = ("EMULATED_CLOCK_DIVISOR", "1");

#[test]
fn no_schedule_has_a_race() {
    for backend in ["cuda", "rocm"] {
        for (seed, divisor) in [("1", "1"), ("2", "1"), ("3", "16"), ("4", "1000")] {
            let variables = [("EMULATED_SEED", seed), (IMPATIENT.0, divisor)];
            passes_with(&variables, || hand_data_over_in_every_way(backend));
        }
    }
}

fn each_is_missed(backend: &'static str, fences: usize) {
    assert_eq!(fences, 12);
    for fence in 0..fences {
        let variables = [("EMULATED_DROP_FENCE", &*fence.to_string()), IMPATIENT];
        aborts_with(&variables, "no release and acquire: a data race", || {
            hand_data_over_in_every_way(backend)
        });
    }
}

#[test]
fn taking_out_any_fence_is_reported_as_a_race() {
    let ptx = anyccl_kernels::RUNNER_PTX.to_str().unwrap();
    each_is_missed("cuda", ptx.matches("fence.acq_rel.").count());
}

#[test]
fn so_it_is_in_amds_machine_code() {
    let objects = anyccl_kernels::CodeObjects::for_chip(emulated_amdgpu::CHIP).unwrap();
    each_is_missed("rocm", emulated_amdgpu::Module::load(objects.executor, None).unwrap().fences());
}
