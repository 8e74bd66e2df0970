//! The one decision of how a payload travels.

use anyccl_hal::SharedFile;

use crate::ring::INLINE_BYTES;

/// Up to this length a payload goes in its slot, where a waiting receiver fetches it along with the header.
pub const SLOT_BYTES: usize = 1 << 10;
/// A shorter message costs less to copy than to wait for.
pub const ZERO_COPY_BYTES: usize = 4 << 10;
/// A shorter message does not repay the system call of a cross-memory attach.
pub const CMA_BYTES: usize = 32 << 10;

/// How a payload travels. If the chosen way is refused at the time, it goes in the slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// In the header's cache line.
    Inline,
    /// In the slot.
    Slot,
    /// In a buffer of the [`NodePool`](super::NodePool).
    Pool,
    /// The transport reads it from the sender's buffer while the message is sent.
    Gather,
    /// Zero-copy: the receiver maps the file that holds the sender's buffer.
    Mapped,
    /// Zero-copy: the kernel copies it out of the sender's process, for the receiver.
    CrossMemory,
}

/// What a link can do besides carrying slots.
#[derive(Clone, Copy, Debug, Default)]
pub struct Capabilities {
    /// Both ranks have one pool.
    pub pool: bool,
    /// The transport can gather.
    pub gather: bool,
    /// The receiver maps files.
    pub mapped: bool,
    /// The receiver has enabled cross-memory attach.
    pub cross_memory: bool,
}

/// How another process can reach a buffer.
#[derive(Debug)]
pub enum Backing {
    /// It is in a file, which the receiver maps.
    File(SharedFile),
    /// It is ordinary memory.
    Process,
}

/// A buffer of the sender's that holds a payload by the time that its message is published.
#[derive(Clone, Copy, Debug)]
pub struct Origin<'a> {
    /// The payload's first byte.
    pub start: *const u8,
    /// Given only if the bytes then stay as they are until the receiver has read them.
    pub backing: Option<&'a Backing>,
}

/// Chooses for a payload of `len` bytes.
#[inline(always)]
pub fn choose_protocol(len: usize, link: Capabilities, origin: Option<Origin<'_>>) -> Protocol {
    match origin.map(|origin| origin.backing) {
        _ if len <= INLINE_BYTES => Protocol::Inline,
        Some(Some(Backing::File(_))) if link.mapped && len >= ZERO_COPY_BYTES => Protocol::Mapped,
        Some(Some(Backing::Process)) if link.cross_memory && len >= CMA_BYTES => {
            Protocol::CrossMemory
        }
        Some(_) if link.gather => Protocol::Gather,
        _ if link.pool && len > SLOT_BYTES => Protocol::Pool,
        _ => Protocol::Slot,
    }
}

#[cfg(test)]
mod tests {
    use super::Protocol::*;
    use super::*;

    #[test]
    fn each_length_link_and_origin_has_its_protocol() {
        let file = Backing::File(SharedFile { id: 0, start: 0, find: |_| None });
        let origin = |backing| Some(Origin { start: std::ptr::null(), backing });
        let origins = [None, origin(None), origin(Some(&file)), origin(Some(&Backing::Process))];

        let to_gpu = Capabilities::default();
        let tcp = Capabilities { gather: true, ..to_gpu };
        let to_cpu = Capabilities { pool: true, mapped: true, ..to_gpu };
        let with_cma = Capabilities { cross_memory: true, ..to_cpu };
        for (len, link, expected) in [
            (0, with_cma, [Inline; 4]),
            (32, tcp, [Inline; 4]),
            (33, tcp, [Slot, Gather, Gather, Gather]),
            (33, to_gpu, [Slot; 4]),
            (1 << 20, to_gpu, [Slot; 4]),
            (33, with_cma, [Slot; 4]),
            (1024, with_cma, [Slot; 4]),
            (1025, with_cma, [Pool; 4]),
            (4095, with_cma, [Pool; 4]),
            (4096, with_cma, [Pool, Pool, Mapped, Pool]),
            (32767, with_cma, [Pool, Pool, Mapped, Pool]),
            (32768, with_cma, [Pool, Pool, Mapped, CrossMemory]),
            (32768, to_cpu, [Pool, Pool, Mapped, Pool]),
        ] {
            assert_eq!(
                origins.map(|it| choose_protocol(len, link, it)),
                expected,
                "{len} {link:?}"
            );
        }
    }
}
