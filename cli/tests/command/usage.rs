use std::fs::File;
use std::io;

use crate::harness::anyccl;

#[test]
fn bad_flags_are_refused_once() {
    for (words, expected) in [
        ("dance", "unrecognized subcommand"),
        ("run -n 2", "<CMD>"),
        ("run -n 0 -- true", "expected 1 to"),
        ("run -n 99999999 -- true", "expected 1 to"),
        ("run -n 3 --backends host,abacus -- true", "unknown backend \"abacus\""),
        ("run -n 3 -- ./absent", "cannot start ./absent"),
        ("bench -n 3 all_reduc", "all_reduce"),
        ("bench -n 3 -d complex", "bf16"),
        ("bench -n 3 -o xor", "need an integer type"),
        ("bench -n 3 -b 4X", "expected a size"),
        ("bench -n 3 -b 2K -e 1K", "above the largest"),
        ("bench -n 3 -f 1", "never grow"),
        ("bench -n 3 -e 99999999999G", "that much memory"),
        ("bench -n 3 -e 512T", "but this host has"),
        ("bench -n 3 --iters 0", "--iters"),
        ("bench -n 3 broadcast --root 3", "root 3 is out of range for 3 ranks"),
        ("bench -n 3 --algo bruck", "does not serve all_reduce"),
        ("bench -n 3 --transport pigeon", "expected one of auto, shm, tcp"),
    ] {
        anyccl(words).finish().refuses(expected);
    }
}

#[test]
fn a_bad_variable_is_refused_once() {
    for words in ["run -n 3 -- true", "bench -n 3", "bench"] {
        for (name, expected) in [
            ("ANYCCL_BACKEND", "unknown backend \"bogus\""),
            ("ANYCCL_TRANSPORT", "ANYCCL_TRANSPORT"),
            ("ANYCCL_TIMEOUT", "ANYCCL_TIMEOUT"),
        ] {
            anyccl(words).env(name, "bogus").finish().refuses(expected);
        }
    }
}

#[test]
fn flags_beat_the_environment() {
    let report =
        anyccl("bench -n 2 -e 8 --iters 1 --json --backends host --transport tcp --algo ring")
            .env("ANYCCL_BACKEND", "bogus")
            .env("ANYCCL_TRANSPORT", "bogus")
            .env("ANYCCL_ALGO", "tree")
            .finish()
            .json();
    assert_eq!(report["transports"][0], "tcp");
    assert_eq!(report["results"][0]["algorithm"], "ring");
}

#[test]
fn an_unknown_variable_gets_a_warning() {
    let invocation = anyccl("bench -n 2 -e 8 --iters 1").env("ANYCCL_TRANSPROT", "tcp");
    let stderr = invocation.finish().exits(0).stderr;
    assert!(stderr.contains("ANYCCL_TRANSPROT is unknown; did you mean ANYCCL_TRANSPORT?"));
}

#[test]
fn a_closed_pipe_ends_the_command_quietly() {
    for words in ["info", "bench -n 2", "bench -n 2 -e 8 --json"] {
        let (reader, writer) = io::pipe().unwrap();
        drop(reader);
        let mut invocation = anyccl(words);
        invocation.command.stdout(writer);
        assert_eq!(invocation.finish().exits(0).stderr, "");
    }
}

#[test]
fn a_report_that_cannot_be_written_is_a_failure() {
    let mut invocation = anyccl("info");
    invocation.command.stdout(File::options().write(true).open("/dev/full").unwrap());
    assert!(invocation.finish().exits(1).stderr.contains("cannot write to standard output"));
}
