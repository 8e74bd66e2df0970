//! `anyccl tune`, and its table in use.

use std::fs;

use serde_json::Value;
use tempfile::TempDir;

use crate::harness::anyccl;

const QUICK: &str = "-b 1K -e 4K -w 0 --iters 1";

#[test]
fn calls_then_use_what_was_found_fastest() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("table.json");
    let tune = anyccl(&format!("tune -n 3 {QUICK} --json --output {}", path.display()));
    // What the environment asks for must not pass for the default.
    let report = tune.env("ANYCCL_ALGO", "ring").env("ANYCCL_TUNING", "/no/such").finish().json();
    let written: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    assert_eq!((&report["table"], &written["job"]["hosts"]), (&written, &"3:host".into()));
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);

    let bench =
        |table: &str| anyccl(&format!("bench all {QUICK} --json -n 3")).env("ANYCCL_TUNING", table);
    let tuned = report["results"].as_array().unwrap();
    assert_eq!(tuned.len(), 10 * 3 + 1);
    for (table, field) in [("", "default_algorithm"), (path.to_str().unwrap(), "algorithm")] {
        let rows = bench(table).finish().json()["results"].take();
        for row in tuned {
            let same = |it: &&Value| ["collective", "size"].iter().all(|key| it[key] == row[key]);
            assert_eq!(
                rows.as_array().unwrap().iter().find(same).unwrap()["algorithm"],
                row[field]
            );
        }
    }

    let other = anyccl("bench -n 2").env("ANYCCL_TUNING", path.display()).finish().exits(2);
    assert!(other.stderr.contains("was made for 3 ranks, and this job has 2"), "{}", other.stderr);
}

#[test]
fn a_deterministic_job_is_offered_only_folds_in_rank_order() {
    let folder = TempDir::new().unwrap();
    let tune =
        anyccl(&format!("tune all_reduce -n 3 {QUICK} --output {}/t", folder.path().display()));
    let finished = tune.env("ANYCCL_DETERMINISTIC", 1).env("ANYCCL_LOG", "debug").finish().exits(0);
    let runs = finished.stderr.lines().filter_map(|it| it.split_once("rank 0 runs all_reduce by "));
    assert_eq!(runs.map(|(_, name)| name).collect::<Vec<_>>(), ["one_shot", "direct"]);
    assert!(finished.stdout.contains("set ANYCCL_TUNING="), "{}", finished.stdout);
}

#[test]
fn what_cannot_work_is_refused_before_any_measuring() {
    anyccl("tune sendrecv gather_v -n 2").finish().refuses("only these can be tuned: broadcast");
    anyccl("tune -n 2 --output /no/such/table").finish().refuses("cannot write /no/such/table");
    anyccl("tune -n 2 --output /dev/null").finish().refuses("it is not an ordinary file");
}

#[test]
fn a_table_that_was_not_named_is_kept() {
    let folder = TempDir::new().unwrap();
    for ranks in 1..=3 {
        let mut tune = anyccl(&format!("tune barrier -n {ranks} {QUICK}"));
        tune.command.current_dir(&folder);
        tune.finish().exits(0);
    }
    for (ranks, end) in (1..).zip(["1.json", "2.json", "json"]) {
        let table = fs::read(folder.path().join("anyccl-tuning").with_extension(end)).unwrap();
        assert_eq!(serde_json::from_slice::<Value>(&table).unwrap()["job"]["ranks"], ranks);
    }
}
