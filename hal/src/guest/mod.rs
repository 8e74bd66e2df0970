//! Living in someone else's process, which may fork or take signals at any time.

mod fork;
mod signals;
mod thread;

pub use fork::{
    ForkStage, GlobalGuard, Local, Origin, identity_of, lock_global, on_fork, withhold,
};
pub use signals::{keeping_signal_handlers, with_signals_blocked, without_sigpipe};
pub use thread::{Worker, spawn};
