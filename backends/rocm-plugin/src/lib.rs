//! The ROCm backend as a plug-in.

anyccl_hal::export_backend!(anyccl_rocm::RocmBackend);
