use std::fs;

use anyccl::recorded_runs;

use crate::{assert_works, config, on_ranks};

#[test]
fn a_process_that_takes_anothers_number_records_beside_it() {
    let folder = tempfile::tempdir().unwrap();
    let config = config().trace(folder.path());
    on_ranks(&config, 1, |comm| assert_works(&comm));
    let others = recorded_runs(folder.path()).unwrap()[0].join("rank-1.json");
    fs::write(&others, "[]").unwrap();
    on_ranks(&config, 2, |comm| assert_works(&comm));
    assert_eq!(fs::read_to_string(others).unwrap(), "[]");
    assert!(fs::read_to_string(folder.path().join("rank-1.json")).unwrap().contains("all_gather"));
}
