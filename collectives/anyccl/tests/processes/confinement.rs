//! Containers and sandboxes.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};

use anyccl::{Algorithm, Communicator, Config, Error, Rendezvous, Transport};
use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, c_long};

use crate::process::{Process, alone, role, say};
use crate::{config, exercise};

/// Makes a system call fail for this thread and those that it starts, always or for one value of
/// its first argument.
fn forbid(call: c_long, argument: Option<i32>) {
    filter(call, argument, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32);
}

fn filter(call: c_long, argument: Option<i32>, action: u32) {
    let step = |code: u32, jt, jf, k| libc::sock_filter { code: code as u16, jt, jf, k };
    let load = |offset| step(BPF_LD | BPF_W | BPF_ABS, 0, 0, offset);
    let mut steps = [
        load(0),
        step(BPF_JMP | BPF_JEQ | BPF_K, 0, 3, call as u32),
        load(16),
        step(BPF_JMP | BPF_JEQ | BPF_K, 0, argument.is_some().into(), argument.unwrap_or(0) as u32),
        step(BPF_RET | BPF_K, 0, 0, action),
        step(BPF_RET | BPF_K, 0, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: the kernel checks and copies the program.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program), 0);
    }
}

pub fn limit(resource: libc::__rlimit_resource_t, most: u64) {
    let limit = libc::rlimit { rlim_cur: most, rlim_max: most };
    // SAFETY: the limit is valid.
    assert_eq!(unsafe { libc::setrlimit(resource, &limit) }, 0);
}

#[test]
fn a_default_containers_limits_are_enough() {
    alone(|| {
        limit(libc::RLIMIT_NOFILE, 1024);
        limit(libc::RLIMIT_MEMLOCK, 0);
        for call in [
            libc::SYS_getrandom,
            libc::SYS_io_uring_setup,
            libc::SYS_mbind,
            libc::SYS_mlock,
            libc::SYS_pidfd_getfd,
            libc::SYS_pidfd_open,
            libc::SYS_process_vm_readv,
            libc::SYS_ptrace,
        ] {
            forbid(call, None);
        }
        forbid(libc::SYS_socket, Some(libc::AF_NETLINK));
        let comms = config().connect_all(16).unwrap();
        let _streams = exercise(&comms);
        assert_eq!(comms[0].transport_to(1), Some(Transport::Shm));
        assert!(!fs::read_to_string("/proc/self/maps").unwrap().contains("/dev/shm"));
    });
}

#[test]
fn a_rank_without_shared_memory_gets_tcp_unless_shm_was_named() {
    let join = |rank, transport, path: &str| {
        let config = config().rank(rank, 3).transport(transport);
        config.rendezvous(Rendezvous::File(path.into())).connect_async()
    };
    if let Some(role) = role() {
        let [lack, rank, path] = role.splitn(3, ' ').collect::<Vec<_>>()[..] else { panic!() };
        match lack {
            "memfd" => forbid(libc::SYS_memfd_create, None),
            "unix" => forbid(libc::SYS_socket, Some(libc::AF_UNIX)),
            _ => limit(libc::RLIMIT_FSIZE, 1 << 20),
        }
        let rank = rank.parse().unwrap();
        say(join(rank, Transport::Shm, path).wait().unwrap_err());
        let comm = join(rank, Transport::Auto, path).wait().unwrap();
        exercise(std::slice::from_ref(&comm));
        return say(comm.transport_to(1).unwrap());
    }
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("meet").display().to_string();
    for (lack, odd) in [("memfd", 2), ("unix", 0), ("unix", 2), ("size", 0)] {
        let mut confined = Process::start(&format!("{lack} {odd} {path}"));
        let others = |transport| [1, 2 - odd].map(|rank| join(rank, transport, &path));
        let errors = others(Transport::Shm).map(|rank| rank.wait().unwrap_err());
        let message = confined.hear();
        let expected = format!("the transport is shm, but rank {odd} cannot share memory");
        assert!(message.starts_with(&expected), "{message}");
        assert_eq!(errors, [Error::Config(message.clone()), Error::Config(message)]);

        let comms = others(Transport::Auto).map(|rank| rank.wait().unwrap());
        exercise(&comms);
        let transports = [odd, 2 - odd].map(|peer| comms[0].transport_to(peer).unwrap());
        assert_eq!(transports, [Transport::Tcp, Transport::Shm]);
        assert_eq!(confined.hear(), "tcp");
    }
}

/// All-gathers on a thread for each rank, of which rank 1's is `confined` after the third.
fn gather_and_confine(config: Config, ranks: usize, count: usize, confine: impl Fn() + Sync) {
    let run = |comm: Communicator| {
        for call in 0..40 {
            if (comm.rank(), call) == (1, 3) {
                confine();
            }
            let mut all = vec![(comm.rank() + call) as u64; ranks * count];
            comm.all_gather(&mut all).unwrap();
            assert!(
                all.chunks(count)
                    .zip(call as u64..)
                    .all(|(part, own)| part.iter().all(|&it| it == own))
            );
        }
    };
    let comms = config.transport(Transport::Shm).connect_all(ranks).unwrap();
    std::thread::scope(|scope| comms.into_iter().for_each(|comm| drop(scope.spawn(|| run(comm)))));
}

/// The longer part fills the rings, so that its sender is asked for it in the middle of its moves.
#[test]
fn calls_go_on_when_the_single_copy_is_refused_after_all() {
    for algorithm in [Algorithm::Direct, Algorithm::Ring] {
        for (ranks, count) in [(2, 5000), (3, 5000), (3, 150_000)] {
            let config = config().single_copy(true).algorithm(algorithm);
            gather_and_confine(config, ranks, count, || forbid(libc::SYS_process_vm_readv, None));
        }
    }
}

#[test]
fn a_filter_that_kills_for_the_single_copy_does_not_end_the_job() {
    let Some(action) = role() else {
        for action in
            [libc::SECCOMP_RET_KILL_PROCESS, libc::SECCOMP_RET_KILL_THREAD, libc::SECCOMP_RET_TRAP]
        {
            assert_eq!(Process::start(&action.to_string()).hear(), "passed");
        }
        return;
    };
    filter(libc::SYS_process_vm_readv, None, action.parse().unwrap());
    gather_and_confine(config(), 2, 5000, || ());
    say("passed");
}

#[test]
fn the_single_copy_is_tried_unless_it_is_turned_off() {
    if let Some(role) = role() {
        let config = role.parse().into_iter().fold(config(), Config::single_copy);
        extern "C" fn tried(_: libc::c_int) {
            TRIED.store(true, Ordering::Relaxed);
        }
        static TRIED: AtomicBool = AtomicBool::new(false);
        // SAFETY: the handler only stores. The call then returns too small a length.
        unsafe { libc::signal(libc::SIGSYS, tried as *const () as libc::sighandler_t) };
        gather_and_confine(config, 2, 5000, || {
            filter(libc::SYS_process_vm_readv, None, libc::SECCOMP_RET_TRAP)
        });
        return say(TRIED.load(Ordering::Relaxed));
    }
    assert_eq!(
        ["true", "unset", "false"].map(|it| Process::start(it).hear()),
        ["true", "true", "false"]
    );
}
