//! The receiving end of one stripe.

use std::io::IoSliceMut;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::Zeroable;
use rustix::io::Errno;
use rustix::net::sockopt::set_tcp_quickack;
use rustix::net::{self, RecvAncillaryBuffer, RecvFlags};

use super::fragment::{FRAGMENT_BYTES, HEADER_BYTES, SMALL_BYTES};
use crate::connection::bytes_moved;
use crate::encryption::RECORD_BYTES;
use crate::ring::Header;
use crate::{Connection, Decryptor, LinkError, Watch, encrypted_len};

#[derive(Debug)]
pub struct Incoming {
    pub socket: Arc<Connection>,
    decryptor: Option<Decryptor>,
    /// What has been read from the socket early, and the part of that which is unused.
    early: Box<[u8]>,
    unused: Range<usize>,
    /// The next fragment's, from when it has arrived until that fragment's turn.
    pub header: Option<Header>,
    /// Whether the peer has closed it, and no further fragment is in it.
    pub has_ended: bool,
    /// Whether anything has come on it.
    pub is_used: bool,
    /// Whether reading has met its end, or an error. Early bytes may be left.
    pub is_drained: bool,
    /// Whether that was a reset, which the kernel says only once.
    pub was_reset: bool,
}

impl Incoming {
    pub fn new(socket: Arc<Connection>, decryptor: Option<Decryptor>) -> Self {
        let early = vec![0; encrypted_len(HEADER_BYTES) + encrypted_len(FRAGMENT_BYTES)].into();
        let (unused, header, [has_ended, is_used, is_drained, was_reset]) =
            (0..0, None, [false; 4]);
        Self { socket, decryptor, early, unused, header, has_ended, is_used, is_drained, was_reset }
    }

    /// Whether it can [read ahead](Self::read_ahead).
    pub fn has_space(&self) -> bool {
        self.unused.end < self.early.len() && !self.is_drained
    }

    /// Takes in what has arrived before its turn. An error is found again in its turn.
    pub fn read_ahead(&mut self, watch: &mut Watch) {
        if self.has_space() && matches!(self.fill(self.early.len(), watch), Ok(1..)) {
            self.acknowledge();
        }
    }

    /// The sender's scheduler would take a delayed acknowledgement for a slow network.
    pub fn acknowledge(&self) {
        let _ = set_tcp_quickack(&self.socket, true);
    }

    /// Whether the next thing to come from its socket is a header.
    pub fn awaits_header(&self) -> bool {
        self.header.is_none() && !self.has_ended
    }

    /// Reads the next header, if it awaits one and that has arrived.
    pub fn read_header(&mut self, watch: &mut Watch) -> Result<(), LinkError> {
        if !self.awaits_header() {
            return Ok(());
        }
        let len = if self.decryptor.is_some() { encrypted_len(HEADER_BYTES) } else { HEADER_BYTES };
        let place = match self.take(len, watch) {
            Ok(Some(place)) => place,
            Err(LinkError::Closed) => {
                self.has_ended = true;
                return Ok(());
            }
            other => return other.map(drop),
        };
        let mut header = Header::zeroed();
        let (bytes, into) = (&self.early[place], bytemuck::bytes_of_mut(&mut header));
        match &mut self.decryptor {
            Some(decryptor) => decryptor.decrypt(bytes, into)?,
            None => into.copy_from_slice(bytes),
        }
        self.header = Some(header);
        Ok(())
    }

    /// Reads the `missing` part of `payload`, or as much as has arrived, and takes that off it. Bytes
    /// after the part may be overwritten.
    pub fn read_part(
        &mut self,
        payload: &mut [u8],
        missing: &mut Range<usize>,
        watch: &mut Watch,
    ) -> Result<(), LinkError> {
        if self.decryptor.is_none() {
            return self.read_clear(payload, missing, watch);
        }
        while let len @ 1.. = missing.len().min(RECORD_BYTES)
            && let Some(record) = self.take(encrypted_len(len), watch)?
            && let Some(decryptor) = &mut self.decryptor
        {
            decryptor.decrypt(&self.early[record], &mut payload[missing.start..])?;
            missing.start += len;
        }
        Ok(())
    }

    fn read_clear(
        &mut self,
        payload: &mut [u8],
        missing: &mut Range<usize>,
        watch: &mut Watch,
    ) -> Result<(), LinkError> {
        let taken = self.unused.len().min(missing.len());
        payload[missing.start..][..taken]
            .copy_from_slice(&self.early[self.unused.start..][..taken]);
        (missing.start, self.unused.start) = (missing.start + taken, self.unused.start + taken);
        while let wanted @ 1.. = missing.len() {
            // The next header may come along, but its payload may have a destination of its own.
            let (rest, next) = (&mut payload[missing.clone()], &mut self.early[..HEADER_BYTES]);
            let (into, no_more) = (&mut [rest, next].map(IoSliceMut::new), RecvFlags::DONTWAIT);
            let read =
                net::recvmsg(&self.socket, into, &mut RecvAncillaryBuffer::default(), no_more);
            let got @ 1.. = watch.note_bytes(bytes_moved(read.map(|it| it.bytes))?) else { break };
            missing.start += got.min(wanted);
            self.unused = 0..got.saturating_sub(wanted);
        }
        Ok(())
    }

    /// Where the next `len` bytes lie among the early ones, once all have arrived.
    fn take(&mut self, len: usize, watch: &mut Watch) -> Result<Option<Range<usize>>, LinkError> {
        // A small message takes one system call to read, and copying it costs less than another.
        // Encrypted bytes all pass through here.
        let most =
            if self.decryptor.is_some() { self.early.len() } else { HEADER_BYTES + SMALL_BYTES };
        while self.unused.len() < len {
            if self.unused.start > 0 {
                self.early.copy_within(self.unused.clone(), 0);
                self.unused = 0..self.unused.len();
            }
            if self.fill(most, watch)? == 0 {
                return Ok(None);
            }
        }
        self.unused.start += len;
        Ok(Some(self.unused.start - len..self.unused.start))
    }

    /// Reads early bytes as far as `end`, and says how many there were.
    fn fill(&mut self, end: usize, watch: &mut Watch) -> Result<usize, LinkError> {
        if self.unused.is_empty() {
            self.unused = 0..0;
        }
        let space = &mut self.early[self.unused.end..end];
        let read = net::recv(&self.socket, space, RecvFlags::DONTWAIT).map(|(_, len)| len);
        self.was_reset |= read == Err(Errno::CONNRESET);
        let got = watch.note_bytes(bytes_moved(read).inspect_err(|_| self.is_drained = true)?);
        self.is_used |= got > 0;
        self.unused.end += got;
        Ok(got)
    }
}
