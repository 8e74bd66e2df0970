//! Runs anyccl's Programs on the CPU, over real or simulated links.
