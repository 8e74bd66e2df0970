//! Writing to a socket without waiting, and without leaving a gap in what it carries.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;

use anyccl_os::descriptor;

/// What a socket has not taken yet. Were that dropped, nothing after it could be read or decrypted.
#[derive(Debug, Default)]
pub struct Unsent(Vec<u8>);

impl Unsent {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Sends what it has, and then `bytes`. If that would block, it says so and keeps the rest.
    pub fn send(&mut self, socket: impl AsFd, bytes: &[u8]) -> io::Result<()> {
        self.0.extend_from_slice(bytes);
        let mut outcome = Ok(());
        while !self.is_empty() && outcome.is_ok() {
            outcome = descriptor::send(&socket, &self.0, None).map(|sent| _ = self.0.drain(..sent));
        }
        if !outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
            self.0 = Vec::new();
        }
        outcome
    }
}
