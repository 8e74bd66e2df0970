//! Why the command stops early, and the exit status that goes with it.

use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;

use anyccl::{Error, hal};

/// The exit status when a check or a rank failed.
pub const FAILED: u8 = 1;
/// The exit status for bad usage or input.
pub const BAD_INPUT: u8 = 2;

#[derive(Debug, PartialEq, Eq)]
pub struct Failure {
    pub status: u8,
    pub message: Option<String>,
}

pub type Result<T> = std::result::Result<T, Failure>;

impl Failure {
    pub fn failed(message: impl Display) -> Self {
        Self { status: FAILED, message: Some(message.to_string()) }
    }

    pub fn bad_input(message: impl Display) -> Self {
        Self { status: BAD_INPUT, message: Some(message.to_string()) }
    }

    pub fn unwritable(path: &Path, why: impl Display) -> Self {
        Self::bad_input(format!("cannot write {}: {why}", path.display()))
    }

    /// For when there is nothing to say, or another process says it.
    pub fn silent(status: u8) -> Self {
        Self { status, message: None }
    }

    /// Prints the message and gives the exit status.
    pub fn report(self) -> u8 {
        if let Some(message) = self.message {
            // One write keeps the lines of different ranks whole.
            let _ = io::stderr().write_all(format!("anyccl: {message}\n").as_bytes());
        }
        self.status
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Config(_)
            | Error::InvalidArgument(_)
            | Error::Backend(hal::Error::Unavailable(_) | hal::Error::OutOfMemory { .. }) => {
                Self::bad_input(error)
            }
            _ => Self::failed(error),
        }
    }
}
