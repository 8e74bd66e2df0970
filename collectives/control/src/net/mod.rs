//! The control plane's plumbing: its thread, its sockets, and who may use them.

pub mod acceptor;
pub mod address;
pub mod clock;
pub mod dial;
pub mod handshake;
pub mod id;
pub mod interfaces;
pub mod listener;
pub mod manager;
pub mod multiplexer;
pub mod socket;
pub mod stream;
pub mod thread;
pub mod unsent;
