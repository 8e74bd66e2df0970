//! As much of OpenCL as it takes to run the committed SPIR-V on PoCL. Its objects last until the
//! process ends.

use std::ffi::{CStr, c_char, c_void};
use std::io::Write;
use std::process::{Command, Stdio};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use anyccl_kernels::{GROUP_SIZE, Launch, POINTER_ARGUMENTS, SpirvModule};

#[derive(Clone, Copy)]
#[repr(transparent)]
struct Handle(usize);

const DEVICE_TYPE_CPU: u64 = 1 << 1;
const MEM_READ_WRITE: u64 = 1;
const MEM_SVM_FINE_GRAIN_BUFFER: u64 = 1 << 10;

#[link(name = "libOpenCL.so.1", kind = "dylib", modifiers = "+verbatim")]
unsafe extern "C" {
    fn clGetPlatformIDs(capacity: u32, platforms: *mut Handle, count: *mut u32) -> i32;
    fn clGetDeviceIDs(
        platform: Handle,
        kind: u64,
        capacity: u32,
        devices: *mut Handle,
        count: *mut u32,
    ) -> i32;
    fn clCreateContext(
        properties: *const isize,
        device_count: u32,
        devices: *const Handle,
        callback: *const c_void,
        callback_data: *mut c_void,
        status: *mut i32,
    ) -> Handle;
    fn clCreateCommandQueueWithProperties(
        context: Handle,
        device: Handle,
        properties: *const u64,
        status: *mut i32,
    ) -> Handle;
    fn clCreateProgramWithBinary(
        context: Handle,
        device_count: u32,
        devices: *const Handle,
        lengths: *const usize,
        binaries: *const *const u8,
        binary_statuses: *mut i32,
        status: *mut i32,
    ) -> Handle;
    fn clBuildProgram(
        program: Handle,
        device_count: u32,
        devices: *const Handle,
        options: *const c_char,
        callback: *const c_void,
        callback_data: *mut c_void,
    ) -> i32;
    fn clCreateKernel(program: Handle, name: *const c_char, status: *mut i32) -> Handle;
    fn clSVMAlloc(context: Handle, flags: u64, bytes: usize, alignment: u32) -> *mut u8;
    fn clSetKernelArg(kernel: Handle, index: u32, bytes: usize, value: *const u64) -> i32;
    fn clSetKernelArgSVMPointer(kernel: Handle, index: u32, pointer: *const c_void) -> i32;
    fn clEnqueueNDRangeKernel(
        queue: Handle,
        kernel: Handle,
        dimensions: u32,
        offset: *const usize,
        global_size: *const usize,
        group_size: *const usize,
        wait_count: u32,
        waits: *const Handle,
        event: *mut Handle,
    ) -> i32;
    fn clFinish(queue: Handle) -> i32;
}

#[track_caller]
fn check(status: i32) {
    assert_eq!(status, 0, "an OpenCL call failed");
}

#[track_caller]
fn create(call: impl FnOnce(*mut i32) -> Handle) -> Handle {
    let mut status = 0;
    let handle = call(&raw mut status);
    check(status);
    handle
}

/// Debian's PoCL takes LLVM bitcode, and no SPIR-V.
fn to_bitcode(module: SpirvModule) -> Vec<u8> {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(module.bytes()).unwrap();
    let output = Command::new("llvm-spirv-15")
        .args(["-r", "-o", "-"])
        .arg(file.path())
        .stderr(Stdio::inherit())
        .output()
        .expect("llvm-spirv-15 is installed");
    assert!(output.status.success(), "llvm-spirv-15 refuses {module:?}");
    output.stdout
}

struct Device {
    id: Handle,
    context: Handle,
    common: Handle,
    f64: Handle,
}

fn device() -> &'static Device {
    static DEVICE: OnceLock<Device> = OnceLock::new();
    // SAFETY: every pointer is to a live value, or is null where OpenCL allows that.
    DEVICE.get_or_init(|| unsafe {
        let (mut platform, mut id) = (Handle(0), Handle(0));
        check(clGetPlatformIDs(1, &mut platform, null_mut()));
        check(clGetDeviceIDs(platform, DEVICE_TYPE_CPU, 1, &mut id, null_mut()));
        let context = create(|status| clCreateContext(null(), 1, &id, null(), null_mut(), status));
        let [common, f64] = [SpirvModule::Common, SpirvModule::F64].map(|module| {
            let bitcode = to_bitcode(module);
            let (length, bytes) = (bitcode.len(), bitcode.as_ptr());
            let program = create(|status| {
                clCreateProgramWithBinary(context, 1, &id, &length, &bytes, null_mut(), status)
            });
            check(clBuildProgram(program, 1, &id, c"".as_ptr(), null(), null_mut()));
            program
        });
        Device { id, context, common, f64 }
    })
}

/// Zeroed memory, aligned to 128 bytes, that the host and the kernels share.
pub fn shared_memory(bytes: usize) -> &'static mut [u8] {
    let flags = MEM_READ_WRITE | MEM_SVM_FINE_GRAIN_BUFFER;
    // SAFETY: the allocation is checked and initialised, and is never freed.
    unsafe {
        let memory = clSVMAlloc(device().context, flags, bytes, 128);
        assert!(!memory.is_null(), "clSVMAlloc failed");
        memory.write_bytes(0, bytes);
        std::slice::from_raw_parts_mut(memory, bytes)
    }
}

pub struct Kernel {
    handle: Handle,
    queue: Handle,
}

impl Kernel {
    pub fn new(module: SpirvModule, name: &CStr) -> Self {
        let device = device();
        let program = match module {
            SpirvModule::Common => device.common,
            SpirvModule::F64 => device.f64,
        };
        // SAFETY: the handles are live, and the name ends in a NUL.
        unsafe {
            Self {
                handle: create(|status| clCreateKernel(program, name.as_ptr(), status)),
                queue: create(|status| {
                    clCreateCommandQueueWithProperties(device.context, device.id, null(), status)
                }),
            }
        }
    }

    /// Runs the kernel to its end.
    ///
    /// # Safety
    ///
    /// `launch` describes a valid reduction of this kernel's type within [`shared_memory`].
    pub unsafe fn run(&mut self, launch: &Launch) {
        let Self { handle, queue } = *self;
        let group = GROUP_SIZE as usize;
        let all = launch.groups as usize * group;
        // SAFETY: the handles are live, and the caller vouches for the arguments.
        unsafe {
            for (index, argument) in launch.arguments.iter().enumerate() {
                check(if index < POINTER_ARGUMENTS {
                    clSetKernelArgSVMPointer(handle, index as u32, *argument as *const c_void)
                } else {
                    clSetKernelArg(handle, index as u32, size_of::<u64>(), argument)
                });
            }
            let (waits, event) = (null(), null_mut());
            check(clEnqueueNDRangeKernel(queue, handle, 1, null(), &all, &group, 0, waits, event));
            check(clFinish(queue));
        }
    }
}
