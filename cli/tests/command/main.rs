//! End-to-end tests of the `anyccl` binary.

mod bench;
mod conformance;
mod harness;
mod info;
mod outside_launcher;
mod plugins;
mod run;
mod usage;
