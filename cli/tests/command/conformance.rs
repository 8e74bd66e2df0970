use serde_json::json;

use crate::harness::anyccl;

const FEW_CASES: &str = "conformance --filter barrier/";

#[test]
fn json_junit_and_text_agree() {
    let mut running = anyccl(&format!("{FEW_CASES} -n 2 --json --junit out.xml")).start();
    let report = running.finish().json();
    assert_eq!(report["backends"], json!(["host", "host"]));
    let [passed, failed, skipped] =
        ["passed", "failed", "skipped"].map(|name| report[name].as_u64().unwrap() as usize);
    assert!(passed > 0 && failed == 0, "{report}");
    assert_eq!(report["skips"].as_array().unwrap().len(), skipped);
    assert_eq!(running.read("out.xml").matches("<testcase ").count(), passed + skipped);

    let text = anyccl(&format!("{FEW_CASES} -n 2")).finish().output();
    assert!(text.ends_with(&format!("\n{passed} passed, 0 failed, {skipped} skipped\n")), "{text}");
}

#[test]
fn a_named_transport_is_the_only_one() {
    for (flags, variable, expected) in [
        ("", "", [true, true]),
        ("", " TCP ", [false, true]),
        ("--transport shm", "tcp", [true, false]),
        ("--transport auto", "tcp", [true, true]),
        ("--transport tcp", "bogus", [false, true]),
    ] {
        let invocation = anyccl(&format!("{FEW_CASES} -n 2 --junit out.xml {flags}"));
        let mut running = invocation.env("ANYCCL_TRANSPORT", variable).start();
        running.finish().exits(0);
        let junit = running.read("out.xml");
        assert_eq!(["shm", "tcp"].map(|name| junit.contains(name)), expected, "{junit}");
    }
}

#[test]
fn bad_input_is_refused_once() {
    for (flags, expected) in [
        ("--filter no-such-case", "no-such-case"),
        ("--full --junit absent/out.xml", "cannot write the JUnit report to absent/out.xml"),
        ("--backends abacus", "unknown backend \"abacus\""),
    ] {
        anyccl(&format!("conformance -n 3 {flags}")).finish().refuses(expected);
    }
}
