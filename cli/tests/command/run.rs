use std::collections::BTreeSet;
use std::io::Write;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Stdio;
use std::{fs, mem, ptr};

use rustix::process::{Signal, kill_process};
use rustix::thread::sched_getaffinity;

use crate::harness::{BINARY, anyccl, has_ended, parse_pid, wait_for};

const PRINT_PID_AND_SLEEP: &str = "echo $$; exec sleep 300";

fn sorted_lines(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}

#[test]
fn ranks_learn_their_place_and_their_output_is_unchanged() {
    let script = "echo $RANK $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE $ANYCCL_IFNAME \
                  $ANYCCL_BACKEND; printf x >&2";
    let finished = anyccl("run -n 3 --backends host,auto").script(script).finish().exits(0);
    let expected = ["0 3 0 3 lo host", "1 3 1 3 lo auto", "2 3 2 3 lo host"];
    assert_eq!(sorted_lines(&finished.stdout), expected);
    assert_eq!(finished.stderr, "xxx");
}

#[test]
fn the_program_keeps_its_own_flags() {
    assert_eq!(anyccl("run -n 1 echo -n --bind x").finish().output(), "--bind x");
}

#[test]
fn each_launch_has_a_private_rendezvous_and_secret() {
    let script = r#"path=${ANYCCL_RENDEZVOUS#file://}
        echo $(stat -c %a "${path%/*}") $ANYCCL_SECRET "$path""#;
    let secrets = [(); 2].map(|()| {
        let output = anyccl("run -n 2").script(script).finish().output();
        let lines = sorted_lines(&output);
        assert_eq!(lines[0], lines[1]);
        let words: Vec<_> = lines[0].split(' ').collect();
        assert_eq!((words[0], words[1].len()), ("700", 32));
        words[1].to_owned()
    });
    assert_ne!(secrets[0], secrets[1]);
}

#[test]
fn only_rank_0_reads_standard_input() {
    // Rank 1 reads first, so it would take the input if it could.
    let script = r#"while [ $RANK = 0 ] && [ ! -e read1 ]; do sleep 0.01; done
        echo "$RANK:$(cat)"; touch read$RANK"#;
    let mut invocation = anyccl("run -n 2").script(script);
    invocation.command.stdin(Stdio::piped());
    let mut running = invocation.start();
    running.child.stdin.take().unwrap().write_all(b"hello").unwrap();
    assert_eq!(running.finish().output(), "1:\n0:hello\n");
}

#[test]
fn ranks_are_bound_only_when_they_fit_or_divide() {
    let cpus = sched_getaffinity(None).unwrap().count() as usize;
    let distinct_masks = |flags: String| {
        let command = anyccl(&format!("run {flags} -- grep Cpus_allowed: /proc/self/status"));
        command.finish().output().lines().map(String::from).collect::<BTreeSet<_>>()
    };
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let own = status.lines().filter(|line| line.starts_with("Cpus_allowed:"));
    let unbound: BTreeSet<_> = own.map(String::from).collect();
    assert_eq!(distinct_masks(format!("-n {cpus}")).len(), cpus);
    assert_eq!(distinct_masks(format!("-n {}", 2 * cpus)).len(), cpus);
    assert_eq!(distinct_masks(format!("-n {cpus} --bind none")), unbound);
    assert_eq!(distinct_masks(format!("-n {}", cpus + 1)), unbound);
}

#[test]
fn a_failed_rank_is_named_and_the_rest_are_ended_with_their_children() {
    // Rank 0 ignores TERM, and rank 2 leaves a child behind.
    let script = "case $RANK in
        0) trap '' TERM; echo $$; exec sleep 300;;
        1) while [ ! -e go ]; do sleep 0.01; done; exit 7;;
        2) sleep 300 & echo $!; wait;;
        esac";
    let mut running = anyccl("run -n 3").script(script).start();
    let pids = running.printed_pids(2);
    fs::write(running.path("go"), "").unwrap();
    assert_eq!(running.finish().exits(1).stderr, "anyccl: rank 1 exited with status 7\n");
    assert!(pids.iter().all(has_ended));
}

#[test]
fn with_keep_going_the_others_outlive_a_failed_rank() {
    // The sleep is longer than a launcher that ends them would wait.
    let script = "[ $RANK = 1 ] && touch dying && kill -9 $$
        while [ ! -e dying ]; do sleep 0.01; done; sleep 1; echo $RANK";
    let finished = anyccl("run -n 3 --keep-going").script(script).finish().exits(1);
    assert_eq!(sorted_lines(&finished.stdout), ["0", "2"]);
    assert_eq!(finished.stderr, "anyccl: rank 1 was killed by signal 9 (SIGKILL)\n");
}

#[test]
fn a_rank_killed_in_a_collective_is_named_and_not_its_peers() {
    let script = r#"[ $RANK = 2 ] && echo $$ > victim
        exec "$BINARY" bench barrier all_reduce -d all -o all -e 1M"#;
    let mut running = anyccl("run -n 3").env("BINARY", BINARY).script(script).start();
    wait_for("the first row", || !running.read("stdout").is_empty());
    kill_process(parse_pid(running.read("victim").trim()), Signal::KILL).unwrap();
    let stderr = running.finish().exits(1).stderr;
    assert!(stderr.ends_with("anyccl: rank 2 was killed by signal 9 (SIGKILL)\n"), "{stderr}");
}

#[test]
fn an_interrupted_launcher_ends_its_ranks_and_cleans_up() {
    for signal in [Signal::INT, Signal::TERM] {
        let mut running = anyccl("run -n 2").script(PRINT_PID_AND_SLEEP).start();
        let pids = running.printed_pids(2);
        running.signal(signal);
        let finished = running.finish();
        assert_eq!(finished.status.signal(), Some(signal.as_raw()));
        assert_eq!((finished.stderr.as_str(), finished.temporary_files), ("", 0));
        assert!(pids.iter().all(has_ended));
    }
}

#[test]
fn a_launcher_that_inherits_blocked_signals_still_sees_its_ranks_end() {
    let block_all = || {
        // SAFETY: all zeroes is a valid set, and both calls are safe after a fork.
        unsafe {
            let mut all = mem::zeroed();
            libc::sigfillset(&mut all);
            libc::sigprocmask(libc::SIG_BLOCK, &all, ptr::null_mut());
        }
        Ok(())
    };
    let mut invocation = anyccl("run -n 2").script("exit $((RANK * 7))");
    // SAFETY: the closure neither allocates nor locks.
    unsafe { invocation.command.pre_exec(block_all) };
    assert_eq!(invocation.finish().exits(1).stderr, "anyccl: rank 1 exited with status 7\n");
}

#[test]
fn ranks_do_not_outlive_a_killed_launcher() {
    let running = anyccl("run -n 2").script(PRINT_PID_AND_SLEEP).start();
    let pids = running.printed_pids(2);
    running.signal(Signal::KILL);
    wait_for("the ranks to end", || pids.iter().all(has_ended));
}
