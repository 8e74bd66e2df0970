//! End-to-end tests of the `anyccl` binary.

mod bench;
mod bench_kernel;
mod conformance;
mod hardware;
mod harness;
mod info;
mod nccl_tests;
mod outside_launcher;
mod own_plans;
mod plan;
mod plugins;
mod replay;
mod run;
mod scale;
mod stored;
mod threads;
mod tune;
mod usage;
