//! anyccl's CPU backend.
