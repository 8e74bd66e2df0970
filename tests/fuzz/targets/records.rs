//! Fuzzes `anyccl_control::fuzz::records`.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| anyccl_control::fuzz::records(bytes));
