//! Which library and call a thread is in, for messages.

use std::cell::Cell;
use std::sync::OnceLock;

static VENDOR: OnceLock<&str> = OnceLock::new();

thread_local! {
    static CALL: Cell<&'static str> = const { Cell::new("") };
}

/// The name of the call that this thread is in.
pub fn call_in_progress() -> &'static str {
    CALL.get()
}

pub fn enter(name: &'static str) {
    CALL.set(name);
}

/// The backend's name for this library, once the driver has begun to start.
pub fn vendor() -> &'static str {
    VENDOR.get().unwrap_or(&"driver")
}

pub fn name_vendor(name: &'static str) {
    VENDOR.get_or_init(|| name);
}
