//! The flags that `bench` shares with nccl-tests.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{BINARY, anyccl};

fn report(flags: &str) -> Value {
    anyccl(&format!("bench --json {flags}")).finish().json()
}

fn column(report: &Value, field: &str) -> Value {
    report["results"].as_array().unwrap().iter().map(|row| row[field].clone()).collect()
}

/// How many all-gathers of 4-byte floats and how many barriers rank 0 records, in one row's two halves.
fn recorded_calls(flags: &str) -> [usize; 2] {
    let folder = TempDir::new().unwrap();
    let bench = anyccl(&format!("bench all_gather -n 2 -b 8 -e 8 -w 0 --iters 5 {flags}"));
    bench.env("ANYCCL_TRACE", folder.path().display()).finish().output();
    let trace = fs::read(folder.path().join("rank-0.json")).unwrap();
    let entries: Vec<Value> = serde_json::from_slice(&trace).unwrap();
    let is_gather = |it: &&Value| it["in_msg_size"] == 1 && it["out_msg_size"] == 2;
    let is_barrier = |it: &&Value| it["comms"] == "barrier";
    [entries.iter().filter(is_gather).count(), entries.iter().filter(is_barrier).count()]
}

#[test]
fn a_pasted_command_line_means_what_it_does_there() {
    let pasted =
        report("--nccl-tests all_reduce_perf -b 8 -e 128 -f 4 -g 2 -c 1 -n 20000 -w 2 -n 30");
    assert_eq!((&pasted["ranks"], &pasted["call_mode"]), (&json!(2), &json!("stream")));
    assert_eq!((column(&pasted, "size"), &pasted["wrong"]), (json!([8, 32, 128]), &json!(0)));
    assert_eq!(pasted["results"][0]["in_place"]["iters"], 30);

    let defaults = report("--nccl-tests -b 1M -e 3M --ranks 2");
    assert_eq!(column(&defaults, "size"), json!([1 << 20, 2 << 20, 3 << 20]));
    assert_eq!(defaults["results"][0]["in_place"]["iters"], 20);
    assert_eq!(column(&report("--nccl-tests -n 1"), "size"), json!([32 << 20]));
}

#[test]
fn the_long_names_are_understood() {
    let report = report(
        "reduce --nthreads 2 --ngpus 1 --minbytes 8 --maxbytes 16 --stepbytes 8 --stepfactor 1 \
         --iters 2 --agg_iters 3 --warmup_iters 0 --check 2 --op max --datatype int32 --root 1 \
         --blocking 2 --cudagraph 0 --average 1",
    );
    assert_eq!((column(&report, "size"), column(&report, "root")), (json!([8, 16]), json!([1, 1])));
}

#[test]
fn threads_and_gpus_multiply_the_ranks_of_each_process() {
    let flags = "all_gather -b 1K -e 1K --iters 1";
    for (ranks, expected) in [("-t 2 -g 3", 6), ("-n 2 -g 2", 4), ("-n 2 --threads -t 2", 4)] {
        let report = report(&format!("{flags} {ranks}"));
        let fields = ["ranks", "threads", "wrong"].map(|name| &report[name]);
        assert_eq!(json!(fields), json!([expected, true, 0]), "{ranks}");
    }
    let launched = |gpus: &str| {
        let script = format!(r#"exec "$BINARY" bench --json {flags} -g {gpus}"#);
        anyccl("run -n 3").env("BINARY", BINARY).script(&script).finish()
    };
    assert_eq!(launched("2").json()["ranks"], 6);
    assert!(launched("$((RANK + 2))").exits(1).stderr.contains("every process as many ranks"));
}

#[test]
fn the_ranks_of_several_processes_record_one_job() {
    let folder = TempDir::new().unwrap();
    let bench = anyccl("bench -n 2 -g 2 -e 8 --iters 1");
    bench.env("ANYCCL_TRACE", folder.path().display()).finish().output();
    let mut replay = anyccl("replay --dry-run --json");
    replay.command.arg(folder.path());
    assert_eq!(replay.finish().json()["ranks"], 4);
}

#[test]
fn sizes_grow_by_a_step_unless_there_is_a_factor() {
    let sizes = |flags| column(&report(&format!("-b 8 -e 40 --iters 1 {flags}")), "size");
    assert_eq!(sizes("-i 12"), json!([8, 20, 32]));
    assert_eq!(sizes("-i 12 -f 4"), json!([8, 32]));
}

#[test]
fn every_rank_is_the_root_in_turn() {
    let report = report("broadcast all_reduce -n 3 -e 8 --iters 1 -r all");
    assert_eq!((column(&report, "root"), &report["wrong"]), (json!([0, 1, 2, null]), &json!(0)));
}

#[test]
fn checks_groups_and_waits_make_their_calls() {
    let [gathers, barriers] = recorded_calls("");
    assert_eq!(gathers, 2 * (5 + 1));
    // Each check also has a barrier.
    assert_eq!(recorded_calls("-c 0"), [2 * 5, barriers - 2]);
    assert_eq!(recorded_calls("-c 3"), [2 * (5 + 3), barriers + 2 * 2]);
    assert_eq!(recorded_calls("-m 4"), [2 * (5 * 4 + 1), barriers]);
    for (mode, more) in [(0, 0), (1, 2 * 5), (2, 0), (3, 2 * 5)] {
        assert_eq!(recorded_calls(&format!("-z {mode}")), [gathers, barriers + more], "-z {mode}");
    }
}

#[test]
fn every_operation_checks_out_in_groups() {
    for flags in ["", "-z 0", "-z 3"] {
        let report = report(&format!("all -n 3 -b 96 -e 384K -f 4096 -w 1 --iters 2 -m 3 {flags}"));
        assert_eq!(report["call_mode"], if flags.is_empty() { "blocking" } else { "stream" });
        assert_eq!(report["results"][0]["out_of_place"]["iters"], 6);
        assert_eq!(report["wrong"], 0);
    }
}

#[test]
fn a_run_with_no_check_does_not_claim_to_be_right() {
    let flags = "-n 2 -e 8 --iters 1 -c 0";
    let unchecked = report(flags);
    assert!(unchecked["wrong"].is_null() && unchecked["results"][0]["in_place"]["wrong"].is_null());
    let table = anyccl(&format!("bench {flags}")).finish().output();
    assert!(table.matches("N/A").count() == 2 && table.ends_with(": not checked\n"), "{table}");
}

#[test]
fn bad_values_are_refused_once() {
    for (flags, expected) in [
        ("-g 0", "expected 1 to"),
        ("-t 16384 -g 16384", "268435456 ranks in all"),
        ("-g 2 --backends abacus", "unknown backend \"abacus\""),
        ("-m 0", "--agg-iters"),
        ("-z 4", "0, 1, 2, 3"),
        ("-a 4", "0, 1, 2, 3"),
        ("-r some", "expected a rank, or all"),
        ("-i 0", "raise -i"),
        ("-i 1 -e 1T", "raise -i"),
        ("-n 2 -G 1", "host has no graphs"),
        ("-n 2 -G 1 -z 1", "cannot capture a wait"),
        ("--nccl-tests -n 0", "--iters"),
    ] {
        anyccl(&format!("bench {flags}")).finish().refuses(expected);
    }
}
