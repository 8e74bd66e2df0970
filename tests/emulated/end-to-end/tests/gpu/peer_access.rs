//! Which pairs of ranks use peer access, and that the others get right results without it.

use std::sync::Mutex;

use anyccl::{Communicator, Config, ReduceOp, Runner};
use emulated_scenario::{Variables, passes, passes_saying, passes_with, side_by_side};

use crate::support::*;

/// The other ranks to which the rank is direct.
pub fn direct_peers(comm: &Communicator) -> Vec<usize> {
    (0..comm.size()).filter(|&peer| peer != comm.rank() && comm.is_direct_to(peer)).collect()
}

/// Sums one element and many slices, blocking and on a stream.
pub fn check_sums(rank: &mut Rank<'_>) {
    for (count, on_stream) in [(1, true), (1000, false), (MANY, true)] {
        let buffer = rank.upload(&pattern(rank.number(), count));
        rank.run(&sum(buffer, count), on_stream).unwrap();
        assert!(rank.download::<u32>(buffer, count) == sum_of_patterns(rank.comm.size(), count));
    }
}

/// The lines of a log that are about peer access.
fn warnings(log: &str) -> Vec<&str> {
    log.lines().filter(|line| line.contains("peer access")).collect()
}

#[test]
fn the_variable_turns_it_off() {
    for backend in GPUS {
        passes_with(&[("ANYCCL_PEER_ACCESS", "0"), MANY_QUEUES], || {
            on_ranks(&config(), &[backend; 3], |rank| {
                assert!(direct_peers(&rank.comm).is_empty());
                check_sums(rank);
                let window = rank.comm.create_window(4).unwrap();
                assert!(window.view((rank.number() + 1) % 3).is_err());
                rank.meet();
            });
            assert!(counter(backend, "host_bytes") > 4 * MANY as u64);
        });
    }
}

#[test]
fn one_rank_may_turn_it_off_alone() {
    passes(|| {
        on_ranks(&config(), &["cuda"; 3], |rank| {
            let own = Config::new().peer_access(rank.number() != 1);
            let part = rank.comm.split_with(Some(0), 0, &own).unwrap().unwrap();
            assert_eq!(direct_peers(&part), [&[2][..], &[], &[0]][rank.number()]);
            let mut total = [rank.number() as u32];
            part.all_reduce(&mut total, ReduceOp::Sum).unwrap();
            assert_eq!(total, [3]);
            rank.comm = part;
            check_sums(rank);
        });
    });
}

/// Only device 1's writes go astray, so ranks 0 and 2 have to be told.
#[test]
fn a_pair_whose_writes_are_dropped_falls_back_at_both_ends() {
    for backend in GPUS {
        let variables = [("EMULATED_DEVICES", "3"), ("EMULATED_BROKEN_PEERS", "0x2")];
        let log = passes_saying(&variables, || {
            on_ranks(&config(), &[backend; 3], |rank| {
                let own = rank.number();
                check_sums(rank);
                assert_eq!(direct_peers(&rank.comm), [&[2][..], &[], &[0]][own]);

                let window = rank.comm.create_window(4).unwrap();
                let source = rank.upload(&[own as u32]);
                let (peer, signal) = ((own + 1) % 3, None);
                let put = anyccl::raw::Access::Put { source, bytes: 4, peer, offset: 0, signal };
                // SAFETY: the buffer outlives the rank.
                unsafe { window.submit(put, None) }.unwrap();
                window.barrier().unwrap();
                let arrived = rank.download::<u32>(window.view(own).unwrap().as_ptr(), 1);
                assert_eq!(arrived, [(own as u32 + 2) % 3]);

                let part = rank.comm.split(Some(0), 0).unwrap().unwrap();
                assert_eq!(direct_peers(&part), direct_peers(&rank.comm));
                rank.meet();
            });
        });
        let Some(log) = log else { continue };
        let [warning] = warnings(&log)[..] else { panic!("{log}") };
        assert!(warning.contains("from rank 1 to rank 0, a test pattern did not arrive"), "{log}");
    }
}

#[test]
fn ranks_that_one_thread_creates_are_probed_too() {
    passes_with(&[("EMULATED_BROKEN_PEERS", "1")], || {
        let ranks = config().backend("cuda").connect_all(4).unwrap();
        assert_eq!(ranks.iter().map(direct_peers).collect::<Vec<_>>(), [[2], [3], [0], [1]]);
    });
}

#[test]
fn a_pair_is_probed_once_and_the_memory_goes_back() {
    passes(|| {
        let read = |name| counter("cuda", name);
        let handles = read("live_handles");
        let first = connect(&config(), &["cuda"; 2]);
        let kernels = read("kernels");
        assert!(kernels > 0 && read("live_device_allocations") >= 2);
        drop(first);
        assert!(eventually(|| read("live_handles") == handles), "{}", read("live_handles"));

        on_ranks(&config(), &["cuda"; 2], |rank| {
            let rest = rank.comm.shrink(&[]).unwrap();
            assert_eq!(read("kernels"), kernels);
            rank.meet();

            // A split talks over its parent's links, which are opened first.
            rank.comm.all_gather((&[0u8; 2048], &mut [0u8; 4096])).unwrap();
            rank.meet();
            let allocations = read("live_device_allocations");
            rank.meet();
            let part = rank.comm.split(Some(0), 0).unwrap().unwrap();
            assert_eq!(read("live_device_allocations"), allocations);
            for comm in [&rank.comm, &part, &rest] {
                assert_eq!(direct_peers(comm), [1 - comm.rank()]);
            }
            rank.meet();
        });
    });
}

#[test]
fn a_split_probes_the_pairs_that_are_new() {
    passes_with(&[("EMULATED_DEVICES", "3"), ("EMULATED_BROKEN_PEERS", "0x4")], || {
        on_ranks(&config().device(0), &["cuda"; 3], |rank| {
            let own = Config::new().device(rank.number());
            let part = rank.comm.split_with(Some(0), 0, &own).unwrap().unwrap();
            assert_eq!(direct_peers(&part), [&[1][..], &[0], &[]][rank.number()]);
            rank.meet();
        });
    });
}

/// The only hardware queue of device 0 holds a call that cannot end until the second communicator exists.
#[test]
fn a_probe_behind_a_waiting_kernel_gives_up_and_is_tried_again_later() {
    let log = passes_saying(&[("EMULATED_QUEUES", "1")], || {
        let config = config().runner(Runner::Kernel);
        on_ranks(&config.clone().peer_access(false), &["cuda"; 2], |rank| {
            let buffer = rank.upload(&pattern(rank.number(), 4));
            rank.meet();
            if rank.number() == 0 {
                rank.enqueue(&[sum(buffer, 4)]).unwrap();
                let second = connect(&config, &["cuda"; 2]);
                assert!(second.iter().all(|comm| direct_peers(comm).is_empty()));
            }
            rank.meet();
            if rank.number() == 1 {
                rank.enqueue(&[sum(buffer, 4)]).unwrap();
            }
            assert_eq!(rank.download::<u32>(buffer, 4), sum_of_patterns(2, 4));
        });
        assert_eq!(direct_peers(&connect(&config, &["cuda"; 2])[0]), [1]);
        assert!(eventually(|| counter("cuda", "live_handles") == 0));
    });
    let Some(log) = log else { return };
    let [warning] = warnings(&log)[..] else { panic!("{log}") };
    assert!(warning.contains("busy"), "{log}");
}

/// Runs three ranks as processes, each of which sees only its own GPU. Gives all that they say.
pub fn with_one_visible_gpu(
    backend: &str,
    variables: Variables,
    direct: [&[usize]; 3],
) -> Option<String> {
    let (folder, log) = (tempfile::tempdir().unwrap(), Mutex::new(None::<String>));
    let rendezvous = format!("file://{}/id", folder.path().display());
    side_by_side(&[0, 1, 2], |&own: &usize| {
        let number = own.to_string();
        let place = [
            ("EMULATED_DEVICES", "3"),
            ("CUDA_VISIBLE_DEVICES", &number),
            ("HIP_VISIBLE_DEVICES", &number),
            ("ANYCCL_RENDEZVOUS", &rendezvous),
        ];
        let said = passes_saying(&[variables, &place].concat(), || {
            let comm = config().rank(own, 3).backend(backend).connect().unwrap();
            let info = comm.device().info();
            assert!(info.index == 0 && info.name.contains(&format!("device {own}")), "{info:?}");
            assert_eq!(direct_peers(&comm), direct[own]);
            as_rank(comm, |rank| {
                check_sums(rank);
                let window = rank.comm.create_window(4).unwrap();
                let mapped = (0..3).filter(|&peer| peer != own && window.view(peer).is_ok());
                assert_eq!(mapped.collect::<Vec<_>>(), direct[own]);
                window.barrier().unwrap();
            });
        });
        said.inspect(|said| log.lock().unwrap().get_or_insert_default().push_str(said));
    });
    log.into_inner().unwrap()
}

#[test]
fn a_hidden_peer_is_direct_if_the_probe_says_so() {
    for backend in emulated_graph::BACKENDS {
        let log = with_one_visible_gpu(backend, &[], [&[1, 2], &[0, 2], &[0, 1]]);
        log.inspect(|log| assert!(warnings(log).is_empty(), "{log}"));
    }
}

#[test]
fn a_hidden_peer_that_cannot_be_imported_falls_back_quietly() {
    let log = with_one_visible_gpu("cuda", &[("EMULATED_PEER_ACCESS", "0")], [&[]; 3]);
    log.inspect(|log| assert!(warnings(log).is_empty(), "{log}"));
}

#[test]
fn a_hidden_peer_that_drops_writes_falls_back_with_one_warning() {
    let log = with_one_visible_gpu("cuda", &[("EMULATED_BROKEN_PEERS", "0x4")], [&[1], &[0], &[]]);
    log.inspect(|log| assert_eq!(warnings(log).len(), 1, "{log}"));
}

/// The leaver's only hardware queue is held, so it cannot have reported when it exits. Rank 0 does not
/// watch its heartbeat.
#[test]
fn a_rank_that_exits_during_the_probe_holds_up_nobody() {
    let folder = tempfile::tempdir().unwrap();
    let rendezvous = format!("file://{}/id", folder.path().display());
    let variables =
        [("EMULATED_DEVICES", "4"), ("EMULATED_QUEUES", "1"), ("ANYCCL_RENDEZVOUS", &rendezvous)];
    side_by_side(&[0, 1, 2, 3], |&own: &usize| {
        passes_with(&variables, || {
            let config = config().rank(own, 4).backend("cuda").device(own);
            if own == 2 {
                // Reading a counter opens device 0, and to close it would wait for the hold.
                let _first = anyccl::Device::open(&config.clone().device(0)).unwrap();
                let stream = anyccl::Stream::new(&anyccl::Device::open(&config).unwrap()).unwrap();
                let (_hold, _joining) = (Hold::new(&stream), config.connect_async());
                assert!(eventually(|| counter("cuda", "live_imports") > 0));
                std::process::exit(0);
            }
            let comm = config.connect().unwrap();
            assert_eq!(direct_peers(&comm), [&[1, 3][..], &[0, 3], &[], &[0, 1]][own]);
            assert!(comm.barrier().is_err());
        });
    });
}
