//! `CUresult`, whose numbers `hipError_t` follows.

use std::fmt::Display;

use emulated_machine::{HandleError, MemoryError, violation};

use crate::call_name::{self, call_in_progress};

/// Any code but success.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Error(pub u32);

pub type Result<T = ()> = std::result::Result<T, Error>;

macro_rules! errors {
    ($($code:literal $name:ident $text:literal)*) => {
        impl Error {
            $(pub const $name: Self = Self($code);)*
        }

        /// CUDA's name and the description, as C strings.
        pub fn texts(code: u32) -> Option<[&'static str; 2]> {
            match Error(code) {
                Error(0) => Some(["CUDA_SUCCESS\0", "no error\0"]),
                $(Error::$name => Some([
                    concat!("CUDA_ERROR_", stringify!($name), "\0"),
                    concat!($text, "\0"),
                ]),)*
                _ => None,
            }
        }
    };
}

errors! {
    1 INVALID_VALUE "an argument is invalid"
    2 OUT_OF_MEMORY "out of memory"
    3 NOT_INITIALIZED "the driver has not been initialised"
    4 DEINITIALIZED "the driver is shutting down"
    34 STUB_LIBRARY "the driver is a stub"
    46 DEVICE_UNAVAILABLE "the device is unavailable"
    100 NO_DEVICE "there is no device"
    101 INVALID_DEVICE "there is no such device"
    200 INVALID_IMAGE "the module's image is invalid"
    201 INVALID_CONTEXT "the context is invalid, or there is none"
    205 MAP_FAILED "mapping failed"
    206 UNMAP_FAILED "unmapping failed"
    209 NO_BINARY_FOR_GPU "the module has no code for this device"
    214 ECC_UNCORRECTABLE "memory has an uncorrectable error"
    217 PEER_ACCESS_UNSUPPORTED "these devices have no peer access"
    218 INVALID_PTX "the PTX does not compile"
    220 NVLINK_UNCORRECTABLE "a link has an uncorrectable error"
    221 JIT_COMPILER_NOT_FOUND "the PTX compiler is missing"
    222 UNSUPPORTED_PTX_VERSION "the PTX is too new for this driver"
    223 JIT_COMPILATION_DISABLED "the PTX compiler is disabled"
    304 OPERATING_SYSTEM "a system call failed"
    400 INVALID_HANDLE "a handle is invalid"
    401 ILLEGAL_STATE "a resource is in the wrong state"
    500 NOT_FOUND "not found"
    600 NOT_READY "the work has not finished"
    700 ILLEGAL_ADDRESS "a kernel used an illegal address"
    701 LAUNCH_OUT_OF_RESOURCES "the launch needs too many resources"
    702 LAUNCH_TIMEOUT "a kernel ran for too long"
    704 PEER_ACCESS_ALREADY_ENABLED "peer access is enabled already"
    705 PEER_ACCESS_NOT_ENABLED "peer access is not enabled"
    709 CONTEXT_IS_DESTROYED "the context has been destroyed"
    710 ASSERT "a kernel's assertion failed"
    711 TOO_MANY_PEERS "there are too many peers"
    712 HOST_MEMORY_ALREADY_REGISTERED "some of the range is registered already"
    713 HOST_MEMORY_NOT_REGISTERED "the address is not registered"
    714 HARDWARE_STACK_ERROR "a kernel's stack is broken"
    715 ILLEGAL_INSTRUCTION "a kernel met an illegal instruction"
    716 MISALIGNED_ADDRESS "a kernel used a misaligned address"
    717 INVALID_ADDRESS_SPACE "a kernel used the wrong address space"
    718 INVALID_PC "a kernel's program counter is invalid"
    719 LAUNCH_FAILED "a kernel failed"
    800 NOT_PERMITTED "the operation is not permitted"
    801 NOT_SUPPORTED "the operation is not supported"
    802 SYSTEM_NOT_READY "the system is not ready"
    803 SYSTEM_DRIVER_MISMATCH "the kernel's driver does not match the library"
    804 COMPAT_NOT_SUPPORTED_ON_DEVICE "the device has no forward compatibility"
    900 STREAM_CAPTURE_UNSUPPORTED "the call is not allowed during a capture"
    901 STREAM_CAPTURE_INVALIDATED "an earlier error spoiled the capture"
    902 STREAM_CAPTURE_MERGE "the call would merge two captures"
    903 STREAM_CAPTURE_UNMATCHED "the capture was begun on another stream"
    904 STREAM_CAPTURE_UNJOINED "the capture has a branch that was not joined"
    905 STREAM_CAPTURE_ISOLATION "a capture cannot wait for work outside it"
    906 STREAM_CAPTURE_IMPLICIT "the legacy stream would wait for a blocking stream that is being captured"
    907 CAPTURED_EVENT "the event was last recorded in a capture"
    908 STREAM_CAPTURE_WRONG_THREAD "the capture was begun on another thread"
    999 UNKNOWN "an unknown error"
}

impl Error {
    /// Whether every later call in the context fails too.
    pub fn is_sticky(self) -> bool {
        matches!(self.0, 214 | 220 | 700 | 702 | 710 | 714..=719)
    }

    /// Says on standard error what a code alone would leave to guesswork.
    pub fn because(self, cause: impl Display) -> Self {
        eprintln!("emulated {}: {cause}", call_name::vendor());
        self
    }
}

impl From<HandleError> for Error {
    fn from(error: HandleError) -> Self {
        match error {
            HandleError::Null => Self::INVALID_HANDLE,
            // The real driver would follow the pointer.
            _ => violation(format!("{}: {error}", call_in_progress())),
        }
    }
}

impl From<MemoryError> for Error {
    fn from(error: MemoryError) -> Self {
        match error {
            MemoryError::Empty | MemoryError::NotMapped => Self::INVALID_VALUE,
            MemoryError::OutOfMemory => Self::OUT_OF_MEMORY,
            MemoryError::Overlaps(_) => Self::HOST_MEMORY_ALREADY_REGISTERED,
            MemoryError::NotExported => Self::INVALID_HANDLE,
            MemoryError::NoPeerAccess(_) => Self::PEER_ACCESS_UNSUPPORTED,
            MemoryError::System(error) => Self::OUT_OF_MEMORY.because(error),
        }
    }
}

/// Fails with `error` unless `condition` holds.
pub fn require(condition: bool, error: Error) -> Result {
    if condition { Ok(()) } else { Err(error) }
}

/// Refuses flags other than `known`.
pub fn check_flags(flags: u32, known: u32) -> Result {
    require(flags & !known == 0, Error::INVALID_VALUE)
}
