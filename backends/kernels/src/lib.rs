//! The GPU kernels, already compiled, and what a backend must know to launch them.
//!
//! There is one reduction kernel for each [`DataType`], with the same name and arguments in [`PTX`], in
//! AMD's [`CodeObjects`] and in SPIR-V. A backend loads the modules and finds each [`entry`] when it
//! opens a device, and makes a [`Launch`] for each reduction. Nothing here calls a driver or needs a
//! toolkit.
//!
//! The executor kernel, in [`RUNNER_PTX`] and the code objects, runs whole calls from a [`KernelPlan`].
//!
//! This crate is internal to anyccl, and may change in any release.

mod code_objects;
mod device_words;
mod executor_launch;
mod kernel_plan;
mod launch;
mod ledger;
mod round;

use std::ffi::CStr;

use anyccl_hal::DataType;

pub use code_objects::{CodeObjects, UnsupportedChip};
pub use device_words::{LINK_STATE_BYTES, Mailbox, QUEUE_STATE_BYTES, RING_DEPTH, SHORT_BYTES};
pub use executor_launch::ExecutorLaunch;
pub use kernel_plan::{
    ABORTED, Call, HALTED, KERNEL_PLAN_FORMAT, KernelPlan, Link, LinkPlace, MOST_TEAM_BLOCKS, Mark,
    Message, Place, Position, REFERENCE_ALIGNMENT, RING_OFFSETS,
};
pub use launch::{ARGUMENTS, DIRECT_BUFFERS, GROUP_SIZE, Launch, POINTER_ARGUMENTS, table_entries};
pub use ledger::{LOGGED_CALLS, Ledger, LinkWords, WaitReport};
pub use round::{
    MOST_ROUND_ENTRIES, MOST_UNSTAGED_ITEMS, ROUND_GROUP_SIZE, RoundTable, Verdict, groups_in_row,
    round_entry,
};

/// Every reduction kernel, for NVIDIA devices. It ends in a NUL, as `cuModuleLoadData` requires.
#[allow(long_running_const_eval, reason = "it looks at every byte")]
pub static PTX: &CStr = c_string(concat!(include_str!("../compiled/reduce.ptx"), "\0"));
/// The executor kernel, `run_kernel_plans`, in the same form. Its one parameter is an
/// [`ExecutorLaunch`].
#[allow(long_running_const_eval, reason = "it looks at every byte")]
pub static RUNNER_PTX: &CStr = c_string(concat!(include_str!("../compiled/executor.ptx"), "\0"));

const fn c_string(text: &str) -> &CStr {
    match CStr::from_bytes_with_nul(text.as_bytes()) {
        Ok(ptx) => ptx,
        Err(_) => panic!("the PTX holds a NUL"),
    }
}

/// A SPIR-V module. There are two, because a device without `f64` refuses any that mentions it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SpirvModule {
    /// Every type but `f64`.
    Common,
    /// Only `f64`.
    F64,
}

impl SpirvModule {
    /// The module that holds the kernel for `data_type`.
    pub const fn of(data_type: DataType) -> Self {
        match data_type {
            DataType::F64 => Self::F64,
            _ => Self::Common,
        }
    }

    /// The module's little-endian words, aligned as such. Build it with no option that flushes
    /// subnormals or relaxes the arithmetic: those change the results.
    pub const fn bytes(self) -> &'static [u8] {
        static COMMON: &Words<[u8]> = &Words(*include_bytes!("../compiled/reduce.spv"));
        static F64: &Words<[u8]> = &Words(*include_bytes!("../compiled/reduce_f64.spv"));
        match self {
            Self::Common => &COMMON.0,
            Self::F64 => &F64.0,
        }
    }

    /// The same for the module that has each of those types' [`round_entry`].
    pub const fn round_bytes(self) -> &'static [u8] {
        static COMMON: &Words<[u8]> = &Words(*include_bytes!("../compiled/rounds.spv"));
        static F64: &Words<[u8]> = &Words(*include_bytes!("../compiled/rounds_f64.spv"));
        match self {
            Self::Common => &COMMON.0,
            Self::F64 => &F64.0,
        }
    }
}

#[repr(C, align(4))]
struct Words<Bytes: ?Sized>(Bytes);

/// The name of the kernel that does every quantized copy. It has a reduction's arguments, and lies beside
/// that of `f32`.
pub const QUANTIZE_ENTRY: &CStr = c"quantize";

/// The name of the kernel that does every reduction of `data_type`.
pub const fn entry(data_type: DataType) -> &'static CStr {
    match data_type {
        DataType::I8 => c"reduce_i8",
        DataType::U8 => c"reduce_u8",
        DataType::I16 => c"reduce_i16",
        DataType::U16 => c"reduce_u16",
        DataType::I32 => c"reduce_i32",
        DataType::U32 => c"reduce_u32",
        DataType::I64 => c"reduce_i64",
        DataType::U64 => c"reduce_u64",
        DataType::F8E4M3 => c"reduce_f8e4m3",
        DataType::F8E5M2 => c"reduce_f8e5m2",
        DataType::F16 => c"reduce_f16",
        DataType::Bf16 => c"reduce_bf16",
        DataType::F32 => c"reduce_f32",
        DataType::F64 => c"reduce_f64",
        _ => panic!("every type of this release is listed"),
    }
}
