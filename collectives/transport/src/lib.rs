//! anyccl's links and control plane.
