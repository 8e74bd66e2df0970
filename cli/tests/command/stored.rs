//! Files as release 0.1.0 wrote them, which every later one must open. They are never edited.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::harness::{Invocation, anyccl};

const STORED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/stored/0.1.0");

fn on_file(words: &str, path: impl AsRef<Path>) -> Invocation {
    let mut invocation = anyccl(words);
    invocation.command.arg(Path::new(STORED).join(path));
    invocation
}

fn algorithms(report: &Value) -> Vec<&Value> {
    assert_eq!(report["wrong"], 0);
    report["results"].as_array().unwrap().iter().map(|row| &row["algorithm"]).collect()
}

#[test]
fn plans_are_proved_and_run() {
    for (name, call) in
        [("all_reduce_ring", "all_reduce -n 2"), ("broadcast_tree", "broadcast -n 3 -r 1")]
    {
        let file = format!("{name}.xml");
        assert_eq!(on_file("plan verify --json", &file).finish().json()["verified"], true);
        let bench =
            on_file(&format!("bench {call} -b 1K -e 1K --iters 1 --json --algo-path"), &file);
        assert_eq!(algorithms(&bench.finish().json()), [name]);
    }
}

#[test]
fn a_tuning_table_chooses() {
    if std::thread::available_parallelism().unwrap().get() < 2 {
        return eprintln!("SKIPPED: the table is for two ranks with a core each");
    }
    let bench = anyccl("bench -n 2 --transport tcp -b 16K -e 64K -f 4 --iters 1 --json");
    let report = bench.env("ANYCCL_TUNING", format!("{STORED}/tuning.json")).finish().json();
    assert_eq!(algorithms(&report), ["hierarchical_halving", "ring"]);
}

#[test]
fn a_recording_is_replayed() {
    let report = on_file("replay -n 2 --json", "recording").finish().json();
    assert_eq!((&report["wrong"], &report["unknown"]), (&json!(0), &json!({})));
    assert_eq!((&report["waits"], &report["traffic"]), (&json!(45), &json!([[0, 412], [668, 0]])));
}

#[test]
fn a_recording_outlasts_the_next_in_its_folder() {
    let (folder, stored) = (tempfile::tempdir().unwrap(), Path::new(STORED).join("recording"));
    let files = ["rank-0.json", "rank-1.json", "timeline/rank-0.json", "timeline/rank-1.json"];
    fs::create_dir(folder.path().join("timeline")).unwrap();
    for file in files {
        fs::copy(stored.join(file), folder.path().join(file)).unwrap();
    }
    let restart = anyccl("bench barrier -n 1 --iters 1");
    restart.env("ANYCCL_TRACE", folder.path().display()).finish().exits(0);
    let kept = folder.path().join("run-0");
    for file in files {
        assert!(fs::read(kept.join(file)).unwrap() == fs::read(stored.join(file)).unwrap());
    }
    let ranks = |path| on_file("replay --dry-run --json", path).finish().json()["ranks"].take();
    assert_eq!([ranks(&*kept), ranks(folder.path())], [2, 1]);
}
