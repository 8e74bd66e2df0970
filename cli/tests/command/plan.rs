//! `anyccl plan simulate`.

use serde_json::{Value, json};

use crate::harness::anyccl;

fn results(words: &str) -> Vec<Value> {
    let report = anyccl(&format!("plan simulate --json {words}")).finish().json();
    report["results"].as_array().unwrap().clone()
}

#[test]
fn a_large_all_reduce_takes_the_time_of_one_crossing() {
    let [row] = &results("--hosts 2x2 --network 1Gbit -b 64M")[..] else { panic!() };
    assert_eq!(row["algorithm"], "hierarchical");
    let bytes = ["device_bytes", "network_bytes", "busiest_host_bytes"].map(|name| &row[name]);
    assert_eq!(bytes, [0, 128 << 20, 64 << 20]);
    let on_the_wire = f64::from(64 << 20) / 125.0;
    assert!((1.0..1.02).contains(&(row["time_us"].as_f64().unwrap() / on_the_wire)), "{row}");
}

#[test]
fn all_algorithms_are_listed_fastest_first_with_the_default_marked() {
    let rows = results("broadcast --hosts 4x2:cuda+1 -r 5 -b 1K -e 1K --algo all");
    assert_eq!(rows.len(), 5);
    assert!(rows.is_sorted_by_key(|row| row["time_us"].as_f64()));
    assert_eq!(rows.iter().filter(|row| row["chosen"] == json!(true)).count(), 1);
    let table = anyccl("plan simulate barrier --hosts 2").finish().output();
    assert!(table.starts_with("Predicted for barrier among 2 ranks on 1 host"), "{table}");
    assert!(table.ends_with("1  direct *\n"), "{table}");
}

#[test]
fn the_default_is_what_real_ranks_choose() {
    let chosen = |rows: &[Value]| rows.iter().map(|it| it["algorithm"].clone()).collect::<Vec<_>>();
    let sizes = "-b 48 -e 4M -f 8";
    let real = anyccl(&format!("bench -n 6 --transport tcp --iters 1 -w 0 --json {sizes}"));
    let real = chosen(real.finish().json()["results"].as_array().unwrap());
    assert_eq!(chosen(&results(&format!("--hosts 6x1 {sizes}"))), real);
    assert_ne!(real.first(), real.last());
}

#[test]
fn what_cannot_be_simulated_is_refused() {
    for (words, expected) in [
        ("--hosts 2xcuda", "\"cuda\" is not a count"),
        ("--hosts 200x100", "at most 16384 ranks"),
        ("--hosts 2 --network 1Gb", "one of the units Mbit, Gbit"),
        ("--hosts 2 --slice-bytes 1K", "a power of two from 128 KiB"),
        ("reduce --hosts 2 -r 2", "root 2 is out of range for 2 ranks"),
        ("send --hosts 2", "send is not a collective"),
        ("gather_v --hosts 2 --algo ring", "ring does not serve gather_v; expected one of direct"),
    ] {
        anyccl(&format!("plan simulate {words}")).finish().refuses(expected);
    }
}

#[test]
fn a_collective_with_no_root_ignores_one() {
    let rows =
        |root| results(&format!("all_reduce --hosts 3,1,2 -b 1M -e 1M --algo all -r {root}"));
    assert_eq!(rows(4), rows(0));
}

#[test]
fn a_plan_is_not_written_over() {
    let plan = tempfile::NamedTempFile::new().unwrap();
    let path = plan.path().display();
    anyccl(&format!("plan export all_reduce --algo ring -n 2 -o {path}")).finish().exits(0);
    anyccl(&format!("plan show {path} -o {path}")).finish().refuses("it is the command's input");
    anyccl(&format!("plan verify {path}")).finish().exits(0);
}
