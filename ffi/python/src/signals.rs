//! Letting Python's handlers of signals run during a wait.

use std::cell::Cell;
use std::ptr;
use std::time::{Duration, Instant};

use pyo3::prelude::*;

/// How long Ctrl-C may go unnoticed.
pub const BETWEEN_SIGNALS: Duration = Duration::from_millis(50);

thread_local! {
    /// The communicator whose call this thread has stopped polling, to run signals' handlers.
    pub static SUSPENDED: Cell<*const anyccl::Communicator> = const { Cell::new(ptr::null()) };
}

/// Makes a blocking call, which runs signals' handlers whenever it asks whether to keep waiting. They
/// may not use `busy`.
pub fn heeding_signals(
    busy: *const anyccl::Communicator,
    call: impl FnOnce(&mut dyn FnMut() -> bool) -> PyResult<()>,
) -> PyResult<()> {
    let (mut last_look, mut signals) = (None, Ok(()));
    let outcome = call(&mut || {
        if signals.is_ok() && last_look.get_or_insert_with(Instant::now).elapsed() > BETWEEN_SIGNALS
        {
            let outer = SUSPENDED.replace(busy);
            signals = Python::try_attach(|py| py.check_signals()).unwrap_or(Ok(()));
            SUSPENDED.set(outer);
            last_look = None;
        }
        signals.is_ok()
    });
    signals.and(outcome)
}
