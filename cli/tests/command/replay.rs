//! `anyccl replay`, and `ANYCCL_TRACE`.

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{Invocation, anyccl, wait_for};

const BASIC: &str = include_str!("../../../tests/traces/basic.json");

/// With a file for each text.
fn folder(texts: &[&str]) -> TempDir {
    let folder = TempDir::new().unwrap();
    (0..).zip(texts).for_each(|(rank, text)| {
        fs::write(folder.path().join(format!("{rank}.json")), text).unwrap()
    });
    folder
}

fn replay(folder: &TempDir, name: &str, flags: &str) -> Invocation {
    let mut invocation = anyccl(&format!("replay {flags}"));
    invocation.command.arg(folder.path().join(name));
    invocation
}

#[test]
fn every_kind_of_call_is_replayed_checked_and_counted() {
    let files = folder(&[BASIC]);
    let report = replay(&files, "0.json", "-n 3 --json --paced --repeat 1").finish().json();
    assert_eq!((&report["wrong"], report["results"].as_array().unwrap().len()), (&json!(0), 10));
    assert_eq!(
        report["operations"]["send"],
        json!({"calls": 1, "input_bytes": 2_400_000, "output_bytes": 2_400_000})
    );
    // All-reduce, all-gather and all-to-all, and then what is particular to each pair.
    let all = 400_000 + 10 + 16;
    let traffic = [
        [0, all + 56 + 3 + 2_400_000, all + 20],
        [all + 4 + 2_400_000, 0, all + 20],
        [all + 80 + 4 + 6, all + 56 + 3 + 6, 0],
    ];
    assert_eq!(report["traffic"], json!(traffic));
    assert!(report["passes_us"][0].as_f64() >= Some(50_000.0));

    let only = replay(&files, "0.json", "-n 3 --threads --json --no-check --only recv,all_to_all")
        .finish()
        .json();
    assert_eq!(
        Vec::from_iter(only["operations"].as_object().unwrap().keys()),
        ["all_to_all_v", "recv", "send"]
    );
    assert_eq!(only["wrong"], Value::Null);
}

#[test]
fn traces_are_compared_before_anything_runs() {
    let odd = folder(&[BASIC, BASIC, &BASIC.replace("Half", "Float")]);
    for flags in ["--dry-run", "-n 3"] {
        replay(&odd, "", flags)
            .finish()
            .refuses("call 3 of rank 2 (all_gather of 5 f32) differ in the type");
    }
    replay(&odd, "", "").finish().refuses("give -n 3");
    replay(&folder(&[BASIC, BASIC]), "", "--dry-run")
        .finish()
        .refuses("the file of rank 2 is missing");
    replay(&folder(&[BASIC, &BASIC[..99], BASIC]), "", "-n 3")
        .finish()
        .refuses("1.json: the file is cut off");
    let huge = folder(&[&BASIC.replace("300000", "500000000000")]);
    replay(&huge, "0.json", "-n 3").finish().refuses("of memory, but this host has");
    let one = replay(&odd, "2.json", "--dry-run --json").finish().json();
    assert_eq!(
        (&one["ranks"], &one["operations"]["all_gather"]["input_bytes"]),
        (&json!(3), &json!(20))
    );
}

#[test]
fn an_unknown_operation_is_reported_and_stays_text() {
    let files = folder(&[&BASIC.replace("\"barrier\"", "\"<script>x</script>\"")]);
    let (page, mut run) = (files.path().join("page.html"), replay(&files, "0.json", "-n 3"));
    run.command.arg("--html").arg(&page);
    let said = run.finish().exits(0).stderr;
    assert!(
        said.contains(r#""<script>x</script>" is an unknown operation; left out 3 calls"#),
        "{said}"
    );
    let page = fs::read_to_string(page).unwrap();
    assert!(
        !page.contains("<script") && !page.contains("http") && page.contains("&lt;script&gt;x")
    );
    assert_eq!(
        (page.matches("<rect").count(), page.matches("bytes\" style").count()),
        (7 * 3 + 2 + 4, 9)
    );
}

#[test]
fn a_recording_of_every_operation_replays() {
    let recorded = folder(&[]);
    let bench = anyccl("bench all -n 3 -b 1K -e 1K -r 2 -w 0 --iters 1 -d bf16,f8e5m2");
    bench.env("ANYCCL_TRACE", recorded.path().display()).finish().exits(0);
    let report = replay(&recorded, "", "-n 3 --json").finish().json();
    assert_eq!(report["wrong"], 0);
    let operations: std::collections::HashSet<_> =
        report["results"].as_array().unwrap().iter().map(|row| &row["collective"]).collect();
    assert_eq!(operations.len(), 15, "{operations:?}");

    let timeline: Vec<Value> =
        serde_json::from_slice(&fs::read(recorded.path().join("timeline/rank-0.json")).unwrap())
            .unwrap();
    let calls: u64 = report["operations"]
        .as_object()
        .unwrap()
        .values()
        .map(|it| it["calls"].as_u64().unwrap())
        .sum();
    assert_eq!(
        timeline.iter().filter(|event| event["ph"] == "X" && event["dur"].is_number()).count()
            as u64,
        calls
    );
}

#[test]
fn a_recording_keeps_subgroups_and_their_ranks() {
    let (source, recorded) = (folder(&[BASIC]), folder(&[]));
    let original = replay(
        &source,
        "0.json",
        "-n 3 --threads --json --no-check -w 0 --repeat 1 --only broadcast",
    );
    let original = original.env("ANYCCL_TRACE", recorded.path().display()).finish().json();
    let again = replay(&recorded, "", "-n 3 --json --only broadcast").finish().json();
    assert_eq!(
        [&original["traffic"], &again["traffic"]],
        [&json!([[0, 0, 0], [0, 0, 0], [80, 0, 0]]); 2]
    );
}

#[test]
fn a_killed_jobs_trace_is_readable() {
    let recorded = folder(&[]);
    let mut running = anyccl("bench -n 2 --threads -e 8 --iters 1000000000")
        .env("ANYCCL_TRACE", recorded.path().display())
        .start();
    wait_for("calls", || {
        fs::metadata(recorded.path().join("rank-1.json")).is_ok_and(|file| file.len() > 100_000)
    });
    running.signal(Signal::KILL);
    running.finish();
    let report = replay(&recorded, "rank-1.json", "--dry-run --json").finish().json();
    assert!(report["operations"]["all_reduce"]["calls"].as_u64() > Some(100));
}

#[test]
fn a_replay_does_not_record_over_its_traces() {
    let files = folder(&[BASIC]);
    let run = replay(&files, "0.json", "-n 3").env("ANYCCL_TRACE", files.path().display());
    run.finish().refuses("would become its newest run");
}

fn record(folder: &TempDir, operation: &str, ranks: usize) {
    let bench = anyccl(&format!("bench {operation} -n {ranks} -b 1K -e 1K -w 0 --iters 1"));
    bench.env("ANYCCL_TRACE", folder.path().display()).finish().exits(0);
}

/// The number of ranks, and whether they made `operation`.
fn summary(report: &Value, operation: &str) -> (u64, bool) {
    (report["ranks"].as_u64().unwrap(), report["operations"][operation].is_object())
}

#[test]
fn a_restart_keeps_every_run_and_the_newest_is_replayed_whole() {
    let recorded = folder(&[]);
    let runs = [("scatter", 3), ("all_to_all", 2), ("reduce_scatter", 4), ("gather_v", 2)];
    for (operation, ranks) in runs {
        record(&recorded, operation, ranks);
        let report = replay(&recorded, "", &format!("-n {ranks} --json")).finish().json();
        assert_eq!((report["ranks"].as_u64(), &report["wrong"]), (Some(ranks as u64), &json!(0)));
        let newest = recorded.path().join(report["newest_run"].as_str().unwrap());
        for rank in 0..4 {
            for name in [format!("rank-{rank}.json"), format!("timeline/rank-{rank}.json")] {
                let [named, kept] =
                    [recorded.path(), &newest].map(|it| fs::read(it.join(&name)).ok());
                assert!(named == kept && named.is_some() == (rank < ranks), "{name}");
            }
        }
    }
    let report = replay(&recorded, "", "--dry-run --json").finish().json();
    let earlier = report["earlier_runs"].as_array().unwrap();
    assert_eq!(earlier.len(), 3);
    for (run, (operation, ranks)) in earlier.iter().zip(runs) {
        let report = replay(&recorded, run.as_str().unwrap(), "--dry-run --json").finish().json();
        assert_eq!(summary(&report, operation), (ranks as u64, true));
    }
    let said = replay(&recorded, "", "--dry-run").finish().output();
    assert!(
        said.contains("the newest of 4 runs") && said.contains(earlier[2].as_str().unwrap()),
        "{said}"
    );
    replay(&recorded, "", "-n 3").finish().refuses("the newest of 4 runs");
}

#[test]
fn a_recording_with_no_folders_for_its_runs_opens_and_outlasts_the_next() {
    let recorded = folder(&[]);
    for rank in 0..3 {
        fs::write(recorded.path().join(format!("rank-{rank}.json")), BASIC).unwrap();
    }
    for own in ["run-0", "run-7", "run-8-baseline"] {
        fs::create_dir(recorded.path().join(own)).unwrap();
    }
    let dry_run =
        |name| summary(&replay(&recorded, name, "--dry-run --json").finish().json(), "send");
    assert_eq!(dry_run(""), (3, true));
    record(&recorded, "all_reduce", 2);
    assert_eq!([dry_run(""), dry_run("run-0")], [(2, false), (3, true)]);
}

#[test]
fn a_page_is_not_written_over_a_trace() {
    let files = folder(&[BASIC; 3]);
    let (trace, mut run) = (files.path().join("2.json"), replay(&files, "", "--dry-run"));
    run.command.arg("--html").arg(&trace);
    run.finish().refuses("it is the command's input");
    assert_eq!(fs::read_to_string(trace).unwrap(), BASIC);
}
