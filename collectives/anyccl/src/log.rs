//! Diagnostics: to the application's `tracing` subscriber if it has one, or else to standard error.

use std::fmt::Arguments;
use std::io::Write;
use std::sync::atomic::{AtomicU8, Ordering};

anyccl_hal::keywords! {
    pub enum Level ("log level") {
        Off = "off",
        Error = "error",
        Warn = "warn",
        Info = "info",
        Debug = "debug",
    }
}

static STDERR_LEVEL: AtomicU8 = AtomicU8::new(Level::Warn as u8);

pub fn set_level(level: Level) {
    STDERR_LEVEL.store(level as u8, Ordering::Relaxed);
}

pub fn emit(level: Level, message: Arguments<'_>) {
    if tracing::dispatcher::has_been_set() {
        match level {
            Level::Off => {}
            Level::Error => tracing::error!(target: "anyccl", "{message}"),
            Level::Warn => tracing::warn!(target: "anyccl", "{message}"),
            Level::Info => tracing::info!(target: "anyccl", "{message}"),
            Level::Debug => tracing::debug!(target: "anyccl", "{message}"),
        }
    } else if level as u8 <= STDERR_LEVEL.load(Ordering::Relaxed) {
        // One write keeps the lines of different ranks whole. A closed stream is no reason to fail.
        let _ = std::io::stderr().write_all(format!("anyccl {level}: {message}\n").as_bytes());
    }
}
