use serde_json::json;

use crate::harness::anyccl;

#[test]
fn json_lists_the_host_backend_and_both_transports() {
    let info = anyccl("info --json").finish().json();
    assert_eq!(info["version"], anyccl::VERSION);
    assert_eq!(info["host_isa"], anyccl_host::Isa::best().to_string());
    assert_eq!(info["selected"], json!({"backend": "host", "device": 0}));
    let cpus = rustix::thread::sched_getaffinity(None).unwrap().count() as usize;
    assert_eq!(info["topology"]["cpus"].as_array().unwrap().len(), cpus);
    assert_eq!(info["topology"]["devices"][0]["backend"], "host");
    let find = |list: &str, name: &str| {
        info[list].as_array().unwrap().iter().find(|entry| entry["name"] == name).unwrap()
    };
    assert_eq!(find("backends", "host")["devices"][0]["peer_access"], json!([0]));
    for name in ["shm", "tcp"] {
        let expected = json!({"name": name, "available": true, "reason": null});
        assert_eq!(find("transports", name), &expected);
    }
}

#[test]
fn a_bad_backend_is_an_error_after_the_report() {
    let finished = anyccl("info").env("ANYCCL_BACKEND", "abacus").finish().exits(2);
    assert!(finished.stdout.contains("host: available\n    device 0: "), "{finished:?}");
    assert!(finished.stderr.contains("unknown backend \"abacus\""), "{finished:?}");
}
