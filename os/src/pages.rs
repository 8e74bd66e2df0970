//! Mapped memory that the ranks of one host can share.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};

use rustix::fs::{self, MemfdFlags, Mode, SealFlags};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

use crate::{Origin, numa};

/// A mapping that starts as zeros. Pages that nothing has touched take no memory.
#[derive(Debug)]
pub struct Pages {
    start: NonNull<u8>,
    len: usize,
    origin: Origin,
}

// SAFETY: it gives out only a raw pointer.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Pages {
    /// A driver maps whole pages, of which these are the largest in use.
    pub const UNIT: usize = 64 << 10;
    const WRITABLE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

    /// Pages for this process alone.
    pub fn private(len: usize) -> io::Result<Self> {
        Self::map(None, len, Self::WRITABLE).map(Self::near_devices)
    }

    /// Pages, and the descriptor with which a peer can [`attach`](Self::attach) them.
    pub fn shared(name: &str, len: usize) -> io::Result<(Self, OwnedFd)> {
        // Growing a file past the limit raises a fatal signal.
        if getrlimit(Resource::Fsize).current.is_some_and(|most| most < len as u64) {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let file = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        // It has no name, but its mode is everyone's.
        let _ = fs::fchmod(&file, Mode::RUSR | Mode::WUSR);
        fs::ftruncate(&file, len as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok((Self::map(Some(file.as_fd()), len, Self::WRITABLE)?.near_devices(), file))
    }

    /// Maps a peer's pages, which must be `len` long.
    pub fn attach(file: BorrowedFd<'_>, len: usize) -> io::Result<Self> {
        if lasting_length(file)? != len {
            return Err(io::Error::other("the peer's memory has the wrong size"));
        }
        Self::map(Some(file), len, Self::WRITABLE)
    }

    /// Maps the whole of a peer's file, for reading only.
    pub fn view(file: BorrowedFd<'_>) -> io::Result<Self> {
        Self::map(Some(file), lasting_length(file)?, ProtFlags::READ)
    }

    fn map(file: Option<BorrowedFd<'_>>, len: usize, access: ProtFlags) -> io::Result<Self> {
        let anywhere = ptr::null_mut();
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let start = unsafe {
            match file {
                Some(file) => mm::mmap(anywhere, len, access, MapFlags::SHARED, file, 0),
                None => mm::mmap_anonymous(anywhere, len, access, MapFlags::PRIVATE),
            }
        }?;
        // SAFETY: it changes only what a forked child gets, and that leaves the pages alone.
        let _ = unsafe { mm::madvise(start, len, Advice::LinuxDontFork) };
        let start = NonNull::new(start.cast()).ok_or_else(|| io::Error::other("mapped at null"))?;
        Ok(Self { start, len, origin: Origin::here() })
    }

    /// Otherwise they would lie wherever the thread ran that first touched or pinned them.
    fn near_devices(self) -> Self {
        numa::of_process().inspect(|&node| numa::prefer(node, self.start, self.len));
        self
    }

    /// The first byte.
    #[inline]
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    /// Whether this is a forked child, in which they are not mapped.
    pub fn is_inherited(&self) -> bool {
        self.origin.is_inherited()
    }

    /// How many there are.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.len
    }
}

/// Touching a mapping past the end of its file, now or later, would raise SIGBUS.
fn lasting_length(file: BorrowedFd<'_>) -> io::Result<usize> {
    if !fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK) {
        return Err(io::Error::other("the peer's memory could shrink"));
    }
    usize::try_from(fs::fstat(file)?.st_size).map_err(io::Error::other)
}

impl Drop for Pages {
    fn drop(&mut self) {
        if !self.origin.is_inherited() {
            // SAFETY: this is the whole mapping, and whoever uses it keeps `self` alive.
            let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
        }
    }
}
