//! The budgets of steady calls between 2 hosts of 8 GPUs. The hosts are joined by TCP on loopback.

use std::fs;
use std::time::Duration;

use anyccl::{Algorithm, Collective, Config, Error};
use anyccl_os::HostTopology;
use emulated_scenario::passes_with;

use crate::support::*;

const RANKS: usize = 16;
const KIB: usize = 1 << 10;

fn on_two_hosts(body: impl Fn(&mut Rank<'_>) + Sync) {
    // No wait is ever so long that a kernel looks whether its peer is a CPU.
    passes_with(&[("EMULATED_DEVICES", "16"), ("EMULATED_CLOCK_DIVISOR", "1000000000")], || {
        let backends = [["cuda@a"; RANKS / 2], ["cuda@b"; RANKS / 2]].concat();
        on_ranks(&Config::new().interfaces("lo"), &backends, |rank| {
            make_current(rank.number());
            body(rank);
        });
    });
}

/// The emulator cannot follow a message through a socket, so the plan's tests count the one crossing of
/// this algorithm.
#[test]
fn an_all_reduce_to_1_mib_is_one_launch_and_two_hops_within_a_host() {
    on_two_hosts(|rank| {
        let warm_up = rank.upload(&[0u32]);
        rank.run(&sum(warm_up, 1), true).unwrap();
        for bytes in [KIB, 1024 * KIB] {
            let chosen = rank.comm.algorithm_for(Collective::AllReduce, bytes, None);
            assert_eq!(chosen, Algorithm::HierarchicalDoubling);
            let count = bytes / 4;
            let [send, recv] = [(); 2].map(|()| rank.upload(&pattern(rank.number(), count)));
            let measure = || {
                rank.meet();
                let kernels = cuda_counter("kernels");
                cuda_counter("reset_path");
                rank.meet();
                rank.run(&call(Collective::AllReduce, send, recv, count), true).unwrap();
                rank.meet();
                (cuda_counter("kernels") - kernels, cuda_counter("path_hops"))
            };
            // A kernel whose proxy has lost its core may be charged for a hop that it did not need, but
            // never for too few.
            let cost = std::iter::repeat_with(measure).take(3).find(|&(_, hops)| hops <= 2);
            assert_eq!(cost, Some((RANKS as u64, 2)), "{bytes}");
            assert!(rank.download::<u32>(recv, count) == sum_of_patterns(RANKS, count));
        }
    });
}

/// How many of the process's proxies the system finds asleep on their sockets or timers, at any of `looks`.
fn sleeping_proxies(looks: usize) -> usize {
    let threads = fs::read_dir("/proc/self/task").unwrap().map(|entry| entry.unwrap().path());
    let proxies: Vec<_> = threads
        .filter(|it| fs::read_to_string(it.join("comm")).is_ok_and(|it| it == "anyccl-progress\n"))
        .collect();
    assert_eq!(proxies.len(), RANKS);
    let (mut sleepers, in_poll) = ([false; RANKS], format!("{} ", libc::SYS_ppoll));
    for _ in 0..looks {
        for (proxy, has_slept) in proxies.iter().zip(&mut sleepers) {
            *has_slept |= fs::read_to_string(proxy.join("syscall")).unwrap().starts_with(&in_poll);
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    sleepers.into_iter().filter(|&has_slept| has_slept).count()
}

/// Every rank launches a call, but the second host's streams are still busy with something else.
#[test]
fn a_proxy_is_awake_during_a_call_and_sleeps_while_its_gpu_computes() {
    on_two_hosts(|rank| {
        let buffer = rank.upload(&pattern(rank.number(), KIB));
        rank.run(&sum(buffer, KIB), true).unwrap();
        let hold = (rank.number() >= RANKS / 2).then(|| Hold::new(&rank.stream));
        rank.enqueue(&[sum(buffer, KIB)]).unwrap();
        rank.meet();
        let has_room = HostTopology::get().quota().is_none_or(|it| it.whole_cpus() >= 2 * RANKS);
        let sleepers = if has_room { RANKS / 2 } else { RANKS };
        let is_so = rank.number() > 0 || eventually(|| sleeping_proxies(50) == sleepers);
        rank.meet();
        hold.into_iter().for_each(Hold::open);
        rank.stream.synchronize().unwrap();
        assert!(is_so);
    });
}

/// A thread otherwise looks at deadlines only as it goes to sleep.
#[test]
fn a_proxy_that_stays_awake_still_finds_a_peer_that_never_calls() {
    passes_with(&[], || {
        on_ranks(&config(), &["cuda@a", "cuda@b"], |rank| {
            let buffer = rank.upload(&pattern(rank.number(), KIB));
            rank.run(&sum(buffer, KIB), true).unwrap();
            rank.meet();
            rank.comm.set_timeout(Duration::from_secs(2)).unwrap();
            let outcome = (rank.number() == 0).then(|| rank.run(&sum(buffer, KIB), true));
            rank.meet();
            if let Some(outcome) = outcome {
                assert!(matches!(outcome, Err(Error::Timeout(_))), "{outcome:?}");
            }
        });
    });
}
