//! Sharing device memory.
//!
//! | Memory | Same context | Same process | Another process |
//! | --- | --- | --- | --- |
//! | An allocation | Its address | Its address, with peer access | An IPC handle |
//! | A mapped piece | Its address | A descriptor | A descriptor |
//!
//! The driver refuses an IPC handle in the process that made it. Peer access does not cover a mapped
//! piece, and who may use the application's own mapping is for the application to say.

use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::ptr::NonNull;
use std::sync::{LazyLock, Mutex};

use anyccl_hal::{Error, ExportedMemory, Location, Result};
use anyccl_os::lock;
use bytemuck::{Pod, Zeroable};

use crate::context::Context;
use crate::driver::{Address, ContextHandle, Driver, IpcHandle, Residence, Sharing};
use crate::failure::FailureKind::{AlreadyEnabled, InvalidValue, Refused};
use crate::failure::{Failure, Outcome, unless};
use crate::memory::non_null;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Export {
    process: [u64; 2],
    device: [u8; 16],
    /// Its [`Gpu::is_coherent_with_peers`](crate::Gpu), which a process that it is hidden from cannot ask.
    is_coherent: u64,
    /// These two mean something only in that process.
    context: u64,
    address: Address,
    /// The size of a mapped piece. An allocation has 0, and a handle.
    mapped_bytes: u64,
    handle: IpcHandle,
}

impl Export {
    fn at(context: &Context<impl Driver>, address: Address) -> Self {
        let (device, is_coherent) =
            (context.gpu.info.uuid, context.gpu.is_coherent_with_peers.into());
        let (process, context) = (this_process(), context.handle.0 as u64);
        Self { process, device, is_coherent, context, address, ..Self::zeroed() }
    }
}

/// The same for a built-in backend and a plug-in. Containers may use each other's process ids, so
/// the namespace is part of it.
fn this_process() -> [u64; 2] {
    static NAMESPACE: LazyLock<u64> = LazyLock::new(|| {
        let namespace = std::fs::metadata("/proc/self/ns/pid");
        namespace.map_or_else(|_| RandomState::new().hash_one(0), |it| it.ino())
    });
    [*NAMESPACE, std::process::id().into()]
}

/// # Safety
///
/// `address` is the start of a live allocation of the context's.
pub unsafe fn export(context: &Context<impl Driver>, address: Address) -> Outcome<ExportedMemory> {
    // SAFETY: as promised.
    let handle = context.within(|driver| unsafe { driver.export(address) })?;
    let export = Export { handle, ..Export::at(context, address) };
    Ok(ExportedMemory { bytes: bytemuck::bytes_of(&export).to_vec(), descriptor: None })
}

/// # Safety
///
/// `piece` is one live mapping.
unsafe fn export_piece(
    context: &Context<impl Driver>,
    piece: &Range<Address>,
) -> Outcome<ExportedMemory> {
    // SAFETY: as promised.
    let descriptor = context.within(|driver| unsafe { driver.export_mapping(piece.start) })?;
    let export =
        Export { mapped_bytes: piece.end - piece.start, ..Export::at(context, piece.start) };
    Ok(ExportedMemory { bytes: bytemuck::bytes_of(&export).to_vec(), descriptor: Some(descriptor) })
}

/// # Safety
///
/// As for [`anyccl_hal::Device::export_containing`].
pub unsafe fn export_containing<D: Driver>(
    context: &Context<D>,
    address: Address,
) -> Result<(Range<usize>, ExportedMemory)> {
    let refusal = |reason: &str| {
        Error::Unsupported(format!("the memory at {address:#x} cannot be shared: {reason}"))
    };
    let explain = |failure: Failure| match failure.kind {
        InvalidValue | Refused => refusal(&failure.to_string()),
        _ => failure.into(),
    };
    if let Some(reason) = why_not_own(context, address)? {
        return Err(refusal(reason));
    }
    // SAFETY: the memory is the device's, and stays as it is. So does its range.
    unsafe {
        let is_piece = match context.within(|driver| driver.sharing(address)).map_err(explain)? {
            Sharing::IpcHandle => false,
            Sharing::Descriptor => true,
            Sharing::Pooled => return Err(refusal("it is from a stream-ordered memory pool")),
            Sharing::CoarseGrained => return Err(refusal("it is coherent only between kernels")),
            Sharing::Private => {
                return Err(refusal(
                    "it was not created with the POSIX file descriptor handle type",
                ));
            }
        };
        let range = context.within(|driver| driver.address_range(address)).map_err(explain)?;
        let memory =
            if is_piece { export_piece(context, &range) } else { export(context, range.start) };
        Ok((range.start as usize..range.end as usize, memory.map_err(explain)?))
    }
}

fn why_not_own(context: &Context<impl Driver>, address: Address) -> Outcome<Option<&'static str>> {
    let memory = match context.residence(address)? {
        Residence::Pageable => return Ok(Some("it is not device memory")),
        Residence::Pinned { .. } => return Ok(Some("it is pinned host memory")),
        Residence::Managed => return Ok(Some("it is managed memory")),
        Residence::Device => context.within(|driver| driver.device_memory(address, false))?,
    };
    Ok(match memory.filter(|it| it.device == context.gpu.info.index).map(|it| it.context) {
        None => Some("it is another device's"),
        Some(Some(owner)) if owner != context.handle => Some("it is another context's"),
        _ if context.locate(address)? != Location::Device => Some("its device has no access to it"),
        _ => None,
    })
}

/// What releasing an import has to undo.
enum Import {
    /// Nothing. Peer access stays enabled, since other imports and the application may rely on it.
    OwnersAddress,
    IpcHandle,
    Mapping {
        bytes: usize,
    },
}

/// The imports of a context, oldest first. An address is here once for each time that it was given.
#[derive(Default)]
pub struct Imports(Mutex<Vec<(Address, Import)>>);

impl Imports {
    /// # Safety
    ///
    /// As for [`anyccl_hal::Device::import`].
    pub unsafe fn open<D: Driver>(
        &self,
        context: &Context<D>,
        memory: &ExportedMemory,
    ) -> Result<NonNull<u8>> {
        let export: Export = bytemuck::try_pod_read_unaligned(&memory.bytes).map_err(|_| {
            Error::Driver(format!(
                "{} bytes are no export of {} memory",
                memory.bytes.len(),
                D::API
            ))
        })?;
        let are_coherent = export.is_coherent != 0 && context.gpu.is_coherent_with_peers;
        if !are_coherent && export.device != context.gpu.info.uuid {
            let reason = "these devices do not see each other's writes while a kernel runs";
            return Err(Error::Unsupported(reason.into()));
        }
        let owner =
            (export.process == this_process()).then_some(ContextHandle(export.context as usize));
        let (address, import) = match (owner, export.mapped_bytes as usize) {
            (Some(owner), _) if owner == context.handle => (export.address, Import::OwnersAddress),
            (Some(owner), 0) => {
                // SAFETY: the owner's context lasts as long as its memory.
                let enabled = context.within(|it| unsafe { it.enable_peer_access(owner) });
                unless(AlreadyEnabled, enabled)?;
                (export.address, Import::OwnersAddress)
            }
            (None, 0) => {
                // SAFETY: as promised.
                (context.within(|it| unsafe { it.import(export.handle) })?, Import::IpcHandle)
            }
            (_, bytes) => {
                let descriptor = memory.descriptor.as_ref().ok_or_else(|| {
                    Error::Driver(format!(
                        "an export of mapped {} memory has no descriptor",
                        D::API
                    ))
                })?;
                // SAFETY: as promised.
                let map =
                    |it: &D| unsafe { it.import_mapping(descriptor.as_fd(), bytes, context.gpu) };
                (context.within(map)?, Import::Mapping { bytes })
            }
        };
        lock(&self.0).push((address, import));
        non_null::<D>(address)
    }

    /// # Safety
    ///
    /// As for [`anyccl_hal::Device::release_import`].
    pub unsafe fn release(&self, context: &Context<impl Driver>, address: Address) -> Outcome {
        let mut open = lock(&self.0);
        let Some(index) = open.iter().rposition(|it| it.0 == address) else { return Ok(()) };
        let (_, import) = open.remove(index);
        // Closing may wait for the streams, and an import must not wait behind it.
        drop(open);
        // SAFETY: as promised.
        unsafe {
            match import {
                Import::OwnersAddress => Ok(()),
                Import::IpcHandle => context.when_no_stream_waits(|it| it.release_import(address)),
                Import::Mapping { bytes } => {
                    context.when_no_stream_waits(|it| it.release_mapping(address, bytes))
                }
            }
        }
    }
}
