//! anyccl's backend for AMD GPUs.
//!
//! It opens HIP at run time, so building it needs no ROCm. `anyccl-gpu-common` does all that is not
//! AMD's own. `docs/reference/rocm.md` lists what they rely on. It has never run on hardware.
//!
//! This crate is internal to anyccl, and may change in any release.

mod api;
mod driver;
mod gpus;
mod graphs;
mod pointers;
mod resets;
mod sys;

use anyccl_gpu_common::Runtime;
use anyccl_hal::Result;

use crate::api::{Api, unavailable};
use crate::driver::Hip;
use crate::gpus::Facts;

anyccl_gpu_common::backend! {
    /// The devices of the HIP runtime.
    RocmBackend, Hip, start
}

fn start() -> Result<Runtime<Hip>> {
    let api = Api::get()?;
    let facts = Facts::list(api).map_err(unavailable)?;
    let gpus = gpus::describe(&facts)?;
    Ok(Runtime::new(Box::leak(Box::new(Hip::new(api, &facts))), gpus))
}
