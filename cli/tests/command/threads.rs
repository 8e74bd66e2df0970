//! With `--threads`, the ranks share one process.

use std::fs;

use serde_json::{Value, json};

use crate::harness::{anyccl, host_plugin, wait_for};

#[test]
fn conformance_reports_what_it_does_with_processes() {
    let report =
        |flags| anyccl(&format!("conformance -n 3 --filter split --json {flags}")).finish().json();
    let (processes, mut threads) = (report(""), report("--threads"));
    assert!(processes["passed"].as_u64().unwrap() > 0, "{processes}");
    assert_eq!(threads["threads"], true);
    threads["threads"] = false.into();
    assert_eq!(threads, processes);
}

#[test]
fn each_rank_is_a_thread_of_the_command_itself() {
    let running = anyccl("bench -n 3 --threads -e 8 --iters 1000000000").start();
    wait_for("a thread for each rank", || {
        let tasks = fs::read_dir(format!("/proc/{}/task", running.child.id())).unwrap().flatten();
        let names: Vec<_> =
            tasks.flat_map(|task| fs::read_to_string(task.path().join("comm"))).collect();
        (0..3).all(|rank| names.contains(&format!("rank {rank}\n")))
    });
}

#[test]
fn unequal_islands_may_name_a_plug_in_by_path() {
    let plugin = host_plugin().display().to_string();
    for threads in [&["--threads"][..], &[]] {
        let mut invocation = anyccl("bench all -n 5 -b 4K -e 4K -w 0 --iters 1 --json --device 0")
            .env("ANYCCL_BACKEND", "bogus")
            .env("ANYCCL_DEVICE", "7");
        let backends = format!("{plugin},{plugin},host,host,host");
        invocation.command.args(["--backends", &backends]).args(threads);
        let report = invocation.finish().json();
        assert_eq!((&report["ranks"], &report["wrong"]), (&json!(5), &json!(0)));
        let indices: Vec<&Value> =
            report["devices"].as_array().unwrap().iter().map(|device| &device["index"]).collect();
        assert_eq!(indices, [0; 5]);
    }
}

#[test]
fn an_outside_rendezvous_is_ignored() {
    let invocation =
        anyccl("bench -n 2 --threads -e 8 --iters 1").env("ANYCCL_RENDEZVOUS", "bogus");
    let table = invocation.finish().output();
    assert!(table.contains(": 2 ranks as threads on host over shm"), "{table}");
}

#[test]
fn bad_input_is_refused_once() {
    for (words, expected) in [
        ("bench --threads", "--ranks <N>"),
        ("bench --threads -n 3 --backends host,abacus", "unknown backend \"abacus\""),
        ("bench --threads -n 3 --device 1", "backend host has no device 1"),
        ("bench --threads -n 3 -e 512T", "but this host has"),
        ("conformance --threads -n 3 --filter no-such-case", "no-such-case"),
        ("conformance --threads -n 3 --deadline 0", "--deadline"),
    ] {
        anyccl(words).finish().refuses(expected);
    }
}
