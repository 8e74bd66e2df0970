//! anyccl's backend for NVIDIA GPUs.
//!
//! It opens the driver at run time, so building it needs no toolkit. This crate holds what is
//! NVIDIA's own, and `anyccl-gpu-common` does the rest. `docs/reference/cuda.md` lists the driver's
//! behaviour that they rely on. It has run only on an emulated driver.
//!
//! This crate is internal to anyccl, and may change in any release.

mod api;
mod codes;
mod driver;
mod gpus;
mod graphs;
mod links;
mod mappings;
mod pointers;

use anyccl_gpu_common::Runtime;
use anyccl_hal::Result;

use crate::api::Api;

anyccl_gpu_common::backend! {
    /// The devices of the CUDA driver.
    CudaBackend, Api, start
}

fn start() -> Result<Runtime<Api>> {
    Api::get().and_then(|api| Ok(Runtime::new(api, gpus::list(api)?)))
}
