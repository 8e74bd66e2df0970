//! What the tests share.

use std::ffi::{CStr, c_char};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Release;

use anyccl_cuda::CudaBackend;
use anyccl_hal::{
    Backend, DataType, Device, Finish, MemoryKind, Operator, Reduction, Result, StreamHandle,
};

use crate::child;

pub const SUM: Reduction =
    Reduction { data_type: DataType::U32, operator: Operator::Sum, finish: Finish::Keep };

/// Runs `body` in a process with these settings of the driver's, where it may leak nothing.
pub fn isolated(settings: &[(&str, &str)], body: impl FnOnce()) {
    if let Some(command) = child::command(body) {
        child::output_of(command().env("EMULATED_LEAKS", "fail").envs(settings.iter().copied()));
    }
}

pub fn driver_counter(name: &CStr) -> u64 {
    type Read = unsafe extern "C" fn(*const c_char) -> u64;
    // SAFETY: the emulated driver exports it with this type.
    unsafe { cudarc::driver::sys::culib().get::<Read>("emulated_counter").unwrap()(name.as_ptr()) }
}

pub fn open(index: usize) -> Arc<dyn Device> {
    CudaBackend.open(index).unwrap()
}

/// Whole pages, on any system.
#[repr(align(65536))]
pub struct Pages(pub [u8; 65536]);

impl Pages {
    pub fn boxed() -> Box<Self> {
        Box::new(Self([0; 65536]))
    }
}

/// One word of memory, which is freed on drop.
pub struct Word<'a> {
    device: &'a dyn Device,
    kind: MemoryKind,
    pub ptr: NonNull<u8>,
}

impl<'a> Word<'a> {
    pub fn new(device: &'a dyn Device, kind: MemoryKind) -> Result<Self> {
        Ok(Self { device, kind, ptr: device.allocate(size_of::<u32>(), kind)? })
    }

    pub fn pinned(device: &'a dyn Device, value: u32) -> Self {
        let word = Self::new(device, MemoryKind::Pinned).unwrap();
        word.atomic().store(value, Release);
        word
    }

    pub fn address<T>(&self) -> *mut T {
        self.ptr.as_ptr().cast()
    }

    pub fn atomic(&self) -> &AtomicU32 {
        assert_eq!(self.kind, MemoryKind::Pinned);
        // SAFETY: the word is aligned, and lives as long as `self`.
        unsafe { AtomicU32::from_ptr(self.address()) }
    }
}

impl Drop for Word<'_> {
    fn drop(&mut self) {
        // A free would wait for the streams that a failed test left held. Leaks are counted.
        if !std::thread::panicking() {
            // SAFETY: it was allocated with this kind, and is freed once.
            let _ = unsafe { self.device.free(self.ptr, self.kind) };
        }
    }
}

/// Runs what `enqueue` puts on a new stream.
pub fn run(device: &dyn Device, enqueue: impl FnOnce(StreamHandle) -> Result<()>) {
    let stream = device.create_stream().unwrap();
    enqueue(stream).unwrap();
    // SAFETY: the test made the handles and the memory, and keeps them until the work has run.
    unsafe {
        device.synchronize_stream(stream).unwrap();
        device.destroy_stream(stream).unwrap();
    }
}

pub fn read(device: &dyn Device, word: NonNull<u8>) -> u32 {
    let mut value = 0_u32;
    // SAFETY: `run` waits for the copy.
    run(device, |stream| unsafe { device.copy((&raw mut value).cast(), word.as_ptr(), 4, stream) });
    value
}

pub fn write(device: &dyn Device, word: NonNull<u8>, value: u32) {
    // SAFETY: `run` waits for the signal.
    run(device, |stream| unsafe { device.signal(word.as_ptr().cast(), value, stream) });
}

/// With a kernel, which unlike a copy needs the device to reach the word.
pub fn double(device: &dyn Device, word: NonNull<u8>) {
    let word = word.as_ptr();
    // SAFETY: `run` waits for the reduction.
    run(device, |stream| unsafe { device.reduce(&SUM, &[word, word], &[word], 1, stream) });
}
