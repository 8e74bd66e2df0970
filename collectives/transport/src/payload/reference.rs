//! Messages that say where their bytes lie, in memory of the sender's that the receiver can reach.

use std::os::fd::AsFd;

use anyccl_hal::SharedFile;
use anyccl_os::Pages;
use bytemuck::{Pod, Zeroable};

use crate::ring::INLINE_BYTES;
use crate::{Connection, LinkError};

/// How many of a sender's files a link keeps mapped.
const ENTRIES: usize = 16;

/// In place of an entry, it makes the offset an address in the sender's process.
const NO_FILE: u64 = u64::MAX;

/// A slot's inline payload, in this form.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Reference {
    /// If the entry holds another file, this one's descriptor is the next on the link's socket.
    file: u64,
    entry: u64,
    offset: u64,
}

const _: () = assert!(size_of::<Reference>() <= INLINE_BYTES);

impl Reference {
    pub fn to_address(place: *const u8) -> Self {
        Self { file: 0, entry: NO_FILE, offset: place.expose_provenance() as u64 }
    }

    pub fn address(self) -> Option<u64> {
        (self.entry == NO_FILE).then_some(self.offset)
    }
}

/// The sender's copy of the receiver's table.
#[derive(Debug, Default)]
pub struct SentFiles {
    /// Allocated on first use, since most links never send a file.
    files: Vec<u64>,
    oldest: usize,
}

impl SentFiles {
    /// `None` if the file cannot be passed now. Otherwise the reference must be the next one sent.
    pub fn refer(
        &mut self,
        file: &SharedFile,
        place: *const u8,
        connection: &Connection,
    ) -> Option<Reference> {
        let entry = self.files.iter().position(|&known| known == file.id).or_else(|| {
            connection.pass(file.descriptor()?.as_fd()).then(|| {
                let entry = self.oldest;
                self.files.reserve_exact(ENTRIES - self.files.len());
                self.files.resize(self.files.len().max(entry + 1), 0);
                (self.files[entry], self.oldest) = (file.id, (entry + 1) % ENTRIES);
                entry
            })
        })?;
        let offset = (place.addr() - file.start) as u64;
        Some(Reference { file: file.id, entry: entry as u64, offset })
    }
}

/// The files that a receiver has mapped.
#[derive(Debug, Default)]
pub struct MappedFiles([Option<(u64, Pages)>; ENTRIES]);

impl MappedFiles {
    /// Where a message's `len` bytes lie, until a later reference is resolved.
    pub fn resolve(
        &mut self,
        Reference { file, entry, offset }: Reference,
        len: usize,
        connection: &Connection,
    ) -> Result<*const u8, LinkError> {
        let pages = match self.0.get_mut(entry as usize).ok_or(LinkError::Garbled)? {
            Some((known, pages)) if *known == file => pages,
            entry => {
                *entry = None;
                let pages = connection.take_passed().and_then(|it| Pages::view(it.as_fd()));
                &entry.insert((file, pages.map_err(LinkError::unmappable)?)).1
            }
        };
        if offset.checked_add(len as u64).is_none_or(|end| end > pages.bytes() as u64) {
            return Err(LinkError::Garbled);
        }
        Ok(pages.start().as_ptr().wrapping_add(offset as usize))
    }
}
