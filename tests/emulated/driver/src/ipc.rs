//! Legacy IPC. A handle is plain bytes, so it names the exporter's descriptor under `/proc`.

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex};

use bytemuck::{Pod, Zeroable};
use emulated_machine::{Region, lock};

use crate::context::Context;
use crate::driver::machine;
use crate::error::{Error, Result, require};
use crate::memory;
use crate::out::Out;

const MAGIC: [u8; 16] = *b"emulated-ipc-v01";
const LAZY_ENABLE_PEER_ACCESS: u32 = 1;

/// `CUipcMemHandle`: 64 bytes, aligned to one.
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C, packed)]
pub struct Handle {
    magic: [u8; 16],
    process: u32,
    descriptor: i32,
    /// Tells the allocation from a later one with the same descriptor.
    inode: u64,
    /// For the vendor's own use.
    pub spare: [u8; 32],
}

struct Import {
    handle: Handle,
    /// The importing context's.
    device: usize,
    region: Arc<Region>,
    opens: usize,
}

static IMPORTS: Mutex<Vec<Import>> = Mutex::new(Vec::new());

impl Handle {
    fn path(self) -> String {
        format!("/proc/{}/fd/{}", { self.process }, { self.descriptor })
    }

    /// Opens the allocation's file, and nothing else that has since taken its descriptor.
    fn open(self) -> Option<File> {
        let is_ours = |file: fs::Metadata| file.is_file() && file.ino() == self.inode;
        (self.magic == MAGIC && fs::metadata(self.path()).is_ok_and(is_ours)).then_some(())?;
        let file = File::options().read(true).write(true).open(self.path()).ok()?;
        file.metadata().is_ok_and(is_ours).then_some(file)
    }
}

pub fn export(out: Out<Handle>, address: usize) -> Result {
    Context::current()?;
    let region = machine()
        .memory
        .find(address)
        .filter(|it| it.address == address && it.owner != memory::POOL);
    let descriptor = region.as_ref().and_then(|region| region.descriptor());
    let descriptor = descriptor.ok_or(Error::INVALID_VALUE)?.as_raw_fd();
    let handle =
        Handle { magic: MAGIC, process: std::process::id(), descriptor, ..Handle::zeroed() };
    let file = fs::metadata(handle.path()).map_err(|error| Error::MAP_FAILED.because(error))?;
    out.set(Handle { inode: file.ino(), ..handle })
}

pub fn open(out: Out<usize>, handle: Handle, flags: u32) -> Result {
    let context = Context::current()?;
    require(flags == LAZY_ENABLE_PEER_ACCESS, Error::INVALID_VALUE)?;
    require(handle.process != std::process::id(), Error::INVALID_CONTEXT)?;
    out.fill(|| {
        let mut imports = lock(&IMPORTS);
        let is_own = |import: &Import| import.region.owner == context.handle();
        if let Some(import) = imports.iter_mut().find(|it| it.handle == handle && is_own(it)) {
            import.opens += 1;
            return Ok(import.region.address);
        }
        let file = handle.open().ok_or(Error::INVALID_HANDLE)?;
        let region = machine().memory.import(file.as_fd(), context.device, context.handle())?;
        // Only one context of a device may import from one device of another process.
        let origin = (handle.process, region.kind, context.device);
        if imports
            .iter()
            .any(|it| (it.handle.process, it.region.kind, it.device) == origin && !is_own(it))
        {
            machine().memory.release(&region);
            return Err(Error::INVALID_CONTEXT);
        }
        let address = region.address;
        imports.push(Import { handle, device: context.device, region, opens: 1 });
        Ok(address)
    })
}

pub fn close(address: usize) -> Result {
    let context = Context::current()?;
    let mut imports = lock(&IMPORTS);
    let index = imports.iter().position(|import| import.region.address == address);
    let index = index.ok_or(Error::INVALID_VALUE)?;
    require(imports[index].region.owner == context.handle(), Error::INVALID_CONTEXT)?;
    imports[index].opens -= 1;
    if imports[index].opens > 0 {
        return Ok(());
    }
    let import = imports.swap_remove(index);
    drop(imports);
    memory::release(&import.region)
}

pub fn reclaim(context: usize) {
    lock(&IMPORTS).retain(|import| import.region.owner != context);
}
