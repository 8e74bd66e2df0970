//! What carries a request and its answers.

use std::io;
use std::os::fd::OwnedFd;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::handshake::HandshakeError;
use super::multiplexer::Substream;
use super::socket::Socket;

pub enum ControlStream {
    /// A connection of its own.
    Own(Socket),
    /// A part of the one that the splits of two ranks share.
    Shared(Substream),
}

impl ControlStream {
    pub async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        match self {
            Self::Own(socket) => socket.send(message, None).await,
            Self::Shared(substream) => substream.send(message, None, false),
        }
    }

    /// Sends this end's last message, which is short, without giving way to other tasks.
    pub fn answer_now(&mut self, message: &impl Serialize) -> io::Result<()> {
        match self {
            Self::Own(socket) => socket.send_now(message),
            Self::Shared(substream) => substream.send(message, None, true),
        }
    }

    /// Receives a message of at most `limit` bytes.
    pub async fn receive<T: DeserializeOwned>(&mut self, limit: usize) -> io::Result<T> {
        match self {
            Self::Own(socket) => socket.receive(limit).await,
            Self::Shared(substream) => substream.receive(limit).await,
        }
    }

    pub fn take_descriptor(&mut self) -> Option<OwnedFd> {
        match self {
            Self::Own(socket) => socket.take_descriptor(),
            Self::Shared(substream) => substream.take_descriptor(),
        }
    }

    /// For a request that must come on a connection of its own.
    pub fn into_socket(self) -> Result<Socket, HandshakeError> {
        match self {
            Self::Own(socket) => Ok(socket),
            Self::Shared(_) => Err(HandshakeError::Unrecognized),
        }
    }
}
