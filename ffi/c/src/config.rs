//! Reading an `anycclConfig_t`.

use std::ffi::{CStr, OsStr, c_char, c_int, c_uint};
use std::mem::offset_of;
use std::os::unix::ffi::OsStrExt;
use std::ptr;
use std::time::Duration;

use anyccl::hal::plugin;
use anyccl::{Compression, Config, Encryption, Keyword, Runner, Transport};

use crate::failure::{Failure, Result};
use crate::pointers::{self, non_negative, required};

/// Marks a config that came from ANYCCL_CONFIG_INITIALIZER.
pub const ANYCCL_CONFIG_MAGIC: c_uint = 0x616e7963;

const UNSET_INT: c_int = c_int::MIN;

/// The first release's config ends with `tuning`. Callers built against it pass no more.
const SMALLEST_SIZE: usize = offset_of!(anycclConfig_t, tuning) + size_of::<*const c_char>();

/// Settings for a new communicator. Start from ANYCCL_CONFIG_INITIALIZER, which sets none.
///
/// A field that is set beats the environment variable beside it. Strings are copied, and an empty
/// one is unset. Later releases add fields only at the end.
#[repr(C)]
pub struct anycclConfig_t {
    /// This and the next two belong to the initialiser.
    pub size: usize,
    pub magic: c_uint,
    pub version: c_uint,
    /// ANYCCL_BACKEND: a backend's name, a plug-in's name or path, or "auto".
    pub backend: *const c_char,
    /// ANYCCL_DEVICE: the device's index in its backend.
    pub device: c_int,
    /// ANYCCL_DETERMINISTIC: 1 to make each element one fold in rank order, or 0.
    pub deterministic: c_int,
    /// ANYCCL_TIMEOUT: how long start-up or a call may go without progress. 0 is unset.
    pub timeoutSeconds: f64,
    /// ANYCCL_TRANSPORT: "auto", "shm", "tcp" or "ofi".
    pub transport: *const c_char,
    /// ANYCCL_IFNAME: network interfaces, separated by commas, best first.
    pub interfaces: *const c_char,
    /// ANYCCL_HOST_ID: ranks with different labels count as being on different hosts.
    pub hostId: *const c_char,
    /// ANYCCL_SECRET: what a rank must know to join by address, file or store.
    pub secret: *const c_char,
    /// ANYCCL_ALGO: an algorithm's or a plan's name, or "auto" to choose by size.
    pub algorithm: *const c_char,
    /// ANYCCL_PLUGIN_PATH: absolute folders to search for plug-ins, separated by colons.
    pub pluginPath: *const c_char,
    /// ANYCCL_SLICE_BYTES: the most that one message carries. 0 is unset.
    pub sliceBytes: usize,
    /// ANYCCL_SINGLE_COPY: 1 to have CPU ranks read each other's buffers where they can, or 0.
    pub singleCopy: c_int,
    /// ANYCCL_ALGO_PATH: MSCCL files, and folders of them, separated by colons.
    pub algorithmPath: *const c_char,
    /// ANYCCL_TRACE: a folder to record this rank's calls into.
    pub trace: *const c_char,
    /// ANYCCL_RUNNER: "auto", "kernel" or "commands".
    pub runner: *const c_char,
    /// ANYCCL_TUNING: tables from `anyccl tune`, separated by colons.
    pub tuning: *const c_char,
    /// ANYCCL_RELEASE_ON_FAILURE: 1 if the program calls anycclCommGetAsyncError after each wait
    /// through its GPU vendor's API, so that a stream may go on at once behind a failed call; or 0.
    pub releaseOnFailure: c_int,
    /// It is ignored. An earlier release's struct has padding here.
    pub reserved: c_int,
    /// ANYCCL_RDMA: 0 to keep the "auto" transport to TCP between hosts, or 1.
    pub rdma: c_int,
    /// ANYCCL_PEER_ACCESS: 0 to send this rank's payloads through host memory, or 1.
    pub peerAccess: c_int,
    /// ANYCCL_VENDOR_LIBRARY: "off", "auto", or the path of a library such as NCCL.
    pub vendorLibrary: *const c_char,
    /// ANYCCL_COMPRESS: "off", "fp8" or "int8".
    pub compress: *const c_char,
    /// ANYCCL_ENCRYPT: "auto" for TCP between hosts, "1" for every TCP connection, or "0".
    pub encrypt: *const c_char,
    // A later field must not lie in padding, where the size could not show that it is set.
}

impl anycclConfig_t {
    const UNSET: Self = Self {
        size: 0,
        magic: 0,
        version: 0,
        backend: ptr::null(),
        device: UNSET_INT,
        deterministic: UNSET_INT,
        timeoutSeconds: 0.0,
        transport: ptr::null(),
        interfaces: ptr::null(),
        hostId: ptr::null(),
        secret: ptr::null(),
        algorithm: ptr::null(),
        pluginPath: ptr::null(),
        sliceBytes: 0,
        singleCopy: UNSET_INT,
        algorithmPath: ptr::null(),
        trace: ptr::null(),
        runner: ptr::null(),
        tuning: ptr::null(),
        releaseOnFailure: UNSET_INT,
        reserved: 0,
        rdma: UNSET_INT,
        peerAccess: UNSET_INT,
        vendorLibrary: ptr::null(),
        compress: ptr::null(),
        encrypt: ptr::null(),
    };

    /// Copies the fields that both the caller's release and this one know.
    ///
    /// # Safety
    ///
    /// `config` is null, or starts with a size and a magic. If those are good it has that size.
    unsafe fn fetch(config: *const Self) -> Result<Self> {
        let mut fields = Self::UNSET;
        if config.is_null() {
            return Ok(fields);
        }
        let config = required(config, "config")?.as_ptr();
        // SAFETY: the caller's promise.
        let (size, magic) = unsafe { ((*config).size, (*config).magic) };
        if magic != ANYCCL_CONFIG_MAGIC || size < SMALLEST_SIZE {
            return Err(Failure::invalid("the config is not from ANYCCL_CONFIG_INITIALIZER"));
        }
        let known = size.min(size_of::<Self>());
        // SAFETY: both have that many bytes, and any bits are good for every field.
        unsafe { ptr::copy_nonoverlapping(config.cast::<u8>(), (&raw mut fields).cast(), known) };
        Ok(fields)
    }
}

/// # Safety
///
/// `config` is null or valid, and so is each of its strings.
pub unsafe fn read(config: *const anycclConfig_t) -> Result<Config> {
    // SAFETY: the caller's promise.
    let fields = unsafe { anycclConfig_t::fetch(config) }?;
    let bytes = |text: *const c_char| {
        // SAFETY: the caller's promise.
        (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_bytes())
    };
    let path = |text| bytes(text).filter(|it| !it.trim_ascii().is_empty()).map(OsStr::from_bytes);
    let verbatim = |text, name| -> Result<Option<&str>> {
        // SAFETY: the caller's promise.
        path(text).map(|_| unsafe { pointers::text(text, name) }).transpose()
    };
    let word = |text, name| verbatim(text, name).map(|it| it.map(str::trim));

    let mut config = Config::new();
    if let Some(choice) = verbatim(fields.backend, "config.backend")? {
        config = config.backend(if plugin::is_path(choice) { choice } else { choice.trim() });
    }
    config = path(fields.pluginPath).into_iter().fold(config, Config::plugin_path);
    config = path(fields.algorithmPath).into_iter().fold(config, Config::algorithm_path);
    config = path(fields.tuning).into_iter().fold(config, Config::tuning);
    config = path(fields.trace).into_iter().fold(config, Config::trace);
    config = path(fields.vendorLibrary).into_iter().fold(config, Config::vendor_library);
    if fields.device != UNSET_INT {
        config = config.device(non_negative(fields.device, "config.device")?);
    }
    if fields.deterministic != UNSET_INT {
        config = config.deterministic(flag(fields.deterministic, "config.deterministic")?);
    }
    if fields.singleCopy != UNSET_INT {
        config = config.single_copy(flag(fields.singleCopy, "config.singleCopy")?);
    }
    if fields.releaseOnFailure != UNSET_INT {
        config =
            config.release_on_failure(flag(fields.releaseOnFailure, "config.releaseOnFailure")?);
    }
    if fields.rdma != UNSET_INT {
        config = config.rdma(flag(fields.rdma, "config.rdma")?);
    }
    if fields.peerAccess != UNSET_INT {
        config = config.peer_access(flag(fields.peerAccess, "config.peerAccess")?);
    }
    if fields.timeoutSeconds != 0.0 {
        config = config.timeout(timeout(fields.timeoutSeconds)?);
    }
    if fields.sliceBytes != 0 {
        config = config.slice_bytes(fields.sliceBytes);
    }
    if let Some(name) = word(fields.compress, "config.compress")? {
        config = config.compress(Compression::parse(name).map_err(Failure::invalid)?);
    }
    if let Some(name) = word(fields.runner, "config.runner")? {
        config = config.runner(Runner::parse(name).map_err(Failure::invalid)?);
    }
    if let Some(name) = word(fields.transport, "config.transport")? {
        config = config.transport(Transport::parse(name).map_err(Failure::invalid)?);
    }
    if let Some(name) = word(fields.encrypt, "config.encrypt")? {
        config = config.encrypt(Encryption::parse(name).map_err(Failure::invalid)?);
    }
    if let Some(names) = word(fields.interfaces, "config.interfaces")? {
        config = config.interfaces(names);
    }
    if let Some(label) = word(fields.hostId, "config.hostId")? {
        config = config.host_id(label);
    }
    if let Some(secret) = bytes(fields.secret).filter(|it| !it.is_empty()) {
        config = config.secret(secret);
    }
    if let Some(name) = word(fields.algorithm, "config.algorithm")? {
        config = config.algorithm_named(name);
    }
    Ok(config)
}

/// What a rank needs of a config that [`read`] has refused, in order to tell its peers.
///
/// # Safety
///
/// As for `read`.
pub unsafe fn read_for_report(config: *const anycclConfig_t) -> Config {
    // SAFETY: the caller's promise.
    let fields = unsafe { anycclConfig_t::fetch(config) }.unwrap_or(anycclConfig_t::UNSET);
    let needed = anycclConfig_t {
        size: size_of::<anycclConfig_t>(),
        magic: ANYCCL_CONFIG_MAGIC,
        secret: fields.secret,
        interfaces: fields.interfaces,
        ..anycclConfig_t::UNSET
    };
    // SAFETY: its only strings are the caller's.
    unsafe { read(&needed) }.unwrap_or_default()
}

fn flag(value: c_int, name: &str) -> Result<bool> {
    match value {
        0 | 1 => Ok(value == 1),
        _ => Err(Failure::invalid(format_args!("{name} is {value}; expected 0 or 1"))),
    }
}

fn timeout(seconds: f64) -> Result<Duration> {
    if seconds > 0.0 {
        return Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX));
    }
    Err(Failure::invalid(format_args!("config.timeoutSeconds is {seconds}; expected above zero")))
}
