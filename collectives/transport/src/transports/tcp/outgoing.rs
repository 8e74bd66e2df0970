//! The sending end of one stripe.

use std::io::IoSlice;
use std::ops::Range;
use std::sync::Arc;

use anyccl_os::descriptor::SEND_FLAGS;
use rustix::net::{self, SendAncillaryBuffer};

use super::fragment::{FRAGMENT_BYTES, HEADER_BYTES};
use crate::connection::bytes_moved;
use crate::ring::Header;
use crate::{Connection, Encryptor, LinkError, Watch, encrypted_len};

/// It takes a fragment whole, and keeps what the socket does not take at once.
#[derive(Debug)]
pub struct Outgoing {
    pub socket: Arc<Connection>,
    encryptor: Option<Encryptor>,
    /// It has space for any fragment, but is only as long as it has had to be.
    buffer: Vec<u8>,
    unsent: Range<usize>,
}

impl Outgoing {
    pub fn new(socket: Arc<Connection>, encryptor: Option<Encryptor>) -> Self {
        let buffer =
            Vec::with_capacity(encrypted_len(HEADER_BYTES) + encrypted_len(FRAGMENT_BYTES));
        Self { socket, encryptor, buffer, unsent: 0..0 }
    }

    /// How many bytes the socket has yet to take.
    pub fn unsent_bytes(&self) -> usize {
        self.unsent.len()
    }

    /// Sends a fragment, once the socket has taken all earlier ones.
    pub fn send(
        &mut self,
        header: &Header,
        payload: &[u8],
        watch: &mut Watch,
    ) -> Result<(), LinkError> {
        assert!(self.unsent.is_empty());
        watch.note_progress();
        let parts = [bytemuck::bytes_of(header), payload];
        if let Some(encryptor) = &mut self.encryptor {
            let len = parts.iter().map(|part| encrypted_len(part.len())).sum();
            self.buffer.resize(self.buffer.len().max(len), 0);
            let payload_start = encryptor.encrypt(parts[0], &mut self.buffer);
            encryptor.encrypt(payload, &mut self.buffer[payload_start..]);
            self.unsent = 0..len;
            return self.flush(watch).map(drop);
        }
        let mut parts = parts.map(IoSlice::new);
        let mut rest = &mut parts[..];
        let sent =
            net::sendmsg(&self.socket, rest, &mut SendAncillaryBuffer::default(), SEND_FLAGS);
        IoSlice::advance_slices(&mut rest, bytes_moved(sent)?);
        self.buffer.clear();
        rest.iter().for_each(|part| self.buffer.extend_from_slice(part));
        self.unsent = 0..self.buffer.len();
        Ok(())
    }

    /// Says whether the socket has now taken everything.
    pub fn flush(&mut self, watch: &mut Watch) -> Result<bool, LinkError> {
        if !self.unsent.is_empty() {
            let sent = net::send(&self.socket, &self.buffer[self.unsent.clone()], SEND_FLAGS);
            self.unsent.start += watch.note_bytes(bytes_moved(sent)?);
        }
        Ok(self.unsent.is_empty())
    }
}
