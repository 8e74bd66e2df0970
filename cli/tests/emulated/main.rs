//! The command on the emulated GPUs, whose memory the CPU cannot touch.

#[expect(dead_code, reason = "the other tests of the command use the rest")]
#[path = "../command/harness.rs"]
mod harness;

use std::env;

use serde_json::{Value, json};

use crate::harness::{Invocation, anyccl};

const GPUS: [&str; 3] = ["cuda", "rocm", "xpu"];

/// Passes on what `ci/emulate` has set, and makes a leaked handle a failure.
fn emulated(words: &str) -> Invocation {
    assert!(env::var_os("ZE_ENABLE_ALT_DRIVERS").is_some(), "run this under ci/emulate");
    let wanted = |name: &str| {
        ["LD_LIBRARY_PATH", "HOME", "ZE_", "POCL_"].iter().any(|start| name.starts_with(start))
    };
    let mut invocation = anyccl(words).env("EMULATED_LEAKS", "fail");
    invocation.command.envs(env::vars_os().filter(|(name, _)| name.to_str().is_some_and(wanted)));
    invocation
}

fn each(list: &Value, field: &str) -> Value {
    list.as_array().unwrap().iter().map(|entry| entry[field].clone()).collect()
}

fn backend_in(info: Invocation, name: &str) -> Value {
    let info = info.finish().json();
    let mut backends = info["backends"].as_array().unwrap().iter();
    backends.find(|backend| backend["name"] == name).unwrap().clone()
}

#[test]
fn info_shows_peer_access_and_why_a_backend_is_unavailable() {
    for name in GPUS {
        for (allowed, expected) in [(1, json!([[0, 1], [0, 1]])), (0, json!([[0], [1]]))] {
            let backend =
                backend_in(emulated("info --json").env("EMULATED_PEER_ACCESS", allowed), name);
            assert_eq!(each(&backend["devices"], "peer_access"), expected, "{backend}");
        }
        let backend = backend_in(emulated("info --json").env("EMULATED_DEVICES", 0), name);
        assert!(backend["available"] == false && backend["reason"].is_string(), "{backend}");
    }
}

#[test]
fn info_shows_where_each_gpu_is_on_the_pci_bus() {
    let info = emulated("info --json").finish().json();
    let devices = info["topology"]["devices"].as_array().unwrap();
    for (name, address) in
        [("cuda", "e3e3:02:00.0"), ("rocm", "e3e3:81:00.0"), ("xpu", "e3e4:02:00.0")]
    {
        let second = devices.iter().find(|it| it["backend"] == name && it["index"] == 1);
        assert_eq!(second.unwrap()["pci_address"], address);
    }
}

#[test]
fn info_shows_what_joins_the_gpus() {
    let info = |words, devices, nvlink| {
        emulated(words).env("EMULATED_DEVICES", devices).env("EMULATED_NVLINK", nvlink)
    };
    for (devices, nvlink, name, interconnect, gigabytes) in [
        (8, 1, "NVSwitch", "switch", 450u64),
        (4, 1, "NVLink", "mesh", 150),
        (2, 0, "PCIe", "bus", 32),
    ] {
        let expected = json!([{
            "name": name,
            "interconnect": interconnect,
            "bytes_per_second": gigabytes * 1_000_000_000,
            "devices": (1..devices).collect::<Vec<_>>(),
        }]);
        assert_eq!(
            backend_in(info("info --json", devices, nvlink), "cuda")["devices"][0]["links"],
            expected
        );
    }
    let text = info("info", 3, 1).finish().stdout;
    assert!(text.contains("\n      NVLink, 225 GB/s, to device 0, 2\n"), "{text}");
}

#[test]
fn the_kernels_check_out_on_a_device_that_says_it_is_emulated() {
    for name in GPUS {
        let words = format!("bench-kernel --backend {name} --device 1 -s 4K --iters 1 --json");
        let report = emulated(&words).finish().json();
        assert_eq!((&report["wrong"], &report["device"]["index"]), (&json!(0), &json!(1)));
        assert_eq!(report["results"].as_array().unwrap().len(), 15);
        assert!(report["device"]["name"].as_str().unwrap().to_lowercase().contains("emulated"));
    }
}

#[test]
fn a_kernel_that_the_device_lacks_is_skipped_with_the_reason() {
    let words = "bench-kernel --backend xpu -s 4K -d f64,f32 --inputs 2 --iters 1 --json";
    let report = emulated(words).env("EMULATED_F64", 0).finish().json();
    assert_eq!(each(&report["results"], "type"), json!(["f32"]));
    assert!(report["skips"][0]["reason"].as_str().unwrap().contains("f64"), "{report}");
}

#[test]
fn unequal_islands_check_out_as_threads_and_as_processes() {
    for (flags, indices) in [
        ("--threads --calls stream", [0, 1, 0, 1, 0, 0]),
        ("--threads --calls stream --device 0", [0; 6]),
        ("--threads", [0, 1, 0, 1, 0, 0]),
        ("--calls stream --device 0", [0; 6]),
    ] {
        let backends = "cuda,cuda,xpu,xpu,xpu,host";
        let words = format!("bench all -n 6 --backends {backends} -b 6K -e 6K -w 0 --iters 2");
        // Threads must not take a launcher's local rank for their own.
        let invocation = emulated(&format!("{words} --json {flags}")).env("LOCAL_RANK", 0);
        let queues = if flags.contains("--threads --calls stream") { 8 } else { 1 };
        let report = invocation.env("EMULATED_QUEUES", queues).finish().json();
        assert_eq!((&report["wrong"], &report["memory"]), (&json!(0), &json!("device")));
        assert_eq!(report["backends"], json!(backends.split(',').collect::<Vec<_>>()));
        assert_eq!(each(&report["devices"], "index"), json!(indices));
    }
}

#[test]
fn the_ranks_of_several_processes_take_the_devices_in_turn() {
    let words = "bench -n 2 -g 2 --backends cuda -b 1K -e 1K -w 0 --iters 1 --json";
    let report = emulated(words).env("EMULATED_DEVICES", 4).finish().json();
    assert_eq!(each(&report["devices"], "index"), json!([0, 1, 2, 3]));
}

#[test]
fn iterations_are_captured_and_replayed() {
    let bench = |name: &str, ranks: &str| {
        let flags = "-b 1K -e 1K -w 0 --iters 2 -m 2 -G 3 --json";
        emulated(&format!("bench all_reduce sendrecv {ranks} --backends {name} {flags}"))
    };
    for name in ["cuda", "rocm"] {
        for ranks in ["-n 2", "-g 2"] {
            let report = bench(name, ranks).finish().json();
            let iters = &report["results"][0]["in_place"]["iters"];
            assert_eq!((&report["wrong"], iters), (&json!(0), &json!(2 * 2 * 3)), "{name} {ranks}");
        }
    }
    // Three measurements each have three launches that are timed, and one that is checked.
    let failing =
        |nth| bench("cuda", "-n 2").env("EMULATED_FAIL", format!("cuGraphLaunch:{nth}:1")).finish();
    assert!(failing(12).exits(1).stderr.contains("cannot launch a graph"));
    assert_eq!(failing(13).json()["wrong"], 0);
}

#[test]
fn a_device_out_of_memory_is_one_clear_error() {
    for name in GPUS {
        for words in ["bench -n 2 -b 1G", "bench -n 2 -b 1G --threads", "bench-kernel -s 1G"] {
            let invocation = emulated(words).env("ANYCCL_BACKEND", name);
            invocation.env("EMULATED_MEMORY", 256 << 20).finish().refuses("out of memory");
        }
    }
}

#[test]
fn a_trace_replays_on_mixed_vendors() {
    let mut replay = emulated("replay -n 3 --json --backends cuda,xpu,host");
    replay.command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/traces/basic.json"));
    let report = replay.finish().json();
    assert_eq!(
        (&report["wrong"], &report["backends"]),
        (&json!(0), &json!(["cuda", "xpu", "host"]))
    );
}
